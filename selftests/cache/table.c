// SPDX-License-Identifier: MIT
/* The table in memory: its bound, what it drops, and what a hit costs. */
#include <linux/seccomp.h>
#include <sys/syscall.h>

#include "support.h"

#undef ARRAY_SIZE
#undef __printf
#include "lib/cache/internal.h"

static struct berth_cache *cache;

TEST(memory_is_bounded_and_entries_in_use_stay)
{
	static char large[SMALL_TABLE / 32];

	OK(try_open(&cache, 0, .memory_bytes = SMALL_TABLE));
	fill(_metadata, cache, 0, 20);
	for (int i = 20; i < 5000; i += 10) {
		ASSERT_EQ(20, count_found(_metadata, cache, 20));
		fill(_metadata, cache, i, i + 10);
		CHECK(info_of(cache).table_bytes <= SMALL_TABLE);
	}
	CHECK_TEXT(info_of(cache).fallbacks, "filled its memory_bytes of 65536");
	CHECK(info_of(cache).table_entries + info_of(cache).evictions == 5000);
	CHECK(info_of(cache).table_entries == (uint64_t)count_found(_metadata, cache, 5000));

	OK(berth_cache_put(cache, "c", "k", 1, large, sizeof(large) - 2, 0));
	FAILS(EFBIG, "memory_bytes",
	      berth_cache_put(cache, "c", "k", 1, large, sizeof(large) - 1, 0));
	berth_cache_close(cache);
}

TEST(overwriting_one_entry_drops_no_other)
{
	OK(try_open(&cache, 0, .memory_bytes = SMALL_TABLE));
	fill(_metadata, cache, 0, 200);
	for (int i = 0; i < 5000; i++)
		OK(put(cache, "busy", value_of(i)));
	ASSERT_EQ(200, count_found(_metadata, cache, 200));
	CHECK(!info_of(cache).evictions && !*info_of(cache).fallbacks);
	berth_cache_close(cache);
}

TEST(strict_cache_refuses_rather_than_drops)
{
	int count = 0;

	OK(try_open(&cache, 0, .memory_bytes = SMALL_TABLE, .flags = BERTH_CACHE_STRICT));
	while (count < 5000 && !put(cache, text("key %d", count), value_of(count)))
		count++;
	FAILS(ENOSPC, "strict", put(cache, text("key %d", count), value_of(count)));
	CHECK(count > 200 && count == count_found(_metadata, cache, 5000));
	berth_cache_close(cache);
}

#define KEYS 700

static int doom_one_in_five(void *versions, const struct berth_cache_entry *entry)
{
	int key;

	memcpy(&key, entry->key, sizeof(key));
	if (key % 5)
		return 0;
	((uint64_t *)versions)[key] = 0;
	return 1;
}

TEST(random_use_gives_the_last_value_or_a_miss)
{
	static uint64_t versions[KEYS], sizes[KEYS];
	uint64_t state = test_seed(), hits = 0;
	char value[2000];
	size_t bytes;

	OK(try_open(&cache, 0, .memory_bytes = SMALL_TABLE + 12345));
	for (uint64_t step = 1; step < 40000; step++) {
		int key = (int)random_size(&state, KEYS);

		if (step % 5000 == 0)
			OK(berth_cache_prune(cache, NULL, doom_one_in_five, versions, 0));
		if (next_random(&state) % 2) {
			sizes[key] = random_size(&state, sizeof(value));
			fill_pattern(value, sizes[key], versions[key] = step);
			OK(berth_cache_put(cache, "c", &key, sizeof(key), value, sizes[key], 0));
		}
		if (berth_cache_get(cache, "c", &key, sizeof(key), value, sizeof(value), &bytes,
				    0)) {
			CHECK(versions[key] != step);
			continue;
		}
		CHECK(versions[key] && bytes == sizes[key] &&
		      has_pattern(value, bytes, versions[key]));
		hits++;
	}
	CHECK(hits > 20000 && info_of(cache).evictions);
	CHECK(info_of(cache).table_entries == (uint64_t)count_entries(_metadata, cache));
	berth_cache_close(cache);
}

#define RACED_KEYS 8

/* Every byte of a value is its version, from which its length follows too. */
static size_t length_of(unsigned char version)
{
	return 1000 + 4 * version;
}

