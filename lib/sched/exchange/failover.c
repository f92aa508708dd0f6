// SPDX-License-Identifier: MIT
/*
 * Going on without an FFN rank that is lost.
 *
 * A session keeps each round that has a placement until it is combined. If a lost rank has left
 * rows of the oldest round unanswered, the session routes the whole round again and resends it.
 * The result is then the same as if that rank had been lost before the dispatch. If newcomers are
 * admitted, it keeps every round, and resends those that were in flight in an earlier window.
 *
 * A resend uses the round's own space in both windows, so it first waits until every other rank
 * has answered the round. It has a signal of its own and no round number. So it needs no free
 * micro-batch, and the sessions stay in step even if only some of them resend.
 *
 * Routes depend only on the placement and on each peer's lost flag at the time of routing. A round
 * that fails for lack of a replica stays in flight, and each later combine routes it again.
 */
#include "exchange.h"

static size_t placement_columns(const struct berth_dispatch *args)
{
	return 1 + 2 * (size_t)args->replicas;
}

static const int32_t *placement_row(const struct berth_dispatch *args, size_t expert)
{
	return args->placement + expert * placement_columns(args);
}

/* Returns a lost rank that had the expert, if it has no other replica; or else NULL. */
static struct peer *find_last_holder(const struct berth_sched *sched,
				     const struct berth_dispatch *args, size_t expert)
{
	struct peer *peer = NULL;
	const int32_t *row;

	if (!args->placement) {
		peer = &sched->peers[sched->exchange->sender.defaults[expert].peer];
		return peer->lost ? peer : NULL;
	}
	row = placement_row(args, expert);
	for (size_t i = 0; (uint32_t)row[0] <= args->replicas && i < (size_t)row[0]; i++) {
		peer = ffn_peer_of(sched, row[1 + 2 * i]);
		if (!peer || !peer->lost)
			return NULL;
	}
	return peer;
}

int berth_failover_check(struct berth_sched *sched, const struct berth_dispatch *args)
{
	struct peer *first_holder = NULL;
	struct berth_set lost = { 0 };
	char list[512];
	bool is_cut, several;
	int ret;

	for (uint32_t expert = 0; expert < sched->layout.shape.experts; expert++) {
		struct peer *holder = find_last_holder(sched, args, expert);

		if (holder) {
			berth_set_add(&lost, (int)expert);
			first_holder = first_holder ?: holder;
		}
	}
	if (!first_holder)
		return 0;
	sched->lacks_ranks = true;
	several = berth_set_count(&lost) > 1;
	is_cut = berth_set_format(&lost, list, sizeof(list)) >= sizeof(list);
	berth_set_clear(&lost);
	ret = berth_peer_explain_gone(sched, first_holder);
	berth_error_append("; %s %s%s %s no replica left", several ? "experts" : "expert", list,
			   is_cut ? "..." : "", several ? "have" : "has");
	return ret;
}

/* Keeping a round */

static void *append(char **end, const void *from, size_t bytes)
{
	void *start = *end;

	*end += bytes;
	return bytes ? memcpy(start, from, bytes) : start;
}

static size_t device_offset(const struct berth_sched *sched, size_t micro_batch)
{
	return micro_batch * sched->layout.shape.batch * sched->exchange->row_bytes;
}

static int keep_on_device(struct sending *kept, size_t bytes)
{
	struct berth_sched *sched = kept->sched;
	struct failover *failover = &sched->exchange->failover;
	struct gpu *gpu = sched->copier.gpu;
	const char *tokens = kept->rows;
	char *target;
	int ret = 0;

	/* Tokens that were quantised on the GPU are in a buffer of their micro-batch already. */
	if (!bytes || sched->exchange->quantise)
		return 0;
	if (!failover->device_tokens)
		ret = berth_gpu_alloc(gpu->ordinal,
				      device_offset(sched, sched->layout.shape.micro_batches),
				      (void **)&failover->device_tokens);
	if (ret)
		return ret;
	kept->rows = target = failover->device_tokens + device_offset(sched, kept->micro_batch);
	return gpu_call(gpu, copy, target, tokens, bytes, kept->operation.stream)
		       ?: berth_gpu_rows_record(sched, kept->micro_batch, kept->operation.stream);
}

