// SPDX-License-Identifier: MIT
/* Windows, puts and signals. */
#include <sys/resource.h>

#include "support/job.h"

#include "support/internals.h"

static size_t part_size(int rank)
{
	return rank == 1 ? 0 : rank * MIB + 100;
}

TEST_JOB(each_rank_sizes_its_part_and_all_can_reach_it, 4)
{
	char *own, *theirs;
	struct berth_window *window = new_window(_metadata, comm, part_size(rank), &own);
	struct berth_window_info info = { .size = sizeof(info) };
	size_t bytes;

	OK(berth_window_get_info(window, &info));
	ASSERT_EQ(64, info.signals);
	CHECK(!(info.flags & BERTH_WINDOW_IS_PINNED) == !!strstr(info.fallbacks, "not pinned"));
	CHECK(!((uintptr_t)own & 4095) && (rank == 1 || !own[part_size(rank) - 1]));
	fill_pattern(own, part_size(rank), rank);
	BARRIER();
	for (int peer = 0; peer < ranks; peer++) {
		OK(berth_window_part(window, peer, (void **)&theirs, &bytes));
		CHECK(bytes == part_size(peer) && !theirs == !!((peer - rank) % test_hosts()));
		CHECK(!theirs || has_pattern(theirs, bytes, peer));
	}
	FAILS(ETIMEDOUT, "signal 0 to reach 1; it is 0",
	      berth_window_wait(window, BERTH_ANY_PEER, 0, 1, NULL, NULL, 0));
	BARRIER();
}

/* The peer closes the window last, and then makes one that could take the same offsets. */
static void outlive_a_group(RANK)
{
	struct berth_window_opts opts = { .size = sizeof(opts),
					  .flags = rank ? BERTH_WINDOW_OUTLIVES_COMM : 0 };
	struct berth_window *window, *next;
	struct berth_comm *group;
	uint64_t before;
	char *own, *other;

	OK(berth_comm_split(comm, 0, 0, PATIENCE, &group));
	OK(berth_window_create(group, 8 * MIB, &opts, PATIENCE, &window));
	OK(berth_window_part(window, rank, (void **)&own, NULL));
	fill_pattern(own, 8 * MIB, rank);
	BARRIER();
	if (rank)
		berth_comm_close(group);
	else
		FAILS(EPIPE, "rank 1", berth_barrier(group, NULL, PATIENCE));
	BARRIER();
	if (!rank)
		berth_comm_close(group);
	BARRIER();
	OK(berth_comm_split(comm, 0, 0, PATIENCE, &group));
	next = new_window(_metadata, group, 8 * MIB, &other);
	memset(other, 1, 8 * MIB);
	BARRIER();
	if (rank) {
		CHECK(has_pattern(own, 8 * MIB, rank));
		FAILS(EBADF, "communicator is closed", berth_window_part(window, 0, NULL, NULL));
		before = comm_info(_metadata, comm).shared_bytes;
		berth_window_close(window);
		CHECK(comm_info(_metadata, comm).shared_bytes <= before - 16 * MIB);
	}
	BARRIER();
	berth_window_close(next);
	berth_comm_close(group);
}

TEST(a_window_that_outlives_its_communicator_keeps_its_contents)
{
	NEEDS(advice);
	if (test_hosts() > 1)
		SKIP(return, "it is about shared memory");
	run_job(_metadata, 2, outlive_a_group, -1);
}

enum {
	CREATED,
	FREED,
	CHILD_HAS_READ,
	CHILD_SAW_CONTENTS,
};

/* Rank 0 leads the group, so it would also release the window's range when it closes the group. */
static void fork_and_die(RANK)
{
	struct berth_window_opts opts = { .size = sizeof(opts),
					  .flags = BERTH_WINDOW_OUTLIVES_COMM };
	struct berth_comm *group = duplicate(_metadata, comm);
	struct berth_window *inherited, *later;
	uint64_t before;
	char *own;

	OK(berth_window_create(group, MIB, &opts, PATIENCE, &inherited));
	OK(berth_window_part(inherited, rank, (void **)&own, NULL));
	fill_pattern(own, MIB, rank);
	if (rank && !fork()) {
		for (int64_t until = now_ns() + PATIENCE; !announced(FREED) && now_ns() < until;)
			sleep_ms(1);
		if (has_pattern(own, MIB, rank))
			announce(CHILD_SAW_CONTENTS);
		announce(CHILD_HAS_READ);
		_exit(0);
	}
	OK(berth_window_create(group, 4 * MIB, &opts, PATIENCE, &later));
	if (rank) {
		AWAIT(CREATED);
		raise(SIGKILL);
	}
	announce(CREATED);
	EVENTUALLY(peer_state(_metadata, comm, 1) == BERTH_PEER_DEAD);
	before = comm_info(_metadata, comm).shared_bytes;
	berth_window_close(later);
	CHECK(comm_info(_metadata, comm).shared_bytes <= before - 8 * MIB);
	berth_window_close(inherited);
	berth_comm_close(group);
	announce(FREED);
	AWAIT(CHILD_HAS_READ);
	CHECK(announced(CHILD_SAW_CONTENTS));
}

TEST(the_peers_of_a_killed_rank_keep_a_window_that_its_child_has_inherited)
{
	NEEDS(advice);
	if (test_hosts() > 1)
		SKIP(return, "it is about shared memory");
	run_job(_metadata, 2, fork_and_die, 1);
}

