#!/bin/bash
# SPDX-License-Identifier: MIT
# The examples that need the module.
# shellcheck source=selftests/support/tap.sh
source "$(dirname "$0")/../support/tap.sh"

test_raw_ioctls_make_a_region_that_the_library_sees() {
	"$BUILD/examples/ioctl" page "$BUILD/examples/holders" >"$tmp/output"
	same "deaths: 1|region page is held by ioctl|the child reads a pinned page" \
		"$(sort -u "$tmp/output" | paste -sd '|')"
	"$BUILD/examples/ioctl" page berth region ls | grep -E 'published +4 KiB +4 KiB'
}

run_tests
