// SPDX-License-Identifier: MIT
/* Newcomers that join a running job, in the place of a lost rank or as further ranks. */
#include "support.h"

enum {
	READY,
	REFUSED,
	DONE
};

/* In these tests the processes after the first ranks are newcomers. */

static void replace(TESTER, int index, int victim, bool shrinks_first)
{
	struct berth_comm *comm;

	if (index == 3) {
		AWAIT(READY);
		comm = join_running(victim);
	} else {
		comm = join_all(index, 3);
		if (index == victim)
			raise(SIGKILL);
		await_death(_metadata, comm, victim);
		if (shrinks_first)
			shrink(_metadata, &comm);
		announce(READY);
		grow(_metadata, &comm, 1);
	}
	ASSERT_EQ(index == 3 ? victim : index, berth_comm_rank(comm));
	FAILS(ENOENT, "newcomer", berth_comm_previous_rank(comm, victim));
	ASSERT_EQ(shrinks_first ? 1 : 2, berth_comm_previous_rank(comm, 2));
	HAS_MEMBERS(comm, FIRST(3));
	berth_comm_close(comm);
}

TEST_WITH_VICTIMS(a_newcomer_takes_the_place_of_a_dead_rank, 4, BIT(1))
{
	replace(_metadata, index, 1, false);
}

TEST_WITH_VICTIMS(a_newcomer_takes_the_place_of_rank_0, 4, BIT(0))
{
	replace(_metadata, index, 0, false);
}

TEST_WITH_VICTIMS(after_a_shrink_all_get_their_first_numbers_back, 4, BIT(0))
{
	replace(_metadata, index, 0, true);
}

TEST_WITH_VICTIMS(two_dead_ranks_are_replaced_one_at_a_time, 6, BIT(0) | BIT(2))
{
	struct berth_comm *comm;

	if (index < 4) {
		comm = join_all(index, 4);
		if (index % 2 == 0)
			raise(SIGKILL);
		announce(READY);
		grow(_metadata, &comm, 1);
	} else {
		AWAIT(index == 4 ? READY : DONE);
		comm = join_running(index == 4 ? 2 : 0);
	}
	if (index < 5) {
		HAS_MEMBERS(comm, BIT(1) | BIT(2) | BIT(3));
		announce(DONE);
		grow(_metadata, &comm, 1);
	}
	HAS_MEMBERS(comm, FIRST(4));
	berth_comm_close(comm);
}

/* A newcomer that asks for number 0 gets it before one that would take any. */
TEST_WITH_VICTIMS(several_newcomers_fill_the_gaps_and_then_add_ranks, 7, BIT(0) | BIT(1))
{
	struct berth_comm_opts opts = job_opts(index, 0);
	struct berth_comm *comm;

	if (index < 3) {
		comm = join_all(index, 3);
		if (index < 2)
			raise(SIGKILL);
		announce(READY);
		grow(_metadata, &comm, 4);
	} else {
		AWAIT(READY);
		opts.rank = index == 6 ? 0 : index == 5 ? BERTH_FREE_RANK : index == 4 ? 9 : 0;
		opts.flags = index == 3 ? 0 : BERTH_COMM_RANK;
		comm = join_running_with(_metadata, opts);
	}
	CHECK(index != 6 || berth_comm_rank(comm) == 0);
	HAS_MEMBERS(comm, FIRST(4) | BIT(9));
	berth_comm_close(comm);
}

static void *grow_group(void *group)
{
	struct berth_comm *grown = NULL;

	berth_comm_grow(group, GROW_OPTS(.wait_ns = PATIENCE), PATIENCE, &grown);
	return grown;
}

TEST_WITH_VICTIMS(one_thread_grows_a_group_while_another_uses_its_parent, 4, BIT(2))
{
	struct berth_comm *comm = NULL, *group = NULL, *grown;
	pthread_t thread;

	if (index == 3) {
		EVENTUALLY(announced(READY) == 2);
		grown = join_running(2);
	} else {
		comm = join_all(index, 3);
		group = duplicate(_metadata, comm);
		announce(DONE);
		EVENTUALLY(announced(DONE) == 3);
		if (index == 2)
			raise(SIGKILL);
		CHECK(!pthread_create(&thread, NULL, grow_group, group));
		for (int i = 0; i < 200; i++) {
			SEND(!index, 100, i);
			RECV(!index, 100, i);
			if (i == 100)
				announce(READY);
		}
		pthread_join(thread, (void **)&grown);
		CHECK(grown);
	}
	HAS_MEMBERS(grown, FIRST(3));
	berth_comm_close(group);
	berth_comm_close(comm);
	berth_comm_close(grown);
}

