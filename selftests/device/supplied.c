// SPDX-License-Identifier: MIT
/* Windows over the caller's own memory. */
#include "windows.h"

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

	OK(berth_region_create(NULL, 2 * MIB, NULL, &opts.region));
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

static struct gate gate;

static void *open_gate_later(void *arg)
{
	sleep_ms(20);
	open_gate(&gate);
	return NULL;
}

static int own_rank;

static void *signal_later(void *window)
{
	usleep(BRIEFLY / 1000);
	if (berth_window_put_signal(window, own_rank, 0, NULL, 0, 0, BERTH_SIGNAL_SET, 1, NULL,
				    PATIENCE))
		abort();
	return NULL;
}

/* Each rank has a request and a graph that are idle, and a put that its stream has yet to reach. */
static void close_with_operations_pending(RANK)
{
	char *memory = BUFFER(PART_BYTES, 0), *word = BUFFER(8, 0), *own;
	int64_t mappings = get_knob(IPC_MAPPINGS), start;
	struct berth_window *other = WINDOW(0, &own);
	struct berth_window *window = WINDOW(PART_BYTES, &own, .memory = memory);
	struct berth_request *request;
	struct graph *graph;
	pthread_t opener;

	own_rank = rank;
	gate = new_gate(_metadata, gpu);
	OK(berth_irecv(comm, !rank, word, 8, &on_stream, &request));
	begin_capture(_metadata, gpu, stream);
	OK(berth_window_wait(other, !rank, 0, 1, NULL, &on_stream, PATIENCE));
	graph = end_capture(_metadata, gpu, stream);
	close_gate(_metadata, &gate, stream);
	OK(berth_window_put(window, !rank, 0, word, 8, &on_stream, PATIENCE));
	CHECK(!pthread_create(&opener, NULL, open_gate_later, NULL));
	start = now_ns();
	berth_window_close(window);
	/* On a very slow machine the close may give up. */
	CHECK(get_knob(IPC_MAPPINGS) == mappings || now_ns() - start >= 2 * BERTH_SEC);
	pthread_join(opener, NULL);
	EVENTUALLY(get_knob(IPC_MAPPINGS) == mappings);

	/* This wait ends only after the close, so the mapping has to go later. */
	window = WINDOW(PART_BYTES, &own, .memory = memory);
	OK(berth_window_wait(other, rank, 0, 1, NULL, &on_stream, PATIENCE));
	berth_window_close(window);
	ASSERT_EQ(mappings + 1, get_knob(IPC_MAPPINGS));
	/* Rank 0's barrier waits for the stream. Rank 1's stream waits for that barrier. */
	if (rank) {
		int ret;

		while ((ret = berth_barrier(comm, NULL, BRIEFLY)) == -ETIMEDOUT)
			continue;
		OK(ret);
		ASSERT_EQ(mappings + 1, get_knob(IPC_MAPPINGS));
		signal_later(other);
		EVENTUALLY(get_knob(IPC_MAPPINGS) == mappings);
	} else {
		CHECK(!pthread_create(&opener, NULL, signal_later, other));
		BARRIER();
		ASSERT_EQ(mappings, get_knob(IPC_MAPPINGS));
		pthread_join(opener, NULL);
	}
	BARRIER();

	SEND(!rank, 8, 1);
	OK(berth_request_wait(&request, NULL, PATIENCE));
	FINISH();
	BARRIER();
	free_graph(_metadata, gpu, graph);
	free_gate(&gate);
}

TEST_ON(closing_unmaps_the_callers_memory_although_operations_are_pending, ON_CUDA)
{
	run_gpu_job(_metadata, 2, close_with_operations_pending, -1);
}

static int handle_types = BY_FD;

