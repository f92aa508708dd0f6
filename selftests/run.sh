#!/bin/bash
# SPDX-License-Identifier: MIT
# Runs tests that speak TAP, and adds them up. An argument is a program,
# TRANSPORT@PROGRAM, BUILD:SCRIPT, BUILD:FILE.py for pytest, or a guest's FILE.tap.
# Only failures and skips are shown in full.
# usage: run.sh [-jNUMBER] TEST...
set -u
for variable in "${!BERTH_@}" "${!NCCL_@}" "${!RCCL_@}" "${!UCX_@}" "${!SLURM_@}" {CUDA,HIP,ROCR}_VISIBLE_DEVICES \
	RANK WORLD_SIZE LOCAL_RANK LOCAL_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT; do
	[[ $variable == BERTH_TEST_* ]] || unset "$variable"
done
export NCCL_CONF_FILE=/dev/null # in place of the user's ~/.nccl.conf
at_once=1
if [[ ${1:-} == -j* ]]; then
	at_once=${1#-j}
	shift
fi
results=$(mktemp -d)
trap 'rm -rf "$results"' EXIT

# run_test TEST SECONDS LOG: prints the test's report, and leaves its counts in LOG.counts.
run_test() {
	local test=$1 log=$3 start=$SECONDS command=("$1") status skips passes failures
	[[ $test != *:* ]] || command=(env "BUILD=${test%%:*}" "${test#*:}")
	[[ $test != *:*.py ]] || command=(env "BUILD=${test%%:*}" "$(dirname "$0")/python/pytest.sh" "${test#*:}")
	[[ $test != *@* ]] || command=(env "BERTH_NET=${test%%@*}" BERTH_TEST_HOSTS=3 UCX_NET_DEVICES=lo "${test#*@}")
	[[ $test != *.tap ]] || command=(cat "$test")
	timeout -k 2 "$2" "${command[@]}" </dev/null >"$log" 2>&1
	status=$?
	((status != 124 && status != 137)) || echo "not ok: it was stopped after $((SECONDS - start)) s" >>"$log"

	skips=$(grep -c '^ok .*# SKIP' "$log")
	passes=$(($(grep -c '^ok ' "$log") - skips))
	failures=$(grep -c '^not ok' "$log")
	# A crash, or a program that ran nothing, has no line of its own.
	((failures || (status == 0 && passes + skips > 0))) || failures=1
	echo "$passes $failures $skips" >"$log.counts"

	{
		printf '%-4s %-48s %3d tests %4d s\n' "$( ((failures)) && echo FAIL || echo ok)" "$test" \
			$((passes + skips + failures)) $((SECONDS - start))
		if ((failures)); then
			grep -Ev '^ok |^# +(RUN|OK) ' "$log" | sed 's/^/     /'
		else
			sed -n 's/^ok [0-9]* \(.*\) # SKIP/     skipped \1:/p' "$log"
		fi
	} >"$log.report"
	# One write, so that the reports of tests that end together do not mix.
	cat "$log.report"
}

left=$#
for test; do
	# These start hundreds of processes, which would starve other tests, so they run alone.
	[[ $test == */scale/* ]] && share=$at_once || share=1
	while (($(jobs -pr | wc -l) + share > at_once)); do
		wait -n
	done
	left=$((left - 1))
	# Under a limit for the whole run, a test may take three shares of the time that remains.
	limit=$((${BERTH_TEST_SECONDS:-0} ? (${BERTH_TEST_SECONDS:-0} - SECONDS) * 3 / (left + 3) : 900))
	run_test "$test" $((limit > 1 ? limit : 1)) "$results/$left" &
	((share < at_once)) || wait
done
wait

passed=0 failed=0 skipped=0
for ((number = 0; number < $#; number++)); do
	read -r passes failures skips <"$results/$number.counts" || passes=0 failures=1 skips=0
	passed=$((passed + passes)) failed=$((failed + failures)) skipped=$((skipped + skips))
done
echo "$passed passed, $failed failed, $skipped skipped"
((failed == 0))
