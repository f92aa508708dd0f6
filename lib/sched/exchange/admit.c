// SPDX-License-Identifier: MIT
/*
 * The thread that admits newcomers.
 *
 * A generation is a communicator with a window on it. When a newcomer is waiting, the ranks'
 * threads grow a control communicator of their own. They then make the same collectives on the
 * result as the newcomer does in setting up its context. Rounds go on in the old window meanwhile.
 *
 * Then the threads and the newcomers confirm the generation. The sessions hold back new rounds,
 * and tell the others at which round they will start in the new window. A shrink follows, whose
 * members all ranks agree on. If those are all the ranks, each has its window and the sessions'
 * rounds, and the generation is confirmed. Otherwise all discard it, and go on in the old window.
 *
 * Each rank switches to a confirmed generation in its next call: see switch.c. No rank waits for
 * another to do that, so an idle session holds up nobody.
 */
#include <stdio.h>

#include "exchange.h"

/* A grow that is pending slows the rounds down, so the thread polls until there is a newcomer. */
#define POLL_NS WATCH_TICK_NS

static struct admission *admission_of(const struct berth_sched *sched)
{
	return &sched->exchange->admission;
}

static bool must_end(const struct berth_sched *sched)
{
	return load_acquire(&admission_of(sched)->stopping) || is_stopped(sched);
}

static bool can_repeat(int error)
{
	return error == -ETIMEDOUT || error == -EINTR || error == -EBUSY || error == -ENOMEM;
}

/* Any other error of a grow, such as a lack of fds, may pass. */
static bool is_final(int error)
{
	return error == -ECONNABORTED || error == -ENETUNREACH || error == -EPROTO ||
	       error == -ECANCELED;
}

static void pause_thread(const struct berth_sched *sched)
{
	berth_futex_wait(&admission_of(sched)->stopping, 0, POLL_NS);
}

static bool is_on_another_host(const struct berth_comm *comm, int rank)
{
	struct berth_peer_info own = { .size = sizeof(own) }, peer = own;

	return !berth_comm_peer(comm, berth_comm_rank(comm), &own) &&
	       !berth_comm_peer(comm, rank, &peer) && peer.host != own.host;
}

static void set_control(struct admission *admission, struct berth_comm *control)
{
	berth_comm_close(admission->control);
	admission->control = control;
	admission->grows = 0;
	admission->spans_hosts = false;
	for (int rank = 0; rank < berth_comm_ranks(control); rank++)
		admission->spans_hosts |= is_on_another_host(control, rank);
}

/* Closing the communicator closes the window too. */
static void discard(struct generation *generation)
{
	berth_comm_close(generation->comm);
	free(generation->params);
	*generation = (struct generation){ 0 };
}

/* Confirming a generation */

static void set_state(struct berth_sched *sched, uint32_t state)
{
	store_release(&sched->admission_state, state);
	berth_futex_wake(&sched->admission_state);
	berth_sched_notify(sched);
}

int berth_admission_claim_round(struct berth_sched *sched)
{
	struct admission *admission = admission_of(sched);
	int ret = 0;

	pthread_mutex_lock(&admission->lock);
	if (is_switching(sched))
		ret = -ERESTART;
	else
		admission->claimed_rounds = sched->exchange->sender.dispatched + 1;
	pthread_mutex_unlock(&admission->lock);
	return ret;
}

static void hold_back_rounds(struct berth_sched *sched, struct generation *generation)
{
	struct admission *admission = admission_of(sched);

	pthread_mutex_lock(&admission->lock);
	generation->params[generation->ranks].first_round = admission->claimed_rounds;
	set_state(sched, sched->admission_state | ADMISSION_CONFIRMING);
	pthread_mutex_unlock(&admission->lock);
}

