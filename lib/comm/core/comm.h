/* SPDX-License-Identifier: MIT */
/* A communicator: some of a worker's peers, numbered from 0, with a context of their own. */
#ifndef BERTH_COMM_COMM_H
#define BERTH_COMM_COMM_H

#include "worker.h"

/* One rank of a communicator. */
struct member {
	struct pair *pair;
	uint32_t context; /* the communicator's number in that rank's worker */
	int error; /* once the rank is gone, or has closed this communicator */
	const uint64_t *closed; /* 0, or the number of its last round of collectives plus one */
	uint32_t last_round; /* the rounds that it had ended, if it has closed */
	int16_t previous_rank, original_rank; /* as in <berth/recovery.h>; -1 if it has none */
	bool is_left_out; /* it may be alive, but is no longer waited for */
	bool lost_send; /* a non-blocking send to it has failed, because it is gone */
	bool reported; /* its departure has failed a receive from any peer */
	struct match_queue untagged, any_tag;
	struct match_queue collective; /* so that collectives allocate no queue */
};

/* The start of the memory that a communicator's ranks on one host share. */
struct comm_header {
	/* For a group: bitmaps of the job's ranks that have it open, and that may touch this. */
	uint64_t open_on[BERTH_RANKS_MAX / 64], mapped_by[BERTH_RANKS_MAX / 64];
	uint32_t has_mappings; /* a rank has closed it, but still maps one of its windows */
	uint32_t buffers_recalled; /* a rank has failed out of a direct collective */
	uint32_t suspended_calls; /* direct collectives that have timed out, and not ended yet */
	uint32_t begun_grow; /* the number of the last agreement for which a rank has called a grow
			      */
	uint32_t cancelled_grow; /* as NOTICE_CANCELLED_GROW, from a rank on this host */
	uint64_t exclusion; /* as NOTICE_EXCLUSION, from a rank on this host */
	uint64_t shrunk_area; /* the memory of the last shrink's result; see recovery/shrink.c */
	/* The ranks of this host that are left out, in the order in which that was done. */
	uint32_t left_out[BERTH_HOST_RANKS_MAX];
	uint64_t closed[] __cacheline_aligned; /* by rank; see struct member */
};

/* What ranks on other hosts can tell a member, besides that they have closed. */
enum comm_notice {
	NOTICE_LEFT_OUT, /* the rank that has left this one out, plus one */
	NOTICE_CANCELLED_GROW, /* the number of the agreement whose join cannot succeed */
	NOTICE_EXCLUSION, /* union exclusion */
	COMM_NOTICES,
};

/* A rank is shrinking or growing without one that the others may still be waiting for. */
union exclusion {
	uint64_t value; /* never 0 in a notice, since the two ranks differ */
	struct {
		uint16_t excluded, by;
		uint32_t rounds; /* of collectives, that the rank @by has ended */
	};
};

/* A member has lost its connection to another, so no further collective can succeed. */
struct cut {
	bool is_known;
	int16_t rank, peer;
};

struct berth_comm {
	unsigned int generation;
	int rank, ranks;
	int gone; /* members */
	struct worker *worker;
	const struct kernels *kernels;
	struct collective *collective;
	uint32_t context;
	uint32_t stopped;
	bool unfenced_puts; /* went to another host since the last collective began */

	struct hash_table tags; /* the queues of the tags other than 0 */
	int any_receives, unexpected; /* counts */
	int next_turn; /* the peer whose unexpected messages a receive from any peer tries first */
	struct member any_peer; /* for its queues alone */
	LIST_HEAD(, berth_request) requests;

	LIST_HEAD(, berth_window) windows;
	struct berth_window *new_window; /* that is being created */
	STAILQ_HEAD(, closed_range) closed_ranges;
	LIST_HEAD(, formation) formations; /* groups that are being made from this communicator */
	struct split *split;

	struct recovery *recovery; /* NULL until it is first shrunk or grown */
	bool is_reordered; /* its members are not in the order of their original ranks */
	int left_out_by; /* the rank that has left this one out, plus one; or 0 */
	int left_out_seen; /* entries of the header's list */
	union exclusion exclusion; /* the first that this rank has been told of */
	struct cut cut; /* likewise */

	int stream_ops; /* that are queued, and not captured */
	int stream_error;
	char *stream_error_text;

