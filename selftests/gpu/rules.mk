# SPDX-License-Identifier: MIT
# The stand-in drivers, and the tests on a real one.

.PHONY: stand-ins gpu-tests check-gpu dist-gpu-check

# Each has a folder of its own, so that a test's library path can have just one.
STAND_INS := $(addprefix $(O)/stand_in/,cuda/libcuda.so.1 hip/libamdhip64.so.7 nvml/libnvidia-ml.so.1 \
	cudart/libcudart.so.12)
stand_in_objects = $(patsubst %,$(O)/obj/selftests/gpu/stand_in/%.o,$1)
STAND_IN_MODEL := $(call stand_in_objects,device memory sharing work kernel queue stream graph)

$(O)/obj/selftests/gpu/stand_in/%.o: selftests/gpu/stand_in/%.c Makefile
	$(call say,CC) $(COMPILE) -Iselftests -I. -Wno-unused-parameter -fPIC -fno-strict-aliasing -ffp-contract=off -c $< -o $@

$(O)/stand_in/cuda/libcuda.so.1: $(STAND_IN_MODEL) $(call stand_in_objects,cuda_device cuda_memory cuda_stream)
$(O)/stand_in/hip/libamdhip64.so.7: $(STAND_IN_MODEL) $(call stand_in_objects,hip)
$(O)/stand_in/nvml/libnvidia-ml.so.1: $(call stand_in_objects,nvml)
$(O)/stand_in/cudart/libcudart.so.12: $(call stand_in_objects,cudart)
$(STAND_INS):
	$(call say,LD) $(LINK) -shared -Wl,-soname,$(@F),-Bsymbolic $^ -lm -o $@

stand-ins tests python-tests: $(STAND_INS)

GPU_TESTS := $(filter $(addprefix $(O)/tests/,gpu/% device/% sched/device%),$(TEST_PROGRAMS))
$(GPU_TESTS) $(O)/tests/topo/links: | $(STAND_INS)

BUILD_TESTS += selftests/gpu/abi/check.sh selftests/gpu/kernel/check.sh selftests/gpu/real/check.sh
TOOL_TESTS += selftests/gpu/tool.sh

# On a real driver. Each test that needs a stand-in skips itself.

GPU_SCRIPTS := $(sort $(wildcard selftests/gpu/*.sh selftests/device/*.sh selftests/sched/device*.sh))
GPU_PYTHON_TESTS = $(if $(wildcard $(VENV)/bin/python),selftests/python/backend/test_backend_gpu.py)

gpu-tests: all $(GPU_TESTS) python-tests

check-gpu:
	@$(MAKE) $(JOBS) gpu-tests
	@selftests/gpu/real/run.sh $(O) $(GPU_TESTS) $(GPU_SCRIPTS) $(GPU_PYTHON_TESTS)

dist-gpu-check:
	@$(MAKE) $(JOBS) gpu-tests
	@selftests/gpu/real/pack.sh $(O) $(O)/gpu-check $(GPU_TESTS) $(GPU_SCRIPTS) $(GPU_PYTHON_TESTS)
