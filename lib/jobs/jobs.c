// SPDX-License-Identifier: MIT
/* The public calls that take a snapshot and walk it. */
#include "snapshot.h"

/* The rate of the CPU's counter is measured over at least this time. */
#define CALIBRATION_NS (10 * BERTH_MSEC)

static const struct berth_set empty_set;

struct clock_reading {
	uint64_t ticks;
	int64_t ns;
};

/* It keeps the quickest of several tries, since the thread may be preempted in any. */
static struct clock_reading read_both_clocks(void)
{
	struct clock_reading best = { 0 };
	uint64_t least = UINT64_MAX;

	for (int i = 0; i < 16; i++) {
		uint64_t before = read_ticks();
		int64_t ns = berth_now_ns();
		uint64_t took = read_ticks() - before;

		if (took <= least) {
			least = took;
			best = (struct clock_reading){ before + took / 2, ns };
		}
	}
	return best;
}

static void sleep_until(int64_t deadline)
{
	while (berth_pause(INT64_MAX, deadline) != -ETIMEDOUT)
		continue;
}

static void calibrate(struct berth_jobs *jobs, struct clock_reading first)
{
	struct clock_reading last;

	jobs->now_ticks = read_ticks();
	sleep_until(first.ns + CALIBRATION_NS);
	last = read_both_clocks();
	if (last.ticks > first.ticks)
		jobs->ns_per_tick =
			(double)(last.ns - first.ns) / (double)(last.ticks - first.ticks);
}

static int take_snapshot(const char *name, struct berth_jobs **out)
{
	struct berth_jobs *jobs = calloc(1, sizeof(*jobs));
	struct clock_reading first = read_both_clocks();
	int ret;

	if (!jobs)
		return fail_no_memory();
	ret = berth_processes_scan(jobs);
	calibrate(jobs, first);
	ret = ret ?: berth_records_group(jobs, name);
	for (int i = 0; !ret && i < jobs->job_count; i++)
		ret = berth_job_find_states(jobs, &jobs->jobs[i]);
	if (ret)
		berth_jobs_close(jobs);
	else
		*out = jobs;
	return ret;
}

int berth_jobs_open(const struct berth_jobs_opts *user_opts, struct berth_jobs **out)
{
	struct berth_jobs_opts opts;
	struct berth_jobs *jobs;
	int ret = out ? opts_read(berth_jobs_opts, name, &opts, user_opts, 0) : fail_null();

	ret = ret ?: take_snapshot(opts.name, &jobs);
	if (ret)
		return ret;
	if (!jobs->has_unexplained_exit) {
		*out = jobs;
		return 0;
	}
	berth_jobs_close(jobs);
	sleep_until(berth_deadline(2 * PEER_CHECK_NS));
	return take_snapshot(opts.name, out);
}

static void free_ranks(struct listed_job *job)
{
	for (struct listed_rank *rank = job->ranks; rank < job->ranks + job->rank_count; rank++) {
		for (int i = 0; i < rank->current_count; i++)
			berth_set_clear(&rank->current[i].waiting_for);
		free(rank->current);
		berth_set_clear(&rank->waiting_for);
	}
	free(job->ranks);
}

void berth_jobs_close(struct berth_jobs *jobs)
{
	if (!jobs)
		return;
	for (int i = 0; i < jobs->job_count; i++)
		free_ranks(&jobs->jobs[i]);
	for (int i = 0; i < jobs->record_count; i++)
		free(jobs->records[i].header);
	for (int i = 0; i < jobs->process_count; i++)
		berth_set_clear(&jobs->processes[i].cpus);
	berth_set_clear(&jobs->unreadable_pids);
	free(jobs->jobs);
	free(jobs->records);
	free(jobs->processes);
	free(jobs);
}

int berth_jobs_get_info(const struct berth_jobs *jobs, struct berth_jobs_info *info)
{
	struct berth_jobs_info result = { 0 };

	if (!jobs)
		return fail_null();
	result.unreadable_pids = &jobs->unreadable_pids;
	return result_write(berth_jobs_info, unreadable_pids, info, &result);
}

