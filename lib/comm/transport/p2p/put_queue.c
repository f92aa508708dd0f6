// SPDX-License-Identifier: MIT
/* The queue of puts that this rank must copy into its GPU, and the thread that serves it. */
#include <stdio.h>

#include "device.h"

#define FIRST_BUFFER_BYTES (32 * MIB)
/* Beyond this size a ring is added only when it is needed, and only for parts that are larger. */
#define LARGE_BUFFER_BYTES (1024 * MIB)
/* The queue grows when it has been full for this long. */
#define GROW_NS (100 * BERTH_MSEC)
/* This limits the number of pieces, and so the time that a delivery takes. */
#define PIECE_ALIGN KIB
#define POLL_PAUSE_NS 50000
/* Queueing a delivery takes microseconds, unless the driver is blocked. */
#define QUEUING_NS BERTH_MSEC
/* How long a stream waits for the thread's delivery before it takes the puts back. */
#define REVOKE_NS (20 * BERTH_MSEC)
/* A kernel that has started takes a few percent of this for each FIRST_BUFFER_BYTES. */
#define DELIVERY_NS BERTH_SEC

void berth_put_queue_init(struct put_queue *queue)
{
	pthread_mutex_init(&queue->lock, NULL);
	pthread_cond_init(&queue->changed, NULL);
}

static const struct gpu_copy *address_of(const struct put_queue *queue,
					 const struct gpu_copy *piece)
{
	struct block *const *buffer = queue->buffers;

	while ((uintptr_t)piece - (uintptr_t)(*buffer)->data >= (*buffer)->bytes)
		buffer++;
	return (struct gpu_copy *)((*buffer)->address + ((char *)piece - (*buffer)->data));
}

static struct gpu_copy *next_piece(const struct put_queue *queue, const struct gpu_copy *piece)
{
	struct block *const *buffer = queue->buffers;

	if (!piece->next)
		return NULL;
	while ((uintptr_t)piece->next - (uintptr_t)(*buffer)->address >= (*buffer)->bytes)
		buffer++;
	return (struct gpu_copy *)((*buffer)->data + ((char *)piece->next - (*buffer)->address));
}

static size_t capacity(const struct put_queue *queue)
{
	return queue->buffer_count ? queue->buffers[queue->buffer_count - 1]->bytes : 0;
}

/* The time within which a kernel that has started has delivered the claimed pieces. */
static int64_t delivery_ns(const struct put_queue *queue)
{
	return DELIVERY_NS *
	       (int64_t)div_round_up(queue->claimed - queue->delivered, FIRST_BUFFER_BYTES);
}

/* Gives the pending pieces to the delivery of @semaphore. */
static void claim(struct put_queue *queue, struct semaphore *semaphore)
{
	if (!queue->first)
		return;
	store_relaxed(&semaphore->delivered, 0);
	semaphore->copy.next = address_of(queue, queue->first);
	queue->claimer = semaphore;
	queue->claimed = queue->added;
	queue->claimed_at = berth_now_ns();
	queue->first_claimed = queue->first;
	queue->last_claimed = queue->last;
	queue->first = queue->last = NULL;
}

/*
 * Only the thread's delivery can do without its puts. Its kernel may have started already, so the
 * pieces stay where they are for now.
 */
static void revoke_if_stuck(struct put_queue *queue)
{
	int64_t now = berth_now_ns();

	if (queue->claimer != queue->own || queue->revoked_at ||
	    now - queue->claimed_at < REVOKE_NS)
		return;
	queue->claimer->copy.next = NULL;
	queue->revoked_at = now;
}

static void return_pieces(struct put_queue *queue)
{
	if (queue->first)
		queue->last_claimed->next = address_of(queue, queue->first);
	else
		queue->last = queue->last_claimed;
	queue->first = queue->first_claimed;
	queue->revoked_at = 0;
}

