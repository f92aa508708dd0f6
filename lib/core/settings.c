// SPDX-License-Identifier: MIT
/* The table of every environment variable that the library reads. */
#include "internal.h"

struct definition {
	const char *name;
	const char *help;
	const char *choices; /* separated by '|' */
	int64_t min, max; /* a number if they differ */
	bool secret;
};

static const struct definition table[SETTING_COUNT] = {
	[SETTING_JOB] = { .name = "BERTH_JOB", .help = "the name by which ranks meet" },
	[SETTING_RANK] = { .name = "BERTH_RANK", .help = "this rank, from 0", .max = INT32_MAX },
	[SETTING_RANKS] = { .name = "BERTH_RANKS",
			    .help = "the number of ranks",
			    .min = 1,
			    .max = INT32_MAX },
	[SETTING_JOB_KEY] = { .name = "BERTH_JOB_KEY",
			      .help = "a secret that ranks prove to each other",
			      .secret = true },
	[SETTING_JOB_KEY_FILE] = { .name = "BERTH_JOB_KEY_FILE",
				   .help = "a file that holds the job's key" },
	[SETTING_SOCKET_DIR] = { .name = "BERTH_SOCKET_DIR",
				 .help = "a folder in which containers meet" },
	[SETTING_RUN_SOCKET] = { .name = "BERTH_RUN_SOCKET",
				 .help = "where berth run hears which ranks lost a peer" },
	[SETTING_MODULE] = { .name = "BERTH_MODULE",
			     .help = "whether to use the kernel module",
			     .choices = "auto|off|require" },
	[SETTING_SPIN_US] = { .name = "BERTH_SPIN_US",
			      .help = "microseconds to spin before sleeping; -1 never sleeps",
			      .min = -1,
			      .max = INT32_MAX },
	[SETTING_ISA] = { .name = "BERTH_ISA",
			  .help = "the instruction set for copying and reducing",
			  .choices = "auto|generic|avx2|avx512|neon" },
	[SETTING_PCI_NODES] = { .name = "BERTH_PCI_NODES",
				.help = "BUS_ID=NODE,... for devices whose node the firmware omits" },
	[SETTING_SYSROOT] = { .name = "BERTH_SYSROOT",
			      .help = "a folder whose sys/ and proc/ describe the host" },
};

const char *berth_setting_text(enum setting setting)
{
	const char *value = secure_getenv(table[setting].name);

	return value && *value ? value : NULL;
}

const char *berth_sysroot(void)
{
	const char *root = berth_setting_text(SETTING_SYSROOT);

	return root ? root : "";
}

static int parse_choice(const struct definition *definition, const char *text, int64_t *value)
{
	const char *choice = definition->choices;

	for (int index = 0; *choice; index++) {
		size_t length = strcspn(choice, "|");

		if (length == strlen(text) && !strncmp(choice, text, length)) {
			*value = index;
			return 0;
		}
		choice += length + (choice[length] == '|');
	}
	return fail(-EINVAL, "%s=\"%.80s\" is not one of %s", definition->name, text,
		    definition->choices);
}

static int parse_number(const struct definition *definition, const char *text, int64_t *value)
{
	const char *at = text + (*text == '-');
	uint64_t magnitude;

	if (berth_scan_number(&at, INT64_MAX, &magnitude) && !*at) {
		int64_t number = *text == '-' ? -(int64_t)magnitude : (int64_t)magnitude;

		if (number >= definition->min && number <= definition->max) {
			*value = number;
			return 0;
		}
	}
	return fail(-EINVAL, "%s=\"%.80s\" is not a whole number from %lld to %lld",
		    definition->name, text, (long long)definition->min, (long long)definition->max);
}

int berth_setting_number(enum setting setting, int64_t *value)
{
	const struct definition *definition = &table[setting];
	const char *text = berth_setting_text(setting);

	if (text && definition->choices)
		return parse_choice(definition, text, value);
	if (text && definition->min != definition->max)
		return parse_number(definition, text, value);
	return 0;
}

int berth_setting_info(int index, struct berth_setting_info *info)
{
	struct berth_setting_info result = { 0 };
	int64_t number;

	if (index < 0 || index >= SETTING_COUNT)
		return fail(-ENOENT, "there is no setting %d", index);
	result.name = table[index].name;
	result.help = table[index].help;
	result.value = berth_setting_text(index);
	if (result.value && table[index].secret)
		result.value = "(hidden)";
	if (berth_setting_number(index, &number))
		result.flags = BERTH_SETTING_MALFORMED;
	return result_write(berth_setting_info, help, info, &result);
}
