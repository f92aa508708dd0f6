// SPDX-License-Identifier: MIT
/*
 * The windows that this rank has closed or detached while another process still held them.
 *
 * The last rank to close a window frees it. If the last holder ends without closing it, a rank that
 * closed earlier must do that. So each such rank keeps a record, and checks it now and then. It
 * reads the file rather than a mapping, because reading a hole then allocates nothing.
 */
#include <unistd.h>

#include "window.h"

#define CHECK_EVERY_NS (250 * BERTH_MSEC)

struct held_window {
	struct extent memory; /* it is not mapped */
	uint64_t stamp;
	int count, own; /* of @members, of which the first is the leader */
	SLIST_ENTRY(held_window) next;
	struct {
		int job_rank;
		uint64_t status_offset; /* in the file */
	} members[];
};

/* The status is all zero once the window has been freed. */
static struct window_status read_status(int memfd, uint64_t offset)
{
	struct window_status status = { 0 };

	if (pread(memfd, &status, sizeof(status), (off_t)offset) != sizeof(status))
		status = (struct window_status){ 0 };
	return status;
}

/* Frees the window if it has been abandoned. Returns whether the record is no longer needed. */
static bool check_window(struct job *job, const struct held_window *held)
{
	struct arena *arena = &job->endpoint.arena;
	int memfd = arena->access.memfd;
	/*
	 * The leader may reuse the range at any moment, so another rank frees it only if the leader
	 * was gone before the stamp was compared.
	 */
	bool may_free = !held->own || rank_is_gone(&job->rank_slots[held->members[0].job_rank]);
	bool is_abandoned = false;

	if (read_status(memfd, held->members[held->own].status_offset).stamp != held->stamp)
		return true;
	for (int i = 0; i < held->count; i++) {
		uint64_t offset = held->members[i].status_offset;
		bool is_gone = rank_is_gone(&job->rank_slots[held->members[i].job_rank]);
		struct window_status status = read_status(memfd, offset);

		if (status.state == WINDOW_CLOSED)
			continue;
		if (!is_gone)
			return false;
		if (status.state != WINDOW_OPEN &&
		    (!status.has_lock || berth_window_is_locked(memfd, offset)))
			return false;
		is_abandoned = true;
	}
	if (is_abandoned && may_free)
		berth_arena_discard(arena, held->memory.offset, held->memory.bytes);
	return !is_abandoned || may_free;
}

void berth_windows_free_abandoned(struct worker *worker)
{
	struct held_window **at = &SLIST_FIRST(&worker->held_windows), *held;

	while ((held = *at)) {
		if (check_window(&worker->job, held)) {
			*at = SLIST_NEXT(held, next);
			free(held);
		} else {
			at = &SLIST_NEXT(held, next);
		}
	}
	if (SLIST_EMPTY(&worker->held_windows))
		worker->check_held_windows = NULL;
	worker->held_windows_due = berth_now_ns() + CHECK_EVERY_NS;
}

static void check_if_due(struct worker *worker)
{
	if (berth_now_ns() >= worker->held_windows_due)
		berth_windows_free_abandoned(worker);
}

/* If the record cannot be allocated, an abandoned window lasts until the job ends. */
void berth_window_watch_holders(const struct berth_window *window)
{
	const struct berth_comm *comm = window->comm;
	const struct hosts *hosts = &comm->hosts;
	struct worker *worker = comm->worker;
	int count = host_size(hosts, hosts->own);
	struct held_window *held = malloc(sizeof(*held) + count * sizeof(*held->members));

	check_if_due(worker);
	if (!held)
		return;
	*held = (struct held_window){
		.memory = { .offset = window->memory.offset, .bytes = window->memory.bytes },
		.stamp = window->stamp,
		.count = count,
		.own = hosts->place[comm->rank],
	};
	host_for_each(rank, hosts, hosts->own) {
		held->members[hosts->place[rank]].job_rank = job_rank(comm, rank);
		held->members[hosts->place[rank]].status_offset = status_offset(window, rank);
	}
	SLIST_INSERT_HEAD(&worker->held_windows, held, next);
	worker->check_held_windows = check_if_due;
}

void berth_windows_stop_watching_holders(struct worker *worker)
{
	for (struct held_window *held = SLIST_FIRST(&worker->held_windows), *next; held;
	     held = next) {
		next = SLIST_NEXT(held, next);
		free(held);
	}
}
