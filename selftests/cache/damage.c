// SPDX-License-Identifier: MIT
/* Files that are cut, garbled, removed, foreign or newer. */
#include "support.h"

#define ENTRIES 150
#define ASIDE in_scratch("cache.db.damaged-1")

static struct contents sound, broken;
static struct berth_cache *cache;

static void clear_folder(void)
{
	static const char *const suffixes[] = { "", "-wal", "-shm", "-journal" };

	for (size_t i = 0; i < ARRAY_SIZE(suffixes); i++)
		for (int aside = 0; aside < 3; aside++)
			unlink(aside ? text("%s.damaged-%d%s", DB, aside, suffixes[i])
				     : text("%s%s", DB, suffixes[i]));
}

/* In memory if it can be, since these tests make hundreds of files, and each is synced. */
static void make_sound_file(TESTER)
{
	mount_scratch("64m");
	make_file(_metadata, DB, ENTRIES);
	load(_metadata, DB, &sound);
}

/* Returns the entries still found. */
static int use_broken_file(TESTER)
{
	int found;

	cache = OPEN(DB, 0);
	found = count_found(_metadata, cache, ENTRIES);
	OK(put(cache, "after", "v"));
	OK(berth_cache_refresh(cache));
	HAS(cache, "after", "v");
	if (exists(ASIDE)) {
		CHECK(holds(_metadata, ASIDE, broken.data, broken.bytes));
		CHECK_TEXT(info_of(cache).fallbacks, "it is now cache.db.damaged-1");
	}
	berth_cache_close(cache);
	return found;
}

TEST(file_cut_at_any_byte_is_set_aside_and_salvaged)
{
	static const size_t firsts[] = { 0, 1, 15, 16, 64, 99, 100, 101, 511, 4095, 4096, 4097 };
	uint64_t state = test_seed();
	int most = 0;

	make_sound_file(_metadata);
	for (size_t i = 0; i < 40; i++) {
		int found;

		broken = sound;
		broken.bytes =
			i < ARRAY_SIZE(firsts) ? firsts[i] : next_random(&state) % sound.bytes;
		clear_folder();
		save(_metadata, DB, broken.data, broken.bytes);
		found = use_broken_file(_metadata);
		/* An empty file is new, and a cut in the last page spoils only its entries. */
		CHECK(exists(ASIDE) || !broken.bytes || broken.bytes > sound.bytes - 4096);
		if (exists(ASIDE) && found > most)
			most = found;
	}
	CHECK(most > ENTRIES / 2);
	unmount_scratch();
}

TEST(garbled_file_never_gives_a_wrong_value)
{
	uint64_t state = test_seed();
	int harmed = 0;

	make_sound_file(_metadata);
	for (int i = 0; i < 60; i++) {
		/* Half of the time at the start of a page, where the structure is. */
		size_t at = next_random(&state) % sound.bytes & (i % 2 ? SIZE_MAX : ~(size_t)0xfe0);
		size_t end = at + 1 + random_size(&state, 4096);
		int ret;

		broken = sound;
		for (; at < end && at < sound.bytes; at++)
			broken.data[at] = (char)next_random(&state);
		clear_folder();
		save(_metadata, DB, broken.data, broken.bytes);
		ret = try_open(&cache, 0, .path = DB, .flags = BERTH_CACHE_READ_ONLY);
		if (!ret)
			harmed += count_found(_metadata, cache, ENTRIES) < ENTRIES;
		berth_cache_close(cache);
		CHECK(holds(_metadata, DB, broken.data, broken.bytes));
		if (ret) {
			CHECK(ret == -EINVAL || ret == -EPROTONOSUPPORT);
			continue;
		}
		cache = OPEN(DB, 0);
		count_found(_metadata, cache, ENTRIES);
		OK(put(cache, "after", "v"));
		berth_cache_close(cache);
	}
	CHECK(harmed > 5);
	unmount_scratch();
}

/* Only the format's number and the program's id can make it somebody else's file. */
TEST(any_garbled_byte_of_the_header_is_survived)
{
	mount_scratch("64m");
	make_file(_metadata, DB, 3);
	load(_metadata, DB, &sound);
	for (int at = 14; at < 72; at++) {
		broken = sound;
		broken.data[at] ^= 0x44;
		clear_folder();
		save(_metadata, DB, broken.data, broken.bytes);
		FAILS(at >= 68		    ? EINVAL
		      : at >= 60 && at < 64 ? EPROTONOSUPPORT
					    : 0,
		      "", try_open(&cache, 0, .path = DB));
		if (cache) {
			OK(put(cache, "after", "v"));
			count_found(_metadata, cache, 3);
		}
		berth_cache_close(cache);
	}
	unmount_scratch();
}

