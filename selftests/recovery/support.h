/* SPDX-License-Identifier: MIT */
/* Jobs that lose and gain ranks. A set of ranks is a bit mask of their original numbers. */
#ifndef BERTH_TEST_RECOVERY_H
#define BERTH_TEST_RECOVERY_H

#include "net/support.h"

#define BIT(rank) (UINT64_C(1) << (rank))
#define FIRST(count) (BIT(count) - 1)

#define GROW_OPTS(...) \
	(&(struct berth_grow_opts){ .size = sizeof(struct berth_grow_opts), __VA_ARGS__ })

static inline uint64_t members_of(const struct berth_comm *comm)
{
	uint64_t members = 0;

	for (int rank = 0; rank < berth_comm_ranks(comm); rank++)
		members |= BIT(berth_comm_original_rank(comm, rank));
	return members;
}

static inline bool is_loss(int error)
{
	return error == -ECONNRESET || error == -EPIPE;
}

/* Checks who is in it and in which order, and that collectives, messages and windows work. */
static inline void check_members(TESTER, struct berth_comm *comm, uint64_t members)
{
	int rank = berth_comm_rank(comm), ranks = berth_comm_ranks(comm);
	int next = (rank + 1) % ranks, last = (rank + ranks - 1) % ranks;
	uint64_t own = BIT(berth_comm_original_rank(comm, rank)), sum, arrived;
	struct berth_window *window;
	char *part;

	ASSERT_EQ(members, members_of(comm));
	ASSERT_EQ(__builtin_popcountll(members & (own - 1)), rank);
	OK(berth_allreduce(comm, &own, &sum, 1, BERTH_I64, BERTH_SUM, NULL, PATIENCE));
	ASSERT_EQ(members, sum);
	SEND(next, 1000, rank);
	RECV(last, 1000, last);
	window = new_window(_metadata, comm, sizeof(own), &part);
	OK(berth_window_put_signal(window, next, 0, &own, sizeof(own), 0, BERTH_SIGNAL_SET, 1, NULL,
				   PATIENCE));
	OK(berth_window_wait(window, last, 0, 1, NULL, NULL, PATIENCE));
	memcpy(&arrived, part, sizeof(arrived));
	ASSERT_EQ(BIT(berth_comm_original_rank(comm, last)), arrived);
	BARRIER();
	berth_window_close(window);
}

#define HAS_MEMBERS(comm, members) check_members(_metadata, comm, members)

/* These two close *@comm, and replace it. */

static inline void shrink(TESTER, struct berth_comm **comm)
{
	struct berth_comm *survivors = NULL;

	OK(berth_comm_shrink(*comm, NULL, 0, PATIENCE, &survivors));
	berth_comm_close(*comm);
	*comm = survivors;
}

static inline void grow(TESTER, struct berth_comm **comm, int newcomers)
{
	struct berth_comm *grown = NULL;

	OK(berth_comm_grow(*comm, GROW_OPTS(.newcomers = newcomers, .wait_ns = PATIENCE), PATIENCE,
			   &grown));
	berth_comm_close(*comm);
	*comm = grown;
}

#define JOINED 14

/* A rank that died or stopped as soon as it had joined could fail the others' joins. */
static inline struct berth_comm *join_all_with(TESTER, struct berth_comm_opts opts)
{
	struct berth_comm *comm = join_with(_metadata, opts);

	announce(JOINED);
	EVENTUALLY(announced(JOINED) >= opts.ranks);
	return comm;
}

#define join_all(rank, ranks) join_all_with(_metadata, job_opts(rank, ranks))

static inline struct berth_comm *join_running_with(TESTER, struct berth_comm_opts opts)
{
	struct berth_comm *comm = NULL;

	OK(berth_comm_join_running(&opts, PATIENCE, &comm));
	return comm;
}

/* It is on the host that @rank would have been on. */
#define join_running(rank) join_running_with(_metadata, job_opts(rank, 0))

