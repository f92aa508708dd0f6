// SPDX-License-Identifier: MIT
/*
 * Where in its micro-batch a short round goes, for the caches' sake. Writing a line
 * costs twice as much while the core that read it last still has it. So short rounds
 * walk through the micro-batch instead of reusing its first rows, and a rank that is
 * waiting anyway fetches the lines that it expects to write next.
 */
#include "exchange.h"

/* Several times a core's own cache, and a small part of the shared one. */
#define WALK_BYTES (4 * MIB)
/* What is fetched must still be in the core's own cache when it is written. */
#define CLAIM_BYTES (256 * KIB)
/* Between looks. A core drops the prefetches that it has no room for. */
#define CLAIM_STEP (32 * (size_t)CACHE_LINE)

void berth_places_count(struct berth_sched *sched)
{
	const struct berth_sched_shape *shape = &sched->layout.shape;
	size_t bytes = (size_t)shape->micro_batches * shape->slots * shape->to_attention_bytes;

	for (struct peer *peer = sched->peers; peer < peers_end(sched); peer++)
		if (peer->direct)
			sched->exchange->places = min_size(WALK_BYTES / bytes, shape->batch);
}

uint32_t berth_place_of(const struct berth_sched *sched, uint64_t round, union ticket previous,
			uint32_t tokens)
{
	uint32_t first = previous.first;

	if (round % sched->layout.shape.micro_batches == 0)
		first += previous.tokens;
	return first + tokens <= sched->exchange->places ? first : 0;
}

void berth_places_expect(struct berth_sched *sched, struct peer *peer, uint64_t round,
			 union ticket previous)
{
	const struct layout *layout = &sched->layout;
	size_t micro_batch = round % layout->shape.micro_batches, at, bytes;
	size_t first = berth_place_of(sched, round, previous, previous.tokens);
	const char *window = peer->direct;

	peer->claim_bytes = 0;
	/* Rows that do not walk may be the very ones that the peer is reading. */
	if (!peer->direct || 2U * previous.tokens > sched->exchange->places)
		return;
	if (sched->mode == BERTH_SCHED_ATTENTION && previous.in_place) {
		window = sched->data;
		at = tokens_at(sched, micro_batch, first);
		bytes = previous.tokens * sched->exchange->half_bytes;
	} else if (sched->mode == BERTH_SCHED_ATTENTION && !sched->exchange->every_slot) {
		at = ffn_row_at(layout, sched->session, micro_batch, first);
		bytes = (size_t)previous.tokens * layout->shape.to_ffn_bytes;
	} else if (sched->mode == BERTH_SCHED_FFN && count_ffn_ranks(sched) == 1) {
		/* Among several, nobody knows yet whose results will go where. */
		at = attention_row_at(layout, micro_batch, first * layout->shape.slots);
		bytes = (size_t)previous.tokens * layout->shape.slots *
			layout->shape.to_attention_bytes;
	} else {
		return;
	}
	peer->claim = window + at;
	peer->claim_bytes = min_size(bytes, CLAIM_BYTES / sched->peer_count);
}

void berth_places_claim(struct berth_sched *sched)
{
	for (struct peer *peer = sched->peers; peer < peers_end(sched); peer++) {
		size_t bytes = min_size(peer->claim_bytes, CLAIM_STEP);

		if (!bytes)
			continue;
		for (size_t at = 0; at < bytes; at += CACHE_LINE)
			prefetch_for_write(peer->claim + at);
		peer->claim += bytes;
		peer->claim_bytes -= bytes;
		return;
	}
}
