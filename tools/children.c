// SPDX-License-Identifier: MIT
/* Finding what the ranks left behind. */
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tool.h"

/* The file is "PID (NAME) STATE PARENT ...", and the name may hold anything. */
static long parent_of(long pid)
{
	char path[64], text[512];
	const char *name_end;
	size_t length;
	FILE *file;

	snprintf(path, sizeof(path), "/proc/%ld/stat", pid);
	file = fopen(path, "re");
	if (!file)
		return -1;
	length = fread(text, 1, sizeof(text) - 1, file);
	fclose(file);
	text[length] = '\0';
	name_end = strrchr(text, ')');
	return name_end && strlen(name_end) > 4 ? strtol(name_end + 4, NULL, 10) : -1;
}

/* A /proc of another PID namespace would give other processes' numbers. */
static bool proc_is_ours(void)
{
	char link[32] = "";

	return readlink("/proc/self", link, sizeof(link) - 1) > 0 &&
	       strtol(link, NULL, 10) == getpid();
}

static long spared[64];
static size_t spared_count;

static bool spare(long pid, int unused)
{
	(void)unused;
	if (spared_count < ARRAY_SIZE(spared))
		spared[spared_count++] = pid;
	return true;
}

/* A child's number cannot be reused until we have reaped it. */
static bool signal_unless_spared(long pid, int signal)
{
	for (size_t i = 0; i < spared_count; i++)
		if (spared[i] == pid)
			return false;
	return !kill((pid_t)pid, signal);
}

static int visit_children(bool (*visit)(long pid, int signal), int signal)
{
	DIR *proc = proc_is_ours() ? opendir("/proc") : NULL;
	const struct dirent *entry;
	int count = 0;

	while (proc && (entry = readdir(proc))) {
		long pid = strtol(entry->d_name, NULL, 10);

		if (pid > 0 && parent_of(pid) == getpid())
			count += visit(pid, signal);
	}
	if (proc)
		closedir(proc);
	return count;
}

void spare_children(void)
{
	visit_children(spare, 0);
}

int signal_children(int signal)
{
	return visit_children(signal_unless_spared, signal);
}
