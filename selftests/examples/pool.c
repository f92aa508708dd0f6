// SPDX-License-Identifier: MIT
/* A parallel loop, and then tasks that meet at a barrier: build/examples/pool */
#include <errno.h>
#include <stdio.h>

#include <berth.h>

#define COUNT 100000

static double values[COUNT], sums[BERTH_THREADS_MAX];

static int fill(void *arg, const struct berth_task *task, size_t begin, size_t end)
{
	(void)task;
	for (size_t i = begin; i < end; i++)
		((double *)arg)[i] = (double)(i + 1);
	return 0;
}

static int normalise(void *arg, const struct berth_task *task)
{
	int begin = COUNT * task->index / task->count;
	int end = COUNT * (task->index + 1) / task->count;
	double *vector = arg, sum = 0;
	int ret;

	for (int i = begin; i < end; i++)
		sum += vector[i];
	sums[task->index] = sum;
	ret = berth_task_barrier(task);
	if (ret)
		return ret;

	sum = 0;
	for (int i = 0; i < task->count; i++)
		sum += sums[i];
	if (sum == 0)
		return berth_task_fail(-EDOM, "the values add up to zero");
	for (int i = begin; i < end; i++)
		vector[i] /= sum;
	return 0;
}

int main(void)
{
	int ret = berth_pool_for(NULL, COUNT, 0, fill, values, NULL);

	if (!ret)
		ret = berth_pool_launch(NULL, 0, normalise, values, NULL);
	if (ret)
		fprintf(stderr, "%s\n", berth_last_error());
	else
		printf("the first value is 1/%.0f\n", 1 / values[0]);
	return ret ? 1 : 0;
}
