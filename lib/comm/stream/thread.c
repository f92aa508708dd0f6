// SPDX-License-Identifier: MIT
/* The thread that advances a worker's operations on streams. It never calls the driver. */
#include <sched.h>
#include <stdio.h>
#include <sys/prctl.h>

#include "stream.h"

/*
 * A stream's write to memory wakes no thread, so this thread polls while there are ops. It spins at
 * first, and then sleeps between polls for a fraction of the time that it has been idle.
 */
#define SPIN_NS BERTH_MSEC
#define SLEEP_DIVISOR 8
#define MIN_SLEEP_NS 20000
#define MAX_SLEEP_NS BERTH_MSEC
#define TIMER_SLACK_NS 1000

/*
 * A user's thread may share this thread's CPU, and spin in the driver until a semaphore is raised.
 * A yield then costs a whole time slice, whereas a thread that wakes from sleep preempts it.
 */
#define SLOW_YIELD_NS (BERTH_MSEC / 2)
#define NO_YIELD_NS (100 * BERTH_MSEC)

#define OP_EVENTS (EVENT_MESSAGE | EVENT_SPACE | EVENT_SIGNAL | EVENT_EVEN_ROUND | EVENT_ODD_ROUND)

static bool advance(struct streams *streams)
{
	int ret = berth_put_queue_advance(streams->device);
	bool moved = ret == POLL_PROGRESSED;

	if (ret < 0)
		berth_device_fail(streams->device, ret);
	moved |= berth_staged_puts_serve(streams->worker);
	for (struct op *op = TAILQ_FIRST(&streams->ops), *next; op; op = next) {
		next = TAILQ_NEXT(op, in_streams);
		moved |= berth_op_advance(op);
	}
	if (moved)
		wake_waiters(streams->worker);
	if (moved && berth_blocks_are_overdue())
		berth_submit_wake(streams);
	return moved;
}

static bool is_polling(const struct streams *streams)
{
	return !TAILQ_EMPTY(&streams->ops) ||
	       (put_queue_is_busy(&streams->device->puts) && !streams->device->fatal);
}

/*
 * The streams of a GPU that has faulted never advance again. Only a waiting user thread needs to
 * find that out.
 */
static void check_health(struct streams *streams)
{
	struct rank_device *device = streams->device;
	int64_t now;

	if (!streams->queued || device->fatal)
		return;
	now = berth_now_ns();
	if (now - streams->checked_at < WATCH_TICK_NS)
		return;
	streams->checked_at = now;
	streams->must_check_health = true;
	berth_submit_wake(streams);
}

static bool advance_for_waiter(struct worker *worker)
{
	check_health(worker->streams);
	return advance(worker->streams);
}

/* An idle thread does not listen for messages, or each one would cost its sender a system call. */
static uint32_t events_wanted(const struct streams *streams)
{
	const struct op *op;

	TAILQ_FOREACH(op, &streams->ops, in_streams)
		if (!op->captured || op_has_arrived(op))
			return EVENT_DEVICE | OP_EVENTS;
	return EVENT_DEVICE;
}

static int64_t choose_spin(const struct waiter *waiter)
{
	if (waiter->crowding == CROWDING_QUOTA)
		return 0;
	return waiter->adaptive ? SPIN_NS : waiter->spin_ns;
}

