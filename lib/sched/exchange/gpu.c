// SPDX-License-Identifier: MIT
/*
 * Summing and quantising rows on the GPU, and ordering that work with later rounds.
 *
 * A call returns before its kernel has run. An FFN rank needs no more care for that, because each
 * micro-batch of each session has buffers of its own, and the answer follows the kernel on the
 * stream. A session records an event after its last work on a micro-batch. Whatever uses that
 * micro-batch next waits for the event, since it may be on another stream or on the host.
 */
#include "exchange.h"

static size_t round_bytes(const struct berth_sched *sched)
{
	return sched->layout.shape.batch * sched->exchange->row_bytes;
}

static size_t quantised_bytes(const struct berth_sched *sched)
{
	return (size_t)sched->layout.shape.batch * sched->layout.shape.to_ffn_bytes;
}

/* A micro-batch's quantised tokens are followed by their maxima. */
static size_t quantising_bytes(const struct berth_sched *sched)
{
	size_t groups =
		(size_t)sched->layout.shape.batch * GPU_GROUPS(sched->exchange->opts.hidden);

	return quantised_bytes(sched) + align_up(groups * sizeof(uint32_t), ROW_ALIGN);
}

static size_t buffer_bytes(const struct berth_sched *sched)
{
	size_t micro_batches = sched->layout.shape.micro_batches;

	if (sched->mode == BERTH_SCHED_FFN)
		return sched->peer_count * micro_batches * round_bytes(sched);
	if (!sched->comm)
		return round_bytes(sched);
	return sched->exchange->quantise ? micro_batches * quantising_bytes(sched) : 0;
}

int berth_gpu_rows_open(struct berth_sched *sched)
{
	struct gpu_rows *rows = &sched->exchange->gpu;
	const char *failure = sched->copier.kernel_failure;
	size_t bytes = buffer_bytes(sched);

	if (!sched->on_device || (sched->mode == BERTH_SCHED_FFN && !sched->exchange->ffn_sum))
		return 0;
	if (!*failure && bytes &&
	    berth_gpu_alloc(sched->copier.gpu->ordinal, bytes, (void **)&rows->buffer))
		failure = berth_last_error();
	if (*failure)
		return berth_fall_back(&sched->fallbacks, -EOPNOTSUPP,
				       "the exchange sums and quantises device rows on the CPU: %s",
				       failure);
	rows->has_kernels = true;
	return 0;
}

void berth_gpu_rows_close(struct berth_sched *sched)
{
	struct gpu_rows *rows = &sched->exchange->gpu;

	if (!is_creator(sched))
		return;
	for (size_t i = 0; i < ARRAY_SIZE(rows->last_use); i++)
		if (rows->last_use[i])
			gpu_call(sched->copier.gpu, event_destroy, rows->last_use[i]);
	if (rows->buffer)
		berth_gpu_free(sched->copier.gpu->ordinal, rows->buffer);
}

/* Ordering */

int berth_gpu_rows_record(struct berth_sched *sched, size_t micro_batch, struct gpu_stream *stream)
{
	struct gpu_rows *rows = &sched->exchange->gpu;
	struct gpu_event **event = &rows->last_use[micro_batch];
	struct gpu *gpu = sched->copier.gpu;
	int ret = *event ? 0 : gpu_call(gpu, event_create, event);

	ret = ret ?: gpu_call(gpu, event_record, *event, stream);
	rows->in_use |= (uint64_t)!ret << micro_batch;
	return ret;
}

int berth_gpu_rows_await(struct berth_sched *sched, uint64_t micro_batches, int64_t deadline)
{
	struct gpu_rows *rows = &sched->exchange->gpu;

	while (rows->in_use & micro_batches) {
		int micro_batch = __builtin_ctzll(rows->in_use & micro_batches);
		int ret = berth_sched_await_gpu(sched, rows->last_use[micro_batch], NULL, deadline);

		if (ret)
			return ret;
		rows->in_use &= ~(UINT64_C(1) << micro_batch);
	}
	return 0;
}

int berth_gpu_rows_follow(struct berth_sched *sched, size_t micro_batch,
			  const struct operation *operation)
{
	struct gpu_event *event = sched->exchange->gpu.last_use[micro_batch];
	struct gpu *gpu = sched->copier.gpu;
	int ret;

	if (!operation->has_stream)
		return berth_gpu_rows_await(sched, UINT64_C(1) << micro_batch,
					    operation->deadline
						    ?: berth_deadline(operation->timeout_ns));
	/* A repeated call must stop adding work to the stream, if it is to find the stream idle. */
	ret = gpu_call(gpu, event_query, event);
	return ret == POLL_AGAIN ? gpu_call(gpu, event_wait, event, operation->stream) : ret;
}

