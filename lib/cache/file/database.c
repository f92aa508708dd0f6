// SPDX-License-Identifier: MIT
/* A SQLite connection: its settings, its transactions, and what its errors mean. */
#include <endian.h>
#include <stdio.h>

#include "file.h"

#define STRING(x) #x
#define NUMBER(x) STRING(x)
#define APPLICATION_ID_TEXT NUMBER(FILE_APPLICATION_ID)
#define VERSION_TEXT NUMBER(FILE_VERSION)

/* One transaction, with a rollback journal, so a file is either empty or whole. */
static const char schema[] =
	"CREATE TABLE categories (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE);"
	"CREATE TABLE entries (id INTEGER PRIMARY KEY, category INTEGER NOT NULL,"
	" written INTEGER NOT NULL, checksum INTEGER NOT NULL, key BLOB NOT NULL,"
	" value BLOB NOT NULL, UNIQUE (category, key));"
	"PRAGMA application_id = " APPLICATION_ID_TEXT "; PRAGMA user_version = " VERSION_TEXT;

/* rows.c names these columns. */
#define COLUMNS "SELECT value, written, checksum, key, name, entries.id FROM "
#define BY_CATEGORY COLUMNS "categories CROSS JOIN entries ON category = categories.id "

static const char *const statement_texts[STATEMENT_COUNT] = {
	[STATEMENT_BEGIN_READ] = "BEGIN",
	/* All the waiting is here, before any work is done. */
	[STATEMENT_BEGIN_WRITE] = "BEGIN EXCLUSIVE",
	[STATEMENT_COMMIT] = "COMMIT",
	[STATEMENT_VERSION] = "PRAGMA user_version",
	[STATEMENT_GET] = BY_CATEGORY "WHERE name = ?1 AND key = ?2",
	[STATEMENT_PUT] = "INSERT OR REPLACE INTO entries (category, key, value, written, checksum)"
			  " VALUES (?1, ?2, ?3, ?4, ?5)",
	[STATEMENT_REMOVE] = "DELETE FROM entries WHERE id = ?1",
	[STATEMENT_FIND_CATEGORY] = "SELECT id FROM categories WHERE name = ?1",
	[STATEMENT_ADD_CATEGORY] = "INSERT INTO categories (name) VALUES (?1)",
	[STATEMENT_WALK_ALL] = BY_CATEGORY "ORDER BY name, key",
	[STATEMENT_WALK_CATEGORY] = BY_CATEGORY "WHERE name = ?1 ORDER BY key",
	[STATEMENT_WALK_FROM] = COLUMNS "entries CROSS JOIN categories ON category = categories.id"
					" WHERE entries.id >= ?1 ORDER BY entries.id",
};

static int fail_in_system(struct database *database, int error)
{
	const char *path = database->path;

	database->trouble = TROUBLE_PASSING;
	if (error == ENOSPC || error == EDQUOT || error == EFBIG)
		return fail(-error, "cannot write %s: %s; make room, or use berth cache prune",
			    path, strerror(error));
	if (error == EACCES || error == EPERM || error == EROFS || error == EMFILE ||
	    error == ENFILE || error == ESTALE)
		return fail(-error, "cannot use %s: %s", path, strerror(error));
	return fail(-EIO, "cannot use %s: %s (%s)", path, sqlite3_errmsg(database->handle),
		    strerror(error ? error : EIO));
}

int berth_database_damaged(struct database *database, const char *evidence)
{
	database->trouble = TROUBLE_DAMAGE;
	return fail(-EUCLEAN, "%s is damaged, or is not a cache (%s)", database->path, evidence);
}

