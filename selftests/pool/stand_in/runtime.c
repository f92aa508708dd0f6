// SPDX-License-Identifier: MIT
/* Stands in for TVM's runtime: the old error hooks, a serial launch, and a loader that uses it. */
#include <stdio.h>

#include "lib/compat/tvm.h"

static __thread char last_error[256];

/* What the loader puts in a module's slot. */
BERTH_API typeof(&TVMBackendParallelLaunch) const launch_slot = TVMBackendParallelLaunch;

void TVMAPISetLastError(const char *message)
{
	snprintf(last_error, sizeof(last_error), "%s", message);
}

const char *TVMGetLastError(void)
{
	return last_error;
}

int TVMBackendParallelLaunch(tvm_task_fn fn, void *closure, int num_task)
{
	return fn(0, &(struct tvm_group){ .num_task = 1 }, closure);
}
