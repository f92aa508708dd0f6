/* SPDX-License-Identifier: MIT */
/*
 * What a program does with a GPU by itself: memory, streams, gates and graphs. Each
 * works on a stand-in and on the real driver. Include gpu/support.h, not this.
 */
#ifndef BERTH_TEST_GPU_OBJECTS_H
#define BERTH_TEST_GPU_OBJECTS_H

#include "lib/gpu/cuda_calls.h"
#include "lib/gpu/hip_calls.h"

/* The calls that berth has no use for. The rest are in berth_cuda and berth_hip. */
static struct {
	CUDA_EXTRA_CALLS(ABI_FIELD)
} cuda_extra;
static struct {
	HIP_EXTRA_CALLS(ABI_FIELD)
	hip_host_func_fn *hipLaunchHostFunc; /* or NULL */
} hip_extra;

static inline void bind_extras(void)
{
	static const char *const cuda_symbols[] = { CUDA_EXTRA_CALLS(ABI_SYMBOL) NULL };
	static const char *const hip_symbols[] = { HIP_EXTRA_CALLS(ABI_SYMBOL) NULL };
	struct berth_driver_info info = { .size = sizeof(info) };
	void *library = berth_driver_get_info(&info) ? NULL : dlopen(info.library, RTLD_LAZY);

	if (!library || (info.platform == BERTH_PLATFORM_HIP
				 ? berth_abi_bind(library, hip_symbols, &hip_extra)
				 : berth_abi_bind(library, cuda_symbols, &cuda_extra)))
		abort();
	hip_extra.hipLaunchHostFunc = dlsym(library, "hipLaunchHostFunc");
}

static inline struct gpu *gpu_at(TESTER, int ordinal)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	struct gpu *gpu = NULL;

	OK(berth_gpu_get(ordinal, &gpu));
	CHECK(gpu);
	pthread_once(&once, bind_extras);
	return gpu;
}

/* Ranks take the GPUs in turn, so all share one where there is no more. */
static inline int gpu_of(int rank)
{
	return rank % (int)max_size(berth_gpu_count(), 1);
}

/* Makes @ordinal the thread's current GPU, as cudaSetDevice() does. */
static inline void make_current(TESTER, int ordinal)
{
	struct gpu *gpu = gpu_at(_metadata, ordinal);
	CUcontext context;

	if (on_hip()) {
		OK(berth_hip.hipSetDevice(ordinal));
		return;
	}
	OK(berth_cuda.cuDevicePrimaryCtxRetain(&context, gpu->device));
	OK(cuda_extra.cuCtxSetCurrent(context));
}

/* A call of the vendor's in @ordinal's context, but in the thread's own capture mode. */
#define vendor_call(ordinal, on_cuda, on_hip_)                                       \
	({                                                                           \
		struct gpu *at_ = gpu_at(_metadata, ordinal);                        \
		struct gpu_entry outer_;                                             \
		int code_, mode_;                                                    \
		OK(berth_gpu_enter(at_, &outer_));                                   \
		mode_ = outer_.capture_mode;                                         \
		OK(on_hip() ? berth_hip.hipThreadExchangeStreamCaptureMode(&mode_)   \
			    : berth_cuda.cuThreadExchangeStreamCaptureMode(&mode_)); \
		code_ = on_hip() ? (on_hip_) : (on_cuda);                            \
		berth_gpu_leave(at_, &outer_);                                       \
		code_;                                                               \
	})

static inline void *new_stream(TESTER, int gpu)
{
	void *stream = NULL;

	OK(berth_gpu_stream_create(gpu, &stream));
	return stream;
}

/* @event may be another GPU's. It returns as the library's operations do. */
static inline int queue_event_wait(TESTER, int gpu, void *stream, struct gpu_event *event)
{
	return gpu_call(gpu_at(_metadata, gpu), event_wait, event, stream);
}

static inline void run_callback(hipStream_t stream, hipError_t status, void *fn)
{
	if (!status)
		((void (*)(void *))fn)(NULL);
}

