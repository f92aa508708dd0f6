// SPDX-License-Identifier: MIT
/* Whatever goes wrong, no stream is left waiting, and the error is told. */
#include "lib/comm/stream/collective.h"
#include "support.h"

#define VICTIM 1

static struct berth_window *device_window(TESTER, struct berth_comm *comm)
{
	struct berth_window_opts opts = { .size = sizeof(opts),
					  .flags = BERTH_WINDOW_DEVICE_MEMORY };
	struct berth_window *window = NULL;

	OK(berth_window_create(comm, 4096, &opts, PATIENCE, &window));
	return window;
}

/* One of each kind that can wait for @peer. */
static void wait_in_every_way(TESTER, struct berth_comm *comm, struct berth_window *window,
			      int peer, char *buffer)
{
	OK(berth_window_wait(window, peer, 0, 1, NULL, &on_stream, PATIENCE));
	OK(berth_recv(comm, peer, buffer, SHORT_BYTES, NULL, &on_stream, PATIENCE));
	OK(berth_recv(comm, peer, buffer, LONG_BYTES, NULL, &on_stream, PATIENCE));
	OK(berth_send(comm, peer, buffer, LONG_BYTES, &on_stream, PATIENCE));
	OK(berth_broadcast(comm, buffer, MEDIUM_BYTES, 0, &on_stream, PATIENCE));
	OK(berth_allreduce(comm, buffer, buffer, 100, BERTH_F32, BERTH_SUM, &on_stream, PATIENCE));
	IS_HELD();
}

/* NCCL's issue 585. The survivors are in no call of berth's. */
TEST_BOTH_WAYS_ON(a_death_lets_every_waiting_stream_go, 3, VICTIM, ANY_DRIVER)
{
	struct berth_window *window = device_window(_metadata, comm);
	char *buffer = BUFFER(LONG_BYTES, rank);

	if (rank == VICTIM) {
		EVENTUALLY(announced(0) == ranks - 1);
		raise(SIGKILL);
	}
	wait_in_every_way(_metadata, comm, window, VICTIM, buffer);
	announce(0);
	IS_LET_GO(ECONNRESET, "rank 1 (pid");
	OK(berth_comm_synchronize(comm, 0));
	FAILS(ECONNRESET, "rank 1", berth_send(comm, VICTIM, buffer, 8, &on_stream, PATIENCE));
	FAILS(ECONNRESET, "rank 1", berth_window_put(window, VICTIM, 0, buffer, 8, &on_stream, 0));

	fill_device(_metadata, gpu, buffer, LONG_BYTES, rank);
	OK(rank ? berth_recv(comm, 0, buffer, LONG_BYTES, NULL, &on_stream, PATIENCE)
		: berth_send(comm, 2, buffer, LONG_BYTES, &on_stream, PATIENCE));
	FINISH();
	HOLDS(buffer, LONG_BYTES, 0);
}

static void fail_before_a_long_wait(RANK)
{
	char *buffer = BUFFER(LONG_BYTES, rank);
	struct berth_op_opts exact = on_stream;
	const size_t lengths[] = { SHORT_BYTES, MEDIUM_BYTES };

	if (rank) {
		for (size_t i = 0; i < 2 * ARRAY_SIZE(lengths); i++)
			OK(berth_send(comm, 0, buffer, lengths[i / 2], &on_stream, PATIENCE));
		OK(berth_send(comm, 0, buffer, 1, &on_stream, PATIENCE));
		FINISH();
		AWAIT(0);
		return;
	}
	exact.flags |= BERTH_OP_EXACT_LENGTH;
	for (size_t i = 0; i < ARRAY_SIZE(lengths); i++) {
		OK(berth_recv(comm, 1, buffer, lengths[i] + 1, NULL, &exact, PATIENCE));
		IS_LET_GO(EBADMSG, "is for exactly");
		OK(berth_recv(comm, 1, buffer, lengths[i], NULL, &exact, PATIENCE));
		FINISH();
		HOLDS(buffer, lengths[i], 1);
	}
	FAILS(EINVAL, NULL, berth_send(comm, 1, buffer, 1, &exact, PATIENCE));
	CHECK(!(comm_info(_metadata, comm).flags & BERTH_COMM_HAS_STREAM_ERROR));

	OK(berth_recv(comm, 1, buffer, 2, NULL, &exact, PATIENCE));
	OK(berth_recv(comm, 1, buffer, 2, NULL, &exact, PATIENCE));
	EVENTUALLY(comm_info(_metadata, comm).flags & BERTH_COMM_HAS_STREAM_ERROR);
	FAILS(ETIMEDOUT, NULL, berth_comm_synchronize(comm, 0));
	berth_comm_stop(comm);
	FAILS(EBADMSG, "rank 1 sent 1 bytes", berth_comm_synchronize(comm, 0));
	OK(berth_gpu_stream_wait(gpu, stream, PATIENCE));
	announce(0);
}

