/* SPDX-License-Identifier: MIT */
/*
 * An allocator of pinned memory, with one region for each NUMA node.
 *
 * All calls but berth_allocator_close() are thread-safe. A forked child shares
 * the memory with its parent, so it may only close the handle.
 */
#ifndef BERTH_ALLOCATOR_H
#define BERTH_ALLOCATOR_H

#include <berth/region.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Every block is aligned to this, and takes a multiple of it. */
#define BERTH_ALLOCATOR_ALIGN 256

/* In berth_allocator_alloc(): the node of the CPU that the caller runs on. */
#define BERTH_LOCAL_NODE (-2)

/*
 * Pools are created with BERTH_REGION_STRICT, and a full pool is an error even if another has
 * room.
 */
#define BERTH_ALLOCATOR_STRICT (1U << 0)

struct berth_allocator;

struct berth_allocator_opts {
	uint32_t size;
	uint32_t flags;
	uint64_t pool_bytes; /* of each pool; default 256 MiB */
	const struct berth_set *nodes; /* default: those nearest to the allowed CPUs */
	uint32_t pages; /* enum berth_pages */
	uint32_t reserved;
};

BERTH_API int berth_allocator_create(const struct berth_allocator_opts *opts,
				     struct berth_allocator **allocator);

/* Frees the allocator and all of its blocks. */
BERTH_API void berth_allocator_close(struct berth_allocator *allocator);

/* Takes @bytes from the pool nearest to @node that has room. They are not zeroed. */
BERTH_API int berth_allocator_alloc(struct berth_allocator *allocator, size_t bytes, int node,
				    void **block);

/* Gives -EINVAL for anything but NULL or a block in use. */
BERTH_API int berth_allocator_free(struct berth_allocator *allocator, void *block);

/*
 * Finds the region that contains @address, and the offset in it. Use that to tell another
 * process where a block is, to register it with a GPU, or to put a window there. The allocator
 * owns the region.
 */
BERTH_API int berth_allocator_locate(const struct berth_allocator *allocator, const void *address,
				     struct berth_region **region, size_t *offset);

struct berth_allocator_pool_info {
	uint32_t size;
	int32_t node;
	struct berth_region *region;
	uint64_t used_bytes;
	uint64_t largest_free_bytes;
	uint64_t overflows; /* blocks given out here because a nearer pool was full */
};

/* Describes pool number @index, or gives -ENOENT past the last. */
BERTH_API int berth_allocator_pool(struct berth_allocator *allocator, int index,
				   struct berth_allocator_pool_info *info);

#ifdef __cplusplus
}
#endif

#endif
