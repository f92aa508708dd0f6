/* SPDX-License-Identifier: MIT */
/*
 * Every collective is a series of rounds. In each, every rank fills its post and
 * its stage, waits until all have, and drains what it needs from theirs. Posts
 * and stages alternate between two halves: one who has seen all post a round
 * knows that all have drained the round before.
 *
 * Only the wait can be cut short, which is what makes a collective resumable.
 */
#ifndef BERTH_COMM_ROUND_H
#define BERTH_COMM_ROUND_H

#include "../internal.h"

/* Any of the three may be NULL. They find the call and the step in comm->collective. */
struct algorithm {
	/* The number of rounds, the same on all ranks; one if NULL. A drain may change it. */
	size_t (*steps)(const struct berth_comm *comm);
	void (*fill)(struct berth_comm *comm);
	/* Must fail on all ranks or none, unless memory is damaged. */
	int (*drain)(struct berth_comm *comm);
	bool uses_stage;
};

/* move.c: broadcast, gather and all-gather */
extern const struct algorithm berth_move_inline, berth_move_staged, berth_move_direct;
/* reduce.c */
extern const struct algorithm berth_allreduce_inline, berth_allreduce_whole, berth_allreduce_sliced,
	berth_allreduce_direct, berth_scatter_staged, berth_scatter_direct;
/* alltoall.c */
extern const struct algorithm berth_alltoall_staged, berth_alltoall_direct;

static inline struct post *post_of(const struct berth_comm *comm, int rank)
{
	return &comm->job.boards[rank].posts[comm->collective.round & 1];
}

static inline char *stage_in_round(const struct berth_comm *comm, int rank, uint32_t round)
{
	return job_area(&comm->job, rank) + (round & 1) * STAGE_BYTES;
}

static inline char *stage_of(const struct berth_comm *comm, int rank)
{
	return stage_in_round(comm, rank, comm->collective.round);
}

/* A stage's chunk, shared out so that each rank has a slot. */
static inline size_t slot_bytes(const struct berth_comm *comm)
{
	return CHUNK_BYTES / comm->ranks & -(size_t)CACHE_LINE;
}

/* The length of piece @index, where @bytes are cut into pieces of @piece; 0 past the end. */
static inline size_t piece_bytes(size_t bytes, size_t piece, size_t index)
{
	return index * piece < bytes ? min_size(piece, bytes - index * piece) : 0;
}

static inline void comm_copy(const struct berth_comm *comm, void *target, const void *source,
			     size_t bytes)
{
	if (target != source)
		copy_bytes(comm->endpoint.kernels, target, source, bytes);
}

/* Copies to @offset in the rank's own stage. */
static inline void stage_bytes(const struct berth_comm *comm, size_t offset, const void *source,
			       size_t bytes)
{
	share_bytes(comm->endpoint.kernels, stage_of(comm, comm->rank) + offset, source, bytes);
}

/*
 * A direct algorithm opens with an offer, which says where the rank's buffers
 * lie. It is drained only then; a second round says that all have finished.
 */
struct offer {
	uint64_t send_window, send_offset;
	uint64_t recv_window, recv_offset;
	uint64_t extra; /* the algorithm's own */
};

_Static_assert(sizeof(struct offer) <= INLINE_BYTES, "an offer fits in a post");

size_t berth_direct_steps(const struct berth_comm *comm);
/* @bytes at @at in a buffer that @rank offered. NULL, with the sentence set, if out of bounds. */
char *berth_offered(const struct berth_comm *comm, int rank, bool recv, size_t at, size_t bytes);

#endif
