/* SPDX-License-Identifier: MIT */
/* Host policies. */
#ifndef BERTH_POLICY_INTERNAL_H
#define BERTH_POLICY_INTERNAL_H

#include <berth/policy.h>

#include "../topo/internal.h"

/* A thread's memory policy, as the kernel takes it. */
struct memory_policy {
	int mode; /* MPOL_*, with its flags; or MEMORY_UNCHANGED */
	struct berth_set nodes;
};

#define MEMORY_UNCHANGED (-1)

struct berth_policy {
	struct berth_policy_info info;
	struct berth_set cpus;
	struct memory_policy memory;
	struct fallbacks fallbacks;
};

/* policy.c */

/* A policy that changes nothing, and in @opts the options that were given. */
int berth_policy_begin(const struct berth_policy_opts *user_opts, bool derived,
		       struct berth_policy_opts *opts, struct berth_policy **policy);
/* Hands @policy out if @ret is 0, and otherwise closes it. Returns @ret, or its own error. */
int berth_policy_finish(int ret, const struct berth_topo *topo, struct berth_policy *policy,
			struct berth_policy **out);
/* Takes memory from @node in @mode or, as a fallback, from the nearest node that can give it. */
int berth_policy_take_node(struct berth_policy *policy, const struct berth_topo *topo, int node,
			   int mode);

/* memory.c: these are the only NUMA calls */

/* @thread is 0 for the caller. */
int berth_memory_get(int thread, struct memory_policy *memory);
int berth_memory_set(const struct memory_policy *memory);
enum berth_memory_mode berth_memory_mode(const struct memory_policy *memory);

#endif
