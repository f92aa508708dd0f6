/* SPDX-License-Identifier: MIT */
/*
 * Random rounds between any ranks, with every bit of every output checked. The
 * attention ranks are the last, so that a session is never its rank.
 */
#ifndef BERTH_TEST_SCHED_MODEL_H
#define BERTH_TEST_SCHED_MODEL_H

#include "support.h"

#define MAX_REPLICAS 3

struct model {
	uint32_t sessions, micro_batches, batch, top_k, shared, routed, hidden, type, flags;
	uint32_t layers, group_size;
	int rounds, threads;
	bool replicas, smoothing, packed, padding;
	/*
	 * If set, every expert has MAX_REPLICAS replicas, and FFN rank 0 is killed in this batch,
	 * counted from 1. With @second_loss, FFN rank 1 then leaves in its first resent batch.
	 */
	int fatal_batch;
	bool second_loss;
	/* Rounds go on until replace_each_rank() has had enough. It needs @layers. */
	bool newcomers;
};

enum {
	SET_UP,
	ENOUGH = 8 /* past the flags that the tests have for themselves */
};

/* How a rank reaches memory. By default all of it is the host's. */
struct memory {
	struct berth_sched_opts opts;
	const struct berth_op_opts *on_rows, *on_outputs;
	void *(*alloc)(TESTER, size_t bytes);
	void (*free)(void *memory);
	/* For the caller's rows, and for those that a batch points to. */
	void (*copy_rows)(TESTER, void *to, const void *from, size_t bytes);
	void (*copy_window)(TESTER, void *to, const void *from, size_t bytes);
};

struct player {
	struct model model;
	struct memory memory;
	struct berth_sched *sched;
	uint32_t ffn_ranks, index, slots, experts;
	size_t row_bytes;
	float *smoothing;
};

static inline void *zeroed(TESTER, size_t bytes)
{
	void *memory = calloc(1, bytes + 1);

	CHECK(memory);
	return memory;
}

static inline void copy_on_host(TESTER, void *to, const void *from, size_t bytes)
{
	memcpy(to, from, bytes);
}

#define HOST_MEMORY                                  \
	((struct memory){ .alloc = zeroed,           \
			  .free = free,              \
			  .copy_rows = copy_on_host, \
			  .copy_window = copy_on_host })

static inline bool is_fp8(const struct model *model)
{
	return model->flags & BERTH_EXCHANGE_FP8;
}

/* How many scales a row has. */
static inline size_t scales_of(const struct model *model)
{
	return model->flags & (BERTH_EXCHANGE_INT8 | BERTH_EXCHANGE_FP8)
		       ? count_scales(is_fp8(model), model->hidden)
		       : 0;
}

/* @input is as it arrives: int8 or FP8 if it has @scales, and else of the model's type. */
static inline void run_expert(const struct model *model, int expert, int layer, const void *input,
			      const float *scales, void *output)
{
	for (size_t i = 0; i < model->hidden; i++) {
		float value = !scales ? get_value(model->type, input, i)
			      : is_fp8(model)
				      ? from_fp8(((const uint8_t *)input)[i]) * scales[i / BLOCK]
				      : (float)((const int8_t *)input)[i] * *scales;

		set_value(model->type, output, i, fmaf(value, (float)expert + 1, (float)layer));
	}
}

static inline uint32_t replicas_of(const struct player *player, uint32_t expert)
{
	return player->model.fatal_batch || player->model.newcomers ? MAX_REPLICAS
								    : 1 + expert % MAX_REPLICAS;
}

/* Replica R of expert E is on FFN rank E + R, as local expert E + rank. */
static inline int32_t *new_placement(TESTER, const struct player *player)
{
	int32_t *table =
		zeroed(_metadata, player->experts * (1 + 2 * MAX_REPLICAS) * sizeof(*table));

	for (uint32_t expert = 0; expert < player->experts; expert++) {
		int32_t *row = table + expert * (1 + 2 * MAX_REPLICAS);

		*row++ = replicas_of(player, expert);
		for (uint32_t i = 0; i < replicas_of(player, expert); i++, row += 2) {
			row[0] = (expert + i) % player->ffn_ranks;
			row[1] = (expert + row[0]) % player->experts;
		}
	}
	return table;
}

