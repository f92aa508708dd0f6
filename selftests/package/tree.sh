#!/bin/bash
# SPDX-License-Identifier: MIT
# For scripts that work in a throw-away Debian 12. They need root, for debootstrap and chroot.

# make_tree: makes it at $tree, which is removed at exit. BERTH_TEST_TREE may name a tar
# file of one that debootstrap has just made.
make_tree() {
	((EUID == 0)) || { echo "This needs root" >&2 && exit 2; }
	scratch=$(mktemp -d)
	trap 'rm -rf --one-file-system "$scratch"' EXIT
	tree=$scratch/tree
	mkdir "$tree"
	if [[ ${BERTH_TEST_TREE:-} ]]; then
		tar -xf "$BERTH_TEST_TREE" -C "$tree"
	else
		debootstrap --variant=minbase bookworm "$tree" >/dev/null
	fi

	# As an installer would, it gets the security suite, which has Linux 6.12.
	# shellcheck disable=SC2016
	apt-get indextargets --format 'deb $(REPO_URI) $(RELEASE) main' 'Origin: Debian' |
		grep ' bookworm-security ' | sort -u >>"$tree/etc/apt/sources.list"
	apt-config dump Acquire::http Acquire::Check-Date Acquire::Check-Valid-Until >"$tree/etc/apt/apt.conf.d/host"
	echo force-unsafe-io >"$tree/etc/dpkg/dpkg.cfg.d/throw-away"
	printf '127.0.0.1 localhost %s\n' "$(uname -n)" >"$tree/etc/hosts"
	printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$tree/usr/sbin/policy-rc.d"
	inside apt-get -qq update
}

# inside COMMAND...: its mounts and processes end with it. The tree becomes the root of a mount
# namespace, because a process under chroot may not make user namespaces.
inside() {
	# shellcheck disable=SC2016
	unshare --mount --pid --kill-child bash -ec '
		mount --bind "$1" "$1"
		cd "$1"
		mount -t proc proc proc
		mount --rbind /sys sys
		mount --rbind /dev dev
		pivot_root . mnt
		cd /
		/usr/bin/umount -l /mnt
		/usr/bin/env -i HOME=/root PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive "${@:2}"
		exit' - "$tree" "$@"
}

install_inside() { inside apt-get -qq install -y --no-install-recommends "$@"; }
