// SPDX-License-Identifier: MIT
/* Steps for regions and the allocator. */
#include <stdio.h>

#include "soak.h"

#define BLOCKS 32
#define LONGEST_BLOCK (64 * KIB)

static struct berth_allocator *allocator;
static struct block {
	void *data;
	size_t bytes;
	uint64_t seed;
} blocks[BLOCKS];

/* Whoever creates it, and whoever takes over from a creator that died, writes the same. */
int step_region(struct job *job)
{
	struct berth_region_opts opts = { .size = sizeof(opts) };
	size_t bytes = 1 + random_size(&job->random, 4 * MIB);
	char name[BERTH_NAME_MAX + 1];
	int created;

	opts.flags = below(&job->random, 2) ? BERTH_REGION_SINGLE_WRITER : 0;
	snprintf(name, sizeof(name), "%s-%llx", unique_name(), (unsigned long long)job->seed);
	MUST(berth_region_create_or_attach(name, bytes, &created, &opts, timeout, &job->region));
	if (created) {
		fill_pattern(berth_region_data(job->region), bytes, job->seed);
		MUST(berth_region_publish(job->region));
	}
	expect_pattern("a region", berth_region_data(job->region), bytes, job->seed);
	/* Without it the creator closes while others are still attaching. */
	if (below(&job->random, 2))
		TRY(berth_barrier(job->comm, NULL, timeout));
	return 0;
}

void open_allocator(void)
{
	struct berth_allocator_opts opts = { .size = sizeof(opts),
					     .pool_bytes = 2 * LONGEST_BLOCK * BLOCKS };

	MUST(berth_allocator_create(&opts, &allocator));
}

static void free_block(struct block *block)
{
	expect_pattern("a block", block->data, block->bytes, block->seed);
	MUST(berth_allocator_free(allocator, block->data));
	*block = (struct block){ 0 };
}

int step_allocator(struct job *job)
{
	for (int i = 0; i < BLOCKS; i++) {
		struct block *block = &blocks[below(&own_random, BLOCKS)];

		free_block(block);
		block->bytes = 1 + random_size(&own_random, LONGEST_BLOCK);
		block->seed = next_random(&own_random);
		MUST(berth_allocator_alloc(allocator, block->bytes, BERTH_LOCAL_NODE,
					   &block->data));
		fill_pattern(block->data, block->bytes, block->seed);
	}
	return 0;
}

void empty_allocator(void)
{
	struct berth_allocator_pool_info info = { .size = sizeof(info) };

	for (int i = 0; i < BLOCKS; i++)
		free_block(&blocks[i]);
	for (int i = 0; !berth_allocator_pool(allocator, i, &info); i++)
		expect_number("count of an empty allocator's bytes", info.used_bytes, 0);
}

void close_allocator(void)
{
	empty_allocator();
	berth_allocator_close(allocator);
}