TEST_GPU(a_short_message_fails_an_exact_receive_and_that_is_seen_while_others_wait)
{
	run_gpu_job(_metadata, 2, fail_before_a_long_wait, -1);
}

static void die_in_a_ring(RANK)
{
	char *out = BUFFER(MEDIUM_BYTES, rank), *all = BUFFER(ranks * MEDIUM_BYTES, 0);
	int ret = 0;

	for (int round = 0; !ret; round++) {
		ret = berth_allgather(comm, out, all, MEDIUM_BYTES, &on_stream, PATIENCE);
		if (round == 3 && rank == VICTIM)
			raise(SIGKILL);
		OK(berth_gpu_stream_wait(gpu, stream, PATIENCE));
		ret = ret ?: berth_comm_synchronize(comm, PATIENCE);
	}
	FAILS(ECONNRESET, "rank 1", ret);
}

TEST_ON(one_of_eight_is_killed_in_mid_transfer, ON_CUDA | REAL_TOO)
{
	if (on_stand_in())
		set_knob(GPUS, 8);
	run_gpu_job(_metadata, 8, die_in_a_ring, VICTIM);
}

TEST_BOTH_WAYS_ON(half_a_message_fails_its_receive, 3, VICTIM, ON_CUDA | REAL_TOO)
{
	char *buffer = BUFFER(LONG_BYTES, rank), *host = new_pattern(_metadata, LONG_BYTES, 0);
	struct berth_request *request;

	if (rank == VICTIM) {
		struct gate gate = new_gate(_metadata, gpu);

		close_gate(_metadata, &gate, stream);
		OK(berth_send(comm, 0, buffer, LONG_BYTES, &on_stream, PATIENCE));
		OK(berth_send(comm, 2, buffer, LONG_BYTES, &on_stream, PATIENCE));
		FAILS(ETIMEDOUT, NULL, berth_comm_synchronize(comm, 0));
		announce(1);
		EVENTUALLY(announced(0) == ranks - 1);
		raise(SIGKILL);
	}
	AWAIT(1);
	OK(berth_irecv(comm, VICTIM, rank ? host : buffer, LONG_BYTES, rank ? NULL : &on_stream,
		       &request));
	FAILS(ETIMEDOUT, NULL, berth_request_wait(&request, NULL, BRIEFLY));
	announce(0);
	FAILS(ECONNRESET, "rank 1", berth_request_wait(&request, NULL, PATIENCE));
	FINISH();
	free(host);
}

static void replay_in_vain(RANK)
{
	struct berth_window *window = device_window(_metadata, comm);
	struct graph *graph;

	if (rank == VICTIM) {
		AWAIT(0);
		raise(SIGKILL);
	}
	begin_capture(_metadata, gpu, stream);
	OK(berth_window_wait(window, VICTIM, 0, 1, NULL, &on_stream, PATIENCE));
	graph = end_capture(_metadata, gpu, stream);
	launch_graph(_metadata, gpu, graph, stream);
	IS_HELD();
	announce(0);
	IS_LET_GO(ECONNRESET, "rank 1");
	launch_graph(_metadata, gpu, graph, stream);
	IS_LET_GO(ECONNRESET, "rank 1");
	FAILS(ECONNRESET, NULL, berth_window_wait(window, VICTIM, 0, 1, NULL, NULL, 0));
	free_graph(_metadata, gpu, graph);
}

TEST_ON(a_death_fails_each_replay_of_a_graph_and_forges_no_signal, ON_CUDA | REAL_TOO)
{
	NEED_FEATURES(GPU_CAPTURES_VALUES | GPU_HAS_VALUES64);
	run_gpu_job(_metadata, 2, replay_in_vain, VICTIM);
}

TEST_BOTH_WAYS(a_stop_lets_the_streams_go, 2)
{
	struct berth_window *window = device_window(_metadata, comm);

	if (rank) {
		AWAIT(0);
		return;
	}
	wait_in_every_way(_metadata, comm, window, 1, BUFFER(LONG_BYTES, 0));
	berth_comm_stop(comm);
	OK(berth_gpu_stream_wait(gpu, stream, PATIENCE));
	FAILS(ECANCELED, "stopped", berth_comm_synchronize(comm, PATIENCE));
	announce(0);
}

static void close_while_held(TESTER, int rank)
{
	struct berth_comm *comm = join_with(_metadata, gpu_opts(rank, 2));
	struct berth_window *window = device_window(_metadata, comm);
	char *buffer = BUFFER(LONG_BYTES, 0);
	struct gate gate = new_gate(_metadata, gpu);

	stream = new_stream(_metadata, gpu);
	on_stream = (struct berth_op_opts){ .size = sizeof(on_stream),
					    .flags = BERTH_OP_DEVICE_MEMORY | BERTH_OP_STREAM,
					    .stream = stream };
	if (rank) {
		OK(berth_window_wait(window, 0, 0, 1, NULL, &on_stream, PATIENCE));
		IS_LET_GO(EPIPE, "rank 0");
		berth_comm_close(comm);
		announce(0);
		AWAIT(1);
		free_gate(&gate);
		return;
	}
	/* Its stream comes to berth's operations only when the communicator is long gone. */
	close_gate(_metadata, &gate, stream);
	wait_in_every_way(_metadata, comm, window, 1, buffer);
	berth_comm_close(comm);
	AWAIT(0);
	open_gate(&gate);
	OK(berth_gpu_stream_wait(gpu, stream, PATIENCE));
	announce(1);
	free_gate(&gate);
}

