/* SPDX-License-Identifier: MIT */
/*
 * Host policies: where a rank runs.
 *
 * A policy never changes, so it is thread-safe and survives fork().
 */
#ifndef BERTH_POLICY_H
#define BERTH_POLICY_H

#include <berth/topo.h>

#ifdef __cplusplus
extern "C" {
#endif

struct berth_policy;

/* No options are defined: pass NULL. */
struct berth_policy_opts {
	uint32_t size;
	uint32_t flags;
};

/*
 * The share of the allowed CPUs that falls to @rank of @ranks on this host.
 * Ranks get whole cores, within one node where there are enough ranks; with too
 * few cores they get hardware threads, and with too few of those they share.
 */
BERTH_API int berth_policy_derive(const struct berth_topo *topo, int rank, int ranks,
				  const struct berth_policy_opts *opts,
				  struct berth_policy **policy);
BERTH_API void berth_policy_close(struct berth_policy *policy);

/* Binds the calling thread. Threads and processes that it starts later inherit that. */
BERTH_API int berth_policy_apply(const struct berth_policy *policy,
				 const struct berth_policy_opts *opts);

/* @flags: another rank has the same CPU. */
#define BERTH_POLICY_IS_SHARED (1U << 0)

struct berth_policy_info {
	uint32_t size;
	uint32_t flags;
	const struct berth_set *cpus;
	int32_t node; /* of those CPUs, or BERTH_NO_NODE */
	int32_t cores;
};

BERTH_API int berth_policy_info(const struct berth_policy *policy, struct berth_policy_info *info);

#ifdef __cplusplus
}
#endif

#endif
