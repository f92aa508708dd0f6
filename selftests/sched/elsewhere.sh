#!/bin/bash
# SPDX-License-Identifier: MIT
# The whole example on two hosts.
# shellcheck source=selftests/support/tap.sh
source "$(dirname "$0")/../support/tap.sh"
cd "$(dirname "$0")/../.." || exit

# One host has both attention ranks, and the other both FFN ranks.
test_moe_on_two_hosts() {
	need ip
	unshare --net --mount ip link add trial type veth 2>/dev/null ||
		skip "it cannot make network namespaces with veth here"
	# shellcheck disable=SC2016
	BERTH_JOB_KEY="a key for tests, and no secret" BERTH_CACHE_FILE=$tmp/cache \
		timeout 120 unshare --net --mount "$BUILD/hosts/network.sh" 2 bash -ec 'for host in 1 0; do
		ip netns exec host$host berth run -n 2 --hosts 2 --host-index $host --address host0 -- "$0" 6 2 &
		pids+=($!)
	done; wait ${pids[0]}; wait ${pids[1]}' "$BUILD/examples/moe" >"$tmp/output"
	same 2 "$(grep -c 'tokens/s.*of the f64 reference' "$tmp/output")"
}

run_tests
