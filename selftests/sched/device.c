// SPDX-License-Identifier: MIT
/* Contexts and the exchange, with windows and rows in device memory. */
#include <berth/recovery.h>

#include "device/support.h"

#include "model.h"

#define ON_GPU .flags = BERTH_SCHED_GPU, .gpu = gpu
#define EXAMPLE SHAPE(2, 2, 1, 2, 8, ROW, ROW)
#define UPLOAD(to, ...) \
	copy_now(_metadata, gpu, to, (int32_t[]){ __VA_ARGS__ }, sizeof((int32_t[]){ __VA_ARGS__ }))

TEST_GPU(the_schedulers_run_on_a_device_window)
{
	struct berth_sched *sched = new_context(_metadata, FFN, EXAMPLE, OPTS(ON_GPU));
	struct berth_sched_context *context = context_of(_metadata, sched);
	int32_t *window = info_of(_metadata, sched).data, words[16];

	ASSERT_EQ(BERTH_SCHED_IS_DEVICE, info_of(_metadata, sched).flags);
	UPLOAD(window, 1, 55, 3, 4);
	FAILS(ETIMEDOUT, NULL, berth_sched_ffn(sched, 0, BRIEFLY));
	UPLOAD(window + 8, 1, 56, 5, 6);
	OK(berth_sched_ffn(sched, 0, PATIENCE));
	HAS(array_at(context->ffn.layer_ids_buf), 55, 56);
	HAS(array_at(context->ffn.expert_ids_buf), 3, 4, 5, 6);
	copy_now(_metadata, gpu, words, window, sizeof(words));
	HAS(words, 0, 55, 0x7f7f7f7f, 0x7f7f7f7f, 0, 0, INT32_MAX, INT32_MAX, 0, 56, 0x7f7f7f7f);
	berth_sched_close(sched);

	window = (int32_t *)new_device_memory(_metadata, gpu, MIB);
	UPLOAD(window, 1, 1, 1, 1, 7);
	sched = new_context(_metadata, ATTENTION, EXAMPLE,
			    OPTS(ON_GPU, .window = window, .window_bytes = MIB));
	FAILS(ETIMEDOUT, NULL, berth_sched_attention(sched, 0));
	UPLOAD(window, 1, 1, 1);
	OK(berth_sched_attention(sched, PATIENCE));
	copy_now(_metadata, gpu, words, window, sizeof(words));
	HAS(words, 0, 0, 1, 0, 7);
	berth_sched_close(sched);
	berth_gpu_free(gpu, window);
}

TEST_GPU(memory_of_the_wrong_kind_is_refused)
{
	char *device = new_device_memory(_metadata, gpu, MIB), *host = aligned_alloc(ROW, MIB);
	struct berth_op_opts opts = { sizeof(opts), .flags = BERTH_OP_DEVICE_MEMORY };
	struct berth_sched *sched;

	FAILS(EINVAL, "in the memory of GPU 0",
	      berth_sched_create(FFN, &EXAMPLE, OPTS(.window = device, .window_bytes = MIB), 0,
				 &sched));
	FAILS(EINVAL, "window is host memory",
	      berth_sched_create(FFN, &EXAMPLE, OPTS(ON_GPU, .window = host, .window_bytes = MIB),
				 0, &sched));
	FAILS(EINVAL, "the allocation ends",
	      berth_sched_create(FFN, &EXAMPLE,
				 OPTS(ON_GPU, .window = device, .window_bytes = 64 * MIB), 0,
				 &sched));

	sched = new_context(_metadata, ATTENTION, EXAMPLE, NULL);
	OK(berth_exchange_init(sched, MODEL(.hidden = 8, .type = BERTH_F16), 0));
	FAILS(EINVAL, "in the memory of GPU 0",
	      berth_exchange_combine(sched, NULL, device, NULL, 0));
	FAILS(EINVAL, "together", berth_exchange_combine(sched, NULL, device, &opts, 0));
	opts.flags |= BERTH_OP_STREAM;
	FAILS(EINVAL, "the rows are host memory",
	      berth_exchange_combine(sched, NULL, host, &opts, 0));
	berth_sched_close(sched);
	berth_gpu_free(gpu, device);
	free(host);
}

