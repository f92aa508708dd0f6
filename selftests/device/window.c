// SPDX-License-Identifier: MIT
/* Windows in device memory and in the caller's own, and using them on streams. */
#include "support.h"

#define PART_BYTES (MIB + 64)

static struct berth_window *create(TESTER, struct berth_comm *comm, size_t bytes,
				   struct berth_window_opts opts, char **own)
{
	struct berth_window *window = NULL;

	opts.size = sizeof(opts);
	OK(berth_window_create(comm, bytes, &opts, PATIENCE, &window));
	OK(berth_window_part(window, berth_comm_rank(comm), (void **)own, NULL));
	return window;
}

#define WINDOW(bytes, own, ...) \
	create(_metadata, comm, bytes, (struct berth_window_opts){ __VA_ARGS__ }, own)
#define DEVICE_WINDOW(bytes, own) WINDOW(bytes, own, .flags = BERTH_WINDOW_DEVICE_MEMORY)

static char *part_of(TESTER, struct berth_window *window, int peer)
{
	void *data;

	OK(berth_window_part(window, peer, &data, NULL));
	return data;
}

/* Each puts a pattern in the next one's part, on its stream, and waits for its own. */
static void pass_round(RANK, struct berth_window *window, char *own, uint64_t seed)
{
	int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
	char *source = BUFFER(PART_BYTES - 8, seed + rank), *copy = BUFFER(PART_BYTES - 8, 0);

	OK(berth_window_put_signal(window, next, 8, source, PART_BYTES - 8, 1, BERTH_SIGNAL_SET,
				   seed, &on_stream, PATIENCE));
	OK(berth_window_wait(window, previous, 1, seed, NULL, &on_stream, PATIENCE));
	OK(berth_gpu_copy(gpu, copy, own + 8, PART_BYTES - 8, stream));
	FINISH();
	HOLDS(copy, PART_BYTES - 8, seed + previous);
	BARRIER();
}

TEST_BOTH_WAYS(puts_go_between_device_parts, 3)
{
	char *own, zeros[64];
	struct berth_window *window = DEVICE_WINDOW(PART_BYTES, &own);

	copy_now(_metadata, gpu, zeros, own + PART_BYTES - sizeof(zeros), sizeof(zeros));
	CHECK(!memcmp(zeros, (char[sizeof(zeros)]){ 0 }, sizeof(zeros)));
	for (int peer = 0; peer < ranks; peer++) {
		ASSERT_EQ(BERTH_MEMORY_DEVICE, berth_window_memory(window, peer));
		ASSERT_EQ(peer == rank || is_p2p(_metadata, comm, peer),
			  !!part_of(_metadata, window, peer));
	}
	BARRIER();
	pass_round(_metadata, comm, rank, ranks, window, own, 10);
	pass_round(_metadata, comm, rank, ranks, window, own, 20);
}

static void put_over_the_network(RANK)
{
	char *own;
	struct berth_window *window = DEVICE_WINDOW(PART_BYTES, &own);

	CHECK_TEXT(peer_info(_metadata, comm, !rank).transport, "net");
	CHECK(!part_of(_metadata, window, !rank));
	pass_round(_metadata, comm, rank, ranks, window, own, 10);
}

TEST_GPU(puts_go_between_device_parts_on_different_hosts)
{
	use_network();
	run_gpu_job(_metadata, 2, put_over_the_network, -1);
}

static void exchange_by_pointer(RANK)
{
	char *own;
	struct berth_window *window = DEVICE_WINDOW(PART_BYTES, &own);

	pass_round(_metadata, comm, rank, ranks, window, own, 10);
	if (is_p2p(_metadata, comm, !rank))
		HOLDS(part_of(_metadata, window, !rank) + 8, PART_BYTES - 8, 10 + rank);
	if (on_stand_in()) {
		CHECK(is_p2p(_metadata, comm, !rank));
		ASSERT_EQ(0, get_knob(IPC_OPENS));
	}
	BARRIER();
}

TEST_GPU(ranks_of_one_process_use_plain_pointers)
{
	run_gpu_job_in_threads(_metadata, 2, exchange_by_pointer);
}

