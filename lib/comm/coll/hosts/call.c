// SPDX-License-Identifier: MIT
/* Running a collective across hosts: its agreement, and then the steps of its schedule. */
#include "hosts.h"

/* It stands in collective->algorithm while a call is in progress. */
static const struct algorithm in_progress;

int berth_hosts_create(struct berth_comm *comm)
{
	bool is_leader = !comm->collective->place;
	size_t per_rank = INLINE_BYTES + sizeof(uint32_t);
	struct across_hosts *across = calloc(1, sizeof(*across) + comm->ranks * per_rank);
	struct agreement *agreement;

	if (!across)
		return fail_no_memory();
	comm->collective->across = across;
	across->reports = (char *)(across + 1);
	across->fence_flags = (uint32_t *)(across->reports + comm->ranks * INLINE_BYTES);
	across->unfenced_rank = -1;
	across->radix = radix_for(comm->hosts.count);
	across->fewest = comm->hosts.most;
	for (int host = 0; host < comm->hosts.count; host++)
		across->fewest = (int)min_size(across->fewest, host_size(&comm->hosts, host));
	if (!is_leader)
		return 0;

	/* A rank that refuses a call for lack of memory needs these too. */
	agreement = &across->agreement;
	agreement->own = malloc(sizeof(*agreement->own));
	agreement->incoming = malloc(sizeof(*agreement->incoming));
	agreement->spare = malloc(sizeof(*agreement->spare));
	return agreement->own && agreement->incoming && agreement->spare ? 0 : fail_no_memory();
}

void berth_hosts_destroy(struct berth_comm *comm)
{
	struct across_hosts *across = across_of(comm);

	berth_step_cancel(comm);
	free(across->agreement.own);
	free(across->agreement.incoming);
	free(across->agreement.spare);
	free(across->scratch);
	free(across);
}

/* Whether the rank's earlier puts have landed. */
static int poll_fence(struct berth_comm *comm)
{
	struct collective *collective = comm->collective;
	struct across_hosts *across = collective->across;

	/* A call that waited here and gave up may have been followed by more puts. */
	if (comm->unfenced_puts && (across->unfenced_rank < 0 || collective->fence_is_stale)) {
		for (int rank = 0; rank < comm->ranks; rank++)
			across->fence_flags[rank] = FLUSH_START | FLUSH_ONLY_PUTS;
		comm->unfenced_puts = false;
	}
	collective->fence_is_stale = false;
	across->unfenced_rank = -1;
	for (int rank = 0; rank < comm->ranks; rank++) {
		struct link *link = link_to(comm, rank);

		if (across->fence_flags[rank] &&
		    link->transport->flush(link, &across->fence_flags[rank]) > 0)
			across->unfenced_rank = rank;
		else
			across->fence_flags[rank] = 0;
	}
	return across->unfenced_rank < 0 ? 0 : POLL_AGAIN;
}

/* A peer that has ended this call may put to what this rank was reading, or has yet to read. */
static void order_with_puts(struct berth_comm *comm)
{
	if (!LIST_EMPTY(&comm->windows))
		comm->worker->job.network->fence(&comm->worker->job);
}

static int reserve_scratch(struct across_hosts *across, size_t bytes)
{
	int ret;

	if (bytes <= across->scratch_bytes)
		return 0;
	free(across->scratch);
	across->scratch = NULL;
	across->scratch_bytes = 0;
	ret = bytes > MIB ? berth_memory_check_room(bytes) : 0;
	if (ret)
		return ret;
	across->scratch = aligned_alloc(CACHE_LINE, align_up(bytes, CACHE_LINE));
	if (!across->scratch)
		return fail(-ENOMEM, "out of memory for %zu bytes that a collective needs", bytes);
	across->scratch_bytes = bytes;
	return 0;
}

static int allocate(struct berth_comm *comm)
{
	struct collective *collective = comm->collective;
	const struct schedule *schedule = collective->across->schedule;
	int ret = 0;

	if (!collective->has_staging && has_neighbours(comm) &&
	    collective->call->kind != CALL_BARRIER) {
		ret = berth_stage_allocate(comm);
		collective->has_staging = !ret;
	}
	return ret || !schedule ? ret
				: reserve_scratch(collective->across, schedule->plan(comm, NULL));
}

static void begin_refusal(struct berth_comm *comm, int error)
{
	struct claim claim = { error == -ENOMEM, CALL_REFUSED, comm->rank };

	comm->collective->is_refusing = true;
	berth_agreement_begin(comm, claim, NULL);
}

