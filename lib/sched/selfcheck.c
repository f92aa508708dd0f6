// SPDX-License-Identifier: MIT
/* Loading the exchange's GPU kernels, and checking them against the CPU once in each process. */
#include <stdio.h>

#include "internal.h"

/* The last group of values and the last pack are not whole. */
#define HIDDEN 300
#define ROWS 4
#define QUANTISED_STRIDE 320

_Static_assert(GPU_GROUP_VALUES == FP8_BLOCK, "a group of the kernel has one FP8 scale");

struct check_memory {
	char rows[ROWS * HIDDEN * sizeof(float)];
	char sums[ROWS * HIDDEN * sizeof(float)];
	char quantised[2][ROWS * QUANTISED_STRIDE]; /* int8, and then FP8 */
	uint32_t maxima[ROWS * GPU_GROUPS(HIDDEN)];
};

_Static_assert(sizeof(struct check_memory) <= SELFCHECK_BYTES, "the check fits in its memory");

/* Sum number N has the first N + 1 rows. With these weights, its products must be rounded. */
static const float weights[ROWS] = { 0.3F, -0.7F, 1, 1.1F };

/* The rows have denormals, ordinary numbers, numbers of any size, and infinities and NaNs. */
static void fill_rows(enum berth_type type, char *rows)
{
	for (size_t i = 0; i < (size_t)ROWS * HIDDEN; i++) {
		union f32 value = { .bits = mix_bits(i + 1) };
		uint16_t half;

		if (i / HIDDEN == 0)
			value.bits &= type == BERTH_F16 ? 0x83ffffff : 0x807fffff;
		else if (i / HIDDEN == 1)
			value.bits = (value.bits & 0x87ffffff) | 0x38000000;
		else if (i / HIDDEN == 2)
			value.bits &= 0xbfffffff;
		else if (i % 7 == 0)
			value.bits = (value.bits & 0x80010000) |
				     (type == BERTH_F16 ? 0x7c000000 : 0x7f800000);
		half = value.bits >> 16;
		memcpy(rows + i * type_size(type), type == BERTH_F32 ? (void *)&value : &half,
		       type_size(type));
	}
}

static int queue_kernels(struct copier *copier, enum berth_type type, struct check_memory *memory)
{
	struct gpu_row_sums sums = { memory->sums, memory->rows, HIDDEN * type_size(type),
				     type,	   HIDDEN,	 .count = ROWS };
	struct gpu_entry entry;
	int ret = berth_gpu_enter(copier->gpu, &entry);

	if (ret)
		return ret;
	for (uint32_t row = 0; row < ROWS; row++) {
		sums.sums[row].terms = row + 1;
		sums.terms[row].row = row;
		sums.terms[row].weight = weights[row];
	}
	ret = berth_gpu_sum_rows(copier->gpu, &sums, copier->stream);
	for (int fp8 = 0; !ret && fp8 < 2; fp8++) {
		struct gpu_quantisation job = { memory->quantised[fp8],
						memory->rows,
						memory->maxima,
						QUANTISED_STRIDE,
						type,
						HIDDEN,
						ROWS,
						.is_fp8 = fp8 };

		ret = berth_gpu_quantise(copier->gpu, &job, copier->stream);
	}
	berth_gpu_leave(copier->gpu, &entry);
	return ret;
}

/* Returns the name of a result that differs from the CPU's, or NULL. */
static const char *find_difference(enum berth_type type, const struct check_memory *memory)
{
	const struct row_kernels *cpu = &berth_row_kernels_baseline;
	size_t row_bytes = HIDDEN * type_size(type);
	char expected[HIDDEN * sizeof(float)];

	for (size_t row = 0; row < ROWS; row++) {
		struct weighted_rows input = { memory->rows, row_bytes, weights,
					       row + 1,	     row + 1,	NULL };

		cpu->sum(type, expected, &input, HIDDEN);
		if (memcmp(expected, memory->sums + row * row_bytes, row_bytes) != 0)
			return "sum";
		cpu->to_int8(type, expected, memory->rows + row * row_bytes, NULL, HIDDEN);
		if (memcmp(expected, memory->quantised[0] + row * QUANTISED_STRIDE,
			   HIDDEN + sizeof(float)) != 0)
			return "int8 row";
		cpu->to_fp8(type, expected, memory->rows + row * row_bytes, NULL, HIDDEN);
		if (memcmp(expected, memory->quantised[1] + row * QUANTISED_STRIDE,
			   HIDDEN + GPU_GROUPS(HIDDEN) * sizeof(float)) != 0)
			return "FP8 row";
	}
	return NULL;
}

static int check_type(struct copier *copier, enum berth_type type, void *memory, void *address)
{
	const char *differs;
	uint64_t mode;
	int ret;

	fill_rows(type, ((struct check_memory *)memory)->rows);
	ret = queue_kernels(copier, type, address) ?: berth_copier_finish(copier);
	if (ret)
		return ret;
	mode = berth_float_mode_enter();
	differs = find_difference(type, memory);
	berth_float_mode_leave(mode);
	return differs ? fail(-EIO, "the kernel's %s for type %u differs from the CPU's", differs,
			      type)
		       : 0;
}

void berth_sched_check_kernels(struct copier *copier, void *memory, void *address)
{
	int ret;

	if (load_acquire(&copier->gpu->row_kernels_checked))
		return;
	ret = berth_gpu_load_kernels(copier->gpu) ?:
	      check_type(copier, BERTH_F32, memory, address) ?:
	      check_type(copier, BERTH_F16, memory, address) ?:
	      check_type(copier, BERTH_BF16, memory, address);
	if (ret)
		snprintf(copier->kernel_failure, sizeof(copier->kernel_failure), "%s",
			 berth_last_error());
	else
		store_release(&copier->gpu->row_kernels_checked, true);
}
