// SPDX-License-Identifier: MIT
/*
 * Shrinking. Each rank offers the context by which it will know the new communicator, so the plan
 * has all that is needed to make it, and no later step can fail on only some ranks. A rank makes it
 * when it accepts the plan, because the first messages may come as soon as that is decided.
 */
#include "recovery.h"

/* The low bits of the header's shrunk_area count the shrinks. The rest is an arena offset. */
#define SHRINK_MASK UINT64_C(0xfff)

static uint32_t choose_context(struct consensus *consensus)
{
	return berth_comm_choose_context(consensus->comm);
}

static bool follows_plan(const struct consensus *consensus, const struct berth_comm *shrunk)
{
	for (int rank = 0; rank < consensus->comm->ranks; rank++)
		if (is_in_plan(consensus, rank) !=
		    (shrunk->rank_of[job_rank(consensus->comm, rank)] >= 0))
			return false;
	return true;
}

static int create_shrunk(const struct consensus *consensus)
{
	const struct plan *plan = &consensus->own.plan;
	struct berth_comm *comm = consensus->comm, *shrunk;
	int *peers = calloc(comm->ranks, sizeof(*peers)), count = 0, ret;

	if (!peers)
		return fail_no_memory();
	for (int rank = 0; rank < comm->ranks; rank++)
		if (is_in_plan(consensus, rank))
			peers[count++] = job_rank(comm, rank);
	shrunk = berth_comm_create_at(comm->worker, peers, count, plan->values[comm->rank]);
	free(peers);
	if (!shrunk)
		return -ENOMEM;
	ret = berth_collectives_create(shrunk);
	if (ret) {
		berth_comm_discard(shrunk, false);
		return ret;
	}
	for (int rank = 0; rank < shrunk->ranks; rank++) {
		struct member *member = &shrunk->members[rank];
		int16_t previous = comm->rank_of[job_rank(shrunk, rank)];

		member->context = plan->values[previous];
		member->previous_rank = previous;
		member->original_rank = comm->members[previous].original_rank;
	}
	shrunk->is_reordered = comm->is_reordered;
	berth_comm_watch_members(shrunk);
	comm->recovery->shrunk = shrunk;
	return 0;
}

/*
 * Any rank of the host may be the one to claim the shared memory, so none waits for another. A rank
 * that is a whole shrink behind has been left out, and must not touch the word.
 */
static int map_area(struct berth_comm *comm, struct berth_comm *shrunk)
{
	uint64_t number = comm->recovery->shrinks % SHRINK_MASK + 1;

	berth_reclaim_areas(comm->worker);
	for (;;) {
		uint64_t word = load_acquire(&comm->header->shrunk_area);
		uint64_t offset = (word & SHRINK_MASK) == number ? word & ~SHRINK_MASK : 0;
		int ret = berth_comm_check_left_out(comm) ?: berth_group_map_area(shrunk, offset);
		struct extent claimed = shrunk->area;

		if (ret)
			return ret;
		if (offset ||
		    compare_exchange(&comm->header->shrunk_area, &word, claimed.offset | number))
			break;
		berth_extent_unmap(&shrunk->area);
		berth_arena_release(&endpoint_of(comm)->arena, claimed.offset, claimed.bytes);
	}
	berth_group_attach_area(shrunk);
	return 0;
}

static int prepare(struct consensus *consensus)
{
	struct berth_comm *comm = consensus->comm;
	struct recovery *recovery = comm->recovery;
	bool is_wanted =
		consensus->own.plan.purpose == PURPOSE_SHRINK && is_in_plan(consensus, comm->rank);
	int ret;

	if (recovery->shrunk && !(is_wanted && follows_plan(consensus, recovery->shrunk))) {
		berth_comm_discard(recovery->shrunk, false);
		recovery->shrunk = NULL;
	}
	if (!is_wanted)
		return 0;
	ret = recovery->shrunk ? 0 : create_shrunk(consensus);
	if (!recovery->shrunk || consensus->own.step < STEP_DECIDED || recovery->shrunk->header)
		return ret;
	return map_area(comm, recovery->shrunk);
}

/* Members that were excluded after the plan was made may never open the new communicator. */
static struct berth_comm *take_shrunk(struct berth_comm *comm)
{
	struct recovery *recovery = comm->recovery;
	struct berth_comm *shrunk = recovery->shrunk;

	for (int rank = 0; rank < shrunk->ranks; rank++) {
		int previous = shrunk->members[rank].previous_rank;

		/* If this rank has been left out there, its first operation says so. */
		if (is_excluded(recovery->consensus, previous))
			(void)berth_consensus_leave_out(recovery->consensus, previous, shrunk,
							rank);
	}
	berth_newcomers_note_shrink(comm, shrunk);
	recovery->shrunk = NULL;
	recovery->shrinks++;
	comm->worker->open_comms++;
	return shrunk;
}

/* Ranks that had called a grow get an error from that, and this one waits for them to shrink. */
int berth_shrink(struct berth_comm *comm, const int *leave_out, int count, int64_t timeout_ns,
		 struct berth_comm **survivors)
{
	const struct consensus_call call = { .purpose = PURPOSE_SHRINK,
					     .leave_out = leave_out,
					     .leave_out_count = count,
					     .choose_value = choose_context,
					     .prepare = prepare };
	struct berth_comm *shrunk = NULL;
	int ret = berth_recovery_enter(comm);

	if (ret)
		return ret;
	while (!shrunk &&
	       !(ret = wait_within(&timeout_ns, berth_consensus_run(comm, &call, timeout_ns)))) {
		if (comm->recovery->shrunk)
			shrunk = *survivors = take_shrunk(comm);
		else if (comm->recovery->consensus->own.plan.purpose == PURPOSE_GROW)
			berth_grow_cancel(comm);
		berth_consensus_end(comm);
	}
	comm->recovery->has_caller = false;
	return ret;
}
