// SPDX-License-Identifier: MIT
/*
 * Growing. A job's shared memory and connections are laid out for a fixed set of ranks, so the
 * ranks agree on the newcomers, make a new join with them, and then confirm that all have made it.
 */
#include <stdio.h>

#include "recovery.h"

/* How often a rank that waits in the agreement tries again to listen for newcomers. */
#define LISTEN_TICK_NS (2 * WATCH_TICK_NS)

struct grow {
	struct consensus_call call;
	const struct berth_grow_opts *opts;
};

/* All ranks see the same list in shared memory, so only the coordinator offers that. */
static bool update_offer(struct consensus *consensus)
{
	struct origin *origin = consensus->comm->worker->origin;
	struct newcomer newcomers[BERTH_NEWCOMERS_MAX];
	struct offer *offer = &consensus->own.offer;
	uint32_t count =
		joins_by_name(origin) && consensus->own.coordinator != consensus->comm->rank
			? 0
			: berth_newcomers_read(origin, newcomers);
	size_t bytes = count * sizeof(*newcomers);

	if (count == offer->newcomer_count && !memcmp(newcomers, offer->newcomers, bytes))
		return false;
	offer->newcomer_count = count;
	memcpy(offer->newcomers, newcomers, bytes);
	return true;
}

static int propose(struct consensus *consensus, struct plan *plan)
{
	return berth_growth_propose(consensus,
				    container_of(consensus->call, struct grow, call)->opts, plan);
}

/* The store's functions may take locks of their own, so they run without the worker's. */
static int agree(struct berth_comm *comm, const struct berth_grow_opts *opts, int64_t timeout_ns)
{
	const struct grow grow = { .call = { .purpose = PURPOSE_GROW,
					     .leave_out = opts->leave_out,
					     .leave_out_count = opts->leave_out_count,
					     .update_offer = update_offer,
					     .propose = propose },
				   .opts = opts };
	int64_t deadline = berth_deadline(timeout_ns);
	int ret;

	do {
		ret = berth_newcomers_listen(comm, opts->store, true);
		if (ret)
			continue;
		worker_lock(comm->worker);
		ret = berth_consensus_run(
			comm, &grow.call,
			(int64_t)min_size(berth_time_left(deadline), LISTEN_TICK_NS));
		worker_leave(comm->worker, ret);
	} while (ret == -ETIMEDOUT && berth_time_left(deadline));
	return ret;
}

void berth_grow_cancel(struct berth_comm *comm)
{
	uint32_t number = agreement_number(comm);

	store_release(&comm->header->cancelled_grow, number);
	for (int rank = 0; rank < comm->ranks; rank++)
		if (!is_on_this_host(comm, rank) && !comm->members[rank].error)
			berth_comm_send_notice(comm, rank, NOTICE_CANCELLED_GROW, number);
}

static bool is_cancelled(const struct berth_comm *comm)
{
	uint32_t number = agreement_number(comm);

	return load_acquire(&comm->header->cancelled_grow) == number ||
	       load_acquire(&comm->notices[NOTICE_CANCELLED_GROW]) == number;
}

static bool has_lost_member(struct berth_comm *comm)
{
	berth_worker_note_departures(comm->worker);
	for (int rank = 0; rank < comm->ranks; rank++)
		if (is_in_plan(comm->recovery->consensus, rank) && comm->members[rank].error)
			return true;
	return false;
}

#define admission_for_each(admission, comm)                                   \
	for (const struct admission *admission = growth_of(comm)->admissions; \
	     admission < growth_of(comm)->admissions + growth_of(comm)->count; admission++)

static const struct growth *growth_of(const struct berth_comm *comm)
{
	return &comm->recovery->consensus->own.plan.growth;
}

static bool has_lost_newcomer(const struct berth_comm *comm)
{
	admission_for_each(admission, comm)
		if (admission->original_rank >= 0 && admission->holder == comm->rank &&
		    !berth_newcomers_have(comm->worker->origin, admission->ticket))
			return true;
	return false;
}

/* Every rank sees a member die, but only the holder of its waiting list sees a newcomer do so. */
static bool is_hopeless(void *arg)
{
	struct berth_comm *comm = arg;
	bool result;

	worker_lock(comm->worker);
	if (!is_cancelled(comm) && (load_acquire(&comm->stopped) || has_lost_newcomer(comm)))
		berth_grow_cancel(comm);
	result = is_cancelled(comm) || has_lost_member(comm);
	worker_unlock(comm->worker);
	return result;
}

static void answer_newcomer(const struct berth_comm *comm, const struct admission *admission)
{
	struct invitation invitation = berth_growth_invite(
		comm, &comm->recovery->consensus->own.plan, admission->original_rank);

	berth_newcomers_answer(comm->worker->origin, admission->ticket, &invitation);
}

static void refuse_newcomers(const struct berth_comm *comm)
{
	admission_for_each(admission, comm)
		if (admission->original_rank < 0)
			answer_newcomer(comm, admission);
}

