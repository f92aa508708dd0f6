# SPDX-License-Identifier: MIT
# Tests, examples, benchmarks and lint.

HARNESS ?= build/kselftest
PARTS := harness core simd gpu topo policy region pool cache comm device net ucx scale recovery sched jobs
TEST_SOURCES := $(sort $(wildcard $(PARTS:%=selftests/%/*.c)))
SUPPORT_OBJECTS := $(patsubst %.c,$(O)/obj/%.o,$(wildcard selftests/support/*.c))
TEST_PROGRAMS := $(TEST_SOURCES:selftests/%.c=$(O)/tests/%)
EXAMPLES := $(patsubst selftests/%.c,$(O)/%,$(wildcard selftests/examples/*.c))
TEST_FLAGS := -isystem $(HARNESS) -Iselftests -I. -DHOSTS='"$(abspath $(O))/hosts"' -Wno-unused-parameter -Wno-empty-body

.PHONY: tests check sanitized-tests check-sanitize lint format

$(HARNESS)/kselftest_harness.h $(HARNESS)/checkpatch.pl &:
	@selftests/fetch-harness.sh $(HARNESS)

$(O)/obj/selftests/bench/%.o: selftests/bench/%.c Makefile
	$(call say,CC) $(COMPILE) -Wno-unused-parameter -c $< -o $@

$(O)/obj/selftests/examples/%.o: selftests/examples/%.c Makefile
	$(call say,CC) $(COMPILE) -c $< -o $@

$(O)/obj/selftests/%.o: selftests/%.c Makefile $(HARNESS)/kselftest_harness.h
	$(call say,CC) $(COMPILE) $(TEST_FLAGS) -O1 -c $< -o $@

# Tests link statically, to reach internal functions.
$(O)/tests/topo/hwloc: TEST_LIBS := -lhwloc
$(O)/tests/%: $(O)/obj/selftests/%.o $(SUPPORT_OBJECTS) $(O)/lib/libberth.a
	$(call say,LD) $(LINK) $^ $(LIB_LIBS) $(TEST_LIBS) -lnuma -lseccomp -lm -o $@

$(O)/examples/%: $(O)/obj/selftests/examples/%.o $(O)/lib/libberth.so
	$(call say,LD) $(LINK) $< $(USE_SHARED) -o $@

$(O)/hosts/made: selftests/support/make-hosts.sh
	$(call say,GEN) $< $(@D) && touch $@

tests: all $(TEST_PROGRAMS) $(EXAMPLES) $(O)/hosts/made

TOOL_TESTS := $(sort $(wildcard selftests/tool/*.sh))
BUILD_TESTS := $(sort $(wildcard selftests/build/*.sh))

# How many tests run at once. Many of them mostly wait, so there is one more than there are CPUs.
TEST_JOBS ?= $(shell echo $$(($$(nproc) < 7 ? $$(nproc) + 1 : 8)))
RUN_TESTS = selftests/run.sh -j$(TEST_JOBS)

check:
	@$(MAKE) $(JOBS) tests python-tests
	@$(MAKE) $(JOBS) $(VM_RESULTS)
	@HARNESS=$(HARNESS) $(RUN_TESTS) $(addprefix $(O):,$(BUILD_TESTS) $(TOOL_TESTS)) $(TEST_PROGRAMS) $(NET_RUNS) \
		$(VM_RESULTS)

SANITIZE := -fno-sanitize-recover=all -fno-omit-frame-pointer

sanitized-tests:
	@$(MAKE) $(JOBS) tests O=$(O)/asan EXTRA='-fsanitize=address,undefined $(SANITIZE)' CFLAGS='-O1 -g1'
	@$(MAKE) $(JOBS) tests O=$(O)/tsan EXTRA='-fsanitize=thread $(SANITIZE)' CFLAGS='-O1 -g1'

check-sanitize: sanitized-tests
	@$(RUN_TESTS) $(foreach kind,asan tsan,$(TEST_PROGRAMS:$(O)/%=$(O)/$(kind)/%) $(subst @$(O)/,@$(O)/$(kind)/,$(SANITIZED_NET_RUNS))) \
		$(addprefix $(O)/asan:,$(TOOL_TESTS))

# The installed MPIs, which benchmarks use as peers.
MPIS := $(foreach mpi,openmpi mpich,$(if $(shell command -v mpicc.$(mpi)),$(mpi)))

# A part's own rules: its benchmark, and whatever else its tests need.
include $(wildcard selftests/*/rules.mk)

# Lint

# The module and its header are checkpatch's.
C_FILES := $(shell find include/berth* lib tools selftests -name '*.[ch]' -o -name '*.cu' | sort)
SCRIPTS := .ci/run $(shell find .ci docs lib selftests tools -name '*.sh' -o -name '*.bash' | sort)
# How far the analyzer explores each function. Its own default, 225000, takes about five times as long.
TIDY_NODES ?= 30000
TIDY_FLAGS = -Xclang -analyzer-config -Xclang max-nodes=$(TIDY_NODES) \
	$(LANGUAGE) $(filter-out -DHOSTS%,$(TEST_FLAGS)) -DHOSTS=__FILE__ \
	$(addprefix -isystem ,$(PYTHON_INCLUDE) $(shell mpicc.openmpi --showme:incdirs))

format:
	clang-format -i $(C_FILES)

lint: $(HARNESS)/kselftest_harness.h lint-module
	clang-format --dry-run --Werror $(C_FILES)
	shellcheck -x $(SCRIPTS)
	@echo clang-tidy; printf '%s\n' $(filter %.c,$(C_FILES)) | \
		xargs -P $(shell nproc) -I {} sh -c 'out=$$(clang-tidy --quiet {} -- $(TIDY_FLAGS) 2>&1) || { echo "$$out"; exit 1; }'
	@$(MAKE) $(JOBS) all python O=$(O)/gcc CC=gcc EXTRA=-Werror CFLAGS=-O2
	@$(MAKE) $(JOBS) all python O=$(O)/clang CC=clang EXTRA=-Werror CFLAGS=-O0
	selftests/layers.sh $(O)/gcc/obj
