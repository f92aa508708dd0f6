/* SPDX-License-Identifier: MIT */
/*
 * The parts of the CUDA driver API that berth uses, declared here so that the build needs no
 * toolkit. selftests/gpu/abi checks these lists against the real cuda.h.
 */
#ifndef BERTH_GPU_CUDA_ABI_H
#define BERTH_GPU_CUDA_ABI_H

#include "abi.h"

/* The first release with version 2 of the stream memory operations. */
#define CUDA_LEAST_VERSION 11070

/* CU_MEM_HANDLE_TYPE_FABRIC, which cuda.h has since 12.3. */
#define CUDA_HANDLE_TYPE_FABRIC 8

struct cuda_access {
	int location_type;
	int location_id;
	int flags;
};

/* clang-format off */
#define CUDA_TYPES(X)					\
	X(CUresult, int)				\
	X(CUdevice, int)				\
	X(CUdevice_attribute, int)			\
	X(CUpointer_attribute, int)			\
	X(CUstreamCaptureMode, int)			\
	X(CUstreamCaptureStatus, int)			\
	X(CUmemAllocationHandleType, int)		\
	X(CUdeviceptr, unsigned long long)		\
	X(CUmemGenericAllocationHandle, unsigned long long) \
	X(CUcontext, void *)				\
	X(CUstream, struct gpu_stream *)		\
	X(CUevent, struct gpu_event *)			\
	X(CUmodule, void *)				\
	X(CUfunction, struct gpu_kernel *)		\
	X(CUuuid, struct abi_uuid)			\
	X(CUipcMemHandle, struct gpu_ipc_handle)	\
	X(CUmemAccessDesc, struct cuda_access)

#define CUDA_CONSTANTS(X)						\
	X(CUDA_ERROR_NOT_INITIALIZED, 3)				\
	X(CUDA_ERROR_STUB_LIBRARY, 34)					\
	X(CUDA_ERROR_NO_DEVICE, 100)					\
	X(CUDA_ERROR_SYSTEM_NOT_READY, 802)				\
	X(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, 803)			\
	X(CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE, 804)		\
	X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)		\
	X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)		\
	X(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 102)	\
	X(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 103) \
	X(CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED, 113)	\
	X(CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS, 122)	\
	X(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2)				\
	X(CU_POINTER_ATTRIBUTE_BUFFER_ID, 7)				\
	X(CU_POINTER_ATTRIBUTE_IS_MANAGED, 8)				\
	X(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)			\
	X(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, 10)		\
	X(CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, 14)		\
	X(CU_MEMORYTYPE_HOST, 1)					\
	X(CU_MEMORYTYPE_DEVICE, 2)					\
	X(CU_MEMHOSTREGISTER_PORTABLE, 1)				\
	X(CU_MEMHOSTREGISTER_DEVICEMAP, 2)				\
	X(CU_MEMHOSTREGISTER_READ_ONLY, 8)				\
	X(CU_STREAM_NON_BLOCKING, 1)					\
	X(CU_STREAM_CAPTURE_MODE_RELAXED, 2)				\
	X(CU_EVENT_DISABLE_TIMING, 2)					\
	X(CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, 1)			\
	X(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 1)			\
	X(CU_MEM_LOCATION_TYPE_DEVICE, 1)				\
	X(CU_MEM_ACCESS_FLAGS_PROT_READWRITE, 3)

