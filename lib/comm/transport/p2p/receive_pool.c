// SPDX-License-Identifier: MIT
/* Growing a rank's receive pool, and mapping a peer's. */
#include "fifo.h"

#define MIN_SLAB_BYTES (4 * MIB)
/* Beyond this size the pool grows only for a message that fits in no slab. */
#define POOL_BUDGET (128 * MIB)
#define SPACE_ALIGN 256

static int create_on_device(struct rank_device *device, size_t bytes, struct shared_slab *shared,
			    struct block **block)
{
	struct fd_server none = { 0 };
	int ret = berth_block_allocate(device->gpu, bytes, false, block);

	return ret
		       ?: berth_share_device(device->job, (*block)->data, bytes, *block,
					     &shared->descriptor, &none);
}

static int create_on_host(struct rank_device *device, size_t bytes, struct shared_slab *shared,
			  struct block **block)
{
	struct job *job = device->job;
	int ret;

	lock_take(&job->lock);
	ret = berth_arena_claim(&job->endpoint.arena, bytes, &shared->arena_offset);
	lock_release(&job->lock);
	ret = ret ?: berth_block_map(&job->endpoint.arena, shared->arena_offset, bytes, block);
	ret = ret ?: berth_block_populate(device, *block);
	return ret ?: berth_block_register(*block, device->gpu);
}

int berth_slab_create(struct rank_device *device, bool on_device, size_t bytes,
		      struct shared_slab *shared, struct block **out)
{
	struct block *block = NULL;
	int ret = (on_device ? create_on_device : create_on_host)(device, bytes, shared, &block);

	if (ret)
		berth_block_retire(block);
	else
		*out = block;
	return ret;
}

static int add_slab(struct rank_device *device, bool on_device, size_t bytes)
{
	struct receive_pool *pool = &device->receive_pool;
	unsigned int index = pool->count;
	struct block *block = NULL;
	struct heap *heap;
	int ret;

	if (index == MAX_RECEIVE_SLABS)
		return fail(-ENOMEM, "the receive pool has %d slabs already", MAX_RECEIVE_SLABS);
	heap = berth_heap_create(bytes);
	if (!heap)
		return fail_no_memory();
	pool->count++;
	ret = without_lock(&device->job->lock, berth_slab_create(device, on_device, bytes,
								 &pool->shared[index], &block));
	if (ret) {
		berth_heap_close(heap);
		return ret;
	}
	pool->shared[index].bytes = bytes;
	pool->slabs[index] = (struct receive_slab){ block, heap, on_device };
	return 0;
}

int berth_receive_pool_reserve(struct rank_device *device, bool on_device, size_t bytes)
{
	struct pool_usage *usage = &device->receive_pool.usage[on_device];
	size_t size = align_up(max_size(bytes, usage->bytes), MIN_SLAB_BYTES);
	int ret;

	usage->wanted += bytes;
	if (usage->largest_slab >= bytes && usage->bytes >= min_size(usage->wanted, POOL_BUDGET))
		return 0;
	if (usage->refused && size >= usage->refused)
		return 0;
	ret = add_slab(device, on_device, size);
	if (ret) {
		usage->refused = size;
		return berth_fall_back(&device->job->endpoint.fallbacks, ret,
				       "long messages may be staged, for want of %zu bytes: %s",
				       size, berth_last_error());
	}
	usage->bytes += size;
	usage->largest_slab = max_size(usage->largest_slab, size);
	return 0;
}

void berth_receive_pool_unreserve(struct receive_pool *pool, bool on_device, size_t bytes)
{
	pool->usage[on_device].wanted -= bytes;
}

int berth_pool_space_take(struct receive_pool *pool, bool on_device, size_t bytes,
			  struct pool_space *space)
{
	for (struct receive_slab *slab = pool->slabs; slab < pool->slabs + pool->count; slab++) {
		if (slab->heap && slab->on_device == on_device &&
		    !berth_heap_take(slab->heap, align_up(bytes, SPACE_ALIGN), &space->offset)) {
			space->slab = slab;
			return 0;
		}
	}
	return pool->usage[on_device].largest_slab >= bytes ? POLL_AGAIN : -ENOSPC;
}

void berth_pool_space_give(struct pool_space *space)
{
	if (space->slab)
		berth_heap_give(space->slab->heap, space->offset);
	space->slab = NULL;
}

void berth_receive_pool_close(struct receive_pool *pool)
{
	for (struct receive_slab *slab = pool->slabs; slab < pool->slabs + pool->count; slab++) {
		berth_block_retire(slab->block);
		if (slab->heap)
			berth_heap_close(slab->heap);
	}
}

int berth_slab_map(struct rank_device *device, int peer, const struct shared_slab *shared,
		   size_t bytes, struct block **block)
{
	uint64_t arena_offset = load_relaxed(&shared->arena_offset);
	int ret;

	if (!arena_offset)
		return berth_share_open(device->job, peer, &shared->descriptor, true, bytes, block);
	ret = berth_block_map(&device->job->endpoint.arena, arena_offset, bytes, block);
	if (ret)
		return ret;
	ret = berth_block_register(*block, device->gpu);
	if (ret)
		berth_block_retire(*block);
	return ret;
}

int berth_peer_pool_map(struct rank_device *device, int peer, unsigned int index,
			struct block **block)
{
	const struct shared_slab *shared = &device->fifos[peer]->peer_pool.shared[index];

	return berth_slab_map(device, peer, shared, load_relaxed(&shared->bytes), block);
}

void berth_peer_pool_close(struct peer_pool *pool)
{
	for (int i = 0; i < MAX_RECEIVE_SLABS; i++)
		berth_block_retire(pool->blocks[i]);
}
