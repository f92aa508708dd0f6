#!/bin/bash
# SPDX-License-Identifier: MIT
# The drop-in under TVM itself. TVM_PYTHON is an interpreter that has apache-tvm.
# shellcheck source=selftests/support/tap.sh
source "$(dirname "$0")/../support/tap.sh"

export TVM_NUM_THREADS=4
unset BERTH_THREADS TVM_EXCLUDE_WORKER0
script=$(dirname "$0")/real_tvm.py
kernels=$BUILD/tvm/kernels.so
library=$BUILD/lib/libberth-tvm.so
workers="berth-pool-1 berth-pool-2 berth-pool-3"

run() { "$TVM_PYTHON" "$script" run "$kernels" "$1" "$library"; }

test_preloaded_the_kernels_run_on_berths_workers() {
	LD_PRELOAD=$library gives 0 "ran on caller $workers" run preloaded
}

test_registered_the_kernels_run_on_berths_workers() {
	gives 0 "ran on caller $workers" run registered
}

test_tvm_exclude_worker0_is_heeded() {
	TVM_EXCLUDE_WORKER0=0 gives 0 "ran on berth-pool-0 $workers" run registered
}

test_left_alone_tvm_uses_its_own_threads() {
	local output
	output=$(run stock)
	[[ $output == "ran on caller "* && $output != *berth* ]] || fail "$output"
}

mkdir -p "$BUILD/tvm"
"$TVM_PYTHON" "$script" compile "$kernels" || exit
run_tests
