/* SPDX-License-Identifier: MIT */
/*
 * Thread pools: launches of tasks that run at once, and parallel loops.
 *
 * A NULL pool is the default one, which is made on first use and never closed. All calls but
 * the closing ones are thread-safe, and threads that use the same pool are served one at a
 * time, in order of arrival. A call made from a task of any pool runs inline. A forked child
 * may use its parent's pools, which start new workers there, but it may only close its
 * parent's tickets. A child forked by a task must not return from it, nor use its struct
 * berth_task.
 */
#ifndef BERTH_POOL_H
#define BERTH_POOL_H

#include <berth/policy.h>

#ifdef __cplusplus
extern "C" {
#endif

struct berth_pool;
struct berth_ticket;

/*
 * Where workers run. It only ever narrows the CPUs that the calling thread is allowed. If
 * OpenMP has bound that thread, the pool starts from the process's CPUs instead. Within a
 * parallel region, only the default pool does.
 */
enum berth_affinity {
	BERTH_AFFINITY_NONE = 0,
	BERTH_AFFINITY_BIG = 1, /* all cores except those with the lowest maximum frequency */
	BERTH_AFFINITY_LITTLE = 2,
	BERTH_AFFINITY_CPUS = 3,
	BERTH_AFFINITY_NODE = 4,
	BERTH_AFFINITY_POLICY = 5, /* its CPUs, and its memory binding */
};

/* Any fallback is an error. The workers start at once, so that fallbacks are detected. */
#define BERTH_POOL_STRICT (1U << 0)
/* Each worker is pinned to one of the pool's CPUs, on its own core if there are enough cores. */
#define BERTH_POOL_PIN (1U << 1)
/* Worker 0 is a thread of the pool, and the caller only waits. */
#define BERTH_POOL_NO_CALLER (1U << 2)
/* @spin_ns is set. */
#define BERTH_POOL_SPIN (1U << 3)

struct berth_pool_opts {
	uint32_t size;
	uint32_t flags;
	/*
	 * Includes the caller. Default BERTH_THREADS, or the pool's cores within the cgroup's
	 * quota.
	 */
	int32_t threads;
	uint32_t affinity; /* enum berth_affinity */
	const struct berth_set *cpus; /* for BERTH_AFFINITY_CPUS */
	/* for BERTH_AFFINITY_POLICY; keep it open while in use */
	const struct berth_policy *policy;
	/* How long a wait spins; negative never sleeps; default BERTH_SPIN_US. */
	int64_t spin_ns;
	int32_t node; /* for BERTH_AFFINITY_NODE */
	uint32_t reserved;
};

/* Workers start when they are first needed. The caller's affinity is never changed. */
BERTH_API int berth_pool_create(const struct berth_pool_opts *opts, struct berth_pool **pool);

/* Close the pool's tickets first. Do not call it from one of the pool's tasks. */
BERTH_API void berth_pool_close(struct berth_pool *pool);

/*
 * Each waits for earlier launches, stops the workers, and configures the pool again from the
 * calling thread's CPUs, the quota and the settings. The first call takes new options, the
 * second a new number of threads (0 for the default), and the third keeps the options. A
 * failure changes nothing. Called from a task, they give -EDEADLK.
 */
BERTH_API int berth_pool_configure(struct berth_pool *pool, const struct berth_pool_opts *opts);
BERTH_API int berth_pool_resize(struct berth_pool *pool, int threads);
BERTH_API int berth_pool_reset(struct berth_pool *pool);

/*
 * Returns the number of threads including the caller, or a negative errno. The number grows only in
 * one of the three calls above.
 */
BERTH_API int berth_pool_threads(struct berth_pool *pool);

/* @flags */
#define BERTH_POOL_IS_STARTED (1U << 0)
#define BERTH_POOL_IS_PINNED (1U << 1)
/* It has more threads than CPUs or quota, so they yield or sleep rather than spin. */
#define BERTH_POOL_IS_CROWDED (1U << 2)

/* Its pointers are valid until the pool is configured, resized or reset. */
struct berth_pool_info {
	uint32_t size;
	uint32_t flags;
	int32_t threads;
	int32_t node; /* of @cpus, or BERTH_NO_NODE */
	const struct berth_set *cpus;
	const char *fallbacks; /* a line for each; starting the workers may add to them */
};

BERTH_API int berth_pool_get_info(struct berth_pool *pool, struct berth_pool_info *info);

/* The context passed to a task or to the body of a loop. Only the library creates these. */
struct berth_task {
	uint32_t size;
	int32_t index;
	int32_t count;
	/*
	 * The index of the thread that runs it, which is below berth_pool_threads() and is 0
	 * for the caller. A nested call on the same pool keeps the index, and one on another
	 * pool has 0.
	 */
	int32_t worker;
	int32_t node; /* that thread's node when the task began, or BERTH_NO_NODE */
	uint32_t reserved;
};

/*
 * Returns 0, or a negative errno on failure. The error message is then that of its last failed
 * berth call, or the one given to berth_task_fail(). Only a task on the caller's thread may
 * throw a C++ exception, which propagates once the other tasks have ended.
 */
typedef int (*berth_task_fn)(void *arg, const struct berth_task *task);

/* Makes @message this thread's berth_last_error(), and returns @code. */
BERTH_API int berth_task_fail(int code, const char *message);

/*
 * Waits until every task of the launch has called it the same number of times. It gives
 * -ECANCELED if another task has failed. It gives -EDEADLK if another task has ended without
 * reaching the barrier, if the tasks do not all run at once, or if it is called in a loop's
 * body. After -EDEADLK the task counts as failed, whatever it returns.
 */
BERTH_API int berth_task_barrier(const struct berth_task *task);

/* Is called for each failed task, on that task's thread, one call at a time. It must return. */
typedef void (*berth_failure_fn)(void *context, int index, int code, const char *message);

/*
 * Task I, or share I of a loop, runs on worker I. Otherwise workers steal from each other's
 * shares, and a caller that has finished its task runs any task whose worker has not yet begun
 * it.
 */
#define BERTH_WORK_STATIC (1U << 0)

struct berth_work_opts {
	uint32_t size;
	uint32_t flags;
	berth_failure_fn on_failure;
	void *failure_context;
	/*
	 * Queues the work for the pool's own threads and returns, without blocking or
	 * allocating. It gives -EBUSY if the ticket's last result has not been collected.
	 */
	struct berth_ticket *ticket;
};

/*
 * Runs @tasks tasks, or one per thread if it is 0, and waits for them all. Signals do not
 * interrupt the wait. The tasks run concurrently if the pool has enough threads. Otherwise
 * each thread runs several in sequence. A nested launch has one thread.
 *
 * If any fail, it returns the code of the first to do so (-EIO for a positive one), and
 * berth_last_error() has as many of their messages as fit.
 */
BERTH_API int berth_pool_launch(struct berth_pool *pool, int tasks, berth_task_fn fn, void *arg,
				const struct berth_work_opts *opts);

typedef int (*berth_range_fn)(void *arg, const struct berth_task *task, size_t begin, size_t end);

/*
 * Calls @fn on ranges that together cover [0, @count) once. Each range begins at a multiple of
 * @grain, and a @grain of 0 means 1. After a failure, no more ranges are begun.
 */
BERTH_API int berth_pool_for(struct berth_pool *pool, size_t count, size_t grain, berth_range_fn fn,
			     void *arg, const struct berth_work_opts *opts);

/* A tile at the bottom or right edge may be smaller than the rest. */
struct berth_tile {
	size_t row, column;
	size_t rows, columns;
};

typedef int (*berth_tile_fn)(void *arg, const struct berth_task *task,
			     const struct berth_tile *tile);

/*
 * The same for each tile of a matrix, row by row. A tile side of 0 means the matrix's whole
 * side.
 */
BERTH_API int berth_pool_for_tiles(struct berth_pool *pool, size_t rows, size_t columns,
				   size_t tile_rows, size_t tile_columns, berth_tile_fn fn,
				   void *arg, const struct berth_work_opts *opts);

/*
 * A ticket is a handle for asynchronous work on @pool. It holds one submission at a time, and
 * the pool runs submissions in order. Creating a ticket starts the threads, so that a GPU
 * runtime's host callback can submit and wait. Called from a task, it gives -EDEADLK.
 */
BERTH_API int berth_ticket_create(struct berth_pool *pool, struct berth_ticket **ticket);

/* Waits for any submitted work, so do not call it from one of the pool's tasks. */
BERTH_API void berth_ticket_close(struct berth_ticket *ticket);

/*
 * Waits until work has been submitted and has ended, and collects its result. One thread at a
 * time may wait. -ETIMEDOUT and -EINTR do not affect the work. If a task itself returns one of
 * those two codes, it is reported as -EIO. A task of the same pool may poll, but gets -EDEADLK
 * if it waits.
 */
BERTH_API int berth_ticket_wait(struct berth_ticket *ticket, int64_t timeout_ns);

#ifdef __cplusplus
}
#endif

#endif
