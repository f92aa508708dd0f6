// SPDX-License-Identifier: MIT
/* Exposing, finding and closing a window that has been created. */
#include <sys/syscall.h>
#include <unistd.h>

#include "../transport/p2p/device.h"
#include "window.h"

/* The highest bit keeps windows' keys apart from communicators'. The count cannot wrap. */
#define WINDOW_KEY (UINT64_C(1) << 63)

static struct berth_window *window_of(const struct exposure *exposure)
{
	return container_of(exposure, struct berth_window, exposure);
}

static void signalled(struct exposure *exposure, uint32_t index)
{
	(void)index;
	full_barrier();
	doorbell_ring(endpoint_of(window_of(exposure)->comm)->doorbell, EVENT_SIGNAL);
}

static int write_to_device(struct exposure *exposure, size_t offset, const char *data, size_t bytes)
{
	const struct berth_window *window = window_of(exposure);

	return berth_put_queue_write(window->comm->worker->job.device, exposure->data + offset,
				     data, bytes);
}

static bool is_writing_to_device(const struct exposure *exposure)
{
	return put_queue_is_busy(&window_of(exposure)->comm->worker->job.device->puts);
}

void berth_window_expose(struct berth_window *window)
{
	struct berth_comm *comm = window->comm;
	const struct window_part *part = &window->parts[comm->rank];
	char *data = part->traits & PART_IS_OUTSIDE ? berth_parts_own(window) : part->data;

	window->stamp = mix_bits(berth_now_ns()) | 1;
	status_of(window, comm->rank)->stamp = window->stamp;
	window->exposure = (struct exposure){
		.node.key = WINDOW_KEY | ++comm->worker->last_window,
		.data = data,
		.bytes = data ? part->bytes : 0,
		.signals = (char *)window_line(window, comm->rank, 0),
		.signal_stride = CACHE_LINE,
		.signal_count = window->signals,
		.signalled = signalled,
	};
	if (part->traits & PART_IS_ON_DEVICE) {
		window->exposure.write = write_to_device;
		window->exposure.is_writing = is_writing_to_device;
		window->exposure.platform = comm->worker->job.device->gpu->ops->platform;
	}
	job_expose(&comm->worker->job, &window->exposure, true);
}

void berth_window_destroy(struct berth_window *window, bool free_memory)
{
	struct berth_comm *comm;

	if (!window)
		return;
	comm = window->comm;
	if (!is_inherited(comm))
		job_expose(&comm->worker->job, &window->exposure, false);
	if (!is_inherited(comm) && free_memory)
		berth_extent_free(&endpoint_of(comm)->arena, &window->memory);
	berth_parts_close(window, is_inherited(comm));
	if (window->claimed)
		berth_reclaim_later(comm, window->claimed, window->claimed_bytes);
	if (!is_inherited(comm))
		berth_extent_leave(&endpoint_of(comm)->arena, &window->memory);
	berth_window_unlock(window);
	berth_set_clear(&window->reported);
	free(window);
}

static uint64_t *state_of(const struct berth_window *window, int rank)
{
	return &status_of(window, rank)->state;
}

/*
 * Marks the window as closed by this rank, and returns whether this rank must free its memory. If
 * the rank's own mark then reads as zero, a peer has just freed the memory and the read has
 * allocated a page again, which this rank must free.
 */
static bool close_and_see_if_last(const struct berth_window *window)
{
	const struct berth_comm *comm = window->comm;
	uint64_t *own = state_of(window, comm->rank);

	store_release(own, WINDOW_CLOSED);
	full_barrier();
	host_for_each(rank, &comm->hosts, comm->hosts.own) {
		bool is_gone = rank_is_gone(link_to(comm, rank)->rank_slot);
		uint64_t state = load_acquire(state_of(window, rank));

		if (state == WINDOW_DETACHED || state == WINDOW_FORKED ||
		    (state == WINDOW_OPEN && !is_gone))
			return !load_acquire(own);
	}
	return true;
}

