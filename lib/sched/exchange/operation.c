// SPDX-License-Identifier: MIT
/* What the exchange's calls share: their options, the pool and the staging. */
#include "exchange.h"

/* Below this, waking the pool and moving the rows between its caches cost more than they save. */
#define POOL_BYTES (256 * KIB)

static int check_device_rows(struct berth_sched *sched, const void *rows)
{
	struct gpu_pointer pointer;
	int ret = berth_gpu_locate(rows, &pointer);

	if (!ret && !pointer.gpu)
		return fail(-EINVAL, "the rows are host memory, but BERTH_OP_DEVICE_MEMORY is set");
	return ret ? ret : berth_copier_use(&sched->copier, pointer.gpu);
}

static int check_not_captured(struct berth_sched *sched, struct gpu_stream *stream)
{
	enum gpu_capture capture = GPU_CAPTURE_NONE;
	struct gpu *gpu = sched->copier.gpu;
	int ret = gpu ? 0 : berth_gpu_of_stream(stream, &gpu);

	if (!ret)
		ret = gpu_call(gpu, stream_capture, stream, &capture);
	if (!ret && capture != GPU_CAPTURE_NONE)
		return fail(-EOPNOTSUPP,
			    "the exchange numbers its rounds, so no graph can replay it");
	return ret;
}

static int read_operation(struct berth_sched *sched, const void *rows,
			  const struct berth_op_opts *user, struct operation *operation)
{
	struct berth_op_opts opts;
	int ret;

	if (likely(!user))
		return rows ? berth_check_on_host(rows, "a buffer of rows") : 0;
	ret = berth_op_opts_read(&opts, user, 0);
	if (ret || opts.tag)
		return ret ?: fail(-EINVAL, "only messages have tags");
	operation->on_device = rows && (opts.flags & BERTH_OP_DEVICE_MEMORY);
	operation->has_stream = opts.flags & BERTH_OP_STREAM;
	operation->stream = opts.stream;
	if (rows && operation->on_device != operation->has_stream)
		return fail(-EINVAL,
			    "rows need BERTH_OP_DEVICE_MEMORY and BERTH_OP_STREAM together");
	if (operation->on_device)
		ret = check_device_rows(sched, rows);
	else if (rows && !(opts.flags & BERTH_OP_HOST_MEMORY))
		ret = berth_check_on_host(rows, "a buffer of rows");
	return ret || !operation->has_stream ? ret : check_not_captured(sched, operation->stream);
}

int berth_exchange_enter(struct berth_sched *sched, enum berth_sched_mode mode, const char *call,
			 const void *rows, const struct berth_op_opts *opts,
			 struct operation *operation)
{
	int ret = berth_sched_enter_as(sched, mode, call);

	if (unlikely(ret))
		return ret;
	if (unlikely(!sched->exchange ||
		     (sched->admits_newcomers && !sched->exchange->admission.has_thread)))
		ret = fail(-EINVAL, "%s needs berth_exchange_init() first", call);
	else if (unlikely(is_stopped(sched)))
		ret = berth_sched_explain_stop(sched);
	else
		ret = read_operation(sched, rows, opts, operation);
	if (unlikely(ret))
		return sched_leave(sched, ret);
	/* A call that can wait only once need not read the clock. */
	if (sched->exchange->needs_puts || operation->has_stream)
		operation->deadline = berth_deadline(operation->timeout_ns);
	return 0;
}

bool berth_exchange_uses_pool(const struct exchange *exchange, size_t bytes)
{
	return bytes >= POOL_BYTES && berth_pool_threads(exchange->opts.pool) > 1;
}

void berth_exchange_parallel_for(const struct exchange *exchange, size_t count, size_t bytes,
				 berth_range_fn fn, void *arg)
{
	/* The work itself cannot fail, so an error means that the pool did none of it. */
	if (!berth_exchange_uses_pool(exchange, bytes) ||
	    berth_pool_for(exchange->opts.pool, count, 1, fn, arg, NULL))
		fn(arg, NULL, 0, count);
}

int berth_exchange_staging(struct berth_sched *sched, struct staging *staging)
{
	const struct layout *layout = &sched->layout;
	size_t bytes = align_up(layout->shape.batch * sched->exchange->row_bytes, CACHE_LINE);
	size_t results = sched->on_device ? layout->slots * layout->shape.to_attention_bytes : 0;
	int ret = berth_copier_staging(&sched->copier, 2 * bytes + results, &staging->tokens);

	staging->output = ret ? NULL : staging->tokens + bytes;
	staging->results = ret ? NULL : staging->output + bytes;
	return ret;
}

int berth_exchange_ffn_staging(struct berth_sched *sched, struct ffn_staging *staging)
{
	const struct layout *layout = &sched->layout;
	size_t rows = sched->peer_count * layout->slots;
	size_t scales = align_up(rows * sched->exchange->scale_bytes, CACHE_LINE), lists = 0,
	       results = 0;
	int ret;

	if (sched->exchange->ffn_sum) {
		lists = align_up(sched->peer_count * layout->descriptor_bytes, CACHE_LINE);
		results = sched->exchange->gpu.has_kernels
				  ? 0
				  : rows * layout->shape.to_attention_bytes;
	}
	ret = berth_copier_staging(&sched->copier, scales + lists + results, &staging->scales);
	staging->weight_lists = ret ? NULL : staging->scales + scales;
	staging->results = ret ? NULL : staging->weight_lists + lists;
	return ret;
}
