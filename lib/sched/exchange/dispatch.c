// SPDX-License-Identifier: MIT
/* Dispatch: an attention rank sends tokens to their experts. */
#include "exchange.h"

static int check_room(const struct berth_sched *sched, uint32_t count)
{
	const struct sender *sender = &sched->exchange->sender;

	if (!sched->comm)
		return fail(-ENOTCONN, "a context with no communicator has nowhere to dispatch to");
	if (count > sched->layout.shape.batch)
		return fail(-EINVAL, "count is %u, which is more than the batch of %u", count,
			    sched->layout.shape.batch);
	if (sender->dispatched - sender->combined == sched->layout.shape.micro_batches)
		return fail(-EBUSY, "all %u micro-batches are in flight; combine one first",
			    sched->layout.shape.micro_batches);
	return 0;
}

static int read_args(struct sending *sending, const struct berth_dispatch *user)
{
	const struct berth_sched *sched = sending->sched;
	const struct exchange *exchange = sched->exchange;
	const struct berth_dispatch *args = &sending->args;
	int ret = check_room(sched, args->count);

	if (ret)
		return ret;
	if (!user || (args->count && (!args->tokens || (exchange->top_k && !args->experts))))
		return fail(-EINVAL, "the dispatch, its tokens or its experts are NULL");
	if (!args->placement != !args->replicas)
		return fail(-EINVAL, "placement and replicas must be given together");
	if (args->smoothing && !(exchange->quantise && exchange->every_slot))
		return fail(-EINVAL, "smoothing needs BERTH_EXCHANGE_EVERY_SLOT, with int8 or FP8");
	if (args->weights && !exchange->ffn_sum)
		return fail(-EINVAL,
			    "the dispatch has weights, which needs BERTH_EXCHANGE_FFN_SUM");
	if (exchange->ffn_sum && args->count && exchange->top_k && !args->weights)
		return fail(-EINVAL,
			    "the dispatch's weights are NULL, but BERTH_EXCHANGE_FFN_SUM is set");
	return check_reserved(args->reserved);
}

static int32_t expert_of(const struct sending *sending, size_t token, size_t slot)
{
	const struct berth_sched_shape *shape = &sending->sched->layout.shape;
	uint32_t top_k = sending->sched->exchange->top_k;

	return slot < top_k ? sending->args.experts[token * top_k + slot]
			    : (int32_t)(shape->experts - shape->slots + slot);
}

static int look_up(const struct sending *sending, int32_t expert, struct route *route)
{
	struct berth_sched *sched = sending->sched;
	uint32_t replicas = sending->args.replicas;
	const int32_t *row = sending->args.placement + expert * (1 + 2 * (size_t)replicas);

	if (row[0] < 1 || (uint32_t)row[0] > replicas)
		return fail(-EINVAL, "placement gives expert %d %d replicas, not 1 to %u", expert,
			    row[0], replicas);
	for (int32_t skipped = 0; skipped < row[0]; skipped++) {
		const int32_t *pair = row + 1 + 2 * (size_t)((sched->session + skipped) % row[0]);
		const struct peer *peer = ffn_peer_of(sched, pair[0]);

		if (!peer)
			return fail(-EINVAL,
				    "placement puts expert %d on rank %d, which is not an FFN rank",
				    expert, pair[0]);
		if (likely(!peer->lost)) {
			*route = (struct route){ peer - sched->peers, pair[1] };
			return 0;
		}
	}
	return surely_negative(berth_failover_check(sched, &sending->args));
}

static int find_route(struct sending *sending, size_t token, size_t slot, struct route *route)
{
	const struct berth_sched *sched = sending->sched;
	const struct exchange *exchange = sched->exchange;
	uint32_t routed = sched->layout.shape.experts - exchange->opts.shared_experts;
	int32_t expert = expert_of(sending, token, slot);
	const struct peer *peer;
	int ret = 0;

	if (unlikely(slot < exchange->top_k && (uint32_t)expert >= routed)) {
		if (expert != BERTH_NO_EXPERT)
			return fail(
				-EINVAL,
				"experts has %d for token %zu, but the routed ones are 0 to %u, and padding is -1",
				expert, token, routed - 1);
		*route = (struct route){ .peer = NO_PEER };
		sending->padded = true;
		return 0;
	}
	if (sending->args.placement)
		ret = look_up(sending, expert, route);
	else
		*route = exchange->sender.defaults[expert];
	if (unlikely(ret))
		return ret;
	peer = &sched->peers[route->peer];
	if (unlikely(peer->lost))
		return surely_negative(berth_failover_check(sending->sched, &sending->args));
	if (unlikely((uint32_t)route->local >= peer->local_experts))
		return fail(-EINVAL,
			    "placement makes expert %d local expert %d of rank %d, which has %u",
			    expert, route->local, peer->rank, peer->local_experts);
	return 0;
}

