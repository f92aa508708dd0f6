#!/bin/bash
# SPDX-License-Identifier: MIT
# The guest's first process. It runs each test by itself, and fails it too if it
# leaves anything in the module or the kernel has complained.
export PATH=/bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
mkdir /dev/shm
ln -s /proc/self/fd /dev/fd
chmod 1777 /tmp
# This is the default from Linux 5.16, and the tests of limits count on it.
ulimit -l 8192
mount -t debugfs debug /sys/kernel/debug
mount -t tracefs trace /sys/kernel/tracing
mount -t cgroup2 cgroup /sys/fs/cgroup
echo +memory +cpuset >/sys/fs/cgroup/cgroup.subtree_control
stty -F /dev/ttyS1 raw
exec >/dev/ttyS1 2>&1

programs=()
# shellcheck source=/dev/null
source /plan
export BUILD BERTH_TEST_GUEST=1
[[ $BERTH_TEST_SEED ]] || unset BERTH_TEST_SEED
# Four CPUs that are emulated on fewer gain nothing by spinning.
export BERTH_SPIN_US=0
number=0
parameters=/sys/module/berth/parameters

report() {
	number=$((number + 1))
	echo "$1 $number $2"
}

is_empty() {
	local name value
	while read -r name value; do
		[[ $name != created ]] || return 0
		((value == 0)) || return 1
	done </sys/kernel/debug/berth/counters
	return 1
}

# Messages at the level of a warning or above, which takes in every splat. Those left out come
# of emulation, of tests' deliberate calls, of a module that is not signed, and of Soft-RoCE.
# Soft-RoCE logs status 2 for a packet that it could not address or send. The test checks that all data
# arrived, and an error of memory protection has another status.
complaints() {
	dmesg -rc | grep '^<[0-4]>' | grep -v -e 'hrtimer: interrupt took' -e 'replenish lagged' \
		-e 'deprecated remap_file_pages' -e '__vm_enough_memory: pid' -e 'taints kernel' \
		-e 'speed is unknown' -e 'do_complete: non-flush error status = 2$'
}

await_empty() {
	for _ in {1..100}; do
		! is_empty || return 0
		sleep 0.1
	done
	return 1
}

check_aftermath() {
	local name status=0
	if ! await_empty; then
		echo "the module is not empty:"
		cat /sys/kernel/debug/berth/{counters,regions}
		status=1
		# For the next test's sake.
		kill -KILL -1
		echo 0 >$parameters/persist_seconds
		await_empty
	fi
	for name in "${!defaults[@]}"; do
		echo "${defaults[$name]}" >"$parameters/$name"
	done
	! complaints && return $status
}

run() {
	local title=${1#*tests/}:$2 start=$SECONDS output status=0
	[[ $title == *$ONLY* ]] || return 0
	"$1" -r "$2" >/tmp/output 2>&1 </dev/null || status=1
	check_aftermath >>/tmp/output 2>&1 || status=1
	output=$(</tmp/output)
	if ((status)) || [[ $output != *"ok 1 "* ]]; then
		echo "# ${output//$'\n'/$'\n'# }"
		report "not ok" "$title"
	elif [[ $output =~ \#\ SKIP[^$'\n']* ]]; then
		report ok "$title ${BASH_REMATCH[0]}"
	else
		report ok "$title"
	fi
	echo "$title took $((SECONDS - start)) s" >/dev/console
}

# Booting has its own complaints.
dmesg -c >/dev/null
insmod /berth.ko && chgrp 900 /dev/berth
if complaints || ! is_empty; then
	report "not ok" "the module loads"
else
	declare -A defaults
	for path in "$parameters"/*; do
		defaults[${path##*/}]=$(<"$path")
	done
	for program in "${programs[@]}"; do
		for name in $("$program" -l 2>&1 | awk '$1 != "#" && NF && !/^-/ { print $NF }'); do
			[[ $program == *.sh ]] || name=global.$name
			run "$program" "$name"
		done
	done
fi

if [[ -e /sys/kernel/debug/kmemleak ]]; then
	# An object is reported when it has been unreachable, and unchanged, for two scans.
	for _ in 1 2; do
		sleep 6
		echo scan >/sys/kernel/debug/kmemleak
	done
	leaks=$(sed 's/^/# /' /sys/kernel/debug/kmemleak)
	echo "$leaks"
	report "${leaks:+not }ok" "kmemleak finds nothing"
fi
if [[ -e /proc/lockdep_stats ]]; then
	grep -q 'debug_locks: *1' /proc/lockdep_stats && verdict=ok || verdict="not ok"
	report "$verdict" "lockdep was on to the end"
fi
echo "1..$number"
stty -F /dev/ttyS1 raw
poweroff -f
