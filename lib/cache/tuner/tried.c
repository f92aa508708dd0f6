// SPDX-License-Identifier: MIT
/* The list of the candidates that have been tried on a key; see docs/internals/formats.md. */
#include <endian.h>

#include "../hash.h"
#include "tuner.h"

/* The records are little-endian, and sorted by hash. */
struct record {
	uint64_t hash;
	uint64_t seconds; /* the bits of a double */
};

static uint64_t hash_of(const struct berth_tune_candidate *candidate)
{
	return XXH3_64bits_withSeed(candidate->name, strlen(candidate->name),
				    candidate->attributes);
}

static struct record record_at(const struct buffer *tried, size_t index)
{
	struct record record;

	memcpy(&record, tried->data + index * sizeof(record), sizeof(record));
	return (struct record){ le64toh(record.hash), le64toh(record.seconds) };
}

/* Sets *@index to the position of @hash, or to where it would be inserted. */
static bool search(const struct buffer *tried, uint64_t hash, size_t *index)
{
	size_t count = tried->bytes / sizeof(struct record), low = 0, high = count;

	while (low < high) {
		size_t middle = (low + high) / 2;

		if (record_at(tried, middle).hash < hash)
			low = middle + 1;
		else
			high = middle;
	}
	*index = low;
	return low < count && record_at(tried, low).hash == hash;
}

bool berth_tried_find(const struct buffer *tried, const struct berth_tune_candidate *candidate,
		      double *seconds)
{
	struct record record;
	size_t index;

	if (!search(tried, hash_of(candidate), &index))
		return false;
	record = record_at(tried, index);
	memcpy(seconds, &record.seconds, sizeof(*seconds));
	/* A negative time or a NaN is not a valid record. */
	return *seconds >= 0;
}

int berth_tried_set(struct buffer *tried, const struct berth_tune_candidate *candidate,
		    double seconds)
{
	uint64_t bits, hash = hash_of(candidate);
	struct record record;
	size_t index, at;
	bool found = search(tried, hash, &index);

	memcpy(&bits, &seconds, sizeof(bits));
	record = (struct record){ htole64(hash), htole64(bits) };
	at = index * sizeof(record);
	tried->bytes -= tried->bytes % sizeof(record);
	if (!found) {
		int ret = berth_buffer_add(tried, &record, sizeof(record));

		if (ret)
			return ret;
		memmove(tried->data + at + sizeof(record), tried->data + at,
			tried->bytes - at - sizeof(record));
	}
	memcpy(tried->data + at, &record, sizeof(record));
	return 0;
}
