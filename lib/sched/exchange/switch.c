// SPDX-License-Identifier: MIT
/*
 * Switching to the generation that admit.c has confirmed.
 *
 * Nothing is carried over from the old window. An FFN rank switches between batches, and goes on
 * from each session's first round in the new window. A session has kept its rounds in flight, and
 * resends each when it is combined. So the rounds keep their numbers, and the sessions stay in
 * step.
 */
#include <stdio.h>

#include "exchange.h"

static bool can_admit(const struct berth_sched *sched)
{
	return !load_acquire(&sched->exchange->admission.has_ended);
}

/* Waits while the admission state is @state, unless that can no longer change. */
static int await_change(struct berth_sched *sched, uint32_t state, int64_t deadline)
{
	while (load_acquire(&sched->admission_state) == state && can_admit(sched)) {
		int64_t slice_ns;
		bool last = next_slice(deadline, &slice_ns);
		int ret = berth_futex_wait(&sched->admission_state, state, slice_ns);

		if (is_stopped(sched))
			return berth_sched_explain_stop(sched);
		if (ret == -EINTR || (ret && last))
			return ret;
	}
	return 0;
}

/* Returns the old generation's communicator, if the context must close it. */
static struct berth_comm *replace_generation(struct berth_sched *sched, struct generation next)
{
	struct berth_comm *old = sched->owns_comm ? sched->comm : NULL;

	/* A rank that is not in the new generation must not wait for this one in the old. */
	berth_peers_leave(sched);
	berth_window_set_owner(sched->window, NULL, NULL);
	berth_window_close(sched->window);
	free(sched->rank_params);

	berth_sched_set_comm(sched, next.comm);
	store_relaxed(&sched->window, next.window);
	sched->owns_comm = true;
	sched->rank_params = next.params;
	sched->rank = berth_comm_rank(next.comm);
	sched->ranks = next.ranks;
	return old;
}

static void forget_delivery(struct delivery *delivery)
{
	*delivery = (struct delivery){ .moves = delivery->moves };
}

void berth_switch_restart_rounds(struct berth_sched *sched)
{
	struct exchange *exchange = sched->exchange;

	berth_peers_connect(sched);
	berth_positions_count(sched);
	forget_delivery(&exchange->delivery);
	forget_delivery(&exchange->failover.delivery);
	exchange->failover.resent = false;
	exchange->sender.first_round = sched->rank_params[sched->rank].first_round;
	if (sched->mode == BERTH_SCHED_ATTENTION)
		return;
	for (struct peer *peer = sched->peers; peer < peers_end(sched); peer++) {
		if (peer->is_absent)
			continue;
		peer->rounds = peer->first_round;
		store_relaxed(&peer->record->rounds, peer->rounds);
	}
}

/* It does nothing if the thread has meanwhile begun to confirm a later generation. */
static int switch_now(struct berth_sched *sched)
{
	struct admission *admission = &sched->exchange->admission;
	struct berth_comm *old = NULL;
	int ret = 0;

	pthread_mutex_lock(&admission->lock);
	if (sched->admission_state == ADMISSION_CONFIRMED && !is_stopped(sched)) {
		old = replace_generation(sched, admission->confirmed);
		admission->confirmed = (struct generation){ 0 };
		ret = berth_sched_use_window(sched);
		sched->info = sched->on_device ? sched->info : sched->data;
		berth_context_move(sched);
		berth_switch_restart_rounds(sched);
		store_release(&sched->admission_state, 0);
	}
	pthread_mutex_unlock(&admission->lock);
	berth_comm_close(old);
	return ret ? berth_sched_break(sched, ret) : 0;
}

/* Work on streams may still use the old window, or be copying the tokens of a kept round. */
static int await_streams(struct berth_sched *sched, int64_t deadline)
{
	int ret = berth_comm_synchronize(sched->comm, berth_time_left(deadline));

	/* What did not reach a peer is resent. */
	return ret && !means_gone(ret) ? ret : berth_gpu_rows_await(sched, UINT64_MAX, deadline);
}

static int switch_if_due(struct berth_sched *sched, int64_t deadline)
{
	uint32_t state;
	int ret = 0;

	while (!ret && (state = load_acquire(&sched->admission_state))) {
		if (is_stopped(sched))
			ret = berth_sched_explain_stop(sched);
		else if (state & ADMISSION_CONFIRMING)
			ret = berth_wait_explain(await_change(sched, state, deadline),
						 "the other ranks to admit a newcomer");
		else
			ret = await_streams(sched, deadline) ?: switch_now(sched);
	}
	return ret;
}

/* The last error message says what is lacking. */
static int await_newcomer(struct berth_sched *sched, int64_t deadline)
{
	char lacking[768];

	snprintf(lacking, sizeof(lacking), "%s", berth_last_error());
	return berth_wait_explain(await_change(sched, 0, deadline), "a newcomer: %s", lacking);
}

int berth_switch_and_attempt(struct berth_sched *sched, const struct operation *operation,
			     attempt_fn attempt, void *arg)
{
	struct admission *admission = &sched->exchange->admission;
	struct operation remaining = *operation;

	for (;;) {
		int ret = switch_if_due(sched, operation->deadline);

		if (ret)
			return ret;
		sched->lacks_ranks = false;
		remaining.timeout_ns = berth_time_left(operation->deadline);
		ret = attempt(arg, &remaining);
		if (ret == -ERESTART || (sched->lacks_ranks && is_switching(sched)))
			continue;
		if (!sched->lacks_ranks || !admission->has_reported || !can_admit(sched)) {
			if (!ret || sched->lacks_ranks)
				admission->has_reported = sched->lacks_ranks;
			return ret;
		}
		ret = await_newcomer(sched, operation->deadline);
		if (ret)
			return ret;
	}
}
