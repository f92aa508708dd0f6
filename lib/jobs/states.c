// SPDX-License-Identifier: MIT
/* The state of each rank and whom it waits for, from its own record and from those of its peers. */
#include "snapshot.h"

#define rank_for_each(rank, job)                                                               \
	for (struct listed_rank *rank = (job)->ranks; rank < (job)->ranks + (job)->rank_count; \
	     rank++)

static bool is_awaited(const struct current_operation *current)
{
	return current->operation.flags & BERTH_OPERATION_IS_AWAITED;
}

static int compare_current(const void *left, const void *right)
{
	const struct current_operation *a = left, *b = right;

	if (is_awaited(a) != is_awaited(b))
		return is_awaited(a) ? -1 : 1;
	return (a->operation.start > b->operation.start) -
	       (a->operation.start < b->operation.start);
}

static int add_current(const struct berth_jobs *jobs, struct listed_rank *rank,
		       const struct wait_record *wait)
{
	struct operation_record operation = wait->operation;
	struct current_operation *current;
	int ret = 0;

	/* The rank has given up a call that timed out, unless it has repeated it by now. */
	if (!operation.kind || operation.kind >= OPERATION_KINDS ||
	    (operation.end && !is_collective_operation(operation.kind) &&
	     ns_between(jobs, operation.end, rank->record->read_at) > REPEAT_GAP_NS))
		return 0;
	/* A collective keeps its place all the same. */
	if (operation.end && ns_between(jobs, operation.end, rank->record->read_at) > REPEAT_GAP_NS)
		operation.flags &= ~BERTH_OPERATION_IS_AWAITED;
	current = &rank->current[rank->current_count++];
	current->operation = operation;
	for (int peer = 0; !ret && peer < rank->record->header->ranks; peer++)
		if (wait->waiting_for[peer / 64] >> peer % 64 & 1)
			ret = berth_set_add(&current->waiting_for, peer);
	return ret;
}

static bool has_wait_for(const struct listed_rank *rank, enum operation_kind kind, int peer)
{
	for (int i = 0; i < rank->current_count; i++) {
		const struct current_operation *current = &rank->current[i];

		if (current->operation.kind == kind &&
		    current->operation.flags & BERTH_OPERATION_IS_WAIT &&
		    berth_set_has(&current->waiting_for, peer))
			return true;
	}
	return false;
}

/* Python's sends and receives are requests with a wait, which would each be listed twice. */
static void drop_last_if_redundant(struct listed_rank *rank)
{
	struct current_operation *last = &rank->current[rank->current_count - 1];

	if (!(last->operation.flags & BERTH_OPERATION_IS_ASYNC) ||
	    is_collective_operation(last->operation.kind) || !berth_set_count(&last->waiting_for))
		return;
	set_for_each(peer, &last->waiting_for)
		if (!has_wait_for(rank, last->operation.kind, peer))
			return;
	berth_set_clear(&last->waiting_for);
	*last = (struct current_operation){ 0 };
	rank->current_count--;
}

/* A table has the entries of calls before those of requests. */
static int read_current(const struct berth_jobs *jobs, struct listed_rank *rank)
{
	const struct record_header *header = rank->record->header;
	const struct wait_record *waits = NULL;
	size_t count = 0;
	int ret = 0;

	if (header->kind == BERTH_JOB_KIND_JOB) {
		const struct wait_table *table =
			&rank_record_of(rank->record)->tables[header->tables_written & 1];

		waits = table->waits;
		count = min_size(table->count, MAX_WAITS);
	} else if (header->kind == BERTH_JOB_KIND_CHANNEL) {
		waits = &((const struct channel_record *)header)->wait;
		count = 1;
	}
	if (!count)
		return 0;
	rank->current = calloc(count, sizeof(*rank->current));
	if (!rank->current)
		return fail_no_memory();
	for (size_t i = 0; !ret && i < count; i++) {
		ret = add_current(jobs, rank, &waits[i]);
		if (rank->current_count)
			drop_last_if_redundant(rank);
	}
	qsort(rank->current, rank->current_count, sizeof(*rank->current), compare_current);
	return ret;
}

static int read_own_state(const struct berth_jobs *jobs, struct listed_rank *rank)
{
	const struct process *process = &jobs->processes[rank->record->process];
	int ret = read_current(jobs, rank);

	rank->pid = process->pid;
	rank->own_pid = process->own_pid;
	rank->state = process->is_stopped				 ? BERTH_RANK_STOPPED
		      : rank->current_count && is_awaited(rank->current) ? BERTH_RANK_WAITING
									 : BERTH_RANK_RUNNING;
	return ret;
}

/* What the ranks that have a record say about one rank. */
struct report {
	const struct pair_record *peer; /* from a rank on its host, if there is one */
	enum berth_rank_state gone; /* or 0 */
	bool is_watched; /* by a rank on its host that is not stopped */
	bool namespace_is_visible;
};

