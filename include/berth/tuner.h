/* SPDX-License-Identifier: MIT */
/*
 * The tuner: finds the fastest of several candidates, once for all processes that share a
 * cache.
 *
 * It is thread-safe. Candidates run on the calling thread, and may use caches, tune other keys
 * and fork.
 */
#ifndef BERTH_TUNER_H
#define BERTH_TUNER_H

#include <berth/profile.h>

#ifdef __cplusplus
extern "C" {
#endif

struct berth_tune_candidate {
	uint32_t size;
	uint32_t flags;
	const char *name; /* identifies it in the cache, so candidates may be reordered */
	/*
	 * Runs the candidate once, to completion, and returns 0. Any other value drops the
	 * candidate. The call is timed, unless it sets *@ns to its own measurement, such as a
	 * GPU's.
	 */
	int (*run)(void *context, int64_t *ns);
	void *context;
	uint64_t workspace_bytes;
	uint32_t attributes;
	uint32_t reserved;
};

/* Use what is stored, and never measure or wait for a tuner. A read-only cache implies it. */
#define BERTH_TUNE_READ_ONLY (1U << 0)
/* A candidate that returns -ECANCELED ends the call with that error, and nothing is stored. */
#define BERTH_TUNE_CANCELLABLE (1U << 1)

struct berth_tune_opts {
	uint32_t size;
	uint32_t flags;
	const struct berth_profile_limits *limits; /* a candidate outside them is never run */
	uint32_t warmups; /* untimed runs of each; default 2, at most 1000 */
	/* timed runs of each, interleaved; the median counts; default 9, at most 1000 */
	uint32_t rounds;
};

/* @flags: this call measured. */
#define BERTH_TUNE_WAS_MEASURED (1U << 0)
/* It measured but could not store the results, so only this handle's table has them. */
#define BERTH_TUNE_WAS_NOT_STORED (1U << 1)

struct berth_tune_winner {
	uint32_t size;
	uint32_t flags;
	size_t index; /* among the candidates */
	double seconds;
};

/*
 * Picks the fastest candidate within the limits. If no result is stored for this key, or some
 * candidate has not been tried on it, the call first measures the candidates and stores the
 * results. A candidate that failed counts as tried.
 *
 * If several callers miss the same key, one measures and the others wait for it, up to the timeout.
 * If it dies, one of them takes over. Storing the results gets the full timeout again, and at least
 * a second. A failure to store them is a fallback of the cache.
 *
 * Gives -ENOENT for a miss when read-only, -ERANGE if no candidate is within the limits, and
 * -ENOEXEC if all of those fail.
 */
BERTH_API int berth_tune(struct berth_cache *cache, const char *category, const void *key,
			 size_t key_bytes, const struct berth_tune_candidate *candidates,
			 size_t count, struct berth_tune_winner *winner,
			 const struct berth_tune_opts *opts, int64_t timeout_ns);

#ifdef __cplusplus
}
#endif

#endif