static void exchange_in_host_parts(RANK)
{
	char *own, *source = BUFFER(PART_BYTES, rank);
	struct berth_window *window = new_window(_metadata, comm, PART_BYTES, &own);

	ASSERT_EQ(BERTH_MEMORY_HOST, berth_window_memory(window, !rank));
	OK(berth_window_put(window, !rank, 0, source, PART_BYTES, &on_stream, PATIENCE));
	OK(berth_window_put_signal(window, !rank, 0, NULL, 0, 0, BERTH_SIGNAL_ADD, 1, &on_stream,
				   PATIENCE));
	OK(berth_window_wait(window, !rank, 0, 1, NULL, NULL, PATIENCE));
	CHECK(has_pattern(own, PART_BYTES, !rank));
	FINISH();
	BARRIER();
}

static void exchange_directly(RANK)
{
	char *own;
	struct berth_window *window = DEVICE_WINDOW(PART_BYTES, &own);

	pass_round(_metadata, comm, rank, ranks, window, own, 10);
	exchange_in_host_parts(_metadata, comm, rank, ranks);
}

TEST_STAND_IN(direct_puts_depend_on_no_other_stream)
{
	use_one_queue();
	run_gpu_job(_metadata, 2, exchange_directly, -1);
}

static void stage_for_want_of_registration(RANK)
{
	struct berth_window_info info = { .size = sizeof(info) };
	char *own, *source = BUFFER(PART_BYTES, rank);
	struct berth_window *window;

	set_knob(FAIL_REGISTER, 2);
	window = new_window(_metadata, comm, PART_BYTES, &own);
	set_knob(FAIL_REGISTER, 0);
	OK(berth_window_info(window, &info));
	CHECK_TEXT(info.fallbacks, "puts from the GPU are staged");
	OK(berth_window_put_signal(window, !rank, 0, source, PART_BYTES, 0, BERTH_SIGNAL_SET, 1,
				   &on_stream, PATIENCE));
	OK(berth_window_wait(window, !rank, 0, 1, NULL, NULL, PATIENCE));
	CHECK(has_pattern(own, PART_BYTES, !rank));
	FINISH();
	BARRIER();
}

TEST_STAND_IN(a_window_that_cannot_be_registered_is_staged_to)
{
	run_gpu_job(_metadata, 2, stage_for_want_of_registration, -1);
}

static void put_from_the_host(RANK)
{
	char *own, *source = new_pattern(_metadata, PART_BYTES, 5);
	struct berth_window *window = rank ? DEVICE_WINDOW(PART_BYTES, &own) : WINDOW(0, &own);

	if (!rank) {
		CHECK(!part_of(_metadata, window, 1) && !berth_gpu_is_loaded());
		AWAIT(0);
		OK(berth_window_put_signal(window, 1, 0, source, PART_BYTES, 3, BERTH_SIGNAL_SET, 9,
					   NULL, PATIENCE));
	} else {
		/* It makes no call meanwhile. */
		OK(berth_window_wait(window, 0, 3, 9, NULL, &on_stream, PATIENCE));
		IS_HELD();
		announce(0);
		FINISH();
		HOLDS(own, PART_BYTES, 5);

		fill_pattern(source, PART_BYTES, 6);
		OK(berth_window_put(window, 1, 0, source, PART_BYTES, NULL, PATIENCE));
		HOLDS(own, PART_BYTES, 6);
	}
	free(source);
	BARRIER();
}

TEST_GPU(a_rank_without_a_gpu_puts_in_a_device_part)
{
	rank_without_gpu = 0;
	run_gpu_job(_metadata, 2, put_from_the_host, -1);
}

TEST_JOB(a_window_lies_in_the_ranks_regions, 3)
{
	char *own, *source = new_pattern(_metadata, 5000, rank), *start;
	int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
	int fds = count_fds(), threads = count_threads();
	struct berth_region *region = NULL;
	struct berth_window *window;

	OK(berth_region_create(NULL, MIB, NULL, &region));
	start = berth_region_data(region);
	fill_pattern(start, MIB, 99);
	window = rank == 2 ? WINDOW(5000, &own)
			   : WINDOW(5000, &own, .region = region, .memory = start + 100);
	CHECK(rank == 2 || (own == start + 100 && has_pattern(start, MIB, 99)));
	BARRIER();
	OK(berth_window_put_signal(window, next, 0, source, 5000, 0, BERTH_SIGNAL_SET, 1, NULL, 0));
	OK(berth_window_wait(window, previous, 0, 1, NULL, NULL, PATIENCE));
	CHECK(has_pattern(own, 5000, previous));
	CHECK(has_pattern(part_of(_metadata, window, next), 5000, rank));
	berth_window_close(window);
	berth_region_close(region);
	free(source);
	EVENTUALLY(count_fds() <= fds && count_threads() <= threads);
	CHECK(!berth_gpu_is_loaded());
	BARRIER();
}

