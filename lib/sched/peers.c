// SPDX-License-Identifier: MIT
/*
 * The ranks of the other side: finding them, reading their signals, and noticing when they leave.
 */
#include <stdio.h>

#include "internal.h"

/* The values of the signal that says a rank has left. */
enum leave_notice {
	LEAVE_NOTICE_STOPPED = 1,
	LEAVE_NOTICE_DROPPED = 2,
};

static void note_gone(struct peer *peer, int error)
{
	peer->error = error;
	fetch_or(&peer->record->flags, BERTH_SCHED_PEER_IS_GONE);
}

static void note_dropped(struct peer *peer)
{
	store_relaxed(&peer->dropped, true);
	fetch_or(&peer->record->flags, BERTH_SCHED_PEER_IS_DROPPED);
}

static void send_leave_notice(struct berth_sched *sched, struct peer *peer)
{
	char error_text[1024];

	peer_set_awaited(peer, false);
	if (peer->told || !sched->comm)
		return;
	peer->told = true;
	/* If the peer is gone, that must not replace the message that says why this rank leaves. */
	snprintf(error_text, sizeof(error_text), "%s", berth_last_error());
	berth_window_send_notice(sched->window, peer->comm_rank, left_signal(sched, sched->rank),
				 peer->dropped ? LEAVE_NOTICE_DROPPED : LEAVE_NOTICE_STOPPED);
	berth_error_set("%s", error_text);
}

static void connect_peer(struct berth_sched *sched, struct peer *peer, int comm_rank)
{
	const struct rank_params *params = &sched->rank_params[comm_rank];
	int session_rank = sched->mode == BERTH_SCHED_FFN ? comm_rank : sched->rank;
	size_t bytes = 0;

	if (peer->incarnation != params->incarnation) {
		peer->incarnation = params->incarnation;
		peer->failed_a_call = false;
		store_relaxed(&peer->dropped, false);
	}
	store_relaxed(&peer->record->flags, peer->dropped ? BERTH_SCHED_PEER_IS_DROPPED : 0);
	peer->comm_rank = comm_rank;
	peer->error = 0;
	peer->first_round = sched->rank_params[session_rank].first_round;
	peer->local_experts = min_size(params->local_experts, FIRST_MASKED_ID);
	if (!sched->on_device && !params->on_device)
		berth_window_part(sched->window, comm_rank, (void **)&peer->direct, NULL);
	/* Reserved space in the window would not outlast a switch to another. */
	if (peer->direct && !sched->admits_newcomers)
		berth_window_part(sched->window, session_rank, NULL, &bytes);
	peer->has_token_space =
		bytes >= token_space_at(&sched->layout, sched->layout.shape.micro_batches);
}

/* A session that this rank has never met is dropped already, and fails no call. */
static void note_absent(struct berth_sched *sched, struct peer *peer)
{
	peer->comm_rank = sched->rank;
	note_gone(peer, means_gone(peer->error) ? peer->error : -EPIPE);
	if (sched->mode == BERTH_SCHED_FFN && !peer->incarnation)
		note_dropped(peer);
}

/* Both the peers and the communicator's ranks are in ascending order. */
void berth_peers_connect(struct berth_sched *sched)
{
	int comm_rank = 0;

	sched->lost_peers = 0;
	for (struct peer *peer = sched->peers; peer < peers_end(sched); peer++) {
		while (comm_rank < sched->ranks - 1 &&
		       (int)sched->rank_params[comm_rank].rank < peer->rank)
			comm_rank++;
		peer->is_absent = (int)sched->rank_params[comm_rank].rank != peer->rank;
		peer->told = peer->is_absent;
		peer->lost = peer->is_absent && sched->mode == BERTH_SCHED_ATTENTION;
		sched->lost_peers += peer->lost;
		peer->direct = NULL;
		peer->prefetch_bytes = peer->resend_number = peer->has_rows = 0;
		if (peer->is_absent)
			note_absent(sched, peer);
		else
			connect_peer(sched, peer, comm_rank);
		if (peer->dropped)
			send_leave_notice(sched, peer);
	}
}

static void add_peer(struct berth_sched *sched, int rank)
{
	struct peer *peer = &sched->peers[sched->peer_count];

	peer->record = &sched->control->peers[sched->peer_count++];
	peer->rank = peer->record->rank = rank;
	peer->round_info.tokens = sched->layout.shape.batch;
	sched->control->peer_count = sched->peer_count;
}

void berth_peers_find(struct berth_sched *sched)
{
	if (!sched->comm) {
		while (sched->mode == BERTH_SCHED_FFN &&
		       sched->peer_count < sched->layout.shape.sessions)
			add_peer(sched, -1);
		return;
	}
	for (uint32_t rank = 0; rank < sched->modes->count; rank++)
		if (sched->modes->of[rank] != sched->mode)
			add_peer(sched, (int)rank);
	sched->session = berth_sessions_below(sched->modes, sched->rank_params[sched->ranks].rank);
	berth_peers_connect(sched);
}

static uint64_t read_signal(const struct berth_sched *sched, uint32_t index)
{
	return load_acquire((const uint64_t *)(sched->signals + (size_t)index * CACHE_LINE));
}

static bool is_in_range(const struct berth_sched *sched, const struct peer *peer,
			union round_info round_info)
{
	return (uint32_t)round_info.first + round_info.tokens <= sched->layout.shape.batch &&
	       (!round_info.in_place || peer->has_token_space);
}

