// SPDX-License-Identifier: MIT
/*
 * A round in which the job outlives its losses. Its ranks shrink or grow, take some steps, and do
 * that again, until the supervisor has killed and replaced all that it is going to.
 *
 * The steps are taken on a copy of the communicator. Closing that after a loss ends the waits of
 * the ranks that did not need the lost one.
 */
#include "soak.h"

#define STEPS_AT_A_TIME 2

/* What a round's ranks compare before their steps. Each takes the greatest. */
struct progress {
	int64_t epoch, must_go_on;
};

/* Returns whether this rank is out of the job, which only naming can cause. */
static bool is_out(int ret)
{
	if (!control->naming || (ret != -ECONNABORTED && ret != -ENETUNREACH))
		expect_result(ret, 0);
	return ret;
}

static void check_ranks(const struct berth_comm *old, const struct berth_comm *new)
{
	expect_number("previous rank", berth_comm_previous_rank(new, berth_comm_rank(new)),
		      berth_comm_rank(old));
	for (int rank = 0; rank < berth_comm_ranks(new); rank++) {
		int previous = berth_comm_previous_rank(new, rank);
		int original = berth_comm_original_rank(new, rank);

		if (previous != -ENOENT)
			expect_number("original rank", original,
				      berth_comm_original_rank(old, previous));
		if (rank && original <= berth_comm_original_rank(new, rank - 1))
			die("wrong order of ranks after a shrink or a grow");
	}
}

static int shrink(struct berth_comm *comm, const int *leave_out, struct berth_comm **survivors)
{
	int ret = CALL(berth_comm_shrink(comm, leave_out, !!leave_out, timeout, survivors));

	if (!ret)
		check_ranks(comm, *survivors);
	self->shrinks += !ret;
	return ret;
}

static int grow(struct berth_comm *comm, const int *leave_out, struct berth_comm **grown)
{
	const struct berth_grow_opts opts = {
		.size = sizeof(opts),
		.leave_out = leave_out,
		.leave_out_count = !!leave_out,
		.wait_ns = control->newcomers ? 20 * BERTH_MSEC : 0,
	};
	int ret = CALL(berth_comm_grow(comm, &opts, timeout, grown));

	if (!ret)
		check_ranks(comm, *grown);
	self->grows += !ret;
	return ret;
}

/* Each rank chooses for itself. If they differ, those that grow give way. */
static int recover(struct job *job)
{
	int other = below(&own_random, berth_comm_ranks(job->comm)), ret = -EAGAIN;
	const int *leave_out = NULL;
	struct berth_comm *next;

	if (control->naming && other != berth_comm_rank(job->comm) && !below(&own_random, 16))
		leave_out = &other;
	if (below(&own_random, 8))
		ret = grow(job->comm, leave_out, &next);
	if (ret == -EAGAIN)
		ret = shrink(job->comm, leave_out, &next);
	if (ret)
		return ret;
	self->call = "closing the communicator that was replaced";
	berth_comm_close(job->comm);
	job->comm = next;
	return 0;
}

static void describe(const struct round *round, struct job *copy)
{
	unsigned int hosts = 0;

	copy->rank = berth_comm_rank(copy->comm);
	copy->ranks = berth_comm_ranks(copy->comm);
	for (int rank = 0; rank < copy->ranks; rank++) {
		copy->host_of[rank] = berth_comm_original_rank(copy->comm, rank) % round->hosts;
		hosts |= 1U << copy->host_of[rank];
	}
	copy->hosts = __builtin_popcount(hosts);
}

/* A rank that is killed never sees that the kills are over, so the last comparison has no loss. */
static int work_on_copy(const struct round *round, struct job *job, struct progress *progress)
{
	static step_fn *const kinds[] = { step_stream,	  step_shift,  step_fan_in, step_tags,
					  step_move,	  step_reduce, step_window, step_groups,
					  step_in_flight, step_threads };
	struct progress own = { progress->epoch + 1,
				!control->kills_are_over || control->newcomers };
	struct progress all;
	int ret = 0;

	describe(round, job);
	TRY(berth_allreduce(job->comm, &own, &all, 2, BERTH_I64, BERTH_MAX, NULL, timeout));
	*progress = all;
	for (int i = 0; !ret && i < STEPS_AT_A_TIME; i++) {
		uint64_t seed = mix(mix(round->seed, all.epoch), i);

		self->step++;
		ret = take_step(job, kinds[seed % COUNT_OF(kinds)], seed);
	}
	return ret;
}

void play_with_recovery(const struct round *round, struct job *job)
{
	struct progress progress = { .must_go_on = 1 };

	do {
		struct job copy = { .mortal = true, .buffer_bytes = BUFFER_BYTES };

		if (is_out(shrink(job->comm, NULL, &copy.comm)))
			break;
		self->losses += work_on_copy(round, &copy, &progress) != 0;
		self->call = "closing a copy";
		berth_comm_close(copy.comm);
	} while (progress.must_go_on && !is_out(recover(job)));
}

static bool wait_was_cut(int ret)
{
	return ret == -ETIMEDOUT || ret == -EINTR;
}

static bool job_is_running(void)
{
	for (int i = 0; i < WORKERS; i++)
		if (control->workers[i].is_in_job)
			return true;
	return false;
}

/* The job may have failed to form, or have lost all its ranks. */
int join_as_newcomer(struct job *job, const struct berth_comm_opts *opts)
{
	int ret;

	self->call = "berth_comm_join_running";
	do
		ret = berth_comm_join_running(opts, 300 * BERTH_MSEC, &job->comm);
	while (wait_was_cut(ret) && job_is_running());
	if (!wait_was_cut(ret))
		expect_result(ret, 0);
	if (!ret)
		expect_number("original rank of a newcomer",
			      berth_comm_original_rank(job->comm, berth_comm_rank(job->comm)),
			      job->rank);
	self->is_in_job = !ret;
	control->newcomers--;
	return ret;
}
