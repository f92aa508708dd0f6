// SPDX-License-Identifier: MIT
/* Collectives on device memory. */
#include "support.h"

/* More than two chunks of a FIFO. */
#define BLOCK_BYTES (4 * MIB + 1001)

static size_t pair_bytes(int from, int to, size_t most)
{
	/* Rank 0 has no long part, and so has fewer steps to take than the others. */
	return from && to ? most - from - 2 * (size_t)to : (size_t)(from + to) * 10;
}

static void all_to_all(RANK, size_t most)
{
	size_t sends[3], recvs[3], at = 0;
	char *send = BUFFER(ranks * most, 0), *recv = BUFFER(ranks * most, 0);

	for (int peer = 0; peer < ranks; at += sends[peer++]) {
		sends[peer] = pair_bytes(rank, peer, most);
		recvs[peer] = pair_bytes(peer, rank, most);
		fill_device(_metadata, gpu, send + at, sends[peer], rank * ranks + peer);
	}
	OK(berth_alltoall(comm, send, sends, recv, recvs, &on_stream, PATIENCE));
	/* The call has copied them. */
	memset(sends, 0xff, sizeof(sends));
	FINISH();
	at = 0;
	for (int peer = 0; peer < ranks; at += recvs[peer++])
		HOLDS(recv + at, recvs[peer], peer * ranks + rank);
}

static void move_blocks(RANK, size_t bytes)
{
	char *own = BUFFER(bytes, 10 + rank), *spread = BUFFER(bytes, 20 + rank);
	char *all = BUFFER(ranks * bytes, 0), *gathered = BUFFER(ranks * bytes, 0);
	int root = ranks - 1;

	fill_device(_metadata, gpu, all + rank * bytes, bytes, 30 + rank);
	if (!rank && ranks > 1)
		EVENTUALLY(announced(bytes > SHORT_BYTES) == ranks - 1);
	OK(berth_broadcast(comm, spread, bytes, root, &on_stream, PATIENCE));
	OK(berth_gather(comm, own, rank == root ? gathered : NULL, bytes, root, &on_stream,
			PATIENCE));
	OK(berth_barrier(comm, &on_stream, PATIENCE));
	OK(berth_allgather(comm, all + rank * bytes, all, bytes, &on_stream, PATIENCE));
	if (rank) {
		IS_HELD();
		announce(bytes > SHORT_BYTES);
	}
	/* One on the host comes after them all. */
	BARRIER();
	FINISH();
	HOLDS(spread, bytes, 20 + root);
	for (int peer = 0; peer < ranks; peer++) {
		HOLDS(all + peer * bytes, bytes, 30 + peer);
		if (rank == root)
			HOLDS(gathered + peer * bytes, bytes, 10 + peer);
	}
	all_to_all(_metadata, comm, rank, ranks, bytes);
}

static void move(RANK)
{
	move_blocks(_metadata, comm, rank, ranks, SHORT_BYTES);
	move_blocks(_metadata, comm, rank, ranks, BLOCK_BYTES);
}

/* On the made-up host one pair of the three has P2P, and the others SHM. */
TEST_ON(data_moves_with_no_help_from_another_stream, ON_CUDA | REAL_TOO)
{
	use_one_queue();
	run_gpu_job(_metadata, 3, move, -1);
}

TEST_ON(data_moves_over_the_network_and_on_one_rank, ON_CUDA | REAL_TOO)
{
	run_gpu_job(_metadata, 1, move, -1);
	use_network();
	run_gpu_job(_metadata, 2, move, -1);
}

static void count_bytes(RANK)
{
	char *all = BUFFER(2 * BLOCK_BYTES, 0);
	int64_t by_peer = get_knob(PEER_BYTES), by_host = get_knob(HOST_BYTES);

	OK(berth_allgather(comm, all + rank * BLOCK_BYTES, all, BLOCK_BYTES, &on_stream, PATIENCE));
	FINISH();
	ASSERT_EQ(BLOCK_BYTES, get_knob(PEER_BYTES) - by_peer);
	ASSERT_EQ(by_host, get_knob(HOST_BYTES));
}

