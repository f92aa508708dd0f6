#!/bin/bash
# SPDX-License-Identifier: MIT
# Adds what is new to the baseline, unless something old has changed. usage: record.sh BUILD
set -euo pipefail
export BUILD=$1
abi=selftests/abi
new=$(mktemp -d)
trap 'rm -rf "$new"' EXIT

$abi/check.sh -r "$($abi/check.sh -l | grep -E ^test_keeps_the_)"
$abi/dump.sh "$BUILD/lib/libberth.so" >"$new/libberth.abi"
$abi/describe.py berth.h $abi/baseline/library.def >"$new/library.def"
$abi/describe.py uapi/linux/berth.h $abi/baseline/uapi.def >"$new/uapi.def"
$abi/declarations.py >"$new/declarations"
$abi/keys.sh "$BUILD" >"$new/json.keys"
cp "$new"/* $abi/baseline
