// SPDX-License-Identifier: MIT
/* berth bench: parsing its arguments, and starting its ranks or running as one. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bench.h"

#define JOIN_NS (60 * BERTH_SEC)

static const char usage[] =
	"usage: berth bench sendrecv|allreduce|reduce|reducescatter [OPTION]...\n"
	"       berth bench broadcast|gather|scatter|allgather|alltoall [OPTION]...\n"
	"       berth bench barrier|p2p [OPTION]...\n"
	"\n"
	"Times an operation over a range of sizes and checks every element of the results.\n"
	"Under a launcher it runs as one rank. Otherwise it starts its own ranks.\n"
	"p2p times each pair of GPUs at the last size and at 8 bytes, with a rank for each.\n"
	"\n"
	"  -n, --ranks N       the number of ranks to start (2)\n"
	"  -b, --min SIZE      the first size (8)\n"
	"  -e, --max SIZE      the last size (16M)\n"
	"  -f, --factor N      the ratio between sizes (2)\n"
	"  -i, --iterations N  the operations at each size (by default, more for small sizes)\n"
	"  -d, --type TYPE     f32, f64, f16, bf16, i8, u8, i16, i32 or i64 (f32)\n"
	"  -o, --op OP         or, and, xor, sum, prod, min, max or avg (sum)\n"
	"  -r, --root N        the root of reduce, broadcast, gather and scatter (0)\n"
	"  -w, --window        keep the buffers in window memory\n"
	"      --json          print JSON\n";

const char *const bench_types[] = {
	[BERTH_F32] = "f32",   [BERTH_F64] = "f64", [BERTH_F16] = "f16",
	[BERTH_BF16] = "bf16", [BERTH_I32] = "i32", [BERTH_I64] = "i64",
	[BERTH_I8] = "i8",     [BERTH_U8] = "u8",   [BERTH_I16] = "i16",
};
const char *const bench_ops[] = {
	[BERTH_SUM] = "sum",   [BERTH_MIN] = "min", [BERTH_MAX] = "max", [BERTH_AVG] = "avg",
	[BERTH_PROD] = "prod", [BERTH_AND] = "and", [BERTH_OR] = "or",	 [BERTH_XOR] = "xor",
};

static bool op_suits_type(enum berth_reduce_op op, enum berth_type type)
{
	bool is_bitwise = op == BERTH_AND || op == BERTH_OR || op == BERTH_XOR;
	bool is_float =
		type == BERTH_F32 || type == BERTH_F64 || type == BERTH_F16 || type == BERTH_BF16;

	return !(is_bitwise && is_float);
}

/* Ranks that were started with different arguments would wait for each other for ever. */
static int check_agreement(const struct bench *bench)
{
	int64_t own[] = { bench->kind,
			  bench->type,
			  bench->op,
			  (int64_t)bench->min_bytes,
			  (int64_t)bench->max_bytes,
			  bench->factor,
			  bench->root,
			  bench->iterations,
			  bench->in_window };
	int64_t least[ARRAY_SIZE(own)], greatest[ARRAY_SIZE(own)];

	if (berth_allreduce(bench->comm, own, least, ARRAY_SIZE(own), BERTH_I64, BERTH_MIN, NULL,
			    BERTH_FOREVER) ||
	    berth_allreduce(bench->comm, own, greatest, ARRAY_SIZE(own), BERTH_I64, BERTH_MAX, NULL,
			    BERTH_FOREVER))
		return complain(EXIT_FAILED, "rank %d: %s", bench->rank, berth_last_error());
	return memcmp(least, greatest, sizeof(own))
		       ? complain(EXIT_USAGE, "the ranks were given different arguments")
		       : EXIT_DONE;
}

/* @ranks is 0 unless it was given. @gpus is 0 unless the benchmark needs GPUs. */
static int run_as_rank(struct bench *bench, long ranks, int gpus,
		       const struct berth_launch_info *launched)
{
	struct berth_comm_opts opts = { .size = sizeof(opts) };
	int ret;

	if (ranks && ranks != launched->ranks)
		return complain(EXIT_USAGE, "--ranks is %ld, but the launcher started %d", ranks,
				launched->ranks);
	if (bench->root >= launched->ranks)
		return complain(EXIT_USAGE, "--root is %ld, but the last rank is %d", bench->root,
				launched->ranks - 1);
	if (gpus) {
		opts.flags = BERTH_COMM_GPU;
		opts.gpu = bench->gpu =
			(launched->local_rank < 0 ? launched->rank : launched->local_rank) % gpus;
	}
	ret = berth_comm_join(&opts, JOIN_NS, &bench->comm);
	if (ret)
		return complain_of_library(ret);
	bench->rank = berth_comm_rank(bench->comm);
	bench->ranks = berth_comm_ranks(bench->comm);
	ret = check_agreement(bench) ?: gpus ? p2p_run(bench) : sweep_run(bench);
	berth_comm_close(bench->comm);
	return ret;
}

