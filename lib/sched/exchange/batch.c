// SPDX-License-Identifier: MIT
/* The FFN side: sorting rows by expert, and returning their results. */
#include "exchange.h"

/*
 * Gives each slot its key, and counts the keys. Each id is read once, so it cannot change after it
 * has been checked.
 */
static void count_entry(struct berth_sched *sched, size_t entry)
{
	const struct berth_exchange_opts *opts = &sched->exchange->opts;
	struct sorter *sorter = &sched->exchange->sorter;
	const struct results *results = &sched->results;
	size_t start = entry * sched->layout.slots, end = start + slots_in(sched, entry), bad = 0;
	uint32_t layer = opts->layers ? load_relaxed(&results->layers[entry]) : 0;
	uint32_t experts = !opts->layers || layer < opts->layers ? opts->local_experts : 0;
	struct peer *peer = session_of(sched, entry);

	for (size_t at = start; at < end; at++) {
		int32_t id = load_relaxed(&results->ids[at]);
		uint32_t key = layer * experts + id;

		if ((uint32_t)id >= experts) {
			sorter->row_of_slot[at] = -1;
			bad += id < FIRST_MASKED_ID;
			continue;
		}
		sorter->row_of_slot[at] = key;
		sorter->counts[key]++;
		sorter->used[key / 64] |= UINT64_C(1) << key % 64;
	}
	peer->round_info.lacks_rows = bad != 0;
	if (unlikely(bad))
		store_relaxed(&peer->record->bad_ids, peer->record->bad_ids + bad);
}

/*
 * Turns each count into the first row of its group. The bitmap lets a small batch skip the experts
 * that have no rows.
 */
static void list_groups(struct sorter *sorter)
{
	uint32_t rows = 0, groups = 0;

	for (size_t word = 0; word < div_round_up(sorter->keys, 64); word++) {
		for (uint64_t bits = sorter->used[word]; bits; bits &= bits - 1) {
			size_t key = word * 64 + __builtin_ctzll(bits);
			uint32_t count = sorter->counts[key];

			sorter->groups[groups++] = (struct berth_expert_group){ key, count };
			sorter->counts[key] = rows;
			rows += count;
		}
		sorter->used[word] = 0;
	}
	for (uint32_t stale = groups; stale < sorter->batch.groups; stale++)
		sorter->groups[stale] = (struct berth_expert_group){ 0 };
	sorter->batch.rows = rows;
	sorter->batch.groups = groups;
}

/*
 * Returns where to write the results of a session's micro-batch, laid out as in its window; or NULL
 * if they do not go there.
 */
static char *outputs_of(const struct berth_sched *sched, size_t session, size_t micro_batch)
{
	const struct layout *layout = &sched->layout;

	if (!sched->comm || has_shared_outputs(sched->exchange))
		return NULL;
	if (sched->peers[session].direct)
		return sched->peers[session].direct + attention_row_at(layout, micro_batch, 0);
	return sched->exchange->sorter.spare +
	       (session * layout->shape.micro_batches + micro_batch) * layout->slots *
		       layout->shape.to_attention_bytes;
}

static void place_entry(struct berth_sched *sched, size_t entry)
{
	const struct berth_sched_shape *shape = &sched->layout.shape;
	struct sorter *sorter = &sched->exchange->sorter;
	int32_t session = sched->results.entries[entry], layer = sched->results.layers[entry];
	int32_t micro_batch = session_of(sched, entry)->picked;
	int32_t *row_of_slot = sorter->row_of_slot + entry * sched->layout.slots;
	union round_info round_info = session_of(sched, entry)->round_info;
	bool every_slot = sched->exchange->every_slot;
	size_t first = (size_t)round_info.first * shape->slots;
	const char *inputs = sched->data + ffn_row_at(&sched->layout, session, micro_batch,
						      every_slot ? first : round_info.first);
	char *outputs = outputs_of(sched, session, micro_batch);
	size_t stride = shape->to_ffn_bytes;

	if (round_info.in_place) {
		inputs = session_of(sched, entry)->direct +
			 tokens_at(sched, micro_batch, round_info.first);
		stride = sched->exchange->row_bytes;
		every_slot = false;
	}

	for (size_t token = 0, at = 0; token < round_info.tokens; token++) {
		for (size_t slot = 0; slot < shape->slots; slot++, at++) {
			uint32_t row;

			if (row_of_slot[at] < 0)
				continue;
			row = sorter->counts[row_of_slot[at]]++;
			row_of_slot[at] = row;
			sorter->inputs[row] = inputs + (every_slot ? at : token) * stride;
			sorter->outputs[row] =
				outputs ? outputs + (first + at) * shape->to_attention_bytes : NULL;
			sorter->sessions[row] = session;
			sorter->micro_batches[row] = micro_batch;
			sorter->layers[row] = layer;
			sorter->tokens[row] = token;
			sorter->slots[row] = slot;
		}
	}
}

