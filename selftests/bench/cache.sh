#!/bin/bash
# SPDX-License-Identifier: MIT
# berth's cache beside LMDB. usage: cache.sh BUILD [CASE]...
set -uo pipefail
build=$1
shift
# shellcheck source=selftests/bench/turns.sh
source "$(dirname "$0")/turns.sh"

cases=(cache.{hit,first} cache.{open,import}.{100000,1000000})
(($# == 0)) || cases=("$@")

cpu=$(awk '/^Cpus_allowed_list/ { print $2 + 0 }' /proc/self/status)
enter berth 1 taskset -c "$cpu" "$build/bench/cache-berth" {}
if [[ -x $build/bench/cache-lmdb ]]; then
	enter LMDB 1 taskset -c "$cpu" "$build/bench/cache-lmdb" {}
else
	say "skipped LMDB, which is not installed"
fi

mapfile -t quick < <(printf '%s\n' "${cases[@]}" | grep -v import)
mapfile -t imports < <(printf '%s\n' "${cases[@]}" | grep import)
# Imports come first, since they leave the stores that the others use.
((${#imports[@]} == 0)) || compete "${BENCH_ROUNDS:-5}" "${imports[@]}"
((${#quick[@]} == 0)) || compete "${BENCH_ROUNDS:-15}" "${quick[@]}"
dismiss
report | sort -V