/* The FFN rank that runs @expert for @session. @lost has a bit for each rank that is gone. */
static inline uint32_t rank_of(const struct player *player, uint32_t expert, uint32_t session,
			       uint32_t lost)
{
	uint32_t replicas = player->model.replicas ? replicas_of(player, expert) : 1, rank;

	do
		rank = (expert + session++ % replicas) % player->ffn_ranks;
	while (lost >> rank & 1);
	return rank;
}

struct round {
	struct berth_dispatch dispatch;
	char *tokens;
	int32_t *experts;
	float *weights;
	void *rows; /* the tokens, in the rank's kind of memory */
};

static inline void make_round(TESTER, const struct player *player, struct round *round, int number,
			      uint64_t *state)
{
	const struct model *model = &player->model;
	uint32_t count = number % 3 ? next_random(state) % (model->batch + 1) : model->batch;
	void *rows = round->rows;

	for (size_t i = 0; i < count * model->hidden; i++)
		set_value(model->type, round->tokens, i, random_float(state));
	for (size_t i = 0; i < count * model->top_k; i++) {
		round->experts[i] = next_random(state) % model->routed;
		round->weights[i] = random_float(state);
		/* A round may have no padding, some, or nothing else. */
		if (model->padding && (int)(next_random(state) % 4) < number % 5) {
			round->experts[i] = BERTH_NO_EXPERT;
			round->weights[i] = NAN;
		}
	}
	if (!player->memory.on_rows && next_random(state) % 2)
		OK(berth_exchange_reserve(player->sched, count, &rows));
	player->memory.copy_rows(_metadata, rows, round->tokens, count * player->row_bytes);
	round->dispatch.tokens = rows;
	round->dispatch.count = count;
	round->dispatch.layer = model->layers ? number % model->layers : (uint32_t)number;
}

static inline bool is_right(TESTER, const struct player *player, const struct round *round,
			    size_t token, const char *output, uint32_t lost)
{
	const struct model *model = &player->model;
	char *results = zeroed(_metadata, (player->slots + 2) * player->row_bytes);
	char *expected = results + player->slots * player->row_bytes;
	int8_t *quantised = (int8_t *)expected + player->row_bytes;
	float weights[64], scales[64];
	uint32_t ranks[64], count = 0;
	bool is_same;

	for (size_t slot = 0; slot < player->slots; slot++) {
		size_t at = token * model->top_k + slot;
		int expert = slot < model->top_k ? round->experts[at]
						 : (int)(model->routed + slot - model->top_k);
		const void *input = round->tokens + token * player->row_bytes;

		if (expert == BERTH_NO_EXPERT)
			continue;
		ranks[count] = rank_of(player, expert, player->index, lost);
		weights[count] = slot < model->top_k ? round->weights[at] : 1;
		if (scales_of(model)) {
			reference_quantise(model->type, is_fp8(model), quantised, scales, input,
					   model->smoothing
						   ? player->smoothing + expert * model->hidden
						   : NULL,
					   model->hidden);
			input = quantised;
		}
		run_expert(model, expert, round->dispatch.layer, input,
			   scales_of(model) ? scales : NULL, results + count++ * player->row_bytes);
	}
	if (model->flags & BERTH_EXCHANGE_FFN_SUM)
		reference_combine_by_rank(model->type, expected, results, ranks, weights, count,
					  count, model->hidden);
	else
		reference_combine(model->type, expected, results, model->hidden, weights, count,
				  count, model->hidden);
	is_same = !memcmp(expected, output, player->row_bytes);
	free(results);
	return is_same;
}

