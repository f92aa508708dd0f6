// SPDX-License-Identifier: MIT
/* The stand-in libcuda: devices and contexts. */
#include <stdio.h>

#include "cuda_front.h"

const struct personality personality = { .version = 12080, .queues = 8 };

static __thread struct device *stack[16];
static __thread size_t depth;

/* The real one has these too, with their oldest ABI. */
#define BARE_(name)
#define BARE__v2(name)                                                        \
	int name(void);                                                       \
	int name(void)                                                        \
	{                                                                     \
		fputs("stand-in: " #name " was bound without _v2\n", stderr); \
		abort();                                                      \
	}
#define BARE(name, suffix, ...) BARE_##suffix(name)
CUDA_CALLS(BARE)

struct device *current_context(void)
{
	return depth ? stack[depth - 1] : NULL;
}

int cuInit(unsigned int flags)
{
	return flags ? CODE_INVALID : start_driver();
}

int cuDriverGetVersion(int *version)
{
	*version = knob(VERSION);
	return 0;
}

int cuGetErrorName(CUresult code, const char **name)
{
	*name = name_of_code(code);
	return *name ? 0 : CODE_INVALID;
}

int cuDeviceGetCount(int *gpus)
{
	return CALL((*gpus = device_count, 0));
}

#define ON_DEVICE(ordinal, work) CALL(find_device(ordinal) ? (work) : CODE_BAD_DEVICE)

int cuDeviceGet(CUdevice *device, int ordinal)
{
	return ON_DEVICE(ordinal, (*device = ordinal, 0));
}

int cuDeviceGetName(char *name, int capacity, CUdevice device)
{
	return ON_DEVICE(device, snprintf(name, capacity, "Stand-in CUDA GPU%s",
					  knob(MIG) ? " MIG 1g.16gb" : "") < 0);
}

int cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device)
{
	*uuid = (CUuuid){ "\0\xc0\xff\xee\0\0\x01\x23\x45\x67\x89\xab\xcd\xef" };
	return ON_DEVICE(device, (uuid->bytes[0] = bus_of(devices[device].physical), 0));
}

int cuDeviceGetPCIBusId(char *text, int capacity, CUdevice device)
{
	return CALL(print_bus_id(text, capacity, find_device(device)));
}

int cuDeviceTotalMem_v2(size_t *bytes, CUdevice device)
{
	return ON_DEVICE(device, (*bytes = GPU_BYTES, 0));
}

static int read_attribute(int *value, CUdevice_attribute attribute)
{
	switch (attribute) {
	case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
		*value = 8;
		return 0;
	case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
		*value = 6;
		return 0;
	case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
	case CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED:
		*value = 1;
		return 0;
	case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
		*value = !knob(NO_FD_MEMORY);
		return 0;
	case CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS:
		*value = !knob(NO_VALUES64);
		return 0;
	default:
		return CODE_INVALID;
	}
}

int cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
	return ON_DEVICE(device, read_attribute(value, attribute));
}

int cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer)
{
	*can = device != peer && !knob(NO_PEER_ACCESS);
	return ON_DEVICE(device, find_device(peer) ? 0 : CODE_BAD_DEVICE);
}

int cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
	return ON_DEVICE(device, activate(*context = &devices[device]));
}

int cuDevicePrimaryCtxGetState(CUdevice device, unsigned int *flags, int *active)
{
	*flags = 0;
	return ON_DEVICE(device, (*active = devices[device].active, 0));
}

static bool is_context(CUcontext context)
{
	for (int i = 0; i < device_count; i++)
		if (context == &devices[i])
			return devices[i].active;
	return false;
}

static int push(CUcontext context)
{
	if (!is_context(context) || depth == ARRAY_SIZE(stack))
		return CODE_BAD_CONTEXT;
	stack[depth++] = context;
	return 0;
}

int cuCtxPushCurrent_v2(CUcontext context)
{
	return CALL(push(context));
}

/* Even after a fault. */
int cuCtxPopCurrent_v2(CUcontext *context)
{
	if (!depth)
		return CODE_BAD_CONTEXT;
	*context = stack[--depth];
	return 0;
}

int cuCtxSetCurrent(CUcontext context)
{
	depth -= depth > 0;
	return context ? CALL(push(context)) : 0;
}

int cuCtxGetCurrent(CUcontext *context)
{
	*context = current_context();
	return 0;
}

int cuCtxGetDevice(CUdevice *device)
{
	return IN_CONTEXT((*device = current_context()->ordinal, 0));
}

int cuCtxEnablePeerAccess(CUcontext peer, unsigned int flags)
{
	return IN_CONTEXT(flags		     ? CODE_INVALID
			  : is_context(peer) ? enable_peer(current_context(), peer)
					     : CODE_BAD_CONTEXT);
}

int cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
	return exchange_capture_mode(mode);
}
