// SPDX-License-Identifier: MIT
/* Shrinking a communicator to its survivors, and leaving ranks out by name. */
#include "support.h"

enum {
	READY,
	SHRUNK,
	DONE
};

/* More than any transport's queue holds. */
#define LONG (24 * MIB)

TEST_WITH_VICTIMS(the_survivors_keep_their_order, 4, BIT(1))
{
	struct berth_comm *comm = join_all(index, 4), *survivors = NULL;

	if (index == 1)
		raise(SIGKILL);
	FAILS(ECONNRESET, "rank 1", berth_barrier(comm, NULL, PATIENCE));
	OK(berth_comm_shrink(comm, NULL, 0, PATIENCE, &survivors));
	ASSERT_EQ(index, berth_comm_previous_rank(survivors, berth_comm_rank(survivors)));
	ASSERT_EQ(3, berth_comm_previous_rank(survivors, 2));
	HAS_MEMBERS(survivors, BIT(0) | BIT(2) | BIT(3));

	/* The old communicator still carries the survivors' messages. */
	if (index == 0)
		SEND(3, 100, 7);
	if (index == 3)
		RECV(0, 100, 7);
	berth_comm_close(index == 2 ? survivors : comm);
	berth_comm_close(index == 2 ? comm : survivors);
}

TEST_WITH_VICTIMS(the_lowest_rank_dies_until_one_is_left, 5, FIRST(4))
{
	struct berth_comm *comm = join_all(index, 5);

	for (int dead = 0; dead < 4; dead++) {
		announce(READY + dead);
		EVENTUALLY(announced(READY + dead) == 5 - dead);
		if (index == dead)
			raise(SIGKILL);
		shrink(_metadata, &comm);
		ASSERT_EQ(1, berth_comm_previous_rank(comm, 0));
		HAS_MEMBERS(comm, FIRST(5) & ~FIRST(dead + 1));
	}
	berth_comm_close(comm);
}

TEST_WITH_VICTIMS(one_rank_goes_on_when_all_the_others_die_at_once, 5, FIRST(4))
{
	struct berth_comm *comm = join_all(index, 5);

	if (index < 4)
		raise(SIGKILL);
	shrink(_metadata, &comm);
	HAS_MEMBERS(comm, BIT(4));
	berth_comm_close(comm);
}

TEST_WITH_VICTIMS(ranks_that_have_closed_are_dropped, 4, 0)
{
	struct berth_comm *comm = join_all(index, 4);

	if (index > 2) {
		shrink(_metadata, &comm);
		HAS_MEMBERS(comm, BIT(3));
	}
	berth_comm_close(comm);
}

TEST_WITH_VICTIMS(a_communicator_can_be_shrunk_again_after_another_death, 4, BIT(0) | BIT(3))
{
	struct berth_comm *comm = join_all(index, 4), *first = NULL;

	if (index == 3)
		raise(SIGKILL);
	OK(berth_comm_shrink(comm, NULL, 0, PATIENCE, &first));
	HAS_MEMBERS(first, FIRST(3));
	announce(READY);
	EVENTUALLY(announced(READY) == 3);
	if (index == 0)
		raise(SIGKILL);
	shrink(_metadata, &comm);
	ASSERT_EQ(1, berth_comm_previous_rank(comm, 0));
	HAS_MEMBERS(comm, BIT(1) | BIT(2));
	berth_comm_close(first);
	berth_comm_close(comm);
}

TEST_WITH_VICTIMS(a_group_shrinks_by_itself, 5, BIT(2))
{
	struct berth_comm *comm = join_all(index, 5), *group = NULL, *grown;

	OK(berth_comm_split(comm, 0, -index, PATIENCE, &group));
	ASSERT_EQ(4, berth_comm_original_rank(group, 0));
	FAILS(EINVAL, "in the order", berth_comm_grow(group, NULL, PATIENCE, &grown));
	berth_comm_close(group);
	OK(berth_comm_split(comm, index % 2, 0, PATIENCE, &group));
	announce(READY);
	EVENTUALLY(announced(READY) == 5);
	if (index == 2)
		raise(SIGKILL);
	if (index % 2 == 0)
		shrink(_metadata, &group);
	HAS_MEMBERS(group, index % 2 ? BIT(1) | BIT(3) : BIT(0) | BIT(4));
	berth_comm_close(group);
	berth_comm_close(comm);
}

