#!/bin/bash
# SPDX-License-Identifier: MIT
# berth run. The quoted scripts are for the ranks' shells to expand.
# shellcheck disable=SC2016
# shellcheck source=selftests/support/tap.sh
source "$(dirname "$0")/../support/tap.sh"

is_gone() { [[ $(ps -o state= -p "$1") != [RSDT] ]]; }

test_identity() {
	berth run -n 3 -- sh -c 'echo $BERTH_RANK/$BERTH_RANKS $BERTH_JOB ${#BERTH_JOB_KEY}' | sort >"$tmp/out"
	same "0/3 1/3 2/3" "$(cut -d' ' -f1 "$tmp/out" | xargs)"
	same 1 "$(cut -d' ' -f2- "$tmp/out" | sort -u | grep -c ' 32$')"
	if grep -q "$(berth run -n 1 printenv BERTH_JOB)" "$tmp/out"; then
		fail "two jobs have one name"
	fi
	same "my job" "$(berth run -n 1 --job "my job" printenv BERTH_JOB)"
	same "my-own-key-0123456" "$(BERTH_JOB_KEY=my-own-key-0123456 berth run -n 1 printenv BERTH_JOB_KEY)"
}

test_the_variables_of_torchrun_are_set() {
	local show='echo $RANK/$WORLD_SIZE,$LOCAL_RANK/$LOCAL_WORLD_SIZE,$GROUP_RANK/$GROUP_WORLD_SIZE,$MASTER_ADDR'
	export RANK=7 WORLD_SIZE=8 LOCAL_RANK=3 LOCAL_WORLD_SIZE=4 GROUP_RANK=1 MASTER_ADDR=stale MASTER_PORT=1
	same "0/2,0/2,0/1,127.0.0.1 1/2,1/2,0/1,127.0.0.1" "$(berth run -n 2 sh -c "$show" | sort | xargs)"
	same 1 "$(berth run -n 2 printenv MASTER_PORT | sort -u | grep -cvx 1)"
	same "4/6,0/2,2/3,first 5/6,1/2,2/3,first" "$(BERTH_JOB_KEY=my-own-key-0123456 \
		berth run -n 2 --hosts 3 --host-index 2 --address first sh -c "$show" | sort | xargs)"
}

test_the_variables_of_an_outer_torchrun_are_unset() {
	same "" "$(TORCHELASTIC_RUN_ID=a TORCHELASTIC_USE_AGENT_STORE=True ROLE_RANK=1 LOCAL_SIZE=4 \
		berth run -n 1 sh -c 'echo $TORCHELASTIC_RUN_ID$TORCHELASTIC_USE_AGENT_STORE$ROLE_RANK$LOCAL_SIZE')"
	same mine "$(ROLE_NAME=mine berth run -n 1 printenv ROLE_NAME)"
}

# store_of HOST OPTION...: prints the MASTER_ADDR and MASTER_PORT that this host of two gets.
store_of() {
	BERTH_JOB_KEY=my-own-key-0123456 berth run -n 1 --hosts 2 --host-index "$@" sh -c 'echo $MASTER_ADDR $MASTER_PORT'
}

test_several_hosts_agree_on_the_address_of_torchs_store() {
	local store
	store=$(store_of 0 --address first)
	[[ $store == "first 1"[5-9]??? ]] || fail "$store"
	same "$store" "$(store_of 1 --address first,other)"
	same "$store" "$(MASTER_PORT=7 TORCHELASTIC_RUN_ID=outer store_of 1 --address first)"
	same "$store" "$(MASTER_PORT=7 BERTH_RUN_SOCKET=outer store_of 1 --address first)"
	[[ $(store_of 0 --address first --job other) != "$store" ]] || fail "two names give one port"
	[[ $(store_of 0 --address first:4000) != "$store" ]] || fail "two addresses give one port"
	export MASTER_PORT=7
	same "first 7" "$(store_of 1 --address first:4000)"
	for address in fd00::1 '[fd00::1]' '[fd00::1]:4000'; do
		same "fd00::1 7" "$(store_of 1 --address "$address")"
	done
}

