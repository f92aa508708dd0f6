// SPDX-License-Identifier: MIT
/* Shrinking and growing in network namespaces: cut links, lost hosts, addresses and stores. */
#include <netinet/in.h>

#include "support.h"

enum {
	READY,
	CUT,
	SHRUNK,
	HEALED,
	DONE
};

/* A digit for each process, which is its host. */
static const char *layout;
static const char *address = "host0";
static const struct berth_store *store;

static struct berth_comm_opts enter(TESTER, int index, int rank, int ranks)
{
	struct berth_comm_opts opts = job_opts(rank, ranks);

	enter_host(_metadata, layout[index] - '0');
	/* Where the kernel module is loaded, ranks would otherwise meet through it. */
	opts.socket_dir = folder_of_host(layout[index] - '0');
	opts.key = TEST_KEY;
	opts.address = store ? NULL : address;
	opts.store = store;
	return opts;
}

static struct berth_comm *join_on_host(TESTER, int rank)
{
	return join_all_with(_metadata, enter(_metadata, rank, rank, (int)strlen(layout)));
}

#define USE_HOSTS(count, digits)     \
	do {                         \
		NEEDS(tcp_info);     \
		NEEDS(robust_list);  \
		MAKE_NETWORK(count); \
		scratch_folder();    \
		layout = digits;     \
	} while (0)

static void set_link(TESTER, char *port, bool is_up)
{
	CHECK(is_up ? RUN("ip", "link", "set", port, "master", "switch")
		    : RUN("ip", "link", "set", port, "nomaster"));
}

static uint64_t going_on;

static void shrink_after_a_cut(TESTER, int rank)
{
	struct berth_comm *comm, *survivors = NULL;

	setenv("BERTH_NET_TIMEOUT_MS", "3000", 1);
	comm = join_on_host(_metadata, rank);
	announce(READY);
	AWAIT(CUT);
	if (going_on & BIT(rank)) {
		shrink(_metadata, &comm);
		HAS_MEMBERS(comm, going_on);
	} else {
		FAILS(ENETUNREACH, "no quorum",
		      berth_comm_shrink(comm, NULL, 0, PATIENCE, &survivors));
	}
	berth_comm_close(comm);
}

static void cut_off(TESTER, char *port, uint64_t expected)
{
	struct processes processes = { 0 };
	int ranks = (int)strlen(layout);

	going_on = expected;
	start(_metadata, &processes, shrink_after_a_cut, 0, ranks);
	EVENTUALLY(announced(READY) == ranks);
	set_link(_metadata, port, false);
	announce(CUT);
	ASSERT_EQ(0, finish(_metadata, &processes));
}

TEST(the_larger_side_of_a_cut_goes_on)
{
	USE_HOSTS(3, "00112");
	cut_off(_metadata, "port0", BIT(2) | BIT(3) | BIT(4));
}

TEST(of_two_equal_sides_the_one_with_the_lowest_rank_goes_on)
{
	USE_HOSTS(2, "0110");
	cut_off(_metadata, "port1", BIT(0) | BIT(3));
}

/* Rank 1 has the longer timeout, so it has not given up when the link comes back. */
static void shrink_after_a_healed_cut(TESTER, int rank)
{
	struct berth_comm *comm, *survivors = NULL;

	setenv("BERTH_NET_TIMEOUT_MS", rank ? "60000" : "3000", 1);
	comm = join_on_host(_metadata, rank);
	announce(READY);
	AWAIT(CUT);
	if (!rank) {
		shrink(_metadata, &comm);
		HAS_MEMBERS(comm, BIT(0));
	} else {
		AWAIT(HEALED);
		await_death(_metadata, comm, 0);
		FAILS(ENETUNREACH, "rank 0 may be going on",
		      berth_comm_shrink(comm, NULL, 0, PATIENCE, &survivors));
	}
	berth_comm_close(comm);
	announce(SHRUNK);
}

TEST(a_side_that_has_gone_on_is_not_taken_for_dead_when_the_link_is_back)
{
	struct processes processes = { 0 };

	USE_HOSTS(2, "01");
	start(_metadata, &processes, shrink_after_a_healed_cut, 0, 2);
	EVENTUALLY(announced(READY) == 2);
	set_link(_metadata, "port1", false);
	announce(CUT);
	AWAIT(SHRUNK);
	set_link(_metadata, "port1", true);
	announce(HEALED);
	ASSERT_EQ(0, finish(_metadata, &processes));
}

