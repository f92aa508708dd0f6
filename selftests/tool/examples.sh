#!/bin/bash
# SPDX-License-Identifier: MIT
# The examples do what they say.
# shellcheck source=selftests/support/tap.sh
source "$(dirname "$0")/../support/tap.sh"

example() { berth run -n "$1" -- "$BUILD/examples/$2" | sort | paste -sd '|'; }

test_allreduce() { same "rank 0: 2 4 6 8|rank 1: 2 4 6 8" "$(example 2 allreduce)"; }

test_event_loop() { same "hello from 1|hello from 2" "$(example 3 event_loop)"; }

test_window() { same "0 10 20" "$(example 3 window)"; }

test_weights() {
	same "attached; the last weight is 1048575|loaded; the last weight is 1048575" "$(example 2 weights)"
}

test_channel() { same "the steps add up to 5050|the steps add up to 5050" "$(example 1 channel)"; }

test_pool() { same "the first value is 1/5000050000" "$("$BUILD/examples/pool")"; }

# moe RANKS POLICY...: it exits with 1 if an output differs from its reference.
moe() {
	BERTH_CACHE_FILE=$tmp/cache berth run --no-bind -n "$1" -- "$BUILD/examples/moe" 4 1 "${@:2}" >"$tmp/output" 2>&1 ||
		fail "$(<"$tmp/output")"
}
lines() { grep -cE "$1" "$tmp/output" || true; }

test_moe_shares_its_weights_tunes_once_and_takes_a_policy() {
	local cpu
	cpu=$(berth topo --json | jq '.allowed.cpus[-1]')
	moe 4 {attention,ffn},"cpu-cores=$cpu"
	same "1 1 1 2" "$(lines loaded) $(lines attached) $(lines measured) $(lines 'tokens/s.*p50.*p99.*reference')"
	moe 2 {attention,ffn},"cpu-cores=$cpu"
	same "0 1 1" "$(lines measured) $(lines remembered) $(lines "ffn, on CPUs $cpu$")"
}

run_tests
