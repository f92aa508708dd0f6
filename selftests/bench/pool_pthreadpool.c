// SPDX-License-Identifier: MIT
/* pthreadpool's side of pool.h. */
#include <pthreadpool.h>
#include <stdlib.h>
#include <string.h>

#include "pool.h"

static pthreadpool_t pool;
static uint32_t flags;
static size_t tile;

/* The variant is "sleep", or the items in a tile of a loop. */
void team_start(const char *variant)
{
	flags = strcmp(variant, "sleep") ? 0 : PTHREADPOOL_FLAG_YIELD_WORKERS;
	tile = strtoul(variant, NULL, 10);
	pool = pthreadpool_create(THREADS);
	if (!pool)
		exit(1);
}

static void run_task(void *arg, size_t index)
{
	bench_task((int)index);
}

void team_launch(void)
{
	pthreadpool_parallelize_1d(pool, run_task, NULL, THREADS, flags);
}

static void run_tile(void *arg, size_t begin, size_t count)
{
	bench_range(begin, begin + count);
}

void team_loop(size_t count)
{
	pthreadpool_parallelize_1d_tile_1d(pool, run_tile, NULL, count, tile ? tile : 1, flags);
}

/* It has no barrier. */
void team_meet(long rounds)
{
	exit(1);
}
