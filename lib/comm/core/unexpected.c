// SPDX-License-Identifier: MIT
/*
 * Messages that are read into private memory, until a receive takes them.
 *
 * A pending receive must be able to reach its message however much was sent before it, so a fixed
 * limit on this memory could deadlock. The pair is therefore throttled only while the program keeps
 * taking these messages, which means that it will reach the later ones anyway. Otherwise the memory
 * grows, and the receive fails before the host or the cgroup is full.
 */
#include "receive.h"

/* With this much from one peer in private memory, each message that is taken throttles the pair. */
#define THROTTLE_BYTES (16 * MIB)
#define THROTTLE_NS BERTH_SEC
/* Reading the memory limits is slow, so it is done once for this much growth. */
#define UNCHECKED_BYTES (8 * MIB)

/* It leaves as much free as is held already, for the program and for the other ranks. */
static __cold int check_room(struct pair *pair, size_t bytes)
{
	struct worker *worker = worker_of(pair);
	int ret = berth_memory_check_room(min_size(bytes, MAX_BYTES) + worker->unexpected_bytes);

	if (ret)
		return fail(
			ret,
			"out of memory for a message of %zu bytes from rank %d: %zu bytes of messages that have not been received are in private memory already; receive those first, or raise the memory limit",
			bytes, pair->link.peer, worker->unexpected_bytes);
	worker->checked_bytes = worker->unexpected_bytes + bytes;
	return 0;
}

static int start_partial(struct pair *pair, uint64_t envelope, size_t bytes)
{
	struct worker *worker = worker_of(pair);
	struct unexpected *partial;

	if (worker->unexpected_bytes + bytes > worker->checked_bytes + UNCHECKED_BYTES) {
		int ret = check_room(pair, bytes);

		if (ret)
			return ret;
	}
	partial = malloc(sizeof(*partial) + bytes);
	if (!partial)
		return fail(-ENOMEM, "out of memory for a message of %zu bytes from rank %d", bytes,
			    pair->link.peer);
	*partial = (struct unexpected){
		.message = { .data = partial->data, .bytes = bytes, .envelope = envelope },
		.pair = pair,
	};
	pair->partial = partial;
	pair->unexpected_bytes += sizeof(*partial) + bytes;
	worker->unexpected_bytes += sizeof(*partial) + bytes;
	return 0;
}

void berth_unexpected_free(struct unexpected *copy)
{
	size_t bytes = sizeof(*copy) + copy->message.bytes;
	struct pair *pair = copy->pair;
	struct worker *worker = worker_of(pair);

	pair->unexpected_bytes -= bytes;
	if (!pair->unexpected_bytes)
		pair->throttled_until = 0;
	worker->unexpected_bytes -= bytes;
	worker->checked_bytes = min_size(worker->checked_bytes, worker->unexpected_bytes);
	free(copy);
}

bool berth_pair_is_throttled(const struct pair *pair)
{
	return pair->unexpected_bytes >= THROTTLE_BYTES && berth_now_ns() < pair->throttled_until;
}

static void unthrottle(struct pair *pair)
{
	if (pair->throttled_until && pthread_equal(pair->consumer, pthread_self()))
		pair->throttled_until = 0;
}

void berth_receive_unthrottle(const struct berth_request *request)
{
	const struct berth_comm *comm = request->comm;

	if (!request->queued || request->kind == REQUEST_SEND || request->kind == REQUEST_OTHER)
		return;
	if (request->wanted_peer != BERTH_ANY_PEER)
		unthrottle(comm->members[request->wanted_peer].pair);
	else
		for (int rank = 0; rank < comm->ranks; rank++)
			unthrottle(comm->members[rank].pair);
}

static int drop_partial(struct pair *pair)
{
	berth_unexpected_free(pair->partial);
	pair->partial = NULL;
	return POLL_PROGRESSED;
}

int berth_receive_give_back(struct berth_request *request)
{
	const struct message *message = &request->message;
	struct pair *pair = request->bound_to;
	size_t start = fragment_offset(&pair->link, message->bytes, 0, message->done);
	int ret = start_partial(pair, make_envelope(request->comm->context, request->tag),
				message->bytes);

	if (ret)
		return ret;
	memcpy(pair->partial->data + start, message->data + start, message->done);
	pair->partial->message.done = message->done;
	unbind(request);
	wake_waiters(request->comm->worker);
	return 0;
}

