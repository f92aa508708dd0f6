// SPDX-License-Identifier: MIT
/* berth status: the kernel module's state. */
#include <stdio.h>

#include "status.h"

static const char usage[] =
	"usage: berth status [--json | --prometheus] [--watch[=SECONDS]]\n"
	"\n"
	"Shows the kernel module's limits, pinned memory, regions and their holders.\n"
	"Root on the host sees every region. Other users see their own regions that have\n"
	"no key, and those whose key is in BERTH_JOB_KEY or BERTH_JOB_KEY_FILE.\n"
	"\n"
	"      --json             print JSON\n"
	"      --prometheus       print metrics, for a textfile collector\n" WATCH_HELP;

enum format {
	FORMAT_TABLE,
	FORMAT_JSON = 'J',
	FORMAT_PROMETHEUS = 'P',
};

/* A watch goes on while the module is unloaded, as it is during an upgrade. */
static int report(const void *arg)
{
	enum format format = *(const enum format *)arg;
	struct berth_module_info info = { .size = sizeof(info) };
	struct berth_module *module = NULL;
	int ret = berth_module_open(NULL, &module), status = EXIT_DONE;

	if (!ret)
		ret = berth_module_get_info(module, &info);
	if (format == FORMAT_PROMETHEUS)
		print_metrics(ret ? NULL : module, &info);
	if (ret)
		status = complain_of_library(ret);
	else if (format == FORMAT_JSON)
		status = print_json(status_to_json(module, &info));
	else if (format == FORMAT_TABLE)
		print_status(module, &info);
	berth_module_close(module);
	return status;
}

int command_status(int argc, char **argv)
{
	static const struct option options[] = {
		{ "json", no_argument, NULL, FORMAT_JSON },
		{ "prometheus", no_argument, NULL, FORMAT_PROMETHEUS },
		{ "watch", optional_argument, NULL, 'w' },
		{ "help", no_argument, NULL, 'h' },
		{ 0 },
	};
	enum format format = FORMAT_TABLE;
	long seconds = 0;
	int option;

	while ((option = next_option(argc, argv, ":w::h", options)) != -1) {
		if (option == 'h')
			return fputs(usage, stdout) < 0;
		if (option == '?')
			return EXIT_USAGE;
		if (option == 'w') {
			if (!parse_watch(optarg, &seconds))
				return EXIT_USAGE;
		} else if (format && (int)format != option) {
			return complain(EXIT_USAGE, "choose one of --json and --prometheus");
		} else {
			format = option;
		}
	}
	if (optind < argc)
		return complain(EXIT_USAGE, "unexpected argument \"%s\"; see berth status --help",
				argv[optind]);
	return watch_report(report, &format, seconds, format == FORMAT_TABLE);
}