/* All of a round's tokens were routed around the same ranks, which must since be known as gone. */
static inline void check_round(TESTER, const struct player *player, const struct round *round,
			       const char *output)
{
	uint32_t gone = 0;
	bool matches = false;

	for (int i = 0; player->model.fatal_batch && i < 2; i++)
		if (peer_of(_metadata, player->sched, i).flags & BERTH_SCHED_PEER_IS_GONE)
			gone |= 1U << i;
	for (uint32_t lost = 0; !matches && lost <= gone; lost++) {
		matches = !(lost & ~gone);
		for (size_t token = 0; matches && token < round->dispatch.count; token++)
			matches = is_right(_metadata, player, round, token,
					   output + token * player->row_bytes, lost);
	}
	CHECK(matches);
}

static inline void count_round(uint32_t rank)
{
	__atomic_fetch_add(&shared->values[rank], 1, __ATOMIC_SEQ_CST);
}

/* The second call waits for a newcomer. */
#define OK_ONCE_REPLACED(model, call)                                                           \
	do {                                                                                    \
		int first = (call);                                                             \
                                                                                                \
		OK(first && (model)->newcomers && strstr(berth_last_error(), "no replica left") \
			   ? (call)                                                             \
			   : first);                                                            \
	} while (0)

static inline void attend(TESTER, struct player *player)
{
	const struct model *model = &player->model;
	const struct memory *memory = &player->memory;
	size_t bytes = model->batch * player->row_bytes;
	int32_t *placement = model->replicas ? new_placement(_metadata, player) : NULL;
	struct round *rounds = zeroed(_metadata, model->micro_batches * sizeof(*rounds)), *round;
	char *output = zeroed(_metadata, bytes);
	void *rows = memory->alloc(_metadata, bytes);
	uint64_t state = test_seed() + player->index;
	bool ffn_sum = model->flags & BERTH_EXCHANGE_FFN_SUM;

	player->smoothing = zeroed(_metadata, player->experts * model->hidden * sizeof(float));
	for (size_t i = 0; i < player->experts * model->hidden; i++)
		player->smoothing[i] = 2 + random_float(&state);
	for (round = rounds; round < rounds + model->micro_batches; round++) {
		round->tokens = zeroed(_metadata, bytes);
		round->experts = zeroed(_metadata, model->batch * model->top_k * sizeof(int32_t));
		round->weights = zeroed(_metadata, model->batch * model->top_k * sizeof(float));
		round->rows = memory->alloc(_metadata, bytes);
		round->dispatch =
			*DISPATCH(.tokens = round->rows, .experts = round->experts,
				  .placement = placement, .replicas = placement ? MAX_REPLICAS : 0,
				  .smoothing = model->smoothing ? player->smoothing : NULL,
				  .weights = ffn_sum ? round->weights : NULL);
	}
	CHECK(model->micro_batches);
	for (int sent = 0, done = 0, last = model->rounds; done < last;) {
		if (model->newcomers && !announced(ENOUGH))
			last = sent + 2;
		if (sent < last && sent - done < (int)model->micro_batches &&
		    (sent == done || next_random(&state) % 3)) {
			round = &rounds[sent % model->micro_batches];
			make_round(_metadata, player, round, sent++, &state);
			OK_ONCE_REPLACED(model,
					 berth_exchange_dispatch(player->sched, &round->dispatch,
								 memory->on_rows, PATIENCE));
			continue;
		}
		round = &rounds[done % model->micro_batches];
		OK_ONCE_REPLACED(model, berth_exchange_combine(player->sched,
							       ffn_sum ? NULL : round->weights,
							       rows, memory->on_rows, PATIENCE));
		if (!model->newcomers)
			ASSERT_EQ(done % model->micro_batches,
				  context_of(_metadata, player->sched)->attention.micro_batch_id);
		done++;
		memory->copy_rows(_metadata, output, rows, bytes);
		check_round(_metadata, player, round, output);
		count_round(player->ffn_ranks + player->index);
	}
	for (round = rounds; round < rounds + model->micro_batches; round++) {
		free(round->tokens);
		free(round->experts);
		free(round->weights);
		memory->free(round->rows);
	}
	memory->free(rows);
	free(player->smoothing);
	free(placement);
	free(rounds);
	free(output);
}

