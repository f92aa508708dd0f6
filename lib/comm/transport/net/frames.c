// SPDX-License-Identifier: MIT
/* What each kind of frame does on arrival. Every index and length is checked before use. */
#include <stdio.h>

#include "engine.h"

/* A put to memory that is not exposed, for example to a window that was closed, is dropped. */
static struct exposure *exposure_of(const struct connection *connection)
{
	struct hash_node *node = hash_find(&connection->net->exposures, connection->frame.key);

	return node ? container_of(node, struct exposure, node) : NULL;
}

static bool put_fits(const struct frame *frame, const struct exposure *exposure)
{
	return !exposure ||
	       (range_fits(frame->offset, frame->bytes, exposure->bytes) &&
		frame->op <= BERTH_SIGNAL_ADD && frame->index < exposure->signal_count);
}

/* The memory may have been exposed only since the frame's header was checked. */
struct exposure *berth_frame_target(const struct connection *connection)
{
	struct exposure *exposure = exposure_of(connection);

	return put_fits(&connection->frame, exposure) ? exposure : NULL;
}

static bool message_fits(struct connection *connection)
{
	const struct frame *frame = &connection->frame;

	if (!connection->message_left) {
		connection->message_left = frame->value;
		connection->message_fragments = 0;
	}
	return frame->value <= MAX_BYTES && frame->bytes <= connection->message_left &&
	       connection->message_left <= frame->value && (frame->bytes || !frame->value);
}

static bool is_on_another_host(const struct job *job, uint64_t rank)
{
	return rank < (uint64_t)job->ranks && !job_is_here(job, (int)rank);
}

static bool is_valid(struct connection *connection)
{
	const struct frame *frame = &connection->frame;

	switch (frame->kind) {
	case FRAME_MESSAGE:
		return message_fits(connection);
	case FRAME_PUT:
		return put_fits(frame, exposure_of(connection));
	case FRAME_GONE:
		return !frame->bytes && frame->op <= EXIT_CLOSED &&
		       is_on_another_host(connection->net->job, frame->offset);
	case FRAME_CLOSURE:
		return !frame->bytes && frame->index < CLOSURE_SLOTS &&
		       is_on_another_host(connection->net->job, frame->offset);
	case FRAME_LOST_PEER:
		return !frame->bytes && lost_peer_of(frame->index) < connection->net->job->ranks &&
		       is_on_another_host(connection->net->job, frame->offset);
	case FRAME_SUSPECT:
		return !frame->bytes && frame->offset < (uint64_t)connection->net->job->hosts.count;
	case FRAME_WITHDRAWN:
		return !frame->bytes && connection->message_left;
	case FRAME_FENCED:
		return !frame->bytes && connection->fences;
	case FRAME_CREDIT:
	case FRAME_URGENT:
	case FRAME_FENCE:
	case FRAME_STANDBY:
	case FRAME_PING:
	case FRAME_PONG:
	case FRAME_BYE:
		return !frame->bytes;
	default:
		return false;
	}
}

void berth_frame_begin(struct connection *connection)
{
	const struct frame *frame = &connection->frame;
	char reason[160];

	if (likely(frame->consumed >= connection->credit_returned &&
		   frame->consumed <= connection->credit_used && is_valid(connection))) {
		connection->credit_returned = frame->consumed;
		return;
	}
	snprintf(reason, sizeof(reason),
		 "it was cut off for a frame that makes no sense (kind %u, %u bytes at %llu)",
		 frame->kind, frame->bytes, (unsigned long long)frame->offset);
	berth_connection_end(connection, EXIT_DIED, reason);
}

/* Fragments that are already queued must be received first. */
static bool fits_direct_buffer(const struct connection *connection, size_t bytes)
{
	return bytes && connection->direct_bytes >= bytes && STAILQ_EMPTY(&connection->fragments);
}

