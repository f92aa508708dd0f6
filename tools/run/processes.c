// SPDX-License-Identifier: MIT
/* Listing processes from /proc. */
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "launch.h"

/* The fields of /proc/PID/stat, numbered as in proc(5). */
enum {
	FIELD_STATE = 3,
	FIELD_PARENT,
	FIELD_GROUP,
	FIELD_SESSION,
	FIELD_BLOCKED = 32,
	FIELD_IGNORED,
	FIELD_CAUGHT,
	FIELD_COUNT
};

static bool claims_orphans;

void claim_orphans_of_group(void)
{
	claims_orphans = true;
}

/* The file is "PID (NAME) STATE ...", and the name may hold anything. */
static bool read_process(pid_t pid, struct process *process)
{
	unsigned long fields[FIELD_COUNT] = { 0 };
	char path[64], text[1024], *name, *rest;
	size_t length;
	char state;
	FILE *file;

	snprintf(path, sizeof(path), "/proc/%d/stat", pid);
	file = fopen(path, "re");
	if (!file)
		return false;
	length = fread(text, 1, sizeof(text) - 1, file);
	fclose(file);
	text[length] = '\0';
	name = strchr(text, '(');
	rest = strrchr(text, ')');
	if (!name || !rest || !rest[1])
		return false;
	*rest = '\0';
	rest += 2;
	state = *rest;
	for (int i = FIELD_STATE; rest && i < FIELD_COUNT; i++)
		fields[i] = strtoul(strsep(&rest, " "), NULL, 10);

	*process = (struct process){
		.pid = pid,
		.parent = (pid_t)fields[FIELD_PARENT],
		.group = (pid_t)fields[FIELD_GROUP],
		.session = (pid_t)fields[FIELD_SESSION],
		.blocked = fields[FIELD_BLOCKED],
		.ignored = fields[FIELD_IGNORED],
		.caught = fields[FIELD_CAUGHT],
		.is_stopped = state == 'T',
	};
	if (claims_orphans && state != 'Z' && process->parent == 1 && process->group == getpid())
		process->parent = getpid();
	snprintf(process->name, sizeof(process->name), "%.15s", name + 1);
	return true;
}

/* A /proc of another PID namespace would give other processes' numbers. */
static bool proc_is_ours(void)
{
	char link[32] = "";

	return readlink("/proc/self", link, sizeof(link) - 1) > 0 &&
	       strtol(link, NULL, 10) == getpid();
}

struct process_list list_processes(void)
{
	DIR *proc = proc_is_ours() ? opendir("/proc") : NULL;
	struct process_list list = { 0 };
	const struct dirent *entry;
	size_t capacity = 0;

	while (proc && (entry = readdir(proc))) {
		pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);

		if (list.count == capacity) {
			struct process *items;

			capacity = 2 * capacity + 256;
			items = reallocarray(list.items, capacity, sizeof(*items));
			if (!items)
				break;
			list.items = items;
		}
		if (pid > 0 && pid != getpid() && read_process(pid, &list.items[list.count]))
			list.count++;
	}
	if (proc)
		closedir(proc);
	return list;
}
