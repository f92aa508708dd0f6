/* SPDX-License-Identifier: MIT */
/* Ends a benchmark whose call to berth has gone wrong. */
#ifndef BERTH_BENCH_CHECK_H
#define BERTH_BENCH_CHECK_H

#include <stdio.h>
#include <unistd.h>

#include <berth/core.h>

/* A forked rank must not flush its parent's results again. */
static inline void expect(int ret, int expected)
{
	if (ret != expected) {
		fprintf(stderr, "unexpected result %d: %s\n", ret, berth_last_error());
		_exit(1);
	}
}

static inline void check(int ret)
{
	expect(ret, 0);
}

#endif