test_the_port_is_kept_for_torchs_store() {
	local isolated=(unshare --map-root-user --net sh -ec 'echo 40000 40001 >/proc/sys/net/ipv4/ip_local_port_range; exec "$@"' -)
	need python3
	berth run -n 1 python3 -c 'import os, socket
socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"]))).close()'
	"${isolated[@]}" true 2>/dev/null || skip "it cannot limit the ports of a network namespace here"
	# Two jobs that run at once take the two free ports, and a third still starts.
	same "29500 40000 40001" "$("${isolated[@]}" berth run -n 1 sh -c 'echo $MASTER_PORT
		berth run -n 1 sh -c "printenv MASTER_PORT; berth run -n 1 printenv MASTER_PORT"' | sort | xargs)"
}

test_each_rank_has_its_own_cpus() {
	export CUDA_VISIBLE_DEVICES=
	(($(nproc) >= 2)) || skip "this needs two CPUs"
	same 2 "$(berth run -n 2 grep Cpus_allowed_list /proc/self/status | sort -u | wc -l)"
	same "$(nproc)" "$(berth run -n 2 nproc | awk '{ sum += $1 } END { print sum }')"
	same "$(nproc)" "$(berth run -n 2 --no-bind nproc | sort -u)"
	gives 0 "rank 1 runs on CPUs" berth run -v -n 2 true
}

