// SPDX-License-Identifier: MIT
/* The operations while a graph is being captured. */
#include "gpu/support.h"

#define BYTES 4096

static void *stream;
static struct berth_region *common_region;

static enum gpu_capture capture_of(TESTER, void *which)
{
	enum gpu_capture capture = GPU_CAPTURE_NONE;

	OK(gpu_call(gpu_at(_metadata, 0), stream_capture, which, &capture));
	return capture;
}

static struct graph *must_end_capture(TESTER)
{
	struct graph *graph = end_capture(_metadata, 0, stream);

	CHECK(graph);
	return graph;
}

static void replay(TESTER, struct graph *graph)
{
	launch_graph(_metadata, 0, graph, stream);
	OK(berth_gpu_stream_wait(0, stream, PATIENCE));
}

TEST_GPU(a_captured_copy_happens_at_each_replay_and_not_before)
{
	char *from = new_device_memory(_metadata, 0, BYTES),
	     *to = new_device_memory(_metadata, 0, BYTES);
	struct graph *graph;
	struct gpu *found;

	stream = new_stream(_metadata, 0);
	fill_device(_metadata, 0, from, BYTES, 1);
	fill_device(_metadata, 0, to, BYTES, 2);
	CHECK(capture_of(_metadata, stream) == GPU_CAPTURE_NONE);
	begin_capture(_metadata, 0, stream);
	OK(berth_gpu_copy(0, to, from, BYTES, stream));
	OK(berth_gpu_of_stream(stream, &found));
	FAILS(EBUSY, "being captured", berth_gpu_stream_wait(0, stream, 0));
	CHECK(capture_of(_metadata, stream) == GPU_CAPTURE_ACTIVE);
	graph = must_end_capture(_metadata);
	CHECK(device_has(_metadata, 0, to, BYTES, 2));
	for (int seed = 3; seed < 5; seed++) {
		fill_device(_metadata, 0, from, BYTES, seed);
		replay(_metadata, graph);
		CHECK(device_has(_metadata, 0, to, BYTES, seed));
	}
	free_graph(_metadata, 0, graph);
}

TEST_ON(values_are_captured_frozen, ON_CUDA | REAL_TOO)
{
	struct gate in = new_gate(_metadata, 0), out = new_gate(_metadata, 0);
	uint32_t *word = berth_region_data(out.region);
	struct graph *graph;

	stream = new_stream(_metadata, 0);
	begin_capture(_metadata, 0, stream);
	close_gate(_metadata, &in, stream);
	OK(gpu_call(gpu_at(_metadata, 0), write_value, stream, in.address, 0, 4));
	OK(gpu_call(gpu_at(_metadata, 0), write_value, stream, out.address, 77, 4));
	graph = must_end_capture(_metadata);
	for (int round = 0; round < 2; round++) {
		store_release(word, 0);
		launch_graph(_metadata, 0, graph, stream);
		FAILS(ETIMEDOUT, "timed out", berth_gpu_stream_wait(0, stream, BRIEFLY / 4));
		CHECK(!load_acquire(word));
		open_gate(&in);
		OK(berth_gpu_stream_wait(0, stream, PATIENCE));
		CHECK(load_acquire(word) == 77);
	}
	free_graph(_metadata, 0, graph);
	free_gate(&in);
	free_gate(&out);
}

TEST_ON(values_are_refused_where_they_would_run_at_once, ON_HIP | REAL_TOO)
{
	struct gate gate = new_gate(_metadata, 0);
	struct gpu *gpu = gpu_at(_metadata, 0);

	stream = new_stream(_metadata, 0);
	begin_capture(_metadata, 0, stream);
	FAILS(EBUSY, "HIP cannot capture", gpu_call(gpu, write_value, stream, gate.address, 1, 4));
	FAILS(EBUSY, "HIP cannot capture",
	      gpu_call(gpu, wait_value, stream, gate.address, 1, 8, GPU_WAIT_EQUAL));
	free_graph(_metadata, 0, must_end_capture(_metadata));
	OK(berth_gpu_stream_wait(0, stream, PATIENCE));
	CHECK(!*(uint32_t *)berth_region_data(gate.region));
	free_gate(&gate);
}

static void do_unsafe_things(TESTER, int index)
{
	struct berth_region *region = NULL;
	char *memory = new_device_memory(_metadata, 0, BYTES);
	void *address;

	OK(berth_region_create(NULL, BYTES, NULL, &region));
	OK(berth_region_gpu_address(region, 0, &address));
	copy_now(_metadata, 0, address, memory, BYTES);
	common_region = region;
}