static int check_index(int index, int count, const char *what)
{
	if (index < 0 || index >= count)
		return fail(-ENOENT, "there is no index %d among the %d %s", index, count, what);
	return 0;
}

static int check_job(const struct berth_jobs *jobs, int job)
{
	return jobs ? check_index(job, jobs->job_count, "jobs, channels and regions") : fail_null();
}

static int find_rank(const struct berth_jobs *jobs, int job, int index,
		     const struct listed_rank **rank)
{
	int ret = check_job(jobs, job) ?: check_index(index, jobs->jobs[job].rank_count, "ranks");

	if (!ret)
		*rank = &jobs->jobs[job].ranks[index];
	return ret;
}

int berth_jobs_job(const struct berth_jobs *jobs, int index, struct berth_job_info *info)
{
	const struct record_header *header;
	struct berth_job_info result;
	int ret = check_job(jobs, index);

	if (ret)
		return ret;
	header = jobs->jobs[index].first->header;
	result = (struct berth_job_info){
		.kind = header->kind,
		.id = header->id,
		.name = header->name,
		.group = header->group,
		.bytes = header->shared_bytes,
	};
	return result_write(berth_job_info, bytes, info, &result);
}

int berth_jobs_rank(const struct berth_jobs *jobs, int job, int index, struct berth_rank_info *info)
{
	const struct listed_rank *rank;
	struct berth_rank_info result;
	int ret = find_rank(jobs, job, index, &rank);

	if (ret)
		return ret;
	result = (struct berth_rank_info){
		.rank = rank->rank,
		.state = rank->state,
		.pid = rank->pid,
		.own_pid = rank->own_pid,
		.host = rank->host,
		.waiting_for = &rank->waiting_for,
		.command = "",
		.cpus = &empty_set,
		.node = BERTH_NO_NODE,
		.gpu = -1,
	};
	if (rank->record) {
		const struct process *process = &jobs->processes[rank->record->process];
		const struct record_header *header = rank->record->header;

		result.flags = BERTH_RANK_HAS_RECORD;
		result.command = process->command;
		result.cpus = &process->cpus;
		result.uid = process->uid;
		result.node = header->node < 0 ? BERTH_NO_NODE : header->node;
		result.gpu = header->gpu < 0 ? -1 : header->gpu;
		result.operations = header->operations;
		result.bytes = header->moved_bytes;
	}
	return result_write(berth_rank_info, bytes, info, &result);
}

static bool has_joined(const struct listed_rank *rank)
{
	return rank->record && rank->record->header->kind == BERTH_JOB_KIND_JOB &&
	       rank->record->header->id;
}

int berth_jobs_traffic(const struct berth_jobs *jobs, int job, int rank_index, int index,
		       struct berth_traffic_info *info)
{
	struct berth_traffic_info result = { 0 };
	const struct pair_record *peer;
	const struct listed_rank *rank;
	int ret = find_rank(jobs, job, rank_index, &rank);

	ret = ret
		      ?: check_index(index, has_joined(rank) ? rank->record->header->ranks - 1 : 0,
				     "peers");
	if (ret)
		return ret;
	result.peer = index + (index >= rank->rank);
	peer = &rank_record_of(rank->record)->peers[result.peer];
	result.transport = peer->transport;
	result.sent_bytes = peer->sent_bytes + rank->record->header->bytes_with_each_peer;
	result.received_bytes = peer->received_bytes + rank->record->header->bytes_with_each_peer;
	result.waited_ns = peer->waited_ns;
	return result_write(berth_traffic_info, waited_ns, info, &result);
}

