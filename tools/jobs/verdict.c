// SPDX-License-Identifier: MIT
/* Saying in words who is waiting for whom, and which ranks are stopped or gone. */
#include <stdlib.h>

#include "jobs.h"

/* A shorter wait is part of normal running. */
#define LONG_WAIT_NS (100 * BERTH_MSEC)
/* A sentence gives the pid and the state of up to this many ranks. */
#define MOST_DESCRIBED 4

/* One of a rank's waits. */
struct wait {
	int rank;
	bool is_told;
	struct berth_operation_info info;
};

struct verdict {
	const struct job *job;
	FILE *out;
	struct berth_rank_info *ranks; /* by rank; the size is 0 for one that is not listed */
	int rank_count;
	struct wait *waits;
	int wait_count;
	struct berth_set *described;
};

static void *or_exit(void *memory)
{
	if (!memory)
		exit(complain(EXIT_FAILED, "out of memory"));
	return memory;
}

static struct berth_set *new_set(void)
{
	struct berth_set *set;

	return or_exit(berth_set_create(NULL, &set) ? NULL : set);
}

static const char *separator(int index, int count, const char *last)
{
	return !index ? "" : index == count - 1 ? last : ", ";
}

static bool is_channel(const struct verdict *verdict)
{
	return verdict->job->info.kind == BERTH_JOB_KIND_CHANNEL;
}

/* Writes "rank 2", "ranks 0, 1 and 3" or "ranks 0-6,8-63". */
static void name_ranks(const struct verdict *verdict, const struct berth_set *ranks)
{
	int count = berth_set_count(ranks), index = 0;

	if (is_channel(verdict) && berth_set_has(ranks, 0)) {
		fputs(count == 1 ? "the writer" : "the writer and its readers", verdict->out);
		return;
	}
	fprintf(verdict->out, "%s%s ", is_channel(verdict) ? "reader" : "rank", plural(count));
	if (count > 8) {
		fputs(set_text(ranks), verdict->out);
		return;
	}
	for_each_id(rank, ranks)
		fprintf(verdict->out, "%s%d", separator(index++, count, " and "), rank);
}

static const struct berth_rank_info *find_rank(const struct verdict *verdict, int rank)
{
	return rank < verdict->rank_count && verdict->ranks[rank].size ? &verdict->ranks[rank]
								       : NULL;
}

/* Writes "rank 2 (pid 4107, stopped)". */
static void describe_rank(struct verdict *verdict, int number)
{
	const struct berth_rank_info *rank = find_rank(verdict, number);
	FILE *out = verdict->out;

	if (is_channel(verdict) && !number)
		fputs("the writer", out);
	else
		fprintf(out, "%s %d", is_channel(verdict) ? "reader" : "rank", number);
	if (!rank)
		return;
	berth_set_add(verdict->described, number);
	fputs(" (", out);
	if (*rank->host)
		fprintf(out, "pid %d on host %s", rank->own_pid, rank->host);
	else if (rank->pid)
		fprintf(out, "pid %d", rank->pid);
	else if (rank->own_pid)
		fprintf(out, "pid %d in its own namespace", rank->own_pid);
	if (rank->state == BERTH_RANK_ABSENT)
		fputs("not joining on this host", out);
	else if (rank->state != BERTH_RANK_REMOTE)
		fprintf(out, "%s%s", rank->own_pid ? ", " : "", state_name(rank->state));
	fputc(')', out);
}

/* Many ranks are named together, with their host if they have the same one. */
static void describe_ranks(struct verdict *verdict, const struct berth_set *ranks, const char *last)
{
	const struct berth_rank_info *first = find_rank(verdict, berth_set_next(ranks, -1));
	int count = berth_set_count(ranks), index = 0;
	bool has_one_host = first && *first->host;

	if (count <= MOST_DESCRIBED) {
		for_each_id(rank, ranks) {
			fputs(separator(index++, count, last), verdict->out);
			describe_rank(verdict, rank);
		}
		return;
	}
	for_each_id(number, ranks) {
		const struct berth_rank_info *rank = find_rank(verdict, number);

		has_one_host = has_one_host && rank && !strcmp(rank->host, first->host);
	}
	name_ranks(verdict, ranks);
	if (has_one_host)
		fprintf(verdict->out, " (on host %s)", first->host);
}

static bool are_equal(const struct berth_set *one, const struct berth_set *other)
{
	int a = -1, b = -1;

	do {
		a = berth_set_next(one, a);
		b = berth_set_next(other, b);
	} while (a == b && a >= 0);
	return a == b;
}

static bool is_same_wait(const struct berth_operation_info *one,
			 const struct berth_operation_info *other)
{
	const uint32_t needs = BERTH_OPERATION_NEEDS_ANY | BERTH_OPERATION_NEEDS_SOME;

	return one->sequence == other->sequence && one->group == other->group &&
	       one->first_member == other->first_member && !((one->flags ^ other->flags) & needs) &&
	       !strcmp(one->name, other->name) && are_equal(one->waiting_for, other->waiting_for);
}

