// SPDX-License-Identifier: MIT
/* Each node's CPUs, and the GPUs and NICs on it: build/examples/topology */
#include <stdio.h>

#include <berth.h>

static void show_devices(const struct berth_topo *topo, int node)
{
	struct berth_pci_info device = { .size = sizeof(device) };

	for (int i = 0; !berth_topo_pci(topo, i, &device); i++) {
		if (device.node == node && device.kind == BERTH_PCI_GPU)
			printf("  GPU %s\n", device.bus_id);
		if (device.node == node && device.kind == BERTH_PCI_NIC)
			printf("  NIC %s\n", device.bus_id);
	}
}

int main(void)
{
	struct berth_node_info node = { .size = sizeof(node) };
	struct berth_topo *topo;
	char cpus[256];

	if (berth_topo_open(NULL, &topo)) {
		fprintf(stderr, "%s\n", berth_last_error());
		return 1;
	}
	for (int i = 0; !berth_topo_node(topo, i, &node); i++) {
		berth_set_format(node.cpus, cpus, sizeof(cpus));
		printf("node %d: CPUs %s\n", node.id, *cpus ? cpus : "none");
		show_devices(topo, node.id);
	}
	/* Firmware may leave a device's node out. */
	puts("on no known node:");
	show_devices(topo, BERTH_NO_NODE);
	berth_topo_close(topo);
	return 0;
}
