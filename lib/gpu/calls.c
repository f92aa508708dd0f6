// SPDX-License-Identifier: MIT
/* The public calls that use a GPU, peer access, and waiting for a stream. */
#include <sched.h>

#include "internal.h"

/*
 * A GPU cannot wake a futex, so a wait polls. By default it does not sleep for as long as a
 * large copy takes. After that it sleeps for a fraction of the time waited so far, which
 * bounds the added latency.
 */
#define AWAKE_NS BERTH_MSEC
#define SLEEP_SHARE 32
#define LONGEST_SLEEP_NS (5 * BERTH_MSEC)

int berth_gpu_check_reach(struct gpu *gpu, struct gpu *peer)
{
	bool can = gpu == peer;
	int ret = can ? 0 : gpu_call(gpu, can_reach, gpu, peer, &can);

	if (!ret && !can)
		return fail(-EOPNOTSUPP, "the driver says that GPU %s cannot reach GPU %s",
			    gpu->id.bus_id, peer->id.bus_id);
	return ret;
}

int berth_gpu_reach(struct gpu *gpu, struct gpu *peer)
{
	/* Check first, so that no context is created on an unreachable peer. */
	int ret = berth_gpu_check_reach(gpu, peer);

	return ret || gpu == peer ? ret : gpu_call(gpu, enable_peer, peer);
}

/*
 * Mapped (VMM) memory may consist of several adjacent allocations. CUDA identifies memory that is
 * not VMM by allowing an IPC handle for it, but HIP does not.
 */
bool berth_gpu_is_allocated(struct gpu_pointer pointer, const char *buffer, size_t bytes)
{
	const struct gpu *gpu = pointer.gpu;

	while ((size_t)(pointer.base + pointer.bytes - buffer) < bytes) {
		if (pointer.export == GPU_EXPORT_IPC && gpu->ops->platform == BERTH_PLATFORM_CUDA)
			return false;
		if (berth_gpu_locate(pointer.base + pointer.bytes, &pointer) ||
		    pointer.memory != GPU_MEMORY_DEVICE || pointer.gpu != gpu)
			return false;
	}
	return true;
}

/* Waits for @event, or for @stream if @event is NULL. */
static int await(struct gpu *gpu, struct gpu_stream *stream, struct gpu_event *event,
		 int64_t timeout_ns)
{
	int64_t start = berth_now_ns(), deadline = berth_deadline(timeout_ns);
	struct waiter waiter;
	int ret = berth_waiter_init(&waiter, NULL);

	while (!ret) {
		/*
		 * Read the clock first, so that a preempted thread polls once more before it
		 * times out.
		 */
		int64_t now = berth_now_ns();

		ret = event ? gpu->ops->event_query(event) : gpu->ops->stream_query(stream);
		if (ret != POLL_AGAIN)
			break;
		ret = now < deadline ? 0 : -ETIMEDOUT;
		if (!ret && now - start < (waiter.adaptive ? AWAKE_NS : waiter.spin_ns)) {
			sched_yield();
		} else if (!ret) {
			int64_t pause_ns = min_size((now - start) / SLEEP_SHARE, LONGEST_SLEEP_NS);

			if (berth_pause(pause_ns, deadline) == -EINTR)
				ret = -EINTR;
		}
	}
	return berth_wait_explain(ret, "work on GPU %s", gpu->id.bus_id);
}

int berth_gpu_await_event(struct gpu *gpu, struct gpu_event *event, int64_t timeout_ns)
{
	struct gpu_entry entry;
	int ret = berth_gpu_enter(gpu, &entry);

	if (ret)
		return ret;
	ret = await(gpu, NULL, event, timeout_ns);
	berth_gpu_leave(gpu, &entry);
	return ret;
}

int berth_gpu_await_stream(struct gpu *gpu, struct gpu_stream *stream, int64_t timeout_ns)
{
	enum gpu_capture capture = GPU_CAPTURE_NONE;
	struct gpu_entry entry;
	int ret = berth_gpu_enter(gpu, &entry);

	if (ret)
		return ret;
	ret = gpu->ops->stream_capture(stream, &capture);
	if (!ret && capture != GPU_CAPTURE_NONE)
		ret = fail(-EBUSY,
			   "a stream cannot be waited for while a graph is being captured from it");
	if (!ret)
		ret = await(gpu, stream, NULL, timeout_ns);
	berth_gpu_leave(gpu, &entry);
	return ret;
}

int berth_gpu_finish_stream(struct gpu *gpu, struct gpu_stream *stream, int64_t timeout_ns)
{
	int64_t deadline = berth_deadline(timeout_ns);
	int ret;

	do
		ret = berth_gpu_await_stream(gpu, stream, berth_time_left(deadline));
	while (ret == -EINTR);
	return ret;
}

int berth_gpu_alloc(int ordinal, size_t bytes, void **memory)
{
	struct gpu *gpu;
	int ret = memory ? berth_gpu_get(ordinal, &gpu) : fail_null();

	if (ret)
		return ret;
	/* CUDA refuses it, and HIP gives NULL. */
	if (!bytes)
		return fail(-EINVAL, "cannot allocate 0 bytes of GPU memory");
	ret = gpu_call(gpu, alloc, bytes, memory);
	if (ret)
		berth_error_set("cannot allocate %zu bytes on GPU %d, which has %llu: %s", bytes,
				ordinal, (unsigned long long)gpu->memory_bytes, berth_last_error());
	return ret;
}

void berth_gpu_warn(int ret, const char *what)
{
	if (ret && ret != -ESHUTDOWN && berth_gpu_is_loaded())
		berth_log(BERTH_LOG_WARNING, "cannot %s: %s", what, berth_last_error());
}

void berth_gpu_free(int ordinal, void *memory)
{
	struct gpu *gpu;

	if (memory)
		berth_gpu_warn(berth_gpu_get(ordinal, &gpu) ?: gpu_call(gpu, free, memory),
			       "free GPU memory");
}

int berth_gpu_enable_peer(int ordinal, int peer_ordinal)
{
	struct gpu *gpu, *peer;
	int ret = berth_gpu_get(ordinal, &gpu);

	if (!ret)
		ret = berth_gpu_get(peer_ordinal, &peer);
	return ret ? ret : berth_gpu_reach(gpu, peer);
}

int berth_gpu_stream_create(int ordinal, void **stream)
{
	struct gpu_stream *made = NULL;
	struct gpu *gpu;
	int ret = stream ? berth_gpu_get(ordinal, &gpu) : fail_null();

	if (!ret)
		ret = gpu_call(gpu, stream_create, &made);
	if (!ret)
		*stream = made;
	return ret;
}

void berth_gpu_stream_close(int ordinal, void *stream)
{
	struct gpu *gpu;

	if (stream)
		berth_gpu_warn(berth_gpu_get(ordinal, &gpu)
				       ?: gpu_call(gpu, stream_destroy, stream),
			       "close a GPU stream");
}

int berth_gpu_copy(int ordinal, void *to, const void *from, size_t bytes, void *stream)
{
	struct gpu *gpu;
	int ret = !bytes || (to && from) ? berth_gpu_get(ordinal, &gpu) : fail_null();

	return ret || !bytes ? ret : gpu_call(gpu, copy, to, from, bytes, stream);
}

int berth_gpu_stream_wait(int ordinal, void *stream, int64_t timeout_ns)
{
	struct gpu *gpu;
	int ret = berth_gpu_get(ordinal, &gpu);

	return ret ? ret : berth_gpu_await_stream(gpu, stream, timeout_ns);
}
