// SPDX-License-Identifier: MIT
/* berth doctor: the environment's variables. The library judges each value. */
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "doctor.h"

static void reject(const char *name)
{
	find(ERROR, "malformed", .subjects = text("%s", name), .cause = library_error(),
	     .cure = text("correct or unset %s", name));
	/* So that it does not hide the next. */
	unsetenv(name);
}

/* The variable that an error begins with, which may be NCCL's name for one of ours. */
static const char *name_in_error(const char *otherwise)
{
	const char *error = berth_last_error();
	const char *name = text("%.*s", (int)strcspn(error, "=: "), error);

	return getenv(name) ? name : otherwise;
}

static int check_values(void)
{
	int set = 0;

	info_for_each(entry, berth_setting_info, berth_setting_get_info(entry.index, &entry.info)) {
		set += entry.info.value && !strncmp(entry.info.name, "BERTH_", 6);
		if (entry.info.flags & BERTH_SETTING_IS_MALFORMED)
			reject(name_in_error(entry.info.name));
	}
	return set;
}

/* Each may be a good number, and a join still refuse them. */
static void check_ranks(void)
{
	long rank = strtol(setting("BERTH_RANK"), NULL, 10);
	long ranks = strtol(setting("BERTH_RANKS"), NULL, 10);

	if (ranks > BERTH_RANKS_MAX)
		find(ERROR, "malformed", .subjects = "BERTH_RANKS",
		     .cause = text("BERTH_RANKS=%ld, but a job has 1 to %d ranks", ranks,
				   BERTH_RANKS_MAX),
		     .cure = "correct BERTH_RANKS");
	else if (ranks && rank >= ranks)
		find(ERROR, "malformed", .subjects = "BERTH_RANK",
		     .cause =
			     text("BERTH_RANK=%ld, but with BERTH_RANKS=%ld the ranks are 0 to %ld",
				  rank, ranks, ranks - 1),
		     .cure = "correct BERTH_RANK, which counts from 0");
}

static bool is_known(const char *name)
{
	info_for_each(entry, berth_setting_info, berth_setting_get_info(entry.index, &entry.info))
		if (!strcmp(entry.info.name, name))
			return true;
	/* berth run sets the first for programs. Kubernetes sets the last two for a Service. */
	return !strcmp(name, "BERTH_LOCAL_RANK") || !strncmp(name, "BERTH_TEST_", 11) ||
	       strstr(name, "_SERVICE_") || strstr(name, "_PORT");
}

/* Values are not shown: one may be a key under a misspelt name. */
static void check_names(void)
{
	for (char **entry = environ; *entry; entry++) {
		const char *name;

		if (strncmp(*entry, "BERTH_", 6) != 0)
			continue;
		name = text("%.*s", (int)strcspn(*entry, "= "), *entry);
		if (!is_known(name))
			find(WARNING, "unknown_name", .subjects = name,
			     .cause = text("%s is set, but berth %s has no such setting", name,
					   berth_version()),
			     .cure = "correct its spelling, or unset it");
	}
}

static void check_meeting(void)
{
	const char *key = *setting("BERTH_JOB_KEY") ? "BERTH_JOB_KEY" : "BERTH_JOB_KEY_FILE";
	const char *folder = setting("BERTH_SOCKET_DIR");
	struct berth_module *module;
	struct berth_region *region;
	int ret;

	/* With the module off, opening it reads the key and does no more. */
	if (berth_module_open(NULL, &module) != -ENODEV) {
		reject(key);
		return;
	}
	if (!*folder)
		return;
	ret = berth_region_attach("berth-doctor", NULL, 0, &region);
	if (ret && ret != -ETIMEDOUT)
		find(ERROR, "socket_dir", .subjects = "BERTH_SOCKET_DIR", .cause = library_error(),
		     .cure = "give all ranks one folder with a short path, and one key",
		     .docker = "-v FOLDER:/shared -e BERTH_SOCKET_DIR=/shared -e BERTH_JOB_KEY");
	else if (access(folder, W_OK | X_OK))
		find(ERROR, "socket_dir", .subjects = "BERTH_SOCKET_DIR",
		     .cause = text("this user cannot make a socket in %s: %s", folder,
				   strerror(errno)),
		     .cure = text("mount it for writing, or \"chmod 777 %s\"", folder));
}

/* Only a join finds out whether the CPU has it. */
static void check_isa(void)
{
	struct berth_comm_opts opts = { .size = sizeof(opts),
					.flags = BERTH_COMM_RANK,
					.job = text("berth-doctor-%d", getpid()),
					.address = "",
					.ranks = 1 };
	struct berth_comm *comm;

	unsetenv("BERTH_SOCKET_DIR");
	if (*setting("BERTH_ISA") && berth_comm_join(&opts, 0, &comm) == -EOPNOTSUPP)
		reject("BERTH_ISA");
}

/* As upstream does, the planner goes on without a level that it does not know. */
static void check_levels(const struct berth_plan *plan)
{
	struct berth_plan_info info = { .size = sizeof(info) };

	if (berth_plan_get_info(plan, &info))
		give_up();
	item_for_each(line, info.fallbacks, '\n') {
		const char *name = text("%.*s", (int)strcspn(line.text, "=\n"), line.text);

		if (strstr(name, "_LEVEL") && getenv(name))
			find(WARNING, "ignored", .subjects = name,
			     .cause = text("%.*s", line.length, line.text),
			     .cure = text("correct or unset %s", name));
	}
}

static void check_topology(void)
{
	struct berth_wiring *wiring;
	struct berth_topo *topo;
	struct berth_plan *plan;
	int ret = berth_topo_open(NULL, &topo);

	if (ret && name_in_error(NULL)) {
		reject(name_in_error(NULL));
		ret = berth_topo_open(NULL, &topo);
	}
	if (ret)
		give_up();
	if (!berth_wiring_open(topo, NULL, &wiring)) {
		if (!berth_plan_create(wiring, NULL, &plan))
			check_levels(plan);
		else if (name_in_error(NULL))
			reject(name_in_error(NULL));
	} else if (*setting("BERTH_TOPO_FILE")) {
		reject(*(getenv("BERTH_TOPO_FILE") ?: "") ? "BERTH_TOPO_FILE" : "NCCL_TOPO_FILE");
	}
}

void check_settings(void)
{
	int set = check_values();

	summarize(set ? text("%d BERTH_ variable%s, well formed", set, plural(set))
		      : "berth has its defaults");
	check_ranks();
	check_names();
	setenv("BERTH_MODULE", "off", 1);
	check_meeting();
	check_isa();
	check_topology();
}
