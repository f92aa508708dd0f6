// SPDX-License-Identifier: MIT
/* The library's values as JSON. */
#include <stdio.h>

#include "values.h"

json_t *json_ids(const struct berth_set *set)
{
	json_t *array = json_array();

	for (int id = berth_set_next(set, -1); id >= 0; id = berth_set_next(set, id))
		json_array_append_new(array, json_integer(id));
	return array;
}

json_t *json_unless(int64_t value, int64_t unknown)
{
	return value == unknown ? json_null() : json_integer(value);
}

json_t *json_unless_empty(const char *text)
{
	return *text ? json_text(text) : json_null();
}

json_t *json_bandwidth(double bandwidth)
{
	return bandwidth ? json_real(bandwidth) : json_null();
}

json_t *json_split(const char *list, char separator)
{
	json_t *array = json_array();
	char text[512];

	item_for_each(item, list, separator) {
		snprintf(text, sizeof(text), "%.*s", item.length, item.text);
		json_array_append_new(array, json_text(text));
	}
	return array;
}
