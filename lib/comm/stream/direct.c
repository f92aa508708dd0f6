// SPDX-License-Identifier: MIT
/*
 * Collectives that go directly between the GPUs of one host. Data moves through the FIFOs, one
 * chunk per pair at a time. The rounds on the host only compare arguments and keep the ranks in
 * step.
 *
 * All steps are queued at once, so their number must not grow with the length of the buffers. A
 * longer collective has larger chunks instead.
 */
#include "collective.h"

/* Two of the longest collectives fit in the driver's queue, with some short ops. */
#define MAX_CHUNK_ENTRIES (MAX_ENTRIES / 2 - 40)
/* What an op takes besides its chunks: its marks, the rank's own part, and a delivery. */
#define OTHER_ENTRIES 8
/* A call waits at least this long for the slots that a peer is allocating. */
#define ALLOCATION_NS BERTH_SEC

/* A summary of a rank's arguments, which the ranks compare. */
struct summary {
	uint64_t hash; /* a hash of the kind, the root, the type and the operation */
	uint64_t count;
	uint64_t balance; /* the ranks' values add up to zero if every pair agrees on its count */
	uint64_t chunks; /* the chunks in the rank's longest part, summed over the passes */
	uint64_t number; /* among the rank's direct ops */
};

/*
 * In a pass, each rank sends every other a part of @send and receives a part of the
 * result. A pass that reduces combines all that it receives, and its own part of @send,
 * into its own part of the result. A sliced all-reduce has two passes: a reduce-scatter
 * and an all-gather. Every other collective has one.
 */
struct pass {
	const char *send;
	struct part *sends, *recvs; /* by rank */
	bool reduces;
	uint32_t chunks; /* the number of chunks in its longest part */
};

struct direct_op {
	struct collective_op base;
	struct call call; /* without its parts */
	struct call on_host; /* the round that is in progress on the host */
	struct pass passes[2];
	struct summary own, *summaries;
	struct slots *slots; /* by rank */
	struct fifo **targets; /* those that it writes to, up to a NULL */
	uint64_t rounds, all_rounds;

	uint64_t room[]; /* holds the parts, the summaries, the slots and the targets */
};

static struct direct_op *direct_of(const struct op *op)
{
	return container_of(op, struct direct_op, base.op);
}

/*
 * The chunks of both passes are numbered in one series. Returns the pass that has *@chunk, and
 * makes *@chunk relative to the start of that pass.
 */
static const struct pass *find_pass(const struct direct_op *direct, uint32_t *chunk)
{
	if (*chunk < direct->passes[0].chunks)
		return &direct->passes[0];
	*chunk -= direct->passes[0].chunks;
	return &direct->passes[1];
}

static int queue_sends(const struct direct_op *direct, uint32_t number, struct gpu_stream *stream)
{
	const struct rank_device *device = direct->base.op.device;
	const struct berth_comm *comm = direct->base.op.comm;
	uint32_t chunk = number;
	const struct pass *pass = find_pass(direct, &chunk);
	int rank = comm->rank, ranks = comm->ranks, ret = 0;

	for (int i = 1; !ret && i < ranks; i++) {
		int peer = (rank + i) % ranks;
		const struct part *part = &pass->sends[peer];
		const struct slots *slots = &direct->slots[peer];
		size_t bytes = piece_bytes(part->bytes, slots->chunk_bytes, chunk);

		if (bytes)
			ret = device->gpu->ops->copy(slots->out + slot_offset(slots, number),
						     pass->send + part->offset +
							     chunk * slots->chunk_bytes,
						     bytes, stream);
	}
	return ret;
}

/* In a reduction, all pairs have the same chunk size. */
static int queue_reduction(const struct direct_op *direct, uint32_t chunk,
			   struct gpu_stream *stream)
{
	const struct berth_comm *comm = direct->base.op.comm;
	const struct pass *pass = &direct->passes[0];
	const struct slots *slots = direct->slots;
	int rank = comm->rank;
	size_t chunk_bytes = slots[!rank].chunk_bytes, at = chunk * chunk_bytes;
	struct gpu_reduction reduction = {
		.target = direct->call.recv + pass->recvs[rank].offset + at,
		.bytes = piece_bytes(pass->recvs[rank].bytes, chunk_bytes, chunk),
		.type = direct->call.type,
		.op = direct->call.op,
		.source_count = comm->ranks,
	};

