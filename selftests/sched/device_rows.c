// SPDX-License-Identifier: MIT
/* The exchange's GPU kernels: their bits, and their order with later rounds. */
#include "device/support.h"

#include "support.h"

static const enum berth_type row_types[] = { BERTH_F32, BERTH_F16, BERTH_BF16 };

/* The values include denormals, infinities and NaNs. */
static void check_combine(TESTER, enum berth_type type, uint32_t tokens, uint32_t slots,
			  uint32_t hidden)
{
	size_t row_bytes = hidden * value_bytes(type), stride = align_up(row_bytes, ROW);
	size_t rows = (size_t)tokens * slots, bytes = tokens * row_bytes;
	struct berth_sched *sched = new_context(_metadata, ATTENTION,
						SHAPE(1, 1, tokens, slots, slots, ROW * 64, stride),
						OPTS(.flags = BERTH_SCHED_GPU, .gpu = gpu));
	char *window = info_of(_metadata, sched).data, *results = malloc(rows * stride);
	char *expected = new_pattern(_metadata, bytes + 4, 1), *got = malloc(bytes + 4);
	char *output = new_device_memory(_metadata, gpu, bytes + 4);
	float *weights = malloc(rows * sizeof(*weights));
	int32_t *flags = malloc(rows * sizeof(*flags));
	uint64_t state = test_seed();

	CHECK(results && got && weights && flags);
	OK(berth_exchange_init(sched, MODEL(.hidden = hidden, .type = type, .shared_experts = 1),
			       0));
	CHECK(!strstr(info_of(_metadata, sched).fallbacks, "on the CPU"));
	fill_elements(type, results, rows * stride / value_bytes(type), test_seed());
	for (size_t i = 0; i < rows; i++) {
		weights[i] = i == 4 ? NAN : i == 6 ? 0x1p-130F : random_float(&state);
		flags[i] = 1;
	}
	copy_now(_metadata, gpu, window + align_up(rows * sizeof(*flags), ROW), results,
		 rows * stride);
	copy_now(_metadata, gpu, window, flags, rows * sizeof(*flags));
	copy_now(_metadata, gpu, output, expected, bytes + 4);
	OK(berth_exchange_combine(sched, weights, output, &on_stream, PATIENCE));
	OK(berth_gpu_stream_wait(gpu, stream, PATIENCE));
	copy_now(_metadata, gpu, got, output, bytes + 4);
	for (size_t token = 0; token < tokens; token++)
		reference_combine(type, expected + token * row_bytes,
				  results + token * slots * stride, stride / value_bytes(type),
				  weights + token * (slots - 1), slots - 1, slots, hidden);
	ASSERT_EQ(0, memcmp(got, expected, bytes + 4))
	TH_LOG("type %d, %u tokens of %u slots and %u values", type, tokens, slots, hidden);
	berth_sched_close(sched);
	berth_gpu_free(gpu, output);
	free(results);
	free(expected);
	free(got);
	free(weights);
	free(flags);
}

static void open_stream(TESTER)
{
	stream = new_stream(_metadata, gpu);
	on_stream = (struct berth_op_opts){ .size = sizeof(on_stream),
					    .flags = BERTH_OP_DEVICE_MEMORY | BERTH_OP_STREAM,
					    .stream = stream };
}

TEST_GPU(sums_have_the_bits_of_the_host)
{
	NEED_KERNEL();
	open_stream(_metadata);
	for (size_t i = 0; i < ARRAY_SIZE(row_types); i++)
		check_combine(_metadata, row_types[i], 4, 3, 2 * 1024 + 13);
	/* Each of these takes several launches. */
	check_combine(_metadata, BERTH_BF16, GPU_MAX_SUMS + 3, 2, 24);
	check_combine(_metadata, BERTH_F32, GPU_MAX_TERMS / 64 + 2, 64, 5);
	berth_gpu_stream_close(gpu, stream);
}

#define QUANTISED_ROWS 6

/* The rows have any bits, ordinary numbers, ties, small numbers, zeros, and one large number. */
static void fill_tokens(enum berth_type type, char *tokens, size_t hidden)
{
	uint64_t state = test_seed();

	fill_elements(type, tokens, hidden, state);
	for (size_t i = 0; i < hidden; i++) {
		const float values[] = { random_float(&state), i ? (float)(i % 500) / 2 - 125 : 127,
					 random_float(&state) * 0x1p-16F, i % 2 ? -0.0F : 0,
					 i == hidden - 1 ? 60000 : random_float(&state) * 4 };

		for (size_t row = 1; row < QUANTISED_ROWS; row++)
			set_value(type, tokens, row * hidden + i, values[row - 1]);
	}
}

