// SPDX-License-Identifier: MIT
/* BERTH_EXCHANGE_FFN_SUM: an FFN rank applies the weights, and sums each token's results. */
#include "exchange.h"

/* Each step reads at least this much, so that many short rounds together can use the pool. */
#define MIN_STEP_BYTES MIB

/* A batch's results and weight lists. */
struct reduce_input {
	const char *results;
	size_t stride;
	const char *weight_lists; /* by entry; NULL if they are read in the window */
	bool on_device; /* the GPU sums the results */
	bool is_scattered; /* they are at the batch's outputs, which are not in the rows' order */
};

static struct move *last_move(const struct delivery *delivery)
{
	return &delivery->moves[delivery->count - 1];
}

static size_t list_offset(const struct berth_sched *sched, size_t entry)
{
	return weight_list_at(&sched->layout, sched->results.entries[entry],
			      session_of(sched, entry)->picked);
}

int berth_reduce_fetch_weights(struct berth_sched *sched)
{
	struct ffn_staging staging;
	int ret = berth_exchange_ffn_staging(sched, &staging);

	for (size_t entry = 0; !ret && entry < sched->results.count; entry++)
		ret = berth_copier_copy(
			&sched->copier,
			staging.weight_lists + entry * sched->layout.descriptor_bytes,
			sched->data + list_offset(sched, entry),
			sizeof(struct weight_list) + slots_in(sched, entry) * sizeof(float));
	return ret ? ret : berth_copier_finish(&sched->copier);
}

/* Finds the weight lists of a device window, and fetches device results that the host sums. */
static int use_staging(struct berth_sched *sched, struct reduce_input *input, bool from_device)
{
	const char *results = input->results;
	struct ffn_staging staging;
	int ret = berth_exchange_ffn_staging(sched, &staging);

	if (sched->on_device)
		input->weight_lists = staging.weight_lists;
	if (ret || !from_device || input->on_device)
		return ret;
	input->results = staging.results;
	return berth_copier_copy(&sched->copier, staging.results, results,
				 sched->exchange->sorter.batch.rows * input->stride)
		       ?: berth_copier_finish(&sched->copier);
}

static uint32_t index_of_result(const struct sorter *sorter, const struct reduce_input *input,
				uint32_t row)
{
	return unlikely(input->is_scattered)
		       ? ((char *)sorter->outputs[row] - input->results) / input->stride
		       : row;
}

/* Adds a sum, as yet with no output, for each of the entry's tokens that has rows on this rank. */
static void list_sums(struct berth_sched *sched, size_t entry, const struct reduce_input *input,
		      const float *weights)
{
	struct reducer *reducer = &sched->exchange->reducer;
	const int32_t *row = sched->exchange->sorter.row_of_slot + entry * sched->layout.slots;

	for (size_t token = 0; token < session_of(sched, entry)->round_info.tokens; token++) {
		uint32_t *indexes = reducer->indexes + reducer->index_count, count = 0;

		for (size_t slot = 0; slot < sched->layout.shape.slots; slot++, row++)
			if (*row >= 0)
				indexes[count++] =
					index_of_result(&sched->exchange->sorter, input, *row);
		if (!count)
			continue;
		reducer->sums[reducer->sum_count++] = (struct row_sum){
			.input = { input->results, input->stride, weights, count, count, indexes },
		};
		reducer->index_count += count;
		weights += count;
	}
}

