// SPDX-License-Identifier: MIT
/* oneTBB's side of pool.h. It sizes itself by the two CPUs that the driver allows. */
#include <cstdlib>
#include <cstring>

#include <oneapi/tbb/parallel_for.h>

#include "pool.h"

static bool fixed;
static size_t grain;

/* The variant is "static", the grain of a loop, or "" for TBB's own choices. */
void team_start(const char *variant)
{
	fixed = !strcmp(variant, "static");
	grain = strtoul(variant, nullptr, 10);
}

void team_launch(void)
{
	if (fixed)
		tbb::parallel_for(0, THREADS, bench_task, tbb::static_partitioner());
	else
		tbb::parallel_for(0, THREADS, bench_task);
}

void team_loop(size_t count)
{
	using range = tbb::blocked_range<size_t>;
	auto body = [](const range &part) { bench_range(part.begin(), part.end()); };

	if (grain)
		tbb::parallel_for(range(0, count, grain), body, tbb::simple_partitioner());
	else
		tbb::parallel_for(range(0, count), body);
}

/* It has no barrier. */
void team_meet(long /* rounds */)
{
	exit(1);
}
