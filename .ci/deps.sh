#!/bin/bash
# SPDX-License-Identifier: MIT
# Installs what a part of the work needs. usage: deps.sh build|test|kernel
set -eu

build=(gcc libc6-dev make libsodium-dev libjansson-dev libexpat1-dev libsqlite3-dev
	libxxhash-dev liburing-dev libucx-dev libnuma-dev pkgconf)
linters=(clang clang-format clang-tidy shellcheck sparse perl)
peers=(openmpi-bin libopenmpi-dev mpich libmpich-dev libomp-dev libpthreadpool-dev libtbb-dev
	liblmdb-dev)
guests=(qemu-system-x86 busybox-static cpio libelf1 ibverbs-providers)
packaging=(git kmod openssl build-essential mandoc abigail-tools debhelper dh-dkms dkms dpkg-dev fakeroot lintian bash-completion zsh)
python=(python3-dev python3-venv python3-yaml python3-jsonschema)
tests=(g++ libclang-rt-dev jq graphviz locales xz-utils procps util-linux hwloc-nox libhwloc-dev
	zlib1g-dev libseccomp-dev iproute2 libamdhip64-dev spin runsc "${packaging[@]}" "${python[@]}" "${linters[@]}" "${peers[@]}")
kernel=(flex bison bc libelf-dev libssl-dev)
# The guests are x86-64, and aarch64 is tested under emulation.
[[ $(uname -m) != x86_64 ]] || tests+=("${guests[@]}" g++-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user)

wanted=("${build[@]}")
[[ $1 != test ]] || wanted+=("${tests[@]}")
[[ $1 != kernel ]] || wanted+=("${kernel[@]}")

if ! command -v apt-get >/dev/null; then
	echo "This is not Debian or a relative. Install its equivalents of these, then run make:"
	printf '  %s\n' "${wanted[@]}" clang lld llvm clang-tools
	exit 1
fi

# The GPU kernel is built by the newest clang that apt knows, since that knows the most GPUs.
# For AMD's it links with lld, and bundles with clang-tools, which runs llvm-objcopy.
find_missing() {
	local package version
	version=$(apt-cache pkgnames clang- | sed -n 's/^clang\(-[0-9]*\)$/\1/p' | sort -V | tail -n 1)
	missing=()
	for package in "${wanted[@]}" {clang,lld,llvm,clang-tools}"$version"; do
		[[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
	done
}

root=()
((EUID == 0)) || root=(sudo)
find_missing
if ((${#missing[@]})); then
	"${root[@]}" apt-get -qq update
	find_missing
	echo "Installing: ${missing[*]}"
	"${root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq install -y --no-install-recommends "${missing[@]}" >/dev/null
fi
