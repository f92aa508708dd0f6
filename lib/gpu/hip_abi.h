/* SPDX-License-Identifier: MIT */
/*
 * The parts of the HIP runtime, 5.2 or later, that berth uses. selftests/gpu/abi checks these
 * lists against the real headers.
 */
#ifndef BERTH_GPU_HIP_ABI_H
#define BERTH_GPU_HIP_ABI_H

#include "abi.h"

#define HIP_RELEASE(major, minor) ((major)*10000000 + (minor)*100000)
#define HIP_LEAST_VERSION HIP_RELEASE(5, 2)

/* These changed their values in HIP 6. */
#define HIP_MEMORY_HOST(major) ((major) < 6 ? 0 : 1)
#define HIP_MEMORY_DEVICE(major) ((major) < 6 ? 1 : 2)
#define HIP_IPC_LAZY_PEER_ACCESS(major) ((major) < 6 ? 0 : 1)

struct hip_pointer {
	int type;
	int device;
	void *device_pointer;
	void *host_pointer;
	int is_managed;
	unsigned int allocation_flags;
};

/* clang-format off */
#define HIP_TYPES(X)					\
	X(hipError_t, int)				\
	X(hipDevice_t, int)				\
	X(hipDeviceAttribute_t, int)			\
	X(hipPointer_attribute, int)			\
	X(hipMemcpyKind, int)				\
	X(hipStreamCaptureMode, int)			\
	X(hipStreamCaptureStatus, int)			\
	X(hipStream_t, struct gpu_stream *)		\
	X(hipEvent_t, struct gpu_event *)		\
	X(hipModule_t, void *)				\
	X(hipFunction_t, struct gpu_kernel *)		\
	X(hipUUID, struct abi_uuid)			\
	X(hipIpcMemHandle_t, struct gpu_ipc_handle)	\
	X(hipPointerAttribute_t, struct hip_pointer)

#define HIP_CONSTANTS(X)				\
	X(hipErrorInsufficientDriver, 35)		\
	X(hipErrorNoDevice, 100)			\
	X(hipErrorInvalidDevice, 101)			\
	X(hipDeviceAttributeCanUseStreamWaitValue, 10013) \
	X(HIP_POINTER_ATTRIBUTE_BUFFER_ID, 7)		\
	X(hipHostRegisterPortable, 1)			\
	X(hipHostRegisterMapped, 2)			\
	X(hipMemcpyDefault, 4)				\
	X(hipStreamNonBlocking, 1)			\
	X(hipStreamCaptureModeRelaxed, 2)		\
	X(hipEventDisableTiming, 2)

#define HIP_CALLS(X)									\
	X(hipInit, , unsigned int)							\
	X(hipRuntimeGetVersion, , int *)						\
	X(hipDriverGetVersion, , int *)							\
	X(hipGetLastError, , void)							\
	X(hipGetDeviceCount, , int *)							\
	X(hipDeviceGet, , hipDevice_t *, int)						\
	X(hipDeviceGetName, , char *, int, hipDevice_t)					\
	X(hipDeviceGetUuid, , hipUUID *, hipDevice_t)					\
	X(hipDeviceGetPCIBusId, , char *, int, int)					\
	X(hipDeviceTotalMem, , size_t *, hipDevice_t)					\
	X(hipDeviceComputeCapability, , int *, int *, hipDevice_t)			\
	X(hipDeviceGetAttribute, , int *, hipDeviceAttribute_t, int)			\
	X(hipDeviceCanAccessPeer, , int *, int, int)					\
	X(hipDeviceEnablePeerAccess, , int, unsigned int)				\
	X(hipGetDevice, , int *)							\
	X(hipSetDevice, , int)								\
	X(hipThreadExchangeStreamCaptureMode, , hipStreamCaptureMode *)			\
	X(hipPointerGetAttributes, , hipPointerAttribute_t *, const void *)		\
	X(hipPointerGetAttribute, , void *, hipPointer_attribute, void *)		\
	X(hipMemGetAddressRange, , void **, size_t *, void *)				\
	X(hipMalloc, , void **, size_t)							\
	X(hipFree, , void *)								\
	X(hipHostRegister, , void *, size_t, unsigned int)				\
	X(hipHostUnregister, , void *)							\
	X(hipHostGetDevicePointer, , void **, void *, unsigned int)			\
	X(hipMemcpyAsync, , void *, const void *, size_t, hipMemcpyKind, hipStream_t)	\
	X(hipMemsetAsync, , void *, int, size_t, hipStream_t)				\
	X(hipStreamCreateWithFlags, , hipStream_t *, unsigned int)			\
	X(hipStreamDestroy, , hipStream_t)						\
	X(hipStreamQuery, , hipStream_t)						\
	X(hipStreamIsCapturing, , hipStream_t, hipStreamCaptureStatus *)		\
	X(hipStreamWaitValue32, , hipStream_t, void *, uint32_t, unsigned int, uint32_t) \
	X(hipStreamWaitValue64, , hipStream_t, void *, uint64_t, unsigned int, uint64_t) \
	X(hipStreamWriteValue32, , hipStream_t, void *, uint32_t, unsigned int)		\
	X(hipStreamWriteValue64, , hipStream_t, void *, uint64_t, unsigned int)		\
	X(hipEventCreateWithFlags, , hipEvent_t *, unsigned int)			\
	X(hipEventDestroy, , hipEvent_t)						\
	X(hipStreamWaitEvent, , hipStream_t, hipEvent_t, unsigned int)			\
	X(hipEventRecord, , hipEvent_t, hipStream_t)					\
	X(hipEventQuery, , hipEvent_t)							\
	X(hipModuleLoadData, , hipModule_t *, const void *)				\
	X(hipModuleGetFunction, , hipFunction_t *, hipModule_t, const char *)		\
	X(hipModuleLaunchKernel, , hipFunction_t, unsigned int, unsigned int, unsigned int, \
	  unsigned int, unsigned int, unsigned int, unsigned int, hipStream_t, void **, void **) \
	X(hipIpcGetMemHandle, , hipIpcMemHandle_t *, void *)				\
	X(hipIpcOpenMemHandle, , void **, hipIpcMemHandle_t, unsigned int)		\
	X(hipIpcCloseMemHandle, , void *)
/* clang-format on */

#ifndef ABI_FROM_HIP
ABI_DECLARE(HIP_TYPES, HIP_CONSTANTS);
#endif

/* The functions that do not return hipError_t. */
typedef const char *hip_error_name_fn(hipError_t code); /* hipGetErrorName */
typedef int hip_stream_device_fn(hipStream_t stream); /* hipGetStreamDeviceId */

#endif
