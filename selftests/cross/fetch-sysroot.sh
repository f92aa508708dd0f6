#!/bin/bash
# SPDX-License-Identifier: MIT
# Unpacks Debian's arm64 libraries, with all that they depend on, into FOLDER.
# usage: fetch-sysroot.sh FOLDER
set -euo pipefail
# shellcheck source=selftests/support/debian.sh
source "$(dirname "$0")/../support/debian.sh"

packages=(libc6-dev libstdc++6 libnuma-dev libsodium-dev libjansson-dev libexpat1-dev libsqlite3-dev
	libxxhash-dev liburing-dev libucx-dev libhwloc-dev libseccomp-dev)

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
echo "Fetching Debian's arm64 libraries"
use_architecture arm64 "$work"
apt_get install --download-only --no-install-recommends -y "${packages[@]}" >/dev/null

mkdir "$work/root"
for archive in "$work"/archives/*.deb; do
	dpkg-deb -x "$archive" "$work/root"
done

# The emulator prefers a file of this folder to the host's, so it gets no /etc or /usr/bin.
rm -rf "$1"
mkdir -p "$1/usr"
mv "$work/root/lib" "$1"
mv "$work"/root/usr/{lib,include} "$1/usr"
find "$1" -type l -lname '/*' | while read -r link; do
	ln -sfnr "$1$(readlink "$link")" "$link"
done
