/* SPDX-License-Identifier: MIT */
/*
 * Windows: memory of which each rank owns a part that its peers can write. They use 64-bit signals
 * to say that they have written it.
 *
 * A window follows its communicator's rules for threads, streams and fork(). Each part is host
 * memory or device memory, as its rank chooses, and either kind of buffer can be put in either kind
 * of part. Signals are always in host memory.
 *
 * With CUDA, puts, signals and waits on a stream can be captured in a graph. Each replay repeats
 * them with the same values, so add to a signal and wait for it with BERTH_OP_CONSUME. A blocking
 * all-reduce, all-gather or reduce-scatter can be captured too, if all parts are device memory with
 * P2P and its input lies in this rank's part, as must an all-reduce's output. All ranks then replay
 * it, with the same offsets and in the same order. Do not launch a graph once its window is closed.
 */
#ifndef BERTH_WINDOW_H
#define BERTH_WINDOW_H

#include <berth/comm.h>

#ifdef __cplusplus
extern "C" {
#endif

struct berth_region;
struct berth_window;

/* Fail, on every rank, if this rank's part cannot be pinned or bound to its node. */
#define BERTH_WINDOW_STRICT (1U << 0)
/* berth allocates this rank's part on its GPU. */
#define BERTH_WINDOW_DEVICE_MEMORY (1U << 1)
/*
 * Closing the communicator does not close the window. Until berth_window_close(), the parts that
 * berth allocated in host memory stay mapped and keep their contents, and other calls give -EBADF.
 * A forked child keeps the mapping too, but not its contents once all ranks have closed the window.
 * The flag is for languages that free memory by garbage collection.
 */
#define BERTH_WINDOW_OUTLIVES_COMM (1U << 2)

struct berth_window_opts {
	uint32_t size;
	uint32_t flags;
	uint32_t signals; /* on each rank, and the same on all; default 64, at most 65536 */
	uint32_t reserved;
	/*
	 * The caller's own memory for this rank's part. With @region it lies in that region, by
	 * default at its start. Otherwise it lies in an allocation on the rank's GPU. Peers map the
	 * whole region or allocation. So free device memory only after all ranks have closed the
	 * window and then passed a berth_barrier() on the host.
	 */
	void *memory;
	struct berth_region *region;
};

/*
 * A collective, with the rules of <berth/collective.h>. Each rank chooses the
 * size of its own part, which may be 0. Signals start at zero, as do the parts that
 * berth allocates; those are aligned to a page, or on a GPU to 256 bytes. If one
 * rank lacks the memory, all fail.
 *
 * Memory that the caller supplies is left as it is, and must outlive the window. If
 * it is neither in a region nor device memory of a kind that can be exported, all
 * ranks get -EMEDIUMTYPE.
 */
BERTH_API int berth_window_create(struct berth_comm *comm, size_t bytes,
				  const struct berth_window_opts *opts, int64_t timeout_ns,
				  struct berth_window **window);

/*
 * Not a collective. The memory is freed when the last rank has closed it. A collective that timed
 * out with buffers here must be finished first. The window's operations that are still on streams,
 * including puts and signals, end with -ECANCELED, and their streams are released. To complete
 * them, call berth_comm_synchronize() first.
 *
 * The driver can unmap device memory that a peer's caller supplied only when this process has no
 * operation running on a stream. The call waits up to 2 s for that. If that is not enough, it logs
 * a warning, and the process's next berth_barrier() on the host waits for up to 10 s more, but
 * for at most half of its timeout. If that too logs a warning, the peer must not free the memory
 * until those operations have ended.
 */
BERTH_API void berth_window_close(struct berth_window *window);

/*
 * Gives a direct pointer to the part of @peer, which may be this rank, and the part's size. @data
 * and @bytes may be NULL. *@data is NULL if there is no direct access; a peer's device memory needs
 * P2P for that. Only the GPU may use a pointer to device memory.
 */
BERTH_API int berth_window_part(const struct berth_window *window, int peer, void **data,
				size_t *bytes);

enum berth_memory_kind {
	BERTH_MEMORY_HOST = 0,
	BERTH_MEMORY_DEVICE = 1,
};

/* Returns the enum berth_memory_kind of the part of @peer, or a negative errno. */
BERTH_API int berth_window_memory(const struct berth_window *window, int peer);

/*
 * Copies @buffer to @offset in the part of @peer. The peer may rely on the data after a later
 * signal from this rank, or a later collective on the window's communicator. If the put is on a
 * stream, that later operation must be on the same stream.
 *
 * Within a host a put never waits, except for one from host memory to a device part. That waits
 * until the peer's GPU has the data or, if there is no direct pointer, until the peer has taken it.
 * If it times out, some of the data may still arrive.
 *
 * A put to another host waits only for room in the network, and if that times out, nothing was
 * sent. It gives -ENOMEM if it can neither wait nor keep a copy. The contents of the target range
 * are then undefined, and no signal arrives.
 */
BERTH_API int berth_window_put(struct berth_window *window, int peer, size_t offset,
			       const void *buffer, size_t bytes, const struct berth_op_opts *opts,
			       int64_t timeout_ns);

enum berth_signal_op {
	BERTH_SIGNAL_SET = 1,
	BERTH_SIGNAL_ADD = 2, /* atomic */
};

/*
 * Puts @bytes, which may be 0, and then changes signal @index of @peer. The signal is also ordered
 * after this thread's earlier writes through direct pointers.
 */
BERTH_API int berth_window_put_signal(struct berth_window *window, int peer, size_t offset,
				      const void *buffer, size_t bytes, uint32_t index,
				      enum berth_signal_op op, uint64_t value,
				      const struct berth_op_opts *opts, int64_t timeout_ns);

/*
 * Waits until this rank's signal @index is at least @value, and stores the signal's value in
 * *@seen. @seen may be NULL, and on a stream it must be NULL. A timeout changes nothing.
 *
 * The wait fails if @peer is gone. With BERTH_ANY_PEER, each peer that is gone makes one wait on
 * this window fail. Once all peers are gone, every such wait fails.
 */
BERTH_API int berth_window_wait(struct berth_window *window, int peer, uint32_t index,
				uint64_t value, uint64_t *seen, const struct berth_op_opts *opts,
				int64_t timeout_ns);

#define BERTH_WINDOW_IS_PINNED (1U << 0)
#define BERTH_WINDOW_IS_NODE_ENFORCED (1U << 1)
#define BERTH_WINDOW_IS_HUGE (1U << 2)

/* Describes this rank's part. */
struct berth_window_info {
	uint32_t size;
	uint32_t flags;
	const char *fallbacks; /* a line for each fallback, with its reason; or "" */
	int32_t node; /* or BERTH_NO_NODE */
	uint32_t signals;
};

BERTH_API int berth_window_get_info(const struct berth_window *window,
				    struct berth_window_info *info);

#ifdef __cplusplus
}
#endif

#endif