int berth_unexpected_deliver(struct berth_request *request, struct unexpected *copy)
{
	struct pair *pair = copy->pair;

	set_sender(request, pair, copy->message.envelope, copy->message.bytes);
	if (request->kind == REQUEST_PROBE)
		return end_receive(pair, request, 0);
	if (request->kind == REQUEST_RECEIVE && copy->message.bytes > request->capacity)
		return end_receive(pair, request, explain_too_long(request));
	if (copy == pair->partial) {
		pair->partial = NULL;
	} else {
		berth_match_remove_message(copy);
		if (pair->unexpected_bytes >= THROTTLE_BYTES) {
			pair->throttled_until = berth_now_ns() + THROTTLE_NS;
			pair->consumer = pthread_self();
		}
	}
	if (request->kind == REQUEST_ACQUIRE) {
		request->message.data = copy->data;
		pair->acquired_by = request->comm;
		pair->acquired_copy = copy;
	} else {
		memcpy(request->message.data, copy->data, copy->message.bytes);
		berth_unexpected_free(copy);
	}
	return end_receive(pair, request, 0);
}

int berth_unexpected_advance(struct pair *pair)
{
	struct unexpected *partial = pair->partial;
	struct berth_request *request = berth_match_find_receive(pair, partial->message.envelope);
	int ret;

	if (partial->message.done < partial->message.bytes) {
		ret = read_more(&pair->link, &partial->message);
		if (ret == -ENODATA)
			return drop_partial(pair);
		if (ret)
			return ret < 0 ? berth_receives_fail_oldest(pair, ret) : ret;
	}
	if (request)
		return request->bound_to ? POLL_AGAIN : berth_unexpected_deliver(request, partial);
	ret = berth_match_add_message(pair, partial);
	if (ret)
		return berth_receives_fail_oldest(pair, ret);
	pair->partial = NULL;
	return POLL_BUSY;
}

int berth_unexpected_start(struct pair *pair, const struct fragment *fragment)
{
	int ret = start_partial(pair, fragment->envelope, fragment->total);

	ret = ret ?: gather(&pair->link, fragment, &pair->partial->message);
	return ret < 0 ? berth_receives_fail_oldest(pair, ret) : POLL_PROGRESSED;
}

/* Sets the pair's next message aside if it has arrived whole and @request matches it. */
static void set_aside_match(struct pair *pair, const struct berth_request *request)
{
	struct fragment fragment;

	if (pair->receiving || pair->partial || pair->bytes_to_skip || has_receives(pair) ||
	    pair->link.transport->peek(&pair->link, &fragment) || fragment.withdrawn ||
	    fragment.bytes != fragment.total || fragment.envelope >> 32 != request->comm->context)
		return;
	if (request->wanted_tag == BERTH_ANY_TAG ? (int)fragment.envelope >= 0
						 : (int)fragment.envelope == request->wanted_tag)
		berth_unexpected_start(pair, &fragment);
	if (pair->partial)
		berth_unexpected_advance(pair);
}

/* A sender keeps its turn even if only the messages of others have been set aside. */
struct unexpected *berth_unexpected_find(const struct berth_request *request)
{
	struct berth_comm *comm = request->comm;
	struct unexpected *message = NULL;
	int tag = request->wanted_tag;

	if (request->wanted_peer != BERTH_ANY_PEER)
		return berth_match_find_message(comm, request->wanted_peer, tag);
	for (int i = 0; !message && i < comm->ranks; i++) {
		int peer = (comm->next_turn + i) % comm->ranks;
		struct pair *pair = comm->members[peer].pair;

		if (pair->acquired_by)
			continue;
		if (!berth_match_find_message(comm, peer, tag) && !pair->link.fifo)
			set_aside_match(pair, request);
		message = berth_match_find_message(comm, peer, tag);
	}
	return message;
}

bool berth_pair_has_message(struct pair *pair)
{
	struct fragment fragment;

	return (pair->partial && pair->partial->message.done == pair->partial->message.bytes) ||
	       pair->link.transport->peek(&pair->link, &fragment) != POLL_AGAIN;
}

/* The library's own messages may wait long for the call that takes them, so they are set aside. */
static bool set_aside_own_message(struct pair *pair)
{
	struct fragment fragment;

	if (pair->receiving || pair->bytes_to_skip || has_receives(pair))
		return false;
	if (pair->partial)
		return (int)pair->partial->message.envelope < 0 &&
		       berth_unexpected_advance(pair) != POLL_AGAIN;
	return !pair->link.transport->peek(&pair->link, &fragment) && !fragment.withdrawn &&
	       (int)fragment.envelope < 0 && berth_unexpected_start(pair, &fragment) != POLL_AGAIN;
}

bool berth_pair_has_user_message(struct pair *pair)
{
	const struct unexpected *message;

	while (set_aside_own_message(pair))
		continue;
	TAILQ_FOREACH(message, &pair->unexpected, in_pair)
		if ((int)message->message.envelope >= 0)
			return true;
	return berth_pair_has_message(pair);
}
