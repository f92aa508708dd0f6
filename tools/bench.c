// SPDX-License-Identifier: MIT
/* berth bench: checked sweeps over message sizes. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bench.h"

#define JOIN_NS (60 * BERTH_SEC)

static const char usage[] =
	"usage: berth bench sendrecv|allreduce|p2p [OPTION]...\n"
	"\n"
	"Times an operation over a range of sizes and checks every element of the results.\n"
	"Under \"berth run\" it is one rank; alone, it starts its own.\n"
	"p2p times each pair of GPUs at the last size and at 8 bytes, with a rank for each.\n"
	"\n"
	"  -n, --ranks N       how many to start (2)\n"
	"  -b, --min SIZE      the first size (8)\n"
	"  -e, --max SIZE      the last size (16M)\n"
	"  -f, --factor N      between sizes (2)\n"
	"  -i, --iterations N  for each size (more for small ones)\n"
	"  -d, --type TYPE     f32, f64, f16, bf16, i32 or i64 (f32)\n"
	"  -o, --op OP         sum, min, max or avg (sum)\n"
	"  -w, --window        keep the buffers in window memory\n"
	"      --json          print JSON\n";

static const char *const kinds[] = { "sendrecv", "allreduce", "p2p" };
static const char *const types[] = { NULL, "f32", "f64", "f16", "bf16", "i32", "i64" };
static const char *const ops[] = { NULL, "sum", "min", "max", "avg" };

/* What each rank tells rank 0 of itself. */
struct place {
	unsigned char cpus[8192 / CHAR_BIT]; /* a bit for each that Linux can have */
	char fallbacks[2048];
};

static int describe_self(const struct bench *bench, const struct berth_window *window,
			 struct place *place)
{
	struct berth_window_info window_info = { .size = sizeof(window_info), .fallbacks = "" };
	struct berth_comm_info comm_info = { .size = sizeof(comm_info) };
	struct berth_topo_info host = { .size = sizeof(host) };
	struct berth_topo *topo = NULL;
	int ret = berth_topo_open(NULL, &topo) ?: berth_topo_get_info(topo, &host) ?: berth_comm_get_info(bench->comm, &comm_info);

	if (!ret && window)
		ret = berth_window_get_info(window, &window_info);
	if (!ret) {
		for (int cpu = 0; cpu < (int)sizeof(place->cpus) * CHAR_BIT; cpu++)
			place->cpus[cpu / CHAR_BIT] |= berth_set_has(host.allowed_cpus, cpu)
						       << cpu % CHAR_BIT;
		snprintf(place->fallbacks, sizeof(place->fallbacks), "%s%s%s", comm_info.fallbacks,
			 *comm_info.fallbacks && *window_info.fallbacks ? "\n" : "",
			 window_info.fallbacks);
	}
	berth_topo_close(topo);
	return ret;
}

static void print_place(int rank, const struct berth_peer_info *peer, const struct berth_set *cpus,
			const char *fallbacks)
{
	printf("#   rank %d: pid %d, CPUs %s", rank, peer->pid, set_text(cpus));
	if (peer->node != BERTH_NO_NODE)
		printf(", node %d", peer->node);
	printf(", transport %s\n", peer->transport);
	if (peer->host)
		printf("#     on host %d: %s\n", peer->host, peer->reason);
	item_for_each(line, fallbacks, '\n')
		printf("#     %.*s\n", line.length, line.text);
}

static json_t *place_to_json(int rank, const struct berth_peer_info *peer,
			     const struct berth_set *cpus, const char *fallbacks)
{
	return json_pack("{si si si so so ss so so}", "rank", rank, "host", peer->host, "pid",
			 peer->pid, "cpus", json_ids(cpus), "node",
			 json_unless(peer->node, BERTH_NO_NODE), "transport", peer->transport,
			 "reason", json_text(peer->reason), "notes", json_split(fallbacks, '\n'));
}

static int add_place(const struct bench *bench, int rank, const struct place *place, json_t *report)
{
	struct berth_peer_info peer = { .size = sizeof(peer) };
	struct berth_set *cpus = NULL;
	int ret = berth_comm_peer(bench->comm, rank, &peer) ?: berth_set_create(NULL, &cpus);

	for (int cpu = 0; !ret && cpu < (int)sizeof(place->cpus) * CHAR_BIT; cpu++)
		if (place->cpus[cpu / CHAR_BIT] >> cpu % CHAR_BIT & 1)
			ret = berth_set_add(cpus, cpu);
	if (!ret && report)
		json_array_append_new(json_object_get(report, "ranks"),
				      place_to_json(rank, &peer, cpus, place->fallbacks));
	else if (!ret)
		print_place(rank, &peer, cpus, place->fallbacks);
	berth_set_close(cpus);
	return ret;
}

