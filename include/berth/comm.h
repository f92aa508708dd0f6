/* SPDX-License-Identifier: MIT */
/*
 * Communicators: ranks that exchange messages, share windows and run collectives. A rank is a
 * thread or a process, and may be in several communicators. The other ranks are its peers.
 *
 * Threads  Any thread may call, and a call that waits does not hold up other threads. Only one
 *          thread at a time may wait for a given request. No other call on a communicator or a
 *          window may be running when it is closed.
 * Groups   A communicator that is made from another is called a group. It shares its parent's
 *          connections, threads and fd, but has its own messages, collectives and windows. The two
 *          can be closed in any order.
 * Peers    An operation that needs a peer that is gone fails. It gives -EPIPE if the peer has
 *          closed the communicator, -ECONNRESET if it has died or exited, and -EHOSTUNREACH if its
 *          host does not answer. Other pairs of ranks are not affected. What the peer had sent can
 *          still be received, except what had not yet crossed the network when it died;
 *          berth_flush() guards against that. berth detects only the death of a process, so a rank
 *          that is a thread must close its communicator before it ends.
 * fork()   The child has none of the shared memory, and is not a rank. It may close the handles,
 *          and its other calls give -EBADF.
 * Streams  A rank that joins with a GPU can order operations on that GPU's streams. Such a call
 *          returns once the operation is queued, and its timeout limits only the wait for room in
 *          that queue. The operation starts when the stream reaches it, and blocks the stream until
 *          it has ended. If it fails, as when a peer dies, the stream still goes on. The contents
 *          of its buffers are then undefined, and berth_comm_synchronize() returns the error.
 *          Operations match in the order of the calls, whether or not they are on a stream. Only
 *          operations on windows can be captured in a graph. Others give -EOPNOTSUPP, and the
 *          capture goes on.
 */
#ifndef BERTH_COMM_H
#define BERTH_COMM_H

#include <berth/core.h>

