/* SPDX-License-Identifier: MIT */
/*
 * Collectives. All ranks of a communicator must call the same ones in the same order.
 *
 * If the ranks' arguments disagree, or one rank's are invalid, all ranks get -EINVAL and the
 * communicator stays usable. Once any rank is gone, all collectives fail. If a collective fails on
 * one rank because it cannot reach another, it also fails on the rest, with -EHOSTUNREACH.
 *
 * After a timeout the collective is still in progress, and still owns its buffers. Repeat the call
 * with the same arguments to continue it. Until it ends, any other collective gives -EBUSY. If the
 * buffers have changed meanwhile, the repeated call gives -EINVAL, and so does the call on every
 * rank that still needed their data.
 *
 * Each collective has a non-blocking form, which returns a request of <berth/message.h>. Any number
 * may be in flight. Blocking and non-blocking collectives run in the order of their calls. Arrays
 * of counts and offsets are copied. If several threads call collectives on one communicator, they
 * must keep the same order on every rank.
 *
 * Buffers must not overlap, except in the in-place forms that are named below. A buffer that has
 * offsets counts from its pointer to the end of its last part. If all ranks are on one host and
 * their buffers are in one window, long data is moved without staging. If such a collective fails,
 * it first waits for any peer that is still reading or writing this rank's buffers.
 *
 * With device memory, a collective is ordered on a stream. If every rank has a GPU, then either all
 * ranks give device memory or none does. A reduction gives the same bits on a GPU as on the host. A
 * non-blocking collective starts when its stream reaches it, but does not block the stream. Ranks
 * that share several communicators must start their collectives on device memory in the same order
 * across all of them. Ranks that share both a process and a GPU must use the non-blocking forms on
 * a stream, and otherwise get -EDEADLK.
 */
#ifndef BERTH_COLLECTIVE_H
#define BERTH_COLLECTIVE_H

#include <berth/message.h>

