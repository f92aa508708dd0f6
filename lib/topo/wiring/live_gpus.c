// SPDX-License-Identifier: MIT
/*
 * Which of the host's GPUs this process has, and in what order: as the driver says,
 * or as it would. Sysfs shows them all, even in a container that was given two.
 */
#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

#include "../wiring.h"

#define NVIDIA_GPUS "%s/proc/driver/nvidia/gpus"

struct gpus {
	const struct berth_topo *topo;
	struct found *found;
	int count;
	bool all; /* even those that are not this process's */
	struct fallbacks *fallbacks;
};

static bool exists(const char *root, const char *folder, const char *name)
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/%s/%s", root, folder, name);
	return !access(path, F_OK);
}

static bool has_render_node(const struct berth_topo *topo, const struct topo_device *device)
{
	char path[PATH_MAX];
	bool found = false;
	struct dirent *entry;
	DIR *folder;

	snprintf(path, sizeof(path), "%s/drm", device->path);
	folder = opendir(path);
	if (!folder)
		return false;
	while (!found && (entry = readdir(folder)))
		found = starts_with(entry->d_name, "renderD") &&
			exists(topo->root, "dev/dri", entry->d_name);
	closedir(folder);
	return found;
}

/* Where no driver shows itself, as in a copy of sysfs, every GPU counts. */
static bool is_ours(const struct gpus *gpus, const struct topo_device *device, int vendor)
{
	const struct berth_topo *topo = gpus->topo;

	if (device->info.kind != BERTH_PCI_GPU || device->info.vendor != vendor ||
	    berth_bus_id_parse(device->info.bus_id) == NO_BUS_ID)
		return false;
	if (gpus->all)
		return true;
	if (vendor == VENDOR_AMD)
		return !exists(topo->root, "dev", "kfd") || has_render_node(topo, device);
	return !exists(topo->root, "proc/driver/nvidia", "gpus") ||
	       exists(topo->root, "proc/driver/nvidia/gpus", device->info.bus_id);
}

static int count_of(const struct gpus *gpus, int vendor)
{
	int count = 0;

	for (int i = 0; i < gpus->topo->info.devices; i++)
		count += is_ours(gpus, &gpus->topo->devices[i], vendor);
	return count;
}

static bool has_uuid(const struct berth_topo *topo, const struct topo_device *device,
		     const char *item, size_t length)
{
	char *text = device->info.vendor == VENDOR_AMD
			     ? berth_file_read("%s/unique_id", device->path)
			     : berth_file_read(NVIDIA_GPUS "/%s/information", topo->root,
					       device->info.bus_id);
	const char *uuid =
		device->info.vendor == VENDOR_AMD ? text : berth_text_field(text, "GPU-");
	bool same = uuid && !strncasecmp(uuid, item, length);

	free(text);
	return same;
}

/* An item is an ordinal, or "GPU-" and the start of a UUID. Returns a place in the list, or -1. */
static int find_item(const struct gpus *gpus, const char *item, size_t length)
{
	const char *at = item;
	uint64_t ordinal;

	if (berth_scan_number(&at, INT_MAX, &ordinal) && at == item + length)
		return (int)ordinal < gpus->count ? (int)ordinal : -1;
	for (int i = 0; length > 4 && starts_with(item, "GPU-") && i < gpus->count; i++)
		if (has_uuid(gpus->topo, &gpus->topo->devices[gpus->found[i].device], item + 4,
			     length - 4))
			return i;
	return -1;
}

/* As the drivers do, it ends the list at an item that names no GPU; "-1" is the usual one. */
static int filter(struct gpus *gpus, enum setting setting)
{
	const char *item = berth_setting_text(setting);
	struct found kept[MAX_ENDS];
	bool taken[MAX_ENDS] = { 0 };
	int count = 0, ret = 0;

	if (!item || !gpus->count)
		return 0;
	for (item += strspn(item, ", "); *item; item += strspn(item, ", ")) {
		size_t length = strcspn(item, ", ");
		int place = find_item(gpus, item, length);

		if (place < 0 || taken[place]) {
			if (*item != '-')
				ret = berth_fall_back(
					gpus->fallbacks, -ENODEV,
					"%s: \"%.*s\" names none of the GPUs that are left, so the list ends there",
					berth_setting_name(setting), (int)min_size(length, 80),
					item);
			break;
		}
		taken[place] = true;
		kept[count++] = gpus->found[place];
		item += length;
	}
	memcpy(gpus->found, kept, count * sizeof(*kept));
	gpus->count = count;
	return ret;
}

