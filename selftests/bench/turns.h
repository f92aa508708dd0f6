/* SPDX-License-Identifier: MIT */
/*
 * Contestants all stay alive, asleep on a FIFO, and the driver gives each a short
 * turn at a case. A virtual machine's CPUs move between cache domains from one
 * second to the next; turns this close together meet the same conditions.
 *
 * Rank R reads names from FOLDER/R, and rank 0 answers on FOLDER/out.
 */
#ifndef BERTH_BENCH_TURNS_H
#define BERTH_BENCH_TURNS_H

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define TURN_NS 16e6

static FILE *turns_in, *turns_out;

static inline double turns_now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

static inline int turns_compare(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) -
	       (*(const double *)a < *(const double *)b);
}

/* Sorts them. */
static inline double turns_median(double *values, size_t count)
{
	qsort(values, count, sizeof(*values), turns_compare);
	return values[count / 2];
}

/* A negative time is a wrong result. */
static inline void turns_answer(double ns)
{
	if (turns_out && (fprintf(turns_out, "%.1f\n", ns) < 0 || fflush(turns_out)))
		exit(1);
}

/* Answers once, to say that it is ready. */
static inline void turns_open(const char *folder, int rank)
{
	char path[4096];

	snprintf(path, sizeof(path), "%s/%d", folder, rank);
	turns_in = fopen(path, "re");
	snprintf(path, sizeof(path), "%s/out", folder);
	turns_out = rank ? NULL : fopen(path, "we");
	if (!turns_in || (!rank && !turns_out)) {
		perror(path);
		exit(1);
	}
	turns_answer(0);
}

static inline bool turns_next(char *name, int capacity)
{
	return fgets(name, capacity, turns_in) && strcmp(name, "quit\n") != 0;
}

#endif
