#!/bin/bash
# SPDX-License-Identifier: MIT
# libberth-tvm.so as it is built: what it needs, and the ways into a program.
# shellcheck source=selftests/support/tap.sh
source "$(dirname "$0")/../support/tap.sh"
cd "$(dirname "$0")/../.." || exit

export TVM_NUM_THREADS=3 TVM_EXCLUDE_WORKER0=1
library=$BUILD/lib/libberth-tvm.so

build() { cc -std=gnu11 -D_GNU_SOURCE -I. -Iinclude "selftests/pool/stand_in/$1.c" -o "$tmp/$2" "${@:3}"; }

test_it_exports_two_calls() {
	same "TVMBackendParallelBarrier TVMBackendParallelLaunch" \
		"$(nm -D --defined-only "$library" | awk '{ print $3 }' | sort | paste -sd ' ')"
}

test_linked_it_needs_no_tvm() {
	build program program -Wl,--no-as-needed "$library" -Wl,-rpath,"$BUILD/lib"
	LD_BIND_NOW=1 gives 0 "-1 on berth-pool-2: no hooks" "$tmp/program"
}

test_preloaded_it_displaces_a_runtime_that_is_loaded_later_and_locally() {
	build program program
	build runtime libtvm_runtime.so -shared -fPIC
	gives 0 "-1 on program: program" "$tmp/program" "$tmp/libtvm_runtime.so"
	LD_PRELOAD=$library gives 0 "-1 on berth-pool-2: Task 2 error: berth-pool-2" \
		"$tmp/program" "$tmp/libtvm_runtime.so"
}

run_tests
