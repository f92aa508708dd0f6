// SPDX-License-Identifier: MIT
/* When a collective across hosts fails, and what its error message says. */
#include <stdio.h>

#include "hosts.h"

/*
 * How long a call may stand still after a rank has died. That rank may have done its part, for
 * example if it exited as soon as its own call had returned.
 */
#define GRACE_NS (250 * BERTH_MSEC)
/* How long a call waits for the report of a death that another rank has mentioned. */
#define REPORT_NS (500 * BERTH_MSEC)
/* How long a call may stand still if the rank that has begun to shrink had ended that call. */
#define ENDED_GRACE_NS (10 * BERTH_SEC)

/* Whether this host has heard of a death or an outage that this rank has yet to see. */
static bool has_unconfirmed_loss(const struct berth_comm *comm)
{
	const struct job *job = &comm->worker->job;
	uint32_t first = load_relaxed(&job->header->first_dead);

	for (int rank = 0; rank < comm->ranks; rank++) {
		const struct rank_slot *rank_slot = &job->rank_slots[job_rank(comm, rank)];

		if (!comm->members[rank].error &&
		    (first == (uint32_t)job_rank(comm, rank) + 1 ||
		     (rank_is_gone(rank_slot) && rank_exit_error(rank_slot) != -EPIPE)))
			return true;
	}
	return false;
}

static bool is_within(struct across_hosts *across, int64_t patience_ns)
{
	if (!across->fail_at)
		across->fail_at = berth_deadline(patience_ns);
	return berth_now_ns() < across->fail_at;
}

/* A neighbour that is gone can post no further round. */
static bool awaits_lost_neighbour(const struct berth_comm *comm)
{
	host_for_each(rank, &comm->hosts, comm->hosts.own)
		if (comm->collective->phase == PHASE_POSTED && comm->members[rank].error &&
		    !has_posted(comm, comm->hosts.place[rank]))
			return true;
	return false;
}

bool berth_hosts_may_yet_end(struct berth_comm *comm)
{
	struct across_hosts *across = across_of(comm);
	bool any_died = false;

	/* The report lets the error name the dead rank, and not one that closed because of it. */
	if (has_unconfirmed_loss(comm) && is_within(across, REPORT_NS))
		return true;
	if (across->lost_message || awaits_lost_neighbour(comm))
		return false;
	for (const struct member *member = comm->members; member < comm->members + comm->ranks;
	     member++) {
		if (member->error == -EPIPE && (int32_t)(member->last_round - across->calls) <= 0)
			return false;
		any_died |= member->error && member->error != -EPIPE;
	}
	return !any_died || is_within(across, GRACE_NS);
}

int berth_hosts_check_exclusion(struct berth_comm *comm)
{
	struct across_hosts *across = across_of(comm);
	bool has_ended = (int32_t)(comm->exclusion.rounds - across->calls) > 0;

	if (!across->excluded_fail_at)
		across->excluded_fail_at = berth_deadline(has_ended ? ENDED_GRACE_NS : GRACE_NS);
	if (berth_now_ns() < across->excluded_fail_at)
		return 0;
	berth_launcher_note_loss();
	return fail(-ECONNRESET, "rank %u is going on without rank %u; shrink the communicator",
		    comm->exclusion.by, comm->exclusion.excluded);
}

void berth_hosts_announce_loss(struct berth_comm *comm)
{
	struct across_hosts *across = across_of(comm);
	struct job *job = &comm->worker->job;

	for (int rank = 0; !across->has_announced_loss && rank < comm->ranks; rank++) {
		int error = comm->members[rank].error;

		if (!error || error == -EPIPE || error != link_to(comm, rank)->error ||
		    berth_comm_is_surely_gone(comm, rank))
			continue;
		job->network->announce_lost_peer(job, job_rank(comm, rank));
		across->has_announced_loss = true;
	}
}

int berth_hosts_check_cut(struct berth_comm *comm)
{
	struct across_hosts *across = across_of(comm);
	int own_error = comm->members[comm->cut.peer].error;

	if (!across->cut_fail_at)
		across->cut_fail_at = berth_deadline(GRACE_NS);
	/* If this rank has lost that peer too, the call is about to fail with its own error. */
	if (berth_now_ns() < across->cut_fail_at || (own_error && own_error != -EPIPE))
		return 0;
	berth_launcher_note_loss();
	return fail(-EHOSTUNREACH,
		    "rank %d has lost its connection to rank %d; shrink the communicator",
		    comm->cut.rank, comm->cut.peer);
}

