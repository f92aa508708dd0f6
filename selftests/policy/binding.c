// SPDX-License-Identifier: MIT
/* Binding real threads. Some of it needs several nodes, which the test VM has. */
#include <numaif.h>
#include <sched.h>
#include <seccomp.h>

#include "support/test.h"

#include "support.h"

static struct berth_topo_info host = { .size = sizeof(host) };
static struct berth_binding_opts how = { .size = sizeof(how) };
static struct berth_binding_info got = { .size = sizeof(got) };
static struct berth_binding *binding;
static char on_cpu[32], on_node[32];
static int cpu, node, all_cpus;

static bool can_bind(void)
{
	int mode;

	return !get_mempolicy(&mode, NULL, 0, NULL, 0) && !set_mempolicy(MPOL_DEFAULT, NULL, 0);
}

/* Picks the highest CPU and node, since masks that are too short lose those first. */
#define BEGIN(nodes)                                                     \
	do {                                                             \
		begin(_metadata);                                        \
		if (!can_bind())                                         \
			SKIP(return, "memory policies are denied here"); \
		if (berth_set_count(host.allowed_nodes) < (nodes))       \
			SKIP(return, "this needs %d NUMA nodes", nodes); \
	} while (0)

static int highest(const struct berth_set *set)
{
	int id = -1;

	while (berth_set_next(set, id) >= 0)
		id = berth_set_next(set, id);
	return id;
}

static void begin(TESTER)
{
	OK(open_host(NULL));
	OK(berth_topo_get_info(topo, &host));
	cpu = highest(host.allowed_cpus);
	node = highest(host.allowed_nodes);
	all_cpus = berth_set_count(host.allowed_cpus);
	snprintf(on_cpu, sizeof(on_cpu), "p,cpu-cores=%d", cpu);
	snprintf(on_node, sizeof(on_node), "p,numa-node=%d", node);
}

static int apply(void)
{
	berth_binding_close(binding);
	binding = NULL;
	return berth_policy_apply(policy, &how, &binding) ?: berth_binding_get_info(binding, &got);
}

static int read_back(int thread)
{
	berth_policy_close(policy);
	policy = NULL;
	return berth_policy_read(thread, &opts, &policy) ?: berth_policy_get_info(policy, &info);
}

static int count_cpus(int thread)
{
	cpu_set_t cpus;

	return sched_getaffinity(thread, sizeof(cpus), &cpus) ? -1 : CPU_COUNT(&cpus);
}

static int mode_now(void)
{
	int mode = -1;

	get_mempolicy(&mode, NULL, 0, NULL, 0);
	return mode;
}

static int node_of_a_new_page(void)
{
	char *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	int where = -1;

	*page = 1;
	get_mempolicy(&where, NULL, 0, page, MPOL_F_NODE | MPOL_F_ADDR);
	munmap(page, 4096);
	return where;
}

TEST(apply_read_back_and_restore_what_was_there)
{
	const int before = MPOL_INTERLEAVE | 1 << 15; /* with MPOL_F_STATIC_NODES */
	unsigned long mask[16] = { 0 };
	int first;

	BEGIN(1);
	first = berth_set_next(host.allowed_nodes, -1);
	mask[first / 64 & 15] = 1UL << (first & 63);
	CHECK(!set_mempolicy(before, mask, 8 * sizeof(mask) + 1));
	OK(parse(on_cpu, on_node));
	OK(apply());
	CHECK(got.flags == (BERTH_BINDING_HAS_CPUS | BERTH_BINDING_HAS_MEMORY) && !*got.fallbacks);
	CHECK(sched_getcpu() == cpu && count_cpus(0) == 1 && mode_now() == MPOL_BIND);

	OK(read_back(0));
	CHECK(is_list(strchr(on_cpu, '=') + 1, info.cpus) &&
	      is_list(strchr(on_node, '=') + 1, info.memory_nodes));
	CHECK(info.memory_mode == BERTH_MEMORY_MODE_BOUND && info.cores == 1);

	OK(berth_binding_restore(binding));
	CHECK(count_cpus(0) == all_cpus && mode_now() == before && node_of_a_new_page() == first);
	OK(apply());
	CHECK(count_cpus(0) == 1 && node_of_a_new_page() == node);
}