	for (int peer = 0; peer < comm->ranks; peer++)
		reduction.sources[peer] = peer == rank ? pass->send + pass->sends[rank].offset + at
						       : slots[peer].in_for_kernels +
								 slot_offset(&slots[peer], chunk);
	return berth_gpu_reduce(direct->base.op.device->gpu, &reduction, stream);
}

static int queue_receives(const struct direct_op *direct, uint32_t number,
			  struct gpu_stream *stream)
{
	const struct rank_device *device = direct->base.op.device;
	const struct berth_comm *comm = direct->base.op.comm;
	uint32_t chunk = number;
	const struct pass *pass = find_pass(direct, &chunk);
	int ret = 0;

	if (pass->reduces)
		return queue_reduction(direct, chunk, stream);
	for (int peer = 0; !ret && peer < comm->ranks; peer++) {
		const struct part *part = &pass->recvs[peer];
		const struct slots *slots = &direct->slots[peer];
		size_t bytes = peer == comm->rank
				       ? 0
				       : piece_bytes(part->bytes, slots->chunk_bytes, chunk);

		if (bytes)
			ret = device->gpu->ops->copy(
				direct->call.recv + part->offset + chunk * slots->chunk_bytes,
				slots->in + slot_offset(slots, number), bytes, stream);
	}
	return ret;
}

static int queue_own_part(const struct direct_op *direct, struct gpu_stream *stream)
{
	const struct rank_device *device = direct->base.op.device;
	const struct berth_comm *comm = direct->base.op.comm;
	const struct pass *pass = &direct->passes[0];
	const struct part *from = &pass->sends[comm->rank];
	const struct part *to = &pass->recvs[comm->rank];
	size_t bytes = min_size(from->bytes, to->bytes);

	if (pass->reduces || !bytes || direct->call.recv + to->offset == pass->send + from->offset)
		return 0;
	return device->gpu->ops->copy(direct->call.recv + to->offset, pass->send + from->offset,
				      bytes, stream);
}

/*
 * Step n receives chunk n - 1 and then sends chunk n, which may be the data that it has just
 * reduced. A step is allowed once all ranks have finished the previous one. By then chunk n - 1 has
 * arrived and the slot for chunk n is free. The last step sends nothing. It waits for the ranks
 * that have more steps, because a rank may close as soon as its stream has moved on.
 */
static int queue_step(struct op *op, uint32_t step, struct gpu_stream *stream)
{
	const struct direct_op *direct = direct_of(op);
	int ret = step ? queue_receives(direct, step - 1, stream) : queue_own_part(direct, stream);

	return ret ?: queue_sends(direct, step, stream);
}

static int compare_summaries(struct direct_op *direct)
{
	const struct berth_comm *comm = direct->base.op.comm;
	uint64_t balance = 0;

	for (int rank = 0; rank < comm->ranks; rank++) {
		const struct summary *summary = &direct->summaries[rank];

		if (summary->hash != direct->own.hash || summary->count != direct->own.count)
			return fail(
				-EINVAL,
				"collectives on device memory do not match: ranks %d and %d differ",
				comm->rank, rank);
		balance += summary->balance;
		direct->all_rounds = max_size(direct->all_rounds, summary->chunks + 1);
	}
	return balance ? fail(-EINVAL, "all-to-all counts do not match") : 0;
}

/* If a rank has died, that is why @peer gave up, so the error names the dead rank. */
static int explain_overwrite(struct berth_comm *comm, int peer)
{
	berth_worker_note_departures(comm->worker);
	for (int rank = 0; rank < comm->ranks; rank++)
		if (comm->members[rank].error == -ECONNRESET)
			return berth_comm_explain_gone(comm, rank);
	return fail(-EPIPE,
		    "rank %d gave up a collective on device memory before this one had its data",
		    peer);
}

/*
 * Clears the flags of the peers that have overwritten their slots. Returns such a peer from which
 * this rank receives data, or -1.
 */
static int take_overwritten_flags(const struct direct_op *direct)
{
	const struct berth_comm *comm = direct->base.op.comm;
	int overwriter = -1;

	for (int peer = 0; peer < comm->ranks; peer++)
		if (peer != comm->rank &&
		    __atomic_exchange_n(&link_to(comm, peer)->fifo->in_state->overwritten, 0,
					__ATOMIC_ACQUIRE) &&
		    direct->passes[0].recvs[peer].bytes + direct->passes[1].recvs[peer].bytes)
			overwriter = peer;
	return overwriter;
}