/* Kernels */

int berth_gpu_rows_check(const struct berth_sched *sched, const void *rows, size_t count)
{
	struct gpu_pointer pointer;
	int ret = berth_gpu_locate(rows, &pointer);

	if (!ret && pointer.memory == GPU_MEMORY_DEVICE &&
	    !berth_gpu_is_allocated(pointer, rows, count * sched->exchange->row_bytes))
		return fail(-EINVAL, "%zu rows at %p pass the end of their allocation", count,
			    rows);
	return ret;
}

char *berth_gpu_rows_outgoing(const struct berth_sched *sched, size_t session, size_t micro_batch)
{
	return sched->exchange->gpu.buffer +
	       (session * sched->layout.shape.micro_batches + micro_batch) * round_bytes(sched);
}

/* The sums of one launch. */
struct launch {
	struct gpu_row_sums sums;
	uint32_t terms;
};

static bool can_add(const struct launch *launch, const struct row_sum *sum, size_t row_bytes)
{
	return launch->sums.count < GPU_MAX_SUMS &&
	       launch->terms + sum->input.count <= GPU_MAX_TERMS &&
	       sum->output == launch->sums.output + launch->sums.count * row_bytes;
}

static void add_sum(struct launch *launch, const struct row_sum *sum)
{
	const struct weighted_rows *input = &sum->input;
	struct gpu_row_sums *sums = &launch->sums;
	uint32_t first_row;

	if (!sums->count) {
		sums->output = sum->output;
		sums->rows = input->rows;
		sums->stride = input->stride;
	}
	first_row = (input->rows - sums->rows) / input->stride;
	sums->sums[sums->count++] =
		(typeof(sums->sums[0])){ launch->terms, input->count, sum->is_copy };
	for (uint32_t i = 0; i < input->count; i++)
		sums->terms[launch->terms++] = (typeof(sums->terms[0])){
			.row = first_row + (input->indexes ? input->indexes[i] : i),
			.weight = i < input->weighted ? input->weights[i] : 1,
		};
}

int berth_gpu_rows_sum(const struct berth_sched *sched, size_t count, describe_sum_fn describe,
		       const void *arg, struct gpu_stream *stream)
{
	const struct exchange *exchange = sched->exchange;
	struct launch launch = { .sums = { .type = exchange->opts.type,
					   .hidden = exchange->opts.hidden } };
	struct gpu *gpu = sched->copier.gpu;
	struct gpu_entry entry;
	struct sum_terms terms;
	int ret = berth_gpu_enter(gpu, &entry);

	if (ret)
		return ret;
	for (size_t index = 0; !ret && index < count; index++) {
		struct row_sum sum = describe(arg, index, &terms);

		if (index && !can_add(&launch, &sum, exchange->row_bytes)) {
			ret = berth_gpu_sum_rows(gpu, &launch.sums, stream);
			launch.sums.count = launch.terms = 0;
		}
		add_sum(&launch, &sum);
	}
	ret = ret ?: berth_gpu_sum_rows(gpu, &launch.sums, stream);
	berth_gpu_leave(gpu, &entry);
	return ret;
}

int berth_gpu_rows_quantise(struct sending *sending)
{
	struct berth_sched *sched = sending->sched;
	const struct exchange *exchange = sched->exchange;
	char *output = exchange->gpu.buffer + sending->micro_batch * quantising_bytes(sched);
	struct gpu_quantisation job = {
		.output = output,
		.rows = sending->rows,
		.maxima = (uint32_t *)(output + quantised_bytes(sched)),
		.stride = sched->layout.shape.to_ffn_bytes,
		.type = exchange->opts.type,
		.hidden = exchange->opts.hidden,
		.count = sending->args.count,
		.is_fp8 = !!(exchange->opts.flags & BERTH_EXCHANGE_FP8),
	};
	struct gpu *gpu = sched->copier.gpu;
	struct gpu_entry entry;
	int ret = berth_gpu_rows_check(sched, job.rows, job.count) ?: berth_gpu_enter(gpu, &entry);

	if (ret)
		return ret;
	ret = berth_gpu_quantise(gpu, &job, sending->operation.stream);
	berth_gpu_leave(gpu, &entry);
	sending->rows = output;
	sending->stride = job.stride;
	return ret ?: berth_gpu_rows_record(sched, sending->micro_batch, sending->operation.stream);
}
