// SPDX-License-Identifier: MIT
/*
 * Collectives on a stream, one at a time and in the order of the calls.
 *
 * A staged one copies its input to host memory, runs there as any other, and copies
 * the result back. A direct one moves data by lane, a chunk for each pair at a time,
 * and uses the host's rounds only to compare arguments and to keep in step.
 */
#include <stdio.h>

#include "lane.h"

/* What the ranks of a direct one compare. */
struct terms {
	uint64_t what; /* stands for the kind and the root */
	uint64_t count;
	uint64_t balance; /* these add up to zero if every pair agrees on its count */
	uint64_t chunks; /* of its longest part */
};

struct part {
	size_t offset, bytes;
};

struct collective_op {
	struct op op;
	struct call call; /* with staged buffers, if it is staged */
	struct copy closing;

	struct part *sends, *recvs; /* by rank */
	struct terms own, *terms;
	uint64_t rounds, all_rounds;
	uint32_t first_round; /* the host's, once the terms had been compared */
	uint64_t room[];
};

static struct collective_op *collective_of(const struct op *op)
{
	return container_of(op, struct collective_op, op);
}

/* A stream that is let go sends its chunks at once, over those that a peer has yet to read. */
static void end_collective(struct op *op, int result)
{
	struct rank_device *device = op->device;
	const struct berth_comm *comm = device->comm;

	device->collectives--;
	if (!result || op->allowed + 1 >= op->steps)
		return;
	for (int peer = 0; peer < comm->ranks; peer++)
		if (peer != comm->rank && collective_of(op)->sends[peer].bytes)
			store_release(&device->lanes[peer]->out_state->spoiled,
				      comm->collective.round + 1ULL);
}

/* One that failed must be past its stream too, which may still be using the slots. */
static bool may_start(struct op *op)
{
	if (!op_has_arrived(op))
		return false;
	for (const struct op *other = TAILQ_FIRST(&op->device->ops); other != op;
	     other = TAILQ_NEXT(other, in_device))
		if (other->type->end == end_collective)
			return false;
	return true;
}

static int queue_staged(struct op *op, uint32_t step, struct gpu_stream *stream)
{
	const struct copy *copy = &collective_of(op)->closing;

	(void)step;
	return copy->bytes ? op->device->gpu->ops->copy(copy->to, copy->from, copy->bytes, stream)
			   : 0;
}

static int advance_staged(struct op *op)
{
	struct berth_comm *comm = op->device->comm;
	uint32_t round = comm->collective.round;
	int ret = may_start(op)
			  ? as_look(berth_collective_run(comm, &collective_of(op)->call, 0, 0))
			  : LOOK_IDLE;

	return ret == LOOK_IDLE && comm->collective.round != round ? LOOK_MOVED : ret;
}

static const struct op_type staged = {
	.queue = queue_staged,
	.advance = advance_staged,
	.end = end_collective,
};

static int copy_chunk(const struct rank_device *device, bool out, char *slots, char *buffer,
		      const struct part *part, size_t chunk, struct gpu_stream *stream)
{
	size_t bytes = chunk_length(device, part->bytes, chunk);
	char *slot = slots + slot_offset(device, LANE_COLLECTIVES, chunk), *own;

	if (!bytes)
		return 0;
	own = buffer + part->offset + chunk * device->chunk_bytes;
	return device->gpu->ops->copy(out ? slot : own, out ? own : slot, bytes, stream);
}

/*
 * A step sends its chunk and takes in the one before. Its gate opens when all ranks
 * have taken the step before, so that chunk is there and the other slot is free.
 * The last sends nothing, and waits for the ranks that have more steps: once its stream
 * has gone on, a rank may close.
 */
static int queue_direct(struct op *op, uint32_t step, struct gpu_stream *stream)
{
	const struct collective_op *collective = collective_of(op);
	const struct rank_device *device = op->device;
	const struct call *call = &collective->call;
	int rank = device->comm->rank, ranks = device->comm->ranks, ret = 0;
	size_t kept = min_size(collective->sends[rank].bytes, collective->recvs[rank].bytes);

	for (int i = 1; !ret && i < ranks; i++) {
		int peer = (rank + i) % ranks;

		ret = copy_chunk(device, true, device->lanes[peer]->out, (char *)call->send,
				 &collective->sends[peer], step, stream);
	}
	for (int peer = 0; !ret && step && peer < ranks; peer++)
		if (peer != rank)
			ret = copy_chunk(device, false, device->lanes[peer]->in, call->recv,
					 &collective->recvs[peer], step - 1, stream);
	if (!ret && !step && kept) {
		const char *from = call->send + collective->sends[rank].offset;
		char *to = call->recv + collective->recvs[rank].offset;

		ret = to == from ? 0 : device->gpu->ops->copy(to, from, kept, stream);
	}
	return ret;
}

