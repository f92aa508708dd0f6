// SPDX-License-Identifier: MIT
/* The table of the NET transport, and its messages: frames under credit-based flow control. */
#include "engine.h"

/* A send counts as making progress until none of it has been in flight for this long. */
#define STALL_NS (20 * BERTH_MSEC)

/*
 * The two ends of a zero-copy message are copied. The first lets the receiver match the message and
 * offer its buffer. The last is sent once the peer has all the rest, so that the message can be
 * withdrawn until then.
 */
#define END_BYTES KIB

static bool has_credit(const struct connection *connection)
{
	return connection->state != CONNECTION_ENDED && !connection->send_failed &&
	       connection->credit_used - connection->credit_returned < connection->net->credit;
}

static struct frame describe_part(const struct message *message, size_t bytes)
{
	return (struct frame){
		.kind = FRAME_MESSAGE,
		.bytes = bytes,
		.value = message->bytes,
		.key = message->envelope,
	};
}

/* Returns false, having sent nothing of the message, if there is no memory for the frame. */
static bool send_bytes(struct connection *connection, struct message *message, size_t bytes)
{
	struct frame frame = describe_part(message, bytes);

	if (unlikely(connection->owes_withdrawal))
		berth_connection_send_owed(connection);
	if (connection->owes_withdrawal ||
	    !berth_connection_send(connection, frame,
				   frame.bytes ? message->data + message->done : NULL, SEND_NOW))
		return false;
	connection->credit_used += frame.bytes + FRAME_COST;
	connection->unfenced_messages = true;
	message->done += frame.bytes;
	return true;
}

static bool send_part(struct connection *connection, struct message *message)
{
	return send_bytes(connection, message, next_frame_bytes(message->bytes - message->done));
}

static bool is_sending_zero_copy(const struct connection *connection)
{
	return connection->zero_copy.bytes && !connection->zero_copy.put;
}

/* Sends the next part of a message that suits zero copy. It returns as send_bytes() does. */
static bool send_long_part(struct connection *connection, struct message *message)
{
	size_t left = message->bytes - message->done - END_BYTES;
	size_t bytes = max_size(connection->net->credit + connection->credit_returned -
					connection->credit_used,
				FRAME_STEP_BYTES);

	if (!message->done)
		return send_bytes(connection, message, END_BYTES);
	if (left < bytes + ZERO_COPY_BYTES)
		bytes = left;
	if (!berth_zero_copy_start(connection, describe_part(message, bytes),
				   message->data + message->done, NULL))
		return send_part(connection, message);
	connection->credit_used += bytes + FRAME_COST;
	connection->unfenced_messages = true;
	return true;
}

static bool send_next_part(struct connection *connection, struct message *message)
{
	size_t bytes = message->bytes - message->done + (message->done ? END_BYTES : 0);

	return suits_zero_copy(connection, bytes) && !connection->copies_message
		       ? send_long_part(connection, message)
		       : send_part(connection, message);
}

/*
 * Sends the rest of a message without waiting. It may exceed the credit, and what the stream does
 * not accept is copied. Returns false, having sent nothing, if there is no memory for that.
 */
static bool send_rest(struct connection *connection, struct message *message)
{
	struct block_pool *pool = &connection->net->pool;

	if (!block_pool_reserve(pool, blocks_for_payload(message->bytes - message->done)))
		return false;
	while (send_part(connection, message) && message->done < message->bytes)
		continue;
	berth_block_pool_trim(pool);
	berth_connection_flush_in_background(connection);
	return true;
}

static void withdraw(struct connection *connection)
{
	if (is_sending_zero_copy(connection)) {
		berth_zero_copy_abandon(connection);
		berth_zero_copy_collect(connection);
	}
	connection->copies_message = false;
	connection->owes_withdrawal = true;
	berth_connection_send_owed(connection);
}

/* The peer may have got wrong bytes in place of those of a zero-copy send. */
static void begin_again(struct connection *connection, struct message *message)
{
	withdraw(connection);
	message->done = 0;
}

/*
 * Gives 0 if the message is now sent, and POLL_AGAIN while its buffer is in use. A message that a
 * stopped peer's queue would hold does not wait for that peer.
 */
