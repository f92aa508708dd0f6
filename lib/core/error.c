// SPDX-License-Identifier: MIT
/* Each thread's sentence about its last failure. */
#include <stdarg.h>
#include <stdio.h>
#include <sys/resource.h>

#include "internal.h"

static __thread char sentence[768];

const char *berth_last_error(void)
{
	return sentence;
}

char *berth_error_buffer(void)
{
	return sentence;
}

/* Formats apart first, since an argument may be the old sentence. */
static __printf(2, 0) void write_at(size_t at, const char *format, va_list args)
{
	char text[sizeof(sentence)];
	int saved = errno;

	vsnprintf(text, sizeof(text) - at, format, args);
	memcpy(sentence + at, text, strlen(text) + 1);
	errno = saved;
}

void berth_error_set(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	write_at(0, format, args);
	va_end(args);
}

void berth_error_append(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	write_at(strlen(sentence), format, args);
	va_end(args);
}

int berth_error_from_errno(const char *format, ...)
{
	struct rlimit limit;
	int code = errno;
	va_list args;

	va_start(args, format);
	write_at(0, format, args);
	va_end(args);
	berth_error_append(": %m");
	if (code == EMFILE && !getrlimit(RLIMIT_NOFILE, &limit))
		berth_error_append(" (the limit is %llu; raise it with ulimit -n)",
				   (unsigned long long)limit.rlim_cur);
	return -code;
}