static void sort(struct berth_sched *sched)
{
	struct sorter *sorter = &sched->exchange->sorter;

	for (size_t entry = 0; entry < sched->results.count; entry++)
		count_entry(sched, entry);
	list_groups(sorter);
	for (size_t entry = 0; entry < sched->results.count; entry++)
		place_entry(sched, entry);
	for (size_t row = 0; has_shared_outputs(sched->exchange) && row < sorter->batch.rows; row++)
		sorter->outputs[row] = sorter->spare + row * sched->layout.shape.to_attention_bytes;
	for (size_t group = 0; group < sorter->batch.groups; group++)
		sorter->counts[sorter->groups[group].expert] = 0;
}

static int read_scales(struct berth_sched *sched)
{
	struct sorter *sorter = &sched->exchange->sorter;
	struct ffn_staging staging = { .scales = (char *)sorter->scales };
	int ret = sched->on_device ? berth_exchange_ffn_staging(sched, &staging) : 0;
	size_t bytes = sched->exchange->scale_bytes;
	char *scales = staging.scales;

	for (size_t row = 0; !ret && row < sorter->batch.rows; row++) {
		const char *scale =
			(const char *)sorter->inputs[row] + sched->exchange->value_bytes;

		if (sched->on_device)
			ret = berth_copier_copy(&sched->copier, scales + row * bytes, scale, bytes);
		else
			memcpy(scales + row * bytes, scale, bytes);
	}
	sorter->batch.scales = (const float *)scales;
	return ret || !sched->on_device ? ret : berth_copier_finish(&sched->copier);
}

struct packing {
	const struct exchange *exchange;
	char *packed;
};

static int pack_rows(void *arg, const struct berth_task *task, size_t begin, size_t end)
{
	const struct packing *packing = arg;
	const struct exchange *exchange = packing->exchange;

	(void)task;
	for (size_t row = begin; row < end; row++)
		copy_bytes(exchange->kernels, packing->packed + row * exchange->value_bytes,
			   exchange->sorter.inputs[row], exchange->value_bytes);
	return 0;
}

static int pack(struct berth_sched *sched, char *packed, const struct operation *operation)
{
	const struct exchange *exchange = sched->exchange;
	size_t rows = exchange->sorter.batch.rows, bytes = exchange->value_bytes;
	struct packing packing = { exchange, packed };
	struct copier *copier = &sched->copier;
	int ret = 0;

	if (!sched->on_device && !operation->on_device) {
		berth_exchange_parallel_for(exchange, rows, rows * bytes, pack_rows, &packing);
		return 0;
	}
	for (size_t row = 0; !ret && row < rows; row++)
		ret = gpu_call(copier->gpu, copy, packed + row * bytes,
			       exchange->sorter.inputs[row], bytes,
			       operation->on_device ? operation->stream : copier->stream);
	return ret || operation->on_device ? ret : berth_copier_finish(copier);
}

static int write_batch(struct sorter *sorter, struct berth_batch *batch)
{
	struct berth_batch *result = &sorter->batch;

	result->group_list = sorter->groups;
	result->inputs = sorter->inputs;
	result->outputs = sorter->outputs;
	result->sessions = sorter->sessions;
	result->micro_batches = sorter->micro_batches;
	result->layers = sorter->layers;
	result->tokens = sorter->tokens;
	result->slots = sorter->slots;
	return result_write(berth_batch, slots, batch, result);
}

static int take_rounds(void *arg, const struct operation *operation)
{
	struct berth_sched *sched = arg;
	const struct berth_exchange_opts *opts = &sched->exchange->opts;

	return berth_schedule_sessions(sched, opts->group_size, opts->flags & BERTH_EXCHANGE_ASYNC,
				       operation->timeout_ns);
}

