// SPDX-License-Identifier: MIT
/* Failure reports among more hosts than are all connected to each other. */
#include "net/support.h"

#include "support/internals.h"

#include "lib/comm/transport/net/engine.h"

enum {
	READY,
	DONE
};

#define MANY_HOSTS 512
/* Two at each distance from 1 to 128, and one at 256. */
#define NEIGHBOURS 17

/* Which hosts the reporter of each asks for a connection. */
static bool connects[MANY_HOSTS][MANY_HOSTS];

/* Makes the reporter of host @own, with no thread and no peers. */
static struct worker *make_reporter(TESTER, int own, int hosts, int host_ranks)
{
	static uint64_t names[BERTH_RANKS_MAX];
	struct worker *worker = berth_worker_create(own * host_ranks, hosts * host_ranks);
	struct job *job;

	CHECK(worker);
	job = &worker->job;
	for (int rank = 0; rank < job->ranks; rank++)
		names[rank] = rank / host_ranks;
	berth_hosts_arrange(&job->hosts, job->rank, job->ranks, names);
	OK(berth_endpoint_init(&job->endpoint, false, NULL));
	OK(berth_job_map(job, true));
	setenv("BERTH_NET", "epoll", 1);
	OK(berth_net_create(job, NULL, BERTH_SEC));
	berth_worker_start(worker);
	return worker;
}

/* Fills in the row of @connects, and returns how many connections the reporter has asked for. */
static int ask_reporter(struct worker *worker)
{
	struct job *job = &worker->job;
	int count = 0;

	berth_net_check_departures(job->net);
	memset(connects[job->hosts.own], 0, sizeof(*connects));
	connection_for_each(connection, job->net) {
		connects[job->hosts.own][job->hosts.of[connection->peer]] = true;
		count++;
	}
	return count;
}

/* Returns the most steps that a report from host @from takes to any of @living, or -1. */
static int count_steps(int from, const bool *living)
{
	int steps[MANY_HOSTS], queue[MANY_HOSTS] = { from }, end = 1;

	memset(steps, -1, sizeof(steps));
	steps[from] = 0;
	for (int at = 0; at < end; at++)
		for (int host = 0; host < MANY_HOSTS; host++)
			if (living[host] && connects[queue[at]][host] && steps[host] < 0) {
				steps[host] = steps[queue[at]] + 1;
				queue[end++] = host;
			}
	for (int host = 0; host < MANY_HOSTS; host++)
		if (living[host] && steps[host] < 0)
			return -1;
	return steps[queue[end - 1]];
}

TEST(up_to_8_hosts_are_all_connected)
{
	for (int hosts = 2; hosts <= 8; hosts++) {
		struct worker *worker = make_reporter(_metadata, 1, hosts, 2);

		ASSERT_EQ(hosts - 1, ask_reporter(worker));
		berth_worker_destroy(worker, false);
	}
}

TEST(each_of_512_hosts_has_17_connections_and_is_at_most_5_steps_from_any)
{
	bool living[MANY_HOSTS];

	for (int host = 0; host < MANY_HOSTS; host++) {
		struct worker *worker =
			make_reporter(_metadata, host, MANY_HOSTS, host % 64 ? 1 : 8);

		ASSERT_EQ(NEIGHBOURS, ask_reporter(worker));
		berth_worker_destroy(worker, false);
		living[host] = true;
	}
	/* Both ends ask for each connection, so a host has no others. */
	for (int host = 0; host < MANY_HOSTS; host++)
		for (int other = 0; other < host; other++)
			ASSERT_EQ(connects[host][other], connects[other][host]);
	ASSERT_EQ(5, count_steps(0, living));
}

/* With 1 host in 21 left, hardly any two of them are neighbours. */
TEST(hosts_that_remain_when_most_have_closed_stay_connected)
{
	bool living[MANY_HOSTS];

	for (int host = 0; host < MANY_HOSTS; host++)
		living[host] = host % 21 == 0;
	for (int own = 0; own < MANY_HOSTS; own += 21) {
		struct worker *worker = make_reporter(_metadata, own, MANY_HOSTS, 1);

		for (int host = 0; host < MANY_HOSTS; host++)
			if (!living[host])
				berth_reports_note_exit(worker->job.net, host, EXIT_CLOSED, 0);
		ASSERT_LE(ask_reporter(worker), 2);
		berth_worker_destroy(worker, false);
	}
	for (int own = 0; own < MANY_HOSTS; own += 21)
		ASSERT_GT(count_steps(own, living), 0);
}

/* Host 0 of these has the neighbours 1, 2, 4, 8, 12, 16, 18 and 19. */
#define HOST_COUNT 20

static int state_of_error(int error)
{
	return error == EPIPE	     ? BERTH_PEER_CLOSED
	       : error == ECONNRESET ? BERTH_PEER_DEAD
				     : BERTH_PEER_UNREACHABLE;
}

