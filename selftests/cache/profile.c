// SPDX-License-Identifier: MIT
/* Profile results: their bytes, their pruning, and picking among them. */
#include <locale.h>
#include <math.h>
#include <spawn.h>

#include "support.h"

#define RESULT(algorithm, time, workspace, bits)                                     \
	((struct berth_profile_result){ .size = sizeof(struct berth_profile_result), \
					.name = algorithm,                           \
					.seconds = (time),                           \
					.workspace_bytes = (workspace),              \
					.attributes = (bits) })
#define PUT(...)                                                    \
	put_results((struct berth_profile_result[]){ __VA_ARGS__ }, \
		    sizeof((struct berth_profile_result[]){ __VA_ARGS__ }) / sizeof(*results))
#define PICK(...)                                                                              \
	berth_profile_pick(cache, "profile:x", "k", 1,                                         \
			   &(struct berth_profile_limits){                                     \
				   .size = sizeof(struct berth_profile_limits), __VA_ARGS__ }, \
			   results, 0)

static struct berth_cache *cache;
static struct berth_profile_result results[64] = { { .size = sizeof(*results) } };
static size_t count;

static int put_results(const struct berth_profile_result *given, size_t how_many)
{
	return berth_profile_put(cache, "profile:x", "k", 1, given, how_many, 0);
}

static int get_results(void)
{
	return berth_profile_get(cache, "profile:x", "k", 1, results, ARRAY_SIZE(results), &count,
				 0);
}

static const char *stored_names(TESTER)
{
	const char *names = "";

	OK(get_results());
	for (size_t i = 0; i < count; i++)
		names = text("%s%s", names, results[i].name);
	return names;
}

static bool is_stored_as(const char *expected, size_t expected_bytes)
{
	size_t bytes;

	return !berth_cache_get(cache, "profile:x", "k", 1, gotten, sizeof(gotten), &bytes, 0) &&
	       bytes == expected_bytes && !memcmp(gotten, expected, bytes);
}

/* Each ends in its text's NUL. */
static const char by_name[] = "\1\0\0\0\4\0\0\0GEMM\x11\0\0\0:1;0.00125;4096:";
static const char by_descriptor[] = "\1\0\0\0\x17\0\0\0\6\0\0\0\2\0\0\0\3\0\0\0\4\0\0\0"
				    "\7\0\x08GEMM\x0e\0\0\0:9;2.5e-05;0:";

TEST(both_algorithm_encodings_are_read_and_written)
{
	cache = OPEN(NULL, 0);
	OK(berth_profile_decode(by_name, sizeof(by_name), results, 1, &count));
	CHECK(count == 1 && !strcmp(results->name, "GEMM") && !results->flags);
	CHECK(results->attributes == 1 && results->seconds == 0.00125);
	CHECK(results->workspace_bytes == 4096);
	OK(put_results(results, 1));
	CHECK(is_stored_as(by_name, sizeof(by_name)));
	berth_cache_close(cache);

	cache = OPEN(NULL, 0);
	OK(berth_profile_decode(by_descriptor, sizeof(by_descriptor), results, 1, &count));
	CHECK(results->flags == BERTH_PROFILE_RESULT_DESCRIPTOR && !strcmp(results->name, "GEMM"));
	CHECK(results->handle_type == 6 && results->algorithm_type == 2);
	CHECK(results->param_bytes == 3 && !memcmp(results->params, "\7\0\x08", 3));
	CHECK(results->attributes == 9 && results->seconds == 2.5e-5);
	OK(put_results(results, 1));
	CHECK(is_stored_as(by_descriptor, sizeof(by_descriptor)));

	/* Other parameters make it another algorithm. */
	results->params[0]++;
	results->attributes = 0;
	OK(put_results(results, 1));
	CHECK(!strcmp("GEMMGEMM", stored_names(_metadata)));
	berth_cache_close(cache);
}

/* Unaligned, and at the very end of its allocation, where ASan sees any overrun. */
static int decode_exactly(const void *value, size_t bytes)
{
	char *copy = malloc(bytes + 1);
	int ret = copy ? berth_profile_decode(memcpy(copy + 1, value, bytes), bytes, results, 1,
					      &count)
		       : -ENOMEM;

	free(copy);
	return ret;
}

static int decode_text(const char *line, bool with_nul)
{
	char value[256] = "\1\0\0\0\1\0\0\0a";

	value[9] = (char)(strlen(line) + with_nul);
	snprintf(value + 13, sizeof(value) - 13, "%s", line);
	return decode_exactly(value, 13 + strlen(line) + with_nul);
}

