// SPDX-License-Identifier: MIT
/* Asks for hugetlb pages, and hears if there are none: build/examples/fallbacks [strict] */
#include <stdio.h>

#include <berth.h>

static void log_to(void *file, enum berth_log_level level, const char *message)
{
	if (level == BERTH_LOG_WARNING)
		fprintf(file, "warning: %s\n", message);
}

int main(int argc, char **argv)
{
	struct berth_region_opts opts = { .size = sizeof(opts), .pages = BERTH_PAGES_HUGETLB };
	struct berth_region_info info = { .size = sizeof(info) };
	struct berth_region *region = NULL;
	int failed;

	(void)argv;
	if (argc > 1)
		opts.flags = BERTH_REGION_STRICT;
	berth_log_set(log_to, stderr);
	failed = berth_region_create(NULL, 2 << 20, &opts, &region) ||
		 berth_region_get_info(region, &info);
	if (failed)
		fprintf(stderr, "%s\n", berth_last_error());
	else
		puts(*info.fallbacks ? info.fallbacks : "it got all that it asked for");
	berth_region_close(region);
	return failed;
}
