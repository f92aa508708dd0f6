// SPDX-License-Identifier: MIT
/*
 * Input from the network. An input's first byte picks the stage: the rendezvous as the server or as
 * a client, frames, the votes of an agreement, or either end of a newcomer's connection. No network
 * socket is ever opened, so the peers' addresses are not used.
 */
#include <unistd.h>

#include "lib/comm/core/comm.h"

#include "wire.h"

int new_sock(struct sock *sock)
{
	int ends[2];

	OK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends));
	*sock = berth_sock_of(private_fd(ends[0]));
	return ends[1];
}

int connect_to(const struct rank *rank, uint32_t peer)
{
	struct pending pending = { .hello.greeting.rank = peer };
	struct verdict verdict;
	int fd = new_sock(&pending.sock);

	berth_net_accept(rank->comm->worker->job.net, &pending);
	CHECK(read(fd, &verdict, sizeof(verdict)) == sizeof(verdict));
	if (verdict.answer == ANSWER_WELCOME)
		return fd;
	close(fd);
	return -1;
}

void serve_network(const struct rank *rank)
{
	struct net *net = rank->comm->worker->job.net;

	net_lock(net);
	while (berth_connections_read(net->active, net->active_count))
		continue;
	berth_connections_flush(net->active, net->active_count);
	berth_net_check_departures(net);
	net_unlock(net);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	clearenv();
	OK(setenv("BERTH_MODULE", "off", 1));
	OK(setenv("BERTH_NET", "epoll", 1));
	learn_greeting();
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static void (*const stages[])(struct input) = { try_as_server,	 try_as_client,
							try_frames,	 try_votes,
							try_as_listener, try_as_newcomer };
	struct input input = { data, size };
	size_t stage = take(&input, 1) % ARRAY_SIZE(stages);

	stages[stage](input);
	return 0;
}
