// SPDX-License-Identifier: MIT
/*
 * One mixture-of-experts layer in the shape of Granite 3.1 1B, with made-up weights.
 * The first half of the ranks play attention, and the rest hold the experts.
 *
 *	berth run -n 2 -- build/examples/moe [ROUNDS [TOKENS [POLICY...]]]
 *
 * "berth run" derives each rank's policy. With its --no-bind, give the roles their own,
 * such as attention,cpu-cores=0-3 ffn,numa-node=1.
 * While it runs, "berth sched show JOB.RANK" tells who is waiting for whom.
 */
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <berth.h>
#include <berth/exchange.h>

enum {
	HIDDEN = 1024,
	WIDTH = 512,
	EXPERTS = 32,
	TOP_K = 8,
	IN_FLIGHT = 2,
	MAX_TOKENS = 64,
	MAX_ROWS = 16, /* that an expert works on at once */
	/* An expert's gate and up matrices, and then its down matrix. */
	DOWN = 2 * WIDTH * HIDDEN,
	EXPERT_SIZE = DOWN + HIDDEN * WIDTH,
};

#define PATIENCE (300 * BERTH_SEC)

typedef uint16_t bf16;

union f32 {
	float value;
	uint32_t bits;
};

static int rank, ranks, rounds = 40, tokens = 8;

static int check(int ret)
{
	if (ret < 0) {
		fprintf(stderr, "rank %d: %s\n", rank, berth_last_error());
		exit(1);
	}
	return ret;
}

static float widen(bf16 value)
{
	return (union f32){ .bits = (uint32_t)value << 16 }.value;
}

