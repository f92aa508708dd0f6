#!/bin/bash
# SPDX-License-Identifier: MIT
# The README's commands under gVisor, whose kernel differs from Linux in many details.
# The quoted scripts are for the sandbox's shells to expand.
# shellcheck disable=SC2016
# shellcheck source=selftests/support/tap.sh
source "$(dirname "$0")/../support/tap.sh"

# The sandbox sees the host's files, keeps its writes to itself, and has only loopback.
sandboxed() { timeout -k 5 120 runsc --rootless --network=none --root "$tmp/runsc" "do" "$@"; }

need_gvisor() {
	local output
	need runsc
	output=$(sandboxed true 2>&1) || skip "runsc cannot start a sandbox here: ${output##*$'\n'}"
}

test_the_readme_example_exits() {
	need_gvisor
	sandboxed berth run -n 4 -- "$BUILD/examples/allreduce" >"$tmp/output"
	same 4 "$(grep -c '^rank [0-3]: 4 8 12 16$' "$tmp/output")"
}

# These are the commands of "make run", with shorter sweeps. Each checks its own results.
test_the_main_job() {
	need_gvisor
	gives 0 "reference" sandboxed sh -ec '
		berth topo
		berth run -n 2 -- berth bench sendrecv --max 4M --iterations 3
		berth run -n 2 -- berth bench allreduce --max 4M --iterations 3
		BERTH_CACHE_FILE=/tmp/cache berth run -n 2 -- "$0" 4 1' "$BUILD/examples/moe"
}

test_regions_and_channels_close() {
	need_gvisor
	gives 0 "the steps add up to 5050" sandboxed sh -ec '
		berth run -n 2 -- "$0/weights"
		berth run -n 1 -- "$0/channel"' "$BUILD/examples"
}

test_a_seal_that_is_ignored_is_reported() {
	need_gvisor
	need /usr/bin/python3
	# 1033 is F_ADD_SEALS, and 16 is F_SEAL_FUTURE_WRITE.
	sandboxed /usr/bin/python3 -c 'import fcntl, mmap, os
fd = os.memfd_create("sealed", os.MFD_ALLOW_SEALING)
os.ftruncate(fd, 4096)
fcntl.fcntl(fd, 1033, 16)
mmap.mmap(fd, 4096)' || skip "this gVisor enforces the seal"
	gives 0 "other processes can still write" sandboxed "$BUILD/examples/persistent" weights 0123456789abcdef
}

test_berth_jobs_finds_a_stuck_rank() {
	need_gvisor
	gives 0 "in all-reduce 1812 for rank 1 (pid" sandboxed timeout 60 sh -ec '
		berth run -n 2 -- "$0" &
		until berth jobs | grep "in all-reduce 1812 for"; do sleep 0.1; done
		kill -KILL $!' "$BUILD/examples/stuck"
}

test_two_hosts_on_loopback() {
	need_gvisor
	gives 0 "rank 1: 2 4 6 8" sandboxed sh -ec '
		export BERTH_JOB_KEY=my-own-key-0123456 BERTH_SHM_DISABLE=1
		berth run -n 1 --hosts 2 --host-index 0 --address 127.0.0.1 -- "$0" &
		berth run -n 1 --hosts 2 --host-index 1 --address 127.0.0.1 -- "$0"
		wait $!' "$BUILD/examples/allreduce"
}

test_a_signal_reaches_a_wrapped_rank_and_a_killed_launcher_leaves_none() {
	need_gvisor
	gives 0 "logged 15" sandboxed timeout 60 sh -ec '
		berth run -n 1 -- timeout 100 "$0" "$1" &
		until grep -qs . "$1.pid0"; do sleep 0.02; done
		kill -TERM $!
		until grep -qs . "$1.log0"; do sleep 0.02; done
		kill -KILL $!
		while grep -qs ") [RS]" "/proc/$(cat "$1.pid0")/stat"; do sleep 0.02; done
		echo logged $(cat "$1.log0")' "$BUILD/helpers/log_signals" /dev/shm/job
}

test_a_failed_job_leaves_no_orphan() {
	need_gvisor
	gives 0 "status 3" sandboxed timeout 60 sh -c '
		berth run -n 1 -- sh -c "sleep 100 & echo \$! >$0; exit 3"
		echo status $?
		while grep -qs ") [RS]" "/proc/$(cat "$0")/stat"; do sleep 0.02; done' /dev/shm/pid
}

run_tests