TEST_GPU(memory_that_cannot_be_exported_is_for_one_process)
{
	char *managed = new_managed_memory(_metadata, gpu, MIB);
	struct berth_sched *sched = new_context(
		_metadata, FFN, EXAMPLE, OPTS(ON_GPU, .window = managed, .window_bytes = MIB));

	ASSERT_EQ(BERTH_SCHED_IS_DEVICE | BERTH_SCHED_IS_PRIVATE, info_of(_metadata, sched).flags);
	berth_sched_close(sched);
	berth_gpu_free(gpu, managed);
}

/* How much the test itself has copied between the host and the GPU. */
static __thread int64_t own_host_bytes;

static void *alloc_on_device(TESTER, size_t bytes)
{
	own_host_bytes += bytes;
	return BUFFER(bytes, 0);
}

static void free_at_the_end(void *memory)
{
}

/* On the rank's stream, as a kernel would be. */
static void copy_on_stream(TESTER, void *to, const void *from, size_t bytes)
{
	own_host_bytes += bytes;
	if (bytes)
		OK(berth_gpu_copy(gpu, to, from, bytes, stream));
	OK(berth_gpu_stream_wait(gpu, stream, PATIENCE));
}

static struct memory memory_of(bool device_window, bool device_rows)
{
	struct memory memory = HOST_MEMORY;

	if (device_window) {
		memory.opts = *OPTS(ON_GPU);
		memory.on_outputs = &on_stream;
		memory.copy_window = copy_on_stream;
	}
	if (device_rows) {
		memory.on_rows = &on_stream;
		memory.alloc = alloc_on_device;
		memory.free = free_at_the_end;
		memory.copy_rows = copy_on_stream;
	}
	return memory;
}

static const struct model small = { .sessions = 1,
				    .micro_batches = 2,
				    .batch = 3,
				    .top_k = 2,
				    .shared = 1,
				    .routed = 5,
				    .hidden = 256,
				    .type = BERTH_BF16,
				    .rounds = 5 };

static void play_all_on_devices(RANK)
{
	struct model model = small;

	model.sessions = ranks / 2;
	play(_metadata, comm, model, memory_of(true, true));
	model.flags = BERTH_EXCHANGE_INT8;
	model.packed = true;
	play(_metadata, comm, model, memory_of(true, true));
	model.flags |= BERTH_EXCHANGE_EVERY_SLOT;
	model.smoothing = true;
	play(_metadata, comm, model, memory_of(true, true));
	model.smoothing = false;
	model.flags = BERTH_EXCHANGE_FP8 | BERTH_EXCHANGE_FFN_SUM;
	model.type = BERTH_F32;
	model.shared = 0;
	model.padding = true;
	play(_metadata, comm, model, memory_of(true, true));
	OK(berth_comm_synchronize(comm, PATIENCE));
}

static bool has_device_windows = true;

static void lose_an_ffn_rank(RANK)
{
	struct model model = small;

	model.replicas = true;
	model.fatal_batch = 1;
	play(_metadata, comm, model, memory_of(has_device_windows, true));
}

TEST_GPU(rounds_from_device_memory_go_to_replicas)
{
	run_both_ways(_metadata, 3, lose_an_ffn_rank, 0);
	has_device_windows = false;
	run_gpu_job(_metadata, 3, lose_an_ffn_rank, 0);
}

/* Only ids, weights and scales may cross between the host and the GPU, in either direction. */
static void play_without_the_host(TESTER, struct berth_comm *comm, struct model model)
{
	int64_t before, rows;

	model.hidden = 4096;
	model.rounds = 3;
	/* The first context checks the kernels, in host memory. */
	berth_sched_close(new_context(_metadata, FFN, EXAMPLE, OPTS(ON_GPU)));
	before = get_knob(HOST_BYTES) - own_host_bytes;
	play(_metadata, comm, model, memory_of(true, true));
	/* A round may come twice, if it is resent. */
	rows = (model.rounds + model.micro_batches) * model.batch * (model.top_k + model.shared);
	if (berth_comm_rank(comm) == berth_comm_ranks(comm) - 1)
		rows = 0;
	ASSERT_LT(get_knob(HOST_BYTES) - own_host_bytes - before,
		  (int64_t)(model.hidden + rows * scales_of(&model) * sizeof(float)));
}

static void play_each_format_without_the_host(RANK)
{
	static const uint32_t flags[] = { 0, BERTH_EXCHANGE_FFN_SUM, BERTH_EXCHANGE_INT8,
					  BERTH_EXCHANGE_FP8 | BERTH_EXCHANGE_FFN_SUM };
	struct model model = small;

	for (size_t i = 0; i < ARRAY_SIZE(flags); i++) {
		model.flags = flags[i];
		model.type = i % 3 ? BERTH_F16 : BERTH_F32;
		model.padding = i < 2;
		model.packed = i > 1;
		play_without_the_host(_metadata, comm, model);
	}
}

