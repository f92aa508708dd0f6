// SPDX-License-Identifier: MIT
/* Lists of profile results in MegEngine's format; see docs/internals/formats.md. */
#include <inttypes.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>

#include "results.h"

/* Twice the length of the longest text that berth or MegEngine writes. */
#define TEXT_BYTES 128

static pthread_once_t once = PTHREAD_ONCE_INIT;
static locale_t c_locale;

/* Linux's C libraries have the C locale built in, so this cannot fail or allocate. */
static void make_c_locale(void)
{
	c_locale = newlocale(LC_ALL_MASK, "C", (locale_t)0);
}

/* MegEngine writes the decimal mark of whichever locale it runs in. */
static bool read_seconds(const char **text, double *seconds)
{
	size_t length = strspn(*text, "0123456789.,e+-");
	char copy[TEXT_BYTES], *end;

	if (**text < '0' || **text > '9')
		return false;
	for (size_t i = 0; i < length; i++)
		copy[i] = (*text)[i] == ',' ? '.' : (*text)[i];
	copy[length] = '\0';
	pthread_once(&once, make_c_locale);
	*seconds = strtod_l(copy, &end, c_locale);
	*text += length;
	return !*end && isfinite(*seconds);
}

/* MegEngine writes the attribute mask as a signed number. */
static bool read_attributes(const char **text, uint32_t *attributes)
{
	bool negative = **text == '-';
	uint64_t number;

	*text += negative;
	if (!berth_scan_number(text, negative ? (uint64_t)INT32_MAX + 1 : UINT32_MAX, &number))
		return false;
	*attributes = negative ? -number : number;
	return true;
}

static bool read_text(const char *text, size_t bytes, struct result *result)
{
	const char *at = text;

	return bytes && bytes <= TEXT_BYTES && !text[bytes - 1] && *at++ == ':' &&
	       read_attributes(&at, &result->attributes) && *at++ == ';' &&
	       read_seconds(&at, &result->seconds) && *at++ == ';' &&
	       berth_scan_number(&at, UINT64_MAX, &result->workspace_bytes) && *at++ == ':' &&
	       at == text + bytes - 1;
}

/* A plain name has no zero bytes, so it can never be mistaken for a descriptor's lengths. */
static bool read_algorithm(const char *blob, size_t bytes, struct result *result)
{
	struct reader reader = { blob, bytes, 0 };
	uint32_t numbers[4] = { 0 };

	result->is_descriptor = bytes >= sizeof(numbers);
	for (size_t i = 0; result->is_descriptor && i < ARRAY_SIZE(numbers); i++)
		berth_read_number(&reader, &numbers[i]);
	if (result->is_descriptor && (size_t)numbers[2] + numbers[3] == bytes - reader.at) {
		result->handle_type = numbers[0];
		result->algorithm_type = numbers[1];
		result->param_bytes = numbers[2];
	} else {
		result->is_descriptor = false;
		reader.at = 0;
	}
	result->params = blob + reader.at;
	result->name = result->params + result->param_bytes;
	result->name_bytes = bytes - reader.at - result->param_bytes;
	return bytes && result->name_bytes <= BERTH_ALGORITHM_NAME_MAX &&
	       result->param_bytes <= BERTH_ALGORITHM_PARAMS_MAX &&
	       !memchr(result->name, '\0', result->name_bytes);
}

bool berth_results_start(struct result_reader *reader, const void *value, size_t bytes)
{
	reader->reader = (struct reader){ value, bytes, 0 };
	return bytes <= RESULTS_MOST_BYTES && berth_read_number(&reader->reader, &reader->left) &&
	       reader->left;
}

int berth_results_next(struct result_reader *reader, struct result *result)
{
	size_t algorithm_bytes, text_bytes;
	const char *algorithm, *text;

	if (!reader->left)
		return reader->reader.at == reader->reader.bytes ? 0 : -EBADMSG;
	reader->left--;
	*result = (struct result){ 0 };
	if (berth_read_blob(&reader->reader, &algorithm, &algorithm_bytes) &&
	    berth_read_blob(&reader->reader, &text, &text_bytes) &&
	    read_algorithm(algorithm, algorithm_bytes, result) &&
	    read_text(text, text_bytes, result))
		return 1;
	return -EBADMSG;
}

/* Writes six digits, as MegEngine does, if they are exact, and otherwise as many as needed. */
static int write_text(struct buffer *value, const struct result *result)
{
	char seconds[32], text[TEXT_BYTES];
	locale_t old;

	pthread_once(&once, make_c_locale);
	old = uselocale(c_locale);
	for (int digits = 6; digits <= 17; digits++) {
		snprintf(seconds, sizeof(seconds), "%.*g", digits, fabs(result->seconds));
		if (strtod(seconds, NULL) == result->seconds)
			break;
	}
	uselocale(old);
	snprintf(text, sizeof(text), ":%" PRIu32 ";%s;%" PRIu64 ":", result->attributes, seconds,
		 result->workspace_bytes);
	return berth_buffer_add_blob(value, text, strlen(text) + 1);
}

static int write_algorithm(struct buffer *value, const struct result *result)
{
	const uint32_t numbers[] = { 16 + result->param_bytes + result->name_bytes,
				     result->handle_type, result->algorithm_type,
				     result->param_bytes, result->name_bytes };
	int ret = 0;

	if (!result->is_descriptor)
		return berth_buffer_add_blob(value, result->name, result->name_bytes);
	for (size_t i = 0; !ret && i < ARRAY_SIZE(numbers); i++)
		ret = berth_buffer_add_number(value, numbers[i]);
	return ret ?: berth_buffer_add(value, result->params, result->param_bytes)
		   ?: berth_buffer_add(value, result->name, result->name_bytes);
}

int berth_results_write(struct buffer *value, const struct result *results, size_t count)
{
	int ret;

	value->bytes = 0;
	ret = berth_buffer_add_number(value, count);
	for (size_t i = 0; !ret && i < count; i++)
		ret = write_algorithm(value, &results[i]) ?: write_text(value, &results[i]);
	if (!ret && value->bytes > RESULTS_MOST_BYTES)
		return fail(-EFBIG, "these %zu results take %zu bytes, and a key's may take 1 MiB",
			    count, value->bytes);
	return ret;
}
