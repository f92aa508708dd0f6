// SPDX-License-Identifier: MIT
/* Joining through the caller's key-value store. */
#include "support.h"

#define RANKS 4

/* A store with room for one value, in memory that the ranks share. */
static struct entry {
	pthread_mutex_t lock;
	char key[128], value[BERTH_STORE_VALUE_MAX];
	int error;
} * entry;

static int set(void *arg, const char *key, const char *value)
{
	pthread_mutex_lock(&entry->lock);
	snprintf(entry->key, sizeof(entry->key), "%s", key);
	snprintf(entry->value, sizeof(entry->value), "%s", value);
	pthread_mutex_unlock(&entry->lock);
	return entry->error;
}

static int get(void *arg, const char *key, char *value)
{
	int ret;

	pthread_mutex_lock(&entry->lock);
	ret = strcmp(key, entry->key) ? -ENOENT : (int)strlen(entry->value);
	if (ret > 0)
		memcpy(value, entry->value, ret);
	pthread_mutex_unlock(&entry->lock);
	return entry->error ?: ret;
}

static const struct berth_store store = { .size = sizeof(store), .set = set, .get = get };

static void open_store(TESTER)
{
	pthread_mutexattr_t attributes;

	entry = mmap(NULL, sizeof(*entry), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1,
		     0);
	CHECK(entry != MAP_FAILED);
	pthread_mutexattr_init(&attributes);
	pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
	pthread_mutex_init(&entry->lock, &attributes);
}

/* Rank 0 listens on every interface, so each test has a network of its own. */
#define OPEN_STORE_ON_LOOPBACK()                                                 \
	do {                                                                     \
		if (!is_possible(leave_network) || !leave_network())             \
			SKIP(return, "it cannot make a network namespace here"); \
		CHECK(RUN("ip", "link", "set", "lo", "up"));                     \
		open_store(_metadata);                                           \
	} while (0)

static const char *users_key;

static struct berth_comm_opts store_opts(int rank, int ranks)
{
	return (struct berth_comm_opts){ .size = sizeof(struct berth_comm_opts),
					 .flags = BERTH_COMM_RANK,
					 .rank = rank,
					 .ranks = ranks,
					 .key = users_key,
					 .store = &store };
}

static void add_ranks(TESTER, struct berth_comm *comm, const char *transport_to_next)
{
	int32_t rank = berth_comm_rank(comm), ranks = berth_comm_ranks(comm), sum;

	OK(berth_allreduce(comm, &rank, &sum, 1, BERTH_I32, BERTH_SUM, NULL, PATIENCE));
	ASSERT_EQ(ranks * (ranks - 1) / 2, sum);
	ASSERT_STREQ(transport_to_next, peer_info(_metadata, comm, (rank + 1) % ranks).transport);
	berth_comm_close(comm);
}

static void join_here(TESTER, int rank)
{
	add_ranks(_metadata, join_with(_metadata, store_opts(rank, RANKS)), "shm");
}

TEST(ranks_need_no_name_no_key_and_no_address)
{
	OPEN_STORE_ON_LOOPBACK();
	/* The second job begins by reading the first job's value. */
	for (int i = 0; i < 2; i++)
		run_processes(_metadata, RANKS, join_here);
}

TEST(jobs_of_one_rank_do_not_collide)
{
	struct berth_comm *first = join_with(_metadata, store_opts(0, 1));

	berth_comm_close(join_with(_metadata, store_opts(0, 1)));
	berth_comm_close(first);
}

TEST(a_key_that_the_user_gives_stays_out_of_the_store)
{
	struct berth_comm_opts opts;
	struct berth_comm *comm;

	OPEN_STORE_ON_LOOPBACK();
	users_key = TEST_KEY;
	run_processes(_metadata, RANKS, join_here);
	CHECK(strchr(entry->value, ' ') && !strchr(entry->value, ' ')[1]);
	users_key = NULL;
	opts = store_opts(1, RANKS);
	FAILS(ENOKEY, "takes a key", berth_comm_join(&opts, PATIENCE, &comm));
}

static void join_from_host(TESTER, int rank)
{
	enter_host(_metadata, rank % 2);
	add_ranks(_metadata, join_with(_metadata, store_opts(rank, RANKS)), "net");
}

TEST(ranks_on_other_hosts_find_rank_0)
{
	MAKE_NETWORK(2);
	open_store(_metadata);
	run_processes(_metadata, RANKS, join_from_host);
}

static void join_again(TESTER, int rank)
{
	struct berth_comm_opts opts = store_opts(rank, 2);
	struct berth_comm *comm;

	if (!rank) {
		FAILS(ETIMEDOUT, "rank 1", berth_comm_join(&opts, BRIEFLY, &comm));
		announce(0);
		sleep_ms(100);
	}
	AWAIT(0);
	add_ranks(_metadata, join_with(_metadata, opts), "shm");
}

TEST(rank_0_may_time_out_and_join_again)
{
	OPEN_STORE_ON_LOOPBACK();
	run_processes(_metadata, 2, join_again);
}

TEST(a_stores_faults_are_reported)
{
	struct berth_comm_opts opts = store_opts(1, 2);
	struct berth_comm *comm;
	int fds;

	OPEN_STORE_ON_LOOPBACK();
	FAILS(ETIMEDOUT, "has no address yet", berth_comm_join(&opts, BRIEFLY, &comm));
	fds = count_fds();
	set(NULL, "berth/store/", "something else");
	FAILS(EPROTO, "not one that berth set", berth_comm_join(&opts, PATIENCE, &comm));
	entry->error = -ECONNREFUSED;
	FAILS(ECONNREFUSED, "could not get", berth_comm_join(&opts, PATIENCE, &comm));
	opts.rank = 0;
	FAILS(ECONNREFUSED, "could not set", berth_comm_join(&opts, PATIENCE, &comm));
	ASSERT_EQ(fds, count_fds());
	opts.address = "127.0.0.1";
	FAILS(EINVAL, "not both", berth_comm_join(&opts, PATIENCE, &comm));
	opts.store = &(struct berth_store){ .size = sizeof(store), .set = set };
	FAILS(EINVAL, "its set and its get", berth_comm_join(&opts, PATIENCE, &comm));
}

TEST_HARNESS_MAIN
