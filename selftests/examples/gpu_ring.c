// SPDX-License-Identifier: MIT
/* Each rank puts a value on the next one's GPU: berth run -n 2 -- build/examples/gpu_ring */
#include <stdio.h>
#include <stdlib.h>

#include <berth.h>

#define ARRIVED 0

static int pass_on(struct berth_comm *comm, int gpu, void *stream)
{
	struct berth_window_opts window_opts = { .size = sizeof(window_opts),
						 .flags = BERTH_WINDOW_DEVICE_MEMORY };
	struct berth_op_opts opts = { .size = sizeof(opts),
				      .flags = BERTH_OP_DEVICE_MEMORY | BERTH_OP_STREAM,
				      .stream = stream };
	int rank = berth_comm_rank(comm), ranks = berth_comm_ranks(comm), value = 10 * rank;
	int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
	struct berth_peer_info peer = { .size = sizeof(peer) };
	struct berth_window *window;
	void *part;
	int *slots;
	int ret =
		berth_window_create(comm, 2 * sizeof(value), &window_opts, BERTH_FOREVER, &window);

	ret = ret ?: berth_window_part(window, rank, &part, NULL);
	if (ret)
		return ret;
	/* Slot 0 takes what arrives, and slot 1 is sent. A kernel would write that. */
	slots = part;
	ret = berth_gpu_copy(gpu, slots + 1, &value, sizeof(value), stream);
	if (ret)
		return ret;

	/* Both return at once, and a graph can capture them. */
	ret = berth_window_put_signal(window, next, 0, slots + 1, sizeof(value), ARRIVED,
				      BERTH_SIGNAL_ADD, 1, &opts, BERTH_FOREVER);
	opts.flags |= BERTH_OP_CONSUME;
	ret = ret ?: berth_window_wait(window, previous, ARRIVED, 1, NULL, &opts, BERTH_FOREVER);

	/* A stream goes on even if a peer has died, so ask before trusting the result. */
	ret = ret ?: berth_comm_synchronize(comm, 30 * BERTH_SEC);
	ret = ret ?: berth_gpu_copy(gpu, &value, slots, sizeof(value), stream);
	ret = ret ?: berth_gpu_stream_wait(gpu, stream, 30 * BERTH_SEC);
	ret = ret ?: berth_comm_peer(comm, previous, &peer);
	if (!ret)
		printf("rank %d got %d by %s\n", rank, value, peer.transport);
	return ret ?: berth_barrier(comm, NULL, BERTH_FOREVER);
}

int main(void)
{
	struct berth_comm_opts opts = { .size = sizeof(opts), .flags = BERTH_COMM_GPU };
	struct berth_driver_info driver = { .size = sizeof(driver) };
	const char *rank = getenv("BERTH_RANK");
	struct berth_comm *comm = NULL;
	void *stream = NULL;
	int ret = berth_driver_get_info(&driver);

	if (rank && driver.gpus)
		opts.gpu = (int)(strtoul(rank, NULL, 10) % driver.gpus);
	ret = ret ?: berth_comm_join(&opts, 30 * BERTH_SEC, &comm);
	ret = ret ?: berth_gpu_stream_create(opts.gpu, &stream);
	ret = ret ?: pass_on(comm, opts.gpu, stream);
	if (ret)
		fprintf(stderr, "%s\n", berth_last_error());
	berth_comm_close(comm);
	if (stream)
		berth_gpu_stream_close(opts.gpu, stream);
	return ret ? 1 : 0;
}