TEST_WITH_VICTIMS(work_that_is_left_over_is_not_in_the_way, 4, BIT(3))
{
	struct berth_comm *comm = join_all(index, 4);
	struct berth_request *requests[3];
	char *buffer;

	if (index == 3) {
		EVENTUALLY(announced(READY) == 3);
		raise(SIGKILL);
	}
	buffer = new_pattern(_metadata, LONG, index);
	OK(berth_isend(comm, (index + 1) % 3, buffer, LONG, NULL, &requests[0]));
	OK(berth_isend(comm, 3, buffer, LONG, NULL, &requests[1]));
	if (index == 0)
		FAILS(ETIMEDOUT, NULL, berth_barrier(comm, NULL, BRIEFLY));
	if (index == 1)
		OK(berth_ibarrier(comm, NULL, &requests[2]));
	announce(READY);
	shrink(_metadata, &comm);
	HAS_MEMBERS(comm, FIRST(3));
	berth_comm_close(comm);
	free(buffer);
}

TEST_JOB_ON_ONE_HOST(it_goes_on_after_a_message_in_place_was_in_its_way, 2)
{
	struct berth_comm *survivors = NULL;
	const void *message;
	void *space;

	if (rank == 0) {
		SEND(1, 1, 0);
		OK(berth_send_reserve(comm, 1, 8, &space, NULL, PATIENCE));
	} else {
		OK(berth_recv_acquire(comm, 0, &message, NULL, NULL, PATIENCE));
	}
	FAILS(EBUSY, "repeat this call", berth_comm_shrink(comm, NULL, 0, PATIENCE, &survivors));
	OK(rank ? berth_recv_release(comm, 0) : berth_send_discard(comm, 1));
	OK(berth_comm_shrink(comm, NULL, 0, PATIENCE, &survivors));
	HAS_MEMBERS(survivors, FIRST(2));
	berth_comm_close(survivors);
}

TEST_JOB(an_event_loop_can_drive_it, 4)
{
	struct berth_comm *survivors = NULL;
	int fd = berth_comm_fd(comm), ret;

	while ((ret = berth_comm_shrink(comm, NULL, 0, 0, &survivors)) == -ETIMEDOUT) {
		OK(berth_comm_arm(comm));
		CHECK(is_readable(fd, 60000));
	}
	OK(ret);
	HAS_MEMBERS(survivors, FIRST(4));
	berth_comm_close(survivors);
}

/* Rank 2 is stopped in a collective, and then tries whatever else it can. */
static void wake_up_left_out(TESTER, struct berth_comm *comm, struct berth_window *window)
{
	struct berth_comm *survivors;
	int32_t sum = 0;

	FAILS(ECONNABORTED, "this rank was left out by rank",
	      berth_allreduce(comm, &sum, &sum, 1, BERTH_I32, BERTH_SUM, NULL, PATIENCE));
	FAILS(ECONNABORTED, "left out", berth_send(comm, 0, &sum, sizeof(sum), NULL, PATIENCE));
	FAILS(ECONNABORTED, "left out",
	      berth_recv(comm, BERTH_ANY_PEER, NULL, 0, NULL, NULL, PATIENCE));
	FAILS(ECONNABORTED, "left out", berth_window_wait(window, 1, 0, 1, NULL, NULL, PATIENCE));
	FAILS(ECONNABORTED, "left out", berth_comm_shrink(comm, NULL, 0, PATIENCE, &survivors));
	FAILS(ECONNABORTED, "left out",
	      berth_comm_shrink(comm, (int[]){ 0, 1, 3 }, 3, PATIENCE, &survivors));
	FAILS(ECONNABORTED, "left out", berth_comm_grow(comm, NULL, PATIENCE, &survivors));
	announce(DONE);
}

TEST_JOB(a_stuck_rank_is_left_out_by_name_and_told_when_it_wakes, 4)
{
	struct berth_comm *survivors = NULL;
	char *part;
	struct berth_window *window = new_window(_metadata, comm, 8, &part);

	announce(READY);
	if (rank == 2) {
		wake_up_left_out(_metadata, comm, window);
		return;
	}
	EVENTUALLY(announced(READY) == ranks);
	if (rank == 0)
		stop_rank(_metadata, 2);
	await_frozen(_metadata, 2);
	if (rank == 0)
		EVENTUALLY(berth_comm_shrink(comm, NULL, 0, BRIEFLY, &survivors) == -ETIMEDOUT &&
			   strstr(berth_last_error(), "for rank 2 to agree"));
	/* It is enough that one names it. */
	OK(berth_comm_shrink(comm, (int[]){ 2 }, rank == 0, PATIENCE, &survivors));
	ASSERT_EQ(BERTH_PEER_LEFT_OUT, peer_state(_metadata, comm, 2));
	FAILS(ECONNRESET, "was left out", berth_send(comm, 2, NULL, 0, NULL, PATIENCE));
	HAS_MEMBERS(survivors, BIT(0) | BIT(1) | BIT(3));
	if (rank == 0)
		thaw(2);
	AWAIT(DONE);
	HAS_MEMBERS(survivors, BIT(0) | BIT(1) | BIT(3));
	berth_comm_close(survivors);
}

