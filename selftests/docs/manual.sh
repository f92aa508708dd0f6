#!/bin/bash
# SPDX-License-Identifier: MIT
# The manual agrees with the tree. Each check must then also catch a fault that is put in a copy.
# shellcheck source=selftests/support/tap.sh
source "$(dirname "$0")/../support/tap.sh"
cd "$(dirname "$0")/../.." || exit

check() { selftests/docs/check.py "$1"; }

enter_a_copy() {
	need /usr/bin/python3
	for path in *; do
		[[ $path == build || $PWD/$path == "$BUILD" ]] || cp -a "$path" "$tmp"
	done
	cp -a .ci "$tmp"
	cd "$tmp"
}

# catches CHECK COMPLAINT TEXT: a page that holds the text fails the check.
catches() {
	printf '%b\n' "$3" >docs/spoiled.md
	gives 1 "$2" check "$1"
}

test_links_and_anchors_resolve() {
	enter_a_copy
	check links
	catches links "none.md leads to no file" "[a](none.md)"
	catches links "library/pool.md#none leads to no heading" "[a](library/pool.md#none)"
}

# shellcheck disable=SC2016
test_code_is_taken_from_examples() {
	local link='[a](../selftests/examples/allreduce.c)'
	enter_a_copy
	check excerpts
	catches excerpts "no example" "$link"'\n```c\nberth_comm_close(NULL);\n```'
	catches excerpts "no example" "$link"'\n```c\nberth_comm_close(comm);\n...\nint main(void)\n```'
	catches excerpts "no example" '```c\nberth_comm_close(comm);\n```'
	catches excerpts "its language" '```\nberth_comm_close(comm);\n```'
}

test_names_exist() {
	enter_a_copy
	check names
	catches names "no BERTH_JOB_KE" "BERTH_JOB_KE"
	catches names "no berth_key_read" "berth_key_read(), which is internal"
}

# shellcheck disable=SC2016
test_make_targets_exist() {
	enter_a_copy
	check targets
	catches targets "no make none" '`make -s none B=shm`'
	catches targets "no make none" '```sh\nsudo make deps none # why\n```'
}

test_every_page_header_and_example_is_reached() {
	enter_a_copy
	check coverage
	touch selftests/examples/lost.c include/berth/lost.h
	catches coverage "does not list docs/spoiled.md" ""
	gives 1 "no page links to selftests/examples/lost.c" check coverage
	gives 1 "no test runs selftests/examples/lost.c" check coverage
	gives 1 "no page links to include/berth/lost.h" check coverage
}

test_the_chart_and_the_readme_have_the_published_figures() {
	local top=$PWD
	enter_a_copy
	selftests/docs/chart.py
	for made in README.md docs/performance.svg; do
		diff "$top/$made" $made || fail "$made is out of date: run make chart"
	done
	sed -i -E 's/^(\| All-reduce of 1.5 KiB \|).*/\1 1234 | other | 2468 | 0.50 |/' docs/performance.md
	selftests/docs/chart.py
	grep -F "| 1.23 ms | other | 2.47 ms |" README.md
	grep -B1 ">berth, 1.23 ms<" docs/performance.svg | grep 'width="190.0"'
	sed -i '/^| All-reduce of 1.5 KiB /d' docs/performance.md
	gives 1 "lacks these headline cases" selftests/docs/chart.py
}

test_ratios_follow_from_their_times() {
	# Times have two or three digits, which leaves a ratio up to a tenth out.
	awk -F ' *[|] *' '
		!/^[|]/ { ratio = 0; next }
		/[|] Ratio [|]/ {
			ours = 0
			for (i = 2; i < NF; i++) {
				if ($i ~ /µs$/) { if (ours) theirs = i; else ours = i }
				if ($i == "Ratio") ratio = i
			}
		}
		ratio && $ratio ~ /^[0-9]/ {
			rows++
			error = $ours / $theirs / $ratio
			if (error < 0.9 || error > 1.1) { print; wrong++ }
		}
		END { exit wrong || !rows }' docs/performance.md
}

run_tests
