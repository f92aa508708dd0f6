// SPDX-License-Identifier: MIT
/* What a pin holds, and what the memory is still good for. */
#include <glob.h>
#include <linux/io_uring.h>
#include <numaif.h>
#include <sys/klog.h>
#include <sys/syscall.h>

#include "guest.h"

#include "support/internals.h"

static struct berth_region *create(TESTER, size_t bytes, const struct berth_region_opts *opts)
{
	struct berth_region *region;

	OK(berth_region_create(unique_name(), bytes, opts, &region));
	fill_pattern(berth_region_data(region), bytes, 1);
	OK(berth_region_publish(region));
	return region;
}

static size_t bytes_on(TESTER, const struct berth_region *region, int node)
{
	size_t bytes;

	OK(berth_region_placement(region, node, &bytes));
	return bytes;
}

/* Asks for a move, and returns how many pages are then on @node. */
static size_t move_to(const struct berth_region *region, int node)
{
	size_t count = berth_region_bytes(region) / PAGE, moved = 0;
	static int targets[1024], nodes[1024];
	static void *pages[1024];

	for (size_t i = 0; i < count; i++) {
		pages[i] = (char *)berth_region_data(region) + i * PAGE;
		targets[i] = node;
	}
	move_pages(0, count, pages, targets, nodes, MPOL_MF_MOVE_ALL);
	move_pages(0, count, pages, NULL, nodes, 0);
	for (size_t i = 0; i < count; i++)
		moved += nodes[i] == node;
	return moved;
}

TEST(pages_are_on_the_node_asked_for_and_stay_there)
{
	for (int i = 0; i < 6; i++) {
		int node = i % 3, other = (node + 1) % 3;
		struct berth_region_opts *opts =
			OPTS(.flags = BERTH_REGION_NODE | BERTH_REGION_STRICT, .node = node,
			     .pages = i / 3 ? BERTH_PAGES_SMALL : BERTH_PAGES_AUTO);
		struct berth_region *region = create(_metadata, 2 * MIB, opts);

		ASSERT_EQ(2 * MIB, NOW(pinned_bytes));
		ASSERT_EQ(0, move_to(region, other));
		ASSERT_EQ(2 * MIB / PAGE, move_to(region, node));
		CHECK(bytes_on(_metadata, region, node) == 2 * MIB &&
		      !bytes_on(_metadata, region, other));
		berth_region_close(region);

		/* It is the pin that keeps them. */
		opts->flags |= BERTH_REGION_NO_PIN;
		region = create(_metadata, 2 * MIB, opts);
		ASSERT_EQ(2 * MIB / PAGE, move_to(region, other));
		ASSERT_EQ(2 * MIB, bytes_on(_metadata, region, other));
		berth_region_close(region);
	}
}

#define SCATTERED 1024

static void read_frames(TESTER, const char *data, uint64_t *frames)
{
	int pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);

	ASSERT_EQ(SCATTERED * 8,
		  pread(pagemap, frames, SCATTERED * 8UL, (uintptr_t)data / PAGE * 8));
	for (int i = 0; i < SCATTERED; i++)
		frames[i] &= (UINT64_C(1) << 55) - 1;
	close(pagemap);
}

/*
 * Compaction moves pages from the start of a zone towards its end. So two memfds take pages in
 * turn, spread far apart by a third that is then freed.
 */
TEST(compaction_moves_loose_pages_and_not_pinned_ones)
{
	static uint64_t before[2][SCATTERED], after[SCATTERED];
	int moved[2] = { 0 }, spacer = new_memfd(0, 0, 0);
	struct raw raws[2];

	for (int pinned = 0; pinned < 2; pinned++)
		raws[pinned] = raw_region(_metadata, "", 0, SCATTERED * PAGE);
	for (size_t page = 0; page < SCATTERED; page++) {
		raws[0].data[page * PAGE] = raws[1].data[page * PAGE] = 1;
		CHECK(!fallocate(spacer, 0, (off_t)(page * 256 * KIB), 256 * KIB));
	}
	close(spacer);
	OK(raw_pin(raws[1].holder, raws[1].data, SCATTERED * PAGE, 0));
	for (int pinned = 0; pinned < 2; pinned++)
		read_frames(_metadata, raws[pinned].data, before[pinned]);

	CHECK(write_setting("/proc/sys/vm/compact_memory", "1"));
	for (int pinned = 0; pinned < 2; pinned++) {
		read_frames(_metadata, raws[pinned].data, after);
		for (int page = 0; page < SCATTERED; page++)
			moved[pinned] += after[page] != before[pinned][page];
	}
	ASSERT_EQ(0, moved[1]);
	ASSERT_GT(moved[0], 0);
}

