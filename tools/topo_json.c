// SPDX-License-Identifier: MIT
/* berth topo --json. What is unknown, or unlimited, is null. */
#include "topo.h"

static json_t *ids(const struct berth_set *set)
{
	json_t *array = json_array();

	for (int id = berth_set_next(set, -1); id >= 0; id = berth_set_next(set, id))
		json_array_append_new(array, json_integer(id));
	return array;
}

static json_t *unless(int64_t value, int64_t unknown)
{
	return value == unknown ? json_null() : json_integer(value);
}

static json_t *cpus(const struct berth_topo *topo)
{
	json_t *array = json_array();

	topo_for_each(cpu, berth_cpu_info, berth_topo_cpu, topo)
		json_array_append_new(array,
				      json_pack("{si si si so so}", "id", cpu.info.id, "core",
						cpu.info.core, "package", cpu.info.package, "node",
						unless(cpu.info.node, BERTH_NO_NODE), "max_khz",
						unless(cpu.info.max_khz, 0)));
	return array;
}

static json_t *caches(const struct berth_topo *topo)
{
	static const char *const kinds[] = { "unified", "data", "instruction" };
	json_t *array = json_array();

	topo_for_each(cache, berth_cpu_cache_info, berth_topo_cache, topo)
		json_array_append_new(
			array, json_pack("{si ss sI si so}", "level", cache.info.level, "kind",
					 kinds[cache.info.kind], "bytes",
					 (json_int_t)cache.info.bytes, "line_bytes",
					 cache.info.line_bytes, "cpus", ids(cache.info.cpus)));
	return array;
}

static json_t *nodes(const struct berth_topo *topo)
{
	json_t *array = json_array();

	topo_for_each(node, berth_node_info, berth_topo_node, topo) {
		json_t *distances = json_array();

		topo_for_each(to, berth_node_info, berth_topo_node, topo) {
			int distance = 0;

			berth_topo_distance(topo, node.info.id, to.info.id, &distance);
			json_array_append_new(distances, unless(distance, 0));
		}
		json_array_append_new(
			array, json_pack("{si sI sI so so}", "id", node.info.id, "memory_bytes",
					 (json_int_t)node.info.memory_bytes, "free_bytes",
					 (json_int_t)node.info.free_bytes, "cpus",
					 ids(node.info.cpus), "distances", distances));
	}
	return array;
}

static json_t *pci_link(uint32_t mts, uint32_t width)
{
	return mts || width ? json_pack("{so so}", "mts", unless(mts, 0), "width", unless(width, 0))
			    : json_null();
}

static json_t *device(const struct berth_topo *topo, const struct berth_pci_info *info)
{
	struct berth_pci_info parent = { .size = sizeof(parent) };
	json_t *json = json_object(), *names = json_array();

	for (const char *name = info->names; *name;) {
		char text[256];
		size_t length = 0;

		for (; *name && *name != ',' && length + 1 < sizeof(text); name++)
			text[length++] = *name;
		text[length] = '\0';
		name += *name == ',';
		json_array_append_new(names, json_text(text));
	}
	json_object_set_new(json, "bus_id", json_text(info->bus_id));
	json_object_set_new(json, "parent",
			    berth_topo_pci(topo, info->parent, &parent) ? json_null()
									: json_text(parent.bus_id));
	json_object_set_new(json, "kind", json_string(pci_kind_names[info->kind]));
	json_object_set_new(json, "class", json_sprintf("0x%06x", info->class_code));
	json_object_set_new(json, "vendor", json_sprintf("0x%04x", info->vendor));
	json_object_set_new(json, "device", json_sprintf("0x%04x", info->device));
	json_object_set_new(json, "node", unless(info->node, BERTH_NO_NODE));
	json_object_set_new(json, "link", pci_link(info->link_mts, info->link_width));
	json_object_set_new(json, "max_link", pci_link(info->max_link_mts, info->max_link_width));
	json_object_set_new(json, "names", names);
	return json;
}

json_t *topo_to_json(const struct berth_topo *topo, const struct berth_topo_info *host)
{
	json_t *devices = json_array(), *allowed;

	topo_for_each(pci, berth_pci_info, berth_topo_pci, topo)
		json_array_append_new(devices, device(topo, &pci.info));
	allowed = json_pack("{so so so so}", "cpus", ids(host->allowed_cpus), "nodes",
			    ids(host->allowed_nodes), "quota_millicpus",
			    unless(host->quota_millicpus, 0), "memory_bytes",
			    unless((int64_t)host->memory_limit, 0));
	return json_pack("{so si si so so so so so}", "model", json_text(host->model), "packages",
			 host->packages, "cores", host->cores, "cpus", cpus(topo), "caches",
			 caches(topo), "nodes", nodes(topo), "pci", devices, "allowed", allowed);
}
