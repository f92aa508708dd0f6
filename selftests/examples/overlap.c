// SPDX-License-Identifier: MIT
/* CPU experts that run beside a GPU's work, by two host callbacks: build/examples/overlap */
#include <stdio.h>

#include <berth.h>

#define ROWS 4096

struct step {
	struct berth_work_opts opts;
	float rows[ROWS];
	int ret;
};

static int run_experts(void *arg, const struct berth_task *task, size_t begin, size_t end)
{
	struct step *step = arg;

	(void)task;
	for (size_t i = begin; i < end; i++)
		step->rows[i] += (float)i;
	return 0;
}

static void start(void *arg)
{
	struct step *step = arg;

	step->ret = berth_pool_for(NULL, ROWS, 0, run_experts, step, &step->opts);
}

static void finish(void *arg)
{
	struct step *step = arg;

	if (!step->ret)
		step->ret = berth_ticket_wait(step->opts.ticket, BERTH_FOREVER);
}

int main(void)
{
	static struct step step = { .opts.size = sizeof(step.opts) };

	step.ret = berth_ticket_create(NULL, &step.opts.ticket);
	/* With a GPU, give both to cudaLaunchHostFunc(), and queue attention between them. */
	for (int replay = 0; !step.ret && replay < 3; replay++) {
		start(&step);
		finish(&step);
	}
	if (step.ret)
		fprintf(stderr, "%s\n", berth_last_error());
	else
		printf("the last row is %.0f\n", step.rows[ROWS - 1]);
	berth_ticket_close(step.opts.ticket);
	return step.ret ? 1 : 0;
}
