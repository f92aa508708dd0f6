// SPDX-License-Identifier: MIT
/* A random script that all ranks follow, mixing every kind of call, and deaths in its midst. */
#include "windows.h"

#define RANKS 3
#define VICTIM 1
#define BATCH 6
#define MOST_BYTES (2 * MIB + 4097)
#define BATCHES (SLOWED ? 2 : 8)

/* One call's buffers on a rank, and what they must hold when the batch has ended. */
struct move {
	char *device, *host;
	struct berth_request *request;
	char *expected_in;
	size_t bytes;
	uint64_t seed;
};

struct player {
	struct berth_comm *comm;
	struct berth_window *window;
	char *part;
	int rank;
	uint64_t state, signals;
};

static bool loads_kernels;

static uint64_t draw(struct player *player, uint64_t below)
{
	return next_random(&player->state) % below;
}

static size_t draw_bytes(struct player *player)
{
	static const size_t limits[] = { 64, 64 * KIB, 200 * KIB, MOST_BYTES };

	return 1 + draw(player, limits[draw(player, ARRAY_SIZE(limits))]);
}

static int play_message(struct player *player, struct move *move, int from, int to)
{
	uint64_t ways = draw(player, 16), spare = draw(player, 2) * (MOST_BYTES - move->bytes);
	uint64_t way = player->rank == from ? ways % 4 : ways / 4;
	bool on_device = way & 1 && player->rank != rank_without_gpu;
	const struct berth_op_opts *opts = on_device ? &on_stream : NULL;
	char *buffer = on_device ? move->device : move->host;
	struct berth_comm *comm = player->comm;

	if (player->rank == from)
		return way & 2 ? berth_isend(comm, to, buffer, move->bytes, opts, &move->request)
			       : berth_send(comm, to, buffer, move->bytes, opts, PATIENCE);
	if (player->rank != to)
		return 0;
	move->expected_in = buffer;
	return way & 2 ? berth_irecv(comm, from, buffer, move->bytes + spare, opts, &move->request)
		       : berth_recv(comm, from, buffer, move->bytes + spare, NULL, opts, PATIENCE);
}

static int play(TESTER, struct player *player, struct move *move, int index, int from)
{
	int to = (from + 1 + (int)draw(player, RANKS - 1)) % RANKS;
	bool has_gpu = player->rank != rank_without_gpu;
	const struct berth_op_opts *opts = has_gpu ? &on_stream : NULL;
	char *buffer = has_gpu ? move->device : move->host;
	bool varies = (int)draw(player, RANKS) == player->rank;

	if ((int)draw(player, 4 * RANKS) == player->rank && has_gpu && loads_kernels)
		launch_new_kernel(_metadata, gpu);
	switch (draw(player, 4)) {
	case 0:
		move->expected_in = buffer;
		if (varies)
			return berth_ibroadcast(player->comm, buffer, move->bytes, from, opts,
						&move->request);
		return berth_broadcast(player->comm, buffer, move->bytes, from, opts, PATIENCE);
	case 1:
		player->signals++;
		if (player->rank == from)
			return berth_window_put_signal(player->window, to, index * MOST_BYTES,
						       varies ? move->host : buffer, move->bytes,
						       index, BERTH_SIGNAL_SET, player->signals,
						       varies ? NULL : opts, PATIENCE);
		if (player->rank != to)
			return 0;
		move->expected_in = player->part + index * MOST_BYTES;
		return berth_window_wait(player->window, from, index, player->signals, NULL, opts,
					 PATIENCE);
	default:
		return play_message(player, move, from, to);
	}
}

/* Returns the first failure. Without one, every byte has been checked. */
static int play_batch(TESTER, struct player *player, struct move *moves)
{
	bool has_gpu = player->rank != rank_without_gpu;
	int sources[BATCH], ret = 0;

	for (int i = 0; i < BATCH; i++) {
		struct move *move = &moves[i];

		sources[i] = (int)draw(player, RANKS);
		move->bytes = draw_bytes(player);
		move->seed = draw(player, UINT32_MAX);
		move->expected_in = NULL;
		fill_pattern(move->host, move->bytes, move->seed + (player->rank != sources[i]));
		if (has_gpu)
			copy_now(_metadata, gpu, move->device, move->host, move->bytes);
	}
	for (int i = 0; !ret && i < BATCH; i++)
		ret = play(_metadata, player, &moves[i], i, sources[i]);
	for (int i = 0; !ret && i < BATCH; i++)
		ret = moves[i].request ? berth_request_wait(&moves[i].request, NULL, PATIENCE) : 0;
	ret = ret ?: berth_comm_synchronize(player->comm, PATIENCE);
	for (int i = 0; !ret && i < BATCH; i++) {
		const struct move *move = &moves[i];

		if (move->expected_in && (!has_gpu || move->expected_in == move->host))
			CHECK(has_pattern(move->expected_in, move->bytes, move->seed));
		else if (move->expected_in)
			HOLDS(move->expected_in, move->bytes, move->seed);
	}
	return ret ?: berth_barrier(player->comm, NULL, PATIENCE);
}

