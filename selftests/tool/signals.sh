#!/bin/bash
# SPDX-License-Identifier: MIT
# Signals, terminals and wrappers under berth run. The quoted scripts are for other shells.
# shellcheck disable=SC2016
# shellcheck source=selftests/support/tap.sh
source "$(dirname "$0")/../support/tap.sh"

rank=$BUILD/helpers/log_signals
declare -A numbers=([INT]=02 [USR1]=10 [TERM]=15)

# Each goes before the rank's program, on a shell's command line.
wrappers=(
	''
	'timeout 100'
	'setsid'
	'setsid -w -f'
	"sh -c '\"\$@\"; exit' -"
	"bash -c 'trap : EXIT; \"\$@\"; exit' -"
)
forwarding_wrapper="sh -c 'trap \"kill \\\$!\" TERM; \"\$@\" & wait; wait' -"

state_of() { ps -o state= -p "$(<"$1")" || true; }
are_ready() { [[ -s $job.pid0 && -s $job.pid1 ]]; }
have_logged() { [[ -s $job.log0 && -s $job.log1 ]]; }
are_gone() { [[ $(state_of "$job.pid0")$(state_of "$job.pid1") != *[RSDT]* ]]; }
are_stopped() { [[ $(state_of "$job.pid0")$(state_of "$job.pid1") == TT ]]; }
are_running() { [[ $(state_of "$job.pid0")$(state_of "$job.pid1") == [RS][RS] ]]; }

new_job() {
	need_exec
	job=$(mktemp -dp "$tmp")/job
}

# start WRAPPER: runs two ranks, under a launcher that leads a session and ignores no signal.
start() {
	new_job
	setsid env --default-signal sh -c "exec berth run --no-bind -n 2 -- $1 \"\$@\"" - "$rank" "$job" &
	launcher=$!
	eventually are_ready
}

# open_terminal COMMAND: what is written to fd 3 is then typed at its terminal.
open_terminal() {
	need script
	mkfifo "$job.keys"
	SHELL=/bin/sh env --default-signal script -qefc "$1" /dev/null <"$job.keys" >"$job.screen" &
	launcher=$!
	exec 3>"$job.keys"
}

shows() { grep -q "$1" "$job.screen"; }

# finish SIGNAL WHAT: each rank got it once. A copy would come well within the pause.
finish() {
	eventually have_logged
	sleep 0.15
	touch "$job.end"
	wait "$launcher" || true
	eventually are_gone
	same "$2: ${numbers[$1]} ${numbers[$1]}" "$2: $(cat "$job".log[01] | xargs)"
}

# each_wrapper FUNCTION ARGUMENT...: calls it with each wrapper first, all at the same time.
each_wrapper() {
	local wrapper pid pids=()
	need_exec
	for wrapper in "${wrappers[@]}"; do
		"$1" "$wrapper" "${@:2}" &
		pids+=($!)
	done
	for pid in "${pids[@]}"; do
		wait "$pid"
	done
}

# send_once WRAPPER SIGNAL [-]: to the launcher or, with "-", to its process group.
send_once() {
	start "$1"
	kill "-$2" -- "${3:-}$launcher"
	finish "$2" "under \"$1\""
}

test_a_signal_to_the_launcher_arrives_once() {
	each_wrapper send_once TERM
	each_wrapper send_once INT
	each_wrapper send_once USR1
	send_once "$forwarding_wrapper" TERM
}

signal_stopped_ranks() {
	start "$1"
	kill -STOP "$(<"$job.pid0")" "$(<"$job.pid1")"
	eventually are_stopped
	kill -TERM "$launcher"
	finish TERM "stopped under \"$1\""
}

test_a_stopped_rank_is_continued_to_take_a_signal_that_ends_it() {
	signal_stopped_ranks ''
	signal_stopped_ranks "$forwarding_wrapper"
}

test_a_signal_to_the_launchers_group_arrives_once() {
	each_wrapper send_once TERM -
	send_once "$forwarding_wrapper" TERM -
}

press_ctrl_c() {
	new_job
	open_terminal "exec berth run --no-bind -n 2 -- $1 ${rank@Q} ${job@Q}"
	eventually are_ready
	printf '\003' >&3
	finish INT "under \"$1\""
}

test_ctrl_c_arrives_once() {
	need script
	need perl
	# It handles SIGINT and forwards nothing, as Python's subprocess.run() does.
	wrappers+=("perl -e '\$SIG{INT} = sub {}; exec @ARGV unless fork; wait'")
	each_wrapper press_ctrl_c
}

