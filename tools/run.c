// SPDX-License-Identifier: MIT
/* berth run: start placed ranks. */
#include <stdio.h>
#include <stdlib.h>

#include "place.h"

static const char usage[] =
	"usage: berth run -n N [OPTION]... [--] COMMAND [ARGUMENT]...\n"
	"\n"
	"Starts N copies of COMMAND on this host, each on its own cores near its GPU and with\n"
	"BERTH_JOB, BERTH_JOB_KEY, BERTH_RANK and BERTH_RANKS set. Rank 0 gets the standard\n"
	"input. Signals are passed on. When a rank fails the rest are stopped, and its status\n"
	"is returned: 128 plus the number, for a signal.\n"
	"\n"
	"  -n, --ranks N        how many\n"
	"      --host-policy NAME,numa-node=N\n"
	"      --host-policy NAME,cpu-cores=LIST\n"
	"                       define a policy; a rank takes gpu_N for its GPU, or else cpu\n"
	"      --policy NAME    give every rank that one\n"
	"      --strict         fail if a rank cannot be placed in full\n"
	"      --no-bind        leave the ranks' CPUs and memory alone\n"
	"      --dry-run        show where each rank would go, and start none; takes --json\n"
	"  -k, --keep-going     let the others go on when one fails\n"
	"  -v, --verbose        say where each rank runs\n";

struct request {
	struct launch job;
	bool dry, json;
};

static bool take_option(struct request *request, int option)
{
	struct launch *job = &request->job;
	long ranks;

	switch (option) {
	case 'n':
		return parse_count("-n", optarg, 1, BERTH_MAX_RANKS, &ranks) &&
		       (job->ranks = (int)ranks);
	case 'H':
		return (job->settings[job->setting_count++] = optarg);
	case 'P':
		return (job->policy = optarg);
	case 'S':
		return job->strict = true;
	case 'B':
		return job->unbound = true;
	case 'D':
		return request->dry = true;
	case 'J':
		return request->json = true;
	case 'k':
		return job->keep_going = true;
	case 'v':
		return job->verbose = true;
	default:
		return false;
	}
}

static int rehearse(const struct launch *job, bool json)
{
	struct place places[BERTH_MAX_RANKS] = { 0 };
	int status = find_places(job, places) ?: print_places(job, places, json);

	close_places(job, places);
	return status;
}

static int run(struct request *request, int argc, char **argv)
{
	static const struct option options[] = {
		{ "ranks", required_argument, NULL, 'n' },
		{ "host-policy", required_argument, NULL, 'H' },
		{ "policy", required_argument, NULL, 'P' },
		{ "strict", no_argument, NULL, 'S' },
		{ "no-bind", no_argument, NULL, 'B' },
		{ "dry-run", no_argument, NULL, 'D' },
		{ "json", no_argument, NULL, 'J' },
		{ "keep-going", no_argument, NULL, 'k' },
		{ "verbose", no_argument, NULL, 'v' },
		{ "help", no_argument, NULL, 'h' },
		{ 0 },
	};
	struct launch *job = &request->job;
	int option;

	while ((option = next_option(argc, argv, "+:n:kvh", options)) != -1)
		if (!take_option(request, option))
			return option == 'h' && fputs(usage, stdout) >= 0 ? EXIT_DONE : EXIT_USAGE;
	if (!job->ranks || (optind == argc && !request->dry))
		return complain(EXIT_USAGE, "%s is missing; try: berth run -n 2 -- ./program",
				job->ranks ? "the command" : "-n");
	if (job->unbound && (job->setting_count || job->policy || job->strict || request->dry))
		return complain(
			EXIT_USAGE,
			"--no-bind places no rank, so it takes no policy, --strict or --dry-run");
	if (request->json && !request->dry)
		return complain(EXIT_USAGE, "--json is for --dry-run");
	job->argv = argv + optind;
	job->program = argv[optind];
	return request->dry ? rehearse(job, request->json) : launch(job);
}

int command_run(int argc, char **argv)
{
	struct request request = { .job.settings = calloc(argc, sizeof(char *)) };
	int status = request.job.settings ? run(&request, argc, argv)
					  : complain(EXIT_FAILED, "out of memory");

	free(request.job.settings);
	return status;
}
