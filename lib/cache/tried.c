// SPDX-License-Identifier: MIT
/* The list of the candidates that have been tried on a key; see docs/formats.md. */
#include <endian.h>

#include "hash.h"
#include "tuner.h"

/* Little-endian, and in rising order of their marks. */
struct note {
	uint64_t mark;
	uint64_t seconds; /* the bits of a double */
};

static uint64_t mark_of(const struct berth_tune_candidate *candidate)
{
	return XXH3_64bits_withSeed(candidate->name, strlen(candidate->name),
				    candidate->attributes);
}

static struct note note_at(const struct buffer *tried, size_t index)
{
	struct note note;

	memcpy(&note, tried->data + index * sizeof(note), sizeof(note));
	return (struct note){ le64toh(note.mark), le64toh(note.seconds) };
}

/* Sets *@index to where @mark is, or belongs. */
static bool search(const struct buffer *tried, uint64_t mark, size_t *index)
{
	size_t count = tried->bytes / sizeof(struct note), low = 0, high = count;

	while (low < high) {
		size_t middle = (low + high) / 2;

		if (note_at(tried, middle).mark < mark)
			low = middle + 1;
		else
			high = middle;
	}
	*index = low;
	return low < count && note_at(tried, low).mark == mark;
}

bool berth_tried_find(const struct buffer *tried, const struct berth_tune_candidate *candidate,
		      double *seconds)
{
	struct note note;
	size_t index;

	if (!search(tried, mark_of(candidate), &index))
		return false;
	note = note_at(tried, index);
	memcpy(seconds, &note.seconds, sizeof(*seconds));
	/* A time that nothing can take is no record of a trial. */
	return *seconds >= 0;
}

int berth_tried_set(struct buffer *tried, const struct berth_tune_candidate *candidate,
		    double seconds)
{
	uint64_t bits, mark = mark_of(candidate);
	struct note note;
	size_t index, at;
	bool found = search(tried, mark, &index);

	memcpy(&bits, &seconds, sizeof(bits));
	note = (struct note){ htole64(mark), htole64(bits) };
	at = index * sizeof(note);
	tried->bytes -= tried->bytes % sizeof(note);
	if (!found) {
		int ret = berth_buffer_add(tried, &note, sizeof(note));

		if (ret)
			return ret;
		memmove(tried->data + at + sizeof(note), tried->data + at,
			tried->bytes - at - sizeof(note));
	}
	memcpy(tried->data + at, &note, sizeof(note));
	return 0;
}
