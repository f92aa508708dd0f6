// SPDX-License-Identifier: MIT
/*
 * Runs a kernel whose last task fails with its thread's name, and prints the error.
 * usage: program [RUNTIME]; without one it calls the launch that it was linked with.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

#include "lib/compat/tvm.h"

#pragma weak TVMBackendParallelLaunch

static typeof(&TVMAPISetLastError) set_error;

static int kernel(int task_id, struct tvm_group *group, void *name)
{
	if (task_id < group->num_task - 1)
		return 0;
	pthread_getname_np(pthread_self(), name, 16);
	if (set_error)
		set_error(name);
	return -1;
}

int main(int argc, char **argv)
{
	void *runtime = argc > 1 ? dlopen(argv[1], RTLD_LAZY | RTLD_LOCAL) : NULL;
	typeof(&TVMBackendParallelLaunch) launch = TVMBackendParallelLaunch;
	typeof(&TVMGetLastError) get_error = NULL;
	char name[16] = "";
	int ret;

	if (runtime) {
		launch = *(typeof(&launch))dlsym(runtime, "launch_slot");
		set_error = dlsym(runtime, "TVMAPISetLastError");
		get_error = dlsym(runtime, "TVMGetLastError");
	}
	if (!launch)
		return 2;
	ret = launch(kernel, name, 0);
	printf("%d on %s: %s\n", ret, name, get_error ? get_error() : "no hooks");
	return 0;
}