/* The list's two numbers are each read once, so they cannot change after they have been checked. */
static void plan_entry(struct berth_sched *sched, size_t entry, const struct reduce_input *input)
{
	struct exchange *exchange = sched->exchange;
	struct reducer *reducer = &exchange->reducer;
	struct peer *peer = session_of(sched, entry);
	const struct weight_list *list =
		(const void *)(input->weight_lists ? input->weight_lists +
							     entry * sched->layout.descriptor_bytes
						   : sched->data + list_offset(sched, entry));
	size_t begin = reducer->sum_count, first_index = reducer->index_count, first_sum, at;
	char *output;

	list_sums(sched, entry, input, list->weights);
	/* A session sends no list to a rank that has no rows. */
	if (reducer->sum_count == begin)
		return;
	first_sum = load_relaxed(&list->first_sum);
	if (unlikely(load_relaxed(&list->count) != reducer->index_count - first_index ||
		     !range_fits(first_sum, reducer->sum_count - begin, slots_in(sched, entry)))) {
		peer->round_info.lacks_rows = true;
		reducer->sum_count = begin;
		return;
	}
	at = results_at(sched, peer->picked, peer->round_info.first) +
	     first_sum * exchange->row_bytes;
	if (input->on_device)
		output = berth_gpu_rows_outgoing(sched, peer - sched->peers, peer->picked);
	else
		output = peer->direct ? peer->direct + at
				      : reducer->outgoing + begin * exchange->row_bytes;
	for (size_t i = begin; i < reducer->sum_count; i++) {
		size_t offset = (i - begin) * exchange->row_bytes;

		reducer->sums[i].output = output + offset;
		if (peer->direct)
			continue;
		berth_deliver_rows(&exchange->delivery, peer, at + offset, output + offset,
				   exchange->row_bytes, input->on_device);
		last_move(&exchange->delivery)->sums_needed = i + 1;
	}
}

static struct row_sum describe_sum(const void *arg, size_t index, struct sum_terms *terms)
{
	const struct row_sum *sums = arg;

	(void)terms;
	return sums[index];
}

static int queue_sums(struct berth_sched *sched, const char *packed, struct gpu_stream *stream)
{
	struct exchange *exchange = sched->exchange;
	struct reducer *reducer = &exchange->reducer;
	int ret = packed ? berth_gpu_rows_check(sched, packed, exchange->sorter.batch.rows) : 0;

	if (!ret)
		ret = berth_gpu_rows_sum(sched, reducer->sum_count, describe_sum, reducer->sums,
					 stream);
	reducer->computed = reducer->sum_count;
	if (ret)
		exchange->delivery.count = 0;
	return ret;
}

int berth_reduce_plan(struct berth_sched *sched, const char *packed, bool from_device,
		      const struct operation *operation)
{
	struct exchange *exchange = sched->exchange;
	struct reducer *reducer = &exchange->reducer;
	struct reduce_input input = {
		.results = packed ? packed : exchange->sorter.spare,
		.stride = packed ? exchange->row_bytes : sched->layout.shape.to_attention_bytes,
		.on_device = uses_kernels(exchange, from_device),
		.is_scattered = !packed && !has_shared_outputs(exchange),
	};
	int ret = 0;

	if (operation->has_stream && !input.on_device)
		ret = berth_sched_await_gpu(sched, NULL, operation->stream, operation->deadline);
	if (!ret && (from_device || sched->on_device))
		ret = use_staging(sched, &input, from_device);
	if (ret)
		return ret;
	reducer->sum_count = reducer->index_count = reducer->computed = 0;
	for (size_t entry = 0; entry < sched->results.count; entry++) {
		struct peer *peer = session_of(sched, entry);

		if (peer->dropped)
			continue;
		if (!peer->round_info.lacks_rows)
			plan_entry(sched, entry, &input);
		berth_deliver_answer(sched, peer);
		last_move(&exchange->delivery)->sums_needed = reducer->sum_count;
	}
	return input.on_device ? queue_sums(sched, packed, operation->stream) : 0;
}

void berth_reduce_compute(struct exchange *exchange, size_t count)
{
	struct reducer *reducer = &exchange->reducer;
	size_t begin = reducer->computed, end = begin, rows = 0;

	if (count <= begin)
		return;
	while (end < count ||
	       (end < reducer->sum_count && rows * exchange->row_bytes < MIN_STEP_BYTES))
		rows += reducer->sums[end++].input.count;
	berth_exchange_sum(exchange, end - begin, rows, describe_sum, reducer->sums + begin);
	reducer->computed = end;
}
