// SPDX-License-Identifier: MIT
/*
 * A nearest-neighbour search over an embedding table, for docs/guides/c-service.md. Rank 0 reads
 * row numbers from its input, and the other ranks each search a part of the table:
 * echo 7 | berth run -n 3 -- ./service
 */
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <berth.h>

#define ROWS 65536
#define WIDTH 64
#define TIMEOUT (60 * BERTH_SEC)

struct request {
	size_t row;
	float vector[WIDTH];
};

struct match {
	size_t row;
	float score;
};

struct service {
	struct berth_region *region;
	const float *table;
	struct berth_comm *comm;
	struct berth_channel *channel;
	int rank, workers;
};

struct search {
	const float *table;
	const struct request *request;
	size_t first_row;
	struct match best[BERTH_THREADS_MAX]; /* one for each thread of the pool */
};

static const struct match no_match = { .score = -INFINITY };

/* A real service would read a file here. Small whole numbers keep every score exact. */
static void load_table(float *table)
{
	uint32_t state = 1;

	for (size_t i = 0; i < (size_t)ROWS * WIDTH; i++) {
		state = state * 1664525 + 1013904223;
		table[i] = (float)(state >> 28) - 7;
	}
}

static int share_table(struct service *service)
{
	struct berth_region_opts opts = { .size = sizeof(opts),
					  .flags = BERTH_REGION_SINGLE_WRITER };
	int created, ret;

	ret = berth_region_create_or_attach("search-table-v1", sizeof(float) * ROWS * WIDTH,
					    &created, &opts, TIMEOUT, &service->region);
	if (ret)
		return ret;
	service->table = berth_region_data(service->region);
	if (created) {
		load_table(berth_region_data(service->region));
		ret = berth_region_publish(service->region);
	}
	puts(created ? "loaded the table" : "attached to the table");
	return ret;
}

static int connect_ranks(struct service *service)
{
	char handle[256] = "";
	int ret = berth_comm_join(NULL, TIMEOUT, &service->comm);

	if (ret)
		return ret;
	service->rank = berth_comm_rank(service->comm);
	service->workers = berth_comm_ranks(service->comm) - 1;
	if (service->rank == 0) {
		ret = berth_channel_create(NULL, &service->channel);
		if (ret)
			return ret;
		snprintf(handle, sizeof(handle), "%s", berth_channel_handle(service->channel));
	}
	ret = berth_broadcast(service->comm, handle, sizeof(handle), 0, NULL, TIMEOUT);
	if (ret)
		return ret;
	if (service->rank == 0)
		return berth_channel_wait_readers(service->channel, service->workers, TIMEOUT);
	return berth_channel_attach(handle, NULL, TIMEOUT, &service->channel);
}

/* The lower row wins a tie, so the answer does not depend on how the work was divided. */
static struct match better(struct match a, struct match b)
{
	return b.score > a.score || (b.score == a.score && b.row < a.row) ? b : a;
}

static int score_rows(void *arg, const struct berth_task *task, size_t begin, size_t end)
{
	struct search *search = arg;
	struct match best = search->best[task->worker];

	for (size_t row = search->first_row + begin; row < search->first_row + end; row++) {
		float score = 0;

		for (size_t i = 0; i < WIDTH; i++)
			score += search->table[row * WIDTH + i] * search->request->vector[i];
		if (row != search->request->row)
			best = better(best, (struct match){ row, score });
	}
	search->best[task->worker] = best;
	return 0;
}

static int search_part(const struct service *service, const struct request *request,
		       struct match *best)
{
	size_t first_row = (size_t)ROWS * (service->rank - 1) / service->workers;
	size_t rows = (size_t)ROWS * service->rank / service->workers - first_row;
	struct search search = { .table = service->table,
				 .request = request,
				 .first_row = first_row };
	int threads = berth_pool_threads(NULL), ret;

	if (threads < 0)
		return threads;
	for (int i = 0; i < threads; i++)
		search.best[i] = no_match;
	ret = berth_pool_for(NULL, rows, 256, score_rows, &search, NULL);
	for (int i = 0; i < threads; i++)
		*best = better(*best, search.best[i]);
	return ret;
}

static int run_worker(struct service *service)
{
	for (;;) {
		struct match best = no_match;
		struct request request;
		int ret = berth_channel_recv(service->channel, &request, sizeof(request), NULL,
					     BERTH_FOREVER);

		if (ret == -EPIPE)
			return 0; /* The front end has closed the channel. */
		if (!ret)
			ret = search_part(service, &request, &best);
		if (!ret)
			ret = berth_send(service->comm, 0, &best, sizeof(best), NULL, TIMEOUT);
		if (ret)
			return ret;
	}
}

static int answer(struct service *service, size_t row)
{
	struct request request = { .row = row };
	struct match best = no_match, reply;
	int ret;

	memcpy(request.vector, service->table + row * WIDTH, sizeof(request.vector));
	ret = berth_channel_send(service->channel, &request, sizeof(request), TIMEOUT);
	for (int worker = 1; !ret && worker <= service->workers; worker++) {
		ret = berth_recv(service->comm, worker, &reply, sizeof(reply), NULL, NULL, TIMEOUT);
		if (!ret)
			best = better(best, reply);
	}
	if (!ret)
		printf("row %zu: the nearest is row %zu, with a score of %.0f\n", row, best.row,
		       best.score);
	return ret;
}

static int run_front_end(struct service *service)
{
	char line[256], *end;
	int ret = 0;

	while (!ret && fgets(line, sizeof(line), stdin)) {
		size_t row = strtoul(line, &end, 10);

		if (end == line || row >= ROWS)
			printf("give a row number below %d\n", ROWS);
		else
			ret = answer(service, row);
	}
	return ret;
}

int main(void)
{
	struct service service = { 0 };
	int ret;

	setvbuf(stdout, NULL, _IOLBF, 0);
	ret = share_table(&service);
	if (!ret)
		ret = connect_ranks(&service);
	if (!ret && service.workers == 0)
		fputs("the service needs at least two ranks\n", stderr);
	else if (!ret)
		ret = service.rank == 0 ? run_front_end(&service) : run_worker(&service);
	if (ret)
		fprintf(stderr, "%s\n", berth_last_error());
	berth_channel_close(service.channel);
	berth_comm_close(service.comm);
	berth_region_close(service.region);
	return ret || service.workers == 0;
}
