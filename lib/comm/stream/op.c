// SPDX-License-Identifier: MIT
/* The life cycle of an op: allocating it, queueing it on a stream, and releasing the stream. */
#include <stdio.h>

#include "stream.h"

/* What most ops take in the driver's queue. */
#define USUAL_ENTRIES 4
/* Beyond this size, staging memory grows only if waiting for other ops would not free any. */
#define STAGING_BUDGET (256 * MIB)
/* A peer's stream thread answers within milliseconds, unless its process is stopped. */
#define CLEAN_UP_NS (2 * BERTH_SEC)

#define QUEUING_PAUSE_NS 50000

/* The ops of this process that are in graphs. A replay queues their waits without telling berth. */
static int captured_ops;

struct room {
	struct op *op;
	size_t staging_bytes;
	bool may_wait;
};

/*
 * An op with a request may stay unfinished until the caller makes a later call, so no call waits
 * for its staging memory.
 */
static bool will_free_staging(const struct streams *streams)
{
	const struct op *op;

	TAILQ_FOREACH(op, &streams->ops, in_streams)
		if (op->staging.data && !op->captured && !op->request)
			return true;
	return false;
}

static int poll_for_room(void *arg)
{
	const struct room *room = arg;
	struct rank_device *device = room->op->device;
	const struct streams *streams = room->op->streams;
	bool may_grow = device->slab_bytes < STAGING_BUDGET || !room->may_wait ||
			!will_free_staging(streams);
	int ret = 0;

	if (device->fatal)
		return check_device(device);
	if (room->may_wait && streams->entries &&
	    streams->entries + room->op->entries > MAX_ENTRIES)
		return POLL_AGAIN;
	if (room->staging_bytes)
		ret = berth_staging_take(device, room->staging_bytes, may_grow, &room->op->staging);
	return ret == -ENOSPC && !may_grow ? POLL_AGAIN : ret;
}

static int await_room(struct room *room, int64_t timeout_ns)
{
	int ret = comm_wait(room->op->comm, 0, timeout_ns, poll_for_room, room);

	return berth_wait_explain(ret, "some of the %d operations on streams to end",
				  room->op->streams->queued);
}

int berth_op_await_room(struct op *op, int64_t timeout_ns)
{
	return await_room(&(struct room){ .op = op, .may_wait = true }, timeout_ns);
}

static int explain_request(const struct berth_request *request, int ret)
{
	(void)request;
	return berth_wait_explain(ret, "an operation on a stream to end");
}

static int add_request(struct op *op)
{
	static const struct request_hooks hooks = { .explain = explain_request };

	op->request = berth_request_create(&(struct berth_request){ .comm = op->comm,
								    .kind = REQUEST_OTHER,
								    .peer = BERTH_ANY_PEER,
								    .is_users = true,
								    .hooks = &hooks });
	return op->request ? 0 : -ENOMEM;
}

void *berth_op_create(struct berth_comm *comm, struct op_spec spec, int64_t timeout_ns, int *ret)
{
	struct streams *streams = comm->worker->streams;
	struct rank_device *device = streams->device;
	struct room room = {
		.op = calloc(1, spec.size),
		.staging_bytes = spec.staging_bytes,
		.may_wait = !spec.captured && !spec.has_request,
	};

	if (!room.op) {
		*ret = fail_no_memory();
		return NULL;
	}
	*room.op = (struct op){
		.type = spec.type,
		.streams = streams,
		.device = device,
		.comm = comm,
		.entries = room.may_wait ? USUAL_ENTRIES : 0,
		.captured = spec.captured,
		.has_waits = !spec.has_request,
		.sees_puts = spec.sees_puts,
		.delivers_puts = spec.sees_puts && !spec.has_request && device->has_kernels,
	};
	*ret = await_room(&room, timeout_ns);
	if (!*ret)
		*ret = without_lock(&device->job->lock,
				    berth_semaphore_take(device->gpu, &room.op->semaphore));
	if (!*ret && spec.has_request)
		*ret = add_request(room.op);
	if (!*ret)
		return room.op;
	berth_op_discard(room.op);
	return NULL;
}

