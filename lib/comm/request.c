// SPDX-License-Identifier: MIT
/* Requests: the sends and receives that are in progress, and moving them along. */
#include "internal.h"

static struct request_queue *queue_of(struct berth_request *request)
{
	struct berth_comm *comm = request->comm;

	return request->sending ? &comm->links[request->wanted].sends : &comm->receives;
}

static void count(struct berth_request *request, int change)
{
	struct berth_comm *comm = request->comm;

	request->queued = change > 0;
	comm->pending += change;
	if (request->wanted == BERTH_ANY_PEER)
		comm->posted_any += change;
	else if (!request->sending)
		comm->links[request->wanted].posted += change;
}

void berth_request_enqueue(struct berth_request *request)
{
	struct request_queue *queue = queue_of(request);

	TAILQ_INSERT_TAIL(queue, request, in_queue);
	count(request, 1);
}

static void dequeue(struct berth_request *request)
{
	TAILQ_REMOVE(queue_of(request), request, in_queue);
	count(request, -1);
}

void berth_request_end(struct berth_request *request, int result)
{
	dequeue(request);
	request->ended = true;
	request->result = result;
	request->comm->uncollected++;
	/* Other failures may overwrite the thread's sentence before this one is collected. */
	if (result)
		request->sentence = strdup(berth_last_error());
}

static int collect(struct berth_request *request)
{
	request->comm->uncollected--;
	if (unlikely(request->result)) {
		berth_error_set("%s",
				request->sentence ? request->sentence : strerror(-request->result));
		free(request->sentence);
		request->sentence = NULL;
	}
	return request->result;
}

static void take_back(struct berth_request *request)
{
	if (request->sending && request->done) {
		struct link *link = &request->comm->links[request->wanted];

		link->transport->withdraw(link);
	} else if (request->bound) {
		berth_receive_give_back(request);
	}
	if (request->queued)
		dequeue(request);
}

int berth_progress(struct berth_comm *comm)
{
	int peer = comm->next_turn;
	bool moved = false;

	for (int i = 0; i < comm->ranks && comm->pending; i++) {
		struct link *link = &comm->links[peer];

		if (!TAILQ_EMPTY(&link->sends))
			moved |= berth_sends_advance(link);
		if (link->posted || comm->posted_any)
			moved |= berth_receives_advance(link);
		peer = peer + 1 < comm->ranks ? peer + 1 : 0;
	}
	if (unlikely(comm->gone) && comm->posted_any && !moved)
		berth_receives_check_deserted(comm);
	return moved ? LOOK_MOVED : LOOK_IDLE;
}

static __hot_inline int look_at_request(void *arg)
{
	const struct berth_request *request = arg;
	int ret = request->ended ? 0 : berth_progress(request->comm);

	return request->ended ? 0 : ret;
}

int berth_request_explain(const struct berth_request *request, int ret)
{
	if (request->sending)
		return berth_wait_explain(ret, "rank %d to make room for %zu bytes",
					  request->wanted, request->total);
	if (request->wanted == BERTH_ANY_PEER)
		return berth_wait_explain(ret, "a message from any rank");
	return berth_wait_explain(ret, "a message from rank %d", request->wanted);
}

static int await(struct berth_request *request, int64_t timeout_ns)
{
	int ret = comm_wait(request->comm, 0, timeout_ns, look_at_request, request);

	return ret ? berth_request_explain(request, ret) : collect(request);
}

int berth_request_finish(struct berth_request *request, int64_t timeout_ns)
{
	int ret;

	request->blocking = true;
	berth_request_enqueue(request);
	ret = await(request, timeout_ns);
	if (!request->ended)
		take_back(request);
	return ret;
}

int berth_request_start(const struct berth_request *model, struct berth_request **out)
{
	struct berth_comm *comm = model->comm;
	struct berth_request *request = LIST_FIRST(&comm->spare_requests);

	if (request)
		LIST_REMOVE(request, in_comm);
	else
		request = malloc(sizeof(*request));
	if (!request)
		return fail_no_memory();
	*request = *model;
	LIST_INSERT_HEAD(&comm->requests, request, in_comm);
	berth_request_enqueue(request);
	*out = request;
	return 0;
}

static void retire(struct berth_request **handle)
{
	struct berth_request *request = *handle;

	LIST_REMOVE(request, in_comm);
	LIST_INSERT_HEAD(&request->comm->spare_requests, request, in_comm);
	*handle = NULL;
}

static int check_request(struct berth_request *const *handle)
{
	if (!handle || !*handle)
		return fail(-EINVAL, "the request is NULL; has it ended already?");
	return check_handle((*handle)->comm);
}

int berth_request_wait(struct berth_request **handle, struct berth_status *status,
		       int64_t timeout_ns)
{
	int ret = check_request(handle);
	struct berth_comm *comm = ret ? NULL : (*handle)->comm;
	guard_comm(comm);

	if (!ret)
		ret = check_status(status);
	if (ret)
		return ret;
	ret = await(*handle, timeout_ns);
	write_status(status, (*handle)->peer, (*handle)->total);
	if ((*handle)->ended)
		retire(handle);
	return ret;
}

int berth_request_cancel(struct berth_request **handle)
{
	int ret = check_request(handle);
	struct berth_comm *comm = ret ? NULL : (*handle)->comm;
	guard_comm(comm);

	if (ret)
		return ret;
	if ((*handle)->op && !(*handle)->queued)
		return fail(-EBUSY, "a request on a stream cannot be cancelled");
	if ((*handle)->ended)
		return fail(-EALREADY,
			    "the request has ended; collect it with berth_request_wait()");
	take_back(*handle);
	retire(handle);
	return 0;
}

static void free_requests(struct berth_request *request)
{
	for (struct berth_request *next; request; request = next) {
		next = LIST_NEXT(request, in_comm);
		free(request->sentence);
		free(request);
	}
}

void berth_requests_close(struct berth_comm *comm)
{
	free_requests(LIST_FIRST(&comm->requests));
	free_requests(LIST_FIRST(&comm->spare_requests));
}
