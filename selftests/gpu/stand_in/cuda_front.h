/* SPDX-License-Identifier: MIT */
/* What the files of the stand-in libcuda share. */
#ifndef BERTH_STAND_IN_CUDA_FRONT_H
#define BERTH_STAND_IN_CUDA_FRONT_H

#include "model.h"

CUDA_CALLS(ABI_PROTOTYPE)
CUDA_EXTRA_CALLS(ABI_PROTOTYPE)

/* The top of the thread's stack of contexts, or NULL. */
__attribute__((visibility("hidden"))) struct device *current_context(void);

#define IN_CONTEXT(work) CALL(current_context() ? (work) : CODE_BAD_CONTEXT)

static inline void *pointer_to(unsigned long long address)
{
	return (void *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr) */
}

#endif
