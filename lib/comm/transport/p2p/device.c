// SPDX-License-Identifier: MIT
/* Opening and closing a rank's use of its GPU. */
#include <stdio.h>

#include "fifo.h"

#define STALL_NS (10 * BERTH_SEC)
#define GRACE_NS (5 * BERTH_MSEC)
/* How long to wait for released streams. They finish at once, unless other work holds them up. */
#define RELEASE_NS (200 * BERTH_MSEC)

int berth_device_open(struct job *job, int ordinal)
{
	struct rank_device *device;
	struct gpu *gpu;
	int ret = berth_gpu_get(ordinal, &gpu);

	if (ret)
		return ret;
	if (!(gpu->features & GPU_HAS_VALUES32))
		return fail(-EOPNOTSUPP, "the streams of GPU %d (%s) cannot wait on memory",
			    ordinal, gpu->name);
	device = calloc(1, sizeof(*device) + job->ranks * sizeof(*device->fifos));
	if (!device)
		return fail_no_memory();
	job->device = device;
	device->job = job;
	device->gpu = gpu;
	device->node = BERTH_NO_NODE;
	device->stall_ns = STALL_NS;
	device->grace_ns = GRACE_NS;
	berth_put_queue_init(&device->puts);

	/*
	 * Loading the kernels waits for all of the GPU's streams, so it is done at the process's
	 * first join, when berth blocks none of them. A failure is reported once the peers are
	 * known.
	 */
	berth_gpu_load_kernels(gpu);
	ret = gpu_call(gpu, stream_create, &device->stream);
	ret = ret ?: gpu_call(gpu, stream_create, &device->send_stream);
	ret = ret ?: gpu_call(gpu, stream_create, &device->collective_stream);
	return ret ?: berth_selfcheck_waits(device);
}

void berth_device_fail(struct rank_device *device, int error)
{
	if (device->fatal)
		return;
	device->fatal = error;
	snprintf(device->fatal_text, sizeof(device->fatal_text), "%s", berth_last_error());
}

int berth_device_check_buffer(const struct rank_device *device, const void *buffer, size_t bytes)
{
	struct gpu_pointer pointer;
	int ret = berth_gpu_locate(buffer, &pointer);

	if (ret || pointer.memory == GPU_MEMORY_MANAGED)
		return ret;
	if (pointer.memory != GPU_MEMORY_DEVICE || pointer.gpu != device->gpu)
		return fail(-EINVAL, "%p is not memory of GPU %d, with which this rank joined",
			    buffer, device->gpu->ordinal);
	if (!berth_gpu_is_allocated(pointer, buffer, bytes))
		return fail(-EINVAL, "%zu bytes at %p pass the end of their allocation", bytes,
			    buffer);
	return 0;
}

static void close_stream(struct gpu *gpu, struct gpu_stream *stream, int64_t deadline)
{
	if (!stream)
		return;
	if (berth_gpu_finish_stream(gpu, stream, berth_time_left(deadline)) == -ETIMEDOUT)
		berth_blocks_hold_for_stream(gpu, stream);
	else
		berth_gpu_warn(gpu_call(gpu, stream_destroy, stream), "destroy a stream");
}

static void release_memory(struct rank_device *device)
{
	int64_t deadline = berth_deadline(RELEASE_NS);

	berth_put_queue_close(device);
	close_stream(device->gpu, device->stream, deadline);
	close_stream(device->gpu, device->send_stream, deadline);
	close_stream(device->gpu, device->collective_stream, deadline);
	for (int rank = 0; rank < device->job->ranks; rank++) {
		struct fifo *fifo = device->fifos[rank];

		if (!fifo)
			continue;
		berth_block_retire(fifo->gpu_info);
		berth_block_retire(fifo->in_block);
		berth_block_retire(fifo->out_block);
		for (int i = 0; i < CHUNK_SIZES; i++)
			berth_block_retire(fifo->large_slots[i]);
		berth_peer_pool_close(&fifo->peer_pool);
	}
	berth_block_retire(device->host_area);
	berth_block_retire(device->device_area);
	berth_receive_pool_close(&device->receive_pool);
	berth_staging_close(device);
	berth_blocks_sweep(RELEASE_NS);
}

void berth_device_destroy(struct rank_device *device, bool inherited)
{
	char error_text[sizeof(device->fatal_text)];

	if (!device)
		return;
	/*
	 * The driver does not work in a forked child, and the fork may have caught the stream
	 * thread in the middle of an update.
	 */
	if (!inherited) {
		/* Keep the error message, which may say why the join failed. */
		snprintf(error_text, sizeof(error_text), "%s", berth_last_error());
		release_memory(device);
		berth_error_set("%s", error_text);
	}
	for (int rank = 0; rank < device->job->ranks; rank++)
		free(device->fifos[rank]);
	device->job->device = NULL;
	free(device);
}