static bf16 narrow(float value)
{
	uint32_t bits = (union f32){ .value = value }.bits;

	return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/* Every weight and token is a function of its index, so any host can make it. */
static uint32_t noise(uint32_t index)
{
	index = (index ^ index >> 16) * 0x45d9f3b;
	index = (index ^ index >> 16) * 0x45d9f3b;
	return index ^ index >> 16;
}

/* Of either sign, and from 1/32 to 1/8. */
static bf16 seeded(uint32_t index)
{
	return 0x3d00 + (noise(index) & 0x80ff);
}

/* FFN ranks */

/* y = x times the transpose of w. */
struct matmul {
	const bf16 *w;
	const float *x;
	float *y;
	size_t rows, inner, columns;
};

/* The variants differ in how many partial sums they keep, for the compiler to vectorise. */
static inline __attribute__((always_inline)) int multiply(const struct matmul *m, size_t begin,
							  size_t end, size_t lanes)
{
	for (size_t column = begin; column < end; column++) {
		for (size_t row = 0; row < m->rows; row++) {
			const bf16 *w = m->w + column * m->inner;
			const float *x = m->x + row * m->inner;
			float sums[64] = { 0 };

			for (size_t k = 0; k < m->inner; k += lanes)
				for (size_t i = 0; i < lanes; i++)
					sums[i] += widen(w[k + i]) * x[k + i];
			for (size_t i = 1; i < lanes; i++)
				sums[0] += sums[i];
			m->y[row * m->columns + column] = sums[0];
		}
	}
	return 0;
}

#define VARIANT(n)                                                                            \
	static int by_##n(void *arg, const struct berth_task *task, size_t begin, size_t end) \
	{                                                                                     \
		(void)task;                                                                   \
		return multiply(arg, begin, end, n);                                          \
	}
VARIANT(8)
VARIANT(16)
VARIANT(64)

static berth_range_fn variants[] = { by_8, by_16, by_64 };
static const bf16 *weights;
static float state[MAX_ROWS][HIDDEN], gate_up[MAX_ROWS][2 * WIDTH], inner[MAX_ROWS][WIDTH];

/* SwiGLU, in place. */
static int run_expert(berth_range_fn variant, int64_t expert, size_t rows)
{
	const bf16 *w = weights + expert * EXPERT_SIZE;
	struct matmul up = { w, (float *)state, (float *)gate_up, rows, HIDDEN, 2 * WIDTH };
	struct matmul down = { w + DOWN, (float *)inner, (float *)state, rows, WIDTH, HIDDEN };
	int ret = berth_pool_for(NULL, up.columns, 8, variant, &up, NULL);

	for (size_t row = 0; row < rows; row++)
		for (int i = 0; i < WIDTH; i++)
			inner[row][i] = gate_up[row][i] / (1 + expf(-gate_up[row][i])) *
					gate_up[row][WIDTH + i];
	return ret ? ret : berth_pool_for(NULL, down.columns, 8, variant, &down, NULL);
}

static int fill_weights(void *data, const struct berth_task *task, size_t begin, size_t end)
{
	(void)task;
	for (size_t i = begin; i < end; i++)
		((bf16 *)data)[i] = seeded(i);
	return 0;
}

/* The first FFN rank on a host loads them, and the others map the same pages. */
static struct berth_region *share_weights(const char *job)
{
	struct berth_region_opts opts = { sizeof(opts), .flags = BERTH_REGION_SINGLE_WRITER };
	size_t count = (size_t)EXPERTS * EXPERT_SIZE;
	struct berth_region *region;
	int created;

	check(berth_region_create_or_attach(job, count * sizeof(bf16), &opts, PATIENCE, &region,
					    &created));
	weights = berth_region_data(region);
	if (created) {
		check(berth_pool_for(NULL, count, 4096, fill_weights, berth_region_data(region),
				     NULL));
		check(berth_region_publish(region));
	}
	printf("rank %d: %s the weights\n", rank, created ? "loaded" : "attached");
	return region;
}

static int try_variant(void *variant, int64_t *ns)
{
	(void)ns;
	return run_expert(*(berth_range_fn *)variant, 0, 2);
}

static berth_range_fn tune(void)
{
	const struct berth_tune_candidate candidates[] = {
		{ sizeof(*candidates), .name = "by8", .run = try_variant, .context = &variants[0] },
		{ sizeof(*candidates), .name = "by16", .run = try_variant,
		  .context = &variants[1] },
		{ sizeof(*candidates), .name = "by64", .run = try_variant,
		  .context = &variants[2] },
	};
	const struct berth_profile_layout layout = { sizeof(layout), .dtype = "BFloat16",
						     .shape = (int64_t[]){ WIDTH, HIDDEN },
						     .dimensions = 2 };
	struct berth_tune_winner winner = { .size = sizeof(winner) };
	char category[BERTH_CACHE_CATEGORY_MAX + 1], key[64];
	struct berth_cache *cache;
	size_t key_bytes;

	check(berth_cache_default(PATIENCE, &cache));
	check(berth_profile_category(NULL, "moe-expert-v1", category, sizeof(category)));
	check(berth_profile_key(&layout, 1, NULL, 0, key, sizeof(key), &key_bytes));
	check(berth_tune(cache, category, key, key_bytes, candidates, 3, NULL, PATIENCE, &winner));
	berth_cache_close(cache);
	printf("rank %d: %s that matmul %s is fastest\n", rank,
	       winner.flags & BERTH_TUNE_WAS_MEASURED ? "measured" : "remembered",
	       candidates[winner.index].name);
	return variants[winner.index];
}

/* It reads rows where they arrived, and writes results where they are wanted. */
static void run_batch(const struct berth_batch *batch, berth_range_fn variant)
{
	const void *const *inputs = batch->inputs;
	void *const *outputs = batch->outputs;

	for (uint32_t i = 0; i < batch->groups; i++) {
		/* The default placement deals the experts out in turn. */
		int64_t expert =
			batch->group_list[i].expert * (ranks - ranks / 2) + rank - ranks / 2;

		for (size_t left = batch->group_list[i].rows, rows; left; left -= rows) {
			rows = left < MAX_ROWS ? left : MAX_ROWS;
			for (size_t row = 0; row < rows; row++, inputs++)
				for (int k = 0; k < HIDDEN; k++)
					state[row][k] = widen(((const bf16 *)*inputs)[k]);
			check(run_expert(variant, expert, rows));
			for (size_t row = 0; row < rows; row++, outputs++)
				for (int k = 0; k < HIDDEN; k++)
					((bf16 *)*outputs)[k] = narrow(state[row][k]);
		}
	}
}

static void serve(struct berth_sched *sched, berth_range_fn variant)
{
	struct berth_batch batch = { .size = sizeof(batch) };
	int ret;

	while ((ret = berth_exchange_batch(sched, NULL, &batch, NULL, PATIENCE)) != -ENOTCONN) {
		if (ret == -EPIPE || ret == -ECONNRESET || ret == -EHOSTUNREACH) {
			/* An attention rank has finished, or died. The others go on. */
			check(berth_sched_drop(sched, BERTH_ANY_PEER));
			continue;
		}
		check(ret);
		run_batch(&batch, variant);
		check(berth_exchange_return(sched, NULL, NULL, PATIENCE));
	}
}

/* Attention ranks. Round R sends the tokens from R modulo 3 on, so a stale result would show. */

static bf16 input[MAX_TOKENS + 2][HIDDEN], output[MAX_TOKENS][HIDDEN];
static int32_t chosen[MAX_TOKENS + 2][TOP_K];
static float gates[MAX_TOKENS + 2][TOP_K];
static double expected[MAX_TOKENS + 2][HIDDEN];

static double dot(size_t first_weight, const double *values, int count)
{
	double sum = 0;

	for (int i = 0; i < count; i++)
		sum += widen(seeded(first_weight + i)) * values[i];
	return sum;
}

/* Makes up a token and its routing, and works out the answer alone, in f64. */
static void make_token(int token)
{
	uint32_t seed = EXPERTS * EXPERT_SIZE + (rank * (MAX_TOKENS + 2) + token) * HIDDEN;
	double values[HIDDEN], middle[WIDTH];

	for (int i = 0; i < HIDDEN; i++) {
		input[token][i] = narrow(8 * widen(seeded(seed + i)));
		values[i] = widen(input[token][i]);
	}
	for (int slot = 0; slot < TOP_K; slot++) {
		int expert = (noise(seed) + slot * (noise(~seed) | 1)) % EXPERTS;
		size_t w = (size_t)expert * EXPERT_SIZE;

		chosen[token][slot] = expert;
		gates[token][slot] = (float)(TOP_K - slot) / 36;
		for (int i = 0; i < WIDTH; i++) {
			double gate = dot(w + i * HIDDEN, values, HIDDEN);

			middle[i] = gate / (1 + exp(-gate)) *
				    dot(w + (WIDTH + i) * HIDDEN, values, HIDDEN);
		}
		for (int i = 0; i < HIDDEN; i++)
			expected[token][i] +=
				gates[token][slot] * dot(w + DOWN + i * WIDTH, middle, WIDTH);
	}
}

/* The greatest error in the output, over the greatest value. A NaN stays one. */
static double error_of(int round)
{
	double error = 0, greatest = 0;

	for (int token = 0; token < tokens; token++) {
		for (int i = 0; i < HIDDEN; i++) {
			double wanted = expected[round % 3 + token][i];
			double off = fabs(widen(output[token][i]) - wanted);

			error = off > error || isnan(off) ? off : error;
			greatest = fmax(greatest, fabs(wanted));
		}
	}
	return error / greatest;
}

static double now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

static int by_value(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) -
	       (*(const double *)a < *(const double *)b);
}

