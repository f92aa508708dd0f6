#!/bin/bash
# SPDX-License-Identifier: MIT
# Unpacks what Soft-RoCE needs as FOLDER/drivers, in the order of loading.
# usage: fetch-drivers.sh FOLDER, where fetch-kernel.sh has been
set -euo pipefail
# shellcheck source=selftests/support/debian.sh
source "$(dirname "$0")/../support/debian.sh"

drivers=(dummy crc32_generic udp_tunnel ip6_udp_tunnel ib_core ib_uverbs rdma_rxe)
release=$(basename "$(readlink "$1/build")")
work=$(mktemp -d "$1/drivers.XXXXXX")
trap 'rm -rf "$work"' EXIT
mapfile -t patterns < <(printf '*/%s.ko.xz\n' "${drivers[@]}")
unpack_package "linux-image-${release#linux-headers-}" -C "$work" --transform 's|.*/||' --wildcards "${patterns[@]}"
for index in "${!drivers[@]}"; do
	xz -dc "$work/${drivers[index]}.ko.xz" >"$work/$index-${drivers[index]}.ko"
done
rm "$work"/*.xz
chmod 755 "$work"
mv -T "$work" "$1/drivers"
