# SPDX-License-Identifier: MIT
# The Python package's tests, and lint for all Python.

.PHONY: python-tests check-python check-wheel need-venv lint-python format-python

PYTHON_TESTS ?= $(sort $(wildcard selftests/python/test_*.py selftests/python/*/test_*.py))
BUILD_TESTS += $(PYTHON_TESTS) selftests/package/wheel.sh
export VENV

# Without the virtual environment the tests skip, and Python's headers may be missing.
python-tests: $(if $(wildcard $(VENV)/bin/python),python)

check-python:
	@$(MAKE) $(JOBS) all python-tests
	@$(RUN_TESTS) $(addprefix $(O):,$(PYTHON_TESTS))

check-wheel:
	@$(MAKE) $(JOBS) all python-tests
	@selftests/run.sh $(O):selftests/package/wheel.sh

need-venv:
	@test -x $(VENV)/bin/python || { echo "There is no virtual environment at $(VENV). Run make deps-test." >&2; exit 2; }

PYTHON_FOLDERS := lib/python selftests
TYPED_PYTHON := lib/python/berth $(wildcard lib/python/*.py $(patsubst %,selftests/%/*.py,abi docs examples support))

format: format-python
format-python: need-venv
	$(VENV)/bin/ruff check --quiet --select I --fix $(PYTHON_FOLDERS)
	$(VENV)/bin/ruff format --quiet $(PYTHON_FOLDERS)

lint: lint-python
lint-python: need-venv
	$(VENV)/bin/ruff check --quiet $(PYTHON_FOLDERS)
	$(VENV)/bin/ruff format --quiet --diff $(PYTHON_FOLDERS)
	$(VENV)/bin/python -m mypy $(TYPED_PYTHON)
	@$(MAKE) $(JOBS) python
	@echo stubtest; $(RUN_PYTHON) -m mypy.stubtest --concise --mypy-config-file lib/python/stubtest.ini \
		--allowlist lib/python/stubtest-allowlist.txt berth._core
