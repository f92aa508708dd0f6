// SPDX-License-Identifier: MIT
/*
 * Whose a write-ahead log is. SQLite goes by its name alone, so it would write the old
 * file's pages over one that has been moved into its place. The lock file says better.
 */
#include <endian.h>
#include <fcntl.h>
#include <unistd.h>

#include "file.h"

/* The log's birth tells it from a later one with the same inode number. Little-endian. */
struct pairing {
	uint64_t file_inode, log_inode, log_born_ns;
};

static bool find_pairing(const char *path, const struct stat *status, struct pairing *pairing)
{
	const unsigned int mask = STATX_INO | STATX_BTIME;
	struct statx log;

	if (statx(AT_FDCWD, berth_path_with(path, "-wal").text, 0, mask, &log) ||
	    (log.stx_mask & mask) != mask)
		return false;
	*pairing = (struct pairing){ htole64(status->st_ino), htole64(log.stx_ino),
				     htole64(log.stx_btime.tv_sec * BERTH_SEC +
					     log.stx_btime.tv_nsec) };
	return true;
}

void berth_wal_pair(int gate, const char *path, const struct stat *status)
{
	struct pairing now;

	if (find_pairing(path, status, &now) && pwrite(gate, &now, sizeof(now), 0) < 0)
		berth_log(BERTH_LOG_INFO, "%s must not be replaced while it has a log: %m", path);
}

/* A copy of the whole folder has another log too, and so is left alone. */
bool berth_wal_is_stray(int gate, const char *path, const struct stat *status)
{
	struct pairing then, now;

	return gate >= 0 && pread(gate, &then, sizeof(then), 0) == sizeof(then) &&
	       then.file_inode != htole64(status->st_ino) && find_pairing(path, status, &now) &&
	       then.log_inode == now.log_inode && then.log_born_ns == now.log_born_ns;
}
