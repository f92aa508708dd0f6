// SPDX-License-Identifier: MIT
/* The option --watch, which repeats a report. */
#include <stdio.h>
#include <unistd.h>

#include "tool.h"

bool parse_watch(const char *text, long *seconds)
{
	return parse_count("--watch", text ? text : "2", 1, 86400, seconds);
}

int watch_report(int (*report)(const void *arg), const void *arg, long seconds, bool may_redraw)
{
	bool redraws = may_redraw && isatty(STDOUT_FILENO);

	if (!seconds)
		return report(arg);
	for (;;) {
		if (redraws)
			fputs("\033[H\033[2J", stdout);
		if (report(arg) == EXIT_USAGE)
			return EXIT_USAGE;
		if (fflush(stdout))
			return complain(EXIT_FAILED, "cannot write the output");
		sleep(seconds);
		if (!redraws)
			putchar('\n');
	}
}