/*
 * Waits for all earlier direct ops. That includes failed ones, whose streams may still use the
 * slots.
 */
static bool may_start(const struct op *op)
{
	if (!op_has_arrived(op))
		return false;
	for (const struct op *other = TAILQ_FIRST(&op->streams->ops); other != op;
	     other = TAILQ_NEXT(other, in_streams))
		if (other->type->uses_collective_slots)
			return false;
	return true;
}

static int advance(struct op *op)
{
	struct direct_op *direct = direct_of(op);
	struct berth_comm *comm = op->comm;
	bool is_last = direct->rounds && direct->rounds == direct->all_rounds;
	uint32_t due = is_last ? op->steps : min_size(direct->rounds, op->steps - 1);
	int ret;

	if (!may_start(op))
		return POLL_AGAIN;
	direct->own.number = direct->own.number ?: ++op->streams->direct_ops;
	if (is_last && op->allowed < due && !op->request && !op_has_puts(op))
		return POLL_AGAIN;
	if (berth_op_run(op, due) < due)
		return POLL_AGAIN;
	if (is_last) {
		ret = take_overwritten_flags(direct);
		return ret < 0 ? 0 : explain_overwrite(comm, ret);
	}
	ret = berth_collective_poll(comm, &direct->base.queued);
	if (!ret && !direct->rounds) {
		ret = compare_summaries(direct);
		/*
		 * A flag that is set by now comes from a stream that had finished when its rank
		 * entered this round, so it is harmless.
		 */
		take_overwritten_flags(direct);
		direct->on_host = (struct call){ .kind = CALL_BARRIER };
	}
	if (ret == -EINVAL && !direct->all_rounds)
		berth_error_append("; if one rank gives device memory, all must");
	if (ret)
		return ret;
	direct->rounds++;
	return POLL_PROGRESSED;
}

static void end(struct op *op, int result)
{
	const struct direct_op *direct = direct_of(op);
	const struct berth_comm *comm = op->comm;

	berth_collective_op_dequeue(op, result);
	for (int peer = 0; direct->rounds && peer < comm->ranks; peer++) {
		struct fifo *fifo = link_to(comm, peer)->fifo;

		if (peer == comm->rank)
			continue;
		store_release(&fifo->in_state->collective_read, direct->summaries[peer].number);
		if (!result)
			fifo->collective_sent = direct->own.number;
	}
}

/* Whether an earlier op, which may be another communicator's, still needs what is in the slots. */
static bool slots_are_needed(struct op *op)
{
	for (const struct op *other = TAILQ_FIRST(&op->streams->ops); other != op;
	     other = TAILQ_NEXT(other, in_streams))
		if (other->type->uses_collective_slots && !other->ended)
			return true;
	for (struct fifo *const *fifo = direct_of(op)->targets; *fifo; fifo++)
		if (load_acquire(&(*fifo)->out_state->collective_read) < (*fifo)->collective_sent &&
		    !(*fifo)->link->error)
			return !berth_op_peer_is_late(op);
	return false;
}

/* A released stream sends all its chunks at once, overwriting those that a peer has not yet read.
 */
static bool clean_up(struct op *op, bool at_once)
{
	if (op->has_waits && op->allowed + 1 < op->steps) {
		if (!at_once && slots_are_needed(op))
			return false;
		for (struct fifo *const *fifo = direct_of(op)->targets; *fifo; fifo++)
			store_release(&(*fifo)->out_state->overwritten, 1);
	}
	berth_op_release(op);
	return true;
}

static const struct op_type direct_type = {
	.queue = queue_step,
	.advance = advance,
	.end = end,
	.clean_up = clean_up,
	.serves_peers = true,
	.uses_collective_slots = true,
};