static void drop_request(struct op *op)
{
	if (op->request)
		berth_request_free(op->request);
	op->request = NULL;
}

void berth_op_discard(struct op *op)
{
	drop_request(op);
	if (op->semaphore)
		berth_semaphore_give(op->semaphore);
	berth_staging_give(&op->staging);
	free(op);
}

static int mark(const struct op *op, struct gpu_stream *stream, uint32_t value)
{
	return op->device->gpu->ops->write_value(stream, semaphore_address(op->semaphore, reached),
						 value, 4);
}

static int wait_for_word(const struct op *op, struct gpu_stream *stream, char *word, uint32_t value)
{
	struct gpu *gpu = op->device->gpu;
	int ret;

	fetch_add(&gpu->waits_begun, 1);
	ret = gpu->ops->wait_value(stream, word, value, op->captured ? 8 : 4, GPU_WAIT_AT_LEAST);
	fetch_add(&gpu->waits_queued, 1);
	return ret;
}

/*
 * The values in a graph are fixed, so its last step resets the semaphore. The host has reset
 * @reached by then.
 */
int berth_op_queue_step(struct op *op, uint32_t step, struct gpu_stream *stream)
{
	bool is_last = step + 1 == op->steps;
	int ret = op->type->queue ? op->type->queue(op, step, stream) : 0;

	if (!ret && is_last && op->delivers_puts)
		ret = berth_put_queue_deliver(op->device, op->semaphore, stream);
	if (!ret && is_last && op->captured)
		return op->device->gpu->ops->write_value(
			stream, semaphore_address(op->semaphore, value), 0, 4);
	return ret ?: mark(op, stream, step + 2);
}

/*
 * From its wait until it has run, a step may hold the bounce buffer or the pending puts. In a
 * shared hardware queue, another thread's wait that needs them must not get in between.
 */
static int queue_wait_and_step(struct op *op, uint32_t step, struct gpu_stream *stream)
{
	bool is_exclusive = (op->type->uses_bounce && !op->request && !step) ||
			    (op->delivers_puts && step + 1 == op->steps);
	int ret;

	if (is_exclusive)
		pthread_mutex_lock(&op->streams->submit_lock);
	ret = wait_for_word(op, stream, semaphore_address(op->semaphore, value), step + 1);
	ret = ret ?: berth_op_queue_step(op, step, stream);
	if (is_exclusive)
		pthread_mutex_unlock(&op->streams->submit_lock);
	return ret;
}

int berth_op_queue_steps(struct op *op, uint32_t first, struct gpu_stream *stream)
{
	const struct semaphore *semaphore = op->semaphore;
	int ret = 0;

	/* A request's earlier marks are written by other streams. */
	if (op->request)
		ret = wait_for_word(op, stream, semaphore_address(semaphore, reached), first + 1);
	for (uint32_t step = first; !ret && step < op->steps; step++)
		ret = queue_wait_and_step(op, step, stream);
	return ret;
}

static int queue_on_callers_stream(struct op *op, struct gpu_stream *stream)
{
	struct gpu *gpu = op->device->gpu;
	struct gpu_entry entry;
	int ret;

	if (!op->request && op->steps)
		berth_submit_requests(gpu);
	ret = berth_gpu_enter(gpu, &entry);
	if (ret)
		return ret;
	if (op->first_copy.bytes)
		ret = gpu->ops->copy(op->first_copy.to, op->first_copy.from, op->first_copy.bytes,
				     stream);
	if (!ret && (op->steps || !op->captured))
		ret = mark(op, stream, 1);
	if (!ret && !op->request)
		ret = berth_op_queue_steps(op, 0, stream);
	berth_gpu_leave(gpu, &entry);
	return ret;
}

