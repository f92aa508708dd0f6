/* SPDX-License-Identifier: MIT */
/*
 * Collectives of a communicator that spans hosts. Ranks on one host work together in rounds of
 * shared memory, and ranks on different hosts exchange tagged messages.
 *
 * Every call begins with an agreement, which compares all ranks' arguments along a tree of the
 * hosts. A short call's data travels with it. A longer call then runs the steps of a schedule, in
 * which a rank waits only for its neighbours and for the peers of that step.
 */
#ifndef BERTH_COMM_HOSTS_H
#define BERTH_COMM_HOSTS_H

#include "../round.h"
#include "radix.h"

/* They all have COLLECTIVE_TAG, so both ends of a pair list theirs in the same order. */
struct step_message {
	int peer;
	bool is_send, is_posted, has_ended;
	char *data;
	size_t bytes; /* An agreement's message may be shorter, and this is then set to its length.
		       */
	const struct step_message *previous; /* of this step, with the same peer and direction */
	struct berth_request request;
};

/* A level of scatter or of gather has under twice the radix one way, and the radix the other. */
#define MAX_STEP_MESSAGES (6 * MAX_RADIX)

/* What a rank says that it has called. */
struct claim {
	uint64_t count;
	uint32_t signature;
	uint32_t rank;
};

enum summary_flags {
	SUMMARY_DIFFERS = 1 << 0, /* @other is set, and there is no payload */
	SUMMARY_DAMAGED = 1 << 1,
	SUMMARY_IS_WIDE = 1 << 2, /* the payload is a partial result, in widened elements */
	SUMMARY_HAS_LONG_PARTS = 1 << 3, /* an all-to-all has parts that are not in the payload */
};

/* What some of the ranks have called. The summary of all ranks is the verdict. */
struct summary {
	struct claim first, other;
	uint64_t balance; /* of an all-to-all's counts; see balance_with() */
	uint32_t bytes; /* of the payload */
	uint32_t flags;
};

_Static_assert(sizeof(struct summary) <= INLINE_BYTES, "a summary fits in a round header");

/* It holds a chunk, and a record's header and padding for each rank. */
#define MAX_PAYLOAD_BYTES (CHUNK_BYTES + 16 * (size_t)BERTH_RANKS_MAX)

_Static_assert(MAX_PAYLOAD_BYTES <= STAGE_BYTES, "a payload fits in a stage");

struct agreement_message {
	struct summary summary;
	char payload[MAX_PAYLOAD_BYTES];
};

enum agreement_phase {
	AGREEMENT_ENDED,
	AGREEMENT_FROM_NEIGHBOURS,
	AGREEMENT_FROM_CHILDREN,
	AGREEMENT_WITH_PARENT,
	AGREEMENT_TO_CHILDREN,
	AGREEMENT_TO_NEIGHBOURS,
};

/* It touches none of the caller's memory after it has begun, so progress may run it. */
struct agreement {
	enum agreement_phase phase;
	int child; /* the index of the one that is next */
	struct call call; /* without its buffers and parts */
	bool has_payload;
	/* Only a host's leader has these three, which change roles. */
	struct agreement_message *own, *incoming, *spare;
	struct summary verdict;
	const char *payload; /* the verdict's; valid until this rank begins its next round */
};

/*
 * The data of a call that scatters and gathers blocks. It is cut into chunks, and a chunk has one
 * block for each host in each lane. Lengths count elements.
 */
struct block_plan {
	bool scatters, gathers;
	int source_host, target_host; /* the only one that has data, or wants it; or -1 */
	enum berth_type type;
	enum berth_reduce_op op; /* what combines the elements on the way */
	size_t op_lanes; /* how many values of that type an element has */
	bool widens;
	size_t unit,
		wide_unit; /* the bytes of an element in the caller's buffers, and on the way */
	size_t slot; /* the longest block */
	size_t chunks, passes;
	/* Each of these is NULL if the caller's own buffer serves. */
	char *partial, *result;
	char *incoming;
	size_t *scatter_starts, *gather_starts; /* by host: where its block lies in those */
	size_t chunk; /* that the rounds on this host are working on */
};