static void await_departure(TESTER, struct berth_comm *comm, int peer, int error)
{
	FAILS(error, NULL, berth_recv(comm, peer, NULL, 0, NULL, NULL, PATIENCE));
	ASSERT_EQ(state_of_error(error), peer_state(_metadata, comm, peer));
}

static void meet(TESTER, int flag, int count)
{
	announce(flag);
	EVENTUALLY(announced(flag) == count);
}

/* Rank 25 shares host 5 with its reporter. */
TEST_HOSTS_WITH_VICTIM(a_death_is_forwarded_to_every_host, HOST_COUNT, HOST_COUNT + 6, 25)
{
	meet(_metadata, READY, ranks);
	if (rank == 25)
		raise(SIGKILL);
	await_departure(_metadata, comm, 25, ECONNRESET);
	for (int peer = 0; peer < 25; peer++)
		ASSERT_EQ(BERTH_PEER_ALIVE, peer_state(_metadata, comm, peer));
	meet(_metadata, DONE, ranks - 1);
}

/* No two of these are neighbours, so they lose all their connections. */
static bool survives(int host)
{
	return host == 0 || host == 3 || host == 10;
}

static void outlive_most_hosts(TESTER, int rank, int error)
{
	struct berth_comm *comm = join(rank, 2 * HOST_COUNT);

	meet(_metadata, READY, 2 * HOST_COUNT);
	if (!survives(rank % HOST_COUNT)) {
		if (error == ECONNRESET)
			raise(SIGKILL);
		berth_comm_close(comm);
		return;
	}
	for (int peer = 0; peer < 2 * HOST_COUNT; peer++)
		if (!survives(peer % HOST_COUNT))
			await_departure(_metadata, comm, peer, error);
	meet(_metadata, DONE, 6);
	/* Reports must still get from one survivor to the others. */
	if (rank != 0 && rank != 3) {
		berth_comm_close(comm);
		return;
	}
	await_departure(_metadata, comm, 10, EPIPE);
	await_departure(_metadata, comm, 10 + HOST_COUNT, EPIPE);
	berth_comm_close(comm);
}

static void outlive_deaths(TESTER, int rank)
{
	outlive_most_hosts(_metadata, rank, ECONNRESET);
}

static void outlive_closes(TESTER, int rank)
{
	outlive_most_hosts(_metadata, rank, EPIPE);
}

TEST(survivors_learn_of_all_the_hosts_that_die_at_once)
{
	pid_t pids[2 * HOST_COUNT];

	NEEDS(robust_list);
	use_hosts(HOST_COUNT);
	for (int rank = 0; rank < 2 * HOST_COUNT; rank++)
		pids[rank] = spawn(_metadata, outlive_deaths, rank);
	for (int rank = 0; rank < 2 * HOST_COUNT; rank++)
		ASSERT_EQ(survives(rank % HOST_COUNT) ? 0 : SIGKILL, wait_status(pids[rank]));
}

TEST(hosts_that_close_at_once_are_not_taken_for_dead)
{
	use_hosts(HOST_COUNT);
	run_processes(_metadata, 2 * HOST_COUNT, outlive_closes);
}

#define CLOSING_HOSTS 24

static void close_straight_after_joining(RANK)
{
	for (int peer = 0; rank == ranks - 1 && peer < rank; peer++)
		await_departure(_metadata, comm, peer, EPIPE);
}

/* The reporters are then still connecting, and their closes cross in a different way each time. */
TEST(hosts_that_close_straight_after_joining_are_not_taken_for_dead)
{
	if (SLOWED)
		SKIP(return, "a closing rank waits only a second for a new connection");
	use_hosts(CLOSING_HOSTS);
	for (int i = 0; i < 10; i++)
		run_job(_metadata, CLOSING_HOSTS, close_straight_after_joining, -1);
}

TEST_HOSTS(a_close_is_reported_while_the_next_host_is_stopped, 12, 12)
{
	/* Rank 0 is then connected to all its neighbours. */
	for (int peer = 1; rank == 0 && peer < ranks; peer++)
		SEND(peer, 1, 0);
	if (rank)
		RECV(0, 1, 0);
	meet(_metadata, READY, ranks);
	if (rank == 0) {
		stop_rank(_metadata, 1);
		return;
	}
	await_departure(_metadata, comm, 0, EPIPE);
	if (rank == 2)
		thaw(1);
	meet(_metadata, DONE, ranks - 1);
}

/* Ranks 0 and 1 are the reporters of the two hosts, and rank 4 is on the host of rank 0. */
TEST_HOSTS_WITH_VICTIM(a_death_is_reported_while_both_reporters_are_stopped, 2, 6, 4)
{
	meet(_metadata, READY, ranks);
	if (rank == 4) {
		stop_rank(_metadata, 0);
		stop_rank(_metadata, 1);
		raise(SIGKILL);
	}
	await_departure(_metadata, comm, 4, ECONNRESET);
	announce(DONE);
	if (rank == 2) {
		EVENTUALLY(announced(DONE) >= 3);
		thaw(0);
		thaw(1);
	}
	EVENTUALLY(announced(DONE) == ranks - 1);
}

