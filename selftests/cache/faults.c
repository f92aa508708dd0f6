// SPDX-License-Identifier: MIT
/* A full disk, a read-only folder, locks held too long, and the ways of NFS. */
#include <linux/magic.h>
#include <sys/syscall.h>
#include <sys/vfs.h>

#include "support.h"

#define NOBODY 65534

static struct berth_cache *cache;
static bool on_nfs;
static int failing_reads, failing_renames;

/* The library is linked statically, so it gets these two. */
int statfs(const char *path, struct statfs *status)
{
	int ret = (int)syscall(SYS_statfs, path, status);

	status->f_type = on_nfs ? NFS_SUPER_MAGIC : EXT4_SUPER_MAGIC;
	return ret;
}

int rename(const char *from, const char *to)
{
	errno = EBUSY;
	return failing_renames && failing_renames-- ? -1 : renameat(AT_FDCWD, from, AT_FDCWD, to);
}

static ssize_t read_or_fail(int fd, void *buffer, size_t bytes, off_t offset)
{
	errno = ESTALE;
	return failing_reads && failing_reads-- ? -1 : pread(fd, buffer, bytes, offset);
}

static int run_briefly(void *runs, int64_t *ns)
{
	*ns = 1000;
	++*(int *)runs;
	return 0;
}

/* Returns the winner's flags, or an error. */
static int tune(const char *name)
{
	static int runs;
	const struct berth_tune_candidate candidate = { sizeof(candidate), .name = name,
							.run = run_briefly, .context = &runs };
	struct berth_tune_winner winner = { .size = sizeof(winner) };

	return berth_tune(cache, "profile:x", "k", 1, &candidate, 1, &winner, NULL, PATIENCE)
		       ?: (int)winner.flags;
}

static void check_tunes_once_unstored(TESTER)
{
	ASSERT_EQ(BERTH_TUNE_WAS_MEASURED | BERTH_TUNE_WAS_NOT_STORED, tune("a"));
	ASSERT_EQ(BERTH_TUNE_WAS_MEASURED | BERTH_TUNE_WAS_NOT_STORED, tune("b"));
	ASSERT_EQ(0, tune("a"));
	ASSERT_EQ(0, tune("b"));
	CHECK_TEXT(info_of(cache).fallbacks, "stay in this process");
}

static void fill_disk(TESTER)
{
	int fd = open(in_scratch("filler"), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);

	while (write(fd, gotten, sizeof(gotten)) > 0)
		;
	CHECK(errno == ENOSPC && !close(fd));
}

TEST(full_disk_fails_puts_and_loses_nothing)
{
	if (!mount_scratch("1m"))
		SKIP(return, "it takes the right to mount");
	for (int nfs = 0; nfs < 2; nfs++) {
		int count = 20;

		on_nfs = nfs;
		fill_disk(_metadata);
		cache = OPEN(DB, 0);
		FAILS(ENOSPC, "No space", put(cache, "k", "v"));
		LACKS(cache, "k");
		CHECK(!unlink(in_scratch("filler")));
		fill(_metadata, cache, 0, count);

		fill_disk(_metadata);
		while (count < 1000 && !put(cache, text("key %d", count), value_of(count)))
			count++;
		FAILS(ENOSPC, "make room", put(cache, "key 0", "v"));
		ASSERT_EQ(count, count_found(_metadata, cache, 1001));
		check_tunes_once_unstored(_metadata);
		CHECK(!unlink(in_scratch("filler")));
		berth_cache_close(cache);

		/* Now there is no room even for the index of a log. */
		fill_disk(_metadata);
		cache = OPEN(DB, 0);
		ASSERT_EQ(count, count_found(_metadata, cache, count + 1));
		CHECK(put(cache, "k", "v") == -ENOSPC && !unlink(in_scratch("filler")));
		OK(put(cache, "k", "v"));
		berth_cache_close(cache);
		CHECK(!exists(in_scratch("cache.db.damaged-1")) && !unlink(DB));
	}
	unmount_scratch();
}

static void lose_the_right_to_write(TESTER)
{
	CHECK(geteuid() || become_user(NOBODY));
}

static void use_read_only_folder(TESTER, int entries)
{
	lose_the_right_to_write(_metadata);
	cache = OPEN(DB, 0);
	ASSERT_EQ(entries, count_found(_metadata, cache, 20));
	ASSERT_EQ(entries, count_entries(_metadata, cache));
	FAILS(EACCES, "cache.db", put(cache, "k", "v"));
	check_tunes_once_unstored(_metadata);
	berth_cache_close(cache);
	cache = OPEN(DB, BERTH_CACHE_STRICT);
	FAILS(EACCES, "cache.db-lock", tune("a"));
	berth_cache_close(cache);
}