test_host_policies() {
	local cpus first last
	export CUDA_VISIBLE_DEVICES=
	cpus=$(grep -oP 'Cpus_allowed_list:\s*\K.*' /proc/self/status)
	first=${cpus%%[,-]*} last=${cpus##*[,-]}
	same "0:$last 1:$first" "$(berth run -n 2 "--host-policy=gpu_0,cpu-cores=$last" --host-policy "gpu_1,cpu-cores=$first" \
		sh -c 'echo $BERTH_RANK:$(grep -oP "Cpus_allowed_list:\s*\K.*" /proc/self/status)' | sort | xargs)"
	same "1 1" "$(berth run -n 2 --host-policy "cpu,cpu-cores=$cpus" --host-policy "mine,cpu-cores=$last" --policy mine nproc | xargs)"
	gives 0 'no rank takes "mine,cpu-cores=all"' berth run -n 1 --host-policy mine,cpu-cores=all true
	gives 2 'no host policy is called "mine"' berth run -n 1 --policy mine true
	gives 2 '"other,cpu-cores=0-1x"' berth run -n 1 --host-policy other,cpu-cores=0-1x true
	gives 2 "takes no policy" berth run -n 1 --no-bind --policy cpu true
}

test_memory_is_bound() {
	local node output
	[[ -e /proc/self/numa_maps ]] || skip "this kernel has no NUMA"
	node=$(grep -oP 'Mems_allowed_list:\s*\K[0-9]+' /proc/self/status)
	output=$(berth run -n 1 --host-policy "cpu,numa-node=$node" head -n 1 /proc/self/numa_maps 2>&1)
	[[ $output != *"set_mempolicy: "@(Operation not permitted|Function not implemented)* ]] || skip "set_mempolicy is denied here"
	[[ $output == *" bind:$node "* ]] || fail "$output"
}

test_dry_run() {
	export BERTH_SYSROOT=$BUILD/hosts/gpus
	diff - <(berth run -n 4 --dry-run --host-policy gpu_1,numa-node=250 --host-policy gpu_3,cpu-cores=6-N:2/8 touch "$tmp/ran") <<-'END'
		rank  policy    GPU                 memory              node  cores  CPUs
		   0  derived   0 at 0000:03:00.0   preferring node 0      0      2  0-1,8-9
		   1  gpu_1     1 at 0000:04:00.0   bound to node 250      -      0  as inherited
		   2  derived   2 at 0000:81:00.0   preferring node 8      8      2  4-5,12-13
		   3  gpu_3     3 at 0000:82:00.0   as inherited           8      2  6-7,14-15
	END
	[[ ! -e $tmp/ran ]]
	gives 2 "no such GPU" berth run -n 1 --dry-run --policy gpu_4
	gives 2 "not beside GPU 0" env "BERTH_SYSROOT=$BUILD/hosts/container" berth run -n 1 --dry-run --strict
	need jq
	same '[[3,8],[3,8]]' "$(berth run -n 2 --dry-run --json --policy gpu_3 | jq -c '[.ranks[] | [.gpu, .node]]')"
	same '[[null,0],[null,8]]' "$(berth run -n 2 --dry-run --json --policy cpu | jq -c '[.ranks[] | [.memory, .node]]')"
}

test_places_are_told_by_the_ranks_of_the_whole_job() {
	local last_host=(berth run -n 2 --hosts 3 --host-index 2 --address unused)
	same "rank 4 5" "$("${last_host[@]}" --dry-run | awk '{ print $1 }' | xargs)"
	BERTH_JOB_KEY=my-own-key-0123456 gives 0 "rank 5 runs on" "${last_host[@]}" -v true
	need jq
	same '[4,5]' "$("${last_host[@]}" --dry-run --json | jq -c '[.ranks[].rank]')"
}

test_only_rank_0_reads_the_input() {
	same "0:text 1:" "$(echo text | berth run -n 2 sh -c '[ $BERTH_RANK = 1 ] || sleep 0.1; echo $BERTH_RANK:$(cat)' | sort | xargs)"
}

test_a_failure_stops_the_rest_and_gives_its_status() {
	gives 7 "rank 1 exited with status 7" berth run -n 3 sh -c '[ $BERTH_RANK != 1 ] || exit 7; exec sleep 600'
	gives 137 "rank 2 was killed by signal 9" berth run -n 3 sh -c '[ $BERTH_RANK != 2 ] || kill -9 $$; exec sleep 600'
}

test_ranks_that_ignore_sigterm_and_their_children_are_stopped_too() {
	[[ $(head -c 2 "$BUILD/bin/berth") != '#!' ]] || skip "no process can adopt orphans under qemu-user"
	gives 3 "rank 0" berth run -n 2 sh -c '
		if [ $BERTH_RANK = 0 ]; then until [ -s $0 ]; do sleep 0.01; done; exit 3; fi
		trap "" TERM; (trap - TERM; exec sleep 600) & echo $! >$0; wait' "$tmp/pid"
	is_gone "$(<"$tmp/pid")"
}

test_children_from_before_the_job_are_spared() {
	sh -c '(until [ -e $0.go ]; do sleep 0.02; done; touch $0.lived) & exec berth run -n 1 false' "$tmp/r" || true
	touch "$tmp/r.go"
	eventually test -e "$tmp/r.lived"
}

# Rank 1 leaves the job and ends later than rank 0, which fails for want of it.
test_the_status_is_that_of_the_cause() {
	gives 3 "rank 1 exited with status 3" berth run -n 2 sh -c '
		[ $BERTH_RANK = 1 ] || exec berth bench allreduce
		$0; sleep 0.5; exit 3' "$BUILD/examples/event_loop"
}

test_keep_going() {
	gives 5 survived berth run -k -n 2 sh -c '[ $BERTH_RANK = 1 ] || exit 5; sleep 0.6; echo survived'
}

test_signals_are_forwarded() {
	local status=0
	berth run -n 2 sh -c 'trap "touch $0.usr$BERTH_RANK" USR1; touch $0.up$BERTH_RANK
		while :; do sleep 0.02; done' "$tmp/r" &
	eventually test -e "$tmp/r.up0" -a -e "$tmp/r.up1"
	kill -USR1 $!
	eventually test -e "$tmp/r.usr0" -a -e "$tmp/r.usr1"
	kill -TERM $!
	wait $! || status=$?
	same 143 $status
}

test_ranks_die_with_the_launcher() {
	berth run -n 1 sh -c 'echo $$ >$0; exec sleep 600' "$tmp/pid" &
	eventually test -s "$tmp/pid"
	kill -9 $!
	eventually is_gone "$(<"$tmp/pid")"
}

test_bad_usage() {
	gives 2 "-n is missing" berth run true
	gives 2 "the command is missing" berth run -n 2
	gives 2 'from 1 to 256, not "257"' berth run -n 257 true
	gives 2 "no option -np; use -n" berth run -np 2 true
	gives 2 'not "2x"' berth run -n 2x true
	gives 127 'cannot run "/no/such"' berth run -n 2 /no/such
}

run_tests