/* The parts of a partitioned GPU count once. False if the driver's GPUs are not this host's. */
static bool follow_driver(struct gpus *gpus)
{
	struct found kept[MAX_ENDS];
	bool taken[MAX_ENDS] = { 0 };
	struct gpu *gpu;
	int count = 0;

	for (int ordinal = 0; !berth_gpu_get(ordinal, &gpu); ordinal++) {
		int place = 0;

		while (place < gpus->count &&
		       strcmp(gpus->topo->devices[gpus->found[place].device].info.bus_id,
			      gpu->id.bus_id) != 0)
			place++;
		if (place == gpus->count)
			return false;
		if (!taken[place])
			kept[count++] = gpus->found[place];
		taken[place] = true;
	}
	if (count) {
		memcpy(gpus->found, kept, count * sizeof(*kept));
		gpus->count = count;
	}
	return count;
}

static int follow_variables(struct gpus *gpus, bool amd)
{
	const char *hip = berth_setting_text(SETTING_HIP_VISIBLE_DEVICES);
	int ret = amd ? filter(gpus, SETTING_ROCR_VISIBLE_DEVICES) : 0;

	return ret
		       ?: filter(gpus, amd && hip && *hip ? SETTING_HIP_VISIBLE_DEVICES
							  : SETTING_CUDA_VISIBLE_DEVICES);
}

/* AMD's runtime goes by KFD's nodes, which need not be in the order of bus ids. */
static int64_t order_of(const struct berth_topo *topo, const char *bus_id, bool amd)
{
	int node = amd ? berth_kfd_order(topo->root, bus_id) : -1;

	return node >= 0 ? INT64_MIN + node : berth_bus_id_parse(bus_id);
}

static int compare_orders(const void *a, const void *b)
{
	int64_t left = ((const struct found *)a)->order, right = ((const struct found *)b)->order;

	return (left > right) - (left < right);
}

int berth_live_gpus(struct berth_wiring *wiring, const struct berth_topo *topo, struct found *found,
		    enum berth_rules *rules)
{
	struct gpus gpus = { .topo = topo,
			     .found = found,
			     .all = wiring->keeps_all_gpus,
			     .fallbacks = &wiring->fallbacks };
	int amds = count_of(&gpus, VENDOR_AMD), nvidias = count_of(&gpus, VENDOR_NVIDIA);
	bool amd = amds > nvidias;
	int ret = 0;

	*rules = amd ? BERTH_RULES_RCCL : BERTH_RULES_NCCL;
	for (int i = 0; i < topo->info.devices && gpus.count < MAX_ENDS; i++)
		if (is_ours(&gpus, &topo->devices[i], amd ? VENDOR_AMD : VENDOR_NVIDIA))
			found[gpus.count++] = (struct found){
				.device = i,
				.order = order_of(topo, topo->devices[i].info.bus_id, amd)
			};
	qsort(found, gpus.count, sizeof(*found), compare_orders);
	for (int i = 0; i < gpus.count; i++)
		found[i].dev = i;

	if (amds && nvidias)
		ret = berth_fall_back(gpus.fallbacks, -ENODEV,
				      "this host has GPUs of two vendors; %s's are left out",
				      amd ? "NVIDIA" : "AMD");
	if (!ret && gpus.count && !gpus.all && !(wiring->asks_driver && follow_driver(&gpus)))
		ret = follow_variables(&gpus, amd);
	for (int i = 0; i < gpus.count; i++)
		found[i].rank = i;
	return ret ? ret : gpus.count;
}
