// SPDX-License-Identifier: MIT
/* The operations, on the CUDA driver API. */
#include <fcntl.h>
#include <unistd.h>

#include "cuda_calls.h"

#define to_driver(pointer) ((CUdeviceptr)(uintptr_t)(pointer))

static void *from_driver(CUdeviceptr address)
{
	return (void *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr) */
}

/* Threads that race each keep a reference to the one primary context, which does no harm. */
static int retain(struct gpu *gpu, CUcontext *context)
{
	int ret;

	*context = load_acquire(&gpu->context);
	if (likely(*context))
		return 0;
	ret = cuda(cuDevicePrimaryCtxRetain, context, gpu->device);
	if (!ret)
		store_release(&gpu->context, *context);
	return ret;
}

static int enter(struct gpu *gpu, struct gpu_entry *entry)
{
	CUcontext context;
	int ret;

	entry->capture_mode = CU_STREAM_CAPTURE_MODE_RELAXED;
	ret = cuda(cuThreadExchangeStreamCaptureMode, &entry->capture_mode);
	if (ret)
		return ret;
	ret = retain(gpu, &context) ?: cuda(cuCtxPushCurrent, context);
	if (ret)
		berth_cuda.cuThreadExchangeStreamCaptureMode(&entry->capture_mode);
	return ret;
}

static void leave(struct gpu *gpu, const struct gpu_entry *entry)
{
	CUstreamCaptureMode mode = entry->capture_mode;
	CUcontext context;

	(void)gpu;
	berth_cuda.cuCtxPopCurrent(&context);
	berth_cuda.cuThreadExchangeStreamCaptureMode(&mode);
}

/*
 * For mapped memory (VMM), the pointer attributes give the range of the whole reservation, so
 * this asks for the allocation's range separately.
 */
static int find_allocation(const void *address, struct gpu_pointer *pointer)
{
	struct gpu_entry entry;
	CUdeviceptr base = 0;
	int ret = enter(pointer->gpu, &entry);

	if (ret)
		return ret;
	ret = cuda(cuMemGetAddressRange, &base, &pointer->bytes, to_driver(address));
	leave(pointer->gpu, &entry);
	pointer->base = from_driver(base);
	return ret;
}