static void *die_soon(void *arg)
{
	usleep(mix_bits(test_seed()) % 30000);
	raise(SIGKILL);
	return NULL;
}

static void follow_script(RANK)
{
	struct player player = { .comm = comm, .rank = rank, .state = test_seed() };
	bool has_gpu = rank != rank_without_gpu;
	struct move moves[BATCH] = { 0 };
	pthread_t killer;
	int ret = 0;

	player.window = WINDOW(BATCH * MOST_BYTES, &player.part,
			       .flags = has_gpu ? BERTH_WINDOW_DEVICE_MEMORY : 0);
	for (int i = 0; i < BATCH; i++) {
		moves[i].host = new_pattern(_metadata, MOST_BYTES, 0);
		moves[i].device = has_gpu ? BUFFER(MOST_BYTES, 0) : NULL;
	}
	BARRIER();
	if (rank == job_victim)
		CHECK(!pthread_create(&killer, NULL, die_soon, NULL));
	for (int i = 0; !ret && (job_victim >= 0 || i < BATCHES); i++)
		ret = play_batch(_metadata, &player, moves);
	if (job_victim < 0)
		OK(ret);
	else if (ret != -EPIPE) /* the other survivor may have closed first */
		FAILS(ECONNRESET, "rank 1", ret);
	/* What is still queued may wait for the other survivor, which has given up too. */
	berth_comm_stop(comm);
	if (has_gpu)
		OK(berth_gpu_stream_wait(gpu, stream, PATIENCE));
	for (int i = 0; i < BATCH; i++) {
		if (moves[i].request)
			berth_request_cancel(&moves[i].request);
		free(moves[i].host);
	}
}

TEST_ON(any_mix_of_calls_delivers_its_bytes, ON_CUDA | REAL_TOO)
{
	run_gpu_job(_metadata, RANKS, follow_script, -1);
	use_several_queues();
	loads_kernels = on_stand_in() && berth_kernel_ptx[0];
	run_gpu_job(_metadata, RANKS, follow_script, -1);
}

TEST_ON(so_it_does_between_threads_on_hip, ON_HIP | REAL_TOO)
{
	if (gpu_count() < RANKS)
		SKIP(return,
			   "ranks of one process need a GPU each to hold streams in a collective");
	run_gpu_job_in_threads(_metadata, RANKS, follow_script);
}

TEST_ON(so_it_does_beside_a_rank_without_a_gpu, ON_CUDA | REAL_TOO)
{
	rank_without_gpu = 2;
	run_gpu_job(_metadata, RANKS, follow_script, -1);
}

TEST_ON(so_it_does_over_the_network, ON_CUDA | REAL_TOO)
{
	use_network();
	run_gpu_job(_metadata, RANKS, follow_script, -1);
}

TEST_ON(a_death_at_any_moment_is_an_error_and_never_wrong_bytes, ON_CUDA | REAL_TOO)
{
	run_gpu_job(_metadata, RANKS, follow_script, VICTIM);
}

static void await_by_fd(TESTER, struct berth_comm *comm, struct berth_request **request)
{
	int fd = berth_comm_fd(comm), ret;

	do {
		OK(berth_comm_arm(comm));
		CHECK(is_readable(fd, PATIENCE / BERTH_MSEC));
		ret = berth_request_wait(request, NULL, 0);
	} while (ret == -ETIMEDOUT);
	OK(ret);
}

TEST_BOTH_WAYS_ON(the_fd_tells_of_a_request_on_a_stream, 2, -1, ON_CUDA | REAL_TOO)
{
	static const size_t sizes[] = { SHORT_BYTES, LONG_BYTES };
	char *buffer = BUFFER(LONG_BYTES, 0);
	struct berth_request *request;

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		fill_device(_metadata, gpu, buffer, sizes[i], 2 * i + rank);
		OK(rank ? berth_irecv(comm, 0, buffer, sizes[i], &on_stream, &request)
			: berth_isend(comm, 1, buffer, sizes[i], &on_stream, &request));
		await_by_fd(_metadata, comm, &request);
		HOLDS(buffer, sizes[i], 2 * i);
	}
}

TEST_HARNESS_MAIN
