// SPDX-License-Identifier: MIT
/*
 * Choosing the stores for data that another core will read.
 *
 * An ordinary store must first take its line back from the reader's cache. That is quick within a
 * cache domain, and between domains so slow that non-temporal stores, which go to memory, halve the
 * time. The topology does not tell which is the case: ranks may be unbound, and a hypervisor hides
 * where its CPUs are and moves them. So a writer now and then times both kinds on its real data.
 */
#include "internal.h"

#define TRIAL_BYTES (16 * KIB)
/* Non-temporal stores also make the reader fetch from memory, so they must win by this much. */
#define MARGIN 1.3
/* It takes two trials in a row to change the choice, since any one may be interrupted. */
#define MAX_VOTES 3

static int64_t time_copy(void (*copy)(void *, const void *, size_t), char *target,
			 const char *source, size_t bytes)
{
	int64_t start = berth_now_ns();

	copy(target, source, bytes);
	full_barrier();
	return berth_now_ns() - start;
}

void berth_sharer_vote(struct sharer *sharer, int64_t cached_ns, int64_t streamed_ns)
{
	if ((double)cached_ns > MARGIN * (double)streamed_ns)
		sharer->votes += sharer->votes < MAX_VOTES;
	else
		sharer->votes -= sharer->votes > 0;
	sharer->streams = 2 * sharer->votes > MAX_VOTES;
}

/* Returns how many bytes it has copied. */
static size_t run_trial(struct sharer *sharer, const struct kernels *kernels, char *target,
			const char *source, size_t bytes)
{
	size_t half = min_size(bytes, TRIAL_BYTES) / 2 & -(size_t)CACHE_LINE;
	int64_t cached_ns = time_copy(kernels->share, target, source, half);

	berth_sharer_vote(sharer, cached_ns,
			  time_copy(kernels->stream, target + half, source + half, half));
	sharer->bytes_since_trial = 0;
	return 2 * half;
}

void berth_share_long(struct sharer *sharer, const struct kernels *kernels, void *target,
		      const void *source, size_t bytes)
{
	size_t done = 0;

	sharer->bytes_since_trial += bytes;
	if (unlikely(sharer->bytes_since_trial >= BYTES_BETWEEN_TRIALS))
		done = run_trial(sharer, kernels, target, source, bytes);
	if (sharer->streams && bytes - done >= MIN_KERNEL_COPY)
		kernels->stream((char *)target + done, (const char *)source + done, bytes - done);
	else
		share_bytes(kernels, (char *)target + done, (const char *)source + done,
			    bytes - done);
}