/* A new session starts at the last round that any session in lockstep with it has reached. */
static void place_new_sessions(const struct berth_sched *sched, struct generation *generation)
{
	struct rank_params *first = generation->params, *end = first + generation->ranks;
	uint32_t group_size = 1;

	for (const struct rank_params *params = first; params < end; params++)
		group_size = max_size(group_size, params->group_size);
	for (struct rank_params *own = first; own < end; own++) {
		uint32_t group = berth_sessions_below(sched->modes, own->rank) / group_size;

		if (own->is_running || own->mode != BERTH_SCHED_ATTENTION)
			continue;
		for (const struct rank_params *other = first; other < end; other++)
			if (other->first_round > own->first_round &&
			    berth_sessions_below(sched->modes, other->rank) / group_size == group)
				own->first_round = other->first_round;
	}
}

/* Resumes after a timeout. On success, the control communicator has the generation's ranks. */
static int confirm(struct berth_sched *sched, struct generation *generation, int64_t deadline)
{
	struct admission *admission = admission_of(sched);
	struct berth_comm *survivors = NULL;
	int64_t slice_ns;
	int ret;

	if (!admission->has_gathered) {
		ret = berth_params_gather(sched, generation, berth_time_left(deadline));
		/* Others may have missed a loss, and be waiting for this rank in the shrink. */
		if (ret && !means_gone(ret))
			return ret;
		admission->has_gathered = true;
		admission->has_lost_rank = ret;
	}
	ret = repeat_in_slices(sched, deadline, &slice_ns,
			       berth_comm_shrink(generation->comm, NULL, 0, slice_ns, &survivors));
	if (ret)
		return ret;
	if (admission->has_lost_rank || berth_comm_ranks(survivors) != generation->ranks)
		ret = fail(-ECONNRESET, "a rank was lost while the exchange was being set up");
	ret = ret ?: berth_params_check(sched, generation);
	ret = ret ?: berth_params_check_modes(sched, generation);
	if (ret) {
		berth_comm_close(survivors);
		return ret;
	}
	place_new_sessions(sched, generation);
	set_control(admission, survivors);
	return 0;
}

/* An idle caller sees the newcomers in berth_sched_peer(), even before its next call. */
static void show_newcomers(struct berth_sched *sched, const struct generation *generation)
{
	for (int rank = 0; rank < generation->ranks; rank++) {
		const struct rank_params *params = &generation->params[rank];
		uint32_t sessions = berth_sessions_below(sched->modes, params->rank);
		uint32_t index =
			sched->mode == BERTH_SCHED_FFN ? sessions : params->rank - sessions;

		if (params->is_running || params->mode == sched->mode)
			continue;
		store_relaxed(&sched->control->peers[index].flags, 0);
	}
}

/* Hands a generation to the calls. It replaces any that they have not switched to yet. */
static void publish(struct berth_sched *sched, struct generation generation, int own_rank)
{
	struct admission *admission = admission_of(sched);
	struct generation unused;

	pthread_mutex_lock(&admission->lock);
	unused = admission->confirmed;
	admission->confirmed = generation;
	admission->claimed_rounds = generation.params[own_rank].first_round;
	show_newcomers(sched, &generation);
	set_state(sched, ADMISSION_CONFIRMED);
	pthread_mutex_unlock(&admission->lock);
	discard(&unused);
}

static int allocate_params(const struct berth_sched *sched, struct generation *generation)
{
	generation->ranks = berth_comm_ranks(generation->comm);
	generation->params = calloc(generation->ranks + 1, sizeof(*generation->params));
	if (!generation->params)
		return fail_no_memory();
	generation->params[generation->ranks] = admission_of(sched)->own;
	return 0;
}

/* Admitting */