static bool end_delivery(struct put_queue *queue)
{
	if (!queue->claimer)
		return false;
	if (!load_acquire(&queue->claimer->delivered) &&
	    !(queue->revoked_at && berth_now_ns() - queue->revoked_at > delivery_ns(queue)))
		return false;
	queue->claimer->copy.next = NULL;
	queue->claimer = NULL;
	if (queue->revoked_at) {
		return_pieces(queue);
	} else {
		queue->full_since = 0;
		store_release(&queue->delivered, queue->claimed);
	}
	queue->first_claimed = NULL;
	return true;
}

/*
 * A delivery whose kernel may be behind another wait runs without any puts. That is known once the
 * thread has queued it. But the thread may be blocked in the driver until this semaphore is raised.
 */
static bool start_own_delivery(struct put_queue *queue)
{
	struct semaphore *own = queue->own;

	if (load_relaxed(&own->value) || load_acquire(&own->reached) != 1)
		return false;
	queue->own_arrived_at = queue->own_arrived_at ?: berth_now_ns();
	if ((queue->is_queuing || queue->claimer) &&
	    berth_now_ns() - queue->own_arrived_at < QUEUING_NS)
		return false;
	if (!queue->claimer && !queue->is_interleaved)
		claim(queue, own);
	store_release(&own->value, ALL_STEPS);
	return true;
}

static bool advance(struct rank_device *device)
{
	struct put_queue *queue = &device->puts;
	struct semaphore *own = queue->own;
	bool is_past = own && !queue->is_queuing && semaphore_is_past(own);
	bool ended = end_delivery(queue) || is_past;

	if (is_past) {
		store_release(&queue->own, NULL);
		berth_semaphore_give(own);
	}
	if (ended) {
		if (queue->first)
			pthread_cond_signal(&queue->changed);
		full_barrier();
		doorbell_ring(device->job->endpoint.doorbell, EVENT_SIGNAL);
	}
	return (queue->own && start_own_delivery(queue)) || ended;
}

int berth_put_queue_advance(struct rank_device *device)
{
	struct put_queue *queue = &device->puts;
	int ret;

	if (!put_queue_is_busy(queue))
		return POLL_AGAIN;
	pthread_mutex_lock(&queue->lock);
	ret = advance(device) ? POLL_PROGRESSED : POLL_AGAIN;
	if (queue->error)
		ret = fail(queue->error, "%s", queue->error_text);
	pthread_mutex_unlock(&queue->lock);
	return ret;
}

static int report(struct gpu *gpu, char *word, uint32_t value, struct gpu_stream *stream)
{
	return gpu->ops->write_value(stream, word, value, 4);
}

int berth_put_queue_deliver(struct rank_device *device, const struct semaphore *semaphore,
			    struct gpu_stream *stream)
{
	int ret = berth_gpu_copy_list(device->gpu,
				      (struct gpu_copy *)semaphore_address(semaphore, copy),
				      MAX_PUT_PIECE_BYTES, stream);

	return ret ?: report(device->gpu, semaphore_address(semaphore, delivered), 1, stream);
}

static int queue_kernel(struct rank_device *device, const struct semaphore *own)
{
	struct gpu *gpu = device->gpu;
	int ret = report(gpu, semaphore_address(own, reached), 1, device->stream);

	ret = ret
		      ?: gpu->ops->wait_value(device->stream, semaphore_address(own, value), 1, 4,
					      GPU_WAIT_AT_LEAST);
	return ret ?: berth_put_queue_deliver(device, own, device->stream);
}

static int queue_copies(struct rank_device *device, const struct semaphore *own,
			const struct gpu_copy *piece)
{
	struct gpu *gpu = device->gpu;
	int ret = 0;

	for (; !ret && piece; piece = next_piece(&device->puts, piece)) {
		size_t bytes = load_relaxed(&piece->bytes);

		ret = bytes ? gpu->ops->copy(piece->to, piece->from, bytes, device->stream) : 0;
	}
	return ret ?: report(gpu, semaphore_address(own, delivered), 1, device->stream);
}

