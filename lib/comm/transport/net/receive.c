// SPDX-License-Identifier: MIT
/* Reading connections, and parsing their input into frames. */
#include "engine.h"

/* A payload of at least this length is read straight to its destination. */
#define DIRECT_BYTES (4 * KIB)
/*
 * Payload that is read together with its header costs an extra copy. So the first read after a
 * pause is only long enough for a short message, such as one token's activations, with its
 * header.
 */
#define FIRST_READ_BYTES (17 * KIB)

static bool take_payload(struct connection *connection, const char *data, size_t bytes)
{
	if (!berth_frame_take(connection, data, bytes))
		return false;
	connection->left -= bytes;
	if (!connection->left && connection->state == CONNECTION_OPEN) {
		connection->header_bytes = 0;
		berth_frame_end(connection);
	}
	return true;
}

static void take_header(struct connection *connection, const char *data, size_t bytes)
{
	memcpy((char *)&connection->frame + connection->header_bytes, data, bytes);
	connection->header_bytes += bytes;
	if (connection->header_bytes < sizeof(struct frame))
		return;
	connection->left = connection->frame.bytes;
	berth_frame_begin(connection);
}

static void release_buffer(struct connection *connection, void *buffer)
{
	connection->net->scratch_buffers[connection->net->scratch_count++] = buffer;
}

/* Parses @data, and releases the @buffer that holds it unless some input has to be deferred. */
static void parse_input(struct connection *connection, const char *data, size_t bytes, void *buffer)
{
	while (connection->state == CONNECTION_OPEN) {
		size_t missing = sizeof(struct frame) - connection->header_bytes;
		size_t wanted = missing ? missing : connection->left;
		size_t step = min_size(bytes, wanted);

		if (wanted && !bytes)
			break;
		if (missing) {
			take_header(connection, data, step);
		} else if (unlikely(!take_payload(connection, data, step))) {
			connection->deferred = (struct deferred_input){ true, data, bytes, buffer };
			connection->has_more_input = false;
			return;
		}
		data += step;
		bytes -= step;
	}
	release_buffer(connection, buffer);
}

/* Returns whether any of it could be taken. */
static __cold bool parse_deferred(struct connection *connection)
{
	struct deferred_input input = connection->deferred;

	connection->deferred.is_set = false;
	connection->has_more_input = true;
	parse_input(connection, input.data, input.bytes, input.buffer);
	return !connection->deferred.is_set || connection->deferred.bytes < input.bytes;
}

void berth_connection_drop_deferred(struct connection *connection)
{
	if (connection->deferred.is_set)
		release_buffer(connection, connection->deferred.buffer);
	connection->deferred.is_set = false;
	berth_zero_copy_abandon(connection);
}

static void prepare_read(struct connection *connection, struct transfer *transfer, char *scratch)
{
	char *room = connection->left >= DIRECT_BYTES ? berth_frame_destination(connection) : NULL;
	size_t bytes =
		connection->has_more_input || connection->left ? SCRATCH_BYTES : FIRST_READ_BYTES;

	/* Stop after the next header, if the payload behind it may be read directly too. */
	if (room)
		bytes = sizeof(struct frame);
	else if (connection->direct_bytes >= SCRATCH_BYTES && connection->left < DIRECT_BYTES)
		bytes = connection->left + sizeof(struct frame);
	transfer->stream = &connection->stream;
	transfer->count = 0;
	if (room)
		transfer->vectors[transfer->count++] = (struct iovec){ room, connection->left };
	transfer->vectors[transfer->count++] = (struct iovec){ scratch, bytes };
}

bool berth_connection_note_read(struct connection *connection, ssize_t result)
{
	connection->has_more_input = false;
	if (result > 0)
		connection->was_active = connection->received_data = true;
	else if (result == -ETIMEDOUT || result == -EHOSTUNREACH || result == -ENETUNREACH)
		berth_connection_end(connection, EXIT_UNREACHABLE, strerror((int)-result));
	else if (result != -EAGAIN && result != -EINTR)
		berth_connection_end(connection, EXIT_DIED, NULL);
	return result > 0;
}

/* Returns whether anything came other than pings and their answers. */
static bool finish_read(struct connection *connection, const struct transfer *transfer)
{
	const struct iovec *scratch = &transfer->vectors[transfer->count - 1];
	size_t bytes = transfer->result;

	if (!berth_connection_note_read(connection, transfer->result)) {
		release_buffer(connection, scratch->iov_base);
		return false;
	}
	if (transfer->count > 1) {
		size_t direct = min_size(bytes, transfer->vectors[0].iov_len);

		take_payload(connection, transfer->vectors[0].iov_base, direct);
		bytes -= direct;
	}
	connection->has_more_input = bytes == scratch->iov_len;
	connection->ping_bytes = 0;
	parse_input(connection, scratch->iov_base, bytes, scratch->iov_base);
	return transfer->result != connection->ping_bytes;
}

/*
 * A requested payload arrives during progress, and can go to a receive's buffer only while that
 * receive is the one that reads. So the poll that follows such a receive leaves progress to it.
 */
static void progress_for(struct net *net, struct stream_context *context,
			 const struct connection *first)
{
	if (!context->transport->progress)
		return;
	if (context->fetching && pthread_equal(pthread_self(), net->thread)) {
		progress_context(context);
		return;
	}
	if (first->direct_buffer || !net->is_fetching_payload)
		context->transport->progress(context);
	net->is_fetching_payload = false;
}

/* Reads those of the connections that use @context. */
static bool read_context(struct net *net, struct stream_context *context,
			 struct connection **connections, int count)
{
	struct transfer transfers[MAX_TRANSFERS];
	bool moved = false;

	progress_for(net, context, connections[0]);
	for (int next = 0; next < count;) {
		int batch = 0;

		for (; next < count && (!batch || net->scratch_count); next++) {
			struct connection *connection = connections[next];

			if (connection->stream.context != context)
				continue;
			if (unlikely(connection->deferred.is_set))
				moved |= parse_deferred(connection);
			else if (context->transport->frames)
				moved |= berth_connection_receive_frames(connection);
			else if (connection->state == CONNECTION_OPEN && net->scratch_count)
				prepare_read(connection, &transfers[batch++],
					     net->scratch_buffers[--net->scratch_count]);
		}
		if (batch)
			context->transport->receive(context, transfers, batch);
		for (int i = 0; i < batch; i++)
			moved |= finish_read(connection_of(transfers[i].stream), &transfers[i]);
	}
	return moved;
}

bool berth_connections_read(struct connection **connections, int count)
{
	struct net *net;
	bool moved;

	if (count <= 0)
		return false;
	net = connections[0]->net;
	moved = net->preferred && read_context(net, net->preferred, connections, count);
	moved |= read_context(net, net->fallback, connections, count);
	if (moved)
		wake_caller(net);
	return moved;
}