static int collect_zero_copy(struct connection *connection, struct message *message)
{
	size_t bytes = connection->zero_copy.bytes;
	int ret = berth_zero_copy_collect(connection);

	if (ret > 0)
		return ret;
	if (!ret) {
		message->done += bytes;
		return message->bytes - message->done == END_BYTES && send_part(connection, message)
			       ? 0
			       : POLL_PROGRESSED;
	}
	begin_again(connection, message);
	if (connection->state == CONNECTION_OPEN && message->bytes <= connection->net->credit &&
	    send_rest(connection, message))
		return 0;
	connection->copies_message = true;
	return POLL_PROGRESSED;
}

static __cold int fail_to_copy(const struct connection *connection, size_t bytes)
{
	return fail(
		-ENOMEM,
		"out of memory for a copy of a message of %zu bytes to rank %d; a send that may wait needs no copy",
		bytes, connection->peer);
}

static const struct rank_slot *net_can_connect(const struct job *job, int peer)
{
	return job->net ? &job->net->rank_slots[peer] : NULL;
}

static int net_connect(struct link *link)
{
	berth_connection_request(lock_link(link));
	net_unlock(link->job->net);
	return 0;
}

static int net_send(struct link *link, struct message *message)
{
	struct connection *connection = lock_link(link);
	int ret = POLL_AGAIN;

	if (unlikely(is_sending_zero_copy(connection)))
		ret = collect_zero_copy(connection, message);
	while (ret && !is_sending_zero_copy(connection) && has_credit(connection) &&
	       berth_connection_has_room(connection, message->bytes - message->done)) {
		if (unlikely(!send_next_part(connection, message))) {
			ret = berth_connection_await_memory(connection) < 0 ? -ENOMEM : ret;
			break;
		}
		ret = message->done == message->bytes ? 0 : POLL_PROGRESSED;
	}
	if (unlikely(ret < 0) && message->done)
		begin_again(connection, message);
	if (ret <= 0)
		connection->copies_message = false;
	if (!ret && connection->withdrawn_bytes == message->bytes)
		connection->withdrawn_bytes = 0;
	if (!ret)
		berth_connection_flush_in_background(connection);
	net_unlock(connection->net);
	return ret;
}

static int net_send_whole(struct link *link, struct message *message)
{
	struct connection *connection = lock_link(link);
	int ret = POLL_AGAIN;

	if (has_credit(connection))
		ret = send_rest(connection, message) ? 0 : fail_to_copy(connection, message->bytes);
	net_unlock(connection->net);
	return ret;
}

static bool is_progressing(struct connection *connection)
{
	const struct stream_transport *transport = transport_of(connection);

	if (connection->state != CONNECTION_OPEN)
		return false;
	if (connection->credit_used != connection->credit_used_at_check ||
	    (transport->is_flowing && transport->is_flowing(&connection->stream))) {
		connection->credit_used_at_check = connection->credit_used;
		connection->progressing_until = berth_deadline(STALL_NS);
	}
	if (is_sending_zero_copy(connection) &&
	    berth_now_ns() < connection->zero_copy.moved_at + STALL_NS)
		return true;
	return berth_now_ns() < connection->progressing_until;
}

/* Like send_rest(), for a message of which the peer may still be getting a part. */
static bool finish_from_copy(struct connection *connection, struct message *message)
{
	struct block_pool *pool = &connection->net->pool;
	size_t count = blocks_for_payload(message->bytes);

	if (is_sending_zero_copy(connection)) {
		/* The withdrawal may take one block, and must not free the others. */
		if (!block_pool_reserve(pool, count + 1))
			return false;
		pool->reserved += count;
		begin_again(connection, message);
		pool->reserved -= count;
	}
	if (!send_rest(connection, message))
		return false;
	connection->copies_message = false;
	return true;
}

/*
 * A send that is making progress continues past its timeout. A send that was withdrawn before and
 * is now repeated copies the rest of its message. If there is no memory for that, it continues past
 * a signal too.
 */
static int try_finishing(struct connection *connection, struct message *message, int reason)
{
	bool is_repeated = connection->withdrawn_bytes == message->bytes;

	if (reason == -ETIMEDOUT && is_progressing(connection))
		return POLL_AGAIN;
	if (is_repeated && finish_from_copy(connection, message)) {
		connection->withdrawn_bytes = 0;
		return 0;
	}
	connection->withdrawn_bytes = message->bytes;
	return is_repeated && is_progressing(connection) ? POLL_AGAIN : reason;
}

