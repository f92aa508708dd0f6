// SPDX-License-Identifier: MIT
/* A window is freed, while the job goes on, however its last holder ends. */
#include "support.h"

#define PART_BYTES (4 * MIB)
/* Several times as long as a rank takes to notice that a window has been abandoned. */
#define WHILE_NS (800 * BERTH_MSEC)

enum {
	FILLED,
	MEASURED,
	CHILD_SAW_CONTENTS,
};

struct holder {
	struct berth_comm *comm;
	struct berth_window *window;
	char *own;
	uint64_t bytes_with_window;
};

static struct holder hold_window(TESTER, struct berth_comm *comm, uint32_t flags)
{
	struct berth_window_opts opts = { .size = sizeof(opts), .flags = flags };
	struct holder holder = { .comm = comm };
	int rank = berth_comm_rank(comm);

	OK(berth_window_create(comm, PART_BYTES, &opts, PATIENCE, &holder.window));
	OK(berth_window_part(holder.window, rank, (void **)&holder.own, NULL));
	fill_pattern(holder.own, PART_BYTES, rank);
	holder.bytes_with_window = comm_info(_metadata, comm).shared_bytes;
	announce(FILLED);
	EVENTUALLY(announced(FILLED) == 3);
	return holder;
}

static bool is_freed_after_a_wait(TESTER, const struct holder *holder, int64_t wait_ns)
{
	FAILS(ETIMEDOUT, NULL,
	      berth_recv(holder->comm, BERTH_ANY_PEER, NULL, 0, NULL, NULL, wait_ns));
	return comm_info(_metadata, holder->comm).shared_bytes <
	       holder->bytes_with_window - 2 * PART_BYTES;
}

static void leave_out(TESTER, struct holder *holder, int rank)
{
	struct berth_comm *survivors = NULL;

	OK(berth_comm_shrink(holder->comm, &rank, 1, PATIENCE, &survivors));
	berth_comm_close(holder->comm);
	holder->comm = survivors;
}

static void check_kept(TESTER, const struct holder *holder)
{
	CHECK(!is_freed_after_a_wait(_metadata, holder, WHILE_NS));
	announce(MEASURED);
}

static void await_freeing(TESTER, const struct holder *holder)
{
	EVENTUALLY(is_freed_after_a_wait(_metadata, holder, BRIEFLY));
	HAS_MEMBERS(holder->comm, members_of(holder->comm));
	berth_comm_close(holder->comm);
}

static void kill_after_leaving_out(TESTER, int rank, int victim)
{
	struct holder holder = hold_window(_metadata, join_all(rank, 3), 0);

	if (rank == victim) {
		EVENTUALLY(announced(MEASURED) == 2);
		CHECK(has_pattern(holder.own, PART_BYTES, rank));
		raise(SIGKILL);
	}
	leave_out(_metadata, &holder, victim);
	check_kept(_metadata, &holder);
	await_freeing(_metadata, &holder);
}

#define TEST_ON_ONE_HOST(name, victims)                             \
	static void rank_of_##name(TESTER, int rank);               \
	TEST(name)                                                  \
	{                                                           \
		struct processes processes = { 0 };                 \
                                                                    \
		NEEDS(robust_list);                                 \
		NEEDS(advice);                                      \
		if (test_hosts() > 1)                               \
			SKIP(return, "it is about shared memory");  \
		start(_metadata, &processes, rank_of_##name, 0, 3); \
		ASSERT_EQ(victims, finish(_metadata, &processes));  \
	}                                                           \
	static void rank_of_##name(TESTER, int rank)

TEST_ON_ONE_HOST(a_window_is_freed_when_a_rank_that_was_left_out_is_killed, BIT(2))
{
	kill_after_leaving_out(_metadata, rank, 2);
}

TEST_ON_ONE_HOST(so_it_is_if_that_rank_had_claimed_its_range, BIT(0))
{
	kill_after_leaving_out(_metadata, rank, 0);
}

TEST_ON_ONE_HOST(a_window_that_outlived_a_broken_communicator_is_freed_on_closing, BIT(1))
{
	struct holder holder =
		hold_window(_metadata, join_all(rank, 3), BERTH_WINDOW_OUTLIVES_COMM);

	if (rank == 1)
		raise(SIGKILL);
	leave_out(_metadata, &holder, 1);
	check_kept(_metadata, &holder);
	CHECK(has_pattern(holder.own, PART_BYTES, rank));
	EVENTUALLY(announced(MEASURED) == 2);
	berth_window_close(holder.window);
	await_freeing(_metadata, &holder);
}

TEST_ON_ONE_HOST(a_killed_ranks_child_keeps_a_window_only_until_it_exits, BIT(2))
{
	struct holder holder =
		hold_window(_metadata, join_all(rank, 3), BERTH_WINDOW_OUTLIVES_COMM);

	if (rank == 2 && !fork()) {
		for (int64_t until = now_ns() + PATIENCE;
		     announced(MEASURED) < 2 && now_ns() < until;)
			sleep_ms(1);
		if (has_pattern(holder.own, PART_BYTES, rank))
			announce(CHILD_SAW_CONTENTS);
		_exit(0);
	}
	if (rank == 2)
		raise(SIGKILL);
	berth_window_close(holder.window);
	leave_out(_metadata, &holder, 2);
	check_kept(_metadata, &holder);
	await_freeing(_metadata, &holder);
	CHECK(announced(CHILD_SAW_CONTENTS));
}

TEST_ON_ONE_HOST(a_window_is_freed_before_the_one_that_replaces_it_is_made, BIT(2))
{
	struct holder holder =
		hold_window(_metadata, join_all(rank, 3), BERTH_WINDOW_OUTLIVES_COMM);
	struct berth_window *replacement;

	if (rank == 2)
		raise(SIGKILL);
	await_death(_metadata, holder.comm, 2);
	leave_out(_metadata, &holder, 2);
	berth_window_close(holder.window);
	announce(MEASURED);
	EVENTUALLY(announced(MEASURED) == 2);
	OK(berth_window_create(holder.comm, PART_BYTES, NULL, PATIENCE, &replacement));
	CHECK(comm_info(_metadata, holder.comm).shared_bytes <
	      holder.bytes_with_window + PART_BYTES);
	berth_comm_close(holder.comm);
}

TEST_HARNESS_MAIN
