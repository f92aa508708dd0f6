// SPDX-License-Identifier: MIT
/* berth run: start placed ranks. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "place.h"

static const char usage[] =
	"usage: berth run -n N [OPTION]... [--] COMMAND [ARGUMENT]...\n"
	"\n"
	"Starts N copies of COMMAND on this host, each on its own cores near its GPU and with\n"
	"BERTH_JOB, BERTH_JOB_KEY, BERTH_RANK, BERTH_RANKS, BERTH_LOCAL_RANK and\n"
	"BERTH_LOCAL_RANKS set. The first rank gets the standard input. Each signal is\n"
	"forwarded once. When a rank fails, the others are ended, and the exit status is that\n"
	"rank's. If a signal killed it, the status is 128 plus the signal's number.\n"
	"\n"
	"It also sets RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, GROUP_RANK,\n"
	"GROUP_WORLD_SIZE, MASTER_ADDR and MASTER_PORT, so it can start a PyTorch program in\n"
	"place of torchrun.\n"
	"\n"
	"For a job on several hosts, run it on each host with the same BERTH_JOB_KEY or\n"
	"BERTH_JOB_KEY_FILE. A PyTorch program needs no key. On several hosts, a MASTER_PORT\n"
	"that you have set is kept.\n"
	"\n"
	"  -n, --ranks N        the number of ranks on each host\n"
	"      --hosts H        the number of hosts\n"
	"      --host-index I   the index of this host, from 0; its ranks begin at I times N\n"
	"      --address HOST[:PORT]\n"
	"                       the address of host 0; default BERTH_ADDRESS\n"
	"      --job NAME       names the job, as for \"berth jobs\" and for newcomers\n"
	"      --host-policy NAME,numa-node=N\n"
	"      --host-policy NAME,cpu-cores=LIST\n"
	"                       define a policy; a rank takes gpu_N for its GPU, or else cpu\n"
	"      --policy NAME    give that policy to every rank\n"
	"      --strict         fail if a rank cannot be placed in full\n"
	"      --no-bind        leave the ranks' CPUs and memory alone\n"
	"      --dry-run        show where each rank would go, and start none; takes --json\n"
	"  -k, --keep-going     let the other ranks continue when one fails\n"
	"  -v, --verbose        say where each rank runs\n";

struct request {
	struct launch job;
	bool dry, json, indexed;
};

static bool take_option(struct request *request, int option)
{
	struct launch *job = &request->job;
	long ranks;

	switch (option) {
	case 'n':
		if (!strcmp(optarg, "p")) {
			complain(EXIT_USAGE, "there is no option -np; use -n");
			return false;
		}
		return parse_count("-n", optarg, 1, BERTH_HOST_RANKS_MAX, &ranks) &&
		       (job->ranks = (int)ranks);
	case 'N':
		return parse_count("--hosts", optarg, 1, BERTH_RANKS_MAX, &ranks) &&
		       (job->hosts = (int)ranks);
	case 'I':
		request->indexed =
			parse_count("--host-index", optarg, 0, BERTH_RANKS_MAX - 1, &ranks);
		job->host = request->indexed ? (int)ranks : 0;
		return request->indexed;
	case 'A':
		return (job->address = optarg);
	case 'j':
		return (job->name = optarg);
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

static int dry_run(const struct launch *job, bool json)
{
	struct place places[BERTH_HOST_RANKS_MAX] = { 0 };
	int status = find_places(job, places) ?: print_places(job, places, json);

	close_places(job, places);
	return status;
}

static int check_hosts(struct request *request)
{
	struct launch *job = &request->job;

	if (!job->hosts)
		return request->indexed || job->address
			       ? complain(EXIT_USAGE, "--host-index and --address take --hosts")
			       : EXIT_DONE;
	if (!job->address)
		job->address = getenv("BERTH_ADDRESS");
	if (!request->indexed || !job->address || !*job->address)
		return complain(EXIT_USAGE, "--hosts takes %s",
				request->indexed ? "--address, that of host 0" : "--host-index");
	if (job->host >= job->hosts)
		return complain(EXIT_USAGE, "there is no host %d; the hosts are 0 to %d", job->host,
				job->hosts - 1);
	if (job->hosts * job->ranks > BERTH_RANKS_MAX)
		return complain(EXIT_USAGE, "a job has at most %d ranks, not %d", BERTH_RANKS_MAX,
				job->hosts * job->ranks);
	return EXIT_DONE;
}

static int run(struct request *request, int argc, char **argv)
{
	static const struct option options[] = {
		{ "ranks", required_argument, NULL, 'n' },
		{ "hosts", required_argument, NULL, 'N' },
		{ "host-index", required_argument, NULL, 'I' },
		{ "address", required_argument, NULL, 'A' },
		{ "job", required_argument, NULL, 'j' },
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
	if (check_hosts(request))
		return EXIT_USAGE;
	job->argv = argv + optind;
	job->program = argv[optind];
	return request->dry ? dry_run(job, request->json) : launch(job);
}

int command_run(int argc, char **argv)
{
	struct request request = { .job.settings = calloc(argc, sizeof(char *)) };
	int status = request.job.settings ? run(&request, argc, argv)
					  : complain(EXIT_FAILED, "out of memory");

	free(request.job.settings);
	return status;
}