/* Checks that the row belongs here, and returns its global expert. */
static inline int expert_of(TESTER, const struct player *player, const struct berth_batch *batch,
			    size_t row, int64_t key)
{
	const struct model *model = &player->model;
	uint32_t locals =
		model->replicas ? player->experts : (player->experts - 1) / player->ffn_ranks + 1;
	uint32_t local = key % locals, expert;

	ASSERT_EQ(model->layers ? batch->layers[row] : 0, key / locals);
	if (!model->layers)
		ASSERT_EQ(batch->layers[row] % model->micro_batches, batch->micro_batches[row]);
	if (!model->replicas)
		return local * player->ffn_ranks + player->index;
	expert = (local + player->experts - player->index) % player->experts;
	if (!model->fatal_batch && !model->newcomers)
		ASSERT_EQ(rank_of(player, expert, batch->sessions[row], 0), player->index);
	return expert;
}

static inline void run_batch(TESTER, const struct player *player, const struct berth_batch *batch,
			     char *inputs, char *results)
{
	const struct model *model = &player->model;
	const struct memory *memory = &player->memory;
	size_t bytes = scales_of(model) ? model->hidden : player->row_bytes, row = 0;
	char *input = zeroed(_metadata, 2 * player->row_bytes), *output = input + player->row_bytes;

	for (const struct berth_expert_group *group = batch->group_list;
	     group < batch->group_list + batch->groups; group++) {
		int64_t last = -1;

		CHECK(group->rows > 0 &&
		      (group == batch->group_list || group[-1].expert < group->expert));
		for (int64_t i = 0; i < group->rows; i++, row++) {
			int64_t order = ((int64_t)batch->sessions[row] * model->batch +
					 batch->tokens[row]) *
						player->slots +
					batch->slots[row];

			CHECK(order > last);
			last = order;
			if (model->packed)
				memory->copy_rows(_metadata, input, inputs + row * bytes, bytes);
			else
				memory->copy_window(_metadata, input, batch->inputs[row], bytes);
			run_expert(model, expert_of(_metadata, player, batch, row, group->expert),
				   batch->layers[row], input,
				   scales_of(model) ? batch->scales + row * scales_of(model) : NULL,
				   output);
			if (model->packed)
				memory->copy_rows(_metadata, results + row * player->row_bytes,
						  output, player->row_bytes);
			else
				memory->copy_window(_metadata, batch->outputs[row], output,
						    player->row_bytes);
		}
	}
	ASSERT_EQ(row, batch->rows);
	free(input);
}

static inline void serve(TESTER, const struct player *player)
{
	const struct model *model = &player->model;
	const struct memory *memory = &player->memory;
	size_t bytes = (size_t)model->sessions * model->batch * player->slots * player->row_bytes;
	char *inputs = model->packed ? memory->alloc(_metadata, bytes) : NULL;
	char *results = model->packed ? memory->alloc(_metadata, bytes) : NULL;
	const struct berth_op_opts *opts = model->packed ? memory->on_rows : memory->on_outputs;
	struct berth_batch batch = { .size = sizeof(batch) };
	int ret, batches = 0;

	while ((ret = berth_exchange_batch(player->sched, inputs, &batch, opts, PATIENCE)) !=
		       -ENOTCONN ||
	       (model->newcomers && !announced(ENOUGH))) {
		if (ret == -ENOTCONN)
			continue;
		if (ret == -EPIPE || (ret == -ECONNRESET && model->newcomers)) {
			OK(berth_sched_drop(player->sched, BERTH_ANY_PEER));
			continue;
		}
		OK(ret);
		if (player->index == 0 && ++batches == model->fatal_batch)
			raise(SIGKILL);
		if (player->index == 1 && model->second_loss &&
		    (batch.flags & BERTH_BATCH_IS_RESENT))
			break;
		run_batch(_metadata, player, &batch, inputs, results);
		OK(berth_exchange_return(player->sched, results, opts, PATIENCE));
		if (batch.rows)
			count_round(player->index);
	}
	/* Even a round with no rows for this rank has come, and only once. */
	for (uint32_t session = 0;
	     ret == -ENOTCONN && !model->newcomers && session < model->sessions; session++)
		ASSERT_EQ((uint64_t)model->rounds,
			  peer_of(_metadata, player->sched, session).rounds);
	memory->free(inputs);
	memory->free(results);
}

