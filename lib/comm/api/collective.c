// SPDX-License-Identifier: MIT
/* The public collectives. Each describes its call, and one function dispatches them all. */
#include "api.h"

/* How a collective was called. */
struct form {
	const struct berth_op_opts *opts;
	int64_t timeout_ns;
	bool is_blocking;
	struct berth_request **request;
};

#define BLOCKING (&(struct form){ .opts = opts, .timeout_ns = timeout_ns, .is_blocking = true })
#define NON_BLOCKING (&(struct form){ .opts = opts, .request = request })

/* If the buffers overlap, send minus recv must be exactly @in_place bytes. */
static __hot_inline int check_buffers(const struct call *call, bool may_share, ptrdiff_t in_place)
{
	uintptr_t send = (uintptr_t)call->send, recv = (uintptr_t)call->recv;

	if (unlikely(call->send_bytes > MAX_BYTES || call->recv_bytes > MAX_BYTES))
		return fail(-EINVAL, "a collective's buffer cannot be that large");
	if (unlikely((!send && call->send_bytes) || (!recv && call->recv_bytes)))
		return fail(-EINVAL, "a collective's %s buffer is NULL",
			    !send && call->send_bytes ? "send" : "receive");
	if (send >= recv + call->recv_bytes || recv >= send + call->send_bytes ||
	    !call->send_bytes || !call->recv_bytes ||
	    (may_share && send - recv == (uintptr_t)in_place))
		return 0;
	return fail(-EINVAL, "a collective's buffers overlap, and not in its in-place form");
}

static __hot_inline size_t saturating_product(size_t a, size_t b)
{
	size_t product;

	return mul_overflows(a, b, &product) ? SIZE_MAX : product;
}

static __hot_inline int check_reduction(enum berth_type type, enum berth_reduce_op op)
{
	if (unlikely(!type_size(type)))
		return fail(-EINVAL, "%d is not an enum berth_type", type);
	if (unlikely(op < BERTH_SUM || op >= OP_COUNT))
		return fail(-EINVAL, "%d is not an enum berth_reduce_op", op);
	if (unlikely(!op_takes_type(op, type)))
		return fail(-EINVAL, "bitwise and, or and xor take only integer types");
	return 0;
}

/* If @refusal is an error, the other ranks are told that this one's arguments are bad. */
static __hot_inline int dispatch(struct berth_comm *comm, const struct call *call, int refusal,
				 const struct form *form)
{
	int64_t timeout_ns = form->timeout_ns;
	struct op_options options = { 0 };
	int ret;

	if (unlikely(!refusal && !form->is_blocking && !form->request))
		refusal = fail(-EINVAL, "a non-blocking collective needs a place for its request");
	refusal =
		refusal
			?: read_options(comm, form->opts,
					ACCEPTS_STREAM | (form->is_blocking ? ACCEPTS_CAPTURE : 0),
					&options);
	refusal = refusal ?: check_buffer(comm, &options, call->send, call->send_bytes);
	refusal = refusal ?: check_buffer(comm, &options, call->recv, call->recv_bytes);
	/*
	 * A call that is being captured into a graph has not run, so the other ranks are not told.
	 */
	if (unlikely(refusal) && options.captured)
		return refusal;
	/* After a barrier, a peer may free the memory of a window that this rank has closed. */
	if (call->kind == CALL_BARRIER && form->is_blocking && !refusal &&
	    !is_on_stream(&options)) {
		ret = berth_parts_await_unmapping(comm, &timeout_ns);
		if (unlikely(ret))
			return ret;
	}

	worker_lock(comm->worker);
	if (unlikely(refusal))
		ret = berth_collective_refuse(comm, refusal);
	else if (is_on_stream(&options))
		ret = berth_stream_collective(comm, call, &options, timeout_ns, form->request);
	else if (form->is_blocking)
		ret = berth_collective_run(comm, call, 0, timeout_ns);
	else
		ret = berth_collective_start(comm, call, form->request);
	return worker_leave(comm->worker, ret);
}

/* A call on up to this many ranks keeps its parts on the stack. */
#define INLINE_PARTS 64

/* What describe_parts() finds. Call free_parts() after allocate_parts(), even if that fails. */
struct parts {
	struct part *of; /* by rank */
	size_t extent, longest; /* in bytes */
	uint64_t count_hash, offset_hash;
	struct part inline_parts[INLINE_PARTS];
};

