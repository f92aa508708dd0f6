// SPDX-License-Identifier: MIT
/*
 * Timing candidates. They take turns, so that a slow spell of the machine falls on
 * all alike, and each is judged by its median, so that one interruption decides nothing.
 */
#include <math.h>

#include "tuner.h"

/* Quicker candidates run in batches, or the clock and cold caches would be all that is measured. */
#define SAMPLE_NS 50000
#define LARGEST_BATCH 10000

/* One whose best sample is this many times the leader's median is not worth more rounds. */
#define HOPELESS_FACTOR 4
#define LEAST_ROUNDS 3

/* Runs it @runs times, and returns the time of one, or sets its error. */
static double sample(struct trial *trial, unsigned int runs)
{
	int64_t start = berth_now_ns();
	bool self_timed = true;
	double own_ns = 0;

	for (unsigned int i = 0; i < runs && !trial->error; i++) {
		int64_t ns = -1;

		trial->error = trial->candidate.run(trial->candidate.context, &ns);
		self_timed &= ns >= 0;
		own_ns += (double)ns;
	}
	if (trial->error)
		berth_log(BERTH_LOG_WARNING, "candidate %s failed with %d, and is skipped",
			  trial->candidate.name, trial->error);
	if (self_timed)
		trial->batch = 1;
	return (self_timed ? own_ns : (double)(berth_now_ns() - start)) / runs;
}

static void warm_up(struct trial *trial, unsigned int warmups)
{
	double least_ns = INFINITY;

	for (unsigned int i = 0; i < warmups && !trial->error; i++) {
		double ns = sample(trial, 1);

		least_ns = ns < least_ns ? ns : least_ns;
	}
	if (!trial->batch)
		trial->batch = min_size(1 + (size_t)(SAMPLE_NS / (least_ns + 1)), LARGEST_BATCH);
}

/* Samples are kept in order. */
static void take_turn(struct trial *trial)
{
	double ns = sample(trial, trial->batch), *samples = trial->samples;
	unsigned int at = trial->sample_count++;

	for (; at && samples[at - 1] > ns; at--)
		samples[at] = samples[at - 1];
	samples[at] = ns;
}

static double median_ns(const struct trial *trial)
{
	return (trial->samples[(trial->sample_count - 1) / 2] +
		trial->samples[trial->sample_count / 2]) /
	       2;
}

/* A faster one is no leader to a candidate that wins under limits which rule that one out. */
static bool is_hopeless(const struct trial *trial, const struct trial *trials, size_t count)
{
	for (size_t i = 0; i < count && trial->sample_count >= LEAST_ROUNDS; i++)
		if (!trials[i].error &&
		    trials[i].candidate.attributes == trial->candidate.attributes &&
		    trials[i].candidate.workspace_bytes <= trial->candidate.workspace_bytes &&
		    trial->samples[0] > HOPELESS_FACTOR * median_ns(&trials[i]))
			return true;
	return false;
}

int berth_measure(struct trial *trials, size_t count, unsigned int warmups, unsigned int rounds)
{
	double *samples = calloc(count * rounds, sizeof(*samples));
	bool any = false;

	if (!samples)
		return fail_no_memory();
	for (size_t i = 0; i < count; i++) {
		trials[i].samples = samples + i * rounds;
		warm_up(&trials[i], warmups);
	}
	for (unsigned int round = 0; round < rounds; round++) {
		/* Each round starts one further on, so that none is always first. */
		for (size_t i = 0; i < count; i++) {
			struct trial *trial = &trials[(i + round) % count];

			if (!trial->error && !is_hopeless(trial, trials, count))
				take_turn(trial);
		}
	}
	for (size_t i = 0; i < count; i++) {
		if (!trials[i].error)
			trials[i].seconds = median_ns(&trials[i]) / 1e9;
		any |= !trials[i].error;
	}
	free(samples);
	if (any)
		return 0;
	return fail(-ENOEXEC, "all %zu candidates within the limits failed, %s with %d", count,
		    trials->candidate.name, trials->error);
}