static void write_and_die(TESTER, int index)
{
	fill(_metadata, OPEN(DB, 0), 10, 20);
	raise(SIGKILL);
}

static void run_in_read_only_folder(TESTER, child_fn fn, int index)
{
	chmod(in_scratch("cache.db-lock"), 0444);
	CHECK(!chmod(scratch_folder(), 0555));
	reap(_metadata, spawn(_metadata, fn, index));
	CHECK(!chmod(scratch_folder(), 0755));
	chmod(in_scratch("cache.db-lock"), 0644);
}

static bool can_lose_rights(void)
{
	return geteuid() || become_user(NOBODY);
}

static void use_damaged_file(TESTER, int index)
{
	lose_the_right_to_write(_metadata);
	cache = OPEN(DB, 0);
	LACKS(cache, "key 0");
	CHECK_TEXT(info_of(cache).fallbacks, "is damaged");
	berth_cache_close(cache);
}

TEST(read_only_folder_can_be_read_and_says_why_not_written)
{
	if (!is_possible(can_lose_rights))
		SKIP(return, "root cannot become another user here");
	umask(022);
	run_in_read_only_folder(_metadata, use_read_only_folder, 0);
	make_file(_metadata, DB, 10);
	run_in_read_only_folder(_metadata, use_read_only_folder, 10);
	ASSERT_EQ(SIGKILL, wait_status(spawn(_metadata, write_and_die, 0)));
	CHECK(exists(in_scratch("cache.db-wal")));
	run_in_read_only_folder(_metadata, use_read_only_folder, 20);
	make_file(_metadata, DB, 0);
	CHECK(!truncate(DB, 5000));
	run_in_read_only_folder(_metadata, use_damaged_file, 0);
}

static void follow_the_writer(TESTER, int index)
{
	lose_the_right_to_write(_metadata);
	cache = OPEN(DB, BERTH_CACHE_READ_ONLY);
	for (int step = 1; step <= 3; step++) {
		LACKS(cache, text("key %d", step));
		announce(0);
		EVENTUALLY(announced(1) == step);
		HAS(cache, text("key %d", step), value_of(step));
	}
	berth_cache_close(cache);
}

TEST(reader_without_rights_sees_what_a_writer_adds)
{
	pid_t reader;

	if (geteuid() || !is_possible(can_lose_rights))
		SKIP(return, "it takes two users");
	umask(022);
	make_file(_metadata, DB, 1);
	CHECK(!chmod(scratch_folder(), 0755));
	reader = spawn(_metadata, follow_the_writer, 0);
	/* The writer comes and goes, comes and stays, and then goes. */
	for (int step = 1; step <= 3; step++) {
		EVENTUALLY(announced(0) == step);
		cache = step == 3 ? cache : OPEN(DB, 0);
		fill(_metadata, cache, step, step + 1);
		if (step != 2)
			berth_cache_close(cache);
		announce(1);
		if (step == 1)
			EVENTUALLY(announced(0) == 2);
	}
	reap(_metadata, reader);
}

TEST(lock_held_too_long_times_out_and_hits_go_on)
{
	for (int nfs = 0; nfs < 2; nfs++) {
		struct berth_cache *other;
		sqlite3 *holder;
		size_t bytes;

		on_nfs = nfs;
		make_file(_metadata, DB, 2);
		cache = OPEN(DB, 0);
		HAS(cache, "key 0", value_of(0));
		holder = begin_sql(_metadata, DB, "BEGIN EXCLUSIVE");
		FAILS(ETIMEDOUT, "to unlock", berth_cache_put(cache, "test", "k", 1, "v", 1, 0));
		FAILS(ETIMEDOUT, DB, berth_cache_put(cache, "test", "k", 1, "v", 1, BRIEFLY));
		interrupt_every(5);
		FAILS(EINTR, "signal",
		      berth_cache_put(cache, "test", "k", 1, "v", 1, BERTH_FOREVER));
		interrupt_every(0);
		HAS(cache, "key 0", value_of(0));
		/* A log lets readers past a writer, and a rollback journal does not. */
		FAILS(nfs ? ETIMEDOUT : EMSGSIZE, "",
		      berth_cache_get(cache, "test", "key 1", 5, NULL, 0, &bytes, BRIEFLY));
		FAILS(nfs ? ETIMEDOUT : 0, "", try_open(&other, BRIEFLY, .path = DB));
		berth_cache_close(other);
		sqlite3_close(holder);
		LACKS(cache, "k");
		berth_cache_close(cache);
	}
}

