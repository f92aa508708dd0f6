#!/bin/bash
# SPDX-License-Identifier: MIT
# Boots host.sh's tree under Secure Boot, by Debian's shim, GRUB and kernel, to run guest.sh.
# usage: boot.sh TREE VIRT_FW_VARS FOLDER, which gets guest.tap and console
set -euo pipefail
tree=$1 out=$3
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cat >"$tree/etc/systemd/system/guest.service" <<'END'
[Unit]
Wants=docker.socket dbus.service
After=docker.socket dbus.service
SuccessAction=poweroff-force
FailureAction=poweroff-force

[Service]
Environment=HOME=/root BUILD=/usr
ExecStartPre=udevadm settle --timeout 900
ExecStartPre=stty -F /dev/ttyS1 raw
ExecStartPre=echo
ExecStart=/berth/selftests/package/guest.sh
StandardOutput=file:/dev/ttyS1
END
mkdir -p "$tree/etc/docker"
echo '{ "bridge": "none", "iptables": false }' >"$tree/etc/docker/daemon.json"
mkfs.ext4 -q -d "$tree" "$work/disk" 6G

mkdir -p "$work/esp/EFI"/{BOOT,debian}
cp "$tree/usr/lib/shim/shimx64.efi.signed" "$work/esp/EFI/BOOT/BOOTX64.EFI"
cp "$tree/usr/lib/grub/x86_64-efi-signed/grubx64.efi.signed" "$work/esp/EFI/BOOT/grubx64.efi"
cp "$tree"/boot/vmlinuz-* "$work/esp/vmlinuz"
cp "$tree"/boot/initrd.img-* "$work/esp/initrd"
cat >"$work/esp/EFI/debian/grub.cfg" <<'END'
linux /vmlinuz root=/dev/vda rw console=ttyS0 panic=-1 no_timer_check mitigations=off systemd.unit=guest.service \
	systemd.default_timeout_start_sec=900
initrd /initrd
boot
END

# What "mokutil --import" and a person at the console would leave.
enrolled=()
for key in "$tree/var/lib/dkms/mok.pub" "$tree/root/signing.der"; do
	enrolled+=(--add-mok 605dab50-e046-4300-abb6-3dd810dd8b23 "$key")
done
"$2" -i /usr/share/OVMF/OVMF_VARS_4M.ms.fd -o "$work/variables" "${enrolled[@]}"

timeout "${VM_SECONDS:-3000}" qemu-system-x86_64 -nodefaults -display none -no-reboot -m 2G -smp 2 \
	-machine q35,smm=on,accel=tcg -cpu max,la57=off,erms=off,fsrm=off -global driver=cfi.pflash01,property=secure,value=on \
	-drive if=pflash,format=raw,readonly=on,file=/usr/share/OVMF/OVMF_CODE_4M.ms.fd \
	-drive "if=pflash,format=raw,file=$work/variables" -drive "if=virtio,format=raw,cache=unsafe,file=$work/disk" \
	-drive "if=virtio,format=raw,readonly=on,file=fat:$work/esp" \
	-serial "file:$out/console" -serial "file:$work/results" </dev/null
# The firmware writes to every port.
grep -aE '^(ok |not ok |# |1\.\.)' "$work/results" >"$out/guest.tap" || true
grep -q '^1\.\.' "$out/guest.tap" || { tail -n 40 "$out/console" && exit 1; }
