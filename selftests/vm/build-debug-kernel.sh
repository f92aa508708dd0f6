#!/bin/bash
# SPDX-License-Identifier: MIT
# Builds a small kernel with every check on as FOLDER/vmlinuz, with its tree at FOLDER/build.
# usage: build-debug-kernel.sh FOLDER
set -euo pipefail
here=$(realpath "$(dirname "$0")")
# shellcheck source=selftests/support/debian.sh
source "$here/../support/debian.sh"
unset MAKEFLAGS MAKELEVEL O CFLAGS

if [[ ! -d $1/build ]]; then
	mkdir -p "$1/unpacking"
	unpack_linux_source -C "$1/unpacking" --strip-components 1
	mv "$1/unpacking" "$1/build"
fi
cd "$1/build"
make -s allnoconfig KCONFIG_ALLCONFIG="$here/debug.config"
if grep ^CONFIG "$here/debug.config" | grep -vxFf .config >&2; then
	echo "The kernel did not take the options above" >&2
	exit 1
fi
make -s -j"$(nproc)" bzImage modules
cp arch/x86/boot/bzImage ../vmlinuz
