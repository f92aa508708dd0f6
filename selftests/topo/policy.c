// SPDX-License-Identifier: MIT
/* Sharing CPUs out among ranks. */
#include <sched.h>

#include "support/test.h"

static struct berth_topo *topo;
static struct berth_policy *policy;
static struct berth_policy_info info = { .size = sizeof(info) };

static void open_host(TESTER, const char *root)
{
	berth_topo_close(topo);
	OK(berth_topo_open(
		&(struct berth_topo_opts){ .size = sizeof(struct berth_topo_opts), .root = root },
		&topo));
}

static void derive(TESTER, int rank, int ranks)
{
	berth_policy_close(policy);
	OK(berth_policy_derive(topo, rank, ranks, NULL, &policy));
	OK(berth_policy_info(policy, &info));
}

/* @expected has "CPUS@NODE " for each rank. */
static void check_shares(TESTER, int ranks, const char *expected)
{
	char text[256], *end = text;

	for (int rank = 0; rank < ranks; rank++) {
		derive(_metadata, rank, ranks);
		end += berth_set_format(info.cpus, end, 32);
		end += snprintf(end, 8, "@%d ", info.node);
	}
	ASSERT_STREQ(expected, text);
}

TEST(ranks_get_whole_cores_on_one_node)
{
	open_host(_metadata, HOSTS "/server");
	check_shares(_metadata, 1, "0-15@-1 ");
	check_shares(_metadata, 2, "0-3,8-11@0 4-7,12-15@8 ");
	check_shares(_metadata, 3, "0-1,8-9@0 2-3,10-11@0 4-7,12-15@8 ");
	ASSERT_EQ(4, info.cores);
	open_host(_metadata, HOSTS "/container");
	check_shares(_metadata, 2, "4,12@8 5-6,13-14@8 ");
	check_shares(_metadata, 6, "4@8 12@8 5@8 13@8 6@8 14@8 ");
}

TEST(every_cpu_is_used_and_shared_only_when_it_must_be)
{
	open_host(_metadata, HOSTS "/server");
	for (int ranks = 1; ranks <= 40; ranks++) {
		int users[16] = { 0 };

		for (int rank = 0; rank < ranks; rank++) {
			derive(_metadata, rank, ranks);
			CHECK(berth_set_count(info.cpus));
			CHECK(ranks > 16 || !(info.flags & BERTH_POLICY_IS_SHARED));
			for (int cpu = 0; cpu < 16; cpu++) {
				users[cpu] += berth_set_has(info.cpus, cpu);
				CHECK(ranks > 8 || berth_set_has(info.cpus, cpu) ==
							   berth_set_has(info.cpus, cpu ^ 8));
			}
		}
		for (int cpu = 0; cpu < 16; cpu++)
			CHECK(users[cpu] >= 1 && users[cpu] <= (ranks + 15) / 16);
	}
}

TEST(applying_binds_the_thread)
{
	cpu_set_t cpus;

	open_host(_metadata, NULL);
	derive(_metadata, 255, 256);
	OK(berth_policy_apply(policy, NULL));
	CHECK(!sched_getaffinity(0, sizeof(cpus), &cpus));
	ASSERT_EQ(berth_set_count(info.cpus), CPU_COUNT(&cpus));
	CHECK(berth_set_has(info.cpus, sched_getcpu()));
}

TEST(bad_ranks_and_absent_cpus_are_errors)
{
	struct berth_policy *none;

	open_host(_metadata, HOSTS "/bare");
	FAILS(EINVAL, "rank 2 of 2", berth_policy_derive(topo, 2, 2, NULL, &none));
	FAILS(EINVAL, "rank 0 of 0", berth_policy_derive(topo, 0, 0, NULL, &none));
	derive(_metadata, 4, 5);
	FAILS(EINVAL, "8191", berth_policy_apply(policy, NULL));
}

TEST_HARNESS_MAIN
