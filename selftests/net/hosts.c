// SPDX-License-Identifier: MIT
/* Four hosts in network namespaces, with two ranks each. */
#include <netinet/tcp.h>

#include "support.h"

#include "support/internals.h"

#include "lib/comm/transport/socket/socket.h"

#define RANKS 8

enum {
	READY,
	DONE
};

static const char *address = "10.77.0.1";
static void (*body)(RANK);

static struct berth_comm_opts opts_on_host(TESTER, int rank)
{
	struct berth_comm_opts opts = job_opts(rank, RANKS);

	enter_host(_metadata, rank / 2);
	opts.key = TEST_KEY;
	opts.address = address;
	return opts;
}

static void be_rank_on_host(TESTER, int rank)
{
	struct berth_comm *comm = join_with(_metadata, opts_on_host(_metadata, rank));

	body(_metadata, comm, rank, RANKS);
	berth_comm_close(comm);
}

static void run_on_hosts(TESTER, void (*fn)(RANK), int victim)
{
	body = fn;
	run_with_victim(_metadata, RANKS, be_rank_on_host, victim);
}

static void swap_messages(RANK)
{
	for (int step = 1; step < ranks; step++) {
		int to = (rank + step) % ranks, from = (rank + ranks - step) % ranks;
		char *buffer = new_pattern(_metadata, MIB + step, rank);
		struct berth_request *request;
		const void *message;
		void *space;

		OK(berth_isend(comm, to, buffer, MIB + step, NULL, &request));
		RECV(from, MIB + step, from);
		OK(berth_request_wait(&request, NULL, PATIENCE));
		OK(berth_send_reserve(comm, to, 70000, &space, NULL, PATIENCE));
		fill_pattern(space, 70000, step);
		OK(berth_send_commit(comm, to, 70000));
		OK(berth_recv_acquire(comm, from, &message, NULL, NULL, PATIENCE));
		CHECK(has_pattern(message, 70000, step));
		OK(berth_recv_release(comm, from));
		free(buffer);
	}
}

static void put_to_all(RANK)
{
	char *own, *buffer = new_pattern(_metadata, 300000, rank);
	struct berth_window *window = new_window(_metadata, comm, (size_t)ranks * 300000, &own);

	for (int peer = 0; peer < ranks; peer++)
		OK(berth_window_put_signal(window, peer, (size_t)rank * 300000, buffer, 300000, 0,
					   BERTH_SIGNAL_ADD, 1, NULL, PATIENCE));
	OK(berth_window_wait(window, BERTH_ANY_PEER, 0, ranks, NULL, NULL, PATIENCE));
	for (int peer = 0; peer < ranks; peer++)
		CHECK(has_pattern(own + (size_t)peer * 300000, 300000, peer));
	free(buffer);
}

#define COUNT ((size_t)40000)

static void run_collectives(RANK)
{
	static int32_t send[RANKS * COUNT], recv[RANKS * COUNT];
	size_t part = COUNT * sizeof(*send), parts[RANKS];

	for (size_t i = 0; i < RANKS * COUNT; i++) {
		send[i] = (int32_t)i * 8 + rank;
		parts[i % RANKS] = part;
	}
	OK(berth_allreduce(comm, send, recv, RANKS * COUNT, BERTH_I32, BERTH_SUM, NULL, PATIENCE));
	for (size_t i = 0; i < RANKS * COUNT; i++)
		ASSERT_EQ(i * 64 + 28, recv[i]);
	OK(berth_reduce_scatter(comm, send, recv, COUNT, BERTH_I32, BERTH_MAX, NULL, PATIENCE));
	for (size_t i = 0; i < COUNT; i++)
		ASSERT_EQ((rank * COUNT + i) * 8 + 7, recv[i]);
	OK(berth_alltoall(comm, send, parts, recv, parts, NULL, PATIENCE));
	for (size_t i = 0; i < RANKS * COUNT; i++)
		ASSERT_EQ((rank * COUNT + i % COUNT) * 8 + i / COUNT, recv[i]);
	OK(berth_gather(comm, send + 1, recv, part, 5, NULL, PATIENCE));
	for (size_t i = 0; rank == 5 && i < RANKS * COUNT; i++)
		ASSERT_EQ((i % COUNT + 1) * 8 + i / COUNT, recv[i]);
	OK(berth_allgather(comm, send, recv, part, NULL, PATIENCE));
	for (size_t i = 0; i < RANKS * COUNT; i++)
		ASSERT_EQ(i % COUNT * 8 + i / COUNT, recv[i]);
	OK(berth_broadcast(comm, send, sizeof(send), 3, NULL, PATIENCE));
	for (size_t i = 0; i < RANKS * COUNT; i++)
		ASSERT_EQ(i * 8 + 3, send[i]);
}

