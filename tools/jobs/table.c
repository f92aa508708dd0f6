// SPDX-License-Identifier: MIT
/* Jobs, channels and regions as tables, for people to read. */
#include <stdlib.h>

#include "jobs.h"

/* Unless all are asked for, a job lists this many pairs of ranks. That is all of a job of four. */
#define MOST_PAIRS 16

static void print_title(const struct job *job)
{
	int count = 0, uid = -1;

	for_each_rank(rank, job) {
		count++;
		if (uid < 0 && has_record(&rank.info))
			uid = (int)rank.info.uid;
	}
	printf("%s %s", kind_name(job), *job->info.name ? escaped(job->info.name) : "with no name");
	if (*job->info.group)
		printf(", group %s", escaped(job->info.group));
	if (job->info.kind == BERTH_JOB_KIND_JOB)
		printf(": %d rank%s%s", count, plural(count), job->info.id ? "" : ", forming");
	else
		printf(": %s", human_bytes(job->info.bytes));
	printf(", uid %u", uid);
}

static struct words place_words(const struct berth_rank_info *rank)
{
	struct words words = { "-" };
	char node[24] = "", gpu[24] = "";

	if (rank->node != BERTH_NO_NODE)
		snprintf(node, sizeof(node), ", node %d", rank->node);
	if (rank->gpu >= 0)
		snprintf(gpu, sizeof(gpu), ", GPU %d", rank->gpu);
	if (*rank->host)
		snprintf(words.text, sizeof(words.text), "host %s", rank->host);
	else if (has_record(rank))
		snprintf(words.text, sizeof(words.text), "CPU%s %.40s%s%s",
			 plural(berth_set_count(rank->cpus)), set_text(rank->cpus), node, gpu);
	return words;
}

static void print_current(const struct berth_operation_info *current)
{
	int count = berth_set_count(current->waiting_for);

	if (current->flags & BERTH_OPERATION_IS_AWAITED)
		printf("%s, %s", operation_words(current).text,
		       duration_words(current->duration_ns).text);
	else
		printf("%s, begun %s ago", operation_words(current).text,
		       duration_words(current->duration_ns).text);
	if (count)
		printf(", for %s%s",
		       count == 1				     ? ""
		       : current->flags & BERTH_OPERATION_NEEDS_ANY  ? "any of "
		       : current->flags & BERTH_OPERATION_NEEDS_SOME ? "some of "
								     : "",
		       set_text(current->waiting_for));
}

/* A rank that is in no operation is shown with its last one. */
static void print_operations(const struct job *job, int index, const struct berth_rank_info *rank,
			     int column)
{
	struct berth_operation_info last = { .size = sizeof(last) };
	int count = 0;

	for_each_current(current, job, index) {
		if (count++)
			printf("\n%*s", column, "");
		print_current(&current.info);
	}
	if (count)
		return;
	if (!berth_jobs_history(job->snapshot, job->index, index, 0, &last))
		printf("after %s%s%s, %s ago",
		       last.error && last.flags & BERTH_OPERATION_IS_WAIT ? "a wait for " : "",
		       operation_words(&last).text, last.error ? ", which failed" : "",
		       duration_words(last.age_ns - last.duration_ns).text);
	else if (job->info.kind == BERTH_JOB_KIND_CHANNEL)
		printf("after %llu messages", (unsigned long long)rank->operations);
	else
		putchar('-');
}

static int widest(int width, const char *text)
{
	return (int)strlen(text) > width ? (int)strlen(text) : width;
}

/* Consecutive ranks that are alive on one other host share a row. Returns the last of them. */
static int last_of_row(const struct job *job, int index, const struct berth_rank_info *first)
{
	struct berth_rank_info next = { .size = sizeof(next) };

	while ((first->state == BERTH_RANK_REMOTE || first->state == BERTH_RANK_ABSENT) &&
	       !berth_jobs_rank(job->snapshot, job->index, index + 1, &next) &&
	       next.state == first->state && !strcmp(next.host, first->host))
		index++;
	return index;
}

