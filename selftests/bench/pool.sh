#!/bin/bash
# SPDX-License-Identifier: MIT
# berth beside libgomp, libomp, pthreadpool and oneTBB. usage: pool.sh BUILD [CASE]...
set -u
build=$1
shift
# shellcheck source=selftests/bench/turns.sh
source "$(dirname "$0")/turns.sh"

cases=(pool.{launch,barrier,uneven,wake,crowded,idle})
(($# == 0)) || cases=("$@")

unset "${!BERTH_@}" "${!TVM_@}" "${!OMP_@}" "${!GOMP_@}" "${!KMP_@}"
keep_two_cores "$build"
steps=$("$build/bench/pool-berth")

# contest LIBRARY LABEL VARIANT [VARIABLE=VALUE]...
contest() {
	local program=$build/bench/pool-$1
	[[ ! -x $program ]] || enter "$1${2:+ ($2)}" 1 env "${@:4}" "$program" {} "${cpus[@]}" "$steps" "$3"
}

spinning_openmp() {
	contest libgomp "${1:-active}" "${1:-}" OMP_WAIT_POLICY=active
	contest libomp "${1:-active}" "${1:-}" OMP_WAIT_POLICY=active KMP_BLOCKTIME=infinite KMP_USE_YIELD=0
}

defaults() {
	local library
	for library; do
		contest "$library" "" ""
	done
}

sleepers() {
	contest libgomp passive "" OMP_WAIT_POLICY=passive
	contest libomp passive "" OMP_WAIT_POLICY=passive KMP_BLOCKTIME=0
	contest pthreadpool sleeping sleep
	contest oneTBB static static
}

enter_for() {
	local chunk
	defaults berth
	case $1 in
	pool.launch)
		spinning_openmp
		defaults libgomp libomp pthreadpool oneTBB
		contest oneTBB static static
		;;
	pool.barrier)
		spinning_openmp
		defaults libgomp libomp
		;;
	pool.uneven)
		for chunk in 8 32 128; do
			spinning_openmp $chunk
			contest pthreadpool $chunk $chunk
			contest oneTBB $chunk $chunk
		done
		spinning_openmp 8-cyclic
		defaults oneTBB
		;;
	pool.wake)
		sleepers
		defaults oneTBB
		;;
	pool.crowded)
		sleepers
		defaults oneTBB
		contest libomp yielding "" KMP_USE_YIELD=1 KMP_LIBRARY=throughput
		;;
	pool.idle)
		defaults libgomp libomp pthreadpool oneTBB
		;;
	*)
		say "there is no case $1"
		exit 2
		;;
	esac
}

for library in libgomp libomp pthreadpool oneTBB; do
	[[ -x $build/bench/pool-$library ]] || say "skipped $library, which is not installed"
done

for case in "${cases[@]}"; do
	say "$case"
	enter_for "$case"
	if [[ $case == pool.idle ]]; then
		# It has no target, and shows every library as it comes.
		compete 1 "$case"
		awk -F '\t' '$1 == "pool.idle" { printf "%s used %.2f ms of CPU in a second of idling\n", $2, $3 / 1e6 }' "$work/results" >&2
		sed -i '/^pool\.idle/d' "$work/results"
	else
		compete "${BENCH_ROUNDS:-15}" "$case"
	fi
	dismiss
	# A peer that was skipped leaves its folder.
	rm -rf "${work:?}"/*/
done
report