static void write_or_read(TESTER, int index)
{
	unsigned char value[2048];
	size_t bytes;

	for (int i = 0; !index && i < (SANITIZED ? 30000 : 600000); i++) {
		int key = i % RACED_KEYS;

		memset(value, i % 251, sizeof(value));
		OK(berth_cache_put(cache, text("c%d", key), &key, 4, value, length_of(*value), 0));
		if (i == RACED_KEYS)
			announce(0);
	}
	if (!index)
		announce(1);
	AWAIT(0);
	for (int key = 0; index && !announced(1); key = (key + 1) % RACED_KEYS) {
		const char category[] = { 'c', (char)('0' + key), '\0' };

		OK(berth_cache_get(cache, category, &key, 4, value, sizeof(value), &bytes, 0));
		CHECK(bytes == length_of(*value) && !memcmp(value, value + 1, bytes - 1));
	}
}

/* More readers than CPUs, so that some are put to sleep halfway through a value. */
TEST(readers_never_see_a_torn_or_freed_value)
{
	OK(try_open(&cache, 0, .memory_bytes = SMALL_TABLE));
	run_threads(_metadata, 4, write_or_read);
	berth_cache_close(cache);
}

static void grow_or_read(TESTER, int index)
{
	if (!index) {
		fill(_metadata, cache, 50, 20000);
		announce(0);
	}
	while (!announced(0))
		ASSERT_EQ(50, count_found(_metadata, cache, 50));
}

TEST(readers_lose_nothing_while_the_index_grows)
{
	cache = OPEN(NULL, 0);
	fill(_metadata, cache, 0, 50);
	run_threads(_metadata, 3, grow_or_read);
	berth_cache_close(cache);
}

#if SANITIZED
TEST(hit_takes_no_lock_memory_or_system_call)
{
	SKIP(return, "the sanitizers have their own allocator and system calls");
}
#else
static volatile int allocations;

void *__libc_malloc(size_t bytes);
void *__libc_calloc(size_t count, size_t bytes);
void *__libc_realloc(void *old, size_t bytes);

void *malloc(size_t bytes)
{
	allocations++;
	return __libc_malloc(bytes);
}

void *calloc(size_t count, size_t bytes)
{
	allocations++;
	return __libc_calloc(count, bytes);
}

void *realloc(void *old, size_t bytes)
{
	allocations++;
	return __libc_realloc(old, bytes);
}

static int run_quickly(void *context, int64_t *ns)
{
	*ns = 1234;
	return 0;
}

static int hit_in_each_way(void)
{
	const struct berth_tune_candidate candidate = { sizeof(candidate), .name = "a",
							.run = run_quickly };
	struct berth_tune_winner winner = { .size = sizeof(winner) };
	struct berth_profile_result result = { .size = sizeof(result) };
	struct berth_tune_opts read_only = { sizeof(read_only), .flags = BERTH_TUNE_READ_ONLY };
	size_t count;

	return get(cache, "key 1")
		       ?: berth_tune(cache, "given", "k", 1, &candidate, 1, &winner, &read_only, PATIENCE)
		       ?: berth_tune(cache, "p", "k", 1, &candidate, 1, &winner, NULL, PATIENCE)
		       ?: berth_profile_pick(cache, "p", "k", 1, NULL, &result, 0)
		       ?: berth_profile_get(cache, "p", "k", 1, &result, 1, &count, 0);
}

/* With both locks taken, waiting for one is a system call, and any of those is fatal. */
static void hit_in_a_cage(TESTER, int index)
{
	int before;

	pthread_mutex_lock(&cache->lock);
	pthread_mutex_lock(&cache->table.lock);
	if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT))
		_exit(KSFT_SKIP);
	before = allocations;
	syscall(SYS_exit, hit_in_each_way() || allocations != before);
}

TEST(hit_takes_no_lock_memory_or_system_call)
{
	const struct berth_profile_result given[] = {
		{ sizeof(*given), .name = "gone", .seconds = 1, .workspace_bytes = 1 },
		{ sizeof(*given), .name = "a", .seconds = 2 },
	};
	int status, before;

	make_file(_metadata, DB, 2);
	cache = OPEN(DB, 0);
	OK(berth_profile_put(cache, "given", "k", 1, given, 2, PATIENCE));
	before = allocations;
	OK(hit_in_each_way());
	CHECK(allocations > before);
	status = wait_status(spawn(_metadata, hit_in_a_cage, 0));
	berth_cache_close(cache);
	if (WIFEXITED(status) && WEXITSTATUS(status) == KSFT_SKIP)
		SKIP(return, "this process cannot enter seccomp's strict mode");
	ASSERT_EQ(0, status);
}
#endif

TEST_HARNESS_MAIN
