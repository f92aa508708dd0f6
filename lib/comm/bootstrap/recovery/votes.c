// SPDX-License-Identifier: MIT
/*
 * Sending and receiving the states of an agreement. They are ordinary messages with a tag of the
 * library's own, so each arrives before its sender is seen to be gone.
 */
#include "recovery.h"

size_t berth_plan_bytes(const struct plan *plan, int ranks)
{
	if (plan->purpose == PURPOSE_GROW)
		return offsetof(struct plan, growth) + sizeof(plan->growth);
	return offsetof(struct plan, values) + (plan->purpose ? ranks * sizeof(*plan->values) : 0);
}

static size_t vote_bytes(const struct vote *vote, int ranks)
{
	if (vote->step >= STEP_ACCEPTED)
		return offsetof(struct vote, plan) + berth_plan_bytes(&vote->plan, ranks);
	return offsetof(struct vote, offer.newcomers) +
	       vote->offer.newcomer_count * sizeof(struct newcomer);
}

static bool is_valid_offer(const struct offer *offer)
{
	for (uint32_t i = 0; i < min_size(offer->newcomer_count, BERTH_NEWCOMERS_MAX); i++)
		if (!is_valid_newcomer(&offer->newcomers[i]))
			return false;
	return offer->newcomer_count <= BERTH_NEWCOMERS_MAX;
}

static bool is_valid_growth(const struct growth *growth)
{
	for (uint32_t i = 0; i < min_size(growth->count, BERTH_NEWCOMERS_MAX); i++)
		if (growth->admissions[i].original_rank < -1 ||
		    growth->admissions[i].original_rank >= BERTH_RANKS_MAX)
			return false;
	return growth->count <= BERTH_NEWCOMERS_MAX && is_valid_address(&growth->server);
}

static bool is_valid(const struct consensus *consensus, const struct vote *vote, size_t bytes)
{
	const struct berth_comm *comm = consensus->comm;

	if (!vote->step || vote->step > STEP_RELAYING || vote->coordinator > comm->ranks - 1 ||
	    bytes != vote_bytes(vote, comm->ranks) || rank_bitmap_has(&vote->excluded, comm->rank))
		return false;
	if (vote->step == STEP_OFFERED)
		return vote->coordinator <= comm->rank && is_valid_offer(&vote->offer);
	if (vote->proposer >= comm->ranks || vote->plan.author >= comm->ranks ||
	    vote->plan.purpose > PURPOSE_CONFIRM)
		return false;
	return vote->plan.purpose != PURPOSE_GROW || is_valid_growth(&vote->plan.growth);
}

/* If it is this rank that is left out, the agreement checks that next. */
static bool has_left(int error)
{
	return means_gone(error) || error == -ECONNABORTED;
}

int berth_vote_receive(struct consensus *consensus, int rank)
{
	struct voter *voter = &consensus->voters[rank];
	struct vote *vote = &consensus->incoming[rank];
	size_t bytes;
	int ret = voter->has_left ? POLL_AGAIN
				  : berth_start_receive(consensus->comm, rank, consensus->tag, vote,
							sizeof(*vote), &voter->receive);

	if (ret || !voter->receive->ended)
		return ret ?: POLL_AGAIN;
	ret = berth_request_result(voter->receive);
	bytes = voter->receive->message.bytes;
	berth_drop_request(&voter->receive);
	voter->has_left = has_left(ret);
	if (ret)
		return voter->has_left ? POLL_AGAIN : ret;
	if (!is_valid(consensus, vote, bytes))
		return fail(-EPROTO, "rank %d sent an invalid message to agree on the survivors",
			    rank);
	return 0;
}

void berth_vote_drop_send(struct voter *voter)
{
	berth_drop_request(&voter->send);
	free(voter->outgoing);
	voter->outgoing = NULL;
}

static int start_send(struct consensus *consensus, int rank)
{
	size_t bytes = vote_bytes(&consensus->own, consensus->comm->ranks);
	struct voter *voter = &consensus->voters[rank];

	voter->outgoing = malloc(bytes);
	if (!voter->outgoing)
		return fail_no_memory();
	memcpy(voter->outgoing, &consensus->own, bytes);
	voter->sent_version = consensus->version;
	return berth_start_send(consensus->comm, rank, consensus->tag, voter->outgoing, bytes,
				&voter->send);
}

/* A rank that cannot be sent to is gone, which the receive from it will show. */
int berth_vote_send(struct consensus *consensus, int rank)
{
	struct voter *voter = &consensus->voters[rank];

	while (voter->send || voter->sent_version != consensus->version) {
		int ret = voter->send ? 0 : start_send(consensus, rank);

		if (!ret && berth_request_poll(voter->send))
			return POLL_AGAIN;
		ret = ret ?: berth_request_result(voter->send);
		berth_vote_drop_send(voter);
		if (ret && !has_left(ret)) {
			voter->sent_version = 0;
			return ret;
		}
	}
	return 0;
}
