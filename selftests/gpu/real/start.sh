#!/bin/bash
# SPDX-License-Identifier: MIT
# Runs this folder's tests on the host's GPUs. usage: run [TEST...], as named in tests.list
set -eu
cd "$(dirname "$0")"
export LD_LIBRARY_PATH=$PWD/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
for program in bin/*.elf tests/*/*.elf; do
	# The loader then only lists what the program needs.
	if ! needs=$(LD_TRACE_LOADED_OBJECTS=1 "$program" 2>&1) || [[ $needs == *"not found"* ]]; then
		export BERTH_TEST_LOADER=$PWD/libc/loader
	fi
done

tests=("$@")
(($#)) || mapfile -t tests <tests.list
exec selftests/gpu/real/run.sh . "${tests[@]}"
