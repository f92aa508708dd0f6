// SPDX-License-Identifier: MIT
/*
 * Showing a death where there are no robust lists, as under some emulators and
 * sandboxes. The holder of a seat locks one byte of the arena's file, and its
 * seat's life says which. Peers mark the seat once the lock has gone.
 */
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "endpoint.h"

/* The kernel never looks at such a seat, and nobody waits on one. */
#define LEASED FUTEX_WAITERS
#define LOOKS_PER_TICK 8

static struct flock byte_of(uint32_t life, short type)
{
	return (struct flock){ .l_type = type, .l_start = life, .l_len = 1 };
}

int berth_lease_take(struct lease *lease, int memfd)
{
	/* Thread ids repeat across PID namespaces, and a successor must not pass for the dead. */
	uint32_t life = LEASED | (mix_bits(mix_bits(berth_now_ns()) + gettid()) & FUTEX_TID_MASK);
	struct flock lock = byte_of(life, F_RDLCK);
	char path[32];
	int fd, error;

	/* Every peer's fd shares one description, and the lock must be on one of our own. */
	snprintf(path, sizeof(path), "/proc/self/fd/%d", memfd);
	fd = private_fd(open(path, O_RDONLY | O_CLOEXEC));
	if (fd >= 0 && !fcntl(fd, F_OFD_SETLK, &lock)) {
		*lease = (struct lease){ .life = life, .fd = fd };
		return 0;
	}
	error = errno;
	berth_private_fd_close(fd);
	return -error;
}

void berth_lease_end(struct lease *lease)
{
	if (lease->life)
		berth_private_fd_close(lease->fd);
	lease->life = 0;
}

void berth_lease_sweep(struct lease *lease, struct seat *seats, int count)
{
	int64_t now = berth_now_ns();
	int looks = 0;

	if (now < lease->sweep_at)
		return;
	for (struct seat *seat = seats; seat < seats + count; seat++) {
		uint32_t life = load_acquire(&seat->life);
		struct flock lock = byte_of(life, F_WRLCK);

		if (!(life & LEASED) || life == lease->life)
			continue;
		looks++;
		if (!fcntl(lease->fd, F_OFD_GETLK, &lock) && lock.l_type == F_UNLCK)
			compare_exchange(&seat->life, &life, FUTEX_OWNER_DIED);
	}
	lease->sweep_at = now + looks / LOOKS_PER_TICK * WATCH_TICK_NS + WATCH_TICK_NS / 2;
}
