// SPDX-License-Identifier: MIT
/* A kernel in the form that TVM emits, linked with -lberth-tvm: build/examples/tvm_kernel */
#include <stdio.h>

#include <berth.h>

/* TVM declares these in c_backend_api.h. */
struct group {
	void *sync_handle;
	int32_t num_task;
};

int TVMBackendParallelLaunch(int (*task)(int, struct group *, void *), void *closure, int tasks);
int TVMBackendParallelBarrier(int task, struct group *group);

#define COUNT 1000

struct tensors {
	int squares[COUNT], mirrored[COUNT];
	int tasks;
};

static int kernel(int task, struct group *group, void *closure)
{
	struct tensors *tensors = closure;

	for (int i = task; i < COUNT; i += group->num_task)
		tensors->squares[i] = i * i;
	if (TVMBackendParallelBarrier(task, group))
		return -1;
	for (int i = task; i < COUNT; i += group->num_task)
		tensors->mirrored[i] = tensors->squares[COUNT - 1 - i];
	if (!task)
		tensors->tasks = group->num_task;
	return 0;
}

int main(void)
{
	static struct tensors tensors;

	if (TVMBackendParallelLaunch(kernel, &tensors, 0)) {
		fprintf(stderr, "%s\n", berth_last_error());
		return 1;
	}
	printf("%d tasks; the first value is %d\n", tensors.tasks, tensors.mirrored[0]);
	return 0;
}
