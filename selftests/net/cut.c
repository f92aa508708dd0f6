// SPDX-License-Identifier: MIT
/* Collectives after a cut between only two of the hosts. */
#include <berth/recovery.h>

#include "support.h"

enum {
	READY,
	CUT,
	FAILED,
	DONE
};

/* There are enough for reports to be forwarded. Hosts 0 and 1 cannot reach each other. */
#define HOST_COUNT 10
/* The last one shares host 5, and is not its reporter. */
#define RANKS (HOST_COUNT + 1)

static struct berth_comm *join_on_host(TESTER, int rank)
{
	struct berth_comm_opts opts = job_opts(rank, RANKS);

	enter_host(_metadata, rank < HOST_COUNT ? rank : 5);
	opts.key = TEST_KEY;
	opts.address = "host0";
	return join_with(_metadata, opts);
}

static void call_across_a_cut(TESTER, int rank)
{
	struct berth_comm *comm = join_on_host(_metadata, rank), *group = NULL, *survivors = NULL;

	OK(berth_comm_split(comm, rank == 1, rank, PATIENCE, &group));
	announce(READY);
	AWAIT(CUT);
	/* Ranks 0 and 1 make no call after this one until all have failed. */
	FAILS(EHOSTUNREACH, rank < 2 ? NULL : "has lost its connection to rank",
	      berth_barrier(comm, NULL, PATIENCE));
	announce(FAILED);
	EVENTUALLY(announced(FAILED) == RANKS);
	FAILS(EHOSTUNREACH, NULL, berth_barrier(comm, NULL, PATIENCE));

	/* A group that has only one of the two still works, even if it has to wait. */
	if (rank == 2)
		sleep_ms(400);
	OK(berth_barrier(group, NULL, PATIENCE));
	if (rank != 1) {
		OK(berth_comm_shrink(comm, NULL, 0, PATIENCE, &survivors));
		ASSERT_EQ(RANKS - 1, berth_comm_ranks(survivors));
		OK(berth_barrier(survivors, NULL, PATIENCE));
	}
	announce(DONE);
	EVENTUALLY(announced(DONE) == RANKS);
	berth_comm_close(survivors);
	berth_comm_close(group);
	berth_comm_close(comm);
}

TEST(a_collective_that_fails_beside_a_cut_ends_on_every_rank)
{
	pid_t pids[RANKS];

	NEEDS(tcp_info);
	MAKE_NETWORK(10);
	setenv("BERTH_NET_TIMEOUT_MS", SLOWED ? "10000" : "3000", 1);
	setenv("BERTH_SOCKET_IFNAME", "eth0", 1);
	for (int rank = 0; rank < RANKS; rank++)
		pids[rank] = spawn(_metadata, call_across_a_cut, rank);
	EVENTUALLY(announced(READY) == RANKS);
	CHECK(RUN("sh", "-ec",
		  "for n in 0 1; do ip link set port$n type bridge_slave isolated on; done"));
	announce(CUT);
	for (int rank = 0; rank < RANKS; rank++)
		reap(_metadata, pids[rank]);
}

TEST_HARNESS_MAIN
