# SPDX-License-Identifier: MIT
# The kernels, which the library embeds.

# The newest clang knows the most of AMD's GPUs.
GPU_CLANG ?= $(lastword clang $(sort $(notdir $(wildcard $(addsuffix /clang-[1-9][0-9],$(subst :, ,$(PATH)))))))
AMD_TARGETS ?= gfx908 gfx90a gfx942 gfx950 gfx1100 gfx1201

LIB_OBJECTS += $(O)/obj/kernel_images.o

GPU_TOOLS := $(GPU_CLANG) $(addsuffix $(patsubst clang%,%,$(notdir $(GPU_CLANG))),ld.lld clang-offload-bundler llvm-objcopy)

# Its name has the settings in it, so that installing a tool makes it build again.
KERNEL_IMAGES := $(O)/kernel/$(firstword $(shell { $(GPU_TOOLS:%=command -v %;) echo $(AMD_TARGETS); } | cksum)).c

# Under .SECONDARY, make would not rebuild a file only because it is missing.
.PHONY: new-kernel-settings
$(KERNEL_IMAGES): $(if $(wildcard $(KERNEL_IMAGES)),,new-kernel-settings)

$(KERNEL_IMAGES): $(wildcard lib/gpu/kernel/*) lib/simd/element.h lib/simd/half.h include/berth/collective.h
	$(call say,GPU) rm -f $(@D)/*.c; lib/gpu/kernel/build.sh $(GPU_CLANG) $(AMD_TARGETS) >$@

$(O)/obj/kernel_images.o: $(KERNEL_IMAGES)
	$(call say,CC) $(filter-out -MMD -MP,$(COMPILE)) -I. -fPIC -fvisibility=hidden -c $< -o $@