static void do_everything(RANK)
{
	swap_messages(_metadata, comm, rank, ranks);
	put_to_all(_metadata, comm, rank, ranks);
	run_collectives(_metadata, comm, rank, ranks);
	for (int peer = 0; peer < ranks; peer++) {
		struct berth_peer_info info = peer_info(_metadata, comm, peer);

		ASSERT_EQ(peer / 2, info.host);
		ASSERT_EQ(shared->pids[peer], info.pid);
		ASSERT_STREQ(peer / 2 == rank / 2 ? "shm" : "net", info.transport);
		CHECK_TEXT(info.reason, peer / 2 == rank / 2 ? "shared memory" : shared->text);
	}
	BARRIER();
}

/* Each host lists its unreachable interface first, so this also shows that it is skipped. */
TEST(every_operation_works_over_ipv4)
{
	MAKE_NETWORK(4);
	strcpy(shared->text, "probe region; TCP with 10.77.0.");
	run_on_hosts(_metadata, do_everything, -1);
}

TEST(every_operation_works_over_ipv6)
{
	if (access("/proc/net/if_inet6", F_OK))
		SKIP(return, "this kernel has no IPv6");
	MAKE_NETWORK(4);
	address = "[fd77::1]:4000";
	strcpy(shared->text, "TCP with [fd77::");
	run_on_hosts(_metadata, do_everything, -1);
}

static void swap_once(RANK)
{
	SEND((rank + 3) % ranks, 10, 0);
	RECV((rank + 5) % ranks, 10, 0);
	/* A short send waits only a second for its connection to open. */
	OK(berth_flush(comm, (rank + 3) % ranks, PATIENCE));
	CHECK_TEXT(peer_info(_metadata, comm, (rank + 3) % ranks).reason, shared->text);
	BARRIER();
}

static void start_late(TESTER, int rank)
{
	if (rank == (int)shared->values[0]) {
		EVENTUALLY(announced(READY) == RANKS - 1);
		sleep_ms(300);
	}
	announce(READY);
	be_rank_on_host(_metadata, rank);
}

TEST(a_late_starter_joins_by_name_even_if_it_is_rank_0)
{
	MAKE_NETWORK(4);
	address = "host0";
	body = swap_once;
	for (shared->values[0] = 0; shared->values[0] < RANKS; shared->values[0] += 5) {
		shared->flags[READY] = 0;
		run_processes(_metadata, RANKS, start_late);
	}
}

TEST(an_unreachable_interface_is_skipped_even_if_it_is_listed_first)
{
	MAKE_NETWORK(4);
	setenv("NCCL_SOCKET_IFNAME", "dead,eth", 1);
	strcpy(shared->text, "TCP with 10.77.0.");
	run_on_hosts(_metadata, swap_once, -1);
}

static void fail_to_join(TESTER, int rank)
{
	struct berth_comm_opts opts = opts_on_host(_metadata, rank);
	struct berth_comm *comm;
	int ret = berth_comm_join(&opts, PATIENCE, &comm);

	CHECK(ret == -EHOSTUNREACH || ret == -EPIPE);
	if (strstr(berth_last_error(), "tried 10.66.0.") &&
	    strstr(berth_last_error(), "(no answer)"))
		announce(DONE);
}

TEST(if_no_interface_works_the_addresses_that_were_tried_are_listed)
{
	MAKE_NETWORK(4);
	setenv("NCCL_SOCKET_IFNAME", "^eth", 1);
	setenv("BERTH_NET_TIMEOUT_MS", "3000", 1);
	run_processes(_metadata, RANKS, fail_to_join);
	CHECK(announced(DONE));
}