/* A result may include a rank that is then given up, so each shrinks until a barrier works. */
static void shrink_until_it_works(TESTER, int rank)
{
	struct berth_comm *comm, *survivors;
	int ret;

	setenv("BERTH_NET_TIMEOUT_MS", "3000", 1);
	comm = join_on_host(_metadata, rank);
	announce(READY);
	AWAIT(CUT);
	if (rank != 1) {
		ret = berth_recv(comm, 2 - rank, NULL, 0, NULL, NULL, PATIENCE);
		CHECK(ret == -EHOSTUNREACH || ret == -ECONNABORTED);
	} else {
		/* This rank has lost no link, and learns only from the others' shrinks. */
		ret = berth_barrier(comm, NULL, PATIENCE);
		CHECK(is_loss(ret) || ret == -EHOSTUNREACH);
	}
	while (!(ret = berth_comm_shrink(comm, NULL, 0, PATIENCE, &survivors))) {
		berth_comm_close(comm);
		comm = survivors;
		if (berth_comm_ranks(comm) < 3 && !berth_barrier(comm, NULL, PATIENCE))
			break;
	}
	CHECK(!ret || ret == -ECONNABORTED || ret == -ENETUNREACH);
	shared->values[rank] = ret ? 0 : members_of(comm);
	announce(DONE);
	if (!ret)
		EVENTUALLY(announced(DONE) == 3);
	berth_comm_close(comm);
}

TEST(of_two_hosts_that_cannot_reach_each_other_only_one_goes_on)
{
	struct processes processes = { 0 };
	const uint64_t *results;

	USE_HOSTS(3, "012");
	start(_metadata, &processes, shrink_until_it_works, 0, 3);
	EVENTUALLY(announced(READY) == 3);
	CHECK(RUN("ip", "link", "set", "port0", "type", "bridge_slave", "isolated", "on"));
	CHECK(RUN("ip", "link", "set", "port2", "type", "bridge_slave", "isolated", "on"));
	announce(CUT);
	ASSERT_EQ(0, finish(_metadata, &processes));
	results = shared->values;
	CHECK(!results[0] || !results[2]);
	CHECK(!(results[0] | results[2]) || results[1] == (results[0] | results[2]));
	CHECK(results[1] || !(results[0] | results[2]));
}

/* Rank 0 may be going on alone for all that rank 1 knows, until it is seen to die. */
static void name_the_lowest_rank(TESTER, int rank)
{
	struct berth_comm *comm = join_on_host(_metadata, rank), *survivors = NULL;
	int ret;

	if (!rank)
		freeze();
	await_frozen(_metadata, 0);
	FAILS(ENETUNREACH, "only 1 of 2 ranks",
	      berth_comm_shrink(comm, (int[]){ 0 }, 1, PATIENCE, &survivors));
	kill(shared->pids[0], SIGKILL);
	EVENTUALLY((ret = berth_comm_shrink(comm, NULL, 0, PATIENCE, &survivors)) != -ENETUNREACH);
	OK(ret);
	HAS_MEMBERS(survivors, BIT(1));
	berth_comm_close(survivors);
	berth_comm_close(comm);
}

TEST(a_stuck_rank_on_another_host_counts_until_it_is_killed)
{
	struct processes processes = { 0 };

	USE_HOSTS(2, "01");
	start(_metadata, &processes, name_the_lowest_rank, 0, 2);
	ASSERT_EQ(BIT(0), finish(_metadata, &processes));
}

static void grow_when_asked(TESTER, struct berth_comm **comm, bool all_ask)
{
	struct berth_comm *grown = NULL;
	bool asks = all_ask || berth_comm_rank(*comm) == berth_comm_ranks(*comm) - 1;
	int32_t count = 0;

	for (int64_t until = now_ns() + PATIENCE; !count; sleep_ms(1)) {
		count = asks ? berth_comm_newcomers(*comm, store) : 0;
		CHECK(count >= 0 && now_ns() < until);
		OK(berth_allreduce(*comm, &count, &count, 1, BERTH_I32, BERTH_MAX, NULL, PATIENCE));
	}
	OK(berth_comm_grow(*comm, GROW_OPTS(.store = store, .wait_ns = PATIENCE), PATIENCE,
			   &grown));
	berth_comm_close(*comm);
	*comm = grown;
}

