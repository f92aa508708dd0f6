/* SPDX-License-Identifier: MIT */
/* A region's handle. */
#ifndef BERTH_REGION_REGION_H
#define BERTH_REGION_REGION_H

#include "../jobs/internal.h"
#include "internal.h"

struct berth_region {
	int fd; /* the memfd, or the holder for a read-only region of the module */
	int holder; /* or -1 without the module */
	struct extent memory;
	uint32_t flags; /* BERTH_REGION_IS_* */
	bool hugetlb;
	int node;
	unsigned int generation; /* of the process that made the handle */
	struct rendezvous_server *server;
	int marker; /* of its name in the module, or -1 */
	struct record_header *record; /* for "berth jobs"; NULL once the handle has left */
	struct gpu *registered_gpu; /* the GPU through which the memory was registered, or NULL */
	pthread_mutex_t lock; /* for publishing and registering */
	struct fallbacks fallbacks;
};

#define fail_unwritable() \
	fail(-EACCES, "the region cannot be written from here; attach with BERTH_REGION_READ_ONLY")

/* These two fill in a new handle, but do not pin it. On failure the caller closes the handle. */
int berth_region_allocate(struct berth_region *region, size_t bytes,
			  const struct berth_region_opts *opts);
/* @expected is the size that was asked for, or 0. The caller keeps @access. */
int berth_region_map_shared(struct berth_region *region, const struct access *access,
			    size_t expected, bool read_only);

/* Keeps a copy of a private holder fd. A forked child inherits the copy, as it does the mapping. */
int berth_region_keep_holder(struct berth_region *region, int holder);
/* Closes the fds and the mapping. */
void berth_region_drop_memory(struct berth_region *region);
/* Undoes berth_region_gpu_address(). */
void berth_region_unregister(struct berth_region *region);

#endif
