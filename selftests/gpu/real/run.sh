#!/bin/bash
# SPDX-License-Identifier: MIT
# Runs GPU tests on this host's driver. usage: run.sh BUILD TEST...
# A test is a program, a script or a file of pytest's. Without a GPU they are all skipped, with the reason.
set -eu
build=$1
shift

driver=$("$build/bin/berth" topo --json | sed -n '/^  "driver": {/,/^  }/p')
field() { sed -n "s/^ *\"$1\": \"\(.*\)\",\?$/\1/p" <<<"$driver"; }
state=$(field state)
if [[ -z $state ]]; then
	echo "berth topo did not report on the driver" >&2
	exit 1
elif [[ $state != ready ]]; then
	echo "skipped all $# sets of tests: $(field lacks)"
	exit 0
fi
echo "on $(field platform) $(field version), with: $(field name | paste -sd, | sed 's/,/, /g')"

# The runner clears these, but on a shared host they say which GPUs may be used.
for variable in BERTH_GPU {CUDA,HIP,ROCR}_VISIBLE_DEVICES; do
	[[ ! -v $variable ]] || export "BERTH_TEST_$variable=${!variable}"
done
tests=()
for test; do
	[[ $test == *.sh || $test == *.py ]] && tests+=("$build:$test") || tests+=("$test")
done
BERTH_TEST_GPU=real exec "$(dirname "$0")/../../run.sh" "${tests[@]}"
