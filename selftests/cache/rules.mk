# SPDX-License-Identifier: MIT
# The cache's benchmark, and what its tests need.

$(O)/obj/selftests/cache/%.o: TEST_FLAGS += -DFIXTURES='"$(CURDIR)/selftests/cache/fixtures"'

$(O)/bench/cache-berth: $(addprefix $(O)/obj/selftests/bench/,cache.o cache_berth.o) $(O)/lib/libberth.so
	$(call say,LD) $(LINK) $(filter %.o,$^) $(USE_SHARED) -o $@

$(O)/bench/cache-lmdb: $(addprefix $(O)/obj/selftests/bench/,cache.o cache_lmdb.o)
	$(call say,LD) $(LINK) $^ -llmdb -o $@

benches: $(O)/bench/cache-berth $(if $(wildcard /usr/include/lmdb.h),$(O)/bench/cache-lmdb)
