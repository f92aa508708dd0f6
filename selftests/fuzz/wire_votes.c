// SPDX-License-Identifier: MIT
/*
 * The votes and notices of an agreement, from two ranks on other hosts. An input picks the rank
 * that receives them, and is then a list of steps.
 */
#include <unistd.h>

#include "lib/comm/bootstrap/recovery/recovery.h"

#include "wire.h"

static struct rank rank;
static int fds[RANKS];

static void send_frame(int peer, struct frame frame, const void *payload)
{
	send(fds[peer], &frame, sizeof(frame), MSG_NOSIGNAL);
	if (frame.bytes)
		send(fds[peer], payload, frame.bytes, MSG_NOSIGNAL);
}

/* Returns the length that goes with the offer or the plan. */
static size_t fill_vote(struct input *input, struct vote *vote)
{
	struct plan *plan = &vote->plan;

	if (vote->step == STEP_OFFERED) {
		uint32_t count = take(input, 1) % (BERTH_NEWCOMERS_MAX + 1);

		vote->offer.value = take_number(input);
		vote->offer.newcomer_count = count;
		for (uint32_t i = 0; i < count; i++)
			vote->offer.newcomers[i].rank = (int32_t)(take_number(input) - 1);
		return offsetof(struct vote, offer.newcomers) + count * sizeof(struct newcomer);
	}
	plan->purpose = vote->purpose;
	plan->members.words[0] = ~take(input, 1) & 0xff;
	if (plan->purpose == PURPOSE_GROW) {
		plan->growth.count = take(input, 1) % (BERTH_NEWCOMERS_MAX + 1);
		for (uint32_t i = 0; i < plan->growth.count; i++)
			plan->growth.admissions[i].original_rank =
				(int32_t)(take_number(input) - 1);
	} else {
		for (int i = 0; i < RANKS; i++)
			plan->values[i] = take_number(input);
	}
	return offsetof(struct vote, plan) + berth_plan_bytes(plan, RANKS);
}

/* The vote answers the receive that the agreement has posted. */
static void send_vote(struct input *input, int peer)
{
	const struct berth_request *request = TAILQ_FIRST(&rank.comm->worker->pairs[peer].receives);
	struct frame frame = { .kind = FRAME_MESSAGE };
	static struct vote vote;
	size_t bytes;

	memset(&vote, 0, sizeof(vote));
	vote.step = 1 + take(input, 1) % STEP_RELAYING;
	vote.purpose = take(input, 1) % (PURPOSE_CONFIRM + 1);
	vote.coordinator = take(input, 1) % RANKS;
	vote.proposer = take(input, 1) % RANKS;
	vote.excluded.words[0] = take(input, 1);
	vote.gone.words[0] = take(input, 1);
	bytes = fill_vote(input, &vote);
	damage(input, &vote, bytes);
	frame.value = frame.bytes = min_size(bytes ^ take_number(input), sizeof(vote));
	frame.key = request ? request->message.envelope : 0;
	send_frame(peer, frame, &vote);
}

static void send_notice(struct input *input, int peer)
{
	struct frame frame = { .kind = FRAME_PUT, .op = BERTH_SIGNAL_SET };

	frame.index = RANKS + take(input, 1) % COMM_NOTICES;
	frame.key = rank.comm->context;
	frame.value = take_number(input);
	send_frame(peer, frame, NULL);
}

/* The result must have this rank, and others of the old communicator in their order. */
static void shrink(const int *leave_out)
{
	struct berth_comm *shrunk;

	if (TRY(berth_comm_shrink(rank.comm, leave_out, !!leave_out, 0, &shrunk)))
		return;
	CHECK(berth_comm_previous_rank(shrunk, berth_comm_rank(shrunk)) == rank.comm->rank);
	for (int i = 1; i < berth_comm_ranks(shrunk); i++)
		CHECK(berth_comm_previous_rank(shrunk, i - 1) <
		      berth_comm_previous_rank(shrunk, i));
	CHECK(berth_comm_find(rank.comm->worker, rank.comm->context) == rank.comm);
	TRY(berth_barrier(shrunk, NULL, 0));
	berth_comm_close(shrunk);
}

static int propose(struct consensus *consensus, struct plan *plan)
{
	return berth_growth_propose(consensus, &(struct berth_grow_opts){ 0 }, plan);
}

/* It takes a grow as far as its join, in which this rank must have a place. */
static void agree_to_grow(void)
{
	static const struct consensus_call call = { .purpose = PURPOSE_GROW, .propose = propose };
	struct berth_comm *comm = rank.comm;

	worker_lock(comm->worker);
	OK(berth_recovery_enter(comm));
	if (!TRY(berth_consensus_run(comm, &call, 0))) {
		const struct plan *plan = &comm->recovery->consensus->own.plan;

		if (plan->purpose == PURPOSE_GROW) {
			struct invitation invitation = berth_growth_invite(comm, plan, comm->rank);

			CHECK(invitation.rank >= 0 && invitation.rank < invitation.ranks);
		}
		berth_consensus_end(comm);
	}
	comm->recovery->has_caller = false;
	worker_unlock(comm->worker);
}

static void step(struct input *input)
{
	static char answers[64 * KIB];
	uint8_t what = take(input, 1);
	int peer = (rank.comm->rank + (what & 8 ? 2 : 1)) % RANKS;

	if (what % 8 == 7)
		shutdown(fds[peer], SHUT_WR);
	else if (what % 8 == 6)
		send_notice(input, peer);
	else if (what % 8)
		send_vote(input, peer);
	serve_network(&rank);
	if (what & 16)
		agree_to_grow();
	else
		shrink(what >= 0xc0 ? &peer : NULL);
	for (int i = 0; i < RANKS; i++)
		while (fds[i] >= 0 && read(fds[i], answers, sizeof(answers)) > 0)
			continue;
}

void try_votes(struct input input)
{
	int own = (int)(take(&input, 1) % RANKS);

	rank_start(&rank, own, (const uint64_t[RANKS]){ 0, 1, 2 }, NULL);
	for (int peer = 0; peer < RANKS; peer++)
		fds[peer] = peer == own ? -1 : connect_to(&rank, peer);
	for (int i = 0; input.left && i < MOST_STEPS; i++)
		step(&input);
	rank_close(&rank);
	for (int peer = 0; peer < RANKS; peer++)
		if (peer != own)
			close(fds[peer]);
}
