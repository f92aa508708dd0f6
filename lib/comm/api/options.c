// SPDX-License-Identifier: MIT
/* Checking a call's options and buffers against what the driver knows of them. */
#include "../internal.h"
#include "api.h"

static int check_stream(const struct rank_device *device, bool may_capture,
			struct op_options *options)
{
	const uint32_t needed = GPU_CAPTURES_VALUES | GPU_HAS_VALUES64;
	struct gpu *gpu = device->gpu;
	enum gpu_capture capture;
	int ret = gpu_call(gpu, stream_capture, options->stream, &capture);

	if (ret)
		return ret;
	options->captured = capture != GPU_CAPTURE_NONE;
	if (options->captured && !may_capture)
		return fail(
			-EOPNOTSUPP,
			"the stream is being captured, and only blocking calls on a window or its memory can be in a graph");
	if (options->captured && (gpu->features & needed) != needed)
		return fail(
			-EOPNOTSUPP,
			"the stream is being captured, and this driver cannot put waits in a graph");
	if ((uintptr_t)options->stream > LAST_DEFAULT_STREAM)
		ret = berth_gpu_of_stream(options->stream, &gpu);
	if (!ret && gpu != device->gpu)
		return fail(-EINVAL, "the stream is GPU %d's, but this rank joined with GPU %d",
			    gpu->ordinal, device->gpu->ordinal);
	return ret;
}

static int check_tag(int tag, uint32_t accepts)
{
	if (tag && !(accepts & ACCEPTS_TAG))
		return fail(-EINVAL, "only messages have tags");
	if (tag < 0 && !(tag == BERTH_ANY_TAG && accepts & ACCEPTS_ANY_TAG))
		return fail(-EINVAL,
			    "a tag is 0 or more, or in a receive BERTH_ANY_TAG; it cannot be %d",
			    tag);
	return 0;
}

int berth_op_opts_read(struct berth_op_opts *copy, const struct berth_op_opts *opts,
		       uint32_t more_flags)
{
	const uint32_t kinds = BERTH_OP_HOST_MEMORY | BERTH_OP_DEVICE_MEMORY;
	int ret =
		opts_read(berth_op_opts, stream, copy, opts, kinds | BERTH_OP_STREAM | more_flags);

	if (!ret && (copy->flags & kinds) == kinds)
		return fail(-EINVAL, "buffers are either host memory or device memory, not both");
	return ret ?: check_flagged(copy, stream, BERTH_OP_STREAM) ?: check_reserved(copy->reserved);
}

int berth_options_read(const struct berth_comm *comm, const struct berth_op_opts *given,
		       uint32_t accepts, struct op_options *options)
{
	const struct rank_device *device = comm->worker->job.device;
	struct berth_op_opts opts;
	uint32_t more_flags = (accepts & ACCEPTS_CONSUME ? BERTH_OP_CONSUME : 0) |
			      (accepts & ACCEPTS_EXACT_LENGTH ? BERTH_OP_EXACT_LENGTH : 0);
	int ret = berth_op_opts_read(&opts, given, more_flags);

	ret = ret ?: check_tag(opts.tag, accepts);
	if (ret)
		return ret;
	*options =
		(struct op_options){ .flags = opts.flags, .tag = opts.tag, .stream = opts.stream };
	if (!(opts.flags & (BERTH_OP_DEVICE_MEMORY | BERTH_OP_STREAM | BERTH_OP_EXACT_LENGTH)))
		return 0;
	if (opts.flags & BERTH_OP_EXACT_LENGTH && !(opts.flags & BERTH_OP_STREAM))
		return fail(-EINVAL, "BERTH_OP_EXACT_LENGTH takes BERTH_OP_STREAM");
	if (!device)
		return fail_without_gpu();
	if (!(accepts & ACCEPTS_STREAM))
		return fail(
			-EINVAL,
			"device memory and streams are not for probes, or for messages in place");
	if (!(opts.flags & BERTH_OP_STREAM))
		return fail(-EINVAL, "BERTH_OP_DEVICE_MEMORY takes BERTH_OP_STREAM");
	return check_stream(device, accepts & ACCEPTS_CAPTURE, options);
}

int berth_options_check_buffer(const struct rank_device *device, const struct op_options *options,
			       const void *buffer, size_t bytes)
{
	bool on_device = options->flags & BERTH_OP_DEVICE_MEMORY;
	struct gpu_pointer pointer;
	int ret;

	if (!bytes)
		return 0;
	if (!buffer)
		return fail(-EINVAL, "a buffer of %zu bytes is NULL", bytes);
	if (!on_device && options->flags & BERTH_OP_STREAM)
		return fail(
			-EINVAL,
			"only device memory can be moved on a stream; set BERTH_OP_DEVICE_MEMORY");
	if (options->flags & BERTH_OP_HOST_MEMORY)
		return 0;
	if (on_device)
		return berth_device_check_buffer(device, buffer, bytes);
	ret = berth_gpu_locate(buffer, &pointer);
	if (ret || pointer.memory != GPU_MEMORY_DEVICE)
		return ret;
	return fail(-EINVAL, "%p is device memory; set BERTH_OP_DEVICE_MEMORY and BERTH_OP_STREAM",
		    buffer);
}