TEST_WITH_VICTIMS(a_job_of_one_rank_grows, 2, 0)
{
	struct berth_comm *comm = index ? join_running(1) : join(0, 1);

	if (!index)
		grow(_metadata, &comm, 1);
	HAS_MEMBERS(comm, FIRST(2));
	berth_comm_close(comm);
}

static int count_newcomers(TESTER, struct berth_comm *comm)
{
	int32_t count = berth_comm_newcomers(comm, NULL);

	CHECK(count >= 0);
	OK(berth_allreduce(comm, &count, &count, 1, BERTH_I32, BERTH_MAX, NULL, PATIENCE));
	return count;
}

/* The first newcomer dies while it waits, and the second gives up once. */
TEST_WITH_VICTIMS(the_ranks_see_whether_a_newcomer_waits, 4, BIT(2))
{
	struct berth_comm_opts opts = job_opts(2, 0);
	struct berth_comm *comm, *grown;

	if (index == 3) {
		AWAIT(REFUSED);
		FAILS(ETIMEDOUT, "job \"", berth_comm_join_running(&opts, BRIEFLY, &comm));
		announce(REFUSED);
	}
	if (index >= 2) {
		AWAIT(index == 2 ? READY : DONE);
		comm = join_running(2);
	} else {
		comm = join_all(index, 2);
		ASSERT_EQ(0, count_newcomers(_metadata, comm));
		announce(READY);
		EVENTUALLY(count_newcomers(_metadata, comm) == 1);
		if (!index)
			kill(shared->pids[2], SIGKILL);
		EVENTUALLY(count_newcomers(_metadata, comm) == 0);
		announce(REFUSED);
		EVENTUALLY(announced(REFUSED) == 3);
		EVENTUALLY(count_newcomers(_metadata, comm) == 0);
		FAILS(EAGAIN, NULL, berth_comm_grow(comm, NULL, PATIENCE, &grown));
		announce(DONE);
		EVENTUALLY(count_newcomers(_metadata, comm) == 1);
		grow(_metadata, &comm, 1);
	}
	ASSERT_EQ(0, count_newcomers(_metadata, comm));
	HAS_MEMBERS(comm, FIRST(3));
	berth_comm_close(comm);
}

TEST_WITH_VICTIMS(a_newcomer_with_a_living_ranks_number_or_another_key_is_refused, 3, 0)
{
	struct berth_comm_opts opts = job_opts(1, 0);
	struct berth_comm *comm, *grown;

	if (index == 2) {
		AWAIT(READY);
		opts.key = "a key that is not the job's";
		FAILS(EACCES, "key", berth_comm_join_running(&opts, PATIENCE, &comm));
		opts = job_opts(1, 0);
		FAILS(EEXIST, "rank 1 of job", berth_comm_join_running(&opts, PATIENCE, &comm));
		return;
	}
	comm = join_all(index, 2);
	ASSERT_EQ(0, count_newcomers(_metadata, comm));
	announce(READY);
	EVENTUALLY(count_newcomers(_metadata, comm) == 1);
	FAILS(EAGAIN, "too few newcomers", berth_comm_grow(comm, NULL, PATIENCE, &grown));
	HAS_MEMBERS(comm, FIRST(2));
	berth_comm_close(comm);
}

static void remove_waiting_list(TESTER)
{
	struct berth_module_region_info info = { .size = sizeof(info) };
	struct berth_module *module = NULL;
	int index = 0;

	OK(berth_module_open(NULL, &module));
	do
		OK(berth_module_region(module, index++, &info));
	while (!strstr(info.name, unique_name()) || !strstr(info.name, "+newcomers"));
	OK(berth_module_remove(module, info.id));
	berth_module_close(module);
}

static void lose_the_lists_name(TESTER, int index)
{
	struct berth_comm *comm;

	if (index == 2)
		AWAIT(READY);
	comm = index ? join_running(index) : join(0, 1);
	if (!index) {
		EVENTUALLY(berth_comm_newcomers(comm, NULL) == 1);
		remove_waiting_list(_metadata);
		announce(READY);
		grow(_metadata, &comm, 2);
	}
	HAS_MEMBERS(comm, FIRST(3));
	berth_comm_close(comm);
}