/* Without the kernel no other delivery exists, so the copy engine can take the pieces at once. */
static int queue_own_delivery(struct rank_device *device, struct semaphore *own)
{
	struct put_queue *queue = &device->puts;
	const struct gpu_copy *first;
	struct gpu_entry entry;
	int ret;

	pthread_mutex_lock(&queue->lock);
	store_release(&queue->own, own);
	queue->own_arrived_at = 0;
	first = queue->first;
	if (!device->has_kernels)
		claim(queue, own);
	pthread_mutex_unlock(&queue->lock);
	wake_device(device->job, device->job->rank);

	ret = berth_gpu_enter(device->gpu, &entry);
	if (ret)
		return ret;
	ret = device->has_kernels ? queue_kernel(device, own) : queue_copies(device, own, first);
	ret = ret
		      ?: report(device->gpu, semaphore_address(own, reached), ALL_STEPS,
				device->stream);
	berth_gpu_leave(device->gpu, &entry);
	return ret;
}

/* Keeps the first error, with this thread's error message. */
static void set_error(struct put_queue *queue, int error)
{
	if (!error || queue->error)
		return;
	queue->error = error;
	snprintf(queue->error_text, sizeof(queue->error_text), "%s", berth_last_error());
}

static void *serve(void *arg);

/* Makes sure that the last ring has at least @bytes. Hold no lock. */
static int grow(struct rank_device *device, size_t bytes)
{
	struct put_queue *queue = &device->puts;
	struct block *buffer;
	bool is_needed;
	int ret;

	pthread_mutex_lock(&queue->lock);
	is_needed = capacity(queue) < bytes;
	pthread_mutex_unlock(&queue->lock);
	if (!is_needed)
		return 0;
	ret = berth_block_pin(device, round_down_to_power(2 * bytes - 1), &buffer);
	if (ret)
		return ret;
	pthread_mutex_lock(&queue->lock);
	if (!queue->buffer_count)
		ret = berth_thread_start(&queue->thread, "berth-puts", serve, device);
	is_needed = !ret && capacity(queue) < bytes;
	if (is_needed) {
		queue->buffers[queue->buffer_count++] = buffer;
		queue->buffer_start = queue->added;
		queue->full_since = 0;
	}
	pthread_mutex_unlock(&queue->lock);
	if (!is_needed)
		berth_block_retire(buffer);
	return ret;
}

/* Puts still get through the old ring, unless they are stuck behind a wait. */
static void try_to_grow(struct rank_device *device, size_t bytes)
{
	if (grow(device, bytes))
		berth_log(BERTH_LOG_WARNING, "cannot hold %zu bytes of puts to the GPU: %s", bytes,
			  berth_last_error());
}

static void *serve(void *arg)
{
	struct rank_device *device = arg;
	struct put_queue *queue = &device->puts;

	pthread_mutex_lock(&queue->lock);
	while (!queue->is_closing && !queue->error) {
		struct semaphore *own;
		uint64_t waits;
		int ret;

		if (queue->must_grow) {
			size_t bytes = 2 * capacity(queue);

			queue->must_grow = false;
			pthread_mutex_unlock(&queue->lock);
			try_to_grow(device, bytes);
			pthread_mutex_lock(&queue->lock);
			continue;
		}
		if (!queue->first || queue->own || queue->claimer) {
			pthread_cond_wait(&queue->changed, &queue->lock);
			continue;
		}
		queue->is_queuing = true;
		queue->is_interleaved = false;
		pthread_mutex_unlock(&queue->lock);
		waits = load_acquire(&device->gpu->waits_queued);
		ret = berth_semaphore_take(device->gpu, &own) ?: queue_own_delivery(device, own);
		pthread_mutex_lock(&queue->lock);
		queue->is_interleaved = load_acquire(&device->gpu->waits_begun) != waits;
		queue->is_queuing = false;
		set_error(queue, ret);
	}
	pthread_mutex_unlock(&queue->lock);
	return NULL;
}

int berth_put_queue_open(struct rank_device *device)
{
	return grow(device, FIRST_BUFFER_BYTES);
}

/* A piece takes more room than its data. */
static size_t room_for_parts(const struct put_queue *queue)
{
	return queue->part_bytes + queue->part_bytes / 16;
}