static void add_report(const struct berth_jobs *jobs, const struct record_copy *reporter,
		       const struct pair_record *peer, struct report *report)
{
	const struct process *process = &jobs->processes[reporter->process];

	if (!report->peer || report->peer->is_remote)
		report->peer = peer;
	if (peer->gone == BERTH_RANK_DEAD || peer->gone == BERTH_RANK_CLOSED ||
	    (peer->gone == BERTH_RANK_UNREACHABLE && !report->gone))
		report->gone = peer->gone;
	if (peer->is_remote)
		return;
	report->is_watched |= !process->is_stopped;
	report->namespace_is_visible |= peer->pid_namespace == process->pid_namespace;
}

/* The caller cannot see the namespace of another user's process, but only whether it is nested. */
static const struct process *find_process(const struct berth_jobs *jobs,
					  const struct pair_record *peer, bool is_nested)
{
	for (int i = 0; i < jobs->process_count; i++) {
		const struct process *process = &jobs->processes[i];

		if (process->own_pid == peer->pid &&
		    (is_nested ? process->is_nested && process->pid_namespace == peer->pid_namespace
			       : !process->is_nested))
			return process;
	}
	return NULL;
}

/* For a rank on this host that has no record. */
static void find_neighbour_state(struct berth_jobs *jobs, struct listed_rank *rank,
				 const struct report *report, uint32_t own_namespace)
{
	bool is_nested = report->peer->pid_namespace != own_namespace;
	const struct process *process =
		report->gone ? NULL : find_process(jobs, report->peer, is_nested);

	rank->pid = process ? process->pid : is_nested ? 0 : rank->own_pid;
	if (report->gone) {
		rank->state = report->gone;
	} else if (process) {
		rank->state = process->is_stopped ? BERTH_RANK_STOPPED : BERTH_RANK_HIDDEN;
	} else {
		/* If it has ended, a rank that is watching will soon have noted that. */
		bool has_ended = !is_nested || report->namespace_is_visible;

		rank->state =
			has_ended && !report->is_watched ? BERTH_RANK_DEAD : BERTH_RANK_HIDDEN;
	}
	jobs->has_unexplained_exit |=
		!report->gone && report->is_watched &&
		(process ? process->pid_namespace : !is_nested || report->namespace_is_visible);
}

static void apply_report(struct berth_jobs *jobs, struct listed_rank *rank,
			 const struct report *report, uint32_t own_namespace)
{
	/* A process keeps its files until its memory has been torn down, which can take seconds. */
	if (rank->record) {
		if (report->gone == BERTH_RANK_DEAD && !report->peer->is_remote)
			rank->state = BERTH_RANK_DEAD;
		return;
	}
	if (!report->peer) {
		rank->state = BERTH_RANK_ABSENT;
		return;
	}
	rank->own_pid = report->peer->pid;
	if (report->peer->is_remote) {
		berth_ip_format(report->peer->address, rank->host);
		rank->state = report->gone ?: BERTH_RANK_REMOTE;
	} else {
		find_neighbour_state(jobs, rank, report, own_namespace);
	}
}

static int read_reports(struct berth_jobs *jobs, struct listed_job *job)
{
	struct report *reports = calloc(job->rank_count, sizeof(*reports));
	uint32_t own_namespace = berth_pid_namespace_of(0);

	if (!reports)
		return fail_no_memory();
	rank_for_each(reporter, job) {
		if (!reporter->record || !reporter->record->header->id)
			continue;
		for (int rank = 0; rank < job->rank_count; rank++)
			add_report(jobs, reporter->record,
				   &rank_record_of(reporter->record)->peers[rank], &reports[rank]);
	}
	rank_for_each(rank, job)
		apply_report(jobs, rank, &reports[rank->rank], own_namespace);
	free(reports);
	return 0;
}

/* Returns the rank's entry for @operation, which is a collective or another joint one, or NULL. */
static const struct current_operation *find_collective(const struct listed_rank *rank,
						       const struct operation_record *operation)
{
	for (int i = 0; i < rank->current_count; i++) {
		const struct current_operation *current = &rank->current[i];

		if (is_same_joint_operation(&current->operation, operation))
			return current;
	}
	return NULL;
}

static bool is_making_progress(const struct listed_rank *rank)
{
	return rank->state == BERTH_RANK_WAITING || rank->state == BERTH_RANK_RUNNING;
}

static bool has_ended_collective(const struct listed_rank *rank,
				 const struct operation_record *operation)
{
	for (int i = 0; i < rank->record->history_length; i++) {
		const struct operation_record *past = history_entry(rank->record, i);

		if (is_collective_operation(past->kind) && past->group == operation->group &&
		    !past->error)
			return (int32_t)(past->sequence - operation->sequence) >= 0;
	}
	return false;
}

static bool has_done_its_part(const struct listed_rank *peer, const struct listed_rank *waiter,
			      const struct operation_record *operation)
{
	if (!peer->record)
		return false;
	if (is_collective_operation(operation->kind) && has_ended_collective(peer, operation))
		return true;
	if (is_joint_operation(operation->kind))
		return is_making_progress(peer) && find_collective(peer, operation);
	return operation->kind == OPERATION_RECEIVE && operation->sequence &&
	       (int32_t)(rank_record_of(peer->record)->peers[waiter->rank].sends -
			 operation->sequence) >= 0;
}