static int net_give_up(struct link *link, struct message *message, int reason)
{
	struct connection *connection = lock_link(link);
	int ret = reason == -ECANCELED ? reason : try_finishing(connection, message, reason);

	if (ret < 0)
		withdraw(connection);
	net_unlock(connection->net);
	return ret;
}

static bool net_has_room(struct link *link)
{
	struct connection *connection = lock_link(link);
	bool fits = has_credit(connection);

	net_unlock(connection->net);
	return fits;
}

/* The peer reads all that it has been sent so far, so this is repeated whenever more has gone. */
static void net_urge(struct link *link)
{
	struct connection *connection = lock_link(link);

	if (!has_credit(connection) && connection->credit_used_at_urge != connection->credit_used &&
	    berth_connection_send(connection, (struct frame){ .kind = FRAME_URGENT }, NULL,
				  SEND_NOW)) {
		connection->credit_used_at_urge = connection->credit_used;
		berth_connection_flush_in_background(connection);
	}
	net_unlock(connection->net);
}

static bool net_is_urged(struct link *link)
{
	bool is_urged = lock_link(link)->urgent_fragments;

	net_unlock(link->job->net);
	return is_urged;
}

static void unreserve_blocks(struct connection *connection)
{
	connection->net->pool.reserved -= connection->reserved_blocks;
	connection->reserved_blocks = 0;
}

/* Sets blocks aside for the commit, which has no way to fail. */
static int reserve_blocks(struct connection *connection, size_t bytes)
{
	struct block_pool *pool = &connection->net->pool;
	size_t count = blocks_for_payload(bytes);

	unreserve_blocks(connection);
	if (!block_pool_reserve(pool, count))
		return fail_to_copy(connection, bytes);
	connection->reserved_blocks = count;
	pool->reserved += count;
	return 0;
}

static void free_reservation(struct connection *connection)
{
	free(connection->reservation);
	connection->reservation = NULL;
	connection->reservation_bytes = 0;
}

static int grow_reservation(struct connection *connection, size_t bytes)
{
	size_t capacity = align_up(bytes + bytes / 8 + 1, CACHE_LINE);
	int ret = capacity > MIB ? berth_memory_check_room(capacity) : 0;

	if (ret)
		return ret;
	free_reservation(connection);
	connection->reservation = aligned_alloc(CACHE_LINE, capacity);
	if (!connection->reservation)
		return fail(-ENOMEM, "out of memory for a message of %zu bytes to rank %d", bytes,
			    connection->peer);
	connection->reservation_bytes = capacity;
	return 0;
}

static void net_disconnect(struct link *link)
{
	struct connection *connection = lock_link(link);

	free_reservation(connection);
	unreserve_blocks(connection);
	berth_block_pool_trim(&connection->net->pool);
	net_unlock(connection->net);
}

static int net_reserve(struct link *link, size_t bytes, void **space)
{
	struct connection *connection = lock_link(link);
	int ret = has_credit(connection) ? 0 : POLL_AGAIN;

	if (!ret && bytes >= connection->reservation_bytes)
		ret = grow_reservation(connection, bytes);
	if (!ret)
		ret = reserve_blocks(connection, bytes);
	if (!ret)
		*space = connection->reservation;
	net_unlock(connection->net);
	return ret;
}

static void net_commit(struct link *link, size_t bytes, uint64_t envelope)
{
	struct connection *connection = lock_link(link);
	struct message message = { connection->reservation, bytes, 0, envelope };

	unreserve_blocks(connection);
	send_rest(connection, &message);
	net_unlock(connection->net);
}

static int net_peek(struct link *link, struct fragment *fragment)
{
	struct connection *connection = &link->job->net->connections[link->peer];
	const struct queued_fragment *queued;

	if (!load_relaxed(&connection->fragment_count))
		return POLL_AGAIN;
	net_lock(connection->net);
	queued = STAILQ_FIRST(&connection->fragments);
	net_unlock(connection->net);
	*fragment = (struct fragment){
		.data = queued->data,
		.bytes = queued->bytes,
		.total = queued->total,
		.envelope = queued->envelope,
		.withdrawn = queued->withdrawn,
	};
	return 0;
}

