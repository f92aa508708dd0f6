// SPDX-License-Identifier: MIT
/* Writing a topology file, in the part of XML that NCCL and RCCL read: no prolog and no tabs. */
#include <stdarg.h>
#include <stdio.h>

#include "../wiring.h"

void berth_text_add(struct text *text, const char *format, ...)
{
	bool room = text && text->length < text->capacity;
	va_list args;

	if (!text)
		return;
	va_start(args, format);
	text->length += vsnprintf(room ? text->start + text->length : NULL,
				  room ? text->capacity - text->length : 0, format, args);
	va_end(args);
}

static void write_value(struct text *text, const char *value)
{
	while (*value) {
		size_t plain = strcspn(value, "\"&<\t\r\n");

		berth_text_add(text, "%.*s", (int)plain, value);
		value += plain;
		if (*value)
			berth_text_add(text, "&#%d;", *value++);
	}
}

static void write_start(struct text *text, const struct element *element, int depth)
{
	berth_text_add(text, "%*s<%s", 2 * depth, "", berth_tag_names[element->tag]);
	for (int i = 0; i < element->attribute_count; i++) {
		berth_text_add(text, " %s=\"", element->attributes[i].name);
		write_value(text, element->attributes[i].value);
		berth_text_add(text, "\"");
	}
	berth_text_add(text, element->first ? ">\n" : "/>\n");
}

size_t berth_wiring_format(const struct berth_wiring *wiring, char *start, size_t capacity)
{
	struct text text = { .start = start, .capacity = start ? capacity : 0 };
	int depth = 0;

	if (text.capacity)
		*start = '\0';
	for (const struct element *element = wiring ? wiring->root : NULL; element;) {
		write_start(&text, element, depth);
		if (element->first) {
			element = element->first;
			depth++;
			continue;
		}
		while (!element->next && element->parent) {
			element = element->parent;
			berth_text_add(&text, "%*s</%s>\n", 2 * --depth, "",
				       berth_tag_names[element->tag]);
		}
		element = element->next;
	}
	return text.length;
}