TEST(salvage_reaches_both_sides_of_a_hole)
{
	const char *middle;

	make_sound_file(_metadata);
	broken = sound;
	middle = memmem(broken.data, broken.bytes, "value 75 ", 9);
	CHECK(middle);
	memset(broken.data + ((middle - broken.data) & ~4095), 0xff, 4096);
	save(_metadata, DB, broken.data, broken.bytes);
	CHECK(!chmod(DB, 0660));

	cache = OPEN(DB, BERTH_CACHE_STRICT);
	FAILS(EUCLEAN, "strict", get(cache, "key 75"));
	berth_cache_close(cache);
	CHECK(!exists(ASIDE));
	CHECK(use_broken_file(_metadata) > ENTRIES * 2 / 3 && exists(ASIDE));
	cache = OPEN(DB, BERTH_CACHE_STRICT);
	HAS(cache, "key 0", value_of(0));
	HAS(cache, "key 149", value_of(149));
	berth_cache_close(cache);
	CHECK((status_of(DB).st_mode & 0777) == 0660);
	unmount_scratch();
}

static int doom_damaged(void *context, const struct berth_cache_entry *entry)
{
	return entry->flags & BERTH_CACHE_ENTRY_IS_DAMAGED;
}

TEST(garbled_entry_is_a_miss_until_it_is_put_again)
{
	struct berth_cache *copy = OPEN(NULL, 0);
	uint64_t entries;

	make_file(_metadata, DB, 5);
	RUN_SQL(DB, "UPDATE entries SET value = 'other' WHERE id = 1;"
		    "UPDATE entries SET value = substr(value, 2) WHERE id = 2;"
		    "UPDATE entries SET key = CAST('key 9' AS BLOB) WHERE id = 3");
	cache = OPEN(DB, BERTH_CACHE_STRICT);
	FAILS(EUCLEAN, "an entry of \"test\"", get(cache, "key 0"));
	FAILS(EUCLEAN, "damaged", berth_cache_merge(copy, cache, NULL, 0));
	berth_cache_close(cache);

	cache = OPEN(DB, 0);
	ASSERT_EQ(2, count_found(_metadata, cache, 10));
	CHECK_TEXT(info_of(cache).fallbacks, "is damaged");
	OK(berth_cache_merge(copy, cache, &entries, 0));
	CHECK(entries == 2);
	fill(_metadata, cache, 0, 1);
	OK(berth_cache_prune(cache, NULL, doom_damaged, NULL, 0));
	CHECK(count_entries(_metadata, cache) == 3 && count_found(_metadata, cache, 10) == 3);
	CHECK(!exists(ASIDE));
	berth_cache_close(cache);
	berth_cache_close(copy);
}

TEST(file_without_a_version_is_replaced_and_its_entries_kept)
{
	make_file(_metadata, DB, ENTRIES);
	RUN_SQL(DB, "PRAGMA user_version = 0");
	load(_metadata, DB, &broken);
	ASSERT_EQ(ENTRIES, use_broken_file(_metadata));
	CHECK(exists(ASIDE));
}

static void check_refused(TESTER, int code, const char *sentence)
{
	unlink(in_scratch("cache.db-lock"));
	load(_metadata, DB, &broken);
	FAILS(code, sentence, try_open(&cache, 0, .path = DB));
	FAILS(code, sentence, try_open(&cache, 0, .path = DB, .flags = BERTH_CACHE_MANY_HOSTS));
	CHECK(holds(_metadata, DB, broken.data, broken.bytes) && !unlink(DB));
	/* Which it can be only if nothing else was made. */
	CHECK(!rmdir(scratch_folder()) && !mkdir(scratch_folder(), 0700));
}

TEST(newer_or_foreign_file_is_refused_untouched)
{
	make_file(_metadata, DB, 3);
	RUN_SQL(DB, "PRAGMA user_version = 2");
	check_refused(_metadata, EPROTONOSUPPORT, "has format 2");
	RUN_SQL(DB, "CREATE TABLE notes (line)");
	check_refused(_metadata, EINVAL, "another program's");
}

TEST(upgrade_by_a_newer_release_is_noticed_while_open)
{
	cache = OPEN(DB, 0);
	OK(put(cache, "k", "v"));
	RUN_SQL(DB, "PRAGMA user_version = 2");
	FAILS(EPROTONOSUPPORT, "format 2", put(cache, "k", "w"));
	FAILS(EPROTONOSUPPORT, "format 2", get(cache, "other"));
	berth_cache_close(cache);
	CHECK(!exists(ASIDE));
}

static void find_damage_and_write(TESTER, int index)
{
	announce(0);
	EVENTUALLY(announced(0) == 8);
	cache = OPEN(DB, 0);
	fill(_metadata, cache, index, index + 1);
	berth_cache_close(cache);
}

