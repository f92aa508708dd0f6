/* SPDX-License-Identifier: MIT */
/* What receive.c shares with unexpected.c and senders.c. */
#ifndef BERTH_COMM_RECEIVE_H
#define BERTH_COMM_RECEIVE_H

#include "comm.h"

static __hot_inline void set_sender(struct berth_request *request, const struct pair *pair,
				    uint64_t envelope, size_t bytes)
{
	request->peer = request->comm->rank_of[pair->link.peer];
	request->tag = (int)envelope;
	request->message.bytes = bytes;
}

static inline void unbind(struct berth_request *request)
{
	request->bound_to->receiving = NULL;
	request->bound_to = NULL;
	request->peer = request->wanted_peer;
	request->tag = request->wanted_tag;
	request->message.bytes = request->message.done = 0;
}

/* The senders take turns. A caller that comes back for the same message must get it, though. */
static __hot_inline int end_receive(struct pair *pair, struct berth_request *request, int result)
{
	if (unlikely(request->wanted_peer == BERTH_ANY_PEER)) {
		struct berth_comm *comm = request->comm;
		int step = result != -EMSGSIZE && request->kind != REQUEST_PROBE;

		comm->worker->next_turn = (pair->link.peer + step) % comm->worker->job.ranks;
		comm->next_turn = (comm->rank_of[pair->link.peer] + step) % comm->ranks;
	}
	berth_request_end(request, result);
	return POLL_PROGRESSED;
}

static inline __cold int explain_too_long(const struct berth_request *request)
{
	return fail(
		-EMSGSIZE,
		"the message from rank %d has %zu bytes but the buffer has %zu; it is still queued",
		request->peer, request->message.bytes, request->capacity);
}

/* Adds a fragment to the message, and returns a poll result. */
static __hot_inline int gather(struct link *link, const struct fragment *fragment,
			       struct message *message)
{
	const struct kernels *kernels = link->job->endpoint.kernels;
	size_t at = fragment_offset(link, message->bytes, message->done, fragment->bytes);

	if (unlikely(fragment->bytes > message->bytes - message->done))
		return fail(-EPROTO,
			    "shared memory is damaged: rank %d sent more than its message holds",
			    link->peer);
	message->done += fragment->bytes;
	if (unlikely(at >= CACHED_BYTES) && fragment->bytes >= MIN_KERNEL_COPY)
		kernels->stream(message->data + at, fragment->data, fragment->bytes);
	else
		copy_bytes(kernels, message->data + at, fragment->data, fragment->bytes);
	link->transport->consume(link);
	return message->done == message->bytes ? 0 : POLL_PROGRESSED;
}

/* Reads on in a message that has begun. Gives -ENODATA if the rest will never come. */
static __hot_inline int read_more(struct link *link, struct message *message)
{
	struct fragment fragment;
	int ret = link->transport->peek(link, &fragment);
	size_t bytes;

	if (likely(!ret && !fragment.withdrawn))
		return gather(link, &fragment, message);
	if (!ret)
		link->transport->consume(link);
	if (ret <= 0 || link->error)
		return ret < 0 ? ret : -ENODATA;
	if (!link->transport->fetch)
		return POLL_AGAIN;
	bytes = link->transport->fetch(link, message->data + message->done,
				       message->bytes - message->done);
	message->done += bytes;
	return message->done == message->bytes ? 0 : bytes ? POLL_PROGRESSED : POLL_AGAIN;
}

/* unexpected.c. Those that give an int give a poll result. */

/* Starts to copy the message whose first @fragment was just peeked into private memory. */
int berth_unexpected_start(struct pair *pair, const struct fragment *fragment);
/* Reads on in that message. Gives POLL_BUSY if it is now whole and no receive is waiting for it. */
int berth_unexpected_advance(struct pair *pair);
/* Whether so much is in private memory, and is being taken, that the sender should wait. */
bool berth_pair_is_throttled(const struct pair *pair);
/* Returns the one that a new receive gets, or NULL. */
struct unexpected *berth_unexpected_find(const struct berth_request *request);
/* Ends @request with a whole message in private memory, which it takes if it can. */
int berth_unexpected_deliver(struct berth_request *request, struct unexpected *copy);

/* senders.c. Both give a poll result. */

/* The next message cannot be read, so the oldest receive that might have matched it fails. */
__cold int berth_receives_fail_oldest(struct pair *pair, int error);
/* All that the peer sent has been read, so no receive from a member that is gone can match. */
__cold int berth_receives_fail_departed(struct pair *pair);

#endif
