/* SPDX-License-Identifier: MIT */
/*
 * A worker is a rank's connection to its job: the peers, the lock, and the progress of all
 * operations. The communicators that were split from one join share it.
 */
#ifndef BERTH_COMM_WORKER_H
#define BERTH_COMM_WORKER_H

#include "activity.h"
#include "match.h"

/* The messages between this rank and one peer, on all communicators. */
struct pair {
	struct link link;
	struct pair_record *record; /* in this rank's status record */

	struct request_queue sends;
	struct berth_comm *reserved_by; /* has space for a message in place */
	size_t reserved_bytes;
	uint64_t reserved_envelope;
	bool stalled; /* a send timed out, and the fd is to say when there is room */

	struct request_queue receives; /* that name this peer */
	int any_receivers; /* the peer's communicators that have a receive from any peer */
	bool check_departures; /* some receive may be waiting for a peer that is gone */
	/* A message that has begun to arrive is in a receive's buffer or in private memory. */
	struct berth_request *receiving;
	struct unexpected *partial;
	size_t bytes_to_skip; /* the rest of a message that is in neither, as nobody wants it */
	bool shared_closed_comm; /* the peer was in a communicator that this rank has closed */
	struct unexpected_queue unexpected;
	struct berth_comm *acquired_by; /* holds a message in place */
	struct unexpected *acquired_copy; /* if that is not in the transport's memory */
	size_t unexpected_bytes; /* in private memory, including @partial and @acquired_copy */
	int64_t throttled_until; /* see unexpected.c */
	pthread_t consumer; /* the thread that set @throttled_until by taking a message */
};

/* Work other than a send or a receive that progress must advance. */
struct task {
	/* Returns whether anything moved. */
	bool (*advance)(struct task *task);
	bool is_active;
	LIST_ENTRY(task) in_worker;
};

struct progress_thread {
	pthread_t thread;
	uint32_t state; /* a futex */
};

struct worker {
	struct job job;
	uint32_t pending; /* queued sends and receives, and active tasks */
	uint32_t caller_passes; /* how often the user's threads have run progress */
	uint32_t waiters; /* threads in a wait that has released the lock at least once */
	bool waiter_is_polling; /* one of those holds the lock now */
	bool waiter_is_taken; /* the endpoint's, which adapts its spinning */
	bool spins_with_lock; /* a wait may poll a few times before it releases the lock */
	uint64_t requests_posted;
	uint64_t active[BERTH_RANKS_MAX / 64]; /* the pairs that may have requests */
	int next_turn; /* the pair that progress tries first */
	int64_t watch_due; /* by the coarse clock */
	size_t unexpected_bytes; /* of all pairs */
	size_t checked_bytes; /* how many of those have been checked against the memory limits */

	struct activity activity;

	struct request_queue any_receives;
	bool check_senders; /* one of those may have no sender left */
	LIST_HEAD(, task) tasks;
	LIST_HEAD(, berth_request) spare_requests;
	int uncollected; /* the user's requests that have ended */

	LIST_HEAD(, berth_comm) comms; /* those that are forming too */
	struct hash_table contexts;
	uint32_t last_context;
	int open_comms;
	uint64_t last_window;
	SLIST_HEAD(, closed_area) closed_areas;
	SLIST_HEAD(, held_window) held_windows;
	int64_t held_windows_due;
	/* Frees those that no process holds any more. It is NULL while there are none. */
	void (*check_held_windows)(struct worker *worker);
	uint32_t closures_seen;
	uint32_t remote_gone; /* as in the job, those that have been noted */
	int departures, departures_when_armed;

	struct origin *origin; /* how the job was joined, for growing it */
	struct berth_pool *pool; /* the user's, for long copies and reductions; or NULL */
	struct streams *streams; /* NULL if this rank has no GPU */
	/* Advances the operations on those. Returns whether anything moved. */
	bool (*advance_streams)(struct worker *worker);

	struct waiter spare_waiter; /* is copied by each further thread that waits */
	struct progress_thread progress;
	struct pair pairs[];
};

