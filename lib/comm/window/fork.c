// SPDX-License-Identifier: MIT
/*
 * The windows that a forked child inherits. The peers of a dead rank free a window without it, but
 * that rank's children may still be reading the memory. So each fork() marks these windows first.
 */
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
		store_release(window_line(window, window->comm->rank, window->signals),
			      WINDOW_FORKED);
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

void berth_window_share_with_children(struct berth_window *window)
{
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
