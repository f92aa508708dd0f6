// SPDX-License-Identifier: MIT
/* Joining a job that is running: wait for an invitation, join, and confirm that all have. */
#include "recovery.h"

static bool is_valid(const struct invitation *invitation)
{
	return invitation->ranks > 1 && invitation->ranks <= BERTH_RANKS_MAX &&
	       invitation->rank >= 0 && invitation->rank < invitation->ranks &&
	       invitation->original_rank >= 0 && invitation->original_rank < BERTH_RANKS_MAX &&
	       is_valid_address(&invitation->server);
}

int berth_arrival_accept(struct arrival *arrival, const struct invitation *invitation,
			 const struct join_watch *watch)
{
	bool is_unsure;
	int ret;

	if (invitation->rank == -1 && arrival->opts.rank == BERTH_FREE_RANK)
		return fail(-EEXIST, "job \"%s\" has %d ranks already, which is the most",
			    arrival->opts.job, BERTH_RANKS_MAX);
	if (invitation->rank == -1)
		return fail(
			-EEXIST,
			"rank %d of job \"%s\" is taken; give the number of a rank that is gone, a new number, or BERTH_FREE_RANK",
			arrival->opts.rank, arrival->opts.job);
	if (!is_valid(invitation))
		return fail(-EPROTO, "job \"%s\" sent an invalid invitation", arrival->opts.job);
	ret = berth_origin_join(arrival->origin, invitation, &arrival->listener, watch,
				&arrival->comm);
	if (!ret) {
		ret = berth_grow_confirm(arrival->comm, -1, invitation->original_rank, &is_unsure);
		if (ret)
			berth_comm_leave(arrival->comm);
	}
	return is_others_fault(ret) ? -EAGAIN : ret;
}

int berth_join_running(const struct berth_comm_opts *opts, int64_t timeout_ns,
		       struct berth_comm **comm)
{
	struct arrival arrival = { .opts = *opts,
				   .deadline = berth_deadline(timeout_ns),
				   .listener = NO_SOCK };
	int ret = berth_identify_newcomer(&arrival.opts, &arrival.identity);

	if (ret)
		return ret;
	arrival.origin = berth_origin_create(&arrival.opts, &arrival.identity);
	if (!arrival.origin)
		return -ENOMEM;
	do {
		ret = joins_by_name(arrival.origin) ? berth_waiting_shm_attempt(&arrival)
						    : berth_waiting_tcp_attempt(&arrival);
		if (ret == -EAGAIN)
			ret = berth_wait_explain(berth_pause(BERTH_MSEC, arrival.deadline),
						 "the ranks of job \"%s\" to grow",
						 arrival.opts.job)
				      ?: -EAGAIN;
	} while (ret == -EAGAIN);
	berth_origin_destroy(arrival.origin, false);
	if (!ret)
		*comm = arrival.comm;
	return ret;
}
