/* SPDX-License-Identifier: MIT */
/*
 * Schedule contexts, for serving a mixture of experts with attention and FFN in
 * separate ranks. A context describes a window into which the other side writes
 * rows and flags, and a scheduler waits for a micro-batch to be complete there.
 * The context and the windows have the layout of torch_npu's ScheduleContext.
 * <berth/exchange.h> moves the rows for you.
 *
 * Threads  One thread at a time uses a context; a second gets -EBUSY. Beside it,
 *          any may stop, notify, describe or close it, or ask about it. With a
 *          communicator, the thread that uses the context is using that too.
 * Waits    A timeout consumes nothing. A stop gives -ECANCELED. A peer that is
 *          waited for gives the errors of <berth/comm.h> once it is gone, and
 *          -EPIPE if it has stopped or closed its context, or dropped this rank.
 * fork()   The child's handle is like an attached one.
 */
#ifndef BERTH_SCHED_H
#define BERTH_SCHED_H

#include <berth/window.h>

#ifdef __cplusplus
extern "C" {
#endif

struct berth_region;
struct berth_sched;

enum berth_sched_mode {
	BERTH_SCHED_FFN = 0,
	BERTH_SCHED_ATTENTION = 1,
};

/* No field may be 0. */
struct berth_sched_shape {
	uint32_t size;
	uint32_t flags;
	uint32_t sessions; /* attention ranks; at most 1024 */
	uint32_t micro_batches; /* that a session has in flight; at most 64 */
	uint32_t batch; /* tokens in a micro-batch; at most 16384 */
	uint32_t slots; /* of a token: top-k and then the shared experts; at most 64 */
	uint32_t experts; /* in a layer, routed and then shared; below a million */
	uint32_t to_ffn_bytes; /* from row to row; a multiple of 512 */
	uint32_t to_attention_bytes;
	uint32_t reserved;
};

struct berth_sched_layout {
	uint32_t size;
	uint32_t flags;
	uint64_t info_bytes; /* of the descriptors or flags, which come first */
	uint64_t data_offset; /* of the rows */
	uint64_t window_bytes;
};

/* The window that @shape needs in @mode. A refusal names the parameter. */
BERTH_API int berth_sched_get_layout(enum berth_sched_mode mode,
				     const struct berth_sched_shape *shape,
				     struct berth_sched_layout *layout);

/* Any fallback is an error. */
#define BERTH_SCHED_STRICT (1U << 0)
/* @spin_ns is set. With a communicator, its own applies instead. */
#define BERTH_SCHED_SPIN (1U << 1)
/* @gpu is set, and has the window in its memory. A communicator must have the same. */
#define BERTH_SCHED_GPU (1U << 2)

struct berth_sched_opts {
	uint32_t size;
	uint32_t flags;
	/*
	 * Makes the window a part of a berth window, which peers can write. Each rank
	 * of it takes a mode, and the attention ranks are the sessions, in order. Closing
	 * it stops the context, whose calls then give -EBADF; close that too.
	 */
	struct berth_comm *comm;
	/* For berth_sched_attach(). With @comm, a dot and the rank are appended. */
	const char *name;
	const char *key; /* as for a region */
	const char *socket_dir;
	/*
	 * The window, if berth is not to allocate it: memory aligned to 64 bytes that
	 * outlives the context. With @region it lies there, and is by default all of it.
	 * What is neither in a region nor exportable device memory makes a context for
	 * this process only, so with @comm it gives -EMEDIUMTYPE. Peers may write it until
	 * they too have closed, so reuse it only then.
	 */
	void *window;
	uint64_t window_bytes;
	struct berth_region *region;
	int64_t spin_ns; /* before a wait sleeps; negative never sleeps; default BERTH_SPIN_US */
	int32_t gpu;
	uint32_t reserved;
};

/*
 * Checks every size, and writes nothing to the window. With a communicator it is
 * a collective, with the rules of <berth/collective.h>; otherwise it never waits.
 */
BERTH_API int berth_sched_create(enum berth_sched_mode mode, const struct berth_sched_shape *shape,
				 const struct berth_sched_opts *opts, int64_t timeout_ns,
				 struct berth_sched **sched);

/*
 * Empties the window's descriptors or flags, sets the context running and
 * publishes its name. With a communicator it is a collective, which also checks
 * that the shapes agree. Once it has succeeded, further calls change nothing.
 */
BERTH_API int berth_sched_init(struct berth_sched *sched, int64_t timeout_ns);

/*
 * Waits for the context called @name to be initialised, and is seen by those who
 * would see a region. Of @opts only the key and the folder count. The handle can
 * do all but schedule, exchange and drop.
 */
BERTH_API int berth_sched_attach(const char *name, const struct berth_sched_opts *opts,
				 int64_t timeout_ns, struct berth_sched **sched);

/*
 * The creator's handle is stopped first, which ends a call in progress on it. A
 * collective that a stop or a close has ended is left as after a timeout.
 */
BERTH_API void berth_sched_close(struct berth_sched *sched);

/*
 * Clears the run flag, for good. Peers hear of it when the context's own call
 * does. On an initialised context it is safe from a signal handler.
 */
BERTH_API int berth_sched_stop(struct berth_sched *sched);

/* Little-endian, and zero unless set. Addresses are the creator's, and sizes in bytes. */
struct berth_sched_context {
	struct {
		uint32_t session_num;
		uint32_t micro_batch_num;
		uint32_t micro_batch_size;
		uint32_t selected_expert_num;
		uint32_t expert_num;
		uint32_t attn_to_ffn_token_size;
		uint32_t ffn_to_attn_token_size;
		int32_t schedule_mode;
		uint8_t reserved[96];
	} common;
	struct {
		int32_t run_flag;
		uint8_t reserved[124];
	} control;
	struct {
		uint64_t token_info_buf, token_info_buf_size;
		uint64_t token_data_buf, token_data_buf_size;
		uint32_t micro_batch_id; /* the one last completed */
		uint8_t reserved[92];
	} attention;
	struct {
		uint64_t token_info_buf, token_info_buf_size;
		uint64_t token_data_buf, token_data_buf_size;
		uint64_t polling_index; /* the micro-batch to look at next */
		uint8_t reserved[88];
		/* The scheduler's results: arrays of int32_t, with @out_num entries. */
		uint64_t layer_ids_buf, layer_ids_buf_size;
		uint64_t session_ids_buf, session_ids_buf_size;
		uint64_t micro_batch_ids_buf, micro_batch_ids_buf_size;
		uint64_t expert_ids_buf, expert_ids_buf_size; /* batch x slots ids an entry */
		uint32_t out_num;
		uint8_t reserved_out[60];
	} ffn;
	uint8_t reserved[384];
};

/* The live context. It and the scheduler's results are in host memory, wherever the window is. */
BERTH_API int berth_sched_get_context(const struct berth_sched *sched,
				      struct berth_sched_context **context);

/* Writes the live context as name=value pairs, or gives -EMSGSIZE. 1024 bytes always do. */
BERTH_API int berth_sched_describe(const struct berth_sched *sched, char *text, size_t capacity);

/*
 * The FFN scheduler. The sessions form groups of @group_size, which divides their
 * number; 0 is all of them. It consumes descriptors into the context's results.
 *
 * One group waits for all of its flags in micro-batch polling_index, and advances
 * that. Of several, it waits until any has a micro-batch complete, and takes one
 * from each that has. A group's micro-batches take turns, so none starves.
 */
BERTH_API int berth_sched_ffn(struct berth_sched *sched, uint32_t group_size, int64_t timeout_ns);

/*
 * The attention scheduler. It waits for all flags of the micro-batch after
 * micro_batch_id, clears them, and advances that. It needs every FFN rank alive.
 */
BERTH_API int berth_sched_attention(struct berth_sched *sched, int64_t timeout_ns);

/*
 * Wakes the scheduler, after you have set flags. With a communicator, change this
 * signal of its window instead. Left alone, a sleeping one looks every 25 ms.
 *
 * Set a flag with one atomic store. A put is not one, so where flags come by puts,
 * wait for the signal that follows them before you call the scheduler.
 */
BERTH_API int berth_sched_notify(struct berth_sched *sched);
#define BERTH_SCHED_SIGNAL 0

/*
 * An FFN context stops waiting for attention rank @rank, or with BERTH_ANY_PEER
 * for each that has failed a call. With none left, its waits give -ENOTCONN.
 * Without a communicator, @rank is the session.
 */
BERTH_API int berth_sched_drop(struct berth_sched *sched, int rank);

/* @flags */
#define BERTH_SCHED_IS_DEVICE (1U << 0) /* the window is in a GPU's memory */
#define BERTH_SCHED_IS_PRIVATE (1U << 1) /* no other process can reach the window */

struct berth_sched_info {
	uint32_t size;
	uint32_t flags;
	void *data; /* the window; NULL if this process has no mapping of it from berth */
	/* The creator's, with a communicator. All signals but BERTH_SCHED_SIGNAL are berth's. */
	struct berth_window *window;
	const char *fallbacks; /* what it did not get and why, a line each; or "" */
	int32_t rank; /* -1 without a communicator */
	int32_t pid; /* of the creator, in its own PID namespace */
};

BERTH_API int berth_sched_get_info(const struct berth_sched *sched, struct berth_sched_info *info);

/* @flags */
#define BERTH_SCHED_PEER_IS_AWAITED (1U << 0)
#define BERTH_SCHED_PEER_IS_GONE (1U << 1) /* as far as the context's calls have found */
#define BERTH_SCHED_PEER_IS_DROPPED (1U << 2)

/*
 * A wait counts against every peer whose part is missing, for as long as it is. So
 * does a group's wait for one of its sessions, while other groups are served.
 */
struct berth_sched_peer_info {
	uint32_t size;
	uint32_t flags;
	uint64_t rounds; /* micro-batches taken from it */
	uint64_t bad_ids; /* expert ids of its that were dropped */
	int64_t waited_ns; /* in all */
	int64_t longest_ns;
	int64_t waiting_ns; /* the wait in progress, which the other two include */
	int32_t rank; /* -1 without a communicator */
	uint32_t reserved;
};

/* An FFN context's peers are its sessions, and a session's the FFN ranks. Then -ENOENT. */
BERTH_API int berth_sched_peer(const struct berth_sched *sched, int index,
			       struct berth_sched_peer_info *peer);

#ifdef __cplusplus
}
#endif

#endif
