// SPDX-License-Identifier: MIT
/*
 * Collectives on a stream. A staged one copies its input to host memory, runs there like any other
 * collective, and copies the result back. The direct ones are in direct.c.
 */
#include "collective.h"

struct staged_op {
	struct collective_op base;
	struct call call; /* with the staged buffers */
	char *result; /* the caller's buffer, if the call writes it */
	struct part parts[];
};

static struct staged_op *staged_of(const struct op *op)
{
	return container_of(op, struct staged_op, base.op);
}

void berth_collective_op_dequeue(struct op *op, int result)
{
	struct collective_op *collective = container_of(op, struct collective_op, op);

	if (collective->is_queued)
		berth_collective_dequeue(op->comm, &collective->queued, result);
	collective->is_queued = false;
}

/* The collective must not write the gaps between the parts of its result. */
static int queue_staged(struct op *op, uint32_t step, struct gpu_stream *stream)
{
	const struct staged_op *staged = staged_of(op);
	const struct call *call = &staged->call;
	int ret = 0;

	(void)step;
	if (!staged->result || !call->recv_bytes)
		return 0;
	if (!call->recvs)
		return op->device->gpu->ops->copy(staged->result, call->recv, call->recv_bytes,
						  stream);
	for (const struct part *part = call->recvs; !ret && part < call->recvs + op->comm->ranks;
	     part++)
		if (part->bytes)
			ret = op->device->gpu->ops->copy(staged->result + part->offset,
							 call->recv + part->offset, part->bytes,
							 stream);
	return ret;
}

static int advance_staged(struct op *op)
{
	struct collective_op *base = &staged_of(op)->base;
	int ret;

	if (base->is_queued) {
		ret = op_has_arrived(op) ? berth_collective_poll(op->comm, &base->queued)
					 : POLL_AGAIN;
		if (ret)
			return ret;
		berth_collective_op_dequeue(op, 0);
	}
	/* A blocked stream copies the result itself, once the op has ended. */
	if (op->request)
		return berth_op_run(op, 1) ? 0 : POLL_AGAIN;
	return op_has_puts(op) ? 0 : POLL_AGAIN;
}

static const struct op_type staged_type = {
	.queue = queue_staged,
	.advance = advance_staged,
	.end = berth_collective_op_dequeue,
};

/* A broadcast has one buffer, which only the root reads and only the others write. */
static void lay_out_staged(struct staged_op *staged)
{
	struct op *op = &staged->base.op;
	struct call *call = &staged->call;
	bool shared = call->kind == CALL_BROADCAST, is_root = call->root == op->comm->rank;
	char *send = op->staging.data;

	if (!shared || is_root)
		op->first_copy = (struct copy){ send, call->send, call->send_bytes };
	if (!shared || !is_root)
		staged->result = call->recv;
	op->steps = 1;
	call->send = send;
	if (call->recv)
		call->recv = shared || !send ? send : send + align_up(call->send_bytes, CACHE_LINE);
	staged->base.queued.call = call;
}

static struct collective_op *create_staged(struct berth_comm *comm, const struct call *call,
					   bool has_request, int64_t timeout_ns, int *ret)
{
	struct op_spec spec = {
		.type = &staged_type,
		.size = sizeof(struct staged_op) + call_parts_bytes(comm, call),
		.staging_bytes = align_up(call->send_bytes, CACHE_LINE) +
				 (call->kind == CALL_BROADCAST ? 0 : call->recv_bytes),
		.has_request = has_request,
		.sees_puts = berth_comm_has_device_part(comm),
	};
	struct staged_op *staged = berth_op_create(comm, spec, timeout_ns, ret);

	if (!staged)
		return NULL;
	berth_call_copy(comm, &staged->call, call, staged->parts);
	lay_out_staged(staged);
	return &staged->base;
}

/*
 * Two ranks that hold their streams each wait for work of the other. In a hardware queue that they
 * share, the work of the second would be behind the wait of the first.
 */
static int check_can_hold_stream(const struct berth_comm *comm)
{
	if (!comm->worker->job.device->shares_queues)
		return 0;
	for (int rank = 0; rank < comm->ranks; rank++) {
		const struct fifo *fifo = rank == comm->rank ? NULL : link_to(comm, rank)->fifo;

		if (fifo && fifo->shares_queues)
			return fail(
				-EDEADLK,
				"ranks %d and %d share a process and a GPU, so a collective that holds their streams could deadlock; use its non-blocking form, or give each rank a GPU or a process of its own",
				comm->rank, rank);
	}
	return 0;
}

int berth_stream_collective(struct berth_comm *comm, const struct call *call,
			    const struct op_options *options, int64_t timeout_ns,
			    struct berth_request **request)
{
	struct collective_op *collective;
	int ret = request ? 0 : check_can_hold_stream(comm);

	if (options->captured)
		return ret ?: berth_captured_collective(comm, call, options->stream);
	if (ret)
		return berth_collective_refuse(comm, ret);
	collective = (berth_direct_op_fits(comm, call) ? berth_direct_op_create : create_staged)(
		comm, call, request, timeout_ns, &ret);
	if (!collective)
		return wait_was_cut(ret) ? ret : berth_collective_refuse(comm, ret);
	ret = berth_collective_enqueue(comm, &collective->queued, call);
	if (ret) {
		berth_op_discard(&collective->op);
		return ret;
	}
	collective->is_queued = true;
	return berth_op_launch(&collective->op, options->stream, request);
}