char *berth_frame_destination(struct connection *connection)
{
	const struct frame *frame = &connection->frame;
	const struct exposure *exposure;

	if (frame->kind == FRAME_MESSAGE)
		return fits_direct_buffer(connection, connection->left) ? connection->direct_buffer
									: NULL;
	exposure = frame->kind == FRAME_PUT ? berth_frame_target(connection) : NULL;
	if (!exposure || exposure->write)
		return NULL;
	return exposure->data + frame->offset + frame->bytes - connection->left;
}

void berth_connection_credit(struct connection *connection, size_t cost)
{
	connection->consumed += cost;
	if (connection->consumed - connection->reported >= connection->net->credit / 2)
		berth_connection_send_owed(connection);
}

static void append_fragment(struct connection *connection, struct queued_fragment *queued,
			    size_t bytes, size_t cost)
{
	queued->withdrawn = connection->frame.kind == FRAME_WITHDRAWN;
	queued->total = queued->withdrawn ? 0 : connection->frame.value;
	queued->bytes = bytes;
	queued->envelope = connection->frame.key;
	queued->cost = cost;
	STAILQ_INSERT_TAIL(&connection->fragments, queued, next);
	store_relaxed(&connection->fragment_count, connection->fragment_count + 1);
	if (is_urgent(queued->envelope))
		connection->urgent_fragments = connection->fragment_count;
}

static bool queue_fragment(struct connection *connection, const char *data, size_t bytes,
			   size_t cost)
{
	struct queued_fragment *queued = malloc(sizeof(*queued) + bytes);

	if (!queued)
		return false;
	memcpy(queued->data, data, bytes);
	append_fragment(connection, queued, bytes, cost);
	return true;
}

void berth_frame_take_fragment(struct connection *connection, struct queued_fragment *queued)
{
	append_fragment(connection, queued, connection->left, connection->left + FRAME_COST);
	connection->message_fragments++;
	connection->message_left -= connection->left;
}

void berth_frame_skip(struct connection *connection)
{
	if (connection->frame.kind == FRAME_MESSAGE)
		berth_connection_credit(connection, connection->left + FRAME_COST);
}

/* At the start of a message that the posted receive matches, its buffer becomes the direct one. */
static bool match_posted_receive(struct connection *connection)
{
	struct message *posted = connection->posted_receive;
	const struct frame *frame = &connection->frame;

	if (!posted || connection->message_left != frame->value || frame->value > posted->bytes ||
	    frame->key != posted->envelope || !STAILQ_EMPTY(&connection->fragments))
		return false;
	connection->posted_receive = NULL;
	connection->direct_buffer = posted->data;
	connection->direct_bytes = posted->bytes = frame->value;
	return true;
}

static bool take_message(struct connection *connection, const char *data, size_t bytes)
{
	size_t cost = bytes + (bytes == connection->left ? FRAME_COST : 0);

	if (match_posted_receive(connection) || fits_direct_buffer(connection, bytes)) {
		if (data != connection->direct_buffer)
			memcpy(connection->direct_buffer, data, bytes);
		connection->direct_buffer += bytes;
		connection->direct_bytes -= bytes;
	} else {
		if (!queue_fragment(connection, data, bytes, cost))
			return false;
		connection->message_fragments++;
		cost = 0; /* It is credited when the application receives it. */
	}
	connection->message_left -= bytes;
	berth_connection_credit(connection, cost);
	return true;
}

/*
 * Frees the queued fragments of a message that was withdrawn, and returns their credit. The first
 * fragment in the queue stays, since a receive may be reading it without the lock.
 */