/* The second part starts in one allocation, covers another, and ends in a third. */
static void use_mapped_memory(RANK)
{
	const size_t pieces = 4, offsets[] = { MAPPED_PIECE + 256, 2 * MAPPED_PIECE - 256 };
	const size_t sizes[] = { PART_BYTES, MAPPED_PIECE + 512 };
	char *memory = new_mapped_memory(_metadata, gpu, pieces, handle_types), *own;
	struct berth_window_opts opts = { .size = sizeof(opts) };
	bool direct = is_p2p(_metadata, comm, !rank);
	struct berth_window *window;

	for (int i = 0; i < 2; i++) {
		window = WINDOW(sizes[i], &own, .memory = memory + offsets[i]);
		ASSERT_EQ(direct, !!part_of(_metadata, window, !rank));
		if (on_stand_in())
			ASSERT_EQ(pieces + (i ? 3 : 1), get_knob(FD_MAPPINGS));
		pass_round(_metadata, comm, rank, ranks, window, own, 10);
		fill_device(_metadata, gpu, own, sizes[i], rank);
		BARRIER();
		if (direct)
			HOLDS(part_of(_metadata, window, !rank), sizes[i], !rank);
		berth_window_close(window);
		if (on_stand_in())
			ASSERT_EQ(pieces, get_knob(FD_MAPPINGS));
	}
	BARRIER();
	free_mapped_memory(_metadata, gpu, memory, pieces);

	opts.memory = new_mapped_memory(_metadata, gpu, 1, 0);
	FAILS(EMEDIUMTYPE, "exported", berth_window_create(comm, 4096, &opts, PATIENCE, &window));
	free_mapped_memory(_metadata, gpu, opts.memory, 1);
}

TEST_ON(mapped_memory_is_passed_as_fds, ON_CUDA | REAL_TOO)
{
	NEED_FEATURES(GPU_HAS_FD_MEMORY);
	run_gpu_job(_metadata, 2, use_mapped_memory, -1);
}

TEST_ON(mapped_memory_is_passed_as_fabric_handles, ON_CUDA)
{
	handle_types = BY_FABRIC;
	run_gpu_job(_metadata, 2, use_mapped_memory, -1);
}

static void fail_to_pass_mapped_memory(RANK)
{
	char *memory = new_mapped_memory(_metadata, gpu, 2, BY_FD), *own;
	struct berth_window_info info = { .size = sizeof(info) };
	struct berth_window *window;
	int fds;

	/* The first device window brings the put queue's region. */
	berth_window_close(DEVICE_WINDOW(4096, &own));
	fds = count_fds();
	set_knob(FAIL_FD_EXPORT, rank);
	set_knob(FAIL_SET_ACCESS, rank);
	window = WINDOW(PART_BYTES, &own, .memory = memory + MAPPED_PIECE - 256);
	OK(berth_window_get_info(window, &info));
	CHECK_TEXT(info.fallbacks, rank ? "cuMemSetAccess" : "cuMemExportToShareableHandle");
	pass_round(_metadata, comm, rank, ranks, window, own, 10);
	berth_window_close(window);
	ASSERT_EQ(1, get_knob(RESERVATIONS));
	EVENTUALLY(count_fds() <= fds);
	free_mapped_memory(_metadata, gpu, memory, 2);
}

TEST_ON(mapped_memory_that_cannot_be_passed_is_reached_through_its_owner, ON_CUDA)
{
	run_gpu_job(_metadata, 2, fail_to_pass_mapped_memory, -1);
}

/* PyTorch's expandable segments are mapped in chunks, and a tensor may lie across several. */
static void cross_chunks(RANK)
{
	const size_t pieces = 3, bytes = 2 * MAPPED_PIECE;
	char *memory, *buffer;

	if (on_hip()) {
		memory = BUFFER(pieces * MAPPED_PIECE - 1, 0);
		if (on_stand_in())
			set_knob(CHUNK_BYTES, MAPPED_PIECE);
	} else {
		memory = new_mapped_memory(_metadata, gpu, pieces, 0);
	}
	buffer = memory + MAPPED_PIECE / 2;
	fill_device(_metadata, gpu, buffer, bytes, 5);
	OK(berth_allreduce(comm, buffer, buffer, bytes / 4, BERTH_I32, BERTH_AVG, &on_stream,
			   PATIENCE));
	FINISH();
	HOLDS(buffer, bytes, 5);
	/* The kernel would fault on it. */
	FAILS(EINVAL, "pass the end",
	      berth_allreduce(comm, buffer, buffer, 64 * MIB, BERTH_I32, BERTH_AVG, &on_stream,
			      PATIENCE));
	/* A refused call returns at once, and this rank must not leave before the peer makes it. */
	BARRIER();
	if (!on_hip())
		free_mapped_memory(_metadata, gpu, memory, pieces);
}

TEST_GPU(a_buffer_may_cross_mapped_chunks_but_not_pass_the_last)
{
	if (!on_hip())
		NEED_FEATURES(GPU_HAS_FD_MEMORY);
	run_gpu_job(_metadata, 2, cross_chunks, -1);
}

TEST_HARNESS_MAIN
