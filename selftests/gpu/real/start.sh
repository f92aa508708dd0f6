#!/bin/bash
# SPDX-License-Identifier: MIT
# Runs this folder's tests on the host's GPUs, and those of the PyTorch back end if PYTHON has torch.
# usage: [PYTHON=python3] run [TEST...], as named in tests.list
set -eu
cd "$(dirname "$0")"

# It prints its path, and then those of its own libraries that this folder has too.
describe_python='
import contextlib, importlib.util, re, sys
if sys.version_info >= (3, 11) and importlib.util.find_spec("torch"):
    with contextlib.suppress(ImportError):
        import pyexpat, sqlite3
    print(sys.executable)
    print(*set(re.findall(r"/\S+/lib(?:expat|sqlite3)\.so\S*", open("/proc/self/maps").read())))'
mapfile -t python < <(timeout 10 "${PYTHON:-python3}" -c "$describe_python" 2>/dev/null)
export BERTH_TEST_PYTHON=${python[0]:-} BERTH_TEST_PYTHON_LIBRARIES=${python[1]:-}
# A rank that hangs must leave time for the tests after it.
export BERTH_TEST_RANK_SECONDS=30 VENV=$PWD/venv PYTEST_DISABLE_PLUGIN_AUTOLOAD=1

export LD_LIBRARY_PATH=$PWD/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
for program in bin/*.elf tests/*/*.elf; do
	# The loader then only lists what the program needs.
	if ! needs=$(LD_TRACE_LOADED_OBJECTS=1 "$program" 2>&1) || [[ $needs == *"not found"* ]]; then
		export BERTH_TEST_LOADER=$PWD/libc/loader
	fi
done

(($# == 0)) || exec selftests/gpu/real/run.sh . "$@"

mapfile -t of_library < <(grep -v '\.py$' tests.list)
mapfile -t of_communicators < <(grep '^tests/.*device' tests.list)
mapfile -t of_torch < <(grep '\.py$' tests.list)
status=0

# Each part must end by a given second of the run, so it also has the time that earlier ones left.
seconds_until() { echo $(($1 - SECONDS > 1 ? $1 - SECONDS : 1)); }

# run_tests END TITLE TEST...
run_tests() {
	(($# > 2)) || return 0
	local seconds
	seconds=$(seconds_until "$1")
	echo "== $2"
	BERTH_TEST_SECONDS=$seconds BERTH_TEST_END=$(($(date +%s) + seconds)) \
		selftests/gpu/real/run.sh . "${@:3}" || status=1
}

# measure END TITLE COMMAND...
measure() {
	echo "== $2"
	timeout -k 2 "$(seconds_until "$1")" "${@:3}" </dev/null || {
		echo "FAIL with status $?"
		status=1
	}
}

run_all() {
	measure 20 "The host" bin/berth topo
	run_tests 190 "The library" "${of_library[@]}"
	if [[ -n $BERTH_TEST_PYTHON ]]; then
		run_tests 310 "The PyTorch back end, under $BERTH_TEST_PYTHON" "${of_torch[@]}"
	else
		echo "== PyTorch is skipped: ${PYTHON:-python3} is not Python 3.11 or later with torch; set PYTHON"
	fi
	CUDA_DEVICE_MAX_CONNECTIONS=1 GPU_MAX_HW_QUEUES=1 \
		run_tests 395 "Communicators, with one hardware queue" "${of_communicators[@]}"
	if [[ $(timeout 10 bin/berth topo --json) == *'"state": "ready"'* ]]; then
		# Under the folder's loader the tool cannot start itself again, as "bench -n" would.
		measure 425 "berth bench p2p" bin/berth run -n 2 -- bin/berth bench p2p -i 10
		[[ -z $BERTH_TEST_PYTHON || ${#of_torch[@]} == 0 ]] ||
			BERTH_TEST_GPU=real PYTHONPATH=python:selftests/python/backend \
				measure 465 "All-reduce from PyTorch" venv/bin/python selftests/gpu/real/time_all_reduce.py
	fi
	echo "== $( ((status)) && echo "Some parts failed" || echo "Nothing failed"), after $SECONDS s"
	return $status
}

set -o pipefail
run_all 2>&1 | tee report.txt