static bool take_withdrawal(struct connection *connection)
{
	STAILQ_HEAD(, queued_fragment) fragments = STAILQ_HEAD_INITIALIZER(fragments);
	size_t count = connection->fragment_count, cost = 0, kept = 0;
	size_t first = count - min_size(connection->message_fragments, count);

	if (!queue_fragment(connection, "", 0, 0))
		return false;
	STAILQ_CONCAT(&fragments, &connection->fragments);
	for (size_t i = 0; i <= count; i++) {
		struct queued_fragment *queued = STAILQ_FIRST(&fragments);

		STAILQ_REMOVE_HEAD(&fragments, next);
		if (i >= first) {
			cost += queued->cost;
			queued->cost = 0;
		}
		if (i && i >= first && i < count) {
			free(queued);
			continue;
		}
		STAILQ_INSERT_TAIL(&connection->fragments, queued, next);
		kept++;
	}
	store_relaxed(&connection->fragment_count, kept);
	connection->urgent_fragments = min_size(connection->urgent_fragments, kept);
	berth_connection_credit(connection, cost);
	return true;
}

static void write_indirectly(struct connection *connection, const char *data, size_t bytes)
{
	const struct frame *frame = &connection->frame;
	struct exposure *exposure = berth_frame_target(connection);
	size_t offset = frame->offset + frame->bytes - connection->left;

	if (exposure && exposure->write(exposure, offset, data, bytes))
		berth_connection_end(connection, EXIT_DIED, berth_last_error());
}

bool berth_frame_take(struct connection *connection, const char *data, size_t bytes)
{
	char *room;

	if (connection->frame.kind == FRAME_MESSAGE)
		return take_message(connection, data, bytes);
	if (connection->frame.kind == FRAME_WITHDRAWN)
		return take_withdrawal(connection);
	room = bytes ? berth_frame_destination(connection) : NULL;
	if (room && room != data)
		memcpy(room, data, bytes);
	else if (!room && bytes)
		write_indirectly(connection, data, bytes);
	return true;
}

static void end_put(struct connection *connection)
{
	const struct frame *frame = &connection->frame;
	struct exposure *exposure = frame->op ? berth_frame_target(connection) : NULL;

	if (!exposure)
		return;
	change_signal((uint64_t *)(exposure->signals + frame->index * exposure->signal_stride),
		      frame->op, frame->value);
	exposure->signalled(exposure, frame->index);
}

/* A rank that closes because of a death may be heard from before that death is reported. */
static void note_first_dead(const struct job *job, uint64_t first)
{
	uint32_t none = 0;

	if (first && first <= (uint64_t)job->ranks && !job_is_here(job, (int)first - 1))
		compare_exchange(&job->header->first_dead, &none, (uint32_t)first);
}

void berth_frame_end(struct connection *connection)
{
	const struct frame *frame = &connection->frame;
	struct net *net = connection->net;

	switch (frame->kind) {
	case FRAME_WITHDRAWN:
		connection->message_left = 0;
		break;
	case FRAME_URGENT:
		connection->urgent_fragments = connection->fragment_count;
		break;
	case FRAME_PUT:
		end_put(connection);
		break;
	case FRAME_FENCE:
		connection->owed_fences++;
		berth_connection_send_owed(connection);
		break;
	case FRAME_FENCED:
		if (!--connection->fences)
			connection->fences_cover_puts = false;
		net->has_event = true;
		break;

	case FRAME_GONE:
		note_first_dead(net->job, frame->value);
		berth_reports_note_exit(net, (int)frame->offset, frame->op, frame->index);
		break;
	case FRAME_CLOSURE:
		berth_closure_receive(connection);
		break;
	case FRAME_SUSPECT:
		berth_reports_note_suspect(net, (int)frame->offset, frame->op);
		break;
	case FRAME_LOST_PEER:
		berth_reports_note_lost_peer(net, (int)frame->offset, frame->index);
		break;
	case FRAME_STANDBY:
		connection->peer_is_standby = true;
		break;
	case FRAME_PING:
		connection->ping_bytes += sizeof(*frame);
		connection->owes_pong = true;
		berth_connection_send_owed(connection);
		break;
	case FRAME_PONG:
		connection->ping_bytes += sizeof(*frame);
		break;
	case FRAME_BYE:
		note_first_dead(net->job, frame->value);
		berth_connection_take_bye(connection);
		break;
	default:
		break;
	}
}
