// SPDX-License-Identifier: MIT
/* Where a file lies: its name, its folder, its filesystem, and the lock file beside it. */
#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "file.h"

#define ZFS_MAGIC 0x2fc12fc1
#define BCACHEFS_MAGIC 0xca451a4e

/* For the longest suffix, "-journal" after ".damaged-N". */
#define SUFFIX_ROOM 32

struct path berth_path_with(const char *path, const char *suffix)
{
	struct path longer;

	snprintf(longer.text, sizeof(longer.text), "%s%s", path, suffix);
	return longer;
}

static struct path folder_of(const char *path)
{
	struct path folder = berth_path_with(path, "");

	strrchr(folder.text, '/')[1] = '\0';
	return folder;
}

int berth_path_resolve(const char *path, char **resolved)
{
	sqlite3_vfs *vfs = sqlite3_vfs_find(NULL);
	size_t length = strlen(path);
	struct path whole;
	int most;

	if (!vfs)
		return fail(-EIO, "SQLite cannot start");
	most = (int)min_size(vfs->mxPathname, PATH_MAX / 4) - SUFFIX_ROOM;
	if (!length || path[length - 1] == '/')
		return fail(-EINVAL, "\"%.300s\" is not the name of a file", path);
	errno = ENAMETOOLONG;
	if (vfs->xFullPathname(vfs, path, most, whole.text) & 0xff) {
		if (errno == ENOENT || errno == ENAMETOOLONG)
			return fail(-ENAMETOOLONG,
				    "cannot resolve %.300s to a path of under %d bytes", path,
				    most);
		return fail_errno("cannot reach %.300s", path);
	}
	*resolved = strdup(whole.text);
	return *resolved ? 0 : fail_no_memory();
}

/* A list of the local ones, so that a filesystem not known here is taken to be shared. */
bool berth_path_is_local(const char *path)
{
	static const uint32_t local[] = { EXT4_SUPER_MAGIC,	 XFS_SUPER_MAGIC,
					  BTRFS_SUPER_MAGIC,	 F2FS_SUPER_MAGIC,
					  OVERLAYFS_SUPER_MAGIC, TMPFS_MAGIC,
					  RAMFS_MAGIC,		 ZFS_MAGIC,
					  BCACHEFS_MAGIC };
	struct statfs status;
	struct stat file, folder;

	/* A file mounted by itself would have its log elsewhere for each who mounts it. */
	if (statfs(path, &status) || stat(path, &file) || stat(folder_of(path).text, &folder) ||
	    (status.f_type != OVERLAYFS_SUPER_MAGIC && file.st_dev != folder.st_dev))
		return false;
	for (size_t i = 0; i < ARRAY_SIZE(local); i++)
		if ((uint32_t)status.f_type == local[i])
			return true;
	return false;
}

/* SQLite makes its journal in the folder. */
bool berth_path_is_writable(const char *path)
{
	return !faccessat(AT_FDCWD, path, W_OK, AT_EACCESS) &&
	       !faccessat(AT_FDCWD, folder_of(path).text, W_OK, AT_EACCESS);
}

bool berth_path_has_log(const char *path)
{
	struct stat status;

	return !stat(berth_path_with(path, "-wal").text, &status) && status.st_size;
}

/* With the mode that XDG asks for. */
static int make_folders(const char *path)
{
	struct path folder = folder_of(path);

	for (char *slash = folder.text + 1; (slash = strchr(slash, '/')); *slash++ = '/') {
		*slash = '\0';
		if (access(folder.text, F_OK) && mkdir(folder.text, 0700) && errno != EEXIST)
			return fail_errno("cannot make the folder %s", folder.text);
	}
	return 0;
}

int berth_lock_open(const char *path, bool make)
{
	struct path name = berth_path_with(path, "-lock");
	int flags = (make ? O_RDWR | O_CREAT : O_RDONLY) | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;
	int fd = private_fd(open(name.text, flags, 0666));

	if (fd < 0 && errno == ENOENT && make) {
		int ret = make_folders(path);

		if (ret)
			return ret;
		fd = private_fd(open(name.text, flags, 0666));
	}
	return fd < 0 ? fail_errno("cannot open %s", name.text) : fd;
}

/* The lock belongs to the fd, so it excludes threads too, and ends with its process. */
int berth_lock_byte(int fd, off_t byte, short type)
{
	struct flock lock = { .l_type = type, .l_start = byte, .l_len = 1 };

	if (!fcntl(fd, F_OFD_SETLK, &lock))
		return 0;
	return errno == EAGAIN || errno == EACCES || errno == EINTR ? -EBUSY : -errno;
}

int berth_lock_take(const char *path, off_t byte)
{
	int ret, fd = berth_lock_open(path, true);

	if (fd < 0)
		return fd;
	ret = berth_lock_byte(fd, byte, F_WRLCK);
	if (!ret)
		return fd;
	berth_private_fd_close(fd);
	if (ret == -EBUSY)
		return ret;
	return fail(-ENOLCK, "cannot lock %s-lock: %s; mount it with locks, or use a local disk",
		    path, strerror(-ret));
}

/* Closing is not enough: a child of posix_spawn() shares the fd until it execs. */
void berth_lock_drop(int fd, off_t byte)
{
	berth_lock_byte(fd, byte, F_UNLCK);
	berth_private_fd_close(fd);
}
