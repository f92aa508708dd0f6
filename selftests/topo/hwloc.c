// SPDX-License-Identifier: MIT
/* The host model agrees with hwloc's. */
#include <hwloc.h>

#include "support/test.h"

static hwloc_topology_t theirs;
static struct berth_topo *ours;

static void check_same_set(TESTER, hwloc_const_bitmap_t bitmap, const struct berth_set *set)
{
	char expected[4096], found[4096];

	hwloc_bitmap_list_snprintf(expected, sizeof(expected), bitmap);
	berth_set_format(set, found, sizeof(found));
	ASSERT_STREQ(expected, found);
}

static hwloc_obj_t ancestor(int cpu, hwloc_obj_type_t type)
{
	return hwloc_get_ancestor_obj_by_type(theirs, type,
					      hwloc_get_pu_obj_by_os_index(theirs, cpu));
}

static void compare_cpus(TESTER, const struct berth_topo_info *host)
{
	struct berth_cpu_info a = { .size = sizeof(a) }, b = { .size = sizeof(b) };

	ASSERT_EQ(hwloc_get_nbobjs_by_type(theirs, HWLOC_OBJ_PU), host->cpus);
	ASSERT_EQ(hwloc_get_nbobjs_by_type(theirs, HWLOC_OBJ_CORE), host->cores);
	ASSERT_EQ(hwloc_get_nbobjs_by_type(theirs, HWLOC_OBJ_PACKAGE), host->packages);
	for (int i = 0; !berth_topo_cpu(ours, i, &a); i++) {
		for (int j = 0; !berth_topo_cpu(ours, j, &b); j++) {
			ASSERT_EQ(ancestor(a.id, HWLOC_OBJ_CORE) == ancestor(b.id, HWLOC_OBJ_CORE),
				  a.core == b.core);
			ASSERT_EQ(ancestor(a.id, HWLOC_OBJ_PACKAGE) ==
					  ancestor(b.id, HWLOC_OBJ_PACKAGE),
				  a.package == b.package);
		}
	}
}

static void compare_caches(TESTER, const struct berth_topo_info *host)
{
	struct berth_cpu_cache_info cache = { .size = sizeof(cache) };
	int count = 0;

	for (int type = HWLOC_OBJ_L1CACHE; type <= HWLOC_OBJ_L3ICACHE; type++)
		count += hwloc_get_nbobjs_by_type(theirs, type);
	ASSERT_EQ(count, host->caches);
	for (int i = 0; !berth_topo_cache(ours, i, &cache); i++) {
		int first = cache.kind == BERTH_CPU_CACHE_INSTRUCTION ? HWLOC_OBJ_L1ICACHE
								      : HWLOC_OBJ_L1CACHE;
		hwloc_obj_t object =
			ancestor(berth_set_next(cache.cpus, -1), first + cache.level - 1);

		CHECK(object);
		ASSERT_EQ(object->attr->cache.size, cache.bytes);
		ASSERT_EQ(object->attr->cache.linesize, cache.line_bytes);
		check_same_set(_metadata, object->cpuset, cache.cpus);
	}
}

static void compare_nodes(TESTER, const struct berth_topo_info *host)
{
	struct berth_node_info node = { .size = sizeof(node) };
	struct hwloc_distances_s *matrix;
	unsigned int count = 1;
	int distance;

	ASSERT_EQ(hwloc_get_nbobjs_by_type(theirs, HWLOC_OBJ_NUMANODE), host->nodes);
	for (int i = 0; !berth_topo_node(ours, i, &node); i++) {
		hwloc_obj_t object = hwloc_get_numanode_obj_by_os_index(theirs, node.id);

		CHECK(object);
		ASSERT_EQ(object->attr->numanode.local_memory, node.memory_bytes);
		/* hwloc lends a node without CPUs those of its nearest. */
		if (berth_set_count(node.cpus))
			check_same_set(_metadata, object->cpuset, node.cpus);
	}
	if (host->nodes == 1)
		return;
	CHECK(!hwloc_distances_get_by_name(theirs, "NUMALatency", &count, &matrix, 0) && count);
	for (unsigned int i = 0; i < matrix->nbobjs * matrix->nbobjs; i++) {
		OK(berth_topo_distance(ours, (int)matrix->objs[i / matrix->nbobjs]->os_index,
				       (int)matrix->objs[i % matrix->nbobjs]->os_index, &distance));
		ASSERT_EQ(matrix->values[i], distance);
	}
	hwloc_distances_release(theirs, matrix);
}

static void compare_devices(TESTER)
{
	struct berth_pci_info device = { .size = sizeof(device) };
	int count = 0;

	for (int i = 0; !berth_topo_pci(ours, i, &device); i++) {
		hwloc_obj_t object = hwloc_get_pcidev_by_busidstring(theirs, device.bus_id);

		/* It tells a bridge by configuration space, which a made-up host lacks. */
		if (!object && device.kind == BERTH_PCI_BRIDGE)
			continue;
		CHECK(object);
		count++;
		ASSERT_EQ(object->attr->pcidev.class_id, device.class_code >> 8);
		ASSERT_EQ(object->attr->pcidev.vendor_id, device.vendor);
		ASSERT_EQ(object->attr->pcidev.device_id, device.device);
	}
	ASSERT_EQ(hwloc_get_nbobjs_by_type(theirs, HWLOC_OBJ_PCI_DEVICE), count);
}

static void compare(TESTER, const char *root)
{
	struct berth_topo_info host = { .size = sizeof(host) };

	setenv("HWLOC_COMPONENTS", "linux,stop", 1);
	setenv("HWLOC_PLUGINS_PATH", "/nonexistent", 1);
	setenv("HWLOC_KEEP_NVIDIA_GPU_NUMA_NODES", "1", 1);
	if (root) {
		setenv("HWLOC_FSROOT", root, 1);
		setenv("BERTH_SYSROOT", root, 1);
	}
	CHECK(!hwloc_topology_init(&theirs));
	CHECK(!hwloc_topology_set_flags(theirs, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED));
	CHECK(!hwloc_topology_set_all_types_filter(theirs, HWLOC_TYPE_FILTER_KEEP_ALL));
	CHECK(!hwloc_topology_load(theirs));
	OK(berth_topo_open(NULL, &ours));
	OK(berth_topo_get_info(ours, &host));

	compare_cpus(_metadata, &host);
	compare_caches(_metadata, &host);
	compare_nodes(_metadata, &host);
	compare_devices(_metadata);
	berth_topo_close(ours);
	hwloc_topology_destroy(theirs);
}

TEST(on_this_host)
{
	compare(_metadata, NULL);
}

TEST(on_a_two_socket_server)
{
	compare(_metadata, HOSTS "/server");
}

TEST_HARNESS_MAIN
