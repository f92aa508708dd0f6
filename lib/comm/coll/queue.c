// SPDX-License-Identifier: MIT
/*
 * A communicator runs one collective at a time, in the order of the calls.
 *
 * Progress runs those that have a request. A blocking call is run by its caller alone, so nothing
 * touches its buffers while it is suspended after a timeout. A call with bad arguments returns at
 * once, and leaves a refusal in its place, which takes one round and fails the other ranks' call.
 */
#include <stdio.h>

#include "hosts/hosts.h"

struct collective_request {
	struct queued_call queued;
	struct call call;
	struct part parts[];
};

/* Across hosts, a rank may have finished and closed while others still depend on this one. */
static bool has_open_refusal(const struct collective *collective)
{
	return collective->is_refusing && !collective->broken &&
	       (collective->across || !collective->comm->gone);
}

/* Other ranks depend on this rank's part in an agreement, even if its own call is suspended. */
static bool has_suspended_agreement(const struct collective *collective)
{
	return collective->across && collective->blocking.is_suspended &&
	       TAILQ_FIRST(&collective->queue) == &collective->blocking.queued &&
	       berth_hosts_has_background_work(collective->comm);
}

static void update_task(struct collective *collective)
{
	berth_task_set_active(collective->comm->worker, &collective->task,
			      collective->background_work || has_open_refusal(collective) ||
				      has_suspended_agreement(collective));
}

/* Returns a poll result. A refusal cannot fail: if a rank is gone, the next call says so. */
static __cold int run_refusals(struct collective *collective, uint32_t *count)
{
	while (has_open_refusal(collective) || *count) {
		if (!has_open_refusal(collective)) {
			--*count;
			collective->background_work--;
		}
		if ((collective->across ? berth_hosts_refuse
					: berth_round_refuse)(collective->comm) > 0)
			return POLL_AGAIN;
		wake_waiters(collective->comm->worker);
	}
	return 0;
}

static __hot_inline int poll_first(struct collective *collective, struct queued_call *queued)
{
	if (!collective->algorithm && unlikely(queued->refusals || collective->is_refusing) &&
	    run_refusals(collective, &queued->refusals))
		return POLL_AGAIN;
	if (collective->across)
		return berth_hosts_advance(collective->comm, queued->call);
	return berth_round_advance(collective->comm, queued->call);
}

/* An all-reduce of a whole job on one host is the same for all pairs, and takes one addition. */
static __hot_inline void count_call(struct collective *collective, const struct call *call,
				    size_t bytes)
{
	const struct berth_comm *comm = collective->comm;
	struct record_header *header = &comm->worker->activity.record->header;

	collective->sequence++;
	header->moved_bytes += bytes;
	if (likely(call->kind == CALL_ALLREDUCE && collective->neighbours == header->ranks))
		header->bytes_with_each_peer += bytes;
	else if (bytes)
		berth_collective_count_traffic(comm, call);
}

static __hot_inline void enqueue(struct collective *collective, struct queued_call *queued,
				 const struct call *call)
{
	queued->operation = describe_next_call(collective->comm, call);
	if (queued != &collective->blocking.queued)
		queued->operation.flags = BERTH_OPERATION_IS_ASYNC;
	/* A short blocking call gets its start after its first poll, when it is waiting anyway. */
	if (queued->operation.flags || queued->operation.bytes >= TIMED_BYTES ||
	    !TAILQ_EMPTY(&collective->queue))
		queued->operation.start = read_ticks();
	count_call(collective, call, queued->operation.bytes);
	queued->refusals = collective->refusals;
	collective->refusals = 0;
	TAILQ_INSERT_TAIL(&collective->queue, queued, in_queue);
}

static __hot_inline void dequeue(struct collective *collective, struct queued_call *queued)
{
	struct queued_call *next = TAILQ_NEXT(queued, in_queue);

	*(next ? &next->refusals : &collective->refusals) += queued->refusals;
	TAILQ_REMOVE(&collective->queue, queued, in_queue);
	collective->fence_is_stale = true;
	if (unlikely(next)) {
		wake_waiters(collective->comm->worker);
		bell_ring(&endpoint_of(collective->comm)->doorbell->fd, EVENT_LOCAL);
	}
}

static void end_request(struct collective *collective, struct queued_call *queued, int result)
{
	dequeue(collective, queued);
	berth_activity_end_async(collective->comm->worker, &queued->operation, result);
	collective->background_work--;
	berth_request_end(queued->request, result);
	free(container_of(queued, struct collective_request, queued));
}