/* The bytes between the rows are compared too. */
static void check_quantisation(TESTER, enum berth_type type, bool fp8, size_t hidden)
{
	size_t row_bytes = hidden * value_bytes(type), scale_bytes = 4 * count_scales(fp8, hidden);
	size_t stride = align_up(hidden + scale_bytes + 1, ROW), bytes = QUANTISED_ROWS * stride;
	char *tokens = malloc(QUANTISED_ROWS * row_bytes), *got = malloc(bytes);
	char *expected = new_pattern(_metadata, bytes, 1);
	char *memory = new_device_memory(_metadata, gpu, 8 * bytes);
	struct gpu_quantisation job = { memory,
					memory + 2 * bytes,
					(uint32_t *)(memory + bytes),
					stride,
					type,
					hidden,
					QUANTISED_ROWS,
					.is_fp8 = fp8 };
	struct gpu *device = gpu_at(_metadata, gpu);
	struct gpu_entry entry;
	float scales[64];

	CHECK(tokens && got);
	fill_tokens(type, tokens, hidden);
	OK(berth_gpu_copy(gpu, memory, expected, bytes, stream));
	OK(berth_gpu_copy(gpu, memory + 2 * bytes, tokens, QUANTISED_ROWS * row_bytes, stream));
	OK(berth_gpu_enter(device, &entry));
	OK(berth_gpu_quantise(device, &job, stream));
	berth_gpu_leave(device, &entry);
	OK(berth_gpu_copy(gpu, got, memory, bytes, stream));
	OK(berth_gpu_stream_wait(gpu, stream, PATIENCE));
	for (size_t row = 0; row < QUANTISED_ROWS; row++) {
		reference_quantise(type, fp8, (int8_t *)expected + row * stride, scales,
				   tokens + row * row_bytes, NULL, hidden);
		memcpy(expected + row * stride + hidden, scales, scale_bytes);
	}
	ASSERT_EQ(0, memcmp(got, expected, bytes))
	TH_LOG("type %d to %s, %zu values", type, fp8 ? "FP8" : "int8", hidden);
	berth_gpu_free(gpu, memory);
	free(tokens);
	free(expected);
	free(got);
}

TEST_GPU(quantised_rows_have_the_bits_of_the_host)
{
	static const size_t lengths[] = { 1, 256, 4096 + 131 };

	NEED_KERNEL();
	open_stream(_metadata);
	OK(berth_gpu_load_kernels(gpu_at(_metadata, gpu)));
	for (size_t i = 0; i < ARRAY_SIZE(row_types); i++)
		for (size_t j = 0; j < 2 * ARRAY_SIZE(lengths); j++)
			check_quantisation(_metadata, row_types[i], j % 2, lengths[j / 2]);
	berth_gpu_stream_close(gpu, stream);
}

/* A round is one token of one f32, which its only expert returns unchanged. */
static struct berth_sched *open_echo(TESTER, struct berth_comm *comm, uint32_t micro_batches,
				     uint32_t flags)
{
	struct berth_sched *sched =
		new_context(_metadata, berth_comm_rank(comm) ? FFN : ATTENTION,
			    SHAPE(1, micro_batches, 1, 1, 1, ROW, ROW),
			    OPTS(.flags = BERTH_SCHED_GPU, .comm = comm, .gpu = gpu));

	OK(berth_exchange_init(sched, MODEL(.flags = flags, .hidden = 1, .type = BERTH_F32),
			       PATIENCE));
	return sched;
}

static const float two = 2;

static int send_token(struct berth_sched *sched, const void *token, const float *weight,
		      const struct berth_op_opts *opts, int64_t timeout_ns)
{
	return berth_exchange_dispatch(sched,
				       DISPATCH(.tokens = token, .experts = (int32_t[]){ 0 },
						.count = 1, .weights = weight),
				       opts, timeout_ns);
}

/* The result is written at once, whatever holds up the stream of @opts. */
static void echo(TESTER, struct berth_sched *sched, const struct berth_op_opts *opts)
{
	struct berth_batch batch = { .size = sizeof(batch) };

	OK(berth_exchange_batch(sched, NULL, &batch, NULL, PATIENCE));
	copy_now(_metadata, gpu, batch.outputs[0], batch.inputs[0], sizeof(float));
	OK(berth_exchange_return(sched, NULL, opts, PATIENCE));
}

static float read_value(TESTER, const void *memory)
{
	float value = 0;

	copy_now(_metadata, gpu, &value, memory, sizeof(value));
	return value;
}

static void run_with_own_queues(TESTER, void (*body)(RANK))
{
	NEED_KERNEL();
	setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
	setenv("GPU_MAX_HW_QUEUES", "32", 1);
	run_gpu_job(_metadata, 2, body, -1);
}

