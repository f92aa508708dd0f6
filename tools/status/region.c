// SPDX-License-Identifier: MIT
/* berth region: listing and removing the kernel module's regions. */
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "status.h"

static const char usage[] =
	"usage: berth region ls [--json]\n"
	"       berth region rm NAME...\n"
	"       berth region rm --id ID...\n"
	"\n"
	"ls  lists regions and their holders, as \"berth status\" does.\n"
	"rm  frees a region's name and ends its persistence. Its memory goes when its\n"
	"    last holder does. Give the name as it is or as ls prints it.\n"
	"\n"
	"Root on the host reaches every region. Other users reach their own regions that\n"
	"have no key, and those whose key is in BERTH_JOB_KEY or BERTH_JOB_KEY_FILE.\n";

static bool is_meant(const struct berth_module_region_info *region, const char *name, long id)
{
	if (id)
		return region->id == (uint64_t)id;
	return (region->flags & BERTH_MODULE_REGION_IS_NAMED) &&
	       (!strcmp(region->name, name) || !strcmp(escaped(region->name), name));
}

static int remove_one(const struct berth_module *module, const char *text, bool by_id)
{
	int matches = 0, holders = 0, ret;
	uint64_t found = 0;
	long id = 0;

	if (by_id && !parse_count("an id", text, 1, LONG_MAX, &id))
		return EXIT_USAGE;
	for_each_region(region, module) {
		if (is_meant(&region.info, text, id)) {
			matches++;
			found = region.info.id;
			holders = count_present(module, region.index);
		}
	}
	if (!matches)
		return complain(EXIT_FAILED,
				"there is no region %s, or it is another's or has another key",
				escaped(text));
	if (matches > 1)
		return complain(EXIT_USAGE, "%d regions are named %s; choose with --id", matches,
				escaped(text));
	ret = berth_module_remove(module, found);
	if (ret)
		return complain_of_library(ret);
	if (holders)
		complain(0, "region %llu has lost its name; its memory stays with %d holder%s",
			 (unsigned long long)found, holders, plural(holders));
	return EXIT_DONE;
}

static int remove_all(const struct berth_module *module, char **texts, bool by_id)
{
	int worst = EXIT_DONE;

	for (; *texts; texts++) {
		int status = remove_one(module, *texts, by_id);

		worst = status > worst ? status : worst;
	}
	return worst;
}

int command_region(int argc, char **argv)
{
	static const struct option options[] = {
		{ "json", no_argument, NULL, 'J' },
		{ "id", no_argument, NULL, 'I' },
		{ "help", no_argument, NULL, 'h' },
		{ 0 },
	};
	bool json = false, by_id = false, listing, removing;
	int option, ret, status = EXIT_DONE;
	struct berth_module *module;

	while ((option = next_option(argc, argv, ":h", options)) != -1) {
		if (option == 'h')
			return fputs(usage, stdout) < 0;
		if (option == '?')
			return EXIT_USAGE;
		json |= option == 'J';
		by_id |= option == 'I';
	}
	listing = optind + 1 == argc && !strcmp(argv[optind], "ls") && !by_id;
	removing = optind + 1 < argc && !strcmp(argv[optind], "rm") && !json;
	if (!listing && !removing) {
		fputs(usage, stderr);
		return EXIT_USAGE;
	}

	ret = berth_module_open(NULL, &module);
	if (ret)
		return complain_of_library(ret);
	if (removing)
		status = remove_all(module, argv + optind + 1, by_id);
	else if (json)
		status = print_json(regions_to_json(module));
	else
		print_regions(module);
	berth_module_close(module);
	return status;
}