/* Rank 10 shares host 0 with its reporter alone. Hosts 3, 5 and 7 are not its neighbours. */
TEST_HOSTS_WITH_VICTIM(a_death_is_found_although_no_rank_on_its_host_runs, 10, 11, 10)
{
	struct net *net = comm->worker->job.net;

	/* The others wait this long for a report that would say why the port is closed. */
	net_lock(net);
	net->timeout_ns = SLOWED ? 3 * BERTH_SEC : BERTH_SEC;
	net_unlock(net);
	meet(_metadata, READY, ranks);
	if (rank == 10) {
		stop_rank(_metadata, 0);
		raise(SIGKILL);
	}
	await_departure(_metadata, comm, 10, ECONNRESET);
	ASSERT_EQ(BERTH_PEER_ALIVE, peer_state(_metadata, comm, 0));
	announce(DONE);
	if (rank == 1) {
		EVENTUALLY(announced(DONE) >= ranks - 2);
		thaw(0);
	}
	EVENTUALLY(announced(DONE) == ranks - 1);
}

/*
 * Rank 0 stops the other two in turn, so that rank 1 reads rank 2's hello only after rank 2 has
 * closed. If a pause is too short, the handshake only stops at an earlier step.
 */
TEST_HOSTS(a_rank_that_closes_during_a_handshake_is_not_taken_for_dead, 2, 3)
{
	meet(_metadata, READY, ranks);
	if (rank == 1) {
		AWAIT(DONE);
		sleep_ms(100);
		await_departure(_metadata, comm, 2, EPIPE);
	} else if (rank == 2) {
		await_frozen(_metadata, 1);
		/* This begins to connect. It times out unless this rank is held up for a second. */
		berth_send(comm, 1, NULL, 0, NULL, 5 * BRIEFLY);
		freeze();
	} else {
		stop_rank(_metadata, 1);
		await_frozen(_metadata, 2);
		thaw(1);
		sleep_ms(100);
		stop_rank(_metadata, 1);
		thaw(2);
		await_departure(_metadata, comm, 2, EPIPE);
		EVENTUALLY(state_of(shared->pids[2]) == 'Z' || kill(shared->pids[2], 0));
		thaw(1);
		announce(DONE);
	}
}

static bool (*is_cut)(int host, int other);

static void outlive_a_cut(TESTER, int rank)
{
	struct berth_comm_opts opts = job_opts(rank, HOST_COUNT);
	struct berth_comm *comm;

	enter_host(_metadata, rank);
	opts.key = TEST_KEY;
	opts.address = "host0";
	comm = join_with(_metadata, opts);
	announce(READY);
	for (int peer = 0; peer < HOST_COUNT; peer++)
		if (is_cut(rank, peer))
			await_departure(_metadata, comm, peer, EHOSTUNREACH);
	meet(_metadata, DONE, HOST_COUNT);
	for (int peer = 0; peer < HOST_COUNT; peer++)
		if (peer != rank && !is_cut(rank, peer))
			SEND(peer, 10, rank);
	for (int peer = 0; peer < HOST_COUNT; peer++)
		if (peer != rank && !is_cut(rank, peer))
			RECV(peer, 10, peer);
	berth_comm_close(comm);
}

static void run_with_cut(TESTER, bool (*which)(int host, int other), char *command)
{
	pid_t pids[HOST_COUNT];

	is_cut = which;
	setenv("BERTH_NET_TIMEOUT_MS", SLOWED ? "10000" : "4000", 1);
	for (int rank = 0; rank < HOST_COUNT; rank++)
		pids[rank] = spawn(_metadata, outlive_a_cut, rank);
	EVENTUALLY(announced(READY) == HOST_COUNT);
	CHECK(RUN("sh", "-ec", command));
	for (int rank = 0; rank < HOST_COUNT; rank++)
		reap(_metadata, pids[rank]);
}

static int side_of(int host)
{
	return host == 3 ? 0 : host < 12 ? 1 : 2;
}

static bool is_on_another_side(int host, int other)
{
	return side_of(host) != side_of(other);
}

TEST(each_side_of_a_split_network_gives_up_all_the_other_hosts)
{
	NEEDS(tcp_info);
	MAKE_NETWORK(20);
	run_with_cut(_metadata, is_on_another_side,
		     "ip link add other up type bridge; ip link set port3 nomaster;"
		     "for n in $(seq 12 19); do ip link set port$n master other; done");
}

static bool are_hosts_5_and_6(int host, int other)
{
	return (host == 5 && other == 6) || (host == 6 && other == 5);
}

TEST(a_link_that_is_cut_between_two_hosts_fails_only_those)
{
	NEEDS(tcp_info);
	MAKE_NETWORK(20);
	run_with_cut(_metadata, are_hosts_5_and_6,
		     "for n in 5 6; do ip link set port$n type bridge_slave isolated on; done");
}

TEST_HARNESS_MAIN