static int explain(struct database *database, int code)
{
	const char *path = database->path;

	switch (code & 0xff) {
	case SQLITE_OK:
		return 0;
	case SQLITE_BUSY:
	case SQLITE_PROTOCOL:
		database->trouble = TROUBLE_BUSY;
		return -EBUSY;
	case SQLITE_NOMEM:
		return fail_no_memory();
	case SQLITE_FULL:
		return fail_in_system(database, ENOSPC);
	case SQLITE_IOERR:
	case SQLITE_CANTOPEN:
		return fail_in_system(database, sqlite3_system_errno(database->handle));
	case SQLITE_READONLY:
		return fail_in_system(database, 0);
	case SQLITE_CORRUPT:
	case SQLITE_NOTADB:
	/* Our statements are fixed, so these too mean that the schema or an index is not ours. */
	case SQLITE_ERROR:
	case SQLITE_CONSTRAINT:
	case SQLITE_MISMATCH:
	case SQLITE_TOOBIG:
		return berth_database_damaged(database, sqlite3_errmsg(database->handle));
	default:
		return fail(-EIO, "cannot use %s: %s", path, sqlite3_errmsg(database->handle));
	}
}

int berth_database_execute(struct database *database, const char *sql)
{
	return explain(database, sqlite3_exec(database->handle, sql, NULL, NULL, NULL));
}

int berth_database_prepare(struct database *database, enum statement which,
			   sqlite3_stmt **statement)
{
	int code = SQLITE_OK;

	if (!database->statements[which])
		code = sqlite3_prepare_v2(database->handle, statement_texts[which], -1,
					  &database->statements[which], NULL);
	*statement = database->statements[which];
	return explain(database, code);
}

int berth_database_step(struct database *database, sqlite3_stmt *statement)
{
	int ret = sqlite3_step(statement);

	if (ret == SQLITE_ROW)
		return 1;
	ret = ret == SQLITE_DONE ? 0 : explain(database, ret);
	sqlite3_reset(statement);
	return ret;
}

static int run(struct database *database, enum statement which)
{
	sqlite3_stmt *statement;

	return berth_database_prepare(database, which, &statement)
		       ?: berth_database_step(database, statement);
}

/* While SQLite waits here for readers to leave, it keeps new ones out. */
static int wait_briefly(void *arg, int tries)
{
	struct database *database = arg;
	int ret = database->interrupted ? -EINTR : berth_back_off(tries, database->patient_until);

	database->interrupted = ret == -EINTR;
	return !ret;
}

int berth_database_open(struct database *database, const char *path, const char *parameters)
{
	char uri[PATH_MAX] = "file:", *at = uri + strlen(uri);
	int ret;

	for (const char *from = path; *from; from++)
		at += sprintf(at, strchr("%?#", *from) ? "%%%02x" : "%c", *from);
	sprintf(at, "?%s", parameters);

	database->path = path;
	ret = explain(database,
		      sqlite3_open_v2(uri, &database->handle,
				      SQLITE_OPEN_READWRITE | SQLITE_OPEN_URI |
					      SQLITE_OPEN_NOMUTEX | SQLITE_OPEN_PRIVATECACHE,
				      NULL));
	if (ret) {
		berth_database_close(database, true);
		return ret;
	}
	sqlite3_busy_handler(database->handle, wait_briefly, database);
	/* Files are passed around, and none of ours has any use for these. */
	sqlite3_db_config(database->handle, SQLITE_DBCONFIG_ENABLE_TRIGGER, 0, NULL);
	sqlite3_db_config(database->handle, SQLITE_DBCONFIG_ENABLE_VIEW, 0, NULL);
	return 0;
}

void berth_database_close(struct database *database, bool tidy)
{
	for (int i = 0; i < STATEMENT_COUNT; i++) {
		sqlite3_finalize(database->statements[i]);
		database->statements[i] = NULL;
	}
	if (database->handle && !tidy)
		sqlite3_db_config(database->handle, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1, NULL);
	sqlite3_close(database->handle);
	database->handle = NULL;
}

static int refuse_newer(const struct database *database, int version)
{
	return fail(-EPROTONOSUPPORT,
		    "%s has format %d, and berth %s knows up to %d; upgrade, or use another file",
		    database->path, version, berth_version(), FILE_VERSION);
}

/* The first 100 bytes of any SQLite file. */
struct header {
	char magic[16];
	uint16_t page_size;
	uint8_t write_version, read_version; /* 2 with a write-ahead log */
	uint8_t unused[40];
	uint32_t user_version, incremental_vacuum, application_id;
	uint8_t rest[28];
};