/* Each step runs the actions of @before, then the messages of @list, then those of @after. */
struct schedule {
	/* Sets the number of steps. With @scratch NULL it only returns how much it needs there. */
	size_t (*plan)(struct berth_comm *comm, char *scratch);
	/* These return a poll result. Any of them may be NULL. */
	int (*before[2])(struct berth_comm *comm);
	void (*list)(struct berth_comm *comm);
	int (*after[3])(struct berth_comm *comm);
};

#define UNKNOWN_RANK UINT16_MAX

struct across_hosts {
	struct radix radix;
	int fewest; /* the smallest number of ranks on one host */
	uint32_t calls; /* how many have ended */
	struct agreement agreement;

	/* Window creation and the audit are series of agreements, each with a call of its own. */
	const struct algorithm *series;
	struct call inner;
	char *reports; /* INLINE_BYTES for each rank */

	const struct schedule *schedule; /* NULL if all of the data is in the agreement */
	size_t step, steps;
	unsigned int action;
	bool in_rounds;
	bool heard_of_change; /* another rank's buffers have changed, so the data is not valid */
	uint16_t changed_rank; /* the first such rank that this one has heard of, or UNKNOWN_RANK */
	char *scratch;
	size_t scratch_bytes;
	union {
		struct block_plan blocks;
		struct {
			size_t slice, chunks;
			bool is_chain;
		} broadcast;
		struct {
			int distance;
			size_t piece;
			struct call local; /* the parts between the ranks of this host */
		} pairwise;
	};

	int message_count;
	struct step_message messages[MAX_STEP_MESSAGES];
	bool was_withdrawn; /* this call's messages were, so further sends go in one piece */
	bool lost_message; /* one has failed, because its peer is gone */
	int64_t fail_at; /* when the call fails for want of a rank that is gone */
	int64_t excluded_fail_at; /* the same, for one that another rank has excluded */
	int64_t cut_fail_at; /* the same, for one that another rank cannot reach */
	bool has_announced_loss;

	int unfenced_rank; /* that earlier puts have yet to reach, or -1 */
	uint32_t *fence_flags; /* by rank */
};

static inline struct across_hosts *across_of(const struct berth_comm *comm)
{
	return comm->collective->across;
}

static inline bool has_neighbours(const struct berth_comm *comm)
{
	return comm->collective->neighbours > 1;
}

static inline bool is_reduction(const struct call *call)
{
	return call->kind >= CALL_REDUCE && call->kind <= CALL_REDUCE_SCATTERV;
}

/* Whether this rank's data, or some that it has received, comes from buffers that have changed. */
static inline bool data_is_invalid(const struct berth_comm *comm)
{
	return comm->collective->signature & SIGNATURE_CHANGED || across_of(comm)->heard_of_change;
}

/* Whose buffers have, if so. */
static inline uint16_t changed_rank(const struct berth_comm *comm)
{
	return comm->collective->signature & SIGNATURE_CHANGED ? comm->rank
							       : across_of(comm)->changed_rank;
}

/* Functions that return int give a poll result, unless their comment says otherwise. */

/* call.c. The queue calls these in place of those of round.c. */

/* Returns 0 or -ENOMEM. */
int berth_hosts_create(struct berth_comm *comm);
void berth_hosts_destroy(struct berth_comm *comm);
int berth_hosts_advance(struct berth_comm *comm, const struct call *call);
int berth_hosts_refuse(struct berth_comm *comm);
/* From now on nothing touches the call's buffers, until it is advanced again. */
void berth_hosts_suspend(struct berth_comm *comm);
/* Whether a suspended call has an agreement that progress should finish. */
bool berth_hosts_has_background_work(const struct berth_comm *comm);
/* Returns whether anything moved. */
bool berth_hosts_work_in_background(struct berth_comm *comm);
bool berth_hosts_is_ready(struct berth_comm *comm);

/* failure.c */

/* When a rank is gone, says whether the call can still end because that rank had done its part. */
bool berth_hosts_may_yet_end(struct berth_comm *comm);
/* Fails a call that stands still after another rank has excluded one that this rank has not lost.
 */