/* These are the collectives of berth_sched_create(), _init() and berth_exchange_init(). */
static int set_up(struct berth_sched *sched, struct generation *next, struct rank_modes *modes)
{
	int ret = allocate_params(sched, next);

	if (ret)
		return ret;
	do
		ret = berth_sched_allocate_window(sched, next->comm, POLL_NS, &next->window);
	while (ret == -ETIMEDOUT && !must_end(sched));
	ret = ret ?: berth_params_gather(sched, next, BERTH_FOREVER);
	ret = ret ?: berth_params_check(sched, next);
	ret = ret ?: berth_params_share_modes(sched, next, modes, BERTH_FOREVER);
	ret = ret ?: berth_params_check_modes(sched, next);
	ret = ret ?: berth_params_gather(sched, next, BERTH_FOREVER);
	return ret ?: berth_exchange_check_params(next);
}

static void admit(struct berth_sched *sched, struct berth_comm *grown)
{
	struct admission *admission = admission_of(sched);
	struct generation next = { .comm = grown };
	/* A broadcast that is given up may write here until the communicator is closed. */
	struct rank_modes modes = *sched->modes;
	int ret = set_up(sched, &next, &modes);

	if (!ret) {
		hold_back_rounds(sched, &next);
		admission->has_gathered = false;
		ret = confirm(sched, &next, berth_deadline(BERTH_FOREVER));
	}
	if (!ret) {
		berth_log(BERTH_LOG_INFO, "the exchange has admitted newcomers, and has %d ranks",
			  next.ranks);
		publish(sched, next, berth_comm_rank(grown));
		return;
	}
	if (!must_end(sched))
		berth_log(BERTH_LOG_WARNING, "the exchange has not admitted a newcomer: %s",
			  berth_last_error());
	pthread_mutex_lock(&admission->lock);
	set_state(sched, sched->admission_state & ~ADMISSION_CONFIRMING);
	pthread_mutex_unlock(&admission->lock);
	discard(&next);
}

/*
 * Lists the dropped sessions, which may be stuck and must not hold up the grow. Before a switch
 * the peers may still describe ranks that have been replaced.
 */
static int list_dropped(struct berth_sched *sched, int *ranks)
{
	struct admission *admission = admission_of(sched);
	int count = 0;

	if (sched->mode != BERTH_SCHED_FFN || is_switching(sched))
		return 0;
	pthread_mutex_lock(&admission->lock);
	for (const struct peer *peer = sched->peers; peer < peers_end(sched); peer++)
		if (load_relaxed(&peer->dropped) && !peer->is_absent)
			ranks[count++] = peer->comm_rank;
	pthread_mutex_unlock(&admission->lock);
	return count;
}

/*
 * Only the ranks of one host may see a newcomer, so they ask the others to grow. A request has the
 * number of the grow, since it can arrive after that has ended.
 */
static void ask_other_hosts(const struct berth_sched *sched)
{
	const struct admission *admission = admission_of(sched);

	for (int rank = 0; rank < berth_comm_ranks(admission->control); rank++)
		if (is_on_another_host(admission->control, rank))
			berth_send(admission->control, rank, &admission->grows,
				   sizeof(admission->grows), NULL, 0);
}

static bool is_asked_to_grow(const struct admission *admission)
{
	bool is_asked = false;
	uint64_t number;

	if (!admission->spans_hosts)
		return false;
	/* Each rank that is gone fails one receive. A request behind that is found next time. */
	while (!berth_recv(admission->control, BERTH_ANY_PEER, &number, sizeof(number), NULL, NULL,
			   0))
		is_asked |= number == admission->grows;
	/* A grow that has left this rank out may have ended before its request was read. */
	for (int rank = 0; rank < berth_comm_ranks(admission->control); rank++)
		is_asked |= berth_comm_peer_error(admission->control, rank) == -ECONNABORTED;
	return is_asked;
}

/* The thread goes on after an error that may pass, or the next grow would drop this rank. */
static void warn_once(struct admission *admission, int error)
{
	if (error != admission->logged_error)
		berth_log(BERTH_LOG_WARNING, "the exchange cannot admit newcomers for now: %s",
			  berth_last_error());
	admission->logged_error = error;
}