TEST_JOB(other_memory_is_refused_on_all_ranks, 2)
{
	struct berth_window_opts opts = { .size = sizeof(opts) };
	struct berth_window *window;
	char memory[64];

	opts.memory = rank ? memory : NULL;
	FAILS(EMEDIUMTYPE, rank ? "not in a region" : "rank 1",
	      berth_window_create(comm, sizeof(memory), &opts, PATIENCE, &window));
	opts.memory = NULL;
	opts.flags = rank ? BERTH_WINDOW_DEVICE_MEMORY : 0;
	FAILS(EINVAL, rank ? "BERTH_COMM_GPU" : "rank 1",
	      berth_window_create(comm, 64, &opts, PATIENCE, &window));
	opts.flags = 0;
	OK(berth_region_create(NULL, 4096, NULL, &opts.region));
	FAILS(EINVAL, "do not lie in the region",
	      berth_window_create(comm, MIB, &opts, PATIENCE, &window));
	berth_region_close(opts.region);
	BARRIER();
}

TEST_JOB(a_consuming_wait_takes_its_value_off, 1)
{
	struct berth_op_opts consume = { .size = sizeof(consume), .flags = BERTH_OP_CONSUME };
	char *own;
	struct berth_window *window = new_window(_metadata, comm, 0, &own);
	uint64_t seen;

	OK(berth_window_put_signal(window, 0, 0, NULL, 0, 0, BERTH_SIGNAL_ADD, 5, NULL, 0));
	OK(berth_window_wait(window, 0, 0, 3, &seen, &consume, 0));
	ASSERT_EQ(5, seen);
	FAILS(ETIMEDOUT, "it is 2", berth_window_wait(window, 0, 0, 3, NULL, &consume, 0));
	OK(berth_window_wait(window, 0, 0, 2, NULL, &consume, 0));
	FAILS(EINVAL, "flags", berth_barrier(comm, &consume, PATIENCE));
}

static void use_supplied_memory(RANK)
{
	char *pool = BUFFER(4 * PART_BYTES, 3), *first, *second, *own;
	int64_t opens = on_stand_in() ? get_knob(IPC_OPENS) : 0;
	struct berth_window *one = WINDOW(PART_BYTES, &first, .memory = pool + 512);
	struct berth_window *two = WINDOW(PART_BYTES, &second, .memory = pool + 2 * PART_BYTES);
	struct berth_window_opts opts = { .size = sizeof(opts) };
	struct berth_window *window;

	CHECK(first == pool + 512 && second == pool + 2 * PART_BYTES);
	HOLDS(pool, 4 * PART_BYTES, 3);
	if (on_stand_in())
		ASSERT_EQ(opens + 1, get_knob(IPC_OPENS));
	BARRIER();
	pass_round(_metadata, comm, rank, ranks, one, first, 10);
	berth_window_close(one);
	pass_round(_metadata, comm, rank, ranks, two, second, 20);
	berth_window_close(two);

	OK(berth_region_create(NULL, PART_BYTES, NULL, &opts.region));
	window = WINDOW(PART_BYTES, &own, .region = opts.region);
	OK(berth_window_put_signal(window, !rank, 0, second + 8, PART_BYTES - 8, 0,
				   BERTH_SIGNAL_SET, 1, &on_stream, PATIENCE));
	OK(berth_window_wait(window, !rank, 0, 1, NULL, NULL, PATIENCE));
	CHECK(has_pattern(own, PART_BYTES - 8, 20 + rank));
	FINISH();
	berth_window_close(window);
	berth_region_close(opts.region);

	opts = (struct berth_window_opts){ .size = sizeof(opts) };
	opts.memory = rank ? pool : new_managed_memory(_metadata, gpu, 4096);
	FAILS(EMEDIUMTYPE, NULL, berth_window_create(comm, 4096, &opts, PATIENCE, &window));
	if (!rank)
		berth_gpu_free(gpu, opts.memory);
}