/* Adds the ranks of the hosts in the subtree of @top, or with @inside unset those of the rest. */
static int add_hosts(const struct berth_comm *comm, int top, bool inside, struct berth_set *ranks)
{
	int stride = comm->hosts.count == 2 ? 2 : subtree_stride(&across_of(comm)->radix, top);
	int count = 0;

	for (int host = 0; host < comm->hosts.count; host++) {
		if (host == comm->hosts.own || (host % stride == top) != inside)
			continue;
		host_for_each(rank, &comm->hosts, host)
			berth_set_add(ranks, rank);
		count++;
	}
	return count;
}

/* Adds the ranks that an agreement is waiting for. Returns false if only some of them are late. */
static bool add_late_hosts(struct berth_comm *comm, struct berth_set *ranks)
{
	const struct across_hosts *across = across_of(comm);
	const struct agreement *agreement = &across->agreement;
	bool is_exact = true;
	int child;

	if (agreement->phase == AGREEMENT_WITH_PARENT)
		return add_hosts(comm, comm->hosts.own, false, ranks) == 1;
	if (agreement->phase != AGREEMENT_FROM_CHILDREN)
		return add_hosts(comm, -1, false, ranks) == 1;
	for (int index = agreement->child;
	     (child = tree_child(&across->radix, comm->hosts.own, index)) >= 0; index++)
		if (index == agreement->child ||
		    !berth_message_has_arrived(comm, host_rank(&comm->hosts, child, 0)))
			is_exact &= add_hosts(comm, child, true, ranks) == 1;
	return is_exact;
}

static bool add_late_ranks(struct berth_comm *comm, struct berth_set *ranks)
{
	const struct across_hosts *across = across_of(comm);
	enum agreement_phase phase = across->agreement.phase;

	if (phase == AGREEMENT_FROM_CHILDREN || phase == AGREEMENT_WITH_PARENT ||
	    (phase == AGREEMENT_TO_NEIGHBOURS && !has_posted(comm, 0)))
		return add_late_hosts(comm, ranks);
	for (int i = 0; i < across->message_count; i++)
		if (!across->messages[i].has_ended)
			berth_set_add(ranks, across->messages[i].peer);
	host_for_each(rank, &comm->hosts, comm->hosts.own)
		if (comm->collective->phase == PHASE_POSTED &&
		    !has_posted(comm, comm->hosts.place[rank]))
			berth_set_add(ranks, rank);
	return true;
}

int berth_hosts_explain_wait(struct berth_comm *comm, int ret)
{
	const struct collective *collective = comm->collective;
	int unfenced_rank = collective->across->unfenced_rank;
	char names[256], what[CALL_TEXT_BYTES];
	struct berth_set ranks = { 0 };
	bool is_exact;

	if (!wait_was_cut(ret))
		return ret;
	if (!collective->algorithm && !collective->is_refusing)
		return unfenced_rank < 0
			       ? berth_wait_explain(ret, "an earlier collective to end")
			       : berth_wait_explain(
					 ret, "earlier puts to reach rank %d, before a collective",
					 unfenced_rank);
	is_exact = add_late_ranks(comm, &ranks);
	berth_name_ranks(&ranks, names, sizeof(names));
	return berth_wait_explain(
		ret, "%s%s in %s", is_exact ? "" : "some of ", names,
		collective->algorithm
			? berth_call_describe(collective->signature, collective->call->count, what)
			: "the collective that this rank refused");
}

int berth_hosts_check_verdict(const struct berth_comm *comm)
{
	const struct summary *verdict = &across_of(comm)->agreement.verdict;
	const struct call *call = comm->collective->call;
	const struct claim *claim = &verdict->first;
	bool is_ours = claim->signature == signature_of(call) && claim->count == call->count;

	if (verdict->flags & SUMMARY_DAMAGED || (!is_ours && !(verdict->flags & SUMMARY_DIFFERS)))
		return fail(-EPROTO, "a collective's message from another rank is damaged");
	if (!(verdict->flags & SUMMARY_DIFFERS))
		return 0;
	if (is_ours ||
	    (verdict->other.signature == CALL_REFUSED && claim->signature != CALL_REFUSED))
		claim = &verdict->other;
	return berth_call_explain_mismatch(comm, (int)claim->rank, claim->signature, claim->count);
}
