#!/bin/bash
# SPDX-License-Identifier: MIT
# For scripts that unpack Debian's packages without installing them, or being root.

# unpack_package PACKAGE TAR_ARGUMENT...
unpack_package() (
	local package=$1 folder
	shift
	folder=$(mktemp -d)
	trap 'rm -rf "$folder"' EXIT
	download() { (cd "$folder" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$package"); }
	download || { apt-get -qq update && download; } || exit
	dpkg-deb --fsys-tarfile "$folder"/*.deb | tar -x "$@"
)

# unpack_linux_source TAR_ARGUMENT...
unpack_linux_source() {
	local archive=/usr/src/linux-source-6.12.tar.xz
	if [[ -f $archive ]]; then
		cat $archive
	else
		unpack_package linux-source-6.12 -O .$archive
	fi | xz -dT0 | tar -x "$@"
}