int berth_dispatch_route(struct sending *sending)
{
	struct route *route = sending->outbox->routes;
	uint32_t slots = sending->sched->layout.shape.slots;
	int ret = 0;

	for (size_t token = 0; !ret && token < sending->args.count; token++)
		for (size_t slot = 0; !ret && slot < slots; slot++)
			ret = find_route(sending, token, slot, route++);
	return ret;
}

static int quantise_rows(void *arg, const struct berth_task *task, size_t begin, size_t end)
{
	const struct sending *sending = arg;
	const struct exchange *exchange = sending->sched->exchange;
	size_t forms = rows_per_token(sending), hidden = exchange->opts.hidden;
	const float *smoothing = sending->args.smoothing;
	uint64_t mode = berth_float_mode_enter();

	(void)task;
	for (size_t row = begin; row < end; row++) {
		int32_t expert = smoothing ? expert_of(sending, row / forms, row % forms) : 0;

		if (expert == BERTH_NO_EXPERT)
			continue;
		exchange->quantise(exchange->opts.type,
				   exchange->sender.quantised +
					   row * sending->sched->layout.shape.to_ffn_bytes,
				   sending->rows + row / forms * sending->stride,
				   smoothing ? smoothing + expert * hidden : NULL, hidden);
	}
	berth_float_mode_leave(mode);
	return 0;
}

static int fetch_tokens(struct sending *sending)
{
	struct copier *copier = &sending->sched->copier;
	struct staging staging;
	int ret = berth_exchange_staging(sending->sched, &staging);

	/*
	 * Nothing is queued on the caller's stream, so a caller that polls eventually finds it
	 * idle.
	 */
	if (!ret)
		ret = berth_sched_await_gpu(sending->sched, NULL, sending->operation.stream,
					    sending->operation.deadline);
	if (!ret)
		ret = berth_copier_copy(copier, staging.tokens, sending->rows,
					sending->args.count * sending->stride);
	sending->rows = staging.tokens;
	sending->operation.on_device = sending->operation.has_stream = false;
	return ret ? ret : berth_copier_finish(copier);
}

static int quantise(struct sending *sending)
{
	const struct exchange *exchange = sending->sched->exchange;
	size_t rows = sending->args.count * rows_per_token(sending);
	int ret;

	/* The smoothing factors are in host memory, and are usually larger than the tokens. */
	if (uses_kernels(exchange, sending->operation.on_device) && !sending->args.smoothing)
		return berth_gpu_rows_quantise(sending);
	ret = sending->operation.on_device ? fetch_tokens(sending) : 0;
	if (ret)
		return ret;
	berth_exchange_parallel_for(exchange, rows, rows * exchange->row_bytes, quantise_rows,
				    sending);
	sending->rows = exchange->sender.quantised;
	sending->stride = sending->sched->layout.shape.to_ffn_bytes;
	return 0;
}

/* Records which slots have no result, for the combine. */
static void note_padding(const struct sending *sending)
{
	const struct route *routes = sending->outbox->routes;
	size_t micro_batch = sending->micro_batch;
	const struct layout *layout = &sending->sched->layout;
	struct sender *sender = &sending->sched->exchange->sender;
	int32_t *result_of_slot = sender->result_of_slot + micro_batch * layout->slots;

	sender->padded &= ~(UINT64_C(1) << micro_batch);
	if (!sending->padded)
		return;
	sender->padded |= UINT64_C(1) << micro_batch;
	for (size_t at = 0; at < (size_t)sending->args.count * layout->shape.slots; at++)
		result_of_slot[at] = routes[at].peer == NO_PEER ? -1 : (int32_t)at;
}

/* Lists the weights of the peer's slots, and numbers the sums that it will return. */
static void plan_weights(const struct sending *sending, struct peer *peer)
{
	const struct route *routes = sending->outbox->routes;
	size_t micro_batch = sending->micro_batch;
	struct berth_sched *sched = sending->sched;
	struct exchange *exchange = sched->exchange;
	const struct layout *layout = &sched->layout;
	struct sender *sender = &exchange->sender;
	uint32_t index = peer - sched->peers, top_k = exchange->top_k, count = 0;
	int32_t *result_of_slot = sender->result_of_slot + micro_batch * layout->slots;
	struct weight_list *list = (struct weight_list *)(sending->outbox->weight_lists +
							  index * layout->descriptor_bytes);

	list->first_sum = sender->sum_counts[micro_batch];
	for (size_t token = 0, at = 0; token < sending->args.count; token++) {
		uint32_t before = count;

		for (size_t slot = 0; slot < layout->shape.slots; slot++, at++) {
			if (routes[at].peer != index)
				continue;
			result_of_slot[at] =
				count == before ? (int32_t)sender->sum_counts[micro_batch]++ : -1;
			list->weights[count++] =
				slot < top_k ? sending->args.weights[token * top_k + slot] : 1;
		}
	}
	list->count = count;
	if (count)
		berth_deliver_rows(sending->outbox->delivery, peer,
				   weight_list_at(layout, sched->session, micro_batch),
				   (char *)list, sizeof(*list) + count * sizeof(float), false);
}

