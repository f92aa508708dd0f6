/* SPDX-License-Identifier: MIT */
/*
 * What a pair of a host's ranks with GPUs has, beside its ring.
 *
 * Collectives go through a FIFO, which has two slots of one chunk each. With P2P they are in the
 * receiver's GPU, and otherwise in host memory on that GPU's node. Their addresses never change, so
 * each end can queue its copies before the other has made its call, and the caller's buffers need
 * not be exported. Long collectives use larger slots, which slots.c adds when they are needed.
 *
 * A long message from device memory is first offered in the ring, which keeps it in order with the
 * other messages. If a receive into device memory matches it, the receiver grants a place that the
 * sender's GPU can write, and the sender copies the message there. Either end may instead end the
 * offer. The sender then sends the message from host memory, like any other. Each direction of a
 * pair has one offer at a time.
 */
#ifndef BERTH_COMM_FIFO_H
#define BERTH_COMM_FIFO_H

#include "device.h"

#define FIFO_SLOTS 2
/* The size of a chunk is a power of two. */
#define CHUNK_SIZES 64

enum offer_state {
	OFFER_OPEN,
	OFFER_GRANTED,
	OFFER_ENDED, /* without a copy */
	OFFER_COPIED,
	OFFER_STATES
};

/* Where the sender is to put a message. The sender checks it. */
struct grant {
	uint64_t window; /* the offset in the arena of the window that has the place; or 0 */
	uint64_t slab; /* otherwise, the index of a slab in the receiver's pool */
	uint64_t offset; /* in the receiver's part of the window, or in the slab */
};

/* Lies in the receiver's shared memory. */
struct fifo_state {
	uint64_t offer; /* the number of the last offer times OFFER_STATES, plus its state */
	uint64_t copied; /* the number of the last offer that ended with a copy */
	struct grant grant;
	uint64_t collective_read; /* the sender's number for the last one that the receiver ended */
	uint32_t overwritten; /* the sender has given up a collective and overwritten its slots */
	/*
	 * Only in the state of the pair's lower rank. By the logarithm of the chunk size, the
	 * offset in the arena of a struct shared_slab; or 0.
	 */
	uint64_t large_slots[CHUNK_SIZES];
} __cacheline_aligned;

struct fifo {
	/* The link's table: that of SHM, extended to handle offers. */
	struct transport transport;
	struct rank_device *device;
	struct link *link;
	bool is_p2p;
	bool shares_queues; /* the peer is in this process, and uses the same GPU */
	char reason[512];
	struct block *gpu_info, *in_block, *out_block;
	struct fifo_state *in_state, *out_state;
	char *in, *out;
	char *in_for_kernels; /* the device address of @in */
	uint64_t collective_sent; /* our number for the last one that succeeded */
	struct block *large_slots[CHUNK_SIZES]; /* indexed as in the state */
	bool is_opening_slots; /* a thread is creating or mapping some of those */

	uint64_t offers_made;
	bool is_offering; /* this rank has yet to end the last of those */
	struct peer_pool peer_pool;

	uint64_t offers_taken; /* from the ring */
	size_t offered_bytes; /* if the last peek found an offer; or 0 */
	bool has_declined; /* the next peek says that the message was withdrawn */
	/* These describe the grant for the offer that is next in the ring. */
	bool has_granted;
	const void *granted_to; /* NULL if that receive has been given up */
	struct pool_space granted_space;
};

static inline size_t fifo_bytes(const struct rank_device *device)
{
	return device->chunk_bytes * FIFO_SLOTS;
}

/* slots.c */

/* FIFO_SLOTS slots for each direction of a pair. */
struct slots {
	char *in, *out;
	char *in_for_kernels; /* the device address of @in */
	size_t chunk_bytes;
};

static inline size_t slot_offset(const struct slots *slots, size_t chunk)
{
	return chunk % FIFO_SLOTS * slots->chunk_bytes;
}

/*
 * Gets the slots for chunks of @chunk_bytes, which is the device's chunk size times a power of two.
 * Needs the job's lock, and may release it meanwhile. Returns POLL_AGAIN while the peer or another
 * thread is allocating them, and EVENT_SPACE follows.
 */
int berth_fifo_get_slots(struct fifo *fifo, size_t chunk_bytes, struct slots *slots);

/* p2p.c */

/* Makes the FIFO's table the link's transport. */
void berth_fifo_install(struct fifo *fifo);

/* For the sender. The first returns a poll result. After it succeeds, the offer must be ended. */
int berth_offer_make(struct fifo *fifo, const struct message *message);
/* Fills in @grant if the state is OFFER_GRANTED. */
enum offer_state berth_offer_get_answer(const struct fifo *fifo, struct grant *grant);
/* No copy to the granted place may be running, or start later. */
void berth_offer_end(struct fifo *fifo, bool copied);

/* For the receiver. These act on the offer that is next in the ring. */
enum offer_state berth_offer_get_state(const struct fifo *fifo);
/* The FIFO takes @space, which may be empty. */
void berth_offer_grant(struct fifo *fifo, const void *receive, struct grant grant,
		       struct pool_space space);
/* Takes an offer whose state is OFFER_COPIED from the ring, and returns the grant's space. */
struct pool_space berth_offer_take(struct fifo *fifo);

/* path.c: whether P2P is allowed, and whether it works */

struct path_probe {
	struct berth_wiring *wiring;
	struct berth_plan *plan;
	bool disabled;
	bool hung; /* a trial copy has hung */
	int64_t trial_ns;
	uint64_t seed; /* of this rank's pattern */
	struct staging staging;
};

/* Also sets the device's node. Close the probe even if this fails. */
int berth_path_probe_open(struct rank_device *device, struct path_probe *probe);
void berth_path_probe_close(struct path_probe *probe);
/*
 * Returns whether the plan has P2P from @from to @to, and writes the reason to @reason. If @failure
 * is given, it returns false, and the reason also lists the hazards on the path.
 */
bool berth_path_probe_allows(const struct path_probe *probe, const struct descriptor *from,
			     const struct descriptor *to, const char *failure, char *reason,
			     size_t capacity);
/* Returns the bandwidth of the planned route, or 0 if it is unknown. */
double berth_path_probe_bandwidth(const struct path_probe *probe, const struct descriptor *from,
				  const struct descriptor *to);
/*
 * The three steps of a trial copy: write this rank's pattern to its own @source, copy it to a peer,
 * and check the pattern that a peer has sent.
 */
int berth_trial_prepare(struct rank_device *device, struct path_probe *probe, char *source);
int berth_trial_send(struct rank_device *device, struct path_probe *probe, const char *source,
		     char *target);
int berth_trial_check(struct rank_device *device, struct path_probe *probe, const char *target,
		      uint64_t seed);
/* Reads a peer's pattern from the peer's own @source into the FIFO from it, and checks that. */
int berth_trial_read(struct rank_device *device, struct path_probe *probe, const char *source,
		     char *fifo, uint64_t seed);

#endif
