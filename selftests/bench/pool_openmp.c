// SPDX-License-Identifier: MIT
/* OpenMP's side of pool.h, for gcc with libgomp and clang with libomp. */
#include <omp.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "pool.h"

static size_t chunk;
static bool cyclic;

/*
 * The variant is the items in a chunk of a loop, and "-cyclic" if the threads take
 * every other chunk. The environment says how to wait.
 */
void team_start(const char *variant)
{
	chunk = *variant ? strtoul(variant, NULL, 10) : 1;
	cyclic = strstr(variant, "-cyclic");
	omp_set_num_threads(THREADS);
}

void team_launch(void)
{
#pragma omp parallel
	bench_task(omp_get_thread_num());
}

static void run_chunk(size_t begin, size_t count)
{
	bench_range(begin, count - begin < chunk ? count : begin + chunk);
}

/* It balances a smooth skew, and shares no counter. */
static void loop_cyclically(size_t count)
{
#pragma omp parallel for schedule(static, 1)
	for (size_t begin = 0; begin < count; begin += chunk)
		run_chunk(begin, count);
}

/* Without the order that monotonic keeps, libomp steals. */
static void loop_dynamically(size_t count)
{
#pragma omp parallel for schedule(nonmonotonic : dynamic)
	for (size_t begin = 0; begin < count; begin += chunk)
		run_chunk(begin, count);
}

void team_loop(size_t count)
{
	if (cyclic)
		loop_cyclically(count);
	else
		loop_dynamically(count);
}

void team_meet(long rounds)
{
#pragma omp parallel firstprivate(rounds)
	{
		int index = omp_get_thread_num();

		for (long round = 0; round < rounds; round++) {
			bench_arrive(index, round);
#pragma omp barrier
			bench_leave(index, round);
		}
	}
}