static void plan_signal(const struct sending *sending, struct peer *peer,
			union round_info round_info)
{
	struct berth_sched *sched = sending->sched;
	uint32_t signal = round_signal(sched, sched->rank, sending->micro_batch);

	if (unlikely(sending->is_resend)) {
		signal = resend_signal(sched, sched->rank);
		peer->resend_number =
			(peer->resend_number / MAX_MICRO_BATCHES + 1) * MAX_MICRO_BATCHES +
			sending->micro_batch;
		round_info.number = peer->resend_number;
	} else {
		berth_prefetch_plan(sched, peer, sched->exchange->sender.dispatched + 1,
				    round_info);
	}
	berth_deliver_signal(sending->outbox->delivery, peer, signal, round_info);
}

static void plan_for(const struct sending *sending, struct peer *peer)
{
	struct berth_sched *sched = sending->sched;
	struct exchange *exchange = sched->exchange;
	const struct layout *layout = &sched->layout;
	const struct sender *sender = &exchange->sender;
	const struct route *routes = sending->outbox->routes;
	uint32_t index = peer - sched->peers;
	size_t micro_batch = sending->micro_batch, at = 0;
	union round_info round_info = sender->round_infos[micro_batch];
	size_t first =
		exchange->every_slot ? round_info.first * layout->shape.slots : round_info.first;
	size_t bytes = exchange->value_bytes + exchange->scale_bytes;
	struct descriptor *descriptor = (struct descriptor *)(sending->outbox->descriptors +
							      index * layout->descriptor_bytes);

	round_info.in_place = peer->has_token_space && is_in_place(sending);
	peer->has_rows &= ~(UINT64_C(1) << micro_batch);
	if (unlikely(peer->lost))
		return;
	for (size_t token = 0; token < sending->args.count; token++) {
		bool sent = false;

		for (size_t slot = 0; slot < layout->shape.slots; slot++, at++) {
			bool ours = routes[at].peer == index;

			descriptor->ids[at] = ours ? routes[at].local : EMPTY_ID;
			sent |= ours && round_info.in_place;
			if (!ours || round_info.in_place || (sent && !exchange->every_slot))
				continue;
			berth_deliver_rows(sending->outbox->delivery, peer,
					   ffn_row_at(layout, sched->session, micro_batch,
						      first + (exchange->every_slot ? at : token)),
					   sending->rows + (sending->args.smoothing ? at : token) *
								   sending->stride,
					   bytes, sending->operation.on_device);
			sent = true;
		}
		peer->has_rows |= (uint64_t)sent << micro_batch;
	}
	if (unlikely(sending->is_resend) && !(peer->has_rows >> micro_batch & 1))
		return;
	if (exchange->ffn_sum)
		plan_weights(sending, peer);
	descriptor->layer = sending->args.layer;
	berth_deliver_rows(sending->outbox->delivery, peer,
			   descriptor_at(layout, sched->session, micro_batch), (char *)descriptor,
			   sizeof(*descriptor) + at * sizeof(int32_t), false);
	plan_signal(sending, peer, round_info);
}

void berth_dispatch_plan(const struct sending *sending)
{
	struct berth_sched *sched = sending->sched;

	sched->exchange->sender.sum_counts[sending->micro_batch] = 0;
	note_padding(sending);
	/* Sessions start at different ranks, so that they do not all queue at the first. */
	for (uint32_t i = 0; i < sched->peer_count; i++)
		plan_for(sending, &sched->peers[(sched->session + i) % sched->peer_count]);
}

static union round_info next_round_info(const struct berth_sched *sched, uint32_t tokens)
{
	const struct sender *sender = &sched->exchange->sender;
	uint32_t count = sched->layout.shape.micro_batches;
	union round_info previous = sender->round_infos[(sender->dispatched + count - 1) % count];

	return (union round_info){
		.number = sender->dispatched + 1 - sender->first_round,
		.first = berth_first_position(sched, sender->dispatched, previous, tokens),
		.tokens = tokens,
	};
}

