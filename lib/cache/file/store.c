// SPDX-License-Identifier: MIT
/* Running work on a file that others lock, replace, remove and damage meanwhile. */
#include <fcntl.h>

#include "file.h"

/* The longest wait for a lock during which the handle's other threads are kept out. */
#define SLICE_NS (10 * BERTH_MSEC)

#define MOST_FAILURES 4

/* A filesystem without locks lets nobody move the file, so only contention matters. */
static bool pass_gate(struct file *file)
{
	if (file->gate < 0)
		return true;
	file->in_gate = berth_lock_byte(file->gate, LOCK_GATE, F_RDLCK) != -EBUSY;
	if (!file->in_gate)
		file->database.trouble = TROUBLE_BUSY;
	return file->in_gate;
}

static void leave_gate(struct file *file)
{
	if (file->in_gate)
		berth_lock_byte(file->gate, LOCK_GATE, F_UNLCK);
	file->in_gate = false;
}

static bool is_in_place(const struct file *file, struct stat *status)
{
	return !stat(file->path, status) && is_same_file(status, &file->status) &&
	       is_empty_to_sqlite(status) == is_empty_to_sqlite(&file->status);
}

/* Tidying removes the log by its name, which may be a new file's by now. */
static void disconnect(struct file *file, bool tidy)
{
	enum trouble trouble = file->database.trouble;
	struct stat status;

	if (file->database.handle)
		berth_database_close(&file->database,
				     tidy && pass_gate(file) && is_in_place(file, &status));
	leave_gate(file);
	berth_private_fd_close(file->gate);
	file->gate = -1;
	file->database.trouble = trouble;
}

static int fail_changed(struct file *file)
{
	file->database.trouble = TROUBLE_PASSING;
	return fail(-ESTALE, "%s was changed or replaced while it was read", file->path);
}

static int look_for_file(struct file *file)
{
	bool missing = stat(file->path, &file->status);

	if (missing && errno == ESTALE)
		return fail_changed(file);
	if (missing && errno != ENOENT)
		return fail_errno("cannot reach %s", file->path);
	if (!missing && !S_ISREG(file->status.st_mode))
		return fail(-EINVAL, "%s is not a regular file", file->path);
	if (!missing && file->status.st_size)
		return 0;
	file->database.trouble = TROUBLE_ABSENT;
	return fail(-ESTALE, "%s keeps vanishing", file->path);
}

/* A file that is refused gets no lock file, so the gate comes between two looks at it. */
static int open_behind_gate(struct file *file, bool make_gate)
{
	struct database *database = &file->database;
	struct stat status;
	int ret = berth_database_open(database, file->path, file->writable ? "mode=rw" : "mode=ro")
			  ?: berth_database_inspect(database, &file->write_ahead);

	if (ret)
		return ret;
	file->gate = berth_lock_open(file->path, make_gate);
	if (file->gate < 0 && make_gate)
		file->gate = berth_lock_open(file->path, false);
	if (!pass_gate(file))
		return -EBUSY;
	if (!is_in_place(file, &status))
		return fail_changed(file);
	file->status = status;
	if (is_empty_to_sqlite(&status))
		return berth_database_damaged(database, "it has one byte");
	return berth_database_inspect(database, &file->write_ahead);
}

/*
 * Even a reader connects for writing where it can, since that is how SQLite recovers
 * from a crash and removes its log. If @sparing, that has just failed.
 */
static int connect(struct berth_cache *cache, bool writes, bool sparing)
{
	bool read_only = cache->flags & BERTH_CACHE_READ_ONLY, one_host, may_change, stray_log;
	struct file *file = cache->file;
	struct database *database = &file->database;
	int ret = look_for_file(file);

	if (ret)
		return ret;
	one_host = serves_one_host(cache);
	file->writable = !sparing && berth_path_is_writable(file->path);
	if (writes && !file->writable && errno == ENOENT)
		return fail_changed(file);
	if (writes && !file->writable)
		return fail_errno("cannot write %s, or in its folder", file->path);
	may_change = file->writable && !read_only;
	ret = open_behind_gate(file, may_change);
	if (ret)
		return ret;
	stray_log = berth_wal_is_stray(file->gate, file->path, &file->status);
	if (stray_log && may_change) {
		database->trouble = TROUBLE_STRAY_LOG;
		return fail(-ESTALE, "%s has the log of the file that it replaced", file->path);
	}
	file->unpaired = may_change && file->write_ahead && one_host;

	if (file->write_ahead && !one_host && may_change) {
		ret = berth_database_drop_log(database);
		file->write_ahead = false;
	} else if (stray_log || (file->write_ahead && (!one_host || !file->writable))) {
		/* No log can be made here, so with none to read, SQLite must not look for one. */
		file->unlocked = stray_log || !berth_path_has_log(file->path);
		file->writable = false;
		berth_database_close(database, false);
		ret = berth_database_open(database, file->path,
					  file->unlocked ? "mode=ro&immutable=1" : "mode=ro");
	}
	return ret ? ret : berth_database_configure(database, file->write_ahead);
}

