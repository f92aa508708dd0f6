#!/bin/bash
# SPDX-License-Identifier: MIT
# What berth topo says of the GPU driver.
# shellcheck source=selftests/support/tap.sh
source "$(dirname "$0")/../support/tap.sh"
# shellcheck source=selftests/gpu/real/drivers.sh
source "$(dirname "$0")/real/drivers.sh"

test_cudas_gpus_are_listed() {
	use_driver cuda
	berth topo >"$tmp/text"
	grep -Eq '^[0-9]+ GPUs? through CUDA [0-9]+\.[0-9]+ \(/.*libcuda' "$tmp/text"
	grep -Eq '^  0  [0-9a-f:]+\.[0-7]  .* GiB  capability [0-9]+\.[0-9]  (GPU|MIG)-[0-9a-f-]{36}$' "$tmp/text"
}

test_hips_gpus_are_listed() {
	use_driver hip
	berth topo >"$tmp/text"
	grep -Eq '^[0-9]+ GPUs? through HIP [0-9]+\.[0-9]+ \(/.*libamdhip64' "$tmp/text"
	grep -Eq '^  0  [0-9a-f:]+\.[0-7]  .*  GPU-' "$tmp/text"
}

test_the_driver_and_nvml_make_the_matrix() {
	use_stand_in cuda
	export LD_LIBRARY_PATH=$LD_LIBRARY_PATH:$BUILD/stand_in/nvml BERTH_TEST_NVML=03-04x4
	export BERTH_SYSROOT=$BUILD/hosts/gpus CUDA_VISIBLE_DEVICES=1,0
	diff - <(berth topo | grep -E '^(  [01]  |GPU|2 GPUs)') <<-END
		2 GPUs through CUDA 12.8 ($BUILD/stand_in/cuda/libcuda.so.1)
		  0  0000:04:00.0  Stand-in CUDA GPU  16 GiB  capability 8.6  GPU-04c0ffee-0000-0123-4567-89abcdef0000
		  1  0000:03:00.0  Stand-in CUDA GPU  16 GiB  capability 8.6  GPU-03c0ffee-0000-0123-4567-89abcdef0000
		GPU0   X      NV4    PIX    0000:04:00.0  0     0-3,8-11
		GPU1   NV4    X      PIX    0000:03:00.0  0     0-3,8-11
	END
	gives 0 "NVL" berth plan
	gives 0 "sysfs does not show NVLink" berth topo --root "$BERTH_SYSROOT"
}

test_json() {
	use_stand_in hip
	need jq
	same '["ready","HIP","6.2",null,4,{"ordinal":2,"bus_id":"0000:81:00.0","uuid":"GPU-81c0ffee01234567","name":"Stand-in HIP GPU","memory_bytes":17179869184,"capability":"9.4"}]' \
		"$(berth topo --json | jq -c '.driver | [.state, .platform, .version, .lacks, (.gpus | length), .gpus[2]]')"
	same '["off",null,null,[]]' "$(BERTH_GPU=off berth topo --json | jq -c '.driver | [.state, .platform, .library, .gpus]')"
	same '[true,null]' "$(berth topo --json --root "$BUILD/hosts/gpus" | jq -c '[has("driver"), .driver]')"
}

test_a_driver_that_fails_is_explained_and_the_host_is_still_shown() {
	use_stand_in cuda
	export BERTH_SYSROOT=$BUILD/hosts/gpus
	gives 0 "no GPU can be used: the CUDA driver is not ready" env BERTH_TEST_STAND_IN=fail_init=802 berth topo
	gives 0 "GPU3   SYS" env BERTH_TEST_STAND_IN=fail_init=803 berth topo
	gives 0 "needs access to /dev/nvidia" env BERTH_TEST_STAND_IN=gpus=0 berth topo
	same "no GPU" "$(BERTH_SYSROOT=$BUILD/hosts/bare BERTH_TEST_STAND_IN=gpus=0 berth topo | grep GPU)"
}

test_a_library_that_is_broken_is_not_called_absent() {
	echo cut >"$tmp/libcuda.so.1"
	gives 0 "the CUDA driver does not load: $tmp/libcuda.so.1" env BERTH_GPU=cuda "LD_LIBRARY_PATH=$tmp:${LD_LIBRARY_PATH:-/none}" berth topo
}

test_bench_p2p_ends_on_a_host_where_peer_copies_hang() {
	need_exec
	use_stand_in cuda
	gives 0 "did not end in 50 ms" env BERTH_TEST_STAND_IN=gpus=2,hang_peer_copies=1 BERTH_P2P_TIMEOUT_MS=50 \
		timeout 60 berth bench p2p -e 1K -i 1
}

run_tests