test_a_signal_to_the_launcher_and_the_supervisor_arrives_once() {
	start ''
	kill -TERM "$(pgrep -P "$launcher")" "$launcher"
	finish TERM "as from pkill -f"
}

test_a_program_that_handles_a_signal_decides_for_its_children() {
	start "sh -c 'sleep 100 & echo \$! >$tmp/child\$BERTH_RANK; exec \"\$@\"' -"
	kill -TERM "$launcher"
	eventually have_logged
	[[ $(state_of "$tmp/child0")$(state_of "$tmp/child1") == [RS][RS] ]]
	finish TERM "with a child"
	[[ $(state_of "$tmp/child0")$(state_of "$tmp/child1") != *[RSDT]* ]]
}

test_sigusr1_does_not_kill_a_wrapper() {
	start "sh -c '\"\$@\"; exit' -"
	kill -USR1 "$launcher"
	eventually have_logged
	touch "$job.end"
	wait "$launcher"
}

# kill_victim WRAPPER launcher|group|supervisor
kill_victim() {
	start "$1"
	case $2 in
	launcher) kill -KILL "$launcher" ;;
	group) kill -KILL -- "-$launcher" ;;
	supervisor) kill -KILL "$(pgrep -P "$launcher")" ;;
	esac
	eventually are_gone
}

test_nothing_outlives_a_killed_launcher() {
	each_wrapper kill_victim launcher
	each_wrapper kill_victim group
	each_wrapper kill_victim supervisor
}

# kill_by_name WRAPPER: as "killall -9 berth" would, but within the launcher's session.
kill_by_name() {
	local pids
	start "$1"
	mapfile -t pids < <(pgrep -s "$launcher" berth)
	kill -STOP "${pids[@]}"
	kill -KILL "${pids[@]}"
	eventually are_gone
}

test_nothing_outlives_a_kill_of_every_process_called_berth() {
	each_wrapper kill_by_name
}

# Both are stopped first, so that neither can act on the other's death.
test_nothing_outlives_a_kill_of_the_launcher_and_the_supervisor() {
	local supervisor
	start "sh -c '\"\$@\"; exit' -"
	supervisor=$(pgrep -P "$launcher")
	kill -STOP "$launcher" "$supervisor"
	kill -KILL "$supervisor" "$launcher"
	eventually are_gone
}

test_a_rank_reads_the_terminal_and_the_script_gets_it_back() {
	new_job
	open_terminal "berth run -n 1 sh -c 'read a; read b </dev/tty; echo got-\$a-\$b'; read c; echo then-\$c"
	printf 'one\ntwo\nthree\n' >&3
	eventually shows then-three
	shows got-one-two
}

test_ctrl_c_reaches_ranks_and_script_once_after_a_rank_has_read_the_terminal() {
	local wrapper="sh -c '[ \$BERTH_RANK = 1 ] && exec setsid \"\$@\"; read a; exec \"\$@\"' -"
	new_job
	open_terminal "trap 'echo interrupted' INT; berth run --no-bind -n 2 -- $wrapper ${rank@Q} ${job@Q}"
	echo >&3
	eventually are_ready
	printf '\003' >&3
	finish INT "after a read"
	shows interrupted
}

# suspend_and_resume WRAPPER
suspend_and_resume() {
	new_job
	open_terminal "exec bash --norc --noediting +o history -i"
	echo "berth run --no-bind -n 2 -- $1 ${rank@Q} ${job@Q}" >&3
	[[ $1 != *read* ]] || echo >&3
	eventually are_ready
	printf '\032' >&3
	eventually are_stopped
	eventually shows Stopped
	echo 'fg; exit' >&3
	eventually are_running
	printf '\003' >&3
	finish INT "under \"$1\""
}

test_ctrl_z_stops_the_job_and_fg_continues_it() {
	need script
	wrappers+=("sh -c 'read a; exec \"\$@\"' -")
	each_wrapper suspend_and_resume
}

test_a_background_job_that_reads_the_terminal_stops_until_fg() {
	new_job
	open_terminal "exec bash --norc --noediting +o history -i"
	echo "set -b; berth run -n 1 sh -c 'read a; echo got-\$a' &" >&3
	eventually shows Stopped
	printf 'fg; exit\none\n' >&3
	eventually shows got-one
}

run_tests