TEST(rank_0_says_why_others_may_not_reach_its_address)
{
	struct berth_comm_opts opts;
	struct berth_comm *comm;

	MAKE_NETWORK(2);
	opts = opts_on_host(_metadata, 0);
	opts.address = "localhost";
	FAILS(ETIMEDOUT, "listens only on the loopback address localhost",
	      berth_comm_join(&opts, BRIEFLY, &comm));
	opts.address = "host1";
	FAILS(EADDRNOTAVAIL, "at host1, but rank 0 is on another host",
	      berth_comm_join(&opts, BRIEFLY, &comm));
	/* A proxy may forward a port that was chosen for it, and a NAT a whole address. */
	opts.address = "host1:7000";
	FAILS(ETIMEDOUT, "host1 must lead to rank 0, but is not one of its host's",
	      berth_comm_join(&opts, BRIEFLY, &comm));
	opts.address = "192.0.2.1";
	FAILS(ETIMEDOUT, "192.0.2.1 must lead to rank 0", berth_comm_join(&opts, BRIEFLY, &comm));
	opts.address = "host1,host0";
	FAILS(ETIMEDOUT, "ranks 1-7", berth_comm_join(&opts, BRIEFLY, &comm));
	CHECK(!strstr(berth_last_error(), "address"));

	opts.address = NULL;
	setenv("OMPI_COMM_WORLD_RANK", "0", 1);
	setenv("OMPI_COMM_WORLD_SIZE", "8", 1);
	setenv("PMIX_NAMESPACE", "prterun-host1-77@1", 1);
	FAILS(EADDRNOTAVAIL, "rank 0 is on another host", berth_comm_join(&opts, PATIENCE, &comm));
}

static void note_warning(void *context, enum berth_log_level level, const char *message)
{
	if (level == BERTH_LOG_WARNING && strstr(message, "only on the loopback address"))
		announce(DONE);
}

static void wait_on_loopback(TESTER, int rank)
{
	struct berth_comm_opts opts = job_opts(rank, 2);
	struct berth_comm *comm;

	opts.key = TEST_KEY;
	opts.address = "127.0.0.1";
	enter_host(_metadata, 0);
	berth_log_set(note_warning, NULL);
	if (rank)
		AWAIT(DONE);
	comm = join_with(_metadata, opts);
	berth_comm_close(comm);
}

TEST(rank_0_warns_of_loopback_while_it_goes_on_waiting)
{
	MAKE_NETWORK(1);
	run_processes(_metadata, 2, wait_on_loopback);
}

static void join_as_under_torchrun(TESTER, int rank)
{
	struct berth_comm_opts opts = opts_on_host(_metadata, rank);
	struct berth_comm *comm;

	opts.address = NULL;
	setenv("RANK", (char[]){ (char)('0' + rank), 0 }, 1);
	setenv("WORLD_SIZE", "8", 1);
	setenv("LOCAL_WORLD_SIZE", "2", 1);
	setenv("MASTER_ADDR", rank < 2 ? "localhost" : "host0", 1);
	comm = join_with(_metadata, opts);
	BARRIER();
	berth_comm_close(comm);
}

TEST(the_first_host_may_have_localhost_as_master_addr)
{
	MAKE_NETWORK(4);
	run_processes(_metadata, RANKS, join_as_under_torchrun);
}

TEST(localhost_as_master_addr_opens_no_port_without_a_key)
{
	struct berth_comm *comm;

	MAKE_NETWORK(1);
	enter_host(_metadata, 0);
	clearenv();
	setenv("RANK", "0", 1);
	setenv("WORLD_SIZE", "2", 1);
	setenv("LOCAL_WORLD_SIZE", "1", 1);
	setenv("MASTER_ADDR", "localhost", 1);
	FAILS(ENOKEY, "takes a key", berth_comm_join(NULL, BRIEFLY, &comm));
}

static int count_addresses(TESTER, const char *variable, const char *list)
{
	struct peer_address peer_address;

	setenv(variable, list, 1);
	return berth_list_own_addresses(&peer_address, NULL) ?: peer_address.address_count;
}

