// SPDX-License-Identifier: MIT
/* The public calls that wait for requests. */
#include "api.h"

/* A thread can sleep on only one worker, so it checks the requests of the others this often. */
#define SLICE_NS BERTH_MSEC

static int check_request(struct berth_request *const *handle)
{
	if (!handle || !*handle)
		return fail(-EINVAL, "the request is NULL; has it ended already?");
	return check_handle((*handle)->comm);
}

/* Frees a request that has ended, and returns its result. It needs the worker's lock. */
static int collect(struct berth_request **handle, struct berth_status *status)
{
	int ret = berth_request_result(*handle);

	/* It is a collective, after which the peers' puts must be visible. */
	if (!ret && (*handle)->peer == BERTH_ANY_PEER)
		ret = await_puts((*handle)->comm);
	write_status(status, *handle);
	berth_request_free(*handle);
	*handle = NULL;
	return ret;
}

/* The request itself enters the history, so the wait for it does only if it lasts. */
static int await_request(struct berth_request *request, int64_t timeout_ns)
{
	struct berth_comm *comm = request->comm;
	struct operation_record operation;

	if (request->ended && !comm->worker->activity.expects_repeat)
		return 0;
	if (request->kind != REQUEST_OTHER)
		operation = berth_activity_describe_request(request, false);
	else if (request->collective_kind)
		operation = describe_operation(comm, request->collective_kind, BERTH_ANY_PEER,
					       request->capacity);
	else
		operation = describe_operation(comm, OPERATION_WAIT, BERTH_ANY_PEER, 0);
	operation.sequence = request->collective_kind ? request->sequence : operation.sequence;
	operation.start = 0;
	operation.flags = operation.kind == OPERATION_WAIT ? 0 : BERTH_OPERATION_IS_WAIT;
	begin_tracked_call(comm, operation)->is_quiet = true;
	return end_tracked_call(comm, berth_request_await(request, timeout_ns));
}

int berth_request_wait(struct berth_request **handle, struct berth_status *status,
		       int64_t timeout_ns)
{
	int ret = check_request(handle) ?: check_status(status);
	struct worker *worker;

	if (ret)
		return ret;
	worker = (*handle)->comm->worker;
	worker_lock(worker);
	ret = await_request(*handle, timeout_ns);
	if (!ret)
		return worker_leave(worker, collect(handle, status));
	write_status(status, *handle);
	return worker_leave(worker, berth_request_explain(*handle, ret));
}

int berth_request_test(struct berth_request **handle, struct berth_status *status)
{
	int ret = berth_request_wait(handle, status, 0);

	return ret == -ETIMEDOUT && *handle ? fail(-EINPROGRESS, "the request has not ended yet")
					    : ret;
}

int berth_request_cancel(struct berth_request **handle)
{
	int ret = check_request(handle);
	struct berth_request *request;
	struct worker *worker;

	if (ret)
		return ret;
	request = *handle;
	worker = request->comm->worker;
	worker_lock(worker);
	if (request->ended) {
		ret = fail(-EALREADY,
			   "the request has ended; collect it with berth_request_wait()");
	} else if (request->kind == REQUEST_OTHER) {
		ret = fail(-EBUSY, "a collective, or a request on a stream, cannot be cancelled");
	} else if (request->bound_to) {
		ret = berth_receive_give_back(request);
	}
	if (!ret) {
		berth_request_withdraw(request);
		berth_request_free(request);
		*handle = NULL;
	}
	return worker_leave(worker, ret);
}

struct request_set {
	struct berth_request **requests;
	size_t count;
	struct worker *worker; /* only its requests are polled */
	size_t found;
};

/* Takes the one that ended first, so that a busy peer cannot hide another's failure. */
static int poll_any(void *arg)
{
	struct request_set *set = arg;
	int ret = POLL_AGAIN;

	set->found = set->count;
	for (size_t i = 0; i < set->count; i++) {
		const struct berth_request *request = set->requests[i];

		if (!request || request->comm->worker != set->worker)
			continue;
		if (request->ended &&
		    (set->found == set->count || request->order < set->requests[set->found]->order))
			set->found = i;
		if (load_acquire(&request->comm->stopped))
			ret = -ECANCELED;
	}
	return set->found < set->count ? 0 : ret;
}

static __cold void unthrottle_senders(struct request_set *set)
{
	if (poll_any(set) != POLL_AGAIN)
		return;
	for (size_t i = 0; i < set->count; i++)
		if (set->requests[i] && set->requests[i]->comm->worker == set->worker)
			berth_receive_unthrottle(set->requests[i]);
}

