// SPDX-License-Identifier: MIT
/*
 * LMDB at its best. The category is a database that is opened once, one read
 * transaction serves every get, and values are read in place. An import sorts and appends.
 */
#include <fcntl.h>
#include <lmdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cache.h"

#define HEAD_BYTES (12 + strlen(CATEGORY))
#define ENTRY_BYTES (8 + KEY_BYTES + VALUE_BYTES)

static MDB_env *environment;
static MDB_txn *transaction;
static MDB_dbi database;

static void check(int ret)
{
	if (ret) {
		fprintf(stderr, "%s\n", mdb_strerror(ret));
		exit(1);
	}
}

static void begin(const char *path, bool writes)
{
	check(mdb_env_create(&environment));
	check(mdb_env_set_maxdbs(environment, 1));
	check(mdb_env_set_mapsize(environment, (size_t)1 << 30));
	check(mdb_env_open(environment, path, MDB_NOSUBDIR | (writes ? MDB_WRITEMAP : 0), 0666));
	check(mdb_txn_begin(environment, NULL, writes ? 0 : MDB_RDONLY, &transaction));
	check(mdb_dbi_open(transaction, CATEGORY, writes ? MDB_CREATE : 0, &database));
}

void store_open(const char *path)
{
	begin(path, false);
}

void store_close(void)
{
	mdb_txn_abort(transaction);
	mdb_env_close(environment);
}

static int by_key(const void *a, const void *b)
{
	return memcmp(*(char *const *)a, *(char *const *)b, KEY_BYTES);
}

void store_import(const char *path, const char *file)
{
	int fd = open(file, O_RDONLY | O_CLOEXEC);
	size_t bytes = lseek(fd, 0, SEEK_END), count = (bytes - HEAD_BYTES) / ENTRY_BYTES;
	char *contents = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE | MAP_POPULATE, fd, 0);
	char **keys = calloc(count, sizeof(*keys));

	if (contents == MAP_FAILED || !keys)
		exit(1);
	for (size_t i = 0; i < count; i++)
		keys[i] = contents + HEAD_BYTES + i * ENTRY_BYTES + 4;
	qsort(keys, count, sizeof(*keys), by_key);
	begin(path, true);
	for (size_t i = 0; i < count; i++)
		check(mdb_put(transaction, database, &(MDB_val){ KEY_BYTES, keys[i] },
			      &(MDB_val){ VALUE_BYTES, keys[i] + KEY_BYTES + 4 }, MDB_APPEND));
	check(mdb_txn_commit(transaction));
	mdb_env_close(environment);
	free(keys);
	munmap(contents, bytes);
	close(fd);
}

const void *store_get(const void *key)
{
	MDB_val value;
	int ret = mdb_get(transaction, database, &(MDB_val){ KEY_BYTES, (void *)key }, &value);

	return !ret && value.mv_size == VALUE_BYTES ? value.mv_data : NULL;
}
