// SPDX-License-Identifier: MIT
/* Operations that need more than the driver's queue, a FIFO or the put queue holds. */
#include "lib/comm/stream/collective.h"
#include "windows.h"

/* With chunks this small, a few megabytes take as many steps as gigabytes otherwise do. */
#define SMALL_CHUNK_BYTES 256
#define PAIR_BYTES (300 * KIB + 4)
#define TEST_RANKS 3

static void use_small_chunks(struct berth_comm *comm)
{
	comm->worker->job.device->chunk_bytes = SMALL_CHUNK_BYTES;
}

static size_t uneven_bytes(int from, int to)
{
	return from == 1 || to == 1 ? PAIR_BYTES >> (2 * from + to) : 10;
}

/* Two collectives are queued before any later rank makes its call. */
static void queue_long_collectives(RANK)
{
	const size_t count = ranks * PAIR_BYTES / sizeof(int32_t);
	char *same = BUFFER(ranks * PAIR_BYTES, 1), *all = BUFFER(ranks * PAIR_BYTES, 9);
	char *send = BUFFER(ranks * PAIR_BYTES, 9), *recv = BUFFER(ranks * PAIR_BYTES, 9);
	char *average = BUFFER(ranks * PAIR_BYTES, 10 + rank);
	size_t sends[TEST_RANKS], recvs[TEST_RANKS], at = 0;
	struct berth_request *request;

	use_small_chunks(comm);
	fill_device(_metadata, gpu, all + rank * PAIR_BYTES, PAIR_BYTES, rank);
	for (int peer = 0; peer < ranks; at += sends[peer++]) {
		sends[peer] = uneven_bytes(rank, peer);
		recvs[peer] = uneven_bytes(peer, rank);
		fill_device(_metadata, gpu, send + at, sends[peer], rank * ranks + peer);
	}
	EVENTUALLY(announced(0) == rank);
	OK(berth_allreduce(comm, same, average, count, BERTH_I32, BERTH_AVG, &on_stream, 0));
	OK(berth_allgather(comm, all + rank * PAIR_BYTES, all, PAIR_BYTES, &on_stream, 0));
	announce(0);
	OK(berth_ialltoall(comm, send, sends, recv, recvs, &on_stream, &request));
	OK(berth_barrier(comm, &on_stream, PATIENCE));
	OK(berth_request_wait(&request, NULL, PATIENCE));
	FINISH();
	HOLDS(average, ranks * PAIR_BYTES, 1);
	at = 0;
	for (int peer = 0; peer < ranks; at += recvs[peer++]) {
		HOLDS(all + peer * PAIR_BYTES, PAIR_BYTES, peer);
		HOLDS(recv + at, recvs[peer], peer * ranks + rank);
	}
	if (on_stand_in())
		ASSERT_EQ(0, get_knob(FULL_QUEUES));
}

/* On the made-up host one pair of the three has P2P, and the others SHM. */
TEST_GPU(a_collective_of_any_length_fits_in_the_drivers_queue)
{
	run_gpu_job(_metadata, TEST_RANKS, queue_long_collectives, -1);
}

static void queue_until_there_is_no_room(RANK)
{
	char *buffer = BUFFER(MEDIUM_BYTES, rank);
	int ret;

	use_small_chunks(comm);
	if (rank) {
		AWAIT(1);
		for (int i = 0; i < announced(0); i++)
			OK(berth_broadcast(comm, buffer, MEDIUM_BYTES, 0, &on_stream, PATIENCE));
	} else {
		while (!(ret = berth_broadcast(comm, buffer, MEDIUM_BYTES, 0, &on_stream, 0)))
			announce(0);
		FAILS(ETIMEDOUT, "operations on streams to end", ret);
		announce(1);
	}
	OK(berth_broadcast(comm, buffer, MEDIUM_BYTES, 0, &on_stream, PATIENCE));
	FINISH();
	HOLDS(buffer, MEDIUM_BYTES, 0);
	ASSERT_EQ(0, get_knob(FULL_QUEUES));
}

TEST_STAND_IN(a_collective_times_out_before_the_drivers_queue_is_full)
{
	run_gpu_job(_metadata, 2, queue_until_there_is_no_room, -1);
}

