// SPDX-License-Identifier: MIT
/* berth as a contestant, with its defaults, through the shared library. */
#include <stdlib.h>

#include <berth.h>

#include "cache.h"
#include "check.h"

static struct berth_cache *cache;

void store_open(const char *path)
{
	check(berth_cache_open(
		&(struct berth_cache_opts){ .size = sizeof(struct berth_cache_opts), .path = path },
		BERTH_SEC, &cache));
}

void store_close(void)
{
	berth_cache_close(cache);
}

void store_import(const char *path, const char *file)
{
	store_open(path);
	check(berth_cache_import(cache, file, NULL, BERTH_SEC));
	store_close();
}

const void *store_get(const void *key)
{
	static char value[VALUE_BYTES];
	size_t bytes;
	int ret = berth_cache_get(cache, CATEGORY, key, KEY_BYTES, value, sizeof(value), &bytes,
				  BERTH_SEC);

	return !ret && bytes == VALUE_BYTES ? value : NULL;
}
