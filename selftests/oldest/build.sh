#!/bin/bash
# SPDX-License-Identifier: MIT
# Builds berth with the minimum versions in docs/operations/install.md, from conda-forge, and runs it on them.
# shellcheck source=selftests/support/tap.sh
source "$(dirname "$0")/../support/tap.sh"
cd "$(dirname "$0")/../.." || exit

toolchain=(gcc_impl_linux-64=8.5 sysroot_linux-64=2.28 kernel-headers_linux-64=4.18)
# conda-forge has no liburing before 2.5.
libraries=(sqlite=3.26 xxhash=0.8.0 expat=2.2.5 libsodium=1.0.18 jansson=2.14 liburing=2.5 ucx=1.12.1 libnuma)

prefix=$BUILD/oldest/prefix
sysroot=$prefix/x86_64-conda-linux-gnu/sysroot

install_packages() {
	local options=(--quiet --yes --prefix "$prefix" --override-channels --channel conda-forge)
	local wanted="${toolchain[*]} ${libraries[*]}"
	[[ ! -f $prefix/installed || $(<"$prefix/installed") != "$wanted" ]] || return 0
	rm -rf "$BUILD/oldest"
	micromamba create "${options[@]}" "${toolchain[@]}"
	# Of UCX only the headers are needed, and its dependencies are large.
	micromamba install "${options[@]}" --no-deps "${libraries[@]}"
	echo "$wanted" >"$prefix/installed"
}

test_builds_and_runs_with_gcc_8_and_glibc_2_28() {
	[[ $(uname -m) == x86_64 ]] || skip "the packages are for x86-64"
	need micromamba
	install_packages
	# The GPU kernel is left out, since none of these packages builds it.
	env -u MAKEFLAGS make -s -j"$(nproc)" all O="$BUILD/oldest" CC="$prefix/bin/x86_64-conda-linux-gnu-gcc" \
		GPU_CLANG=false CFLAGS=-O0 CPPFLAGS="-isystem $prefix/include" EXTRA="-Werror -Wno-missing-field-initializers" \
		LDFLAGS="-L$prefix/lib -Wl,--no-undefined,--disable-new-dtags,-rpath,$sysroot/lib64:$prefix/lib \
			-Wl,-rpath-link,$prefix/lib,--dynamic-linker,$sysroot/lib64/ld-linux-x86-64.so.2"
	PATH=$BUILD/oldest/bin:$PATH

	gives 0 "$sysroot/lib64/libc.so.6" env LD_TRACE_LOADED_OBJECTS=1 berth
	berth run -n 2 -- berth bench allreduce --max 64K --iterations 2
	cp selftests/cache/fixtures/format-1-pending.db{,-wal} "$tmp"
	gives 0 "10 entries merged" berth cache merge "$tmp/format-1-pending.db" --db "$tmp/new.db"
	gives 0 "10 of 10 entries removed" berth cache prune '*' --db "$tmp/format-1-pending.db"
}

run_tests
