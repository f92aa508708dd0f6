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

run_tests
