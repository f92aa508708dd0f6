/* SPDX-License-Identifier: MIT */
/*
 * Messages between the ranks of a communicator.
 *
 * Messages have any length, zero too, and arrive in the order in which they
 * were sent to that peer. Any way of sending pairs with any way of receiving,
 * and a rank may send to itself. Receives match in the order they were started.
 *
 * A call that times out has sent or received nothing, and may be repeated. A
 * transfer that is moving is not cut short by its timeout, but for a receive over
 * the network, which the next one then continues.
 *
 * Device memory pairs with host memory, either way round. On a stream, a send of
 * over 64 KiB may hold it until the message is received. A status is written when
 * the call returns, before there is a message: to learn the length, use a request.
 * That starts when the stream reaches it but does not hold the stream, has its own
 * result, and cannot be cancelled. Messages in place are for host memory only.
 */
#ifndef BERTH_MESSAGE_H
#define BERTH_MESSAGE_H

#include <berth/comm.h>

#ifdef __cplusplus
extern "C" {
#endif

struct berth_request;

/* Filled in on failure too. Wherever one is asked for, NULL will do. */
struct berth_status {
	uint32_t size;
	int32_t peer; /* the other rank, or the one that is gone; BERTH_ANY_PEER if none */
	uint64_t bytes; /* the message's length */
};

/*
 * Returns once @buffer may be reused. That waits for the receiver only when the
 * pair's queue is full, so two ranks that send much to each other at once need
 * berth_isend() or berth_irecv().
 */
BERTH_API int berth_send(struct berth_comm *comm, int peer, const void *buffer, size_t bytes,
			 const struct berth_op_opts *opts, int64_t timeout_ns);

/*
 * A message longer than @capacity gives -EMSGSIZE, with its length in @status,
 * and stays queued. All of @buffer may be written, whatever the message's length.
 *
 * With BERTH_ANY_PEER the senders take turns. Each peer that is gone fails one
 * such receive, after its last message; when all are gone, every one fails.
 */
BERTH_API int berth_recv(struct berth_comm *comm, int peer, void *buffer, size_t capacity,
			 struct berth_status *status, const struct berth_op_opts *opts,
			 int64_t timeout_ns);

/*
 * Start a send or a receive. The buffer is berth's until the request ends.
 * Requests advance while the rank waits in any call on the same communicator,
 * and in berth_comm_arm().
 */
BERTH_API int berth_isend(struct berth_comm *comm, int peer, const void *buffer, size_t bytes,
			  const struct berth_op_opts *opts, struct berth_request **request);
BERTH_API int berth_irecv(struct berth_comm *comm, int peer, void *buffer, size_t capacity,
			  const struct berth_op_opts *opts, struct berth_request **request);

/*
 * Once the request has ended, frees it, sets *@request to NULL and returns its
 * result. After a timeout or a stop it is still pending.
 */
BERTH_API int berth_request_wait(struct berth_request **request, struct berth_status *status,
				 int64_t timeout_ns);

/*
 * Frees a pending request as if it had never been made, and sets *@request to
 * NULL. One that has ended gives -EALREADY: collect it with a wait.
 */
BERTH_API int berth_request_cancel(struct berth_request **request);

/*
 * Sending in place: reserve space in shared memory, write there, then commit
 * at most as many bytes, or discard. The space is aligned to 64 bytes. While it
 * is reserved, other sends to @peer give -EBUSY. Of reservations that are long for
 * the pair's queue (over 256 KiB up to 4 ranks, less with more), two can be unread.
 */
BERTH_API int berth_send_reserve(struct berth_comm *comm, int peer, size_t bytes, void **space,
				 const struct berth_op_opts *opts, int64_t timeout_ns);
BERTH_API int berth_send_commit(struct berth_comm *comm, int peer, size_t bytes);
BERTH_API int berth_send_discard(struct berth_comm *comm, int peer);

/*
 * Receiving in place: *@message is valid, and aligned to 16 bytes, until it is
 * released. Meanwhile other receives from that peer give -EBUSY, and those from
 * any peer pass it over. A long message that was not sent in place is put
 * together in private memory first. BERTH_ANY_PEER takes a @status.
 */
BERTH_API int berth_recv_acquire(struct berth_comm *comm, int peer, const void **message,
				 struct berth_status *status, const struct berth_op_opts *opts,
				 int64_t timeout_ns);
BERTH_API int berth_recv_release(struct berth_comm *comm, int peer);

#ifdef __cplusplus
}
#endif

#endif
