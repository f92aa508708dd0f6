// SPDX-License-Identifier: MIT
/*
 * Receiving from a transport that carries whole frames. A long payload stays in its sender's buffer
 * until this rank gets it, straight to the window or to the buffer of the receive that is polling.
 * Failing that, it goes to a staging buffer, which then becomes a queued fragment.
 *
 * The functions that take a payload return whether they are done with it. If not, they are called
 * again for the same frame.
 */
#include "engine.h"

/* A payload waits for a receive for this long, and about as long again as it would take to copy. */
#define RECEIVE_WAIT_NS (50 * BERTH_USEC)
#define COPIED_BYTES_PER_NS 8

static const struct frame_operations *operations_of(const struct connection *connection)
{
	return transport_of(connection)->frames;
}

static bool allocate_staging(struct connection *connection)
{
	if (connection->staging)
		return true;
	connection->staging = malloc(sizeof(*connection->staging) + connection->left);
	if (connection->staging)
		connection->staging->bytes = 0;
	return connection->staging;
}

/* The spare is for a payload that has a receive, which will empty it again without more memory. */
static bool take_spare_staging(struct connection *connection)
{
	struct net *net = connection->net;

	if (!net->spare_staging || !berth_frame_destination(connection) ||
	    connection->left > max_zero_copy_message_part(net))
		return false;
	connection->staging = net->spare_staging;
	connection->staging->bytes = 0;
	connection->staging_is_spare = true;
	net->spare_staging = NULL;
	return true;
}

static void release_staging(struct connection *connection)
{
	if (connection->staging_is_spare)
		connection->net->spare_staging = connection->staging;
	else
		free(connection->staging);
	connection->staging = NULL;
	connection->staging_is_spare = false;
}

static void take(struct connection *connection, const char *data, size_t bytes)
{
	berth_frame_take(connection, data, bytes);
	connection->left -= bytes;
}

/* The staging buffer holds all the rest of the payload. */
static bool take_staged(struct connection *connection)
{
	if (connection->frame.kind == FRAME_PUT || berth_frame_destination(connection) ||
	    connection->staging_is_spare)
		return berth_frame_take(connection, connection->staging->data, connection->left);
	berth_frame_take_fragment(connection, connection->staging);
	connection->staging = NULL;
	return true;
}

static void take_part(struct stream *stream, const char *data, size_t bytes)
{
	struct connection *connection = connection_of(stream);
	struct queued_fragment *staging = connection->staging;

	if (connection->state != CONNECTION_OPEN)
		return;
	connection->was_active = connection->received_data = true;
	if (staging && !berth_frame_destination(connection)) {
		memcpy(staging->data + staging->bytes, data, bytes);
		staging->bytes += bytes;
		return;
	}
	if (staging && staging->bytes) {
		take(connection, staging->data, staging->bytes);
		staging->bytes = 0;
	}
	take(connection, data, bytes);
}

/* The parts cannot be refused as they arrive, so a message needs its staging buffer first. */
static bool take_requested(struct connection *connection)
{
	struct stream_context *context = connection->stream.context;

	if (connection->frame.kind == FRAME_MESSAGE && !allocate_staging(connection) &&
	    !take_spare_staging(connection))
		return false;
	if (operations_of(connection)->request_payload(&connection->stream, take_part)) {
		if (connection->direct_buffer) {
			connection->net->is_fetching_payload = true;
			context->fetching = &connection->stream;
		}
		return false;
	}
	if (context->fetching == &connection->stream)
		context->fetching = NULL;
	if (!connection->left || take_staged(connection))
		return true;
	wake_caller(connection->net);
	return false;
}

static int read_to(struct connection *connection, char *room, enum berth_platform platform)
{
	int ret = operations_of(connection)
			  ->read_payload(&connection->stream, room, platform,
					 connection->net->timeout_ns);

	return connection->state == CONNECTION_OPEN ? ret : -ECONNRESET;
}

static bool waits_for_receive(struct connection *connection)
{
	int64_t now = berth_now_ns();

	if (!connection->stage_at)
		connection->stage_at =
			now + RECEIVE_WAIT_NS + (int64_t)connection->left / COPIED_BYTES_PER_NS;
	connection->has_more_input = now < connection->stage_at;
	return connection->has_more_input;
}

static bool read_to_staging(struct connection *connection)
{
	int ret;

	if (!allocate_staging(connection))
		return false;
	ret = read_to(connection, connection->staging->data, 0);
	if (!ret)
		take_staged(connection);
	else if (ret == -EOPNOTSUPP)
		berth_frame_skip(connection);
	return !ret || ret == -EOPNOTSUPP;
}

static bool read_message(struct connection *connection)
{
	char *room = berth_frame_destination(connection);
	int ret = room ? read_to(connection, room, 0) : -EOPNOTSUPP;

	if (!ret)
		take(connection, room, connection->left);
	if (ret != -EOPNOTSUPP)
		return !ret;
	return (room || !waits_for_receive(connection)) && read_to_staging(connection);
}

static bool read_put(struct connection *connection)
{
	const struct exposure *target = berth_frame_target(connection);
	int ret = 0;

	if (target && target->is_writing && target->is_writing(target))
		ret = -EOPNOTSUPP;
	else if (target)
		ret = read_to(connection, target->data + connection->frame.offset,
			      target->platform);
	return ret == -EOPNOTSUPP ? read_to_staging(connection) : !ret;
}

static bool take_payload(struct connection *connection, const struct incoming_frame *incoming)
{
	if (incoming->location == PAYLOAD_ARRIVED) {
		connection->lacks_memory =
			!berth_frame_take(connection, incoming->payload, connection->left);
		return !connection->lacks_memory;
	}
	if (incoming->location == PAYLOAD_ON_REQUEST)
		return take_requested(connection);
	return connection->frame.kind == FRAME_PUT ? read_put(connection)
						   : read_message(connection);
}

/* Returns whether it has taken all of the frame. */
static bool take_frame(struct connection *connection, const struct incoming_frame *incoming)
{
	if (!connection->header_bytes) {
		connection->frame = incoming->frame;
		connection->header_bytes = sizeof(struct frame);
		connection->left = incoming->frame.bytes;
		connection->stage_at = 0;
		berth_frame_begin(connection);
	}
	if (connection->state != CONNECTION_OPEN || !take_payload(connection, incoming))
		return false;
	release_staging(connection);
	connection->header_bytes = connection->left = 0;
	operations_of(connection)->consume(&connection->stream);
	if (connection->state == CONNECTION_OPEN)
		berth_frame_end(connection);
	return true;
}

bool berth_connection_receive_frames(struct connection *connection)
{
	bool moved = berth_zero_copy_update(connection);

	for (size_t total = 0; total < TURN_BYTES && connection->state == CONNECTION_OPEN;) {
		struct incoming_frame incoming;
		int ret = operations_of(connection)->peek(&connection->stream, &incoming);
		bool is_news;

		connection->has_more_input = false;
		if (ret)
			berth_connection_note_read(connection, ret);
		/* A frame that cannot be taken yet is news too, since a receive may have room for
		 * it. */
		is_news = !ret && !is_ping_or_pong(incoming.frame.kind);
		moved |= is_news && !connection->header_bytes;
		if (ret || !take_frame(connection, &incoming))
			break;
		moved |= is_news;
		connection->has_more_input = true;
		connection->was_active = connection->received_data = true;
		total += sizeof(incoming.frame) + incoming.frame.bytes;
	}
	return moved;
}
