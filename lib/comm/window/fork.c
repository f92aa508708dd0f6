// SPDX-License-Identifier: MIT
/*
 * The windows that a forked child inherits. The peers of a dead rank free a window without it, but
 * that rank's children may still be reading the memory. So each fork() marks these windows first.
 *
 * A lock tells the peers when the rank and all its children have ended. It is on the first byte of
 * the rank's status, and belongs to an open file that only a mapping refers to. Children inherit
 * the mapping, and the kernel releases the lock when the last process unmaps it, exits or calls
 * exec.
 */
#include <fcntl.h>
#include <unistd.h>

#include "window.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t once = PTHREAD_ONCE_INIT;
static LIST_HEAD(, berth_window) inheritable;

/* The second store keeps a group's leader from reusing the window's range. */
static void mark_windows(void)
{
	struct berth_window *window;

	pthread_mutex_lock(&lock);
	LIST_FOREACH(window, &inheritable, in_inheritable) {
		store_release(&status_of(window, window->comm->rank)->state, WINDOW_FORKED);
		store_release(&window->comm->header->has_mappings, 1);
	}
	pthread_mutex_unlock(&lock);
}

/* The child is not a rank, so its own forks mark nothing. */
static void become_child(void)
{
	pthread_mutex_init(&lock, NULL);
	LIST_INIT(&inheritable);
}

static void register_handlers(void)
{
	pthread_atfork(mark_windows, NULL, become_child);
}

static struct flock lock_at(uint64_t offset, short type)
{
	return (struct flock){ .l_type = type, .l_start = (off_t)offset, .l_len = 1 };
}

/* Without /proc there is no lock, and the peers must assume that a child still maps the window. */
static void take_lock(struct berth_window *window)
{
	int rank = window->comm->rank;
	int memfd = endpoint_of(window->comm)->arena.access.memfd;
	struct flock range = lock_at(status_offset(window, rank), F_RDLCK);
	int fd = berth_memfd_reopen(memfd);
	void *page = MAP_FAILED;

	if (fd < 0)
		return;
	if (!fcntl(fd, F_OFD_SETLK, &range))
		page = mmap(NULL, berth_page_bytes(), PROT_NONE, MAP_SHARED, fd, 0);
	close(fd);
	if (page == MAP_FAILED)
		return;
	window->lock_page = page;
	/* A sandbox's kernel may release the lock together with the fd. */
	if (berth_window_is_locked(memfd, range.l_start))
		store_release(&status_of(window, rank)->has_lock, 1);
}

bool berth_window_is_locked(int memfd, uint64_t offset)
{
	struct flock range = lock_at(offset, F_WRLCK);

	return fcntl(memfd, F_OFD_GETLK, &range) || range.l_type != F_UNLCK;
}

void berth_window_unlock(struct berth_window *window)
{
	if (window->lock_page)
		munmap(window->lock_page, berth_page_bytes());
}

void berth_window_share_with_children(struct berth_window *window)
{
	take_lock(window);
	pthread_once(&once, register_handlers);
	pthread_mutex_lock(&lock);
	LIST_INSERT_HEAD(&inheritable, window, in_inheritable);
	madvise(window->memory.data, window->memory.bytes, MADV_DOFORK);
	pthread_mutex_unlock(&lock);
}

void berth_window_stop_watching_forks(struct berth_window *window)
{
	if (!window->outlives_comm || is_inherited(window->comm))
		return;
	pthread_mutex_lock(&lock);
	LIST_REMOVE(window, in_inheritable);
	pthread_mutex_unlock(&lock);
}