static void lay_out_move(struct direct_op *direct, const struct call *call)
{
	const struct berth_comm *comm = direct->base.op.comm;
	struct pass *pass = &direct->passes[0];
	int own = comm->rank;
	size_t received = 0;

	for (int rank = 0; rank < comm->ranks; rank++) {
		struct part *send = &pass->sends[rank], *recv = &pass->recvs[rank];

		if (call->kind == CALL_ALLTOALL) {
			*send = call->sends[rank];
			*recv = call->recvs[rank];
		} else if (call->kind == CALL_BROADCAST) {
			send->bytes = own == call->root ? call->count : 0;
			recv->bytes = rank == call->root ? call->count : 0;
		} else {
			send->bytes = call->kind == CALL_ALLGATHER || rank == call->root
					      ? call->count
					      : 0;
			*recv = (struct part){ received, call->recv_bytes ? call->count : 0 };
		}

		received += recv->bytes;
		direct->own.balance += balance_with(own, rank, send->bytes, recv->bytes);
	}
}

/* A reduce-scatter, or an all-reduce in which every rank reduces all of the data. */
static void lay_out_reduction(struct direct_op *direct)
{
	const struct berth_comm *comm = direct->base.op.comm;
	size_t bytes = direct->call.recv_bytes;
	size_t stride = direct->call.kind == CALL_REDUCE_SCATTER ? bytes : 0;
	struct pass *pass = &direct->passes[0];

	for (int rank = 0; rank < comm->ranks; rank++) {
		pass->sends[rank] = (struct part){ rank * stride, bytes };
		pass->recvs[rank] = (struct part){ 0, bytes };
	}
	pass->reduces = true;
}

static void lay_out_sliced(struct direct_op *direct)
{
	const struct berth_comm *comm = direct->base.op.comm;
	struct pass *scatter = &direct->passes[0], *gather = &direct->passes[1];
	int ranks = comm->ranks;
	size_t bytes = direct->call.recv_bytes;
	size_t slice = slice_bytes(comm, &direct->call);

	for (int rank = 0; rank < ranks; rank++)
		scatter->sends[rank] = gather->recvs[rank] =
			(struct part){ min_size(rank * slice, bytes),
				       piece_bytes(bytes, slice, rank) };
	for (int rank = 0; rank < ranks; rank++)
		scatter->recvs[rank] = gather->sends[rank] = scatter->sends[comm->rank];
	scatter->reduces = true;
}

/*
 * Both ends of a pair choose the same size. Each chunk takes a wait, a mark, the copies to the
 * peers, and either the copies from them or the reduction.
 */
static void choose_chunks(struct direct_op *direct, bool is_sliced)
{
	const struct berth_comm *comm = direct->base.op.comm;
	struct pass *pass = &direct->passes[0];
	size_t per_chunk = (pass->reduces ? comm->ranks + 2 : 0) +
			   (!pass->reduces || is_sliced ? 2 * comm->ranks : 0);
	size_t most_chunks = max_size(MAX_CHUNK_ENTRIES / per_chunk, 1);

	for (int peer = 0; peer < comm->ranks; peer++) {
		size_t bytes = pass->reduces
				       ? pass->sends[0].bytes
				       : max_size(pass->sends[peer].bytes, pass->recvs[peer].bytes);
		size_t chunk_bytes = direct->base.op.device->chunk_bytes;

		if (peer == comm->rank)
			continue;
		while (div_round_up(bytes, chunk_bytes) > most_chunks)
			chunk_bytes *= 2;
		direct->slots[peer].chunk_bytes = chunk_bytes;
		pass->chunks = max_size(pass->chunks, div_round_up(bytes, chunk_bytes));
	}
	direct->passes[1].chunks = is_sliced ? pass->chunks : 0;
	direct->own.chunks = pass->chunks + direct->passes[1].chunks;
	direct->base.op.steps = direct->own.chunks + 1;
	direct->base.op.entries = pass->chunks * per_chunk + OTHER_ENTRIES;
}

static int poll_slots(void *arg)
{
	struct direct_op *direct = arg;
	struct berth_comm *comm = direct->base.op.comm;
	int result = 0;

	for (int i = 1; i < comm->ranks; i++) {
		int peer = (comm->rank + i) % comm->ranks;
		struct slots *slots = &direct->slots[peer];
		int ret =
			berth_fifo_get_slots(link_to(comm, peer)->fifo, slots->chunk_bytes, slots);

		if (ret && comm->members[peer].error)
			return berth_comm_explain_gone(comm, peer);
		if (ret < 0)
			return ret;
		result = result ?: ret;
	}
	return result;
}