static void attach_huge(TESTER, int read_only)
{
	struct berth_region_info info;
	struct berth_region *region;

	OK(berth_region_attach(
		unique_name(),
		OPTS(.flags = BERTH_REGION_STRICT | (read_only ? BERTH_REGION_READ_ONLY : 0)),
		PATIENCE, &region));
	info = region_info(_metadata, region);
	CHECK((info.flags & BERTH_REGION_IS_ADOPTED) && (info.flags & BERTH_REGION_IS_PINNED));
	CHECK(info.huge_bytes == 4 * MIB && info.pages == shared->values[0]);
	CHECK(has_pattern(berth_region_data(region), 4 * MIB, 1));
	ASSERT_EQ(4 * MIB, bytes_on(_metadata, region, 1));
	ASSERT_EQ(4 * MIB, NOW(pinned_bytes));
	berth_region_close(region);
}

static void share_huge(TESTER, enum berth_pages pages)
{
	struct berth_region *region = create(
		_metadata, 4 * MIB,
		OPTS(.flags = BERTH_REGION_STRICT | BERTH_REGION_NODE, .node = 1, .pages = pages));

	shared->values[0] = pages;
	run_processes(_metadata, 2, attach_huge);
	berth_region_close(region);
}

TEST(a_second_process_maps_it_huge)
{
	share_huge(_metadata, BERTH_PAGES_TRANSPARENT);
}

#define HUGETLB_PAGES "/sys/devices/system/node/node1/hugepages/hugepages-2048kB/nr_hugepages"

TEST(so_it_does_hugetlb_pages_but_never_a_part_of_one)
{
	char *room = mmap(NULL, 8 * MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	int holder = raw_create("", 0);

	CHECK(write_setting(HUGETLB_PAGES, "2"));
	share_huge(_metadata, BERTH_PAGES_HUGETLB);

	OK(raw_adopt(holder, new_memfd(2 * MIB, SIZE_SEALS, MFD_HUGETLB), 0));
	room += -(uintptr_t)room % (2 * MIB);
	CHECK(mmap(room + PAGE, 2 * MIB, PROT_READ, MAP_SHARED | MAP_FIXED, holder, 0) ==
	      MAP_FAILED);
	CHECK(map(holder, PAGE, PROT_READ) == MAP_FAILED);
	CHECK(map(holder, 4 * MIB, PROT_READ | PROT_WRITE) == MAP_FAILED);
	room = map(holder, 2 * MIB, PROT_READ);
	CHECK(room != MAP_FAILED && !((uintptr_t)room % (2 * MIB)));
	CHECK(write_setting(HUGETLB_PAGES, "0"));
}

#define NODE_2 "/sys/devices/system/node/node2/"
#define CLEAR_LOG 5

/* Returns the path of the block's state, or NULL. */
static const char *take_a_block_offline(void)
{
	static glob_t blocks;

	if (glob(NODE_2 "memory[0-9]*/state", 0, NULL, &blocks))
		return NULL;
	for (size_t i = 0; i < blocks.gl_pathc; i++) {
		if (write_setting(blocks.gl_pathv[i], "offline"))
			return blocks.gl_pathv[i];
		/* The kernel warns of the page that was in the way. */
		klogctl(CLEAR_LOG, NULL, 0);
	}
	return NULL;
}

static uint64_t generation(TESTER)
{
	struct berth_table *table;
	uint64_t number;

	OK(berth_dev_read_table(false, &table));
	number = table->generation;
	free(table);
	return number;
}

static void pin_movable_memory(TESTER, int strict)
{
	struct berth_region_opts *opts =
		OPTS(.flags = BERTH_REGION_NODE, .node = 2, .pages = BERTH_PAGES_SMALL);
	struct berth_region *region;

	if (strict) {
		opts->flags |= BERTH_REGION_STRICT;
		FAILS(ENOMEM, "pinning moved", berth_region_create(NULL, 64 * MIB, opts, &region));
		return;
	}
	OK(berth_region_create(NULL, 64 * MIB, opts, &region));
	CHECK(bytes_on(_metadata, region, 2) < 64 * MIB);
	ASSERT_EQ(BERTH_REGION_IS_ADOPTED | BERTH_REGION_IS_PINNED,
		  region_info(_metadata, region).flags);
	CHECK_TEXT(region_info(_metadata, region).fallbacks, "pinning moved");
	berth_region_close(region);
}

/* Hugetlb pages use up the rest of the node, which leaves it as a memory expander's is. */
TEST(a_pin_that_moves_pages_off_a_movable_node_says_so)
{
	uint64_t before = generation(_metadata);
	const char *block = take_a_block_offline();
	int failed = 0;

	if (!block)
		SKIP(return, "no memory can be taken offline");
	CHECK(generation(_metadata) > before);
	CHECK(write_setting(NODE_2 "hugepages/hugepages-2048kB/nr_hugepages", "512"));
	CHECK(write_setting(block, "online_movable"));
	for (int strict = 0; strict < 2; strict++)
		failed |= wait_status(spawn(_metadata, pin_movable_memory, strict));
	CHECK(write_setting(NODE_2 "hugepages/hugepages-2048kB/nr_hugepages", "0"));
	CHECK(write_setting(block, "offline") && write_setting(block, "online_kernel"));
	ASSERT_EQ(0, failed);
}

static struct berth_module_usage_info usage_on(TESTER, int node)
{
	struct berth_module_usage_info usage = { .size = sizeof(usage) };
	struct berth_module *module;

	OK(berth_module_open(NULL, &module));
	OK(berth_module_usage(module, BERTH_ALL_REGIONS, node, &usage));
	berth_module_close(module);
	return usage;
}

TEST(a_punched_hole_shows_as_orphaned)
{
	struct berth_region *region =
		create(_metadata, MIB, OPTS(.flags = BERTH_REGION_NODE, .node = 2));
	struct berth_module_usage_info usage = usage_on(_metadata, 2);

	CHECK(usage.resident_bytes == MIB && usage.pinned_bytes == MIB && !usage.orphaned_bytes);
	CHECK(!madvise(berth_region_data(region), 3 * PAGE, MADV_REMOVE));
	usage = usage_on(_metadata, 2);
	CHECK(usage.resident_bytes == MIB - 3 * PAGE && usage.pinned_bytes == MIB);
	ASSERT_EQ(3 * PAGE, usage.orphaned_bytes);
	berth_region_close(region);
}

/* By the kernel's own count. */
static size_t kernels_pins(void)
{
	char *text = write_setting("/proc/sys/vm/stat_refresh", "1")
			     ? berth_file_read("/proc/vmstat")
			     : NULL;
	size_t count = berth_text_number(text, "nr_foll_pin_acquired") -
		       berth_text_number(text, "nr_foll_pin_released");

	free(text);
	return count;
}

TEST(a_pin_ends_with_its_owner_and_the_mapping_outlives_it)
{
	struct raw raw = raw_region(_metadata, "name", 0, 8 * PAGE);
	int other = raw_open("name", 0, 0);
	size_t before = kernels_pins();

	OK(raw_pin(raw.holder, raw.data, PAGE, BERTH_PIN_LASTING));
	OK(raw_pin(raw.holder, raw.data + PAGE, 2 * PAGE, 0));
	OK(raw_pin(other, raw.data + 3 * PAGE, 4 * PAGE, 0));
	OK(raw_pin(other, raw.data + 7 * PAGE, PAGE, 0));
	CHECK(NOW(pinned_bytes) == 8 * PAGE && kernels_pins() == before + 8);
	OK(call(other, BERTH_IOC_UNPIN,
		ARGS(unpin, .address = (uintptr_t)raw.data, .bytes = 7 * PAGE)));
	ASSERT_EQ(4 * PAGE, NOW(pinned_bytes));
	close(raw.holder);
	ASSERT_EQ(2 * PAGE, NOW(pinned_bytes));
	/* One that fails halfway gives back what it had. */
	CHECK(!munmap(raw.data + 7 * PAGE, PAGE));
	ASSERT_EQ(-EFAULT, raw_pin(other, raw.data, 8 * PAGE, 0));
	close(other);
	CHECK(!NOW(pinned_bytes) && !NOW(regions) && kernels_pins() == before);
	fill_pattern(raw.data, 7 * PAGE, 1);
	CHECK(has_pattern(map(raw.memfd, 7 * PAGE, PROT_READ), 7 * PAGE, 1));
}

TEST(io_uring_can_still_register_it_after_a_grant)
{
	struct io_uring_params parameters = { 0 };
	struct raw raw;
	int ring;

	SET(user_grant_bytes, "16M");
	CHECK(limit_memlock(256 * KIB) && become_user(1000));
	raw = raw_region(_metadata, "", 0, 8 * MIB);
	OK(raw_pin(raw.holder, raw.data, 8 * MIB, 0));
	ring = (int)syscall(SYS_io_uring_setup, 1, &parameters);
	CHECK(ring >= 0);
	ASSERT_EQ(0, syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS,
			     &(struct iovec){ raw.data, 64 * KIB }, 1));
}

