// SPDX-License-Identifier: MIT
/* Creating blocks, and releasing them once that can neither hang nor harm a peer. */
#include "device.h"

/* Zeroing takes far less time than this, but other work may be using the GPU. */
#define ZEROING_NS (60 * BERTH_SEC)
/* How long a close waits for the streams. They may be waiting for the caller's next call. */
#define UNMAPPING_NS (2 * BERTH_SEC)
/* This much retired memory is worth the risk of waiting for a graph that has just been launched. */
#define MAX_RETIRED_BYTES (256 * MIB)
/* Allocations are rounded up to this size. */
#define ALLOCATION_ALIGN (2 * MIB)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct block *retired;
static int callers_blocks; /* those that are retired, until they have been released */
static bool has_timed_out; /* a close has waited for all of them in vain */
static bool barrier_has_timed_out; /* and so has a barrier */

static int finish(struct block *block, int ret, struct block **out)
{
	if (ret)
		berth_block_retire(block);
	else
		*out = block;
	return ret;
}

static int zero(struct gpu *gpu, void *data, size_t bytes)
{
	struct gpu_stream *stream;
	int ret = gpu_call(gpu, stream_create, &stream);

	if (ret)
		return ret;
	ret = gpu_call(gpu, fill, data, 0, bytes, stream);
	if (!ret)
		ret = berth_gpu_finish_stream(gpu, stream, ZEROING_NS);
	gpu_call(gpu, stream_destroy, stream);
	/* The caller of a collective would take a timeout to mean that it is still in progress. */
	return ret == -ETIMEDOUT ? -EIO : ret;
}

int berth_block_allocate(struct gpu *gpu, size_t bytes, bool zeroed, struct block **out)
{
	struct block *block = calloc(1, sizeof(*block));
	int ret;

	if (!block)
		return fail_no_memory();
	/* A smaller allocation would share pages with the caller's, which would be exported too. */
	ret = gpu_call(gpu, alloc, align_up(bytes, ALLOCATION_ALIGN), &block->allocated);
	block->gpu = gpu;
	block->address = block->data = block->allocated;
	block->bytes = bytes;
	return finish(block, ret || !zeroed ? ret : zero(gpu, block->data, bytes), out);
}

int berth_block_register(struct block *block, struct gpu *gpu)
{
	size_t page = berth_page_bytes(), lead = (uintptr_t)block->data % page;
	int ret = gpu_call(gpu, host_register, block->data - lead,
			   align_up(lead + block->bytes, page), false);

	if (ret)
		return ret;
	block->gpu = gpu;
	block->registered = block->data - lead;
	return gpu_call(gpu, host_address, block->data, (void **)&block->address);
}

/* The caller never sees the region, so it cannot ask for the region's fallbacks itself. */
static int pass_on_fallbacks(const struct berth_region *region, struct fallbacks *fallbacks)
{
	struct berth_region_info info = { .size = sizeof(info) };
	int ret = berth_region_get_info(region, &info);

	for (const char *line = info.fallbacks; !ret && *line;) {
		int length = (int)strcspn(line, "\n");

		ret = berth_fall_back(fallbacks, -EIO, "staging for the GPU: %.*s", length, line);
		line += length + !!line[length];
	}
	return ret;
}

int berth_block_pin(const struct rank_device *device, size_t bytes, struct block **out)
{
	/* The driver pins the region, and that does not count against the memlock limit. */
	struct berth_region_opts opts = { .size = sizeof(opts), .flags = BERTH_REGION_NO_PIN };
	struct block *block = calloc(1, sizeof(*block));
	int ret;

	if (!block)
		return fail_no_memory();
	if (device->node != BERTH_NO_NODE) {
		opts.flags |= BERTH_REGION_NODE;
		opts.node = device->node;
	}
	ret = berth_region_create(NULL, bytes, &opts, &block->region);
	block->data = berth_region_data(block->region);
	block->bytes = bytes;
	ret = ret ?: pass_on_fallbacks(block->region, &device->job->endpoint.fallbacks);
	return finish(block, ret ?: berth_block_register(block, device->gpu), out);
}

int berth_block_map(struct arena *arena, uint64_t offset, size_t bytes, struct block **out)
{
	struct block *block = calloc(1, sizeof(*block));
	int ret;

	if (!block)
		return fail_no_memory();
	ret = berth_extent_map(arena, offset, bytes, &block->extent);
	block->data = block->extent.data;
	block->bytes = bytes;
	return finish(block, ret, out);
}

int berth_block_populate(const struct rank_device *device, const struct block *block)
{
	struct endpoint *endpoint = &device->job->endpoint;
	struct placement placement = { 0 };
	int ret = device->node == BERTH_NO_NODE
			  ? 0
			  : berth_placement_on_node(&placement, device->node, &endpoint->fallbacks);

	ret = ret
		      ?: berth_populate(endpoint->arena.access.memfd, &block->extent,
					BERTH_PAGES_AUTO, &placement, &endpoint->fallbacks);
	berth_placement_clear(&placement);
	return ret;
}

/*
 * The barrier pairs with the one in add_reference(). Either this rank sees the importer's
 * reference, or the importer sees that the block is no longer offered.
 */
