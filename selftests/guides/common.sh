#!/bin/bash
# SPDX-License-Identifier: MIT
# Runs the shell blocks of a page of the manual. A guide's test sources this in place of tap.sh:
#
#	test_the_guide() {
#		start_guide c-service		# docs/guides/c-service.md, in an empty folder
#		skip_step apt-get		# passes over the first block, which must have that text
#		sudo() { same "make install" "$*"; }	# stands in for one command of a block
#		step				# runs the second block, which must succeed
#		shows 's/pid [0-9]+/pid N/g'	# compares its output with what the page shows
#		grep -q ready "$tmp/output"	# or checks it in any other way
#		end_guide			# fails if a block is left
#	}
#
# A step is a block marked "sh". It runs in the test's own shell, so its folder, variables and
# background jobs last, as they do in a terminal. A block marked "text" after it, before the next
# step or heading, is the output that the page shows. $top is the checkout.
top=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
# shellcheck source=selftests/support/tap.sh
source "$top/selftests/support/tap.sh"

# page_block FILE sh|text NUMBER [HEADING]: prints that step, or the output shown for it, and fails
# if there is none. Steps count from the start of the page, or from the heading.
page_block() {
	awk -v language="$2" -v wanted="$3" -v heading="${4:-}" '
		BEGIN { here = heading == "" }
		inside && /^```$/ { inside = copying = 0; next }
		inside { if (copying) { print; found = 1 }; next }
		/^#+ / { sub(/^#+ /, ""); here = heading == "" || $0 == heading; current = 0 }
		here && /^```sh$/ { current = ++number == wanted }
		/^```/ { inside = 1; copying = current && $0 == "```" language }
		END { exit !found }' "$1"
}

# recipe PAGE HEADING [NUMBER]: prints a shell block under that heading in docs/operations.
recipe() { page_block "$top/docs/operations/$1.md" sh "${3:-1}" "$2"; }

start_guide() {
	guide_page=$top/docs/guides/$1.md guide_step=0
	mkdir "$tmp/guide"
	cd "$tmp/guide" || exit
}

next_step() {
	guide_step=$((guide_step + 1))
	page_block "$guide_page" sh $guide_step >"$tmp/step" || fail "$guide_page has no step $guide_step"
}

skip_step() {
	next_step
	grep -qF -- "$1" "$tmp/step" || fail "step $guide_step does not have \"$1\": $(<"$tmp/step")"
}

# step [STATUS]: runs the next step, and copies what was printed meanwhile to $tmp/output. Every
# command must succeed. With a status, only the last command counts, and it must exit with that.
step() {
	local guide_offset guide_status=0
	next_step
	sed 's/^/$ /' "$tmp/step"
	# The output goes to the test's log first, so that a failure shows it.
	guide_offset=$(wc -c <"$tmp/.log")
	# shellcheck source=/dev/null
	if (($#)); then
		source "$tmp/step" || guide_status=$?
		same "$1" $guide_status
	else
		source "$tmp/step"
	fi
	tail -c +$((guide_offset + 1)) "$tmp/.log" >"$tmp/output"
}

# shows [SCRIPT]: each line that the page shows for the last step is a line of $tmp/output, in any
# order. Blank lines, lines of "..." and the width of spaces do not count. "sed -E SCRIPT" is
# applied to both first, to mask what differs between runs.
shows() {
	local spaces='s/[[:space:]]+/ /g; s/^ //; s/ $//' missing
	page_block "$guide_page" text "$guide_step" >"$tmp/shown" || fail "step $guide_step shows no output"
	missing=$(awk 'FILENAME == ARGV[1] { printed[$0]; next } NF && $0 != "..." && !($0 in printed)' \
		<(sed -E -e "$spaces" -e "${1:-}" "$tmp/output") <(sed -E -e "$spaces" -e "${1:-}" "$tmp/shown"))
	[[ -z $missing ]] || fail "step $guide_step did not print:"$'\n'"$missing"
}

end_guide() {
	! page_block "$guide_page" sh $((guide_step + 1)) || fail "the test did not run this step"
}