/* It must not take them for closed, and go on alone. */
TEST_WITH_VICTIMS(a_rank_that_wakes_after_the_others_have_left_is_told_too, 3, 0)
{
	struct berth_comm *comm = join_all(index, 3), *survivors = NULL;

	/* Each pair then has a connection, so closing does not wait for the stopped rank. */
	for (int peer = 1; peer < 3; peer++) {
		SEND((index + peer) % 3, 1, 0);
		RECV((index + 3 - peer) % 3, 1, 0);
	}
	OK(berth_flush(comm, BERTH_ANY_PEER, PATIENCE));
	announce(READY);
	if (index == 0) {
		EVENTUALLY(announced(READY) == 3);
		freeze();
		FAILS(ECONNABORTED, "left out",
		      berth_comm_shrink(comm, NULL, 0, PATIENCE, &survivors));
		berth_comm_close(comm);
		return;
	}
	await_frozen(_metadata, 0);
	OK(berth_comm_shrink(comm, (int[]){ 0 }, index == 2, PATIENCE, &survivors));
	HAS_MEMBERS(survivors, BIT(1) | BIT(2));
	berth_comm_close(survivors);
	berth_comm_close(comm);
	announce(DONE);
	EVENTUALLY(announced(DONE) == 2);
	thaw(0);
}

TEST_JOB_ON_ONE_HOST(one_rank_can_leave_out_all_the_others_of_its_host, 3)
{
	struct berth_comm *survivors = NULL;

	if (rank == 2) {
		OK(berth_comm_shrink(comm, (int[]){ 0, 1 }, 2, PATIENCE, &survivors));
		HAS_MEMBERS(survivors, BIT(2));
		berth_comm_close(survivors);
	} else {
		int ret = berth_recv(comm, !rank, NULL, 0, NULL, NULL, PATIENCE);

		/* Rank 0 is left out first, and rank 1 may see that before its own turn comes. */
		CHECK(ret == -ECONNABORTED || (rank == 1 && ret == -ECONNRESET));
		CHECK_TEXT(berth_last_error(), "was left out");
		FAILS(ECONNABORTED, "by rank 2",
		      berth_recv(comm, 2, NULL, 0, NULL, NULL, PATIENCE));
		FAILS(ECONNABORTED, "by rank 2",
		      berth_recv(comm, !rank, NULL, 0, NULL, NULL, PATIENCE));
	}
}

static int naming_ranks;

/* Ranks 0 and 1 name each other, and any others name nobody. */
static void name_each_other(TESTER, int rank)
{
	struct berth_comm *comm = join(rank, naming_ranks), *survivors = NULL;
	int ret;

	announce(READY);
	EVENTUALLY(announced(READY) == naming_ranks);
	ret = berth_comm_shrink(comm, (int[]){ !rank }, rank < 2, PATIENCE, &survivors);
	CHECK(!ret || ret == -ECONNABORTED || (ret == -ENETUNREACH && test_hosts() > 1));
	berth_comm_close(comm);
	shared->values[rank] = ret ? 0 : members_of(survivors);
	berth_comm_close(survivors);
}

TEST(of_two_ranks_that_name_each_other_at_most_one_goes_on)
{
	for (int round = 0; round < (SLOWED ? 6 : 30); round++) {
		uint64_t members = 0;

		naming_ranks = 2 + round % 3;
		shared->flags[READY] = 0;
		run_processes(_metadata, naming_ranks, name_each_other);
		for (int rank = 0; rank < naming_ranks; rank++) {
			CHECK(!members || !shared->values[rank] || shared->values[rank] == members);
			members |= shared->values[rank];
		}
		CHECK(!shared->values[0] || !shared->values[1]);
		CHECK(shared->values[0] || shared->values[1] || test_hosts() > 1);
	}
}

