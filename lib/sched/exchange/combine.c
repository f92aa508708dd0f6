// SPDX-License-Identifier: MIT
/* Combine: an attention rank waits for its experts' results, and sums them. */
#include "exchange.h"

struct answers {
	struct berth_sched *sched;
	uint64_t round;
	enum awaited awaited;
	bool missing;
};

static bool has_rows(const struct berth_sched *sched, const struct peer *peer, uint64_t round)
{
	return peer->has_rows >> round % sched->layout.shape.micro_batches & 1;
}

static bool is_late(const struct answers *answers, struct peer *peer)
{
	const struct berth_sched *sched = answers->sched;

	if (answers->awaited != AWAIT_ALL && !has_rows(sched, peer, answers->round))
		return false;
	return unlikely(answers->awaited == AWAIT_RESEND)
		       ? !berth_peer_has_answered_resend(sched, peer)
		       : !berth_peer_has(sched, peer, answers->round);
}

static int poll_for_answers(void *arg)
{
	struct answers *answers = arg;
	struct berth_sched *sched = answers->sched;
	bool complete = true;

	answers->missing = false;
	for (struct peer *peer = sched->peers; peer < peers_end(sched); peer++) {
		bool late = is_late(answers, peer);
		int ret;

		if (unlikely(peer->lost)) {
			answers->missing |= late;
			late = false;
		}
		ret = late ? berth_peer_poll(sched, peer) : POLL_AGAIN;
		if (unlikely(ret != POLL_AGAIN))
			return ret;
		peer_set_awaited(peer, late);
		complete &= !late;
	}
	return complete ? 0 : POLL_AGAIN;
}

int berth_await_answers(struct berth_sched *sched, uint64_t round, enum awaited awaited,
			bool *missing, int64_t timeout_ns)
{
	struct answers answers = { .sched = sched, .round = round, .awaited = awaited };
	int ret = 0;

	if (unlikely(round < sched->exchange->sender.first_round) && awaited != AWAIT_RESEND)
		answers.missing = true;
	else
		ret = berth_sched_wait(sched, poll_for_answers, &answers, timeout_ns,
				       awaited == AWAIT_ALL ? "the answer to an earlier round"
							    : "a micro-batch's results");
	if (missing)
		*missing = answers.missing;
	return ret;
}

static int await_results(struct berth_sched *sched, size_t micro_batch,
			 const struct operation *operation)
{
	const struct failover *failover = &sched->exchange->failover;
	int64_t deadline = operation->deadline;
	bool missing = failover->resent;
	int ret = 0;

	/* Only a round that was kept can need a second wait. */
	if (!deadline && failover->rounds[micro_batch].is_kept)
		deadline = berth_deadline(operation->timeout_ns);
	if (likely(!missing))
		ret = berth_await_answers(sched, sched->exchange->sender.combined, AWAIT_ROWS,
					  &missing, operation->timeout_ns);
	return ret || likely(!missing) ? ret : berth_failover_finish_round(sched, deadline);
}

struct summing {
	struct berth_sched *sched;
	const char *results;
	const float *weights;
	char *output;
	size_t tokens;
	size_t rows, stride; /* of @results */
	const int32_t *result_of_slot; /* NULL if every slot has a result of its own */
};

static struct row_sum describe_token(const void *arg, size_t token, struct sum_terms *terms)
{
	const struct summing *summing = arg;
	const struct exchange *exchange = summing->sched->exchange;
	uint32_t slots = summing->sched->layout.shape.slots;
	uint32_t weighted = exchange->ffn_sum ? 0 : exchange->top_k;
	const float *weights = weighted ? summing->weights + token * weighted : NULL;
	struct row_sum sum = {
		.output = summing->output + token * exchange->row_bytes,
		.input = { .rows = summing->results, .stride = summing->stride },
	};

	if (!summing->result_of_slot) {
		sum.input.rows += token * slots * summing->stride;
		sum.input.weights = weights;
		sum.input.weighted = weighted;
		sum.input.count = slots;
		return sum;
	}
	for (size_t slot = 0; slot < slots; slot++) {
		int32_t result = summing->result_of_slot[token * slots + slot];

		if (result < 0)
			continue;
		terms->indexes[sum.input.count++] = result;
		if (slot < weighted)
			terms->weights[sum.input.weighted++] = weights[slot];
	}
	sum.input.indexes = terms->indexes;
	sum.input.weights = terms->weights;
	sum.is_copy = exchange->ffn_sum && sum.input.count == 1;
	return sum;
}

static void sum(const struct summing *summing)
{
	berth_exchange_sum(summing->sched->exchange, summing->tokens, summing->rows, describe_token,
			   summing);
}

/* The last round's output may still be being copied out of the buffer in which it was summed. */
static int await_last_output(struct berth_sched *sched, const struct operation *operation)
{
	return berth_sched_await_gpu(sched, sched->copier.output_read, NULL, operation->deadline);
}

static int queue_output(const struct summing *summing, void *output, struct gpu_stream *stream)
{
	const struct copier *copier = &summing->sched->copier;

	return gpu_call(copier->gpu, copy, output, summing->output,
			summing->tokens * summing->sched->exchange->row_bytes, stream)
		       ?: gpu_call(copier->gpu, event_record, copier->output_read, stream);
}