/*
 * A stopped rank's record says whom it was waiting for when it stopped, and they may have arrived
 * since. One that has stopped in the same collective is blamed only if no other is left.
 */
static void drop_arrived_peers(const struct listed_job *job, const struct listed_rank *rank,
			       struct current_operation *current)
{
	struct berth_set *peers = &current->waiting_for;
	int before = berth_set_count(peers), stopped_inside = 0;

	set_for_each(peer, peers) {
		if (has_done_its_part(&job->ranks[peer], rank, &current->operation))
			berth_set_remove(peers, peer);
		else if (is_joint_operation(current->operation.kind))
			stopped_inside += !!find_collective(&job->ranks[peer], &current->operation);
	}
	if (stopped_inside && stopped_inside < berth_set_count(peers))
		set_for_each(peer, peers)
			if (find_collective(&job->ranks[peer], &current->operation))
				berth_set_remove(peers, peer);
	if (before && !berth_set_count(peers))
		current->operation.flags &= ~BERTH_OPERATION_IS_AWAITED;
}

/*
 * Across hosts a rank waits for its host's leader, which waits for other leaders, and so on. This
 * replaces each rank that is in the same operation by those that it waits for. A grow whose
 * coordinator waits for no rank is waiting for newcomers.
 */
static int follow_collective(const struct listed_job *job, struct current_operation *current,
			     int *queue)
{
	struct berth_set seen = { 0 }, late = { 0 };
	int count = 0, ret = berth_set_merge(&seen, &current->waiting_for);
	bool is_inexact = false, lacks_newcomers = false;

	set_for_each(rank, &current->waiting_for)
		queue[count++] = rank;
	for (int i = 0; !ret && i < count; i++) {
		const struct current_operation *next =
			is_making_progress(&job->ranks[queue[i]])
				? find_collective(&job->ranks[queue[i]], &current->operation)
				: NULL;

		if (next && next->operation.kind == OPERATION_GROW &&
		    !berth_set_count(&next->waiting_for)) {
			lacks_newcomers = true;
			continue;
		}
		if (!next || !berth_set_count(&next->waiting_for)) {
			/* One that can be read, and is not in the collective, is certainly late. */
			is_inexact |= !job->ranks[queue[i]].record;
			ret = berth_set_add(&late, queue[i]);
			continue;
		}
		current->operation.flags |= next->operation.flags & BERTH_OPERATION_NEEDS_SOME;
		set_for_each(rank, &next->waiting_for) {
			if (ret || berth_set_has(&seen, rank))
				continue;
			ret = berth_set_add(&seen, rank);
			queue[count++] = rank;
		}
	}
	if (!ret && (berth_set_count(&late) || lacks_newcomers)) {
		berth_set_clear(&current->waiting_for);
		ret = berth_set_merge(&current->waiting_for, &late);
		if (!is_inexact)
			current->operation.flags &= ~BERTH_OPERATION_NEEDS_SOME;
	}
	berth_set_clear(&seen);
	berth_set_clear(&late);
	return ret;
}

/* A rank that is joining cannot tell who else is. A stopped one keeps the job from forming. */
static int add_absent_ranks(const struct listed_job *job, const struct listed_rank *joiner,
			    struct current_operation *current)
{
	int ret = 0;

	rank_for_each(rank, job)
		if (!ret && rank != joiner &&
		    (rank->state == BERTH_RANK_ABSENT || rank->state == BERTH_RANK_STOPPED))
			ret = berth_set_add(&current->waiting_for, rank->rank);
	return ret;
}

static int complete_waits(struct listed_job *job)
{
	int *queue = calloc(job->rank_count, sizeof(*queue));
	int ret = queue ? 0 : fail_no_memory();

	rank_for_each(rank, job) {
		for (int i = 0; !ret && i < rank->current_count; i++) {
			struct current_operation *current = &rank->current[i];

			if (current->operation.kind == OPERATION_JOIN)
				ret = add_absent_ranks(job, rank, current);
			else if (rank->state == BERTH_RANK_STOPPED)
				drop_arrived_peers(job, rank, current);
			else if (is_joint_operation(current->operation.kind))
				ret = follow_collective(job, current, queue);
		}
	}
	rank_for_each(rank, job)
		if (rank->state == BERTH_RANK_STOPPED && rank->current_count)
			qsort(rank->current, rank->current_count, sizeof(*rank->current),
			      compare_current);
	free(queue);
	return ret;
}

int berth_job_find_states(struct berth_jobs *jobs, struct listed_job *job)
{
	int ret = 0;

	rank_for_each(rank, job)
		if (!ret && rank->record)
			ret = read_own_state(jobs, rank);
	if (!ret && job->first->header->kind == BERTH_JOB_KIND_JOB)
		ret = read_reports(jobs, job) ?: complete_waits(job);
	rank_for_each(rank, job)
		for (int i = 0; !ret && i < rank->current_count; i++)
			if (is_awaited(&rank->current[i]) && rank->state != BERTH_RANK_DEAD)
				ret = berth_set_merge(&rank->waiting_for,
						      &rank->current[i].waiting_for);
	return ret;
}