/* @fn, which is given NULL, holds up the stream and must not call the driver. */
static inline void queue_callback(TESTER, int gpu, void *stream, void (*fn)(void *unused))
{
	OK(vendor_call(gpu, cuda_extra.cuLaunchHostFunc(stream, fn, NULL),
		       hip_extra.hipLaunchHostFunc
			       ? hip_extra.hipLaunchHostFunc(stream, fn, NULL)
			       : hip_extra.hipStreamAddCallback(stream, run_callback, fn, 0)));
}

static inline char *new_device_memory(TESTER, int gpu, size_t bytes)
{
	void *memory = NULL;

	OK(berth_gpu_alloc(gpu, bytes, &memory));
	return memory;
}

/* It is freed as device memory is. */
static inline char *new_managed_memory(TESTER, int gpu, size_t bytes)
{
	union {
		CUdeviceptr address;
		void *memory;
	} made = { 0 };

	OK(vendor_call(gpu,
		       cuda_extra.cuMemAllocManaged(&made.address, bytes, CU_MEM_ATTACH_GLOBAL),
		       hip_extra.hipMallocManaged(&made.memory, bytes, hipMemAttachGlobal)));
	return made.memory;
}

/* The size of one piece of mapped memory. It is a multiple of every GPU's granularity. */
#define MAPPED_PIECE (2 * MIB)
#define BY_FD CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
#define BY_FABRIC CUDA_HANDLE_TYPE_FABRIC

/*
 * Mapped memory (VMM) in @pieces allocations side by side, as an expandable segment has
 * it. @handle_types is BY_FD, BY_FABRIC, or 0 if it cannot be shared. It needs GPU_HAS_FD_MEMORY.
 */