static const char *newcomers_address;

/* Of three ranks the first dies. Process 3 replaces it, and process 4 is added later. */
static void replace_rank_0(TESTER, int index)
{
	struct berth_comm_opts opts = enter(_metadata, index,
					    index == 3	 ? 0
					    : index == 4 ? 3
							 : index,
					    3);
	struct berth_comm *comm;

	/* A socket folder takes a key, and here the key is to come from the store. */
	if (store)
		opts.key = opts.socket_dir = NULL;
	if (index < 3) {
		comm = join_all_with(_metadata, opts);
		if (!index)
			raise(SIGKILL);
		shrink(_metadata, &comm);
		announce(SHRUNK);
		grow_when_asked(_metadata, &comm, !store);
	} else {
		AWAIT(index == 3 ? SHRUNK : DONE);
		opts.address = newcomers_address;
		comm = join_running_with(_metadata, opts);
	}
	if (index < 4) {
		HAS_MEMBERS(comm, FIRST(3));
		announce(DONE);
		grow_when_asked(_metadata, &comm, true);
	}
	HAS_MEMBERS(comm, FIRST(4));
	berth_comm_close(comm);
}

static void run_replacement(TESTER)
{
	struct processes processes = { 0 };

	start(_metadata, &processes, replace_rank_0, 0, 5);
	ASSERT_EQ(BIT(0), finish(_metadata, &processes));
}

TEST(a_newcomer_finds_the_job_at_the_first_address_and_port)
{
	USE_HOSTS(3, "00122");
	address = newcomers_address = "host0:4000";
	run_replacement(_metadata);
}

TEST(a_newcomer_finds_the_job_at_another_host_when_the_first_is_lost)
{
	USE_HOSTS(3, "01122");
	newcomers_address = "host0,host1";
	run_replacement(_metadata);
}

static enum listener_fault listener_fault;

static void replace_listener_on_host(TESTER, int index)
{
	replace_the_listener(_metadata, index, enter(_metadata, index, index % 3, 3),
			     listener_fault);
}

/* Runs four processes, of which only the first is killed. */
static void run_with_listener(TESTER, child_fn fn, enum listener_fault fault)
{
	struct processes processes = { 0 };

	address = "host0:4000";
	listener_fault = fault;
	start(_metadata, &processes, fn, 0, 4);
	ASSERT_EQ(BIT(0), finish(_metadata, &processes));
}

TEST(a_newcomer_leaves_a_listener_that_stops_and_replaces_it)
{
	USE_HOSTS(2, "0011");
	run_with_listener(_metadata, replace_listener_on_host, STOPS_WITH_NEWCOMER);
}

TEST(a_newcomer_leaves_a_listener_that_hangs_and_replaces_it)
{
	USE_HOSTS(2, "0011");
	run_with_listener(_metadata, replace_listener_on_host, HANGS_WITH_NEWCOMER);
}

/* An exchange leaves a rank out only once it has seen a newcomer. */
static void look_beside_a_stopped_listener(TESTER, int index)
{
	struct berth_comm_opts opts = enter(_metadata, index, index % 3, 3);
	struct berth_comm *comm, *grown = NULL;

	if (index == 3) {
		await_frozen(_metadata, 0);
		grown = join_running_with(_metadata, opts);
		kill(shared->pids[0], SIGKILL);
	} else {
		comm = join_all_with(_metadata, opts);
		if (!index)
			fail_as_listener(_metadata, comm, listener_fault);
		await_frozen(_metadata, 0);
		EVENTUALLY(index == 2 || berth_comm_newcomers(comm, NULL) == 1);
		OK(berth_comm_grow(comm,
				   GROW_OPTS(.leave_out = (int[]){ 0 }, .leave_out_count = 1,
					     .wait_ns = PATIENCE),
				   PATIENCE, &grown));
		berth_comm_close(comm);
	}
	HAS_MEMBERS(grown, FIRST(3));
	berth_comm_close(grown);
}

