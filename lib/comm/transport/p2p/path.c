// SPDX-License-Identifier: MIT
/* Whether the plan allows P2P between two GPUs, and whether data then gets through. */
#include <stdio.h>

#include <berth/plan.h>

#include "fifo.h"

#define DEFAULT_TRIAL_MS 5000
/* This is enough for many packets, and fits in the smallest chunk. */
#define TRIAL_BYTES (64 * KIB)
/* The timeout of the copies to and from the host, which are not the ones being tested. */
#define LOCAL_COPY_NS (60 * BERTH_SEC)

static int find_gpu(const struct path_probe *probe, const struct gpu_id *id, int *node)
{
	struct berth_part_info part = { .size = sizeof(part) };
	char bus_id[sizeof(id->bus_id) + 1] = "";
	int index;

	/* The id may come from a peer, so it may lack its terminator. */
	memcpy(bus_id, id->bus_id, sizeof(id->bus_id));
	index = berth_wiring_find_gpu(probe->wiring, bus_id);
	if (node && index != BERTH_NO_PART && !berth_wiring_part(probe->wiring, index, &part))
		*node = part.node;
	return index;
}

int berth_path_probe_open(struct rank_device *device, struct path_probe *probe)
{
	struct berth_plan_opts opts = { .size = sizeof(opts), .flags = BERTH_PLAN_NATIVE };
	struct berth_wiring_opts all = { .size = sizeof(all), .flags = BERTH_WIRING_ALL_GPUS };
	int64_t trial_ms = DEFAULT_TRIAL_MS, disabled = 0;
	struct berth_topo *topo = NULL;
	int ret = berth_setting_number(SETTING_P2P_TIMEOUT_MS, &trial_ms);

	ret = ret ?: berth_setting_number(SETTING_P2P_DISABLE, &disabled);
	*probe =
		(struct path_probe){ .trial_ns = trial_ms * BERTH_MSEC, .disabled = disabled == 1 };
	ret = ret ?: berth_random_bytes(&probe->seed, sizeof(probe->seed));
	ret = ret ?: berth_topo_open(NULL, &topo);
	ret = ret ?: berth_wiring_open(topo, &all, &probe->wiring);
	ret = ret ?: berth_plan_create(probe->wiring, &opts, &probe->plan);
	if (!ret)
		find_gpu(probe, &device->gpu->id, &device->node);
	/* A topology file may name nodes that this host lacks. */
	if (!ret && !berth_topo_find_node(topo, device->node))
		device->node = BERTH_NO_NODE;
	berth_topo_close(topo);
	/* This also gives the rank its first slab, before any stream waits on a semaphore. */
	return ret
		       ?: berth_staging_take_unlocked(device, TRIAL_BYTES + sizeof(struct gpu_copy),
						      &probe->staging);
}

void berth_path_probe_close(struct path_probe *probe)
{
	/* A kernel that hangs may still read its list there. */
	if (!probe->hung)
		berth_staging_give(&probe->staging);
	berth_plan_close(probe->plan);
	berth_wiring_close(probe->wiring);
}

/* Decides for a GPU that is not in the host model, as when a sandbox hides the PCI devices. */
static bool allows_unplanned(const struct gpu_id *hidden, bool same, const char *failure,
			     char *reason, size_t capacity)
{
	bool limited = !same && berth_setting_text(SETTING_P2P_LEVEL);

	if (failure)
		snprintf(reason, capacity, "%s", failure);
	else if (limited)
		snprintf(reason, capacity, "%s is set, and no route to GPU %.*s is known",
			 berth_setting_name(SETTING_P2P_LEVEL), (int)sizeof(hidden->bus_id),
			 hidden->bus_id);
	else
		snprintf(reason, capacity,
			 "no route to GPU %.*s is known, so only a trial can tell",
			 (int)sizeof(hidden->bus_id), hidden->bus_id);
	return !failure && !limited;
}

/* Returns the GPU that the host model lacks, or NULL. */
static const struct gpu_id *find_ends(const struct path_probe *probe, const struct descriptor *from,
				      const struct descriptor *to, struct berth_plan_end *ends)
{
	for (int i = 0; i < 2; i++) {
		const struct descriptor *end = i ? to : from;

		ends[i] = (struct berth_plan_end){ .size = sizeof(ends[i]),
						   .part = find_gpu(probe, &end->gpu, NULL),
						   .process = end->process };
		if (ends[i].part == BERTH_NO_PART)
			return &end->gpu;
	}
	return NULL;
}

double berth_path_probe_bandwidth(const struct path_probe *probe, const struct descriptor *from,
				  const struct descriptor *to)
{
	struct berth_connection_info info = { .size = sizeof(info) };
	struct berth_plan_end ends[2];

	if (find_ends(probe, from, to, ends) ||
	    berth_plan_connection(probe->plan, &ends[0], &ends[1], NULL, &info))
		return 0;
	return info.bandwidth;
}

