// SPDX-License-Identifier: MIT
/* The exchange over a network that is backed up, because a rank is frozen. */
#include "support.h"

#define HIDDEN 8192
#define TOKENS 256
#define ROUNDS 16
#define BYTES ((size_t)TOKENS * HIDDEN * 2)

static struct berth_sched *sched;
static int32_t experts[TOKENS];
static char tokens[BYTES];

static int dispatch(int64_t timeout_ns)
{
	return berth_exchange_dispatch(
		sched, DISPATCH(.tokens = tokens, .experts = experts, .count = TOKENS), NULL,
		timeout_ns);
}

/* Returns, on the attention rank, the round that is half sent. */
static int back_up(TESTER, struct berth_comm *comm, int rank)
{
	int round = 0, ret;

	sched = new_context(_metadata, rank ? FFN : ATTENTION,
			    SHAPE(1, ROUNDS, TOKENS, 1, 1, 2 * HIDDEN, 2 * HIDDEN),
			    OPTS(.comm = comm));
	OK(berth_exchange_init(sched, MODEL(.hidden = HIDDEN, .type = BERTH_BF16), PATIENCE));
	if (rank) {
		AWAIT(0);
		raise(SIGSTOP);
		return 0;
	}
	announce(0);
	EVENTUALLY(state_of(shared->pids[1]) == 'T');
	do {
		fill_pattern(tokens, BYTES, round);
		ret = dispatch(BRIEFLY);
	} while (!ret && ++round);
	FAILS(ETIMEDOUT, "rank 1", ret);
	CHECK(is_awaited(_metadata, sched, 0));
	return round;
}

static void resume(RANK)
{
	struct berth_batch batch = { .size = sizeof(batch) };
	int last = back_up(_metadata, comm, rank), ret;

	if (!rank) {
		FAILS(EBUSY, "dispatch is half sent",
		      berth_exchange_dispatch(
			      sched, DISPATCH(.tokens = tokens, .experts = experts, .count = 1),
			      NULL, 0));
		shared->values[0] = last;
		kill(shared->pids[1], SIGCONT);
		EVENTUALLY((ret = dispatch(0)) != -ETIMEDOUT);
		OK(ret);
		CHECK(!is_awaited(_metadata, sched, 0));
	}
	for (uint64_t round = 0; rank && round <= shared->values[0]; round++) {
		OK(berth_exchange_batch(sched, tokens, &batch, NULL, PATIENCE));
		CHECK(batch.rows == TOKENS && has_pattern(tokens, BYTES, round));
		OK(berth_exchange_return(sched, tokens, NULL, PATIENCE));
	}
	BARRIER();
	if (rank)
		FAILS(ETIMEDOUT, NULL, berth_exchange_batch(sched, NULL, &batch, NULL, 0));
	BARRIER();
	berth_sched_close(sched);
}

TEST(a_dispatch_that_timed_out_goes_on_and_is_sent_once)
{
	use_loopback_tcp();
	run_job(_metadata, 2, resume, -1);
}

static void dispatch_or_stop(TESTER, int index)
{
	int ret;

	if (!index) {
		/* The kernel may yet grow its buffers, but not by all the rounds. */
		while (!(ret = dispatch(BERTH_FOREVER)))
			continue;
		FAILS(ECANCELED, "stopped", ret);
		return;
	}
	/* Either order passes, but this makes it likely that the dispatch is waiting. */
	sleep_ms(20);
	OK(berth_sched_stop(sched));
}

static void stop(RANK)
{
	back_up(_metadata, comm, rank);
	run_threads(_metadata, 2, dispatch_or_stop);
	berth_sched_close(sched);
	kill(shared->pids[1], SIGKILL);
}

TEST(a_stop_ends_a_dispatch_that_waits_for_the_network)
{
	use_loopback_tcp();
	run_job(_metadata, 2, stop, 1);
}

/* The communicator stays open, so only the context's own notice can end the FFN rank's wait. */
static void close_behind_the_backlog(RANK)
{
	struct berth_batch batch = { .size = sizeof(batch) };
	int ret;

	back_up(_metadata, comm, rank);
	if (rank) {
		while (!(ret = berth_exchange_batch(sched, NULL, &batch, NULL, PATIENCE)))
			OK(berth_exchange_return(sched, NULL, NULL, PATIENCE));
		FAILS(EPIPE, "closed its context", ret);
		berth_sched_close(sched);
		announce(1);
	} else {
		berth_sched_close(sched);
		kill(shared->pids[1], SIGCONT);
		AWAIT(1);
	}
}