static bool is_write_ahead(TESTER, uint32_t flags)
{
	bool write_ahead;

	cache = OPEN(DB, flags | BERTH_CACHE_STRICT);
	if (!(flags & BERTH_CACHE_READ_ONLY))
		OK(put(cache, "k", "v"));
	HAS(cache, "k", "v");
	write_ahead = info_of(cache).flags & BERTH_CACHE_IS_WRITE_AHEAD;
	/* The index of a log is shared memory, which hosts do not have in common. */
	CHECK(exists(in_scratch("cache.db-shm")) == (write_ahead && !on_nfs));
	berth_cache_close(cache);
	return write_ahead;
}

TEST(journal_suits_the_filesystem)
{
	struct berth_cache *local;

	CHECK(is_write_ahead(_metadata, 0));
	local = OPEN(DB, 0);
	on_nfs = true;
	/* A host that has the disk is using the log, so others must stay out. */
	FAILS(ETIMEDOUT, "unlock", try_open(&cache, BRIEFLY, .path = DB));
	berth_cache_close(local);
	CHECK(is_write_ahead(_metadata, BERTH_CACHE_READ_ONLY));
	CHECK(!is_write_ahead(_metadata, 0));
	on_nfs = false;
	CHECK(!is_write_ahead(_metadata, 0));

	CHECK(!unlink(DB) && !is_write_ahead(_metadata, BERTH_CACHE_MANY_HOSTS));
	on_nfs = true;
	CHECK(!unlink(DB) && !is_write_ahead(_metadata, 0));
}

TEST(log_left_by_a_crash_is_taken_in_on_nfs)
{
	make_file(_metadata, DB, 10);
	ASSERT_EQ(SIGKILL, wait_status(spawn(_metadata, write_and_die, 0)));
	on_nfs = true;
	cache = OPEN(DB, BERTH_CACHE_STRICT);
	CHECK(count_found(_metadata, cache, 20) == 20 && !exists(in_scratch("cache.db-wal")));
	berth_cache_close(cache);
}

TEST(stale_handle_is_retried_and_then_a_miss)
{
	sqlite3_vfs *vfs = sqlite3_vfs_find(NULL);

	/* SQLite has one of the two, by how it was built. */
	if (vfs->xGetSystemCall(vfs, "pread64"))
		vfs->xSetSystemCall(vfs, "pread64", (sqlite3_syscall_ptr)read_or_fail);
	else if (vfs->xGetSystemCall(vfs, "pread"))
		vfs->xSetSystemCall(vfs, "pread", (sqlite3_syscall_ptr)read_or_fail);
	else
		SKIP(return, "this SQLite does not use pread()");
	on_nfs = true;
	make_file(_metadata, DB, 3);
	cache = OPEN(DB, 0);
	failing_reads = 2;
	HAS(cache, "key 0", value_of(0));
	CHECK(!failing_reads && !*info_of(cache).fallbacks);

	failing_reads = INT_MAX;
	LACKS(cache, "key 1");
	CHECK_TEXT(info_of(cache).fallbacks, "Stale file handle");
	FAILS(ESTALE, "Stale file handle", put(cache, "k", "v"));
	failing_reads = 0;
	HAS(cache, "key 1", value_of(1));
	CHECK(!exists(in_scratch("cache.db.damaged-1")));
	berth_cache_close(cache);
}

TEST(busy_rename_is_retried_and_then_a_miss)
{
	save(_metadata, DB, "not a cache", 11);
	failing_renames = INT_MAX;
	cache = OPEN(DB, 0);
	LACKS(cache, "k");
	FAILS(EUCLEAN, "aside: Device or resource busy", put(cache, "k", "v"));
	CHECK(holds(_metadata, DB, "not a cache", 11));
	failing_renames = 2;
	OK(put(cache, "k", "v"));
	CHECK(holds(_metadata, in_scratch("cache.db.damaged-1"), "not a cache", 11));

	save(_metadata, in_scratch("export"), "old", 3);
	failing_renames = 1;
	FAILS(EBUSY, "cannot replace", berth_cache_export(cache, in_scratch("export"), NULL, 0));
	CHECK(holds(_metadata, in_scratch("export"), "old", 3));
	berth_cache_close(cache);
}

TEST_HARNESS_MAIN
