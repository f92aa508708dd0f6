# SPDX-License-Identifier: MIT
# The build for aarch64, and its tests under qemu-user.

.PHONY: check-aarch64 check-aarch64-quick aarch64-tests aarch64-module

# The calls that sandboxes lack are taken away with seccomp.
TEST_PROGRAMS += $(O)/tests/cross/gaps
tests: $(O)/tests/cross/gaps
BUILD_TESTS += selftests/cross/gvisor.sh

SYSROOT ?= build/sysroot-aarch64
CROSS := aarch64-linux-gnu-
CROSS_O := $(O)/aarch64
EMULATED := $(CROSS_O)/emulated

$(SYSROOT)/made: selftests/cross/fetch-sysroot.sh
	@$< $(@D) && touch $@

aarch64-tests: $(SYSROOT)/made
	@$(MAKE) $(JOBS) tests O=$(CROSS_O) EXTRA=-Werror CFLAGS='-O2 -g1' AR=$(CROSS)ar \
		CC='$(CROSS)gcc --sysroot=$(abspath $(SYSROOT))' CXX='$(CROSS)g++ --sysroot=$(abspath $(SYSROOT))'
	@selftests/cross/mirror.sh $(SYSROOT) $(CROSS_O) $(EMULATED)

$(CROSS_O)/headers/%/made:
	@$(MAKE) $(KERNELS)/$*/vmlinuz
	@selftests/cross/fetch-headers.sh $(KERNELS)/$* $(@D) && touch $@

aarch64-module:
	@for series in $(SERIES); do \
		$(MAKE) $(CROSS_O)/headers/$$series/made && \
		$(MAKE) module KDIR=$(CROSS_O)/headers/$$series/build MODULE_DIR=$(CROSS_O)/module/$$series \
			KFLAGS='ARCH=arm64 CROSS_COMPILE=$(CROSS) CONFIG_DEBUG_INFO_BTF_MODULES= KCFLAGS=-Werror W=1' || exit; \
	done

# io_uring is not emulated, so a run on tcp would repeat the one on epoll.
# The doctor's tests take the kernel to be whole, and start it under seccomp filters.
EMULATED_RUNS = $(subst $(O)/tests/,$(EMULATED)/tests/,$(TEST_PROGRAMS) $(filter-out tcp@%,$(NET_RUNS))) \
	$(addprefix $(EMULATED):,$(filter-out %/doctor.sh,$(TOOL_TESTS)))
# The vector kernels, and what depends most on the size of a page.
QUICK_RUNS := $(addprefix $(EMULATED)/tests/,simd/reduce simd/rows core/api core/wait cache/key \
	region/memory region/allocator comm/message comm/window comm/collective cross/gaps)

check-aarch64: aarch64-tests aarch64-module
	@for bytes in $(or $(PAGE_BYTES),4096 65536); do \
		echo "With pages of $$bytes bytes"; \
		QEMU_PAGESIZE=$$bytes $(RUN_TESTS) $(EMULATED_RUNS) || exit; \
	done

check-aarch64-quick: aarch64-tests
	@QEMU_PAGESIZE=65536 $(RUN_TESTS) $(QUICK_RUNS)
