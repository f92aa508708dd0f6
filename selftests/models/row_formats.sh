#!/bin/bash
# SPDX-License-Identifier: MIT
# The exchange's row formats have about the errors on Granite that docs/library/exchange.md publishes.
# shellcheck source=selftests/support/tap.sh
source "$(dirname "$0")/../support/tap.sh"

PATH=$(realpath -ms "${VENV:-build/venv}")/bin:$PATH
export PYTHONPATH=$BUILD/python HF_HUB_DISABLE_PROGRESS_BARS=1

# worst_is_below FORMAT PERCENT
worst_is_below() {
	awk -v format="$1" -v most="$2" '$1 == format { ok = $3 + 0 < most } END { exit !ok }' "$tmp/errors" ||
		fail "the worst layer in $1 is not below $2%"
}

test_the_worst_layer_of_each_format() {
	local status=0
	python -B "$(dirname "$0")/row_formats.py" >"$tmp/errors" || status=$?
	((status != 77)) || skip "$(<"$tmp/errors")"
	cat "$tmp/errors"
	same 0 $status
	worst_is_below f32 0.001
	worst_is_below f16 0.1
	worst_is_below bf16 0.5
	worst_is_below FP8 4
	worst_is_below int8 45
}

run_tests