/* An older module also does that, when the process that made the list has gone. */
TEST(newcomers_are_found_after_the_module_has_removed_their_lists_name)
{
	if (!on_module() || test_hosts() > 1)
		SKIP(return, "it needs the module, on one host");
	run_processes(_metadata, 3, lose_the_lists_name);
}

TEST_WITH_VICTIMS(a_stuck_rank_is_replaced_and_told, 4, 0)
{
	struct berth_comm *comm, *grown = NULL;

	if (index == 3) {
		AWAIT(READY);
		grown = join_running(1);
	} else if (index == 1) {
		comm = join_all(index, 3);
		freeze();
		FAILS(ECONNABORTED, "left out", berth_barrier(comm, NULL, PATIENCE));
		berth_comm_close(comm);
		return;
	} else {
		comm = join_all(index, 3);
		await_frozen(_metadata, 1);
		announce(READY);
		OK(berth_comm_grow(comm,
				   GROW_OPTS(.leave_out = (int[]){ 1 }, .leave_out_count = 1,
					     .wait_ns = BERTH_FOREVER),
				   PATIENCE, &grown));
		thaw(1);
		berth_comm_close(comm);
	}
	HAS_MEMBERS(grown, FIRST(3));
	berth_comm_close(grown);
}

/* Only rank 0 has looked for newcomers, so nobody else can give out their list. */
TEST_WITH_VICTIMS(a_stopped_rank_that_looked_for_newcomers_does_not_hold_up_the_next, 3, BIT(0))
{
	struct berth_comm *comm;

	if (index == 2) {
		AWAIT(READY);
		comm = join_running(0);
	} else {
		comm = join_all(index, 2);
	}
	if (index == 0) {
		ASSERT_EQ(0, berth_comm_newcomers(comm, NULL));
		freeze();
	}
	if (index == 1) {
		await_frozen(_metadata, 0);
		/* If each call waited for the stopped rank, these would outlast the test. */
		for (int i = 0; i < 1000; i++)
			ASSERT_EQ(0, berth_comm_newcomers(comm, NULL));
		announce(READY);
		kill(shared->pids[0], SIGKILL);
		shrink(_metadata, &comm);
		EVENTUALLY(berth_comm_newcomers(comm, NULL) == 1);
		grow(_metadata, &comm, 1);
	}
	HAS_MEMBERS(comm, FIRST(2));
	berth_comm_close(comm);
}

/* Rank 1 has given up on rank 0's list, which the newcomer then finds again. */
TEST_WITH_VICTIMS(a_rank_that_was_stopped_for_a_while_does_not_hide_a_newcomer, 3, 0)
{
	struct berth_comm *comm;

	if (index == 2)
		AWAIT(READY);
	comm = index == 2 ? join_running(2) : join_all(index, 2);
	if (index == 0) {
		ASSERT_EQ(0, berth_comm_newcomers(comm, NULL));
		freeze();
	}
	if (index == 1) {
		await_frozen(_metadata, 0);
		ASSERT_EQ(0, berth_comm_newcomers(comm, NULL));
		thaw(0);
		announce(READY);
		EVENTUALLY(test_hosts() > 1 || berth_comm_newcomers(comm, NULL) == 1);
	}
	if (index < 2)
		grow(_metadata, &comm, 1);
	HAS_MEMBERS(comm, FIRST(3));
	berth_comm_close(comm);
}

TEST_WITH_VICTIMS(a_stopped_rank_that_holds_the_waiting_list_is_replaced, 4, BIT(0))
{
	replace_the_listener(_metadata, index, job_opts(index % 3, 3), STOPS);
}

TEST_JOB(a_shrink_may_follow_a_grow_that_has_timed_out, 3)
{
	struct berth_comm *result = NULL;

	FAILS(ETIMEDOUT, NULL,
	      berth_comm_grow(comm, GROW_OPTS(.wait_ns = BERTH_FOREVER), BRIEFLY, &result));
	announce(READY);
	EVENTUALLY(announced(READY) == ranks);
	OK(berth_comm_shrink(comm, NULL, 0, PATIENCE, &result));
	HAS_MEMBERS(result, FIRST(3));
	berth_comm_close(result);
}

