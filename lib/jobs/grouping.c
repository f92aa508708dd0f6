// SPDX-License-Identifier: MIT
/* Finding the records that belong to one job, channel or region. */
#include "snapshot.h"

#define compare(a, b) (((a) > (b)) - ((a) < (b)))

/* Those of one job become adjacent, one with a name first. Ranks that are joining come last. */
static int compare_records(const void *left, const void *right)
{
	const struct record_copy *one = left, *other = right;
	const struct record_header *a = one->header, *b = other->header;

	return compare(b->id, a->id) ?: compare(a->kind, b->kind) ?: strcmp(b->name, a->name)
		       ?: compare(a->rank, b->rank) ?: compare(one->process, other->process);
}

static int compare_jobs(const void *left, const void *right)
{
	const struct record_copy *one = ((const struct listed_job *)left)->first;
	const struct record_copy *other = ((const struct listed_job *)right)->first;
	const struct record_header *a = one->header, *b = other->header;

	return compare(a->kind, b->kind) ?: strcmp(a->name, b->name) ?: strcmp(a->group, b->group)
		       ?: compare(a->id, b->id) ?: compare(one, other);
}

/*
 * A rank that is still joining has no id. It belongs to a job that has formed if that job expects
 * its process, and otherwise with the same user's ranks that are joining under the same name.
 */
static bool belongs_to(const struct berth_jobs *jobs, const struct listed_job *job,
		       const struct record_copy *record)
{
	const struct record_header *first = job->first->header, *header = record->header;

	if (header->kind != first->kind)
		return false;
	if (header->kind != BERTH_JOB_KIND_JOB)
		return header->id == first->id && header->ranks == first->ranks;
	if (header->ranks != first->ranks || strcmp(header->name, first->name) != 0 ||
	    strcmp(header->group, first->group) != 0 || job->ranks[header->rank].record)
		return false;
	if (header->id)
		return header->id == first->id;
	if (first->id)
		return rank_record_of(job->first)->peers[header->rank].pid == header->pid;
	return jobs->processes[record->process].uid == jobs->processes[job->first->process].uid;
}

static struct listed_job *find_job(const struct berth_jobs *jobs, const struct record_copy *record)
{
	for (int i = jobs->job_count; i--;) {
		struct listed_job *job = &jobs->jobs[i];

		if (record->header->id && job->first->header->id != record->header->id)
			break;
		if (belongs_to(jobs, job, record))
			return job;
	}
	return NULL;
}

/* A job lists all of its ranks. A channel or a region lists only those that have a record. */
static int add_job(struct berth_jobs *jobs, const struct record_copy *first)
{
	struct listed_job job = { .first = first };
	int ret = grow_array(jobs->jobs, jobs->job_count);

	if (ret)
		return ret;
	if (first->header->kind == BERTH_JOB_KIND_JOB) {
		job.rank_count = first->header->ranks;
		job.ranks = calloc(job.rank_count, sizeof(*job.ranks));
		if (!job.ranks)
			return fail_no_memory();
	}
	for (int rank = 0; rank < job.rank_count; rank++)
		job.ranks[rank].rank = rank;
	jobs->jobs[jobs->job_count++] = job;
	return 0;
}

static int add_rank(struct listed_job *job, const struct record_copy *record)
{
	const struct record_header *header = record->header;
	int ret;

	if (header->kind == BERTH_JOB_KIND_JOB) {
		job->ranks[header->rank].record = record;
		return 0;
	}
	ret = grow_array(job->ranks, job->rank_count);
	if (ret)
		return ret;
	job->ranks[job->rank_count] = (struct listed_rank){
		.rank = header->kind == BERTH_JOB_KIND_REGION ? job->rank_count : header->rank,
		.record = record,
	};
	job->rank_count++;
	return 0;
}

static void keep_named(struct berth_jobs *jobs, const char *name)
{
	int kept = 0;

	for (int i = 0; i < jobs->job_count; i++) {
		if (strcmp(jobs->jobs[i].first->header->name, name) != 0)
			free(jobs->jobs[i].ranks);
		else
			jobs->jobs[kept++] = jobs->jobs[i];
	}
	jobs->job_count = kept;
}

int berth_records_group(struct berth_jobs *jobs, const char *name)
{
	if (!jobs->record_count)
		return 0;
	qsort(jobs->records, jobs->record_count, sizeof(*jobs->records), compare_records);
	for (int i = 0; i < jobs->record_count; i++) {
		const struct record_copy *record = &jobs->records[i];
		struct listed_job *job = find_job(jobs, record);
		int ret = job ? 0 : add_job(jobs, record);

		ret = ret ?: add_rank(job ?: &jobs->jobs[jobs->job_count - 1], record);
		if (ret)
			return ret;
	}
	qsort(jobs->jobs, jobs->job_count, sizeof(*jobs->jobs), compare_jobs);
	if (name)
		keep_named(jobs, name);
	return 0;
}