static uint32_t failover_flags;

static void fail_over_without_the_host(RANK)
{
	struct model model = small;

	model.flags = failover_flags;
	model.replicas = true;
	model.fatal_batch = 1;
	play_without_the_host(_metadata, comm, model);
}

TEST_STAND_IN(no_row_passes_through_host_memory)
{
	NEED_KERNEL();
	ranks_share_a_gpu = true;
	run_gpu_job(_metadata, 3, play_each_format_without_the_host, -1);
	run_gpu_job(_metadata, 3, fail_over_without_the_host, 0);
	failover_flags = BERTH_EXCHANGE_INT8 | BERTH_EXCHANGE_FFN_SUM;
	run_gpu_job(_metadata, 3, fail_over_without_the_host, 0);
}

static void check_fallback(TESTER, const char *reason)
{
	struct berth_sched *sched = new_context(_metadata, ATTENTION, EXAMPLE, OPTS(ON_GPU));

	OK(berth_exchange_init(sched, MODEL(.hidden = 8, .type = BERTH_F16), 0));
	CHECK(strstr(info_of(_metadata, sched).fallbacks, "device rows on the CPU"));
	CHECK(strstr(info_of(_metadata, sched).fallbacks, reason));
	berth_sched_close(sched);
}

TEST_STAND_IN(a_kernel_that_does_not_load_is_a_fallback)
{
	NEED_KERNEL();
	set_knob(FAIL_MODULE, CODE_INVALID);
	check_fallback(_metadata, "ModuleLoadData");
}

/* Each rank decides for itself, since both ways give the same bits. */
static void play_with_a_wrong_kernel(RANK)
{
	struct model model = small;

	if (rank != 1) {
		set_knob(SPOIL_KERNEL, 1);
		check_fallback(_metadata, "differs from the CPU's");
	}
	model.flags = BERTH_EXCHANGE_FP8 | BERTH_EXCHANGE_FFN_SUM;
	play(_metadata, comm, model, memory_of(true, true));
}

TEST_STAND_IN(a_rank_whose_kernel_is_wrong_computes_on_the_cpu)
{
	NEED_KERNEL();
	run_gpu_job(_metadata, 3, play_with_a_wrong_kernel, -1);
}

static void play_with_newcomers(RANK)
{
	struct model model = small;

	model.newcomers = true;
	model.layers = 3;
	play(_metadata, comm, model, memory_of(true, true));
}

static void be_gpu_newcomer(TESTER, int rank)
{
	struct berth_comm_opts opts = gpu_opts(rank, job_ranks);
	struct berth_comm *comm = NULL;

	OK(berth_comm_join_running(&opts, PATIENCE, &comm));
	run_gpu_rank(_metadata, comm, rank);
}

TEST_GPU(ranks_with_device_memory_are_replaced)
{
	prepare_job(2, play_with_newcomers, -1);
	replace_each_rank(_metadata, 2, be_gpu_rank, be_gpu_newcomer);
}

TEST_GPU(rows_go_from_device_to_device)
{
	run_both_ways(_metadata, 2, play_all_on_devices, -1);
}

TEST_GPU(rows_go_between_devices_over_the_network)
{
	use_loopback_tcp();
	run_gpu_job(_metadata, 4, play_all_on_devices, -1);
}

/* Each side has each mixture of kinds. */
TEST_BOTH_WAYS(windows_and_rows_may_be_of_different_kinds, 2)
{
	struct model model = small;

	model.rounds = 3;
	for (int i = 0; i < 4; i++) {
		int kinds = rank ? i : (i + 1) % 4;

		model.packed = kinds != 0 && i != 3;
		play(_metadata, comm, model, memory_of(kinds & 1, kinds & 2));
	}
	OK(berth_comm_synchronize(comm, PATIENCE));
}

/* Each side has each mixture of kinds, and a token's slots are on two FFN ranks. */
static void play_ffn_sums(RANK)
{
	struct model model = small;

	model.rounds = 3;
	for (int i = 0; i < 4; i++) {
		int kinds = (i + rank) % 4;

		model.flags = BERTH_EXCHANGE_FFN_SUM | (i == 1 || i == 2 ? BERTH_EXCHANGE_INT8 : 0);
		model.packed = i % 2;
		play(_metadata, comm, model, memory_of(kinds & 1, kinds & 2));
	}
	OK(berth_comm_synchronize(comm, PATIENCE));
}