TEST(of_many_who_find_damage_one_sets_it_aside)
{
	save(_metadata, DB, "not a cache", 11);
	run_processes(_metadata, 8, find_damage_and_write);
	CHECK(holds(_metadata, ASIDE, "not a cache", 11) &&
	      !exists(in_scratch("cache.db.damaged-2")));
	cache = OPEN(DB, BERTH_CACHE_STRICT);
	ASSERT_EQ(8, count_found(_metadata, cache, 8));
	berth_cache_close(cache);
}

static void write_second_part(TESTER, int index)
{
	struct berth_cache *own;

	AWAIT(index);
	own = OPEN(DB, 0);
	fill(_metadata, own, 10, 20);
	raise(SIGKILL);
}

/* A handle that still has the old file open must neither write there nor remove the new log. */
TEST(file_may_vanish_or_be_emptied_while_open)
{
	enum {
		ALL_REMOVED,
		LOG_LEFT,
		EMPTIED,
		ONE_BYTE_LEFT,
		WAYS
	};

	for (int round = 0; round < 2 * WAYS; round++) {
		bool writes_again = round >= WAYS;
		int way = round % WAYS;
		pid_t child;

		clear_folder();
		child = spawn(_metadata, write_second_part, round);
		cache = OPEN(DB, 0);
		fill(_metadata, cache, 0, 10);
		if (way == ALL_REMOVED)
			clear_folder();
		else
			CHECK(way == LOG_LEFT ? !unlink(DB) : !truncate(DB, way == ONE_BYTE_LEFT));
		announce(round);
		ASSERT_EQ(SIGKILL, wait_status(child));
		if (writes_again)
			fill(_metadata, cache, 20, 30);
		berth_cache_close(cache);

		cache = OPEN(DB, BERTH_CACHE_STRICT);
		for (int i = 10; i < (writes_again ? 30 : 20); i++)
			HAS(cache, text("key %d", i), value_of(i));
		berth_cache_close(cache);
		CHECK(way == ALL_REMOVED || exists(in_scratch("cache.db.damaged-1-wal")));
	}
}

static bool keeps_birth_times(void)
{
	struct statx status;

	return !statx(AT_FDCWD, scratch_folder(), 0, STATX_BTIME, &status) &&
	       status.stx_mask & STATX_BTIME;
}

TEST(file_moved_into_place_does_not_get_the_old_log)
{
	struct berth_cache *reader;

	if (!keeps_birth_times())
		SKIP(return, "this filesystem keeps no birth times");
	announce(0);
	for (int crashed = 0; crashed <= 1; crashed++) {
		clear_folder();
		make_file(_metadata, in_scratch("new.db"), ENTRIES);
		if (crashed)
			ASSERT_EQ(SIGKILL, wait_status(spawn(_metadata, write_second_part, 0)));
		cache = crashed ? NULL : OPEN(DB, 0);
		if (cache)
			OK(put(cache, "old", "v"));
		CHECK(!rename(in_scratch("new.db"), DB));

		reader = OPEN(DB, BERTH_CACHE_READ_ONLY | BERTH_CACHE_STRICT);
		ASSERT_EQ(ENTRIES, count_entries(_metadata, reader));
		cache = cache ? cache : OPEN(DB, 0);
		ASSERT_EQ(ENTRIES, count_found(_metadata, cache, ENTRIES));
		OK(put(cache, "after", "v"));
		HAS(reader, "after", "v");
		CHECK(!exists(ASIDE) && exists(in_scratch("cache.db.damaged-1-wal")));
		berth_cache_close(reader);
		berth_cache_close(cache);
	}
}

TEST(copy_of_the_folder_keeps_its_log)
{
	static const char *const suffixes[] = { "", "-wal", "-lock" };

	announce(0);
	make_file(_metadata, DB, 10);
	ASSERT_EQ(SIGKILL, wait_status(spawn(_metadata, write_second_part, 0)));
	for (size_t i = 0; i < ARRAY_SIZE(suffixes); i++) {
		load(_metadata, text("%s%s", DB, suffixes[i]), &sound);
		save(_metadata, in_scratch(text("copy.db%s", suffixes[i])), sound.data,
		     sound.bytes);
	}
	cache = OPEN(in_scratch("copy.db"), BERTH_CACHE_STRICT);
	ASSERT_EQ(20, count_found(_metadata, cache, 20));
	berth_cache_close(cache);
}

TEST(salvage_reads_the_log_too)
{
	announce(0);
	make_file(_metadata, DB, 10);
	ASSERT_EQ(SIGKILL, wait_status(spawn(_metadata, write_second_part, 0)));
	/* The index of the categories, which the log has no newer copy of. */
	load(_metadata, DB, &broken);
	memset(broken.data + 2 * 4096, 0xff, 4096);
	save(_metadata, DB, broken.data, broken.bytes);
	ASSERT_EQ(20, use_broken_file(_metadata));
	CHECK(exists(in_scratch("cache.db.damaged-1-wal")));
}

TEST_HARNESS_MAIN
