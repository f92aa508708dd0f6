/* SPDX-License-Identifier: MIT */
/*
 * The store that is a SQLite file. docs/internals/formats.md describes the file and its locks.
 *
 * Users copy other files over this one at any time, so nothing that was read from it
 * is trusted unless its status shows that it has not changed since. Each write uses a
 * new connection, with a rollback journal.
 *
 * Only SQLite may open the file: closing any other fd of it would drop the POSIX
 * locks that this process's connections hold.
 */
#ifndef BERTH_CACHE_FILE_H
#define BERTH_CACHE_FILE_H

#include <limits.h>
#include <sqlite3.h>

#include "../internal.h"

#define FILE_APPLICATION_ID 0x62727468 /* "brth" */
#define FILE_VERSION 1

/* What to do about the error that a call has just returned. */
enum remedy {
	REMEDY_NONE, /* report the error */
	REMEDY_WAIT,
	REMEDY_RETRY, /* a few times */
	REMEDY_REPLACE, /* set the damaged file aside and make a new one */
	REMEDY_CREATE,
};

/* One try at a piece of work. The connections that it uses report to it. */
struct attempt {
	enum remedy remedy;
	const char *awaited; /* for REMEDY_WAIT: what a timeout's message puts before the path */
	int64_t busy_deadline; /* SQLite may wait for a lock until then */
	bool interrupted;
};

static inline int ask_to_wait(struct attempt *attempt, const char *awaited)
{
	attempt->remedy = REMEDY_WAIT;
	attempt->awaited = awaited;
	return -EBUSY;
}

static inline int ask_to_wait_for_lock(struct attempt *attempt)
{
	return ask_to_wait(attempt, "another process to unlock");
}

/* path.c: the file's name, its status, and the files beside it */

/* Paths are no longer than SQLite allows, which leaves room for any suffix. */
struct path {
	char text[PATH_MAX];
};

/* It has no padding, so that memcmp() can compare two. */
struct file_status {
	uint64_t device, inode, size;
	int64_t modified_ns, changed_ns;
	uint32_t mode, uid, gid, unused;
};

struct path berth_path_with(const char *path, const char *suffix);
/* Makes @path absolute and follows its links, so that all users find the same journal. */
int berth_path_resolve(const char *path, char **resolved);
/* On failure, zeroes @status and returns a negative errno without an error message. */
int berth_path_status(const char *path, struct file_status *status);
bool berth_path_is_writable(const char *path);
int berth_path_make_folders(const char *path);

static inline bool is_same_file(const struct file_status *a, const struct file_status *b)
{
	return a->device == b->device && a->inode == b->inode;
}

/* lock.c: the lock file */

/* The byte of the lock file that is locked to write, create or move the cache file. */
#define LOCK_WRITER 0
/* The first of 2^62 bytes. Each is locked by the process that is tuning a key. */
#define LOCK_CLAIMS 1

/* A caller's place among those that wait for the file. It starts as QUEUE_ENTRY_INIT. */
struct queue_entry {
	int fd; /* the lock file, or -1 */
	int64_t arrived_us; /* since 1970; 0 before the first wait */
	int64_t position_us; /* the ticket that is locked, or 0 */
};

#define QUEUE_ENTRY_INIT ((struct queue_entry){ .fd = -1 })

/*
 * Locks one byte of the lock file, creating the file if needed. Returns an fd, or -EBUSY at
 * once.
 */
int berth_lock_take(const char *path, off_t byte);
void berth_lock_drop(int fd, off_t byte);
/* Reads the start of the lock file. Returns false if that is missing or too short. */
bool berth_lock_read(const char *path, void *data, size_t bytes);

/* Joins the queue, or keeps the caller's place in it. Returns the microseconds waited so far. */
int64_t berth_queue_wait(struct queue_entry *entry, const char *path);
/* Takes LOCK_WRITER. Gives -EBUSY if it is held or, unless @urgent, if others came first. */
int berth_queue_lock_writer(struct queue_entry *entry, const char *path, bool urgent);
void berth_queue_unlock_writer(struct queue_entry *entry);
void berth_queue_leave(struct queue_entry *entry);

/* database.c: one connection */

enum statement {
	STATEMENT_GET_BY_ID,
	STATEMENT_GET_BY_KEY,
	STATEMENT_PUT,
	STATEMENT_REMOVE,
	STATEMENT_FIND_CATEGORY,
	STATEMENT_ADD_CATEGORY,
	STATEMENT_WALK_ALL,
	STATEMENT_WALK_CATEGORY,
	STATEMENT_WALK_FROM,
	STATEMENT_LIST_CHECKSUMS,
	STATEMENT_GET_CHECKSUM,
	STATEMENT_LAST_ID,
	STATEMENT_NEXT_WRITTEN,
	STATEMENT_CHECK_INTEGRITY,
	STATEMENT_VERSION,
	STATEMENT_SCHEMA_COOKIE,
	STATEMENT_COUNT,
};

struct database {
	sqlite3 *handle; /* NULL unless it is open */
	const char *path;
	struct attempt *attempt;
	sqlite3_stmt *statements[STATEMENT_COUNT]; /* prepared at their first use */
	/* The last category put through this connection, or "". */
	int64_t category_id;
	char category[BERTH_CACHE_CATEGORY_MAX + 1];
};