TEST_GPU(ffn_ranks_sum_rows_of_any_kind)
{
	run_both_ways(_metadata, 3, play_ffn_sums, -1);
}

TEST_GPU(ffn_ranks_sum_rows_of_any_kind_over_the_network)
{
	use_loopback_tcp();
	run_gpu_job(_metadata, 3, play_ffn_sums, -1);
}

/* The result is written behind a long kernel, so summing early would return zeros. */
static void sum_behind_a_kernel(RANK)
{
	struct berth_sched *sched = new_context(_metadata, rank ? FFN : ATTENTION,
						SHAPE(1, 1, 1, 1, 1, ROW, ROW), OPTS(.comm = comm));
	struct berth_batch batch = { .size = sizeof(batch) };
	uint16_t token[2] = { to_half(BERTH_F16, 3), to_half(BERTH_F16, 5) };
	char *input = BUFFER(4, 0), *result = BUFFER(4, 0);
	struct gate gate = new_gate(_metadata, gpu);

	OK(berth_exchange_init(
		sched, MODEL(.flags = BERTH_EXCHANGE_FFN_SUM, .hidden = 2, .type = BERTH_F16),
		PATIENCE));
	if (rank) {
		OK(berth_exchange_batch(sched, input, &batch, &on_stream, PATIENCE));
		close_gate(_metadata, &gate, stream);
		OK(berth_gpu_copy(gpu, result, input, 4, stream));
		for (int i = 0; i < 2; i++)
			FAILS(ETIMEDOUT, NULL,
			      berth_exchange_return(sched, result, &on_stream, BRIEFLY));
		open_gate(&gate);
		OK(berth_exchange_return(sched, result, &on_stream, PATIENCE));
	} else {
		OK(berth_exchange_dispatch(sched,
					   DISPATCH(.tokens = token, .experts = (int32_t[]){ 0 },
						    .count = 1, .weights = (float[]){ 2 }),
					   NULL, PATIENCE));
		OK(berth_exchange_combine(sched, NULL, token, NULL, PATIENCE));
		CHECK(from_half(BERTH_F16, token[0]) == 6 && from_half(BERTH_F16, token[1]) == 10);
	}
	BARRIER();
	berth_sched_close(sched);
	free_gate(&gate);
}

TEST_GPU(a_return_that_sums_waits_for_its_stream_and_can_be_repeated)
{
	NEED_FEATURES(GPU_HAS_VALUES32);
	run_gpu_job(_metadata, 2, sum_behind_a_kernel, -1);
}

TEST_BOTH_WAYS(windows_in_the_callers_device_memory, 2)
{
	struct memory memory = memory_of(true, true);

	memory.opts.window = BUFFER(MIB, 0) + ROW;
	memory.opts.window_bytes = MIB - ROW;
	play(_metadata, comm, small, memory);
	OK(berth_comm_synchronize(comm, PATIENCE));
}

static struct berth_sched *open_echo(TESTER, struct berth_comm *comm)
{
	struct berth_sched *sched = new_context(_metadata, berth_comm_rank(comm) ? FFN : ATTENTION,
						SHAPE(1, 2, 1, 1, 1, ROW, ROW), OPTS(.comm = comm));

	OK(berth_exchange_init(sched, MODEL(.hidden = 2, .type = BERTH_F16), PATIENCE));
	return sched;
}

/* The first round is held up behind a long kernel, and the second overtakes it. */
static void overtake(RANK)
{
	struct berth_sched *sched = open_echo(_metadata, comm);
	struct berth_batch batch = { .size = sizeof(batch) };
	char *token = BUFFER(4, 0);
	struct gate gate = new_gate(_metadata, gpu);
	const int32_t expert = 0;

	UPLOAD(token, 11);
	if (!rank) {
		close_gate(_metadata, &gate, stream);
		OK(berth_exchange_dispatch(
			sched, DISPATCH(.tokens = token, .experts = &expert, .count = 1),
			&on_stream, PATIENCE));
		OK(berth_exchange_dispatch(
			sched, DISPATCH(.tokens = &(int32_t){ 12 }, .experts = &expert, .count = 1),
			NULL, PATIENCE));
		announce(0);
		AWAIT(1);
		open_gate(&gate);
		FINISH();
	} else {
		AWAIT(0);
		FAILS(ETIMEDOUT, "from rank 0",
		      berth_exchange_batch(sched, NULL, &batch, NULL, BRIEFLY));
		announce(1);
		for (int value = 11; value <= 12; value++) {
			OK(berth_exchange_batch(sched, NULL, &batch, NULL, PATIENCE));
			HAS(batch.inputs[0], value);
			OK(berth_exchange_return(sched, NULL, NULL, PATIENCE));
		}
	}
	BARRIER();
	berth_sched_close(sched);
	free_gate(&gate);
}

