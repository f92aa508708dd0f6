// SPDX-License-Identifier: MIT
/*
 * Messages on a stream. The call posts an ordinary request for each, which fixes its position in
 * the pair's order. A short message, or one between ranks that have no FIFO, is staged whole in
 * host memory and works over any transport.
 */
#include "message.h"

int berth_message_collect(struct message_op *message)
{
	struct berth_request *request = message->request, *user_request = message->op.request;
	int ret;

	if (!request)
		return 0;
	if (!request->ended)
		return POLL_AGAIN;
	ret = berth_request_result(request);
	message->total = request->message.bytes;
	if (!ret && message->is_exact && message->total != message->bytes)
		ret = fail(-EBADMSG, "rank %d sent %zu bytes, but the receive is for exactly %zu",
			   request->peer, message->total, message->bytes);
	if (user_request) {
		user_request->peer = request->peer;
		user_request->tag = request->tag;
		user_request->message.bytes = message->total;
	}
	berth_request_free(request);
	message->request = NULL;
	return ret;
}

void berth_message_end(struct op *op, int result)
{
	struct message_op *message = message_of(op);

	(void)result;
	if (berth_message_collect(message) != POLL_AGAIN)
		return;
	berth_request_withdraw(message->request);
	berth_request_free(message->request);
	message->request = NULL;
}

static int advance_staged_send(struct op *op)
{
	return berth_message_collect(message_of(op));
}

static const struct op_type staged_send = { .advance = advance_staged_send,
					    .end = berth_message_end };

/* The message's length is not known yet, so a blocked stream copies the whole buffer. */
static int queue_staged_recv(struct op *op, uint32_t step, struct gpu_stream *stream)
{
	const struct message_op *message = message_of(op);
	size_t bytes = op->has_waits ? message->bytes : message->total;

	(void)step;
	return bytes ? op->device->gpu->ops->copy(message->buffer, op->staging.data, bytes, stream)
		     : 0;
}

static int advance_staged_recv(struct op *op)
{
	return berth_message_collect(message_of(op)) ?: berth_op_run(op, 1) ? 0 : POLL_AGAIN;
}

static const struct op_type staged_recv = {
	.queue = queue_staged_recv,
	.advance = advance_staged_recv,
	.end = berth_message_end,
};

/* A message is offered only once it is ready, as the receiver may have to read it to go on. */
static bool is_ready_hook(const struct berth_request *request)
{
	return op_has_arrived(request->op);
}

static int send_hook(struct link *link, struct berth_request *request)
{
	struct message_op *message = message_of(request->op);

	return message->fifo ? berth_long_send_transmit(link, message)
			     : link->transport->send(link, &request->message);
}

static int claim_hook(struct berth_request *request)
{
	struct message_op *message = message_of(request->op);

	return message->fifo ? berth_long_receive_claim(message) : -ENOENT;
}

static const struct request_hooks hooks = {
	.is_ready = is_ready_hook,
	.send = send_hook,
	.claim = claim_hook,
};

static int discard(struct message_op *message, int ret)
{
	if (message->request)
		berth_request_free(message->request);
	if (message->fifo)
		message->op.type->destroy(&message->op, true);
	berth_op_discard(&message->op);
	return ret;
}

static struct message_op *create(struct berth_comm *comm, bool sending, int peer,
				 const void *buffer, size_t bytes, bool has_request,
				 int64_t timeout_ns, int *ret)
{
	static const struct op_type *const types[2][2] = {
		{ &staged_recv, &staged_send }, { &berth_long_receive_type, &berth_long_send_type }
	};
	bool is_long =
		peer >= 0 && bytes > MAX_STAGED_BYTES && comm->worker->job.device->has_kernels;
	struct fifo *fifo = is_long ? link_to(comm, peer)->fifo : NULL;
	struct op_spec spec = { .type = types[!!fifo][sending],
				.size = sizeof(struct message_op),
				.staging_bytes = fifo && !has_request ? 0 : bytes,
				.has_request = has_request };
	struct message_op *message;

	if (bytes > MAX_BYTES) {
		*ret = fail(-EMSGSIZE, "a message cannot have %zu bytes", bytes);
		return NULL;
	}
	message = berth_op_create(comm, spec, timeout_ns, ret);
	if (!message)
		return NULL;
	message->fifo = fifo;
	message->peer = peer;
	message->buffer = (char *)buffer;
	message->bytes = bytes;
	message->on_host = message->op.staging.data;
	message->op.steps = fifo && sending && !has_request ? 2 : 1;
	if (has_request)
		message->op.request->peer = peer;
	*ret = fifo ? berth_long_message_prepare(message) : 0;
	if (!*ret && fifo && !sending)
		*ret = berth_long_receive_prepare(message);
	if (!*ret)
		return message;
	discard(message, *ret);
	return NULL;
}

static int create_request(struct message_op *message, struct berth_request *model)
{
	model->hooks = &hooks;
	model->op = &message->op;
	message->request = berth_request_create(model);
	return message->request ? 0 : -ENOMEM;
}

int berth_stream_send(struct berth_comm *comm, int peer, const void *buffer, size_t bytes,
		      const struct op_options *options, int64_t timeout_ns,
		      struct berth_request **request)
{
	struct berth_request model;
	int ret;
	struct message_op *message =
		create(comm, true, peer, buffer, bytes, request, timeout_ns, &ret);

	if (!message)
		return ret;
	if (!message->fifo)
		message->op.first_copy = (struct copy){ message->on_host, buffer, bytes };
	ret = berth_send_prepare(comm, peer, options->tag, message->on_host, bytes, &model)
		      ?: create_request(message, &model);
	if (ret)
		return discard(message, ret);
	berth_send_post(message->request);
	return berth_op_launch(&message->op, options->stream, request);
}

int berth_stream_recv(struct berth_comm *comm, int peer, void *buffer, size_t capacity,
		      const struct op_options *options, int64_t timeout_ns,
		      struct berth_request **request)
{
	struct berth_request model;
	int ret;
	struct message_op *message =
		create(comm, false, peer, buffer, capacity, request, timeout_ns, &ret);

	if (!message)
		return ret;
	message->is_exact = options->flags & BERTH_OP_EXACT_LENGTH;
	model = describe_receive(comm, REQUEST_RECEIVE, peer, options->tag, message->on_host,
				 capacity);
	ret = create_request(message, &model) ?: berth_receive_post(message->request);
	return ret ? discard(message, ret)
		   : berth_op_launch(&message->op, options->stream, request);
}
