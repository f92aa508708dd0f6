// SPDX-License-Identifier: MIT
/* The module's table: that it is right, agrees with sysfs, and follows hotplug. */
#include <linux/pci_regs.h>
#include <linux/userfaultfd.h>
#include <sys/mount.h>
#include <sys/syscall.h>

#include "guest.h"

#include "support/internals.h"

#define ROOT_PORT "0000:80:00.0"
#define DISPLAY "0000:83:00.0"
#define DISPLAY_IN_PROC "/proc/bus/pci/83/00.0"

static struct berth_topo *open_topo(TESTER, const char *mode)
{
	struct berth_topo *topo;

	setenv("BERTH_MODULE", mode, 1);
	OK(berth_topo_open(NULL, &topo));
	ASSERT_EQ(!strcmp(mode, "off"), !topo->info.generation);
	return topo;
}

static const struct berth_pci_info *find(TESTER, const struct berth_topo *topo, const char *bus_id)
{
	int i = 0;

	while (i < topo->info.devices && strcmp(topo->devices[i].info.bus_id, bus_id) != 0)
		i++;
	CHECK(i < topo->info.devices);
	return &topo->devices[i].info;
}

static void check_same_nodes(TESTER, const struct berth_topo *a, const struct berth_topo *b)
{
	ASSERT_EQ(a->info.nodes, b->info.nodes);
	for (int i = 0; i < a->info.nodes; i++) {
		const struct topo_node *first = &a->nodes[i], *second = &b->nodes[i];

		ASSERT_EQ(first->info.id, second->info.id);
		ASSERT_EQ(first->info.memory_bytes, second->info.memory_bytes);
		ASSERT_LT(llabs((int64_t)(first->info.free_bytes - second->info.free_bytes)),
			  64 * MIB);
		ASSERT_EQ(berth_set_count(&first->cpus), berth_set_count(&second->cpus));
		CHECK(!memcmp(first->distances, second->distances, a->info.nodes * sizeof(int)));
	}
}

static void check_same(TESTER, const struct berth_topo *a, const struct berth_topo *b)
{
	size_t from = offsetof(struct berth_pci_info, parent);

	check_same_nodes(_metadata, a, b);
	CHECK(a->info.cpus == b->info.cpus && a->info.cores == b->info.cores);
	CHECK(a->info.packages == b->info.packages && a->info.devices == b->info.devices);
	CHECK(!memcmp(a->cpus, b->cpus, a->info.cpus * sizeof(*a->cpus)));
	for (int i = 0; i < a->info.devices; i++) {
		const struct berth_pci_info *first = &a->devices[i].info,
					    *second = &b->devices[i].info;

		ASSERT_STREQ(first->bus_id, second->bus_id);
		ASSERT_EQ(first->kind, second->kind);
		for (size_t at = from; at < sizeof(*first); at += 4) {
			ASSERT_EQ(*(const int *)((const char *)first + at),
				  *(const int *)((const char *)second + at))
			TH_LOG("%s differs at byte %zu", first->bus_id, at);
		}
	}
}

static void check_agrees_with_sysfs(TESTER)
{
	struct berth_topo *module = open_topo(_metadata, "require"),
			  *sysfs = open_topo(_metadata, "off");

	check_same(_metadata, module, sysfs);
	ASSERT_EQ(module->info.caches, sysfs->info.caches);
	berth_topo_close(module);
	berth_topo_close(sysfs);
}

TEST(it_agrees_with_sysfs)
{
	check_agrees_with_sysfs(_metadata);
}

TEST(it_is_the_guest_that_was_asked_for)
{
	const struct berth_topo *topo = open_topo(_metadata, "require");
	const struct berth_pci_info *device = find(_metadata, topo, DISPLAY);
	int bridges = 0;

	CHECK(topo->info.packages == 2 && topo->info.cores == 4 && topo->info.nodes == 3);
	CHECK(topo->cpus[1].node == 0 && topo->cpus[2].node == 1 && topo->cpus[3].package == 1);
	CHECK(topo->nodes[2].info.memory_bytes > 512 * MIB &&
	      !berth_set_count(&topo->nodes[2].cpus));
	CHECK(topo->nodes[1].distances[0] == 21 && topo->nodes[1].distances[2] == 17);
	CHECK(device->class_code == 0x038000 && device->node == 1);
	ASSERT_EQ(BERTH_IOMMU_TRANSLATED, device->iommu);
	for (; device->parent >= 0; bridges++)
		device = &topo->devices[device->parent].info;
	CHECK(bridges == 3 && !strcmp(device->bus_id, ROOT_PORT));
	CHECK(device->acs_control == 0x1d && device->max_link_mts == 16000 &&
	      device->link_width == 1);
	ASSERT_EQ(BERTH_NO_NODE, find(_metadata, topo, "0000:00:00.0")->node);
}

TEST(it_tells_a_user_the_acs_controls_that_sysfs_does_not)
{
	CHECK(become_user(1000));
	ASSERT_EQ(0x1d, find(_metadata, open_topo(_metadata, "require"), ROOT_PORT)->acs_control);
	ASSERT_EQ(BERTH_ACS_UNKNOWN,
		  find(_metadata, open_topo(_metadata, "off"), ROOT_PORT)->acs_control);
}

TEST(it_follows_a_change_of_iommu_mode)
{
	const char *type = "/sys/bus/pci/devices/0000:00:00.0/iommu_group/type";

	CHECK(write_setting(type, "identity"));
	ASSERT_EQ(BERTH_IOMMU_PASSTHROUGH,
		  find(_metadata, open_topo(_metadata, "require"), "0000:00:00.0")->iommu);
	check_agrees_with_sysfs(_metadata);
	CHECK(write_setting(type, "DMA"));
}

