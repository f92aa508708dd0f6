// SPDX-License-Identifier: MIT
/* A stream that hands work to the pool from one callback, and collects it in a later one. */
#include "gpu/support.h"

#define WORDS 4096
#define ROUNDS 20

static struct berth_pool *pool;
static struct berth_ticket *ticket;
static uint32_t *words;
static int failures;

static int add_one(void *arg, const struct berth_task *task, size_t begin, size_t end)
{
	for (size_t i = begin; i < end; i++)
		words[i]++;
	return 0;
}

static void submit(void *arg)
{
	struct berth_work_opts opts = { .size = sizeof(opts), .ticket = ticket };

	fetch_add(&failures, !!berth_pool_for(pool, WORDS, 64, add_one, NULL, &opts));
}

static void collect(void *arg)
{
	fetch_add(&failures, !!berth_ticket_wait(ticket, PATIENCE));
}

static void queue_round(TESTER, char *memory, char *other, void *stream)
{
	struct gpu *gpu = gpu_at(_metadata, 0);

	OK(berth_gpu_copy(0, words, memory, WORDS * sizeof(*words), stream));
	queue_callback(_metadata, 0, stream, submit);
	/* The GPU's own share, which overlaps the pool's. */
	OK(gpu_call(gpu, fill, other, 1, MIB, stream));
	queue_callback(_metadata, 0, stream, collect);
	OK(berth_gpu_copy(0, memory, words, WORDS * sizeof(*words), stream));
}

static void run_rounds(TESTER, bool as_graph)
{
	struct berth_pool_opts opts = { .size = sizeof(opts), .threads = 2 };
	char *memory = new_device_memory(_metadata, 0, WORDS * sizeof(*words));
	char *other = new_device_memory(_metadata, 0, MIB);
	void *stream = new_stream(_metadata, 0), *address;
	static uint32_t result[WORDS];
	struct berth_region *region = NULL;
	struct graph *graph = NULL;

	OK(berth_pool_create(&opts, &pool));
	OK(berth_ticket_create(pool, &ticket));
	OK(berth_region_create(NULL, sizeof(result), NULL, &region));
	OK(berth_region_gpu_address(region, 0, &address));
	words = berth_region_data(region);
	for (int i = 0; i < WORDS; i++)
		result[i] = i;
	copy_now(_metadata, 0, memory, result, sizeof(result));
	if (as_graph) {
		begin_capture(_metadata, 0, stream);
		queue_round(_metadata, memory, other, stream);
		graph = end_capture(_metadata, 0, stream);
		CHECK(graph);
	}
	for (int round = 0; round < ROUNDS; round++) {
		if (graph)
			launch_graph(_metadata, 0, graph, stream);
		else
			queue_round(_metadata, memory, other, stream);
	}
	OK(berth_gpu_stream_wait(0, stream, PATIENCE));
	CHECK(!load_acquire(&failures));
	copy_now(_metadata, 0, result, memory, sizeof(result));
	for (int i = 0; i < WORDS; i++)
		ASSERT_EQ(i + ROUNDS, (int)result[i]);
	if (graph)
		free_graph(_metadata, 0, graph);
	berth_region_close(region);
	berth_ticket_close(ticket);
	berth_pool_close(pool);
}

TEST_GPU(each_round_sees_the_pools_work_of_the_last)
{
	run_rounds(_metadata, false);
}

TEST_GPU(so_does_each_replay_of_a_graph)
{
	gpu_at(_metadata, 0);
	if (on_hip() && !hip_extra.hipLaunchHostFunc)
		SKIP(return, "this HIP cannot capture a callback");
	run_rounds(_metadata, true);
}

TEST_HARNESS_MAIN
