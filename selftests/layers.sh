#!/bin/bash
# SPDX-License-Identifier: MIT
# Checks that includes and calls in lib/ go only downward, and that no source folder is too large.
# usage, from the top of the tree: layers.sh OBJECT_FOLDER
set -euo pipefail
objects=$1
most_files=20

# From the bottom. Those between commas are on one level, and do not use each other.
levels=(core simd dev gpu topo policy jobs region pool cache comm/transport comm/core
	"comm/window,comm/channel" comm/coll comm/stream comm/bootstrap comm/api sched compat)
declare -A level_of
for i in "${!levels[@]}"; do
	for layer in ${levels[i]//,/ }; do
		level_of[$layer]=$i
	done
done

status=0
complain() {
	echo "$*" >&2
	status=1
}

# Sets $layer. The header of lib/comm for other parts belongs with its public calls.
find_layer() {
	local path=${1#lib/} rest
	layer=${path%%/*}
	[[ $layer == comm ]] || return 0
	rest=${path#comm/}
	[[ $rest == */* ]] && layer=comm/${rest%%/*} || layer=comm/api
}

check_use() {
	local user=$1 used=$2 how=$3 from
	find_layer "$user"
	from=$layer
	find_layer "$used"
	[[ -v level_of[$from] && -v level_of[$layer] ]] || { complain "$user or $used is in no known layer"; return; }
	[[ $from == "$layer" ]] || ((level_of[$from] > level_of[$layer])) || complain "$user $how, which is not below it"
}

while IFS=: read -r file header; do
	used=$(realpath -e --relative-to=. "${file%/*}/$header")
	check_use "$file" "$used" "includes $used"
	own=${file#lib/} other=${used#lib/}
	# The GPU kernel cannot include the C library, as internal.h does.
	[[ ${own%%/*} == "${other%%/*}" || $other == "${other%%/*}/internal.h" || $other == simd/element.h ]] ||
		complain "$file includes $used, and not that part's internal.h"
	# Only the bootstrap, which needs sockets too, may know which transports there are.
	[[ $used != lib/comm/transport/@(shm|net|tcp|ucx|socket)/* || $file == lib/comm/@(transport|bootstrap)/* ]] ||
		complain "$file includes $used, and not the transports' table"
done < <(grep -roP --include='*.[ch]' --exclude-dir=python '#include "\K[^"]+' lib)

# The Python binding is outside the layers. It includes only the public headers and its own.
while IFS=: read -r file header; do
	[[ $header != */* && -f ${file%/*}/$header ]] || complain "$file includes $header, which is not the binding's own"
done < <(grep -roP --include='*.[ch]' '#include ("\K[^"]+|<\K[^>]*\.\.[^>]*)' lib/python)

declare -A defined_in
mapfile -t sources < <(find lib -name '*.c' -not -path 'lib/python/*' | sort)
for source in "${sources[@]}"; do
	for symbol in $(nm -g --defined-only -j "$objects/${source%.c}.o"); do
		defined_in[$symbol]=$source
	done
done
for source in "${sources[@]}"; do
	for symbol in $(nm -u -j "$objects/${source%.c}.o"); do
		[[ ! -v defined_in[$symbol] ]] || check_use "$source" "${defined_in[$symbol]}" "uses $symbol of ${defined_in[$symbol]}"
	done
done

while read -r count folder; do
	((count <= most_files)) || complain "$folder has $count source files; the most is $most_files"
done < <(find lib tools kmod -name __pycache__ -prune -o -type f ! -name '.*' ! -name py.typed -printf '%h\n' | sort | uniq -c)
exit $status