bool berth_path_probe_allows(const struct path_probe *probe, const struct descriptor *from,
			     const struct descriptor *to, const char *failure, char *reason,
			     size_t capacity)
{
	struct berth_connection_opts opts = { .size = sizeof(opts), .no_p2p = failure };
	struct berth_connection_info info = { .size = sizeof(info) };
	struct berth_plan_end ends[2];
	const struct gpu_id *hidden = find_ends(probe, from, to, ends);

	/* NCCL's rules would still allow P2P within one GPU, where NCCL never runs two ranks. */
	if (probe->disabled && !failure) {
		snprintf(reason, capacity, "%s is 1", berth_setting_name(SETTING_P2P_DISABLE));
		return false;
	}
	if (hidden)
		return allows_unplanned(hidden, !memcmp(&from->gpu, &to->gpu, sizeof(to->gpu)),
					failure, reason, capacity);
	if (berth_plan_connection(probe->plan, &ends[0], &ends[1], &opts, &info)) {
		snprintf(reason, capacity, "%s", berth_last_error());
		return false;
	}
	if (info.transport == BERTH_TRANSPORT_P2P) {
		snprintf(reason, capacity, "%s", info.reason);
		return true;
	}
	snprintf(reason, capacity, "%s", info.no_p2p);
	for (char *rest = info.hazards, *line; failure && (line = strsep(&rest, "\n")) && *line;)
		snprintf(reason + strlen(reason), capacity - strlen(reason), "; %s", line);
	return false;
}

/* The kernel's list follows the pattern in the staging memory. */
static int queue_kernel(struct gpu *gpu, const struct path_probe *probe, void *to, const void *from,
			struct gpu_stream *stream)
{
	struct gpu_entry entry;
	int ret = berth_gpu_enter(gpu, &entry);

	if (ret)
		return ret;
	*(struct gpu_copy *)(probe->staging.data + TRIAL_BYTES) =
		(struct gpu_copy){ .to = to, .from = from, .bytes = TRIAL_BYTES };
	ret = berth_gpu_copy_list(gpu, (struct gpu_copy *)(probe->staging.address + TRIAL_BYTES),
				  TRIAL_BYTES, stream);
	berth_gpu_leave(gpu, &entry);
	return ret;
}

/* Each copy has its own stream, because a copy that hangs makes its stream unusable. */
static int copy_in_time(struct gpu *gpu, struct path_probe *probe, void *to, const void *from,
			bool by_kernel, int64_t timeout_ns)
{
	struct gpu_stream *stream;
	int ret = gpu_call(gpu, stream_create, &stream);

	if (ret)
		return ret;
	ret = by_kernel ? queue_kernel(gpu, probe, to, from, stream)
			: gpu_call(gpu, copy, to, from, TRIAL_BYTES, stream);
	if (!ret)
		ret = berth_gpu_finish_stream(gpu, stream, timeout_ns);
	if (ret != -ETIMEDOUT) {
		gpu_call(gpu, stream_destroy, stream);
		return ret;
	}
	/* Destroying the stream may wait for the copy, and so would freeing any memory. */
	berth_blocks_hold_for_stream(gpu, stream);
	probe->hung = true;
	return fail(-EIO, "a trial copy did not end in %lld ms",
		    (long long)(timeout_ns / BERTH_MSEC));
}

int berth_trial_prepare(struct rank_device *device, struct path_probe *probe, char *source)
{
	uint64_t *words = (uint64_t *)probe->staging.data;

	for (size_t i = 0; i < TRIAL_BYTES / sizeof(*words); i++)
		words[i] = mix_bits(probe->seed + i);
	return copy_in_time(device->gpu, probe, source, words, false, LOCAL_COPY_NS);
}

/* A copy that hangs occupies one of the GPU's few queues permanently, so no more are tried. */
int berth_trial_send(struct rank_device *device, struct path_probe *probe, const char *source,
		     char *target)
{
	if (probe->hung)
		return fail(-EIO, "not tried, since a trial copy to another GPU has hung");
	return copy_in_time(device->gpu, probe, target, source, false, probe->trial_ns);
}

int berth_trial_check(struct rank_device *device, struct path_probe *probe, const char *target,
		      uint64_t seed)
{
	const uint64_t *words = (const uint64_t *)probe->staging.data;
	int ret =
		copy_in_time(device->gpu, probe, probe->staging.data, target, false, LOCAL_COPY_NS);
	size_t wrong = 0;

	for (size_t i = 0; !ret && i < TRIAL_BYTES / sizeof(*words); i++)
		wrong += words[i] != mix_bits(seed + i);
	return wrong ? fail(-EIO, "a trial copy ended, but %zu of its %zu bytes did not arrive",
			    wrong * sizeof(*words), TRIAL_BYTES)
		     : ret;
}

/* The first TRIAL_BYTES of @fifo hold what the peer has written, which is the same pattern. */
int berth_trial_read(struct rank_device *device, struct path_probe *probe, const char *source,
		     char *fifo, uint64_t seed)
{
	char *target = fifo + TRIAL_BYTES;
	int ret = probe->hung ? fail(-EIO, "not tried, since a trial copy to another GPU has hung")
			      : copy_in_time(device->gpu, probe, target, source,
					     device->has_kernels, probe->trial_ns);

	ret = ret ?: berth_trial_check(device, probe, target, seed);
	if (ret)
		berth_error_append(", when the receiver read the sender's memory");
	return ret;
}
