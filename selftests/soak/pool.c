// SPDX-License-Identifier: MIT
/* The pool's step. Its waits have no tick, so here a lost wake-up is a hang. */
#include "soak.h"

#define POOL_THREADS 3

struct berth_pool *pool;
static struct berth_ticket *ticket;

void open_pool(void)
{
	struct berth_pool_opts opts = { .size = sizeof(opts), .threads = POOL_THREADS };

	opts.flags = below(&own_random, 2) ? BERTH_POOL_SPIN : 0;
	MUST(berth_pool_create(&opts, &pool));
	MUST(berth_ticket_create(pool, &ticket));
}

void close_pool(void)
{
	berth_ticket_close(ticket);
	berth_pool_close(pool);
}

/* It adds, so a range that runs twice shows as one that never ran does. */
static int add_range(void *arg, const struct berth_task *task, size_t begin, size_t end)
{
	for (size_t at = begin; at < end; at++)
		incoming[at] = (char)(incoming[at] + outgoing[at]);
	return 0;
}

static int meet(void *arg, const struct berth_task *task)
{
	atomic_int *arrived = arg;

	for (int turn = 1; turn <= 4; turn++) {
		int ret;

		++*arrived;
		ret = berth_task_barrier(task);
		if (ret)
			return ret;
		if (*arrived < turn * task->count)
			return berth_task_fail(-EILSEQ, "a task left the barrier early");
	}
	return 0;
}

int step_pool(struct job *job)
{
	for (int turn = below(&own_random, 8); turn >= 0; turn--) {
		size_t bytes = random_size(&own_random, 256 * KIB);
		size_t grain = random_size(&own_random, 4 * KIB);
		struct berth_work_opts opts = { .size = sizeof(opts) };
		atomic_int arrived = 0;

		opts.flags = below(&own_random, 2) ? BERTH_WORK_STATIC : 0;
		opts.ticket = below(&own_random, 2) ? ticket : NULL;
		fill_pattern(outgoing, bytes, job->seed + turn);
		memset(incoming, 0, bytes);
		MUST(berth_pool_for(pool, bytes, grain, add_range, NULL, &opts));
		if (opts.ticket)
			MUST(berth_ticket_wait(ticket, timeout));
		expect_pattern("a loop's output", incoming, bytes, job->seed + turn);
		MUST(berth_pool_launch(pool, 0, meet, &arrived, NULL));
		expect_number("count of arrivals", arrived, 4 * POOL_THREADS);
	}
	if (!below(&own_random, 8)) {
		close_pool();
		open_pool();
	}
	return 0;
}