TEST(a_rank_sees_newcomers_although_its_hosts_listener_is_stopped)
{
	USE_HOSTS(2, "0011");
	run_with_listener(_metadata, look_beside_a_stopped_listener, STOPS);
}

/* Rank 0 is alone on the host that the newcomer names at first. */
static void find_only_a_stuck_listener(TESTER, int index)
{
	struct berth_comm_opts opts = enter(_metadata, index, index % 3, 3);
	struct berth_comm *comm;

	if (index == 3) {
		AWAIT(LISTENING);
		setenv("BERTH_NET_TIMEOUT_MS", "3000", 1);
		FAILS(EHOSTUNREACH, "is stopped or left out",
		      berth_comm_join_running(&opts, PATIENCE, &comm));
		CHECK_TEXT(berth_last_error(), ":4000 (");
		unsetenv("BERTH_NET_TIMEOUT_MS");
		opts.address = "host0,host1:4000";
		comm = join_running_with(_metadata, opts);
		kill(shared->pids[0], SIGKILL);
	} else {
		comm = grow_past_listener(_metadata, index, opts, listener_fault);
	}
	HAS_MEMBERS(comm, FIRST(3));
	berth_comm_close(comm);
}

TEST(a_newcomer_is_told_that_the_only_listener_at_its_address_is_stopped)
{
	USE_HOSTS(2, "0110");
	run_with_listener(_metadata, find_only_a_stuck_listener, STOPS_WITH_NEWCOMER);
}

TEST(a_newcomer_is_told_that_the_only_listener_at_its_address_is_left_out)
{
	USE_HOSTS(2, "0110");
	run_with_listener(_metadata, find_only_a_stuck_listener, HANGS_WITH_NEWCOMER);
}

/* Rank 0 keeps a copy of the communicator open, so it has not left the first join. */
static void come_back_as_a_newcomer(TESTER, int rank)
{
	struct berth_comm_opts opts = enter(_metadata, rank, rank, 3);
	struct berth_comm *comm = join_all_with(_metadata, opts);
	struct berth_comm *copy = duplicate(_metadata, comm);

	if (!rank) {
		ASSERT_EQ(0, berth_comm_newcomers(comm, NULL));
		announce(LISTENING);
		announce(LISTENING);
		FAILS(ECONNABORTED, "left out", berth_barrier(comm, NULL, PATIENCE));
		berth_comm_close(comm);
		comm = join_running_with(_metadata, opts);
	} else {
		leave_out_listener(_metadata, &comm);
		grow(_metadata, &comm, 1);
	}
	HAS_MEMBERS(comm, FIRST(3));
	berth_comm_close(copy);
	berth_comm_close(comm);
}

TEST(a_listener_that_was_left_out_joins_again_while_it_has_a_group_open)
{
	USE_HOSTS(2, "001");
	address = "host0:4000";
	run_processes(_metadata, 3, come_back_as_a_newcomer);
}

/* The job's own port is in use, so it listens on a fallback port. */
static void look_for_a_job_at_another_port(TESTER, int index)
{
	const struct sockaddr_in port = { .sin_family = AF_INET, .sin_port = htons(4000) };
	struct berth_comm_opts opts = enter(_metadata, index, index, 1), other = opts;
	struct berth_comm *comm;

	if (index) {
		AWAIT(READY);
		other.address = "host0:4001";
		FAILS(ETIMEDOUT, "to listen",
		      berth_comm_join_running(&other, 200 * BERTH_MSEC, &comm));
		other.address = "host0";
		FAILS(ETIMEDOUT, "to listen",
		      berth_comm_join_running(&other, 200 * BERTH_MSEC, &comm));
		comm = join_running_with(_metadata, opts);
	} else {
		int blocker = socket(AF_INET, SOCK_STREAM, 0);

		comm = join_with(_metadata, opts);
		CHECK(!bind(blocker, (const struct sockaddr *)&port, sizeof(port)));
		ASSERT_EQ(0, berth_comm_newcomers(comm, NULL));
		announce(READY);
		grow(_metadata, &comm, 1);
		close(blocker);
	}
	HAS_MEMBERS(comm, FIRST(2));
	berth_comm_close(comm);
}

