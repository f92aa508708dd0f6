/* SPDX-License-Identifier: MIT */
/* What only the tests use of each vendor's ABI, in the form of lib/gpu's lists. */
#ifndef BERTH_TEST_GPU_ABI_EXTRA_H
#define BERTH_TEST_GPU_ABI_EXTRA_H

#include "lib/gpu/cuda_abi.h"
#include "lib/gpu/hip_abi.h"

struct mapped_properties {
	int type;
	int handle_types;
	int location_type;
	int location_id;
	void *win32;
	unsigned char flags[8];
};

struct graph;

/* clang-format off */
/* More results that the vendors number alike. */
#define EXTRA_CODES(X)									\
	X(CODE_UNSTARTED, 3, CUDA_ERROR_NOT_INITIALIZED, hipErrorNotInitialized)	\
	X(CODE_NO_DEVICE, 100, CUDA_ERROR_NO_DEVICE, hipErrorNoDevice)			\
	X(CODE_BAD_DEVICE, 101, CUDA_ERROR_INVALID_DEVICE, hipErrorInvalidDevice)	\
	X(CODE_BAD_CONTEXT, 201, CUDA_ERROR_INVALID_CONTEXT, hipErrorInvalidContext)	\
	X(CODE_BAD_HANDLE, 400, CUDA_ERROR_INVALID_HANDLE, hipErrorInvalidHandle)	\
	X(CODE_BAD_STATE, 401, CUDA_ERROR_ILLEGAL_STATE, hipErrorIllegalState)		\
	X(CODE_NOT_FOUND, 500, CUDA_ERROR_NOT_FOUND, hipErrorNotFound)			\
	X(CODE_UNREGISTERED, 713, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED,		\
	  hipErrorHostMemoryNotRegistered)						\
	X(CODE_INVALIDATED, 901, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,			\
	  hipErrorStreamCaptureInvalidated)						\
	X(CODE_MERGE, 902, CUDA_ERROR_STREAM_CAPTURE_MERGE, hipErrorStreamCaptureMerge)	\
	X(CODE_UNMATCHED, 903, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED,			\
	  hipErrorStreamCaptureUnmatched)						\
	X(CODE_UNJOINED, 904, CUDA_ERROR_STREAM_CAPTURE_UNJOINED,			\
	  hipErrorStreamCaptureUnjoined)						\
	X(CODE_ISOLATION, 905, CUDA_ERROR_STREAM_CAPTURE_ISOLATION,			\
	  hipErrorStreamCaptureIsolation)						\
	X(CODE_IMPLICIT, 906, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,			\
	  hipErrorStreamCaptureImplicit)						\
	X(CODE_CAPTURED_EVENT, 907, CUDA_ERROR_CAPTURED_EVENT, hipErrorCapturedEvent)

#define CUDA_EXTRA_TYPES(X)				\
	X(CUgraph, struct graph *)			\
	X(CUgraphExec, struct graph *)			\
	X(CUmemAllocationGranularity_flags, int)	\
	X(CUmemAllocationProp, struct mapped_properties)

#define CUDA_EXTRA_CONSTANTS(X)			\
	X(CUDA_ERROR_NOT_PERMITTED, 800)	\
	X(CU_STREAM_CAPTURE_MODE_GLOBAL, 0)	\
	X(CU_MEM_ALLOCATION_TYPE_PINNED, 1)	\
	X(CU_MEM_ATTACH_GLOBAL, 1)

#define CUDA_EXTRA_CALLS(X)								\
	X(cuCtxSetCurrent, , CUcontext)							\
	X(cuDevicePrimaryCtxGetState, , CUdevice, unsigned int *, int *)		\
	X(cuMemAllocManaged, , CUdeviceptr *, size_t, unsigned int)			\
	X(cuMemGetAllocationGranularity, , size_t *, const CUmemAllocationProp *,	\
	  CUmemAllocationGranularity_flags)						\
	X(cuMemCreate, , CUmemGenericAllocationHandle *, size_t, const CUmemAllocationProp *, \
	  unsigned long long)								\
	X(cuLaunchHostFunc, , CUstream, void (*)(void *), void *)			\
	X(cuStreamBeginCapture, _v2, CUstream, CUstreamCaptureMode)			\
	X(cuStreamEndCapture, , CUstream, CUgraph *)					\
	X(cuGraphInstantiateWithFlags, , CUgraphExec *, CUgraph, unsigned long long)	\
	X(cuGraphLaunch, , CUgraphExec, CUstream)					\
	X(cuGraphExecDestroy, , CUgraphExec)						\
	X(cuGraphDestroy, , CUgraph)

#define HIP_EXTRA_TYPES(X)			\
	X(hipGraph_t, struct graph *)		\
	X(hipGraphExec_t, struct graph *)

#define HIP_EXTRA_CONSTANTS(X)			\
	X(hipStreamCaptureModeGlobal, 0)	\
	X(hipMemAttachGlobal, 1)

#define HIP_EXTRA_CALLS(X)								\
	X(hipPeekAtLastError, , void)							\
	X(hipMallocManaged, , void **, size_t, unsigned int)				\
	X(hipStreamAddCallback, , hipStream_t, void (*)(hipStream_t, hipError_t, void *), \
	  void *, unsigned int)								\
	X(hipStreamBeginCapture, , hipStream_t, hipStreamCaptureMode)			\
	X(hipStreamEndCapture, , hipStream_t, hipGraph_t *)				\
	X(hipGraphInstantiateWithFlags, , hipGraphExec_t *, hipGraph_t, unsigned long long) \
	X(hipGraphLaunch, , hipGraphExec_t, hipStream_t)				\
	X(hipGraphExecDestroy, , hipGraphExec_t)					\
	X(hipGraphDestroy, , hipGraph_t)
/* clang-format on */

enum {
	EXTRA_CODES(ABI_CODE)
};

#ifndef ABI_FROM_CUDA
ABI_DECLARE(CUDA_EXTRA_TYPES, CUDA_EXTRA_CONSTANTS);
#endif

#ifndef ABI_FROM_HIP
ABI_DECLARE(HIP_EXTRA_TYPES, HIP_EXTRA_CONSTANTS);
#endif

/* One that HIP 5.2 lacks. */
typedef hipError_t hip_host_func_fn(hipStream_t stream, void (*fn)(void *),
				    void *arg); /* hipLaunchHostFunc */

#endif
