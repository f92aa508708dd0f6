// SPDX-License-Identifier: MIT
/* Sending frames, and keeping in a backlog what the stream cannot accept yet. */
#include "engine.h"

/* Up to this length, copying a frame costs less than a system call of its own. */
#define SHORT_BYTES (16 * KIB)
/* A payload this short is copied behind its header, so that one buffer is sent. */
#define TINY_BYTES 208

void berth_connection_drop_backlog(struct connection *connection)
{
	for (struct block *block = STAILQ_FIRST(&connection->blocks), *next; block; block = next) {
		next = STAILQ_NEXT(block, next);
		berth_block_pool_return(&connection->net->pool, block);
	}
	STAILQ_INIT(&connection->blocks);
	connection->last_block = NULL;
	connection->backlog = 0;
}

static bool can_send(const struct connection *connection)
{
	return connection->state != CONNECTION_ENDED && !connection->send_failed;
}

/* Appends to the backlog. The blocks for that have been reserved. */
static void append_to_backlog(struct connection *connection, const void *data, size_t bytes)
{
	if (!can_send(connection))
		return;
	for (size_t done = 0, step; done < bytes; done += step) {
		struct block *block = connection->last_block;

		if (!block || block->end == BLOCK_BYTES) {
			block = berth_block_pool_take(&connection->net->pool);
			STAILQ_INSERT_TAIL(&connection->blocks, block, next);
			connection->last_block = block;
		}
		step = min_size(bytes - done, BLOCK_BYTES - block->end);
		memcpy(block->data + block->end, (const char *)data + done, step);
		block->end += step;
	}
	connection->backlog += bytes;
}

/*
 * Handles the result of a send, and returns how many bytes went. A failure does not end the
 * connection, since the peer's last frames may still be there to read. After -EFAULT the copy to
 * the backlog faults, as a bad pointer does over shared memory.
 */
static size_t handle_result(struct connection *connection, ssize_t result)
{
	if (result < 0 && result != -EAGAIN && result != -EINTR && result != -ENOBUFS &&
	    result != -ENOMEM && result != -EFAULT) {
		connection->send_failed = true;
		berth_connection_drop_backlog(connection);
	}
	connection->was_active = true;
	return result > 0 ? result : 0;
}

static bool shrink_backlog(struct connection *connection, ssize_t result)
{
	size_t sent = handle_result(connection, result);

	connection->backlog -= sent;
	for (size_t left = sent; left;) {
		struct block *block = STAILQ_FIRST(&connection->blocks);
		size_t bytes = min_size(left, block->end - block->start);

		left -= bytes;
		block->start += bytes;
		if (block->start < block->end)
			break;
		STAILQ_REMOVE_HEAD(&connection->blocks, next);
		if (block == connection->last_block)
			connection->last_block = NULL;
		berth_block_pool_return(&connection->net->pool, block);
	}
	if (sent && !connection->backlog && connection->has_waiter) {
		connection->has_waiter = false;
		connection->net->has_event = true;
		wake_caller(connection->net);
	}
	return sent;
}

static void prepare_send(struct connection *connection, struct transfer *transfer)
{
	struct block *block = STAILQ_FIRST(&connection->blocks);

	transfer->stream = &connection->stream;
	for (transfer->count = 0; block && transfer->count < MAX_VECTORS;
	     block = STAILQ_NEXT(block, next))
		transfer->vectors[transfer->count++] =
			(struct iovec){ block->data + block->start, block->end - block->start };
}

/* Flushes those of the connections that use @context. */
static bool flush_context(struct stream_context *context, struct connection **connections,
			  int count)
{
	struct transfer transfers[MAX_TRANSFERS];
	bool moved = false;

	for (int next = 0; next < count;) {
		int batch = 0;

		for (; next < count && batch < MAX_TRANSFERS; next++) {
			struct connection *connection = connections[next];

			if (connection->backlog && !connection->is_corked &&
			    connection->state == CONNECTION_OPEN &&
			    connection->stream.context == context)
				prepare_send(connection, &transfers[batch++]);
		}
		if (batch)
			context->transport->send(context, transfers, batch);
		for (int i = 0; i < batch; i++)
			moved |= shrink_backlog(connection_of(transfers[i].stream),
						transfers[i].result);
	}
	return moved;
}

