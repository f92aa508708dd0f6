#!/bin/bash
# SPDX-License-Identifier: MIT
# berth status, berth region and berth jobs, with the module.
# shellcheck source=selftests/support/tap.sh
source "$(dirname "$0")/../support/tap.sh"

abi=$(dirname "$0")/../abi
key=0123456789abcdef
persist() {
	echo 8M >/sys/module/berth/parameters/max_persistent_bytes
	taskset -c 2 "$BUILD/examples/persistent" "$1" "${2:-$key}"
}
as_user() { setpriv --reuid 1000 --regid 1000 --groups 900 "$@"; }
has_a_job() { berth region ls | grep -q 'job  *published'; }

test_an_empty_module() {
	gives 0 "berth module $(berth --version | cut -d ' ' -f 2)" berth status
	gives 0 "No regions." berth status
	same "[]" "$(berth region ls --json)"
	echo 1 >/sys/module/berth/parameters/draining
	gives 0 "draining" berth status
	same '[true,null,4096]' "$(berth status --json | jq -c '[.draining, .limits.max_cgroup_bytes, .limits.max_user_regions]')"
	gives 0 $'berth_max_cgroup_bytes +Inf\n' berth status --prometheus
}

test_a_region_without_holders_is_orphaned_on_its_node() {
	gives 0 "loaded; the last weight is 1048575" persist weights
	gives 0 "attached; the last weight is 1048575" persist weights
	same '[0,4194304,0]' "$(berth status --json | jq -c '[.nodes[].orphaned_bytes]')"
	gives 0 'berth_node_pinned_bytes{node="1"} 4194304' berth status --prometheus
	berth status | grep -E 'region +expiring +4 MiB +4 MiB +4 MiB +1 +weights$'
	gives 0 "it expires in" berth region ls
	berth region rm weights
}

test_holders_come_with_their_cgroups() {
	local rank
	mkdir -p "/sys/fs/cgroup/pod one"
	(
		echo 0 >"/sys/fs/cgroup/pod one/cgroup.procs"
		BERTH_JOB=serve BERTH_RANKS=2 BERTH_RANK=0 exec "$BUILD/examples/allreduce"
	) &
	rank=$!
	eventually has_a_job
	gives 0 "pid $rank allreduce, uid 0, creator, cgroup /pod\x20one" berth status
	same "[$rank,\"/pod one\",\"present\"]" "$(berth region ls --json | jq -c '.[0].holders[0] | [.pid, .cgroup, .state]')"
	gives 0 'kind="job",name="serve"} 1' berth status --prometheus
	gives 0 "its memory stays with 1 holder" berth region rm serve
	gives 0 unnamed berth region ls
	kill $rank
}

keys() { jq -r --arg name "$1" -f "$abi/keys.jq" | sort -u; }

test_the_json_keeps_its_keys() {
	BERTH_JOB=serve BERTH_RANKS=2 BERTH_RANK=0 "$BUILD/examples/allreduce" &
	eventually has_a_job
	persist weights
	berth status --json >"$tmp/status"
	same "$(<"$abi/baseline/status.keys")" "$(keys status <"$tmp/status")"
	same "$(jq .regions "$tmp/status" | keys region)" "$(berth region ls --json | keys region)"
	berth region rm weights
	kill $!
}

test_a_user_sees_and_removes_by_the_key() {
	persist weights
	gives 0 "Not shown: 1 of the host's 1 regions" as_user berth status
	gives 1 "there is no region weights" as_user berth region rm weights
	BERTH_JOB_KEY=not-$key gives 1 "there is no region" as_user berth region rm weights
	BERTH_JOB_KEY=$key gives 0 weights as_user berth region ls
	BERTH_JOB_KEY=$key as_user berth region rm weights
}