static int compare_terms(struct collective_op *collective)
{
	const struct berth_comm *comm = collective->op.device->comm;
	uint64_t balance = 0;

	for (int rank = 0; rank < comm->ranks; rank++) {
		const struct terms *terms = &collective->terms[rank];

		if (terms->what != collective->own.what || terms->count != collective->own.count)
			return fail(
				-EINVAL,
				"collectives on device memory do not match: ranks %d and %d differ",
				comm->rank, rank);
		balance += terms->balance;
		collective->all_rounds = max_size(collective->all_rounds, terms->chunks + 1);
	}
	return balance ? fail(-EINVAL, "all-to-all counts do not match") : 0;
}

/* The cause is worth more than the messenger. */
static int explain_spoiling(struct berth_comm *comm, int peer)
{
	berth_comm_watch(comm);
	for (int rank = 0; rank < comm->ranks; rank++)
		if (comm->links[rank].error == -ECONNRESET)
			return berth_link_explain(&comm->links[rank]);
	return fail(-EPIPE,
		    "rank %d gave up a collective on device memory before this one had its data",
		    peer);
}

/* A mark from before the first round is of a stream that was done by then. */
static int check_slots(const struct collective_op *collective)
{
	const struct rank_device *device = collective->op.device;

	for (int peer = 0; peer < device->comm->ranks; peer++) {
		uint64_t mark;

		if (peer == device->comm->rank || !collective->recvs[peer].bytes)
			continue;
		mark = __atomic_exchange_n(&device->lanes[peer]->in_state->spoiled, 0,
					   __ATOMIC_ACQUIRE);
		if (mark && (uint32_t)(mark - 1 - collective->first_round) < collective->rounds)
			return explain_spoiling(device->comm, peer);
	}
	return 0;
}

static int advance_direct(struct op *op)
{
	struct collective_op *collective = collective_of(op);
	struct berth_comm *comm = op->device->comm;
	bool is_last = collective->rounds && collective->rounds == collective->all_rounds;
	uint32_t due = is_last ? op->steps : min_size(collective->rounds, op->steps - 1);
	int ret;

	if (!may_start(op) || (uint32_t)berth_op_run(op, due) < due)
		return LOOK_IDLE;
	if (is_last)
		return check_slots(collective);
	if (collective->rounds)
		ret = berth_barrier(comm, NULL, 0);
	else
		ret = berth_allgather(comm, &collective->own, collective->terms,
				      sizeof(struct terms), NULL, 0)
			      ?: compare_terms(collective);
	if (ret == -EINVAL && !collective->all_rounds)
		berth_error_append("; if one rank gives device memory, all must");
	if (ret)
		return as_look(ret);
	if (!collective->rounds++)
		collective->first_round = comm->collective.round;
	return LOOK_MOVED;
}

static const struct op_type direct = {
	.queue = queue_direct,
	.advance = advance_direct,
	.end = end_collective,
};

static void lay_out_direct(struct collective_op *collective)
{
	const struct rank_device *device = collective->op.device;
	const struct call *call = &collective->call;
	int own = device->comm->rank, ranks = device->comm->ranks;
	size_t sent = 0, received = 0, longest = 0;

	collective->sends = (struct part *)collective->room;
	collective->recvs = collective->sends + ranks;
	collective->terms = (struct terms *)(collective->recvs + ranks);
	for (int rank = 0; rank < ranks; rank++) {
		struct part *send = &collective->sends[rank], *recv = &collective->recvs[rank];

		if (call->kind == CALL_ALLTOALL) {
			*send = (struct part){ sent, call->send_parts[rank] };
			*recv = (struct part){ received, call->recv_parts[rank] };
		} else if (call->kind == CALL_BROADCAST) {
			send->bytes = own == call->root ? call->count : 0;
			recv->bytes = rank == call->root ? call->count : 0;
		} else {
			send->bytes = call->kind == CALL_ALLGATHER || rank == call->root
					      ? call->count
					      : 0;
			*recv = (struct part){ received, call->recv_bytes ? call->count : 0 };
		}
		sent += send->bytes;
		received += recv->bytes;
		collective->own.balance += balance_with(own, rank, send->bytes, recv->bytes);
		if (rank != own)
			longest = max_size(longest, max_size(send->bytes, recv->bytes));
	}
	collective->own.what = mix_bits(call->kind | call->root << 8);
	collective->own.count = call->count;
	collective->own.chunks = count_chunks(device, longest);
	collective->op.steps = collective->own.chunks + 1;
}