static int allocate_parts(const struct berth_comm *comm, struct parts *parts)
{
	parts->of = comm->ranks <= INLINE_PARTS ? parts->inline_parts
						: calloc(comm->ranks, sizeof(*parts->of));
	return parts->of ? 0 : fail_no_memory();
}

static void free_parts(struct parts *parts)
{
	if (parts->of != parts->inline_parts)
		free(parts->of);
}

/* @counts and @offsets are in units of @unit bytes. A part that is empty may lie anywhere. */
static int describe_parts(const struct berth_comm *comm, const size_t *counts,
			  const size_t *offsets, size_t unit, struct parts *parts)
{
	size_t next = 0;

	parts->extent = parts->longest = parts->count_hash = parts->offset_hash = 0;
	if (!counts)
		return fail(-EINVAL, "a collective's array of counts is NULL");
	for (int rank = 0; rank < comm->ranks; rank++) {
		struct part *part = &parts->of[rank];

		part->bytes = saturating_product(counts[rank], unit);
		part->offset = !part->bytes ? 0
			       : offsets    ? saturating_product(offsets[rank], unit)
					    : next;
		if (part->bytes > MAX_BYTES || part->offset > MAX_BYTES)
			return fail(-EINVAL, "a collective's buffer cannot be that large");
		next += part->bytes;
		parts->extent = max_size(parts->extent, part->offset + part->bytes);
		parts->longest = max_size(parts->longest, part->bytes);
		parts->count_hash = mix_bits(parts->count_hash + part->bytes + 1);
		parts->offset_hash = mix_bits(parts->offset_hash + part->offset + 1);
	}
	return 0;
}

/* Only a part that begins before the end of an earlier one needs comparing with them all. */
static int check_disjoint(const struct berth_comm *comm, const struct part *parts)
{
	size_t end = 0;

	for (int rank = 0; rank < comm->ranks; rank++) {
		const struct part *part = &parts[rank];

		for (int other = 0; part->bytes && part->offset < end && other < rank; other++)
			if (part->offset < parts[other].offset + parts[other].bytes &&
			    parts[other].offset < part->offset + part->bytes)
				return fail(
					-EINVAL,
					"the parts from ranks %d and %d overlap in the receive buffer",
					other, rank);
		end = max_size(end, part->offset + part->bytes);
	}
	return 0;
}

static __hot_inline int barrier(struct berth_comm *comm, const struct form *form)
{
	static const struct call call = { .kind = CALL_BARRIER };

	return dispatch(comm, &call, 0, form);
}

static int move(struct berth_comm *comm, enum call_kind kind, const void *send, void *recv,
		size_t bytes, int root, const struct form *form)
{
	struct call call = { .kind = kind,
			     .root = root,
			     .count = bytes,
			     .longest = bytes,
			     .send = send,
			     .send_bytes = bytes };
	ptrdiff_t in_place = kind == CALL_BROADCAST ? 0 : (ptrdiff_t)(comm->rank * bytes);

	if (kind != CALL_GATHER || root == comm->rank) {
		call.recv = recv;
		call.recv_bytes =
			saturating_product(bytes, kind == CALL_BROADCAST ? 1 : comm->ranks);
	}
	return dispatch(comm, &call, check_rank(comm, root) ?: check_buffers(&call, true, in_place),
			form);
}

static int allgatherv(struct berth_comm *comm, const void *send, void *recv, const size_t *bytes,
		      const size_t *offsets, const struct form *form)
{
	struct call call = { .kind = CALL_ALLGATHERV, .send = send, .recv = recv };
	struct parts parts;
	int ret = allocate_parts(comm, &parts) ?: describe_parts(comm, bytes, offsets, 1, &parts) ?: check_disjoint(comm, parts.of);

	if (!ret) {
		struct part own = parts.of[comm->rank];

		call.count = parts.count_hash;
		call.detail = parts.offset_hash;
		call.longest = parts.longest;
		call.send_bytes = own.bytes;
		call.recv_bytes = parts.extent;
		call.recvs = parts.of;
		ret = check_buffers(&call, true, (ptrdiff_t)own.offset);
	}
	ret = dispatch(comm, &call, ret, form);
	free_parts(&parts);
	return ret;
}

