#!/bin/bash
# SPDX-License-Identifier: MIT
# What the built library shows to programs, and what its parts show each other.
# shellcheck source=selftests/support/tap.sh
source "$(dirname "$0")/../support/tap.sh"
cd "$(dirname "$0")/../.." || exit

test_each_header_stands_alone_in_c_and_cpp_with_no_hidden_padding() {
	need g++
	for header in include/berth.h include/berth/*.h; do
		gcc -std=c99 -pedantic -Wall -Wextra -Wpadded -Werror -Iinclude -fsyntax-only -xc "$header"
		g++ -std=c++11 -pedantic -Wall -Wextra -Wshadow -Werror -Iinclude -fsyntax-only -xc++ "$header"
	done
}

test_exactly_the_declared_calls_are_exported() {
	diff <(grep -h ^BERTH_API include/berth/*.h | grep -oE 'berth_[a-z0-9_]+\(' | tr -d '(' | sort) \
		<(nm -D --defined-only "$BUILD/lib/libberth.so" | awk '$2 != "A" { sub(/@.*/, "", $3); print $3 }' | sort)
}

test_the_static_library_keeps_to_its_prefix() {
	same "" "$(nm -g --defined-only "$BUILD/lib/libberth.a" | awk 'NF == 3 && $3 !~ /^(berth_|DW\.ref\.)/')"
}

test_the_library_never_prints_exits_or_handles_signals() {
	same "" "$(nm -Du "$BUILD/lib/libberth.so" |
		grep -E ' (__)?(stdout|stderr|v?d?printf|puts|putchar|perror|_?exit|abort|assert_fail|signal|sigaction)(_chk)?@')"
}

test_the_version_script_ends_in_this_version() {
	same "BERTH_$(berth --version | grep -oE '[0-9]+\.[0-9]+' | head -1)" "$(grep -oE '^BERTH_[0-9.]+' lib/libberth.map | tail -1)"
}

test_the_check_of_layers_finds_an_include_and_a_call_that_go_upward() {
	cp -r --parents lib tools kmod include "$tmp"
	echo '#include "../coll/coll.h"' >>"$tmp/lib/comm/core/send.c"
	mkdir "$tmp/objects"
	cp -r "$BUILD/obj/lib" "$tmp/objects"
	cp "$BUILD/obj/lib/sched/create.o" "$tmp/objects/lib/comm/core/flush.o"
	found=$(cd "$tmp" && "$OLDPWD/selftests/layers.sh" objects 2>&1) && fail "it passed"
	[[ $found == *"send.c includes lib/comm/coll/coll.h"* && $found == *"flush.c uses berth_window_create"* ]] || fail "$found"
}

test_the_tool_and_the_examples_use_only_the_public_api() {
	local top file header
	for top in tools selftests/examples; do
		while IFS=: read -r file header; do
			[[ $(realpath -e --relative-to=. "${file%/*}/$header") == "$top"/* ]] ||
				fail "$file includes $header"
		done < <(grep -roP --include='*.[ch]' '#include "\K[^"]+' "$top")
	done
}

test_every_setting_is_documented() {
	diff <(grep -oP 'name = "\K\w+' lib/core/settings.c | sort) \
		<(grep -oP '^\| .\K[A-Z]\w+(?=. \|)' docs/operations/settings.md | sort)
}

run_tests
