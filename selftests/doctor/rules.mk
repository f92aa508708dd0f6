# SPDX-License-Identifier: MIT
# What selftests/tool/doctor.sh runs the doctor under.

$(O)/helpers/confine: $(O)/obj/selftests/doctor/confine.o
	$(call say,LD) $(LINK) $< -lseccomp -o $@

tests: $(O)/helpers/confine