static int scatter(struct berth_comm *comm, const void *send, void *recv, size_t bytes, int root,
		   const struct form *form)
{
	size_t given = root == comm->rank ? bytes : 0;
	struct call call = {
		.kind = CALL_SCATTER,
		.root = root,
		.count = bytes,
		.longest = bytes,
		.send = given ? send : NULL,
		.recv = recv,
		.send_bytes = saturating_product(given, comm->ranks),
		.recv_bytes = bytes,
	};
	struct parts sends, recvs;
	int ret = allocate_parts(comm, &sends);

	ret = allocate_parts(comm, &recvs) ?: ret;
	for (int rank = 0; !ret && rank < comm->ranks; rank++) {
		sends.of[rank] = (struct part){ rank * given, given };
		recvs.of[rank] = (struct part){ 0, rank == root ? bytes : 0 };
	}
	call.sends = sends.of;
	call.recvs = recvs.of;
	ret = ret ?: check_rank(comm, root);
	ret = ret ?: check_buffers(&call, true, -(ptrdiff_t)(comm->rank * bytes));
	ret = dispatch(comm, &call, ret, form);
	free_parts(&sends);
	free_parts(&recvs);
	return ret;
}

static __hot_inline int reduce(struct berth_comm *comm, enum call_kind kind, const void *send,
			       void *recv, size_t count, enum berth_type type,
			       enum berth_reduce_op op, int root, const struct form *form)
{
	size_t bytes = saturating_product(count, type_size(type));
	bool has_result = kind == CALL_ALLREDUCE || root == comm->rank;
	struct call call = {
		.kind = kind,
		.type = type,
		.op = op,
		.root = root,
		.count = count,
		.longest = bytes,
		.send = send,
		.recv = has_result ? recv : NULL,
		.send_bytes = bytes,
		.recv_bytes = has_result ? bytes : 0,
	};

	return dispatch(comm, &call, check_reduction(type, op) ?: check_rank(comm, root) ?: check_buffers(&call, true, 0), form);
}

static int reduce_scatter(struct berth_comm *comm, const void *send, void *recv, size_t count,
			  enum berth_type type, enum berth_reduce_op op, const struct form *form)
{
	size_t bytes = saturating_product(count, type_size(type));
	struct call call = {
		.kind = CALL_REDUCE_SCATTER,
		.type = type,
		.op = op,
		.count = count,
		.longest = bytes,
		.send = send,
		.recv = recv,
		.send_bytes = saturating_product(bytes, comm->ranks),
		.recv_bytes = bytes,
	};

	return dispatch(comm, &call,
			check_reduction(type, op)
				?: check_buffers(&call, true, (ptrdiff_t) - (comm->rank * bytes)),
			form);
}

static int reduce_scatterv(struct berth_comm *comm, const void *send, void *recv,
			   const size_t *counts, const size_t *offsets, enum berth_type type,
			   enum berth_reduce_op op, const struct form *form)
{
	struct call call = {
		.kind = CALL_REDUCE_SCATTERV, .type = type, .op = op, .send = send, .recv = recv
	};
	struct parts parts;
	int ret = allocate_parts(comm, &parts) ?: check_reduction(type, op)
			  ?: describe_parts(comm, counts, offsets, type_size(type), &parts);

	if (!ret) {
		struct part own = parts.of[comm->rank];

		call.count = parts.count_hash;
		call.detail = parts.offset_hash;
		call.longest = parts.longest;
		call.send_bytes = parts.extent;
		call.recv_bytes = own.bytes;
		call.sends = parts.of;
		ret = check_buffers(&call, true, -(ptrdiff_t)own.offset);
	}
	ret = dispatch(comm, &call, ret, form);
	free_parts(&parts);
	return ret;
}

static int alltoall(struct berth_comm *comm, const void *send, const size_t *send_bytes,
		    const size_t *send_offsets, void *recv, const size_t *recv_bytes,
		    const size_t *recv_offsets, const struct form *form)
{
	struct call call = { .kind = CALL_ALLTOALL, .send = send, .recv = recv };
	struct parts sends, recvs;
	int ret = allocate_parts(comm, &sends);

	ret = allocate_parts(comm, &recvs) ?: ret;
	ret = ret ?: describe_parts(comm, send_bytes, send_offsets, 1, &sends);
	ret = ret ?: describe_parts(comm, recv_bytes, recv_offsets, 1, &recvs);
	ret = ret ?: check_disjoint(comm, recvs.of);
	if (!ret) {
		call.detail = mix_bits(
			sends.count_hash +
			mix_bits(sends.offset_hash +
				 mix_bits(recvs.count_hash + mix_bits(recvs.offset_hash))));
		call.send_bytes = sends.extent;
		call.recv_bytes = recvs.extent;
		call.sends = sends.of;
		call.recvs = recvs.of;
		ret = check_buffers(&call, false, 0);
	}
	ret = dispatch(comm, &call, ret, form);
	free_parts(&sends);
	free_parts(&recvs);
	return ret;
}

