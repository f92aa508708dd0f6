// SPDX-License-Identifier: MIT
/* The pinned allocator. */
#include <sched.h>

#include "support.h"

#define POOL (4 * MIB)

static struct berth_allocator *allocator;

static int create(const char *list, uint32_t flags)
{
	struct berth_allocator_opts opts = { .size = sizeof(opts),
					     .flags = flags,
					     .pool_bytes = POOL };
	struct berth_set *nodes = NULL;
	int ret = list ? berth_set_create(list, &nodes) : 0;

	opts.nodes = nodes;
	ret = ret ?: berth_allocator_create(&opts, &allocator);
	berth_set_close(nodes);
	return ret;
}

static struct berth_allocator_pool_info pool_info(TESTER, int index)
{
	struct berth_allocator_pool_info info = { .size = sizeof(info) };

	OK(berth_allocator_pool(allocator, index, &info));
	return info;
}

static int node_of(TESTER, const void *block)
{
	struct berth_region *region;
	size_t offset;
	int index = 0;

	OK(berth_allocator_locate(allocator, block, &region, &offset));
	CHECK((char *)berth_region_data(region) + offset == block);
	while (pool_info(_metadata, index).region != region)
		index++;
	return pool_info(_metadata, index).node;
}

static void use_at_random(TESTER, int index)
{
	struct {
		void *data;
		size_t bytes;
		uint64_t seed;
	} blocks[64] = { 0 };
	uint64_t random = test_seed() + index;

	for (int step = 0; step < 20000; step++) {
		__typeof__(*blocks) *block = &blocks[next_random(&random) % ARRAY_SIZE(blocks)];

		if (block->data) {
			CHECK(has_pattern(block->data, block->bytes, block->seed));
			OK(berth_allocator_free(allocator, block->data));
		}
		block->bytes = 1 + random_size(&random, 8 * KIB);
		block->seed = next_random(&random);
		OK(berth_allocator_alloc(allocator, block->bytes, BERTH_LOCAL_NODE, &block->data));
		ASSERT_EQ(0, (uintptr_t)block->data & (BERTH_ALLOCATOR_ALIGN - 1));
		fill_pattern(block->data, block->bytes, block->seed);
	}
	for (size_t i = 0; i < ARRAY_SIZE(blocks); i++)
		OK(berth_allocator_free(allocator, blocks[i].data));
}

TEST(threads_never_get_the_same_bytes_and_all_comes_back)
{
	OK(create(NULL, 0));
	run_threads(_metadata, 4, use_at_random);
	ASSERT_EQ(0, pool_info(_metadata, 0).used_bytes);
	ASSERT_EQ(POOL, pool_info(_metadata, 0).largest_free_bytes);
	berth_allocator_close(allocator);
}

#define UNITS (POOL / BERTH_ALLOCATOR_ALIGN)

static size_t longest_free_run(const bool *used)
{
	size_t longest = 0, run = 0;

	for (size_t i = 0; i < UNITS; i++) {
		run = used[i] ? 0 : run + 1;
		longest = run > longest ? run : longest;
	}
	return longest;
}

TEST(it_fails_only_when_a_bitmap_has_no_room_either)
{
	static bool used[UNITS];
	struct {
		char *data;
		size_t units;
	} blocks[200] = { 0 };
	uint64_t random = test_seed();
	int failures = 0;
	char *base;

	setenv("BERTH_SYSROOT", HOSTS "/vm", 1);
	OK(create("0", 0));
	base = berth_region_data(pool_info(_metadata, 0).region);
	for (int step = 0; step < 3000; step++) {
		__typeof__(*blocks) *block = &blocks[next_random(&random) % ARRAY_SIZE(blocks)];
		size_t longest;

		if (block->data)
			memset(used + (block->data - base) / BERTH_ALLOCATOR_ALIGN, false,
			       block->units);
		OK(berth_allocator_free(allocator, block->data));
		block->data = NULL;
		block->units = 1 + random_size(&random, UNITS / 8);
		longest = longest_free_run(used);
		ASSERT_EQ(longest * BERTH_ALLOCATOR_ALIGN,
			  pool_info(_metadata, 0).largest_free_bytes);
		ASSERT_EQ(block->units <= longest ? 0 : -ENOMEM,
			  berth_allocator_alloc(allocator, block->units * BERTH_ALLOCATOR_ALIGN - 1,
						0, (void **)&block->data));
		failures += !block->data;
		for (size_t i = 0; block->data && i < block->units; i++) {
			CHECK(!used[(block->data - base) / BERTH_ALLOCATOR_ALIGN + i]);
			used[(block->data - base) / BERTH_ALLOCATOR_ALIGN + i] = true;
		}
	}
	CHECK(failures);
	berth_allocator_close(allocator);
}

TEST(a_thread_is_served_from_its_own_node)
{
	setenv("BERTH_SYSROOT", HOSTS "/vm", 1);
	OK(create(NULL, 0));
	for (int cpu = 0; cpu < 2; cpu++) {
		cpu_set_t cpus;
		void *block;

		CPU_ZERO(&cpus);
		CPU_SET(cpu, &cpus);
		if (sched_setaffinity(0, sizeof(cpus), &cpus))
			SKIP(break, "this needs CPUs 0 and 1");
		OK(berth_allocator_alloc(allocator, 1, BERTH_LOCAL_NODE, &block));
		ASSERT_EQ(cpu, node_of(_metadata, block));
	}
	berth_allocator_close(allocator);
}

TEST(a_full_pool_overflows_to_the_nearest)
{
	static const int order[] = { 250, 8, 0 };
	void *block;

	setenv("BERTH_SYSROOT", HOSTS "/server", 1);
	FAILS(EINVAL, "no node 3", create("0,3", 0));
	OK(create("0,8,250", 0));
	for (size_t i = 0; i < ARRAY_SIZE(order); i++) {
		OK(berth_allocator_alloc(allocator, POOL, 250, &block));
		ASSERT_EQ(order[i], node_of(_metadata, block));
	}
	CHECK(pool_info(_metadata, 0).overflows == 1 && !pool_info(_metadata, 2).overflows);
	FAILS(ENOMEM, "pool of node 250", berth_allocator_alloc(allocator, 1, 250, &block));
	berth_allocator_close(allocator);
}

static void use_in_child(TESTER, int index)
{
	void *block;

	FAILS(EBADF, "forked child", berth_allocator_alloc(allocator, 1, BERTH_LOCAL_NODE, &block));
	berth_allocator_close(allocator);
}

TEST(misuse_is_an_error)
{
	void *block;

	OK(create(NULL, 0));
	FAILS(EINVAL, "0 bytes", berth_allocator_alloc(allocator, 0, BERTH_LOCAL_NODE, &block));
	FAILS(ENOMEM, "no room",
	      berth_allocator_alloc(allocator, SIZE_MAX, BERTH_LOCAL_NODE, &block));
	FAILS(EINVAL, "no node 4000", berth_allocator_alloc(allocator, 1, 4000, &block));
	OK(berth_allocator_alloc(allocator, 1000, BERTH_NO_NODE, &block));
	run_processes(_metadata, 1, use_in_child);
	FAILS(EINVAL, "none of the allocator's pools", berth_allocator_free(allocator, &block));
	FAILS(EINVAL, "not the start",
	      berth_allocator_free(allocator, (char *)block + BERTH_ALLOCATOR_ALIGN));
	OK(berth_allocator_free(allocator, block));
	FAILS(EINVAL, "freed twice", berth_allocator_free(allocator, block));
	berth_allocator_close(allocator);
}

TEST_HARNESS_MAIN
