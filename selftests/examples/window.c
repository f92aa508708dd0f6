// SPDX-License-Identifier: MIT
/* Each rank puts a row into rank 0's window: berth run -n 3 -- build/examples/window */
#include <stdio.h>

#include <berth.h>

#define ROWS_ARRIVED 0

static int collect_rows(struct berth_comm *comm)
{
	int rank = berth_comm_rank(comm), ranks = berth_comm_ranks(comm);
	int row = 10 * rank, ret;
	struct berth_window *window;
	void *rows;

	ret = berth_window_create(comm, rank ? 0 : ranks * sizeof(row), NULL, BERTH_FOREVER,
				  &window);
	if (!ret)
		ret = berth_window_put_signal(window, 0, rank * sizeof(row), &row, sizeof(row),
					      ROWS_ARRIVED, BERTH_SIGNAL_ADD, 1, NULL,
					      BERTH_FOREVER);
	if (!ret && !rank)
		ret = berth_window_wait(window, BERTH_ANY_PEER, ROWS_ARRIVED, ranks, NULL, NULL,
					BERTH_FOREVER);
	if (!ret)
		ret = berth_window_part(window, rank, &rows, NULL);
	for (int i = 0; !ret && !rank && i < ranks; i++)
		printf("%d%c", ((int *)rows)[i], i + 1 < ranks ? ' ' : '\n');
	/* A rank that left early would fail the wait. */
	return ret ? ret : berth_barrier(comm, NULL, BERTH_FOREVER);
}

int main(void)
{
	struct berth_comm *comm = NULL;
	int ret = berth_comm_join(NULL, 30 * BERTH_SEC, &comm);

	if (!ret)
		ret = collect_rows(comm);
	if (ret)
		fprintf(stderr, "%s\n", berth_last_error());
	berth_comm_close(comm);
	return ret ? 1 : 0;
}