bool berth_peer_has(const struct berth_sched *sched, struct peer *peer, uint64_t round)
{
	uint32_t index =
		round_signal(sched, peer->comm_rank, round % sched->layout.shape.micro_batches);
	union round_info round_info = { read_signal(sched, index) };
	int32_t ahead = round_info.number - (uint32_t)(round + 1 - peer->first_round);

	if (ahead < 0 || unlikely(peer->is_absent))
		return false;
	/* A peer cannot reuse a micro-batch before this rank has answered. */
	if (unlikely(ahead || !is_in_range(sched, peer, round_info))) {
		note_gone(peer, -EPROTO);
		return false;
	}
	peer->round_info = round_info;
	return true;
}

bool berth_peer_has_resent(const struct berth_sched *sched, struct peer *peer)
{
	union round_info round_info = { read_signal(sched, resend_signal(sched, peer->comm_rank)) };

	if (likely(round_info.number == peer->resend_number))
		return false;
	if (round_info.number % MAX_MICRO_BATCHES >= sched->layout.shape.micro_batches ||
	    !is_in_range(sched, peer, round_info)) {
		note_gone(peer, -EPROTO);
		return false;
	}
	peer->round_info = round_info;
	return true;
}

bool berth_peer_has_answered_resend(const struct berth_sched *sched, struct peer *peer)
{
	union round_info round_info = { read_signal(sched, resend_signal(sched, peer->comm_rank)) };

	if (round_info.number != peer->resend_number)
		return false;
	peer->round_info = round_info;
	return true;
}

int berth_peer_explain_gone(const struct berth_sched *sched, struct peer *peer)
{
	uint64_t leave_notice = read_signal(sched, left_signal(sched, peer->comm_rank));

	peer->failed_a_call = true;
	if (peer->error == -EPROTO)
		return fail(-EPROTO,
			    "rank %d signalled a round that is out of order or out of range",
			    peer->rank);
	if (peer->is_absent || (!leave_notice && peer->comm_rank != peer->rank))
		return fail(peer->error, "rank %d is gone, and no newcomer has taken its place",
			    peer->rank);
	if (!leave_notice)
		return surely_negative(berth_comm_explain_peer(sched->comm, peer->comm_rank));
	berth_launcher_note_loss();
	return fail(-EPIPE, "rank %d has %s", peer->rank,
		    leave_notice == LEAVE_NOTICE_DROPPED ? "dropped this rank"
							 : "stopped or closed its context");
}

/* A session that has been dropped is not meant to go on, so it does not count that rank as lost. */
static __cold void note_if_lost(struct berth_sched *sched, struct peer *peer)
{
	if (sched->mode != BERTH_SCHED_ATTENTION || !sched->exchange || !means_gone(peer->error) ||
	    read_signal(sched, left_signal(sched, peer->comm_rank)) == LEAVE_NOTICE_DROPPED)
		return;
	peer->lost = true;
	sched->lost_peers++;
	berth_log(BERTH_LOG_WARNING,
		  "FFN rank %d is gone; its experts' rows go to their replicas, if they have any",
		  peer->rank);
}

int berth_peer_poll(struct berth_sched *sched, struct peer *peer)
{
	int error;

	if (peer->rank < 0)
		return POLL_AGAIN;
	if (unlikely(peer->error))
		return berth_peer_explain_gone(sched, peer);
	error = read_signal(sched, left_signal(sched, peer->comm_rank))
			? -EPIPE
			: berth_comm_peer_error(sched->comm, peer->comm_rank);
	if (likely(!error))
		return POLL_AGAIN;
	/* The peer may only have left for the next generation's window. */
	if (is_switching(sched))
		return -ERESTART;
	note_gone(peer, error);
	note_if_lost(sched, peer);
	return POLL_PROGRESSED;
}

void berth_peer_time(struct peer *peer, bool awaited)
{
	struct peer_record *record = peer->record;
	int64_t now = berth_now_ns(), ns = now - peer->awaited_since;

	peer->awaited_since = awaited ? now : 0;
	store_relaxed(&record->awaited_since, peer->awaited_since);
	if (awaited)
		return;
	peer->waited_ns += ns;
	store_release(&record->waited_ns, peer->waited_ns);
	if (ns > record->longest_ns)
		store_relaxed(&record->longest_ns, ns);
}

void berth_peers_leave(struct berth_sched *sched)
{
	for (struct peer *peer = sched->peers; peer < peers_end(sched); peer++)
		send_leave_notice(sched, peer);
}

int berth_sched_drop(struct berth_sched *sched, int rank)
{
	int ret = berth_sched_enter_as(sched, BERTH_SCHED_FFN, __func__);
	bool found = rank == BERTH_ANY_PEER;

	if (ret)
		return ret;
	for (struct peer *peer = sched->peers; peer < peers_end(sched); peer++) {
		if (rank == BERTH_ANY_PEER ? !peer->failed_a_call : number_of(sched, peer) != rank)
			continue;
		found = true;
		note_dropped(peer);
		send_leave_notice(sched, peer);
	}
	return sched_leave(sched, found ? 0
					: fail(-EINVAL,
					       sched->comm ? "rank %d is not an attention rank"
							   : "there is no session %d",
					       rank));
}
