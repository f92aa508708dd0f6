// SPDX-License-Identifier: MIT
/* Joining at an address, and which clients are admitted. */
#include <poll.h>

#include "support.h"

#include "support/internals.h"

#include "lib/comm/bootstrap/peer_table.h"
#include "lib/comm/transport/net/engine.h"

enum {
	READY,
	DONE
};

static char address[32];

/* A port that was free a moment ago, on loopback. */
static struct address choose_address(TESTER, struct sock *listener)
{
	struct address chosen = { .ip.s6_addr = { [10] = 0xff, 0xff, 127, 0, 0, 1 } };
	struct sock sock;

	use_hosts(3);
	OK(berth_sock_listen(&sock, &chosen.port, &chosen));
	snprintf(address, sizeof(address), "127.0.0.1:%u", chosen.port);
	if (listener)
		*listener = sock;
	else
		berth_sock_close(&sock);
	return chosen;
}

static struct berth_comm_opts opts_at(int rank, int ranks)
{
	struct berth_comm_opts opts = job_opts(rank, ranks);

	opts.address = address;
	return opts;
}

static int try_joining(struct berth_comm_opts opts, int64_t timeout_ns)
{
	struct berth_comm *comm = NULL;
	int ret = berth_comm_join(&opts, timeout_ns, &comm);

	if (!ret)
		ret = berth_barrier(comm, NULL, PATIENCE);
	berth_comm_close(comm);
	return ret;
}

static void be_one_of_three(TESTER, int rank)
{
	OK(try_joining(opts_at(rank, 3), PATIENCE));
}

TEST(a_job_without_a_key_is_told_how_to_set_one)
{
	struct berth_comm_opts opts = job_opts(0, 2);

	opts.address = "127.0.0.1";
	FAILS(ENOKEY, "the same BERTH_JOB_KEY or BERTH_JOB_KEY_FILE", try_joining(opts, 0));
}

TEST(a_malformed_address_is_quoted)
{
	static const char *const bad[] = { ":80",  "host:",	"host:0", "host:65536", "host:8x",
					   "[::1", "[::1]4000", "[]",	  "a host",	"tcp://a" };
	struct berth_comm_opts opts;

	use_hosts(2);
	opts = job_opts(0, 2);
	for (size_t i = 0; i < ARRAY_SIZE(bad); i++) {
		opts.address = bad[i];
		FAILS(EINVAL, bad[i], try_joining(opts, 0));
	}
}

TEST(default_ports_avoid_those_of_torchrun)
{
	static const unsigned char name[NAME_BYTES] = { 1 };
	struct join_address join_address;

	setenv("MASTER_PORT", "20002", 1);
	OK(berth_join_address_parse(&join_address, "fd00::1", name));
	ASSERT_STREQ("fd00::1", join_address.hosts);
	CHECK(join_address.port_count == 4 && join_address.ports[0] == 20001 &&
	      join_address.ports[1] == 20003);
}

static void time_out_and_come_again(TESTER, int rank)
{
	if (rank == 2) {
		EVENTUALLY(announced(DONE) == 2);
	} else {
		EVENTUALLY(try_joining(opts_at(rank, 3), (rank ? 5 : 15) * BRIEFLY) == -ETIMEDOUT &&
			   strstr(berth_last_error(), "waiting for rank 2 of 3 to join job"));
		announce(DONE);
	}
	be_one_of_three(_metadata, rank);
}

TEST(a_timeout_names_the_missing_and_leaves_nothing)
{
	int fds = count_fds();

	choose_address(_metadata, NULL);
	FAILS(ETIMEDOUT, "ranks 1-2 of 3", try_joining(opts_at(0, 3), BRIEFLY));
	FAILS(ETIMEDOUT, "(Connection refused)", try_joining(opts_at(1, 3), BRIEFLY));
	ASSERT_EQ(fds, count_fds());
	EVENTUALLY(!count_threads());
	run_processes(_metadata, 3, time_out_and_come_again);
}

static void claim_rank_1_twice(TESTER, int index)
{
	FAILS(EEXIST, "rank 1 of job", try_joining(opts_at(!!index, 4), PATIENCE));
}

static void disagree_on_the_size(TESTER, int rank)
{
	FAILS(EINVAL, "has 3 ranks, but rank 1 says it has 4",
	      try_joining(opts_at(rank, 3 + rank), PATIENCE));
}

