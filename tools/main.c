// SPDX-License-Identifier: MIT
/* The berth command. */
#include <stdio.h>
#include <string.h>

#include "tool.h"

static const struct command {
	const char *name;
	int (*run)(int argc, char **argv);
	const char *summary;
} commands[] = {
	{ "topo", command_topo, "show a host's CPUs, memory, GPUs and NICs" },
	{ "plan", command_plan, "show the route and transport for each pair of GPUs" },
	{ "run", command_run, "start ranks, each on its own cores" },
	{ "bench", command_bench, "measure and check messages and collectives" },
	{ "status", command_status, "show the kernel module's limits, memory and regions" },
	{ "region", command_region, "list and remove the kernel module's regions" },
	{ "sched", command_sched, "size a schedule context's windows, or show a live one" },
	{ "cache", command_cache, "list, merge, prune, import and export tuning results" },
	{ "jobs", command_jobs, "show live jobs, channels and regions, and who waits for whom" },
	{ "doctor", command_doctor,
	  "check this host or container for problems, and say how to fix them" },
};

static void print_usage(FILE *stream)
{
	fputs("usage: berth COMMAND [OPTION]...\n\n", stream);
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
		fprintf(stream, "  %-8s%s\n", commands[i].name, commands[i].summary);
	fputs("\nEach command takes --help. \"berth --version\" prints the version.\n", stream);
}

static int dispatch(int argc, char **argv)
{
	if (argc < 2) {
		print_usage(stderr);
		return EXIT_USAGE;
	}
	if (!strcmp(argv[1], "--help") || !strcmp(argv[1], "-h") || !strcmp(argv[1], "help")) {
		print_usage(stdout);
		return EXIT_DONE;
	}
	if (!strcmp(argv[1], "--version")) {
		printf("berth %s\n", berth_version());
		return EXIT_DONE;
	}
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++) {
		if (!strcmp(argv[1], commands[i].name)) {
			command_name = commands[i].name;
			return commands[i].run(argc - 1, argv + 1);
		}
	}
	return complain(EXIT_USAGE, "there is no command \"%s\"; see berth --help", argv[1]);
}

int main(int argc, char **argv)
{
	int status = dispatch(argc, argv);

	if ((fflush(stdout) || ferror(stdout)) && !status)
		return complain(EXIT_FAILED, "cannot write the output");
	return status;
}
