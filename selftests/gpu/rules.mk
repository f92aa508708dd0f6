# SPDX-License-Identifier: MIT
# The stand-in drivers, and the tests on a real one.

.PHONY: stand-ins

# Each has a folder of its own, so that a test's library path can have just one.
STAND_INS := $(addprefix $(O)/stand_in/,cuda/libcuda.so.1 hip/libamdhip64.so.7)
stand_in_objects = $(patsubst %,$(O)/obj/selftests/gpu/stand_in/%.o,$1)
STAND_IN_MODEL := $(call stand_in_objects,device memory sharing work queue stream graph)

$(O)/obj/selftests/gpu/stand_in/%.o: selftests/gpu/stand_in/%.c Makefile
	$(call say,CC) $(COMPILE) -Iselftests -I. -Wno-unused-parameter -fPIC -fno-strict-aliasing -c $< -o $@

$(O)/stand_in/cuda/libcuda.so.1: $(STAND_IN_MODEL) $(call stand_in_objects,cuda_device cuda_memory cuda_stream)
$(O)/stand_in/hip/libamdhip64.so.7: $(STAND_IN_MODEL) $(call stand_in_objects,hip)
$(STAND_INS):
	$(call say,LD) $(LINK) -shared -Wl,-soname,$(@F),-Bsymbolic $^ -o $@

stand-ins tests: $(STAND_INS)

GPU_TESTS := $(filter $(addprefix $(O)/tests/,gpu/% device/% sched/device%),$(TEST_PROGRAMS))
$(GPU_TESTS): | $(STAND_INS)