static void broadcast_without_device_memory(RANK)
{
	char *buffer = BUFFER(MEDIUM_BYTES, rank);

	use_small_chunks(comm);
	set_knob(FAIL_ALLOC, 2);
	EVENTUALLY(announced(0) == rank);
	OK(berth_broadcast(comm, buffer, MEDIUM_BYTES, 1, &on_stream, PATIENCE));
	announce(0);
	FINISH();
	HOLDS(buffer, MEDIUM_BYTES, 1);
	if (!rank)
		CHECK_TEXT(comm_info(_metadata, comm).fallbacks, "go through host memory");
}

TEST_STAND_IN(a_long_collective_goes_through_the_host_if_the_gpu_is_full)
{
	run_gpu_job(_metadata, 2, broadcast_without_device_memory, -1);
}

#define FIRST_PUT_QUEUE_BYTES (32 * MIB)
#define PUT_COUNT (FIRST_PUT_QUEUE_BYTES / MIB + 2)

static void set_stall_time(struct berth_comm *comm, int64_t stall_ns)
{
	struct rank_device *device = comm->worker->job.device;

	pthread_mutex_lock(&device->puts.lock);
	device->stall_ns = stall_ns;
	pthread_mutex_unlock(&device->puts.lock);
}

static size_t part_bytes;
static bool loads_a_kernel;

/* The owner's stream waits for a signal that follows more puts than its queue holds at first. */
static void put_much_behind_a_wait(RANK)
{
	char *own, *source = new_pattern(_metadata, MIB, 0);
	struct berth_window *window = DEVICE_WINDOW(rank ? part_bytes : 0, &own);
	const size_t places = part_bytes / MIB;

	if (rank) {
		set_stall_time(comm, PATIENCE);
		OK(berth_window_wait(window, 0, 0, 1, NULL, &on_stream, PATIENCE));
		announce(0);
		if (loads_a_kernel)
			launch_new_kernel(_metadata, gpu);
		FINISH();
		for (size_t i = PUT_COUNT - places; i < PUT_COUNT; i++)
			HOLDS(own + i % places * MIB, MIB, i);
	} else {
		AWAIT(0);
		for (size_t i = 0; i < PUT_COUNT; i++) {
			fill_pattern(source, MIB, i);
			OK(berth_window_put(window, 1, i % places * MIB, source, MIB, NULL,
					    PATIENCE));
		}
		OK(berth_window_put_signal(window, 1, 0, NULL, 0, 0, BERTH_SIGNAL_SET, 1, NULL,
					   PATIENCE));
	}
	BARRIER();
	free(source);
}

TEST_ON(the_put_queue_grows_behind_a_waiting_stream, ON_CUDA | REAL_TOO)
{
	NEED_KERNEL();
	use_one_queue();
	part_bytes = 4 * MIB;
	setenv("BERTH_P2P_DISABLE", "1", 1);
	run_gpu_job(_metadata, 2, put_much_behind_a_wait, -1);
	use_network();
	run_gpu_job(_metadata, 2, put_much_behind_a_wait, -1);
}

TEST_ON(puts_fill_a_large_part_while_a_kernel_loads, ON_CUDA | REAL_TOO)
{
	NEED_KERNEL();
	part_bytes = PUT_COUNT * MIB;
	loads_a_kernel = true;
	use_network();
	run_gpu_job(_metadata, 2, put_much_behind_a_wait, -1);
}

static void fail_to_load(TESTER, int rank)
{
	set_knob(FAIL_MODULE, 1);
}

static void put_behind_a_wait_in_vain(RANK)
{
	char *own;
	struct berth_window *window = DEVICE_WINDOW(sizeof(rank), &own);

	if (rank) {
		set_stall_time(comm, BRIEFLY);
		OK(berth_window_wait(window, 0, 0, 1, NULL, &on_stream, PATIENCE));
		announce(0);
		IS_LET_GO(EDEADLK, "have been stuck");
		announce(1);
	} else {
		AWAIT(0);
		OK(berth_window_put_signal(window, 1, 0, &rank, sizeof(rank), 0, BERTH_SIGNAL_SET,
					   1, NULL, PATIENCE));
		AWAIT(1);
	}
}

