// SPDX-License-Identifier: MIT
/* berth plan: the route, the transport and the reason for each pair. */
#include "plan.h"
#include "../topo/topo.h"

#define MAX_HOSTS 4096

static const char usage[] =
	"usage: berth plan [--file XML]... [--hosts N] [OPTION]... [--tsv|--json]\n"
	"\n"
	"Shows the route and transport that NCCL or RCCL would choose for each pair of GPUs,\n"
	"with one rank on each, and why. Their variables, such as NCCL_P2P_LEVEL, count.\n"
	"\n"
	"  -f, --file XML        plan a topology file and not this host; several are merged\n"
	"      --hosts N         add rings over N such hosts, with a line for each connection\n"
	"      --channels N      the number of rings; by default one for each good NIC\n"
	"      --native          do without relays, proxies and COLLNET, as berth's ranks do\n"
	"      --threads         a host's ranks are threads of one process\n"
	"      --containers      a host's ranks cannot share memory\n"
	"      --coarse-grained  the GPUs have no fine-grained memory\n"
	"      --tsv             print the routes, or with --hosts the rings, as bare rows\n"
	"      --json            print JSON\n"
	"      --root DIR        read DIR/sys and DIR/proc instead of this host's\n";

struct request {
	struct job job;
	struct berth_plan_opts opts;
	int format;
};

static bool take_option(struct request *request, int option)
{
	struct job *job = &request->job;
	long number;

	switch (option) {
	case 'f':
		return !add_file(&job->host, optarg);
	case 'R':
		return (job->host.root = optarg);
	case 'H':
		return parse_count("--hosts", optarg, 1, MAX_HOSTS, &number) &&
		       (job->hosts = request->opts.hosts = (int)number);
	case 'C':
		return parse_count("--channels", optarg, 1, BERTH_PLAN_CHANNELS_MAX, &number) &&
		       (request->opts.channels = (int)number);
	case 'N':
		return (request->opts.flags = BERTH_PLAN_NATIVE);
	case 't':
		return job->threads = true;
	case 'c':
		return job->containers = true;
	case 'g':
		return job->coarse_grained = true;
	case 'T':
	case 'J':
		if (request->format && request->format != option)
			return complain(false, "give only one of --tsv and --json");
		return (request->format = option);
	default:
		return false;
	}
}

static int show(struct request *request)
{
	struct berth_plan_opts native = { .size = sizeof(native), .flags = BERTH_PLAN_NATIVE };
	struct job *job = &request->job;
	struct host *host = &job->host;
	int ret;

	if (!host->info.gpus)
		print_notes(host, stderr);
	if (*host->info.lacks && !request->format) {
		print_summary(host);
		print_wiring_tree(host);
	}
	if (!*host->info.lacks && !host->info.gpus)
		return complain(
			EXIT_FAILED,
			"this host shows no NVIDIA or AMD GPU that this process may use; --file plans another, such as docs/hosts/nvswitch.xml");
	ret = plan_host(host, &request->opts);
	if (ret)
		return ret;
	ret = berth_plan_create(host->wiring, &native, &job->native);
	if (ret)
		return complain_of_library(ret);
	if (request->format == 'J')
		return print_plan_json(job);
	return request->format == 'T' ? print_plan_tsv(job) : print_plan_text(job);
}

int command_plan(int argc, char **argv)
{
	static const struct option options[] = {
		{ "file", required_argument, NULL, 'f' },
		{ "hosts", required_argument, NULL, 'H' },
		{ "channels", required_argument, NULL, 'C' },
		{ "native", no_argument, NULL, 'N' },
		{ "threads", no_argument, NULL, 't' },
		{ "containers", no_argument, NULL, 'c' },
		{ "coarse-grained", no_argument, NULL, 'g' },
		{ "tsv", no_argument, NULL, 'T' },
		{ "json", no_argument, NULL, 'J' },
		{ "root", required_argument, NULL, 'R' },
		{ "help", no_argument, NULL, 'h' },
		{ 0 },
	};
	struct request request = { .opts.size = sizeof(request.opts) };
	int option, status;

	while ((option = next_option(argc, argv, ":f:h", options)) != -1)
		if (!take_option(&request, option))
			return option == 'h' && fputs(usage, stdout) >= 0 ? EXIT_DONE : EXIT_USAGE;
	if (optind < argc)
		return complain(EXIT_USAGE, "unexpected argument \"%s\"; a file goes after --file",
				argv[optind]);
	if (request.opts.channels && !request.opts.hosts)
		return complain(EXIT_USAGE, "--channels counts rings, which take --hosts");
	if (request.job.threads && request.job.containers)
		return complain(EXIT_USAGE,
				"threads of one process cannot be in separate containers");

	status = open_host(&request.job.host) ?: show(&request);
	berth_plan_close(request.job.native);
	close_host(&request.job.host);
	return status;
}