static int get_slots(struct direct_op *direct, int64_t timeout_ns)
{
	const struct op *op = &direct->base.op;
	int ret;

	if (op->request)
		timeout_ns = BERTH_FOREVER;
	else if (timeout_ns >= 0 && timeout_ns < ALLOCATION_NS)
		timeout_ns = ALLOCATION_NS;
	do
		ret = comm_wait(op->comm, EVENT_SPACE, timeout_ns, poll_slots, direct);
	while (ret == -EINTR && op->request);
	return berth_wait_explain(ret, "a peer to allocate memory for a long collective");
}

static void list_targets(struct direct_op *direct)
{
	const struct berth_comm *comm = direct->base.op.comm;
	const struct pass *passes = direct->passes;
	struct fifo **target = direct->targets;

	for (int peer = 0; peer < comm->ranks; peer++)
		if (peer != comm->rank && passes[0].sends[peer].bytes + passes[1].sends[peer].bytes)
			*target++ = link_to(comm, peer)->fifo;
}

static bool is_reduction(const struct call *call)
{
	return call->kind == CALL_ALLREDUCE || call->kind == CALL_REDUCE_SCATTER;
}

bool berth_direct_op_fits(const struct berth_comm *comm, const struct call *call)
{
	const struct rank_device *device = comm->worker->job.device;

	for (int rank = 0; rank < comm->ranks; rank++)
		if (comm->ranks < 2 || (rank != comm->rank && !link_to(comm, rank)->fifo))
			return false;
	if (is_reduction(call))
		return device->reduces_on_gpu && call->send_bytes > MAX_STAGED_BYTES;
	if (call->kind == CALL_BROADCAST || call->kind == CALL_GATHER ||
	    call->kind == CALL_ALLGATHER)
		return call->count > MAX_STAGED_BYTES;
	return call->kind == CALL_ALLTOALL;
}

struct collective_op *berth_direct_op_create(struct berth_comm *comm, const struct call *call,
					     bool has_request, int64_t timeout_ns, int *ret)
{
	size_t ranks = comm->ranks;
	size_t room = ranks * (4 * sizeof(struct part) + sizeof(struct summary) +
			       sizeof(struct slots) + sizeof(struct fifo *));
	bool is_sliced = call->kind == CALL_ALLREDUCE && slicing_pays(comm, call);
	struct op_spec spec = { .type = &direct_type,
				.size = sizeof(struct direct_op) + room,
				.has_request = has_request,
				.sees_puts = berth_comm_has_device_part(comm) };
	int64_t deadline = berth_deadline(timeout_ns);
	struct direct_op *direct = berth_op_create(comm, spec, timeout_ns, ret);
	struct part *parts;

	if (!direct)
		return NULL;
	parts = (struct part *)direct->room;
	direct->call = *call;
	direct->call.sends = direct->call.recvs = NULL;
	direct->passes[0] =
		(struct pass){ .send = call->send, .sends = parts, .recvs = parts + ranks };
	direct->passes[1] = (struct pass){ .send = call->recv,
					   .sends = parts + 2 * ranks,
					   .recvs = parts + 3 * ranks };
	direct->summaries = (struct summary *)(parts + 4 * ranks);
	direct->slots = (struct slots *)(direct->summaries + ranks);
	direct->targets = (struct fifo **)(direct->slots + ranks);

	if (is_sliced)
		lay_out_sliced(direct);
	else if (is_reduction(call))
		lay_out_reduction(direct);
	else
		lay_out_move(direct, call);
	list_targets(direct);
	choose_chunks(direct, is_sliced);

	direct->own.hash =
		mix_bits(call->kind | call->root << 8 | call->type << 16 | call->op << 24);
	direct->own.count = call->count;
	direct->on_host = (struct call){
		.kind = CALL_ALLGATHER,
		.type = BERTH_U8, /* so that no all-gather of the program's matches it */
		.count = sizeof(struct summary),
		.longest = sizeof(struct summary),
		.send = (const char *)&direct->own,
		.send_bytes = sizeof(struct summary),
		.recv = (char *)direct->summaries,
		.recv_bytes = ranks * sizeof(struct summary),
	};
	direct->base.queued.call = &direct->on_host;
	*ret = has_request ? 0 : berth_op_await_room(&direct->base.op, berth_time_left(deadline));
	*ret = *ret ?: get_slots(direct, berth_time_left(deadline));
	if (!*ret)
		return &direct->base;
	berth_op_discard(&direct->base.op);
	return NULL;
}
