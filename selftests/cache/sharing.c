// SPDX-License-Identifier: MIT
/* One file and many processes, some of which are killed or fork. */
#include "lib/core/internal.h"
#include "support.h"

#define WRITERS 16
#define PUTS_EACH_LIFE 40

static struct berth_cache *cache;

static const char *key_of(int writer, uint64_t number)
{
	return text("%d.%d", writer, (int)number);
}

/* Each counts the puts that have returned, and its successor carries on from there. */
static void write_until_killed(TESTER, int index)
{
	uint64_t *done = &shared->values[index];

	cache = OPEN(DB, 0);
	for (int i = 0; i < PUTS_EACH_LIFE; i++) {
		OK(put(cache, key_of(index, *done), value_of((int)*done + index)));
		__atomic_fetch_add(done, 1, __ATOMIC_SEQ_CST);
		announce(0);
	}
	berth_cache_close(cache);
	for (;;)
		pause();
}

TEST(puts_survive_16_writers_killed_at_random)
{
	const int kills = SANITIZED ? 60 : 200;
	uint64_t state = test_seed();
	pid_t pids[WRITERS];

	/* In memory if it can be, since each put is synced. */
	mount_scratch("16m");
	for (int i = 0; i < WRITERS; i++)
		pids[i] = spawn(_metadata, write_until_killed, i);
	for (int i = 0; i < kills; i++) {
		int victim = (int)(next_random(&state) % WRITERS), before = announced(0);

		kill_and_reap(_metadata, pids[victim]);
		pids[victim] = spawn(_metadata, write_until_killed, victim);
		/* The first kills fall on the making of the file. */
		if (i > WRITERS / 2)
			EVENTUALLY(announced(0) > before);
		usleep(next_random(&state) % 1000);
	}
	for (int i = 0; i < WRITERS; i++)
		kill_and_reap(_metadata, pids[i]);

	cache = OPEN(DB, BERTH_CACHE_STRICT);
	for (int i = 0; i < WRITERS; i++)
		for (uint64_t number = 0; number < shared->values[i]; number++)
			HAS(cache, key_of(i, number), value_of((int)number + i));
	CHECK(count_entries(_metadata, cache) >= announced(0) && announced(0) >= kills / 2);
	CHECK(!exists(in_scratch("cache.db.damaged-1")));
	berth_cache_close(cache);
	unmount_scratch();
}

/* Each finds the shared entry whole, whoever wrote it last. */
static void write_and_read(TESTER, int index)
{
	cache = OPEN(DB, BERTH_CACHE_STRICT);
	fill(_metadata, cache, 2 * index, 2 * index + 2);
	OK(put(cache, "shared", value_of(index)));
	OK(berth_cache_refresh(cache));
	OK(get(cache, "shared"));
	CHECK(!strcmp(gotten, value_of((int)strtol(gotten + strlen("value"), NULL, 10))));
	berth_cache_close(cache);
}

/* As 4 hosts of 8 would: nothing but the folder is in common. */
TEST(writers_that_start_together_lose_nothing)
{
	scratch_folder();
	run_processes(_metadata, 32, write_and_read);
	cache = OPEN(DB, 0);
	ASSERT_EQ(64, count_found(_metadata, cache, 64));
	berth_cache_close(cache);
}

#define COPYING_WRITERS 4

/* Closing any fd of a file drops the POSIX locks that the process holds on it. */
static void *open_and_close_the_file(void *is_done)
{
	while (!__atomic_load_n((bool *)is_done, __ATOMIC_SEQ_CST)) {
		int fd = open(DB, O_RDONLY | O_CLOEXEC);

		if (fd >= 0)
			close(fd);
		usleep(50);
	}
	return NULL;
}

static void write_while_copying(TESTER, int index)
{
	static bool is_done;
	pthread_t thread;

	cache = OPEN(DB, 0);
	CHECK(!pthread_create(&thread, NULL, open_and_close_the_file, &is_done));
	fill(_metadata, cache, 20 * index, 20 * index + 20);
	__atomic_store_n(&is_done, true, __ATOMIC_SEQ_CST);
	pthread_join(thread, NULL);
	berth_cache_close(cache);
}

