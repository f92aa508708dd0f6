#!/bin/bash
# SPDX-License-Identifier: MIT
# Runs on the host: enterprise kernels have new helpers under an old version number.
# shellcheck source=selftests/support/tap.sh
source "$(dirname "$0")/../support/tap.sh"

test_the_module_builds_where_the_version_number_lies() {
	local headers version=include/generated/uapi/linux/version.h
	headers=$(realpath -e "${KERNELS:-build/kernels}/6.12/build") || skip "there are no test kernels"
	cp -al "$(dirname "$headers")/.." "$BUILD/vm/backport"
	trap 'rm -rf "$BUILD/vm/backport"' EXIT
	headers=$BUILD/vm/backport/src/${headers##*/}
	rm "$headers/$version"
	echo "#define LINUX_VERSION_CODE 331264 /* 5.14 */
#define KERNEL_VERSION(a, b, c) (((a) << 16) + ((b) << 8) + (c))" >"$headers/$version"
	make -s module KDIR="$headers" MODULE_DIR="$tmp" KFLAGS="CONFIG_DEBUG_INFO_BTF_MODULES= KCFLAGS=-Werror"
	grep -q -- -DHAVE_vm_flags_clear "$tmp/kmod/.holder.o.cmd" || fail "the probe missed the helper"
}

run_tests
