// SPDX-License-Identifier: GPL-2.0 OR MIT
/* Not part of the module: it compiles if the kernel has the function PROBE. */
#include <linux/fs.h>
#include <linux/mm.h>

void *berth_probe = PROBE;
