/* SPDX-License-Identifier: MIT */
/*
 * Windows: memory of which each rank owns a part that its peers can write, with
 * 64-bit signals to say when they have.
 *
 * A window follows its communicator's rules for threads and fork().
 */
#ifndef BERTH_WINDOW_H
#define BERTH_WINDOW_H

#include <berth/comm.h>

#ifdef __cplusplus
extern "C" {
#endif

struct berth_window;

/* Fail, on every rank, if this rank's part cannot be pinned or bound to its node. */
#define BERTH_WINDOW_STRICT (1U << 0)

struct berth_window_opts {
	uint32_t size;
	uint32_t flags;
	uint32_t signals; /* on each rank, and the same on all; default 64, at most 65536 */
	uint32_t reserved;
};

/*
 * A collective, with the rules of <berth/collective.h>. Each rank chooses the
 * size of its own part, which may be 0. Parts are page-aligned, and they and the
 * signals start at zero. If one rank lacks the memory, all fail.
 */
BERTH_API int berth_window_create(struct berth_comm *comm, size_t bytes,
				  const struct berth_window_opts *opts, int64_t timeout_ns,
				  struct berth_window **window);

/*
 * Not a collective. The memory is freed when the last rank has closed it. A
 * collective that timed out with buffers here must be finished first.
 */
BERTH_API void berth_window_close(struct berth_window *window);

/*
 * A direct pointer to the part of @peer, which may be this rank, and its size.
 * Either result may be NULL. *@data is NULL if there is no direct access.
 */
BERTH_API int berth_window_part(const struct berth_window *window, int peer, void **data,
				size_t *bytes);

/*
 * Copies @buffer to @offset in the part of @peer. The peer may rely on the data
 * after a later signal from this rank, or a collective. Over shared memory a put
 * never waits.
 */
BERTH_API int berth_window_put(struct berth_window *window, int peer, size_t offset,
			       const void *buffer, size_t bytes, const struct berth_op_opts *opts,
			       int64_t timeout_ns);

enum berth_signal_op {
	BERTH_SIGNAL_SET = 1,
	BERTH_SIGNAL_ADD = 2, /* atomic */
};

/*
 * A put, perhaps of no bytes, and then a change to signal @index of @peer. It
 * also orders this thread's earlier writes through direct pointers.
 */
BERTH_API int berth_window_put_signal(struct berth_window *window, int peer, size_t offset,
				      const void *buffer, size_t bytes, uint32_t index,
				      enum berth_signal_op op, uint64_t value,
				      const struct berth_op_opts *opts, int64_t timeout_ns);

/*
 * Waits until this rank's signal @index is at least @value, and gives what it is
 * in *@seen, which may be NULL. A timeout changes nothing.
 *
 * The wait fails if @peer is gone. With BERTH_ANY_PEER each peer that is gone
 * fails one wait on this window; when all are gone, every one fails.
 */
BERTH_API int berth_window_wait(struct berth_window *window, int peer, uint32_t index,
				uint64_t value, uint64_t *seen, const struct berth_op_opts *opts,
				int64_t timeout_ns);

#define BERTH_WINDOW_IS_PINNED (1U << 0)
#define BERTH_WINDOW_IS_NODE_ENFORCED (1U << 1)
#define BERTH_WINDOW_IS_HUGE (1U << 2)

/* About this rank's part. */
struct berth_window_info {
	uint32_t size;
	uint32_t flags;
	const char *fallbacks; /* what it did not get and why, a line each; or "" */
	int32_t node; /* or BERTH_NO_NODE */
	uint32_t signals;
};

BERTH_API int berth_window_info(const struct berth_window *window, struct berth_window_info *info);

#ifdef __cplusplus
}
#endif

#endif
