// SPDX-License-Identifier: MIT
/* Rings are as wide as the widest that trying every order finds. */
#include <glob.h>
#include <math.h>

#include "support/test.h"

#include "support.h"

#define MOST 8

static struct berth_ring_info ring = { .size = sizeof(ring) };

/* Returns false after the last permutation. */
static bool next_order(int *order, int count)
{
	int i = count - 2, j = count - 1, kept;

	while (i >= 0 && order[i] > order[i + 1])
		i--;
	if (i < 0)
		return false;
	while (order[j] < order[i])
		j--;
	kept = order[i], order[i] = order[j], order[j] = kept;
	for (i++, j = count - 1; i < j; i++, j--)
		kept = order[i], order[i] = order[j], order[j] = kept;
	return true;
}

/* From the last GPU of one host to the first of the next. */
static double widest_crossing(int last, int first, bool same_nic)
{
	double widest = 0;

	for (int out = 0; out < host.nics; out++)
		for (int in = 0; in < host.nics; in++)
			if (in == out || !same_nic)
				widest = fmax(widest, fmin(route(last, nic(out)).bandwidth,
							   route(nic(in), first).bandwidth));
	return widest;
}

static double brute_force(bool same_nic)
{
	double steps[MOST][MOST] = { 0 }, closings[MOST][MOST] = { 0 }, widest = 0;
	int order[MOST] = { 0, 1, 2, 3, 4, 5, 6, 7 }, count = host.gpus;

	for (int a = 0; a < count; a++) {
		for (int b = 0; b < count; b++) {
			steps[a][b] = route(gpu(a), gpu(b)).bandwidth;
			closings[a][b] = plan_opts.hosts == 1
						 ? steps[a][b]
						 : widest_crossing(gpu(a), gpu(b), same_nic);
		}
	}
	do {
		double width = closings[order[count - 1]][order[0]];

		for (int i = 1; i < count && width > widest; i++)
			width = fmin(width, steps[order[i - 1]][order[i]]);
		widest = fmax(widest, width);
	} while (next_order(order, count));
	return widest;
}

/* Each ring has every GPU once, and is as wide as its connections and as @widest. */
static void check_rings(TESTER, double widest)
{
	CHECK(plan_info.channels > 0);
	for (int channel = 0; channel < plan_info.channels; channel++) {
		int last = host.gpus - 1;
		uint64_t seen = 0;
		double width;

		OK(berth_plan_ring(plan, channel, &ring));
		width = plan_opts.hosts == 1
				? route(ring.gpus[last], ring.gpus[0]).bandwidth
				: fmin(route(ring.gpus[last], ring.send_nic).bandwidth,
				       route(ring.receive_nic, ring.gpus[0]).bandwidth);
		for (int i = 0; i <= last; i++) {
			seen |= UINT64_C(1) << (part(ring.gpus[i]).number & 63);
			width = i ? fmin(width, route(ring.gpus[i - 1], ring.gpus[i]).bandwidth)
				  : width;
		}
		CHECK(__builtin_popcountll(seen) == host.gpus);
		CHECK(width == widest && ring.bandwidth == width);
	}
}

static void compare_with_brute_force(TESTER)
{
	for (int kind = 0; kind < (host.nics ? 3 : 1); kind++) {
		plan_opts.hosts = kind ? 4 : 1;
		plan_opts.channels = kind ? 0 : 3;
		OK(replan_with("NCCL_CROSS_NIC", kind == 2 ? "0" : "2"));
		check_rings(_metadata, brute_force(kind == 2));
		CHECK(ring.flags & BERTH_RING_IS_WIDEST &&
		      (kind != 2 || ring.send_nic == ring.receive_nic));
	}
}

static void build_random_host(uint64_t *random, int gpus)
{
	int version = 1 + (int)(next_random(random) % 2);

	built_length = 0;
	build("<system version='%d'><cpu numaid='0' " INTEL ">", version);
	for (int i = 0; i < gpus; i++) {
		if (next_random(random) % 3 == 0)
			build("</cpu><cpu numaid='%d' " INTEL ">", i + 1);
		build("<pci busid='1:%x:0.0' link_speed='16 GT/s' link_width='%d'><pci busid='2:%x:0.0' " LANES(
			      16) ">",
		      i, 4 << next_random(random) % 3, i);
		build("<gpu rank='%d' sm='80' gdr='1'>", i);
		for (int peer = 0; peer < gpus; peer++)
			if (next_random(random) % 2)
				build("<%s target='2:%x:0.0' count='%d' tclass='0x03'/>",
				      version == 1 ? "nvlink" : "xgmi", peer,
				      1 + (int)(next_random(random) % 4));
		build("</gpu></pci>");
		if (next_random(random) % 2)
			build("<pci busid='3:%x:0.0' " LANES(
				      16) "><nic><net dev='%d' guid='%d' speed='%d' gdr='1'/></nic></pci>",
			      i, i, i, 50000 << next_random(random) % 3);
		build("</pci>");
	}
	build("</cpu></system>");
}