static bool advance(struct task *task)
{
	struct collective *collective = container_of(task, struct collective, task);
	uint32_t round = collective->round;
	struct queued_call *first;
	bool moved = false;

	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): TAILQ_REMOVE() has changed the head. */
	while ((first = TAILQ_FIRST(&collective->queue)) && first->request) {
		int ret = poll_first(collective, first);

		if (ret == POLL_AGAIN)
			break;
		if (ret <= 0)
			end_request(collective, first, ret);
		moved = true;
	}
	if (!collective->algorithm && !(first && first->request))
		run_refusals(collective, first ? &first->refusals : &collective->refusals);
	if (has_suspended_agreement(collective))
		moved |= berth_hosts_work_in_background(collective->comm);
	update_task(collective);
	return moved || collective->round != round;
}

void berth_queue_init(struct collective *collective)
{
	TAILQ_INIT(&collective->queue);
	collective->task.advance = advance;
	collective->comm->worker->activity.describe_collective = berth_collective_describe_first;
}

/* The requests themselves are freed with the communicator. */
void berth_queue_close(struct collective *collective)
{
	for (struct queued_call *queued = TAILQ_FIRST(&collective->queue), *next; queued;
	     queued = next) {
		next = TAILQ_NEXT(queued, in_queue);
		if (queued->request)
			free(container_of(queued, struct collective_request, queued));
	}
	TAILQ_INIT(&collective->queue);
	berth_activity_forget_async(collective->comm->worker, 0);
	berth_task_set_active(collective->comm->worker, &collective->task, false);
}

static __cold int explain_suspended(const struct collective *collective)
{
	const struct call *call = &collective->blocking.call;
	char what[CALL_TEXT_BYTES];

	return fail(
		-EBUSY,
		"%s is still in progress; repeat that call with the same arguments to finish it",
		berth_call_describe(signature_of(call), call->count, what));
}

int berth_collective_refuse(struct berth_comm *comm, int error)
{
	struct collective *collective = comm->collective;

	if (collective->blocking.is_suspended)
		return explain_suspended(collective);
	if (comm->gone)
		return berth_round_explain_gone(comm);
	collective->sequence++;
	collective->refusals++;
	collective->background_work++;
	if (TAILQ_EMPTY(&collective->queue)) {
		char text[1024];

		snprintf(text, sizeof(text), "%s", berth_last_error());
		run_refusals(collective, &collective->refusals);
		berth_error_set("%s", text);
	}
	update_task(collective);
	return error;
}

int berth_collective_enqueue(struct berth_comm *comm, struct queued_call *queued,
			     const struct call *call)
{
	if (comm->collective->blocking.is_suspended)
		return explain_suspended(comm->collective);
	enqueue(comm->collective, queued, call);
	return 0;
}

bool berth_collective_is_next(const struct berth_comm *comm, const struct queued_call *queued)
{
	return TAILQ_FIRST(&comm->collective->queue) == queued;
}

int berth_collective_poll(struct berth_comm *comm, struct queued_call *queued)
{
	return berth_collective_is_next(comm, queued) ? poll_first(comm->collective, queued)
						      : POLL_AGAIN;
}

void berth_collective_dequeue(struct berth_comm *comm, struct queued_call *queued, int result)
{
	struct collective *collective = comm->collective;

	if (berth_collective_is_next(comm, queued) && collective->algorithm) {
		collective->broken = result;
		collective->algorithm = NULL;
		if (collective->across)
			berth_step_cancel(comm);
	}
	dequeue(collective, queued);
	berth_activity_end_async(comm->worker, &queued->operation, result);
	update_task(collective);
}

static __cold int explain_wait(const struct collective *collective, int ret)
{
	const struct queued_call *first = TAILQ_FIRST(&collective->queue);

	if (first && !first->request && first != &collective->blocking.queued)
		return berth_wait_explain(ret, "the collectives on streams to end");
	if (collective->across)
		return berth_hosts_explain_wait(collective->comm, ret);
	return berth_round_explain_wait(collective->comm, ret);
}

static int explain_request(const struct berth_request *request, int ret)
{
	return explain_wait(request->comm->collective, ret);
}

