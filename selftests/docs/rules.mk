# SPDX-License-Identifier: MIT
# The manual's checks and its chart, and lint for the Python here and in the examples.

.PHONY: chart lint-python

BUILD_TESTS += selftests/docs/manual.sh selftests/docs/python.sh

chart:
	@selftests/docs/chart.py

TYPED_PYTHON := $(wildcard selftests/docs/*.py selftests/examples/*.py)

lint: lint-python
lint-python:
	pyflakes3 $(TYPED_PYTHON)
	/usr/bin/python3 -m mypy --strict --cache-dir $(O)/mypy $(TYPED_PYTHON)
