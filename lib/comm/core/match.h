/* SPDX-License-Identifier: MIT */
/*
 * Matching messages with receives.
 *
 * There is a queue for each communicator, peer and tag, and for the wildcards. A message looks at
 * the first receive of up to four queues, and a receive at the first message of one. So the time
 * does not depend on how much else is waiting.
 *
 * No posted receive matches a message that is in these queues.
 */
#ifndef BERTH_COMM_MATCH_H
#define BERTH_COMM_MATCH_H

#include "request.h"

/* A message in private memory: it came before its receive, or a receive gave it back. */
struct unexpected {
	struct message message;
	struct berth_comm *comm;
	struct pair *pair;
	struct match_queue *queue;
	TAILQ_ENTRY(unexpected) in_queue, in_any_tag, in_pair;
	char data[] __attribute__((aligned(16)));
};

TAILQ_HEAD(unexpected_queue, unexpected);

/* Frees a message that is in no queue. It is in unexpected.c. */
void berth_unexpected_free(struct unexpected *copy);

struct match_queue {
	struct request_queue receives;
	struct unexpected_queue messages;
};

static inline void match_queue_init(struct match_queue *queue)
{
	TAILQ_INIT(&queue->receives);
	TAILQ_INIT(&queue->messages);
}

int berth_match_add_receive(struct berth_request *request);
void berth_match_remove_receive(struct berth_request *request);
/* Whether a message from @pair is for a communicator that this rank has. */
bool berth_match_has_comm(const struct pair *pair, uint64_t envelope);
/* Returns the oldest receive for a message from @pair, or NULL. */
struct berth_request *berth_match_find_receive(const struct pair *pair, uint64_t envelope);

/* Takes over a whole message. One for a communicator that is closed is dropped. */
int berth_match_add_message(struct pair *pair, struct unexpected *message);
void berth_match_remove_message(struct unexpected *message);
/* Returns the oldest message from @peer for a receive of @tag, or NULL. */
struct unexpected *berth_match_find_message(struct berth_comm *comm, int peer, int tag);
/* Frees the messages of a communicator that is closing. */
void berth_match_close(struct berth_comm *comm);

#endif
