#!/bin/bash
# SPDX-License-Identifier: MIT
# Unpacks the kselftest harness from Debian's Linux 6.12 source, which it does not
# install. usage: fetch-harness.sh FOLDER
set -euo pipefail
package=linux-source-6.12
mkdir -p "$1"
cd "$1"

unpack() {
	tar -xJ --strip-components 4 --wildcards --touch \
		'*/tools/testing/selftests/kselftest.h' '*/tools/testing/selftests/kselftest_harness.h'
}

if [[ -f /usr/src/$package.tar.xz ]]; then
	unpack <"/usr/src/$package.tar.xz"
	exit
fi

echo "Fetching the test harness from $package"
trap 'rm -f "$package"_*.deb' EXIT
download() { apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$package"; }
if ! download && ! { apt-get -qq update && download; }; then
	echo "Copy kselftest.h and kselftest_harness.h from Linux 6.12's tools/testing/selftests to $1" >&2
	exit 1
fi
dpkg-deb --fsys-tarfile "$package"_*.deb | tar -xO "./usr/src/$package.tar.xz" | unpack