static void clean_up(struct op *op, bool at_once)
{
	if (op->needs_clean_up && op->type->clean_up(op, at_once))
		op->needs_clean_up = false;
}

bool berth_op_peer_is_late(struct op *op)
{
	op->clean_up_by = op->clean_up_by ?: berth_deadline(CLEAN_UP_NS);
	return !berth_time_left(op->clean_up_by);
}

static void end(struct op *op, int result, bool report)
{
	struct berth_comm *comm = op->comm;

	if (result && report && op->request) {
		op->request->result = result;
		op->request->error_text = strdup(berth_last_error());
	} else if (result && report && !comm->stream_error) {
		comm->stream_error = result;
		free(comm->stream_error_text);
		comm->stream_error_text = strdup(berth_last_error());
	}
	if (op->type->end)
		op->type->end(op, result);
	if (op_is_unqueued(op))
		fetch_add(&op->streams->unqueued, -1);
	/* The list of the graph's last replay must be gone before the kernel runs again. */
	if (op->captured && op->delivers_puts && result)
		berth_put_queue_forget(op->device, op->semaphore);
	if (op->captured) {
		store_relaxed(&op->semaphore->reached, 0);
		op->allowed = 0;
		op->puts_due = 0;
	} else {
		op->ended = true;
	}
	op->needs_clean_up = result && op->type->clean_up;
	if (op->needs_clean_up)
		clean_up(op, false);
	else
		berth_op_release(op);
}

/*
 * Ends an op that could not be queued in full. Part of it may be on the stream. If there is no way
 * to learn when that part has finished, the device fails permanently.
 */
static int give_up(struct op *op, struct gpu_stream *stream, int ret)
{
	struct rank_device *device = op->device;
	char error_text[sizeof(device->fatal_text)];

	snprintf(error_text, sizeof(error_text), "%s", berth_last_error());
	drop_request(op);
	if (!op->ended)
		end(op, ret, false);
	clean_up(op, true);
	store_relaxed(&op->semaphore->last, ALL_STEPS);
	if (!op->captured &&
	    without_lock(&device->job->lock,
			 gpu_call(device->gpu, write_value, stream,
				  semaphore_address(op->semaphore, reached), ALL_STEPS, 4)))
		berth_device_fail(device, ret);
	op->queuing = false;
	return fail(ret, "%s", error_text);
}

int berth_op_launch(struct op *op, struct gpu_stream *stream, struct berth_request **request)
{
	struct streams *streams = op->streams;
	struct rank_device *device = op->device;
	int ret;

	op->queuing = true;
	op->queued = op->has_waits ? op->steps : 0;
	store_relaxed(&op->semaphore->last, op->captured ? 0 : op->queued + 1);
	TAILQ_INSERT_TAIL(&streams->ops, op, in_streams);
	streams->queued += !op->captured;
	streams->entries += op->entries;
	op->comm->stream_ops += !op->captured;
	if (op_is_unqueued(op))
		fetch_add(&streams->unqueued, 1);
	if (op->captured && op->steps)
		fetch_add(&captured_ops, 1);

	worker_unlock(streams->worker);
	wake_device(device->job, device->job->rank);
	ret = queue_on_callers_stream(op, stream);
	worker_lock(streams->worker);

	if (ret)
		return give_up(op, stream, ret);
	op->queuing = false;
	if (request)
		*request = op->request;
	if (op_is_unqueued(op) && load_acquire(&captured_ops)) {
		worker_unlock(streams->worker);
		berth_submit_requests(device->gpu);
		worker_lock(streams->worker);
	}
	return 0;
}

uint32_t berth_op_run(struct op *op, uint32_t allowed)
{
	uint32_t reached = load_acquire(&op->semaphore->reached);

	if (allowed > op->allowed) {
		op->allowed = allowed;
		store_release(&op->semaphore->value, allowed);
	}
	if (op->queued < op->allowed && reached == op->queued + 1 && !op->is_due && !op->queuing) {
		op->is_due = true;
		berth_submit_wake(op->streams);
	}
	return min_size(reached ? reached - 1 : 0, op->steps);
}