bool berth_connections_flush(struct connection **connections, int count)
{
	const struct net *net;
	bool moved;

	if (count <= 0)
		return false;
	net = connections[0]->net;
	moved = net->preferred && flush_context(net->preferred, connections, count);
	return flush_context(net->fallback, connections, count) || moved;
}

static void send_now(struct connection *connection, const struct frame *frame, const char *payload)
{
	char tiny[sizeof(*frame) + TINY_BYTES];
	struct transfer transfer;
	size_t sent;

	transfer.stream = &connection->stream;
	transfer.count = 2;
	transfer.vectors[0] = (struct iovec){ (void *)frame, sizeof(*frame) };
	transfer.vectors[1] = (struct iovec){ (void *)payload, frame->bytes };
	if (frame->bytes <= TINY_BYTES) {
		memcpy(tiny, frame, sizeof(*frame));
		if (frame->bytes)
			memcpy(tiny + sizeof(*frame), payload, frame->bytes);
		transfer.count = 1;
		transfer.vectors[0] = (struct iovec){ tiny, sizeof(*frame) + frame->bytes };
	}
	transport_of(connection)->send(connection->stream.context, &transfer, 1);
	sent = handle_result(connection, transfer.result);
	if (sent < sizeof(*frame))
		append_to_backlog(connection, (const char *)frame + sent, sizeof(*frame) - sent);
	sent -= min_size(sent, sizeof(*frame));
	if (sent < frame->bytes)
		append_to_backlog(connection, payload + sent, frame->bytes - sent);
}

bool berth_connection_send(struct connection *connection, struct frame frame, const void *payload,
			   enum sending how)
{
	bool hold = how == SEND_LATER;
	bool is_short = frame.bytes <= SHORT_BYTES;
	bool may_cork = connection->is_corked || !connection->backlog;

	berth_connection_request(connection);
	if (unlikely(!block_pool_reserve(&connection->net->pool,
					 div_round_up(sizeof(frame) + frame.bytes, BLOCK_BYTES))))
		return !can_send(connection);
	frame.consumed = connection->reported = connection->consumed;
	connection->is_corked = false;
	if (!is_short)
		berth_connections_flush(&connection, 1);
	if (connection->state == CONNECTION_OPEN && !connection->backlog &&
	    !connection->send_failed && !(hold && is_short)) {
		send_now(connection, &frame, payload);
		return true;
	}
	append_to_backlog(connection, &frame, sizeof(frame));
	append_to_backlog(connection, payload, frame.bytes);
	connection->is_corked =
		hold && is_short && may_cork && connection->backlog < 2 * BLOCK_BYTES;
	if (is_short)
		berth_connections_flush(&connection, 1);
	return true;
}

static bool send_control(struct connection *connection, enum frame_kind kind)
{
	return berth_connection_send(connection, (struct frame){ .kind = kind }, NULL, SEND_NOW);
}

void berth_connection_send_owed(struct connection *connection)
{
	if (connection->owes_withdrawal && send_control(connection, FRAME_WITHDRAWN))
		connection->owes_withdrawal = false;
	while (connection->owed_fences && send_control(connection, FRAME_FENCED))
		connection->owed_fences--;
	if (connection->owes_pong && (connection->sent_bye || send_control(connection, FRAME_PONG)))
		connection->owes_pong = false;
	if (connection->consumed - connection->reported >= connection->net->credit / 2)
		send_control(connection, FRAME_CREDIT);
	berth_connection_flush_in_background(connection);
}

int berth_connection_await_memory(struct connection *connection)
{
	if (!connection->backlog)
		return fail(-ENOMEM, "out of memory for sending to rank %d", connection->peer);
	connection->has_waiter = true;
	connection->is_corked = false;
	berth_connection_flush_in_background(connection);
	return POLL_AGAIN;
}

bool berth_connection_has_room(struct connection *connection, size_t bytes)
{
	size_t most = connection->net->credit;

	if (connection->state == CONNECTION_OPEN && bytes > SHORT_BYTES && !connection->is_corked)
		most = 0;
	/*
	 * The flag stays set until the backlog is empty, since a put that has timed out may be
	 * waiting too.
	 */
	if (connection->backlog > most) {
		connection->has_waiter = true;
		return false;
	}
	return berth_connection_is_ready(connection);
}

void berth_connection_flush_in_background(struct connection *connection)
{
	if (connection->backlog && !connection->is_corked && !connection->watched_for_output)
		berth_net_wake_thread(connection->net);
}