static inline uint32_t row_room(size_t bytes)
{
	return (bytes + ROW - 1) / ROW * ROW;
}

/* A death fails a collective that another rank is still in, so a barrier would not do. */
static inline void await_all_set_up(TESTER, int ranks)
{
	announce(SET_UP);
	EVENTUALLY(announced(SET_UP) % ranks == 0);
}

static inline void play(TESTER, struct berth_comm *comm, struct model model, struct memory memory)
{
	uint32_t rank = berth_comm_rank(comm), ffn_ranks = berth_comm_ranks(comm) - model.sessions;
	struct player player = {
		.model = model,
		.memory = memory,
		.ffn_ranks = ffn_ranks,
		.index = rank < ffn_ranks ? rank : rank - ffn_ranks,
		.slots = model.top_k + model.shared,
		.experts = model.routed + model.shared,
		.row_bytes = model.hidden * value_bytes(model.type),
	};
	struct berth_pool_opts threads = { .size = sizeof(threads), .threads = model.threads ?: 1 };
	struct berth_pool_info info = { .size = sizeof(info) };
	struct berth_pool *pool;
	int ret;

	memory.opts.size = sizeof(memory.opts);
	memory.opts.comm = comm;
	memory.opts.flags |= model.newcomers ? BERTH_SCHED_NEWCOMERS : 0;
	OK(berth_pool_create(&threads, &pool));
	player.sched =
		new_context(_metadata, rank < ffn_ranks ? FFN : ATTENTION,
			    SHAPE(model.sessions, model.micro_batches, model.batch, player.slots,
				  player.experts,
				  row_room(scales_of(&model) ? model.hidden + 4 * scales_of(&model)
							     : player.row_bytes),
				  row_room(player.row_bytes)),
			    &memory.opts);
	OK(berth_exchange_init(player.sched,
			       MODEL(model.flags, pool, model.hidden, model.type, model.shared,
				     model.replicas ? player.experts : 0, model.layers,
				     model.group_size),
			       PATIENCE));
	if (model.fatal_batch)
		await_all_set_up(_metadata, berth_comm_ranks(comm));
	if (rank < ffn_ranks)
		serve(_metadata, &player);
	else
		attend(_metadata, &player);
	/* Nobody awaits a round with no rows: it may be on a stream, or its peer gone. */
	ret = berth_comm_synchronize(info_of(_metadata, player.sched).comm, PATIENCE);
	OK((rank < ffn_ranks && ret == -EPIPE) || (model.fatal_batch && ret == -ECONNRESET) ? 0
											    : ret);
	berth_sched_close(player.sched);
	OK(berth_pool_get_info(pool, &info));
	ASSERT_EQ(model.threads > 1, !!(info.flags & BERTH_POOL_IS_STARTED));
	berth_pool_close(pool);
}

static inline void await_rounds_on_all(TESTER, int ranks)
{
	for (int rank = 0; rank < ranks; rank++) {
		uint64_t *rounds = &shared->values[rank];
		uint64_t before = __atomic_load_n(rounds, __ATOMIC_SEQ_CST);

		EVENTUALLY(__atomic_load_n(rounds, __ATOMIC_SEQ_CST) > before + 1);
	}
}

/* Kills each rank in turn, wherever it is in a round, and starts a newcomer in its place. */
static inline void replace_each_rank(TESTER, int ranks, child_fn member, child_fn newcomer)
{
	pid_t pids[BERTH_RANKS_MAX];

	NEEDS(robust_list);
	for (int rank = 0; rank < ranks; rank++)
		pids[rank] = spawn(_metadata, member, rank);
	for (int rank = 0; rank < ranks; rank++) {
		await_rounds_on_all(_metadata, ranks);
		kill_and_reap(_metadata, pids[rank]);
		pids[rank] = spawn(_metadata, newcomer, rank);
	}
	await_rounds_on_all(_metadata, ranks);
	announce(ENOUGH);
	for (int rank = 0; rank < ranks; rank++)
		reap(_metadata, pids[rank]);
}

#endif