	struct comm_header *header;
	struct extent area; /* a group's shared memory; the first communicator's is in the job's */
	uint64_t *remote_closed; /* as @header->closed, for ranks on other hosts */
	uint64_t *notices; /* by enum comm_notice; they follow @remote_closed */
	struct exposure
		close_exposure; /* its key is the context; a window's has the highest bit set */
	struct closure_watch
		closure_watch; /* if it is large, and its members' contexts are known */
	struct hash_node context_node;
	LIST_ENTRY(berth_comm) in_worker;
	struct hosts hosts;
	int16_t rank_of[BERTH_RANKS_MAX]; /* by the job's rank; -1 for those that are not members */
	struct member members[];
};

static inline bool spans_hosts(const struct berth_comm *comm)
{
	return comm->hosts.count > 1;
}

static inline bool is_on_this_host(const struct berth_comm *comm, int rank)
{
	return comm->hosts.of[rank] == comm->hosts.own;
}

static inline struct link *link_to(const struct berth_comm *comm, int rank)
{
	return &comm->members[rank].pair->link;
}

/* The number that @rank has in the job. */
static inline int job_rank(const struct berth_comm *comm, int rank)
{
	return link_to(comm, rank)->peer;
}

/* For a rank on this host. */
static inline struct doorbell *doorbell_of(const struct berth_comm *comm, int rank)
{
	return &comm->worker->job.rank_slots[job_rank(comm, rank)].doorbell;
}

static inline struct endpoint *endpoint_of(const struct berth_comm *comm)
{
	return &comm->worker->job.endpoint;
}

static inline bool is_inherited(const struct berth_comm *comm)
{
	return comm->generation != berth_fork_generation;
}

/* comm.c. These need the worker's lock. */

/*
 * Makes a communicator of the job's @ranks, or of all if that is NULL. It can receive messages
 * at once. Returns NULL, with the error message set, if there is no memory.
 */
struct berth_comm *berth_comm_create(struct worker *worker, const int *ranks, int count);
/* These two do the same in two steps, for a context that the peers must be told first. */
uint32_t berth_comm_choose_context(const struct berth_comm *parent);
struct berth_comm *berth_comm_create_at(struct worker *worker, const int *ranks, int count,
					uint32_t context);
/* Gives it its shared memory. */
void berth_comm_set_header(struct berth_comm *comm, struct comm_header *header);
/* Call it once the members' contexts are known. */
void berth_comm_watch_members(struct berth_comm *comm);
/* Tells the other members that this rank has closed it, after @rounds of collectives. */
void berth_comm_announce_close(struct berth_comm *comm, uint32_t rounds);
/* Withdraws and frees its requests and messages. @is_last means that the worker closes next. */
void berth_comm_close_messages(struct berth_comm *comm, bool is_last);
void berth_comm_destroy(struct berth_comm *comm);
struct berth_comm *berth_comm_find(const struct worker *worker, uint32_t context);
/* Notes whether @rank is gone or has closed the communicator. */
void berth_comm_note_departure(struct berth_comm *comm, int rank);
/* Notes which ranks have been left out. Fails if this is one of them. */
int berth_comm_check_left_out(struct berth_comm *comm);
/*
 * Stops waiting for @rank, unless it is gone already. A rank on this host is told, unless this one
 * has been left out first, which is an error.
 */
int berth_comm_leave_out(struct berth_comm *comm, int rank);
/* Makes this rank's operations fail, because @rank has gone on without it. */
void berth_comm_note_left_out_by(struct berth_comm *comm, int rank);
/* For a rank on another host. The notice arrives before this rank is seen to close. */
void berth_comm_send_notice(struct berth_comm *comm, int rank, enum comm_notice notice,
			    uint64_t value);
/* Has the collectives of @rank fail, if they are waiting for this rank. */
void berth_comm_send_exclusion(struct berth_comm *comm, int rank, union exclusion exclusion);
/* Whether @rank is gone, and cannot be going on without this rank. */
bool berth_comm_is_surely_gone(const struct berth_comm *comm, int rank);
/* Sets the error message about a member that is gone, and returns its error. */
__cold int berth_comm_explain_gone(const struct berth_comm *comm, int rank);
/* Writes "rank 2" or "ranks 2,5-7", and clears @ranks. */
void berth_name_ranks(struct berth_set *ranks, char *text, size_t capacity);

/* Fails if @rank is gone by now. */
static __hot_inline int check_alive(struct berth_comm *comm, int rank)
{
	const struct member *member = &comm->members[rank];

	if (likely(!rank_is_gone(member->pair->link.rank_slot) && !load_relaxed(member->closed) &&
		   !member->error))
		return 0;
	berth_worker_note_departures(comm->worker);
	berth_comm_note_departure(comm, rank);
	return surely_negative(berth_comm_explain_gone(comm, rank));
}