TEST_GPU(windows_lie_inside_the_callers_allocation_or_region)
{
	run_gpu_job(_metadata, 2, use_supplied_memory, -1);
}

/* The drivers are apt to hand the same address out again. */
static void free_and_allocate_again(RANK)
{
	for (int round = 1; round <= 3; round++) {
		char *memory = new_device_memory(_metadata, gpu, 2 * MIB), *own;
		struct berth_window *window = WINDOW(PART_BYTES, &own, .memory = memory);

		pass_round(_metadata, comm, rank, ranks, window, own, 10 * round);
		berth_window_close(window);
		BARRIER();
		berth_gpu_free(gpu, memory);
	}
}

TEST_GPU(a_reused_address_is_mapped_afresh)
{
	run_gpu_job(_metadata, 2, free_and_allocate_again, -1);
}

static void use_mapped_memory(RANK)
{
	char *memory = new_mapped_memory(_metadata, gpu, 2, true), *own;
	struct berth_window_opts opts = { .size = sizeof(opts) };
	struct berth_window_info info = { .size = sizeof(info) };
	struct berth_window *window =
		WINDOW(PART_BYTES, &own, .memory = memory + MAPPED_PIECE + 256);
	bool direct = is_p2p(_metadata, comm, !rank);

	ASSERT_EQ(direct, !!part_of(_metadata, window, !rank));
	if (on_stand_in())
		ASSERT_EQ(2 + 1, get_knob(FD_MAPPINGS));
	pass_round(_metadata, comm, rank, ranks, window, own, 10);
	berth_window_close(window);
	if (on_stand_in())
		ASSERT_EQ(2, get_knob(FD_MAPPINGS));

	window = WINDOW(PART_BYTES, &own, .memory = memory + MAPPED_PIECE - 256);
	OK(berth_window_info(window, &info));
	CHECK(!direct || strstr(info.fallbacks, "do not lie in one allocation"));
	pass_round(_metadata, comm, rank, ranks, window, own, 20);
	berth_window_close(window);
	free_mapped_memory(_metadata, gpu, memory, 2);

	opts.memory = new_mapped_memory(_metadata, gpu, 1, false);
	FAILS(EMEDIUMTYPE, "exported", berth_window_create(comm, 4096, &opts, PATIENCE, &window));
	free_mapped_memory(_metadata, gpu, opts.memory, 1);
}

TEST_ON(mapped_memory_is_passed_as_an_fd, ON_CUDA | REAL_TOO)
{
	NEED_FEATURES(GPU_HAS_FD_MEMORY);
	run_gpu_job(_metadata, 2, use_mapped_memory, -1);
}

static void fail_to_export(RANK)
{
	struct berth_window_opts strict = {
		.size = sizeof(strict), .flags = BERTH_WINDOW_DEVICE_MEMORY | BERTH_WINDOW_STRICT
	};
	struct berth_window_info info = { .size = sizeof(info) };
	struct berth_window *window;
	char *own;

	set_knob(FAIL_IPC_EXPORT, rank);
	window = DEVICE_WINDOW(PART_BYTES, &own);
	OK(berth_window_info(window, &info));
	ASSERT_EQ(rank, !!part_of(_metadata, window, !rank));
	CHECK(rank || strstr(info.fallbacks, "IpcGetMemHandle"));
	pass_round(_metadata, comm, rank, ranks, window, own, 10);
	FAILS(EIO, NULL, berth_window_create(comm, 64, &strict, PATIENCE, &window));
}

TEST_STAND_IN(a_part_that_cannot_be_exported_is_reached_through_its_owner)
{
	run_gpu_job(_metadata, 2, fail_to_export, -1);
}

static void close_in_turn(RANK)
{
	char *own, *source = BUFFER(4096, 1);
	int64_t before = get_knob(ALLOCATIONS), drains;
	struct berth_window *first = DEVICE_WINDOW(4096, &own), *second = WINDOW(0, &own);

	if (rank) {
		/* Its owner has closed, but must not have freed it. */
		AWAIT(0);
		OK(berth_window_put(first, 0, 0, source, 4096, &on_stream, PATIENCE));
		FINISH();
		berth_window_close(first);
		OK(berth_window_put_signal(second, 0, 0, NULL, 0, 0, BERTH_SIGNAL_SET, 1, NULL, 0));
	} else {
		OK(berth_window_wait(second, 1, 0, 1, NULL, &on_stream, PATIENCE));
		drains = get_knob(DRAINS);
		berth_window_close(first);
		ASSERT_EQ(drains, get_knob(DRAINS));
		announce(0);
		FINISH();
		berth_window_close(second);
	}
	BARRIER();
	berth_window_close(rank ? second : NULL);
	ASSERT_EQ(before, get_knob(ALLOCATIONS));
}