TEST(lists_of_interfaces_are_read_as_their_owner_reads_them)
{
	int all;

	MAKE_NETWORK(1);
	enter_host(_metadata, 0);
	all = count_addresses(_metadata, "NCCL_SOCKET_IFNAME", "");
	CHECK(all > 1);
	ASSERT_EQ(all, count_addresses(_metadata, "NCCL_SOCKET_IFNAME", "x"));
	ASSERT_EQ(1, count_addresses(_metadata, "NCCL_SOCKET_IFNAME", "=dead0:1, eth0"));
	ASSERT_EQ(all, count_addresses(_metadata, "BERTH_SOCKET_IFNAME", "dead0 , eth0\n"));
}

TEST(a_missing_server_or_interface_is_named)
{
	struct berth_comm_opts opts;
	struct berth_comm *comm;

	MAKE_NETWORK(2);
	address = "nowhere.invalid,10.66.0.1,host0:4000";
	opts = opts_on_host(_metadata, 2);
	FAILS(ETIMEDOUT, "10.66.0.1:4000 (no answer), 10.77.0.1:4000 (Connection refused)",
	      berth_comm_join(&opts, BRIEFLY, &comm));
	CHECK_TEXT(berth_last_error(), "tried nowhere.invalid (");
	setenv("NCCL_SOCKET_IFNAME", "=eth", 1);
	FAILS(ENODEV, "NCCL_SOCKET_IFNAME=\"=eth\" leaves no interface",
	      berth_comm_join(&opts, BRIEFLY, &comm));
	CHECK_TEXT(berth_last_error(), "dead0, eth0");
}

/* Rank 3 is not a leader, and has no connections. */
static void wait_for_rank_3(RANK)
{
	announce(READY);
	if (rank == 3) {
		EVENTUALLY(announced(READY) == ranks);
		raise(SIGKILL);
	}
	FAILS(ECONNRESET, "rank 3 (pid",
	      rank % 3 == 2 ? berth_barrier(comm, NULL, PATIENCE)
			    : berth_recv(comm, rank % 3 ? 3 : BERTH_ANY_PEER, NULL, 0, NULL, NULL,
					 PATIENCE));
	announce(DONE);
	EVENTUALLY(announced(DONE) == ranks - 1);
}

TEST(a_killed_rank_is_named_on_every_host)
{
	MAKE_NETWORK(4);
	run_on_hosts(_metadata, wait_for_rank_3, 3);
}

static void lose_host_3(RANK)
{
	int peer = rank < 6 ? 6 + rank % 2 : 1, ret;
	char *buffer = new_pattern(_metadata, 8 * MIB, 0);

	/* Rank 0 has data in flight when the link goes down, and the others are idle. */
	announce(READY);
	ret = rank ? berth_recv(comm, peer, NULL, 0, NULL, NULL, PATIENCE)
		   : berth_send(comm, peer, buffer, 8 * MIB, NULL, PATIENCE);
	free(buffer);
	FAILS(EHOSTUNREACH, "cannot be reached", ret);
	ASSERT_EQ(BERTH_PEER_UNREACHABLE, peer_state(_metadata, comm, peer));
	FAILS(EHOSTUNREACH, "cannot be reached", berth_barrier(comm, NULL, PATIENCE));
	if (rank < 6) {
		SEND((rank + 2) % 6, 10, 0);
		RECV((rank + 4) % 6, 10, 0);
	}
	announce(DONE);
	EVENTUALLY(announced(DONE) == ranks);
}

TEST(a_cut_link_is_reported_on_both_sides_and_the_rest_go_on)
{
	pid_t pids[RANKS];

	NEEDS(tcp_info);
	MAKE_NETWORK(4);
	setenv("BERTH_NET_TIMEOUT_MS", "3000", 1);
	body = lose_host_3;
	for (int rank = 0; rank < RANKS; rank++)
		pids[rank] = spawn(_metadata, be_rank_on_host, rank);
	EVENTUALLY(announced(READY) == RANKS);
	CHECK(RUN("ip", "link", "set", "port3", "nomaster"));
	for (int rank = 0; rank < RANKS; rank++)
		reap(_metadata, pids[rank]);
}