/* With no bus behind its port, a device reads as all ones, as it does when powered down. */
TEST(a_device_that_does_not_answer_has_no_link_rate)
{
	int port = open("/sys/bus/pci/devices/" DISPLAY "/../config", O_RDWR | O_CLOEXEC);
	const struct berth_pci_info *display;
	uint16_t buses, none = 0xf0f0;

	ASSERT_EQ(2, pread(port, &buses, 2, PCI_SECONDARY_BUS));
	ASSERT_EQ(2, pwrite(port, &none, 2, PCI_SECONDARY_BUS));
	display = find(_metadata, open_topo(_metadata, "require"), DISPLAY);
	ASSERT_EQ(2, pwrite(port, &buses, 2, PCI_SECONDARY_BUS));
	ASSERT_EQ(0, display->max_link_mts);
	CHECK(!display->max_link_width && !display->link_mts && !display->link_width);
}

TEST(it_is_enough_in_a_container_without_sysfs)
{
	const struct berth_topo *before = open_topo(_metadata, "off");

	CHECK(!unshare(CLONE_NEWNS) && !umount2("/sys", MNT_DETACH));
	check_same(_metadata, before, open_topo(_metadata, "require"));
}

static const struct berth_table *mapped;

static struct berth_table read_header(void)
{
	struct berth_table copy;
	uint64_t sequence;

	do {
		sequence = load_acquire(&mapped->sequence);
		copy = *mapped;
		full_barrier();
	} while (sequence % 2 || load_relaxed(&mapped->sequence) != sequence);
	return copy;
}

TEST(the_mapping_is_read_only_and_shows_the_same_table)
{
	size_t bytes = NOW(topology_bytes);
	struct berth_table *table;

	mapped = (struct berth_table *)map(device(), bytes, PROT_READ);
	CHECK(mapped != MAP_FAILED && mprotect((void *)mapped, PAGE, PROT_READ | PROT_WRITE));
	CHECK(map(device(), PAGE, PROT_READ | PROT_WRITE) == MAP_FAILED);
	CHECK(map(device(), bytes + PAGE, PROT_READ) == MAP_FAILED);
	CHECK(mremap((void *)mapped, bytes, 2 * bytes, MREMAP_MAYMOVE) == MAP_FAILED);
	OK(berth_dev_read_table(true, &table));
	CHECK(table->devices.count && !memcmp(table, mapped, table->bytes));
	ASSERT_EQ(table->generation, open_topo(_metadata, "require")->info.generation);
	free(table);
}

/* No ioctl comes between the change and the look at the mapping. */
static void plug(TESTER, const char *path, const char *value, int more_cpus, int more_devices)
{
	struct berth_table before = read_header(), after;

	CHECK(write_setting(path, value));
	EVENTUALLY((after = read_header()).generation > before.generation);
	CHECK(after.cpus.count == before.cpus.count + more_cpus);
	CHECK(after.devices.count == before.devices.count + more_devices);
	check_agrees_with_sysfs(_metadata);
}

TEST(the_generation_changes_on_cpu_and_pci_hotplug)
{
	mapped = (struct berth_table *)map(device(), PAGE, PROT_READ);
	plug(_metadata, "/sys/devices/system/cpu/cpu2/online", "0", -1, 0);
	plug(_metadata, "/sys/devices/system/cpu/cpu2/online", "1", 1, 0);
	plug(_metadata, "/sys/bus/pci/devices/" DISPLAY "/remove", "1", 0, -1);
	plug(_metadata, "/sys/bus/pci/rescan", "1", 0, 1);
}

static int faults;
static char *absent_page;

static void read_into_absent_page(TESTER)
{
	int fd = open(DISPLAY_IN_PROC, O_RDONLY | O_CLOEXEC);

	CHECK(fd >= 0 && read(fd, absent_page, 4) == 4);
}

static void remove_display(TESTER)
{
	struct uffd_msg fault;

	CHECK(read(faults, &fault, sizeof(fault)) == sizeof(fault));
	CHECK(write_setting("/sys/bus/pci/devices/" DISPLAY "/remove", "1"));
}

static bool is_whole(TESTER)
{
	struct berth_table *table;
	bool whole;

	OK(berth_dev_read_table(true, &table));
	whole = !(table->flags & BERTH_TABLE_INCOMPLETE);
	free(table);
	return whole;
}

static void read_meanwhile(TESTER)
{
	EVENTUALLY(!is_whole(_metadata));
	find(_metadata, open_topo(_metadata, "require"), ROOT_PORT);
	close(faults);
}

static void play_part(TESTER, int part)
{
	static void (*const parts[])(TESTER) = { read_into_absent_page, remove_display,
						 read_meanwhile };

	parts[part](_metadata);
}

/* A removal waits, with the bus locked, for a read of the device that waits for a page. */
TEST(a_stuck_removal_does_not_hang_the_reader)
{
	struct uffdio_register watch = { .range.len = PAGE, .mode = UFFDIO_REGISTER_MODE_MISSING };

	faults = (int)syscall(SYS_userfaultfd, O_CLOEXEC);
	if (faults < 0)
		SKIP(return, "this kernel has no userfaultfd");
	absent_page = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	watch.range.start = (uintptr_t)absent_page;
	CHECK(!ioctl(faults, UFFDIO_API, &(struct uffdio_api){ .api = UFFD_API }) &&
	      !ioctl(faults, UFFDIO_REGISTER, &watch));
	run_threads(_metadata, 3, play_part);
	CHECK(write_setting("/sys/bus/pci/rescan", "1") && is_whole(_metadata));
}

TEST_HARNESS_MAIN
