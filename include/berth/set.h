/* SPDX-License-Identifier: MIT */
/*
 * Sets of CPU or NUMA node ids. They grow as needed.
 *
 * Any number of threads may read a set that none is changing.
 */
#ifndef BERTH_SET_H
#define BERTH_SET_H

#include <berth/core.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The highest id. It bounds what a mistyped range can allocate. */
#define BERTH_SET_MAX ((1 << 20) - 1)

struct berth_set;

/*
 * Makes a set from a list such as "0,2-3" or "0-15:2/4" (the first two of every
 * four). NULL and "" give an empty set.
 */
BERTH_API int berth_set_create(const char *list, struct berth_set **set);
BERTH_API void berth_set_close(struct berth_set *set);

BERTH_API int berth_set_add(struct berth_set *set, int id);
BERTH_API void berth_set_remove(struct berth_set *set, int id);

/* 1 if @id is in the set, else 0. */
BERTH_API int berth_set_has(const struct berth_set *set, int id);
BERTH_API int berth_set_count(const struct berth_set *set);

/* The lowest id above @after, or -1. Start from -1. */
BERTH_API int berth_set_next(const struct berth_set *set, int after);

/* Writes the set as a list and returns its full length, as snprintf() does. */
BERTH_API size_t berth_set_format(const struct berth_set *set, char *text, size_t capacity);

#ifdef __cplusplus
}
#endif

#endif
