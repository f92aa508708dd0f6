/* SPDX-License-Identifier: MIT */
/* What the tuner asks of its stopwatch. */
#ifndef BERTH_CACHE_TUNER_H
#define BERTH_CACHE_TUNER_H

#include <berth/tuner.h>

#include "results.h"

struct trial {
	struct berth_tune_candidate candidate;
	int error; /* what it failed with, or 0 */
	double seconds;

	/* The stopwatch's own. */
	unsigned int batch, sample_count;
	double *samples;
};

/* measure.c: sets each trial's time or error. Gives -ENOEXEC if all have an error. */
int berth_measure(struct trial *trials, size_t count, unsigned int warmups, unsigned int rounds);

#endif