/* Waits for any request of the same worker as the one at @first. Only that wait's error is cut. */
static int wait_on_worker(struct request_set *set, size_t first, size_t *index,
			  struct berth_status *status, int64_t timeout_ns)
{
	struct berth_comm *comm = set->requests[first]->comm;
	int ret;

	set->worker = comm->worker;
	worker_lock(set->worker);
	berth_progress_watch_if_due(set->worker);
	berth_progress_as_caller(set->worker);
	if (unlikely(set->worker->unexpected_bytes) && timeout_ns)
		unthrottle_senders(set);
	begin_tracked_call(comm, describe_operation(comm, OPERATION_WAIT, BERTH_ANY_PEER, 0))
		->is_quiet = true;
	ret = end_tracked_call(comm, comm_wait(comm, 0, timeout_ns, poll_any, set));
	if (!ret) {
		*index = set->found;
		ret = collect(&set->requests[set->found], status);
	}
	return worker_leave(set->worker, ret);
}

static bool is_first_of_its_worker(struct berth_request *const *requests, size_t index)
{
	for (size_t i = index; requests[index] && i--;)
		if (requests[i] && requests[i]->comm->worker == requests[index]->comm->worker)
			return false;
	return requests[index];
}

static int wait_on_several_workers(struct request_set *set, size_t first, size_t *index,
				   struct berth_status *status, int64_t timeout_ns)
{
	int64_t deadline = berth_deadline(timeout_ns), left;
	int ret = -ETIMEDOUT;

	do {
		left = deadline - berth_now_ns();
		for (size_t i = set->count;
		     ret == -ETIMEDOUT && *index == set->count && i-- > first;)
			if (is_first_of_its_worker(set->requests, i))
				ret = wait_on_worker(set, i, index, status,
						     i == first && left > 0
							     ? (int64_t)min_size(left, SLICE_NS)
							     : 0);
	} while (ret == -ETIMEDOUT && *index == set->count && left > 0);
	return ret;
}

static int check_requests(struct berth_request *const *requests, size_t count)
{
	int ret = requests || !count ? 0 : fail(-EINVAL, "the array of requests is NULL");

	for (size_t i = 0; !ret && i < count; i++)
		ret = requests[i] ? check_request(&requests[i]) : 0;
	return ret;
}

int berth_request_wait_any(struct berth_request **requests, size_t count, size_t *index,
			   struct berth_status *status, int64_t timeout_ns)
{
	struct request_set set = { .requests = requests, .count = count };
	int ret = index ? check_requests(requests, count) ?: check_status(status) : fail_null();
	size_t first = count, pending = 0;
	bool one_worker = true;

	if (index)
		*index = count;
	if (ret)
		return ret;
	for (size_t i = 0; i < count; i++) {
		if (!requests[i])
			continue;
		first = pending++ ? first : i;
		one_worker &= requests[i]->comm->worker == requests[first]->comm->worker;
	}
	if (!pending)
		return fail(-ENOENT, "there is no request to wait for");
	ret = (one_worker ? wait_on_worker : wait_on_several_workers)(&set, first, index, status,
								      timeout_ns);
	return *index < count ? ret : berth_wait_explain(ret, "any of %zu requests", pending);
}

static int await_all(struct berth_request *const *requests, size_t count, int64_t timeout_ns)
{
	int ret = 0;

	for (size_t i = 0; !ret && i < count; i++) {
		struct worker *worker = requests[i] ? requests[i]->comm->worker : NULL;

		if (!worker)
			continue;
		worker_lock(worker);
		ret = requests[i]->ended
			      ? await_request(requests[i], 0)
			      : wait_within(&timeout_ns, await_request(requests[i], timeout_ns));
		worker_leave(worker, ret ? berth_request_explain(requests[i], ret) : 0);
	}
	return ret;
}

int berth_request_wait_all(struct berth_request **requests, size_t count, int *results,
			   struct berth_status *statuses, int64_t timeout_ns)
{
	int ret = check_requests(requests, count) ?: count ? check_status(statuses) : 0;
	uint32_t size = statuses && count ? statuses->size : 0;

	ret = ret ?: await_all(requests, count, timeout_ns);
	if (ret)
		return ret;
	/* Going backwards leaves the first failure's error message. */
	for (size_t i = count; i--;) {
		struct berth_status *status =
			statuses ? (struct berth_status *)((char *)statuses + i * size) : NULL;
		struct worker *worker = requests[i] ? requests[i]->comm->worker : NULL;
		int result = 0;

		if (status)
			status->size = size;
		if (worker) {
			worker_lock(worker);
			result = collect(&requests[i], status);
			worker_unlock(worker);
		} else {
			write_status(status, &(struct berth_request){ .peer = BERTH_ANY_PEER });
		}
		if (results)
			results[i] = result;
		ret = result ?: ret;
	}
	return ret;
}
