# SPDX-License-Identifier: MIT
# The guides. Each script here runs the commands of a page in docs/guides.

# The operator's guide loads the module, so it runs in the guests of selftests/vm instead.
GUIDE_TESTS := $(filter-out %/common.sh %/operator.sh,$(sort $(wildcard selftests/guides/*.sh)))
BUILD_TESTS += $(GUIDE_TESTS)
$(O)/vm/root.cpio: docs/guides/operator.md selftests/guides/common.sh selftests/guides/operator.sh

.PHONY: check-guides lint-guides

check-guides:
	@$(MAKE) $(JOBS) all python-tests
	@selftests/run.sh $(addprefix $(O):,$(GUIDE_TESTS))

# lint-python has ruff check this folder with the others.
lint-python: lint-guides
lint-guides: need-venv
	MYPYPATH=lib/python $(VENV)/bin/python -m mypy selftests/guides/*.py
