// SPDX-License-Identifier: MIT
/* berth jobs: the live jobs, channels and regions, and who waits for whom. */
#include "jobs.h"

static const char usage[] =
	"usage: berth jobs [NAME] [--json | --prometheus] [--all] [--watch[=SECONDS]]\n"
	"       berth jobs [NAME] --trace FILE\n"
	"\n"
	"Shows the jobs, channels and regions on this host, or those called NAME: what\n"
	"each rank is doing, for how long, and whom it waits for. It needs no key and no\n"
	"module, and works on ranks that are stopped. Root sees all users' processes, and\n"
	"others see their own. It fails if nothing is called NAME.\n"
	"\n"
	"      --json             print JSON\n"
	"      --prometheus       print metrics, for a textfile collector\n"
	"  -a, --all              list every pair of ranks, however large the job\n"
	"      --trace FILE       write each rank's last operations as a timeline that\n"
	"                         Perfetto opens; - is the standard output\n" WATCH_HELP;

enum format {
	FORMAT_TABLE,
	FORMAT_JSON = 'J',
	FORMAT_PROMETHEUS = 'P',
	FORMAT_TRACE = 'T',
};

struct request {
	enum format format;
	const char *name; /* or NULL */
	const char *trace_path;
	bool all_pairs;
};

static void warn_of_unreadable(const struct berth_jobs *jobs)
{
	struct berth_jobs_info info = { .size = sizeof(info) };
	int count = berth_jobs_get_info(jobs, &info) ? 0 : berth_set_count(info.unreadable_pids);

	if (count)
		complain(
			0,
			"cannot read pid%s %s. A process that has changed its user or is not dumpable can be read only with CAP_SYS_PTRACE, and one with another release of berth only by that release.",
			plural(count), set_text(info.unreadable_pids));
}

static int report(const void *arg)
{
	const struct request *request = arg;
	struct berth_jobs_opts opts = { .size = sizeof(opts), .name = request->name };
	struct berth_job_info first = { .size = sizeof(first) };
	struct berth_jobs *jobs;
	int ret = berth_jobs_open(&opts, &jobs), status = EXIT_DONE;
	bool is_missing;

	if (ret)
		return complain_of_library(ret);
	is_missing = request->name && berth_jobs_job(jobs, 0, &first);
	if (request->format == FORMAT_JSON)
		status = print_json(jobs_to_json(jobs, request->all_pairs));
	else if (request->format == FORMAT_PROMETHEUS)
		print_job_metrics(jobs);
	else if (request->format == FORMAT_TRACE && !is_missing)
		status = write_trace(jobs, request->trace_path);
	else if (!is_missing)
		print_jobs(jobs, request->all_pairs);
	warn_of_unreadable(jobs);
	berth_jobs_close(jobs);
	if (is_missing)
		return complain(EXIT_FAILED, "this user sees no job, channel or region called %s",
				escaped(request->name));
	return status;
}

int command_jobs(int argc, char **argv)
{
	static const struct option options[] = {
		{ "json", no_argument, NULL, FORMAT_JSON },
		{ "prometheus", no_argument, NULL, FORMAT_PROMETHEUS },
		{ "trace", required_argument, NULL, FORMAT_TRACE },
		{ "all", no_argument, NULL, 'a' },
		{ "watch", optional_argument, NULL, 'w' },
		{ "help", no_argument, NULL, 'h' },
		{ 0 },
	};
	struct request request = { .format = FORMAT_TABLE };
	long seconds = 0;
	int option;

	while ((option = next_option(argc, argv, ":aw::h", options)) != -1) {
		if (option == 'h')
			return fputs(usage, stdout) < 0;
		if (option == '?')
			return EXIT_USAGE;
		if (option == 'a') {
			request.all_pairs = true;
		} else if (option == 'w') {
			if (!parse_watch(optarg, &seconds))
				return EXIT_USAGE;
		} else if (request.format && (int)request.format != option) {
			return complain(EXIT_USAGE,
					"choose one of --json, --prometheus and --trace");
		} else {
			request.format = option;
			request.trace_path = optarg;
		}
	}
	if (optind < argc)
		request.name = argv[optind++];
	if (optind < argc)
		return complain(EXIT_USAGE, "unexpected argument \"%s\"; see berth jobs --help",
				argv[optind]);
	if (seconds && request.format == FORMAT_TRACE)
		return complain(EXIT_USAGE,
				"a trace is written once, so --watch does not go with it");
	return watch_report(report, &request, seconds, request.format == FORMAT_TABLE);
}
