// SPDX-License-Identifier: MIT
/* Reaching windows and rows in a GPU's memory, by copies alone. */
#include "internal.h"

/* Our own stream holds nothing but short copies, so a GPU that takes this long has hung. */
#define COPY_TIMEOUT_NS (30 * BERTH_SEC)

int berth_device_use(struct device *device, struct gpu *gpu)
{
	int ret = 0;

	if (device->gpu && device->gpu != gpu)
		return fail(-EINVAL, "the memory is on GPU %d, but the context uses GPU %d",
			    gpu->ordinal, device->gpu->ordinal);
	device->gpu = gpu;
	if (!device->stream)
		ret = gpu_call(gpu, stream_create, &device->stream);
	if (!ret && !device->staging_read)
		ret = gpu_call(gpu, event_create, &device->staging_read);
	return ret;
}

int berth_device_check_host(const void *data, const char *name)
{
	struct gpu_pointer pointer;

	if (!berth_gpu_is_loaded() || berth_gpu_locate(data, &pointer) ||
	    pointer.memory != GPU_MEMORY_DEVICE)
		return 0;
	return fail(-EINVAL, "%s is in the memory of GPU %d, but the flags say the host's", name,
		    pointer.gpu->ordinal);
}

int berth_device_open_window(struct berth_sched *sched)
{
	struct device *device = &sched->device;
	struct gpu_pointer pointer;
	int ret;

	if (!sched->data) {
		ret = berth_gpu_alloc(device->gpu->ordinal, sched->bytes, &device->allocation);
		if (ret)
			return ret;
		sched->data = device->allocation;
	}
	ret = berth_gpu_locate(sched->data, &pointer);
	if (ret)
		return ret;
	if (!pointer.gpu)
		return fail(-EINVAL, "window is host memory, but BERTH_SCHED_GPU is set");
	/* Mapped memory may go on in a further allocation. */
	if (pointer.export == GPU_EXPORT_IPC &&
	    !range_fits(sched->data - pointer.base, sched->bytes, pointer.bytes))
		return fail(-EINVAL, "window_bytes is %zu, but the allocation ends after %zu",
			    sched->bytes, pointer.bytes - (sched->data - pointer.base));
	if (pointer.memory != GPU_MEMORY_DEVICE || pointer.export == GPU_EXPORT_NONE)
		sched->control->flags |= BERTH_SCHED_IS_PRIVATE;
	return berth_device_use(device, pointer.gpu);
}

int berth_device_staging(struct device *device, size_t bytes, char **staging)
{
	void *address;
	int ret = 0;

	if (!device->staging) {
		ret = berth_region_create(NULL, bytes, NULL, &device->staging);
		if (!ret)
			ret = berth_region_gpu_address(device->staging, device->gpu->ordinal,
						       &address);
		if (ret) {
			berth_region_close(device->staging);
			device->staging = NULL;
		}
	}
	*staging = berth_region_data(device->staging);
	return ret;
}

int berth_device_copy(struct device *device, void *to, const void *from, size_t bytes)
{
	return bytes ? gpu_call(device->gpu, copy, to, from, bytes, device->stream) : 0;
}

/* Its callers are past the point where they could be repeated, so it is never cut. */
int berth_device_finish(struct device *device)
{
	int64_t deadline = berth_deadline(COPY_TIMEOUT_NS);
	int ret;

	do
		ret = berth_gpu_await_stream(device->gpu, device->stream,
					     berth_time_left(deadline));
	while (ret == -EINTR);
	return ret == -ETIMEDOUT ? fail(-EIO, "a copy on GPU %d has hung", device->gpu->ordinal)
				 : ret;
}

int berth_info_move(struct berth_sched *sched, size_t offset, size_t bytes, bool to_device)
{
	char *host = sched->info + offset, *window = sched->data + offset;
	int ret = berth_device_copy(&sched->device, to_device ? window : host,
				    to_device ? host : window, bytes);

	return ret ? ret : berth_device_finish(&sched->device);
}

void berth_device_close(struct device *device)
{
	if (device->stream)
		gpu_call(device->gpu, stream_destroy, device->stream);
	if (device->staging_read)
		gpu_call(device->gpu, event_destroy, device->staging_read);
	if (device->allocation)
		berth_gpu_free(device->gpu->ordinal, device->allocation);
}
