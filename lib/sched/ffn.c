// SPDX-License-Identifier: MIT
/* The FFN scheduler. */
#include "internal.h"

struct selection {
	struct berth_sched *sched;
	uint32_t group_size;
	bool any;
	uint32_t index; /* polling_index */
};

static struct descriptor *descriptor_of(const struct berth_sched *sched, const struct peer *peer,
					size_t micro_batch)
{
	return (struct descriptor *)(sched->info + descriptor_at(&sched->layout,
								 peer - sched->peers, micro_batch));
}

static bool in_lockstep(const struct selection *selection)
{
	return !selection->any && selection->group_size == selection->sched->peer_count;
}

/*
 * Returns a bit for each ready micro-batch. When rounds are counted, only the oldest can be ready.
 */
static uint64_t find_ready(const struct selection *selection, struct peer *peer)
{
	const struct berth_sched *sched = selection->sched;
	uint32_t count = sched->layout.shape.micro_batches;
	uint64_t ready = 0;

	if (counts_rounds(sched))
		return (uint64_t)berth_peer_has(sched, peer, peer->rounds) << peer->rounds % count;
	for (uint32_t m = 0; m < count; m++)
		if ((m == selection->index || !in_lockstep(selection)) &&
		    load_acquire(&descriptor_of(sched, peer, m)->flag) == FLAG_READY)
			ready |= UINT64_C(1) << m;
	return ready;
}

/* Returns the first set bit of @bits at or after @from, wrapping around; or -1. */
static int next_bit(uint64_t bits, uint32_t from)
{
	return bits >> from ? (int)from + __builtin_ctzll(bits >> from)
	       : bits	    ? __builtin_ctzll(bits)
			    : -1;
}

/*
 * After a newcomer has joined, a group's sessions may start at different rounds. Those that are
 * ahead sit out until the others have caught up. Returns the last round that can be taken.
 */
static uint64_t find_last_round(const struct selection *selection, const struct peer *group)
{
	uint64_t lowest = UINT64_MAX;

	if (likely(!selection->sched->admits_newcomers) || selection->any ||
	    !counts_rounds(selection->sched))
		return lowest;
	for (const struct peer *peer = group; peer < group + selection->group_size; peer++)
		if (!peer->dropped && peer->rounds < lowest)
			lowest = peer->rounds;
	return lowest;
}

static bool sits_out(const struct peer *peer, uint64_t last_round)
{
	return peer->dropped || peer->rounds > last_round;
}

/* Returns how many of the group's sessions have been picked. */
static int pick_from_group(const struct selection *selection, struct peer *group)
{
	uint64_t in_all = UINT64_MAX, in_any = 0, last_round = find_last_round(selection, group);
	struct peer *end = group + selection->group_size;
	int micro_batch, picked = 0;

	for (struct peer *peer = group; peer < end; peer++) {
		peer->ready = sits_out(peer, last_round) ? 0 : find_ready(selection, peer);
		in_all &= sits_out(peer, last_round) ? UINT64_MAX : peer->ready;
		in_any |= peer->ready;
	}
	micro_batch = selection->any ? next_bit(in_any, selection->index)
				     : next_bit(in_all & in_any, group->next_micro_batch);
	for (struct peer *peer = group; peer < end; peer++) {
		peer->picked =
			micro_batch >= 0 && peer->ready >> micro_batch & 1 ? micro_batch : -1;
		peer->late = !sits_out(peer, last_round) &&
			     (!peer->ready || (micro_batch < 0 && peer->ready != in_any));
		peer->delays_group = in_any && !selection->any;
		picked += peer->picked >= 0;
	}
	return picked;
}

/* Resent rounds go first and in a batch of their own, since their sessions are waiting. */
static bool pick_resends(struct berth_sched *sched)
{
	bool found = false;

	for (struct peer *peer = sched->peers; peer < peers_end(sched); peer++) {
		bool has_resent = !peer->dropped && berth_peer_has_resent(sched, peer);

		peer->picked = has_resent ? (int)(peer->round_info.number % MAX_MICRO_BATCHES) : -1;
		found |= has_resent;
	}
	sched->results.are_resends = found;
	return found;
}

/*
 * A session that is gone is reported even when there is work. Otherwise its group could wait
 * unnoticed while other groups are busy.
 */