#ifdef __cplusplus
extern "C" {
#endif

enum berth_type {
	BERTH_F32 = 1,
	BERTH_F64 = 2,
	BERTH_F16 = 3,
	BERTH_BF16 = 4,
	BERTH_I32 = 5,
	BERTH_I64 = 6,
	BERTH_I8 = 7,
	BERTH_U8 = 8,
	BERTH_I16 = 9,
};

/*
 * Values are combined in rank order, so every rank gets the same bits on every run and every
 * instruction set. f16 and bf16 are combined in f32, and are rounded once at the end. In a job on
 * several hosts, each host's values are combined first. The hosts' results are then combined in an
 * order that depends only on the number of hosts. A NaN in any input gives the default quiet NaN.
 * Integer sums and products wrap around. Integer averages do not overflow, and are rounded towards
 * zero.
 */
enum berth_reduce_op {
	BERTH_SUM = 1,
	BERTH_MIN = 2,
	BERTH_MAX = 3,
	BERTH_AVG = 4,
	BERTH_PROD = 5,
	/* Bitwise, and only for integer types. */
	BERTH_AND = 6,
	BERTH_OR = 7,
	BERTH_XOR = 8,
};

/* Returns the bytes in one element, or 0 for an unknown type. */
BERTH_API size_t berth_type_size(enum berth_type type);

BERTH_API int berth_barrier(struct berth_comm *comm, const struct berth_op_opts *opts,
			    int64_t timeout_ns);

/* Copies @bytes from the @buffer of rank @root to the @buffer of every other rank. */
BERTH_API int berth_broadcast(struct berth_comm *comm, void *buffer, size_t bytes, int root,
			      const struct berth_op_opts *opts, int64_t timeout_ns);

/*
 * Each rank sends @bytes, and @recv gets them all in rank order. In a gather, only the root's @recv
 * is used. In place: @send is the rank's own part of @recv.
 */
BERTH_API int berth_gather(struct berth_comm *comm, const void *send, void *recv, size_t bytes,
			   int root, const struct berth_op_opts *opts, int64_t timeout_ns);
BERTH_API int berth_allgather(struct berth_comm *comm, const void *send, void *recv, size_t bytes,
			      const struct berth_op_opts *opts, int64_t timeout_ns);

/*
 * Rank r sends @bytes[r], which go to @offsets[r] in @recv. All ranks give the same array @bytes.
 * In every call that takes offsets, NULL means that the parts are contiguous and in rank order.
 */
BERTH_API int berth_allgatherv(struct berth_comm *comm, const void *send, void *recv,
			       const size_t *bytes, const size_t *offsets,
			       const struct berth_op_opts *opts, int64_t timeout_ns);

/*
 * The root's @send holds @bytes for each rank, and the other ranks' @send is not used. In place:
 * the root's @recv is its own part of @send.
 */
BERTH_API int berth_scatter(struct berth_comm *comm, const void *send, void *recv, size_t bytes,
			    int root, const struct berth_op_opts *opts, int64_t timeout_ns);

/* Combines the ranks' @count elements into the root's @recv. In place: @send equals @recv. */
BERTH_API int berth_reduce(struct berth_comm *comm, const void *send, void *recv, size_t count,
			   enum berth_type type, enum berth_reduce_op op, int root,
			   const struct berth_op_opts *opts, int64_t timeout_ns);

/* Combines the ranks' @count elements into every rank's @recv. In place: @send equals @recv. */
BERTH_API int berth_allreduce(struct berth_comm *comm, const void *send, void *recv, size_t count,
			      enum berth_type type, enum berth_reduce_op op,
			      const struct berth_op_opts *opts, int64_t timeout_ns);

/*
 * @send holds @count elements for each rank. @recv gets this rank's part, reduced over all ranks.
 * In place: @recv is the rank's own part of @send.
 */
BERTH_API int berth_reduce_scatter(struct berth_comm *comm, const void *send, void *recv,
				   size_t count, enum berth_type type, enum berth_reduce_op op,
				   const struct berth_op_opts *opts, int64_t timeout_ns);

/* The part of rank r has @counts[r] elements, and begins at element @offsets[r] of @send. */
BERTH_API int berth_reduce_scatterv(struct berth_comm *comm, const void *send, void *recv,
				    const size_t *counts, const size_t *offsets,
				    enum berth_type type, enum berth_reduce_op op,
				    const struct berth_op_opts *opts, int64_t timeout_ns);

/*
 * Sends @send_bytes[r] to each rank r, and receives @recv_bytes[r] from it, which must equal what r
 * sends. The parts are contiguous and in rank order.
 */
BERTH_API int berth_alltoall(struct berth_comm *comm, const void *send, const size_t *send_bytes,
			     void *recv, const size_t *recv_bytes, const struct berth_op_opts *opts,
			     int64_t timeout_ns);

/* The same, with an offset in bytes for each part. The parts in @recv must not overlap. */
BERTH_API int berth_alltoallv(struct berth_comm *comm, const void *send, const size_t *send_bytes,
			      const size_t *send_offsets, void *recv, const size_t *recv_bytes,
			      const size_t *recv_offsets, const struct berth_op_opts *opts,
			      int64_t timeout_ns);

/* The non-blocking forms. A call that fails makes no request. */
BERTH_API int berth_ibarrier(struct berth_comm *comm, const struct berth_op_opts *opts,
			     struct berth_request **request);
BERTH_API int berth_ibroadcast(struct berth_comm *comm, void *buffer, size_t bytes, int root,
			       const struct berth_op_opts *opts, struct berth_request **request);
BERTH_API int berth_igather(struct berth_comm *comm, const void *send, void *recv, size_t bytes,
			    int root, const struct berth_op_opts *opts,
			    struct berth_request **request);
BERTH_API int berth_iallgather(struct berth_comm *comm, const void *send, void *recv, size_t bytes,
			       const struct berth_op_opts *opts, struct berth_request **request);
BERTH_API int berth_iallgatherv(struct berth_comm *comm, const void *send, void *recv,
				const size_t *bytes, const size_t *offsets,
				const struct berth_op_opts *opts, struct berth_request **request);
BERTH_API int berth_iscatter(struct berth_comm *comm, const void *send, void *recv, size_t bytes,
			     int root, const struct berth_op_opts *opts,
			     struct berth_request **request);
BERTH_API int berth_ireduce(struct berth_comm *comm, const void *send, void *recv, size_t count,
			    enum berth_type type, enum berth_reduce_op op, int root,
			    const struct berth_op_opts *opts, struct berth_request **request);
BERTH_API int berth_iallreduce(struct berth_comm *comm, const void *send, void *recv, size_t count,
			       enum berth_type type, enum berth_reduce_op op,
			       const struct berth_op_opts *opts, struct berth_request **request);
BERTH_API int berth_ireduce_scatter(struct berth_comm *comm, const void *send, void *recv,
				    size_t count, enum berth_type type, enum berth_reduce_op op,
				    const struct berth_op_opts *opts,
				    struct berth_request **request);
BERTH_API int berth_ireduce_scatterv(struct berth_comm *comm, const void *send, void *recv,
				     const size_t *counts, const size_t *offsets,
				     enum berth_type type, enum berth_reduce_op op,
				     const struct berth_op_opts *opts,
				     struct berth_request **request);
BERTH_API int berth_ialltoall(struct berth_comm *comm, const void *send, const size_t *send_bytes,
			      void *recv, const size_t *recv_bytes,
			      const struct berth_op_opts *opts, struct berth_request **request);
BERTH_API int berth_ialltoallv(struct berth_comm *comm, const void *send, const size_t *send_bytes,
			       const size_t *send_offsets, void *recv, const size_t *recv_bytes,
			       const size_t *recv_offsets, const struct berth_op_opts *opts,
			       struct berth_request **request);

#ifdef __cplusplus
}
#endif

#endif