TEST(a_duplicate_or_another_size_fails_all)
{
	choose_address(_metadata, NULL);
	run_processes(_metadata, 3, claim_rank_1_twice);
	run_processes(_metadata, 2, disagree_on_the_size);
}

static void die_while_forming(TESTER, int rank)
{
	struct credentials credentials = { .greeting = { WIRE_MAGIC, WIRE_VERSION, .rank = 1, 3 } };
	struct address to = { .ip.s6_addr = { [10] = 0xff, 0xff, 127, 0, 0, 1 },
			      .port = strtol(strchr(address, ':') + 1, NULL, 10) };
	struct handshake caller = { 0 };
	int ret;

	if (!rank) {
		FAILS(ECONNRESET, "rank 1 died while job", try_joining(opts_at(0, 3), PATIENCE));
		return;
	}
	OK(berth_key_read(&credentials.key, TEST_KEY, false));
	EVENTUALLY(!berth_sock_connect(&caller.sock, &to) && is_readable(caller.sock.fd, 1000) &&
		   recv(caller.sock.fd, &caller.theirs, sizeof(caller.theirs), MSG_PEEK) > 0);
	memcpy(credentials.greeting.name, caller.theirs.name, NAME_BYTES);
	EVENTUALLY((ret = berth_handshake_step(&caller, &credentials, 0)) != POLL_AGAIN);
	OK(ret);
	raise(SIGKILL);
}

TEST(a_rank_that_dies_while_the_job_forms_is_named)
{
	choose_address(_metadata, NULL);
	run_with_victim(_metadata, 2, die_while_forming, 1);
}

static void fail_alone(TESTER, int rank)
{
	struct berth_comm_opts opts = opts_at(rank, 3);
	char text[32];

	snprintf(text, sizeof(text), "rank %d could not join", (int)shared->values[0]);
	if (rank != (int)shared->values[0]) {
		FAILS(EPIPE, text, try_joining(opts, PATIENCE));
		return;
	}
	CHECK(deny_syscall("memfd_create", ENOSPC));
	FAILS(ENOSPC, "", try_joining(opts, PATIENCE));
}

TEST(a_rank_that_fails_while_the_job_forms_is_not_reported_dead)
{
	NEEDS(seccomp);
	choose_address(_metadata, NULL);
	for (shared->values[0] = 0; shared->values[0] < 3; shared->values[0]++)
		run_processes(_metadata, 3, fail_alone);
}

TEST(a_rank_that_stops_while_the_job_forms_is_not_reported_dead)
{
	struct peer_address peer_addresses[2] = { 0 };
	struct peer_table peer_table = { .ranks = 2,
					 .title = "job",
					 .step_ns = BRIEFLY,
					 .sock_count = 2,
					 .socks = (struct sock[]){ NO_SOCK, NO_SOCK },
					 .peer_addresses = peer_addresses };
	int ends[2];

	CHECK(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends));
	peer_table.socks[0] = berth_sock_of(ends[0]);
	peer_table.socks[1] = berth_sock_of(ends[1]);
	FAILS(EHOSTUNREACH, "rank 1 fell silent", berth_peer_table_publish(&peer_table));
	peer_table.rank = 1;
	FAILS(EHOSTUNREACH, "rank 1 fell silent", berth_peer_table_fetch(&peer_table));
	FAILS(EHOSTUNREACH, "rank 0 fell silent", berth_peer_table_fetch(&peer_table));
}

static void join_with_few_fds(TESTER, int rank)
{
	CHECK(limit_fds(count_fds() + 24));
	be_one_of_three(_metadata, rank);
}

static bool fails_to_join(int rank)
{
	int ret = try_joining(opts_at(rank, 12), 25 * BRIEFLY);

	if (ret == -EPIPE && strstr(berth_last_error(), "rank 0 could not join") &&
	    strstr(berth_last_error(), "Too many open files"))
		shared->values[rank] = true;
	return ret;
}

static void join_with_too_few_fds(TESTER, int rank)
{
	if (rank) {
		EVENTUALLY(fails_to_join(rank) && announced(DONE));
		return;
	}
	CHECK(limit_fds(count_fds() + 9));
	FAILS(EMFILE, "an fd for each of the 12 ranks", try_joining(opts_at(0, 12), PATIENCE));
	announce(DONE);
}

TEST(a_low_fd_limit_is_enough_or_is_named)
{
	choose_address(_metadata, NULL);
	run_processes(_metadata, 3, join_with_few_fds);
	run_processes(_metadata, 12, join_with_too_few_fds);
	/* The ranks that had reached rank 0 are told why. */
	CHECK(memchr(shared->values, true, 12 * sizeof(*shared->values)));
}

