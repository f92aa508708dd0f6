/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/* All that differs between kernels. Kbuild defines HAVE_* by compiling probe.c. */
#ifndef BERTH_COMPAT_H
#define BERTH_COMPAT_H

#include <linux/fs.h>
#include <linux/mm.h>

#if !defined(CONFIG_64BIT) || !defined(CONFIG_MMU_NOTIFIER) || !defined(CONFIG_IPC_NS) || \
	!defined(CONFIG_CGROUPS) || !defined(CONFIG_PCI)
#error "berth needs a 64-bit kernel with MMU_NOTIFIER, IPC_NS, CGROUPS and PCI"
#endif

#ifndef HAVE_vm_flags_clear
static inline void vm_flags_clear(struct vm_area_struct *vma, unsigned long flags)
{
	vma->vm_flags &= ~flags;
}
#endif

#ifndef HAVE_vfs_mmap
#define vfs_mmap call_mmap
#endif

#endif
