// SPDX-License-Identifier: MIT
/* Groups: communicators that are split from another, or made by their members. */
#include "support/job.h"

#include "support/internals.h"

static struct berth_comm *split(TESTER, struct berth_comm *comm, int color, int key)
{
	struct berth_comm *group = NULL;

	OK(berth_comm_split(comm, color, key, PATIENCE, &group));
	return group;
}

/* With enough elements to take several rounds. */
static int32_t sum_over(TESTER, struct berth_comm *comm, int32_t value)
{
	enum {
		COUNT = 100000
	};
	static int32_t values[COUNT];

	for (int i = 0; i < COUNT; i++)
		values[i] = value;
	OK(berth_allreduce(comm, values, values, COUNT, BERTH_I32, BERTH_SUM, NULL, PATIENCE));
	CHECK(values[0] == values[COUNT - 1]);
	return values[0];
}

TEST_JOB(a_split_numbers_its_ranks_by_key_and_then_by_rank, 7)
{
	static const int colors[] = { 5, 0, 5, BERTH_NO_COLOR, 0, 5, 5 },
			 keys[] = { 1, 0, -4, 0, 0, 1, 0 };
	static const int fives[] = { 2, 6, 0, 5 }, zeros[] = { 1, 4 };
	struct berth_comm *group = split(_metadata, comm, colors[rank], keys[rank]), *half;
	const int *members = colors[rank] ? fives : zeros;
	int gathered[4], size = colors[rank] ? 4 : 2;

	CHECK(!group == (rank == 3));
	if (group) {
		CHECK(berth_comm_ranks(group) == size && members[berth_comm_rank(group)] == rank);
		OK(berth_allgather(group, &rank, gathered, sizeof(rank), NULL, PATIENCE));
		CHECK(!memcmp(gathered, members, size * sizeof(int)));
		ASSERT_EQ(colors[rank] ? 13 : 5, sum_over(_metadata, group, rank));
		half = split(_metadata, group, berth_comm_rank(group) / 2, 0);
		ASSERT_EQ(rank == 2 || rank == 6 ? 8 : 5, sum_over(_metadata, half, rank));
		berth_comm_close(group);
		berth_comm_close(half);
	}
	ASSERT_EQ(21, sum_over(_metadata, comm, rank));
}

TEST_JOB(only_its_members_make_a_group, 5)
{
	static const int members[] = { 4, 1, 3 };
	struct berth_comm *group;
	char *own;
	struct berth_window *window;

	if (rank == 0 || rank == 2) {
		FAILS(EINVAL, "not listed", berth_comm_create_group(comm, members, 3, 0, &group));
		FAILS(EINVAL, "twice",
		      berth_comm_create_group(comm, (int[]){ rank, rank }, 2, 0, &group));
		FAILS(EINVAL, "no rank 5",
		      berth_comm_create_group(comm, (int[]){ rank, 5 }, 2, 0, &group));
		/* They leave the job, which is nothing to the others' group. */
		return;
	}
	OK(berth_comm_create_group(comm, members, 3, PATIENCE, &group));
	EVENTUALLY(peer_state(_metadata, comm, 0) && peer_state(_metadata, comm, 2));
	ASSERT_EQ(8, sum_over(_metadata, group, rank));
	window = new_window(_metadata, group, 4096, &own);
	OK(berth_window_put(window, (berth_comm_rank(group) + 1) % 3, 0, &rank, sizeof(rank), NULL,
			    PATIENCE));
	OK(berth_barrier(group, NULL, PATIENCE));
	ASSERT_EQ(members[(berth_comm_rank(group) + 2) % 3], *(int *)own);
	berth_comm_close(group);
}

TEST_JOB(each_group_has_its_own_messages_and_its_own_order, 2)
{
	struct berth_comm *comms[] = { comm, split(_metadata, comm, 0, -rank),
				       split(_metadata, comm, 0, rank) };
	struct berth_status status = { .size = sizeof(status) };
	struct berth_request *requests[3];
	int values[3], got;

	for (int i = 0; i < 3; i++)
		OK(berth_send(comms[i], !berth_comm_rank(comms[i]), &i, sizeof(i), NULL, PATIENCE));
	for (int i = 3; i--;) {
		OK(berth_recv(comms[i], BERTH_ANY_PEER, &got, sizeof(got), &status,
			      WITH_TAG(BERTH_ANY_TAG), PATIENCE));
		CHECK(got == i && status.peer == !berth_comm_rank(comms[i]));
	}
	for (int step = 0; step < 3; step++) {
		int i = rank ? 2 - step : step;

		values[i] = i;
		OK(berth_iallreduce(comms[i], &values[i], &values[i], 1, BERTH_I32, BERTH_SUM, NULL,
				    &requests[i]));
	}
	OK(berth_request_wait_all(requests, 3, NULL, NULL, PATIENCE));
	CHECK(values[0] == 0 && values[1] == 2 && values[2] == 4);
	berth_comm_close(comms[1]);
	berth_comm_close(comms[2]);
}

