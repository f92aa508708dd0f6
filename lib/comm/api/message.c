// SPDX-License-Identifier: MIT
/* The public calls that send and receive. */
#include "api.h"

#define SEND_ACCEPTS (ACCEPTS_STREAM | ACCEPTS_TAG)
#define RECV_ACCEPTS (SEND_ACCEPTS | ACCEPTS_ANY_TAG)

static __hot_inline int check_message(const struct berth_comm *comm, int peer, const void *buffer,
				      size_t bytes, const struct berth_op_opts *opts,
				      uint32_t accepts, struct op_options *options)
{
	int ret = check_peer(comm, peer, accepts & ACCEPTS_ANY_TAG);

	if (unlikely(!ret && !buffer && bytes))
		return fail(-EINVAL, "a buffer of %zu bytes is NULL", bytes);
	return ret ?: read_options(comm, opts, accepts, options) ?: check_buffer(comm, options, buffer, bytes);
}

int berth_send(struct berth_comm *comm, int peer, const void *buffer, size_t bytes,
	       const struct berth_op_opts *opts, int64_t timeout_ns)
{
	struct op_options options;
	int ret = check_message(comm, peer, buffer, bytes, opts, SEND_ACCEPTS, &options);

	if (unlikely(ret))
		return ret;
	worker_lock(comm->worker);
	ret = is_on_stream(&options)
		      ? berth_stream_send(comm, peer, buffer, bytes, &options, timeout_ns, NULL)
		      : berth_send_blocking(comm, peer, options.tag, buffer, bytes, timeout_ns);
	return worker_leave(comm->worker, ret);
}

/* Posts a copy of @model for the user. */
static int start(struct berth_request *model, struct berth_request **out)
{
	struct berth_request *request;
	int ret = 0;

	model->is_users = true;
	request = berth_request_create(model);
	if (!request)
		return -ENOMEM;
	if (request->kind == REQUEST_SEND)
		berth_send_post(request);
	else
		ret = berth_receive_post(request);
	if (ret)
		berth_request_free(request);
	else
		*out = request;
	return ret;
}

int berth_isend(struct berth_comm *comm, int peer, const void *buffer, size_t bytes,
		const struct berth_op_opts *opts, struct berth_request **request)
{
	struct berth_request model;
	struct op_options options;
	int ret = request ? check_message(comm, peer, buffer, bytes, opts, SEND_ACCEPTS, &options)
			  : fail_null();

	if (ret)
		return ret;
	worker_lock(comm->worker);
	if (is_on_stream(&options))
		ret = berth_stream_send(comm, peer, buffer, bytes, &options, 0, request);
	else
		ret = berth_send_prepare(comm, peer, options.tag, buffer, bytes, &model)
			      ?: start(&model, request);
	return worker_leave(comm->worker, ret);
}

/* The status is filled in on failure too. */
static __hot_inline int receive(struct berth_request *request, struct berth_status *status,
				const struct berth_op_opts *opts, int64_t timeout_ns)
{
	struct berth_comm *comm = request->comm;
	bool copies = request->kind == REQUEST_RECEIVE;
	struct op_options options;
	int ret = check_status(status);

	if (unlikely(ret))
		return ret;
	ret = check_message(comm, request->peer, request->message.data, request->capacity, opts,
			    copies ? RECV_ACCEPTS | ACCEPTS_EXACT_LENGTH
				   : ACCEPTS_TAG | ACCEPTS_ANY_TAG,
			    &options);
	if (likely(!ret)) {
		request->wanted_tag = request->tag = options.tag;
		worker_lock(comm->worker);
		ret = is_on_stream(&options)
			      ? berth_stream_recv(comm, request->peer, request->message.data,
						  request->capacity, &options, timeout_ns, NULL)
			      : berth_receive_blocking(request, timeout_ns);
		worker_leave(comm->worker, ret);
	}
	write_status(status, request);
	return ret;
}

int berth_recv(struct berth_comm *comm, int peer, void *buffer, size_t capacity,
	       struct berth_status *status, const struct berth_op_opts *opts, int64_t timeout_ns)
{
	struct berth_request request =
		describe_receive(comm, REQUEST_RECEIVE, peer, 0, buffer, capacity);

	return buffer || !capacity ? receive(&request, status, opts, timeout_ns) : fail_null();
}

int berth_probe(struct berth_comm *comm, int peer, struct berth_status *status,
		const struct berth_op_opts *opts, int64_t timeout_ns)
{
	struct berth_request request = describe_receive(comm, REQUEST_PROBE, peer, 0, NULL, 0);

	return receive(&request, status, opts, timeout_ns);
}

int berth_irecv(struct berth_comm *comm, int peer, void *buffer, size_t capacity,
		const struct berth_op_opts *opts, struct berth_request **request)
{
	struct berth_request model;
	struct op_options options;
	int ret =
		request ? check_message(comm, peer, buffer, capacity, opts, RECV_ACCEPTS, &options)
			: fail_null();

	if (ret)
		return ret;
	model = describe_receive(comm, REQUEST_RECEIVE, peer, options.tag, buffer, capacity);
	worker_lock(comm->worker);
	ret = is_on_stream(&options)
		      ? berth_stream_recv(comm, peer, buffer, capacity, &options, 0, request)
		      : start(&model, request);
	return worker_leave(comm->worker, ret);
}

int berth_flush(struct berth_comm *comm, int peer, int64_t timeout_ns)
{
	int ret = check_peer(comm, peer, true);

	if (ret)
		return ret;
	worker_lock(comm->worker);
	return worker_leave(comm->worker, berth_flush_peers(comm, peer, timeout_ns));
}

int berth_send_reserve(struct berth_comm *comm, int peer, size_t bytes, void **space,
		       const struct berth_op_opts *opts, int64_t timeout_ns)
{
	struct op_options options;
	int ret = space ? check_message(comm, peer, NULL, 0, opts, ACCEPTS_TAG, &options)
			: fail_null();

	if (unlikely(ret))
		return ret;
	worker_lock(comm->worker);
	return worker_leave(comm->worker,
			    berth_space_reserve(comm, peer, options.tag, bytes, space, timeout_ns));
}

int berth_send_commit(struct berth_comm *comm, int peer, size_t bytes)
{
	int ret = check_peer(comm, peer, false);

	if (unlikely(ret))
		return ret;
	worker_lock(comm->worker);
	return worker_leave(comm->worker, berth_space_commit(comm, peer, bytes));
}

int berth_send_discard(struct berth_comm *comm, int peer)
{
	int ret = check_peer(comm, peer, false);

	if (ret)
		return ret;
	worker_lock(comm->worker);
	return worker_leave(comm->worker, berth_space_discard(comm, peer));
}

int berth_recv_acquire(struct berth_comm *comm, int peer, const void **message,
		       struct berth_status *status, const struct berth_op_opts *opts,
		       int64_t timeout_ns)
{
	struct berth_request request = describe_receive(comm, REQUEST_ACQUIRE, peer, 0, NULL, 0);
	int ret;

	if (unlikely(peer == BERTH_ANY_PEER && !status))
		return fail(-EINVAL,
			    "acquiring from any peer takes a status, to know which to release");
	ret = message ? receive(&request, status, opts, timeout_ns) : fail_null();
	if (likely(!ret))
		*message = request.message.data;
	return ret;
}

int berth_recv_release(struct berth_comm *comm, int peer)
{
	int ret = check_peer(comm, peer, false);

	if (unlikely(ret))
		return ret;
	worker_lock(comm->worker);
	return worker_leave(comm->worker, berth_acquired_release(comm, peer));
}
