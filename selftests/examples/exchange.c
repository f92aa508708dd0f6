// SPDX-License-Identifier: MIT
/* One token goes to two experts and back: berth run -n 2 -- build/examples/exchange */
#include <stdio.h>

#include <berth.h>

enum {
	HIDDEN = 256,
	EXPERTS = 4,
	TOP_K = 2
};

/* A bf16 is the upper half of a float. */
union f32 {
	float value;
	uint32_t bits;
};

static float widen(uint16_t half)
{
	return (union f32){ .bits = (uint32_t)half << 16 }.value;
}

static uint16_t narrow(float value)
{
	return (union f32){ .value = value }.bits >> 16;
}

static int attend(struct berth_sched *sched)
{
	uint16_t token[HIDDEN], output[HIDDEN];
	const int32_t experts[TOP_K] = { 1, 3 };
	const float weights[TOP_K] = { 0.25F, 0.75F };
	struct berth_dispatch dispatch = {
		.size = sizeof(dispatch), .tokens = token, .experts = experts, .count = 1
	};
	int ret;

	for (int i = 0; i < HIDDEN; i++)
		token[i] = narrow(2);
	ret = berth_exchange_dispatch(sched, &dispatch, NULL, BERTH_FOREVER);
	if (!ret)
		ret = berth_exchange_combine(sched, weights, output, NULL, BERTH_FOREVER);
	if (!ret)
		printf("the token came back as %g\n", widen(output[HIDDEN - 1]));
	return ret;
}

/* Expert E multiplies by E. */
static void run_expert(int64_t expert, const uint16_t *input, uint16_t *output)
{
	for (int i = 0; i < HIDDEN; i++)
		output[i] = narrow((float)expert * widen(input[i]));
}

static int serve(struct berth_sched *sched)
{
	struct berth_batch batch = { .size = sizeof(batch) };
	int ret = berth_exchange_batch(sched, NULL, &batch, NULL, BERTH_FOREVER);

	for (uint32_t group = 0, row = 0; !ret && group < batch.groups; group++)
		for (int64_t i = 0; i < batch.group_list[group].rows; i++, row++)
			run_expert(batch.group_list[group].expert, batch.inputs[row],
				   batch.outputs[row]);
	return ret ? ret : berth_exchange_return(sched, NULL, NULL, BERTH_FOREVER);
}

static int open_context(struct berth_comm *comm, struct berth_sched **sched)
{
	enum berth_sched_mode mode =
		berth_comm_rank(comm) ? BERTH_SCHED_FFN : BERTH_SCHED_ATTENTION;
	struct berth_sched_shape shape = {
		.size = sizeof(shape),
		.sessions = 1,
		.micro_batches = 1,
		.batch = 1,
		.slots = TOP_K,
		.experts = EXPERTS,
		.to_ffn_bytes = 2 * HIDDEN,
		.to_attention_bytes = 2 * HIDDEN,
	};
	struct berth_sched_opts opts = { .size = sizeof(opts), .comm = comm };
	struct berth_exchange_opts model = { .size = sizeof(model),
					     .hidden = HIDDEN,
					     .type = BERTH_BF16 };
	int ret = berth_sched_create(mode, &shape, &opts, BERTH_FOREVER, sched);

	if (!ret)
		ret = berth_sched_init(*sched, BERTH_FOREVER);
	return ret ? ret : berth_exchange_init(*sched, &model, BERTH_FOREVER);
}

int main(void)
{
	/* With one FFN rank, an expert's local number is its own. */
	struct berth_comm_opts pair = { .size = sizeof(pair), .ranks = 2 };
	struct berth_sched *sched = NULL;
	struct berth_comm *comm = NULL;
	int ret = berth_comm_join(&pair, 30 * BERTH_SEC, &comm);

	if (!ret)
		ret = open_context(comm, &sched);
	if (!ret)
		ret = berth_comm_rank(comm) ? serve(sched) : attend(sched);
	if (!ret)
		ret = berth_barrier(comm, NULL, BERTH_FOREVER);
	if (ret)
		fprintf(stderr, "%s\n", berth_last_error());
	berth_sched_close(sched);
	berth_comm_close(comm);
	return ret ? 1 : 0;
}