TEST_ON(with_p2p_no_data_goes_through_the_host, ON_CUDA)
{
	run_gpu_job(_metadata, 2, count_bytes, -1);
}

TEST_BOTH_WAYS(calls_that_do_not_match_fail_on_all_ranks_and_do_no_harm, 2)
{
	size_t sends[] = { 8, 8 }, recvs[] = { 8, 8 + rank };
	char *buffer = BUFFER(2 * MEDIUM_BYTES, rank),
	     *host = new_pattern(_metadata, MEDIUM_BYTES, 0);

	OK(berth_broadcast(comm, buffer, MEDIUM_BYTES, rank, &on_stream, PATIENCE));
	IS_LET_GO(EINVAL, "do not match");
	OK(berth_broadcast(comm, buffer, rank ? MEDIUM_BYTES : 8, 0, &on_stream, PATIENCE));
	IS_LET_GO(EINVAL, "do not match");
	OK(berth_alltoall(comm, buffer, sends, buffer + 64, recvs, &on_stream, PATIENCE));
	IS_LET_GO(EINVAL, "counts do not match");

	if (rank) {
		FAILS(EINVAL, "not memory of GPU",
		      berth_broadcast(comm, host, 8, 0, &on_stream, PATIENCE));
		FAILS(EINVAL, "do not match",
		      berth_broadcast(comm, host, MEDIUM_BYTES, 0, NULL, PATIENCE));
	} else {
		OK(berth_broadcast(comm, buffer, 8, 0, &on_stream, PATIENCE));
		IS_LET_GO(EINVAL, "invalid arguments");
		OK(berth_broadcast(comm, buffer, MEDIUM_BYTES, 0, &on_stream, PATIENCE));
		IS_LET_GO(EINVAL, "all must");
	}

	fill_device(_metadata, gpu, buffer, MEDIUM_BYTES, rank);
	OK(berth_broadcast(comm, buffer, MEDIUM_BYTES, 1, &on_stream, PATIENCE));
	FINISH();
	HOLDS(buffer, MEDIUM_BYTES, 1);
	free(host);
}

/* The ranks of a direct collective first compare their arguments in an all-gather on the host. */
static void gather_against_a_direct_collective(RANK)
{
	char *buffer = BUFFER(MEDIUM_BYTES, rank), host[2 * 64] = "";

	for (size_t bytes = 8; bytes <= sizeof(host) / 2; bytes += 8) {
		if (rank) {
			FAILS(EINVAL, "do not match",
			      berth_allgather(comm, host + bytes, host, bytes, NULL, PATIENCE));
		} else {
			OK(berth_broadcast(comm, buffer, MEDIUM_BYTES, 0, &on_stream, PATIENCE));
			IS_LET_GO(EINVAL, "do not match");
		}
	}
}

TEST_ON(no_all_gather_on_the_host_matches_a_direct_collective, ON_CUDA | REAL_TOO)
{
	run_gpu_job(_metadata, 2, gather_against_a_direct_collective, -1);
}

/* All ranks have a GPU, but rank 1 gives host memory. */
static void mix_kinds_of_memory(RANK)
{
	const size_t part = MEDIUM_BYTES - 1, parts[] = { part, part, part }, bytes = ranks * part;
	const struct berth_op_opts *opts = rank == 1 ? NULL : &on_stream;
	char *host = new_pattern(_metadata, 2 * bytes, 9);
	char *send = opts ? BUFFER(2 * bytes, 9) : host, *recv = send + bytes;

	CHECK_TEXT(peer_info(_metadata, comm, rank == 2 ? 0 : 2).transport, "net");
	CHECK(rank == 2 || !strstr(peer_info(_metadata, comm, !rank).transport, "net"));
	for (int peer = 0; peer < ranks; peer++)
		fill_device(_metadata, gpu, send + peer * part, part, peer);
	OK(berth_allreduce(comm, send, send, bytes / 4, BERTH_I32, BERTH_AVG, opts, PATIENCE));
	OK(berth_alltoall(comm, send, parts, recv, parts, opts, PATIENCE));
	OK(berth_allgather(comm, recv, send, part, opts, PATIENCE));
	FINISH();
	for (int peer = 0; peer < ranks; peer++) {
		HOLDS(recv + peer * part, part, rank);
		HOLDS(send + peer * part, part, peer);
	}
	free(host);
}

