#!/bin/bash
# SPDX-License-Identifier: MIT
# Packs the guest's root. usage: pack.sh ARCHIVE BUILD PROGRAM...
set -euo pipefail
archive=$(realpath "$1") build=$(realpath "$2")
shift 2
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
chmod 755 "$root"

# Files keep their paths, since tests know where the build is.
mapfile -t files < <(realpath -s "$@" "$build"/examples/* "$build"/{bin/berth,soak/soak} "$build/lib/libberth.so.0" \
	selftests/vm/guest-*.sh selftests/support/tap.sh selftests/abi/{keys.jq,baseline/status.keys} \
	selftests/guides/{common,operator}.sh docs/guides/operator.md)
# What guest-rdma.sh runs, and what that loads.
files+=("$build"/tests/{net/choice,ucx/zero_copy} /etc/libibverbs.d/rxe.driver
	/usr/lib/x86_64-linux-gnu/{libucp.so.0,ucx/libuct_ib.so.0,libibverbs/librxe-rdmav*.so})
mapfile -t programs < <(type -P bash jq setpriv unshare rdma)
mapfile -t libraries < <(ldd "${files[@]}" "${programs[@]}" 2>/dev/null |
	awk '/\(0x/ && !/libberth/ { path = $2 == "=>" ? $3 : $1; if (path ~ /^\//) print path }' | sort -u)
mkdir -p "$root"/{bin,dev,mnt,proc,sys,tmp}
cp -L --parents "${files[@]}" "${libraries[@]}" "$root"
cp -a --parents "$build/hosts" "$root"
cp "${programs[@]}" "$(type -P busybox)" "$root/bin"
for applet in $(busybox --list); do
	[[ -e $root/bin/$applet ]] || ln -s busybox "$root/bin/$applet"
done
cp selftests/vm/init.sh "$root/init"
{
	echo "BUILD=$build"
	echo "programs=($(realpath -s "$@" selftests/vm/guest-*.sh selftests/guides/operator.sh))"
} >"$root/plan"
find "$root" -type d -exec chmod a+rx {} +

cd "$root"
find . | cpio --quiet -o -H newc -R 0:0 >"$archive"
