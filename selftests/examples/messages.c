// SPDX-License-Identifier: MIT
/* Each rank passes a tensor to the next: berth run -n 3 -- build/examples/messages */
#include <stdio.h>

#include <berth.h>

#define COUNT (1 << 20)

static float out[COUNT], in[COUNT];

static int pass_on(struct berth_comm *comm)
{
	int rank = berth_comm_rank(comm), ranks = berth_comm_ranks(comm);
	int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
	struct berth_request *sending;
	int ret;

	for (int i = 0; i < COUNT; i++)
		out[i] = (float)(rank + i);

	/* It is longer than the queue, so with a blocking send all would wait for each other. */
	ret = berth_isend(comm, next, out, sizeof(out), NULL, &sending);
	if (!ret)
		ret = berth_recv(comm, previous, in, sizeof(in), NULL, NULL, BERTH_FOREVER);
	if (!ret)
		ret = berth_request_wait(&sending, NULL, BERTH_FOREVER);
	if (!ret)
		printf("rank %d got %.0f to %.0f\n", rank, in[0], in[COUNT - 1]);
	return ret;
}

int main(void)
{
	struct berth_comm *comm = NULL;
	int ret = berth_comm_join(NULL, 30 * BERTH_SEC, &comm);

	if (!ret)
		ret = pass_on(comm);
	if (ret)
		fprintf(stderr, "%s\n", berth_last_error());
	berth_comm_close(comm);
	return ret ? 1 : 0;
}