int berth_barrier(struct berth_comm *comm, const struct berth_op_opts *opts, int64_t timeout_ns)
{
	return check_handle(comm) ?: barrier(comm, BLOCKING);
}

int berth_ibarrier(struct berth_comm *comm, const struct berth_op_opts *opts,
		   struct berth_request **request)
{
	return check_handle(comm) ?: barrier(comm, NON_BLOCKING);
}

int berth_broadcast(struct berth_comm *comm, void *buffer, size_t bytes, int root,
		    const struct berth_op_opts *opts, int64_t timeout_ns)
{
	return check_handle(comm)
		       ?: move(comm, CALL_BROADCAST, buffer, buffer, bytes, root, BLOCKING);
}

int berth_ibroadcast(struct berth_comm *comm, void *buffer, size_t bytes, int root,
		     const struct berth_op_opts *opts, struct berth_request **request)
{
	return check_handle(comm)
		       ?: move(comm, CALL_BROADCAST, buffer, buffer, bytes, root, NON_BLOCKING);
}

int berth_gather(struct berth_comm *comm, const void *send, void *recv, size_t bytes, int root,
		 const struct berth_op_opts *opts, int64_t timeout_ns)
{
	return check_handle(comm) ?: move(comm, CALL_GATHER, send, recv, bytes, root, BLOCKING);
}

int berth_igather(struct berth_comm *comm, const void *send, void *recv, size_t bytes, int root,
		  const struct berth_op_opts *opts, struct berth_request **request)
{
	return check_handle(comm) ?: move(comm, CALL_GATHER, send, recv, bytes, root, NON_BLOCKING);
}

int berth_allgather(struct berth_comm *comm, const void *send, void *recv, size_t bytes,
		    const struct berth_op_opts *opts, int64_t timeout_ns)
{
	return check_handle(comm) ?: move(comm, CALL_ALLGATHER, send, recv, bytes, 0, BLOCKING);
}

int berth_iallgather(struct berth_comm *comm, const void *send, void *recv, size_t bytes,
		     const struct berth_op_opts *opts, struct berth_request **request)
{
	return check_handle(comm) ?: move(comm, CALL_ALLGATHER, send, recv, bytes, 0, NON_BLOCKING);
}

int berth_allgatherv(struct berth_comm *comm, const void *send, void *recv, const size_t *bytes,
		     const size_t *offsets, const struct berth_op_opts *opts, int64_t timeout_ns)
{
	return check_handle(comm) ?: allgatherv(comm, send, recv, bytes, offsets, BLOCKING);
}

int berth_iallgatherv(struct berth_comm *comm, const void *send, void *recv, const size_t *bytes,
		      const size_t *offsets, const struct berth_op_opts *opts,
		      struct berth_request **request)
{
	return check_handle(comm) ?: allgatherv(comm, send, recv, bytes, offsets, NON_BLOCKING);
}

int berth_scatter(struct berth_comm *comm, const void *send, void *recv, size_t bytes, int root,
		  const struct berth_op_opts *opts, int64_t timeout_ns)
{
	return check_handle(comm) ?: scatter(comm, send, recv, bytes, root, BLOCKING);
}

int berth_iscatter(struct berth_comm *comm, const void *send, void *recv, size_t bytes, int root,
		   const struct berth_op_opts *opts, struct berth_request **request)
{
	return check_handle(comm) ?: scatter(comm, send, recv, bytes, root, NON_BLOCKING);
}

int berth_reduce(struct berth_comm *comm, const void *send, void *recv, size_t count,
		 enum berth_type type, enum berth_reduce_op op, int root,
		 const struct berth_op_opts *opts, int64_t timeout_ns)
{
	return check_handle(comm)
		       ?: reduce(comm, CALL_REDUCE, send, recv, count, type, op, root, BLOCKING);
}

