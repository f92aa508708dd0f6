#!/bin/bash
# SPDX-License-Identifier: MIT
# For scripts that unpack Debian's packages without installing them, or being root.

apt_options=(-o APT::Sandbox::User="$(id -un)")

apt_get() { apt-get -qq "${apt_options[@]}" "$@"; }

# use_architecture NAME FOLDER: from here on, apt sees an empty system of that kind, whose state is in the folder.
use_architecture() {
	mkdir -p "$2"/{lists,archives}/partial
	touch "$2/status"
	cat >"$2/apt.conf" <<-END
		#clear APT::Update;
		#clear APT::Architectures;
		APT::Architecture "$1";
		Dir::State "$2";
		Dir::State::status "$2/status";
		Dir::Cache "$2";
		Dir::Log "$2";
		Debug::NoLocking "true";
	END
	apt_options+=(-c "$2/apt.conf")
	# A source that lacks the architecture matters only if a package is then missing.
	apt_get update || true
}

# unpack_package PACKAGE TAR_ARGUMENT...
unpack_package() (
	local package=$1 folder
	shift
	folder=$(mktemp -d)
	trap 'rm -rf "$folder"' EXIT
	download() { (cd "$folder" && apt_get download "$package"); }
	download || { apt_get update && download; } || exit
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
