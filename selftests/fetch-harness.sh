#!/bin/bash
# SPDX-License-Identifier: MIT
# Unpacks the kselftest harness and checkpatch from Debian's Linux 6.12 source.
# usage: fetch-harness.sh FOLDER
set -euo pipefail
# shellcheck source=selftests/support/debian.sh
source "$(dirname "$0")/support/debian.sh"

echo "Fetching the test harness from linux-source-6.12"
mkdir -p "$1"
if ! unpack_linux_source -C "$1" --transform 's|.*/||' --wildcards --touch \
	'*/scripts/checkpatch.pl' '*/scripts/spelling.txt' '*/scripts/const_structs.checkpatch' \
	'*/tools/testing/selftests/kselftest.h' '*/tools/testing/selftests/kselftest_harness.h'; then
	echo "Copy kselftest.h and kselftest_harness.h from Linux 6.12's tools/testing/selftests to $1" >&2
	exit 1
fi