static const char *name_operation(unsigned int kind)
{
	static const char *const names[OPERATION_KINDS] = {
		[OPERATION_NONE] = "unknown",
		[OPERATION_JOIN] = "join",
		[OPERATION_SEND] = "send",
		[OPERATION_RECEIVE] = "receive",
		[OPERATION_PROBE] = "probe",
		[OPERATION_FLUSH] = "flush",
		[OPERATION_PUT] = "put",
		[OPERATION_SIGNAL_WAIT] = "signal wait",
		[OPERATION_READER_WAIT] = "reader wait",
		[OPERATION_SCHEDULE_WAIT] = "schedule wait",
		[OPERATION_POLL] = "poll",
		[OPERATION_WAIT] = "wait",
		[OPERATION_GROUP_CREATION] = "group creation",
		[OPERATION_SHRINK] = "shrink",
		[OPERATION_GROW] = "grow",
		[OPERATION_BARRIER] = "barrier",
		[OPERATION_BROADCAST] = "broadcast",
		[OPERATION_GATHER] = "gather",
		[OPERATION_SCATTER] = "scatter",
		[OPERATION_ALLGATHER] = "all-gather",
		[OPERATION_REDUCE] = "reduce",
		[OPERATION_ALLREDUCE] = "all-reduce",
		[OPERATION_REDUCE_SCATTER] = "reduce-scatter",
		[OPERATION_ALLTOALL] = "all-to-all",
		[OPERATION_WINDOW_CREATION] = "window creation",
		[OPERATION_SPLIT] = "split",
	};

	return names[kind < OPERATION_KINDS ? kind : OPERATION_NONE];
}

/* @waiting_for is NULL for an operation that has ended. */
static int write_operation(const struct berth_jobs *jobs, const struct listed_rank *rank,
			   const struct operation_record *operation,
			   const struct berth_set *waiting_for, struct berth_operation_info *info)
{
	const uint32_t of_any = BERTH_OPERATION_IS_ASYNC | BERTH_OPERATION_IS_WAIT;
	const uint32_t of_current = of_any | BERTH_OPERATION_IS_AWAITED |
				    BERTH_OPERATION_NEEDS_ANY | BERTH_OPERATION_NEEDS_SOME;
	int ranks = rank->record->header->ranks;
	struct berth_operation_info result = {
		.flags = operation->flags & (waiting_for ? of_current : of_any),
		.name = name_operation(operation->kind),
		.sequence = operation->sequence,
		.bytes = operation->bytes,
		.age_ns = ns_between(jobs, operation->start, jobs->now_ticks),
		.peer = operation->peer >= 0 && operation->peer < ranks ? operation->peer : -1,
		.error = !waiting_for && operation->error < 0 ? operation->error : 0,
		.group = operation->group,
		.waiting_for = waiting_for ?: &empty_set,
	};

	if (operation->kind < OPERATION_KINDS && is_collective_operation(operation->kind))
		result.flags |= BERTH_OPERATION_IS_COLLECTIVE;
	if (waiting_for && operation->first_member >= 0 && operation->first_member < ranks)
		result.first_member = operation->first_member;
	if (waiting_for)
		result.duration_ns = result.age_ns;
	else if (operation->end > operation->start)
		result.duration_ns =
			result.age_ns - ns_between(jobs, operation->end, jobs->now_ticks);
	return result_write(berth_operation_info, waiting_for, info, &result);
}

int berth_jobs_current(const struct berth_jobs *jobs, int job, int rank_index, int index,
		       struct berth_operation_info *info)
{
	const struct listed_rank *rank;
	int ret = find_rank(jobs, job, rank_index, &rank)
			  ?: check_index(index, rank->current_count, "operations in progress");

	return ret
		       ?: write_operation(jobs, rank, &rank->current[index].operation,
					  &rank->current[index].waiting_for, info);
}

int berth_jobs_history(const struct berth_jobs *jobs, int job, int rank_index, int index,
		       struct berth_operation_info *info)
{
	const struct listed_rank *rank;
	int ret = find_rank(jobs, job, rank_index, &rank);

	ret = ret
		      ?: check_index(index, has_joined(rank) ? rank->record->history_length : 0,
				     "operations");
	return ret ?: write_operation(jobs, rank, history_entry(rank->record, index), NULL, info);
}
