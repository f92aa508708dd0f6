// SPDX-License-Identifier: MIT
/*
 * One mixture-of-experts layer in the shape of Granite 3.1 1B, with made-up weights.
 * The first half of the ranks play attention, and the rest hold the experts.
 *
 *	berth run -n 2 -- build/examples/moe [ROUNDS [TOKENS [POLICY...]]]
 *
 * "berth run" derives each rank's policy. With its --no-bind, give the roles their own,
 * such as attention,cpu-cores=0-3 ffn,numa-node=1.
 */
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include <berth.h>

enum {
	HIDDEN = 1024,
	WIDTH = 512,
	EXPERTS = 32,
	TOP_K = 8,
	IN_FLIGHT = 2,
	MAX_TOKENS = 64,
	MAX_RANKS = 256,
	UP = WIDTH * HIDDEN, /* an expert's matrices: gate, up and down */
	DOWN = 2 * UP,
	EXPERT_SIZE = 3 * UP,
};

#define PATIENCE (300 * BERTH_SEC)

typedef uint16_t bf16;
typedef uint32_t two_bf16 __attribute__((may_alias, aligned(2)));

union f32 {
	float value;
	uint32_t bits;
};

static int rank, ranks, sessions, rounds = 40, tokens = 8;

static _Noreturn void die(const char *why)
{
	fprintf(stderr, "rank %d: %s\n", rank, why);
	exit(1);
}

static void check(int ret)
{
	if (ret < 0)
		die(berth_last_error());
}

static float widen(uint32_t low_half)
{
	return (union f32){ .bits = low_half << 16 }.value;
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

/* The variants differ in how many partial sums they keep, for the compiler to vectorise. */
#define VARIANT(lanes)                                                                    \
	static float by##lanes(const void *left, const void *right, size_t count)         \
	{                                                                                 \
		const two_bf16 *w = left, *x = right;                                     \
		float sums[lanes] = { 0 };                                                \
                                                                                          \
		for (size_t k = 0; k < count / 2; k += (lanes))                           \
			for (size_t i = 0; i < (lanes); i++)                              \
				sums[i] += widen(w[k + i]) * widen(x[k + i]) +            \
					   widen(w[k + i] >> 16) * widen(x[k + i] >> 16); \
		for (size_t i = 1; i < (lanes); i++)                                      \
			sums[0] += sums[i];                                               \
		return sums[0];                                                           \
	}
VARIANT(8)
VARIANT(16)
VARIANT(64)

static float (*const variants[])(const void *, const void *, size_t) = { by8, by16, by64 };
static bf16 middle[MAX_RANKS / 2 * MAX_TOKENS][WIDTH];
static const bf16 *weights;

/* An expert, a SwiGLU, reads rows where they arrived and writes them where they are wanted. */
struct work {
	size_t variant, expert, rows;
	const void *const *inputs;
	void *const *outputs;
};

static int go_up(void *arg, const struct berth_task *task, size_t begin, size_t end)
{
	const struct work *work = arg;
	const bf16 *w = weights + work->expert * EXPERT_SIZE + begin * HIDDEN;

	(void)task;
	for (size_t i = begin; i < end; i++, w += HIDDEN) {
		for (size_t row = 0; row < work->rows; row++) {
			float gate = variants[work->variant](w, work->inputs[row], HIDDEN);
			float up = variants[work->variant](w + UP, work->inputs[row], HIDDEN);

			middle[row][i] = narrow(gate / (1 + expf(-gate)) * up);
		}
	}
	return 0;
}

static int go_down(void *arg, const struct berth_task *task, size_t begin, size_t end)
{
	const struct work *work = arg;
	const bf16 *w = weights + work->expert * EXPERT_SIZE + DOWN + begin * WIDTH;

	(void)task;
	for (size_t i = begin; i < end; i++, w += WIDTH)
		for (size_t row = 0; row < work->rows; row++)
			((bf16 *)work->outputs[row])[i] =
				narrow(variants[work->variant](w, middle[row], WIDTH));
	return 0;
}

static int run_expert(void *work, int64_t *ns)
{
	(void)ns;
	return berth_pool_for(NULL, WIDTH, 32, go_up, work, NULL)
		       ?: berth_pool_for(NULL, HIDDEN, 32, go_down, work, NULL);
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

	check(berth_region_create_or_attach(job, count * sizeof(bf16), &created, &opts, PATIENCE,
					    &region));
	weights = berth_region_data(region);
	if (created) {
		check(berth_pool_for(NULL, count, 4096, fill_weights, berth_region_data(region),
				     NULL));
		check(berth_region_publish(region));
	}
	printf("rank %d: %s the weights\n", rank, created ? "loaded" : "attached");
	return region;
}

static size_t tune(void)
{
	static bf16 row[HIDDEN];
	const char *names[] = { "by8", "by16", "by64" };
	const int64_t key[] = { WIDTH, HIDDEN };
	void *rows[] = { row };
	struct berth_tune_winner winner = { .size = sizeof(winner) };
	char category[BERTH_CACHE_CATEGORY_MAX + 1];
	struct berth_tune_candidate candidates[3];
	struct berth_cache *cache;
	struct work trials[3];
	int ret;

	for (size_t i = 0; i < 3; i++) {
		trials[i] = (struct work){ i, 0, 1, (const void **)rows, rows };
		candidates[i] =
			(struct berth_tune_candidate){ sizeof(*candidates), .name = names[i],
						       .run = run_expert, .context = &trials[i] };
	}
	check(berth_cache_default(PATIENCE, &cache));
	check(berth_profile_category(NULL, "moe-swiglu-v1", category, sizeof(category)));
	ret = berth_tune(cache, category, key, sizeof(key), candidates, 3, &winner, NULL, PATIENCE);
	/* Where tuning is read-only, a miss leaves the first. */
	check(ret == -ENOENT ? 0 : ret);
	berth_cache_close(cache);
	printf("rank %d: %s that matmul %s is fastest\n", rank,
	       ret					? "assumed"
	       : winner.flags & BERTH_TUNE_WAS_MEASURED ? "measured"
							: "remembered",
	       names[winner.index]);
	return winner.index;
}

static void serve(struct berth_sched *sched, size_t variant)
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
		for (size_t i = 0, row = 0; i < batch.groups; row += batch.group_list[i++].rows) {
			/* The default placement deals the experts out in turn. */
			size_t expert =
				batch.group_list[i].expert * (ranks - sessions) + rank - sessions;
			struct work work = { variant, expert, batch.group_list[i].rows,
					     batch.inputs + row, batch.outputs + row };

			check(run_expert(&work, NULL));
		}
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
	double values[HIDDEN], inner[WIDTH];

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

			inner[i] =
				gate / (1 + exp(-gate)) * dot(w + UP + i * HIDDEN, values, HIDDEN);
		}
		for (int i = 0; i < HIDDEN; i++)
			expected[token][i] +=
				gates[token][slot] * dot(w + DOWN + i * WIDTH, inner, WIDTH);
	}
}