TEST(what_megengine_may_write_is_read_and_nonsense_is_not)
{
	static const char *const nonsense[] = {
		":1;nan;0:",   ":1;inf;0:",	   ":1;-1;0:",
		":1;1e999;0:", ":1;0.5;-1:",	   ":1;0.5;18446744073709551616:",
		":1;0.5;0",    ":4294967296;1;0:", ":1;0.5;0:x",
		":1;;0:",      ":1;1.2.3;0:",	   "",
	};

	OK(decode_text(":-2147483647;0,5;18446744073709551615:", true));
	CHECK(results->attributes == 0x80000001 && results->seconds == 0.5);
	CHECK(results->workspace_bytes == UINT64_MAX);
	FAILS(EBADMSG, "not a list", decode_text(":1;0.5;0:", false));
	for (size_t i = 0; i < ARRAY_SIZE(nonsense); i++)
		FAILS(EBADMSG, "not a list", decode_text(nonsense[i], true));
	FAILS(EBADMSG, "", decode_exactly("\0\0\0\0", 4));
	FAILS(EBADMSG, "", decode_exactly("\xff\xff\xff\xff\xff\xff\xff\xff", 8));
}

TEST(cut_or_garbled_value_is_never_overrun)
{
	char value[sizeof(by_descriptor) + 1] = "";
	uint64_t state = test_seed();

	for (size_t bytes = 0; bytes <= sizeof(value); bytes++)
		FAILS(bytes == sizeof(by_descriptor) ? 0 : EBADMSG, "",
		      decode_exactly(memcpy(value, by_descriptor, sizeof(by_descriptor)), bytes));
	for (int i = 0; i < 20000; i++) {
		int ret;

		memcpy(value, by_descriptor, sizeof(by_descriptor));
		value[next_random(&state) % sizeof(by_descriptor)] = (char)random_size(&state, 256);
		ret = decode_exactly(value, sizeof(by_descriptor));
		CHECK(ret == -EBADMSG || (!ret && results->seconds >= 0));
	}
}

TEST(value_that_is_not_results_is_a_miss_and_is_replaced)
{
	for (int strict = 0; strict < 2; strict++) {
		cache = OPEN(NULL, strict ? BERTH_CACHE_STRICT : 0);
		OK(berth_cache_put(cache, "profile:x", "k", 1, by_name, sizeof(by_name) - 1, 0));
		FAILS(strict ? EUCLEAN : ENOENT, "not a list", get_results());
		FAILS(strict ? EUCLEAN : ENOENT, "not a list", PICK(0));
		FAILS(strict ? EUCLEAN : 0, "", PUT(RESULT("a", 1, 0, 0)));
		CHECK(strict || (!PICK(0) && strstr(info_of(cache).fallbacks, "it is replaced")));
		berth_cache_close(cache);
	}
}

TEST(put_sorts_prunes_and_merges)
{
	struct berth_profile_result given[] = { RESULT("c", 3, 10, 1), RESULT("b", 2, 10, 2),
						RESULT("e", 1, 11, 1), RESULT("d", 4, 9, 1),
						RESULT("a", 1, 10, 1) };
	struct berth_profile_result before[ARRAY_SIZE(given)];

	cache = OPEN(DB, 0);
	memcpy(before, given, sizeof(given));
	OK(put_results(given, ARRAY_SIZE(given)));
	/* "a" dominates "c", though "b" lies between them. */
	CHECK(!strcmp("abd", stored_names(_metadata)));
	CHECK(!memcmp((char *)before, (char *)given, sizeof(given)));
	OK(PUT(RESULT("f", 0.5, 99, 1), RESULT("b", 5, 10, 2)));
	CHECK(!strcmp("fadb", stored_names(_metadata)));
	FAILS(EMSGSIZE, "4 results",
	      berth_profile_get(cache, "profile:x", "k", 1, results, 3, &count, 0));
	CHECK(count == 4);
	berth_cache_close(cache);
}

TEST(results_that_could_not_be_read_back_are_refused)
{
	static struct berth_profile_result many[4000];

	cache = OPEN(NULL, 0);
	OK(PUT(RESULT("a", 1.0 / 3, UINT64_MAX, UINT32_MAX)));
	FAILS(EINVAL, "no results", put_results(results, 0));
	FAILS(EINVAL, "nan seconds", PUT(RESULT("b", 1, 0, 0), RESULT("c", NAN, 0, 0)));
	FAILS(EINVAL, "-1 seconds", PUT(RESULT("b", -1, 0, 0)));
	FAILS(EINVAL, "needs a name", PUT(RESULT("", 1, 0, 0)));
	for (size_t i = 0; i < ARRAY_SIZE(many); i++) {
		many[i] = RESULT("", 1, 0, i);
		snprintf(many[i].name, sizeof(many->name), "%0255zu", i);
	}
	FAILS(EFBIG, "1 MiB", put_results(many, ARRAY_SIZE(many)));
	many->handle_type = 1;
	FAILS(EINVAL, "BERTH_PROFILE_RESULT_DESCRIPTOR", put_results(many, 1));

	CHECK(!strcmp("a", stored_names(_metadata)));
	CHECK(results->seconds == 1.0 / 3 && results->attributes == UINT32_MAX);
	/* More than fits on the stack. */
	OK(put_results(many + 1, 60));
	CHECK(!get_results() && count == 61);
	berth_cache_close(cache);
}

