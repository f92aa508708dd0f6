// SPDX-License-Identifier: MIT
/* A schedule context by itself, as torch_npu's holder has it: build/examples/context */
#include <stdio.h>

#include <berth.h>

enum {
	SESSIONS = 2,
	SLOTS = 2
};

/* Of a micro-batch of one token. */
struct descriptor {
	int32_t flag, layer, experts[SLOTS];
};

/* The layout keeps addresses as numbers. */
static void *at(uint64_t address)
{
	return (void *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr) */
}

/* A session would do this from its own process, after writing its rows. */
static void submit(const struct berth_sched_context *context, int session)
{
	struct descriptor *all = at(context->ffn.token_info_buf);

	all[session].layer = 7;
	all[session].experts[0] = session;
	all[session].experts[1] = 3;
	__atomic_store_n(&all[session].flag, 1, __ATOMIC_RELEASE);
}

static void show(const struct berth_sched_context *context)
{
	const int32_t *sessions = at(context->ffn.session_ids_buf);
	const int32_t *layers = at(context->ffn.layer_ids_buf);
	const int32_t *experts = at(context->ffn.expert_ids_buf);

	for (size_t i = 0; i < context->ffn.out_num; i++)
		printf("session %d, layer %d: experts %d and %d\n", sessions[i], layers[i],
		       experts[i * SLOTS], experts[i * SLOTS + 1]);
}

int main(void)
{
	struct berth_sched_shape shape = {
		.size = sizeof(shape),
		.sessions = SESSIONS, /* session_num */
		.micro_batches = 1, /* micro_batch_num */
		.batch = 1, /* micro_batch_size */
		.slots = SLOTS, /* selected_expert_num */
		.experts = 4, /* expert_num */
		.to_ffn_bytes = 512, /* attn_to_ffn_token_size */
		.to_attention_bytes = 512, /* ffn_to_attn_token_size */
	};
	struct berth_sched_context *context;
	struct berth_sched *sched = NULL;
	int failed = berth_sched_create(BERTH_SCHED_FFN, &shape, NULL, 0, &sched) ||
		     berth_sched_init(sched, 0) || berth_sched_get_context(sched, &context);

	for (int session = 0; !failed && session < SESSIONS; session++)
		submit(context, session);
	failed = failed || berth_sched_notify(sched) || berth_sched_ffn(sched, 0, 10 * BERTH_SEC);
	if (failed)
		fprintf(stderr, "%s\n", berth_last_error());
	else
		show(context);
	berth_sched_close(sched);
	return failed;
}
