#!/bin/bash
# SPDX-License-Identifier: MIT
# Searches every state of each model with Spin, and has it refute each mutant.
# With BERTH_TEST_TRAIL=1, a search that finds a fault prints the steps that lead to it.
# shellcheck source=selftests/support/tap.sh
source "$(dirname "$0")/../support/tap.sh"

models=$(realpath "$(dirname "$0")")

# search OPTIMISATION MODEL DEFINITION...: leaves the verifier's report in $tmp/report.
search() {
	local level=$1 model=$2.pml definitions=("${@:3}")
	need spin
	cp "$models"/*.pml "$tmp"
	cd "$tmp" || return
	spin -a "${definitions[@]/#/-D}" "$model"
	cc -w "$level" -DSAFETY -DNOFAIR -DMEMLIM=2048 pan.c -o pan
	./pan -n -w22 -m100000 >report
	[[ ! ${BERTH_TEST_TRAIL:-} ]] || grep -q 'errors: 0' report || spin -t -p "${definitions[@]/#/-D}" "$model" >&3
}

# holds MODEL DEFINITION...: a small search takes less time than optimising its verifier would.
holds() {
	local level=-O1
	[[ $1 != @(lock|progress) ]] || level=-O0
	search "$level" "$@"
	if ! grep -q 'errors: 0$' report || grep -Eq 'not completed|too small|out of memory|MEMLIM' report; then
		fail "$*: $(<report)"
	fi
	echo "# $*: $(awk '/states, stored/ { print $1 }' report) states" >&3
}

# refuted FAULT MODEL DEFINITION...: FAULT is a flag of the model's, or "stuck".
refuted() {
	local wanted="assertion violated.*(${1//,/|})"
	[[ $1 != stuck ]] || wanted='invalid end state'
	search -O0 "${@:2}"
	grep -Eq "^pan:1: $wanted" report || fail "${*:2} was not found to be $1: $(<report)"
}

# Four slots have every kind of message, with store buffers. The others add the room that is lost
# where the data wraps, and then reports that cover several slots.
buffered=(ring SLOTS=4 UNITS=4 LONGEST=2 LAST=5)
wrapping=(ring SLOTS=4 UNITS=8 LONGEST=4 LAST=7)
lazy=(ring SLOTS=8 UNITS=8 LONGEST=2 LAST=10)

test_the_ring_delivers_each_message_whole_and_in_order() {
	holds "${buffered[@]}"
	holds "${wrapping[@]}" COARSE
	holds "${lazy[@]}" COARSE
}

test_mutants_of_the_ring_are_refuted() {
	refuted torn "${buffered[@]}" PUBLISH_BEFORE_WRITING
	refuted wrong_envelope "${buffered[@]}" ENVELOPE_AFTER_HEADER
	refuted torn,wrong_envelope "${buffered[@]}" PUBLISH_WITHOUT_RELEASE
	refuted overwritten "${buffered[@]}" EXTENT_NOT_MARKED_BUSY
	refuted torn,wrong_envelope,lost,overwritten "${buffered[@]}" READ_WITHOUT_CLAIMING
	refuted torn,wrong_envelope,lost,overwritten "${buffered[@]}" RETRACT_WHAT_IS_CLAIMED
	refuted leaked "${buffered[@]}" DATA_NOT_FREED
	refuted overwritten "${lazy[@]}" COARSE NO_CHECK_OF_DATA
	refuted overwritten "${wrapping[@]}" UNBUFFERED CONSUME_BEFORE_READING
	refuted stuck "${lazy[@]}" COARSE REPORT_TOO_SELDOM
}

test_readers_of_a_channel_come_and_go() {
	holds channel FIRST_READERS=0
	holds channel FIRST_READERS=2
}

test_mutants_of_the_channel_are_refuted() {
	refuted overwritten,torn channel FIRST_READERS=0 NO_FENCES_IN_WRITER
	refuted overwritten,torn channel FIRST_READERS=0 START_BEFORE_RANK_SLOT
	refuted wrong_start channel FIRST_READERS=0 NO_CHECK_PAST_HEAD
	refuted overwritten,torn channel FIRST_READERS=2 POSITION_NOT_RESET
}

test_no_wake_up_is_lost() {
	holds wait WAITERS=1
	holds wait WAITERS=2
}

test_mutants_of_the_wait_are_refuted() {
	local mutant
	for mutant in NO_FENCE_BEFORE_RINGING NO_FENCE_IN_STOP NO_FENCE_IN_CLOSE NO_SECOND_POLL RING_BEFORE_PUBLISHING \
		LISTEN_FOR_ANOTHER_EVENT NO_TICK; do
		refuted stuck wait WAITERS=1 "$mutant"
	done
	refuted stuck wait WAITERS=2 RINGS_NOT_COUNTED
	refuted stuck wait WAITERS=2 WAKE_ONLY_ONE
	refuted message_lost wait WAITERS=1 WATCH_AFTER_POLLING
	refuted gave_up_early wait WAITERS=1 NO_POLL_AT_DEADLINE
}

test_an_armed_fd_becomes_readable() {
	holds fd
}

test_mutants_of_the_fd_are_refuted() {
	local mutant
	for mutant in NO_SECOND_POLL NO_CHECK_FOR_STOP CLEAR_AFTER_POLLING BELL_UNCHANGED_AT_CLOSE; do
		refuted stuck fd "$mutant"
	done
}

test_the_biased_lock_has_one_holder() {
	holds lock
}

test_mutants_of_the_lock_are_refuted() {
	local mutant
	for mutant in NO_MEMBARRIER NO_WAIT_FOR_OWNER CHECK_BIAS_BEFORE_FLAG OWNER_MAY_CHANGE; do
		refuted two_holders,stale_data lock "$mutant"
	done
	refuted stale_data lock LEAVE_WITHOUT_RELEASE
	refuted stuck lock FLAG_NOT_CLEARED
}

test_pending_work_always_has_a_thread() {
	holds progress
}

test_mutants_of_progress_are_refuted() {
	local mutant
	for mutant in NO_WAKE_ON_LEAVE NO_PASS_ON_LEAVE SLEEP_WITHOUT_CHECK NO_WAKE_FOR_FIRST_WORK NO_WAKE_FOR_TASK \
		NEW_EVENTS_IGNORED WAITER_ADVANCES_NO_OTHERS; do
		refuted work_left progress "$mutant"
	done
	refuted slept_through progress NO_WAKE_AT_END
	refuted not_joined progress NO_RING_AT_STOP
	refuted not_joined progress SLEEP_OVERWRITES_STOP
}

# HOSTS has a digit for each rank. FAULTS bounds the faults of the kinds that are defined.
test_the_survivors_agree_whoever_dies() {
	holds agreement RANKS=4 HOSTS=1111 FAULTS=3 DEATHS
}

test_only_one_side_of_a_cut_goes_on() {
	holds agreement RANKS=3 HOSTS=123 FAULTS=3 DEATHS CUTS
	holds agreement RANKS=4 HOSTS=1122 FAULTS=1 CUTS NAMES
}

test_ranks_that_are_named_or_stuck_are_left_out() {
	local hosts
	for hosts in 111 112 122 123; do
		holds agreement RANKS=3 HOSTS=$hosts FAULTS=2 DEATHS CUTS NAMES STOPS
	done
}

test_ranks_that_have_seen_no_loss_are_brought_to_the_call() {
	holds agreement RANKS=3 HOSTS=123 FAULTS=2 DEATHS CUTS NAMES STOPS WORKING
	holds agreement RANKS=4 HOSTS=1123 FAULTS=1 CUTS NAMES STOPS WORKING
}

test_mutants_of_the_agreement_are_refuted() {
	local one=(agreement RANKS=3 HOSTS=111) three=(agreement RANKS=3 HOSTS=123)
	refuted disagreement "${three[@]}" FAULTS=2 CUTS NO_QUORUM
	refuted disagreement agreement RANKS=2 HOSTS=12 FAULTS=1 CUTS TIE_FOR_BOTH
	refuted disagreement "${three[@]}" FAULTS=2 DEATHS CUTS DEAD_NOT_COUNTED
	refuted disagreement "${three[@]}" FAULTS=2 CUTS CUT_LOOKS_LIKE_DEATH
	refuted disagreement "${three[@]}" FAULTS=2 NAMES NO_NOTICE
	refuted disagreement "${one[@]}" FAULTS=2 NAMES NOT_LEFT_OUT_ON_HOST
	refuted disagreement "${three[@]}" FAULTS=2 CUTS NAMES PLAN_NOT_ADOPTED
	refuted survivor_lost "${one[@]}" FAULTS=1 DEATHS NO_RELEASE
	refuted survivor_lost "${one[@]}" FAULTS=1 DEATHS NO_RELAY
	refuted survivor_lost "${one[@]}" FAULTS=0 CLOSED_MEMBER_EXCLUDED
	refuted stuck "${three[@]}" FAULTS=1 CUTS WORKING NO_EXCLUSION_NOTICE
	refuted stuck "${three[@]}" FAULTS=1 NAMES WORKING EXCLUSION_NOT_FORWARDED
}

run_tests 3>&1