/* Waits until @rank is seen to be dead. */
static inline void await_death(TESTER, struct berth_comm *comm, int rank)
{
	FAILS(ECONNRESET, NULL, berth_recv(comm, rank, NULL, 0, NULL, WITH_TAG(99), PATIENCE));
}

#define LISTENING 13

enum listener_fault {
	STOPS,
	STOPS_WITH_NEWCOMER, /* that is on its list already */
	HANGS_WITH_NEWCOMER, /* the same, but its other threads go on */
};

/* Rank 0 is the only one to look for newcomers, and then fails for good. */
static inline void fail_as_listener(TESTER, struct berth_comm *comm, enum listener_fault fault)
{
	ASSERT_EQ(0, berth_comm_newcomers(comm, NULL));
	announce(LISTENING);
	if (fault != STOPS)
		EVENTUALLY(berth_comm_newcomers(comm, NULL) == 1);
	announce(LISTENING);
	if (fault != HANGS_WITH_NEWCOMER)
		freeze();
	for (;;)
		pause();
}

static inline void leave_out_listener(TESTER, struct berth_comm **comm)
{
	struct berth_comm *survivors = NULL;

	EVENTUALLY(announced(LISTENING) == 2);
	OK(berth_comm_shrink(*comm, (int[]){ 0 }, 1, PATIENCE, &survivors));
	berth_comm_close(*comm);
	*comm = survivors;
}

/* The part of the first ranks: rank 0 fails as a listener, and the others take in a newcomer. */
static inline struct berth_comm *grow_past_listener(TESTER, int rank, struct berth_comm_opts opts,
						    enum listener_fault fault)
{
	struct berth_comm *comm = join_all_with(_metadata, opts);

	if (!rank)
		fail_as_listener(_metadata, comm, fault);
	leave_out_listener(_metadata, &comm);
	grow(_metadata, &comm, 1);
	return comm;
}

/* Process 3 replaces rank 0 of three, which is killed only afterwards. */
static inline void replace_the_listener(TESTER, int index, struct berth_comm_opts opts,
					enum listener_fault fault)
{
	struct berth_comm *comm;

	if (index == 3) {
		AWAIT(LISTENING);
		if (fault == STOPS)
			await_frozen(_metadata, 0);
		comm = join_running_with(_metadata, opts);
	} else {
		comm = grow_past_listener(_metadata, index, opts, fault);
	}
	HAS_MEMBERS(comm, FIRST(3));
	if (index == 3)
		kill(shared->pids[0], SIGKILL);
	berth_comm_close(comm);
}

struct processes {
	int count;
	pid_t pids[64];
};

/* Starts @fn for the indices from @first up to, but not including, @end. */
static inline void start(TESTER, struct processes *processes, child_fn fn, int first, int end)
{
	for (int index = first; index < end; index++)
		processes->pids[processes->count++] = spawn(_metadata, fn, index);
}

/* All must pass or die by SIGKILL. Returns those that died, by the order of their starts. */
static inline uint64_t finish(TESTER, struct processes *processes)
{
	uint64_t dead = 0;

	for (int left = processes->count; left; left--) {
		int status = -1;
		pid_t pid = wait(&status);

		CHECK(!status || status == SIGKILL);
		for (int i = 0; i < processes->count; i++)
			dead |= status && processes->pids[i] == pid ? BIT(i) : 0;
	}
	processes->count = 0;
	return dead;
}

/* Runs @count processes, of which just those in @victims must die. */
#define TEST_WITH_VICTIMS(name, count, victims)                            \
	static void process_of_##name(TESTER, int index);                  \
	TEST(name)                                                         \
	{                                                                  \
		struct processes processes = { 0 };                        \
                                                                           \
		NEEDS(robust_list);                                        \
		start(_metadata, &processes, process_of_##name, 0, count); \
		ASSERT_EQ(victims, finish(_metadata, &processes));         \
	}                                                                  \
	static void process_of_##name(TESTER, int index)

#endif