static void retire(struct op *op)
{
	struct streams *streams = op->streams;
	bool is_past = !op->captured && semaphore_is_past(op->semaphore);

	clean_up(op, true);
	if (op->delivers_puts)
		berth_put_queue_forget(op->device, op->semaphore);
	if (op->type->destroy)
		op->type->destroy(op, is_past);
	TAILQ_REMOVE(&streams->ops, op, in_streams);
	streams->queued -= !op->captured;
	streams->entries -= op->entries;
	if (op->comm)
		op->comm->stream_ops -= !op->captured;
	if (op->request)
		berth_request_end(op->request, op->request->result);
	/* Staging memory that a stream may still use is not freed. */
	if (op->captured) {
		fetch_add(&captured_ops, op->steps ? -1 : 0);
		berth_semaphore_abandon(op->semaphore);
	} else if (is_past) {
		berth_semaphore_give(op->semaphore);
		berth_staging_give(&op->staging);
	} else {
		berth_semaphore_orphan(op->semaphore);
	}
	free(op);
}

bool berth_op_advance(struct op *op)
{
	struct rank_device *device = op->device;
	int ret = POLL_AGAIN;

	if (op->captured && !op_has_arrived(op))
		return false;
	if (!op->ended) {
		if (device->fatal)
			ret = check_device(device);
		else if (load_relaxed(&op->comm->stopped))
			ret = fail(-ECANCELED, "stopped while an operation was on a stream");
		else
			ret = op->type->advance(op);
		if (ret <= 0)
			end(op, ret, true);
	}
	clean_up(op, device->fatal);
	if (!op->ended || op->needs_clean_up || op->queuing ||
	    !(semaphore_is_past(op->semaphore) || device->fatal))
		return ret != POLL_AGAIN;
	retire(op);
	return true;
}

/* An op without steps is only a copy, which needs nothing more from the host. */
static void cancel(struct op *op, const char *why)
{
	if (op->comm && !op->ended && (!op->captured || op_has_arrived(op)))
		end(op,
		    op->steps ? fail(-ECANCELED, "%s while an operation was on a stream", why) : 0,
		    true);
}

static bool is_queuing(const struct streams *streams, const struct berth_comm *comm)
{
	const struct op *op;

	TAILQ_FOREACH(op, &streams->ops, in_streams)
		if (op->comm == comm && op->queuing)
			return true;
	return false;
}

/* A thread that is queueing a request's steps reads its communicator. */
static void end_all(struct streams *streams, struct berth_comm *comm, const char *why)
{
	struct op *op;

	TAILQ_FOREACH(op, &streams->ops, in_streams)
		if (op->comm == comm && !op->captured)
			cancel(op, why);
	while (is_queuing(streams, comm))
		(void)without_lock(&streams->worker->job.lock,
				   berth_pause(QUEUING_PAUSE_NS, INT64_MAX));
}

void berth_ops_cancel(struct berth_comm *comm, const struct berth_window *window, const char *why)
{
	struct streams *streams = comm->worker->streams;

	if (!streams)
		return;
	if (!window)
		end_all(streams, comm, why);
	for (struct op *op = TAILQ_FIRST(&streams->ops), *next; op; op = next) {
		next = TAILQ_NEXT(op, in_streams);
		if (window ? op->window != window : op->comm && op->comm != comm)
			continue;
		cancel(op, why);
		op->window = NULL;
		if (!window) {
			drop_request(op);
			op->comm = NULL;
		}
		/* Otherwise the stream thread frees the op, once its stream has finished it. */
		if (op->captured || streams->halted)
			retire(op);
	}
}

void berth_ops_halt(struct streams *streams)
{
	struct op *op;

	TAILQ_FOREACH(op, &streams->ops, in_streams) {
		cancel(op, "the communicator was closed");
		clean_up(op, true);
	}
}
