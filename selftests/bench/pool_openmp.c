// SPDX-License-Identifier: MIT
/* OpenMP's side of pool.h, for gcc with libgomp and clang with libomp. */
#include <omp.h>
#include <stdlib.h>

#include "pool.h"

static size_t chunk;

/* The variant is the items in a chunk of a loop. The environment says how to wait. */
void team_start(const char *variant)
{
	chunk = *variant ? strtoul(variant, NULL, 10) : 1;
	omp_set_num_threads(THREADS);
}

void team_launch(void)
{
#pragma omp parallel
	bench_task(omp_get_thread_num());
}

/* Without the order that monotonic keeps, libomp steals. */
void team_loop(size_t count)
{
#pragma omp parallel for schedule(nonmonotonic : dynamic)
	for (size_t begin = 0; begin < count; begin += chunk)
		bench_range(begin, count - begin < chunk ? count : begin + chunk);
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