test_two_regions_of_one_name_are_removed_by_id() {
	persist weights
	unshare --ipc "$BUILD/examples/persistent" weights another-$key
	gives 2 "2 regions are named weights" berth region rm weights
	gives 2 "an id must be a number" berth region rm --id weights
	# shellcheck disable=SC2046
	gives 1 "there is no region 999999" berth region rm --id 999999 $(berth region ls --json | jq '.[].id')
}

test_a_name_forges_no_row_metric_or_escape() {
	local name=$'x"} 1\nberth_up 0\n    7  region\e[2J\xc2\x9b\\' format
	persist "$name"
	persist $'\xff'
	for format in "" --json --prometheus; do
		berth status $format >"$tmp/output"
		same 0 "$(tr -d ' -~\n' <"$tmp/output" | wc -c)"
		same 0 "$(grep -cE '^(berth_up 0| +7  region\\)' "$tmp/output")"
	done
	same "" "$(grep -vE '^(# |berth_[a-z_]+(\{([a-z]+="([^"\\]|\\\\)*",?)+\})? [0-9+Inf]+$)' "$tmp/output")"
	same "$name" "$(berth region ls --json | jq -r '.[0].name')"
	# As the table prints them.
	berth region ls | awk '$2 == "region" { print $NF }' | while read -r name; do
		berth region rm "$name"
	done
}

test_moe_runs_on_the_module() {
	BERTH_MODULE=require BERTH_CACHE_FILE=$tmp/cache berth run -n 2 -- "$BUILD/examples/moe" 1 1 >"$tmp/output" &
	until berth region ls | grep -q 'region  *published .* 96 MiB  *96 MiB'; do
		kill -0 $! || fail "the weights never were a pinned region of the module: $(<"$tmp/output")"
		sleep 0.5
	done
	wait $!
	gives 0 "of the f64 reference" cat "$tmp/output"
}

is_stuck() { berth jobs serve 2>&1 | grep -q "rank 0 has waited .* in all-reduce 1812 for rank 1 (pid [0-9]*, stopped)"; }

test_jobs_shows_a_job_to_its_user_and_to_root_without_its_key() {
	local rank pids=()
	for rank in 0 1; do
		BERTH_MODULE=require BERTH_JOB=serve BERTH_JOB_KEY=$key BERTH_RANKS=2 BERTH_RANK=$rank \
			setpriv --reuid 1000 --regid 1000 --groups 900 unshare --user --ipc --net "$BUILD/examples/stuck" &
		pids+=($!)
	done
	until is_stuck; do
		kill -0 "${pids[@]}"
	done
	same "[[${pids[0]},[1]],[${pids[1]},[]]]" "$(as_user berth jobs --json | jq -c '.[0].ranks | map([.pid, .waiting_for])')"
	same "[]" "$(setpriv --reuid 1001 --regid 1001 --groups 900 berth jobs --json 2>&1)"
	kill -CONT "${pids[1]}"
	wait "${pids[0]}"
	wait "${pids[1]}"
}

has_state() { berth jobs serve | grep -qE "^ +0 +[0-9]+ .* $1 "; }

test_jobs_shows_a_frozen_rank_as_stopped() {
	local cgroup=/sys/fs/cgroup/paused
	mkdir $cgroup
	(
		echo 0 >$cgroup/cgroup.procs
		BERTH_JOB=serve BERTH_RANKS=2 BERTH_RANK=0 exec "$BUILD/examples/stuck"
	) &
	eventually has_state waiting
	echo 1 >$cgroup/cgroup.freeze
	eventually has_state stopped
	echo 0 >$cgroup/cgroup.freeze
	eventually has_state waiting
}

has_two_reports() { (($(grep -c '^berth module' "$tmp/output") >= 2)); }

test_watch_goes_on_and_leaves_the_module_free() {
	berth status --watch=1 >"$tmp/output" &
	eventually has_two_reports
	eventually grep -qx 0 /sys/module/berth/refcnt
	same 0 "$(tr -d ' -~\n' <"$tmp/output" | wc -c)"
}

run_tests
