# SPDX-License-Identifier: MIT
# The manual's checks and its chart, and lint for Python.

.PHONY: chart lint-python

BUILD_TESTS += selftests/docs/manual.sh selftests/docs/python.sh

chart:
	@selftests/docs/chart.py

# TVM reads the annotations of its test as its own language.
TYPED_PYTHON := $(filter-out selftests/pool/real_tvm.py,$(wildcard selftests/*/*.py))

lint: lint-python
lint-python:
	pyflakes3 $(TYPED_PYTHON)
	/usr/bin/python3 -m mypy --strict --cache-dir $(O)/mypy $(TYPED_PYTHON)
