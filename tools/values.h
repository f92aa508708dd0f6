/* SPDX-License-Identifier: MIT */
/* The library's values as text and as JSON. What is unknown, or does not apply, is null. */
#ifndef BERTH_TOOL_VALUES_H
#define BERTH_TOOL_VALUES_H

#include <string.h>

#include "tool.h"

/* Walks one of the library's lists: @call may use @item.index and fills in @item.info. */
#define info_for_each(item, type, call)                     \
	for (struct {                                       \
		     int index;                             \
		     struct type info;                      \
	     } item = { .info.size = sizeof(struct type) }; \
	     !(call); item.index++)

/* Walks the items of @list, each as @item.text and @item.length. */
#define item_for_each(item, list, separator)                                                 \
	for (struct {                                                                        \
		     const char *text;                                                       \
		     int length;                                                             \
	     } item = { .text = (list) };                                                    \
	     (item.length = (int)(strchrnul(item.text, separator) - item.text), *item.text); \
	     item.text += item.length + !!item.text[item.length])

static inline const char *plural(int count)
{
	return count == 1 ? "" : "s";
}

json_t *json_ids(const struct berth_set *set);
json_t *json_unless(int64_t value, int64_t unknown);
json_t *json_unless_empty(const char *text);
json_t *json_bandwidth(double bandwidth);
json_t *json_split(const char *list, char separator);

#endif