__cold int berth_hosts_check_exclusion(struct berth_comm *comm);
/* For a call that has failed here: if only some ranks may see the cause, tells the others. */
__cold void berth_hosts_announce_loss(struct berth_comm *comm);
/* Fails a call that stands still after another rank has announced such a loss. */
__cold int berth_hosts_check_cut(struct berth_comm *comm);
__cold int berth_hosts_explain_wait(struct berth_comm *comm, int ret);
/* Returns the error that the verdict means for this rank's call, or 0. */
int berth_hosts_check_verdict(const struct berth_comm *comm);

/* messages.c */

/* Adds a message to the step, unless it is empty. */
void berth_step_add(struct berth_comm *comm, bool is_send, int peer, const void *data,
		    size_t bytes);
/* Posts and advances the step's messages. When all have ended, the next step begins with none. */
int berth_step_poll(struct berth_comm *comm);
/* Takes back those that have not ended. The next poll posts them again. Returns 0 or -ENOMEM. */
int berth_step_withdraw(struct berth_comm *comm);
/* Takes them back for good. */
void berth_step_cancel(struct berth_comm *comm);
/* Whether a poll would advance one of the messages that were taken back. */
bool berth_step_is_ready(struct berth_comm *comm);
bool berth_message_has_arrived(struct berth_comm *comm, int peer);
/* Runs the rounds of @algorithm among the ranks of this host. */
int berth_step_rounds(struct berth_comm *comm, const struct algorithm *algorithm);

/* agreement.c */

/* @call is what the payload belongs to, and NULL if there is none. */
void berth_agreement_begin(struct berth_comm *comm, struct claim claim, const struct call *call);
int berth_agreement_poll(struct berth_comm *comm);

/* payload.c */

/* Whether all of a call's data travels with its agreement. */
bool berth_payload_holds(const struct berth_comm *comm, const struct call *call);
/* The longest part of an all-to-all that does. */
size_t berth_payload_longest_part(const struct berth_comm *comm);
void berth_payload_write(const struct berth_comm *comm, const struct call *call,
			 struct summary *summary, char *payload);
/* Adds other ranks' payload to the agreement's own. Returns false if its length is wrong. */
bool berth_payload_merge(struct berth_comm *comm, const struct summary *summary,
			 const char *payload);
/* Turns the merged payload of all ranks into the verdict's. */
void berth_payload_finish(struct berth_comm *comm);
/* Returns the verdict with only the payload that the subtree of @child needs. */
const struct agreement_message *berth_payload_select(const struct berth_comm *comm, int child);
/* Copies this rank's result to its buffer. Returns 0 or -EPROTO. */
int berth_payload_deliver(const struct berth_comm *comm, const struct call *call);

/* The schedules, each in a file of its name. */
extern const struct schedule berth_scatter_gather, berth_broadcast_tree, berth_pairwise;

/* audit.c: finds the pair of an all-to-all whose counts do not match */
extern const struct algorithm berth_hosts_audit;

/* lanes.c: the blocks of berth_scatter_gather, and the rounds that move them within a host */

/* The lane that this rank carries in @chunk, or -1. */
int berth_lane_of(const struct berth_comm *comm, size_t chunk);
/* Where the block of @host lies in the caller's larger buffer, in bytes. */
struct part berth_lane_block(const struct berth_comm *comm, size_t chunk, int lane, int host);
/* Copies a lane's elements from the send buffer, widening them if the plan says so. */
void berth_lane_pack(const struct berth_comm *comm, int lane, size_t first, size_t count,
		     char *target);
/* Copies a lane's elements to the receive buffer. */
void berth_lane_unpack(const struct berth_comm *comm, int lane, size_t first, size_t count,
		       const char *source);
/* Combines @count widened elements of each source. */
void berth_lane_combine(const struct berth_comm *comm, void *target, const void *const *sources,
			int source_count, size_t count);
extern const struct algorithm berth_lanes_reduce, berth_lanes_share;

/* The rank of @host that carries @lane. */
static inline int lane_carrier(const struct berth_comm *comm, int host, int lane)
{
	return host_rank(&comm->hosts, host, lane % host_size(&comm->hosts, host));
}

#endif