static void *serve(void *arg)
{
	struct streams *streams = arg;
	struct worker *worker = streams->worker;
	struct doorbell *doorbell = worker->job.endpoint.doorbell;
	int64_t spin_ns = streams->spin_ns, moved_at = 0;
	int64_t no_yield_until = 0;

	prctl(PR_SET_TIMERSLACK, TIMER_SLACK_NS);
	for (;;) {
		int64_t now = berth_now_ns(), sleep_ns = (now - moved_at) / SLEEP_DIVISOR;
		bool spinning, moved, polling;
		uint32_t word = 0;

		berth_lock_take_mutex(&worker->job.lock, false);
		spinning = is_polling(streams) && now - moved_at < spin_ns && now >= no_yield_until;
		if (!spinning)
			word = bell_listen(&doorbell->thread, events_wanted(streams));
		if (streams->halted)
			break;
		if (now - streams->watched_at >= WATCH_TICK_NS) {
			streams->watched_at = now;
			berth_worker_watch(worker);
		}
		moved = streams->queued && worker->pending && berth_progress(worker);
		moved |= advance(streams);
		polling = is_polling(streams);
		/*
		 * Requests that are still pending after the last op are left to the progress
		 * thread.
		 */
		if (!streams->queued && worker->pending)
			berth_progress_thread_wake(worker);
		worker_unlock(worker);
		/*
		 * This thread does not read the sockets, so it hands them to the transport's
		 * thread.
		 */
		if (moved || (polling && !spinning))
			job_stop_polling(&worker->job);

		if (moved) {
			/*
			 * A user's thread may be asleep, waiting for the progress that was just
			 * made.
			 */
			full_barrier();
			doorbell_ring(doorbell, OP_EVENTS);
			moved_at = now;
		} else if (spinning) {
			now = berth_now_ns();
			sched_yield();
			if (berth_now_ns() - now > SLOW_YIELD_NS)
				no_yield_until = now + NO_YIELD_NS;
		} else if (!polling) {
			berth_futex_wait(&doorbell->thread.word, word, BERTH_FOREVER);
			moved_at = berth_now_ns();
		} else {
			berth_futex_wait(
				&doorbell->thread.word, word,
				(int64_t)min_size(max_size(sleep_ns, MIN_SLEEP_NS), MAX_SLEEP_NS));
		}
	}
	worker_unlock(worker);
	return NULL;
}

int berth_streams_start(struct worker *worker)
{
	struct streams *streams = calloc(1, sizeof(*streams));
	int ret;

	if (!streams)
		return fail_no_memory();
	streams->worker = worker;
	streams->device = worker->job.device;
	streams->spin_ns = choose_spin(&worker->job.endpoint.waiter);
	TAILQ_INIT(&streams->ops);
	worker->streams = streams;
	worker->advance_streams = advance_for_waiter;
	ret = berth_thread_start(&streams->thread, "berth-device", serve, streams);
	streams->serving = !ret;
	return ret ?: berth_submit_start(streams);
}

void berth_streams_halt(struct streams *streams)
{
	if (!streams || !streams->serving)
		return;
	worker_lock(streams->worker);
	streams->halted = true;
	worker_unlock(streams->worker);
	wake_device(&streams->worker->job, streams->worker->job.rank);
	pthread_join(streams->thread, NULL);
	streams->serving = false;
	/* The submit thread may be blocked in the driver until the streams are released. */
	worker_lock(streams->worker);
	berth_ops_halt(streams);
	worker_unlock(streams->worker);
	berth_submit_stop(streams);
}

static int poll_for_end(void *arg)
{
	const struct berth_comm *comm = arg;

	return comm->stream_ops ? POLL_AGAIN : 0;
}

static int explain_wait(const struct berth_comm *comm, int ret)
{
	ret = berth_wait_explain(ret, "%d operation%s on streams to end", comm->stream_ops,
				 comm->stream_ops == 1 ? "" : "s");
	if (ret == -ETIMEDOUT && comm->worker->job.device->shares_queues)
		berth_error_append(
			"; another rank of this process uses the same GPU, and their streams may block each other");
	return ret;
}

int berth_streams_synchronize(struct berth_comm *comm, int64_t timeout_ns)
{
	int ret = comm_wait(comm, 0, timeout_ns, poll_for_end, comm);

	if (ret && !(ret == -ECANCELED && comm->stream_error))
		return explain_wait(comm, ret);
	ret = comm->stream_error;
	comm->stream_error = 0;
	return ret ? fail(ret, "%s", comm->stream_error_text ?: strerror(-ret)) : 0;
}