TEST(pages_come_from_each_node_even_one_without_cpus)
{
	BEGIN(2);
	for (int id = -1; (id = berth_set_next(host.allowed_nodes, id)) >= 0;) {
		snprintf(on_node, sizeof(on_node), "p,numa-node=%d", id);
		OK(parse(on_node));
		OK(apply());
		CHECK(got.flags == BERTH_BINDING_HAS_MEMORY && count_cpus(0) == all_cpus);
		ASSERT_EQ(id, node_of_a_new_page());
		OK(berth_binding_restore(binding));
		ASSERT_EQ(MPOL_DEFAULT, mode_now());
	}
}

TEST(a_rank_runs_and_allocates_on_the_node_of_its_gpu)
{
	struct berth_node_info each = { .size = sizeof(each) };
	struct berth_wiring *wiring;
	char text[256];

	BEGIN(2);
	for (int i = 0; !berth_topo_node(topo, i, &each); i++) {
		if (!berth_set_has(host.allowed_nodes, each.id))
			continue;
		snprintf(
			text, sizeof(text),
			"<system version='1'><cpu numaid='%d'><pci busid='0:1:0.0'><gpu rank='0'/></pci></cpu></system>",
			each.id);
		OK(berth_wiring_open(
			NULL,
			&(struct berth_wiring_opts){ .size = sizeof(struct berth_wiring_opts),
						     .texts = (const char *[]){ text, NULL } },
			&wiring));
		opts.wiring = wiring;
		berth_policy_close(policy);
		OK(berth_policy_derive(topo, 0, 1, &opts, &policy));
		berth_wiring_close(wiring);
		OK(berth_policy_get_info(policy, &info));
		OK(apply());
		CHECK(mode_now() == MPOL_PREFERRED && node_of_a_new_page() == each.id);
		CHECK(berth_set_has(each.cpus, sched_getcpu()) ||
		      strstr(info.fallbacks, "not beside GPU 0"));
	}
}

static void bind_or_be_bound(TESTER, int index)
{
	if (index) {
		OK(parse(on_node));
		OK(berth_policy_apply(policy, NULL, &binding));
		shared->pids[1] = gettid();
		announce(0);
		AWAIT(1);
		return;
	}
	AWAIT(0);
	FAILS(EPERM, "only thread", berth_binding_restore(binding));
	how.thread = shared->pids[1];
	OK(parse(on_cpu, on_node));
	OK(apply());
	CHECK(got.flags == BERTH_BINDING_HAS_CPUS && !got.cpus_error &&
	      got.memory_error == -EOPNOTSUPP);
	CHECK_TEXT(got.fallbacks, "only that thread can");
	CHECK(count_cpus(how.thread) == 1 && count_cpus(0) == all_cpus &&
	      mode_now() == MPOL_DEFAULT);

	OK(read_back(how.thread));
	CHECK(berth_set_count(info.cpus) == 1 && info.memory_mode == BERTH_MEMORY_MODE_BOUND);
	CHECK(is_list(strchr(on_node, '=') + 1, info.memory_nodes));
	OK(berth_binding_restore(binding));
	ASSERT_EQ(all_cpus, count_cpus(how.thread));
	OK(read_back(getpid()));
	ASSERT_EQ(BERTH_MEMORY_MODE_DEFAULT, info.memory_mode);
	announce(1);
}

TEST(another_thread)
{
	BEGIN(1);
	run_threads(_metadata, 2, bind_or_be_bound);
	how.thread = INT32_MAX;
	OK(parse(on_cpu));
	FAILS(ESRCH, "thread 2147483647", apply());
}

