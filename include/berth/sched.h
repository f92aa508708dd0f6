/* SPDX-License-Identifier: MIT */
/*
 * Schedule contexts, for serving a mixture of experts with attention and FFN in separate ranks. A
 * context describes a window into which the other side writes rows and flags, and a scheduler waits
 * for a micro-batch to be complete there. The context and the windows have the layout of
 * torch_npu's ScheduleContext. <berth/exchange.h> moves the rows for you.
 *
 * One thread at a time may use a context, and a second gets -EBUSY. Meanwhile any thread may stop,
 * notify, describe, query or close it.
 *
 * A wait that times out consumes nothing, and one that is stopped gives -ECANCELED. A wait for a
 * peer that is gone gives the errors of <berth/comm.h>. It gives -EPIPE if the peer has stopped or
 * closed its context, or has dropped this rank.
 *
 * In a forked child, the handle behaves like one from berth_sched_attach().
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
	uint32_t micro_batches; /* how many a session can have in flight; at most 64 */
	uint32_t batch; /* tokens in a micro-batch; at most 16384 */
	uint32_t slots; /* for each token: top-k and then the shared experts; at most 64 */
	uint32_t experts; /* in a layer, routed and then shared; below a million */
	uint32_t to_ffn_bytes; /* the stride of the rows; a multiple of 512 */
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

/* Describes the window that @shape needs in @mode. An error message names the invalid parameter. */
BERTH_API int berth_sched_get_layout(enum berth_sched_mode mode,
				     const struct berth_sched_shape *shape,
				     struct berth_sched_layout *layout);

/* Any fallback is an error. */
#define BERTH_SCHED_STRICT (1U << 0)
/* @spin_ns is set. With a communicator, the communicator's setting applies instead. */
#define BERTH_SCHED_SPIN (1U << 1)
/* @gpu is set, and the window is in its memory. A communicator must have joined with that GPU. */
#define BERTH_SCHED_GPU (1U << 2)
/*
 * The exchange admits newcomers in place of ranks that are gone: see <berth/exchange.h>. All ranks
 * set it. It needs @comm, and a window that berth allocates. The shape may then have more sessions
 * than there are attention ranks. The spare ones have the numbers after the last rank's, and count
 * as dropped until newcomers take them.
 */
#define BERTH_SCHED_NEWCOMERS (1U << 3)

struct berth_sched_opts {
	uint32_t size;
	uint32_t flags;
	/*
	 * Makes the context's window this rank's part of a berth window, which peers can write.
	 * Each rank of the communicator chooses a mode, and the attention ranks are the sessions,
	 * in rank order. Closing the communicator stops the context. Its calls then give -EBADF,
	 * and it must still be closed.
	 */
	struct berth_comm *comm;
	/* For berth_sched_attach(). With @comm, a dot and the rank are appended. */
	const char *name;
	const char *key; /* as for a region */
	const char *socket_dir;
	/*
	 * The window, if the caller supplies it. It must be aligned to 64 bytes and outlive the
	 * context. With @region it must lie in that region, and by default is the whole region.
	 * Only this process can reach memory that is neither in a region nor exportable device
	 * memory, so with @comm such memory gives -EMEDIUMTYPE. Peers may write the window until
	 * they too have closed, so do not reuse it before then.
	 */
	void *window;
	uint64_t window_bytes;
	struct berth_region *region;
	/*
	 * How long a wait spins before it sleeps. Negative: it never sleeps. Default:
	 * BERTH_SPIN_US.
	 */
	int64_t spin_ns;
	int32_t gpu;
	uint32_t reserved;
};

/*
 * Checks every size, and writes nothing to the window. With a communicator it is
 * a collective, with the rules of <berth/collective.h>; otherwise it waits for no other process.
 * A process's first context on a GPU loads and checks berth's kernels, which may wait for the work
 * on that GPU's streams.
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
 * Waits for the context called @name to be initialised, and attaches to it. A context is visible to
 * the same processes as a named region. Only @key and @socket_dir of @opts are used. The handle
 * cannot run a scheduler or an exchange, or drop a peer, but supports all other calls.
 */
BERTH_API int berth_sched_attach(const char *name, const struct berth_sched_opts *opts,
				 int64_t timeout_ns, struct berth_sched **sched);

/*
 * Closing the creator's handle stops the context first, which ends any call in progress on it. A
 * collective that is ended by a stop or a close is left in the same state as after a timeout.
 * If the context has used a GPU, closing waits for the work on that GPU's streams.
 */
BERTH_API void berth_sched_close(struct berth_sched *sched);