TEST(a_peer_hears_of_a_close_however_full_the_network_was)
{
	use_loopback_tcp();
	run_job(_metadata, 2, close_behind_the_backlog, -1);
}

/* Each token goes once, and comes back as many rows. */
#define SLOTS 16

static void drop_the_frozen(RANK)
{
	static int32_t chosen[TOKENS * SLOTS];
	static float weights[TOKENS * SLOTS];
	struct berth_batch batch = { .size = sizeof(batch) };

	sched = new_context(_metadata, rank < 2 ? ATTENTION : FFN,
			    SHAPE(2, 1, TOKENS, SLOTS, SLOTS, 2 * HIDDEN, 2 * HIDDEN),
			    OPTS(.comm = comm));
	OK(berth_exchange_init(sched, MODEL(.hidden = HIDDEN, .type = BERTH_BF16), PATIENCE));
	if (rank < 2)
		OK(berth_exchange_dispatch(
			sched,
			DISPATCH(.tokens = tokens, .experts = chosen, .count = rank ? 1 : TOKENS),
			NULL, PATIENCE));
	if (rank == 0) {
		AWAIT(0);
		raise(SIGSTOP);
		FAILS(EPIPE, "has dropped this rank",
		      berth_exchange_combine(sched, weights, tokens, NULL, PATIENCE));
		announce(1);
	} else if (rank == 1) {
		OK(berth_exchange_combine(sched, weights, tokens, NULL, PATIENCE));
		kill(shared->pids[0], SIGCONT);
		AWAIT(1);
	} else {
		OK(berth_exchange_batch(sched, NULL, &batch, NULL, PATIENCE));
		announce(0);
		EVENTUALLY(state_of(shared->pids[0]) == 'T');
		FAILS(ETIMEDOUT, "rank 0",
		      berth_exchange_return(sched, NULL, NULL, 300 * BERTH_MSEC));
		CHECK(is_awaited(_metadata, sched, 0));
		FAILS(EBUSY, "return is half sent", berth_exchange_return(sched, tokens, NULL, 0));
		OK(berth_sched_drop(sched, 0));
		OK(berth_exchange_return(sched, NULL, NULL, PATIENCE));
		FAILS(EPIPE, "rank 1",
		      berth_exchange_batch(sched, NULL, &batch, NULL, BERTH_FOREVER));
	}
	berth_sched_close(sched);
}

TEST(a_frozen_session_is_found_and_dropped_and_hears_so_when_it_wakes)
{
	use_loopback_tcp();
	run_job(_metadata, 3, drop_the_frozen, -1);
}

/* Rank 2 answers an empty round late, and the next round's rows are for rank 1. */
static void wait_twice(RANK)
{
	static int32_t chosen[TOKENS * SLOTS];
	struct berth_batch batch = { .size = sizeof(batch) };

	sched = new_context(_metadata, rank ? FFN : ATTENTION,
			    SHAPE(1, 1, TOKENS, SLOTS, SLOTS, 2 * HIDDEN, 2 * HIDDEN),
			    OPTS(.comm = comm));
	OK(berth_exchange_init(
		sched,
		MODEL(.flags = BERTH_EXCHANGE_EVERY_SLOT, .hidden = HIDDEN, .type = BERTH_BF16),
		PATIENCE));
	if (rank == 2) {
		AWAIT(0);
		sleep_ms(NEARLY_THE_TIMEOUT_MS);
	}
	if (rank) {
		OK(berth_exchange_batch(sched, NULL, &batch, NULL, PATIENCE));
		OK(berth_exchange_return(sched, NULL, NULL, PATIENCE));
		if (rank == 1)
			raise(SIGSTOP);
		AWAIT(1);
	} else {
		OK(berth_exchange_dispatch(sched, DISPATCH(.count = 0), NULL, PATIENCE));
		OK(berth_exchange_combine(sched, NULL, NULL, NULL, PATIENCE));
		EVENTUALLY(state_of(shared->pids[1]) == 'T');
		announce(0);
		TIMES_OUT_ONCE(berth_exchange_dispatch(
			sched, DISPATCH(.tokens = tokens, .experts = chosen, .count = TOKENS), NULL,
			THE_TIMEOUT));
		kill(shared->pids[1], SIGKILL);
		announce(1);
	}
	berth_sched_close(sched);
}

TEST(a_timeout_covers_both_waits_of_a_dispatch)
{
	use_loopback_tcp();
	run_job(_metadata, 3, wait_twice, 1);
}

TEST_HARNESS_MAIN
