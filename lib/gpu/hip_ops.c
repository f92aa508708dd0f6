// SPDX-License-Identifier: MIT
/* The operations, on the HIP runtime. */
#include "hip_calls.h"

static int enter(struct gpu *gpu, struct gpu_entry *entry)
{
	int ret = hip(hipGetDevice, &entry->device);

	entry->capture_mode = hipStreamCaptureModeRelaxed;
	if (!ret)
		ret = hip(hipThreadExchangeStreamCaptureMode, &entry->capture_mode);
	if (ret || entry->device == gpu->ordinal)
		return ret;
	ret = hip(hipSetDevice, gpu->ordinal);
	if (ret)
		berth_hip.hipThreadExchangeStreamCaptureMode(&entry->capture_mode);
	return ret;
}

static void leave(struct gpu *gpu, const struct gpu_entry *entry)
{
	hipStreamCaptureMode mode = entry->capture_mode;

	if (entry->device != gpu->ordinal)
		hip_forget(berth_hip.hipSetDevice(entry->device));
	hip_forget(berth_hip.hipThreadExchangeStreamCaptureMode(&mode));
}

static int locate(const void *address, struct gpu_pointer *pointer)
{
	hipPointerAttribute_t found = { .type = -1 };
	int ret, code = hip_forget(berth_hip.hipPointerGetAttributes(&found, address));
	void *base = NULL;

	/* For memory that it does not know, HIP 5 fails. Later releases give a type of 0. */
	if (code)
		return code == CODE_INVALID ? 0 : hip_check("hipPointerGetAttributes", code);
	if (!found.is_managed && found.type != HIP_MEMORY_DEVICE(berth_hip.major)) {
		if (found.type == HIP_MEMORY_HOST(berth_hip.major))
			pointer->memory = GPU_MEMORY_REGISTERED;
		return 0;
	}
	pointer->memory = found.is_managed ? GPU_MEMORY_MANAGED : GPU_MEMORY_DEVICE;
	ret = berth_gpu_get(found.device, &pointer->gpu);
	if (ret || found.is_managed)
		return ret;
	/*
	 * HIP cannot tell whether memory can be exported, and may write only the low half of
	 * the id.
	 */
	pointer->export = GPU_EXPORT_IPC;
	hip_forget(berth_hip.hipPointerGetAttribute(
		&pointer->buffer_id, HIP_POINTER_ATTRIBUTE_BUFFER_ID, (void *)address));
	ret = hip(hipMemGetAddressRange, &base, &pointer->bytes, (void *)address);
	pointer->base = base;
	return ret;
}

static int stream_ordinal(struct gpu_stream *stream, int *ordinal)
{
	if ((uintptr_t)stream <= LAST_DEFAULT_STREAM)
		return hip(hipGetDevice, ordinal);
	*ordinal = berth_hip.hipGetStreamDeviceId(stream);
	return *ordinal < 0 ? fail(-EINVAL, "hipGetStreamDeviceId knows no stream %p", stream) : 0;
}

static int alloc(size_t bytes, void **memory)
{
	return hip(hipMalloc, memory, bytes);
}

static int free_memory(void *memory)
{
	return hip(hipFree, memory);
}

static int host_register(void *base, size_t bytes, bool read_only)
{
	struct gpu_pointer known = { .memory = GPU_MEMORY_PAGEABLE };
	int ret;

	/* The value of CUDA's read-only flag means coarse-grained memory in HIP. */
	if (read_only)
		return fail(-EOPNOTSUPP, "HIP cannot register read-only memory");
	/*
	 * Some releases allow memory to be registered twice. Unregistering it would then undo
	 * the application's registration too.
	 */
	ret = locate(base, &known);
	if (!ret && known.memory != GPU_MEMORY_PAGEABLE)
		return fail(-EEXIST, "the memory at %p is registered with HIP already", base);
	return ret
		       ?: hip(hipHostRegister, base, bytes,
			      hipHostRegisterPortable | hipHostRegisterMapped);
}

static int host_unregister(void *base)
{
	return hip(hipHostUnregister, base);
}

static int host_address(void *host, void **address)
{
	return hip(hipHostGetDevicePointer, address, host, 0);
}

static int copy(void *to, const void *from, size_t bytes, struct gpu_stream *stream)
{
	return hip(hipMemcpyAsync, to, from, bytes, hipMemcpyDefault, stream);
}

static int fill(void *to, uint8_t byte, size_t bytes, struct gpu_stream *stream)
{
	return hip(hipMemsetAsync, to, byte, bytes, stream);
}

static int stream_create(struct gpu_stream **stream)
{
	return hip(hipStreamCreateWithFlags, stream, hipStreamNonBlocking);
}

static int stream_destroy(struct gpu_stream *stream)
{
	return hip(hipStreamDestroy, stream);
}

static int stream_query(struct gpu_stream *stream)
{
	int code = hip_forget(berth_hip.hipStreamQuery(stream));

	return code == CODE_NOT_READY ? POLL_AGAIN : hip_check("hipStreamQuery", code);
}

