// SPDX-License-Identifier: MIT
/* The ports of the live host's NICs. */
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

#include "../wiring.h"

#define MAX_PORTS 8

struct port_facts {
	char name[64];
	int port;
	uint64_t mbits, guid;
};

/* Copies the next of a device's comma-separated names. */
static bool next_name(const char **names, struct port_facts *facts)
{
	int length = (int)strcspn(*names, ",");

	*facts = (struct port_facts){ 0 };
	snprintf(facts->name, sizeof(facts->name), "%.*s", length, *names);
	*names += length + ((*names)[length] == ',');
	return length;
}

/* The files read "4: ACTIVE", "200 Gb/sec (4X HDR)" and "b859:9f03:00d4:fe4e". */
static bool read_rdma_port(const char *path, struct port_facts *facts)
{
	char *state =
		berth_file_read("%s/infiniband/%s/ports/%d/state", path, facts->name, facts->port);
	char *rate =
		berth_file_read("%s/infiniband/%s/ports/%d/rate", path, facts->name, facts->port);
	char *guid = berth_file_read("%s/infiniband/%s/node_guid", path, facts->name);
	bool active = state && strstr(state, "ACTIVE");
	const char *at = rate;

	if (rate && berth_scan_number(&at, INT_MAX / 1000 - 1, &facts->mbits))
		facts->mbits = 1000 * facts->mbits + (starts_with(at, ".5") ? 500 : 0);
	facts->guid = 0;
	for (at = guid; at; at = strchr(at, ':')) {
		at += *at == ':';
		facts->guid = facts->guid << 16 | (strtoul(at, NULL, 16) & 0xffff);
	}
	free(guid);
	free(rate);
	free(state);
	return active;
}

/* A virtual interface has no speed, and a virtio one lies a folder deeper. */
static bool read_interface(const struct topo_device *device, struct port_facts *facts)
{
	char *state = berth_file_read("%s/net/%s/operstate", device->path, facts->name);
	bool down = state && strstr(state, "down");
	char rdma[PATH_MAX];
	int64_t mbits;

	free(state);
	if (berth_file_number(&mbits, "%s/net/%s/speed", device->path, facts->name) && mbits > 0 &&
	    mbits <= INT_MAX)
		facts->mbits = mbits;
	snprintf(rdma, sizeof(rdma), "%s/infiniband/%s", device->path, facts->name);
	return !down && access(rdma, F_OK);
}

bool berth_live_has_rdma(const struct berth_topo *topo)
{
	struct port_facts facts;

	for (int i = 0; i < topo->info.devices; i++)
		for (const char *names = topo->devices[i].info.names; next_name(&names, &facts);)
			for (facts.port = 1; facts.port <= MAX_PORTS; facts.port++)
				if (read_rdma_port(topo->devices[i].path, &facts))
					return true;
	return false;
}

static int add_port(struct element *nic, const struct port_facts *facts, bool gdr, int *count)
{
	struct element *net;
	int ret;

	/* Hundreds of virtual functions must not make the host unreadable. */
	if (*count == MAX_ENDS)
		return 0;
	net = berth_element_add(nic, TAG_NET);
	if (!net)
		return -ENOMEM;
	net->live = true;
	ret = berth_element_set(net, "name", "%s", facts->name);
	ret = ret ?: berth_element_set(net, "dev", "%d", (*count)++);
	ret = ret ?: berth_element_set(net, "speed", "%d", (int)facts->mbits);
	ret = ret ?: berth_element_set(net, "port", "%d", facts->port);
	ret = ret ?: berth_element_set(net, "guid", "0x%llx", (unsigned long long)facts->guid);
	return ret ?: berth_element_set(net, "gdr", "%d", gdr);
}

int berth_live_add_ports(const struct topo_device *device, bool rdma, bool gdr, struct element *nic,
			 int *count)
{
	struct port_facts facts;
	int ret = 0;

	for (const char *names = device->info.names; !ret && next_name(&names, &facts);) {
		facts.guid = *count;
		if (!rdma && read_interface(device, &facts))
			ret = add_port(nic, &facts, false, count);
		for (facts.port = 1; !ret && rdma && facts.port <= MAX_PORTS; facts.port++)
			if (read_rdma_port(device->path, &facts))
				ret = add_port(nic, &facts, gdr, count);
	}
	return ret;
}
