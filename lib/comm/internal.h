/* SPDX-License-Identifier: MIT */
/* What the rest of the library may use of communicators, beside their public calls. */
#ifndef BERTH_COMM_INTERNAL_H
#define BERTH_COMM_INTERNAL_H

#include <berth/collective.h>
#include <berth/window.h>

#include "../region/internal.h"

/* Fails if the handle is NULL, or belongs to the parent of a forked child. */
int berth_comm_check(const struct berth_comm *comm);
/* Checks what holds for the options of any operation, which may know @more_flags too. */
int berth_op_opts_read(struct berth_op_opts *copy, const struct berth_op_opts *opts,
		       uint32_t more_flags);

/*
 * Waits as wait_for() does, until a signal of one of its windows changes or it is woken. It
 * advances the communicator's requests meanwhile. @poll_once may make no call on @comm. Between two
 * polls, any thread may ask @is_awaited about each rank, for "berth jobs".
 *
 * @poll_once runs with a lock that streams need in order to go on, so it must not call a GPU's
 * driver. @before_poll may do that, and may be NULL. It is followed by any number of polls, and
 * runs again before the wait sleeps or times out.
 */
int berth_comm_wait_for(struct berth_comm *comm, int64_t timeout_ns, void (*before_poll)(void *arg),
			poll_fn poll_once, void *arg,
			bool (*is_awaited)(const void *arg, int rank));
/* Has such a wait poll again. It is safe from a signal handler. */
void berth_comm_wake(struct berth_comm *comm);
/* Checks now for peers that are gone. Otherwise only a wait that lasts does. */
void berth_comm_watch(struct berth_comm *comm);
/* Returns the error of a peer that such a check has found gone, or 0. */
int berth_comm_peer_error(const struct berth_comm *comm, int peer);
/* Sets the error message about that peer, and returns its error. */
int berth_comm_explain_peer(const struct berth_comm *comm, int peer);

/* Whether a rank of this host has called the next grow. Only the thread that grows may ask. */
bool berth_comm_grow_has_begun(const struct berth_comm *comm);

/* Returns this rank's signals, which lie CACHE_LINE bytes apart. */
const char *berth_window_signals(const struct berth_window *window);
/* Sets a peer's signal without waiting, however much the network has queued for that peer. */
int berth_window_send_notice(struct berth_window *window, int peer, uint32_t index, uint64_t value);
/* Has @closing run before the window is closed, as it is with its communicator. */
void berth_window_set_owner(struct berth_window *window, void (*closing)(void *owner), void *owner);

#endif