/* Returns whether to grow. Another rank may have seen a newcomer that has given up since. */
static bool find_newcomers(const struct berth_sched *sched)
{
	struct admission *admission = admission_of(sched);
	int count = berth_comm_newcomers(admission->control, NULL);

	if (count < 0)
		warn_once(admission, count);
	if (count > 0)
		ask_other_hosts(sched);
	return is_asked_to_grow(admission) || count > 0 ||
	       berth_comm_grow_has_begun(admission->control);
}

/* The newcomer may be gone by the time that all ranks have called, which gives -EAGAIN. */
static int grow(struct berth_sched *sched)
{
	struct admission *admission = admission_of(sched);
	int dropped[MAX_SESSIONS], ret;
	struct berth_grow_opts opts = { .size = sizeof(opts), .leave_out = dropped };
	struct berth_comm *grown = NULL;

	for (;;) {
		opts.leave_out_count = list_dropped(sched, dropped);
		ret = berth_comm_grow(admission->control, &opts, POLL_NS, &grown);
		if (!ret || ret == -EAGAIN || is_final(ret) || must_end(sched))
			break;
		if (ret != -ETIMEDOUT) {
			warn_once(admission, ret);
			pause_thread(sched);
		}
		find_newcomers(sched);
	}
	admission->grows++;
	if (!ret)
		admit(sched, grown);
	return is_final(ret) ? ret : 0;
}

static void *run_thread(void *arg)
{
	struct berth_sched *sched = arg;
	struct admission *admission = admission_of(sched);
	struct generation unused = { 0 };
	int ret = 0;

	while (!ret && !must_end(sched)) {
		pause_thread(sched);
		ret = find_newcomers(sched) ? grow(sched) : 0;
		/* A session that was dropped learns of that from its calls. */
		if (ret && ret != -ECONNABORTED)
			berth_log(BERTH_LOG_WARNING, "the exchange admits no more newcomers: %s",
				  berth_last_error());
	}
	store_release(&admission->has_ended, true);
	berth_comm_close(admission->control);
	/* Peers that have switched already learn in this way that the context has stopped. */
	pthread_mutex_lock(&admission->lock);
	if (must_end(sched)) {
		unused = admission->confirmed;
		admission->confirmed = (struct generation){ 0 };
	}
	pthread_mutex_unlock(&admission->lock);
	discard(&unused);
	return NULL;
}

int berth_admission_start(struct berth_sched *sched, int64_t deadline)
{
	struct admission *admission = admission_of(sched);
	struct sender *sender = &sched->exchange->sender;
	struct generation first = current_generation(sched);
	int ret = is_stopped(sched) ? berth_sched_explain_stop(sched)
				    : confirm(sched, &first, deadline);

	if (can_repeat(ret) || ret == -ECANCELED)
		return ret;
	if (!ret) {
		ret = berth_comm_newcomers(admission->control, NULL);
		if (ret == -EINVAL)
			ret = fail(
				ret,
				"BERTH_SCHED_NEWCOMERS needs a job that was joined by name or by address");
	}
	if (ret >= 0) {
		berth_switch_restart_rounds(sched);
		sender->dispatched = sender->combined = sender->first_round;
		admission->claimed_rounds = sender->first_round;
		admission->own = first.params[first.ranks];
		admission->own.is_running = true;
		ret = berth_thread_start(&admission->thread, "berth-admit", run_thread, sched);
	}
	admission->has_thread = !ret;
	if (!ret)
		return 0;
	berth_comm_close(admission->control);
	return berth_sched_break(sched, ret);
}

/* A forked child has no such thread, and cannot tell what that was in the middle of. */
void berth_admission_stop(struct berth_sched *sched)
{
	struct admission *admission = sched->exchange ? admission_of(sched) : NULL;

	if (!admission || !admission->has_thread || !is_creator(sched))
		return;
	store_release(&admission->stopping, 1);
	berth_futex_wake(&admission->stopping);
	pthread_join(admission->thread, NULL);
	admission->has_thread = false;
	discard(&admission->confirmed);
}
