#!/bin/bash
# SPDX-License-Identifier: MIT
# berth sched.
# shellcheck source=selftests/support/tap.sh
source "$(dirname "$0")/../support/tap.sh"

size() {
	berth sched size --sessions 2 --micro-batches 3 --batch 6 --slots 9 --experts 288 \
		--to-ffn 7680 --to-attention 14336 "$@"
}

test_size_gives_both_layouts() {
	same '{"token_info_buf_size":1344,"token_data_offset":1536,"window_size":2489856}' "$(size --json | jq -c .ffn)"
	same '{"token_info_buf_size":3240,"token_data_offset":3584,"window_size":11615744}' \
		"$(size --batch 30 --json | jq -c .attention)"
	size --sessions 288 --batch 30 | grep -E '^ffn +940032 +940032 +1792530432 +\(1.7 GiB\)$'
}

test_bad_input_is_named() {
	gives 2 "to_ffn_bytes is 1023" size --to-ffn 1023
	gives 2 "--slots must be a number" size --slots 0
	gives 2 "--batch must be a number" size --batch 4294967297
	gives 2 "sessions is 2147483648" size --sessions 2147483648
	gives 2 "size needs --micro-batches" berth sched size --sessions 1
	gives 2 "usage:" berth sched show
	gives 2 "usage:" berth sched show --batch 1 name
	gives 0 "usage:" berth sched --help
	gives 1 "no context called nobody-$$ answers: this user has none here, or its process is frozen" berth sched show "nobody-$$"
}

peers() { berth sched show --json "$job.2" | jq -c "[.[0].peers[] | $1]"; }
has_served() { [[ $(peers '.rounds > 0' 2>/dev/null) == "[true,true]" ]]; }
has_all_ranks() { [[ $(berth sched show --json "$job" | jq -c 'map(.rank)') == "[0,1,2,3]" ]]; }
waits_for_rank_1() { [[ $(peers '[.state, .waiting_ns > 1e9]') == '[["present",false],["awaited",true]]' ]]; }

# Two sessions and two FFN ranks, of which a session is then frozen.
test_show_finds_the_slow_rank() {
	local job=show-$$ pid
	BERTH_CACHE_FILE=$tmp/cache berth run -n 4 -- env BERTH_JOB=$job "$BUILD/examples/moe" 100000 1 &
	eventually has_served
	eventually has_all_ranks
	pid=$(berth sched show --json "$job.1" | jq '.[0].pid')
	kill -STOP "$pid"
	eventually waits_for_rank_1
	berth sched show "$job.2" "$job.0" >"$tmp/output"
	kill -KILL "$pid"
	gives 0 "It has waited most for rank 1." cat "$tmp/output"
	grep -E "^$job.0: attention, pid [0-9]+, in host memory, running$" "$tmp/output"
	grep -E "session_num=2 +micro_batch_num=2" "$tmp/output"
	wait
}

test_moe_runs_untuned_where_tuning_is_read_only() {
	BERTH_CACHE_FILE=$tmp/none BERTH_CACHE_READ_ONLY=1 berth run -n 3 -- "$BUILD/examples/moe" 4 1 >"$tmp/output"
	same "2 1" "$(grep -c 'assumed that' "$tmp/output") $(grep -c 'f64 reference' "$tmp/output")"
}

run_tests
