#!/bin/bash
# SPDX-License-Identifier: MIT
# Unpacks the arm64 headers of a kernel that vm/fetch-kernel.sh has fetched, at FOLDER/build.
# That kernel lends the common headers, and kbuild's programs for this host.
# usage: fetch-headers.sh KERNEL FOLDER
set -euo pipefail
# shellcheck source=selftests/support/debian.sh
source "$(dirname "$0")/../support/debian.sh"

kernel=$(realpath "$1")
headers=$(basename "$(readlink "$kernel/build")" amd64)arm64
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

echo "Fetching $headers"
use_architecture arm64 "$work"
rm -rf "$2"
mkdir -p "$2"
cd "$2"
unpack_package "$headers" ./usr/src
ln -s "$kernel/usr/lib" usr
ln -s "$kernel"/usr/src/*-common usr/src
sed -i "s| /usr/src/| $PWD/usr/src/|" "usr/src/$headers/Makefile"
ln -s "usr/src/$headers" build
