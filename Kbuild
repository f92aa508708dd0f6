# SPDX-License-Identifier: GPL-2.0 OR MIT
obj-m := berth.o
berth-y := $(addprefix kmod/,account.o debugfs.o device.o holder.o ioctl.o pin.o region.o topology.o)

# Enterprise kernels backport API changes, so try each one and ignore the version.
berth_have = $(if $(shell $(CC) $(NOSTDINC_FLAGS) $(LINUXINCLUDE) $(KBUILD_CPPFLAGS) \
	$(KBUILD_CFLAGS) -DKBUILD_MODNAME='"probe"' -DPROBE=$1 -Wno-error -S -o /dev/null \
	$(src)/kmod/probe.c 2>/dev/null && echo y),-DHAVE_$1)

ifdef KBUILD_CFLAGS
berth_probes := $(foreach name,vm_flags_clear vfs_mmap,$(call berth_have,$(name)))
berth_version := $(shell sed -nE 's/^.define BERTH_VERSION_(MAJOR|MINOR|PATCH) //p' \
	$(src)/include/berth/core.h | paste -sd .)
endif

ccflags-y := -I$(src)/kmod $(berth_probes) -DBERTH_MODULE_VERSION='"$(berth_version)"'
