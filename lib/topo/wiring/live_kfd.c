// SPDX-License-Identifier: MIT
/* AMD's GPUs as the kernel's KFD lists them: their order, their generation, and XGMI. */
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

#include "../wiring.h"

#define TOPOLOGY "%s/sys/devices/virtual/kfd/kfd/topology"
#define MAX_KFD_NODES 1024
#define MAX_READINGS 4

#define LINK_TYPE_XGMI 11
#define LINK_NO_PEER_DMA (1U << 4)

/* False for a CPU, and for a GPU that is hidden from this process, whose files do not open. */
static bool read_node(const char *root, int node, char bus_id[BUS_ID_BYTES], int *generation)
{
	int64_t gpu_id = 0;
	uint64_t location;
	char *text;

	if (!berth_file_number(&gpu_id, TOPOLOGY "/nodes/%d/gpu_id", root, node) || !gpu_id)
		return false;
	text = berth_file_read(TOPOLOGY "/nodes/%d/properties", root, node);
	if (!text)
		return false;
	/* Above its 16 bits there may be the number of a partition. */
	location = berth_text_number(text, "location_id ");
	berth_bus_id_format((int64_t)((berth_text_number(text, "domain ") & UINT32_MAX) << 20 |
				      (location & 0xff00) << 4 | (location & 0xf8) << 1 |
				      (location & 7)),
			    bus_id);
	*generation = (int)min_size(berth_text_number(text, "gfx_target_version "), INT_MAX);
	free(text);
	return true;
}

int berth_kfd_order(const char *root, const char *bus_id)
{
	char path[PATH_MAX], found[BUS_ID_BYTES];
	int generation;

	for (int node = 0; node < MAX_KFD_NODES; node++) {
		snprintf(path, sizeof(path), TOPOLOGY "/nodes/%d", root, node);
		if (access(path, F_OK))
			break;
		if (read_node(root, node, found, &generation) && !strcmp(found, bus_id))
			return node;
	}
	return -1;
}

/* KFD lists a link to every GPU of a hive. These weights are what RCCL takes for one hop. */
static bool is_direct_xgmi(const char *text)
{
	uint64_t weight = berth_text_number(text, "weight ");

	return berth_text_number(text, "type ") == LINK_TYPE_XGMI &&
	       (weight == 13 || weight == 15 || weight == 41);
}

static void add_link(const char *root, const char *text, struct gpu_links *gpu)
{
	uint64_t least = berth_text_number(text, "min_bandwidth ");
	uint64_t most = berth_text_number(text, "max_bandwidth ");
	int node = (int)min_size(berth_text_number(text, "node_to "), MAX_KFD_NODES), generation;
	struct gpu_link *link = &gpu->links[gpu->count];
	char target[BUS_ID_BYTES];

	if (gpu->count == GPU_MAX_LINKS || !is_direct_xgmi(text) ||
	    !read_node(root, node, target, &generation) || strlen(target) >= sizeof(link->target))
		return;
	for (int i = 0; i < gpu->count; i++)
		if (!strcmp(gpu->links[i].target, target))
			return;
	memcpy(link->target, target, strlen(target) + 1);
	/* The least is that of one lane, and the most that of them all. */
	link->lanes = least && most > least ? (int)min_size(most / least, GPU_MAX_LINKS) : 1;
	link->barred = berth_text_number(text, "flags ") & LINK_NO_PEER_DMA;
	gpu->count++;
}

static int describe(const char *root, struct gpu_links *gpu)
{
	static const char *const folders[] = { "io_links", "p2p_links" };
	int node = berth_kfd_order(root, gpu->bus_id);
	char bus_id[BUS_ID_BYTES];

	gpu->count = 0;
	gpu->known = node >= 0 && read_node(root, node, bus_id, &gpu->capability);
	if (!gpu->known)
		return fail(-ENODEV, "KFD does not list GPU %s", gpu->bus_id);
	for (size_t i = 0; i < ARRAY_SIZE(folders); i++) {
		char path[PATH_MAX];

		/* A link to a hidden GPU does not open either, so go by the folders. */
		for (int link = 0; link < MAX_KFD_NODES; link++) {
			char *text;

			snprintf(path, sizeof(path), TOPOLOGY "/nodes/%d/%s/%d", root, node,
				 folders[i], link);
			if (access(path, F_OK))
				break;
			text = berth_file_read("%s/properties", path);
			if (text)
				add_link(root, text, gpu);
			free(text);
		}
	}
	return 0;
}

int berth_kfd_read_links(const char *root, struct gpu_links *gpus, int count)
{
	for (int reading = 0; reading < MAX_READINGS; reading++) {
		int64_t before = 0, after = 0;
		int ret = 0;

		if (!berth_file_number(&before, TOPOLOGY "/generation_id", root))
			return fail(-ENODEV, "sysfs has no topology from KFD");
		for (int i = 0; i < count; i++)
			ret = describe(root, &gpus[i]) ?: ret;
		if (berth_file_number(&after, TOPOLOGY "/generation_id", root) && after == before)
			return ret;
	}
	for (int i = 0; i < count; i++)
		gpus[i].known = false;
	return fail(-ENODEV, "KFD's topology keeps changing");
}
