// SPDX-License-Identifier: MIT
/*
 * Names in a socket folder. A socket file outlives a killed host, so a lock beside it
 * says whether it is stale. Most names are never used again, so whoever takes a name
 * also sweeps the stale ones away.
 */
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "internal.h"

#define LOCK_SUFFIX ".lock"
#define PATH_BYTES (sizeof(struct sockaddr_un) + sizeof(LOCK_SUFFIX))
#define NAME_LENGTH (sizeof(FOLDER_PREFIX) - 1 + FOLDER_DIGITS)

/* Returns the fd, or a negative errno without a sentence: -EEXIST if somebody has it. */
static int take_lock(const char *socket, int create)
{
	struct stat locked, named;
	char path[PATH_BYTES];
	int fd, ret;

	snprintf(path, sizeof(path), "%s" LOCK_SUFFIX, socket);
	fd = private_fd(open(path, O_RDONLY | create | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0444));
	if (fd < 0)
		return -errno;
	if (create)
		fchmod(fd, 0444);
	errno = EWOULDBLOCK;
	if (!flock(fd, LOCK_EX | LOCK_NB) && !fstat(fd, &locked) && !stat(path, &named) &&
	    locked.st_ino == named.st_ino)
		return fd;
	ret = errno == EWOULDBLOCK || errno == ENOENT ? -EEXIST : -errno;
	berth_private_fd_close(fd);
	return ret;
}

void berth_folder_release(const char *socket, int lock)
{
	char path[PATH_BYTES];

	snprintf(path, sizeof(path), "%s" LOCK_SUFFIX, socket);
	if (!unlink(socket) || errno == ENOENT)
		unlink(path);
	berth_private_fd_close(lock);
}

static int is_lock(const struct dirent *entry)
{
	const char *digits = entry->d_name + strlen(FOLDER_PREFIX);

	return !strncmp(entry->d_name, FOLDER_PREFIX, strlen(FOLDER_PREFIX)) &&
	       strspn(digits, "0123456789abcdef") == FOLDER_DIGITS &&
	       !strcmp(digits + FOLDER_DIGITS, LOCK_SUFFIX);
}

static void sweep(const char *folder)
{
	struct dirent **entries;
	int count = scandir(folder, &entries, is_lock, NULL);

	for (int i = 0; i < count; i++) {
		char socket[sizeof(struct sockaddr_un)];
		int lock;

		memcpy(stpcpy(socket, folder), entries[i]->d_name, NAME_LENGTH);
		socket[strlen(folder) + NAME_LENGTH] = '\0';
		lock = take_lock(socket, 0);
		if (lock >= 0)
			berth_folder_release(socket, lock);
		free(entries[i]);
	}
	if (count >= 0)
		free(entries);
}

/* Returns an fd that holds the lock on the folder itself, or -1. */
static int lock_folder(const char *folder, int64_t timeout_ns)
{
	int fd = private_fd(open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
	int64_t deadline = berth_deadline(timeout_ns), pause_ns = 0;

	while (fd >= 0 && flock(fd, LOCK_EX | LOCK_NB)) {
		if (errno != EWOULDBLOCK ||
		    berth_meeting_pause(deadline, &pause_ns) == -ETIMEDOUT) {
			berth_private_fd_close(fd);
			return -1;
		}
	}
	return fd;
}

/*
 * A sweeper has each stale name for a moment, and the folder's lock throughout. So a
 * name is known to be taken only if it still is under that lock.
 */
int berth_folder_claim(const char *socket)
{
	char folder[sizeof(struct sockaddr_un)] = "";
	int lock = take_lock(socket, O_CREAT), guard, ret;

	memcpy(folder, socket, strlen(socket) - NAME_LENGTH);
	guard = lock_folder(folder, lock == -EEXIST ? ANSWER_NS : 0);
	if (lock == -EEXIST)
		lock = take_lock(socket, O_CREAT);
	if (lock >= 0 && guard >= 0)
		sweep(folder);
	berth_private_fd_close(guard);

	if (lock < 0) {
		errno = -lock;
		return lock == -EEXIST ? lock : fail_errno("cannot lock %s" LOCK_SUFFIX, socket);
	}
	if (!unlink(socket) || errno == ENOENT)
		return lock;
	ret = fail_errno("cannot remove the stale socket %s", socket);
	berth_private_fd_close(lock);
	return ret;
}
