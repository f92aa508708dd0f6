#!/bin/bash
# SPDX-License-Identifier: MIT
# The man pages, as a reader sees them.
# shellcheck source=selftests/package/common.sh
source "$(dirname "$0")/common.sh"

pages=$(mktemp -d)
trap 'rm -rf "$pages"' EXIT
docs/man/make-pages.sh "$BUILD/bin/berth" "$pages/man" || exit
cd "$pages/man" || exit
mapfile -t files < <(find . -type f)

show() { mandoc -Tascii "$1" | sed 's/.\x08//g'; }
words() { grep -oE '[A-Za-z0-9_]+' | sort | uniq -c; }

# holds PAGE: it has each word of the input, as often.
holds() {
	same "" "$(awk 'NR == FNR { has[$2] = $1; next } has[$2] < $1 { print $2 }' <(show "$1" | words) <(words))"
}

test_they_pass_lint_and_fit_a_terminal() {
	need mandoc
	for page in "${files[@]}"; do
		mandoc -Tlint "$page"
		same "" "$(show "$page" | awk 'length > 80')"
	done
}

test_each_exported_call_opens_a_page_that_declares_it() {
	need mandoc
	local calls
	calls=$(nm -D --defined-only "$BUILD/lib/libberth.so" | grep -oP ' T \K\w+')
	for call in $calls; do
		show "man3/$call.3" >"$tmp/page"
		sed -n '/^NAME/,/^LIBRARY/p' "$tmp/page" | grep -qw "$call" || fail "apropos cannot find $call"
		sed -n '/^SYNOPSIS/,/^DESCRIPTION/p' "$tmp/page" | grep -q "[ *]$call(" || fail "$call has no prototype"
	done
	same "$(wc -l <<<"$calls")" "$(find man3 -type l | wc -l)"
}

test_no_word_of_a_header_is_lost() {
	need mandoc
	local page
	for header in "$top"/include/berth/*.h "$top/include/uapi/linux/berth.h"; do
		page=man3/berth-$(basename "$header" .h).3
		[[ $header != */uapi/* ]] || page=man4/berth.4
		grep -vE '^#(if|endif|include|define (\w+_H$|BERTH_API))|^extern "C"|SPDX' "$header" |
			sed -E 's/^BERTH_API//; s|<berth/(\w+)\.h>|\1|g' | holds "$page"
	done
}

test_each_command_has_a_page_with_its_options() {
	need mandoc
	for command in $(cd "$top" && commands); do
		gives 0 "berth-$command(1)" show man1/berth.1
		for option in $(cd "$top" && options "$command"); do
			show "man1/berth-$command.1" | grep -qE -- "$option([^a-z-]|$)" || fail "berth-$command(1) lacks $option"
		done
		berth "$command" --help | sed 's/^usage://' | holds "man1/berth-$command.1"
	done
	same "$(cd "$top" && commands | wc -l)" "$(find man1 -name 'berth-*' | wc -l)"
}

test_each_reference_leads_to_a_page() {
	need mandoc
	for page in "${files[@]}"; do
		show "$page"
	done | grep -oP '\bberth[a-z-]*\(\d\)' | sort -u >"$tmp/references"
	same "$(find . -type f | sed -E 's|.*/(.*)\.(.)|\1(\2)|' | sort)" "$(<"$tmp/references")"
}

run_tests
