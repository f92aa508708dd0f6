#!/bin/bash
# SPDX-License-Identifier: MIT
# Runs the commands of docs/guides/c-service.md, and compares their output with the page's.
# shellcheck source=selftests/guides/common.sh
source "$(dirname "$0")/common.sh"

count() { grep -c "$1" "$tmp/output" || true; }
has_answered() { (($(grep -c '^row 7:' "$tmp/.log") == $1)); }
is_idle() { [[ $(berth jobs search | grep -cE 'after (receive|send) 1,') == 3 ]]; }

test_the_guide() {
	need pkg-config
	need_exec
	start_guide c-service
	skip_step "make deps all"

	# The build that is being tested is installed as it is, while other tests use it.
	# shellcheck disable=SC2317
	make() { env -u MAKEFLAGS make -s -o all O="$BUILD" "$@"; }
	export HOME=$tmp/guide
	cd "$top"
	step
	same "$HOME/berth-guide/berth/bin/berth" "$(command -v berth)"

	step
	shows
	same "1 2" "$(count '^loaded') $(count '^attached')"

	step
	eventually has_answered 2
	eventually is_idle
	step
	shows 's/uid [0-9]+/uid N/; s/^([0-9]) [0-9]+ service .* running/\1 running/; s/, [^,]* ago$//'

	step
	shows
	same "0 2" "$(count '^loaded') $(count '^attached')"

	step 137
	shows 's/pid [0-9]+/pid N/'
	has_answered 2
	end_guide
}

run_tests