/* Into @report if it is not NULL. */
static int introduce(const struct bench *bench, const struct berth_window *window, json_t *report)
{
	static struct place places[BERTH_RANKS_MAX];
	struct berth_comm_info info = { .size = sizeof(info) };
	struct place *own = &places[bench->rank];
	int ret = describe_self(bench, window, own) ?: berth_comm_get_info(bench->comm, &info) ?:
		  berth_gather(bench->comm, own, places, sizeof(*own), 0, NULL, BERTH_FOREVER);

	if (ret || bench->rank)
		return ret;
	if (report)
		json_object_set_new(report, "isa", json_string(info.isa));
	else
		printf("# berth %s %s: %d rank%s, %s buffers, %s kernels\n", berth_version(),
		       kinds[bench->kind], bench->ranks, plural(bench->ranks),
		       window ? "window" : "malloc", info.isa);

	for (int rank = 0; !ret && rank < bench->ranks; rank++)
		ret = add_place(bench, rank, &places[rank], report);
	if (!report)
		printf("#\n#%11s %12s %6s %11s %8s %8s %7s\n#%11s %12s %6s %11s %8s %8s\n", "size",
		       "count", "type", "time", "algbw", "busbw", "wrong", "(B)", "(elements)", "",
		       "(us)", "(GB/s)", "(GB/s)");
	fflush(stdout);
	return ret;
}

static void add_row(const struct bench *bench, const struct measurement *row, json_t *report)
{
	double algbw = (double)row->bytes / row->microseconds / 1e3;
	double busbw = bench->kind == BENCH_ALLREDUCE
			       ? algbw * 2 * (bench->ranks - 1) / bench->ranks
			       : algbw;

	if (report) {
		json_array_append_new(json_object_get(report, "rows"),
				      json_pack("{sI sI ss sf sf sf sI}", "size",
						(json_int_t)row->bytes, "count",
						(json_int_t)row->count, "type", types[bench->type],
						"time_us", row->microseconds, "algbw", algbw,
						"busbw", busbw, "wrong", (json_int_t)row->wrong));
		return;
	}
	printf("%12zu %12zu %6s %11.2f %8.2f %8.2f %7lld\n", row->bytes, row->count,
	       types[bench->type], row->microseconds, algbw, busbw, (long long)row->wrong);
	fflush(stdout);
}

static int sweep(const struct bench *bench, const struct berth_window *window)
{
	size_t element = berth_type_size(bench->type);
	json_t *report = NULL;
	int64_t wrong = 0;
	int ret;

	if (bench->json && !bench->rank)
		report = json_pack("{ss ss? sb s[] s[]}", "bench", kinds[bench->kind], "op",
				   bench->kind == BENCH_ALLREDUCE ? ops[bench->op] : NULL, "window",
				   bench->in_window, "ranks", "rows");
	ret = introduce(bench, window, report);
	for (size_t bytes = bench->min_bytes; !ret && bytes <= bench->max_bytes;
	     bytes *= bench->factor) {
		struct measurement row;

		ret = bench_measure(bench, bytes / element, &row);
		wrong += row.wrong;
		if (!ret && !bench->rank)
			add_row(bench, &row, report);
	}

	if (ret) {
		json_decref(report);
		return complain(EXIT_FAILED, "rank %d: %s", bench->rank, berth_last_error());
	}
	if (report && print_json(report))
		return EXIT_FAILED;
	return wrong && !bench->rank
		       ? complain(EXIT_FAILED, "%lld elements were wrong", (long long)wrong)
		       : EXIT_DONE;
}

/* Ranks that were started with different sweeps would wait for each other in vain. */
static int check_agreement(const struct bench *bench, long ranks)
{
	int64_t own[] = { bench->kind,
			  bench->type,
			  bench->op,
			  (int64_t)bench->min_bytes,
			  (int64_t)bench->max_bytes,
			  bench->factor,
			  bench->iterations,
			  bench->in_window };
	int64_t least[ARRAY_SIZE(own)], greatest[ARRAY_SIZE(own)];

	if (ranks && ranks != bench->ranks)
		return complain(EXIT_USAGE, "--ranks is %ld, but the launcher started %d", ranks,
				bench->ranks);
	if (berth_allreduce(bench->comm, own, least, ARRAY_SIZE(own), BERTH_I64, BERTH_MIN, NULL,
			    BERTH_FOREVER) ||
	    berth_allreduce(bench->comm, own, greatest, ARRAY_SIZE(own), BERTH_I64, BERTH_MAX, NULL,
			    BERTH_FOREVER))
		return complain(EXIT_FAILED, "rank %d: %s", bench->rank, berth_last_error());
	return memcmp(least, greatest, sizeof(own))
		       ? complain(EXIT_USAGE, "the ranks were given different arguments")
		       : EXIT_DONE;
}

