#!/bin/bash
# SPDX-License-Identifier: MIT
# Runs this folder's tests on the host's GPUs. usage: run [TEST...], as named in tests.list
set -eu
cd "$(dirname "$0")"
export LD_LIBRARY_PATH=$PWD/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
bin/berth --version >/dev/null 2>&1 || export BERTH_TEST_LOADER=$PWD/libc/loader

tests=("$@")
(($#)) || mapfile -t tests <tests.list
exec selftests/gpu/real/run.sh . "${tests[@]}"