static void join_two_groups_at_once(TESTER, int index)
{
	struct berth_comm_opts opts = opts_at(index % 3, 3);

	opts.group = index < 3 ? "one" : "other";
	OK(try_joining(opts, PATIENCE));
}

TEST(communicators_take_turns_at_one_port_and_wait_for_a_busy_one)
{
	struct sock listener;

	choose_address(_metadata, &listener);
	FAILS(ETIMEDOUT, "which is in use", try_joining(opts_at(0, 3), BRIEFLY));
	berth_sock_close(&listener);
	run_processes(_metadata, 6, join_two_groups_at_once);
}

TEST(another_key_is_refused_and_the_job_forms_all_the_same)
{
	struct berth_comm_opts opts;
	pid_t pids[3];

	choose_address(_metadata, NULL);
	pids[0] = spawn(_metadata, be_one_of_three, 0);
	opts = opts_at(1, 3);
	opts.key = "some other key, just as long";
	FAILS(EACCES, "must have the same key", try_joining(opts, PATIENCE));
	for (int rank = 1; rank < 3; rank++)
		pids[rank] = spawn(_metadata, be_one_of_three, rank);
	for (int rank = 0; rank < 3; rank++)
		reap(_metadata, pids[rank]);
}

static void visit_false_rendezvous_point(TESTER, int index)
{
	if (!index)
		FAILS(ETIMEDOUT, "", try_joining(opts_at(0, 3), 10 * BRIEFLY));
	else
		FAILS(shared->flags[READY], shared->text, try_joining(opts_at(1, 3), PATIENCE));
}

/* Gets the greeting of a real rendezvous server, for a false server to replay. */
static struct greeting copy_greeting(TESTER, const struct address *from)
{
	struct greeting greeting;
	int ret = -1;

	while (ret) {
		pid_t pid = spawn(_metadata, visit_false_rendezvous_point, 0);
		struct sock sock;

		for (int i = 0; ret && i < 200; i++, sleep_ms(1)) {
			ret = berth_sock_connect(&sock, from)
				      ?: berth_sock_read(&sock, &greeting, sizeof(greeting),
							 berth_deadline(BERTH_SEC));
			berth_sock_close(&sock);
		}
		reap(_metadata, pid);
	}
	return greeting;
}

TEST(the_key_is_never_sent_and_the_server_must_prove_it_too)
{
	struct address chosen = choose_address(_metadata, NULL);
	struct greeting greeting = copy_greeting(_metadata, &chosen);
	struct verdict verdict = { .answer = ANSWER_WELCOME };
	int64_t deadline = berth_deadline(PATIENCE);
	struct sock listener, sock;
	struct hello hello;
	struct key key;
	pid_t pid;

	OK(berth_key_read(&key, TEST_KEY, false));
	OK(berth_sock_listen(&listener, &chosen.port, &chosen));
	shared->flags[READY] = EACCES;
	pid = spawn(_metadata, visit_false_rendezvous_point, 1);
	EVENTUALLY(!berth_sock_accept(&listener, &sock));
	OK(berth_sock_write(&sock, &greeting, sizeof(greeting), deadline));
	OK(berth_sock_read(&sock, &hello, sizeof(hello), deadline));
	CHECK(!memmem(&hello, sizeof(hello), TEST_KEY, 8) &&
	      !memmem(&hello, sizeof(hello), key.bytes, 8));
	/* The client's own proof must not be accepted as the server's. */
	memcpy(verdict.proof, hello.proof, sizeof(verdict.proof));
	OK(berth_sock_write(&sock, &verdict, sizeof(verdict), deadline));
	reap(_metadata, pid);
	berth_sock_close(&sock);

	shared->flags[READY] = EPROTONOSUPPORT;
	strcpy(shared->text, "version 99 of the wire protocol");
	greeting.version = 99;
	pid = spawn(_metadata, visit_false_rendezvous_point, 1);
	EVENTUALLY(!berth_sock_accept(&listener, &sock));
	OK(berth_sock_write(&sock, &greeting, sizeof(greeting), deadline));
	reap(_metadata, pid);
}

#define STRANGERS (2 * ACCEPTOR_PENDING_CONNECTIONS)