static int poll_for_sessions(void *arg)
{
	const struct selection *selection = arg;
	struct berth_sched *sched = selection->sched;
	int picked = 0;
	bool all_dropped = true;

	if (counts_rounds(sched) && can_resend(sched) && unlikely(pick_resends(sched)))
		return 0;
	for (uint32_t first = 0; first < sched->peer_count; first += selection->group_size)
		picked += pick_from_group(selection, &sched->peers[first]);
	for (struct peer *peer = sched->peers; peer < peers_end(sched); peer++) {
		int ret = peer->late ? berth_peer_poll(sched, peer) : POLL_AGAIN;

		if (unlikely(ret != POLL_AGAIN))
			return ret;
		peer_set_awaited(peer, peer->late && (!picked || peer->delays_group));
		all_dropped &= peer->dropped;
	}
	if (unlikely(all_dropped)) {
		sched->lacks_ranks = true;
		return fail(-ENOTCONN, "every attention rank has been dropped");
	}
	return picked ? 0 : POLL_AGAIN;
}

static int consume(struct berth_sched *sched, struct peer *peer, int32_t filler)
{
	struct descriptor *descriptor = descriptor_of(sched, peer, peer->picked);
	size_t at = (char *)descriptor - sched->info;
	size_t slots = (size_t)peer->round_info.tokens * sched->layout.shape.slots;
	struct results *results = &sched->results;
	/* A copy from a device is unordered, so the one that showed the flag may lack the ids. */
	int ret = info_fetch(sched, at, sizeof(*descriptor) + slots * sizeof(int32_t));

	if (ret)
		return ret;
	results->layers[results->count] = descriptor->layer;
	results->sessions[results->count] = results->entries[results->count] = peer - sched->peers;
	results->micro_batches[results->count] = peer->picked;
	memcpy(results->ids + results->count++ * sched->layout.slots, descriptor->ids,
	       slots * sizeof(int32_t));
	if (unlikely(results->are_resends))
		peer->resend_number = peer->round_info.number;
	else
		peer_count_round(peer);
	/* Dispatch writes every id of the round's tokens, and no flag. */
	if (counts_rounds(sched))
		return 0;

	for (size_t slot = 0; slot < slots; slot++)
		descriptor->ids[slot] = filler;
	ret = info_flush(sched, at + sizeof(*descriptor), slots * sizeof(int32_t));
	store_release(&descriptor->flag, 0);
	return ret ? ret : info_flush(sched, at, sizeof(descriptor->flag));
}

/* The micro-batch after the one that was picked is the first to try next time. */
static void advance_group(struct berth_sched *sched, const struct peer *peer, uint32_t group_size)
{
	uint32_t next = (peer->picked + 1) % sched->layout.shape.micro_batches;

	if (group_size == sched->peer_count)
		store_relaxed(&sched->control->context.ffn.polling_index, next);
	sched->peers[(peer - sched->peers) / group_size * group_size].next_micro_batch = next;
}

int berth_schedule_sessions(struct berth_sched *sched, uint32_t group_size, bool any,
			    int64_t timeout_ns)
{
	struct berth_sched_context *context = &sched->control->context;
	uint64_t index = load_relaxed(&context->ffn.polling_index);
	struct selection selection = { sched, group_size, any, index };
	uint32_t micro_batches = sched->layout.shape.micro_batches;
	int ret;

	if (unlikely(index >= micro_batches))
		return fail(-EINVAL,
			    "the context's polling_index is %llu, but there are %u micro-batches",
			    (unsigned long long)index, micro_batches);
	sched->results.count = 0;
	store_relaxed(&context->ffn.out_num, 0);
	/* Only a long wait checks for deaths, and while other groups have work no wait is long. */
	if (sched->comm && !in_lockstep(&selection))
		berth_comm_watch(sched->comm);
	ret = berth_sched_wait_for_flags(sched, 0, sched->layout.sides[BERTH_SCHED_FFN].info_bytes,
					 poll_for_sessions, &selection, timeout_ns,
					 "a micro-batch");

	for (struct peer *peer = sched->peers; peer < peers_end(sched); peer++) {
		if (ret || peer->picked < 0)
			continue;
		if (likely(!sched->results.are_resends))
			advance_group(sched, peer, group_size);
		ret = consume(sched, peer, any ? EMPTY_ID : CONSUMED_ID);
	}
	store_release(&context->ffn.out_num, sched->results.count);
	return ret;
}

int berth_group_size_check(const struct berth_sched *sched, uint32_t *group_size)
{
	uint32_t sessions = sched->layout.shape.sessions;

	if (!*group_size)
		*group_size = sessions;
	if (sessions % *group_size)
		return fail(-EINVAL, "group_size is %u, which does not divide the %u sessions",
			    *group_size, sessions);
	return 0;
}

int berth_sched_ffn(struct berth_sched *sched, uint32_t group_size, int64_t timeout_ns)
{
	int ret = berth_sched_enter_scheduler(sched, BERTH_SCHED_FFN, __func__);

	if (ret)
		return ret;
	ret = berth_group_size_check(sched, &group_size);
	if (!ret)
		ret = berth_schedule_sessions(sched, group_size, false, timeout_ns);
	return sched_leave(sched, ret);
}
