// SPDX-License-Identifier: GPL-2.0 OR MIT
/* /dev/berth, and loading and unloading. */
#include <linux/miscdevice.h>
#include <linux/mmu_notifier.h>
#include <linux/module.h>

#include "berth.h"

static long device_ioctl(struct file *file, unsigned int number, unsigned long arg)
{
	return berth_ioctl(NULL, number, (void __user *)arg);
}

static const struct file_operations device_ops = {
	.owner = THIS_MODULE,
	.mmap = berth_topology_mmap,
	.unlocked_ioctl = device_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
};

static struct miscdevice device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "berth",
	.fops = &device_ops,
	.mode = 0660,
};

static int __init berth_init(void)
{
	int ret;

	berth_account_init();
	ret = berth_topology_init();
	if (ret)
		return ret;
	ret = misc_register(&device);
	if (ret) {
		berth_topology_exit();
		return ret;
	}
	berth_debugfs_init();
	return 0;
}

static void __exit berth_exit(void)
{
	berth_debugfs_exit();
	misc_deregister(&device);
	berth_region_exit();
	berth_topology_exit();
	/* Notifiers are freed after a grace period, by code of ours. */
	mmu_notifier_synchronize();
}

module_init(berth_init);
module_exit(berth_exit);

MODULE_DESCRIPTION("Pinned shared memory and topology for GPU hosts");
MODULE_LICENSE("Dual MIT/GPL");
MODULE_VERSION(BERTH_MODULE_VERSION);
