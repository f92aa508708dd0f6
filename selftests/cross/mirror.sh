#!/bin/bash
# SPDX-License-Identifier: MIT
# Makes FOLDER look like BUILD, with each program replaced by a script that emulates it.
# So tests start them as they would native ones, and the host needs no binfmt handler.
# usage: mirror.sh SYSROOT BUILD FOLDER
set -euo pipefail
sysroot=$(realpath "$1") build=$(realpath "$2") folder=$3
emulator=$(command -v qemu-aarch64)
# With large pages, the loader puts a small TLS block where the emulator's system calls give EFAULT.
tunables=GLIBC_TUNABLES=glibc.rtld.optional_static_tls=65536

rm -rf "$folder"
mkdir -p "$folder"
ln -s "$build"/{hosts,lib,stand_in} "$folder"
find "$build"/{bin,examples,tests} -type f -executable | while read -r program; do
	script=$folder${program#"$build"}
	mkdir -p "${script%/*}"
	cat >"$script" <<-END
		#!/bin/sh
		ulimit -c 0
		BERTH_TEST_EMULATED=1 exec ${emulator@Q} -cpu neoverse-n1 -E $tunables -L ${sysroot@Q} -0 "\$0" ${program@Q} "\$@"
	END
	chmod +x "$script"
done