#ifdef __cplusplus
extern "C" {
#endif

#define BERTH_ANY_PEER (-1)
#define BERTH_ANY_TAG (-1)

struct berth_comm;
struct berth_pool;

/*
 * Any fallback is an error: memory that is not pinned or not bound to its node, deaths that cannot
 * be detected, or P2P that does not work.
 */
#define BERTH_COMM_STRICT (1U << 0)
/* @rank is set. */
#define BERTH_COMM_RANK (1U << 1)
/* @node is set, and memory is bound to it. Otherwise the node of the caller's CPUs is preferred. */
#define BERTH_COMM_NODE (1U << 2)
/* @spin_ns is set. */
#define BERTH_COMM_SPIN (1U << 3)
/* @gpu is set. Without it the rank loads no driver, and cannot use device memory or streams. */
#define BERTH_COMM_GPU (1U << 4)

/* The longest value that berth puts in a store. */
#define BERTH_STORE_VALUE_MAX 1024

/*
 * A key-value store that all ranks of a job can reach, such as PyTorch's. Keys and values are
 * text. Each function is called by the thread that joins, and may return a negative errno.
 */
struct berth_store {
	uint32_t size;
	uint32_t flags;
	/* Sets or replaces a value, and returns 0. */
	int (*set)(void *arg, const char *key, const char *value);
	/*
	 * Copies a value to @value, which has room for BERTH_STORE_VALUE_MAX bytes, and returns its
	 * length. If there is none yet it returns -ENOENT, and berth asks again later.
	 */
	int (*get)(void *arg, const char *key, char *value);
	void *arg;
};

struct berth_comm_opts {
	uint32_t size;
	uint32_t flags;
	const char *job; /* default BERTH_JOB */
	const char *group; /* tells apart several joins of one job */
	const char *key; /* 16 characters or more; default BERTH_JOB_KEY or BERTH_JOB_KEY_FILE */
	const char *socket_dir; /* default BERTH_SOCKET_DIR */
	const char *address; /* HOST[:PORT] of rank 0; "" for this host; default BERTH_ADDRESS */
	int32_t rank; /* default BERTH_RANK */
	int32_t ranks; /* default BERTH_RANKS */
	/* How long a wait spins; negative never sleeps; default BERTH_SPIN_US. */
	int64_t spin_ns;
	int32_t node; /* the NUMA node for this rank's shared memory */
	int32_t gpu; /* this rank's GPU, by the driver's ordinal */
	const struct berth_store *store; /* the ranks meet through it, instead of at @address */
	/*
	 * A pool whose threads help with the long copies and reductions of collectives on one
	 * host. It is used whenever it is idle and has a CPU for each thread. Keep it open until
	 * this communicator and its groups are closed.
	 */
	struct berth_pool *pool;
};

/*
 * Waits until all ranks have joined, in any order. Under "berth run", mpirun, srun or torchrun it
 * needs no options. After a timeout the caller has left, and may try again; the error message lists
 * the missing ranks.
 *
 * It gives -EEXIST if another caller has this rank, -EINVAL if the ranks disagree on their number,
 * -EACCES if a peer has another key or user, and -EPROTONOSUPPORT if a peer's library is
 * incompatible. It gives -ENODEV if a rank that does not use the kernel module finds that the
 * others wait there.
 *
 * A job forms only while all its ranks are waiting at once. So if this thread's last join was ended
 * by a timeout or a signal, neither ends this one during a grace period. That period is 50 ms,
 * doubles with each repetition up to a second, and starts again when another rank arrives. A
 * timeout of 0 has no grace period.
 *
 * Joining at an address needs a key, and gives -ENOKEY without one. Once all ranks have arrived,
 * BERTH_NET_TIMEOUT_MS limits each remaining step, and neither @timeout_ns nor a signal ends the
 * call. The default address is used only if the communicator has as many ranks as the job.
 *
 * With a store, rank 0 listens on a port that the kernel picks, and puts its addresses in the
 * store. No job name or key is needed. If no key is given, rank 0 makes one and puts it there too,
 * so whoever can read the store can join the job.
 *
 * Finally, the ranks of each host that have GPUs make trial copies between those GPUs. After a
 * timeout in that step, the caller has left the job as if it had closed the communicator.
 */
BERTH_API int berth_comm_join(const struct berth_comm_opts *opts, int64_t timeout_ns,
			      struct berth_comm **comm);

#define BERTH_NO_COLOR (-1)

/*
 * Divides @comm into groups. It is a collective, with the rules of <berth/collective.h>. The ranks
 * that give the same @color, which is 0 or more, get a new communicator. They are numbered by @key
 * and then by their rank in @comm. A rank that gives BERTH_NO_COLOR gets NULL. After a timeout,
 * repeat the call before any other collective.
 */
BERTH_API int berth_comm_split(struct berth_comm *comm, int color, int key, int64_t timeout_ns,
			       struct berth_comm **group);

/*
 * Makes a group of the @count ranks of @comm that are listed in @ranks, numbered in that order.
 * Only those ranks call it, all with the same list, so it is not a collective of @comm. After a
 * timeout, repeat the call with the same list. To give up instead, close @comm. The other members
 * then get -EPIPE, either from this call or from their new group.
 *
 * This call and berth_comm_split() send messages over @comm, so a message in place that is reserved
 * or acquired delays them. They either wait for it, or give -EBUSY and continue when they are
 * repeated.
 */
BERTH_API int berth_comm_create_group(struct berth_comm *comm, const int *ranks, int count,
				      int64_t timeout_ns, struct berth_comm **group);

enum berth_launcher {
	BERTH_LAUNCHER_BERTH = 1, /* "berth run", or whatever else sets BERTH_RANK */
	BERTH_LAUNCHER_TORCH = 2, /* torchrun, DeepSpeed, or whatever else sets RANK */
	BERTH_LAUNCHER_OPEN_MPI = 3,
	BERTH_LAUNCHER_MPICH = 4,
	BERTH_LAUNCHER_SLURM = 5,
};

/* @flags: BERTH_RANK or RANK was set by something other than "berth run" or torchrun. */
#define BERTH_LAUNCH_IS_MANUAL (1U << 0)
/* @flags: the process was started from a shell of "srun --pty", and has that shell's numbers. */
#define BERTH_LAUNCH_IS_SHELL (1U << 1)

struct berth_launch_info {
	uint32_t size;
	uint32_t flags;
	uint32_t launcher; /* enum berth_launcher */
	int32_t rank;
	int32_t ranks;
	int32_t local_rank; /* on this host; -1 if the launcher does not say */
};

/*
 * Says which rank this process would be in a join without options, for example to choose a GPU
 * before joining. If launchers are nested, the one that started this process counts. Gives -ENOENT
 * if no launcher did. Like the join, it gives -EINVAL if berth cannot tell which one did.
 */
BERTH_API int berth_launch_get_info(struct berth_launch_info *info);

/*
 * Leaves the communicator, and frees its requests and windows that are still open. Operations that
 * are still on streams, including sends, are cancelled, and their streams go on. Closing the last
 * communicator of a join waits for the network to deliver what was sent. It gives up only if none
 * of that data moves for BERTH_NET_TIMEOUT_MS.
 */
BERTH_API void berth_comm_close(struct berth_comm *comm);

/*
 * Makes all of this rank's current and future waits on @comm end with -ECANCELED, including those
 * on streams. It is safe to call from any thread and from a signal handler.
 */
BERTH_API void berth_comm_stop(struct berth_comm *comm);

/*
 * Waits until the operations that were queued on streams have ended. It does not wait for
 * operations in graphs. It returns the first failure of either kind that has occurred since it last
 * returned one. A timeout changes nothing. Once @comm is stopped, it returns that failure without
 * waiting.
 */
BERTH_API int berth_comm_synchronize(struct berth_comm *comm, int64_t timeout_ns);

/* These return the caller's rank, and the number of ranks. */
BERTH_API int berth_comm_rank(const struct berth_comm *comm);
BERTH_API int berth_comm_ranks(const struct berth_comm *comm);

/*
 * These are for event loops. berth_comm_fd() returns an fd, or a negative errno. Poll the fd for
 * input, but do not read or close it. Call berth_comm_arm() before each poll, and afterwards try
 * your operations with a timeout of 0.
 *
 * Once armed, the fd becomes readable if there is a message to receive, a request has ended, a
 * signal has changed, there is room for a send that timed out, a collective can go on, a peer has
 * gone, or the communicator is stopped. It may also become readable for no reason. An operation on
 * a stream counts only if it has a request. The communicators of one join share the fd, and arming
 * it for one arms it for all.
 */
BERTH_API int berth_comm_fd(struct berth_comm *comm);
BERTH_API int berth_comm_arm(struct berth_comm *comm);

#define BERTH_COMM_IS_PINNED (1U << 0)
#define BERTH_COMM_IS_NODE_ENFORCED (1U << 1)
#define BERTH_COMM_IS_CROWDED (1U << 2) /* more ranks than CPUs or quota: waits do not spin */
#define BERTH_COMM_IS_ADOPTED (1U << 3) /* the module pins it, so it cannot migrate */
#define BERTH_COMM_HAS_STREAM_ERROR (1U << 4) /* berth_comm_synchronize() has one to return */

struct berth_comm_info {
	uint32_t size;
	uint32_t flags;
	uint64_t shared_bytes; /* allocated by the whole job on this host */
	const char *isa; /* of the copy and reduce code: "avx512", "avx2", "neon" or "generic" */
	const char *fallbacks; /* what this rank did not get and why, a line each; or "" */
	int32_t node; /* or BERTH_NO_NODE */
	uint32_t reserved;
};

BERTH_API int berth_comm_get_info(const struct berth_comm *comm, struct berth_comm_info *info);

enum berth_peer_state {
	BERTH_PEER_ALIVE = 0,
	BERTH_PEER_CLOSED = 1,
	BERTH_PEER_DEAD = 2,
	BERTH_PEER_UNREACHABLE = 3,
	BERTH_PEER_LEFT_OUT = 4, /* by a shrink or a grow; see <berth/recovery.h> */
};

struct berth_peer_info {
	uint32_t size;
	uint32_t state; /* enum berth_peer_state */
	const char *transport; /* "shm", "net" or "p2p"; with "p2p", host buffers use shm */
	const char *reason; /* why the pair uses that transport */
	int32_t pid; /* in the peer's own PID namespace */
	int32_t node;
	int32_t host; /* from 0, and the same for ranks that share memory */
	uint32_t reserved;
};

BERTH_API int berth_comm_peer(const struct berth_comm *comm, int peer,
			      struct berth_peer_info *info);

/*
 * The buffers are host memory. That is the default, but without the flag a rank that has a GPU
 * checks whether they are.
 */
#define BERTH_OP_HOST_MEMORY (1U << 0)
/* The buffers are memory of the rank's GPU. It needs BERTH_OP_STREAM. */
#define BERTH_OP_DEVICE_MEMORY (1U << 1)
/* The operation is ordered on @stream. If it has buffers, it needs BERTH_OP_DEVICE_MEMORY. */
#define BERTH_OP_STREAM (1U << 2)
/* A wait for a signal subtracts the value that it waited for, so that a graph can replay it. */
#define BERTH_OP_CONSUME (1U << 3)
/*
 * For berth_recv() on a stream, which cannot report a length. If the message is shorter than the
 * buffer, it is discarded and the operation fails with -EBADMSG.
 */
#define BERTH_OP_EXACT_LENGTH (1U << 4)

/* The options of a single operation. */
struct berth_op_opts {
	uint32_t size;
	uint32_t flags;
	void *stream; /* a CUstream, cudaStream_t or hipStream_t; NULL is the legacy default one */
	int32_t tag; /* of a message: 0 or more, or for a receive BERTH_ANY_TAG */
	uint32_t reserved;
};

#ifdef __cplusplus
}
#endif

#endif
