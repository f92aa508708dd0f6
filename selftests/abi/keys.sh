#!/bin/bash
# SPDX-License-Identifier: MIT
# Prints the JSON keys of the tool's reports that need no module or live job. usage: keys.sh BUILD
set -euo pipefail
hosts=$1/hosts
PATH=$1/bin:$PATH
tmp=$(mktemp -d)
trap 'rm -rf "$tmp"' EXIT

# keys NAME ARGUMENTS...
keys() {
	berth "${@:2}" | jq -r --arg name "$1" \
		'paths | select(last | strings) | $name + " " + (map(if numbers // false then "[]" else "." + . end) | add)'
}

# It exits with 1, on finding this setting malformed.
doctor() { BERTH_SPIN_US=soon keys doctor doctor --json settings || (($? == 1)); }

{
	keys topo topo --json --root "$hosts/server"
	keys topo topo --json --root "$hosts/container"
	for file in docs/hosts/*.xml; do
		keys topo topo --json --file "$file"
		keys plan plan --json --file "$file" --hosts 2
	done
	BERTH_SYSROOT=$hosts/gpus keys run run -n 2 --dry-run --json -- true
	keys bench bench allreduce --max 8 -i 1 --json
	keys sched-size sched size --sessions 2 --micro-batches 2 --batch 4 --slots 2 --experts 4 \
		--to-ffn 512 --to-attention 512 --json
	keys cache-import cache import selftests/cache/fixtures/format-1.cache --json --db "$tmp/db"
	for action in ls show; do
		keys "cache-$action" cache "$action" --json --db "$tmp/db"
	done
	keys cache-prune cache prune '*' --json --db "$tmp/db"
	doctor
} | sed -E 's/\.(GPU|NIC)[0-9]+/.NAME/g' | LC_ALL=C sort -u
