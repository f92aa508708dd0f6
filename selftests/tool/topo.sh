#!/bin/bash
# SPDX-License-Identifier: MIT
# berth topo, and the tool's front door.
# shellcheck source=selftests/support/tap.sh
source "$(dirname "$0")/../support/tap.sh"

test_usage() {
	gives 2 "usage: berth" berth
	gives 0 "berth 0." berth --version
	gives 2 'no command "tpo"' berth tpo
	for command in topo run bench; do
		gives 0 "usage: berth $command" berth $command --help
		gives 2 "no option --nope" berth $command --nope
	done
	gives 2 "--root needs a value" berth topo --root
	gives 2 "/no/such" berth topo --root /no/such
	gives 1 "cannot write" sh -c 'berth topo >/dev/full'
}

test_tree() {
	diff - <(berth topo --root "$BUILD/hosts/container") <<-'END'
		Made-up server: 2 packages, 8 cores, 16 CPUs, 3 NUMA nodes

		node 0: 64 GiB, 58.6 GiB free
		  CPUs 0-3,8-11: 4 cores of package 0
		  caches: 4 x 48 KiB L1d, 4 x 32 KiB L1i, 4 x 2 MiB L2, 1 x 32 MiB L3
		  0000:00:01.0  bridge  8086:1234  16 GT/s x16
		    0000:01:00.0  bridge  1000:1234  16 GT/s x16
		      0000:02:00.0  bridge  1000:1234  16 GT/s x16
		        0000:03:00.0  gpu     10de:1234  16 GT/s x16
		      0000:02:01.0  bridge  1000:1234  16 GT/s x16
		        0000:04:00.0  nic     15b3:1234  8 GT/s x8  ib0,mlx5_0

		node 8: 64 GiB, 58.6 GiB free
		  CPUs 4-7,12-15: 4 cores of package 1
		  caches: 4 x 48 KiB L1d, 4 x 32 KiB L1i, 4 x 2 MiB L2, 1 x 32 MiB L3
		  0000:80:01.0  bridge  8086:1234  16 GT/s x16
		    0000:81:00.0  gpu     1002:1234  2.5 GT/s x8 (of 32 GT/s x16)

		node 250: 16 GiB, 15.6 GiB free
		  no CPUs

		distances    0    8  250
		  node 0    10   21   80
		  node 8    21   10   40
		  node 250  80   40   10

		allowed: CPUs 4-6,12-14, memory on nodes 8, a quota of 2.5 CPUs, a memory limit of 64 MiB
	END
	gives 0 "0000:00:03.0  storage" berth topo --all --root "$BUILD/hosts/server"
	gives 0 "node unknown" berth topo --root "$BUILD/hosts/vm"
}

test_json() {
	need jq
	berth topo --json --root "$BUILD/hosts/container" >"$tmp/json"
	same '[16,[21,10,40],[8],2500]' "$(jq -c '[(.cpus | length), .nodes[1].distances, .allowed.nodes, .allowed.quota_millicpus]' "$tmp/json")"
	same '["0000:02:01.0",{"mts":8000,"width":8},["ib0","mlx5_0"]]' "$(jq -c '.pci[] | select(.kind == "nic") | [.parent, .link, .names]' "$tmp/json")"
	same null "$(berth topo --json --root "$BUILD/hosts/vm" | jq '.pci[0].node')"
	same "$(nproc)" "$(berth topo --json | jq '.allowed.cpus | length')"
}

run_tests
