// SPDX-License-Identifier: MIT
/* berth's side of pool.h: the default pool, with no options in any case. */
#include <stdlib.h>

#include <berth.h>

#include "check.h"
#include "pool.h"

/* The driver allows two cores. */
void team_start(const char *variant)
{
	check(berth_pool_threads(NULL) != THREADS);
}

static int run_task(void *arg, const struct berth_task *task)
{
	bench_task(task->index);
	return 0;
}

void team_launch(void)
{
	check(berth_pool_launch(NULL, THREADS, run_task, NULL, NULL));
}

static int run_range(void *arg, const struct berth_task *task, size_t begin, size_t end)
{
	bench_range(begin, end);
	return 0;
}

void team_loop(size_t count)
{
	check(berth_pool_for(NULL, count, 0, run_range, NULL, NULL));
}

static int meet(void *arg, const struct berth_task *task)
{
	for (long round = 0, rounds = *(long *)arg; round < rounds; round++) {
		bench_arrive(task->index, round);
		check(berth_task_barrier(task));
		bench_leave(task->index, round);
	}
	return 0;
}

void team_meet(long rounds)
{
	check(berth_pool_launch(NULL, THREADS, meet, &rounds, NULL));
}
