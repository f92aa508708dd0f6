// SPDX-License-Identifier: MIT
/* Where the model of a live host, or of a copy of its sysfs, comes from. */
#include "internal.h"

int berth_topo_read_host(struct berth_topo *topo, const char *root, bool whole)
{
	int ret = berth_sysfs_read_nodes(topo, root);

	if (!ret && whole)
		ret = berth_sysfs_read_cpus(topo, root);
	if (!ret && whole)
		ret = berth_sysfs_read_pci(topo, root);
	return ret;
}
