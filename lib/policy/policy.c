// SPDX-License-Identifier: MIT
/* Sharing a host's CPUs out among ranks, and binding to a share. */
#include <berth/policy.h>

#include "../topo/internal.h"

struct berth_policy {
	struct berth_policy_info info;
	struct berth_set cpus;
};

/* A run of the allowed CPUs, and the ranks that get it. */
struct share {
	const struct berth_cpu_info *cpus;
	int count;
	int ranks;
};

static int compare_cpus(const void *left, const void *right)
{
	const struct berth_cpu_info *a = left, *b = right;

	if (a->node != b->node)
		return a->node - b->node;
	if (a->package != b->package)
		return a->package - b->package;
	return a->core != b->core ? a->core - b->core : a->id - b->id;
}

static bool starts_core(const struct share *share, int i)
{
	return !i || share->cpus[i].core != share->cpus[i - 1].core;
}

static int count_cores(const struct share *share)
{
	int cores = 0;

	for (int i = 0; i < share->count; i++)
		cores += starts_core(share, i);
	return cores;
}

static int split_by_node(const struct share *all, struct share *nodes)
{
	int count = 0;

	for (int i = 0; i < all->count; i++) {
		if (!i || all->cpus[i].node != all->cpus[i - 1].node)
			nodes[count++] = (struct share){ .cpus = &all->cpus[i] };
		nodes[count - 1].count++;
	}
	return count;
}

/*
 * Each node gets one rank, and each further rank goes where it would have the
 * most. So no node runs out of cores, or threads, while another has some spare.
 */
static void deal_ranks(struct share *nodes, int count, int ranks, bool by_core)
{
	for (int dealt = 0; dealt < ranks; dealt++) {
		int64_t most = 0, among = 1;
		int best = dealt;

		for (int i = 0; dealt >= count && i < count; i++) {
			int64_t units = by_core ? count_cores(&nodes[i]) : nodes[i].count;

			if (units * among > most * (nodes[i].ranks + 1)) {
				best = i;
				most = units;
				among = nodes[i].ranks + 1;
			}
		}
		nodes[best].ranks++;
	}
}

/* Narrows @share to the node or nodes of *@rank, which becomes its place there. */
static int choose_nodes(struct share *share, int *rank)
{
	struct share *nodes = calloc(share->count, sizeof(*nodes));
	int count, i = 0;

	if (!nodes)
		return fail_no_memory();
	count = split_by_node(share, nodes);
	if (share->ranks < count) {
		const struct share *last = &nodes[(*rank + 1) * count / share->ranks - 1];

		share->cpus = nodes[*rank * count / share->ranks].cpus;
		share->count = (int)(last->cpus - share->cpus) + last->count;
		share->ranks = 1;
		*rank = 0;
	} else {
		deal_ranks(nodes, count, share->ranks, share->ranks <= count_cores(share));
		for (; *rank >= nodes[i].ranks; i++)
			*rank -= nodes[i].ranks;
		*share = nodes[i];
	}
	free(nodes);
	return 0;
}

static int choose_cpus(const struct share *share, int rank, struct berth_policy *policy)
{
	bool by_core = share->ranks <= count_cores(share);
	int64_t units = by_core ? count_cores(share) : share->count;
	int64_t first = rank * units / share->ranks;
	int64_t end = (rank + 1) * units / share->ranks;
	int unit = -1, ret = 0;

	if (share->ranks > units) {
		policy->info.flags = BERTH_POLICY_IS_SHARED;
		end = first + 1;
	}
	for (int i = 0; !ret && i < share->count; i++) {
		unit += !by_core || starts_core(share, i);
		if (unit < first || unit >= end)
			continue;
		policy->info.cores += !policy->info.cores || starts_core(share, i);
		ret = berth_set_add(&policy->cpus, share->cpus[i].id);
	}
	return ret;
}

static int derive(const struct berth_topo *topo, int rank, int ranks, struct berth_policy *policy)
{
	struct berth_cpu_info *cpus = calloc(topo->info.cpus, sizeof(*cpus));
	struct share share = { .cpus = cpus, .ranks = ranks };
	int ret;

	if (!cpus)
		return fail_no_memory();
	for (int i = 0; i < topo->info.cpus; i++)
		if (berth_set_has(&topo->allowed_cpus, topo->cpus[i].id))
			cpus[share.count++] = topo->cpus[i];
	qsort(cpus, share.count, sizeof(*cpus), compare_cpus);

	ret = share.count ? choose_nodes(&share, &rank)
			  : fail(-EINVAL, "none of the host's online CPUs is allowed");
	if (!ret)
		ret = choose_cpus(&share, rank, policy);
	free(cpus);
	return ret;
}

int berth_policy_derive(const struct berth_topo *topo, int rank, int ranks,
			const struct berth_policy_opts *user_opts, struct berth_policy **out)
{
	struct berth_policy_opts opts;
	struct berth_policy *policy;
	int ret = opts_read(berth_policy_opts, flags, &opts, user_opts, 0);

	if (ret)
		return ret;
	if (!topo || !out)
		return fail_null();
	if (rank < 0 || rank >= ranks || ranks > 65536)
		return fail(-EINVAL,
			    "cannot place rank %d of %d: a host takes 1 to 65536, numbered from 0",
			    rank, ranks);
	policy = calloc(1, sizeof(*policy));
	if (!policy)
		return fail_no_memory();
	ret = derive(topo, rank, ranks, policy);
	if (ret) {
		berth_policy_close(policy);
		return ret;
	}
	policy->info.cpus = &policy->cpus;
	policy->info.node = berth_topo_node_of_cpus(topo, &policy->cpus);
	*out = policy;
	return 0;
}

void berth_policy_close(struct berth_policy *policy)
{
	if (policy)
		berth_set_clear(&policy->cpus);
	free(policy);
}

int berth_policy_apply(const struct berth_policy *policy, const struct berth_policy_opts *user_opts)
{
	struct berth_policy_opts opts;
	int ret = opts_read(berth_policy_opts, flags, &opts, user_opts, 0);

	if (ret)
		return ret;
	return policy ? berth_affinity_set(&policy->cpus) : fail_null();
}

int berth_policy_info(const struct berth_policy *policy, struct berth_policy_info *info)
{
	return policy ? result_write(berth_policy_info, cores, info, &policy->info) : fail_null();
}
