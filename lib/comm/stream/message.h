/* SPDX-License-Identifier: MIT */
/* A send or a receive on a stream. */
#ifndef BERTH_COMM_STREAM_MESSAGE_H
#define BERTH_COMM_STREAM_MESSAGE_H

#include "../transport/p2p/fifo.h"
#include "stream.h"

enum send_phase {
	SEND_WAITING, /* for its turn in the pair's queue */
	SEND_OFFERED,
	SEND_COPYING, /* to the place that the receiver has granted */
	SEND_COPIED,
	SEND_STAGING, /* the offer has ended, so it is copied to host memory */
	SEND_STAGED,
};

struct message_op {
	struct op op;
	struct berth_request *request; /* NULL once its result has been collected */
	char *buffer;
	size_t bytes; /* of the buffer */
	size_t total; /* of the message */
	bool is_exact; /* a receive fails unless those are equal */
	/* What the request sends or receives: the op's staging memory, or else private memory. */
	char *on_host;

	/* The rest is for long messages. */
	struct fifo *fifo; /* NULL if the message is staged whole */
	int peer;
	struct staging bounce; /* the worker's, while this op has it */
	int64_t grace_until; /* or 0 */

	enum send_phase phase;

	size_t reserved; /* in the receive pool */
	struct grant in_window; /* the receive buffer, if it is in a window */
	bool is_granted_in_place, was_copied;
	struct pool_space space; /* that holds the message */
};

static inline struct message_op *message_of(const struct op *op)
{
	return container_of(op, struct message_op, op);
}

/* message.c */

/* Takes the result of the op's own send or receive, and returns a poll result. */
int berth_message_collect(struct message_op *message);
/* The end() of every kind of message. */
void berth_message_end(struct op *op, int result);

/* long_message.c: what the two ends share */

/* Makes sure that the message can go through host memory. It may release the lock meanwhile. */
int berth_long_message_prepare(struct message_op *message);
/* The first step copies what berth_long_message_set_copy() was given, or else nothing. */
int berth_long_message_queue(struct op *op, uint32_t step, struct gpu_stream *stream);
void berth_long_message_set_copy(struct message_op *message, void *to, const void *from,
				 size_t bytes);
/* Returns registered memory for the message, or NULL while another op has it. */
const struct staging *berth_long_message_get_staging(struct message_op *message);
/* Gives that memory back, once no stream uses it. */
void berth_long_message_put_staging(struct message_op *message);
/* Whether the message has waited so long that going through host memory would have been as fast. */
bool berth_long_message_is_overdue(struct message_op *message, size_t bytes);
void berth_long_message_destroy(struct message_op *message, bool is_past);

/* long_send.c */

extern const struct op_type berth_long_send_type;

/* The send() of its request. */
int berth_long_send_transmit(struct link *link, struct message_op *message);

/* long_receive.c */

extern const struct op_type berth_long_receive_type;

/* It may release the lock meanwhile. */
int berth_long_receive_prepare(struct message_op *message);
/* The claim() of its request. */
int berth_long_receive_claim(struct message_op *message);

#endif