int berth_failover_keep(const struct sending *sending)
{
	struct berth_sched *sched = sending->sched;
	const struct berth_dispatch *args = &sending->args;
	struct kept_round *kept = &sched->exchange->failover.rounds[sending->micro_batch];
	size_t table_bytes = args->placement ? sched->layout.shape.experts *
						       placement_columns(args) * sizeof(int32_t)
					     : 0;
	size_t id_bytes = (size_t)args->count * sched->exchange->top_k * sizeof(int32_t);
	size_t weight_bytes = args->weights ? id_bytes : 0;
	/* A resend needs a second replica or a newcomer, and reserved tokens do not change. */
	size_t token_bytes =
		(args->replicas == 1 && !sched->admits_newcomers) || is_in_place(sending)
			? 0
			: args->count * rows_per_token(sending) * sending->stride;
	size_t bytes = table_bytes + id_bytes + weight_bytes +
		       (sending->operation.on_device ? 0 : token_bytes);
	char *end;

	if (bytes > kept->capacity) {
		free(kept->memory);
		kept->memory = malloc(bytes);
		kept->capacity = kept->memory ? bytes : 0;
		if (!kept->memory)
			return fail(-ENOMEM, "cannot allocate %zu bytes to keep a round", bytes);
	}
	end = kept->memory;
	kept->sending = *sending;
	kept->is_kept = true;
	if (args->placement)
		kept->sending.args.placement = append(&end, args->placement, table_bytes);
	kept->sending.args.experts = append(&end, args->experts, id_bytes);
	kept->sending.args.weights = append(&end, args->weights, weight_bytes);
	if (sending->operation.on_device)
		return keep_on_device(&kept->sending, token_bytes);
	if (token_bytes)
		kept->sending.rows = end;
	copy_bytes(sched->exchange->kernels, end, sending->rows, token_bytes);
	return 0;
}

void berth_failover_free(struct berth_sched *sched)
{
	struct failover *failover = &sched->exchange->failover;

	for (size_t i = 0; failover->rounds && i < sched->layout.shape.micro_batches; i++)
		free(failover->rounds[i].memory);
	if (failover->device_tokens && is_creator(sched))
		berth_gpu_free(sched->copier.gpu->ordinal, failover->device_tokens);
}

/* Resending it */

static int plan_resend(struct berth_sched *sched, struct kept_round *kept, int64_t deadline)
{
	struct failover *failover = &sched->exchange->failover;
	struct sending sending = kept->sending;
	int ret;

	sending.outbox = &failover->outbox;
	sending.operation = (struct operation){ .on_device = kept->sending.operation.on_device };
	sending.is_resend = true;
	/* The first routing reports lost experts without a wait. More may be lost during the wait.
	 */
	ret = berth_dispatch_route(&sending);
	if (!ret)
		ret = berth_await_answers(sched, sched->exchange->sender.combined, AWAIT_ALL, NULL,
					  berth_time_left(deadline));
	if (!ret)
		ret = berth_dispatch_route(&sending);
	if (!ret)
		ret = berth_gpu_rows_await(sched, UINT64_C(1) << sending.micro_batch, deadline);
	if (ret)
		return ret;
	berth_dispatch_plan(&sending);
	failover->resent = true;
	return 0;
}

/* Tokens on the GPU are sent on the private stream, since the dispatch's may no longer exist. */
static int deliver_resend(struct berth_sched *sched, const struct kept_round *kept,
			  int64_t deadline)
{
	struct operation operation = { .has_stream = kept->sending.operation.on_device,
				       .stream = sched->copier.stream,
				       .timeout_ns = berth_time_left(deadline),
				       .deadline = deadline };
	int ret = berth_deliver(sched, &sched->exchange->failover.delivery, (struct call_key){ 0 },
				&operation);

	/* The plan has replaced the round's, and no answer to it will come. */
	if (ret && !wait_was_cut(ret) && !is_stopped(sched))
		return berth_sched_break(sched, ret);
	return ret;
}

int berth_failover_finish_round(struct berth_sched *sched, int64_t deadline)
{
	struct failover *failover = &sched->exchange->failover;
	uint64_t round = sched->exchange->sender.combined;
	struct kept_round *kept = &failover->rounds[round % sched->layout.shape.micro_batches];
	bool missing = !failover->resent;
	int ret;

	/* Such a round has the default placement or a single FFN rank, and so no replica. */
	if (!kept->is_kept)
		return surely_negative(berth_failover_check(sched, &(struct berth_dispatch){ 0 }));
	do {
		ret = missing ? plan_resend(sched, kept, deadline) : 0;
		if (!ret)
			ret = deliver_resend(sched, kept, deadline);
		if (!ret)
			ret = berth_await_answers(sched, round, AWAIT_RESEND, &missing,
						  berth_time_left(deadline));
	} while (!ret && missing);
	return ret;
}
