// SPDX-License-Identifier: MIT
/*
 * The slots through which a pair's collectives go. Those of the FIFO take the smallest chunks, and
 * a pair has further slots for each larger chunk size that it has used.
 *
 * A call must know all addresses before it queues its copies, and must not wait for the peer's
 * call. So whichever rank needs the larger slots first allocates them for both directions, and the
 * other rank maps them in its own call.
 */
#include "fifo.h"

/* In fifo_state.large_slots: a rank is allocating them. No page has this offset. */
#define BEING_CREATED 1

static uint64_t *shared_word(const struct fifo *fifo, size_t chunk_bytes)
{
	bool is_lower = fifo->device->job->rank < fifo->link->peer;

	return &(is_lower ? fifo->in_state : fifo->out_state)
			->large_slots[__builtin_ctzl(chunk_bytes)];
}

static int create_on_device(struct rank_device *device, size_t bytes, struct shared_slab *shared,
			    struct block **block)
{
	int ret = berth_slab_create(device, true, bytes, shared, block);

	if (ret || shared->descriptor.kind != SHARE_NONE)
		return ret;
	berth_block_retire(*block);
	return fail(-EIO, "%s", shared->descriptor.failure);
}

static int create(struct fifo *fifo, size_t bytes, struct shared_slab *shared, struct block **block)
{
	struct rank_device *device = fifo->device;
	int ret = fifo->is_p2p ? create_on_device(device, bytes, shared, block) : 0;

	if (fifo->is_p2p && !ret)
		return 0;
	if (ret)
		ret = berth_fall_back(
			&device->job->endpoint.fallbacks, ret,
			"long collectives with rank %d go through host memory, for want of %zu bytes: %s",
			fifo->link->peer, bytes, berth_last_error());
	return ret ?: berth_slab_create(device, false, bytes, shared, block);
}

/* *@offset is that of the page which describes the slots. If it is 0, this creates them. */
static int open_slots(struct fifo *fifo, size_t bytes, uint64_t *offset, struct block **block)
{
	struct job *job = fifo->device->job;
	bool creates = !*offset;
	struct extent page = { 0 };
	struct shared_slab *shared;
	int ret = creates ? berth_arena_claim(&job->endpoint.arena, berth_page_bytes(), offset) : 0;

	ret = ret ?: berth_extent_map(&job->endpoint.arena, *offset, berth_page_bytes(), &page);
	if (ret)
		return ret;
	shared = (struct shared_slab *)page.data;
	ret = without_lock(&job->lock, creates ? create(fifo, bytes, shared, block)
					       : berth_slab_map(fifo->device, fifo->link->peer,
								shared, bytes, block));
	berth_extent_unmap(&page);
	return ret;
}

/* Returns a poll result. */
static int open_large_slots(struct fifo *fifo, size_t chunk_bytes, struct block **block)
{
	const struct job *job = fifo->device->job;
	uint64_t *word = shared_word(fifo, chunk_bytes), offset = 0;
	struct block *opened;
	bool creates;
	int ret;

	if (fifo->is_opening_slots)
		return POLL_AGAIN;
	creates = compare_exchange(word, &offset, BEING_CREATED);
	offset = creates ? 0 : load_acquire(word);
	if (!creates && offset <= BEING_CREATED)
		return POLL_AGAIN;
	fifo->is_opening_slots = true;
	ret = open_slots(fifo, 2 * FIFO_SLOTS * chunk_bytes, &offset, &opened);
	fifo->is_opening_slots = false;
	if (!ret)
		*block = opened;
	if (creates)
		store_release(word, ret ? 0 : offset);
	full_barrier();
	doorbell_ring(&job->rank_slots[fifo->link->peer].doorbell, EVENT_SPACE);
	doorbell_ring(job->endpoint.doorbell, EVENT_SPACE);
	return ret;
}

int berth_fifo_get_slots(struct fifo *fifo, size_t chunk_bytes, struct slots *slots)
{
	struct block **block = &fifo->large_slots[__builtin_ctzl(chunk_bytes)];
	size_t half = FIFO_SLOTS * chunk_bytes;
	size_t in = fifo->device->job->rank < fifo->link->peer ? 0 : half;
	int ret;

	if (chunk_bytes == fifo->device->chunk_bytes) {
		*slots = (struct slots){ fifo->in, fifo->out, fifo->in_for_kernels, chunk_bytes };
		return 0;
	}
	ret = *block ? 0 : open_large_slots(fifo, chunk_bytes, block);
	if (!ret)
		*slots = (struct slots){ (*block)->data + in, (*block)->data + (half - in),
					 (*block)->address + in, chunk_bytes };
	return ret;
}
