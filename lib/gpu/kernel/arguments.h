/* SPDX-License-Identifier: MIT */
/* What the host and the kernels must agree on. */
#ifndef BERTH_GPU_KERNEL_ARGUMENTS_H
#define BERTH_GPU_KERNEL_ARGUMENTS_H

#include <berth/collective.h>

enum gpu_kernel_index {
	GPU_KERNEL_REDUCE,
	GPU_KERNEL_COPY,
	GPU_KERNEL_SUM,
	GPU_KERNEL_QUANTISE,
	GPU_KERNELS
};

#define GPU_KERNEL_NAME(index)                                                             \
	((const char *[]){ "berth_reduce_kernel", "berth_copy_kernel", "berth_sum_kernel", \
			   "berth_quantise_kernel" }[index])

#define GPU_BLOCK_THREADS 256
#define GPU_MAX_SOURCES 64
/* A thread handles this many bytes at a time. Buffers that are aligned to it are fastest. */
#define GPU_PACK_BYTES 16

/*
 * The reduction kernel's one argument. It combines the sources in order into the target, which
 * may be one of them. All are device addresses, with any alignment.
 */
struct gpu_reduction {
	void *target;
	uint64_t bytes; /* of each buffer; a whole number of elements */
	uint32_t type; /* enum berth_type */
	uint32_t op; /* enum berth_reduce_op */
	uint32_t source_count;
	uint32_t blocks; /* in the grid; berth_gpu_reduce() chooses it */
	const void *sources[GPU_MAX_SOURCES];
};

/* An entry in a list of copies. All are device addresses, with any alignment. */
struct gpu_copy {
	void *to;
	const void *from;
	uint64_t bytes;
	const struct gpu_copy *next; /* or NULL */
} __attribute__((aligned(GPU_PACK_BYTES)));

/*
 * The copy kernel's one argument. The kernel reads the list only when it runs, so the host can
 * decide what to copy after it has queued the kernel.
 */
struct gpu_copies {
	const struct gpu_copy *first;
	uint32_t blocks; /* in the grid; a power of two */
};

/* Rows have values of f32, f16 or bf16. */
#define GPU_VALUE_BYTES(type) ((type) == BERTH_F32 ? 4U : 2U)

/* With these, the argument stays below the drivers' limit of 4 KiB. */
#define GPU_MAX_SUMS 128
#define GPU_MAX_TERMS 400

/*
 * The sum kernel's one argument. Each row of the output is a weighted sum of some of the rows. The
 * terms are in the argument itself, so no memory has to be kept until the kernel has run.
 */
struct gpu_row_sums {
	char *output; /* @count rows, back to back */
	const char *rows;
	uint64_t stride; /* of @rows, in bytes */
	uint32_t type; /* enum berth_type */
	uint32_t hidden; /* values in a row */
	uint32_t count;
	uint32_t blocks_per_row; /* berth_gpu_sum_rows() chooses it */
	struct {
		uint16_t first_term;
		uint8_t terms;
		uint8_t is_copy; /* the only term's row is copied, and keeps its bits */
	} sums[GPU_MAX_SUMS];
	struct {
		uint32_t row;
		float weight;
	} terms[GPU_MAX_TERMS];
};

/* A group of values has one entry in the maxima and, in FP8, one scale. */
#define GPU_GROUP_VALUES 128
#define GPU_GROUPS(hidden) (((hidden) + GPU_GROUP_VALUES - 1) / GPU_GROUP_VALUES)

/*
 * The quantising kernel's one argument. A scale depends on the values of many threads, and no
 * thread may wait for another, so the kernel runs in two passes. The first finds the maxima.
 */
struct gpu_quantisation {
	char *output; /* each row has @hidden bytes, followed by its f32 scales */
	const char *rows; /* @count rows, back to back */
	uint32_t *maxima; /* room for the greatest magnitude in each group of each row */
	uint64_t stride; /* of @output, in bytes */
	uint32_t type; /* enum berth_type */
	uint32_t hidden;
	uint32_t count;
	uint32_t is_fp8; /* or else int8 */
	uint32_t finds_maxima, blocks_per_row; /* berth_gpu_quantise() sets these */
};

#endif
