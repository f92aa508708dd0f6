/* SPDX-License-Identifier: MIT */
/*
 * The store that is a SQLite file. docs/formats.md describes it, and its locks.
 *
 * Only SQLite may open the file: closing any other fd of it would drop the POSIX
 * locks that this process's connections hold.
 */
#ifndef BERTH_CACHE_FILE_H
#define BERTH_CACHE_FILE_H

#include <limits.h>
#include <sqlite3.h>
#include <sys/stat.h>

#include "../internal.h"

#define FILE_APPLICATION_ID 0x62727468 /* "brth" */
#define FILE_VERSION 1

/* What to do about the error that a call has just returned. */
enum trouble {
	TROUBLE_NONE, /* report it */
	TROUBLE_BUSY, /* wait */
	TROUBLE_PASSING, /* connect again, a few times */
	TROUBLE_DAMAGE, /* set the file aside */
	TROUBLE_ABSENT, /* make the file */
	TROUBLE_STRAY_LOG, /* set the log aside */
};

/* database.c: one connection */

enum statement {
	STATEMENT_BEGIN_READ,
	STATEMENT_BEGIN_WRITE,
	STATEMENT_COMMIT,
	STATEMENT_VERSION,
	STATEMENT_GET,
	STATEMENT_PUT,
	STATEMENT_REMOVE,
	STATEMENT_FIND_CATEGORY,
	STATEMENT_ADD_CATEGORY,
	STATEMENT_WALK_ALL,
	STATEMENT_WALK_CATEGORY,
	STATEMENT_WALK_FROM,
	STATEMENT_COUNT,
};

struct database {
	sqlite3 *handle; /* NULL unless it is open */
	const char *path;
	sqlite3_stmt *statements[STATEMENT_COUNT]; /* prepared at their first use */
	enum trouble trouble;
	int64_t patient_until; /* SQLite may wait for a lock until then */
	bool interrupted;
	/* The last category put in this transaction, or "". */
	int64_t category_id;
	char category[BERTH_CACHE_CATEGORY_MAX + 1];
};

/* Reads nothing yet. @parameters is the query of a SQLite URI. */
int berth_database_open(struct database *database, const char *path, const char *parameters);
/* Unless @tidy, it leaves the file and its log exactly as they are. */
void berth_database_close(struct database *database, bool tidy);
/* Refuses a foreign or newer file from its first bytes, before SQLite can touch it. */
int berth_database_inspect(struct database *database, bool *write_ahead);
int berth_database_configure(struct database *database, bool write_ahead);
/* Does nothing to a file that has contents. */
int berth_database_create(struct database *database, bool write_ahead);
int berth_database_drop_log(struct database *database);
/* Checks the version each time, since a later release may upgrade the file under us. */
int berth_database_begin(struct database *database, bool writes);
/* Commits, or rolls back if @ret is an error. Returns the outcome. */
int berth_database_end(struct database *database, int ret);

int berth_database_damaged(struct database *database, const char *evidence);
int berth_database_execute(struct database *database, const char *sql);
int berth_database_prepare(struct database *database, enum statement which,
			   sqlite3_stmt **statement);
/* Returns 1 for a row. At the end, or with an error, it resets the statement. */
int berth_database_step(struct database *database, sqlite3_stmt *statement);

/* rows.c: entries, within a transaction */

int berth_rows_get(struct database *database, struct berth_cache_entry *entry,
		   struct buffer *value);
int berth_rows_put(struct database *database, const struct berth_cache_entry *entry);
int berth_rows_walk(struct database *database, const char *category, berth_cache_entry_fn fn,
		    void *context);
/* Copies every sound entry that can still be reached in @damaged. */
int berth_rows_salvage(struct database *database, struct database *damaged, uint64_t *entries);

/* place.c: the files and their folder */

/* Paths are no longer than SQLite allows, which leaves room for any suffix. */
struct path {
	char text[PATH_MAX];
};

struct path berth_path_with(const char *path, const char *suffix);
/* Absolute, and without symbolic links, so that all users agree on the companions' names. */
int berth_path_resolve(const char *path, char **resolved);
/* Whether every process that can reach @path is known to run on this host. */
bool berth_path_is_local(const char *path);
bool berth_path_is_writable(const char *path);
bool berth_path_has_log(const char *path);

static inline bool is_same_file(const struct stat *a, const struct stat *b)
{
	return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

/* SQLite would delete the log of such a file. */
static inline bool is_empty_to_sqlite(const struct stat *status)
{
	return status->st_size <= 1;
}

/* Users of the file share this byte of the lock file. Making or moving it needs it alone. */
#define LOCK_GATE 0

/* A private fd, or a negative errno. If @make, it makes the lock file and its folders. */
int berth_lock_open(const char *path, bool make);
/* @type is F_RDLCK, F_WRLCK or F_UNLCK. Gives -EBUSY at once, and no sentence. */
int berth_lock_byte(int fd, off_t byte, short type);
/* Opens the lock file and takes one byte alone. Returns the fd. */
int berth_lock_take(const char *path, off_t byte);
void berth_lock_drop(int fd, off_t byte);

/* wal.c: @gate is the lock file, and @status the file's */

/* Notes that the log at @path is this file's. */
void berth_wal_pair(int gate, const char *path, const struct stat *status);
/* Whether the log at @path was noted as another file's. */
bool berth_wal_is_stray(int gate, const char *path, const struct stat *status);

/* store.c */

struct file {
	char *path;
	struct database database;
	struct stat status; /* of the file that is open, or was last */
	int gate; /* the lock file, or -1 */
	bool in_gate;
	bool writable; /* these are of the connection */
	bool write_ahead;
	bool unpaired; /* the log is yet to be noted as this file's */
	bool unlocked; /* it reads without locks, so it must check that nothing changed */
};

static inline bool serves_one_host(const struct berth_cache *cache)
{
	return !(cache->flags & BERTH_CACHE_MANY_HOSTS) && berth_path_is_local(cache->file->path);
}

/* renew.c */

/* Sets aside a stray log, or a file found @damaged, and makes what is missing. Not connected. */
int berth_file_renew(struct berth_cache *cache, bool damaged);

#endif
