// SPDX-License-Identifier: MIT
/* Kernels that lack a system call, as emulators and sandboxes do. */
#include "support/job.h"

enum {
	DONE
};

#define LONG (5 * MIB)

static void use_a_region(TESTER)
{
	struct berth_region *region;
	struct stat status;

	OK(berth_region_create(NULL, LONG, NULL, &region));
	CHECK(!fstat(berth_region_fd(region), &status));
	ASSERT_GE(status.st_blocks * 512, status.st_size);
	berth_region_close(region);
}

static int meet(void *arg, const struct berth_task *task)
{
	return berth_task_barrier(task);
}

static void use_a_pool(TESTER)
{
	struct berth_pool_opts opts = { .size = sizeof(opts), .threads = 3 };
	struct berth_pool *pool;

	OK(berth_pool_create(&opts, &pool));
	OK(berth_pool_launch(pool, 0, meet, NULL, NULL));
	berth_pool_close(pool);
}

static void talk_and_lose_a_peer(RANK)
{
	char *own;

	new_window(_metadata, comm, LONG, &own);
	if (rank) {
		RECV(0, LONG, 1);
		SEND(0, 100, 2);
		AWAIT(DONE);
		raise(SIGKILL);
	}
	SEND(1, LONG, 1);
	RECV(1, 100, 2);
	announce(DONE);
	FAILS(ECONNRESET, "rank 1", berth_recv(comm, 1, own, LONG, NULL, NULL, PATIENCE));
}

static void use_everything(TESTER, const char *missing)
{
	CHECK(deny_syscall(missing, ENOSYS));
	use_a_region(_metadata);
	run_job(_metadata, 2, talk_and_lose_a_peer, 1);
	use_a_pool(_metadata);
}

#define TEST_WITHOUT(call)                        \
	TEST(all_works_without_##call)            \
	{                                         \
		NEEDS(seccomp);                   \
		use_everything(_metadata, #call); \
	}

TEST_WITHOUT(set_robust_list)
TEST_WITHOUT(madvise)
TEST_WITHOUT(fallocate)
TEST_WITHOUT(mlock2)
TEST_WITHOUT(mbind)
TEST_WITHOUT(get_mempolicy)
TEST_WITHOUT(sched_setaffinity)
TEST_WITHOUT(getrusage)
TEST_WITHOUT(statx)

static bool take_robust_lists_away(void)
{
	return why_no_robust_list() || deny_syscall("set_robust_list", ENOSYS);
}

/* Its child outlives it, and several sweeps pass while it lives. */
static void outlive_or_die(RANK)
{
	/* With an fd, the service thread sweeps from another loop. */
	CHECK(berth_comm_fd(comm) >= 0);
	CHECK_TEXT(comm_info(_metadata, comm).fallbacks, "death will show late");
	sleep_ms(200);
	BARRIER();
	if (rank == 2) {
		if (!fork()) {
			for (int64_t until = now_ns() + 2 * PATIENCE;
			     announced(DONE) < 2 && now_ns() < until;)
				sleep_ms(5);
			_exit(0);
		}
		raise(SIGKILL);
	}
	FAILS(ECONNRESET, "rank 2", berth_recv(comm, 2, NULL, 0, NULL, NULL, PATIENCE));
	SEND(!rank, 100, rank);
	RECV(!rank, 100, !rank);
	announce(DONE);
}

TEST(without_robust_lists_only_the_dead_are_taken_for_dead)
{
	if (!take_robust_lists_away())
		SKIP(return, "there is no seccomp here");
	run_job(_metadata, 3, outlive_or_die, 2);
}

TEST_HARNESS_MAIN