static bool take_option(struct bench *bench, int option, long *ranks)
{
	int choice = 0;
	bool valid;

	switch (option) {
	case 'n':
		return parse_count("--ranks", optarg, 1, BERTH_HOST_RANKS_MAX, ranks);
	case 'b':
		return parse_size("--min", optarg, &bench->min_bytes);
	case 'e':
		return parse_size("--max", optarg, &bench->max_bytes);
	case 'f':
		return parse_count("--factor", optarg, 2, 1 << 20, &bench->factor);
	case 'i':
		return parse_count("--iterations", optarg, 1, INT32_MAX, &bench->iterations);
	case 'd':
		valid = parse_name("--type", optarg, bench_types, ARRAY_SIZE(bench_types), &choice);
		bench->type = choice;
		return valid;
	case 'o':
		valid = parse_name("--op", optarg, bench_ops, ARRAY_SIZE(bench_ops), &choice);
		bench->op = choice;
		return valid;
	case 'r':
		return parse_count("--root", optarg, 0, BERTH_RANKS_MAX - 1, &bench->root);
	case 'w':
		return bench->in_window = true;
	case 'J':
		return bench->json = true;
	default:
		return false;
	}
}

static int start_ranks(int ranks, int argc, char **argv)
{
	struct launch job = { .ranks = ranks,
			      .program = "/proc/self/exe",
			      .argv = calloc(argc + 2, sizeof(char *)) };
	int status;

	if (!job.argv)
		return complain(EXIT_FAILED, "out of memory");
	job.argv[0] = "berth";
	memcpy(job.argv + 1, argv, argc * sizeof(*argv));
	status = launch(&job);
	free(job.argv);
	return status == EXIT_DONE || status == EXIT_USAGE ? status : EXIT_FAILED;
}

/*
 * Whether the launcher's variables were merely inherited, as in a shell or a pod, so that the
 * command must start its own ranks. @ranks is 0 unless it was given.
 */
static bool is_alone(const struct berth_launch_info *launched, long ranks)
{
	bool in_pod = launched->launcher == BERTH_LAUNCHER_TORCH &&
		      launched->flags & BERTH_LAUNCH_IS_MANUAL;

	return launched->flags & BERTH_LAUNCH_IS_SHELL ||
	       (launched->ranks == 1 && (ranks > 1 || in_pod));
}

int command_bench(int argc, char **argv)
{
	static const struct option options[] = {
		{ "ranks", required_argument, NULL, 'n' },
		{ "min", required_argument, NULL, 'b' },
		{ "max", required_argument, NULL, 'e' },
		{ "factor", required_argument, NULL, 'f' },
		{ "iterations", required_argument, NULL, 'i' },
		{ "type", required_argument, NULL, 'd' },
		{ "op", required_argument, NULL, 'o' },
		{ "root", required_argument, NULL, 'r' },
		{ "window", no_argument, NULL, 'w' },
		{ "json", no_argument, NULL, 'J' },
		{ "help", no_argument, NULL, 'h' },
		{ 0 },
	};
	struct bench bench = { .type = BERTH_F32,
			       .op = BERTH_SUM,
			       .min_bytes = 8,
			       .max_bytes = 16 << 20,
			       .factor = 2 };
	struct berth_launch_info launched = { .size = sizeof(launched) };
	int option, kind, gpus = 0, ret;
	long ranks = 0;

	while ((option = next_option(argc, argv, ":n:b:e:f:i:d:o:r:wh", options)) != -1)
		if (!take_option(&bench, option, &ranks))
			return option == 'h' && fputs(usage, stdout) >= 0 ? EXIT_DONE : EXIT_USAGE;
	if (!parse_name("the benchmark", optind < argc ? argv[optind] : "", bench_kinds,
			ARRAY_SIZE(bench_kinds), &kind))
		return EXIT_USAGE;
	if (optind + 1 < argc)
		return complain(EXIT_USAGE, "unexpected argument \"%s\"", argv[optind + 1]);
	bench.kind = kind;
	if (bench_has(&bench, REDUCES) && !op_suits_type(bench.op, bench.type))
		return complain(EXIT_USAGE, "--op %s needs an integer --type, not %s",
				bench_ops[bench.op], bench_types[bench.type]);
	if (bench.min_bytes > bench.max_bytes)
		return complain(EXIT_USAGE, "--min is %zu, above --max of %zu", bench.min_bytes,
				bench.max_bytes);
	while (bench.min_bytes < berth_type_size(bench.type))
		bench.min_bytes *= bench.factor;
	if (bench.min_bytes > bench.max_bytes)
		return complain(EXIT_USAGE, "no size in the sweep holds one %s",
				bench_types[bench.type]);
	if (kind == BENCH_P2P && p2p_count_gpus(&gpus))
		return EXIT_FAILED;
	ret = berth_launch_get_info(&launched);
	if (ret && ret != -ENOENT)
		return complain_of_library(ret);
	if (!ret && !is_alone(&launched, ranks))
		return run_as_rank(&bench, ranks, gpus, &launched);
	return start_ranks(ranks ? (int)ranks : gpus > 2 ? gpus : 2, argc, argv);
}