static __hot_inline void worker_lock(struct worker *worker)
{
	lock_take(&worker->job.lock);
}

static __hot_inline void worker_unlock(struct worker *worker)
{
	lock_release(&worker->job.lock);
}

static __hot_inline bool may_spin_with_lock(const struct worker *worker, int64_t timeout_ns)
{
	return timeout_ns && worker->spins_with_lock && !worker->waiters;
}

/* Has the other threads that are waiting poll again. */
static __hot_inline void wake_waiters(struct worker *worker)
{
	if (unlikely(worker->waiters > worker->waiter_is_polling))
		bell_ring(&worker->job.endpoint.doorbell->thread, EVENT_LOCAL);
}

/* A thread that fell asleep with nothing pending is not listening for the new work's events. */
static __hot_inline void add_pending(struct worker *worker)
{
	store_relaxed(&worker->pending, worker->pending + 1);
	if (worker->pending == 1)
		wake_waiters(worker);
}

static __hot_inline void remove_pending(struct worker *worker)
{
	store_relaxed(&worker->pending, worker->pending - 1);
}

static __hot_inline void activate_pair(struct worker *worker, const struct pair *pair)
{
	worker->active[(unsigned int)pair->link.peer / 64] |= UINT64_C(1)
							      << (unsigned int)pair->link.peer % 64;
}

static inline struct worker *worker_of(const struct pair *pair)
{
	return container_of(pair->link.job, struct worker, job);
}

static inline bool is_on_network(const struct pair *pair)
{
	return pair->link.transport == pair->link.job->network;
}

static inline bool has_receives(const struct pair *pair)
{
	return !TAILQ_EMPTY(&pair->receives) || pair->any_receivers;
}

/* The events that may let pending work advance. */
static inline uint32_t pending_events(const struct worker *worker)
{
	if (!worker->pending)
		return 0;
	return EVENT_MESSAGE | EVENT_SPACE |
	       (LIST_EMPTY(&worker->tasks) ? 0 : EVENT_EVEN_ROUND | EVENT_ODD_ROUND);
}

/* worker.c. These need the lock, but for the first three. */

/* Returns NULL, with the error message set, if there is no memory. */
struct worker *berth_worker_create(int rank, int ranks);
/* Readies a worker whose job has formed. */
void berth_worker_start(struct worker *worker);
/* Tells the peers that this rank has left, if it had joined, and frees the worker. */
void berth_worker_destroy(struct worker *worker, bool inherited);
/* Notes which peers have died, or closed a communicator. */
void berth_worker_note_departures(struct worker *worker);
/* What a wait does at each tick of its clock. */
void berth_worker_watch(struct worker *worker);
/* Readies the fd for an event loop, and raises it if there is something to do already. */
int berth_worker_arm(struct worker *worker, bool (*is_ready)(struct berth_comm *comm));

/* progress.c */

/* Advances every request as far as it goes. Returns whether anything moved. */
bool berth_progress(struct worker *worker);
/* As that, for one of the user's threads. */
bool berth_progress_as_caller(struct worker *worker);
/* Checks for dead peers if that is due. */
void berth_progress_watch_if_due(struct worker *worker);
void berth_task_set_active(struct worker *worker, struct task *task, bool active);

/* thread.c: progress while no caller is waiting */

int berth_progress_thread_start(struct worker *worker);
/* Hold no lock. It accepts a thread that was never started. */
void berth_progress_thread_stop(struct worker *worker);
void berth_progress_thread_wake(struct worker *worker);

/* Ends a public call, and leaves what is still pending to the progress thread. Returns @ret. */
static __hot_inline int worker_leave(struct worker *worker, int ret)
{
	if (unlikely(worker->pending)) {
		/* Another request's failure would overwrite this call's error message. */
		if (!ret && berth_progress_as_caller(worker) && worker->pending)
			/* The pass may have left work, and a thread that sleeps would not know. */
			bell_ring(&worker->job.endpoint.doorbell->thread, EVENT_MESSAGE);
		if (worker->pending)
			berth_progress_thread_wake(worker);
	}
	worker_unlock(worker);
	return ret;
}

#endif
