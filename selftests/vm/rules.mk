# SPDX-License-Identifier: MIT
# The module, in QEMU guests. Kernels are shared between builds.

KERNELS ?= build/kernels
SERIES := 6.1 6.12
VM_SOURCES := $(sort $(wildcard selftests/vm/*.c))
VM_PROGRAMS := $(VM_SOURCES:selftests/%.c=$(O)/tests/%)
# With them go the tests that use the module, and those that need several nodes.
GUEST_TESTS := $(addprefix $(O)/tests/,region/% comm/% jobs/% recovery/grow recovery/windows policy/binding pool/nodes)
GUEST_PROGRAMS := $(VM_PROGRAMS) $(filter $(GUEST_TESTS),$(TEST_PROGRAMS))
VM_RESULTS := $(SERIES:%=$(O)/vm/%.tap)
BUILD_TESTS += selftests/vm/backport.sh
export KERNELS

ifneq ($(shell uname -m),x86_64)
SERIES :=
VM_RESULTS := $(O)/vm/skipped.tap

$(VM_RESULTS):
	$(call say,GEN) echo 'ok 1 guests # SKIP they are x86-64, and this host is not' >$@
endif

.PHONY: kernels check-vm check-vm-debug soak-vm lint-module FORCE

kernels: $(SERIES:%=$(KERNELS)/%/vmlinuz)

$(KERNELS)/debug/vmlinuz: selftests/vm/debug.config
	@.ci/deps.sh kernel
	@selftests/vm/build-debug-kernel.sh $(@D)

$(KERNELS)/%/vmlinuz:
	@selftests/vm/fetch-kernel.sh $* $(@D)

$(KERNELS)/%/drivers: | $(KERNELS)/%/vmlinuz
	@selftests/vm/fetch-drivers.sh $(@D)

$(O)/vm/6.12.tap: | $(KERNELS)/6.12/drivers

# BTF would need pahole and the kernel's own.
module_for = $(MAKE) module KDIR=$(KERNELS)/$1/build MODULE_DIR=$(O)/vm/$2 \
	KFLAGS='CONFIG_DEBUG_INFO_BTF_MODULES= KCFLAGS=-Werror $3'

$(O)/vm/%/berth.ko: $(KERNELS)/%/vmlinuz Kbuild $(wildcard kmod/*) include/uapi/linux/berth.h
	+$(call say,KMOD) $(call module_for,$*,$*)

$(O)/vm/root.cpio: $(O)/tests/net/choice $(O)/tests/ucx/zero_copy $(O)/bin/berth $(GUEST_PROGRAMS) $(EXAMPLES) \
		$(O)/soak/soak $(O)/hosts/made $(wildcard selftests/vm/*.sh) selftests/abi/keys.jq selftests/abi/baseline/status.keys
	$(call say,CPIO) selftests/vm/pack.sh $@ $(O) $(GUEST_PROGRAMS)

# Guests are slow. The older kernel runs the tests whose subject is the module, and the newer runs all.
GUEST_PATTERN_6.1 := @(vm/|region/|policy/|pool/|jobs/|recovery/|comm/join|comm/death|comm/channel|comm/window)

$(O)/vm/%.tap: $(O)/vm/%/berth.ko $(O)/vm/root.cpio FORCE
	$(call say,QEMU) selftests/vm/boot.sh $(KERNELS)/$*/vmlinuz $< $(O)/vm/root.cpio $@ '$(or $(ONLY),$(GUEST_PATTERN_$*))'

check-vm:
	@$(MAKE) $(JOBS) $(VM_RESULTS)
	@selftests/run.sh $(VM_RESULTS)

check-vm-debug:
	@$(MAKE) $(JOBS) $(O)/vm/debug.tap
	@selftests/run.sh $(O)/vm/debug.tap

soak-vm:
	@$(MAKE) $(JOBS) $(O)/vm/6.12/berth.ko $(O)/vm/root.cpio
	@SOAK_SECONDS=$(SOAK_SECONDS) VM_SECONDS=$$(($(SOAK_SECONDS) + 3000)) selftests/vm/boot.sh \
		$(KERNELS)/6.12/vmlinuz $(O)/vm/6.12/berth.ko $(O)/vm/root.cpio $(O)/vm/soak.tap guest-soak
	@sed -n 's/^soak: //p' $(O)/vm/soak.console
	@selftests/run.sh $(O)/vm/soak.tap

lint-module: kernels $(HARNESS)/checkpatch.pl
	@echo checkpatch; $(HARNESS)/checkpatch.pl -q --no-tree --strict --show-types \
		-f $(wildcard kmod/*) include/uapi/linux/berth.h
	@for series in $(SERIES); do \
		echo "sparse and W=1 on $$series"; rm -rf $(O)/vm/lint; \
		out=$$($(call module_for,$$series,lint,W=1 C=1) 2>&1) && test -z "$$out" || { echo "$$out"; exit 1; }; \
	done
