// SPDX-License-Identifier: MIT
/* Reaching windows and rows in a GPU's memory from the host. */
#include "internal.h"

/* The private stream has only short work, so a GPU that takes this long has hung. */
#define COPY_TIMEOUT_NS (30 * BERTH_SEC)

int berth_copier_use(struct copier *copier, struct gpu *gpu)
{
	int ret = 0;

	if (copier->gpu && copier->gpu != gpu)
		return fail(-EINVAL, "the memory is on GPU %d, but the context uses GPU %d",
			    gpu->ordinal, copier->gpu->ordinal);
	copier->gpu = gpu;
	if (!copier->stream)
		ret = gpu_call(gpu, stream_create, &copier->stream);
	if (!ret && !copier->output_read)
		ret = gpu_call(gpu, event_create, &copier->output_read);
	return ret;
}

int berth_check_on_host(const void *data, const char *name)
{
	struct gpu_pointer pointer;

	if (!berth_gpu_is_loaded() || berth_gpu_locate(data, &pointer) ||
	    pointer.memory != GPU_MEMORY_DEVICE)
		return 0;
	return fail(-EINVAL,
		    "%s is in the memory of GPU %d, but the flags say that it is host memory", name,
		    pointer.gpu->ordinal);
}

int berth_sched_find_window(struct berth_sched *sched)
{
	struct copier *copier = &sched->copier;
	struct gpu_pointer pointer;
	int ret;

	if (!sched->data) {
		ret = berth_gpu_alloc(copier->gpu->ordinal, sched->bytes, &copier->allocation);
		if (ret)
			return ret;
		sched->data = copier->allocation;
	}
	ret = berth_gpu_locate(sched->data, &pointer);
	if (ret)
		return ret;
	if (!pointer.gpu)
		return fail(-EINVAL, "window is host memory, but BERTH_SCHED_GPU is set");
	if (pointer.memory == GPU_MEMORY_DEVICE &&
	    !berth_gpu_is_allocated(pointer, sched->data, sched->bytes))
		return fail(-EINVAL, "window_bytes is %zu, but the allocation ends after %zu",
			    sched->bytes, pointer.bytes - (sched->data - pointer.base));
	if (pointer.memory != GPU_MEMORY_DEVICE || pointer.export == GPU_EXPORT_NONE)
		sched->control->flags |= BERTH_SCHED_IS_PRIVATE;
	return berth_copier_use(copier, pointer.gpu);
}

int berth_copier_staging(struct copier *copier, size_t bytes, char **staging)
{
	void *address;
	int ret = 0;

	if (!copier->staging) {
		ret = berth_region_create(NULL, bytes, NULL, &copier->staging);
		if (!ret)
			ret = berth_region_gpu_address(copier->staging, copier->gpu->ordinal,
						       &address);
		if (ret) {
			berth_region_close(copier->staging);
			copier->staging = NULL;
		}
	}
	*staging = berth_region_data(copier->staging);
	return ret;
}

int berth_copier_copy(struct copier *copier, void *to, const void *from, size_t bytes)
{
	return bytes ? gpu_call(copier->gpu, copy, to, from, bytes, copier->stream) : 0;
}

/* Its callers can no longer be repeated at this point, so it never returns a timeout. */
int berth_copier_finish(struct copier *copier)
{
	int ret = berth_gpu_finish_stream(copier->gpu, copier->stream, COPY_TIMEOUT_NS);

	return ret == -ETIMEDOUT ? fail(-EIO, "work on GPU %d has hung", copier->gpu->ordinal)
				 : ret;
}

int berth_sched_await_gpu(struct berth_sched *sched, struct gpu_event *event,
			  struct gpu_stream *stream, int64_t deadline)
{
	struct gpu *gpu = sched->copier.gpu;
	int ret = gpu ? 0 : berth_gpu_of_stream(stream, &gpu);

	while (!ret) {
		int64_t slice_ns;
		bool last = next_slice(deadline, &slice_ns);

		ret = event ? berth_gpu_await_event(gpu, event, slice_ns)
			    : berth_gpu_await_stream(gpu, stream, slice_ns);
		if (ret != -ETIMEDOUT || last)
			break;
		ret = is_stopped(sched) ? berth_sched_explain_stop(sched) : 0;
	}
	return ret;
}

int berth_info_move(struct berth_sched *sched, size_t offset, size_t bytes, bool to_device)
{
	char *host = sched->info + offset, *window = sched->data + offset;
	int ret = berth_copier_copy(&sched->copier, to_device ? window : host,
				    to_device ? host : window, bytes);

	return ret ? ret : berth_copier_finish(&sched->copier);
}

void berth_copier_close(struct copier *copier)
{
	if (copier->stream)
		gpu_call(copier->gpu, stream_destroy, copier->stream);
	if (copier->output_read)
		gpu_call(copier->gpu, event_destroy, copier->output_read);
	if (copier->allocation)
		berth_gpu_free(copier->gpu->ordinal, copier->allocation);
}