/* The suffix selects the ABI version. The names without a suffix have the oldest ABI. */
#define CUDA_CALLS(X)									\
	X(cuInit, , unsigned int)							\
	X(cuDriverGetVersion, , int *)							\
	X(cuGetErrorName, , CUresult, const char **)					\
	X(cuDeviceGetCount, , int *)							\
	X(cuDeviceGet, , CUdevice *, int)						\
	X(cuDeviceGetName, , char *, int, CUdevice)					\
	X(cuDeviceGetUuid, _v2, CUuuid *, CUdevice)					\
	X(cuDeviceGetPCIBusId, , char *, int, CUdevice)					\
	X(cuDeviceTotalMem, _v2, size_t *, CUdevice)					\
	X(cuDeviceGetAttribute, , int *, CUdevice_attribute, CUdevice)			\
	X(cuDeviceCanAccessPeer, , int *, CUdevice, CUdevice)				\
	X(cuDevicePrimaryCtxRetain, , CUcontext *, CUdevice)				\
	X(cuCtxPushCurrent, _v2, CUcontext)						\
	X(cuCtxPopCurrent, _v2, CUcontext *)						\
	X(cuCtxGetCurrent, , CUcontext *)						\
	X(cuCtxGetDevice, , CUdevice *)							\
	X(cuCtxEnablePeerAccess, , CUcontext, unsigned int)				\
	X(cuThreadExchangeStreamCaptureMode, , CUstreamCaptureMode *)			\
	X(cuPointerGetAttributes, , unsigned int, CUpointer_attribute *, void **, CUdeviceptr) \
	X(cuMemGetAddressRange, _v2, CUdeviceptr *, size_t *, CUdeviceptr)		\
	X(cuMemAlloc, _v2, CUdeviceptr *, size_t)					\
	X(cuMemFree, _v2, CUdeviceptr)							\
	X(cuMemHostRegister, _v2, void *, size_t, unsigned int)				\
	X(cuMemHostUnregister, , void *)						\
	X(cuMemHostGetDevicePointer, _v2, CUdeviceptr *, void *, unsigned int)		\
	X(cuMemcpyAsync, , CUdeviceptr, CUdeviceptr, size_t, CUstream)			\
	X(cuMemsetD8Async, , CUdeviceptr, unsigned char, size_t, CUstream)		\
	X(cuStreamCreate, , CUstream *, unsigned int)					\
	X(cuStreamDestroy, _v2, CUstream)						\
	X(cuStreamQuery, , CUstream)							\
	X(cuStreamGetCtx, , CUstream, CUcontext *)					\
	X(cuStreamIsCapturing, , CUstream, CUstreamCaptureStatus *)			\
	X(cuStreamWaitValue32, _v2, CUstream, CUdeviceptr, uint32_t, unsigned int)	\
	X(cuStreamWaitValue64, _v2, CUstream, CUdeviceptr, uint64_t, unsigned int)	\
	X(cuStreamWriteValue32, _v2, CUstream, CUdeviceptr, uint32_t, unsigned int)	\
	X(cuStreamWriteValue64, _v2, CUstream, CUdeviceptr, uint64_t, unsigned int)	\
	X(cuEventCreate, , CUevent *, unsigned int)					\
	X(cuEventDestroy, _v2, CUevent)							\
	X(cuStreamWaitEvent, , CUstream, CUevent, unsigned int)				\
	X(cuEventRecord, , CUevent, CUstream)						\
	X(cuEventQuery, , CUevent)							\
	X(cuModuleLoadData, , CUmodule *, const void *)					\
	X(cuModuleGetFunction, , CUfunction *, CUmodule, const char *)			\
	X(cuLaunchKernel, , CUfunction, unsigned int, unsigned int, unsigned int, unsigned int, \
	  unsigned int, unsigned int, unsigned int, CUstream, void **, void **)		\
	X(cuIpcGetMemHandle, , CUipcMemHandle *, CUdeviceptr)				\
	X(cuIpcOpenMemHandle, _v2, CUdeviceptr *, CUipcMemHandle, unsigned int)		\
	X(cuIpcCloseMemHandle, , CUdeviceptr)						\
	X(cuMemRetainAllocationHandle, , CUmemGenericAllocationHandle *, void *)	\
	X(cuMemRelease, , CUmemGenericAllocationHandle)					\
	X(cuMemExportToShareableHandle, , void *, CUmemGenericAllocationHandle,		\
	  CUmemAllocationHandleType, unsigned long long)				\
	X(cuMemImportFromShareableHandle, , CUmemGenericAllocationHandle *, void *,	\
	  CUmemAllocationHandleType)							\
	X(cuMemAddressReserve, , CUdeviceptr *, size_t, size_t, CUdeviceptr, unsigned long long) \
	X(cuMemAddressFree, , CUdeviceptr, size_t)					\
	X(cuMemMap, , CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle,	\
	  unsigned long long)								\
	X(cuMemUnmap, , CUdeviceptr, size_t)						\
	X(cuMemSetAccess, , CUdeviceptr, size_t, const CUmemAccessDesc *, size_t)
/* clang-format on */

#ifndef ABI_FROM_CUDA
ABI_DECLARE(CUDA_TYPES, CUDA_CONSTANTS);
#endif

#endif