/* Whatever else may be wrong with the header, SQLite will find. */
int berth_database_inspect(struct database *database, bool *write_ahead)
{
	sqlite3_file *file = NULL;
	struct header header;
	int code;

	*write_ahead = false;
	sqlite3_file_control(database->handle, "main", SQLITE_FCNTL_FILE_POINTER, &file);
	code = file->pMethods->xRead(file, &header, sizeof(header), 0);
	if (code && code != SQLITE_IOERR_SHORT_READ)
		return fail_in_system(database, errno);
	if (code || memcmp(header.magic, "SQLite format 3", sizeof(header.magic)) != 0)
		return 0;
	if (be32toh(header.application_id) != FILE_APPLICATION_ID)
		return fail(-EINVAL, "%s is another program's database, not a berth cache",
			    database->path);
	if ((int32_t)be32toh(header.user_version) > FILE_VERSION)
		return refuse_newer(database, (int32_t)be32toh(header.user_version));
	/* SQLite would take it for a file of the future, and never write to it again. */
	if (header.write_version > 2)
		return berth_database_damaged(database, "its header is garbled");
	*write_ahead = header.read_version == 2;
	return 0;
}

/* A log stays consistent without a sync for each commit. A rollback journal does not. */
int berth_database_configure(struct database *database, bool write_ahead)
{
	return berth_database_execute(database, "PRAGMA cell_size_check = ON;"
						"PRAGMA secure_delete = OFF;"
						"PRAGMA mmap_size = 0;"
						"PRAGMA journal_size_limit = 8388608")
		       ?: berth_database_execute(database, write_ahead
								   ? "PRAGMA synchronous = NORMAL"
								   : "PRAGMA synchronous = FULL");
}

static int read_version(struct database *database, int *version)
{
	sqlite3_stmt *statement;
	int ret = berth_database_prepare(database, STATEMENT_VERSION, &statement)
			  ?: berth_database_step(database, statement);

	if (ret < 0)
		return ret;
	*version = sqlite3_column_int(statement, 0);
	sqlite3_reset(statement);
	return 0;
}

int berth_database_create(struct database *database, bool write_ahead)
{
	int version = 0;
	int ret = run(database, STATEMENT_BEGIN_WRITE) ?: read_version(database, &version);

	if (!ret && !version)
		ret = berth_database_execute(database, schema);
	ret = berth_database_end(database, ret);
	if (!ret && !version && write_ahead)
		ret = berth_database_execute(database, "PRAGMA journal_mode = WAL");
	return ret;
}

/* In exclusive mode SQLite keeps the log's index in private memory, which is safe anywhere. */
int berth_database_drop_log(struct database *database)
{
	return berth_database_execute(database, "PRAGMA locking_mode = EXCLUSIVE")
		       ?: berth_database_end(database, berth_database_begin(database, false))
		       ?: berth_database_execute(database, "PRAGMA journal_mode = DELETE;"
							   "PRAGMA locking_mode = NORMAL");
}

int berth_database_begin(struct database *database, bool writes)
{
	int version = 0;
	int ret = run(database, writes ? STATEMENT_BEGIN_WRITE : STATEMENT_BEGIN_READ)
			  ?: read_version(database, &version);

	*database->category = '\0';
	if (ret || version == FILE_VERSION)
		return ret;
	if (version > FILE_VERSION)
		return refuse_newer(database, version);
	return berth_database_damaged(database, "it has no format version");
}

int berth_database_end(struct database *database, int ret)
{
	/* A miss is common, and undoing nothing would cost a parse. */
	if (!ret || sqlite3_txn_state(database->handle, NULL) == SQLITE_TXN_READ)
		ret = run(database, STATEMENT_COMMIT) ?: ret;
	if (!sqlite3_get_autocommit(database->handle))
		sqlite3_exec(database->handle, "ROLLBACK", NULL, NULL, NULL);
	return ret;
}