static bool forbid_numa_calls(void)
{
	scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ALLOW);
	bool done = filter &&
		    !seccomp_rule_add(filter, SCMP_ACT_KILL_PROCESS, SCMP_SYS(get_mempolicy), 0) &&
		    !seccomp_rule_add(filter, SCMP_ACT_KILL_PROCESS, SCMP_SYS(set_mempolicy), 0) &&
		    !seccomp_rule_add(filter, SCMP_ACT_KILL_PROCESS, SCMP_SYS(mbind), 0) &&
		    !seccomp_load(filter);

	seccomp_release(filter);
	return done;
}

TEST(no_numa_call_is_made_unless_the_policy_needs_it)
{
	NEEDS(seccomp);
	CHECK(forbid_numa_calls());
	begin(_metadata);
	OK(parse(on_cpu));
	OK(apply());
	OK(berth_binding_restore(binding));
	berth_policy_close(policy);
	opts.flags = BERTH_POLICY_NO_GPU;
	OK(berth_policy_derive(topo, 255, 256, &opts, &policy));
	OK(apply());
	CHECK(got.flags == BERTH_BINDING_HAS_CPUS && count_cpus(0) == 1);
}

TEST(a_denied_memory_call_leaves_the_cpus_bound_unless_strict)
{
	NEEDS(seccomp);
	begin(_metadata);
	/* The call that reads still works, so it is no probe. */
	CHECK(deny_syscall("set_mempolicy", EPERM));
	OK(parse(on_cpu, on_node));
	how.flags = BERTH_BINDING_STRICT;
	FAILS(EPERM, "CAP_SYS_NICE", apply());
	ASSERT_EQ(all_cpus, count_cpus(0));

	how.flags = 0;
	CHECK(deny_mempolicy());
	OK(apply());
	CHECK(got.flags == BERTH_BINDING_HAS_CPUS && !got.cpus_error && got.memory_error == -EPERM);
	CHECK_TEXT(got.fallbacks, "set_mempolicy: Operation not permitted");
	OK(read_back(0));
	CHECK(berth_set_count(info.cpus) == 1 && info.memory_mode == BERTH_MEMORY_MODE_UNCHANGED);
	CHECK_TEXT(info.fallbacks, "get_mempolicy");
	OK(berth_binding_restore(binding));
	ASSERT_EQ(all_cpus, count_cpus(0));
}

TEST(denied_pinning_gives_its_true_error_and_memory_is_still_bound)
{
	BEGIN(1);
	CHECK(deny_syscall("sched_setaffinity", EPERM));
	OK(parse(on_cpu, on_node));
	OK(apply());
	CHECK(got.flags == BERTH_BINDING_HAS_MEMORY && got.cpus_error == -EPERM &&
	      mode_now() == MPOL_BIND);
	CHECK_TEXT(got.fallbacks, "Operation not permitted");
}

TEST(what_the_kernel_drops_or_refuses_is_reported)
{
	BEGIN(1);
	if (node >= 250 || host.cpus >= 1023 || !berth_set_has(host.allowed_cpus, 0))
		SKIP(return, "this host is too like the made-up ones");
	OK(open_host(HOSTS "/bare"));
	OK(parse("p,cpu-cores=0,8191"));
	OK(apply());
	CHECK_TEXT(got.fallbacks, "bound to CPUs 0 of 0,8191");

	/* A mask of one word would bind some other node, and succeed. */
	OK(open_host(HOSTS "/server"));
	OK(parse("p,numa-node=250"));
	OK(apply());
	CHECK(!got.flags && got.memory_error == -EINVAL && mode_now() == MPOL_DEFAULT);
}

static void restore_in_child(TESTER, int index)
{
	FAILS(EBADF, "forked child", berth_binding_restore(binding));
}

TEST(a_child_cannot_unbind_its_parent)
{
	begin(_metadata);
	OK(parse(on_cpu));
	OK(apply());
	run_processes(_metadata, 1, restore_in_child);
	ASSERT_EQ(1, count_cpus(0));
}

TEST_HARNESS_MAIN