int berth_ireduce(struct berth_comm *comm, const void *send, void *recv, size_t count,
		  enum berth_type type, enum berth_reduce_op op, int root,
		  const struct berth_op_opts *opts, struct berth_request **request)
{
	return check_handle(comm)
		       ?: reduce(comm, CALL_REDUCE, send, recv, count, type, op, root,
				 NON_BLOCKING);
}

int berth_allreduce(struct berth_comm *comm, const void *send, void *recv, size_t count,
		    enum berth_type type, enum berth_reduce_op op, const struct berth_op_opts *opts,
		    int64_t timeout_ns)
{
	return check_handle(comm)
		       ?: reduce(comm, CALL_ALLREDUCE, send, recv, count, type, op, 0, BLOCKING);
}

int berth_iallreduce(struct berth_comm *comm, const void *send, void *recv, size_t count,
		     enum berth_type type, enum berth_reduce_op op,
		     const struct berth_op_opts *opts, struct berth_request **request)
{
	return check_handle(comm)
		       ?: reduce(comm, CALL_ALLREDUCE, send, recv, count, type, op, 0,
				 NON_BLOCKING);
}

int berth_reduce_scatter(struct berth_comm *comm, const void *send, void *recv, size_t count,
			 enum berth_type type, enum berth_reduce_op op,
			 const struct berth_op_opts *opts, int64_t timeout_ns)
{
	return check_handle(comm) ?: reduce_scatter(comm, send, recv, count, type, op, BLOCKING);
}

int berth_ireduce_scatter(struct berth_comm *comm, const void *send, void *recv, size_t count,
			  enum berth_type type, enum berth_reduce_op op,
			  const struct berth_op_opts *opts, struct berth_request **request)
{
	return check_handle(comm)
		       ?: reduce_scatter(comm, send, recv, count, type, op, NON_BLOCKING);
}

int berth_reduce_scatterv(struct berth_comm *comm, const void *send, void *recv,
			  const size_t *counts, const size_t *offsets, enum berth_type type,
			  enum berth_reduce_op op, const struct berth_op_opts *opts,
			  int64_t timeout_ns)
{
	return check_handle(comm)
		       ?: reduce_scatterv(comm, send, recv, counts, offsets, type, op, BLOCKING);
}

int berth_ireduce_scatterv(struct berth_comm *comm, const void *send, void *recv,
			   const size_t *counts, const size_t *offsets, enum berth_type type,
			   enum berth_reduce_op op, const struct berth_op_opts *opts,
			   struct berth_request **request)
{
	return check_handle(comm)
		       ?: reduce_scatterv(comm, send, recv, counts, offsets, type, op,
					  NON_BLOCKING);
}

int berth_alltoall(struct berth_comm *comm, const void *send, const size_t *send_bytes, void *recv,
		   const size_t *recv_bytes, const struct berth_op_opts *opts, int64_t timeout_ns)
{
	return check_handle(comm)
		       ?: alltoall(comm, send, send_bytes, NULL, recv, recv_bytes, NULL, BLOCKING);
}

int berth_ialltoall(struct berth_comm *comm, const void *send, const size_t *send_bytes, void *recv,
		    const size_t *recv_bytes, const struct berth_op_opts *opts,
		    struct berth_request **request)
{
	return check_handle(comm)
		       ?: alltoall(comm, send, send_bytes, NULL, recv, recv_bytes, NULL,
				   NON_BLOCKING);
}

int berth_alltoallv(struct berth_comm *comm, const void *send, const size_t *send_bytes,
		    const size_t *send_offsets, void *recv, const size_t *recv_bytes,
		    const size_t *recv_offsets, const struct berth_op_opts *opts,
		    int64_t timeout_ns)
{
	return check_handle(comm)
		       ?: alltoall(comm, send, send_bytes, send_offsets, recv, recv_bytes,
				   recv_offsets, BLOCKING);
}

int berth_ialltoallv(struct berth_comm *comm, const void *send, const size_t *send_bytes,
		     const size_t *send_offsets, void *recv, const size_t *recv_bytes,
		     const size_t *recv_offsets, const struct berth_op_opts *opts,
		     struct berth_request **request)
{
	return check_handle(comm)
		       ?: alltoall(comm, send, send_bytes, send_offsets, recv, recv_bytes,
				   recv_offsets, NON_BLOCKING);
}