TEST_GPU(calls_on_other_streams_leave_a_capture_valid)
{
	stream = new_stream(_metadata, 0);
	for (int in_thread = 0; in_thread < 2; in_thread++) {
		begin_capture(_metadata, 0, stream);
		if (in_thread)
			run_threads(_metadata, 1, do_unsafe_things);
		else
			do_unsafe_things(_metadata, 0);
		CHECK(capture_of(_metadata, stream) == GPU_CAPTURE_ACTIVE);
		free_graph(_metadata, 0, must_end_capture(_metadata));
		berth_region_close(common_region);
	}
}

/* The rest hold the stand-ins to the rules, and on a real CUDA driver check those rules. */

static void allocate_unawares(TESTER, int index)
{
	CUdeviceptr address;
	void *memory;

	CHECK(vendor_call(0, berth_cuda.cuMemAlloc(&address, BYTES),
			  berth_hip.hipMalloc(&memory, BYTES)) == CODE_CAPTURE_FIRST);
}

#define TEST_RULE(name) TEST_ON(name, ON_CUDA | REAL_TOO)

TEST_RULE(an_allocation_in_any_thread_invalidates_a_capture)
{
	stream = new_stream(_metadata, 0);
	begin_capture(_metadata, 0, stream);
	run_threads(_metadata, 1, allocate_unawares);
	CHECK(capture_of(_metadata, stream) == GPU_CAPTURE_INVALIDATED);
	CHECK(!end_capture(_metadata, 0, stream));
	CHECK(capture_of(_metadata, stream) == GPU_CAPTURE_NONE);
}

TEST_RULE(a_query_invalidates_a_capture)
{
	struct gpu *gpu = gpu_at(_metadata, 0);
	struct gpu_event *event = NULL;

	stream = new_stream(_metadata, 0);
	OK(gpu_call(gpu, event_create, &event));
	begin_capture(_metadata, 0, stream);
	FAILS(EBUSY, "cuStreamQuery gave 900", gpu_call(gpu, stream_query, stream));
	CHECK(!end_capture(_metadata, 0, stream));
	begin_capture(_metadata, 0, stream);
	OK(gpu_call(gpu, event_record, event, stream));
	FAILS(EBUSY, "cuEventQuery gave 907", gpu_call(gpu, event_query, event));
	CHECK(!end_capture(_metadata, 0, stream));
}

TEST_RULE(a_stream_that_is_drawn_into_a_capture_must_be_joined_again)
{
	char *memory = new_device_memory(_metadata, 0, BYTES);
	struct gpu *gpu = gpu_at(_metadata, 0);
	void *side = new_stream(_metadata, 0);
	struct gpu_event *event = NULL;
	struct graph *graph;

	stream = new_stream(_metadata, 0);
	OK(gpu_call(gpu, event_create, &event));
	for (int joined = 1; joined >= 0; joined--) {
		begin_capture(_metadata, 0, stream);
		OK(gpu_call(gpu, event_record, event, stream));
		OK(queue_event_wait(_metadata, 0, side, event));
		CHECK(capture_of(_metadata, side) == GPU_CAPTURE_ACTIVE);
		OK(gpu_call(gpu, fill, memory, 1, BYTES, side));
		if (joined) {
			OK(gpu_call(gpu, event_record, event, side));
			OK(queue_event_wait(_metadata, 0, stream, event));
		}
		graph = end_capture(_metadata, 0, stream);
		CHECK(!!graph == joined);
		if (graph)
			free_graph(_metadata, 0, graph);
	}
}

TEST_RULE(a_capture_cannot_wait_for_work_outside_it)
{
	struct gate gate = new_gate(_metadata, 0);
	struct gpu *gpu = gpu_at(_metadata, 0);
	void *side = new_stream(_metadata, 0);
	struct gpu_event *event = NULL;

	stream = new_stream(_metadata, 0);
	OK(gpu_call(gpu, event_create, &event));
	close_gate(_metadata, &gate, side);
	OK(gpu_call(gpu, event_record, event, side));
	begin_capture(_metadata, 0, stream);
	FAILS(EBUSY, "gave 905", queue_event_wait(_metadata, 0, stream, event));
	CHECK(!end_capture(_metadata, 0, stream));
	open_gate(&gate);
	free_gate(&gate);
}

TEST_HARNESS_MAIN
