// SPDX-License-Identifier: MIT
#include <stdio.h>
#include <stdlib.h>

#include <berth/exchange.h>

#include "sched.h"

struct round {
	struct berth_sched *sched;
	struct berth_dispatch dispatch;
};

static void check(int ret)
{
	if (ret) {
		fprintf(stderr, "%s\n", berth_last_error());
		exit(1);
	}
}

struct round *round_prepare(int rank, size_t count, uint16_t **tokens)
{
	static struct berth_sched_opts opts = { .size = sizeof(opts) };
	static struct round rounds[MAX_TOKENS + 1];
	const struct berth_comm_opts group = { .size = sizeof(group), .group = "exchange" };
	const struct berth_exchange_opts model = { sizeof(model), .hidden = HIDDEN,
						   .type = BERTH_BF16 };
	const struct berth_sched_shape shape = {
		.size = sizeof(shape),
		.sessions = 1,
		.micro_batches = 1,
		.batch = count,
		.slots = TOP_K,
		.experts = EXPERTS,
		.to_ffn_bytes = ROW_BYTES,
		.to_attention_bytes = ROW_BYTES,
	};
	struct round *round = &rounds[count];

	if (!opts.comm)
		check(berth_comm_join(&group, 30 * BERTH_SEC, &opts.comm));
	check(berth_sched_create(rank ? BERTH_SCHED_FFN : BERTH_SCHED_ATTENTION, &shape, &opts,
				 BERTH_FOREVER, &round->sched));
	check(berth_sched_init(round->sched, BERTH_FOREVER));
	check(berth_exchange_init(round->sched, &model, BERTH_FOREVER));
	*tokens = big_buffer(count * ROW_BYTES);
	round->dispatch = (struct berth_dispatch){ sizeof(round->dispatch), .tokens = *tokens,
						   .count = count };
	return round;
}

void round_attend(struct round *round, const int32_t *experts, const float *weights,
		  uint16_t *output)
{
	round->dispatch.experts = experts;
	check(berth_exchange_dispatch(round->sched, &round->dispatch, NULL, BERTH_FOREVER));
	check(berth_exchange_combine(round->sched, weights, output, NULL, BERTH_FOREVER));
}

void round_serve(struct round *round)
{
	struct berth_batch batch = { .size = sizeof(batch) };

	check(berth_exchange_batch(round->sched, NULL, &batch, NULL, BERTH_FOREVER));
	for (size_t group = 0, row = 0; group < batch.groups; group++)
		for (int64_t i = 0; i < batch.group_list[group].rows; i++, row++)
			run_expert(batch.group_list[group].expert, batch.inputs[row],
				   batch.outputs[row]);
	check(berth_exchange_return(round->sched, NULL, NULL, BERTH_FOREVER));
}