TEST(pick_agrees_with_a_search_of_everything_ever_put)
{
	uint64_t state = test_seed();

	for (int round = 0; round < 40; round++) {
		struct berth_profile_result all[30];

		cache = OPEN(NULL, 0);
		for (size_t i = 0; i < ARRAY_SIZE(all); i++) {
			uint64_t random = next_random(&state);

			all[i] = RESULT("", (double)(random % 20), random >> 8 & 7,
					random >> 16 & 7);
			snprintf(all[i].name, sizeof(all->name), "%zu", i);
		}
		for (size_t i = 0; i < ARRAY_SIZE(all); i += 10)
			OK(put_results(all + i, 10));
		for (uint32_t bits = 0; bits < 512; bits++) {
			uint32_t required = bits & 7, forbidden = bits >> 3 & 7, most = bits >> 6;
			double best = INFINITY;

			for (size_t i = 0; i < ARRAY_SIZE(all); i++)
				if ((all[i].attributes & (required | forbidden)) == required &&
				    all[i].workspace_bytes <= most)
					best = fmin(best, all[i].seconds);
			FAILS(required & forbidden ? EINVAL
			      : isinf(best)	   ? ENOENT
						   : 0,
			      "", PICK(BERTH_PROFILE_LIMITS_WORKSPACE, required, forbidden, most));
			CHECK(required & forbidden || isinf(best) ||
			      (results->seconds == best && results->workspace_bytes <= most &&
			       (results->attributes & (required | forbidden)) == required));
		}
		berth_cache_close(cache);
	}
}

TEST(pick_looks_in_the_file_when_nothing_in_the_table_suits)
{
	struct berth_cache *other = OPEN(DB, 0);

	cache = OPEN(DB, 0);
	OK(PUT(RESULT("large", 1, 100, 0)));
	FAILS(EINVAL, "BERTH_PROFILE_LIMITS_WORKSPACE", PICK(.workspace_bytes = 1));
	FAILS(ENOENT, "can be used", PICK(BERTH_PROFILE_LIMITS_WORKSPACE));
	OK(berth_profile_put(other, "profile:x", "k", 1, &RESULT("small", 2, 0, 0), 1, 0));
	OK(PICK(BERTH_PROFILE_LIMITS_WORKSPACE));
	ASSERT_STREQ("small", results->name);
	OK(PICK(0));
	ASSERT_STREQ("large", results->name);
	berth_cache_close(other);
	berth_cache_close(cache);
}

/* Just the decimal mark, since a whole locale takes seconds to compile. */
static bool use_decimal_comma(TESTER)
{
	char *argv[] = { "localedef",
			 "--quiet",
			 "-c",
			 "-i",
			 (char *)in_scratch("source"),
			 (char *)in_scratch("comma"),
			 NULL };
	pid_t pid;

	CHECK(write_file(scratch_folder(), "source",
			 "LC_NUMERIC\ndecimal_point \",\"\nthousands_sep \".\"\ngrouping 3\n"
			 "END LC_NUMERIC\n"));
	if (posix_spawnp(&pid, *argv, NULL, NULL, argv, environ))
		return false;
	wait_status(pid);
	setenv("LOCPATH", scratch_folder(), 1);
	return setlocale(LC_NUMERIC, "comma");
}

static void store_with_a_comma(TESTER, int index)
{
	if (!use_decimal_comma(_metadata))
		_exit(KSFT_SKIP);
	cache = OPEN(NULL, 0);
	OK(PUT(RESULT("GEMM", 0.00125, 4096, 1)));
	CHECK(is_stored_as(by_name, sizeof(by_name)));
	CHECK(!get_results() && results->seconds == 0.00125);
	ASSERT_STREQ("0,5", text("%g", 0.5));
	/* Without a look for leaks: glibc never frees LOCPATH. */
	_exit(0);
}

TEST(locale_does_not_change_what_is_stored)
{
	int status;

	scratch_folder();
	status = wait_status(spawn(_metadata, store_with_a_comma, 0));
	if (WIFEXITED(status) && WEXITSTATUS(status) == KSFT_SKIP)
		SKIP(return, "localedef cannot make a locale; install locales");
	ASSERT_EQ(0, status);
}

TEST_HARNESS_MAIN