static int locate(const void *address, struct gpu_pointer *pointer)
{
	CUpointer_attribute wanted[] = {
		CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
		CU_POINTER_ATTRIBUTE_IS_MANAGED,
		CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
		CU_POINTER_ATTRIBUTE_BUFFER_ID,
		CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
		CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES,
	};
	/* cuda.h does not give the width of some attributes, so each gets 64 bits. */
	uint64_t type = 0, managed = 0, ordinal = 0, id = 0, ipc = 0, handles = 0;
	void *answers[] = { &type, &managed, &ordinal, &id, &ipc, &handles };
	/* Unlike the call for one attribute, this succeeds on memory that is not the driver's. */
	int ret = cuda(cuPointerGetAttributes, ARRAY_SIZE(wanted), wanted, answers,
		       to_driver(address));

	if (ret || (!managed && type != CU_MEMORYTYPE_DEVICE)) {
		if (type == CU_MEMORYTYPE_HOST)
			pointer->memory = GPU_MEMORY_REGISTERED;
		return ret;
	}
	pointer->memory = managed ? GPU_MEMORY_MANAGED : GPU_MEMORY_DEVICE;
	ret = berth_gpu_get((int)ordinal, &pointer->gpu);
	if (ret || managed)
		return ret;
	pointer->buffer_id = id;
	if (ipc)
		pointer->export = GPU_EXPORT_IPC;
	else if (handles & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
		pointer->export = GPU_EXPORT_FD;
	else if (handles & CUDA_HANDLE_TYPE_FABRIC)
		pointer->export = GPU_EXPORT_FABRIC;
	return find_allocation(address, pointer);
}

static int stream_ordinal(struct gpu_stream *stream, int *ordinal)
{
	CUcontext context = NULL;
	CUdevice device = 0;
	struct gpu *gpu;
	int ret = (uintptr_t)stream <= LAST_DEFAULT_STREAM ? cuda(cuCtxGetCurrent, &context)
							   : cuda(cuStreamGetCtx, stream, &context);

	*ordinal = 0;
	if (ret || !context)
		return ret;
	ret = cuda(cuCtxPushCurrent, context);
	if (ret)
		return ret;
	ret = cuda(cuCtxGetDevice, &device);
	berth_cuda.cuCtxPopCurrent(&context);
	while (!ret && !berth_gpu_get(*ordinal, &gpu) && gpu->device != device)
		++*ordinal;
	return ret;
}

static int alloc(size_t bytes, void **memory)
{
	CUdeviceptr address = 0;
	int ret = cuda(cuMemAlloc, &address, bytes);

	if (!ret)
		*memory = from_driver(address);
	return ret;
}

static int free_memory(void *memory)
{
	return cuda(cuMemFree, to_driver(memory));
}

static int host_register(void *base, size_t bytes, bool read_only)
{
	return cuda(cuMemHostRegister, base, bytes,
		    CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP |
			    (read_only ? CU_MEMHOSTREGISTER_READ_ONLY : 0));
}

static int host_unregister(void *base)
{
	return cuda(cuMemHostUnregister, base);
}

static int host_address(void *host, void **address)
{
	CUdeviceptr found = 0;
	int ret = cuda(cuMemHostGetDevicePointer, &found, host, 0);

	if (!ret)
		*address = from_driver(found);
	return ret;
}

static int copy(void *to, const void *from, size_t bytes, struct gpu_stream *stream)
{
	return cuda(cuMemcpyAsync, to_driver(to), to_driver(from), bytes, stream);
}

static int fill(void *to, uint8_t byte, size_t bytes, struct gpu_stream *stream)
{
	return cuda(cuMemsetD8Async, to_driver(to), byte, bytes, stream);
}

static int stream_create(struct gpu_stream **stream)
{
	return cuda(cuStreamCreate, stream, CU_STREAM_NON_BLOCKING);
}

static int stream_destroy(struct gpu_stream *stream)
{
	return cuda(cuStreamDestroy, stream);
}

static int stream_query(struct gpu_stream *stream)
{
	int code = berth_cuda.cuStreamQuery(stream);

	return code == CODE_NOT_READY ? POLL_AGAIN : cuda_check("cuStreamQuery", code);
}

static int stream_capture(struct gpu_stream *stream, enum gpu_capture *capture)
{
	CUstreamCaptureStatus status = GPU_CAPTURE_NONE;
	int ret = cuda(cuStreamIsCapturing, stream, &status);

	*capture = status;
	return ret;
}

static int event_create(struct gpu_event **event)
{
	return cuda(cuEventCreate, event, CU_EVENT_DISABLE_TIMING);
}

static int event_destroy(struct gpu_event *event)
{
	return cuda(cuEventDestroy, event);
}

static int event_record(struct gpu_event *event, struct gpu_stream *stream)
{
	return cuda(cuEventRecord, event, stream);
}

static int event_wait(struct gpu_event *event, struct gpu_stream *stream)
{
	return cuda(cuStreamWaitEvent, stream, event, 0);
}

static int event_query(struct gpu_event *event)
{
	int code = berth_cuda.cuEventQuery(event);

	return code == CODE_NOT_READY ? POLL_AGAIN : cuda_check("cuEventQuery", code);
}

static int wait_value(struct gpu_stream *stream, void *address, uint64_t value, size_t width,
		      enum gpu_compare compare)
{
	return width == sizeof(uint64_t)
		       ? cuda(cuStreamWaitValue64, stream, to_driver(address), value, compare)
		       : cuda(cuStreamWaitValue32, stream, to_driver(address), value, compare);
}

static int write_value(struct gpu_stream *stream, void *address, uint64_t value, size_t width)
{
	return width == sizeof(uint64_t)
		       ? cuda(cuStreamWriteValue64, stream, to_driver(address), value, 0)
		       : cuda(cuStreamWriteValue32, stream, to_driver(address), value, 0);
}

static int ipc_export(void *base, struct gpu_ipc_handle *handle)
{
	/* The driver leaves part of the handle unwritten, and it is sent to another process. */
	memset(handle, 0, sizeof(*handle));
	return cuda(cuIpcGetMemHandle, handle, to_driver(base));
}

static int ipc_open(const struct gpu_ipc_handle *handle, void **base)
{
	CUdeviceptr address = 0;
	int ret = cuda(cuIpcOpenMemHandle, &address, *handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);

	if (!ret)
		*base = from_driver(address);
	return ret;
}

static int ipc_close(void *base)
{
	return cuda(cuIpcCloseMemHandle, to_driver(base));
}

static int mapped_export(const struct gpu_pointer *pointer, struct gpu_mapped_handle *out)
{
	bool by_fabric = pointer->export == GPU_EXPORT_FABRIC;
	CUmemGenericAllocationHandle handle;
	int given = -1, ret = cuda(cuMemRetainAllocationHandle, &handle, pointer->base);

	*out = (struct gpu_mapped_handle){ .fd = -1 };
	if (ret)
		return ret;
	if (by_fabric)
		ret = cuda(cuMemExportToShareableHandle, &out->fabric, handle,
			   CUDA_HANDLE_TYPE_FABRIC, 0);
	else
		ret = cuda(cuMemExportToShareableHandle, &given, handle,
			   CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
	berth_cuda.cuMemRelease(handle);
	if (ret || by_fabric)
		return ret;
	out->fd = private_fd(fcntl(given, F_DUPFD_CLOEXEC, 0));
	ret = out->fd < 0 ? fail_errno("cannot copy the fd of GPU memory") : 0;
	close(given);
	return ret;
}

static int mapped_reserve(size_t bytes, void **base)
{
	CUdeviceptr address = 0;
	int ret = cuda(cuMemAddressReserve, &address, bytes, 0, 0, 0);

	if (!ret)
		*base = from_driver(address);
	return ret;
}

static int map_handle(struct gpu *gpu, CUmemGenericAllocationHandle handle, CUdeviceptr address,
		      size_t bytes)
{
	CUmemAccessDesc access = { .location_type = CU_MEM_LOCATION_TYPE_DEVICE,
				   .location_id = gpu->ordinal,
				   .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
	int ret = cuda(cuMemMap, address, bytes, 0, handle, 0);

	if (ret)
		return ret;
	ret = cuda(cuMemSetAccess, address, bytes, &access, 1);
	if (ret)
		berth_cuda.cuMemUnmap(address, bytes);
	return ret;
}

static int mapped_import(struct gpu *gpu, const struct gpu_mapped_handle *given, void *address,
			 size_t bytes)
{
	CUmemGenericAllocationHandle handle;
	int ret;

	/* Export returns an fd through a pointer, but import takes the fd cast to a pointer. */
	if (given->fd >= 0)
		ret = cuda(cuMemImportFromShareableHandle, &handle, from_driver(given->fd),
			   CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
	else
		ret = cuda(cuMemImportFromShareableHandle, &handle, (void *)&given->fabric,
			   CUDA_HANDLE_TYPE_FABRIC);
	if (ret)
		return ret;
	ret = map_handle(gpu, handle, to_driver(address), bytes);
	/* From here on, the mapping keeps the memory alive. */
	berth_cuda.cuMemRelease(handle);
	return ret;
}

static int mapped_release(void *base, size_t mapped_bytes, size_t reserved_bytes)
{
	int ret = mapped_bytes ? cuda(cuMemUnmap, to_driver(base), mapped_bytes) : 0;

	return ret ?: cuda(cuMemAddressFree, to_driver(base), reserved_bytes);
}

static int kernels_load(const void *image, struct gpu_kernel *kernels[GPU_KERNELS])
{
	CUmodule module;
	int ret = cuda(cuModuleLoadData, &module, image);

	for (int i = 0; !ret && i < GPU_KERNELS; i++)
		ret = cuda(cuModuleGetFunction, &kernels[i], module, GPU_KERNEL_NAME(i));
	return ret;
}

static int kernel_launch(struct gpu_kernel *kernel, uint32_t blocks, void *argument,
			 struct gpu_stream *stream)
{
	return cuda(cuLaunchKernel, kernel, blocks, 1, 1, GPU_BLOCK_THREADS, 1, 1, 0, stream,
		    &argument, NULL);
}

static int can_reach(const struct gpu *gpu, const struct gpu *peer, bool *can)
{
	int answer = 0, ret = cuda(cuDeviceCanAccessPeer, &answer, gpu->device, peer->device);

	*can = answer;
	return ret;
}

static int enable_peer(struct gpu *peer)
{
	CUcontext context;
	int code, ret = retain(peer, &context);

	if (ret)
		return ret;
	code = berth_cuda.cuCtxEnablePeerAccess(context, 0);
	return code == CODE_PEER_ENABLED ? 0 : cuda_check("cuCtxEnablePeerAccess", code);
}

const struct gpu_ops berth_cuda_ops = {
	.platform = BERTH_PLATFORM_CUDA,
	.enter = enter,
	.leave = leave,
	.locate = locate,
	.stream_ordinal = stream_ordinal,
	.alloc = alloc,
	.free = free_memory,
	.host_register = host_register,
	.host_unregister = host_unregister,
	.host_address = host_address,
	.copy = copy,
	.fill = fill,
	.stream_create = stream_create,
	.stream_destroy = stream_destroy,
	.stream_query = stream_query,
	.stream_capture = stream_capture,
	.event_create = event_create,
	.event_destroy = event_destroy,
	.event_record = event_record,
	.event_query = event_query,
	.event_wait = event_wait,
	.wait_value = wait_value,
	.write_value = write_value,
	.ipc_export = ipc_export,
	.ipc_open = ipc_open,
	.ipc_close = ipc_close,
	.mapped_export = mapped_export,
	.mapped_reserve = mapped_reserve,
	.mapped_import = mapped_import,
	.mapped_release = mapped_release,
	.kernels_load = kernels_load,
	.kernel_launch = kernel_launch,
	.can_reach = can_reach,
	.enable_peer = enable_peer,
};