static int take_batch(struct berth_sched *sched, void *packed, struct berth_batch *batch,
		      const struct operation *operation)
{
	struct exchange *exchange = sched->exchange;
	struct sorter *sorter = &exchange->sorter;
	int ret;

	if (sorter->open)
		return fail(-EBUSY, "the last batch has not been returned");
	sched->results.count = 0;
	/* Check that the caller's struct can hold the batch before any round is consumed. */
	ret = result_write(berth_batch, slots, batch, &(struct berth_batch){ 0 });
	if (!ret)
		ret = run_operation(sched, operation, take_rounds, sched);
	if (!ret) {
		sort(sched);
		ret = exchange->quantise ? read_scales(sched) : 0;
	}
	if (!ret && sched->on_device && exchange->ffn_sum)
		ret = berth_reduce_fetch_weights(sched);
	if (!ret && packed)
		ret = pack(sched, packed, operation);
	/* The GPU failed after rounds were consumed, and their sessions must not wait for ever. */
	if (unlikely(ret) && sched->results.count)
		return berth_sched_break(sched, ret);
	sorter->batch.flags = sched->results.are_resends ? BERTH_BATCH_IS_RESENT : 0;
	sorter->open = !ret && sched->comm;
	return ret ? ret : write_batch(sorter, batch);
}

int berth_exchange_batch(struct berth_sched *sched, void *packed, struct berth_batch *batch,
			 const struct berth_op_opts *opts, int64_t timeout_ns)
{
	struct operation operation = { .timeout_ns = timeout_ns };
	int ret = berth_exchange_enter(sched, BERTH_SCHED_FFN, __func__, packed, opts, &operation);

	return ret ? ret : sched_leave(sched, take_batch(sched, packed, batch, &operation));
}

static void plan_return(struct berth_sched *sched, size_t entry, const char *packed,
			bool from_device)
{
	struct exchange *exchange = sched->exchange;
	const struct sorter *sorter = &exchange->sorter;
	const int32_t *row_of_slot = sorter->row_of_slot + entry * sched->layout.slots;
	struct peer *peer = session_of(sched, entry);
	size_t micro_batch = peer->picked;
	size_t first = (size_t)peer->round_info.first * sched->layout.shape.slots;

	if (peer->dropped)
		return;
	for (size_t at = 0; (packed || !peer->direct) && at < slots_in(sched, entry); at++)
		if (row_of_slot[at] >= 0)
			berth_deliver_rows(
				&exchange->delivery, peer,
				attention_row_at(&sched->layout, micro_batch, first + at),
				packed ? packed + row_of_slot[at] * exchange->row_bytes
				       : sorter->outputs[row_of_slot[at]],
				exchange->row_bytes, from_device);
	berth_deliver_answer(sched, peer);
}

static int return_batch(struct berth_sched *sched, const void *packed, struct operation *operation)
{
	struct exchange *exchange = sched->exchange;
	bool from_device = packed ? operation->on_device : sched->on_device;
	bool planned = exchange->delivery.count;
	int ret;

	if (!exchange->sorter.open)
		return fail(-EINVAL, "there is no batch to return%s",
			    sched->comm ? "" : " without a communicator");
	if (from_device && !operation->has_stream)
		return fail(-EINVAL, "the outputs are device memory, which needs BERTH_OP_STREAM");
	if (exchange->ffn_sum) {
		ret = planned ? 0 : berth_reduce_plan(sched, packed, from_device, operation);
		if (ret)
			return ret;
		/* If the host sums, the stream has finished with the batch. */
		operation->has_stream = uses_kernels(exchange, from_device);
	} else {
		for (size_t entry = 0; !planned && entry < sched->results.count; entry++)
			plan_return(sched, entry, packed, from_device);
	}
	ret = berth_deliver(sched, &exchange->delivery, (struct call_key){ .rows = packed },
			    operation);
	exchange->sorter.open = ret;
	return ret;
}

int berth_exchange_return(struct berth_sched *sched, const void *packed,
			  const struct berth_op_opts *opts, int64_t timeout_ns)
{
	struct operation operation = { .timeout_ns = timeout_ns };
	int ret = berth_exchange_enter(sched, BERTH_SCHED_FFN, __func__, packed, opts, &operation);

	return ret ? ret : sched_leave(sched, return_batch(sched, packed, &operation));
}
