// SPDX-License-Identifier: MIT
/* Sends a tensor from one rank's GPU to the other's: berth run -n 2 -- build/examples/gpu_send */
#include <stdio.h>
#include <stdlib.h>

#include <berth.h>

#define BYTES (1 << 20)
#define TIMEOUT (30 * BERTH_SEC)

static int transfer(struct berth_comm *comm, void *tensor, void *stream)
{
	struct berth_op_opts opts = { .size = sizeof(opts),
				      .flags = BERTH_OP_DEVICE_MEMORY | BERTH_OP_STREAM,
				      .stream = stream };
	int ret;

	/* Either returns at once. */
	if (berth_comm_rank(comm) == 0)
		ret = berth_send(comm, 1, tensor, BYTES, &opts, TIMEOUT);
	else
		ret = berth_recv(comm, 0, tensor, BYTES, NULL, &opts, TIMEOUT);
	/* This waits, and has any error. */
	return ret ? ret : berth_comm_synchronize(comm, TIMEOUT);
}

static int run(struct berth_comm *comm, int gpu, void *tensor, void *stream)
{
	char text[32];
	int ret;

	snprintf(text, sizeof(text), "rank %d's tensor", berth_comm_rank(comm));
	ret = berth_gpu_copy(gpu, tensor, text, sizeof(text), stream);
	ret = ret ?: transfer(comm, tensor, stream);
	ret = ret ?: berth_gpu_copy(gpu, text, tensor, sizeof(text), stream);
	ret = ret ?: berth_gpu_stream_wait(gpu, stream, TIMEOUT);
	if (!ret)
		printf("rank %d has %s\n", berth_comm_rank(comm), text);
	return ret ?: berth_barrier(comm, NULL, TIMEOUT);
}

int main(void)
{
	struct berth_comm_opts opts = { .size = sizeof(opts), .flags = BERTH_COMM_GPU, .ranks = 2 };
	struct berth_driver_info driver = { .size = sizeof(driver) };
	const char *rank = getenv("BERTH_LOCAL_RANK");
	void *stream = NULL, *tensor = NULL;
	struct berth_comm *comm = NULL;
	int ret = berth_driver_get_info(&driver);

	if (rank && driver.gpus)
		opts.gpu = (int)(strtoul(rank, NULL, 10) % driver.gpus);
	ret = ret ?: berth_comm_join(&opts, TIMEOUT, &comm);
	ret = ret ?: berth_gpu_stream_create(opts.gpu, &stream);
	ret = ret ?: berth_gpu_alloc(opts.gpu, BYTES, &tensor);
	ret = ret ?: run(comm, opts.gpu, tensor, stream);
	if (ret)
		fprintf(stderr, "%s\n", berth_last_error());
	berth_comm_close(comm);
	berth_gpu_free(opts.gpu, tensor);
	if (stream)
		berth_gpu_stream_close(opts.gpu, stream);
	return ret ? 1 : 0;
}
