// SPDX-License-Identifier: MIT
/* The words for kinds, states, times and operations. */
#include "jobs.h"

const char *kind_name(const struct job *job)
{
	return job->info.kind == BERTH_JOB_KIND_JOB	  ? "job"
	       : job->info.kind == BERTH_JOB_KIND_CHANNEL ? "channel"
							  : "region";
}

const char *state_name(enum berth_rank_state state)
{
	static const char *const names[] = {
		[0] = "unknown",
		[BERTH_RANK_RUNNING] = "running",
		[BERTH_RANK_WAITING] = "waiting",
		[BERTH_RANK_STOPPED] = "stopped",
		[BERTH_RANK_DEAD] = "dead",
		[BERTH_RANK_CLOSED] = "closed",
		[BERTH_RANK_ABSENT] = "absent",
		[BERTH_RANK_REMOTE] = "remote",
		[BERTH_RANK_UNREACHABLE] = "unreachable",
		[BERTH_RANK_HIDDEN] = "hidden",
	};

	return names[state < ARRAY_SIZE(names) ? state : 0];
}

struct words duration_words(int64_t ns)
{
	static const struct {
		const char *name;
		double seconds, from;
	} units[] = {
		{ "h", 3600, 7200 },  { "min", 60, 600 }, { "s", 1, 1 },
		{ "ms", 1e-3, 1e-3 }, { "us", 1e-6, 0 },
	};
	double value = seconds_of(ns);
	struct words words = { "0" };
	size_t i = 0;

	if (ns <= 0)
		return words;
	while (value < units[i].from)
		i++;
	value /= units[i].seconds;
	snprintf(words.text, sizeof(words.text), "%.*f %s", value < 9.95, value, units[i].name);
	return words;
}

struct words operation_words(const struct berth_operation_info *operation)
{
	struct words words;
	int length = snprintf(words.text, sizeof(words.text), "%.32s", operation->name);

	if (operation->sequence)
		length += snprintf(words.text + length, sizeof(words.text) - length, " %llu",
				   (unsigned long long)operation->sequence);
	if (operation->group)
		snprintf(words.text + length, sizeof(words.text) - length, " of group %u",
			 operation->group);
	return words;
}

bool find_longest_wait(const struct job *job, int index, struct berth_operation_info *wait)
{
	wait->size = sizeof(*wait);
	return !berth_jobs_current(job->snapshot, job->index, index, 0, wait) &&
	       wait->flags & BERTH_OPERATION_IS_AWAITED;
}
