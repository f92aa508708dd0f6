#!/bin/bash
# SPDX-License-Identifier: MIT
# The way to a real driver, tried with a stand-in on the library path in its place.
# shellcheck source=selftests/support/tap.sh
source "$(dirname "$0")/../../support/tap.sh"
cd "$(dirname "$0")/../../.." || exit

test_without_a_gpu_all_are_skipped_with_the_reason() {
	gives 0 "skipped all 1 sets of tests: GPUs are turned off" env BERTH_GPU=off selftests/gpu/real/run.sh "$BUILD" false
}

test_a_failure_on_a_gpu_fails_the_run() {
	export BERTH_GPU=cuda LD_LIBRARY_PATH=$BUILD/stand_in/cuda BERTH_TEST_STAND_IN=fail_register=2
	gives 1 "cuMemHostRegister gave 2" selftests/gpu/real/run.sh "$BUILD" "$BUILD/tests/gpu/ticket"
}

test_only_the_gpus_that_were_given_are_used() {
	export BERTH_GPU=cuda LD_LIBRARY_PATH=$BUILD/stand_in/cuda CUDA_VISIBLE_DEVICES=2
	gives 0 "this needs two GPUs" selftests/gpu/real/run.sh "$BUILD" "$BUILD/tests/gpu/memory"
}

test_a_test_that_hangs_is_stopped_and_the_next_one_runs() {
	export BERTH_GPU=cuda LD_LIBRARY_PATH=$BUILD/stand_in/cuda BERTH_TEST_SECONDS=4
	printf '#!/bin/sh\nexec sleep 600\n' >"$tmp/hangs"
	printf '#!/bin/sh\necho ok 1\n' >"$tmp/passes"
	chmod +x "$tmp/hangs" "$tmp/passes"
	gives 1 "1 passed, 1 failed" selftests/gpu/real/run.sh "$BUILD" "$tmp/hangs" "$tmp/passes"
}

test_the_packed_folder_needs_nothing_of_the_hosts() {
	selftests/gpu/real/pack.sh "$BUILD" "$tmp/packed" "$BUILD/tests/gpu/region" selftests/gpu/tool.sh
	mv "$tmp/packed" "$tmp/moved"
	mapfile -t all <"$tmp/moved/tests.list"
	export BERTH_GPU=hip LD_LIBRARY_PATH=$BUILD/stand_in/hip
	gives 0 "6 passed, 0 failed" "$tmp/moved/run"
	gives 0 "6 passed, 0 failed" cat "$tmp/moved/report.txt"
	gives 0 "6 passed, 0 failed" env "BERTH_TEST_LOADER=$tmp/moved/libc/loader" "$tmp/moved/run" "${all[@]}"
	for program in bin/berth tests/gpu/region; do
		same "" "$("$tmp/moved/libc/loader" --library-path "$tmp/moved/libc:$tmp/moved/lib" --list "$tmp/moved/$program.elf" |
			grep '=>' | grep -v "=> $tmp/moved/")"
	done
	rm "$tmp/moved/libc/libc.so.6" "$tmp/moved/libc/loader"
	gives 0 "6 passed, 0 failed" "$tmp/moved/run" "${all[@]}"
	gives 2 "not from an earlier run" selftests/gpu/real/pack.sh "$BUILD" "$tmp"
}

test_the_packed_folder_has_pytest_and_the_package() {
	[[ -x ${VENV:-build/venv}/bin/python && -d $BUILD/python ]] || skip "it needs the virtual environment and make python"
	selftests/gpu/real/pack.sh "$BUILD" "$tmp/packed" "$BUILD/tests/gpu/ticket" selftests/python/backend/test_backend_gpu.py
	gives 0 "PyTorch is skipped" env BERTH_GPU=off PYTHON=false "$tmp/packed/run"
	# With -S, Python sees none of the environment's packages.
	export BERTH_TEST_PYTHON=${VENV:-build/venv}/bin/python PYTHONPATH=$tmp/packed/python
	echo 'def test_it(): import berth; assert berth.launch_info() is None' >"$tmp/test_import.py"
	gives 0 "1 passed" "$tmp/packed/venv/bin/python" -S -m pytest -p no:cacheprovider "$tmp/test_import.py"
	# The test on two hosts needs the most files.
	BERTH_TEST_PYTHON=$(realpath -s "$BERTH_TEST_PYTHON")
	cd "$tmp/packed"
	gives 0 " deselected" env "BUILD=$BUILD" venv/bin/python -m pytest -p no:cacheprovider -k 2_hosts \
		selftests/python/backend/test_backend_gpu.py
}

run_tests