static void drop_fragment(struct connection *connection)
{
	struct queued_fragment *queued = STAILQ_FIRST(&connection->fragments);

	STAILQ_REMOVE_HEAD(&connection->fragments, next);
	store_relaxed(&connection->fragment_count, connection->fragment_count - 1);
	connection->urgent_fragments -= connection->urgent_fragments > 0;
	berth_connection_credit(connection, queued->cost);
	free(queued);
}

static void net_consume(struct link *link)
{
	drop_fragment(lock_link(link));
	net_unlock(link->job->net);
}

static bool net_skip_withdrawn(struct link *link, size_t total)
{
	struct connection *connection = lock_link(link);
	const struct queued_fragment *queued = STAILQ_FIRST(&connection->fragments);
	int count = 1;
	bool skip;

	for (; queued && !queued->withdrawn && queued->bytes < total; count++) {
		total -= queued->bytes;
		queued = STAILQ_NEXT(queued, next);
	}
	skip = queued && queued->withdrawn;
	while (skip && count--)
		drop_fragment(connection);
	net_unlock(connection->net);
	return skip;
}

/*
 * A fetch reads only this connection. If others are polled too, it must not count as a poll, so
 * that the network thread takes them back.
 */
static void note_fetch(struct connection *connection)
{
	connection->fetched = true;
	connection->net->was_polled |= connection->net->polled_count == 1;
}

static size_t net_fetch(struct link *link, char *room, size_t bytes)
{
	struct connection *connection = lock_link(link);

	connection->direct_buffer = room;
	connection->direct_bytes = bytes;
	if (connection->state == CONNECTION_OPEN && STAILQ_EMPTY(&connection->fragments)) {
		berth_connection_set_polled(connection, true);
		note_fetch(connection);
		if (berth_connections_read(&connection, 1) && connection->direct_bytes == bytes)
			berth_connections_read(&connection, 1);
	}
	bytes -= connection->direct_bytes;
	connection->direct_buffer = NULL;
	connection->direct_bytes = 0;
	net_unlock(connection->net);
	return bytes;
}

static int net_fetch_start(struct link *link, struct message *message)
{
	struct connection *connection = lock_link(link);
	int ret = POLL_AGAIN;

	/* Input that was deferred for lack of memory needs none if it has a buffer to go to. */
	if ((connection->is_polled || connection->deferred.is_set || connection->lacks_memory) &&
	    connection->state == CONNECTION_OPEN) {
		connection->posted_receive = message;
		note_fetch(connection);
		ret = berth_connections_read(&connection, 1) ? POLL_PROGRESSED : POLL_AGAIN;
		if (!connection->posted_receive) {
			message->done = message->bytes - connection->direct_bytes;
			ret = 0;
		}
		connection->posted_receive = NULL;
		connection->direct_buffer = NULL;
		connection->direct_bytes = 0;
	}
	net_unlock(connection->net);
	return ret;
}

const struct transport berth_transport_net = {
	.name = "net",
	.can_connect = net_can_connect,
	.connect = net_connect,
	.reason = berth_net_reason,
	.explain = berth_net_explain,
	.send = net_send,
	.send_whole = net_send_whole,
	.give_up = net_give_up,
	.reserve = net_reserve,
	.commit = net_commit,
	.urge = net_urge,
	.is_urged = net_is_urged,
	.has_room = net_has_room,
	.peek = net_peek,
	.consume = net_consume,
	.skip_withdrawn = net_skip_withdrawn,
	.fetch = net_fetch,
	.fetch_start = net_fetch_start,
	.put = berth_net_put,
	.signal = berth_net_put,
	.flush = berth_net_flush,
	.disconnect = net_disconnect,
	.progress = berth_net_progress,
	.stop_polling = berth_net_stop_polling,
	.take_event = berth_net_take_event,
	.fence = berth_net_fence,
	.expose = berth_net_expose,
	.announce_closure = berth_net_announce_closure,
	.watch_closures = berth_net_watch_closures,
	.read_closure = berth_net_read_closure,
	.announce_lost_peer = berth_net_announce_lost_peer,
};
