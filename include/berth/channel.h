/* SPDX-License-Identifier: MIT */
/*
 * Channels: one writer and many readers on one host. Each message is written
 * once, and every reader reads it in place, in order.
 *
 * The writer waits when the slowest live reader is a full queue behind, or two
 * messages that each exceed a quarter of it. Room comes back a quarter at a time. A
 * reader that closes or dies stops counting. A call that times out has done nothing.
 *
 * One thread at a time uses a handle; only berth_channel_stop() may be called
 * beside it. A forked child may close the handle, or attach anew; other calls
 * give -EBADF.
 */
#ifndef BERTH_CHANNEL_H
#define BERTH_CHANNEL_H

#include <berth/core.h>

#ifdef __cplusplus
extern "C" {
#endif

struct berth_channel;

/* Any fallback is an error: memory not pinned or not bound, deaths not detectable. */
#define BERTH_CHANNEL_STRICT (1U << 0)
/* @node is set. */
#define BERTH_CHANNEL_NODE (1U << 1)
/* @spin_ns is set. */
#define BERTH_CHANNEL_SPIN (1U << 2)

/* A reader's sizes and node are ignored. */
struct berth_channel_opts {
	uint32_t size;
	uint32_t flags;
	uint64_t queue_bytes; /* default 1 MiB; it does not limit a message's length */
	uint32_t max_readers; /* at one time; default 64, at most 4096 */
	uint32_t first_readers; /* this many start at the first message, however late */
	int64_t spin_ns; /* before a wait sleeps; negative never sleeps; default BERTH_SPIN_US */
	const char *key; /* as for a region */
	const char *socket_dir;
	int32_t node;
	uint32_t reserved;
};

/* Makes a channel, and the caller its writer. */
BERTH_API int berth_channel_create(const struct berth_channel_opts *opts,
				   struct berth_channel **channel);

/* A short printable string from which readers attach, as long as the writer is there. */
BERTH_API const char *berth_channel_handle(const struct berth_channel *channel);

/*
 * Makes the caller a reader. Unless it is one of the first readers, it starts at
 * the next message written. Gives -ENOENT if the writer is gone, and -EUSERS if
 * there are max_readers already.
 */
BERTH_API int berth_channel_attach(const char *handle, const struct berth_channel_opts *opts,
				   int64_t timeout_ns, struct berth_channel **channel);

BERTH_API void berth_channel_close(struct berth_channel *channel);

/* As berth_comm_stop(). */
BERTH_API void berth_channel_stop(struct berth_channel *channel);

/* For the writer: waits until at least @readers are attached. */
BERTH_API int berth_channel_wait_readers(struct berth_channel *channel, int readers,
					 int64_t timeout_ns);

BERTH_API int berth_channel_send(struct berth_channel *channel, const void *buffer, size_t bytes,
				 int64_t timeout_ns);

/* As berth_send_reserve(), berth_send_commit() and berth_send_discard(). */
BERTH_API int berth_channel_reserve(struct berth_channel *channel, size_t bytes, void **space,
				    int64_t timeout_ns);
BERTH_API int berth_channel_commit(struct berth_channel *channel, size_t bytes);
BERTH_API int berth_channel_discard(struct berth_channel *channel);

/*
 * Copies out the next message. One longer than @capacity gives -EMSGSIZE, with
 * its length in *@bytes, and stays queued. After the last message, a writer that
 * closed gives -EPIPE and one that died -ECONNRESET.
 */
BERTH_API int berth_channel_recv(struct berth_channel *channel, void *buffer, size_t capacity,
				 size_t *bytes, int64_t timeout_ns);

/* The same in place: *@message is valid, and aligned to 16 bytes, until it is released. */
BERTH_API int berth_channel_acquire(struct berth_channel *channel, const void **message,
				    size_t *bytes, int64_t timeout_ns);
BERTH_API int berth_channel_release(struct berth_channel *channel);

/*
 * As berth_comm_fd() and berth_comm_arm(). A reader's fd is readable when a
 * receive would not wait, and the writer's when what last timed out would not.
 */
BERTH_API int berth_channel_fd(struct berth_channel *channel);
BERTH_API int berth_channel_arm(struct berth_channel *channel);

#define BERTH_CHANNEL_IS_PINNED (1U << 0)
#define BERTH_CHANNEL_IS_NODE_ENFORCED (1U << 1)
#define BERTH_CHANNEL_IS_ADOPTED (1U << 2) /* by the module, whose pin also stops migration */

struct berth_channel_info {
	uint32_t size;
	uint32_t flags;
	uint64_t position; /* the number of this handle's next message, from 0 */
	const char *fallbacks; /* what it did not get and why, a line each; or "" */
	uint32_t readers; /* attached and alive */
	int32_t node; /* of the queue, known to the writer only; or BERTH_NO_NODE */
};

BERTH_API int berth_channel_get_info(const struct berth_channel *channel,
				     struct berth_channel_info *info);

#ifdef __cplusplus
}
#endif

#endif