/* The time is that for which all of the ranks have waited. */
static void tell_wait(struct verdict *verdict, struct wait *first)
{
	const struct berth_operation_info *info = &first->info;
	int awaited = berth_set_count(info->waiting_for);
	struct berth_set *ranks = new_set();
	int64_t ns = info->duration_ns;

	for (struct wait *wait = first; wait < verdict->waits + verdict->wait_count; wait++) {
		if (wait->is_told || !is_same_wait(info, &wait->info))
			continue;
		wait->is_told = true;
		berth_set_add(ranks, wait->rank);
		ns = wait->info.duration_ns < ns ? wait->info.duration_ns : ns;
	}
	name_ranks(verdict, ranks);
	fprintf(verdict->out, " %s waited %s", berth_set_count(ranks) == 1 ? "has" : "have",
		duration_words(ns).text);
	if (strcmp(info->name, "wait") != 0)
		fprintf(verdict->out, " in %s", operation_words(info).text);
	if (awaited) {
		bool needs_any = info->flags & BERTH_OPERATION_NEEDS_ANY;

		fprintf(verdict->out, " for %s",
			awaited == 1				   ? ""
			: needs_any				   ? "any of "
			: info->flags & BERTH_OPERATION_NEEDS_SOME ? "some of "
								   : "");
		describe_ranks(verdict, info->waiting_for, " and ");
	} else if (!strcmp(info->name, "grow")) {
		fputs(" for newcomers", verdict->out);
	}
	fputc('\n', verdict->out);
	berth_set_close(ranks);
}

/* Keeps the ranks that wait for one of @ranks and that one of them waits for. */
static bool keep_cycles(const struct verdict *verdict, struct berth_set *ranks)
{
	const uint32_t is_inexact = BERTH_OPERATION_NEEDS_ANY | BERTH_OPERATION_NEEDS_SOME;
	struct berth_set *waiting = new_set(), *awaited = new_set();
	int before = berth_set_count(ranks);

	for (const struct wait *wait = verdict->waits; wait < verdict->waits + verdict->wait_count;
	     wait++) {
		if (!berth_set_has(ranks, wait->rank) || wait->info.flags & is_inexact)
			continue;
		for_each_id(peer, wait->info.waiting_for) {
			if (!berth_set_has(ranks, peer))
				continue;
			berth_set_add(waiting, wait->rank);
			berth_set_add(awaited, peer);
		}
	}
	for_each_id(rank, ranks)
		if (!berth_set_has(waiting, rank) || !berth_set_has(awaited, rank))
			berth_set_remove(ranks, rank);
	berth_set_close(waiting);
	berth_set_close(awaited);
	return berth_set_count(ranks) < before;
}

static void tell_cycles(const struct verdict *verdict)
{
	struct berth_set *ranks = new_set();

	for (int i = 0; i < verdict->wait_count; i++)
		if (verdict->ranks[verdict->waits[i].rank].state == BERTH_RANK_WAITING)
			berth_set_add(ranks, verdict->waits[i].rank);
	while (keep_cycles(verdict, ranks))
		continue;
	if (berth_set_count(ranks)) {
		name_ranks(verdict, ranks);
		fprintf(verdict->out,
			" %s, which is a deadlock unless another thread or a timeout ends it\n",
			berth_set_count(ranks) == 1 ? "is waiting for itself"
						    : "are waiting for each other");
	}
	berth_set_close(ranks);
}

/* Names the ranks in @state that no sentence has described. */
static void tell_state(struct verdict *verdict, enum berth_rank_state state)
{
	struct berth_set *ranks = new_set();
	int count;

	for (int rank = 0; rank < verdict->rank_count; rank++)
		if (verdict->ranks[rank].state == state && !berth_set_has(verdict->described, rank))
			berth_set_add(ranks, rank);
	count = berth_set_count(ranks);
	if (count) {
		name_ranks(verdict, ranks);
		fprintf(verdict->out, " %s %s\n", count == 1 ? "is" : "are", state_name(state));
	}
	berth_set_close(ranks);
}

/* A stopped rank whose peers have all arrived is held up only by being stopped. */
static bool is_long_wait(const struct berth_rank_info *rank,
			 const struct berth_operation_info *operation)
{
	if (rank->state == BERTH_RANK_DEAD ||
	    (rank->state == BERTH_RANK_STOPPED && !berth_set_count(operation->waiting_for)))
		return false;
	return operation->flags & BERTH_OPERATION_IS_AWAITED &&
	       operation->duration_ns >= LONG_WAIT_NS;
}

static void collect(struct verdict *verdict)
{
	size_t waits = 0;

	for_each_rank(rank, verdict->job) {
		verdict->rank_count = rank.info.rank >= verdict->rank_count ? rank.info.rank + 1
									    : verdict->rank_count;
		for_each_current(current, verdict->job, rank.index)
			waits++;
	}
	verdict->ranks = or_exit(calloc(verdict->rank_count + 1, sizeof(*verdict->ranks)));
	verdict->waits = or_exit(calloc(waits + 1, sizeof(*verdict->waits)));
	for_each_rank(rank, verdict->job) {
		verdict->ranks[rank.info.rank] = rank.info;
		for_each_current(current, verdict->job, rank.index)
			if (is_long_wait(&rank.info, &current.info))
				verdict->waits[verdict->wait_count++] =
					(struct wait){ .rank = rank.info.rank,
						       .info = current.info };
	}
}

char *write_verdict(const struct job *job)
{
	struct verdict verdict = { .job = job, .described = new_set() };
	size_t length;
	char *text;

	verdict.out = or_exit(open_memstream(&text, &length));
	collect(&verdict);
	for (int i = 0; i < verdict.wait_count; i++)
		if (!verdict.waits[i].is_told)
			tell_wait(&verdict, &verdict.waits[i]);
	tell_cycles(&verdict);
	tell_state(&verdict, BERTH_RANK_DEAD);
	tell_state(&verdict, BERTH_RANK_UNREACHABLE);
	tell_state(&verdict, BERTH_RANK_STOPPED);
	if (!ftell(verdict.out))
		fprintf(verdict.out, "no rank has waited as long as %s\n",
			duration_words(LONG_WAIT_NS).text);
	berth_set_close(verdict.described);
	free(verdict.ranks);
	free(verdict.waits);
	return or_exit(fclose(verdict.out) ? NULL : text);
}