TEST_JOB(a_closed_group_fails_only_its_own_operations, 3)
{
	struct berth_comm *group = split(_metadata, comm, 0, 0);
	char *buffer = new_pattern(_metadata, 9 * MIB, 0);
	struct berth_request *request;

	if (rank == 2) {
		send_pattern(_metadata, group, 0, 1000, 1);
		OK(berth_isend(group, 0, buffer, 9 * MIB, NULL, &request));
		OK(berth_irecv(group, 1, buffer, 1, NULL, &request));
	} else {
		FAILS(EPIPE, "rank 2", berth_barrier(group, NULL, PATIENCE));
		EVENTUALLY(peer_state(_metadata, group, 2) == BERTH_PEER_CLOSED);
		FAILS(EPIPE, "rank 2", berth_send(group, 2, NULL, 0, NULL, PATIENCE));
		if (!rank)
			recv_pattern(_metadata, group, 2, 1000, 1);
		FAILS(EPIPE, "rank 2", berth_recv(group, 2, buffer, 9 * MIB, NULL, NULL, PATIENCE));
		announce(0);
		EVENTUALLY(announced(0) == 2);
	}
	berth_comm_close(group);
	if (rank == 2)
		SEND(0, 2 * MIB, 2);
	else if (!rank)
		RECV(2, 2 * MIB, 2);
	ASSERT_EQ(3, sum_over(_metadata, comm, rank));
	free(buffer);
}

static void outlive_the_parent(TESTER, int rank)
{
	struct berth_comm *comm = join(rank, 3), *group = split(_metadata, comm, 0, 0);

	if (rank)
		FAILS(EPIPE, "has closed", berth_recv(comm, 0, NULL, 0, NULL, NULL, PATIENCE));
	berth_comm_close(comm);
	ASSERT_EQ(3, sum_over(_metadata, group, rank));
	berth_comm_close(group);
	ASSERT_EQ(0, count_mappings());
	/* A thread stays in /proc for a moment after it was joined. */
	EVENTUALLY(!count_threads());
}

TEST(a_group_outlives_its_parent)
{
	run_processes(_metadata, 3, outlive_the_parent);
}

TEST_JOB_WITH_VICTIM(a_death_fails_only_the_groups_that_it_is_in, 4, 3)
{
	struct berth_comm *group = split(_metadata, comm, rank / 2, 0), *other;

	announce(0);
	EVENTUALLY(announced(0) == 4);
	if (rank == 3)
		raise(SIGKILL);
	EVENTUALLY(peer_state(_metadata, comm, 3) == BERTH_PEER_DEAD);
	if (rank == 2)
		FAILS(ECONNRESET, "rank 1 ", berth_barrier(group, NULL, PATIENCE));
	else
		ASSERT_EQ(1, sum_over(_metadata, group, rank));
	FAILS(ECONNRESET, "rank 3",
	      berth_comm_create_group(comm, (int[]){ 0, 1, 2, 3 }, 4, PATIENCE, &other));
	OK(berth_comm_create_group(comm, (int[]){ 0, 1, 2 }, 3, PATIENCE, &other));
	ASSERT_EQ(3, sum_over(_metadata, other, rank));
	berth_comm_close(other);
	berth_comm_close(group);
}

TEST_JOB(making_a_group_goes_on_when_it_is_repeated, 3)
{
	static const int members[] = { 0, 1, 2 };
	struct berth_comm *group, *other;
	int ret;

	if (rank == 2) {
		EVENTUALLY(announced(0) == 2);
	} else {
		FAILS(ETIMEDOUT, rank ? "rank 0" : "2 to make a group",
		      berth_comm_create_group(comm, members, 3, BRIEFLY, &group));
		FAILS(ETIMEDOUT, "in split", berth_comm_split(comm, 1, 0, BRIEFLY, &other));
		FAILS(EBUSY, "split is still", berth_comm_split(comm, 2, 0, BRIEFLY, &other));
		announce(0);
	}
	EVENTUALLY((ret = berth_comm_split(comm, 1, 0, 0, &other)) != -ETIMEDOUT);
	OK(ret);
	EVENTUALLY((ret = berth_comm_create_group(comm, members, 3, 0, &group)) != -ETIMEDOUT);
	OK(ret);
	CHECK(sum_over(_metadata, group, rank) == 3 && sum_over(_metadata, other, 1) == 3);
	berth_comm_close(group);
	berth_comm_close(other);
}