void berth_put_queue_add_part(struct rank_device *device, size_t bytes)
{
	struct put_queue *queue = &device->puts;

	pthread_mutex_lock(&queue->lock);
	queue->part_bytes += bytes;
	bytes = min_size(room_for_parts(queue), LARGE_BUFFER_BYTES);
	pthread_mutex_unlock(&queue->lock);
	try_to_grow(device, bytes);
}

void berth_put_queue_remove_part(struct put_queue *queue, size_t bytes)
{
	pthread_mutex_lock(&queue->lock);
	queue->part_bytes -= bytes;
	pthread_mutex_unlock(&queue->lock);
}

void berth_put_queue_close(struct rank_device *device)
{
	struct put_queue *queue = &device->puts;

	pthread_mutex_lock(&queue->lock);
	if (!queue->buffer_count) {
		pthread_mutex_unlock(&queue->lock);
		return;
	}
	queue->is_closing = true;
	pthread_cond_signal(&queue->changed);
	/* The thread may be blocked in the driver until its delivery is released. */
	for (bool is_busy = true; is_busy;) {
		is_busy = queue->is_queuing;
		if (queue->own)
			store_release(&queue->own->value, ALL_STEPS);
		pthread_mutex_unlock(&queue->lock);
		if (is_busy)
			berth_pause(POLL_PAUSE_NS, INT64_MAX);
		pthread_mutex_lock(&queue->lock);
	}
	pthread_mutex_unlock(&queue->lock);
	pthread_join(queue->thread, NULL);
	if (queue->own)
		berth_semaphore_orphan(queue->own);
	for (int i = 0; i < queue->buffer_count; i++)
		berth_block_retire(queue->buffers[i]);
}

int berth_put_queue_explain_stall(const struct rank_device *device)
{
	return fail(
		-EDEADLK,
		"puts to this rank's GPU have been stuck for %lld ms, behind a stream that waits",
		(long long)(device->stall_ns / BERTH_MSEC));
}

/* Asks for a larger ring once each time that the queue is stuck. Returns a poll result. */
static int wait_for_room(struct rank_device *device)
{
	struct put_queue *queue = &device->puts;
	int64_t now = berth_now_ns();

	if (!queue->full_since) {
		queue->full_since = now;
		queue->may_grow =
			capacity(queue) < max_size(room_for_parts(queue), LARGE_BUFFER_BYTES);
	}
	if (queue->may_grow && now - queue->full_since > GROW_NS) {
		queue->may_grow = false;
		queue->must_grow = true;
		pthread_cond_signal(&queue->changed);
	}
	return now - queue->full_since > device->stall_ns ? berth_put_queue_explain_stall(device)
							  : POLL_AGAIN;
}

/* The data is aligned as its target is, which lets the kernel move whole packs. */
static int add(struct rank_device *device, char *target, const char *data, size_t bytes)
{
	struct put_queue *queue = &device->puts;
	size_t lead = sizeof(struct gpu_copy) + (uintptr_t)target % GPU_PACK_BYTES;
	size_t size = align_up(lead + bytes, PIECE_ALIGN);
	const struct block *buffer = queue->buffers[queue->buffer_count - 1];
	uint64_t start = queue->added - queue->buffer_start;
	uint64_t delivered = max_size(queue->delivered, queue->buffer_start) - queue->buffer_start;
	struct gpu_copy *piece;

	if (start % buffer->bytes + size > buffer->bytes)
		start = align_up(start, buffer->bytes);
	if (start + size - delivered > buffer->bytes)
		return wait_for_room(device);
	piece = (struct gpu_copy *)(buffer->data + start % buffer->bytes);
	*piece = (struct gpu_copy){ target, (char *)address_of(queue, piece) + lead, bytes, NULL };
	memcpy((char *)piece + lead, data, bytes);
	store_release(&queue->added, queue->buffer_start + start + size);
	if (queue->last) {
		queue->last->next = address_of(queue, piece);
	} else {
		queue->first = piece;
		pthread_cond_signal(&queue->changed);
		wake_device(device->job, device->job->rank);
	}
	queue->last = piece;
	return 0;
}

