/* SPDX-License-Identifier: MIT */
/* The parts of a window that lie outside the job's memory, and the means to reach them. */
#ifndef BERTH_COMM_PARTS_H
#define BERTH_COMM_PARTS_H

#include "../transport/p2p/device.h"
#include "window.h"

#define PUT_SLOTS 4
#define PUT_SLOT_BYTES MAX_PUT_PIECE_BYTES

/* Describes a piece of a staged put, which the target rank moves to its put queue. */
struct put_slot {
	uint32_t target; /* the target's rank plus one; written last, and cleared by the target */
	int32_t result;
	uint64_t offset, bytes;
} __cacheline_aligned;

/* How far a rank has got in the collectives on the window that graphs replay. */
struct replay_state {
	uint64_t barriers; /* that it has entered */
	uint64_t signatures[2]; /* of its last two replays, by their numbers */
} __cacheline_aligned;

/* Follows a rank's signals in shared memory. The slots' data comes next if any part is on a GPU. */
struct metadata {
	struct descriptor descriptor;
	/* Counts the pieces that were submitted to this rank. */
	uint32_t submissions __cacheline_aligned;
	struct put_slot slots[PUT_SLOTS];
	struct replay_state replays;
};

/* A put that is staged through the sender's slots. */
struct staged_put {
	int peer;
	size_t offset, bytes, submitted;
	const char *data;
	int error;
};

struct outside {
	char *own; /* this rank's part, if it is outside */
	struct berth_region *region;
	struct fd_server fd_server;
	bool is_attached;
	size_t queued_part_bytes; /* what berth_put_queue_add_part() was given */
	struct block *registered; /* the job's memory for the window, mapped for the GPU */

	/*
	 * The state of this rank's slots. A busy slot whose put was given up has a peer but no put.
	 */
	struct {
		int peer;
		bool busy;
		struct staged_put *put;
	} slots[PUT_SLOTS];
	uint32_t submissions; /* the count in the metadata when the slots were last scanned */

	/* For collectives in graphs. */
	const void *replaying; /* the op whose turn it is; or NULL */
	uint64_t replays, barriers; /* that this rank has entered */

	struct {
		struct block *block;
		char *for_streams; /* where this rank's GPU can write the part; or NULL */
	} ranks[];
};

static inline struct rank_device *device_of(const struct berth_comm *comm)
{
	return comm->worker->job.device;
}

static inline struct metadata *metadata_of(const struct berth_window *window, int rank)
{
	return (struct metadata *)(window->memory.data + window->parts[rank].metadata);
}

/* Returns the offset of a slot's data from the start of the window's memory. */
static inline size_t put_slot_offset(const struct berth_window *window, int rank, int slot)
{
	return window->parts[rank].metadata + sizeof(struct metadata) + slot * PUT_SLOT_BYTES;
}

/* staged_put.c. The first returns a poll result. Call the second when the put ends in any way. */
int berth_staged_put_advance(struct berth_window *window, struct staged_put *put);
void berth_staged_put_end(struct berth_window *window, const struct staged_put *put);

#endif