/* The next round would overwrite the results, which the held-up kernel has yet to read. */
static void reuse_behind_a_sum(RANK)
{
	struct berth_sched *sched = open_echo(_metadata, comm, 1, 0);
	struct berth_batch batch = { .size = sizeof(batch) };
	struct berth_op_opts on_other = on_stream;
	struct gate gate = new_gate(_metadata, gpu);
	float *token = (float *)BUFFER(4, 0), *outputs = (float *)BUFFER(8, 0);

	on_other.stream = new_stream(_metadata, gpu);
	copy_now(_metadata, gpu, token, &(float){ 5 }, sizeof(*token));
	if (rank) {
		echo(_metadata, sched, &on_stream);
		AWAIT(0);
		FAILS(ETIMEDOUT, NULL, berth_exchange_batch(sched, NULL, &batch, NULL, BRIEFLY));
		announce(1);
		echo(_metadata, sched, &on_stream);
	} else {
		OK(send_token(sched, &(float){ 3 }, NULL, NULL, PATIENCE));
		close_gate(_metadata, &gate, stream);
		OK(berth_exchange_combine(sched, &two, outputs, &on_stream, PATIENCE));
		FAILS(ETIMEDOUT, "work on GPU", send_token(sched, &two, NULL, NULL, BRIEFLY));
		OK(send_token(sched, token, NULL, &on_other, PATIENCE));
		announce(0);
		AWAIT(1);
		open_gate(&gate);
		OK(berth_exchange_combine(sched, &two, outputs + 1, &on_stream, PATIENCE));
		FINISH();
		CHECK(read_value(_metadata, outputs) == 6 &&
		      read_value(_metadata, outputs + 1) == 10);
	}
	BARRIER();
	berth_sched_close(sched);
	berth_gpu_stream_close(gpu, on_other.stream);
	free_gate(&gate);
}

TEST_STAND_IN(a_micro_batch_is_reused_only_after_its_sum_has_run)
{
	run_with_own_queues(_metadata, reuse_behind_a_sum);
}

/* The second batch is written and returned while the sum of the first is held up. */
static void overtake_a_sum(RANK)
{
	struct berth_sched *sched = open_echo(_metadata, comm, 2, BERTH_EXCHANGE_FFN_SUM);
	struct berth_op_opts on_other = on_stream;
	struct gate gate = new_gate(_metadata, gpu);
	float first = 3, second = 5;

	on_other.stream = new_stream(_metadata, gpu);
	if (rank) {
		close_gate(_metadata, &gate, stream);
		echo(_metadata, sched, &on_stream);
		echo(_metadata, sched, &on_other);
		OK(berth_gpu_stream_wait(gpu, on_other.stream, PATIENCE));
		open_gate(&gate);
	} else {
		OK(send_token(sched, &first, &two, NULL, PATIENCE));
		OK(send_token(sched, &second, &two, NULL, PATIENCE));
		OK(berth_exchange_combine(sched, NULL, &first, NULL, PATIENCE));
		OK(berth_exchange_combine(sched, NULL, &second, NULL, PATIENCE));
		CHECK(first == 6 && second == 10);
	}
	BARRIER();
	berth_sched_close(sched);
	berth_gpu_stream_close(gpu, on_other.stream);
	free_gate(&gate);
}

TEST_STAND_IN(a_return_that_sums_on_the_gpu_does_not_wait_for_its_stream)
{
	run_with_own_queues(_metadata, overtake_a_sum);
}

static void pass_short_buffers(RANK)
{
	struct berth_sched *sched =
		open_echo(_metadata, comm, 1, BERTH_EXCHANGE_INT8 | BERTH_EXCHANGE_FFN_SUM);
	struct berth_batch batch = { .size = sizeof(batch) };
	char *row = BUFFER(4, 0);

	if (rank) {
		OK(berth_exchange_batch(sched, NULL, &batch, NULL, PATIENCE));
		copy_now(_metadata, gpu, row, &two, sizeof(two));
		FAILS(EINVAL, "pass the end",
		      berth_exchange_return(sched, row + 4, &on_stream, PATIENCE));
		OK(berth_exchange_return(sched, row, &on_stream, PATIENCE));
	} else {
		FAILS(EINVAL, "pass the end",
		      send_token(sched, row + 4, &two, &on_stream, PATIENCE));
		OK(send_token(sched, row, &two, &on_stream, PATIENCE));
		FAILS(EINVAL, "pass the end",
		      berth_exchange_combine(sched, NULL, row + 4, &on_stream, PATIENCE));
		OK(berth_exchange_combine(sched, NULL, row, &on_stream, PATIENCE));
		FINISH();
		CHECK(read_value(_metadata, row) == 4);
	}
	BARRIER();
	berth_sched_close(sched);
}

TEST_STAND_IN(no_kernel_runs_on_a_buffer_that_is_too_short)
{
	NEED_KERNEL();
	run_gpu_job(_metadata, 2, pass_short_buffers, -1);
}

TEST_HARNESS_MAIN