static void print_ranks(const struct job *job)
{
	int command_width = widest(0, "command"), place_width = 0, state_width = 0;

	for_each_rank(rank, job) {
		command_width = widest(command_width, escaped(rank.info.command));
		place_width = widest(widest(place_width, "place"), place_words(&rank.info).text);
		state_width = widest(widest(state_width, "state"), state_name(rank.info.state));
	}
	printf("  %9s %8s  %-*s  %-*s  %-*s  operation\n", "rank", "pid", command_width, "command",
	       place_width, "place", state_width, "state");
	for_each_rank(rank, job) {
		int last = last_of_row(job, rank.index, &rank.info), column;
		char number[24], pid[16] = "-";

		snprintf(number, sizeof(number), last > rank.index ? "%d-%d" : "%d", rank.info.rank,
			 last);
		if (rank.info.pid)
			snprintf(pid, sizeof(pid), "%d", rank.info.pid);
		column = printf(
			"  %9s %8s  %-*s  %-*s  %-*s  ",
			job->info.kind == BERTH_JOB_KIND_CHANNEL && !rank.info.rank ? "writer"
										    : number,
			pid, command_width, *rank.info.command ? escaped(rank.info.command) : "-",
			place_width, place_words(&rank.info).text, state_width,
			state_name(rank.info.state));
		print_operations(job, rank.index, &rank.info, column);
		putchar('\n');
		rank.index = last;
	}
}

struct pair {
	int rank;
	struct berth_traffic_info traffic;
};

static bool is_busier(const struct berth_traffic_info *one, const struct berth_traffic_info *other)
{
	if (one->waited_ns != other->waited_ns)
		return one->waited_ns > other->waited_ns;
	return one->sent_bytes + one->received_bytes > other->sent_bytes + other->received_bytes;
}

static void print_pair(int rank, const struct berth_traffic_info *traffic)
{
	printf("  %9d %8d  %-9s  %10s  %10s  %8s\n", rank, traffic->peer,
	       escaped(traffic->transport), human_bytes(traffic->sent_bytes),
	       human_bytes(traffic->received_bytes),
	       duration_words((int64_t)traffic->waited_ns).text);
}

/* Fills @busiest, in order, and returns how many pairs there are in all. */
static long find_busiest(const struct job *job, struct pair *busiest)
{
	long count = 0;

	for_each_rank(rank, job) {
		for_each_peer(peer, job, rank.index) {
			long at = count < MOST_PAIRS ? count : MOST_PAIRS;

			for (; at && is_busier(&peer.info, &busiest[at - 1].traffic); at--)
				busiest[at] = busiest[at - 1];
			busiest[at] = (struct pair){ rank.info.rank, peer.info };
			count++;
		}
	}
	return count;
}

static void print_pairs(const struct job *job, bool all_pairs)
{
	struct pair busiest[MOST_PAIRS + 1];
	long count = find_busiest(job, busiest);

	if (!count)
		return;
	printf("\n  %9s %8s  %-9s  %10s  %10s  %8s\n", "rank", "peer", "transport", "sent",
	       "received", "waited");
	if (all_pairs || count <= MOST_PAIRS) {
		for_each_rank(rank, job)
			for_each_peer(peer, job, rank.index)
				print_pair(rank.info.rank, &peer.info);
		return;
	}
	for (int i = 0; i < MOST_PAIRS; i++)
		print_pair(busiest[i].rank, &busiest[i].traffic);
	printf("  These %d of %ld pairs have waited longest; --all lists the rest.\n", MOST_PAIRS,
	       count);
}

static void print_verdict(const struct job *job)
{
	char *verdict = write_verdict(job);

	putchar('\n');
	item_for_each(line, verdict, '\n')
		printf("  %.*s\n", line.length, line.text);
	free(verdict);
}

static void print_holders(const struct job *job)
{
	for_each_rank(rank, job)
		printf("%s pid %d (%s%s)", rank.index ? "," : ", held by", rank.info.pid,
		       escaped(rank.info.command),
		       rank.info.state == BERTH_RANK_STOPPED ? ", stopped" : "");
}

static void print_job(const struct job *job, bool all_pairs)
{
	print_title(job);
	if (job->info.kind == BERTH_JOB_KIND_REGION)
		print_holders(job);
	putchar('\n');
	if (job->info.kind == BERTH_JOB_KIND_REGION)
		return;
	print_ranks(job);
	print_pairs(job, all_pairs);
	print_verdict(job);
}

/* The jobs come last, so that a terminal keeps their verdicts in view. */
void print_jobs(const struct berth_jobs *jobs, bool all_pairs)
{
	int printed = 0;

	for (uint32_t kind = BERTH_JOB_KIND_REGION; kind >= BERTH_JOB_KIND_JOB; kind--) {
		for_each_job(job, jobs) {
			if (job.info.kind != kind)
				continue;
			if (printed++ && kind != BERTH_JOB_KIND_REGION)
				putchar('\n');
			print_job(&job, all_pairs);
		}
	}
	if (!printed)
		puts("No jobs, channels or regions.");
}