TEST(writers_that_also_open_the_file_themselves_lose_nothing)
{
	make_file(_metadata, DB, 1);
	run_processes(_metadata, COPYING_WRITERS, write_while_copying);
	cache = OPEN(DB, BERTH_CACHE_STRICT);
	ASSERT_EQ(20 * COPYING_WRITERS, count_found(_metadata, cache, 20 * COPYING_WRITERS));
	CHECK(!exists(in_scratch("cache.db.damaged-1")));
	berth_cache_close(cache);
}

#define TURNS 10

static int hold_the_lock(void *context, const struct berth_cache_entry *entry)
{
	sleep_ms(5);
	return 0;
}

/* Index 0 reads, and the others write. Each goes on without a pause until all have had TURNS. */
static void take_turns(TESTER, int index)
{
	cache = OPEN(DB, 0);
	announce(0);
	EVENTUALLY(announced(0) == 9);
	for (int turn = 1; announced(1) < 9; turn++) {
		if (index) {
			OK(berth_cache_prune(cache, NULL, hold_the_lock, NULL, PATIENCE));
			announce(2);
		} else {
			LACKS(cache, "k");
		}
		if (turn == TURNS)
			announce(1);
		CHECK(announced(2) < 4 * 8 * TURNS);
	}
	berth_cache_close(cache);
}

TEST(eight_busy_writers_starve_neither_each_other_nor_a_reader)
{
	make_file(_metadata, DB, 1);
	run_processes(_metadata, 9, take_turns);
}

static void put_one(TESTER, int index)
{
	OK(put(cache, "stopped", "v"));
	berth_cache_close(cache);
}

static bool has_waiter(int lock_file)
{
	struct flock tickets = { .l_type = F_WRLCK, .l_start = (INT64_C(1) << 62) + 1 };

	return !fcntl(lock_file, F_OFD_GETLK, &tickets) && tickets.l_type != F_UNLCK;
}

TEST(waiter_that_is_stopped_does_not_block_the_queue)
{
	struct flock writer = { .l_type = F_WRLCK, .l_len = 1 };
	int lock_file, status;
	pid_t child;

	make_file(_metadata, DB, 1);
	cache = OPEN(DB, 0);
	lock_file = open(in_scratch("cache.db-lock"), O_RDWR | O_CLOEXEC);
	CHECK(!fcntl(lock_file, F_OFD_SETLK, &writer));
	child = spawn(_metadata, put_one, 0);
	EVENTUALLY(has_waiter(lock_file));
	CHECK(!kill(child, SIGSTOP) && waitpid(child, &status, WUNTRACED) == child);
	writer.l_type = F_UNLCK;
	CHECK(!fcntl(lock_file, F_OFD_SETLK, &writer) && !close(lock_file));

	OK(berth_cache_put(cache, "test", "k", 1, "v", 1, BERTH_FOREVER));
	CHECK(!kill(child, SIGCONT));
	reap(_metadata, child);
	HAS(cache, "stopped", "v");
	berth_cache_close(cache);
}

static void read_until_told(TESTER, int index)
{
	sqlite3 *reader = begin_sql(_metadata, DB, "BEGIN; SELECT * FROM entries");

	announce(0);
	AWAIT(1);
	sqlite3_close(reader);
}

TEST(put_with_a_timeout_of_zero_waits_briefly_for_a_reader)
{
	int64_t start;
	pid_t child;

	make_file(_metadata, DB, 1);
	child = spawn(_metadata, read_until_told, 0);
	AWAIT(0);
	cache = OPEN(DB, 0);
	start = berth_now_ns();
	FAILS(ETIMEDOUT, "to unlock", berth_cache_put(cache, "test", "k", 1, "v", 1, 0));
	CHECK(berth_now_ns() - start >= 10 * BERTH_MSEC);
	LACKS(cache, "k");
	announce(1);
	reap(_metadata, child);
	OK(berth_cache_put(cache, "test", "k", 1, "v", 1, 0));
	berth_cache_close(cache);
}