int berth_put_queue_add(struct rank_device *device, char *target, const char *data, size_t bytes)
{
	struct put_queue *queue = &device->puts;
	int ret;

	pthread_mutex_lock(&queue->lock);
	advance(device);
	if (queue->error)
		ret = fail(queue->error, "%s", queue->error_text);
	else if (queue->buffer_count)
		ret = add(device, target, data, bytes);
	else
		ret = fail(-EPROTO, "a put has arrived for a window that could not be created");
	pthread_mutex_unlock(&queue->lock);
	return ret;
}

int berth_put_queue_write(struct rank_device *device, char *target, const char *data, size_t bytes)
{
	int ret = 0;

	for (size_t at = 0; !ret && at < bytes; at += MAX_PUT_PIECE_BYTES)
		while ((ret = berth_put_queue_add(device, target + at, data + at,
						  min_size(bytes - at, MAX_PUT_PIECE_BYTES))) > 0)
			berth_pause(POLL_PAUSE_NS, INT64_MAX);
	return ret;
}

static void drop_from(const struct put_queue *queue, struct gpu_copy *piece, const char *start,
		      size_t bytes)
{
	for (; piece; piece = next_piece(queue, piece))
		if ((uintptr_t)piece->to - (uintptr_t)start < bytes)
			store_relaxed(&piece->bytes, 0);
}

void berth_put_queue_drop(struct put_queue *queue, const char *start, size_t bytes)
{
	pthread_mutex_lock(&queue->lock);
	drop_from(queue, queue->first_claimed, start, bytes);
	drop_from(queue, queue->first, start, bytes);
	pthread_mutex_unlock(&queue->lock);
}

/* Without the kernel, a wait cannot take over the copies that are queued behind it. */
static void fail_if_stuck(struct rank_device *device)
{
	struct put_queue *queue = &device->puts;

	if (queue->claimer && berth_now_ns() - queue->claimed_at > device->stall_ns)
		set_error(queue, berth_put_queue_explain_stall(device));
}

bool berth_put_queue_catch_up(struct rank_device *device, uint64_t *due,
			      struct semaphore *semaphore)
{
	struct put_queue *queue = &device->puts;
	bool is_done = true;

	if (put_queue_is_busy(queue)) {
		pthread_mutex_lock(&queue->lock);
		advance(device);
		*due = *due ?: queue->added;
		is_done = queue->delivered >= *due;
		if (!is_done && !device->has_kernels) {
			fail_if_stuck(device);
		} else if (!is_done && semaphore && queue->claimer) {
			revoke_if_stuck(queue);
		} else if (!is_done && semaphore) {
			claim(queue, semaphore);
			is_done = true;
		}
		pthread_mutex_unlock(&queue->lock);
	}
	if (is_done)
		*due = 0;
	return is_done;
}

void berth_put_queue_forget(struct rank_device *device, const struct semaphore *semaphore)
{
	struct put_queue *queue = &device->puts;
	int64_t deadline = 0;
	bool holds_puts = put_queue_is_busy(queue);

	while (holds_puts) {
		pthread_mutex_lock(&queue->lock);
		advance(device);
		holds_puts = queue->claimer == semaphore;
		deadline = deadline ?: berth_deadline(delivery_ns(queue));
		pthread_mutex_unlock(&queue->lock);
		if (holds_puts && berth_pause(POLL_PAUSE_NS, deadline) == -ETIMEDOUT)
			return;
	}
}

int berth_put_queue_poll_if_idle(struct rank_device *device, poll_fn poll_once, void *arg)
{
	struct put_queue *queue = &device->puts;
	int ret = POLL_AGAIN;

	pthread_mutex_lock(&queue->lock);
	advance(device);
	if (queue->error)
		ret = fail(queue->error, "%s", queue->error_text);
	else if (!put_queue_is_busy(queue) && !queue->is_queuing)
		ret = poll_once(arg);
	pthread_mutex_unlock(&queue->lock);
	return ret;
}