/* The call whose data travels with the agreement, or NULL. */
static const struct call *payload_call(const struct berth_comm *comm)
{
	const struct across_hosts *across = across_of(comm);
	const struct call *call = comm->collective->call;

	if (across->series)
		return &across->inner;
	return call->kind == CALL_ALLTOALL || (!across->schedule && call->kind != CALL_BARRIER)
		       ? call
		       : NULL;
}

static void begin_agreement(struct berth_comm *comm)
{
	const struct call *call = comm->collective->call;

	if (across_of(comm)->series)
		across_of(comm)->series->fill(comm);
	berth_agreement_begin(comm, (struct claim){ call->count, signature_of(call), comm->rank },
			      payload_call(comm));
}

/* Unless the series says otherwise, each of its agreements gathers the reports of all ranks. */
static void begin_series(struct berth_comm *comm, const struct algorithm *series)
{
	struct collective *collective = comm->collective;
	struct across_hosts *across = collective->across;

	across->series = series;
	across->inner = (struct call){ .kind = CALL_ALLGATHER,
				       .longest = INLINE_BYTES,
				       .send = across->reports + comm->rank * INLINE_BYTES,
				       .recv = across->reports,
				       .send_bytes = INLINE_BYTES,
				       .recv_bytes = comm->ranks * INLINE_BYTES };
	collective->steps = series->steps(comm);
	begin_agreement(comm);
}

static int start(struct berth_comm *comm, const struct call *call)
{
	struct collective *collective = comm->collective;
	struct across_hosts *across = collective->across;
	int ret = berth_round_check_usable(comm);

	if (ret) {
		berth_hosts_announce_loss(comm);
		return ret;
	}
	if (unlikely(comm->unfenced_puts || across->unfenced_rank >= 0) && poll_fence(comm))
		return POLL_AGAIN;
	across->schedule = berth_choose_schedule(comm, call);
	ret = allocate(comm);
	if (ret) {
		begin_refusal(comm, ret);
		return surely_negative(ret);
	}
	collective->algorithm = &in_progress;
	collective->signature = signature_of(call);
	collective->step = 0;
	across->series = NULL;
	across->heard_of_change = across->was_withdrawn = false;
	order_with_puts(comm);
	if (call->kind == CALL_WINDOW)
		begin_series(comm, &berth_window_creation);
	else
		begin_agreement(comm);
	return 0;
}

/* Acts on the verdict. It gives POLL_PROGRESSED if the call goes on, and otherwise its result. */
static int end_agreement(struct berth_comm *comm)
{
	struct collective *collective = comm->collective;
	struct across_hosts *across = collective->across;
	const struct summary *verdict = &across->agreement.verdict;
	const struct call *call = payload_call(comm);
	int ret = berth_hosts_check_verdict(comm);

	if (!ret && verdict->balance && !across->series &&
	    collective->call->kind == CALL_ALLTOALL) {
		begin_series(comm, &berth_hosts_audit);
		return POLL_PROGRESSED;
	}
	if (!ret && call)
		ret = berth_payload_deliver(comm, call);
	if (!ret && across->series)
		ret = across->series->drain(comm);
	if (ret)
		return ret;
	if (across->series) {
		if (++collective->step == collective->steps)
			return 0;
		begin_agreement(comm);
		return POLL_PROGRESSED;
	}
	if (!across->schedule || (call && !(verdict->flags & SUMMARY_HAS_LONG_PARTS)))
		return 0;
	across->schedule->plan(comm, across->scratch);
	across->step = across->action = 0;
	collective->in_steps = true;
	return POLL_PROGRESSED;
}

static int list_messages(struct berth_comm *comm)
{
	across_of(comm)->schedule->list(comm);
	return 0;
}

/* It returns after each step, so that the caller can check its deadline. */
static int run_step(struct berth_comm *comm)
{
	struct across_hosts *across = across_of(comm);
	const struct schedule *schedule = across->schedule;
	int (*const actions[])(struct berth_comm * comm) = {
		schedule->before[0], schedule->before[1], list_messages,      berth_step_poll,
		schedule->after[0],  schedule->after[1],  schedule->after[2],
	};

	for (bool moved = false; across->action < ARRAY_SIZE(actions); across->action++) {
		int ret = actions[across->action] ? actions[across->action](comm) : 0;

		if (ret)
			return ret > 0 && moved ? POLL_PROGRESSED : ret;
		moved = true;
	}
	across->action = 0;
	return ++across->step < across->steps ? POLL_PROGRESSED : 0;
}