TEST_ON(without_the_kernels_a_put_behind_a_wait_is_an_error_and_no_hang, ON_CUDA)
{
	use_one_queue();
	before_joining = fail_to_load;
	setenv("BERTH_P2P_DISABLE", "1", 1);
	run_gpu_job(_metadata, 2, put_behind_a_wait_in_vain, -1);
}

/* The windows lie in memory that is never written, so they cost the stand-in nothing. */
static void close_windows_beside_a_graph(RANK)
{
	const size_t bytes = 128 * MIB;
	char *own, *memory = new_mapped_memory(_metadata, gpu, bytes / MAPPED_PIECE, BY_FD);
	struct berth_window *kept = WINDOW(0, &own);
	int64_t reservations = get_knob(RESERVATIONS);
	struct graph *graph;

	begin_capture(_metadata, gpu, stream);
	OK(berth_window_wait(kept, !rank, 0, 1, NULL, &on_stream, PATIENCE));
	graph = end_capture(_metadata, gpu, stream);
	for (int round = 0; round < 4; round++) {
		berth_window_close(WINDOW(bytes, &own, .memory = memory));
		ASSERT_GE(reservations + 2, get_knob(RESERVATIONS));
	}
	free_graph(_metadata, gpu, graph);
	BARRIER();
	free_mapped_memory(_metadata, gpu, memory, bytes / MAPPED_PIECE);
}

TEST_ON(closed_windows_do_not_pile_up_while_a_graph_exists, ON_CUDA)
{
	run_gpu_job(_metadata, 2, close_windows_beside_a_graph, -1);
}

/* The first send is queued before its receive, and the second behind it. */
static void send_behind_the_receive(RANK)
{
	char *buffer = BUFFER(SHORT_BYTES, rank);

	BARRIER();
	if (rank) {
		AWAIT(0);
		OK(berth_recv(comm, 0, buffer, SHORT_BYTES, NULL, &on_stream, PATIENCE));
		FINISH();
		HOLDS(buffer, SHORT_BYTES, 0);
		OK(berth_recv(comm, 0, buffer, SHORT_BYTES, NULL, &on_stream, PATIENCE));
		announce(1);
		AWAIT(2);
		FAILS(ETIMEDOUT, "may block each other", berth_comm_synchronize(comm, BRIEFLY));
		berth_comm_stop(comm);
		OK(berth_gpu_stream_wait(gpu, stream, PATIENCE));
		AWAIT(3);
	} else {
		OK(berth_send(comm, 1, buffer, SHORT_BYTES, &on_stream, PATIENCE));
		announce(0);
		AWAIT(1);
		OK(berth_send(comm, 1, buffer, SHORT_BYTES, &on_stream, PATIENCE));
		announce(2);
		FINISH();
		announce(3);
	}
}

TEST_STAND_IN(two_ranks_of_one_process_may_share_a_queue_and_a_timeout_says_so)
{
	use_one_queue();
	ranks_share_a_gpu = true;
	run_gpu_job_in_threads(_metadata, 2, send_behind_the_receive);
}

static void gather_in_one_queue(RANK)
{
	static const size_t sizes[] = { SHORT_BYTES, MEDIUM_BYTES };

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		char *own = BUFFER(sizes[i], rank), *all = BUFFER(ranks * sizes[i], ranks);
		struct berth_request *request;

		BARRIER();
		FAILS(EDEADLK, "use its non-blocking form",
		      berth_allgather(comm, own, all, sizes[i], &on_stream, PATIENCE));
		OK(berth_iallgather(comm, own, all, sizes[i], &on_stream, &request));
		OK(berth_request_wait(&request, NULL, PATIENCE));
		for (int peer = 0; peer < ranks; peer++)
			HOLDS(all + peer * sizes[i], sizes[i], peer);
	}
}

TEST_STAND_IN(ranks_of_one_process_and_gpu_may_run_only_collectives_that_hold_no_stream)
{
	use_one_queue();
	ranks_share_a_gpu = true;
	run_gpu_job_in_threads(_metadata, 2, gather_in_one_queue);
	run_gpu_job_in_threads(_metadata, 3, gather_in_one_queue);
}

TEST_HARNESS_MAIN
