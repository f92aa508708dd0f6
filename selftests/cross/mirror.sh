#!/bin/bash
# SPDX-License-Identifier: MIT
# Makes FOLDER look like BUILD, with each program replaced by a script that emulates it.
# So tests start them as they would native ones, and the host needs no binfmt handler.
# usage: mirror.sh SYSROOT BUILD FOLDER
set -euo pipefail
sysroot=$(realpath "$1") build=$(realpath "$2") folder=$3

rm -rf "$folder"
mkdir -p "$folder"
ln -s "$build"/{hosts,lib,stand_in} "$folder"
find "$build"/{bin,examples,tests} -type f -executable | while read -r program; do
	script=$folder${program#"$build"}
	mkdir -p "${script%/*}"
	# Grace's cores are newer than this model, but the default one emulates slowly.
	printf '#!/bin/sh\nulimit -c 0\nBERTH_TEST_EMULATED=1 exec %q -cpu neoverse-n1 -L %q -0 "$0" %q "$@"\n' \
		"$(command -v qemu-aarch64)" "$sysroot" "$program" >"$script"
	chmod +x "$script"
done
