// SPDX-License-Identifier: MIT
/* A back end of the caller's: here, one that keeps a file for each entry. */
#include "support.h"

static int gets_made, closes, forced_result;
static size_t forced_bytes;

static const char *file_of(const char *category, const void *key, size_t key_bytes)
{
	return in_scratch(text("%s.%.*s", category, (int)key_bytes, (const char *)key));
}

static int get_file(void *context, const char *category, const void *key, size_t key_bytes,
		    void *buffer, size_t capacity, size_t *bytes, int64_t timeout_ns)
{
	struct stat status;
	int fd, ret;

	gets_made++;
	*bytes = forced_bytes;
	if (forced_result || forced_bytes)
		return forced_result;
	fd = open(file_of(category, key, key_bytes), O_RDONLY | O_CLOEXEC);
	if (fd < 0 || fstat(fd, &status))
		return -ENOENT;
	*bytes = status.st_size;
	ret = *bytes > capacity ? -EMSGSIZE : read(fd, buffer, *bytes) == status.st_size ? 0 : -EIO;
	close(fd);
	return ret;
}

static int put_file(void *context, const char *category, const void *key, size_t key_bytes,
		    const void *value, size_t bytes, int64_t timeout_ns)
{
	const char *draft = in_scratch(text("draft.%d", getpid()));

	if (forced_result)
		return forced_result;
	save(context, draft, value, bytes);
	return rename(draft, file_of(category, key, key_bytes)) ? -errno : 0;
}

static int claim_by_folder(void *context, uint64_t token)
{
	if (!mkdir(in_scratch(text("%llx", (unsigned long long)token)), 0700))
		return 0;
	announce(1);
	return -EBUSY;
}

static void release_folder(void *context, uint64_t token)
{
	rmdir(in_scratch(text("%llx", (unsigned long long)token)));
}

static void count_close(void *context)
{
	closes++;
}

static struct berth_cache_backend backend_for(TESTER)
{
	return (struct berth_cache_backend){ .size = sizeof(struct berth_cache_backend),
					     .context = _metadata,
					     .get = get_file,
					     .put = put_file,
					     .claim = claim_by_folder,
					     .release = release_folder,
					     .close = count_close };
}

static struct berth_cache *open_backend(TESTER)
{
	struct berth_cache_backend backend = backend_for(_metadata);
	struct berth_cache *cache;

	OK(try_open(&cache, 0, .backend = &backend));
	return cache;
}

TEST(misses_reach_it_and_hits_do_not)
{
	struct berth_cache *cache = open_backend(_metadata), *source = OPEN(NULL, 0);
	static char large[100 * KIB];
	size_t bytes;

	LACKS(cache, "k");
	save(_metadata, in_scratch("test.k"), "theirs", 6);
	HAS(cache, "k", "theirs");
	HAS(cache, "k", "theirs");
	ASSERT_EQ(2, gets_made);
	OK(put(cache, "k", "ours"));
	CHECK(holds(_metadata, in_scratch("test.k"), "ours", 4));

	fill_pattern(large, sizeof(large), 7);
	save(_metadata, in_scratch("test.large"), large, sizeof(large));
	memset(large, 0, sizeof(large));
	OK(berth_cache_get(cache, "test", "large", 5, large, sizeof(large), &bytes, 0));
	CHECK(bytes == sizeof(large) && has_pattern(large, bytes, 7));

	OK(put(source, "merged", "v"));
	OK(berth_cache_merge(cache, source, NULL, 0));
	CHECK(holds(_metadata, in_scratch("test.merged"), "v", 1));
	FAILS(EOPNOTSUPP, "listed", berth_cache_merge(source, cache, NULL, 0));
	berth_cache_close(source);
	berth_cache_close(cache);
	ASSERT_EQ(1, closes);
}

TEST(its_failures_and_false_answers_are_reported)
{
	struct berth_cache_backend backend = backend_for(_metadata);
	struct berth_cache *cache;

	backend.release = NULL;
	FAILS(EINVAL, "claim and release", try_open(&cache, 0, .backend = &backend));
	backend.put = NULL;
	FAILS(EINVAL, "needs get and", try_open(&cache, 0, .backend = &backend));
	ASSERT_EQ(0, closes);

	cache = open_backend(_metadata);
	forced_result = -ECONNREFUSED;
	FAILS(ECONNREFUSED, "back end's put", put(cache, "k", "v"));
	FAILS(ECONNREFUSED, "back end's get", get(cache, "k"));
	forced_result = 1;
	FAILS(EPROTO, "returned 1", get(cache, "k"));
	forced_result = -EMSGSIZE;
	FAILS(EPROTO, "does not deliver", get(cache, "k"));
	forced_result = 0;
	forced_bytes = MIB;
	FAILS(EPROTO, "does not deliver", get(cache, "k"));
	berth_cache_close(cache);
}

static int run_until_one_waits(void *context, int64_t *ns)
{
	TESTER = context;

	AWAIT(1);
	return 0;
}

static void tune_in_process(TESTER, int index)
{
	const struct berth_tune_candidate candidate = { sizeof(candidate), .name = "a",
							.run = run_until_one_waits,
							.context = _metadata };
	struct berth_tune_winner winner = { .size = sizeof(winner) };
	struct berth_cache *cache = open_backend(_metadata);

	OK(berth_tune(cache, "p", "k", 1, &candidate, 1, &winner, NULL, PATIENCE));
	if (winner.flags & BERTH_TUNE_WAS_MEASURED)
		announce(0);
	berth_cache_close(cache);
}

TEST(its_claims_let_one_process_tune_for_all)
{
	scratch_folder();
	run_processes(_metadata, 4, tune_in_process);
	ASSERT_EQ(1, announced(0));
}

TEST_HARNESS_MAIN
