#!/bin/bash
# SPDX-License-Identifier: MIT
# In boot.sh's guest: the packages' module, and docs/operations/containers.md's commands as they stand there.
# shellcheck source=selftests/package/common.sh
source "$(dirname "$0")/common.sh"

export image=berth-example:0.1
release=$(uname -r)
export release

# import RUNTIME: an image of the tool and its libraries.
import() {
	# shellcheck disable=SC2046
	tar -ch /usr/bin/berth $(ldd /usr/bin/berth | grep -o '/[^ ]*') >"$tmp/image.tar"
	"$1" import "$tmp/image.tar" "$image"
}

counter() { berth status --json | grep -oP "\"$1\": *\\K[0-9]+" | head -1; }

# sweeps HEADING: its ranks get every size right.
sweeps() {
	bash -ec "$(recipe containers "$1")" 2>&1 | tee "$tmp/sweep"
	same "14 0" "$(awk '$1 ~ /^[0-9]+$/ { rows++; wrong += $7 } END { print rows, wrong }' "$tmp/sweep")"
}

test_1_dkms_module_is_loaded_at_boot_for_the_group() {
	gives 0 "[integrity]" cat /sys/kernel/security/lockdown
	gives 0 updates/dkms modinfo -n berth
	same "660 root berth" "$(stat -c '%a %U %G' /dev/berth)"
	gives 0 "berth module $(berth --version | cut -d ' ' -f 2)" setpriv --reuid 1000 --regid 1000 --groups berth berth status
	gives 1 "" setpriv --reuid 1000 --regid 1000 --clear-groups berth status
}

test_2_docker_containers_meet_by_the_device() {
	local before
	before=$(counter opened)
	import docker
	sweeps Docker
	(($(counter opened) > before))
}

test_3_podman_gives_the_device_by_cdi() {
	import podman
	gives 0 "berth module" bash -ec "$(recipe containers CDI)"
	gives 1 /dev/berth podman run --rm --network none "$image" berth status
}

test_4_containers_meet_by_a_volume() {
	local before
	before=$(counter created)
	sweeps "Without the module"
	same "$before" "$(counter created)"
}

test_5_only_an_enrolled_keys_module_loads() {
	local sign=/lib/modules/$release/build/scripts/sign-file
	rmmod berth
	rm "$(modinfo -n berth)"
	strip --strip-debug berth.ko -o "$tmp/berth.ko"
	gives 1 "Key was rejected by service" insmod "$tmp/berth.ko"
	openssl req -new -x509 -newkey rsa:2048 -nodes -subj /CN=other -keyout "$tmp/key" -outform DER -out "$tmp/der"
	"$sign" sha256 "$tmp/key" "$tmp/der" "$tmp/berth.ko"
	gives 1 "Key was rejected by service" insmod "$tmp/berth.ko"

	bash -ec "$(recipe containers 'A prebuilt, signed module' 2)"
	same berth-module "$(modinfo -F signer berth)"
	same O "$(</sys/module/berth/taint)"
	BERTH_MODULE=require berth bench allreduce --max 64 --iterations 3
}

run_tests
echo "1..$(compgen -A function test_ | wc -l)"