void berth_window_leave(struct berth_window *window)
{
	struct berth_comm *comm = window->comm;
	bool is_last = false;

	if (window->closing)
		window->closing(window->owner);
	LIST_REMOVE(window, in_comm);
	berth_window_stop_watching_forks(window);
	if (!is_inherited(comm)) {
		/* No put from the network may be written once a peer can free the memory. */
		job_expose(&comm->worker->job, &window->exposure, false);
		is_last = close_and_see_if_last(window);
		if (!is_last)
			berth_window_watch_holders(window);
	}
	berth_window_destroy(window, is_last);
}

/* The window's offsets are never reused, since no rank can tell when the memory is unmapped. */
void berth_window_detach(struct berth_window *window)
{
	struct berth_comm *comm = window->comm;

	LIST_REMOVE(window, in_comm);
	berth_window_stop_watching_forks(window);
	if (!is_inherited(comm)) {
		job_expose(&comm->worker->job, &window->exposure, false);
		store_release(&comm->header->has_mappings, 1);
		store_release(state_of(window, comm->rank), WINDOW_DETACHED);
		berth_window_watch_holders(window);
		berth_extent_unpin(&endpoint_of(comm)->arena, &window->memory);
		host_for_each(rank, &comm->hosts, comm->hosts.own)
			window->parts[rank].is_local = true;
		window->rank = comm->rank;
		window->ranks = comm->ranks;
		window->generation = berth_fork_generation;
	}
	berth_parts_close(window, is_inherited(comm));
	berth_set_clear(&window->reported);
	window->comm = NULL;
}

/* If a rank has died with the window open, the workers' records in held.c free the memory. */
void berth_window_close_detached(struct berth_window *window)
{
	bool is_rank = window->ranks && window->generation == berth_fork_generation;
	bool is_last = is_rank;

	if (is_rank)
		store_release(state_of(window, window->rank), WINDOW_CLOSED);
	full_barrier();
	for (int rank = 0; is_last && rank < window->ranks; rank++)
		is_last = !window->parts[rank].is_local ||
			  load_acquire(state_of(window, rank)) == WINDOW_CLOSED;
	/* As in close_and_see_if_last(), a mark that reads as zero has allocated a page again. */
	if (is_last || (is_rank && !load_acquire(state_of(window, window->rank)))) {
		/* Locked pages cannot be removed, and the sanitizers make munlock() do nothing. */
		syscall(SYS_munlock, window->memory.data, window->memory.bytes);
		madvise(window->memory.data, window->memory.bytes, MADV_REMOVE);
	}
	berth_extent_unmap(&window->memory);
	berth_window_unlock(window);
	free(window);
}

const struct berth_window *berth_window_holding(const struct berth_comm *comm, const void *data,
						size_t bytes)
{
	const struct berth_window *window;

	LIST_FOREACH(window, &comm->windows, in_comm)
		if (range_fits((uintptr_t)data - (uintptr_t)window->memory.data, bytes,
			       window->memory.bytes))
			break;
	return window;
}

struct berth_window *berth_window_holding_on_device(const struct berth_comm *comm, const void *data,
						    size_t bytes)
{
	struct berth_window *window;

	LIST_FOREACH(window, &comm->windows, in_comm) {
		const struct window_part *part = &window->parts[comm->rank];

		if (window_is_on_device(window) &&
		    range_fits((uintptr_t)data - (uintptr_t)part->data, bytes, part->bytes))
			break;
	}
	return window;
}

bool berth_comm_has_device_part(const struct berth_comm *comm)
{
	const struct berth_window *window;

	LIST_FOREACH(window, &comm->windows, in_comm)
		if (window_is_on_device(window))
			return true;
	return false;
}

bool berth_windows_signalled(struct berth_comm *comm)
{
	struct berth_window *window;
	bool changed = false;

	LIST_FOREACH(window, &comm->windows, in_comm) {
		if (window_is_on_device(window)) {
			uint64_t delivered =
				load_acquire(&comm->worker->job.device->puts.delivered);

			changed |= delivered != window->seen_puts;
			window->seen_puts = delivered;
		}
		for (uint32_t i = 0; i < window->signals; i++) {
			uint64_t value = load_relaxed(window_line(window, comm->rank, i));

			changed |= value != window->seen[i];
			window->seen[i] = value;
		}
	}
	return changed;
}
