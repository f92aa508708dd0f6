// SPDX-License-Identifier: MIT
/* Creating, copying and sizing memfds. */
#include <stdio.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "internal.h"

size_t berth_page_bytes(void)
{
	return (size_t)getpagesize();
}

int berth_memfd(const char *label, bool hugetlb)
{
	unsigned int flags = MFD_CLOEXEC | MFD_ALLOW_SEALING | (hugetlb ? MFD_HUGETLB : 0);
	int fd = memfd_create(label, flags | MFD_NOEXEC_SEAL);

	if (fd < 0 && errno == EINVAL)
		fd = memfd_create(label, flags);
	/* Otherwise a process with a read-only fd could reopen it for writing through /proc. */
	if (fd >= 0)
		fchmod(fd, 0444);
	return fd;
}

int berth_memfd_reopen(int fd)
{
	char path[32];

	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	return open(path, O_RDONLY | O_CLOEXEC);
}

/* Reopening the fd read-only keeps mprotect() from making a mapping writable. */
int berth_memfd_copy(int fd, bool read_only)
{
	int copy = read_only ? berth_memfd_reopen(fd) : -1;

	return copy >= 0 ? copy : fcntl(fd, F_DUPFD_CLOEXEC, 0);
}

int berth_memfd_extend(int fd, uint64_t bytes)
{
	struct rlimit limit;

	/* Exceeding this limit raises SIGXFSZ. */
	if (!getrlimit(RLIMIT_FSIZE, &limit) && bytes > limit.rlim_cur)
		return fail(
			-EFBIG,
			"shared memory needs a file of %llu bytes, but the limit is %llu; raise it with ulimit -f",
			(unsigned long long)bytes, (unsigned long long)limit.rlim_cur);
	/* If a peer has already made it longer, the seal against shrinking gives EPERM. */
	if (ftruncate(fd, (off_t)bytes) && errno != EPERM)
		return fail_errno("cannot size shared memory to %llu bytes",
				  (unsigned long long)bytes);
	return 0;
}
