// SPDX-License-Identifier: MIT
/* The calls of ../internal.h, for the rest of the library. */
#include "../internal.h"
#include "../bootstrap/recovery/recovery.h"
#include "api.h"

int berth_comm_check(const struct berth_comm *comm)
{
	return check_handle(comm);
}

struct guarded_poll {
	struct rank_device *device;
	void (*before_poll)(void *arg);
	poll_fn poll_once;
	void *arg;
};

static void run_before_poll(void *arg)
{
	const struct guarded_poll *poll = arg;

	poll->before_poll(poll->arg);
}

/* The poll may read a signal, and the puts before that signal must have reached the GPU. */
static int poll_after_puts(void *arg)
{
	const struct guarded_poll *poll = arg;

	return berth_put_queue_poll_if_idle(poll->device, poll->poll_once, poll->arg);
}

int berth_comm_wait_for(struct berth_comm *comm, int64_t timeout_ns, void (*before_poll)(void *arg),
			poll_fn poll_once, void *arg, bool (*is_awaited)(const void *arg, int rank))
{
	struct guarded_poll guarded = { comm->worker->job.device, before_poll, poll_once, arg };
	struct tracked_call *call;
	int ret;

	worker_lock(comm->worker);
	call = begin_tracked_call(
		comm, describe_operation(comm, OPERATION_SCHEDULE_WAIT, BERTH_ANY_PEER, 0));
	call->is_quiet = true;
	call->is_awaited = is_awaited;
	call->owner = arg;
	if (guarded.device && berth_comm_has_device_part(comm)) {
		before_poll = before_poll ? run_before_poll : NULL;
		poll_once = poll_after_puts;
		arg = &guarded;
	}
	ret = unlikely(before_poll) ? berth_comm_wait_slowly(comm, EVENT_SIGNAL, timeout_ns,
							     before_poll, poll_once, arg)
				    : comm_wait(comm, EVENT_SIGNAL, timeout_ns, poll_once, arg);
	return worker_leave(comm->worker, end_tracked_call(comm, ret));
}

void berth_comm_wake(struct berth_comm *comm)
{
	doorbell_ring(endpoint_of(comm)->doorbell, EVENT_SIGNAL);
}

void berth_comm_watch(struct berth_comm *comm)
{
	worker_lock(comm->worker);
	berth_worker_watch(comm->worker);
	worker_unlock(comm->worker);
}

int berth_comm_peer_error(const struct berth_comm *comm, int peer)
{
	return load_acquire(&comm->members[peer].error);
}

int berth_comm_explain_peer(const struct berth_comm *comm, int peer)
{
	return berth_comm_explain_gone(comm, peer);
}

bool berth_comm_grow_has_begun(const struct berth_comm *comm)
{
	return load_relaxed(&comm->header->begun_grow) == agreement_number(comm);
}

const char *berth_window_signals(const struct berth_window *window)
{
	return (const char *)window_line(window, window->comm->rank, 0);
}

int berth_window_send_notice(struct berth_window *window, int peer, uint32_t index, uint64_t value)
{
	struct put put = {
		.index = index, .op = BERTH_SIGNAL_SET, .value = value, .flags = PUT_CONTROL
	};
	struct worker *worker = window->comm->worker;

	worker_lock(worker);
	return worker_leave(worker, berth_put_poll(window, peer, &put));
}

void berth_window_set_owner(struct berth_window *window, void (*closing)(void *owner), void *owner)
{
	window->closing = closing;
	window->owner = owner;
}
