// SPDX-License-Identifier: MIT
/* The token exchange. Values are small whole numbers, so that every sum is exact in bf16. */
#include "soak.h"

enum {
	HIDDEN = 256,
	EXPERTS = 8,
	TOP_K = 3,
	BATCH = 16,
	IN_FLIGHT = 2
};

struct tokens {
	uint16_t rows[BATCH][HIDDEN];
	int32_t experts[BATCH][TOP_K];
	float weights[BATCH][TOP_K];
	uint32_t count;
};

union f32 {
	float value;
	uint32_t bits;
};

static uint16_t narrow(float value)
{
	return (union f32){ .value = value }.bits >> 16;
}

static float widen(uint16_t value)
{
	return (union f32){ .bits = (uint32_t)value << 16 }.value;
}

static float run_expert(int64_t expert, uint16_t value)
{
	return widen(value) + (float)expert;
}

static int serve(struct job *job, int sessions, int rounds)
{
	struct berth_batch batch = { .size = sizeof(batch) };

	while (rounds--) {
		uint32_t row = 0;

		TRY(berth_exchange_batch(job->sched, NULL, &batch, NULL, timeout));
		for (uint32_t i = 0; i < batch.groups; i++) {
			int64_t expert = batch.group_list[i].expert * (job->ranks - sessions) +
					 job->rank - sessions;

			for (int64_t left = batch.group_list[i].rows; left; left--, row++) {
				const uint16_t *input = batch.inputs[row];
				uint16_t *output = batch.outputs[row];

				for (int at = 0; at < HIDDEN; at++)
					output[at] = narrow(run_expert(expert, input[at]));
			}
		}
		TRY(berth_exchange_return(job->sched, NULL, NULL, timeout));
	}
	return 0;
}

static int dispatch(struct job *job, struct tokens *tokens)
{
	struct berth_dispatch what = { .size = sizeof(what),
				       .tokens = tokens->rows,
				       .experts = *tokens->experts,
				       .count = below(&own_random, BATCH + 1) };

	tokens->count = what.count;
	for (uint32_t token = 0; token < tokens->count; token++) {
		int first = below(&own_random, EXPERTS);

		for (int at = 0; at < HIDDEN; at++)
			tokens->rows[token][at] = narrow((float)below(&own_random, 32));
		for (int slot = 0; slot < TOP_K; slot++) {
			tokens->experts[token][slot] = (first + 3 * slot) % EXPERTS;
			tokens->weights[token][slot] = (float)(1 + below(&own_random, 2));
		}
	}
	TRY(berth_exchange_dispatch(job->sched, &what, NULL, timeout));
	return 0;
}

static int combine(struct job *job, const struct tokens *tokens)
{
	uint16_t wanted[BATCH][HIDDEN];

	TRY(berth_exchange_combine(job->sched, *tokens->weights, incoming, NULL, timeout));
	for (uint32_t token = 0; token < tokens->count; token++) {
		for (int at = 0; at < HIDDEN; at++) {
			float sum = 0;

			for (int slot = 0; slot < TOP_K; slot++)
				sum += tokens->weights[token][slot] *
				       run_expert(tokens->experts[token][slot],
						  tokens->rows[token][at]);
			wanted[token][at] = narrow(sum);
		}
	}
	expect_bytes("a combined round", incoming, wanted, tokens->count * sizeof(*wanted));
	return 0;
}

static int attend(struct job *job, int rounds)
{
	static struct tokens in_flight[IN_FLIGHT];
	int ret = 0;

	for (int sent = 0, combined = 0; !ret && combined < rounds;)
		ret = sent < rounds && sent < combined + IN_FLIGHT
			      ? dispatch(job, &in_flight[sent++ % IN_FLIGHT])
			      : combine(job, &in_flight[combined++ % IN_FLIGHT]);
	return ret;
}

int step_exchange(struct job *job)
{
	int sessions = 1 + below(&job->random, job->ranks - 1);
	int rounds = 1 + below(&job->random, 12), ret;
	enum berth_sched_mode mode = job->rank < sessions ? BERTH_SCHED_ATTENTION : BERTH_SCHED_FFN;
	const struct berth_sched_shape shape = {
		.size = sizeof(shape),
		.sessions = sessions,
		.micro_batches = IN_FLIGHT,
		.batch = BATCH,
		.slots = TOP_K,
		.experts = EXPERTS,
		.to_ffn_bytes = HIDDEN * sizeof(uint16_t),
		.to_attention_bytes = HIDDEN * sizeof(uint16_t),
	};
	const struct berth_sched_opts opts = { .size = sizeof(opts), .comm = job->comm };
	const struct berth_exchange_opts model = {
		.size = sizeof(model), .pool = pool, .hidden = HIDDEN, .type = BERTH_BF16
	};

	TRY(berth_sched_create(mode, &shape, &opts, timeout, &job->sched));
	TRY(berth_sched_init(job->sched, timeout));
	TRY(berth_exchange_init(job->sched, &model, timeout));
	ret = mode == BERTH_SCHED_FFN ? serve(job, sessions, rounds) : attend(job, rounds);
	if (ret)
		return ret;
	TRY(berth_barrier(job->comm, NULL, timeout));
	return 0;
}