/* A broadcast has one buffer, which only the root reads and only the others write. */
static void lay_out_staged(struct collective_op *collective)
{
	const struct berth_comm *comm = collective->op.device->comm;
	struct call *call = &collective->call;
	bool shared = call->kind == CALL_BROADCAST, is_root = call->root == comm->rank;
	char *send = collective->op.staging.data;
	char *recv = shared || !send ? send : send + align_up(call->send_bytes, CACHE_LINE);
	size_t *parts = (size_t *)collective->room;

	if (!shared || is_root)
		collective->op.opening = (struct copy){ send, call->send, call->send_bytes };
	if (!shared || !is_root)
		collective->closing = (struct copy){ call->recv, recv, call->recv_bytes };
	collective->op.steps = 1;
	call->send = send;
	call->recv = recv;
	if (call->kind != CALL_ALLTOALL)
		return;
	call->send_parts = memcpy(parts, call->send_parts, comm->ranks * sizeof(*parts));
	call->recv_parts =
		memcpy(parts + comm->ranks, call->recv_parts, comm->ranks * sizeof(*parts));
}

/* All ranks come to the same answer, if their calls match. */
static bool goes_direct(const struct rank_device *device, const struct call *call)
{
	if (device->members < 2 || device->members != device->comm->ranks)
		return false;
	if (call->kind == CALL_BROADCAST || call->kind == CALL_GATHER ||
	    call->kind == CALL_ALLGATHER)
		return call->count > MAX_STAGED_BYTES;
	return call->kind == CALL_ALLTOALL;
}

static struct collective_op *create(struct rank_device *device, const struct call *call,
				    const struct order *order, int64_t timeout_ns, int *ret)
{
	size_t room = device->comm->ranks * (2 * sizeof(struct part) + sizeof(struct terms));
	size_t staging = align_up(call->send_bytes, CACHE_LINE) +
			 (call->kind == CALL_BROADCAST ? 0 : call->recv_bytes);
	bool is_direct = goes_direct(device, call);
	struct collective_op *collective =
		berth_op_create(device, is_direct ? &direct : &staged, sizeof(*collective) + room,
				order, is_direct ? 0 : staging, timeout_ns, ret);

	if (collective) {
		collective->call = *call;
		(is_direct ? lay_out_direct : lay_out_staged)(collective);
	}
	return collective;
}

static int look_at_collectives(void *arg)
{
	const struct rank_device *device = arg;

	return device->collectives ? keep_requests_moving(device->comm) : 0;
}

int berth_device_await_collectives(struct rank_device *device, int64_t *timeout_ns)
{
	int ret;

	if (!device || !device->collectives)
		return 0;
	ret = wait_within(timeout_ns,
			  comm_wait(device->comm, 0, *timeout_ns, look_at_collectives, device));
	return berth_wait_explain(ret, "the collectives on streams to end");
}

int berth_device_collective(struct berth_comm *comm, const struct call *call, int refusal,
			    const struct berth_op_opts *opts, int64_t timeout_ns)
{
	struct rank_device *device = comm->device;
	struct collective_op *collective = NULL;
	char sentence[sizeof(device->sentence)];
	struct order order = { 0 };
	int ret;

	refusal = refusal ?: berth_order_read(comm, opts, 0, false, &order);
	/* A call on a stream that is being captured is no call yet, so the others are not told. */
	if (order.captured)
		return refusal;
	refusal = refusal ?: berth_order_check(device, &order, call->send, call->send_bytes);
	refusal = refusal ?: berth_order_check(device, &order, call->recv, call->recv_bytes);

	guard_comm(comm);
	if (!refusal && order.flags & BERTH_OP_STREAM &&
	    (device->collectives || !comm->collective.algorithm)) {
		collective = create(device, call, &order, timeout_ns, &refusal);
		if (wait_was_cut(refusal))
			return refusal;
	} else if (!refusal && order.flags & BERTH_OP_STREAM) {
		/* One on the host is in progress, which a refusal is told. */
		refusal = -EBUSY;
	}
	if (collective) {
		device->collectives++;
		return berth_op_launch(&collective->op, order.stream, NULL);
	}
	if (refusal)
		snprintf(sentence, sizeof(sentence), "%s", berth_last_error());
	ret = berth_device_await_collectives(device, &timeout_ns);
	if (refusal && !ret)
		berth_error_set("%s", sentence);
	return ret ?: berth_collective_run(comm, call, refusal, timeout_ns);
}
