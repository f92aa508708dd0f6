/* SPDX-License-Identifier: MIT */
/* Requests: the operations that are in progress. */
#ifndef BERTH_COMM_REQUEST_H
#define BERTH_COMM_REQUEST_H

#include <berth/message.h>

#include "../transport/transport.h"

struct match_queue;
struct op;
struct pair;
struct worker;

enum request_kind {
	REQUEST_SEND,
	REQUEST_RECEIVE,
	REQUEST_ACQUIRE, /* a receive in place */
	REQUEST_PROBE,
	REQUEST_OTHER, /* a collective, or an operation on a stream; its own code ends it */
};

/* How the layers above take part in a request. */
struct request_hooks {
	/* For REQUEST_OTHER: advances it, as berth_request_poll() does. May be NULL. */
	int (*poll)(struct berth_request *request);
	/* For REQUEST_OTHER: as berth_request_explain(). */
	int (*explain)(const struct berth_request *request, int ret);
	/* For a send on a GPU stream: whether the stream has reached it. */
	bool (*is_ready)(const struct berth_request *request);
	/* For such a send, once it is ready: replaces the transport's send. */
	int (*send)(struct link *link, struct berth_request *request);
	/*
	 * For such a receive: takes the message that was just peeked, and returns a poll result. It
	 * gives -ENOENT if the message is to be read like any other.
	 */
	int (*claim)(struct berth_request *request);
};

struct berth_request {
	struct berth_comm *comm;
	struct message message; /* A receive in place gets its result in @message.data. */
	size_t capacity;
	int wanted_peer, wanted_tag; /* either may be a wildcard */
	int peer, tag; /* of the message that it has matched */
	uint8_t kind; /* enum request_kind */
	bool whole; /* the message must be sent in one piece */
	bool queued, ended;
	bool is_users; /* it was returned by a non-blocking call */
	uint8_t collective_kind; /* enum operation_kind, if it is a collective; @capacity is its
				    size */
	uint32_t sequence; /* of that collective */
	int result;
	struct pair *bound_to; /* the pair whose message it has begun to receive */
	uint64_t order; /* in which it was posted or, once it has ended, in which it did so */
	size_t done_when_watched;
	uint64_t started_at; /* in ticks, if the user or a stream has started it; otherwise 0 */
	char *error_text; /* kept until the request is collected */
	const struct request_hooks *hooks;
	struct op *op; /* that @hooks act on */

	struct match_queue *queue;
	TAILQ_ENTRY(berth_request) in_queue;
	TAILQ_ENTRY(berth_request) in_pair; /* or, from any peer, in the worker's list */
	LIST_ENTRY(berth_request) in_comm;
};

TAILQ_HEAD(request_queue, berth_request);

/* Negative tags other than BERTH_ANY_TAG are the library's own, and no wildcard matches them. */
#define COLLECTIVE_TAG (-3)

static inline uint64_t make_envelope(uint32_t context, int tag)
{
	return (uint64_t)context << 32 | (uint32_t)tag;
}

/* Call it when a send or a receive is posted. */
static __hot_inline void note_start(struct berth_request *request)
{
	if (request->is_users || unlikely(request->hooks))
		request->started_at = read_ticks();
}

/* All of these need the worker's lock. */

/* request.c */

/* Returns a copy of @model that belongs to its communicator, or NULL with the error message set. */
struct berth_request *berth_request_create(const struct berth_request *model);
/* Records the result, with this thread's error message, and wakes whoever waits for it. */
void berth_request_end(struct berth_request *request, int result);
/* Frees a request from berth_request_create() that is in no queue. */
void berth_request_free(struct berth_request *request);
/* Returns the result of one that has ended, and sets the error message. */
int berth_request_result(struct berth_request *request);
/*
 * Takes a send or a receive out of its queue, as if it had never been posted. If there is no memory
 * to keep the half of a message that a receive has, that message is dropped.
 */
void berth_request_withdraw(struct berth_request *request);
/* Advances it. Only its own progress gives POLL_PROGRESSED. */
int berth_request_poll(struct berth_request *request);
/* Waits until it has ended. Gives only the wait's error, with no error message. */
int berth_request_await(struct berth_request *request, int64_t timeout_ns);
/* If @ret is a timeout or an interruption, says what the request was waiting for. */
__cold int berth_request_explain(const struct berth_request *request, int ret);

/* send.c */

/* Checks that a message can be sent, connects if need be, and describes it in @model. */
int berth_send_prepare(struct berth_comm *comm, int peer, int tag, const void *buffer, size_t bytes,
		       struct berth_request *model);
void berth_send_post(struct berth_request *request);
void berth_send_dequeue(struct berth_request *request);
int berth_send_blocking(struct berth_comm *comm, int peer, int tag, const void *buffer,
			size_t bytes, int64_t timeout_ns);
/* Returns whether anything moved. */
bool berth_sends_advance(struct pair *pair);
int berth_space_reserve(struct berth_comm *comm, int peer, int tag, size_t bytes, void **space,
			int64_t timeout_ns);
int berth_space_commit(struct berth_comm *comm, int peer, size_t bytes);
int berth_space_discard(struct berth_comm *comm, int peer);

/* flush.c */

int berth_flush_peers(struct berth_comm *comm, int peer, int64_t timeout_ns);

/* receive.c */

static __hot_inline struct berth_request describe_receive(struct berth_comm *comm,
							  enum request_kind kind, int peer, int tag,
							  void *buffer, size_t capacity)
{
	static char nothing;

	return (struct berth_request){
		.comm = comm,
		.kind = kind,
		.message.data = buffer ? buffer : &nothing,
		.capacity = capacity,
		.wanted_peer = peer,
		.wanted_tag = tag,
		.peer = peer,
		.tag = tag,
	};
}

/* It may end at once. After an error it has not been posted. */
int berth_receive_post(struct berth_request *request);
int berth_receive_blocking(struct berth_request *request, int64_t timeout_ns);
/* Returns whether anything moved. */
bool berth_receives_advance(struct pair *pair);
/* Drops the message of which @request has a part. */
void berth_receive_abandon(struct berth_request *request);
int berth_acquired_release(struct berth_comm *comm, int peer);

/* unexpected.c */

/* Keeps the part of a message that @request has, for the next receive. It may lack the memory. */
int berth_receive_give_back(struct berth_request *request);
/*
 * Call it before blocking for @request. If that is a receive, and this thread is the one that takes
 * the sender's messages from private memory, throttling the sender would only delay it.
 */
void berth_receive_unthrottle(const struct berth_request *request);
/* Whether the pair's next message is whole in private memory, or a peek would not have to wait. */
bool berth_pair_has_message(struct pair *pair);
/* Whether a receive of the user's could get something from a pair with no acquired message. */
bool berth_pair_has_user_message(struct pair *pair);

/* senders.c */

/* Frees each receive from any peer whose sender has stalled, if another has a message. */
void berth_receives_unstick(struct worker *worker);
/* Fails the receives from any peer for which no sender is left. */
void berth_receives_check_senders(struct worker *worker);

/* skip.c */

/* Skips the next fragment of a message that is being skipped, and returns a poll result. */
int berth_skip_fragment(struct pair *pair);
/* Starts to skip the message that was just peeked, if it is for no open communicator. */
bool berth_skip_if_stale(struct pair *pair, const struct fragment *first);
/* Skips those that are next in the queues that no receive is reading. */
void berth_skip_stale_messages(struct worker *worker);

#endif