static int sweep_in_new_buffers(struct bench *bench)
{
	size_t span = (bench->max_bytes + 4095) & -(size_t)4096;
	struct berth_window *window = NULL;
	void *memory = NULL;
	int ret = 0;

	if (bench->in_window) {
		ret = berth_window_create(bench->comm, 2 * span, NULL, BERTH_FOREVER, &window)
			      ?: berth_window_part(window, bench->rank, &memory, NULL);
		if (ret)
			ret = complain(EXIT_FAILED, "rank %d: %s", bench->rank, berth_last_error());
	} else if (!(memory = aligned_alloc(4096, 2 * span))) {
		ret = complain(EXIT_FAILED, "out of memory for two buffers of %s",
			       human_bytes(span));
	}
	if (!ret) {
		bench->send = memory;
		bench->recv = bench->send + span;
		ret = sweep(bench, window);
	}
	if (!bench->in_window)
		free(memory);
	return ret;
}

/* @ranks is 0 unless it was given, and @gpus unless the benchmark needs them. */
static int be_a_rank(struct bench *bench, long ranks, int gpus, const char *rank)
{
	struct berth_comm_opts opts = { .size = sizeof(opts) };
	int ret;

	if (gpus) {
		opts.flags = BERTH_COMM_GPU;
		opts.gpu = bench->gpu = (int)(strtoul(rank, NULL, 10) % gpus);
	}
	ret = berth_comm_join(&opts, JOIN_NS, &bench->comm);
	if (ret)
		return complain_of_library(ret);
	bench->rank = berth_comm_rank(bench->comm);
	bench->ranks = berth_comm_ranks(bench->comm);
	ret = check_agreement(bench, ranks) ?: gpus ? p2p_run(bench) : sweep_in_new_buffers(bench);
	berth_comm_close(bench->comm);
	return ret;
}

static bool take_option(struct bench *bench, int option, long *ranks)
{
	int choice = 0;
	bool valid;

	switch (option) {
	case 'n':
		return parse_count("--ranks", optarg, 1, BERTH_RANKS_MAX, ranks);
	case 'b':
		return parse_size("--min", optarg, &bench->min_bytes);
	case 'e':
		return parse_size("--max", optarg, &bench->max_bytes);
	case 'f':
		return parse_count("--factor", optarg, 2, 1 << 20, &bench->factor);
	case 'i':
		return parse_count("--iterations", optarg, 1, INT32_MAX, &bench->iterations);
	case 'd':
		valid = parse_name("--type", optarg, types, ARRAY_SIZE(types), &choice);
		bench->type = choice;
		return valid;
	case 'o':
		valid = parse_name("--op", optarg, ops, ARRAY_SIZE(ops), &choice);
		bench->op = choice;
		return valid;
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

/* This process's number, on its host if that is told; or NULL if no launcher started it. */
static const char *find_launched_rank(void)
{
	/* The first of each two shows berth run, torchrun, Open MPI, MPICH or srun. */
	static const char *const names[][2] = {
		{ "BERTH_RANK", "BERTH_LOCAL_RANK" },
		{ "RANK", "LOCAL_RANK" },
		{ "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK" },
		{ "MPI_LOCALRANKID", "MPI_LOCALRANKID" },
		{ "SLURM_STEP_ID", "SLURM_LOCALID" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
		const char *mark = getenv(names[i][0]);

		if (mark && *mark)
			return getenv(names[i][1]) ?: mark;
	}
	return NULL;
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
	const char *rank = find_launched_rank();
	int option, kind, gpus = 0;
	long ranks = 0;

	while ((option = next_option(argc, argv, ":n:b:e:f:i:d:o:wh", options)) != -1)
		if (!take_option(&bench, option, &ranks))
			return option == 'h' && fputs(usage, stdout) >= 0 ? EXIT_DONE : EXIT_USAGE;
	if (!parse_name("the benchmark", optind < argc ? argv[optind] : "", kinds,
			ARRAY_SIZE(kinds), &kind))
		return EXIT_USAGE;
	if (optind + 1 < argc)
		return complain(EXIT_USAGE, "unexpected argument \"%s\"", argv[optind + 1]);
	if (bench.min_bytes > bench.max_bytes)
		return complain(EXIT_USAGE, "--min is %zu, above --max of %zu", bench.min_bytes,
				bench.max_bytes);
	while (bench.min_bytes < berth_type_size(bench.type))
		bench.min_bytes *= bench.factor;
	if (bench.min_bytes > bench.max_bytes)
		return complain(EXIT_USAGE, "no size in the sweep holds one %s", types[bench.type]);
	bench.kind = kind;
	if (kind == BENCH_P2P && p2p_count_gpus(&gpus))
		return EXIT_FAILED;
	if (rank)
		return be_a_rank(&bench, ranks, gpus, rank);
	return start_ranks(ranks ? (int)ranks : gpus > 2 ? gpus : 2, argc, argv);
}