/* On success the file is connected, and cannot be moved to our harm. */
static int enter(struct berth_cache *cache, bool writes, bool sparing)
{
	struct file *file = cache->file;
	struct stat status;
	int ret;

	if (file->database.handle) {
		/* To read through a log that it has open, SQLite uses no file by name. */
		if ((writes || !file->write_ahead) && !pass_gate(file))
			return -EBUSY;
		if (is_in_place(file, &status) && (file->writable || !writes))
			return 0;
		disconnect(file, true);
	}
	file->unlocked = false;
	ret = connect(cache, writes, sparing);
	if (ret)
		disconnect(file, false);
	return ret;
}

static bool is_unchanged(const struct file *file)
{
	struct stat status;

	return is_in_place(file, &status) && status.st_size == file->status.st_size &&
	       !memcmp(&status.st_mtim, &file->status.st_mtim, sizeof(status.st_mtim));
}

/* The entries are gone by now, so a failure costs only space. */
static void compact(struct database *database)
{
	if (berth_database_execute(database, "VACUUM; PRAGMA wal_checkpoint(TRUNCATE)"))
		berth_log(BERTH_LOG_INFO, "%s keeps its size, and will reuse the space: %s",
			  database->path, sqlite3_errmsg(database->handle));
	database->trouble = TROUBLE_NONE;
}

static int attempt(struct berth_cache *cache, const struct work *work, bool sparing, bool *began)
{
	struct file *file = cache->file;
	struct database *database = &file->database;
	int changes, ret = enter(cache, work->flags & WORK_WRITES, sparing);

	if (ret)
		return ret;
	changes = sqlite3_total_changes(database->handle);
	ret = berth_database_begin(database, work->flags & WORK_WRITES);
	*began = !ret;
	if (!ret && file->unpaired && file->in_gate) {
		berth_wal_pair(file->gate, file->path, &file->status);
		file->unpaired = false;
	}
	ret = berth_database_end(database, ret ? ret : work->body(cache, work->arg));
	if (!ret && work->flags & WORK_COMPACTS &&
	    sqlite3_total_changes(database->handle) != changes)
		compact(database);
	if (file->unlocked && !is_unchanged(file))
		ret = fail_changed(file);

	if (ret == -EPROTONOSUPPORT || database->trouble == TROUBLE_DAMAGE)
		disconnect(file, false);
	else if (file->unlocked || database->trouble == TROUBLE_PASSING)
		disconnect(file, true);
	leave_gate(file);
	return ret;
}

static int wait_for_lock(struct berth_cache *cache, unsigned int tries, int64_t deadline)
{
	int ret = -EINTR;

	if (!cache->file->database.interrupted) {
		pthread_mutex_unlock(&cache->lock);
		ret = berth_back_off(tries, deadline);
		pthread_mutex_lock(&cache->lock);
	}
	return berth_wait_explain(ret, "another process to unlock %s", cache->file->path);
}

static bool may_renew(const struct berth_cache *cache)
{
	return cache->file->database.trouble == TROUBLE_ABSENT ||
	       cache->file->database.trouble == TROUBLE_STRAY_LOG ||
	       (cache->file->database.trouble == TROUBLE_DAMAGE && cache->file->writable &&
		!(cache->flags & BERTH_CACHE_READ_ONLY));
}

/* Makes the file if it can, after which the trouble has passed. Returns what to report. */
static int renew(struct berth_cache *cache)
{
	struct file *file = cache->file;
	int ret = berth_file_renew(cache, file->database.trouble == TROUBLE_DAMAGE);

	if (ret)
		return ret;
	file->database.trouble = TROUBLE_PASSING;
	return fail(-EUCLEAN, "%s was damaged or removed, and has been made anew", file->path);
}