/* A placement with a lost expert is refused even if this round does not use that expert. */
static int check_and_route(struct sending *sending)
{
	int ret = unlikely(sending->sched->lost_peers)
			  ? berth_failover_check(sending->sched, &sending->args)
			  : 0;

	return ret ?: berth_dispatch_route(sending);
}

static int plan(struct sending *sending)
{
	struct berth_sched *sched = sending->sched;
	struct exchange *exchange = sched->exchange;
	struct sender *sender = &exchange->sender;
	uint32_t micro_batches = sched->layout.shape.micro_batches, lost_before = sched->lost_peers;
	/* A switch has cut this round short. It is only kept now, and its combine will send it. */
	bool only_keeps = sender->dispatched < sender->first_round;
	int ret;

	sending->outbox = &sender->outbox;
	sending->micro_batch = sender->dispatched % micro_batches;
	ret = check_and_route(sending);
	if (!ret && sender->dispatched >= micro_batches)
		ret = berth_await_answers(sched, sender->dispatched - micro_batches, AWAIT_ALL,
					  NULL, sending->operation.timeout_ns);
	if (!ret && unlikely(sched->lost_peers != lost_before))
		ret = check_and_route(sending);
	sending->rows = sending->args.tokens;
	sending->stride = exchange->row_bytes;
	if (!ret && unlikely(exchange->gpu.in_use >> sending->micro_batch & 1))
		ret = berth_gpu_rows_follow(sched, sending->micro_batch, &sending->operation);
	if (!ret && exchange->quantise)
		ret = quantise(sending);
	if (ret)
		return ret;
	sender->round_infos[sending->micro_batch] = next_round_info(sched, sending->args.count);
	exchange->failover.rounds[sending->micro_batch].is_kept = false;
	if (sched->admits_newcomers)
		ret = berth_failover_keep(sending) ?: berth_admission_claim_round(sched);
	else if (sending->args.placement && sched->peer_count > 1)
		ret = berth_failover_keep(sending);
	if (!ret && likely(!only_keeps))
		berth_dispatch_plan(sending);
	return ret;
}

static int send_round(void *arg, const struct operation *operation)
{
	struct sending *sending = arg;
	struct berth_sched *sched = sending->sched;
	const struct berth_dispatch *args = &sending->args;
	int ret;

	sending->operation = *operation;
	ret = sched->exchange->delivery.count ? 0 : plan(sending);
	return ret
		       ?: berth_deliver(sched, &sched->exchange->delivery,
					(struct call_key){ args->tokens, args->count, args->layer },
					&sending->operation);
}

static int reserve(struct berth_sched *sched, uint32_t count, void **tokens)
{
	const struct berth_sched_shape *shape = &sched->layout.shape;
	struct sender *sender = &sched->exchange->sender;
	size_t at = tokens_at(sched, sender->dispatched % shape->micro_batches,
			      next_round_info(sched, count).first);
	size_t start = token_space_at(&sched->layout, 0);

	for (const struct peer *peer = sched->peers; peer < peers_end(sched); peer++) {
		if (peer->has_token_space) {
			*tokens = sched->data + at;
			return 0;
		}
	}
	if (!sender->reserved)
		sender->reserved = aligned_alloc(
			CACHE_LINE, token_space_at(&sched->layout, shape->micro_batches) - start);
	if (!sender->reserved)
		return fail_no_memory();
	*tokens = sender->reserved + (at - start);
	return 0;
}

int berth_exchange_reserve(struct berth_sched *sched, uint32_t count, void **tokens)
{
	struct operation operation = { 0 };
	int ret = tokens ? berth_exchange_enter(sched, BERTH_SCHED_ATTENTION, __func__, NULL, NULL,
						&operation)
			 : fail_null();

	return ret ? ret
		   : sched_leave(sched, check_room(sched, count) ?: reserve(sched, count, tokens));
}

int berth_exchange_dispatch(struct berth_sched *sched, const struct berth_dispatch *dispatch,
			    const struct berth_op_opts *opts, int64_t timeout_ns)
{
	struct sending sending = { .sched = sched };
	struct operation operation = { .timeout_ns = timeout_ns };
	int ret = opts_read(berth_dispatch, reserved, &sending.args, dispatch, 0);

	if (!ret)
		ret = berth_exchange_enter(sched, BERTH_SCHED_ATTENTION, __func__,
					   sending.args.tokens, opts, &operation);
	if (ret)
		return ret;
	ret = read_args(&sending, dispatch)
		      ?: run_operation(sched, &operation, send_round, &sending);
	sched->exchange->sender.dispatched += !ret;
	return sched_leave(sched, ret);
}
