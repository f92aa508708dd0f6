#!/bin/bash
# SPDX-License-Identifier: MIT
# berth status and berth region without the module. With it, see selftests/vm.
# shellcheck source=selftests/support/tap.sh
source "$(dirname "$0")/../support/tap.sh"

without_module() { [[ ! -e /sys/module/berth ]] || skip "the module is loaded"; }

test_they_say_how_to_load_it() {
	without_module
	gives 1 'not loaded; load it with "sudo modprobe berth"' berth status
	gives 1 "not loaded" berth status --json
	gives 1 "not loaded" berth region ls
	gives 1 "not loaded" berth region rm weights
	gives 1 $'\nberth_up 0' berth status --prometheus
}

test_the_setting_is_obeyed() {
	without_module
	BERTH_MODULE=off gives 1 "BERTH_MODULE is off" berth status
	BERTH_MODULE=require gives 1 "BERTH_MODULE=require, but the berth module is not loaded" berth topo
	BERTH_MODULE=require gives 1 "BERTH_MODULE=require" "$BUILD/examples/channel"
	BERTH_MODULE=yes gives 2 '"yes" is not one of auto|off|require' berth status --watch
}

test_a_persistent_region_says_that_it_is_not() {
	without_module
	gives 0 "not persistent: the berth module is not loaded" "$BUILD/examples/persistent" "weights-$$" 0123456789abcdef
	gives 1 "needs a name and a key" "$BUILD/examples/persistent" "weights-$$"
}

test_bad_usage() {
	gives 2 "choose one" berth status --json --prometheus
	gives 2 "from 1 to 86400" berth status --watch=0
	gives 2 'unexpected argument "now"' berth status now
	for arguments in "" rm "ls x" "ls --id" "rm --json x" delete; do
		# shellcheck disable=SC2086
		gives 2 "usage: berth region" berth region $arguments
	done
}

run_tests