static int sum_through_host(struct summing *summing, const struct operation *operation)
{
	struct berth_sched *sched = summing->sched;
	struct copier *copier = &sched->copier;
	char *output = summing->output;
	struct staging staging;
	int ret = berth_exchange_staging(sched, &staging);

	if (!ret && operation->on_device) {
		ret = await_last_output(sched, operation);
		summing->output = staging.output;
	}
	if (!ret && sched->on_device) {
		ret = berth_copier_copy(copier, staging.results, summing->results,
					summing->rows * summing->stride);
		if (!ret)
			ret = berth_copier_finish(copier);
		summing->results = staging.results;
	}
	if (ret)
		return ret;
	sum(summing);
	return operation->on_device ? queue_output(summing, output, operation->stream) : 0;
}

static int sum_on_stream(const struct summing *summing, size_t micro_batch,
			 struct gpu_stream *stream)
{
	struct berth_sched *sched = summing->sched;

	return berth_gpu_rows_check(sched, summing->output, summing->tokens) ?:
	       berth_gpu_rows_sum(sched, summing->tokens, describe_token, summing, stream) ?:
	       berth_gpu_rows_record(sched, micro_batch, stream);
}

/*
 * Without a communicator, others may write the rows as soon as the call has cleared the flags. So
 * they are summed at once on the private stream, and only the output waits for the caller's.
 */
static int sum_at_once(struct summing *summing, const struct operation *operation)
{
	struct berth_sched *sched = summing->sched;
	struct copier *copier = &sched->copier;
	char *output = summing->output;

	summing->output = sched->exchange->gpu.buffer;
	return await_last_output(sched, operation) ?:
	       berth_gpu_rows_sum(sched, summing->tokens, describe_token, summing, copier->stream) ?:
	       berth_copier_finish(copier) ?:
	       queue_output(summing, output, operation->stream);
}

static int sum_micro_batch(struct summing *summing, size_t micro_batch, size_t first,
			   const struct operation *operation)
{
	struct berth_sched *sched = summing->sched;
	const struct exchange *exchange = sched->exchange;

	if (!summing->tokens)
		return 0;
	if (!summing->output || (!summing->weights && exchange->top_k && !exchange->ffn_sum))
		return fail(-EINVAL, "the weights or the output are NULL");
	summing->results = sched->data + results_at(sched, micro_batch, first);
	if (exchange->ffn_sum) {
		summing->rows = exchange->sender.sum_counts[micro_batch];
		summing->stride = exchange->row_bytes;
	} else {
		summing->rows = summing->tokens * sched->layout.shape.slots;
		summing->stride = sched->layout.shape.to_attention_bytes;
	}
	if (exchange->ffn_sum || exchange->sender.padded >> micro_batch & 1)
		summing->result_of_slot =
			exchange->sender.result_of_slot + micro_batch * sched->layout.slots;
	if (uses_kernels(exchange, operation->on_device))
		return sched->comm ? sum_on_stream(summing, micro_batch, operation->stream)
				   : sum_at_once(summing, operation);
	if (sched->on_device || operation->on_device)
		return sum_through_host(summing, operation);
	sum(summing);
	return 0;
}

static int combine_flagged(struct summing *summing, const struct operation *operation)
{
	struct berth_sched *sched = summing->sched;
	uint32_t micro_batch = 0;
	int ret = berth_await_flags(sched, &micro_batch, operation->timeout_ns);

	summing->tokens = sched->layout.shape.batch;
	if (!ret)
		ret = sum_micro_batch(summing, micro_batch, 0, operation);
	return ret ? ret : berth_clear_flags(sched, micro_batch);
}

static int check_no_rows_missing(struct berth_sched *sched, uint64_t round)
{
	for (struct peer *peer = sched->peers; peer < peers_end(sched); peer++)
		if (has_rows(sched, peer, round) && unlikely(peer->round_info.lacks_rows))
			return fail(
				-EBADMSG,
				"rank %d left out rows of this round, since it lacks their layer or expert%s",
				peer->rank,
				sched->exchange->ffn_sum ? ", or their weights were damaged" : "");
	return 0;
}

static int combine_round(void *arg, const struct operation *operation)
{
	struct summing *summing = arg;
	struct berth_sched *sched = summing->sched;
	struct sender *sender = &sched->exchange->sender;
	uint64_t round = sender->combined;
	size_t micro_batch = round % sched->layout.shape.micro_batches;
	int ret;

	if (round == sender->dispatched)
		return fail(-EINVAL, "no round is in flight; dispatch one first");
	if (sched->exchange->ffn_sum && summing->weights)
		return fail(
			-EINVAL,
			"with BERTH_EXCHANGE_FFN_SUM, give the weights to the dispatch and not to the combine");
	summing->tokens = sender->round_infos[micro_batch].tokens;
	ret = await_results(sched, micro_batch, operation);
	if (!ret)
		ret = check_no_rows_missing(sched, round);
	if (!ret)
		ret = sum_micro_batch(summing, micro_batch, sender->round_infos[micro_batch].first,
				      operation);
	if (ret && ret != -EBADMSG)
		return ret;
	for (struct peer *peer = sched->peers; peer < peers_end(sched); peer++)
		if (has_rows(sched, peer, round))
			peer_count_round(peer);
	store_release(&sched->control->context.attention.micro_batch_id, micro_batch);
	sched->exchange->failover.resent = false;
	sender->combined++;
	return ret;
}

int berth_exchange_combine(struct berth_sched *sched, const float *weights, void *output,
			   const struct berth_op_opts *opts, int64_t timeout_ns)
{
	struct summing summing = { .sched = sched, .weights = weights, .output = output };
	struct operation operation = { .timeout_ns = timeout_ns };
	int ret = berth_exchange_enter(sched, BERTH_SCHED_ATTENTION, __func__, output, opts,
				       &operation);

	if (ret)
		return ret;
	return sched_leave(sched,
			   sched->comm ? run_operation(sched, &operation, combine_round, &summing)
				       : combine_flagged(&summing, &operation));
}