TEST_WITH_VICTIMS(many_shrinks_leave_nothing_behind, 3, 0)
{
	struct berth_comm *comm = join_all(index, 3);
	int fds = 0, mappings = 0;
	uint64_t bytes = 0;

	for (int round = 0; round < (SLOWED ? 20 : 200); round++) {
		shrink(_metadata, &comm);
		HAS_MEMBERS(comm, FIRST(3));
		if (round != 9)
			continue;
		fds = count_fds();
		mappings = count_mappings();
		bytes = comm_info(_metadata, comm).shared_bytes;
	}
	/* A silent connection has a probe for a moment. */
	EVENTUALLY(count_fds() <= fds);
	ASSERT_LE(count_mappings(), mappings);
	EVENTUALLY(comm_info(_metadata, comm).shared_bytes <= bytes + 16 * (size_t)getpagesize());
	announce(DONE);
	EVENTUALLY(announced(DONE) == 3);
	berth_comm_close(comm);
}

/* Across hosts a communicator of more than 64 ranks is closed by other means. */
TEST_JOB_WITH_VICTIM(a_large_communicator_shrinks, SLOWED ? 10 : 70, 0)
{
	struct berth_comm *survivors = NULL;
	int32_t sum = rank;

	announce(READY);
	EVENTUALLY(announced(READY) == ranks);
	if (rank == 0)
		raise(SIGKILL);
	OK(berth_comm_shrink(comm, NULL, 0, PATIENCE, &survivors));
	shrink(_metadata, &survivors);
	ASSERT_EQ(rank - 1, berth_comm_rank(survivors));
	OK(berth_allreduce(survivors, &sum, &sum, 1, BERTH_I32, BERTH_SUM, NULL, PATIENCE));
	ASSERT_EQ(ranks * (ranks - 1) / 2, sum);
	berth_comm_close(survivors);
}

TEST_JOB(closing_gives_up_a_shrink_that_has_timed_out, 3)
{
	struct berth_comm *parent = duplicate(_metadata, comm), *survivors = NULL;

	if (rank == 0) {
		FAILS(ETIMEDOUT, "ranks 1-2",
		      berth_comm_shrink(parent, NULL, 0, BRIEFLY, &survivors));
		berth_comm_close(parent);
		announce(DONE);
	} else {
		AWAIT(DONE);
		shrink(_metadata, &parent);
		HAS_MEMBERS(parent, BIT(1) | BIT(2));
		berth_comm_close(parent);
	}
	BARRIER();
}

TEST_JOB(bad_arguments_are_refused, 2)
{
	struct berth_comm *result;

	FAILS(EINVAL, "NULL", berth_comm_shrink(NULL, NULL, 0, 0, &result));
	FAILS(EINVAL, "NULL", berth_comm_shrink(comm, NULL, 0, 0, NULL));
	FAILS(EINVAL, "NULL", berth_comm_shrink(comm, NULL, 1, 0, &result));
	FAILS(EINVAL, "-1 ranks", berth_comm_shrink(comm, &rank, -1, 0, &result));
	FAILS(EINVAL, "no rank 2", berth_comm_shrink(comm, &ranks, 1, 0, &result));
	FAILS(EINVAL, "itself", berth_comm_shrink(comm, &rank, 1, 0, &result));
	FAILS(EINVAL, "no rank 2", berth_comm_previous_rank(comm, 2));
	FAILS(EINVAL, "no rank -1", berth_comm_original_rank(comm, -1));
	ASSERT_EQ(1, berth_comm_previous_rank(comm, 1));
	HAS_MEMBERS(comm, FIRST(2));
}

/* On three hosts, the others share no memory with the rank that names the stuck one. */
static void name_a_rank_that_others_await(TESTER, int rank, int stuck, int namer)
{
	struct berth_comm *comm = join_all(rank, 5), *survivors = NULL;

	if (rank == stuck) {
		AWAIT(0);
		FAILS(ECONNABORTED, "left out", berth_barrier(comm, NULL, PATIENCE));
	} else {
		if (rank != namer)
			FAILS(ECONNRESET, NULL, berth_barrier(comm, NULL, PATIENCE));
		OK(berth_comm_shrink(comm, &stuck, rank == namer, PATIENCE, &survivors));
		HAS_MEMBERS(survivors, FIRST(5) & ~BIT(stuck));
		announce(0);
	}
	berth_comm_close(survivors);
	berth_comm_close(comm);
}

TEST_WITH_VICTIMS(one_rank_that_names_another_ends_the_collective_of_the_rest, 5, 0)
{
	name_a_rank_that_others_await(_metadata, index, 2, 4);
}

TEST_WITH_VICTIMS(so_does_one_that_names_the_lowest_rank_of_its_own_host, 5, 0)
{
	name_a_rank_that_others_await(_metadata, index, 0, 3);
}

TEST_HARNESS_MAIN
