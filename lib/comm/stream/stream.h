/* SPDX-License-Identifier: MIT */
/*
 * Operations on GPU streams, called ops here.
 *
 * The call queues all of an op's steps on the caller's stream. Each step follows a wait on the op's
 * semaphore, which is a counter in host memory. The stream thread does the host's part of the work
 * and raises that counter. Since only the host raises semaphores, it can release any stream without
 * faking a window's signal.
 *
 * Once a wait is queued, the driver may run nothing else of the process until that wait has ended.
 * Later work may be behind it in the same hardware queue, and any driver call may block behind a
 * module load that waits for it. So no wait depends on work that is queued after it in its process,
 * and no thread calls the driver while it holds the worker's lock.
 *
 * An op with a request does not block the caller's stream. The submit thread queues each of its
 * steps on the rank's own stream when it is allowed to run. If a peer depends on those steps, they
 * are instead all queued, with their waits, before the process queues any other wait.
 *
 * The calls here need the worker's lock, unless they say otherwise.
 */
#ifndef BERTH_COMM_STREAM_H
#define BERTH_COMM_STREAM_H

#include "../coll/coll.h"
#include "../transport/p2p/device.h"

/* A driver's queue has room for about 1,000 entries, and a call blocks while it is full. */
#define MAX_ENTRIES 960

struct op;

struct op_type {
	/* Queues the copies of one step, with the GPU entered and without the lock. May be NULL. */
	int (*queue)(struct op *op, uint32_t step, struct gpu_stream *stream);
	/* Does the host's part of the work. It never waits, and returns a poll result. */
	int (*advance)(struct op *op);
	/* Runs when the op has ended, before its stream is released. May be NULL. */
	void (*end)(struct op *op, int result);
	/*
	 * The copies of a failed op still run when its stream is released, and may harm the ops of
	 * other communicators. If this is set, it runs after a failure until it returns true, and
	 * calls berth_op_release() when that is safe. With @at_once it must finish. It must not use
	 * the communicator, which may be closed.
	 */
	bool (*clean_up)(struct op *op, bool at_once);
	/* Runs before the op is freed. Unless @is_past, a stream may still use its memory. */
	void (*destroy)(struct op *op, bool is_past);
	/* A peer waits for its steps. */
	bool serves_peers;
	/* Unless it has a request, it may need the worker's bounce buffer. */
	bool uses_bounce;
	/* It uses the FIFOs' slots for collectives, so only one such op runs at a time. */
	bool uses_collective_slots;
};

struct copy {
	void *to;
	const void *from;
	size_t bytes;
};

/* The first member of each type's own struct. */
struct op {
	const struct op_type *type;
	struct streams *streams;
	struct rank_device *device;
	struct berth_comm *comm; /* NULL once the communicator is closed, which ends the op */
	struct semaphore *semaphore;
	struct staging staging;
	struct berth_window *window; /* NULL unless the op acts on a window */
	struct berth_request *request; /* NULL if the op blocks the caller's stream */

	/*
	 * The stream makes this copy, reports that it has reached the op, and then runs the steps.
	 */
	struct copy first_copy;
	uint32_t steps;
	uint32_t entries; /* that it may take in the driver's queue; 0 if it is not counted */
	uint32_t allowed; /* steps that may run */
	uint32_t queued; /* steps that are on a stream, or that a thread is putting there */
	bool has_waits; /* all of its steps are queued, and wait for the semaphore */
	bool is_due; /* the submit thread is to queue the next step */
	bool sees_puts; /* as in struct op_spec */
	bool delivers_puts; /* its last step ends with a delivery */
	uint64_t puts_due; /* for berth_put_queue_catch_up() */
	bool captured, queuing, ended, needs_clean_up;
	int64_t clean_up_by; /* or 0 if the clean-up has not waited for a peer yet */
	TAILQ_ENTRY(op) in_streams;
};

/* A worker's operations on streams. */
struct streams {
	struct worker *worker;
	struct rank_device *device;
	pthread_t thread;
	bool serving, halted;
	TAILQ_HEAD(, op) ops;
	int queued; /* the number of ops that are not captured in a graph */
	uint32_t entries; /* the sum over the ops */
	uint64_t direct_ops; /* how many have begun */
	int64_t spin_ns;
	int64_t watched_at, checked_at;

	/* For long messages that go through host memory. One op has it at a time. */
	struct staging bounce;
	size_t bounce_bytes; /* of the largest that there is */

	pthread_t submit_thread;
	bool is_submitting; /* that thread runs */
	uint32_t submit_bell; /* a futex word, which changes when that thread has work */
	bool must_check_health;
	/* Held while the steps of requests, and some others, are queued. Take it first. */
	pthread_mutex_t submit_lock;
	int unqueued; /* the ops that serve peers and may have steps that are not queued */
	int visitors; /* threads that are queueing those steps; under the lock of the list below */
	LIST_ENTRY(streams) in_process;
};

