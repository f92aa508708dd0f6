# SPDX-License-Identifier: MIT
# What is installed and packaged.

PACKAGE_TESTS := $(addprefix selftests/package/,pages.sh completion.sh install.sh deb.sh manifests.sh)
BUILD_TESTS += $(PACKAGE_TESTS)

.PHONY: check-package check-host check-clean-tree

check-package:
	@$(MAKE) $(JOBS) all $(SERIES:%=$(KERNELS)/%/vmlinuz)
	@selftests/run.sh $(addprefix $(O):,$(PACKAGE_TESTS))

$(O)/firmware/bin/virt-fw-vars:
	python3 -m venv $(O)/firmware
	$(O)/firmware/bin/pip -q install virt-firmware

check-host: all deb $(O)/firmware/bin/virt-fw-vars
	@BUILD=$(O) selftests/package/host.sh
	@selftests/run.sh $(O)/host/packages.tap $(O)/host/guest.tap

check-clean-tree:
	@selftests/package/clean-tree.sh
