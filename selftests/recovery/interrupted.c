// SPDX-License-Identifier: MIT
/*
 * Processes that die or stop at each step of a shrink or a grow. It is linked so that it can count
 * a process's steps: each message of an agreement, and the stages of a join.
 */
#include "support.h"

#include "support/core_internals.h"

#include "lib/comm/bootstrap/recovery/recovery.h"

enum {
	READY,
	STRUCK,
	DONE
};

#define RANKS 4

static int victim, fatal_step, fatal_signal;
static int steps_left = -1; /* of this process */
static bool join_fails; /* as it does when another process has died in it */
static bool dies_if_invited_first;

static void take_step(void)
{
	if (steps_left < 0 || steps_left--)
		return;
	announce(STRUCK);
	kill(getpid(), fatal_signal);
}

#define WRAP(name, ...)                                       \
	typeof(name) real_##name __asm__("__real_" #name);    \
	typeof(name) wrapped_##name __asm__("__wrap_" #name); \
	int wrapped_##name(__VA_ARGS__)

WRAP(berth_vote_send, struct consensus *consensus, int rank)
{
	bool is_new = consensus->voters[rank].sent_version != consensus->version;
	int ret = real_berth_vote_send(consensus, rank);

	if (is_new)
		take_step();
	return ret;
}

WRAP(berth_origin_join, const struct origin *origin, const struct invitation *invitation,
     struct sock *listener, const struct join_watch *watch, struct berth_comm **comm)
{
	int ret;

	if (join_fails)
		return fail(-ECONNRESET, "a rank died while the job was forming");
	if (dies_if_invited_first && !announced(STRUCK)) {
		announce(STRUCK);
		raise(SIGKILL);
	}
	take_step();
	ret = real_berth_origin_join(origin, invitation, listener, watch, comm);
	take_step();
	return ret;
}

WRAP(berth_endpoint_take_slot, struct endpoint *endpoint, struct slot_range slot_range)
{
	int ret = real_berth_endpoint_take_slot(endpoint, slot_range);

	take_step();
	return ret;
}

static bool stops_in_handshake;

typeof(berth_acceptor_read_hello) real_read_hello __asm__("__real_berth_acceptor_read_hello");
typeof(berth_acceptor_read_hello) wrapped_read_hello __asm__("__wrap_berth_acceptor_read_hello");

/* Only a rank that listens for newcomers greets with no number of ranks. */
bool wrapped_read_hello(struct acceptor *acceptor, struct pending *pending)
{
	if (!acceptor->credentials->greeting.ranks && stops_in_handshake) {
		announce(LISTENING);
		raise(SIGSTOP);
	}
	return real_read_hello(acceptor, pending);
}

/* Runs the job once for each step of @victim_index, until that gets through. */
static void strike_at_each_step(TESTER, child_fn fn, int processes, int victim_index, int signal)
{
	victim = victim_index;
	fatal_signal = signal;
	fatal_step = 0;
	do {
		struct processes started = { 0 };
		uint64_t dead;

		memset(shared, 0, sizeof(*shared));
		start(_metadata, &started, fn, 0, processes);
		dead = finish(_metadata, &started);
		ASSERT_EQ(announced(STRUCK) && signal == SIGKILL ? BIT(victim) : 0, dead);
		fatal_step += SLOWED ? 2 : 1;
	} while (announced(STRUCK));
	ASSERT_GT(fatal_step, 2);
}

static struct berth_comm *join_and_count_steps(TESTER, int rank, int ranks)
{
	struct berth_comm *comm = join(rank, ranks);

	announce(READY);
	EVENTUALLY(announced(READY) == ranks);
	steps_left = rank == victim ? fatal_step : -1;
	return comm;
}