static uint64_t bytes_received(TESTER)
{
	FILE *devices = fopen("/proc/self/net/dev", "re");
	uint64_t bytes = 0;
	char line[256];

	CHECK(devices);
	while (fgets(line, sizeof(line), devices))
		if (strstr(line, "eth0:"))
			bytes = strtoull(strchr(line, ':') + 1, NULL, 10);
	fclose(devices);
	return bytes;
}

/* A host receives about @expected bytes. If each rank had its own copy sent, it would be twice
 * that. */
#define COSTS(expected, call)                                                    \
	do {                                                                     \
		uint64_t before = bytes_received(_metadata);                     \
                                                                                 \
		BARRIER();                                                       \
		OK(call);                                                        \
		ASSERT_GT(bytes_received(_metadata) - before, (expected) / 2);   \
		ASSERT_LT(bytes_received(_metadata) - before, (expected)*3 / 2); \
		BARRIER();                                                       \
	} while (0)

static void count_traffic(RANK)
{
	char *buffer = calloc(8, MIB);

	CHECK(buffer);
	COSTS(12 * MIB,
	      berth_allreduce(comm, buffer, buffer, 2 * MIB, BERTH_F32, BERTH_SUM, NULL, PATIENCE));
	COSTS(6 * MIB, berth_allgather(comm, buffer + rank * MIB, buffer, MIB, NULL, PATIENCE));
	COSTS(6 * MIB, berth_reduce_scatter(comm, buffer, buffer + rank * MIB, MIB / 4, BERTH_F32,
					    BERTH_SUM, NULL, PATIENCE));
	/* Each of the host's two ranks carries a lane, with one connection to each other host. */
	ASSERT_EQ(6, count_tcp_sockets(TCP_ESTABLISHED));
	announce(DONE);
	EVENTUALLY(announced(DONE) == ranks);
	free(buffer);
}

TEST(a_collective_crosses_the_network_once_for_each_host)
{
	MAKE_NETWORK(4);
	run_on_hosts(_metadata, count_traffic, -1);
}

static void look_for_ports(RANK)
{
	swap_messages(_metadata, comm, rank, ranks);
	ASSERT_EQ(0, count_tcp_sockets(0));
}

/* A port that had been used and closed would still show, in TIME_WAIT. */
TEST(a_job_on_one_host_opens_no_port)
{
	MAKE_NETWORK(1);
	enter_host(_metadata, 0);
	setenv("BERTH_JOB_KEY", TEST_KEY, 1);
	setenv("MASTER_ADDR", "host0", 1);
	setenv("RANK", "0", 1);
	setenv("WORLD_SIZE", "3", 1);
	setenv("LOCAL_WORLD_SIZE", "3", 1);
	run_job(_metadata, 3, look_for_ports, -1);
}

static void look_for_listeners(TESTER, int rank)
{
	struct berth_comm_opts opts = job_opts(rank, 2);
	struct berth_comm *comm;

	opts.key = TEST_KEY;
	opts.address = "host0";
	comm = join_with(_metadata, opts);
	ASSERT_STREQ("shm", peer_info(_metadata, comm, !rank).transport);
	ASSERT_EQ(0, count_tcp_sockets(TCP_LISTEN));
	berth_comm_close(comm);
}

TEST(a_job_that_turns_out_to_be_on_one_host_closes_its_ports)
{
	MAKE_NETWORK(1);
	enter_host(_metadata, 0);
	run_processes(_metadata, 2, look_for_listeners);
}

/* Rank 2 is on rank 0's host. */
TEST_HOSTS(a_timeout_covers_the_waits_for_neighbours_and_for_other_hosts, 2, 3)
{
	int32_t sum = 1;

	if (rank) {
		AWAIT(rank);
		sleep_ms(rank == 2 ? NEARLY_THE_TIMEOUT_MS : 0);
	} else {
		announce(2);
		TIMES_OUT_ONCE(berth_allreduce(comm, &sum, &sum, 1, BERTH_I32, BERTH_SUM, NULL,
					       THE_TIMEOUT));
		announce(1);
	}
	OK(berth_allreduce(comm, &sum, &sum, 1, BERTH_I32, BERTH_SUM, NULL, PATIENCE));
	ASSERT_EQ(3, sum);
}

TEST_HARNESS_MAIN
