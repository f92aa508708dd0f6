#!/bin/bash
# SPDX-License-Identifier: MIT
# docs/guides/operator.md, in a guest of selftests/vm. The guest has no apt or DKMS, so installing
# the packages is left to selftests/package/deb.sh and host.sh.
# shellcheck source=selftests/guides/common.sh
source "$(dirname "$0")/common.sh"

root_path=$PATH
# A number, with its unit if it has one.
quantity='[0-9][-0-9.,]*( ([KMG]i)?B| (us|ms|s|min)\b)?'

# Leaves the guest as the packages would, and makes "berth" run as a member of the group berth.
stand_in_for_the_packages() {
	local modules
	modules=/lib/modules/$(uname -r)
	trap restore_the_module EXIT
	rmmod berth
	mkdir -p "$modules" "$tmp/bin"
	cp /berth.ko "$modules"
	depmod
	printf '#!/bin/bash\nPATH=%q exec setpriv --reuid 1000 --regid 1000 --groups 900 berth "$@"\n' \
		"$root_path" >"$tmp/bin/berth"
	chmod +x "$tmp/bin/berth"
	PATH=$tmp/bin:$PATH
}

# It also does the work of the udev rule.
sudo() {
	PATH=$root_path "$@"
	[[ ! -e /dev/berth ]] || chgrp 900 /dev/berth
}

restore_the_module() {
	jobs -p | xargs -r kill -KILL
	[[ -e /dev/berth ]] || sudo insmod /berth.ko
}

# Sets $operations to the number that rank 2 has finished.
has_finished_more_than() {
	operations=$(berth jobs demo --json | jq '.[0].ranks[2].operations // 0')
	((operations > $1))
}

others_wait() { berth jobs demo | grep -q '^  ranks 0, 1 and 3 have waited .* for rank 2 (pid [0-9]*, stopped)$'; }
is_unused() { [[ $(</sys/module/berth/refcnt) == 0 ]]; }

# The guest is emulated, and may be far slower than eventually() allows for.
# shellcheck disable=SC2154
while_the_job_runs() {
	local deadline=$((SECONDS + 300))
	until "$@"; do
		kill -0 "$launcher"
		((SECONDS < deadline)) || fail "never came true: $*"
	done
}

# The guide's steps set $pid.
# shellcheck disable=SC2154
test_the_guide() {
	start_guide operator
	skip_step "apt-get install"
	stand_in_for_the_packages

	step
	shows 's/^(berth module|pinned .* of) .*/\1/'
	# The doctor's time limit for a check is too short for an emulated guest on a busy host.
	# shellcheck disable=SC2317
	berth() { command berth "$@" --timeout 600; }
	step
	shows
	step
	shows "s/$quantity/N/"
	unset -f berth

	step
	# The benchmark has set itself up and warmed up by then.
	while_the_job_runs has_finished_more_than 100
	step
	shows "s/$quantity/N/g"

	step
	while_the_job_runs others_wait
	step
	# Rank 2 may have been stopped within an all-reduce, or after one.
	shows "s/ stopped .*/ stopped/; s/$quantity/N/g"
	grep -q "for rank 2 (pid $pid, stopped)" "$tmp/output"

	has_finished_more_than 0
	step
	while_the_job_runs has_finished_more_than $((operations + 100))
	step 143
	shows 's/rank [0-3]/rank N/'

	eventually is_unused
	step
	shows
	[[ ! -e /sys/module/berth ]]
	end_guide
}

run_tests
