/* SPDX-License-Identifier: MIT */
/* The parts of "berth bench". */
#ifndef BERTH_TOOL_BENCH_H
#define BERTH_TOOL_BENCH_H

#include "tool.h"

enum bench_kind {
	BENCH_SENDRECV,
	BENCH_ALLREDUCE
};

struct bench {
	enum bench_kind kind;
	enum berth_type type;
	enum berth_reduce_op op;
	size_t min_bytes, max_bytes;
	long factor;
	long iterations; /* 0 chooses by size */
	bool in_window, json;

	struct berth_comm *comm;
	int rank, ranks;
	char *send, *recv;
};

struct measurement {
	size_t bytes, count;
	double microseconds; /* on the slowest rank */
	int64_t wrong; /* on all ranks together */
};

/* bench_measure.c. Returns as the library does. */
int bench_measure(const struct bench *bench, size_t count, struct measurement *result);

#endif