static void add_own_result(TESTER, int index)
{
	struct berth_profile_result result = { .size = sizeof(result), .attributes = index << 16 };

	snprintf(result.name, sizeof(result.name), "of %d", index);
	announce(0);
	EVENTUALLY(announced(0) == 8);
	OK(berth_profile_put(cache, "profile:x", "k", 1, &result, 1, PATIENCE));
}

TEST(concurrent_profile_puts_are_merged)
{
	size_t count;

	cache = OPEN(DB, 0);
	run_processes(_metadata, 8, add_own_result);
	FAILS(EMSGSIZE, "8 results",
	      berth_profile_get(cache, "profile:x", "k", 1, NULL, 0, &count, 0));
	berth_cache_close(cache);
}

static void fill_in_child(TESTER, int index)
{
	HAS(cache, "key 0", value_of(0));
	fill(_metadata, cache, 10, 20);
	announce(0);
	AWAIT(1);
	fill(_metadata, cache, 30, 40);
	raise(SIGKILL);
}

TEST(forked_child_goes_on_using_the_handle)
{
	int fds = count_fds();
	pid_t child;

	cache = OPEN(DB, 0);
	fill(_metadata, cache, 0, 10);
	child = spawn(_metadata, fill_in_child, 0);
	AWAIT(0);
	fill(_metadata, cache, 20, 30);
	berth_cache_close(cache);
	announce(1);
	ASSERT_EQ(SIGKILL, wait_status(child));
	cache = OPEN(DB, BERTH_CACHE_STRICT);
	ASSERT_EQ(40, count_found(_metadata, cache, 40));
	berth_cache_close(cache);
	ASSERT_EQ(fds, count_fds());
}

static void put_and_leave(TESTER, int index)
{
	OK(put(cache, "child", "v"));
	HAS(cache, "child", "v");
	/* Without a look for leaks, which would find the memory of the threads left behind. */
	_exit(0);
}

static void fork_or_write(TESTER, int index)
{
	for (int i = 0; !index && i < 15; i++)
		reap(_metadata, spawn(_metadata, put_and_leave, 0));
	if (!index)
		announce(0);
	for (int i = 0; !announced(0); i++) {
		OK(put(cache, text("%d", index), value_of(i)));
		HAS(cache, text("%d", index), value_of(i));
		usleep(100);
	}
}

TEST(fork_is_safe_while_other_threads_write)
{
	for (int kind = 0; kind < 2; kind++) {
		shared->flags[0] = 0;
		cache = OPEN(kind ? DB : NULL, BERTH_CACHE_STRICT);
		run_threads(_metadata, 3, fork_or_write);
		berth_cache_close(cache);
	}
}

static long bytes_read(void)
{
	char line[64] = "";
	FILE *file = fopen("/proc/self/io", "re");
	bool known = file && fgets(line, sizeof(line), file);

	if (file)
		fclose(file);
	return known ? strtol(line + strlen("rchar:"), NULL, 10) : -1;
}

TEST(opening_and_one_get_read_a_few_pages)
{
	struct berth_cache *source = OPEN(NULL, 0);
	long before;

	fill(_metadata, source, 0, 10000);
	cache = OPEN(DB, 0);
	OK(berth_cache_merge(cache, source, NULL, 0));
	berth_cache_close(source);
	berth_cache_close(cache);
	before = bytes_read();
	if (before < 0)
		SKIP(return, "the kernel does not count bytes read");
	cache = OPEN(DB, 0);
	HAS(cache, "key 7777", value_of(7777));
	CHECK(bytes_read() - before < 64 * 1024L && info_of(cache).table_entries == 1);
	CHECK(status_of(DB).st_size > 1024 * 1024L);
	berth_cache_close(cache);
}

/* Rows that are added in no order leave their pages about a tenth empty. */
TEST(merge_fills_the_pages_of_a_new_file)
{
	struct berth_cache *source = OPEN(NULL, 0);
	off_t bytes;

	fill(_metadata, source, 0, 10000);
	cache = OPEN(DB, 0);
	OK(berth_cache_merge(cache, source, NULL, 0));
	berth_cache_close(source);
	berth_cache_close(cache);
	bytes = status_of(DB).st_size;
	RUN_SQL(DB, "VACUUM");
	CHECK(bytes < status_of(DB).st_size * 105 / 100);
}

TEST_HARNESS_MAIN