TEST_GPU(dispatch_does_not_wait_for_its_stream_and_rounds_keep_their_order)
{
	NEED_FEATURES(GPU_HAS_VALUES32);
	run_gpu_job(_metadata, 2, overtake, -1);
}

/* The scheduler's copies of the flags are queued behind the stream's wait. */
static void schedule_behind_a_wait(RANK)
{
	struct berth_sched *sched =
		new_context(_metadata, rank ? FFN : ATTENTION, SHAPE(1, 1, 1, 1, 1, ROW, ROW),
			    OPTS(ON_GPU, .comm = comm));
	struct berth_window *window = info_of(_metadata, sched).window;
	const int32_t flag = 1;

	for (int waiter = 0; waiter < 2; waiter++) {
		if (rank == waiter) {
			OK(berth_window_wait(window, !rank, BERTH_SCHED_SIGNAL, 1, NULL, &on_stream,
					     PATIENCE));
			announce(waiter);
			OK(rank ? berth_sched_ffn(sched, 0, PATIENCE)
				: berth_sched_attention(sched, PATIENCE));
			FINISH();
		} else {
			AWAIT(waiter);
			sleep_ms(20);
			OK(berth_window_put_signal(window, waiter, 0, &flag, sizeof(flag),
						   BERTH_SCHED_SIGNAL, BERTH_SIGNAL_SET, 1, NULL,
						   PATIENCE));
		}
		BARRIER();
	}
	berth_sched_close(sched);
}

TEST_ON(a_scheduler_does_not_hold_up_a_stream_that_waits, ON_CUDA | REAL_TOO)
{
	NEED_KERNEL();
	use_one_queue();
	run_both_ways(_metadata, 2, schedule_behind_a_wait, -1);
}

static void capture(RANK)
{
	struct berth_sched *sched = open_echo(_metadata, comm);
	const struct berth_dispatch *dispatch =
		DISPATCH(.tokens = BUFFER(4, 0), .experts = (int32_t[]){ 0 }, .count = 1);
	struct graph *graph;

	if (!rank) {
		begin_capture(_metadata, gpu, stream);
		FAILS(EOPNOTSUPP, "no graph",
		      berth_exchange_dispatch(sched, dispatch, &on_stream, PATIENCE));
		graph = end_capture(_metadata, gpu, stream);
		CHECK(graph);
		free_graph(_metadata, gpu, graph);
	}
	berth_sched_close(sched);
}

TEST_GPU(a_capture_is_refused_and_goes_on)
{
	run_gpu_job(_metadata, 2, capture, -1);
}

static void dispatch_without_a_gpu(RANK)
{
	struct berth_sched *sched = open_echo(_metadata, comm);
	struct berth_op_opts opts = { sizeof(opts),
				      .flags = BERTH_OP_DEVICE_MEMORY | BERTH_OP_STREAM };
	struct berth_batch batch = { .size = sizeof(batch) };
	const int32_t expert = 0;

	if (!rank) {
		FAILS(EINVAL, "BERTH_COMM_GPU",
		      berth_exchange_dispatch(
			      sched,
			      DISPATCH(.tokens = BUFFER(4, 0), .experts = &expert, .count = 1),
			      &opts, PATIENCE));
		OK(berth_exchange_dispatch(
			sched, DISPATCH(.tokens = &(int32_t){ 12 }, .experts = &expert, .count = 1),
			NULL, PATIENCE));
	} else {
		OK(berth_exchange_batch(sched, NULL, &batch, NULL, PATIENCE));
		HAS(batch.inputs[0], 12);
	}
	BARRIER();
	berth_sched_close(sched);
}

TEST_GPU(a_dispatch_that_the_communicator_refuses_is_forgotten)
{
	rank_without_gpu = 0;
	run_gpu_job(_metadata, 2, dispatch_without_a_gpu, -1);
}

TEST_HARNESS_MAIN
