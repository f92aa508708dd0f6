// SPDX-License-Identifier: MIT
/*
 * The ranks' last operations in the JSON trace format of Chrome, which Perfetto opens. A rank is a
 * thread of its process there. Slices on one thread must not overlap, so a rank gets further
 * threads, called lanes here, for the operations that do.
 */
#include <errno.h>
#include <stdlib.h>

#include "jobs.h"

/* Beyond these, the last lane takes the rest, and a viewer may drop some of that. */
#define MAX_LANES 64
/* Above every pid, so that a viewer takes no lane for a process's main thread. */
#define FIRST_THREAD_ID (1 << 22)

struct slice {
	struct berth_operation_info info;
	bool is_in_progress;
};

struct trace {
	json_t *events;
	int64_t origin_age_ns; /* of the oldest operation, which is at time 0 */
	int next_thread_id;
};

static int compare_starts(const void *left, const void *right)
{
	const struct berth_operation_info *a = left, *b = right;

	return (a->age_ns < b->age_ns) - (a->age_ns > b->age_ns);
}

/* Returns the rank's slices, the oldest first, or NULL if there is no memory. */
static struct slice *list_slices(const struct job *job, int rank, size_t *count)
{
	struct slice *slices;

	*count = 0;
	for_each_past(item, job, rank)
		++*count;
	for_each_current(item, job, rank)
		++*count;
	slices = calloc(*count + 1, sizeof(*slices));
	if (!slices)
		return NULL;
	*count = 0;
	for_each_past(item, job, rank)
		slices[(*count)++] = (struct slice){ item.info, false };
	for_each_current(item, job, rank)
		slices[(*count)++] = (struct slice){ item.info, true };
	qsort(slices, *count, sizeof(*slices), compare_starts);
	return slices;
}

static void add_name(struct trace *trace, const char *what, int pid, int thread_id,
		     const char *name)
{
	json_array_append_new(trace->events,
			      json_pack("{ss ss si si s{so}}", "ph", "M", "name", what, "pid", pid,
					"tid", thread_id, "args", "name", json_text(name)));
}

static int add_lane(struct trace *trace, const struct job *job, const struct berth_rank_info *rank,
		    int lane)
{
	char name[2 * BERTH_NAME_MAX + 64], suffix[16] = "";

	if (lane)
		snprintf(suffix, sizeof(suffix), " (%d)", lane + 1);
	snprintf(name, sizeof(name), "%s%s%s rank %d%s", job->info.name,
		 *job->info.group ? "/" : "", job->info.group, rank->rank, suffix);
	add_name(trace, "thread_name", rank->pid, trace->next_thread_id, name);
	return trace->next_thread_id++;
}

static double microseconds_of(int64_t ns)
{
	return (double)ns / 1000;
}

static void add_slice(struct trace *trace, const struct berth_rank_info *rank, int thread_id,
		      const struct slice *slice)
{
	const struct berth_operation_info *info = &slice->info;
	json_t *args = operation_to_json(info);
	char name[64];

	snprintf(name, sizeof(name), "%s%s",
		 info->flags & BERTH_OPERATION_IS_WAIT ? "wait for " : "", info->name);
	json_object_del(args, "name");
	json_object_del(args, "seconds");
	json_object_del(args, "age_seconds");
	json_object_set_new(args, "rank", json_integer(rank->rank));
	json_object_set_new(args, "in_progress", json_boolean(slice->is_in_progress));
	json_array_append_new(
		trace->events,
		json_pack("{ss ss ss si si sf sf so}", "ph", "X", "name", name, "cat",
			  info->flags & BERTH_OPERATION_IS_COLLECTIVE ? "collective" : "operation",
			  "pid", rank->pid, "tid", thread_id, "ts",
			  microseconds_of(trace->origin_age_ns - info->age_ns), "dur",
			  microseconds_of(info->duration_ns), "args", args));
}

static bool add_rank(struct trace *trace, const struct job *job, int index,
		     const struct berth_rank_info *rank)
{
	struct {
		int thread_id;
		int64_t end_age_ns;
	} lanes[MAX_LANES];
	size_t count;
	struct slice *slices = list_slices(job, index, &count);
	int lane_count = 0;

	if (!slices)
		return false;
	add_name(trace, "process_name", rank->pid, rank->pid, rank->command);
	for (const struct slice *slice = slices; slice < slices + count; slice++) {
		int lane = 0;

		while (lane < lane_count && lane < MAX_LANES - 1 &&
		       lanes[lane].end_age_ns < slice->info.age_ns)
			lane++;
		if (lane == lane_count)
			lanes[lane_count++].thread_id = add_lane(trace, job, rank, lane);
		lanes[lane].end_age_ns = slice->info.age_ns - slice->info.duration_ns;
		add_slice(trace, rank, lanes[lane].thread_id, slice);
	}
	free(slices);
	return true;
}

static int64_t find_oldest(const struct job *job, int64_t age_ns)
{
	for_each_rank(rank, job) {
		for_each_past(item, job, rank.index)
			age_ns = item.info.age_ns > age_ns ? item.info.age_ns : age_ns;
		for_each_current(item, job, rank.index)
			age_ns = item.info.age_ns > age_ns ? item.info.age_ns : age_ns;
	}
	return age_ns;
}

static int write_json(const json_t *json, const char *path)
{
	const size_t flags = JSON_COMPACT | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(15);
	FILE *file = strcmp(path, "-") != 0 ? fopen(path, "we") : stdout;
	bool failed = !file || json_dumpf(json, file, flags) || fputc('\n', file) == EOF;

	if (file && file != stdout)
		failed |= fclose(file) != 0;
	return failed ? complain(EXIT_FAILED, "cannot write %s: %s", path, strerror(errno))
		      : EXIT_DONE;
}

int write_trace(const struct berth_jobs *jobs, const char *path)
{
	struct trace trace = { .events = json_array(), .next_thread_id = FIRST_THREAD_ID };
	json_t *json = json_pack("{ss so}", "displayTimeUnit", "ns", "traceEvents", trace.events);
	bool has_memory = json;
	int status;

	for_each_job(job, jobs)
		trace.origin_age_ns = find_oldest(&job, trace.origin_age_ns);
	for_each_job(job, jobs)
		for_each_rank(rank, &job)
			if (has_memory && job.info.kind != BERTH_JOB_KIND_REGION &&
			    has_record(&rank.info))
				has_memory = add_rank(&trace, &job, rank.index, &rank.info);
	status = has_memory ? write_json(json, path) : complain(EXIT_FAILED, "out of memory");
	json_decref(json);
	return status;
}
