/* SPDX-License-Identifier: MIT */
/*
 * Puts from host memory that this rank's GPU must copy: those of peers that cannot write its device
 * memory directly, and its own. They wait in registered host memory.
 *
 * A copy that is queued after a stream's wait may not run until that wait has ended. So each wait
 * after which puts must be visible is followed by a *delivery*: a copy kernel whose list is still
 * empty. Whichever delivery a stream reaches first gets all the puts that are pending. For when no
 * stream is waiting, a thread queues deliveries on the rank's own stream.
 *
 * Another thread's wait may get between the entries of such a delivery in a shared hardware
 * queue. If that wait needs the puts, they are taken back from the delivery.
 *
 * Nothing is delivered while a stream waits in a shared hardware queue, and that wait may end only
 * after any number of puts. So the queue grows when it stays full.
 *
 * The queue has its own lock, because puts from the network arrive without the job's.
 */
#ifndef BERTH_COMM_PUT_QUEUE_H
#define BERTH_COMM_PUT_QUEUE_H

#include "memory.h"

#define MAX_PUT_PIECE_BYTES (128 * KIB)
/* Each is at least twice as large as the one before. */
#define MAX_PUT_BUFFERS 32

struct put_queue {
	pthread_mutex_t lock;
	pthread_cond_t changed;
	pthread_t thread;
	bool is_closing;
	int error; /* of the thread's driver calls, or of a delivery that is stuck */
	char error_text[256];

	/* Rings of pieces, each a struct gpu_copy and its data. New pieces go to the last ring. */
	struct block *buffers[MAX_PUT_BUFFERS];
	int buffer_count;
	size_t part_bytes; /* the sum of the rank's device parts that some peer cannot write */
	bool may_grow; /* it has not been asked to since the queue became full */
	bool must_grow; /* the thread is to add a ring */
	/* Positions, which go on counting from one ring to the next. */
	uint64_t buffer_start, added, claimed, delivered;
	struct gpu_copy *first, *last; /* of the pieces that no delivery has claimed */
	int64_t full_since; /* or 0 */

	struct semaphore *claimer; /* of the delivery that is running; or NULL */
	struct gpu_copy *first_claimed, *last_claimed;
	int64_t claimed_at, revoked_at; /* the second is 0 unless its list has been emptied again */
	/* The delivery that the thread has queued, or is still queueing. */
	struct semaphore *own;
	bool is_queuing;
	bool is_interleaved; /* an op's wait was queued at the same time */
	int64_t own_arrived_at;
};

/* Whether a put is pending, or the thread's delivery has yet to finish. */
static inline bool put_queue_is_busy(const struct put_queue *queue)
{
	return load_acquire(&queue->added) != load_acquire(&queue->delivered) ||
	       load_acquire(&queue->own);
}

void berth_put_queue_init(struct put_queue *queue);
/* Makes the queue usable, unless it is already. It calls the driver, so hold no lock. */
int berth_put_queue_open(struct rank_device *device);
/*
 * Prepares the open queue for puts that fill a part of @bytes, since the driver may be blocked by
 * the time that they arrive. Hold no lock for the first.
 */
void berth_put_queue_add_part(struct rank_device *device, size_t bytes);
void berth_put_queue_remove_part(struct put_queue *queue, size_t bytes);
void berth_put_queue_close(struct rank_device *device);

/*
 * Adds a piece of up to MAX_PUT_PIECE_BYTES, and returns a poll result. It gives -EDEADLK if the
 * queue has been full for too long, and could not grow.
 */
int berth_put_queue_add(struct rank_device *device, char *target, const char *data, size_t bytes);
/* Adds any number of bytes, and waits for room. */
int berth_put_queue_write(struct rank_device *device, char *target, const char *data, size_t bytes);
/* Drops the pending pieces whose targets are in the range. */
void berth_put_queue_drop(struct put_queue *queue, const char *start, size_t bytes);
/* Starts and ends deliveries. Returns a poll result that is never 0, or the thread's error. */
int berth_put_queue_advance(struct rank_device *device);

/* Queues a delivery, with the GPU entered. It must follow a wait on @semaphore. */
int berth_put_queue_deliver(struct rank_device *device, const struct semaphore *semaphore,
			    struct gpu_stream *stream);
/*
 * Returns whether the puts that were pending at the first call have reached the GPU. *@due must be
 * 0 for that call. It also returns true if it has given them to the delivery of @semaphore, which
 * may be NULL. The caller must then raise that semaphore.
 */
bool berth_put_queue_catch_up(struct rank_device *device, uint64_t *due,
			      struct semaphore *semaphore);
/* Waits until the delivery of @semaphore, which has been raised, no longer holds any puts. */
void berth_put_queue_forget(struct rank_device *device, const struct semaphore *semaphore);
/* Runs @poll_once while no put is pending and none can be added, or else returns POLL_AGAIN. */
int berth_put_queue_poll_if_idle(struct rank_device *device, poll_fn poll_once, void *arg);
/* Returns -EDEADLK, with an error message that says why puts may be stuck. */
int berth_put_queue_explain_stall(const struct rank_device *device);

#endif