TEST_STAND_IN(nothing_is_freed_under_a_waiting_stream_or_a_peer)
{
	run_gpu_job(_metadata, 2, close_in_turn, -1);
}

#define REPLAYS 20

/* A decode loop: the token goes round, and each rank keeps a copy for its next turn. */
static void replay(RANK)
{
	char *own, *token = BUFFER(4096, 0);
	struct berth_window *window = DEVICE_WINDOW(4096, &own);
	struct berth_op_opts consume = on_stream;
	struct graph *graph;

	consume.flags |= BERTH_OP_CONSUME;
	begin_capture(_metadata, gpu, stream);
	FAILS(EOPNOTSUPP, "captured", berth_send(comm, !rank, token, 8, &on_stream, PATIENCE));
	FAILS(EOPNOTSUPP, "captured",
	      berth_recv(comm, !rank, token, 8, NULL, &on_stream, PATIENCE));
	FAILS(EOPNOTSUPP, "captured", berth_broadcast(comm, token, 8, 0, &on_stream, PATIENCE));
	for (int turn = 0; turn < 2; turn++) {
		if (turn == rank)
			OK(berth_window_put_signal(window, !rank, 0, rank ? own : token, 4096, 0,
						   BERTH_SIGNAL_ADD, 1, &on_stream, PATIENCE));
		else
			OK(berth_window_wait(window, !rank, 0, 1, NULL, &consume, PATIENCE));
	}
	graph = end_capture(_metadata, gpu, stream);
	CHECK(graph);
	BARRIER();
	FAILS(ETIMEDOUT, "it is 0", berth_window_wait(window, !rank, 0, 1, NULL, NULL, BRIEFLY));
	BARRIER();

	for (int i = 0; rank && i < REPLAYS; i++)
		launch_graph(_metadata, gpu, graph, stream);
	for (int i = 1; !rank && i <= REPLAYS; i++) {
		fill_device(_metadata, gpu, token, 4096, i);
		launch_graph(_metadata, gpu, graph, stream);
		OK(berth_gpu_stream_wait(gpu, stream, PATIENCE));
		HOLDS(own, 4096, i);
	}
	FINISH();
	BARRIER();

	/* Replays that are queued when the window closes all get through. */
	if (rank) {
		launch_graph(_metadata, gpu, graph, stream);
		launch_graph(_metadata, gpu, graph, stream);
		IS_HELD();
		berth_window_close(window);
		IS_LET_GO(ECANCELED, "window was closed");
	}
	free_graph(_metadata, gpu, graph);
	BARRIER();
}

TEST_ON(a_graph_signals_and_waits_at_each_replay, ON_CUDA | REAL_TOO)
{
	NEED_FEATURES(GPU_CAPTURES_VALUES | GPU_HAS_VALUES64);
	run_both_ways(_metadata, 2, replay, -1);
}

static void capture_in_vain(RANK)
{
	char *own;
	struct berth_window *window = WINDOW(0, &own);
	struct graph *graph;

	begin_capture(_metadata, gpu, stream);
	FAILS(EOPNOTSUPP, "this driver",
	      berth_window_put_signal(window, 0, 0, NULL, 0, 0, BERTH_SIGNAL_ADD, 1, &on_stream,
				      0));
	FAILS(EOPNOTSUPP, "this driver", berth_window_wait(window, 0, 0, 1, NULL, &on_stream, 0));
	graph = end_capture(_metadata, gpu, stream);
	CHECK(graph);
	free_graph(_metadata, gpu, graph);
	FAILS(ETIMEDOUT, "it is 0", berth_window_wait(window, 0, 0, 1, NULL, NULL, BRIEFLY));
}

TEST_ON(a_driver_that_cannot_capture_waits_refuses_them, ON_HIP | REAL_TOO)
{
	run_gpu_job(_metadata, 1, capture_in_vain, -1);
}

TEST_HARNESS_MAIN
