// SPDX-License-Identifier: MIT
/* berth run: start placed ranks. */
#include <stdio.h>

#include "tool.h"

static const char usage[] =
	"usage: berth run -n N [OPTION]... [--] COMMAND [ARGUMENT]...\n"
	"\n"
	"Starts N copies of COMMAND on this host, each on its own cores and with BERTH_JOB,\n"
	"BERTH_JOB_KEY, BERTH_RANK and BERTH_RANKS set. Rank 0 gets the standard input.\n"
	"Signals are passed on. When a rank fails the rest are stopped, and its status is\n"
	"returned: 128 plus the number, for a signal.\n"
	"\n"
	"  -n, --ranks N     how many\n"
	"  -k, --keep-going  let the others go on when one fails\n"
	"      --no-bind     leave the ranks' CPU affinity alone\n"
	"  -v, --verbose     say where each rank runs\n";

int command_run(int argc, char **argv)
{
	static const struct option options[] = {
		{ "ranks", required_argument, NULL, 'n' }, { "keep-going", no_argument, NULL, 'k' },
		{ "no-bind", no_argument, NULL, 'B' },	   { "verbose", no_argument, NULL, 'v' },
		{ "help", no_argument, NULL, 'h' },	   { 0 },
	};
	struct launch job = { 0 };
	long ranks = 0;
	int option;

	while ((option = next_option(argc, argv, "+:n:kvh", options)) != -1) {
		if (option == 'k')
			job.keep_going = true;
		else if (option == 'B')
			job.unbound = true;
		else if (option == 'v')
			job.verbose = true;
		else if (option != 'n' || !parse_count("-n", optarg, 1, BERTH_MAX_RANKS, &ranks))
			return option == 'h' && fputs(usage, stdout) >= 0 ? EXIT_DONE : EXIT_USAGE;
	}
	if (!ranks || optind == argc)
		return complain(EXIT_USAGE, "%s is missing; try: berth run -n 2 -- ./program",
				ranks ? "the command" : "-n");
	job.ranks = (int)ranks;
	job.argv = argv + optind;
	job.program = argv[optind];
	return launch(&job);
}
