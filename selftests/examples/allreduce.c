// SPDX-License-Identifier: MIT
/* Sums a tensor over all ranks: berth run -n 2 -- build/examples/allreduce */
#include <stdio.h>

#include <berth.h>

int main(void)
{
	struct berth_comm *comm = NULL;
	float tensor[4] = { 1, 2, 3, 4 };
	int ret = berth_comm_join(NULL, 30 * BERTH_SEC, &comm);

	if (!ret)
		ret = berth_allreduce(comm, tensor, tensor, 4, BERTH_F32, BERTH_SUM, NULL,
				      BERTH_FOREVER);
	if (ret)
		fprintf(stderr, "%s\n", berth_last_error());
	else
		printf("rank %d: %g %g %g %g\n", berth_comm_rank(comm), tensor[0], tensor[1],
		       tensor[2], tensor[3]);
	berth_comm_close(comm);
	return ret ? 1 : 0;
}