/* The queue advances as a whole, so any round of it is progress for each of its requests. */
static int poll_request(struct berth_request *request)
{
	return advance(&request->comm->collective->task) ? POLL_PROGRESSED : POLL_AGAIN;
}

static const struct request_hooks hooks = { .poll = poll_request, .explain = explain_request };

int berth_collective_start(struct berth_comm *comm, const struct call *call,
			   struct berth_request **out)
{
	struct berth_request model = { .comm = comm,
				       .kind = REQUEST_OTHER,
				       .peer = BERTH_ANY_PEER,
				       .is_users = true,
				       .hooks = &hooks };
	struct collective *collective = comm->collective;
	struct collective_request *request;

	if (collective->blocking.is_suspended)
		return explain_suspended(collective);
	request = malloc(sizeof(*request) + call_parts_bytes(comm, call));
	if (!request)
		return berth_collective_refuse(comm, fail_no_memory());
	request->queued.request = berth_request_create(&model);
	if (!request->queued.request) {
		free(request);
		return berth_collective_refuse(comm, -ENOMEM);
	}
	berth_call_copy(comm, &request->call, call, request->parts);
	request->queued.call = &request->call;
	enqueue(collective, &request->queued, call);
	request->queued.request->collective_kind = request->queued.operation.kind;
	request->queued.request->sequence = request->queued.operation.sequence;
	request->queued.request->capacity = request->queued.operation.bytes;
	collective->background_work++;
	update_task(collective);
	*out = request->queued.request;
	return 0;
}

static int poll_for_turn(void *arg)
{
	const struct collective *collective = arg;

	return collective->blocking.has_caller ? POLL_AGAIN : 0;
}

int berth_collective_enter(struct berth_comm *comm, int64_t *timeout_ns)
{
	struct collective *collective = comm->collective;

	if (unlikely(collective->blocking.has_caller)) {
		int ret = wait_within(timeout_ns,
				      comm_wait(comm, 0, *timeout_ns, poll_for_turn, collective));

		if (ret)
			return berth_wait_explain(ret, "another thread's collective to end");
	}
	collective->blocking.has_caller = true;
	return 0;
}

static bool has_begun(const struct collective *collective)
{
	return collective->algorithm &&
	       TAILQ_FIRST(&collective->queue) == &collective->blocking.queued;
}

static __cold void suspend(struct collective *collective)
{
	struct blocking_call *blocking = &collective->blocking;

	if (has_begun(collective) && collective->algorithm->is_direct)
		berth_direct_suspend(collective->comm);
	if (has_begun(collective) && collective->across)
		berth_hosts_suspend(collective->comm);
	if (has_begun(collective))
		blocking->checksums = berth_call_checksums(collective->comm);
	blocking->is_suspended = true;
	blocking->call = *blocking->queued.call;
	blocking->call.sends = blocking->call.recvs = NULL;
	blocking->queued.call = &blocking->call;
	if (has_begun(collective))
		collective->call = &blocking->call;
}

static __cold int resume(struct collective *collective, const struct call *call)
{
	struct blocking_call *blocking = &collective->blocking;
	const struct call *old = &blocking->call;

	if (signature_of(call) != signature_of(old) || call->count != old->count ||
	    call->send != old->send || call->recv != old->recv || call->detail != old->detail)
		return explain_suspended(collective);
	blocking->is_suspended = false;
	if (has_begun(collective)) {
		struct checksums checksums;

		collective->call = call;
		checksums = berth_call_checksums(collective->comm);
		if (checksums.own != blocking->checksums.own)
			collective->signature |= SIGNATURE_CHANGED;
		if (collective->algorithm->is_direct)
			berth_direct_resume(collective->comm, &checksums);
	}
	return 0;
}

/* It gives 0 after each round, so that the next wait listens for the next round's event. */
static __hot_inline int poll_blocking(void *arg)
{
	struct collective *collective = arg;
	struct blocking_call *blocking = &collective->blocking;
	uint32_t round = collective->round;
	int ret;

	if (unlikely(TAILQ_FIRST(&collective->queue) != &blocking->queued)) {
		if (collective->background_work && advance(&collective->task))
			return 0;
		return TAILQ_FIRST(&collective->queue) == &blocking->queued ? 0 : POLL_AGAIN;
	}
	ret = poll_first(collective, &blocking->queued);
	if (!blocking->queued.operation.start)
		collective->comm->worker->activity.call.operation.start =
			blocking->queued.operation.start = read_ticks();
	blocking->has_ended = ret <= 0;
	return ret > 0 && collective->round != round ? 0 : ret;
}

