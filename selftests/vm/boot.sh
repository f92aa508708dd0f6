#!/bin/bash
# SPDX-License-Identifier: MIT
# Boots a guest that tests the module, and keeps its TAP output and, beside that, its console.
# usage: boot.sh KERNEL MODULE ROOT RESULTS [PATTERN]
set -euo pipefail
kernel=$1 module=$2 results=$4 console=${4%.tap}.console
initrd=$(mktemp)
trap 'rm -f "$initrd"' EXIT
{
	cat "$3"
	basename "$module" | cpio --quiet -o -H newc -R 0:0 -D "$(dirname "$module")"
	[[ ! -d ${kernel%/*}/drivers ]] || (cd "${kernel%/*}" && find drivers | cpio --quiet -o -H newc -R 0:0)
} >"$initrd"

# Nodes 0 and 1 have two CPUs each, and node 2 has only memory.
machine=(-machine "q35,accel=tcg" -cpu "max,la57=off,erms=off,fsrm=off" -smp "4,sockets=2,cores=2" -m 3G
	-device intel-iommu)
for node in 0 1 2; do
	machine+=(-object "memory-backend-ram,id=ram$node,size=1G" -numa "node,nodeid=$node,memdev=ram$node")
done
machine+=(-numa "cpu,node-id=0,socket-id=0" -numa "cpu,node-id=1,socket-id=1"
	-numa "dist,src=0,dst=1,val=21" -numa "dist,src=0,dst=2,val=30" -numa "dist,src=1,dst=2,val=17")
# On node 1, a root port leads to a switch with a display and a NIC.
machine+=(-device "pxb-pcie,id=host,bus_nr=128,numa_node=1"
	-device "pcie-root-port,id=root,bus=host,chassis=1" -device "x3130-upstream,id=switch,bus=root"
	-device "xio3130-downstream,id=down0,bus=switch,chassis=2" -device "bochs-display,bus=down0,romfile="
	-device "xio3130-downstream,id=down1,bus=switch,chassis=3" -device "e1000e,bus=down1,romfile=")

arguments="console=ttyS0 quiet panic=-1 oops=panic no_timer_check tsc=reliable intel_iommu=on mitigations=off"
arguments+=" slub_debug=FZPU,kmalloc-* cryptomgr.notests"
# A CPU waits for others that the host may not be running: spare them the shootdowns, and be patient.
arguments+=" numa_balancing=disable rcupdate.rcu_cpu_stall_timeout=300 watchdog_thresh=60"
arguments+=" ONLY=${5:-} BERTH_TEST_SEED=${BERTH_TEST_SEED:-} SOAK_SECONDS=${SOAK_SECONDS:-}"
rm -f "$results"
timeout "${VM_SECONDS:-3000}" qemu-system-x86_64 -nodefaults -display none -no-reboot "${machine[@]}" \
	-serial "file:$console" -serial "file:$results" -kernel "$kernel" -initrd "$initrd" \
	-append "$arguments" </dev/null 2>>"$console.qemu" || true

if ! grep -q '^1\.\.' "$results" 2>/dev/null; then
	{
		echo
		tail -n 60 "$console" "$console.qemu" | sed 's/^/# /'
		echo "not ok 0 the guest ran to its end"
	} >>"$results"
fi
rm -f "$console.qemu"