/*
 * Clears the run flag permanently. Peers are told when a call on the creator's handle notices it.
 * On an initialised context it is safe to call from a signal handler.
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
		uint64_t polling_index; /* the micro-batch to poll next */
		uint8_t reserved[88];
		/* The scheduler's results: arrays of int32_t, with @out_num entries. */
		uint64_t layer_ids_buf, layer_ids_buf_size;
		uint64_t session_ids_buf, session_ids_buf_size;
		uint64_t micro_batch_ids_buf, micro_batch_ids_buf_size;
		uint64_t expert_ids_buf, expert_ids_buf_size; /* batch x slots ids in each entry */
		uint32_t out_num;
		uint8_t reserved_out[60];
	} ffn;
	uint8_t reserved[384];
};

/* Gives the live context. It and the scheduler's results are always in host memory. */
BERTH_API int berth_sched_get_context(const struct berth_sched *sched,
				      struct berth_sched_context **context);

/* Writes the live context as name=value pairs, or gives -EMSGSIZE. 1024 bytes are always enough. */
BERTH_API int berth_sched_describe(const struct berth_sched *sched, char *text, size_t capacity);

/*
 * The FFN scheduler. It consumes descriptors into the context's results. The sessions form groups
 * of @group_size, which must divide their number; 0 means one group of all.
 *
 * With one group, it waits for all sessions' flags in micro-batch polling_index, and then advances
 * that index. With several, it waits until any group has a complete micro-batch, and takes one from
 * each such group. A group's micro-batches are taken round-robin, so none starves.
 */
BERTH_API int berth_sched_ffn(struct berth_sched *sched, uint32_t group_size, int64_t timeout_ns);

/*
 * The attention scheduler. It waits for all flags of the micro-batch after micro_batch_id, clears
 * them, and advances micro_batch_id. Every FFN rank must be alive.
 */
BERTH_API int berth_sched_attention(struct berth_sched *sched, int64_t timeout_ns);

/*
 * Wakes the scheduler after you have set flags. With a communicator, change BERTH_SCHED_SIGNAL of
 * its window instead. A sleeping scheduler that is not woken polls every 25 ms.
 *
 * Set a flag with one atomic store. A put is not atomic, so if flags arrive by puts, wait for the
 * signal that follows them before you call the scheduler.
 */
BERTH_API int berth_sched_notify(struct berth_sched *sched);
#define BERTH_SCHED_SIGNAL 0

/*
 * Makes an FFN context stop waiting for attention rank @rank. BERTH_ANY_PEER drops every rank that
 * has made a call fail. When none is left, the context's waits give -ENOTCONN. Without a
 * communicator, @rank is the session.
 */
BERTH_API int berth_sched_drop(struct berth_sched *sched, int rank);

/* @flags */
#define BERTH_SCHED_IS_DEVICE (1U << 0) /* the window is in a GPU's memory */
#define BERTH_SCHED_IS_PRIVATE (1U << 1) /* no other process can reach the window */

struct berth_sched_info {
	uint32_t size;
	uint32_t flags;
	void *data; /* the window; NULL if this process has no mapping of it from berth */
	/*
	 * Set only for the creator, with a communicator. berth uses all of its signals except
	 * BERTH_SCHED_SIGNAL.
	 */
	struct berth_window *window;
	const char *fallbacks; /* a line for each fallback, with its reason; or "" */
	int32_t rank; /* -1 without a communicator */
	int32_t pid; /* of the creator, in its own PID namespace */
	/*
	 * The communicator of @window. Once a newcomer is admitted, a call on the exchange replaces
	 * this, @window and @data with new ones that the context owns.
	 */
	struct berth_comm *comm;
};

BERTH_API int berth_sched_get_info(const struct berth_sched *sched, struct berth_sched_info *info);

/* @flags */
#define BERTH_SCHED_PEER_IS_AWAITED (1U << 0)
#define BERTH_SCHED_PEER_IS_GONE (1U << 1) /* as far as the context's calls have found */
#define BERTH_SCHED_PEER_IS_DROPPED (1U << 2)

/*
 * Waiting time is charged to every peer whose part is missing, for as long as it is missing. The
 * time that a group waits for one of its sessions is charged too, even while other groups are
 * served.
 */
struct berth_sched_peer_info {
	uint32_t size;
	uint32_t flags;
	uint64_t rounds; /* micro-batches taken from it */
	uint64_t bad_ids; /* invalid expert ids from it, whose rows were left out */
	int64_t waited_ns; /* the total */
	int64_t longest_ns;
	int64_t waiting_ns; /* the wait in progress, which the two above include */
	int32_t rank; /* -1 without a communicator */
	uint32_t reserved;
};

/*
 * Describes peer number @index, or gives -ENOENT past the last one. An FFN context's peers are its
 * sessions, and a session's peers are the FFN ranks.
 */
BERTH_API int berth_sched_peer(const struct berth_sched *sched, int index,
			       struct berth_sched_peer_info *peer);

#ifdef __cplusplus
}
#endif

#endif
