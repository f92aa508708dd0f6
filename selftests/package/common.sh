#!/bin/bash
# SPDX-License-Identifier: MIT
# For the tests here to source, in place of tap.sh.
# shellcheck source=selftests/guides/common.sh
source "$(dirname "$0")/../guides/common.sh"
cd "$top" || exit
unset MAKEFLAGS MAKELEVEL O LD_LIBRARY_PATH PKG_CONFIG_PATH

# commands, options COMMAND: as the tool's source has them, since --help is what is on trial.
commands() { grep -oP '^\t\{ "\K[a-z]+(?=", command_)' tools/main.c; }
options() {
	grep -ohP '\{ "\K[a-z][a-z-]*(?=", (no|required|optional)_argument)' "$(grep -l "^int command_$1(" tools/*/*.c)" |
		grep -vx help | sed 's/^/--/' | sort -u
}

dynamic() { readelf -d "$2" | grep -oP "\\(($1)\\).*\\[\\K[^]]*" || true; }

# programs_run TOOL LINK_FLAG...: outside the tree, C and C++ build through pkg-config, shared and
# static, and two ranks of each sum a tensor.
programs_run() (
	need g++
	need pkg-config
	local tool=$1 compiler program libraries every_call
	libraries=$(pkg-config --static --libs berth | sed 's/ -lm\b//g')
	# A static link leaves out what the program does not use, and with that its needs.
	every_call=$(nm -D --defined-only "$BUILD/lib/libberth.so" | grep -oP ' T \K\w+' | sed 's/^/-u/')
	cp selftests/examples/allreduce.c selftests/package/allreduce.cpp "$tmp"
	cd "$tmp" || exit
	# shellcheck disable=SC2046,SC2086
	for compiler in "cc allreduce.c" "c++ allreduce.cpp"; do
		$compiler -Wall -Wextra -Werror $(pkg-config --cflags --libs berth) "${@:2}" -o shared
		$compiler $(pkg-config --cflags berth) $every_call -Wl,-Bstatic $libraries -Wl,-Bdynamic -lm -o static
		same libberth.so.0 "$(dynamic NEEDED shared | grep berth)"
		same "" "$(dynamic NEEDED static | grep -E 'berth|sodium|expat|sqlite|uring')"
		for program in shared static; do
			same $'rank 0: 2 4 6 8\nrank 1: 2 4 6 8' "$("$tool" run -n 2 -- ./$program | sort)"
		done
	done
	printf '#include <linux/berth.h>\nint abi = BERTH_ABI_VERSION;\n' >uapi.c
	# shellcheck disable=SC2046
	cc -c uapi.c $(pkg-config --cflags berth)
)
