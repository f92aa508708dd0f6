// SPDX-License-Identifier: MIT
/* The parameters that the ranks of a context tell each other: exchanging and checking them. */
#include "internal.h"

bool berth_params_must_repeat(const struct berth_sched *sched, bool was_last, int *ret)
{
	if (*ret != -ETIMEDOUT)
		return false;
	if (load_relaxed(&sched->closing) ||
	    (load_acquire(&sched->control->initialised) && is_stopped(sched))) {
		*ret = fail(-ECANCELED, "the context has been stopped");
		return false;
	}
	return !was_last;
}

int berth_params_gather(const struct berth_sched *sched, const struct generation *generation,
			int64_t timeout_ns)
{
	int64_t slice_ns;

	return repeat_in_slices(
		sched, berth_deadline(timeout_ns), &slice_ns,
		berth_allgather(generation->comm, &generation->params[generation->ranks],
				generation->params, sizeof(struct rank_params), NULL, slice_ns));
}

int berth_params_share_modes(const struct berth_sched *sched, const struct generation *generation,
			     struct rank_modes *modes, int64_t timeout_ns)
{
	int64_t slice_ns;

	return repeat_in_slices(sched, berth_deadline(timeout_ns), &slice_ns,
				berth_broadcast(generation->comm, modes, sizeof(*modes),
						berth_params_find_running(generation), NULL,
						slice_ns));
}

int berth_params_check(const struct berth_sched *sched, const struct generation *generation)
{
	for (int rank = 0; rank < generation->ranks; rank++) {
		const struct rank_params *params = &generation->params[rank];
		const char *differs = berth_shapes_differ(&params->shape, &sched->layout.shape);

		if (params->stamp.magic != SCHED_MAGIC || params->stamp.version != SCHED_VERSION ||
		    params->stamp.features || params->mode > BERTH_SCHED_ATTENTION)
			return fail(
				-EPROTONOSUPPORT,
				"rank %d has another version of schedule contexts; use compatible builds of berth",
				rank);
		if (differs)
			return fail(-EINVAL, "rank %u's shape differs from ours in %s",
				    params->rank, differs);
		if (params->admits_newcomers != sched->admits_newcomers)
			return fail(-EINVAL,
				    "rank %u's context differs from ours in BERTH_SCHED_NEWCOMERS",
				    params->rank);
	}
	return 0;
}

int berth_params_find_running(const struct generation *generation)
{
	for (int rank = 0; rank < generation->ranks; rank++)
		if (generation->params[rank].is_running)
			return rank;
	return -1;
}

uint32_t berth_sessions_below(const struct rank_modes *modes, uint32_t rank)
{
	uint32_t sessions = 0;

	for (uint32_t below = 0; below < rank; below++)
		sessions += modes->of[below] == BERTH_SCHED_ATTENTION;
	return sessions;
}

int berth_params_list_modes(struct berth_sched *sched)
{
	uint32_t wanted = sched->layout.shape.sessions, sessions = 0;
	struct rank_modes *modes = sched->modes;

	for (modes->count = 0; modes->count < (uint32_t)sched->ranks; modes->count++) {
		const struct rank_params *params = &sched->rank_params[modes->count];

		if (params->rank != modes->count)
			return fail(
				-EINVAL,
				"BERTH_SCHED_NEWCOMERS needs ranks that have their original numbers, but rank %u was rank %u",
				modes->count, params->rank);
		modes->of[modes->count] = params->mode;
		sessions += params->mode == BERTH_SCHED_ATTENTION;
	}
	if (sessions > wanted || (sessions < wanted && !sched->admits_newcomers))
		return fail(-EINVAL, "sessions is %u, but %u ranks are in attention mode", wanted,
			    sessions);
	if (sessions == modes->count)
		return fail(-EINVAL, "no rank's mode is FFN");
	if (modes->count + wanted - sessions > BERTH_RANKS_MAX)
		return fail(-EINVAL, "with its spare sessions, the job would have over %d ranks",
			    BERTH_RANKS_MAX);
	while (sessions++ < wanted)
		modes->of[modes->count++] = BERTH_SCHED_ATTENTION;
	return 0;
}

/* A newcomer's table has come from another rank. */
static bool is_valid(const struct berth_sched *sched, const struct rank_modes *modes)
{
	if (modes->count > BERTH_RANKS_MAX || modes->count <= sched->layout.shape.sessions)
		return false;
	for (uint32_t rank = 0; rank < modes->count; rank++)
		if (modes->of[rank] > BERTH_SCHED_ATTENTION)
			return false;
	return berth_sessions_below(modes, modes->count) == sched->layout.shape.sessions;
}

/* Direct writes are not checked against the part's size again. */
static int check_part(const struct berth_sched *sched, const struct generation *generation,
		      int rank)
{
	uint32_t mode = generation->params[rank].mode;
	size_t needed = sched->admits_newcomers && mode == BERTH_SCHED_FFN
				? weight_lists_end(&sched->layout)
				: sched->layout.sides[mode].window_bytes;
	size_t bytes = 0;
	int ret = berth_window_part(generation->window, rank, NULL, &bytes);

	if (!ret && bytes < needed)
		return fail(-EPROTO, "rank %u's window is too small for its shape",
			    generation->params[rank].rank);
	return ret;
}

int berth_params_check_modes(const struct berth_sched *sched, const struct generation *generation)
{
	const struct rank_modes *modes = sched->modes;
	int ret = is_valid(sched, modes) ? 0 : fail(-EPROTO, "the table of modes is damaged");

	for (int rank = 0; !ret && rank < generation->ranks; rank++) {
		const struct rank_params *params = &generation->params[rank];

		if (params->rank >= modes->count)
			return fail(
				-EINVAL,
				"a newcomer is rank %u, but the exchange has only ranks 0 to %u",
				params->rank, modes->count - 1);
		if (params->mode != modes->of[params->rank])
			return fail(-EINVAL, "a newcomer is rank %u, whose mode must be %s",
				    params->rank,
				    params->mode == BERTH_SCHED_FFN ? "attention" : "FFN");
		ret = check_part(sched, generation, rank);
	}
	return ret;
}
