// SPDX-License-Identifier: MIT
/* The plan of a grow: which newcomers join, with which numbers, and where rank 0 listens. */
#include "../../transport/net/engine.h"
#include "recovery.h"

/* The newcomers that the coordinator knows of, in the order of a plan's admissions. */
struct candidates {
	struct newcomer newcomers[BERTH_NEWCOMERS_MAX];
	struct growth *growth;
};

static void add_candidates(struct candidates *candidates, int holder,
			   const struct newcomer *newcomers, uint32_t count)
{
	struct growth *growth = candidates->growth;

	for (uint32_t i = 0; i < count && growth->count < BERTH_NEWCOMERS_MAX; i++) {
		candidates->newcomers[growth->count] = newcomers[i];
		growth->admissions[growth->count++] = (struct admission){
			.ticket = newcomers[i].ticket, .original_rank = -1, .holder = holder
		};
	}
}

/* Returns the number that a newcomer gets, or -1. */
static int take_number(struct rank_bitmap *taken, int wanted)
{
	int number = wanted == BERTH_FREE_RANK ? 0 : wanted;

	while (wanted == BERTH_FREE_RANK && number < BERTH_RANKS_MAX - 1 &&
	       rank_bitmap_has(taken, number))
		number++;
	if (rank_bitmap_has(taken, number))
		return -1;
	rank_bitmap_add(taken, number);
	return number;
}

/* Those that ask for a number come first. Returns how many have got one. */
static int number_candidates(const struct consensus *consensus, const struct plan *plan,
			     struct candidates *candidates)
{
	struct growth *growth = candidates->growth;
	struct rank_bitmap taken = { 0 };
	int admitted = 0;

	for (int rank = 0; rank < consensus->comm->ranks; rank++)
		if (rank_bitmap_has(&plan->members, rank))
			rank_bitmap_add(&taken, consensus->comm->members[rank].original_rank);
	for (int takes_any = 0; takes_any < 2; takes_any++) {
		for (uint32_t i = 0; i < growth->count; i++) {
			int wanted = candidates->newcomers[i].rank;

			if ((wanted == BERTH_FREE_RANK) != takes_any)
				continue;
			growth->admissions[i].original_rank = take_number(&taken, wanted);
			admitted += growth->admissions[i].original_rank >= 0;
		}
	}
	return admitted;
}

/* Gives the address by which other hosts are known to reach this one. */
static const struct address *find_route(const struct berth_comm *comm,
					const struct candidates *candidates, struct address *route)
{
	const struct job *job = &comm->worker->job;

	if (job->net)
		memcpy(&route->ip, job->net->peer_addresses[job->rank].addresses[0],
		       sizeof(route->ip));
	else
		memcpy(&route->ip, candidates->newcomers[0].route, sizeof(route->ip));
	return route;
}

/* The coordinator is the lowest of the members, so the new rank 0 is either it or a newcomer. */
static int choose_server(struct berth_comm *comm, const struct candidates *candidates)
{
	struct growth *growth = candidates->growth;
	int own = comm->members[comm->rank].original_rank, lowest = own;
	struct address route;

	for (uint32_t i = 0; i < growth->count; i++) {
		int original_rank = growth->admissions[i].original_rank;

		if (original_rank >= 0 && original_rank < lowest) {
			lowest = original_rank;
			growth->server = candidates->newcomers[i].address;
		}
	}
	if (lowest != own || joins_by_name(comm->worker->origin))
		return 0;
	return berth_origin_listen(comm->worker->origin, find_route(comm, candidates, &route),
				   &comm->recovery->listener, &growth->server);
}

int berth_growth_propose(struct consensus *consensus, const struct berth_grow_opts *opts,
			 struct plan *plan)
{
	struct candidates candidates = { .growth = &plan->growth };
	const struct offer *offer = &consensus->own.offer;
	int ret;

	add_candidates(&candidates, consensus->comm->rank, offer->newcomers, offer->newcomer_count);
	voter_for_each(rank, consensus)
		add_candidates(&candidates, rank, consensus->voters[rank].newcomers,
			       consensus->voters[rank].newcomer_count);
	if (number_candidates(consensus, plan, &candidates) < (opts->newcomers ?: 1))
		return opts->wait_ns < 0 || berth_now_ns() - consensus->gathered_at < opts->wait_ns
			       ? POLL_AGAIN
			       : 0;
	ret = berth_random_bytes(&plan->growth.session, sizeof(plan->growth.session));
	plan->growth.session |= 1;
	return ret ?: choose_server(consensus->comm, &candidates);
}

struct invitation berth_growth_invite(const struct berth_comm *comm, const struct plan *plan,
				      int original_rank)
{
	const struct growth *growth = &plan->growth;
	struct invitation invitation = { .session = growth->session,
					 .original_rank = original_rank,
					 .server = growth->server };

	for (int i = 0; i < comm->ranks + (int)growth->count; i++) {
		int other = i >= comm->ranks ? growth->admissions[i - comm->ranks].original_rank
			    : rank_bitmap_has(&plan->members, i) ? comm->members[i].original_rank
								 : -1;

		invitation.ranks += other >= 0;
		invitation.rank += other >= 0 && other < original_rank;
	}
	if (original_rank < 0)
		invitation.rank = -1;
	return invitation;
}
