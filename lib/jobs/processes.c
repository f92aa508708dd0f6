// SPDX-License-Identifier: MIT
/* Walking /proc for the host's processes and their status files. */
#include <dirent.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include "snapshot.h"

/* A process has one for each copy of the library that it has loaded. */
#define MAX_STATUS_FILES 4

/* Returns the number that names the folder's next entry, or -1 at its end. */
static int next_number(DIR *folder)
{
	const struct dirent *entry;

	while ((entry = readdir(folder))) {
		const char *name = entry->d_name;
		uint64_t number;

		if (berth_scan_number(&name, INT32_MAX, &number) && !*name)
			return (int)number;
	}
	return -1;
}

/* @key starts with a line end, which a process cannot put in its name there. */
static const char *status_field(const char *status, const char *key)
{
	const char *line = strstr(status, key);

	return line ? line + strlen(key) : "";
}

/* Returns false if the process has ended. */
static bool parse_status(struct process *process, const char *status)
{
	const char *pids = status_field(status, "\nNSpid:");
	char state = *status_field(status, "\nState:\t");
	uint64_t pid;

	process->own_pid = process->pid;
	for (int depth = 0; *pids++ == '\t' && berth_scan_number(&pids, INT32_MAX, &pid); depth++) {
		process->own_pid = (int)pid;
		process->is_nested = depth;
	}
	process->uid = strtoul(status_field(status, "\nUid:"), NULL, 10);
	process->is_stopped = state == 'T' || state == 't';
	return (state != 'Z' && state != 'X') ||
	       strtol(status_field(status, "\nThreads:"), NULL, 10) > 1;
}

/* A process that cgroup v2 has frozen, as "docker pause" does, has the state of one that sleeps. */
static bool is_frozen(int pid)
{
	char *cgroups = berth_file_read("/proc/%d/cgroup", pid), *events = NULL;
	/* The line for cgroup v2 is the last. */
	const char *line = cgroups ? strrchr(cgroups, '\n') : NULL;
	bool frozen;

	line = line ? line + 1 : cgroups;
	/* A path with ".." is outside the caller's cgroup namespace, and so outside its mount. */
	if (line && !strncmp(line, "0::/", 4) && !strstr(line, "/.."))
		events = berth_file_read("/sys/fs/cgroup%s/cgroup.events", line + 3);
	frozen = events && berth_text_number(events, "frozen");
	free(events);
	free(cgroups);
	return frozen;
}

static void describe(struct process *process)
{
	char *command = berth_file_read("/proc/%d/comm", process->pid);

	snprintf(process->command, sizeof(process->command), "%s", command ?: "");
	free(command);
	berth_affinity_get_of(process->pid, &process->cpus);
	process->is_stopped |= is_frozen(process->pid);
}

/*
 * Opens the file only if it is a memfd. Any file can have a memfd's name, and opening a FIFO, a
 * device or a file on FUSE, or one with a lease, could block or do harm.
 */
static int open_memfd(DIR *fds, const char *number, dev_t memfd_device)
{
	int handle = openat(dirfd(fds), number, O_PATH | O_CLOEXEC), fd = -1;
	struct statx status;
	char path[32];

	if (handle < 0)
		return -1;
	snprintf(path, sizeof(path), "/proc/self/fd/%d", handle);
	if (!statx(handle, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_TYPE, &status) &&
	    S_ISREG(status.stx_mode) &&
	    makedev(status.stx_dev_major, status.stx_dev_minor) == memfd_device)
		fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
	close(handle);
	return fd;
}

/* Gives -EACCES, without an error message, if the caller may not inspect the process. */
static int read_status_files(struct berth_jobs *jobs, int index, dev_t memfd_device)
{
	static const char wanted[] = "/memfd:" STATUS_FILE_LABEL " (deleted)";
	uint64_t seen[MAX_STATUS_FILES] = { 0 };
	char path[32], target[sizeof(wanted)];
	int ret = 0, count = 0, number;
	DIR *fds;

	snprintf(path, sizeof(path), "/proc/%d/fd", jobs->processes[index].pid);
	fds = opendir(path);
	if (!fds)
		return errno == EACCES || errno == EPERM ? -EACCES : 0;
	while (!ret && count < MAX_STATUS_FILES && (number = next_number(fds)) >= 0) {
		bool is_new = true;
		ssize_t length;
		int fd;

		snprintf(path, sizeof(path), "%d", number);
		length = readlinkat(dirfd(fds), path, target, sizeof(target));
		if (length < 0 && (errno == EACCES || errno == EPERM))
			ret = -EACCES;
		if (length != sizeof(wanted) - 1 || memcmp(target, wanted, length) != 0)
			continue;
		fd = open_memfd(fds, path, memfd_device);
		if (fd < 0)
			continue;
		/* A process that is taking a snapshot has other processes' files open, or its own.
		 */
		seen[count] = berth_memfd_id(fd);
		for (int i = 0; i < count; i++)
			is_new &= seen[i] != seen[count];
		if (is_new)
			ret = berth_records_read(jobs, index, fd);
		count += is_new;
		close(fd);
	}
	closedir(fds);
	return ret;
}

/* Anyone may read the names of a process's threads. */
static bool has_service_thread(int pid)
{
	bool found = false;
	char path[32];
	DIR *threads;
	int thread;

	snprintf(path, sizeof(path), "/proc/%d/task", pid);
	threads = opendir(path);
	if (!threads)
		return false;
	while (!found && (thread = next_number(threads)) >= 0) {
		char *name = berth_file_read("%s/%d/comm", path, thread);

		found = name && !strcmp(name, "berth-service");
		free(name);
	}
	closedir(threads);
	return found;
}

static int add_process(struct berth_jobs *jobs, int pid, dev_t memfd_device)
{
	char *status = berth_file_read("/proc/%d/status", pid);
	struct process found = { .pid = pid }, *process;
	bool is_alive = status && parse_status(&found, status);
	int records = jobs->record_count, ret;

	free(status);
	if (!is_alive)
		return 0;
	ret = grow_array(jobs->processes, jobs->process_count);
	if (ret)
		return ret;
	process = &jobs->processes[jobs->process_count++];
	*process = found;
	process->pid_namespace = berth_pid_namespace_of(pid);
	ret = read_status_files(jobs, jobs->process_count - 1, memfd_device);
	if (jobs->record_count > records)
		describe(process);
	if (ret != -EACCES)
		return ret;
	if ((!geteuid() || process->uid == geteuid()) && has_service_thread(pid))
		return berth_set_add(&jobs->unreadable_pids, pid);
	return 0;
}

/* All memfds on ordinary pages are on one file system, which holds nothing but shared memory. */
static int find_memfd_device(dev_t *device)
{
	int fd = berth_memfd("berth-jobs", false), ret = 0;
	struct stat status;

	if (fd < 0 || fstat(fd, &status))
		ret = fail_errno("cannot create a memfd");
	else
		*device = status.st_dev;
	if (fd >= 0)
		close(fd);
	return ret;
}

int berth_processes_scan(struct berth_jobs *jobs)
{
	dev_t memfd_device;
	int pid, ret = find_memfd_device(&memfd_device);
	DIR *proc;

	if (ret)
		return ret;
	proc = access("/proc/self/fd", F_OK) ? NULL : opendir("/proc");
	if (!proc)
		return fail_errno("cannot list the processes in /proc, which must be mounted");
	while (!ret && (pid = next_number(proc)) >= 0)
		ret = add_process(jobs, pid, memfd_device);
	closedir(proc);
	return ret;
}
