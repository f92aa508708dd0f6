/* SPDX-License-Identifier: MIT */
/*
 * The little that the pool cases need of a thread pool. Each library implements it
 * for two threads, so all run the same tasks on the same clock. An error ends the
 * program.
 */
#ifndef BERTH_BENCH_POOL_H
#define BERTH_BENCH_POOL_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

#define THREADS 2

/* Those in pool.c, which the libraries call. */
void bench_task(int index);
void bench_range(size_t begin, size_t end);
/* Around barrier @round: the first writes what the second, on the other thread, checks. */
void bench_arrive(int index, long round);
void bench_leave(int index, long round);

/* @variant is a word from pool.sh that tunes the library, or "". */
void team_start(const char *variant);
/* Calls bench_task() for each thread. */
void team_launch(void);
/* Calls bench_range() over [0, @count). */
void team_loop(size_t count);
/* Has the threads meet @rounds times in one launch. */
void team_meet(long rounds);

#ifdef __cplusplus
}
#endif

#endif
