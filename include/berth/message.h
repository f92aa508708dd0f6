/* SPDX-License-Identifier: MIT */
/*
 * Messages between the ranks of a communicator.
 *
 * A message may have any length, including zero. Messages from one rank to another arrive in the
 * order in which they were sent, and receives are matched in the order in which they were started.
 * Any kind of send can be paired with any kind of receive, and a rank may send to itself.
 *
 * A message has a tag, which is 0 unless the options give one. A receive matches only messages with
 * its own tag, unless that is BERTH_ANY_TAG.
 *
 * To reach a later message, a pending receive moves the earlier ones from that peer into private
 * memory, including those of other groups. They stay there until they are received. Once 16 MiB
 * from one peer are there, that peer's sends wait for as long as the program keeps receiving those
 * messages. The sends go on if it receives none for a second, or if the thread that was receiving
 * them blocks in another receive from that peer. The pending receive gives -ENOMEM once such
 * messages take about as much memory as the host or the cgroup has left. No message is lost then.
 *
 * A call that times out has sent or received nothing, and may be repeated. A transfer that is
 * making progress does not time out, except for a receive over the network, which the next receive
 * then continues. If a receive already has part of its message, and there is no memory to keep that
 * part for the next receive, it goes on waiting.
 *
 * A message may go from device memory to host memory, or the other way. On a stream, a send of more
 * than 64 KiB may block the stream until the message is received. A blocking receive on a stream
 * writes its status when the call returns, which is before the message has arrived. To learn the
 * length, use a request instead. A request starts when the stream reaches it, but does not block
 * the stream. It has its own result, and cannot be cancelled. Messages in place are for host memory
 * only.
 */
#ifndef BERTH_MESSAGE_H
#define BERTH_MESSAGE_H

#include <berth/comm.h>

#ifdef __cplusplus
extern "C" {
#endif

struct berth_request;

/* It is filled in on failure too. Every call that takes a status also accepts NULL. */
struct berth_status {
	uint32_t size;
	int32_t peer; /* the other rank, or the one that is gone; BERTH_ANY_PEER if none */
	uint64_t bytes; /* the message's length */
	int32_t tag;
	uint32_t reserved;
};

/*
 * Returns once @buffer may be reused. It waits for the receiver only when the pair's queue is full.
 * So two ranks that send long messages to each other at the same time must use berth_isend() or
 * berth_irecv().
 */
BERTH_API int berth_send(struct berth_comm *comm, int peer, const void *buffer, size_t bytes,
			 const struct berth_op_opts *opts, int64_t timeout_ns);

/*
 * A message longer than @capacity gives -EMSGSIZE, with its length in @status, and stays queued.
 * The call may write to all of @buffer, whatever the message's length.
 *
 * With BERTH_ANY_PEER, the senders are served in turn. Each peer that is gone makes one such
 * receive fail, after its last message has been received. Once all peers are gone, every such
 * receive fails.
 */
BERTH_API int berth_recv(struct berth_comm *comm, int peer, void *buffer, size_t capacity,
			 struct berth_status *status, const struct berth_op_opts *opts,
			 int64_t timeout_ns);

/*
 * Waits until there is a message that berth_recv() would match, and describes it
 * in @status without receiving it. A long message may still be withdrawn after
 * that, if its sender cancels it or times out.
 */
BERTH_API int berth_probe(struct berth_comm *comm, int peer, struct berth_status *status,
			  const struct berth_op_opts *opts, int64_t timeout_ns);

/*
 * Waits until the messages and puts that were started for @peer are in its memory. They can then be
 * received even if this rank dies. BERTH_ANY_PEER means all peers. The call fails if a peer goes
 * before it has them.
 */
BERTH_API int berth_flush(struct berth_comm *comm, int peer, int64_t timeout_ns);

/*
 * These start a send or a receive. Leave the buffer alone until the request has ended. Requests
 * make progress in any thread that waits. If none has waited for a millisecond, a background thread
 * takes over.
 */
BERTH_API int berth_isend(struct berth_comm *comm, int peer, const void *buffer, size_t bytes,
			  const struct berth_op_opts *opts, struct berth_request **request);
BERTH_API int berth_irecv(struct berth_comm *comm, int peer, void *buffer, size_t capacity,
			  const struct berth_op_opts *opts, struct berth_request **request);

/*
 * Waits until the request has ended. It then frees the request, sets *@request to NULL, and returns
 * the request's result. After a timeout or a stop, the request is still pending.
 */
BERTH_API int berth_request_wait(struct berth_request **request, struct berth_status *status,
				 int64_t timeout_ns);

/* Like a wait with a timeout of 0, but gives -EINPROGRESS if the request is still pending. */
BERTH_API int berth_request_test(struct berth_request **request, struct berth_status *status);

/*
 * Like a wait for whichever of @count requests ends first. It sets *@index to that request's
 * position, or to @count after a timeout or a stop. It skips entries that are NULL, and gives
 * -ENOENT if all are. The requests may belong to different communicators.
 */
BERTH_API int berth_request_wait_any(struct berth_request **requests, size_t count, size_t *index,
				     struct berth_status *status, int64_t timeout_ns);

/*
 * Waits until all the requests have ended, frees them, and returns the first failure among them.
 * @results and @statuses are NULL, or arrays of @count elements. Set the size field of the first
 * status. After a timeout or a stop, no request has been freed.
 */
BERTH_API int berth_request_wait_all(struct berth_request **requests, size_t count, int *results,
				     struct berth_status *statuses, int64_t timeout_ns);

/*
 * Frees a pending request as if it had never been made, and sets *@request to NULL. A request that
 * has already ended gives -EALREADY; collect its result with a wait. A collective cannot be
 * cancelled, and gives -EBUSY. If a receive already has part of its message, and there is no memory
 * to keep that part, it gives -ENOMEM and stays pending.
 */
BERTH_API int berth_request_cancel(struct berth_request **request);

/*
 * Sending in place: reserve space in shared memory, and write the message there. Then either commit
 * it, with a length up to @bytes, or discard it. The space is aligned to 64 bytes. While it is
 * reserved, other sends to @peer give -EBUSY, in all communicators of the join.
 *
 * A message that is longer than a quarter of the pair's queue uses a separate buffer. That
 * threshold is 256 KiB with up to 4 ranks, and lower with more. Each pair has two such buffers, so
 * a third such reservation waits until the receiver releases one.
 */
BERTH_API int berth_send_reserve(struct berth_comm *comm, int peer, size_t bytes, void **space,
				 const struct berth_op_opts *opts, int64_t timeout_ns);
BERTH_API int berth_send_commit(struct berth_comm *comm, int peer, size_t bytes);
BERTH_API int berth_send_discard(struct berth_comm *comm, int peer);

/*
 * Receiving in place: *@message is aligned to 16 bytes, and is valid until it is released. Until
 * then, other receives from that peer give -EBUSY, in all communicators of the join, and receives
 * from any peer skip that peer. A long message that was not sent in place is first assembled in
 * private memory. With BERTH_ANY_PEER, @status must not be NULL.
 */
BERTH_API int berth_recv_acquire(struct berth_comm *comm, int peer, const void **message,
				 struct berth_status *status, const struct berth_op_opts *opts,
				 int64_t timeout_ns);
BERTH_API int berth_recv_release(struct berth_comm *comm, int peer);

#ifdef __cplusplus
}
#endif

#endif