/* All that get a communicator from their first call must get the same members. */
static void compare_members(TESTER, uint64_t members)
{
	uint64_t first = 0;

	if (!__atomic_compare_exchange_n(&shared->values[0], &first, members, false,
					 __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
		ASSERT_EQ(first, members);
}

/* Waits until the victim has been struck or has got through, and returns the ranks that remain. */
static uint64_t await_fate(TESTER, int index, uint64_t all, uint64_t victims_rank)
{
	steps_left = -1;
	if (index == victim)
		announce(DONE);
	EVENTUALLY(announced(STRUCK) || announced(DONE));
	return announced(STRUCK) ? all & ~victims_rank : all;
}

static void shrink_through_a_death(TESTER, int rank)
{
	struct berth_comm *comm = join_and_count_steps(_metadata, rank, RANKS);
	uint64_t members;

	shrink(_metadata, &comm);
	compare_members(_metadata, members_of(comm));
	members = await_fate(_metadata, rank, FIRST(RANKS), BIT(victim));
	if (members_of(comm) != members)
		shrink(_metadata, &comm);
	HAS_MEMBERS(comm, members);
	berth_comm_close(comm);
}

TEST(the_coordinator_dies_at_each_step_of_a_shrink)
{
	NEEDS(robust_list);
	strike_at_each_step(_metadata, shrink_through_a_death, RANKS, 0, SIGKILL);
}

TEST(another_rank_dies_at_each_step_of_a_shrink)
{
	NEEDS(robust_list);
	strike_at_each_step(_metadata, shrink_through_a_death, RANKS, 1, SIGKILL);
}

static bool has_stuck_rank(const struct berth_comm *comm)
{
	return announced(STRUCK) && members_of(comm) & BIT(victim);
}

/* The victim's number stays the same for as long as it is a member. */
static void shrink_and_name_if_stuck(TESTER, struct berth_comm **comm)
{
	struct berth_comm *survivors = NULL;
	int ret;

	EVENTUALLY((ret = berth_comm_shrink(*comm, &victim, has_stuck_rank(*comm), BRIEFLY,
					    &survivors)) != -ETIMEDOUT);
	OK(ret);
	berth_comm_close(*comm);
	*comm = survivors;
}

/* A rank that had learnt the decision gets its communicator, and is told there. */
static void wake_up(TESTER, struct berth_comm *comm)
{
	struct berth_comm *survivors = NULL;
	int ret = berth_comm_shrink(comm, NULL, 0, PATIENCE, &survivors);

	await_fate(_metadata, victim, 0, 0);
	if (!ret)
		compare_members(_metadata, members_of(survivors));
	if (announced(STRUCK))
		FAILS(ECONNABORTED, "left out", ret ?: berth_barrier(survivors, NULL, PATIENCE));
	else
		HAS_MEMBERS(survivors, FIRST(RANKS));
	berth_comm_close(survivors);
	berth_comm_close(comm);
}

static void shrink_through_a_stop(TESTER, int rank)
{
	struct berth_comm *comm = join_and_count_steps(_metadata, rank, RANKS);
	uint64_t members;

	if (rank == victim) {
		wake_up(_metadata, comm);
		return;
	}
	shrink_and_name_if_stuck(_metadata, &comm);
	compare_members(_metadata, members_of(comm));
	members = await_fate(_metadata, rank, FIRST(RANKS), BIT(victim));
	if (members_of(comm) != members)
		shrink_and_name_if_stuck(_metadata, &comm);
	HAS_MEMBERS(comm, members);
	if (announced(STRUCK) && rank == RANKS - 1) {
		await_frozen(_metadata, victim);
		thaw(victim);
	}
	berth_comm_close(comm);
}

TEST(the_coordinator_stops_at_each_step_of_a_shrink)
{
	strike_at_each_step(_metadata, shrink_through_a_stop, RANKS, 0, SIGSTOP);
}

TEST(another_rank_stops_at_each_step_of_a_shrink)
{
	strike_at_each_step(_metadata, shrink_through_a_stop, RANKS, 1, SIGSTOP);
}

/* Process 3 is a newcomer. As the victim it may never come, so the ranks wait only briefly. */
static void grow_through_a_death(TESTER, int index)
{
	struct berth_comm *comm, *grown = NULL;
	uint64_t members;
	int ret;

	if (index == 3) {
		EVENTUALLY(announced(READY) == 3);
		steps_left = index == victim ? fatal_step : -1;
		comm = join_running(3);
	} else {
		comm = join_and_count_steps(_metadata, index, 3);
		while ((ret = berth_comm_grow(
				comm, GROW_OPTS(.wait_ns = victim == 3 ? BRIEFLY : PATIENCE),
				PATIENCE, &grown)) == -EAGAIN) {
			int32_t is_lost = victim == 3 && announced(STRUCK);

			if (victim == 3)
				OK(berth_allreduce(comm, &is_lost, &is_lost, 1, BERTH_I32,
						   BERTH_MAX, NULL, PATIENCE));
			if (is_lost)
				break;
		}
		if (ret != -EAGAIN) {
			OK(ret);
			berth_comm_close(comm);
			comm = grown;
		}
	}
	compare_members(_metadata, members_of(comm));
	members = await_fate(_metadata, index, FIRST(4), BIT(victim));
	if (members_of(comm) != members)
		shrink(_metadata, &comm);
	HAS_MEMBERS(comm, members);
	berth_comm_close(comm);
}

TEST(the_coordinator_dies_at_each_step_of_a_grow)
{
	NEEDS(robust_list);
	strike_at_each_step(_metadata, grow_through_a_death, 4, 0, SIGKILL);
}

TEST(another_rank_dies_at_each_step_of_a_grow)
{
	NEEDS(robust_list);
	strike_at_each_step(_metadata, grow_through_a_death, 4, 1, SIGKILL);
}

TEST(the_newcomer_dies_at_each_step_of_a_grow)
{
	NEEDS(robust_list);
	strike_at_each_step(_metadata, grow_through_a_death, 4, 3, SIGKILL);
}

/* The first grow fails, or gives a communicator in which the newcomer is left out. */
static void grow_through_a_stop(TESTER, int index)
{
	struct berth_comm *comm, *grown = NULL;
	int ret;

	if (index == 3) {
		EVENTUALLY(announced(READY) == 3);
		setenv("BERTH_NET_TIMEOUT_MS", "3000", 1);
		steps_left = fatal_step;
		comm = join_running(3);
		HAS_MEMBERS(comm, FIRST(4));
		berth_comm_close(comm);
		return;
	}
	comm = join_and_count_steps(_metadata, index, 3);
	setenv("BERTH_NET_TIMEOUT_MS", "3000", 1);
	ret = berth_comm_grow(comm, GROW_OPTS(.wait_ns = PATIENCE), PATIENCE, &grown);
	CHECK(!ret || ret == -EAGAIN);
	compare_members(_metadata, ret ? FIRST(3) : members_of(grown));
	if (!ret) {
		berth_comm_close(comm);
		comm = grown;
		ASSERT_EQ(BERTH_PEER_LEFT_OUT, peer_state(_metadata, comm, 3));
	}
	await_frozen(_metadata, 3);
	announce(DONE);
	EVENTUALLY(announced(DONE) == 3);
	thaw(3);
	while ((ret = berth_comm_grow(comm, GROW_OPTS(.wait_ns = PATIENCE), PATIENCE, &grown)) ==
	       -EAGAIN)
		continue;
	OK(ret);
	HAS_MEMBERS(grown, FIRST(4));
	berth_comm_close(comm);
	berth_comm_close(grown);
}

/* It stops before the join, after it, and after its first message to confirm it. */
TEST(a_newcomer_that_stops_holds_up_a_grow_for_a_limited_time_and_joins_later)
{
	static const int steps[] = { 0, 2, 3 };

	victim = 3;
	fatal_signal = SIGSTOP;
	for (size_t i = 0; i < ARRAY_SIZE(steps); i++) {
		/* On one host its first step is to take a place on the waiting list. */
		fatal_step = steps[i] + (test_hosts() == 1);
		memset(shared, 0, sizeof(*shared));
		run_processes(_metadata, 4, grow_through_a_stop);
	}
}

/*
 * Rank 0 has the newcomer on its list, and its join fails while the newcomer is still there. No
 * member has died, and the network timeout is too long to end the other ranks' joins.
 */
TEST_WITH_VICTIMS(a_join_that_fails_before_the_newcomer_is_missed_ends_on_all_ranks, 4, BIT(3))
{
	struct berth_comm *comm, *grown;

	setenv("BERTH_NET_TIMEOUT_MS", "3600000", 1);
	if (index == 3) {
		AWAIT(READY);
		join_running(3);
	}
	comm = join_all(index, 3);
	if (!index) {
		ASSERT_EQ(0, berth_comm_newcomers(comm, NULL));
		announce(READY);
		EVENTUALLY(berth_comm_newcomers(comm, NULL) == 1);
		stop_rank(_metadata, 3);
		join_fails = true;
	}
	BARRIER();
	FAILS(EAGAIN, NULL, berth_comm_grow(comm, NULL, PATIENCE, &grown));
	HAS_MEMBERS(comm, FIRST(3));
	if (!index)
		kill(shared->pids[3], SIGKILL);
	berth_comm_close(comm);
}

/* Processes 2 to 4 all ask for rank 2. The first that is invited dies, and the last is refused. */
static void compete_for_a_rank(TESTER, int index)
{
	struct berth_comm_opts opts = job_opts(2, 0);
	struct berth_comm *comm, *grown;

	if (index >= 2) {
		int ret;

		AWAIT(READY);
		dies_if_invited_first = true;
		ret = berth_comm_join_running(&opts, PATIENCE, &comm);
		if (ret == -EEXIST) {
			announce(DONE);
			return;
		}
		OK(ret);
	} else {
		comm = join_all(index, 2);
		if (!index) {
			announce(READY);
			EVENTUALLY(berth_comm_newcomers(comm, NULL) == 3);
		}
		BARRIER();
		FAILS(EAGAIN, NULL, berth_comm_grow(comm, NULL, PATIENCE, &grown));
		grow(_metadata, &comm, 1);
	}
	HAS_MEMBERS(comm, FIRST(3));
	berth_comm_close(comm);
}

TEST(a_second_replacement_is_refused_only_once_the_first_has_joined)
{
	struct processes processes = { 0 };

	NEEDS(robust_list);
	start(_metadata, &processes, compete_for_a_rank, 0, 5);
	ASSERT_EQ(1, __builtin_popcountll(finish(_metadata, &processes)));
	ASSERT_EQ(1, announced(DONE));
}

static void stop_while_greeting(TESTER, int index)
{
	struct berth_comm *comm;

	if (index == 3) {
		AWAIT(LISTENING);
		comm = join_running(0);
		kill(shared->pids[0], SIGKILL);
	} else {
		stops_in_handshake = !index;
		comm = join_all(index, 3);
		if (!index) {
			ASSERT_EQ(0, berth_comm_newcomers(comm, NULL));
			announce(LISTENING);
			for (;;)
				pause();
		}
		leave_out_listener(_metadata, &comm);
		grow(_metadata, &comm, 1);
	}
	HAS_MEMBERS(comm, FIRST(3));
	berth_comm_close(comm);
}

TEST(a_newcomer_passes_over_a_listener_that_stops_during_their_handshake)
{
	struct processes processes = { 0 };

	if (test_hosts() == 1)
		SKIP(return, "it needs a job that was joined at an address");
	NEEDS(robust_list);
	start(_metadata, &processes, stop_while_greeting, 0, 4);
	ASSERT_EQ(BIT(0), finish(_metadata, &processes));
}

TEST_HARNESS_MAIN
