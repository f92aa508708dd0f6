#!/bin/sh
# SPDX-License-Identifier: MIT
# Writes the man pages from the headers and the tool's --help, which are their only source.
# usage, from the top of the tree: make-pages.sh TOOL FOLDER
set -eu
tool=$1 folder=$2
version=$("$tool" --version)
date=$(date -u -d "@${SOURCE_DATE_EPOCH:-$(date +%s)}" +%F)

convert() {
	program=$1
	shift
	LC_ALL=C awk -v version="${version#berth }" -v date="$date" -f docs/man/roff.awk -f "docs/man/$program.awk" "$@"
}

# from_header FILE PAGE SECTION
from_header() {
	include=${1#include/}
	convert header page="$2" section="$3" include="${include#uapi/}" "$1" "$1" >"$folder/man$3/$2.$3"
	sed -n 's/^BERTH_API.*\(berth_[a-z0-9_]*\)(.*/\1/p' "$1" | while read -r call; do
		ln -s "$2.$3" "$folder/man$3/$call.$3"
	done
}

# from_help SUMMARY [COMMAND]
from_help() {
	help=$("$tool" ${2:+"$2"} --help)
	printf '%s\n' "$help" | convert help summary="$1" command="${2:-}" \
		>"$folder/man1/berth${2:+-$2}.1"
}

rm -rf "$folder"
mkdir -p "$folder/man1" "$folder/man3" "$folder/man4"

from_header include/berth.h berth 3
from_header include/uapi/linux/berth.h berth 4
for header in include/berth/*.h; do
	from_header "$header" "berth-$(basename "$header" .h)" 3
done

from_help "place the threads, memory and messages of services on GPU hosts"
"$tool" --help | grep '^  [a-z]' | while read -r command summary; do
	from_help "$summary" "$command"
done