static int stream_capture(struct gpu_stream *stream, enum gpu_capture *capture)
{
	hipStreamCaptureStatus status = GPU_CAPTURE_NONE;
	int ret = hip(hipStreamIsCapturing, stream, &status);

	*capture = status;
	return ret;
}

/* Guards calls that the runtime would run immediately instead of capturing them in the graph. */
static int refuse_capture(struct gpu_stream *stream, const char *what)
{
	enum gpu_capture capture;
	int ret = stream_capture(stream, &capture);

	if (!ret && capture != GPU_CAPTURE_NONE)
		return fail(-EBUSY, "a graph is being captured, and HIP cannot capture %s", what);
	return ret;
}

static int event_create(struct gpu_event **event)
{
	return hip(hipEventCreateWithFlags, event, hipEventDisableTiming);
}

static int event_destroy(struct gpu_event *event)
{
	return hip(hipEventDestroy, event);
}

static int event_record(struct gpu_event *event, struct gpu_stream *stream)
{
	return hip(hipEventRecord, event, stream);
}

static int event_wait(struct gpu_event *event, struct gpu_stream *stream)
{
	return hip(hipStreamWaitEvent, stream, event, 0);
}

static int event_query(struct gpu_event *event)
{
	int code = hip_forget(berth_hip.hipEventQuery(event));

	return code == CODE_NOT_READY ? POLL_AGAIN : hip_check("hipEventQuery", code);
}

/* The last argument is a mask, which only C++ callers get by default. */
static int wait_value(struct gpu_stream *stream, void *address, uint64_t value, size_t width,
		      enum gpu_compare compare)
{
	int ret = refuse_capture(stream, "a wait for a value");

	if (ret)
		return ret;
	return width == sizeof(uint64_t)
		       ? hip(hipStreamWaitValue64, stream, address, value, compare, UINT64_MAX)
		       : hip(hipStreamWaitValue32, stream, address, value, compare, UINT32_MAX);
}

static int write_value(struct gpu_stream *stream, void *address, uint64_t value, size_t width)
{
	int ret = refuse_capture(stream, "the write of a value");

	if (ret)
		return ret;
	return width == sizeof(uint64_t) ? hip(hipStreamWriteValue64, stream, address, value, 0)
					 : hip(hipStreamWriteValue32, stream, address, value, 0);
}

static int ipc_export(void *base, struct gpu_ipc_handle *handle)
{
	memset(handle, 0, sizeof(*handle));
	return hip(hipIpcGetMemHandle, handle, base);
}

static int ipc_open(const struct gpu_ipc_handle *handle, void **base)
{
	return hip(hipIpcOpenMemHandle, base, *handle, HIP_IPC_LAZY_PEER_ACCESS(berth_hip.major));
}

static int ipc_close(void *base)
{
	return hip(hipIpcCloseMemHandle, base);
}

/*
 * Getting the handle of an address needs hipMemRetainAllocationHandle(). Until 2026 that call
 * crashed on memory from hipMalloc(), which cannot be recognised in any other way. It also
 * took no reference, so the matching release would drop the owner's.
 */
#define fail_no_fds() fail(-EOPNOTSUPP, "berth shares no mapped memory (VMM) on HIP")

static int mapped_export(const struct gpu_pointer *pointer, struct gpu_mapped_handle *handle)
{
	(void)pointer, (void)handle;
	return fail_no_fds();
}

static int mapped_reserve(size_t bytes, void **base)
{
	(void)bytes, (void)base;
	return fail_no_fds();
}

static int mapped_import(struct gpu *gpu, const struct gpu_mapped_handle *handle, void *address,
			 size_t bytes)
{
	(void)gpu, (void)handle, (void)address, (void)bytes;
	return fail_no_fds();
}

static int mapped_release(void *base, size_t mapped_bytes, size_t reserved_bytes)
{
	(void)base, (void)mapped_bytes, (void)reserved_bytes;
	return fail_no_fds();
}

static int kernels_load(const void *image, struct gpu_kernel *kernels[GPU_KERNELS])
{
	hipModule_t module;
	int ret = hip(hipModuleLoadData, &module, image);

	for (int i = 0; !ret && i < GPU_KERNELS; i++)
		ret = hip(hipModuleGetFunction, &kernels[i], module, GPU_KERNEL_NAME(i));
	return ret;
}

static int kernel_launch(struct gpu_kernel *kernel, uint32_t blocks, void *argument,
			 struct gpu_stream *stream)
{
	return hip(hipModuleLaunchKernel, kernel, blocks, 1, 1, GPU_BLOCK_THREADS, 1, 1, 0, stream,
		   &argument, NULL);
}

static int can_reach(const struct gpu *gpu, const struct gpu *peer, bool *can)
{
	int answer = 0, ret = hip(hipDeviceCanAccessPeer, &answer, gpu->ordinal, peer->ordinal);

	*can = answer;
	return ret;
}

static int enable_peer(struct gpu *peer)
{
	int code = hip_forget(berth_hip.hipDeviceEnablePeerAccess(peer->ordinal, 0));

	return code == CODE_PEER_ENABLED ? 0 : hip_check("hipDeviceEnablePeerAccess", code);
}

const struct gpu_ops berth_hip_ops = {
	.platform = BERTH_PLATFORM_HIP,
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
