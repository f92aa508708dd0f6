// SPDX-License-Identifier: MIT
/* Submitting now and waiting later. */
#include "support.h"

static struct berth_ticket *tickets[16];

static void open_tickets(TESTER, int threads, int count)
{
	OPEN(.threads = threads);
	for (int i = 0; i < count; i++)
		OK(berth_ticket_create(pool, &tickets[i]));
}

static int submit(int ticket, berth_task_fn fn, void *arg)
{
	return berth_pool_launch(pool, 0, fn, arg, WORK_OPTS(.ticket = tickets[ticket]));
}

static int hold(void *arg, const struct berth_task *task)
{
	announce(0);
	REQUIRE(reaches(1, 1));
	return meet_and_note(arg, task);
}

TEST(work_runs_while_its_submitter_goes_on)
{
	for (int threads = 1; threads <= 3; threads += 2) {
		open_tickets(_metadata, threads, 1);
		memset(shared, 0, sizeof(*shared));
		OK(submit(0, hold, NULL));
		CHECK(reaches(0, threads));
		FAILS(ETIMEDOUT, "work to end", berth_ticket_wait(tickets[0], 0));
		FAILS(ETIMEDOUT, "work to end", berth_ticket_wait(tickets[0], BRIEFLY));
		FAILS(EBUSY, "in use", submit(0, hold, NULL));
		interrupt_every(5);
		FAILS(EINTR, "signal", berth_ticket_wait(tickets[0], BERTH_FOREVER));
		interrupt_every(0);

		announce(1);
		OK(berth_ticket_wait(tickets[0], PATIENCE));
		ASSERT_STREQ("berth-pool-0", notes[0].name);
		FAILS(ETIMEDOUT, "to be submitted", berth_ticket_wait(tickets[0], 0));
		berth_ticket_close(tickets[0]);
	}
}

static int append(void *letter, const struct berth_task *task)
{
	if (!task->index)
		strncat(shared->text, letter, 1);
	return 0;
}

TEST(the_queue_keeps_its_order_through_a_resize)
{
	static char letters[] = "abcdefghijklmno";

	open_tickets(_metadata, 2, 16);
	OK(submit(15, hold, NULL));
	for (int i = 0; i < 15; i++) {
		if (i == 8) {
			announce(1);
			OK(berth_pool_resize(pool, 3));
		}
		OK(submit(i, append, &letters[i]));
	}
	for (int i = 15; i >= 0; i--)
		OK(berth_ticket_wait(tickets[i], PATIENCE));
	ASSERT_STREQ(letters, shared->text);
	ASSERT_EQ(3, survey(_metadata, pool));
}

static int fail_with(void *code, const struct berth_task *task)
{
	return task->index == 1 ? berth_task_fail(*(int *)code, "later") : 0;
}

TEST(each_ticket_keeps_its_own_failure)
{
	open_tickets(_metadata, 2, 3);
	OK(submit(0, fail_with, &(int){ -EDOM }));
	OK(submit(1, fail_with, &(int){ -ETIMEDOUT }));
	OK(submit(2, nothing, NULL));
	OK(berth_ticket_wait(tickets[2], PATIENCE));
	FAILS(EBUSY, "in use", submit(0, nothing, NULL));
	FAILS(EIO, "task 1: later", berth_ticket_wait(tickets[1], 0));
	FAILS(EDOM, "task 1: later", berth_ticket_wait(tickets[0], 0));
}

static int count_items(void *sum, const struct berth_task *task, size_t begin, size_t end)
{
	__atomic_fetch_add((size_t *)sum, end - begin, __ATOMIC_RELAXED);
	return 0;
}

#define STEPS 500

/* As with a GPU stream: a thread of the runtime submits, and another may already be waiting. */
static void play_a_part(TESTER, int index)
{
	static size_t sums[3];
	int stream = index / 2;

	for (int step = 0; step < STEPS && index < 6; step++) {
		if (index % 2) {
			OK(berth_ticket_wait(tickets[stream], PATIENCE));
			ASSERT_EQ(100 * (step + 1), sums[stream]);
			announce(stream);
		} else {
			CHECK(reaches(stream, step));
			OK(berth_pool_for(pool, 100, 0, count_items, &sums[stream],
					  WORK_OPTS(.ticket = tickets[stream])));
		}
	}
	for (int step = 0; index == 6 && announced(0) < STEPS; step++) {
		OK(berth_pool_resize(pool, 1 + step % 4));
		ASSERT_EQ(1 + step % 4, survey(_metadata, pool));
	}
}

TEST(callbacks_submit_and_wait_beside_launches_and_resizes)
{
	open_tickets(_metadata, 3, 3);
	run_threads(_metadata, 7, play_a_part);
}

static int submit_from_task(void *arg, const struct berth_task *task)
{
	struct berth_ticket *another;

	REQUIRE(!submit(0, append, "b"));
	REQUIRE(berth_ticket_wait(tickets[0], 0) == -ETIMEDOUT);
	REQUIRE(berth_ticket_wait(tickets[0], BERTH_FOREVER) == -EDEADLK);
	REQUIRE(berth_ticket_create(pool, &another) == -EDEADLK);
	return append("a", task);
}

TEST(a_task_may_submit_but_not_wait)
{
	open_tickets(_metadata, 2, 1);
	OK(berth_pool_launch(pool, 1, submit_from_task, NULL, NULL));
	/* Closing waits. */
	berth_ticket_close(tickets[0]);
	ASSERT_STREQ("ab", shared->text);
}

static void use_inherited(TESTER, int index)
{
	FAILS(EBADF, "parent's", submit(0, nothing, NULL));
	FAILS(EBADF, "parent's", berth_ticket_wait(tickets[0], 0));
	berth_ticket_close(tickets[0]);
	OK(berth_ticket_create(pool, &tickets[0]));
	OK(submit(0, append, "c"));
	OK(berth_ticket_wait(tickets[0], PATIENCE));
}

TEST(a_forked_child_has_none_of_its_parents_queue)
{
	NEEDS(threads_after_fork);
	open_tickets(_metadata, 2, 2);
	OK(submit(0, hold, NULL));
	OK(submit(1, append, "p"));
	CHECK(reaches(0, 2));
	reap(_metadata, spawn(_metadata, use_inherited, 0));
	announce(1);
	OK(berth_ticket_wait(tickets[1], PATIENCE));
	ASSERT_STREQ("cp", shared->text);
}

TEST(bad_tickets_are_named)
{
	open_tickets(_metadata, 1, 1);
	FAILS(EINVAL, "another pool",
	      berth_pool_launch(NULL, 0, nothing, NULL, WORK_OPTS(.ticket = tickets[0])));
	FAILS(EINVAL, "NULL", berth_ticket_create(pool, NULL));
	FAILS(EINVAL, "NULL", berth_ticket_wait(NULL, 0));
	berth_ticket_close(NULL);
}

TEST_HARNESS_MAIN