static __hot_inline bool is_short(const struct call *call)
{
	return call->longest <= INLINE_BYTES && call->kind < CALL_ALLTOALL;
}

/* All rounds share one deadline. A call of one round is spared the clock. */
static __hot_inline int run_rounds(struct collective *collective, int64_t timeout_ns)
{
	bool has_one_round = is_short(collective->blocking.queued.call) &&
			     TAILQ_FIRST(&collective->queue) == &collective->blocking.queued &&
			     !collective->task.is_active && !collective->across;
	int64_t deadline = timeout_ns > 0 && !has_one_round ? berth_deadline(timeout_ns) : 0;
	int ret;

	collective->blocking.has_ended = false;
	while (!(ret = comm_wait(collective->comm, round_event(collective->round), timeout_ns,
				 poll_blocking, collective)) &&
	       !collective->blocking.has_ended)
		timeout_ns = deadline ? berth_time_left(deadline) ?: 1 : timeout_ns;
	return ret;
}

static __hot_inline int run(struct collective *collective, const struct call *call,
			    int64_t timeout_ns)
{
	struct blocking_call *blocking = &collective->blocking;
	int ret = 0;

	if (unlikely(blocking->is_suspended))
		ret = resume(collective, call);
	else
		enqueue(collective, &blocking->queued, call);
	if (unlikely(ret))
		return ret;
	blocking->queued.call = call;
	begin_tracked_call(collective->comm, blocking->queued.operation);
	ret = run_rounds(collective, timeout_ns);
	if (likely(blocking->has_ended)) {
		dequeue(collective, &blocking->queued);
		if (unlikely(blocking->is_counted))
			fetch_add(&collective->comm->header->suspended_calls, -1);
		blocking->is_counted = false;
	} else {
		explain_wait(collective, ret);
		suspend(collective);
	}
	if (unlikely(ret || collective->task.is_active))
		update_task(collective);
	return end_tracked_call(collective->comm, ret);
}

int berth_collective_run_entered(struct berth_comm *comm, const struct call *call, int refusal,
				 int64_t timeout_ns)
{
	int ret = unlikely(refusal) ? berth_collective_refuse(comm, refusal)
				    : run(comm->collective, call, timeout_ns);

	comm->collective->blocking.has_caller = false;
	wake_waiters(comm->worker);
	return ret ?: await_puts(comm);
}

static __hot_inline bool is_idle(const struct collective *collective)
{
	return TAILQ_EMPTY(&collective->queue) && !collective->blocking.has_caller &&
	       !collective->task.is_active && !collective->is_refusing;
}

static __hot_inline int end_eagerly(struct berth_comm *comm, const struct call *call, int result)
{
	struct operation_record *entry = next_in_history(&comm->worker->activity);

	count_call(comm->collective, call, entry->bytes);
	if (unlikely(result)) {
		entry->error = (int16_t)result;
		update_task(comm->collective);
	}
	end_quick_call(comm);
	return result;
}

/* A short call usually ends before the lock is released, and then needs no place in the queue. */
int berth_collective_run(struct berth_comm *comm, const struct call *call, int refusal,
			 int64_t timeout_ns)
{
	if (!refusal && is_short(call) && is_idle(comm->collective) &&
	    may_spin_with_lock(comm->worker, timeout_ns)) {
		int ret = berth_round_advance_eagerly(comm, call);

		if (likely(ret <= 0))
			return end_eagerly(comm, call, ret) ?: await_puts(comm);
	}
	return berth_collective_enter(comm, &timeout_ns)
		       ?: berth_collective_run_entered(comm, call, refusal, timeout_ns);
}

bool berth_collective_can_go_on(struct berth_comm *comm)
{
	struct collective *collective = comm->collective;

	if (!collective || !collective->blocking.is_suspended)
		return false;
	bell_listen(&endpoint_of(comm)->doorbell->fd, EVENT_EVEN_ROUND | EVENT_ODD_ROUND);
	return berth_collective_is_next(comm, &collective->blocking.queued) &&
	       (collective->across ? berth_hosts_is_ready(comm) : berth_round_is_ready(comm));
}

uint32_t berth_collective_rounds(const struct berth_comm *comm)
{
	return comm->collective->across ? comm->collective->across->calls : comm->collective->round;
}