TEST(a_newcomer_does_not_join_a_job_of_the_same_name_at_another_port)
{
	USE_HOSTS(2, "01");
	address = "host0:4000";
	run_processes(_metadata, 2, look_for_a_job_at_another_port);
}

/* A store with room for two values, in memory that the processes share. */
static struct {
	pthread_mutex_t lock;
	char keys[2][128], values[2][BERTH_STORE_VALUE_MAX];
} * entries;

static int set(void *arg, const char *key, const char *value)
{
	int at;

	pthread_mutex_lock(&entries->lock);
	at = *entries->keys[0] && strcmp(key, entries->keys[0]) != 0;
	snprintf(entries->keys[at], sizeof(entries->keys[at]), "%s", key);
	snprintf(entries->values[at], sizeof(entries->values[at]), "%s", value);
	pthread_mutex_unlock(&entries->lock);
	return 0;
}

static int get(void *arg, const char *key, char *value)
{
	int ret = -ENOENT;

	pthread_mutex_lock(&entries->lock);
	for (int at = 0; at < 2; at++)
		if (!strcmp(key, entries->keys[at]))
			ret = snprintf(value, BERTH_STORE_VALUE_MAX, "%s", entries->values[at]);
	pthread_mutex_unlock(&entries->lock);
	return ret;
}

static void open_store(TESTER)
{
	static const struct berth_store own = { .size = sizeof(own), .set = set, .get = get };
	pthread_mutexattr_t attributes;

	entries = mmap(NULL, sizeof(*entries), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS,
		       -1, 0);
	CHECK(entries != MAP_FAILED);
	pthread_mutexattr_init(&attributes);
	pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
	pthread_mutex_init(&entries->lock, &attributes);
	store = &own;
	setenv("BERTH_SOCKET_IFNAME", "eth0", 1);
}

TEST(a_newcomer_finds_the_job_and_its_key_in_the_store)
{
	USE_HOSTS(3, "01122");
	open_store(_metadata);
	run_replacement(_metadata);
}

/* Rank 2 dies first. Then rank 1 replaces rank 0's port in the store, and dies too. */
static void outlive_the_stored_port(TESTER, int index)
{
	struct berth_comm_opts opts = enter(_metadata, index, index == 3 ? 1 : index, 3);
	struct berth_comm *comm;

	if (index == 3) {
		AWAIT(SHRUNK);
		comm = join_running_with(_metadata, opts);
	} else {
		comm = join_all_with(_metadata, opts);
		if (index == 1) {
			AWAIT(READY);
			ASSERT_EQ(0, berth_comm_newcomers(comm, store));
		}
		if (index)
			raise(SIGKILL);
		await_death(_metadata, comm, 2);
		ASSERT_EQ(0, berth_comm_newcomers(comm, store));
		announce(READY);
		shrink(_metadata, &comm);
		announce(SHRUNK);
		grow_when_asked(_metadata, &comm, true);
	}
	HAS_MEMBERS(comm, FIRST(2));
	berth_comm_close(comm);
}

TEST(a_shrink_replaces_the_port_of_a_dead_rank_in_the_store)
{
	struct processes processes = { 0 };

	USE_HOSTS(2, "0001");
	open_store(_metadata);
	start(_metadata, &processes, outlive_the_stored_port, 0, 4);
	ASSERT_EQ(BIT(1) | BIT(2), finish(_metadata, &processes));
}

static void grow_from_one_rank(TESTER, int index)
{
	struct berth_comm_opts opts = enter(_metadata, index, index, 1);
	struct berth_comm *comm;

	opts.key = opts.socket_dir = NULL;
	comm = index ? join_running_with(_metadata, opts) : join_with(_metadata, opts);
	if (!index) {
		FAILS(EINVAL, "give that here", berth_comm_newcomers(comm, NULL));
		grow_when_asked(_metadata, &comm, true);
	}
	HAS_MEMBERS(comm, FIRST(2));
	berth_comm_close(comm);
}

/* Its join needed no key, so it makes one for the newcomers. */
TEST(a_job_of_one_rank_grows_through_a_store)
{
	USE_HOSTS(2, "01");
	open_store(_metadata);
	run_processes(_metadata, 2, grow_from_one_rank);
}

TEST_HARNESS_MAIN