TEST_JOB(data_is_there_when_its_signal_is, 2)
{
	char *own, *buffer = new_pattern(_metadata, 64 * KIB, 0);
	struct berth_window *window = new_window(_metadata, comm, 64 * KIB + 7, &own);
	uint64_t random = test_seed(), seen;

	for (uint64_t turn = 1; turn <= 2000; turn++) {
		size_t bytes = random_size(&random, 64 * KIB), half = bytes / 2;

		if (turn % 2 == (uint64_t)rank) {
			fill_pattern(buffer, bytes, turn);
			OK(berth_window_put(window, !rank, 7, buffer, half, NULL, 0));
			OK(berth_window_put_signal(window, !rank, 7 + half, buffer + half,
						   bytes - half, 63, BERTH_SIGNAL_SET, turn, NULL,
						   0));
		} else {
			OK(berth_window_wait(window, !rank, 63, turn, &seen, NULL, PATIENCE));
			CHECK(seen == turn && has_pattern(own + 7, bytes, turn));
		}
	}
	free(buffer);
}

TEST_JOB(additions_are_atomic, 4)
{
	char *own;
	struct berth_window *window = new_window(_metadata, comm, 0, &own);
	uint64_t seen;

	for (int i = 0; i < 20000; i++)
		OK(berth_window_put_signal(window, 0, 0, NULL, 0, 1, BERTH_SIGNAL_ADD, 2, NULL, 0));
	if (!rank) {
		OK(berth_window_wait(window, BERTH_ANY_PEER, 1, 160000, &seen, NULL, PATIENCE));
		ASSERT_EQ(160000, seen);
	}
	BARRIER();
}

TEST_JOB(a_put_stays_in_its_part_and_may_overlap, 1)
{
	char *own;
	struct berth_window *window = new_window(_metadata, comm, 2000, &own);

	FAILS(ERANGE, "2 bytes at offset 1999",
	      berth_window_put(window, 0, 1999, "ab", 2, NULL, 0));
	FAILS(ERANGE, "do not fit", berth_window_put(window, 0, SIZE_MAX, "ab", 2, NULL, 0));
	FAILS(EINVAL, "no rank 1", berth_window_put(window, 1, 0, "ab", 2, NULL, 0));
	FAILS(EINVAL, "no signal 64",
	      berth_window_put_signal(window, 0, 0, "ab", 2, 64, BERTH_SIGNAL_SET, 1, NULL, 0));
	FAILS(EINVAL, "berth_signal_op",
	      berth_window_put_signal(window, 0, 0, "ab", 2, 0, 0, 1, NULL, 0));
	CHECK(!own[0] && !own[1999]);
	fill_pattern(own, 1000, 1);
	OK(berth_window_put(window, 0, 200, own, 1000, NULL, 0));
	CHECK(has_pattern(own + 200, 1000, 1));
}

TEST_JOB_ON_ONE_HOST(the_last_to_close_frees_it, 2)
{
	size_t before;

	/* Where memory cannot be populated, the first collective allocates its own pages. */
	BARRIER();
	before = comm_info(_metadata, comm).shared_bytes;
	BARRIER();
	for (int round = 0; round < 20; round++) {
		char *own;
		struct berth_window *window;

		BARRIER();
		window = new_window(_metadata, comm, 3 * MIB, &own);
		fill_pattern(own, 3 * MIB, rank);
		if (rank)
			berth_window_close(window);
		BARRIER();
		if (!rank) {
			OK(berth_window_part(window, 1, (void **)&own, NULL));
			CHECK(has_pattern(own, 3 * MIB, 1));
			berth_window_close(window);
		}
		BARRIER();
		ASSERT_EQ(before, comm_info(_metadata, comm).shared_bytes);
	}
}

/* The shared memory is a file, so a limit on the size of files bounds its offsets. */
TEST_JOB(the_offsets_of_closed_windows_are_reused, 3)
{
	struct berth_window *kept[3] = { NULL };
	char *own[ARRAY_SIZE(kept)];

	CHECK(!setrlimit(RLIMIT_FSIZE, &(struct rlimit){ 24 * berth_huge_page_bytes() + 64 * MIB,
							 RLIM_INFINITY }));
	for (int round = 0; round < (SLOWED ? 80 : 200); round++) {
		/* Each rank keeps a window for another number of rounds. */
		int at = round % (1 + rank);

		if (kept[at])
			CHECK(has_pattern(own[at], 5000, round - 1 - rank));
		berth_window_close(kept[at]);
		kept[at] = new_window(_metadata, comm, 5000, &own[at]);
		CHECK(!own[at][0] && !own[at][4999]);
		fill_pattern(own[at], 5000, round);
	}
	BARRIER();
}

TEST_JOB(if_one_rank_cannot_have_it_none_does, 3)
{
	struct berth_window_opts opts = { .size = sizeof(opts), .signals = rank ? 8 : 9 };
	struct berth_window *window;
	size_t before;

	/* Where madvise() is ignored, the round headers are allocated only by their first use. */
	BARRIER();
	before = comm_info(_metadata, comm).shared_bytes;
	FAILS(EINVAL, "9 signals", berth_window_create(comm, 1, &opts, BERTH_FOREVER, &window));
	if (rank == 1)
		setenv("BERTH_SYSROOT", HOSTS "/container", 1);
	FAILS(ENOMEM, rank == 1 ? "memory limit of 67108864" : "rank 1 could not",
	      berth_window_create(comm, rank == 1 ? 100 * MIB : 4 * MIB, NULL, BERTH_FOREVER,
				  &window));
	BARRIER();
	ASSERT_EQ(before, comm_info(_metadata, comm).shared_bytes);
	BARRIER();
	EVENTUALLY(!berth_window_create(comm, 100, NULL, 0, &window));
}

TEST_HARNESS_MAIN