TEST_JOB(a_bad_split_fails_on_every_rank, 2)
{
	struct berth_comm *group;

	FAILS(EINVAL, rank ? "cannot be -2" : "rank 1",
	      berth_comm_split(comm, -2 * rank, 0, PATIENCE, &group));
	FAILS(EINVAL, "do not match",
	      rank ? berth_barrier(comm, NULL, PATIENCE)
		   : berth_comm_split(comm, 0, 0, PATIENCE, &group));
	berth_comm_close(split(_metadata, comm, 0, 0));
}

TEST_JOB(a_stop_is_for_one_group, 2)
{
	struct berth_comm *group = split(_metadata, comm, 0, 0);

	berth_comm_stop(group);
	FAILS(ECANCELED, "stopped", berth_recv(group, !rank, NULL, 0, NULL, NULL, PATIENCE));
	ASSERT_EQ(1, sum_over(_metadata, comm, rank));
	berth_comm_close(group);
}

static size_t shared_bytes_when_all_are_here(TESTER, struct berth_comm *comm)
{
	size_t bytes;

	BARRIER();
	bytes = comm_info(_metadata, comm).shared_bytes;
	BARRIER();
	return bytes;
}

TEST_JOB(groups_take_no_thread_no_fd_and_little_memory, 4)
{
	struct berth_comm *groups[100];
	int threads, fds;
	size_t bytes;

	/* This connects every pair that will be needed. */
	berth_comm_close(split(_metadata, comm, 0, 0));
	for (int peer = 0; peer < ranks; peer++)
		SEND(peer, 1, 0);
	for (int peer = 0; peer < ranks; peer++)
		RECV(peer, 1, 0);
	bytes = shared_bytes_when_all_are_here(_metadata, comm);
	threads = count_threads();
	fds = count_fds();
	for (int i = 0; i < 100; i++)
		groups[i] = split(_metadata, comm, 0, 0);
	CHECK(count_threads() == threads && count_fds() <= fds);
	ASSERT_LE(shared_bytes_when_all_are_here(_metadata, comm),
		  bytes + 100 * berth_page_bytes());
	for (int i = 0; i < 100; i++)
		berth_comm_close(groups[i]);
}

TEST_JOB(the_memory_and_offsets_of_closed_groups_are_used_again, 3)
{
	const struct job *job = &comm->worker->job;
	size_t bytes = 0, end = 0;
	char *own;

	for (int i = 0; i < 60; i++) {
		struct berth_comm *group = split(_metadata, comm, 0, 0);

		new_window(_metadata, group, MIB, &own);
		CHECK(!own[MIB - 1] && sum_over(_metadata, group, rank + i) == 3 + 3 * i);
		memset(own, 1, MIB);
		berth_comm_close(group);
		if (i != 10) {
			BARRIER();
			continue;
		}
		bytes = shared_bytes_when_all_are_here(_metadata, comm);
		end = load_relaxed(&job->header->arena_end);
	}
	ASSERT_LE(shared_bytes_when_all_are_here(_metadata, comm), bytes + 2 * berth_page_bytes());
	ASSERT_EQ(end, load_relaxed(&job->header->arena_end));
}

TEST_JOB(contexts_and_window_keys_do_not_collide_when_their_counts_wrap, 2)
{
	struct berth_comm *first = split(_metadata, comm, 0, 0), *groups[3];
	struct berth_window *windows[2];
	char *own[2];

	comm->worker->last_context = UINT32_MAX - 1;
	for (int i = 0; i < 3; i++) {
		groups[i] = split(_metadata, comm, 0, 0);
		CHECK(groups[i]->context && groups[i]->context != first->context);
		ASSERT_EQ(1, sum_over(_metadata, groups[i], rank));
	}
	for (int i = 0; i < 2; i++) {
		windows[i] = new_window(_metadata, comm, 8, &own[i]);
		comm->worker->last_window += UINT32_MAX;
	}
	OK(berth_window_put(windows[0], !rank, 0, "first", 6, NULL, PATIENCE));
	BARRIER();
	CHECK(!strcmp(own[0], "first") && !*own[1]);
	for (int i = 0; i < 3; i++)
		berth_comm_close(groups[i]);
	berth_comm_close(first);
}

static struct berth_comm *inherited[2];

static void close_in_child(TESTER, int index)
{
	FAILS(EBADF, "forked child", berth_barrier(inherited[1], NULL, 0));
	berth_comm_close(inherited[0]);
	berth_comm_close(inherited[1]);
}

TEST_JOB(a_forked_child_may_close_the_groups, 2)
{
	inherited[0] = comm;
	inherited[1] = split(_metadata, comm, 0, 0);
	reap(_metadata, spawn(_metadata, close_in_child, 2 + rank));
	ASSERT_EQ(1, sum_over(_metadata, inherited[1], rank));
	berth_comm_close(inherited[1]);
}

TEST_HARNESS_MAIN