static void attend(struct berth_sched *sched)
{
	double *ms = calloc(rounds, sizeof(*ms)), start = now_ms(), worst = 0;

	for (int sent = 0, round = 0; ms && round < rounds && worst < 0.01; round++) {
		double error;

		for (; sent < rounds && sent < round + IN_FLIGHT; sent++) {
			struct berth_dispatch dispatch = { sizeof(dispatch),
							   .tokens = input[sent % 3],
							   .experts = chosen[sent % 3],
							   .count = tokens };

			ms[sent] = now_ms();
			check(berth_exchange_dispatch(sched, &dispatch, NULL, PATIENCE));
		}
		check(berth_exchange_combine(sched, gates[round % 3], output, NULL, PATIENCE));
		ms[round] = now_ms() - ms[round];
		error = error_of(round);
		worst = error <= worst ? worst : error;
	}
	/* Rounding to bf16 twice accounts for up to 0.4% each time. */
	if (!ms || !(worst < 0.01)) {
		fprintf(stderr, "rank %d: %s\n", rank,
			ms ? "the output is wrong" : "out of memory");
		exit(1);
	}
	qsort(ms, rounds, sizeof(*ms), by_value);
	printf("rank %d: %.0f tokens/s; a round takes %.1f ms at p50 and %.1f at p99; within %.2f%% of the f64 reference\n",
	       rank, 1e3 * rounds * tokens / (now_ms() - start), ms[rounds / 2],
	       ms[rounds * 99L / 100], 100 * worst);
	free(ms);
}

