/* SPDX-License-Identifier: MIT */
/*
 * A rank's receive pool is memory that its peers' GPUs can write. A long message goes there unless
 * its receive buffer is in a window. The pool grows by slabs, which live as long as the rank. Those
 * for peers with P2P are on the GPU, and those for the others are in the job's shared memory.
 *
 * The calls here need the job's lock, unless they say otherwise.
 */
#ifndef BERTH_COMM_RECEIVE_POOL_H
#define BERTH_COMM_RECEIVE_POOL_H

#include "memory.h"

/* Each slab is at least as large as all earlier ones of its kind together. */
#define MAX_RECEIVE_SLABS 32

/* Tells the peers how to map a slab. It lies in shared memory. */
struct shared_slab {
	uint64_t bytes;
	uint64_t arena_offset; /* of one in host memory; or 0 */
	struct descriptor descriptor; /* of one on the GPU */
};

/* These two call the driver, so hold no lock. The first leaves @shared->bytes to its caller. */
int berth_slab_create(struct rank_device *device, bool on_device, size_t bytes,
		      struct shared_slab *shared, struct block **block);
int berth_slab_map(struct rank_device *device, int peer, const struct shared_slab *shared,
		   size_t bytes, struct block **block);

struct receive_slab {
	struct block *block;
	struct heap *heap; /* NULL until the slab can be used */
	bool on_device;
};

struct receive_pool {
	struct shared_slab *shared;
	struct receive_slab slabs[MAX_RECEIVE_SLABS];
	unsigned int count;
	/* By whether the slabs are on the GPU. */
	struct pool_usage {
		size_t bytes, largest_slab;
		size_t wanted; /* the sum of the pending reservations */
		size_t refused; /* the size of the last slab that could not be made; or 0 */
	} usage[2];
};

struct pool_space {
	struct receive_slab *slab; /* NULL if there is no space */
	size_t offset;
};

/*
 * Grows the pool for one more pending receive, and may release the lock meanwhile. It does not
 * promise room. It fails only if the rank is strict, and must be undone even then.
 */
int berth_receive_pool_reserve(struct rank_device *device, bool on_device, size_t bytes);
void berth_receive_pool_unreserve(struct receive_pool *pool, bool on_device, size_t bytes);
/* Returns a poll result, or -ENOSPC without an error message if no slab is large enough. */
int berth_pool_space_take(struct receive_pool *pool, bool on_device, size_t bytes,
			  struct pool_space *space);
/* Accepts an empty @space. */
void berth_pool_space_give(struct pool_space *space);
void berth_receive_pool_close(struct receive_pool *pool);

/* A sender's mappings of the slabs of one peer. */
struct peer_pool {
	const struct shared_slab *shared;
	struct block *blocks[MAX_RECEIVE_SLABS];
	uint32_t wanted, failed; /* a bit for each slab */
};

/* Maps slab @index of @peer's pool. It calls the driver, so hold no lock. */
int berth_peer_pool_map(struct rank_device *device, int peer, unsigned int index,
			struct block **block);
void berth_peer_pool_close(struct peer_pool *pool);

#endif
