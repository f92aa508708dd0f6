// SPDX-License-Identifier: MIT
/* Seeded randomness, and data that shows where it came from. */
#include <stdlib.h>
#include <string.h>

#include "support.h"

uint64_t next_random(uint64_t *state)
{
	*state = *state * 6364136223846793005U + 1442695040888963407U;
	return (*state ^ *state >> 29) * 0x9e3779b97f4a7c15U >> 16 ^ *state << 32;
}

size_t random_size(uint64_t *state, size_t limit)
{
	size_t ceiling = (size_t)1 << next_random(state) % (65 - __builtin_clzll(limit));

	return next_random(state) % (ceiling < limit ? ceiling : limit);
}

uint64_t test_seed(void)
{
	const char *seed = getenv("BERTH_TEST_SEED");

	return seed ? strtoull(seed, NULL, 10) : 1;
}

static uint64_t word_at(size_t at, uint64_t seed)
{
	uint64_t word = (at + 1) * 0x9e3779b97f4a7c15U + seed * 0xd1b54a32d192ed03U;

	return word ^ word >> 31;
}

void fill_pattern(void *buffer, size_t bytes, uint64_t seed)
{
	for (size_t at = 0; at < bytes; at += 8) {
		uint64_t word = word_at(at, seed);

		if (bytes - at >= 8)
			memcpy((char *)buffer + at, &word, 8);
		else
			memcpy((char *)buffer + at, &word, bytes - at);
	}
}

bool has_pattern(const void *buffer, size_t bytes, uint64_t seed)
{
	for (size_t at = 0; at < bytes; at += 8) {
		uint64_t word = word_at(at, seed), found = word;

		if (bytes - at >= 8)
			memcpy(&found, (const char *)buffer + at, 8);
		else
			memcpy(&found, (const char *)buffer + at, bytes - at);
		if (found != word)
			return false;
	}
	return true;
}
