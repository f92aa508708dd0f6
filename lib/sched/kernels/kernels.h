/* SPDX-License-Identifier: MIT */
/*
 * The exchange's arithmetic, on rows of f16 or bf16. In the default floating-point mode,
 * every instruction set gives the same bits.
 */
#ifndef BERTH_SCHED_KERNELS_H
#define BERTH_SCHED_KERNELS_H

#include <berth/collective.h>

#include "../../core/internal.h"

#define HALF_BYTES ((size_t)2)
#define MAX_SLOTS 64

/* One token's results: the first @weighted of @count rows have a weight. */
struct mix {
	const char *rows;
	size_t stride;
	const float *weights;
	uint32_t weighted, count;
};

struct row_kernels {
	void (*combine)(enum berth_type type, char *output, const struct mix *mix, size_t hidden);
	/* Writes @hidden values and then their scale. @smoothing may be NULL. */
	void (*quantise)(enum berth_type type, char *output, const char *row,
			 const float *smoothing, size_t hidden);
};

extern const struct row_kernels berth_row_kernels_avx2, berth_row_kernels_avx512,
	berth_row_kernels_portable;

/* For the name of a set of copy kernels. */
static inline const struct row_kernels *row_kernels_for(const char *isa)
{
#ifdef __x86_64__
	if (!strcmp(isa, "avx512"))
		return &berth_row_kernels_avx512;
	if (!strcmp(isa, "avx2"))
		return &berth_row_kernels_avx2;
#endif
	(void)isa;
	return &berth_row_kernels_portable;
}

#endif