/* A call's options, once they are checked. */
struct op_options {
	uint32_t flags;
	int tag;
	struct gpu_stream *stream;
	bool captured;
};

/* thread.c. Hold no lock for the first two. */

int berth_streams_start(struct worker *worker);
/* Releases all streams, and ends the threads. Accepts NULL. */
void berth_streams_halt(struct streams *streams);
int berth_streams_synchronize(struct berth_comm *comm, int64_t timeout_ns);

/* The operations. With a @request, they do not block the stream. */

int berth_stream_send(struct berth_comm *comm, int peer, const void *buffer, size_t bytes,
		      const struct op_options *options, int64_t timeout_ns,
		      struct berth_request **request);
int berth_stream_recv(struct berth_comm *comm, int peer, void *buffer, size_t capacity,
		      const struct op_options *options, int64_t timeout_ns,
		      struct berth_request **request);
int berth_stream_collective(struct berth_comm *comm, const struct call *call,
			    const struct op_options *options, int64_t timeout_ns,
			    struct berth_request **request);
int berth_stream_put(struct berth_window *window, int peer, const struct put *put,
		     const struct op_options *options, int64_t timeout_ns);
int berth_stream_wait_signal(const struct signal_wait *wait, const struct op_options *options,
			     int64_t timeout_ns);

/* op.c */

struct op_spec {
	const struct op_type *type;
	size_t size; /* of the type's own struct */
	size_t staging_bytes;
	bool captured;
	bool has_request;
	bool sees_puts; /* puts to this rank's GPU must be visible after it */
};

/* Waits for room, and makes a zeroed op. Returns NULL, with the error in *@ret, on failure. */
void *berth_op_create(struct berth_comm *comm, struct op_spec spec, int64_t timeout_ns, int *ret);
/* Waits again, for an op without a request that turns out to have more entries than most. */
int berth_op_await_room(struct op *op, int64_t timeout_ns);
/* Frees an op that was never launched. */
void berth_op_discard(struct op *op);
/*
 * Queues @op on @stream and takes ownership of it. The lock is released meanwhile. @request is NULL
 * unless the op has a request.
 */
int berth_op_launch(struct op *op, struct gpu_stream *stream, struct berth_request **request);

/* After a replay has failed, its stream may still report the steps that it runs. */
static inline bool op_has_arrived(const struct op *op)
{
	uint32_t reached = load_acquire(&op->semaphore->reached);

	return op->captured ? reached == 1 || op->allowed : reached;
}

/* Allows the op to run its first @allowed steps. Returns how many it has finished. */
uint32_t berth_op_run(struct op *op, uint32_t allowed);

/*
 * For a collective, once its peers' puts have all been sent. Returns whether its last step
 * may run, and that must then be allowed at once.
 */
static inline bool op_has_puts(struct op *op)
{
	return !op->sees_puts || berth_put_queue_catch_up(op->device, &op->puts_due,
							  op->delivers_puts ? op->semaphore : NULL);
}

/* Queues the steps of @op from @first on, with their waits. Hold no lock, and enter the GPU. */
int berth_op_queue_steps(struct op *op, uint32_t first, struct gpu_stream *stream);
/* Queues a step without its wait, in the same way. */
int berth_op_queue_step(struct op *op, uint32_t step, struct gpu_stream *stream);

/* Lets the op's stream run all of its remaining steps. */
static inline void berth_op_release(struct op *op)
{
	store_release(&op->semaphore->value, ALL_STEPS);
}

/* For a clean-up that waits for a peer: whether the peer has had long enough to answer. */
bool berth_op_peer_is_late(struct op *op);
/* Advances the op, and ends and frees it when possible. Returns whether it made progress. */
bool berth_op_advance(struct op *op);
/* Ends the ops on @window with -ECANCELED. If @window is NULL, ends all the ops of @comm. */
void berth_ops_cancel(struct berth_comm *comm, const struct berth_window *window, const char *why);

/* Ends all ops, once the stream thread has stopped. */
void berth_ops_halt(struct streams *streams);

/* submit.c. Hold no lock for the first three. */

int berth_submit_start(struct streams *streams);
void berth_submit_stop(struct streams *streams);
/* Queues, with their waits, the steps of the process's requests on @gpu that serve peers. */
void berth_submit_requests(const struct gpu *gpu);
void berth_submit_wake(struct streams *streams);

/* Whether berth_submit_requests() would queue the op's steps. */
static inline bool op_is_unqueued(const struct op *op)
{
	return op->type->serves_peers && !op->has_waits && !op->ended;
}

#endif
