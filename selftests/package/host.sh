#!/bin/bash
# SPDX-License-Identifier: MIT
# The life of the packages in $BUILD/deb on a throw-away host. Each test leaves the next its state.
# shellcheck source=selftests/package/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=selftests/package/tree.sh
source selftests/package/tree.sh

version=$(berth --version | cut -d ' ' -f 2)
packages=(libberth0 libberth-dev berth berth-host berth-dkms)
out=$BUILD/host

prepare() {
	make_tree
	# An initrd with every driver takes minutes to emulate.
	mkdir -p "$tree"/{etc/initramfs-tools/conf.d,usr/share/initramfs-tools/modules.d}
	echo MODULES=list >"$tree/etc/initramfs-tools/conf.d/small"
	printf '%s\n' virtio_pci virtio_blk ext4 >"$tree/usr/share/initramfs-tools/modules.d/small"
	install_inside systemd-sysv udev dbus linux-image-amd64 linux-headers-amd64 shim-signed grub-efi-amd64-signed \
		openssl g++ man-db podman crun docker.io apparmor
	release=$(basename "$tree"/lib/modules/*)
	mkdir "$tree"/{new,old}
	cp "$BUILD"/deb/*.deb "$tree/new"
	rm "$tree"/new/*-dbgsym_*
	tar -xf "$BUILD"/deb/*.tar.xz -C "$tree"
	tar -xf "$BUILD"/deb/*.tar.xz -C "$tree/old"
}

in_tree() { inside env release="$release" bash -ec "$1"; }

is_installed() {
	same "berth $1" "$(inside berth --version)"
	same "berth/$1, $release, x86_64: installed" "$(inside dkms status)"
	same "$1" "$(inside modinfo -k "$release" -F version berth)"
	same "" "$(inside dpkg --verify "${packages[@]}")"
}

test_1_an_older_version_builds_with_only_its_declared_dependencies() {
	sed -i -E 's/(VERSION_(MAJOR|MINOR)) .*/\1 0/; s/(VERSION_PATCH) .*/\1 1/' "$tree/old/berth/include/berth/core.h"
	sed -i '1s/(.*)/(0.0.1)/' "$tree/old/berth/debian/changelog"
	in_tree 'cd /old/berth
		apt-get -qq -y --no-install-recommends -o APT::Get::Build-Dep-Automatic=true build-dep ./
		DEB_BUILD_OPTIONS="noopt noautodbgsym" make deb
		apt-get -qq -y -oAPT::AutoRemove::{Recommends,Suggests}Important=false autoremove --purge'
	[[ ! -e $tree/usr/include/sodium.h ]]
}

test_2_it_installs() {
	in_tree 'apt-get -qq -y --no-install-recommends install /old/berth/build/deb/*.deb'
	is_installed 0.0.1
	inside getent group berth
}

test_3_it_upgrades_and_reinstalls() {
	in_tree 'apt-get -qq -y --no-install-recommends install /new/*.deb'
	is_installed "$version"
	in_tree 'dpkg -i /new/*.deb'
	is_installed "$version"
}

test_4_the_manuals_commands_link_a_program() {
	mkdir "$tree/program"
	cp selftests/examples/allreduce.c "$tree/program/program.c"
	gives 0 "rank 1: 2 4 6 8" in_tree "cd /program; $(recipe install Linking)"
	gives 0 "rank 1: 2 4 6 8" in_tree "cd /program; $(recipe install Linking 2); berth run -n 2 -- ./program"
	gives 0 "int berth_allreduce(" inside man berth_allreduce
	gives 0 "berth_allreduce (3)" inside apropos berth_allreduce
}

test_5_a_module_is_prebuilt_and_signed() {
	in_tree "cd /berth; $(recipe containers 'A prebuilt, signed module')"
	same berth-module "$(inside modinfo -F signer /berth/berth.ko)"
}

test_6_it_boots() {
	selftests/package/boot.sh "$tree" "$BUILD/firmware/bin/virt-fw-vars" "$out"
}

test_7_purging_leaves_nothing_but_the_group() {
	inside apt-get -qq -y purge "${packages[@]}"
	same "" "$(cd "$tree" && find etc usr var/lib -iname '*berth*')"
	same "" "$(grep berth "$tree/lib/modules/$release/modules.dep")"
	inside getent group berth
}

rm -rf "$out"
mkdir -p "$out"
set -e
prepare >"$out/prepare.log"
set +e
run_tests >"$out/packages.tap" || true
