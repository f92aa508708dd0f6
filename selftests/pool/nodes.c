// SPDX-License-Identifier: MIT
/* Pools on several NUMA nodes: the host's own if it has them, or else two made of its CPUs. */
#include <numaif.h>

#include "support.h"

static int cpus[2], nodes[2];

/* Finds allowed CPUs on two nodes. */
static bool find_nodes(TESTER)
{
	struct berth_topo_info host = { .size = sizeof(host) };
	struct berth_cpu_info cpu = { .size = sizeof(cpu) };
	struct berth_topo *topo;
	int found = 0;

	OK(berth_topo_open(NULL, &topo));
	OK(berth_topo_get_info(topo, &host));
	for (int i = 0; found < 2 && !berth_topo_cpu(topo, i, &cpu); i++) {
		if (!berth_set_has(host.allowed_cpus, cpu.id) || (found && cpu.node == nodes[0]))
			continue;
		cpus[found] = cpu.id;
		nodes[found++] = cpu.node;
	}
	berth_topo_close(topo);
	return found == 2;
}

static bool have_nodes(TESTER)
{
	if (find_nodes(_metadata))
		return true;
	if (allowed_cpu(1) < 0)
		return false;
	PUT("sys/devices/system/cpu/online", "%d,%d", allowed_cpu(0), allowed_cpu(1));
	PUT("sys/devices/system/node/online", "0,8");
	PUT("sys/devices/system/node/node0/cpulist", "%d", allowed_cpu(0));
	PUT("sys/devices/system/node/node0/distance", "10 20");
	PUT("sys/devices/system/node/node8/cpulist", "%d", allowed_cpu(1));
	PUT("sys/devices/system/node/node8/distance", "20 10");
	setenv("BERTH_SYSROOT", scratch_folder(), 1);
	return find_nodes(_metadata);
}

static int move_by_parity(void *shift, const struct berth_task *task)
{
	REQUIRE(move_to(cpus[(task->index + *(int *)shift) % 2]));
	return 0;
}

TEST(a_task_is_told_the_node_that_its_thread_is_on)
{
	if (!have_nodes(_metadata))
		SKIP(return, "this needs two CPUs");
	OPEN(.threads = 3);
	ASSERT_EQ(BERTH_NO_NODE, info_of(_metadata, pool).node);
	for (int shift = 0; shift < 2; shift++) {
		OK(berth_pool_launch(pool, 0, move_by_parity, &shift, STATIC));
		survey(_metadata, pool);
		for (int i = 0; i < 3; i++)
			ASSERT_EQ(nodes[(i + shift) % 2], notes[i].task.node);
	}
}

TEST(a_pool_on_a_node_stays_there)
{
	if (!have_nodes(_metadata))
		SKIP(return, "this needs two CPUs");
	for (int i = 0; i < 2; i++) {
		OPEN(.threads = 3, .affinity = BERTH_AFFINITY_NODE, .node = nodes[i],
		     .flags = BERTH_POOL_NO_CALLER | BERTH_POOL_STRICT);
		ASSERT_EQ(nodes[i], info_of(_metadata, pool).node);
		survey(_metadata, pool);
		for (int task = 0; task < 3; task++) {
			ASSERT_EQ(nodes[i], notes[task].task.node);
			CHECK(CPU_ISSET(cpus[i], &notes[task].cpus));
			CHECK(!CPU_ISSET(cpus[!i], &notes[task].cpus));
		}
	}
}

#define SHARE 1000

/* All but the thief stall in their first range, until it has been through all the rest. */
static int note_thefts(void *thief, const struct berth_task *task, size_t begin, size_t end)
{
	static const int started = 0, done = 1;
	int share = (int)(begin / SHARE);

	if (begin == (size_t)task->index * SHARE) {
		announce(started);
		REQUIRE(reaches(started, 4));
	}
	for (size_t i = begin; i < end; i++)
		announce(done);
	if (task->index != *(int *)thief)
		REQUIRE(reaches(done, 4 * SHARE));
	else if (!*shared->text || shared->text[strlen(shared->text) - 1] != '0' + share)
		shared->text[strlen(shared->text)] = (char)('0' + share);
	return 0;
}

TEST(thieves_empty_their_own_node_first)
{
	static const char *const orders[] = { "0213", "1320", "2031", "3102" };

	if (!have_nodes(_metadata))
		SKIP(return, "this needs two CPUs");
	OPEN(.threads = 4);
	OK(berth_pool_launch(pool, 0, move_by_parity, &(int){ 0 }, STATIC));
	for (int thief = 0; thief < 4; thief++) {
		memset(shared, 0, sizeof(*shared));
		OK(berth_pool_for(pool, 4 * SHARE, 0, note_thefts, &thief, NULL));
		ASSERT_STREQ(orders[thief], shared->text);
	}
}

static int touch_page(void *arg, const struct berth_task *task)
{
	char *page = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	int node = -1;

	REQUIRE(page != MAP_FAILED);
	*page = 1;
	REQUIRE(!get_mempolicy(&node, NULL, 0, page, MPOL_F_NODE | MPOL_F_ADDR));
	REQUIRE(node == *(int *)arg && node == task->node);
	return munmap(page, 1);
}

TEST(what_a_nodes_pool_touches_lies_on_that_node)
{
	if (!find_nodes(_metadata))
		SKIP(return, "this host has one NUMA node");
	for (int i = 0; i < 2; i++) {
		OPEN(.affinity = BERTH_AFFINITY_NODE, .node = nodes[i],
		     .flags = BERTH_POOL_NO_CALLER | BERTH_POOL_PIN);
		OK(berth_pool_launch(pool, 0, touch_page, &nodes[i], STATIC));
	}
}

TEST_HARNESS_MAIN
