// SPDX-License-Identifier: MIT
/* Error messages, and formatting of values. */
#include <ctype.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tool.h"

const char *command_name;

int complain(int status, const char *format, ...)
{
	char text[1024];
	va_list args;

	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	/* The message may quote an untrusted file. */
	for (char *at = text; *at; at++)
		if (iscntrl((unsigned char)*at) && *at != '\n' && *at != '\t')
			*at = '?';
	fflush(stdout);
	/* Use a single write, since all ranks share the stream. */
	fprintf(stderr, "berth%s%s: %s\n", command_name ? " " : "",
		command_name ? command_name : "", text);
	return status;
}

int complain_of_library(int code)
{
	return complain(code == -EINVAL ? EXIT_USAGE : EXIT_FAILED, "%s", berth_last_error());
}

int print_json(json_t *json)
{
	int failed =
		!json || json_dumpf(json, stdout,
				    JSON_INDENT(2) | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(6));

	json_decref(json);
	putchar('\n');
	return failed ? complain(EXIT_FAILED, "cannot write the output") : EXIT_DONE;
}

json_t *json_text(const char *text)
{
	json_t *json = json_string(text);
	char *ascii = json ? NULL : strdup(text);

	if (!ascii)
		return json;
	for (char *at = ascii; *at; at++)
		if (*at & 0x80)
			*at = '?';
	json = json_string(ascii);
	free(ascii);
	return json;
}

static char *next_buffer(size_t bytes)
{
	static char *buffers[4];
	static size_t next;
	char **buffer = &buffers[next++ % ARRAY_SIZE(buffers)];

	free(*buffer);
	*buffer = malloc(bytes);
	if (!*buffer)
		exit(complain(EXIT_FAILED, "out of memory"));
	return *buffer;
}

const char *human_bytes(uint64_t bytes)
{
	static const char *const units[] = { "B", "KiB", "MiB", "GiB", "TiB" };
	char *text = next_buffer(32);
	double value = (double)bytes;
	size_t unit = 0;

	for (; value >= 1024 && unit + 1 < ARRAY_SIZE(units); unit++)
		value /= 1024;
	snprintf(text, 32, "%.*f %s", value == (double)(uint64_t)value ? 0 : 1, value, units[unit]);
	return text;
}

const char *escaped(const char *text)
{
	char *start = next_buffer(4 * strlen(text) + 1), *end = start;

	for (; *text; text++) {
		unsigned char byte = *text;

		end += sprintf(
			end, byte > ' ' && byte < 0x7f && !strchr("\\\"", byte) ? "%c" : "\\x%02x",
			byte);
	}
	*end = '\0';
	return start;
}

const char *set_text(const struct berth_set *set)
{
	size_t bytes = berth_set_format(set, NULL, 0) + 1;
	char *text = next_buffer(bytes);

	berth_set_format(set, text, bytes);
	return *text ? text : "none";
}

void begin_family(const char *name, const char *help)
{
	printf("# HELP berth_%s %s\n# TYPE berth_%s %s\n", name, help, name,
	       strstr(name, "_total") ? "counter" : "gauge");
}

/* After escaped(), the backslash is the only character that is special in a label. */
void print_metric_label(const char *text)
{
	for (const char *at = escaped(text); *at; at++)
		printf(*at == '\\' ? "\\%c" : "%c", *at);
}
