// SPDX-License-Identifier: MIT
/* Jobs, channels and regions in Prometheus's text format. */
#include "jobs.h"

/* Leaves the labels open. Two jobs that are forming have no ids, so their indices stand in. */
static void begin_sample(const char *name, const struct job *job)
{
	printf("berth_%s{kind=\"%s\",name=\"", name, kind_name(job));
	print_metric_label(job->info.name);
	fputs("\",group=\"", stdout);
	print_metric_label(job->info.group);
	if (job->info.id)
		printf("\",id=\"%llx\"", (unsigned long long)job->info.id);
	else
		printf("\",id=\"forming-%d\"", job->index);
}

static void print_size(const char *name, const struct job *job)
{
	if (job->info.kind == BERTH_JOB_KIND_JOB)
		return;
	begin_sample(name, job);
	printf("} %llu\n", (unsigned long long)job->info.bytes);
}

static void print_state_counts(const char *name, const struct job *job)
{
	int counts[BERTH_RANK_HIDDEN + 1] = { 0 };

	for_each_rank(rank, job)
		counts[rank.info.state < ARRAY_SIZE(counts) ? rank.info.state : 0]++;
	for (size_t state = BERTH_RANK_RUNNING; state < ARRAY_SIZE(counts); state++) {
		if (!counts[state] &&
		    (job->info.kind != BERTH_JOB_KIND_JOB || state > BERTH_RANK_DEAD))
			continue;
		begin_sample(name, job);
		printf(",state=\"%s\"} %d\n", state_name(state), counts[state]);
	}
}

/* What a family is printing. */
struct sample {
	const char *name;
	const struct job *job;
	int index;
	const struct berth_rank_info *rank;
};

static void begin_rank_sample(const struct sample *sample)
{
	begin_sample(sample->name, sample->job);
	printf(",rank=\"%d\"", sample->rank->rank);
}

static void print_state(const struct sample *sample)
{
	begin_rank_sample(sample);
	printf(",pid=\"%d\",state=\"%s\"} 1\n", sample->rank->pid, state_name(sample->rank->state));
}

static void print_wait(const struct sample *sample)
{
	struct berth_operation_info wait;

	if (!has_record(sample->rank))
		return;
	begin_rank_sample(sample);
	printf("} %.6f\n", find_longest_wait(sample->job, sample->index, &wait)
				   ? seconds_of(wait.duration_ns)
				   : 0);
}

static void print_awaited(const struct sample *sample)
{
	for_each_id(peer, sample->rank->waiting_for) {
		begin_rank_sample(sample);
		printf(",peer=\"%d\"} 1\n", peer);
	}
}

static void print_count(const struct sample *sample, uint64_t count)
{
	if (!has_record(sample->rank))
		return;
	begin_rank_sample(sample);
	printf("} %llu\n", (unsigned long long)count);
}

static void print_operations(const struct sample *sample)
{
	print_count(sample, sample->rank->operations);
}

static void print_bytes(const struct sample *sample)
{
	print_count(sample, sample->rank->bytes);
}

enum traffic_field {
	SENT,
	RECEIVED,
	WAITED,
};

static void print_traffic(const struct sample *sample, enum traffic_field field)
{
	for_each_peer(peer, sample->job, sample->index) {
		if (!is_used(&peer.info))
			continue;
		begin_rank_sample(sample);
		printf(",peer=\"%d\",transport=\"", peer.info.peer);
		print_metric_label(peer.info.transport);
		if (field == WAITED)
			printf("\"} %.6f\n", (double)peer.info.waited_ns / BERTH_SEC);
		else
			printf("\"} %llu\n",
			       (unsigned long long)(field == SENT ? peer.info.sent_bytes
								  : peer.info.received_bytes));
	}
}

static void print_sent(const struct sample *sample)
{
	print_traffic(sample, SENT);
}

static void print_received(const struct sample *sample)
{
	print_traffic(sample, RECEIVED);
}

static void print_waited(const struct sample *sample)
{
	print_traffic(sample, WAITED);
}

static const struct family {
	const char *name, *help;
	void (*of_job)(const char *name, const struct job *job);
	void (*of_rank)(const struct sample *sample);
} families[] = {
	{ "job_ranks", "Ranks, or a region's handles, by state.", print_state_counts, NULL },
	{ "job_size_bytes", "The size of a region, or of a channel's queue.", print_size, NULL },
	{ "rank_state", "Always 1; the labels have the state and the pid.", NULL, print_state },
	{ "rank_wait_seconds", "How long the oldest wait in progress has lasted.", NULL,
	  print_wait },
	{ "rank_waiting_for", "Is 1 for each peer that the rank waits for.", NULL, print_awaited },
	{ "rank_operations_total", "Operations that have ended.", NULL, print_operations },
	{ "rank_bytes_total", "Bytes in collectives, or in a channel's messages.", NULL,
	  print_bytes },
	{ "peer_sent_bytes_total", "Bytes in messages, puts and collectives to the peer.", NULL,
	  print_sent },
	{ "peer_received_bytes_total", "Bytes in messages and collectives from the peer.", NULL,
	  print_received },
	{ "peer_waited_seconds_total", "Time spent waiting for the peer.", NULL, print_waited },
};

static void print_family(const struct family *family, const struct job *job)
{
	if (family->of_job) {
		family->of_job(family->name, job);
		return;
	}
	/* Each host's collector reports its own ranks. */
	for_each_rank(rank, job)
		if (job->info.kind != BERTH_JOB_KIND_REGION && rank.info.state != BERTH_RANK_REMOTE)
			family->of_rank(
				&(struct sample){ family->name, job, rank.index, &rank.info });
}

void print_job_metrics(const struct berth_jobs *jobs)
{
	int count = 0;

	for_each_job(job, jobs)
		count += job.info.kind == BERTH_JOB_KIND_JOB;
	begin_family("jobs", "Jobs that this user can see.");
	printf("berth_jobs %d\n", count);
	for (size_t i = 0; i < ARRAY_SIZE(families); i++) {
		begin_family(families[i].name, families[i].help);
		for_each_job(job, jobs)
			print_family(&families[i], &job);
	}
}
