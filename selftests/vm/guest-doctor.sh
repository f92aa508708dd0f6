#!/bin/bash
# SPDX-License-Identifier: MIT
# berth doctor, on each state of the module and on a real kernel's settings.
# shellcheck source=selftests/support/tap.sh
source "$(dirname "$0")/../support/tap.sh"

parameters=/sys/module/berth/parameters

# finds "SEVERITY ID; ..." CHECK [WRAPPER...]. It reads the text, since jq is slow to start here.
finds() {
	local wanted=$1 check=$2 status=0
	shift 2
	"$@" berth doctor --timeout 600 "$check" >"$tmp/report" || status=$?
	same "$wanted" "$(awk '/^[a-z]+ +[a-z0-9]+\.[a-z_]+$/ { printf "%s%s %s", n++ ? "; " : "", $1, $2 }' "$tmp/report")"
	same "$([[ $wanted == *"error "* ]] && echo 1 || echo 0)" "$status"
}

says() { gives 0 "$1" cat "$tmp/report"; }
as_user() { setpriv --reuid 1000 --regid 1000 --groups 900 "$@"; }
# after COMMANDS COMMAND...: runs both in a mount namespace of their own.
after() { unshare --mount bash -ec "$1; exec \"\$@\"" - "${@:2}"; }

test_it_finds_nothing_wrong_and_leaves_nothing() {
	gives 0 "ok       module      version" berth doctor --timeout 600 --strict
	same 0 "$(</sys/module/berth/refcnt)"
}

test_each_way_that_the_device_is_out_of_reach() {
	finds "warning module.no_device" module after "mount -t tmpfs none /sys; mount -t tmpfs none /dev"
	says "--device /dev/berth"
	finds "warning module.incompatible" module after "mount --bind /dev/null /dev/berth"
	finds "warning module.denied" module setpriv --reuid 1000 --regid 1000 --clear-groups
	says "--group-add 900"
	BERTH_MODULE=require finds "error module.denied" module setpriv --reuid 1000 --regid 1000 --clear-groups
	finds "" module as_user
	BERTH_MODULE=off finds "note module.off" module
	trap 'insmod /berth.ko && chgrp 900 /dev/berth' EXIT
	rmmod berth
	finds "note module.not_loaded" module
}

test_the_device_cgroup() {
	mkdir "$tmp/devices"
	# shellcheck disable=SC2016
	finds "warning module.blocked" module after "mount -t cgroup -o devices none $tmp/devices; cd $tmp/devices"'
		mkdir -p pod; echo "c 10:* rw" >pod/devices.deny; echo $$ >pod/cgroup.procs'
}

test_draining_and_limits_that_are_nearly_used() {
	echo 1 >$parameters/draining
	finds "warning module.draining" module
	echo 0 >$parameters/draining
	echo 8M >$parameters/max_persistent_bytes
	export BERTH_JOB_KEY=0123456789abcdef
	"$BUILD/examples/persistent" weights $BERTH_JOB_KEY
	finds "" module
	echo 4400K >$parameters/max_pinned_bytes
	echo 4M >$parameters/max_persistent_bytes
	echo 1 >$parameters/max_user_regions
	finds "warning module.limit; warning module.limit; warning module.limit" module
	says "has 4 MiB pinned, and its limit is 4.3 MiB"
	says parameters/max_user_regions

	# The host's limit would be enough for a cgroup that is so small, but others have taken it.
	echo 4M >$parameters/max_pinned_bytes
	echo 2 >$parameters/max_user_regions
	cp -a "$BUILD/hosts/bare" "$tmp/root"
	cp -a "$BUILD/hosts/container/proc/self" "$tmp/root/proc"
	mkdir -p "$tmp/root/sys/fs/cgroup"
	echo $((4 << 20)) >"$tmp/root/sys/fs/cgroup/memory.max"
	BERTH_SYSROOT=$tmp/root finds "warning memlock.refused" memlock
	says "the host's limit of 4194304"
	berth region rm weights
}

test_the_grant_stands_in_for_memlock() {
	ulimit -l unlimited
	finds "" memlock as_user
	ulimit -Sl 64
	finds "warning memlock.low" memlock as_user
	says "ulimit -Hl"
	echo 1G >$parameters/user_grant_bytes
	finds "" memlock as_user
	echo 8M >$parameters/max_cgroup_bytes
	finds "warning memlock.module_limit" memlock as_user
}

test_huge_pages_that_the_host_denies() {
	mode=/sys/kernel/mm/transparent_hugepage/shmem_enabled
	trap 'echo never >$mode' EXIT
	echo deny >$mode
	finds "warning hugepages.host_off" hugepages
}

run_tests