/* A rank that was too late to confirm is in the new communicator, and may not know that. */
static void tell_late_ranks(struct berth_comm *comm, struct berth_comm *grown)
{
	worker_lock(comm->worker);
	for (int rank = 0; rank < grown->ranks; rank++) {
		int previous = grown->members[rank].previous_rank;

		if (load_relaxed(&grown->members[rank].is_left_out) && previous >= 0 &&
		    previous < comm->ranks && previous != comm->rank)
			(void)berth_consensus_leave_out(comm->recovery->consensus, previous, comm,
							previous);
	}
	worker_unlock(comm->worker);
}

static bool holds_newcomer(const struct berth_comm *comm)
{
	admission_for_each(admission, comm)
		if (admission->original_rank >= 0 && admission->holder == comm->rank)
			return true;
	return false;
}

/*
 * A rank that comes late to a join that has failed finds nobody there, and must be told. It sees a
 * member die by itself. But it does not see this rank's own failure, nor the loss of a newcomer,
 * which may end the join before it shows on this rank's waiting list.
 */
static int explain_failed_join(struct berth_comm *comm, int error)
{
	char cause[512];

	snprintf(cause, sizeof(cause), "%s", berth_last_error());
	if (is_hopeless(comm) && load_acquire(&comm->stopped))
		return berth_wait_explain(-ECANCELED, "the newcomers to join");
	if (is_hopeless(comm))
		return fail(-EAGAIN, "a process was lost while the job was growing");
	if (!is_others_fault(error) || holds_newcomer(comm)) {
		worker_lock(comm->worker);
		berth_grow_cancel(comm);
		worker_unlock(comm->worker);
	}
	return fail(-EAGAIN, "the job could not grow: %s", cause);
}

static int join_newcomers(struct berth_comm *comm, struct berth_comm **out)
{
	struct recovery *recovery = comm->recovery;
	int original_rank = comm->members[comm->rank].original_rank;
	struct invitation invitation =
		berth_growth_invite(comm, &recovery->consensus->own.plan, original_rank);
	const struct join_watch watch = { is_hopeless, comm };
	struct berth_comm *grown;
	int ret = is_hopeless(comm) ? -ECONNRESET
				    : berth_origin_join(comm->worker->origin, &invitation,
							&recovery->listener, &watch, &grown);

	if (ret)
		return explain_failed_join(comm, ret);
	ret = berth_grow_confirm(grown, comm->rank, original_rank, &recovery->may_be_replaced);
	if (!ret) {
		tell_late_ranks(comm, grown);
		*out = grown;
		return 0;
	}
	ret = recovery->may_be_replaced || ret == -EAGAIN ? ret : explain_failed_join(comm, ret);
	berth_comm_leave(grown);
	return ret;
}

static int carry_out(struct berth_comm *comm, struct berth_comm **grown)
{
	const struct plan *plan = &comm->recovery->consensus->own.plan;
	int ret;

	if (plan->purpose != PURPOSE_GROW)
		return fail(-EAGAIN, "rank %u is shrinking the communicator, so it has not grown",
			    plan->dissenter);
	if (!plan->growth.session) {
		refuse_newcomers(comm);
		return fail(-EAGAIN, "too few newcomers are waiting to join");
	}
	admission_for_each(admission, comm)
		if (admission->original_rank >= 0)
			answer_newcomer(comm, admission);
	ret = join_newcomers(comm, grown);
	/* After a failure, a number that two newcomers have asked for is still free. */
	if (!ret)
		refuse_newcomers(comm);
	admission_for_each(admission, comm)
		if (admission->original_rank >= 0)
			berth_newcomers_remove(comm->worker->origin, admission->ticket);
	return ret;
}

static int enter(struct berth_comm *comm)
{
	const struct consensus *consensus = comm->recovery ? comm->recovery->consensus : NULL;
	int ret = berth_comm_check_left_out(comm);

	if (!ret && consensus && consensus->is_shrinking)
		return fail(-EBUSY, "a shrink is still in progress; repeat that call to finish it");
	return ret ?: berth_recovery_enter(comm);
}

static int grow(struct berth_comm *comm, const struct berth_grow_opts *opts, int64_t timeout_ns,
		struct berth_comm **grown)
{
	bool is_decided;
	int ret;

	worker_lock(comm->worker);
	ret = enter(comm);
	worker_unlock(comm->worker);
	if (ret)
		return ret;
	store_relaxed(&comm->header->begun_grow, agreement_number(comm));
	ret = agree(comm, opts, timeout_ns);
	is_decided = !ret;
	if (is_decided) {
		ret = carry_out(comm, grown);
		berth_newcomers_end_grow(comm->worker->origin, !ret);
	}
	worker_lock(comm->worker);
	if (is_decided)
		berth_consensus_end(comm);
	comm->recovery->has_caller = false;
	return worker_leave(comm->worker, ret);
}

/* A rank that cannot go on must not keep the port, and the newcomers, from those that do. */
int berth_grow(struct berth_comm *comm, const struct berth_grow_opts *opts, int64_t timeout_ns,
	       struct berth_comm **grown)
{
	int ret = grow(comm, opts, timeout_ns, grown);

	if (ret == -ECONNABORTED || ret == -ENETUNREACH)
		berth_newcomers_end_grow(comm->worker->origin, true);
	return ret;
}
