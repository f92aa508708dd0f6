# SPDX-License-Identifier: MIT
# The soak, and a copy of it with faults planted between it and the library.

SOAK_SECONDS ?= 900
SOAK_PLANTED := $(O)/obj/selftests/soak/planted.o
SOAK_OBJECTS := $(filter-out $(SOAK_PLANTED),$(patsubst %.c,$(O)/obj/%.o,$(wildcard selftests/soak/*.c))) \
	$(addprefix $(O)/obj/selftests/support/,pattern.o process.o reference.o)
SOAK_WRAPPED = $(shell sed -n 's/^WRAP.[a-z]*, \([a-z_]*\),.*/\1/p' selftests/soak/planted.c)

$(O)/soak/soak: $(SOAK_OBJECTS) $(O)/lib/libberth.so
	$(call say,LD) $(LINK) $(filter %.o,$^) $(USE_SHARED) -lm -o $@

$(O)/soak/planted: $(SOAK_OBJECTS) $(SOAK_PLANTED) $(O)/lib/libberth.so
	$(call say,LD) $(LINK) $(filter %.o,$^) $(SOAK_WRAPPED:%=-Wl,--wrap=%) $(USE_SHARED) -lm -o $@

.PHONY: soak
soak:
	@$(MAKE) $(JOBS) $(O)/soak/soak
	@$(O)/soak/soak $(SOAK_SECONDS)

tests: $(O)/soak/soak $(O)/soak/planted
BUILD_TESTS += selftests/soak/soak.sh
