# SPDX-License-Identifier: MIT
# Shrinking and growing, which also run on three hosts.

$(O)/tests/recovery/interrupted: TEST_LIBS := \
	-Wl,--wrap=berth_vote_send,--wrap=berth_origin_join,--wrap=berth_endpoint_take_slot \
	-Wl,--wrap=berth_acceptor_read_hello

RECOVERY_TESTS := $(addprefix $(O)/tests/recovery/,shrink grow interrupted)
NET_RUNS += $(addprefix tcp@,$(RECOVERY_TESTS)) $(addprefix ucx@,$(filter-out %/interrupted,$(RECOVERY_TESTS)))
SANITIZED_NET_RUNS += $(addprefix tcp@,$(RECOVERY_TESTS))