static void wait_on_futex(TESTER, int index)
{
	uint32_t *word = (uint32_t *)map(raw_open("name", 0, 0), PAGE, PROT_READ | PROT_WRITE);

	OK(syscall(SYS_futex, word, FUTEX_WAIT, 0, NULL));
}

TEST(a_futex_in_it_works_between_processes)
{
	struct raw raw = raw_region(_metadata, "name", 0, PAGE);
	pid_t waiter;

	OK(raw_pin(raw.holder, raw.data, PAGE, BERTH_PIN_LASTING));
	waiter = spawn(_metadata, wait_on_futex, 0);
	EVENTUALLY(syscall(SYS_futex, raw.data, FUTEX_WAKE, 1) == 1);
	reap(_metadata, waiter);
}

static void pin_much(TESTER, int index)
{
	struct raw raw = raw_region(_metadata, "", 0, 64 * 1024 * MIB);

	raw_pin(raw.holder, raw.data, 64 * 1024 * MIB, 0);
}

/* The guest has far less, so a pin that went on would end in the OOM killer's complaints. */
TEST(pinning_gives_way_to_sigkill)
{
	pid_t pinner;

	SET(max_pinned_bytes, "max");
	pinner = spawn(_metadata, pin_much, 0);
	EVENTUALLY(NOW(pinned_bytes));
	kill_and_reap(_metadata, pinner);
	ASSERT_EQ(0, NOW(pinned_bytes));
}

TEST_HARNESS_MAIN
