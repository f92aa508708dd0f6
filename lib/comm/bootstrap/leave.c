// SPDX-License-Identifier: MIT
/* Closing a communicator, and with the last one leaving the job. */
#include "../stream/stream.h"
#include "recovery/recovery.h"

/* Returns how many rounds of collectives had ended. */
static uint32_t close_parts(struct berth_comm *comm, bool is_last)
{
	struct berth_window *window;
	uint32_t rounds;

	if (!is_inherited(comm))
		berth_ops_cancel(comm, NULL, "the communicator was closed");
	berth_groups_give_up(comm);
	free(comm->split);
	berth_newcomers_note_close(comm);
	berth_recovery_destroy(comm);
	rounds = berth_collectives_destroy(comm);
	while ((window = LIST_FIRST(&comm->windows)))
		(window->outlives_comm ? berth_window_detach : berth_window_leave)(window);
	berth_window_destroy(comm->new_window, false);
	berth_comm_close_messages(comm, is_last);
	return rounds;
}

static void finish_closing(struct berth_comm *comm, uint32_t rounds, bool announce)
{
	if (announce && !is_inherited(comm))
		berth_comm_announce_close(comm, rounds);
	berth_reclaim_leave_area(comm);
	berth_comm_destroy(comm);
}

void berth_comm_discard(struct berth_comm *comm, bool announce)
{
	finish_closing(comm, close_parts(comm, false), announce);
}

static void destroy_worker(struct worker *worker, bool inherited)
{
	berth_origin_destroy(worker->origin, inherited);
	berth_reclaim_close(worker);
	berth_windows_stop_watching_holders(worker);
	free(worker->streams);
	berth_worker_destroy(worker, inherited);
}

/* A fork() in the middle of another thread's call has left the lists half changed. */
static void close_inherited(struct berth_comm *comm)
{
	struct worker *worker = comm->worker;

	if (berth_lock_was_held(&worker->job.lock))
		return;
	berth_comm_discard(comm, false);
	if (!--worker->open_comms)
		destroy_worker(worker, true);
}

/* Leaving the job tells the peers all that they need to know about its first communicator. */
static void leave_job(struct berth_comm *comm)
{
	struct worker *worker = comm->worker;
	uint32_t rounds;

	berth_progress_thread_stop(worker);
	berth_streams_halt(worker->streams);
	worker_lock(worker);
	rounds = close_parts(comm, true);
	finish_closing(comm, rounds, comm->context);
	worker_unlock(worker);
	berth_job_drain(&worker->job, rounds);
	destroy_worker(worker, false);
}

void berth_comm_leave(struct berth_comm *comm)
{
	struct worker *worker = comm->worker;

	if (is_inherited(comm)) {
		close_inherited(comm);
		return;
	}
	worker_lock(worker);
	if (--worker->open_comms) {
		berth_comm_discard(comm, true);
		berth_skip_stale_messages(worker);
		berth_reclaim_areas(worker);
		worker_leave(worker, -ECANCELED);
		return;
	}
	worker_unlock(worker);
	leave_job(comm);
}
