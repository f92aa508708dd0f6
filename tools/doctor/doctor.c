// SPDX-License-Identifier: MIT
/* berth doctor: finds problems on this host or in this container, and says how to fix them. */
#include "doctor.h"

static const char usage[] =
	"usage: berth doctor [--json] [--strict] [--timeout SECONDS] [CHECK]...\n"
	"\n"
	"Checks this host or container for problems that would slow down or break a job,\n"
	"and prints the cause and the cure of each. It changes nothing. Run it as your\n"
	"service's user, in its container and with its environment. The exit status is 1\n"
	"if it finds an error.\n"
	"\n"
	"      --json             print JSON\n"
	"      --strict           exit with 1 for warnings and unknown results too\n"
	"      --timeout SECONDS  the time limit for each check (30)\n"
	"\n"
	"The checks, of which all run by default:\n"
	"  settings module memlock hugepages memory cpu syscalls gpu numa pcie p2p rdma\n";

static const struct check checks[] = {
	{ "settings", check_settings },	  { "module", check_module }, { "memlock", check_memlock },
	{ "hugepages", check_hugepages }, { "memory", check_memory }, { "cpu", check_cpu },
	{ "syscalls", check_syscalls },	  { "gpu", check_gpu },	      { "numa", check_numa },
	{ "pcie", check_pcie },		  { "p2p", check_p2p },	      { "rdma", check_rdma },
};

static bool choose(const char *id, bool *chosen)
{
	const char *ids[ARRAY_SIZE(checks)];
	int index;

	for (size_t i = 0; i < ARRAY_SIZE(checks); i++)
		ids[i] = checks[i].id;
	if (!parse_name("a check", id, ids, ARRAY_SIZE(ids), &index))
		return false;
	chosen[index] = true;
	return true;
}

int command_doctor(int argc, char **argv)
{
	static const struct option options[] = {
		{ "json", no_argument, NULL, 'J' },
		{ "strict", no_argument, NULL, 'S' },
		{ "timeout", required_argument, NULL, 'T' },
		{ "help", no_argument, NULL, 'h' },
		{ 0 },
	};
	const struct report *reports[ARRAY_SIZE(checks)];
	bool chosen[ARRAY_SIZE(checks)] = { 0 }, json = false;
	enum verdict failing = VERDICT_ERROR;
	int option, count = 0;
	long seconds = 30;

	while ((option = next_option(argc, argv, ":h", options)) != -1) {
		if (option == 'h')
			return fputs(usage, stdout) < 0;
		if (option == '?' ||
		    (option == 'T' && !parse_count("--timeout", optarg, 1, 3600, &seconds)))
			return EXIT_USAGE;
		if (option == 'S')
			failing = VERDICT_UNKNOWN;
		json |= option == 'J';
	}
	for (int i = optind; i < argc; i++)
		if (!choose(argv[i], chosen))
			return EXIT_USAGE;

	for (size_t i = 0; i < ARRAY_SIZE(checks); i++) {
		if (optind < argc && !chosen[i])
			continue;
		reports[count] = run_check(&checks[i], (int)seconds);
		if (!reports[count++])
			return complain(EXIT_FAILED, "out of memory");
	}
	if (!json)
		print_reports(reports, count);
	else if (print_json(reports_to_json(reports, count)))
		return EXIT_FAILED;
	return worst_verdict(reports, count) >= failing ? EXIT_FAILED : EXIT_DONE;
}