static inline char *new_mapped_memory(TESTER, int gpu, size_t pieces, int handle_types)
{
	CUmemAllocationProp properties = {
		.type = CU_MEM_ALLOCATION_TYPE_PINNED,
		.handle_types = handle_types,
		.location_type = CU_MEM_LOCATION_TYPE_DEVICE,
		.location_id = gpu,
	};
	CUmemAccessDesc access = { CU_MEM_LOCATION_TYPE_DEVICE, gpu,
				   CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
	struct gpu *owner = gpu_at(_metadata, gpu);
	struct gpu_entry entry;
	CUdeviceptr base = 0;
	size_t granule = 0;

	CHECK(owner->features & GPU_HAS_FD_MEMORY);
	OK(berth_gpu_enter(owner, &entry));
	OK(cuda_extra.cuMemGetAllocationGranularity(&granule, &properties, 0));
	CHECK(granule && MAPPED_PIECE % granule == 0);
	OK(cuda(cuMemAddressReserve, &base, pieces * MAPPED_PIECE, 0, 0, 0));
	for (size_t i = 0; i < pieces; i++) {
		CUmemGenericAllocationHandle handle;

		OK(cuda_extra.cuMemCreate(&handle, MAPPED_PIECE, &properties, 0));
		OK(cuda(cuMemMap, base + i * MAPPED_PIECE, MAPPED_PIECE, 0, handle, 0));
		OK(cuda(cuMemRelease, handle));
	}
	OK(cuda(cuMemSetAccess, base, pieces * MAPPED_PIECE, &access, 1));
	berth_gpu_leave(owner, &entry);
	return (char *)(uintptr_t)base; /* NOLINT(performance-no-int-to-ptr) */
}

static inline void free_mapped_memory(TESTER, int gpu, char *memory, size_t pieces)
{
	OK(gpu_call(gpu_at(_metadata, gpu), mapped_release, memory, pieces * MAPPED_PIECE,
		    pieces * MAPPED_PIECE));
}

/*
 * The first launch of any kernel loads its module. That waits for all of the GPU's streams, and
 * blocks the driver calls of other threads meanwhile. It needs NEED_KERNEL().
 */
static inline void launch_new_kernel(TESTER, int gpu)
{
	struct gpu_kernel *kernels[GPU_KERNELS];

	OK(gpu_call(gpu_at(_metadata, gpu), kernels_load,
		    on_hip() ? berth_kernel_amd : berth_kernel_ptx, kernels));
}

/* Copies on a stream of its own and waits, so it is ordered with nothing. */
static inline void copy_now(TESTER, int gpu, void *to, const void *from, size_t bytes)
{
	void *stream = new_stream(_metadata, gpu);

	OK(berth_gpu_copy(gpu, to, from, bytes, stream));
	OK(berth_gpu_stream_wait(gpu, stream, PATIENCE));
	berth_gpu_stream_close(gpu, stream);
}

static inline void fill_device(TESTER, int gpu, void *memory, size_t bytes, uint64_t seed)
{
	char *buffer = new_pattern(_metadata, bytes, seed);

	copy_now(_metadata, gpu, memory, buffer, bytes);
	free(buffer);
}

static inline bool device_has(TESTER, int gpu, const void *memory, size_t bytes, uint64_t seed)
{
	char *buffer = new_pattern(_metadata, bytes, ~seed);
	bool has;

	copy_now(_metadata, gpu, buffer, memory, bytes);
	has = has_pattern(buffer, bytes, seed);
	free(buffer);
	return has;
}

/*
 * A gate holds up a stream until it is opened, as a long kernel would. It needs
 * GPU_HAS_VALUES32. Making and freeing one may wait for the GPU's streams.
 */
struct gate {
	struct berth_region *region;
	void *address;
	int gpu;
	uint32_t closings;
};

static inline struct gate new_gate(TESTER, int gpu)
{
	struct berth_region_opts opts = { .size = sizeof(opts), .flags = BERTH_REGION_NO_PIN };
	struct gate gate = { .gpu = gpu };

	OK(berth_region_create(NULL, sizeof(uint32_t), &opts, &gate.region));
	OK(berth_region_gpu_address(gate.region, gpu, &gate.address));
	return gate;
}

static inline void close_gate(TESTER, struct gate *gate, void *stream)
{
	OK(gpu_call(gpu_at(_metadata, gate->gpu), wait_value, stream, gate->address,
		    ++gate->closings, sizeof(uint32_t), GPU_WAIT_AT_LEAST));
}

static inline void open_gate(struct gate *gate)
{
	store_release((uint32_t *)berth_region_data(gate->region), gate->closings);
}

static inline void free_gate(struct gate *gate)
{
	berth_region_close(gate->region);
}

/* In the global mode, which is the strictest, and PyTorch's default. */
static inline void begin_capture(TESTER, int gpu, void *stream)
{
	OK(vendor_call(gpu, cuda_extra.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL),
		       hip_extra.hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal)));
}

/* Gives a graph that is ready to launch, or NULL if the capture was invalidated. */
static inline struct graph *end_capture(TESTER, int gpu, void *stream)
{
	struct graph *graph = NULL, *ready = NULL;

	if (vendor_call(gpu, cuda_extra.cuStreamEndCapture(stream, &graph),
			hip_forget(hip_extra.hipStreamEndCapture(stream, &graph))))
		return NULL;
	OK(vendor_call(gpu, cuda_extra.cuGraphInstantiateWithFlags(&ready, graph, 0),
		       hip_extra.hipGraphInstantiateWithFlags(&ready, graph, 0)));
	OK(vendor_call(gpu, cuda_extra.cuGraphDestroy(graph), hip_extra.hipGraphDestroy(graph)));
	return ready;
}

static inline void launch_graph(TESTER, int gpu, struct graph *graph, void *stream)
{
	OK(vendor_call(gpu, cuda_extra.cuGraphLaunch(graph, stream),
		       hip_extra.hipGraphLaunch(graph, stream)));
}

static inline void free_graph(TESTER, int gpu, struct graph *graph)
{
	OK(vendor_call(gpu, cuda_extra.cuGraphExecDestroy(graph),
		       hip_extra.hipGraphExecDestroy(graph)));
}

#endif
