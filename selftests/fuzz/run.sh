#!/bin/bash
# SPDX-License-Identifier: MIT
# Runs fuzz targets: each for FUZZ_SECONDS, or else briefly from a fixed seed.
# usage: run.sh BUILD TARGET...
set -u
shopt -s nullglob
build=$1
shift
TIMEFORMAT='%0R s, %0U s user, %0S s system'
export UBSAN_OPTIONS=print_stacktrace=1

# Each takes up to about 15 seconds.
declare -A runs=([topology]=4000 [text]=30000 [import]=100000 [values]=80000 [wire]=6000 [shared]=5000 [sched]=6000)
declare -A real=([topology]='topology/*/*.xml' [import]='megengine/*.cache')

fuzz() {
	local corpus=$build/corpus/$1 options=(-max_len=8192 -timeout=60 -print_final_stats=1) file

	if [[ -n ${FUZZ_SECONDS:-} ]]; then
		options+=(-max_total_time="$FUZZ_SECONDS" -entropic_scale_per_exec_time=1)
	else
		corpus+=.short
		rm -rf "$corpus"
		options+=(-seed=1 -runs="${runs[$1]}" -reload=0)
	fi
	mkdir -p "$corpus" "$build/findings"
	if [[ -n ${FUZZ_SECONDS:-} && -n ${BERTH_TEST_DATA:-} && -n ${real[$1]:-} ]]; then
		for file in "$BERTH_TEST_DATA"/${real[$1]}; do
			cp -f "$file" "$corpus"
		done
	fi
	"$build/fuzzers/$1" "${options[@]}" -artifact_prefix="$build/findings/$1-" "$corpus" \
		"$(dirname "$0")/seeds/$1"
}

status=0
for target; do
	log=$build/$target.log
	if took=$({ time fuzz "$target" >"$log" 2>&1; } 2>&1); then
		printf 'ok   fuzz/%-9s %9d runs %5d edges  %s\n' "$target" \
			"$(sed -n 's/^stat::number_of_executed_units: *//p' "$log")" \
			"$(sed -n 's/.*DONE *cov: \([0-9]*\).*/\1/p' "$log")" "$took"
	else
		echo "FAIL fuzz/$target"
		grep -Ev '^#[0-9]+\s' "$log" | tail -n 100 | sed 's/^/     /'
		status=1
	fi
done
exit $status