/* Some say nothing, some half a hello, some garbage, and some hang up. All stay until the end. */
static void connect_foreign_clients(TESTER, const struct address *to)
{
	char garbage[2 * sizeof(struct hello)];
	struct greeting greeting;

	for (int i = 0; i < STRANGERS; i++) {
		int64_t deadline = berth_deadline(PATIENCE);
		struct sock sock;

		EVENTUALLY(!berth_sock_connect(&sock, to) &&
			   !berth_sock_read(&sock, &greeting, sizeof(greeting), deadline));
		fill_pattern(garbage, sizeof(garbage), i);
		if (i % 8 > 4)
			memcpy(garbage, &greeting, sizeof(greeting));
		berth_sock_write(&sock, garbage, i % 8 * sizeof(garbage) / 8, deadline);
		if (i % 16 == 1)
			berth_sock_close(&sock);
	}
}

TEST(foreign_clients_do_not_disturb_a_rendezvous)
{
	struct address chosen = choose_address(_metadata, NULL);
	pid_t pids[3] = { spawn(_metadata, be_one_of_three, 0) };

	connect_foreign_clients(_metadata, &chosen);
	for (int rank = 1; rank < 3; rank++)
		pids[rank] = spawn(_metadata, be_one_of_three, rank);
	for (int rank = 0; rank < 3; rank++)
		reap(_metadata, pids[rank]);
}

/* Ranks 2 and 3 are not leaders, so they need a new connection. */
TEST_HOSTS(foreign_clients_do_not_disturb_a_running_job, 2, 4)
{
	struct address own;

	CHECK(berth_sock_address(&comm->worker->job.net->acceptor.listener, false, &own));
	if (rank == 3)
		connect_foreign_clients(_metadata, &own);
	BARRIER();
	SEND(rank ^ 1, 1000, rank);
	RECV(rank ^ 1, 1000, rank ^ 1);
	BARRIER();
}

#define PART 5000

/* This stands for the key of the communicator's exposure, and 0 stands for the window's. */
#define CLOSED_KEY 1

static const struct frame invalid_frames[] = {
	{ .kind = FRAME_PUT, .offset = PART - 7, .bytes = 8 },
	{ .kind = FRAME_PUT, .offset = UINT64_MAX - 3, .bytes = 8 },
	{ .kind = FRAME_PUT, .op = BERTH_SIGNAL_SET, .index = 64, .value = 1 },
	{ .kind = FRAME_PUT, .op = 3 },
	{ .kind = FRAME_PUT, .key = CLOSED_KEY, .bytes = 8 },
	{ .kind = FRAME_PUT, .key = CLOSED_KEY, .op = BERTH_SIGNAL_SET, .index = 2 + COMM_NOTICES },
	{ .kind = FRAME_GONE, .offset = 1000 },
	{ .kind = FRAME_MESSAGE, .bytes = 8, .value = 7 },
	{ .kind = FRAME_MESSAGE, .bytes = 8, .value = UINT64_MAX },
	{ .kind = FRAME_WITHDRAWN },
	{ .kind = FRAME_FENCED },
	{ .kind = 99 },
};

static void send_invalid_frame(RANK)
{
	struct frame frame = invalid_frames[shared->values[0]];
	char *own, payload[INLINE_BYTES];
	struct berth_window *window = new_window(_metadata, comm, PART, &own);

	if (rank) {
		memset(payload, 0xff, sizeof(payload));
		frame.key = frame.key ? frame.key - 1 : window->parts[0].key;
		net_lock(comm->worker->job.net);
		berth_connection_send(&comm->worker->job.net->connections[0], frame, payload,
				      SEND_NOW);
		net_unlock(comm->worker->job.net);
		EVENTUALLY(announced(DONE) > (int)shared->values[0]);
		return;
	}
	FAILS(ECONNRESET, "a frame that makes no sense",
	      berth_recv(comm, 1, NULL, 0, NULL, NULL, PATIENCE));
	ASSERT_EQ(window->stamp, status_of(window, rank)->stamp);
	status_of(window, rank)->stamp = 0;
	for (size_t i = 0; i < window->memory.bytes; i++)
		ASSERT_EQ(0, window->memory.data[i]);
	announce(DONE);
}

TEST(an_invalid_frame_ends_the_connection_and_writes_nothing)
{
	use_hosts(2);
	for (; shared->values[0] < ARRAY_SIZE(invalid_frames); shared->values[0]++)
		run_job(_metadata, 2, send_invalid_frame, -1);
}

TEST_HARNESS_MAIN
