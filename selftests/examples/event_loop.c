// SPDX-License-Identifier: MIT
/* Rank 0 serves the others from poll(): berth run -n 3 -- build/examples/event_loop */
#include <errno.h>
#include <poll.h>
#include <stdio.h>

#include <berth.h>

/* Writes the request straight into shared memory. */
static int ask(struct berth_comm *comm)
{
	void *space;
	int ret = berth_send_reserve(comm, 0, 64, &space, NULL, BERTH_FOREVER);

	return ret ? ret
		   : berth_send_commit(comm, 0,
				       snprintf(space, 64, "hello from %d", berth_comm_rank(comm)));
}

static int serve(struct berth_comm *comm)
{
	struct pollfd poller = { .fd = berth_comm_fd(comm), .events = POLLIN };
	int clients = berth_comm_ranks(comm) - 1, ret = poller.fd < 0 ? poller.fd : 0;

	while (!ret && clients) {
		struct berth_status status = { .size = sizeof(status) };
		const void *request;

		ret = berth_recv_acquire(comm, BERTH_ANY_PEER, &request, &status, NULL, 0);
		if (!ret) {
			printf("%.*s\n", (int)status.bytes, (const char *)request);
			ret = berth_recv_release(comm, status.peer);
		} else if (ret == -EPIPE || ret == -ECONNRESET) {
			clients--;
			ret = 0;
		} else if (ret == -ETIMEDOUT) {
			ret = berth_comm_arm(comm);
			poll(&poller, 1, -1);
		}
	}
	return ret;
}

int main(void)
{
	struct berth_comm *comm = NULL;
	int ret = berth_comm_join(NULL, 30 * BERTH_SEC, &comm);

	if (!ret)
		ret = berth_comm_rank(comm) ? ask(comm) : serve(comm);
	if (ret)
		fprintf(stderr, "%s\n", berth_last_error());
	berth_comm_close(comm);
	return ret ? 1 : 0;
}
