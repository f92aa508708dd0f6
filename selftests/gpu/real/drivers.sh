#!/bin/bash
# SPDX-License-Identifier: MIT
# For shell tests that need a GPU driver to source, after tap.sh.

# use_driver cuda|hip: that stand-in or, with BERTH_TEST_GPU=real, the host's if it is that one.
use_driver() {
	local variable given
	if [[ ${BERTH_TEST_GPU:-} != real ]]; then
		use_stand_in "$1"
		return
	fi
	for variable in {CUDA,HIP,ROCR}_VISIBLE_DEVICES; do
		given=BERTH_TEST_$variable
		[[ ! -v $given ]] || export "$variable=${!given}"
	done
	export BERTH_GPU=$1
	[[ $(berth topo --json) == *'"state": "ready"'* ]] || skip "this host has no GPU for $1"
}

# use_stand_in cuda|hip: BERTH_TEST_STAND_IN turns its knobs.
use_stand_in() {
	[[ ${BERTH_TEST_GPU:-} != real ]] || skip "it needs a stand-in driver"
	export BERTH_GPU=$1 LD_LIBRARY_PATH=$BUILD/stand_in/$1
}