TEST(random_hosts)
{
	uint64_t random = test_seed();

	for (int i = 0; i < 140; i++) {
		build_random_host(&random, 2 + i % (MOST - 1));
		OK(open_text(built));
		compare_with_brute_force(_metadata);
	}
}

TEST(real_hosts)
{
	char pattern[4096];
	int compared = 0;
	glob_t found;

	if (!getenv("BERTH_TEST_DATA"))
		SKIP(return, "BERTH_TEST_DATA is not set");
	snprintf(pattern, sizeof(pattern), "%s/topology/*/*.xml", getenv("BERTH_TEST_DATA"));
	CHECK(!glob(pattern, 0, NULL, &found));
	for (size_t i = 0; i < found.gl_pathc; i++) {
		OK(open_file(NULL, found.gl_pathv[i]));
		if (host.gpus < 2 || host.gpus > MOST)
			continue;
		compare_with_brute_force(_metadata);
		compared++;
	}
	globfree(&found);
	TH_LOG("%d hosts", compared);
	CHECK(compared);
}

/* The wide links form one cycle, in steps of 7, among narrower ones that tempt a greedy search. */
TEST(larger_hosts)
{
	static const int sizes[] = { 16, 64 };

	for (size_t size = 0; size < ARRAY_SIZE(sizes); size++) {
		int gpus = sizes[size];

		built_length = 0;
		build("<system version='2'><cpu numaid='0'>");
		for (int i = 0; i < gpus; i++)
			build("<pci busid='0:%x:0.0'><gpu rank='%d'><xgmi target='0:%x:0.0' count='3' tclass='0x03'/>"
			      "<xgmi target='0:%x:0.0' count='%d' tclass='0x03'/></gpu></pci>",
			      i, i, (i + 7) % gpus, (i + 2) % gpus, i % 4 ? 1 : 4);
		build("</cpu></system>");
		plan_opts.hosts = 1;
		OK(plan_text(built));
		check_rings(_metadata, 72);
	}
}

TEST(rings_keep_to_a_rail_or_else_spread_over_the_nics)
{
#define RAIL(n) SWITCH(1##n, GPU(2##n, n, NVSWITCH(9)) NIC(3##n, n))
	struct berth_connection_opts opts = { .size = sizeof(opts),
					      .flags = BERTH_CONNECTION_RING,
					      .channel = 2 };
	struct berth_plan_end from = { .size = sizeof(from) },
			      to = { .size = sizeof(to), .host = 1 };
	struct berth_connection_info info = { .size = sizeof(info) };
	int exits = 0;

	plan_opts.hosts = 128;
	OK(plan_text(
		NCCL(NODE(0, INTEL, RAIL(0) RAIL(1) RAIL(2) RAIL(3) "<nic>" NET(4, "") "</nic>"))));
	ASSERT_EQ(4, plan_info.channels);
	OK(berth_plan_ring(plan, 2, &ring));
	CHECK(ring.receive_nic == nic(2) && ring.send_nic == nic(2) && ring.gpus[0] == gpu(2));
	from.part = ring.gpus[3];
	to.part = ring.gpus[0];
	OK(berth_plan_connection(plan, &from, &to, &opts, &info));
	CHECK(info.send_nic == nic(2) && info.proxy == gpu(2) && info.bandwidth == ring.bandwidth);
	CHECK(info.flags == (BERTH_GDR_SEND | BERTH_GDR_RECEIVE | BERTH_CONNECTION_IS_FOREIGN));

	plan_opts.flags = BERTH_PLAN_NATIVE;
	OK(replan());
	for (int channel = 0; !berth_plan_ring(plan, channel, &ring); channel++) {
		CHECK_ROUTE("PIX 24 in out", ring.gpus[3], ring.send_nic);
		exits |= 1 << (part(ring.send_nic).number & 7);
	}
	ASSERT_EQ(15, exits);
}

TEST_HARNESS_MAIN