/* After this, no collective can follow on the communicator. */
static __cold int abandon(struct berth_comm *comm, int error)
{
	berth_step_cancel(comm);
	across_of(comm)->agreement.phase = AGREEMENT_ENDED;
	comm->collective->in_steps = false;
	comm->collective->broken = error;
	berth_hosts_announce_loss(comm);
	return error;
}

/* Turns a poll result into a failure if it stands still because a rank is gone. */
static int check_progress(struct berth_comm *comm, int ret)
{
	struct across_hosts *across = across_of(comm);

	if (ret <= 0 || ret == POLL_PROGRESSED)
		across->fail_at = across->excluded_fail_at = across->cut_fail_at = 0;
	else if (unlikely(comm->gone) && !berth_hosts_may_yet_end(comm))
		ret = surely_negative(berth_round_explain_gone(comm));
	else if (unlikely(comm->cut.is_known))
		ret = berth_hosts_check_cut(comm) ?: ret;
	else if (unlikely(comm->exclusion.value))
		ret = berth_hosts_check_exclusion(comm) ?: ret;
	return unlikely(ret < 0) ? abandon(comm, ret) : ret;
}

static int end_call(struct berth_comm *comm, int ret)
{
	struct collective *collective = comm->collective;

	collective->across->calls++;
	collective->in_steps = false;
	order_with_puts(comm);
	if (ret || !data_is_invalid(comm))
		return ret;
	return berth_call_explain_change(
		comm, changed_rank(comm) == UNKNOWN_RANK ? -1 : changed_rank(comm));
}

static int advance(struct berth_comm *comm)
{
	int ret;

	if (unlikely(comm->collective->broken))
		return berth_round_check_usable(comm);
	if (comm->collective->in_steps) {
		ret = check_progress(comm, run_step(comm));
		return ret ?: end_call(comm, 0);
	}
	ret = check_progress(comm, berth_agreement_poll(comm));
	if (ret)
		return ret;
	ret = end_agreement(comm);
	return ret > 0 ? ret : end_call(comm, ret);
}

int berth_hosts_advance(struct berth_comm *comm, const struct call *call)
{
	struct collective *collective = comm->collective;
	int ret;

	collective->call = call;
	ret = collective->algorithm ? 0 : start(comm, call);
	ret = ret ?: advance(comm);
	if (ret <= 0)
		collective->algorithm = NULL;
	return ret;
}

int berth_hosts_refuse(struct berth_comm *comm)
{
	struct collective *collective = comm->collective;
	int ret;

	if (collective->broken || (comm->gone && !collective->is_refusing)) {
		berth_hosts_announce_loss(comm);
		return 0;
	}
	if (!collective->is_refusing)
		begin_refusal(comm, -EINVAL);
	do
		ret = check_progress(comm, berth_agreement_poll(comm));
	while (ret > 0 && ret != POLL_AGAIN);
	collective->across->calls += !ret;
	collective->is_refusing = ret > 0;
	return ret;
}

void berth_hosts_suspend(struct berth_comm *comm)
{
	if (comm->collective->in_steps && berth_step_withdraw(comm))
		abandon(comm, -ENOMEM);
}

bool berth_hosts_has_background_work(const struct berth_comm *comm)
{
	return across_of(comm)->agreement.phase != AGREEMENT_ENDED && comm->collective->algorithm &&
	       !comm->collective->broken;
}

bool berth_hosts_work_in_background(struct berth_comm *comm)
{
	int ret = check_progress(comm, berth_agreement_poll(comm));

	if (ret <= 0)
		bell_ring(&endpoint_of(comm)->doorbell->fd, EVENT_LOCAL);
	return ret != POLL_AGAIN;
}

bool berth_hosts_is_ready(struct berth_comm *comm)
{
	const struct collective *collective = comm->collective;

	if (comm->gone || comm->cut.is_known || comm->exclusion.value || collective->broken)
		return true;
	if (collective->across->agreement.phase != AGREEMENT_ENDED)
		return false;
	if (!collective->in_steps)
		return collective->across->unfenced_rank < 0;
	return collective->phase == PHASE_POSTED ? berth_round_is_complete(comm)
						 : berth_step_is_ready(comm);
}
