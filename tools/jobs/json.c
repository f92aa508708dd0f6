// SPDX-License-Identifier: MIT
/* Jobs, channels and regions as JSON. */
#include <stdlib.h>

#include "jobs.h"

/* In a larger job, a rank lists only the peers that it has used, unless all are asked for. */
#define MOST_IDLE_PEERS 64

json_t *operation_to_json(const struct berth_operation_info *operation)
{
	uint32_t flags = operation->flags;

	return json_pack("{ss so sI so so sb sb sb sf sf ss so so}", "name", operation->name,
			 "sequence", json_unless((int64_t)operation->sequence, 0), "group",
			 (json_int_t)operation->group, "peer", json_unless(operation->peer, -1),
			 "bytes", json_count(operation->bytes), "async",
			 !!(flags & BERTH_OPERATION_IS_ASYNC), "wait",
			 !!(flags & BERTH_OPERATION_IS_WAIT), "awaited",
			 !!(flags & BERTH_OPERATION_IS_AWAITED), "age_seconds",
			 seconds_of(operation->age_ns), "seconds",
			 seconds_of(operation->duration_ns), "needs",
			 flags & BERTH_OPERATION_NEEDS_ANY    ? "any"
			 : flags & BERTH_OPERATION_NEEDS_SOME ? "some"
							      : "all",
			 "waiting_for", json_ids(operation->waiting_for), "error",
			 operation->error ? json_text(strerror(-operation->error)) : json_null());
}

static json_t *peers_to_json(const struct job *job, int index, bool has_idle)
{
	json_t *peers = json_array();

	for_each_peer(peer, job, index)
		if (has_idle || is_used(&peer.info))
			json_array_append_new(
				peers,
				json_pack("{si so so so sf}", "rank", peer.info.peer, "transport",
					  json_text(peer.info.transport), "sent_bytes",
					  json_count(peer.info.sent_bytes), "received_bytes",
					  json_count(peer.info.received_bytes), "waited_seconds",
					  (double)peer.info.waited_ns / BERTH_SEC));
	return peers;
}

static json_t *rank_to_json(const struct job *job, int index, const struct berth_rank_info *rank,
			    bool has_idle)
{
	struct berth_operation_info last = { .size = sizeof(last) };
	bool has_last = !berth_jobs_history(job->snapshot, job->index, index, 0, &last);
	json_t *current = json_array();

	for_each_current(item, job, index)
		json_array_append_new(current, operation_to_json(&item.info));
	return json_pack("{si so ss so so so so so so so so so so so so so}", "rank", rank->rank,
			 "pid", json_unless(rank->pid, 0), "state", state_name(rank->state),
			 "waiting_for", json_ids(rank->waiting_for), "own_pid",
			 json_unless(rank->own_pid, 0), "host", json_unless_empty(rank->host),
			 "command", json_unless_empty(rank->command), "uid",
			 has_record(rank) ? json_integer(rank->uid) : json_null(), "cpus",
			 json_ids(rank->cpus), "node", json_unless(rank->node, BERTH_NO_NODE),
			 "gpu", json_unless(rank->gpu, -1), "operations",
			 json_count(rank->operations), "bytes", json_count(rank->bytes), "current",
			 current, "last", has_last ? operation_to_json(&last) : json_null(),
			 "peers", peers_to_json(job, index, has_idle));
}

static json_t *job_to_json(const struct job *job, bool all_pairs)
{
	struct berth_rank_info beyond = { .size = sizeof(beyond) };
	bool is_small = berth_jobs_rank(job->snapshot, job->index, MOST_IDLE_PEERS, &beyond);
	char *verdict = job->info.kind == BERTH_JOB_KIND_REGION ? NULL : write_verdict(job);
	json_t *ranks = json_array(), *sentences = json_array();
	char id[24];

	for_each_rank(rank, job)
		json_array_append_new(
			ranks, rank_to_json(job, rank.index, &rank.info, all_pairs || is_small));
	item_for_each(line, verdict ?: "", '\n')
		json_array_append_new(sentences, json_stringn(line.text, line.length));
	free(verdict);
	snprintf(id, sizeof(id), "%llx", (unsigned long long)job->info.id);
	return json_pack("{ss so so ss? so so so}", "kind", kind_name(job), "name",
			 json_text(job->info.name), "group", json_unless_empty(job->info.group),
			 "id", job->info.id ? id : NULL, "bytes",
			 job->info.kind == BERTH_JOB_KIND_JOB ? json_null()
							      : json_count(job->info.bytes),
			 "ranks", ranks, "verdict", sentences);
}

json_t *jobs_to_json(const struct berth_jobs *jobs, bool all_pairs)
{
	json_t *array = json_array();

	for_each_job(job, jobs)
		json_array_append_new(array, job_to_json(&job, all_pairs));
	return array;
}
