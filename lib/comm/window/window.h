/* SPDX-License-Identifier: MIT */
/* A rank's view of a window. The calls here need the worker's lock. */
#ifndef BERTH_COMM_WINDOW_H
#define BERTH_COMM_WINDOW_H

#include "../core/comm.h"

struct semaphore;

#define RECLAIM_BATCH 4

/* What a rank tells the others about its part, in the first round of a window's creation. */
#define PART_IS_OUTSIDE (1U << 0) /* the part is not in the job's shared memory */
#define PART_IS_ON_DEVICE (1U << 1)
#define PART_OWNER_HAS_GPU (1U << 2)

struct window_part {
	size_t offset, bytes;
	size_t signals, metadata; /* their offsets in the window's memory, like @offset */
	char *data; /* NULL if there is no direct access */
	uint64_t key; /* of that rank's exposure */
	uint32_t traits; /* PART_* */
	bool is_local; /* set when the window is detached: that rank is on this host */
};

enum window_state {
	WINDOW_OPEN,
	WINDOW_CLOSED,
	WINDOW_DETACHED, /* the rank has closed the communicator, but still uses the memory */
	WINDOW_FORKED, /* it is open, and a forked child may use it even after the rank's death */
};

/* The line that follows a rank's signals. */
struct window_status {
	uint64_t state;
	uint64_t stamp; /* tells this window from a later one at the same offset; never 0 */
	uint64_t has_lock; /* see fork.c */
};

struct berth_window {
	struct berth_comm *comm; /* NULL once the window is detached */
	/* Holds the parts of this host's ranks; its offset identifies the window. */
	struct extent memory;
	uint32_t signals;
	uint32_t flags;
	uint64_t *seen; /* the value of each of this rank's signals when it was last read */
	uint64_t seen_puts; /* how far the rank's put queue had been delivered at that time */
	struct berth_set reported; /* peers whose departure has failed a wait for any peer */
	uint32_t traits; /* the union of all the parts' traits */
	struct outside *outside; /* NULL if @traits is 0 */
	struct exposure exposure;
	LIST_ENTRY(berth_window) in_comm;
	uint64_t claimed, claimed_bytes; /* the window's range, if this rank has claimed it */
	/*
	 * Runs before the window is closed, to tell the part of the library that owns it. May be
	 * NULL.
	 */
	void (*closing)(void *owner);
	void *owner;
	struct fallbacks fallbacks;
	uint64_t stamp; /* as in its status */
	bool outlives_comm;
	void *lock_page; /* a mapping that keeps the lock of fork.c, or NULL */
	LIST_ENTRY(berth_window) in_inheritable; /* if it does, until it is closed or detached */
	/* These are set when it is detached. */
	int rank, ranks;
	unsigned int generation; /* of the process that is that rank */

	/* These are used while it is being created. */
	int error;
	uint64_t closed_offsets[RECLAIM_BATCH]; /* ranges that this rank wants to reclaim */
	/* A bit for each of the leader's closed ranges that this rank still uses. */
	uint32_t in_use;
	bool node_is_full; /* the parts that belong on our node do not all fit there */

	struct window_part parts[];
};

/*
 * A part is followed by its signals, one cache line each, and then by a line with the rank's
 * struct window_status.
 */
static inline uint64_t *window_line(const struct berth_window *window, int rank, size_t index)
{
	return (uint64_t *)(window->memory.data + window->parts[rank].signals + index * CACHE_LINE);
}

static inline struct window_status *status_of(const struct berth_window *window, int rank)
{
	return (struct window_status *)window_line(window, rank, window->signals);
}

/* Where that is in the arena's file. */
static inline uint64_t status_offset(const struct berth_window *window, int rank)
{
	return window->memory.offset + ((char *)status_of(window, rank) - window->memory.data);
}

/* Whether this rank's part is. */
static inline bool window_is_on_device(const struct berth_window *window)
{
	return window->parts[window->comm->rank].traits & PART_IS_ON_DEVICE;
}

/* window.c */

/* Lets ranks on other hosts put to this rank's part. */
void berth_window_expose(struct berth_window *window);
/* Closes a window that was created. Its operations on streams must have ended. */
void berth_window_leave(struct berth_window *window);
/* Cuts a window's ties to its communicator, which is being closed. The memory stays mapped. */
void berth_window_detach(struct berth_window *window);
/* Closes a window that was detached. It needs no lock. */
void berth_window_close_detached(struct berth_window *window);
/* Frees the window. With @free_memory, also frees the shared memory of all ranks. Accepts NULL. */
void berth_window_destroy(struct berth_window *window, bool free_memory);
/* Returns the window that holds all of the range, or NULL. */
const struct berth_window *berth_window_holding(const struct berth_comm *comm, const void *data,
						size_t bytes);
/* Returns the window whose part on this rank's GPU holds all of the range, or NULL. */
struct berth_window *berth_window_holding_on_device(const struct berth_comm *comm, const void *data,
						    size_t bytes);