TEST_JOB(a_grow_gives_way_to_another_ranks_shrink, 3)
{
	struct berth_comm *result = NULL;

	if (rank == 1) {
		FAILS(ETIMEDOUT, NULL, berth_comm_shrink(comm, NULL, 0, BRIEFLY, &result));
		FAILS(EBUSY, "a shrink is still", berth_comm_grow(comm, NULL, PATIENCE, &result));
		announce(READY);
	} else {
		AWAIT(READY);
		FAILS(EAGAIN, "rank 1 is shrinking",
		      berth_comm_grow(comm, GROW_OPTS(.wait_ns = BERTH_FOREVER), PATIENCE,
				      &result));
	}
	OK(berth_comm_shrink(comm, NULL, 0, PATIENCE, &result));
	HAS_MEMBERS(result, FIRST(3));
	berth_comm_close(result);
}

#define GENERATIONS (SLOWED ? 5 : 25)

/* Ranks 1 and 2 stay, and rank 0 dies again and again. */
TEST_WITH_VICTIMS(many_replacements_leave_nothing_behind, 3 + GENERATIONS,
		  FIRST(3 + GENERATIONS) & ~BIT(1) & ~BIT(2))
{
	int fds = count_fds(), threads = count_threads(), mappings = count_mappings();
	struct berth_comm *comm;

	if (index != 1 && index != 2) {
		EVENTUALLY(!index || announced(READY) >= 2 * (index - 2));
		comm = index ? join_running(0) : join_all(0, 3);
		HAS_MEMBERS(comm, FIRST(3));
		EVENTUALLY(announced(DONE) == 2 * (index ? index - 1 : 1));
		raise(SIGKILL);
	}
	comm = join_all(index, 3);
	for (int generation = 0; generation <= GENERATIONS; generation++) {
		HAS_MEMBERS(comm, FIRST(3));
		announce(DONE);
		await_death(_metadata, comm, 0);
		announce(READY);
		if (generation % 2)
			shrink(_metadata, &comm);
		if (generation < GENERATIONS)
			grow(_metadata, &comm, 1);
	}
	berth_comm_close(comm);
	ASSERT_EQ(fds, count_fds());
	ASSERT_EQ(mappings, count_mappings());
	EVENTUALLY(count_threads() == threads);
}

TEST_JOB(a_forked_child_may_close_a_communicator_that_listens, 1)
{
	struct berth_comm *grown;
	pid_t pid;

	ASSERT_EQ(0, berth_comm_newcomers(comm, NULL));
	FAILS(ETIMEDOUT, "newcomers",
	      berth_comm_grow(comm, GROW_OPTS(.wait_ns = BERTH_FOREVER), BRIEFLY, &grown));
	pid = fork();
	if (!pid) {
		bool is_refused = berth_comm_newcomers(comm, NULL) == -EBADF;

		berth_comm_close(comm);
		_exit(!is_refused);
	}
	reap(_metadata, pid);
	FAILS(EAGAIN, "too few", berth_comm_grow(comm, NULL, PATIENCE, &grown));
}

static int set_nothing(void *arg, const char *key, const char *value)
{
	return -EIO;
}

static int get_nothing(void *arg, const char *key, char *value)
{
	return -ENOENT;
}

TEST_JOB(bad_arguments_are_refused, 1)
{
	const struct berth_store store = { sizeof(store), 0, set_nothing, get_nothing, NULL };
	struct berth_comm_opts opts = job_opts(0, 0);
	struct berth_comm *result;

	FAILS(EINVAL, "NULL", berth_comm_grow(comm, NULL, 0, NULL));
	FAILS(EINVAL, "NULL", berth_comm_newcomers(NULL, NULL));
	FAILS(EINVAL, "NULL", berth_comm_join_running(&opts, 0, NULL));
	FAILS(EINVAL, "not 65", berth_comm_grow(comm, GROW_OPTS(.newcomers = 65), 0, &result));
	FAILS(EINVAL, "itself",
	      berth_comm_grow(comm, GROW_OPTS(.leave_out = &rank, .leave_out_count = 1), 0,
			      &result));
	FAILS(EINVAL, "not joined through a store", berth_comm_newcomers(comm, &store));
	FAILS(EINVAL, "not joined through a store",
	      berth_comm_grow(comm, GROW_OPTS(.store = &store), 0, &result));
	opts.rank = -2;
	FAILS(EINVAL, "not -2", berth_comm_join_running(&opts, 0, &result));
}

TEST_HARNESS_MAIN
