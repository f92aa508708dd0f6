#!/bin/bash
# SPDX-License-Identifier: MIT
# The soak, with its jobs, regions and channels on the module.
# shellcheck source=selftests/support/tap.sh
source "$(dirname "$0")/../support/tap.sh"

regions_created() { awk '$1 == "created" { print $2 }' /sys/kernel/debug/berth/counters; }

test_the_soak_passes_on_the_module() {
	local before
	[[ ${SOAK_SECONDS:-} ]] || skip "it is long, so only make soak-vm runs it"
	ip link set lo up
	before=$(regions_created)
	"$BUILD/soak/soak" "$SOAK_SECONDS" | tee "$tmp/log"
	echo "the module has adopted $(($(regions_created) - before)) regions" >>"$tmp/log"
	sed 's/^/soak: /' "$tmp/log" >/dev/console
	grep -qx passed "$tmp/log"
	(($(regions_created) > before))
}

run_tests