static int file_run(struct berth_cache *cache, const struct work *work)
{
	struct database *database = &cache->file->database;
	bool writes = work->flags & WORK_WRITES;
	int failures = 0;

	for (unsigned int tries = 0;; tries++) {
		bool began = false;
		int ret;

		database->trouble = TROUBLE_NONE;
		database->interrupted = false;
		database->patient_until = min_size(work->deadline, berth_deadline(SLICE_NS));
		ret = attempt(cache, work, !writes && failures == MOST_FAILURES - 1, &began);
		if (database->trouble == TROUBLE_ABSENT && !writes)
			return work->body(cache, work->arg);
		if (may_renew(cache))
			ret = renew(cache);

		if (began && work->flags & WORK_ONCE) {
			/* Once the body has begun, only setting the file aside can have to wait. */
			if (database->trouble == TROUBLE_BUSY)
				return fail(-EUCLEAN, "%s is damaged", cache->file->path);
			return ret;
		}
		if (database->trouble == TROUBLE_BUSY) {
			ret = wait_for_lock(cache, tries, work->deadline);
			if (ret)
				return ret;
		} else if (database->trouble != TROUBLE_PASSING || ++failures == MOST_FAILURES) {
			return ret;
		}
	}
}

/* A file that is not there yet reads as an empty one. */
static int file_get(struct berth_cache *cache, struct berth_cache_entry *entry,
		    struct buffer *value)
{
	struct database *database = &cache->file->database;

	return database->handle ? berth_rows_get(database, entry, value) : -ENOENT;
}

static int file_put(struct berth_cache *cache, const struct berth_cache_entry *entry)
{
	return berth_rows_put(&cache->file->database, entry);
}

static int file_walk(struct berth_cache *cache, const char *category, berth_cache_entry_fn fn,
		     void *context)
{
	struct database *database = &cache->file->database;

	return database->handle ? berth_rows_walk(database, category, fn, context) : 0;
}

static off_t byte_of(const struct claim *claim)
{
	return LOCK_GATE + 1 + (off_t)(claim->token >> 2);
}

static int file_claim(struct berth_cache *cache, struct claim *claim)
{
	claim->fd = berth_lock_take(cache->file->path, byte_of(claim));
	return claim->fd < 0 ? claim->fd : 0;
}

static void file_release(struct berth_cache *cache, struct claim *claim)
{
	(void)cache;
	berth_lock_drop(claim->fd, byte_of(claim));
}

/* SQLite keeps its account of locks in the process, and a child would inherit a false one. */
static void file_suspend(struct berth_cache *cache)
{
	cache->file->database.patient_until = 0;
	disconnect(cache->file, true);
}

static void file_close(struct berth_cache *cache)
{
	free(cache->file->path);
	free(cache->file);
}

static const struct store file_store = {
	.run = file_run,
	.get = file_get,
	.put = file_put,
	.walk = file_walk,
	.claim = file_claim,
	.release = file_release,
	.suspend = file_suspend,
	.close = file_close,
};

int berth_file_open(struct berth_cache *cache, const char *path)
{
	struct file *file = calloc(1, sizeof(*file));
	int ret;

	if (!file)
		return fail_no_memory();
	file->gate = -1;
	cache->file = file;
	cache->store = &file_store;
	ret = berth_path_resolve(path, &file->path);
	if (!ret && cache->flags & BERTH_CACHE_READ_ONLY && stat(file->path, &file->status) &&
	    errno == ENOENT)
		return berth_fall_back(&cache->fallbacks, -ENOENT, "there is no file %s to read",
				       file->path);
	return ret;
}

void berth_file_describe(const struct file *file, struct berth_cache_info *info)
{
	info->path = file->path;
	if (file->write_ahead)
		info->flags |= BERTH_CACHE_IS_WRITE_AHEAD;
}

int berth_file_keep_apart(const struct file *file, const char *path)
{
	static const char *const suffixes[] = { "", "-wal", "-shm", "-journal", "-lock" };
	struct stat ours, theirs;

	if (!file || stat(path, &theirs))
		return 0;
	for (size_t i = 0; i < ARRAY_SIZE(suffixes); i++)
		if (!stat(berth_path_with(file->path, suffixes[i]).text, &ours) &&
		    is_same_file(&ours, &theirs))
			return fail(-EINVAL, "%s is the cache's own file", path);
	return 0;
}