static void leave_the_host_if_last(TESTER, int rank)
{
	if (rank < 2)
		unsetenv("BERTH_SHM_DISABLE");
}

TEST_ON(across_hosts_each_rank_may_give_either_kind_of_memory, ON_CUDA | REAL_TOO)
{
	use_network();
	before_joining = leave_the_host_if_last;
	run_gpu_job(_metadata, 3, mix_kinds_of_memory, -1);
}

static void overlap_with_the_host(RANK)
{
	if (rank) {
		FAILS(ETIMEDOUT, NULL, berth_barrier(comm, NULL, 0));
		FAILS(EBUSY, "still in progress", berth_barrier(comm, &on_stream, 0));
		announce(0);
		BARRIER();
		OK(berth_barrier(comm, &on_stream, 0));
		FAILS(ETIMEDOUT, "collectives on streams", berth_barrier(comm, NULL, BRIEFLY));
		announce(1);
	} else {
		AWAIT(0);
		BARRIER();
		AWAIT(1);
		BARRIER();
	}
	BARRIER();
	FINISH();
}

TEST_GPU(collectives_on_the_host_and_on_streams_keep_one_order)
{
	run_gpu_job(_metadata, 2, overlap_with_the_host, -1);
}

/* Ranks 0 and 1 exchange much, and rank 2 little. It leaves as soon as its stream is done. */
static void leave_when_the_stream_is_done(RANK)
{
	size_t parts[3], total = 0;
	char *out, *in;

	for (int peer = 0; peer < ranks; peer++) {
		parts[peer] = rank + peer == 1 ? LONG_BYTES : 8;
		total += parts[peer];
	}
	out = BUFFER(total, rank);
	in = BUFFER(total, 9);
	if (on_stand_in() && rank < 2)
		set_knob(LATENCY_US, 2000);
	OK(berth_alltoall(comm, out, parts, in, parts, &on_stream, PATIENCE));
	OK(berth_gpu_stream_wait(gpu, stream, PATIENCE));
	if (rank < 2)
		OK(berth_comm_synchronize(comm, PATIENCE));
	if (!rank)
		HOLDS(in + 8, LONG_BYTES, 1);
}

TEST_ON(a_rank_with_little_to_move_holds_its_stream_until_the_end, ON_CUDA | REAL_TOO)
{
	run_gpu_job(_metadata, 3, leave_when_the_stream_is_done, -1);
}

/* The root's stream, once let go, sends the second broadcast into a slot that has the first. */
static void stop_with_another_queued(RANK)
{
	char *first = BUFFER(MEDIUM_BYTES, rank), *second = BUFFER(MEDIUM_BYTES, 7);
	int ret;

	if (rank)
		set_knob(LATENCY_US, 40000);
	OK(berth_broadcast(comm, first, MEDIUM_BYTES, 0, &on_stream, PATIENCE));
	if (rank) {
		ret = berth_comm_synchronize(comm, PATIENCE);
		set_knob(LATENCY_US, 0);
		if (ret)
			FAILS(EPIPE, "rank 0 gave up", ret);
		else
			HOLDS(first, MEDIUM_BYTES, 0);
		announce(0);
		return;
	}
	FINISH();
	OK(berth_broadcast(comm, second, MEDIUM_BYTES, 0, &on_stream, PATIENCE));
	berth_comm_stop(comm);
	AWAIT(0);
}

TEST_ON(one_that_is_given_up_does_not_spoil_the_one_before_unnoticed, ON_CUDA)
{
	run_gpu_job(_metadata, 2, stop_with_another_queued, -1);
}

TEST_HARNESS_MAIN