/* Both */

static void place(const char *role, char **settings, int count)
{
	struct berth_policy_info info = { .size = sizeof(info) };
	struct berth_policy *policy;
	struct berth_topo *topo;
	char cpus[256];

	check(berth_topo_open(NULL, &topo));
	if (count > 0)
		check(berth_policy_parse(topo, (const char **)settings, count, role, NULL, &policy)
			      ?: berth_policy_apply(policy, NULL, NULL));
	else
		check(berth_policy_read(0, NULL, &policy));
	check(berth_policy_info(policy, &info));
	berth_set_format(info.cpus, cpus, sizeof(cpus));
	printf("rank %d: %s, on CPUs %s\n", rank, role, *cpus ? cpus : "as before");
	berth_policy_close(policy);
	berth_topo_close(topo);
}

static struct berth_sched *open_context(struct berth_comm *comm, const char *job,
					enum berth_sched_mode mode)
{
	const struct berth_sched_shape shape = {
		.size = sizeof(shape),
		.sessions = ranks / 2,
		.micro_batches = IN_FLIGHT,
		.batch = tokens,
		.slots = TOP_K,
		.experts = EXPERTS,
		.to_ffn_bytes = HIDDEN * sizeof(bf16),
		.to_attention_bytes = HIDDEN * sizeof(bf16),
	};
	const struct berth_sched_opts opts = { sizeof(opts), .comm = comm, .name = job };
	const struct berth_exchange_opts model = { sizeof(model), .hidden = HIDDEN,
						   .type = BERTH_BF16 };
	struct berth_sched *sched;

	check(berth_sched_create(mode, &shape, &opts, PATIENCE, &sched));
	check(berth_sched_init(sched, PATIENCE));
	check(berth_exchange_init(sched, &model, PATIENCE));
	return sched;
}

static int number(const char *text)
{
	return text ? (int)strtol(text, NULL, 10) : 0;
}

int main(int argc, char **argv)
{
	const char *job = getenv("BERTH_JOB");
	struct berth_region *region = NULL;
	berth_range_fn variant = NULL;
	struct berth_sched *sched;
	struct berth_comm *comm;

	rank = number(getenv("BERTH_RANK"));
	ranks = number(getenv("BERTH_RANKS"));
	rounds = argc > 1 ? number(argv[1]) : rounds;
	tokens = argc > 2 ? number(argv[2]) : tokens;
	if (!job || ranks < 2 || rounds < 1 || tokens < 1 || tokens > MAX_TOKENS) {
		fprintf(stderr,
			"usage: berth run -n 2 -- moe [ROUNDS [TOKENS, up to %d [POLICY...]]]\n",
			MAX_TOKENS);
		return 2;
	}
	setvbuf(stdout, NULL, _IOLBF, 0);
	place(rank < ranks / 2 ? "attention" : "ffn", argc > 3 ? argv + 3 : NULL, argc - 3);
	for (int token = 0; rank < ranks / 2 && token < tokens + 2; token++)
		make_token(token);
	if (rank >= ranks / 2) {
		region = share_weights(job);
		variant = tune();
	}

	check(berth_comm_join(NULL, PATIENCE, &comm));
	sched = open_context(comm, job, variant ? BERTH_SCHED_FFN : BERTH_SCHED_ATTENTION);
	if (variant)
		serve(sched, variant);
	else
		attend(sched);
	berth_sched_close(sched);
	berth_comm_close(comm);
	berth_region_close(region);
	return 0;
}
