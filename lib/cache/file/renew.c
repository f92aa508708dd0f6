// SPDX-License-Identifier: MIT
/* Making a file, and putting a new one in the place of a damaged one. */
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "file.h"

static bool exists(const char *path, const char *suffix)
{
	struct stat status;

	return !lstat(berth_path_with(path, suffix).text, &status);
}

static struct path name_aside(const char *path)
{
	struct path aside;
	unsigned int number = 0;

	do
		snprintf(aside.text, sizeof(aside.text), "%s.damaged-%u", path, ++number);
	while (exists(aside.text, "") || exists(aside.text, "-wal"));
	return aside;
}

static int move(const char *from, const char *to, const char *suffix)
{
	if (!rename(berth_path_with(from, suffix).text, berth_path_with(to, suffix).text) ||
	    errno == ENOENT)
		return 0;
	return fail_errno("cannot set %s%s aside", from, suffix);
}

/*
 * Others may still have the old files open. The log's index holds nothing of its
 * own, and a new file that shared it with them would be corrupted.
 */
static int move_log(const char *path, const char *aside)
{
	if (unlink(berth_path_with(path, "-shm").text) && errno != ENOENT)
		return fail_errno("cannot remove %s-shm", path);
	return move(path, aside, "-wal");
}

/* Read-only and without locks: idle processes hold theirs until they notice the move. */
static uint64_t salvage(struct database *database, const char *aside)
{
	struct database damaged = { 0 };
	uint64_t entries = 0;
	int ret = berth_database_open(&damaged, aside, "mode=ro&vfs=unix-none");

	if (!ret) {
		ret = berth_database_begin(database, true)
			      ?: berth_rows_salvage(database, &damaged, &entries);
		ret = berth_database_end(database, ret);
	}
	berth_database_close(&damaged, false);
	return ret ? 0 : entries;
}

/* @old lends its owner and mode, so that whoever shared it can share this. */
static int create(struct berth_cache *cache, const struct stat *old)
{
	struct file *file = cache->file;
	/* SQLite would not let the umask give the group write access. */
	int fd = open(file->path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);

	if (fd < 0 && errno != EEXIST)
		return fail_errno("cannot make %s", file->path);
	if (fd >= 0 && old) {
		if (fchown(fd, geteuid() ? (uid_t)-1 : old->st_uid, old->st_gid) ||
		    fchmod(fd, old->st_mode & 0777))
			berth_log(BERTH_LOG_WARNING, "%s cannot have its old owner and mode: %m",
				  file->path);
	}
	if (fd >= 0)
		close(fd);
	return berth_database_open(&file->database, file->path, "mode=rw")
		       ?: berth_database_create(&file->database, serves_one_host(cache));
}

static int replace(struct berth_cache *cache, const struct stat *old, const char *why)
{
	struct file *file = cache->file;
	struct path aside = name_aside(file->path);
	unsigned long long saved = 0;
	int ret;

	if (cache->fallbacks.strict)
		return fail(-EUCLEAN, "%s; the strict flag forbids setting it aside", why);
	ret = move(file->path, aside.text, "")
		      ?: move(file->path, aside.text, "-journal") ?: move_log(file->path, aside.text);
	if (ret) {
		file->database.trouble = TROUBLE_PASSING;
		berth_error_append("; %s", why);
		return -EUCLEAN;
	}
	ret = create(cache, old);
	if (!ret && !is_empty_to_sqlite(old))
		saved = salvage(&file->database, aside.text);
	berth_fall_back(&cache->fallbacks, 0, "%s; it is now %s, and %llu entries were saved", why,
			strrchr(aside.text, '/') + 1, saved);
	return ret;
}

static int renew(struct berth_cache *cache, int gate, bool damaged, const char *why)
{
	struct file *file = cache->file;
	struct stat status;

	if (stat(file->path, &status)) {
		if (errno != ENOENT)
			return fail_errno("cannot reach %s", file->path);
		/* Somebody took the file and left its log. */
		return move_log(file->path, name_aside(file->path).text) ?: create(cache, NULL);
	}
	if (!status.st_size && exists(file->path, "-wal"))
		return replace(cache, &status, berth_path_with(file->path, " was emptied").text);
	if (!status.st_size)
		return create(cache, NULL);
	if (berth_wal_is_stray(gate, file->path, &status))
		return move_log(file->path, name_aside(file->path).text);
	/* Or another process has been here first. */
	return damaged && is_same_file(&status, &file->status) ? replace(cache, &status, why) : 0;
}

int berth_file_renew(struct berth_cache *cache, bool damaged)
{
	struct file *file = cache->file;
	char why[280];
	int ret, gate;

	snprintf(why, sizeof(why), "%s", damaged ? berth_last_error() : "");
	gate = berth_lock_take(file->path, LOCK_GATE);
	file->database.trouble = gate == -EBUSY ? TROUBLE_BUSY : TROUBLE_NONE;
	if (gate < 0 && gate != -EBUSY && damaged)
		return fail(-EUCLEAN, "%s; %s", why, berth_last_error());
	if (gate < 0)
		return gate;
	ret = renew(cache, gate, damaged, why);
	berth_database_close(&file->database, true);
	berth_lock_drop(gate, LOCK_GATE);
	return ret;
}
