// SPDX-License-Identifier: MIT
/*
 * All-to-all with counts.
 *
 * Only two ranks know a pair's count, yet all must agree to fail if those differ.
 * So each rank posts a balance: the hashes of what it sends less the hashes of
 * what it expects. The balances add up to zero when every pair agrees.
 */
#include "round.h"

/* Behind the first round's chunk. */
struct table {
	uint64_t longest;
	struct {
		uint64_t offset, sends, expects;
	} rows[BERTH_MAX_RANKS];
};

_Static_assert(sizeof(struct table) <= STAGE_BYTES - CHUNK_BYTES, "the table fits behind a chunk");

static struct table *table_of(const struct berth_comm *comm, int rank)
{
	return (struct table *)(stage_of(comm, rank) + CHUNK_BYTES);
}

static uint64_t *balance_of(const struct berth_comm *comm, int rank)
{
	return &((struct offer *)post_of(comm, rank)->data)->extra;
}

static uint64_t hash_pair(int from, int to, size_t bytes)
{
	return mix_bits(mix_bits((uint64_t)from * BERTH_MAX_RANKS + to) + bytes);
}

static void post_counts(struct berth_comm *comm)
{
	const struct call *call = &comm->collective.call;
	struct table *table = table_of(comm, comm->rank);
	uint64_t balance = 0, offset = 0, longest = 0;

	if (comm->collective.step)
		return;
	for (int rank = 0; rank < comm->ranks; rank++) {
		table->rows[rank].offset = offset;
		table->rows[rank].sends = call->send_parts[rank];
		table->rows[rank].expects = call->recv_parts[rank];
		offset += call->send_parts[rank];
		longest = max_size(longest, call->send_parts[rank]);
		balance += hash_pair(comm->rank, rank, call->send_parts[rank]) -
			   hash_pair(rank, comm->rank, call->recv_parts[rank]);
	}
	table->longest = longest;
	*balance_of(comm, comm->rank) = balance;
}

static __cold int explain_imbalance(const struct berth_comm *comm)
{
	for (int from = 0; from < comm->ranks; from++) {
		for (int to = 0; to < comm->ranks; to++) {
			unsigned long long sends = table_of(comm, from)->rows[to].sends;
			unsigned long long expects = table_of(comm, to)->rows[from].expects;

			if (sends != expects)
				return fail(
					-EINVAL,
					"all-to-all counts do not match: rank %d sends %llu bytes to rank %d, which expects %llu",
					from, sends, to, expects);
		}
	}
	return fail(-EPROTO, "shared memory is damaged: an all-to-all's counts do not add up");
}

static int check_counts(const struct berth_comm *comm)
{
	uint64_t balance = 0;

	for (int rank = 0; rank < comm->ranks; rank++)
		balance += load_relaxed(balance_of(comm, rank));
	return balance ? explain_imbalance(comm) : 0;
}

static size_t own_offset(const struct berth_comm *comm)
{
	size_t offset = 0;

	for (int rank = 0; rank < comm->rank; rank++)
		offset += comm->collective.call.send_parts[rank];
	return offset;
}

static void staged_fill(struct berth_comm *comm)
{
	const struct call *call = &comm->collective.call;
	size_t step = comm->collective.step, slot = slot_bytes(comm), offset = 0;

	post_counts(comm);
	for (int rank = 0; rank < comm->ranks; offset += call->send_parts[rank++]) {
		size_t bytes = piece_bytes(call->send_parts[rank], slot, step);

		if (bytes && rank != comm->rank)
			stage_bytes(comm, rank * slot, call->send + offset + step * slot, bytes);
	}
}

static int staged_drain(struct berth_comm *comm)
{
	struct collective *collective = &comm->collective;
	const struct call *call = &collective->call;
	size_t step = collective->step, slot = slot_bytes(comm), offset = 0;
	int ret = step ? 0 : check_counts(comm);

	for (int rank = 0; !ret && rank < comm->ranks; offset += call->recv_parts[rank++]) {
		size_t bytes = piece_bytes(call->recv_parts[rank], slot, step);

		if (!step)
			collective->steps = max_size(
				collective->steps,
				div_round_up(load_relaxed(&table_of(comm, rank)->longest), slot));
		if (rank == comm->rank)
			bytes = min_size(bytes, piece_bytes(call->send_parts[rank], slot, step));
		if (bytes)
			comm_copy(comm, call->recv + offset + step * slot,
				  rank == comm->rank ? call->send + own_offset(comm) + step * slot
						     : stage_of(comm, rank) + comm->rank * slot,
				  bytes);
	}
	return ret;
}

const struct algorithm berth_alltoall_staged = {
	.fill = staged_fill,
	.drain = staged_drain,
	.uses_stage = true,
};

static int direct_drain(struct berth_comm *comm)
{
	const struct call *call = &comm->collective.call;
	size_t offset = 0;
	int ret = check_counts(comm);

	for (int rank = 0; !ret && rank < comm->ranks; offset += call->recv_parts[rank++]) {
		size_t at = load_relaxed(&table_of(comm, rank)->rows[comm->rank].offset);
		const char *source = berth_offered(comm, rank, false, at, call->recv_parts[rank]);

		if (!source)
			return -EPROTO;
		if (call->recv_parts[rank])
			comm_copy(comm, call->recv + offset, source, call->recv_parts[rank]);
	}
	return ret;
}

const struct algorithm berth_alltoall_direct = {
	.steps = berth_direct_steps,
	.fill = post_counts,
	.drain = direct_drain,
	.uses_stage = true,
};
