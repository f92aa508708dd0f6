#!/bin/bash
# SPDX-License-Identifier: MIT
# For shell tests to source. Each defines test_* functions and calls run_tests. A
# test runs in a subshell under "set -e", with a scratch folder in $tmp.

BUILD=$(realpath "${BUILD:-build}")
PATH=$BUILD/bin:$PATH

fail() {
	echo "$*" >&2
	exit 1
}

skip() {
	echo "$*" >"$tmp/.skip"
	exit 0
}

need() { command -v "$1" >/dev/null || skip "$1 is not installed"; }

# Under emulation the programs on the path are scripts, and the real ones lie beside the library.
need_exec() {
	local status=0
	"$BUILD/lib/../bin/berth" --version &>/dev/null || status=$?
	((status != 126)) || skip "a program of this build cannot start another here"
}

same() { [[ $1 == "$2" ]] || fail "expected \"$1\", got \"$2\""; }

# gives STATUS TEXT COMMAND...: the command exits so, and its output holds the text.
gives() {
	local wanted=$1 text=$2 status=0 output
	shift 2
	output=$("$@" 2>&1) || status=$?
	[[ $status == "$wanted" && $output == *"$text"* ]] ||
		fail "$*: expected status $wanted and \"$text\", got $status and: $output"
}

eventually() {
	local deadline=$((SECONDS + 30))
	until "$@"; do
		((SECONDS < deadline)) || fail "never came true: $*"
		sleep 0.02
	done
}

script_arguments=("$@")

# As with the C tests, -l lists them and "-r NAME" runs one.
run_tests() {
	set -- "${script_arguments[@]}"
	local name names number=0 status result=0
	names=$(compgen -A function test_)
	[[ ${1:-} != -l ]] || exec echo "$names"
	[[ ${1:-} != -r ]] || names=$2
	for name in $names; do
		tmp=$(mktemp -d)
		number=$((number + 1))
		(
			set -e
			trap 'jobs -p | xargs -r kill 2>/dev/null || true' EXIT
			"$name"
		) >"$tmp/.log" 2>&1
		status=$?
		if ((status)); then
			sed 's/^/# /' "$tmp/.log"
			echo "not ok $number ${name#test_}"
			result=1
		elif [[ -f $tmp/.skip ]]; then
			echo "ok $number ${name#test_} # SKIP $(<"$tmp/.skip")"
		else
			echo "ok $number ${name#test_}"
		fi
		rm -rf "$tmp"
	done
	return $result
}
