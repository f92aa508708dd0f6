# SPDX-License-Identifier: MIT
# libFuzzer targets, in a build of their own.

FUZZERS := topology text import values wire shared sched
FUZZ_BUILD := O=$(O)/fuzz CC=clang CFLAGS='-O1 -g1' \
	EXTRA='-fsanitize=fuzzer-no-link,address,undefined $(SANITIZE)'

.PHONY: fuzz fuzz-build fuzzers

fuzz_objects = $(patsubst %,$(O)/obj/selftests/fuzz/%.o,$1)
COMMON_WRAPPED := berth_random_bytes berth_memory_check_room berth_memory_huge_bytes madvise \
	berth_rendezvous_pause

$(O)/fuzzers/topology: $(call fuzz_objects,mutators/xml)
$(O)/fuzzers/wire: $(call fuzz_objects,wire_peer_table wire_frames wire_votes rank wrappers mutators/nudge)
$(O)/fuzzers/wire: WRAPPED := $(COMMON_WRAPPED) berth_sock_listen berth_sock_accept berth_sock_connect poll
$(O)/fuzzers/shared $(O)/fuzzers/sched: $(call fuzz_objects,rendezvous rank wrappers mutators/nudge)
$(O)/fuzzers/shared $(O)/fuzzers/sched: WRAPPED := $(COMMON_WRAPPED) connect

$(O)/fuzzers/%: $(O)/obj/selftests/fuzz/%.o $(call fuzz_objects,fuzz) $(O)/lib/libberth.a
	$(call say,LD) $(LINK) -fsanitize=fuzzer $(filter %.o,$^) $(filter %.a,$^) $(LIB_LIBS) \
		$(WRAPPED:%=-Xlinker --wrap=%) -o $@

fuzzers: $(addprefix $(O)/fuzzers/,$(or $(ONLY),$(FUZZERS))) $(O)/hosts/made

fuzz-build:
	@$(MAKE) $(JOBS) fuzzers $(FUZZ_BUILD)

fuzz: fuzz-build
	@FUZZ_SECONDS=$(FUZZ_SECONDS) selftests/fuzz/run.sh $(O)/fuzz $(or $(ONLY),$(FUZZERS))
