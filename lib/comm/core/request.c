// SPDX-License-Identifier: MIT
/* A request's life: making it, waiting for it, and ending it. */
#include "comm.h"

struct berth_request *berth_request_create(const struct berth_request *model)
{
	struct berth_comm *comm = model->comm;
	struct berth_request *request = LIST_FIRST(&comm->worker->spare_requests);

	if (request)
		LIST_REMOVE(request, in_comm);
	else
		request = malloc(sizeof(*request));
	if (!request) {
		berth_error_set("out of memory");
		return NULL;
	}
	*request = *model;
	LIST_INSERT_HEAD(&comm->requests, request, in_comm);
	return request;
}

void berth_request_free(struct berth_request *request)
{
	struct worker *worker = request->comm->worker;

	worker->uncollected -= request->is_users && request->ended;
	free(request->error_text);
	LIST_REMOVE(request, in_comm);
	LIST_INSERT_HEAD(&worker->spare_requests, request, in_comm);
}

static __hot_inline void dequeue(struct berth_request *request)
{
	if (request->queued && request->kind == REQUEST_SEND)
		berth_send_dequeue(request);
	else if (request->queued)
		berth_match_remove_receive(request);
}

static __hot_inline void record_end(const struct berth_request *request)
{
	struct berth_comm *comm = request->comm;
	struct pair_record *peer;

	if (request->started_at) {
		struct operation_record operation = berth_activity_describe_request(request, true);

		berth_activity_end_async(comm->worker, &operation, request->result);
	}
	if (unlikely(request->result) || request->kind > REQUEST_ACQUIRE)
		return;
	peer = comm->members[request->peer].pair->record;
	if (request->kind == REQUEST_SEND)
		count_send(peer, request->tag, request->message.bytes);
	else
		count_receive(peer, request->tag, request->message.bytes);
}

void berth_request_end(struct berth_request *request, int result)
{
	struct worker *worker = request->comm->worker;

	dequeue(request);
	request->ended = true;
	request->result = result;
	record_end(request);
	/* The thread that collects it may be another one. */
	if (unlikely(result) && !request->error_text)
		request->error_text = strdup(berth_last_error());
	if (request->is_users) {
		request->order = worker->requests_posted++;
		worker->uncollected++;
		bell_ring(&worker->job.endpoint.doorbell->fd, EVENT_LOCAL);
	}
	wake_waiters(worker);
}

int berth_request_result(struct berth_request *request)
{
	if (unlikely(request->result)) {
		berth_error_set("%s", request->error_text ?: strerror(-request->result));
		free(request->error_text);
		request->error_text = NULL;
	}
	return request->result;
}

void berth_request_withdraw(struct berth_request *request)
{
	if (request->queued && request->kind == REQUEST_SEND && request->message.done) {
		struct link *link = link_to(request->comm, request->peer);

		link->transport->give_up(link, &request->message, -ECANCELED);
	} else if (request->bound_to && berth_receive_give_back(request)) {
		berth_receive_abandon(request);
	}
	dequeue(request);
	if (request->started_at)
		berth_activity_forget_async(request->comm->worker, request->started_at);
}

/* A message that an earlier receive gave back is completed in private memory. */
static __hot_inline size_t bytes_done(const struct berth_request *request, const struct pair *pair)
{
	if (pair && unlikely(pair->partial) && request->kind != REQUEST_SEND &&
	    berth_match_find_receive(pair, pair->partial->message.envelope) == request)
		return pair->partial->message.done;
	return request->message.done;
}

static __hot_inline int poll_request(void *arg)
{
	struct berth_request *request = arg;
	struct berth_comm *comm = request->comm;
	struct pair *pair;
	size_t done;
	bool moved;

	if (request->ended)
		return 0;
	if (unlikely(request->kind == REQUEST_OTHER)) {
		int ret = request->hooks->poll ? request->hooks->poll(request) : POLL_AGAIN;

		return request->ended ? 0 : ret;
	}
	pair = request->wanted_peer == BERTH_ANY_PEER ? NULL
						      : comm->members[request->wanted_peer].pair;
	done = bytes_done(request, pair);
	if (!pair)
		moved = berth_progress_as_caller(comm->worker);
	else if (request->kind == REQUEST_SEND)
		moved = berth_sends_advance(pair);
	else
		moved = berth_receives_advance(pair);
	if (request->ended)
		return 0;
	if (!moved)
		return POLL_AGAIN;
	return bytes_done(request, pair) > done ? POLL_PROGRESSED : POLL_BUSY;
}

int berth_request_poll(struct berth_request *request)
{
	return poll_request(request);
}

int berth_request_await(struct berth_request *request, int64_t timeout_ns)
{
	if (unlikely(request->comm->worker->unexpected_bytes) && timeout_ns)
		berth_receive_unthrottle(request);
	return comm_wait(request->comm, 0, timeout_ns, poll_request, request);
}

int berth_request_explain(const struct berth_request *request, int ret)
{
	if (request->kind == REQUEST_OTHER)
		return request->hooks->explain(request, ret);
	if (request->kind == REQUEST_SEND)
		return berth_wait_explain(ret, "rank %d to make room for %zu bytes", request->peer,
					  request->message.bytes);
	if (request->wanted_peer == BERTH_ANY_PEER)
		berth_wait_explain(ret, "a message from any rank");
	else
		berth_wait_explain(ret, "a message from rank %d", request->wanted_peer);
	if (wait_was_cut(ret) && request->wanted_tag > 0)
		berth_error_append(" with tag %d", request->wanted_tag);
	return ret;
}