/* The first 100 bytes of any SQLite file. Its numbers are big-endian. */
struct header {
	char magic[16];
	uint16_t page_size;
	uint8_t write_version, read_version; /* 2 with a write-ahead log */
	uint8_t page_layout[4];
	uint32_t change_counter, page_count;
	uint8_t free_list[8];
	uint32_t schema_cookie;
	uint8_t settings[16];
	uint32_t user_version, incremental_vacuum, application_id;
	uint8_t reserved[28];
};

static inline bool uses_wal(const struct header *header)
{
	return header->read_version == 2;
}

/* Reads nothing yet. @parameters is the query of a SQLite URI. */
int berth_database_open(struct database *database, struct attempt *attempt, const char *path,
			const char *parameters);
/* Rolls back an open transaction. It accepts a connection that is closed. */
void berth_database_close(struct database *database);

/* These three work on the file itself, without SQLite's page cache or recovery. */
int berth_database_lock_shared(struct database *database);
void berth_database_unlock(struct database *database);
/* Bytes past the end of the file read as zeros. */
int berth_database_read(struct database *database, void *data, size_t bytes, uint64_t offset);

/* Each starts a transaction and checks the format. A read lasts until the connection closes. */
int berth_database_begin_read(struct database *database);
int berth_database_begin_write(struct database *database);
int berth_database_commit(struct database *database);
/* Does nothing to a file that has contents. */
int berth_database_create(struct database *database);
/* Applies a pending journal or write-ahead log, and changes the file to a rollback journal. */
int berth_database_recover(struct database *database);

int berth_database_damaged(struct database *database, const char *evidence);
int berth_database_check_version(const struct database *database, int64_t version);
int berth_database_execute(struct database *database, const char *sql);
int berth_database_prepare(struct database *database, enum statement which,
			   sqlite3_stmt **statement);
/* Returns 1 for a row. At the end, or with an error, it resets the statement. */
int berth_database_step(struct database *database, sqlite3_stmt *statement);
/* Runs a statement that gives one number. */
int berth_database_query(struct database *database, enum statement which, int64_t *number);

/* rows.c: entries, within a transaction */

int berth_rows_get(struct database *database, struct berth_cache_entry *entry,
		   struct buffer *value);
int berth_rows_put(struct database *database, const struct berth_cache_entry *entry);
int berth_rows_walk(struct database *database, const char *category, berth_cache_entry_fn fn,
		    void *context);
/* Copies every valid entry that can still be read from @damaged. */
int berth_rows_salvage(struct database *database, struct database *damaged, uint64_t *entries);

/* snapshot.c: a copy of the file and one log in memory, where SQLite can recover it */

/* A log is a rollback journal or a write-ahead log. */
enum log_kind {
	LOG_JOURNAL,
	LOG_WAL,
	LOG_KINDS,
};

static inline struct path log_path(const char *path, enum log_kind kind)
{
	return berth_path_with(path, kind == LOG_WAL ? "-wal" : "-journal");
}

struct snapshot {
	struct database database;
	sqlite3_vfs vfs;
	char vfs_name[32];
	struct buffer contents, logs[LOG_KINDS];
};

/* Copies the first @bytes of @source, which is locked, and its log. It reads no pages yet. */
int berth_snapshot_open(struct snapshot *snapshot, struct database *source, uint64_t bytes,
			enum log_kind kind);
/* Leaves @snapshot zeroed, and accepts one that is. */
void berth_snapshot_close(struct snapshot *snapshot);

/* journal.c and wal.c: whether a log belongs to the file beside it */

enum log_state {
	LOG_ABSENT,
	LOG_PENDING, /* the file is incomplete without it */
	LOG_STALE, /* it belongs to a file that has been replaced */
};

/* Ties the journal of the write transaction that has just begun to the file. */
int berth_journal_mark(struct database *database);
/* Each returns a log_state or a negative errno. */
int berth_journal_classify(const char *path, const struct header *header);
int berth_wal_classify(struct file *file);

/* reader.c: the connection that stays open between reads */

/* Everything that shows whether the file's contents have changed. */
struct file_state {
	struct file_status status, logs[LOG_KINDS];
	struct header header;
	uint32_t unused;
};

struct file {
	char *path;
	struct attempt attempt;
	struct database reader;
	struct snapshot snapshot; /* open if a log is pending */
	struct database *view; /* whichever of those two is in a read transaction, or NULL */
	struct database *current; /* used by the current work; NULL if there is no file */
	struct file_state state; /* when the reader last connected */
	enum log_state logs[LOG_KINDS];
	bool timestamps_are_old; /* so any later change will give new timestamps */
	bool is_truncated;
};

/* Takes SQLite's shared lock, after connecting again if the file has changed. */
int berth_reader_lock(struct file *file);
/* Starts a read transaction and sets @file->view. The caller holds the lock. */
int berth_reader_begin(struct file *file);
void berth_reader_unlock(struct file *file);
void berth_reader_close(struct file *file);
/* Whether the file's status is still the one that the reader connected to. */
bool berth_reader_is_current(const struct file *file);
/* Sets REMEDY_RETRY and returns -ESTALE. */
int berth_file_fail_changed(struct file *file);
/* Whether the file was last written less than @ns before now. */
bool berth_file_is_newer_than(const struct file_status *status, int64_t ns);

/* repair.c */

/* Renames the stale logs. The caller holds LOCK_WRITER. */
int berth_file_set_stale_logs_aside(struct file *file);
/* Renames the file if it is @damaged, and creates one if there is none. It takes LOCK_WRITER. */
int berth_file_repair(struct berth_cache *cache, bool damaged);

#endif
