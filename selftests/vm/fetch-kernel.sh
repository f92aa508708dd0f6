#!/bin/bash
# SPDX-License-Identifier: MIT
# Unpacks one of Debian's kernels as FOLDER/vmlinuz, with its headers at FOLDER/build.
# usage: fetch-kernel.sh 6.1|6.12 FOLDER
set -euo pipefail
# shellcheck source=selftests/support/debian.sh
source "$(dirname "$0")/../support/debian.sh"

needed_by() { apt-cache depends "$1" | awk -v pattern="$2" '$1 == "Depends:" && $2 ~ pattern { print $2; exit }'; }

series=-$1
[[ $1 != 6.1 ]] || series=
headers=$(needed_by "linux-headers$series-amd64" ^linux-headers)
if [[ -z $headers ]]; then
	echo "apt does not know linux-headers$series-amd64; this needs Debian 12 and \"apt-get update\"" >&2
	exit 1
fi
release=${headers#linux-headers-}

echo "Fetching Linux $release"
rm -rf "$2"
mkdir -p "$2"
cd "$2"
for package in "$headers" "$(needed_by "$headers" -common$)" "$(needed_by "$headers" ^linux-kbuild)"; do
	unpack_package "$package"
done
sed -i "s| /usr/src/| $PWD/usr/src/|" "usr/src/$headers/Makefile"
ln -s "usr/src/$headers" build
unpack_package "linux-image-$release" -O "./boot/vmlinuz-$release" >vmlinuz.new
mv vmlinuz.new vmlinuz