/* These keep the status record; see activity.h. @peer is a rank of @comm, or BERTH_ANY_PEER. */

/* A message gets the sequence number of the pair's next. */
static __hot_inline struct operation_record
describe_operation(const struct berth_comm *comm, enum operation_kind kind, int peer, size_t bytes)
{
	const struct pair *pair = peer == BERTH_ANY_PEER ? NULL : comm->members[peer].pair;

	return (struct operation_record){
		.bytes = bytes,
		.sequence = !pair			? 0
			    : kind == OPERATION_SEND	? pair->record->sends + 1
			    : kind == OPERATION_RECEIVE ? pair->record->receives + 1
							: 0,
		.group = comm->members[0].context,
		.peer = (int16_t)(pair ? pair->link.peer : BERTH_ANY_PEER),
		.kind = kind,
	};
}

/* Begins a call that may wait. If it has no start, it gets one when it waits or ends. */
static __hot_inline struct tracked_call *begin_tracked_call(struct berth_comm *comm,
							    struct operation_record operation)
{
	struct tracked_call *call = &comm->worker->activity.call;

	call->operation = operation;
	call->context = comm->context;
	call->wanted_peer = operation.peer;
	call->is_quiet = call->has_waited = call->has_lasted = call->has_blocked =
		call->is_published = call->was_extended = false;
	return call;
}

/* Returns @result. */
static __hot_inline int end_tracked_call(struct berth_comm *comm, int result)
{
	struct activity *activity = &comm->worker->activity;
	struct tracked_call *call = &activity->call;

	if (unlikely(result || call->has_lasted || activity->expects_repeat ||
		     call->operation.bytes >= TIMED_BYTES)) {
		berth_activity_end_call(comm->worker, result);
		return result;
	}
	if (!call->is_quiet) {
		call->operation.start = call->operation.start ?: read_ticks();
		*next_in_history(activity) = call->operation;
		commit_to_history(activity);
	}
	call->operation.kind = OPERATION_NONE;
	return 0;
}

/*
 * A quick call keeps the lock from beginning to end, and is written straight to the history. Begin
 * it where the rank is waiting anyway. One that is not ended leaves no trace.
 */
static __hot_inline struct operation_record *begin_quick_call(struct berth_comm *comm,
							      struct operation_record operation)
{
	struct operation_record *entry = next_in_history(&comm->worker->activity);

	*entry = operation;
	entry->start = read_ticks();
	return entry;
}

static __hot_inline void end_quick_call(struct berth_comm *comm)
{
	if (unlikely(comm->worker->activity.expects_repeat))
		berth_activity_end_quick_call(comm);
	else
		commit_to_history(&comm->worker->activity);
}

/* wait.c */

/* @before_poll may be NULL. It runs without the lock, each time before that is taken to poll. */
int berth_comm_wait_slowly(struct berth_comm *comm, uint32_t events, int64_t timeout_ns,
			   void (*before_poll)(void *arg), poll_fn poll_once, void *arg);

/*
 * As wait_for(), with the worker's lock held. The lock is released between polls, so other
 * threads may change anything meanwhile. The wait advances all of the worker's requests.
 */
static __hot_inline int comm_wait(struct berth_comm *comm, uint32_t events, int64_t timeout_ns,
				  poll_fn poll_once, void *arg)
{
	const struct worker *worker = comm->worker;
	int ret = poll_once(arg);

	if (likely(ret <= 0))
		return ret;
	if (may_spin_with_lock(worker, timeout_ns))
		ret = poll_eagerly(poll_once, arg, ret);
	return ret <= 0 ? ret
			: berth_comm_wait_slowly(comm, events, timeout_ns, NULL, poll_once, arg);
}

/*
 * As comm_wait(), for a whole operation of @kind. The status record learns from @is_awaited, which
 * gets @arg and a rank of @comm, whom it is waiting for.
 */
int berth_comm_wait_for_ranks(struct berth_comm *comm, enum operation_kind kind, int64_t timeout_ns,
			      poll_fn poll_once, void *arg,
			      bool (*is_awaited)(const void *arg, int rank));

/* Runs a @wait that is not its call's last, and takes the time off *@timeout_ns, short of 0. */
#define wait_within(timeout_ns, wait)                                                      \
	({                                                                                 \
		int64_t deadline_ = *(timeout_ns) > 0 ? berth_deadline(*(timeout_ns)) : 0; \
		int waited_ = (wait);                                                      \
                                                                                           \
		if (deadline_)                                                             \
			*(timeout_ns) = berth_time_left(deadline_) ?: 1;                   \
		waited_;                                                                   \
	})

#endif