/* Rounding to bf16 accounts for up to 0.4% of the greatest value each time. */
static void check_output(int round)
{
	for (int token = 0; token < tokens; token++) {
		const double *wanted = expected[round % 3 + token];
		double greatest = 0;

		for (int i = 0; i < HIDDEN; i++)
			greatest = fabs(wanted[i]) > greatest ? fabs(wanted[i]) : greatest;
		for (int i = 0; i < HIDDEN; i++)
			if (!(fabs(widen(output[token][i]) - wanted[i]) <= greatest / 100))
				die("the output is wrong");
	}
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
	double *ms = calloc(rounds, sizeof(*ms)), start = now_ms();

	if (!ms)
		die("out of memory");
	for (int sent = 0, round = 0; round < rounds; round++) {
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
		check_output(round);
	}
	qsort(ms, rounds, sizeof(*ms), by_value);
	printf("rank %d: %.0f tokens/s; a round takes %.1f ms at p50 and %.1f ms at p99; within 1%% of the f64 reference\n",
	       rank, 1e3 * rounds * tokens / (now_ms() - start), ms[rounds / 2],
	       ms[rounds * 99L / 100]);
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
	check(berth_policy_get_info(policy, &info));
	berth_set_format(info.cpus, cpus, sizeof(cpus));
	printf("rank %d: %s, on CPUs %s\n", rank, role, *cpus ? cpus : "as before");
	berth_policy_close(policy);
	berth_topo_close(topo);
}

static struct berth_sched *open_context(struct berth_comm *comm, const char *job)
{
	const struct berth_sched_shape shape = {
		.size = sizeof(shape),
		.sessions = sessions,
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

	check(berth_sched_create(rank < sessions ? BERTH_SCHED_ATTENTION : BERTH_SCHED_FFN, &shape,
				 &opts, PATIENCE, &sched));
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
	struct berth_region *region;
	struct berth_sched *sched;
	struct berth_comm *comm;
	size_t variant;

	rank = number(getenv("BERTH_RANK"));
	ranks = number(getenv("BERTH_RANKS"));
	sessions = ranks / 2;
	rounds = argc > 1 ? number(argv[1]) : rounds;
	tokens = argc > 2 ? number(argv[2]) : tokens;
	if (!job || ranks < 2 || ranks > MAX_RANKS || rounds < 1 || tokens < 1 ||
	    tokens > MAX_TOKENS) {
		fprintf(stderr,
			"usage: berth run -n 2 -- moe [ROUNDS [TOKENS, up to %d [POLICY...]]]\n",
			MAX_TOKENS);
		return 2;
	}
	setvbuf(stdout, NULL, _IOLBF, 0);
	if (!rank)
		printf("rank 0: to see who waits for whom, run: berth sched show %s\n", job);
	place(rank < sessions ? "attention" : "ffn", argc > 3 ? argv + 3 : NULL, argc - 3);
	for (int token = 0; rank < sessions && token < tokens + 2; token++)
		make_token(token);
	region = rank < sessions ? NULL : share_weights(job);
	variant = rank < sessions ? 0 : tune();

	check(berth_comm_join(NULL, PATIENCE, &comm));
	sched = open_context(comm, job);
	if (rank >= sessions)
		serve(sched, variant);
	else
		attend(sched);
	berth_sched_close(sched);
	berth_comm_close(comm);
	berth_region_close(region);
	return 0;
}