TEST_GPU(closing_lets_the_streams_go_and_waits_for_none)
{
	use_made_up_host();
	run_processes(_metadata, 2, close_while_held);
}

static void fail_a_copy(RANK)
{
	char *buffer = BUFFER(LONG_BYTES, rank);

	if (!rank) {
		set_knob(FAIL_COPY, 1);
		FAILS(EINVAL, "emcpy",
		      berth_send(comm, 1, buffer, SHORT_BYTES, &on_stream, PATIENCE));
		set_knob(FAIL_COPY, 0);
		FINISH();
		SEND(1, 8, 5);
	} else {
		RECV(0, 8, 5);
	}
	BARRIER();

	if (rank) {
		OK(berth_recv(comm, 0, buffer, LONG_BYTES, NULL, &on_stream, PATIENCE));
		IS_HELD();
		set_knob(FAIL_ALL, 700);
		FAILS(EIO, "700", berth_comm_synchronize(comm, PATIENCE));
		set_knob(FAIL_ALL, 0);
		FAILS(EIO, "700", berth_send(comm, 0, buffer, 8, &on_stream, PATIENCE));
	}
	BARRIER();
}

TEST_STAND_IN(a_drivers_error_sends_nothing_and_a_fault_ends_every_wait)
{
	run_gpu_job(_metadata, 2, fail_a_copy, -1);
}

#define PUT_QUEUE_BYTES (32 * MIB)

/* The owner's stream waits for a signal that follows more puts than its queue can ever hold. */
static void overfill_the_put_queue(RANK)
{
	struct berth_window_opts opts = { .size = sizeof(opts),
					  .flags = BERTH_WINDOW_DEVICE_MEMORY };
	bool is_remote = getenv("BERTH_SHM_DISABLE");
	char *source = new_pattern(_metadata, MIB, 0);
	struct rank_device *device = comm->worker->job.device;
	struct berth_window *window;
	int ret = 0;

	OK(berth_window_create(comm, MIB, &opts, PATIENCE, &window));
	if (rank) {
		pthread_mutex_lock(&device->puts.lock);
		device->stall_ns = BRIEFLY;
		pthread_mutex_unlock(&device->puts.lock);
		set_knob(FAIL_REGISTER, 2);
		OK(berth_window_wait(window, 0, 0, 1, NULL, &on_stream, PATIENCE));
		announce(0);
		OK(berth_gpu_stream_wait(gpu, stream, PATIENCE));
		ret = berth_comm_synchronize(comm, PATIENCE);
		CHECK(ret == (is_remote ? -ECONNRESET : -EDEADLK));
		CHECK_TEXT(berth_last_error(), "have been stuck");
		announce(1);
	} else {
		AWAIT(0);
		for (size_t sent = 0; !ret && sent <= PUT_QUEUE_BYTES; sent += MIB)
			ret = berth_window_put(window, 1, 0, source, MIB, NULL, PATIENCE);
		if (!is_remote)
			FAILS(EIO, "rank 1 could not copy", ret);
		AWAIT(1);
	}
	free(source);
}

TEST_ON(puts_that_overfill_a_queue_that_cannot_grow_are_an_error_and_no_hang, ON_CUDA)
{
	use_one_queue();
	setenv("BERTH_P2P_DISABLE", "1", 1);
	run_gpu_job(_metadata, 2, overfill_the_put_queue, -1);
	use_network();
	run_gpu_job(_metadata, 2, overfill_the_put_queue, -1);
}

static void fork_with_waits_pending(RANK)
{
	struct berth_window *window = device_window(_metadata, comm);
	pid_t pid;

	OK(berth_window_wait(window, 0, 0, 1, NULL, &on_stream, PATIENCE));
	pid = fork();
	if (!pid) {
		int ret = berth_comm_synchronize(comm, PATIENCE);

		berth_comm_close(comm);
		_exit(ret != -EBADF);
	}
	reap(_metadata, pid);
	IS_HELD();
	OK(berth_window_put_signal(window, 0, 0, NULL, 0, 0, BERTH_SIGNAL_SET, 1, NULL, 0));
	FINISH();
}

TEST_GPU(a_forked_child_closes_without_touching_the_parents_streams)
{
	run_gpu_job(_metadata, 1, fork_with_waits_pending, -1);
}

TEST_HARNESS_MAIN