/* Whether this rank has a part on its GPU in any of the communicator's windows. */
bool berth_comm_has_device_part(const struct berth_comm *comm);
/* Whether any signal has changed, or any put has reached the GPU, since the last call. */
bool berth_windows_signalled(struct berth_comm *comm);

/* fork.c */

/* Lets forked children inherit the mapping of a window that outlives its communicator. */
void berth_window_share_with_children(struct berth_window *window);
/* Call it before any window is marked as closed or detached. */
void berth_window_stop_watching_forks(struct berth_window *window);
/* Whether the rank whose status is at @offset, or a child of it, may still map the window. */
bool berth_window_is_locked(int memfd, uint64_t offset);
/* Gives up this process's share of the lock. */
void berth_window_unlock(struct berth_window *window);

/* held.c */

/* Has the worker free the window later, if its last holder ends without closing it. */
void berth_window_watch_holders(const struct berth_window *window);
/* Does that now, for those whose last holder has ended. */
void berth_windows_free_abandoned(struct worker *worker);
void berth_windows_stop_watching_holders(struct worker *worker);

/* put.c. The puts are from host memory, and their arguments have been checked. */

int berth_put_blocking(struct berth_window *window, int peer, struct put *put, int64_t timeout_ns);
/*
 * Like berth_put_blocking() with a timeout of 0, but returns a poll result. The target must not be
 * a device part on this host.
 */
int berth_put_poll(struct berth_window *window, int peer, struct put *put);

struct signal_wait {
	struct berth_window *window;
	int peer;
	uint32_t index;
	uint64_t wanted, seen;
	bool consumes;
	/* For berth_put_queue_catch_up(). */
	uint64_t puts_due;
	struct semaphore *delivery;
};

int berth_signal_poll(struct signal_wait *wait);
int berth_signal_wait(struct signal_wait *wait, int64_t timeout_ns);

/* reclaim.c: reusing the arena's offsets */

/* Records a range that this rank claimed for a window that it has now closed. */
void berth_reclaim_later(struct berth_comm *comm, uint64_t offset, size_t bytes);
/* Lists the offsets of the oldest such ranges, and fills the rest of @offsets with 0. */
void berth_reclaim_list(const struct berth_comm *comm, uint64_t offsets[RECLAIM_BATCH]);
/* Returns a bit for each of @offsets at which this rank still has a window or a mapping. */
uint32_t berth_reclaim_in_use(const struct berth_comm *comm, const uint64_t offsets[RECLAIM_BATCH]);
/* Releases the listed ranges, except those marked in @in_use, which will be listed again. */
void berth_reclaim_finish(struct berth_comm *comm, const uint64_t offsets[RECLAIM_BATCH],
			  uint32_t in_use);
/* Lists the host's members as users of the shared memory that a group's leader has just claimed. */
void berth_reclaim_init_area(struct berth_comm *comm);
/* Takes a member that will not use that memory off the list. */
void berth_reclaim_excuse(struct berth_comm *comm, int rank);
/* Leaves a closing communicator's shared memory, and frees it if no other rank uses it. */
void berth_reclaim_leave_area(struct berth_comm *comm);
/* Releases the ranges of the groups that every rank has closed by now. */
void berth_reclaim_areas(struct worker *worker);
void berth_reclaim_close(struct worker *worker);

/* parts.c: the parts that lie outside the job's memory. The calls are made in this order. */

/* Makes or checks this rank's part, and sets its traits. */
int berth_parts_prepare(struct berth_window *window, size_t bytes,
			const struct berth_window_opts *opts);
char *berth_parts_own(const struct berth_window *window);
/* Returns the number of bytes that each rank needs after its signals. */
size_t berth_parts_metadata_bytes(const struct berth_window *window);
int berth_parts_offer(struct berth_window *window);
int berth_parts_attach(struct berth_window *window);
/* Stops passing this rank's fd, once all ranks have attached. */
void berth_parts_end_offer(struct berth_window *window);
void berth_parts_close(struct berth_window *window, bool inherited);
/*
 * Waits until this process maps no memory that a peer supplied for a window that is now closed, and
 * takes the time off *@timeout_ns. It may be called at any time, but without the lock.
 */
int berth_parts_await_unmapping(const struct berth_comm *comm, int64_t *timeout_ns);

/* staged_put.c */

/* Puts from host memory to the device part of a rank on this host. */
int berth_staged_put(struct berth_window *window, int peer, size_t offset, const void *buffer,
		     size_t bytes, int64_t timeout_ns);
/* Moves the peers' puts to this rank's put queue. Returns whether it made progress. */
bool berth_staged_puts_serve(struct worker *worker);
int berth_puts_await_slowly(struct berth_comm *comm);

/* Waits until the puts that this rank has taken have reached its GPU. */
static __hot_inline int await_puts(struct berth_comm *comm)
{
	return unlikely(comm->worker->job.device) ? berth_puts_await_slowly(comm) : 0;
}

#endif