static bool is_mapped_by_a_peer(const struct block *block)
{
	struct refcounts *refcounts = (struct refcounts *)block->refcounts.data;

	if (!block->rank_slots.data)
		return false;
	store_relaxed(&refcounts->offered, 0);
	full_barrier();
	for (size_t place = 0; place < ARRAY_SIZE(refcounts->open); place++) {
		int rank = load_acquire(&refcounts->open[place]) - 1;
		const struct rank_slot *rank_slot;

		if (rank < 0 || rank >= block->ranks)
			continue;
		rank_slot = (struct rank_slot *)(block->rank_slots.data + block->first_rank_slot) +
			    rank;
		/* A rank that has closed may still hold its mapping in a retired block. */
		if (!rank_is_gone(rank_slot) || rank_exit_error(rank_slot) == -EPIPE)
			return true;
	}
	return false;
}

/* These calls may wait for the GPU's streams. */
static void release_from_driver(const struct block *block)
{
	if (block->registered)
		berth_gpu_warn(gpu_call(block->gpu, host_unregister, block->registered),
			       "unregister memory");
	if (block->allocated)
		berth_gpu_warn(gpu_call(block->gpu, free, block->allocated), "free device memory");
	berth_mapping_close(block->mapping);
}

static void release_rest(struct block *block)
{
	if (block->is_callers)
		fetch_add(&callers_blocks, -1);
	if (block->refcounts.data && !block->allocated)
		store_release(&((struct refcounts *)block->refcounts.data)->open[block->place], 0);
	else if (block->refcounts.data)
		madvise(block->refcounts.data, block->refcounts.bytes, MADV_REMOVE);
	berth_region_close(block->region);
	berth_extent_unmap(&block->extent);
	berth_extent_unmap(&block->refcounts);
	berth_extent_unmap(&block->rank_slots);
	free(block);
}

void berth_block_retire(struct block *block)
{
	if (!block)
		return;
	/* No stream can access this block, and the process may have no driver. */
	if (!block->gpu) {
		release_rest(block);
		return;
	}
	pthread_mutex_lock(&lock);
	block->next = retired;
	retired = block;
	if (block->is_callers) {
		fetch_add(&callers_blocks, 1);
		store_relaxed(&has_timed_out, false);
		store_relaxed(&barrier_has_timed_out, false);
	}
	pthread_mutex_unlock(&lock);
}

/* A block of another arena may match too. That only delays the reuse of a range. */
bool berth_device_maps(uint64_t offset)
{
	const struct block *block;

	pthread_mutex_lock(&lock);
	for (block = retired; block; block = block->next)
		if (offset ? block->extent.offset == offset || block->refcounts.offset == offset
			   : block->extent.offset || block->refcounts.offset)
			break;
	pthread_mutex_unlock(&lock);
	return block;
}

static struct block *find_unused(bool only_callers)
{
	struct block *block;

	pthread_mutex_lock(&lock);
	for (block = retired; block; block = block->next)
		if (only_callers ? block->is_callers : !is_mapped_by_a_peer(block))
			break;
	pthread_mutex_unlock(&lock);
	return block;
}

/*
 * Only one thread at a time runs this. The lock is not held while the driver may wait, and the
 * block stays in the list meanwhile, for berth_device_maps().
 */
static void release_unused(bool only_callers)
{
	for (struct block *block; (block = find_unused(only_callers));) {
		struct block **at = &retired;

		release_from_driver(block);
		pthread_mutex_lock(&lock);
		while (*at != block)
			at = &(*at)->next;
		*at = block->next;
		release_rest(block);
		pthread_mutex_unlock(&lock);
	}
}

static void release_retired(void)
{
	release_unused(false);
}

void berth_blocks_sweep(int64_t timeout_ns)
{
	int64_t deadline = berth_deadline(timeout_ns), pause_ns = 0;
	bool soon;

	while (!berth_semaphores_when_idle(release_retired, &soon) && soon &&
	       !berth_rendezvous_pause(deadline, &pause_ns))
		continue;
}

void berth_blocks_limit(void)
{
	size_t bytes = 0;

	pthread_mutex_lock(&lock);
	for (const struct block *block = retired; block; block = block->next)
		bytes += align_up(block->bytes, ALLOCATION_ALIGN);
	pthread_mutex_unlock(&lock);
	if (bytes >= MAX_RETIRED_BYTES)
		berth_semaphores_when_quiet(release_retired);
}

static void release_callers_blocks(void)
{
	release_unused(true);
}

static bool try_unmap_callers(void)
{
	return !load_acquire(&callers_blocks) || !berth_gpu_is_loaded() ||
	       berth_semaphores_when_quiet(release_callers_blocks);
}

void berth_blocks_unmap_callers(void)
{
	int64_t deadline, pause_ns = 0;

	if (!load_acquire(&callers_blocks) || load_relaxed(&has_timed_out))
		return;
	deadline = berth_deadline(UNMAPPING_NS);
	while (!try_unmap_callers()) {
		if (berth_rendezvous_pause(deadline, &pause_ns) != -ETIMEDOUT)
			continue;
		store_relaxed(&has_timed_out, true);
		berth_log(
			BERTH_LOG_WARNING,
			"a closed window's memory stays mapped until this process's operations on streams have ended");
		return;
	}
}

bool berth_blocks_delay_barrier(void)
{
	return !load_relaxed(&barrier_has_timed_out) && !try_unmap_callers();
}

void berth_blocks_release_barrier(void)
{
	store_relaxed(&barrier_has_timed_out, true);
	berth_log(
		BERTH_LOG_WARNING,
		"a barrier goes on although a closed window's memory is still mapped; its owner must not free it until this process's operations on streams have ended");
}

bool berth_blocks_are_overdue(void)
{
	return load_relaxed(&has_timed_out) && load_acquire(&callers_blocks);
}

void berth_blocks_unmap_overdue(void)
{
	if (berth_blocks_are_overdue())
		try_unmap_callers();
}
