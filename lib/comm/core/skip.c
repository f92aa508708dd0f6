// SPDX-License-Identifier: MIT
/*
 * Skipping the messages of communicators that this rank has closed. No receive will ever take them,
 * and they would otherwise fill the queue that the pair's other communicators share.
 */
#include "comm.h"

int berth_skip_fragment(struct pair *pair)
{
	struct link *link = &pair->link;
	struct fragment fragment;
	int ret = link->transport->peek(link, &fragment);

	if (ret < 0 || (ret && !link->error))
		return ret;
	if (ret || fragment.withdrawn)
		pair->bytes_to_skip = 0;
	else
		pair->bytes_to_skip -= min_size(fragment.bytes, pair->bytes_to_skip);
	if (!ret)
		link->transport->consume(link);
	return POLL_BUSY;
}

bool berth_skip_if_stale(struct pair *pair, const struct fragment *first)
{
	if (!first->withdrawn && berth_match_has_comm(pair, first->envelope))
		return false;
	pair->bytes_to_skip =
		first->withdrawn ? 0 : first->total - min_size(first->bytes, first->total);
	pair->link.transport->consume(&pair->link);
	return true;
}

static bool skip_step(struct pair *pair)
{
	struct unexpected *partial = pair->partial;
	struct fragment fragment;

	if (pair->bytes_to_skip)
		return berth_skip_fragment(pair) == POLL_BUSY;
	if (!partial)
		return !pair->link.transport->peek(&pair->link, &fragment) &&
		       berth_skip_if_stale(pair, &fragment);
	if (berth_match_has_comm(pair, partial->message.envelope))
		return false;
	pair->bytes_to_skip = partial->message.bytes - partial->message.done;
	pair->partial = NULL;
	berth_unexpected_free(partial);
	return true;
}

/* A pair that has receives skips such messages as it comes to them. */
void berth_skip_stale_messages(struct worker *worker)
{
	peer_for_each_in_use(peer, &worker->job) {
		struct pair *pair = &worker->pairs[peer];

		while (pair->shared_closed_comm && !has_receives(pair) && !pair->acquired_by &&
		       skip_step(pair))
			continue;
	}
}
