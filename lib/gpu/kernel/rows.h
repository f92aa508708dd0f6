/* SPDX-License-Identifier: MIT */
/*
 * The bodies of the kernels that sum and quantise the exchange's rows. They give the same bits as
 * simd/rows.h. Like the reduction, they never wait, and are valid as C too.
 */
#ifndef BERTH_GPU_KERNEL_ROWS_H
#define BERTH_GPU_KERNEL_ROWS_H

#include "pack.h"

typedef PACK_OF(uint8_t) pack_of_bytes;
typedef PACK_OF(uint16_t) pack_of_halves;
typedef PACK_OF(float) pack_of_floats;

#define MAX_LANES (GPU_PACK_BYTES / sizeof(uint16_t))
#define LANES_OF(type) (GPU_PACK_BYTES / GPU_VALUE_BYTES(type))
#define UNROLLED(i, count) \
	_Pragma("GCC unroll 16") for (unsigned int i = 0, i##_end = (count); i < i##_end; i++)

/* Calls @fn with the type as a constant, so that its loops unroll and use only registers. */
#define WITH_CONSTANT_TYPE(type, fn, ...)                    \
	((type) == BERTH_BF16  ? fn(BERTH_BF16, __VA_ARGS__) \
	 : (type) == BERTH_F16 ? fn(BERTH_F16, __VA_ARGS__)  \
			       : fn(BERTH_F32, __VA_ARGS__))

ELEMENT_INLINE float value_in(uint32_t type, pack values, unsigned int lane)
{
	if (type == BERTH_F32)
		return ((pack_of_floats)values)[lane];
	return type == BERTH_F16 ? from_f16(((pack_of_halves)values)[lane])
				 : from_bf16(((pack_of_halves)values)[lane]);
}

/* How many of the bytes from @offset to @end fit in a pack. */
ELEMENT_INLINE unsigned int pack_bytes(uint64_t offset, uint64_t end)
{
	return offset >= end ? 0 : end - offset < GPU_PACK_BYTES ? end - offset : GPU_PACK_BYTES;
}

/* Summing */

ELEMENT_INLINE pack sum_pack(uint32_t type, const struct gpu_row_sums *sums, uint32_t first,
			     uint32_t end, uint64_t offset, unsigned int bytes)
{
	float totals[MAX_LANES] = { 0 };
	pack_of_halves halves = { 0 };
	pack_of_floats floats = { 0 };

	for (uint32_t term = first; term < end; term++) {
		pack values =
			load_pack(sums->rows, sums->terms[term].row * sums->stride + offset, bytes);

		UNROLLED(i, LANES_OF(type))
			totals[i] = __builtin_fmaf(value_in(type, values, i),
						   sums->terms[term].weight, totals[i]);
	}
	UNROLLED(i, LANES_OF(type)) {
		if (type == BERTH_F32)
			floats[i] = to_f32(totals[i]);
		else
			halves[i] = type == BERTH_F16 ? to_f16(totals[i]) : to_bf16(totals[i]);
	}
	return type == BERTH_F32 ? (pack)floats : (pack)halves;
}

/* The work of one thread, which is one pack of one sum. All threads of a block have the same sum.
 */
ELEMENT_INLINE void sum_in_thread(const struct gpu_row_sums *sums, uint32_t block, uint32_t thread)
{
	uint32_t index = block / sums->blocks_per_row;
	uint32_t first = sums->sums[index].first_term, end = first + sums->sums[index].terms;
	uint64_t row_bytes = (uint64_t)sums->hidden * GPU_VALUE_BYTES(sums->type);
	uint64_t offset = ((uint64_t)(block % sums->blocks_per_row) * GPU_BLOCK_THREADS + thread) *
			  GPU_PACK_BYTES;
	unsigned int bytes = pack_bytes(offset, row_bytes);
	pack result;

	if (!bytes)
		return;
	if (sums->sums[index].is_copy)
		result = load_pack(sums->rows, sums->terms[first].row * sums->stride + offset,
				   bytes);
	else
		result = WITH_CONSTANT_TYPE(sums->type, sum_pack, sums, first, end, offset, bytes);
	store_pack(sums->output, index * row_bytes + offset, result, bytes);
}

/* Quantising */

/* The values that become one pack of quantised bytes. */
struct values {
	float of[GPU_PACK_BYTES];
};

ELEMENT_INLINE struct values widen_packs(uint32_t type, const char *row, uint64_t hidden,
					 uint64_t first)
{
	struct values values;

	UNROLLED(part, GPU_VALUE_BYTES(type)) {
		uint64_t offset = first * GPU_VALUE_BYTES(type) + (uint64_t)part * GPU_PACK_BYTES;
		unsigned int bytes = pack_bytes(offset, hidden * GPU_VALUE_BYTES(type));
		pack stored = bytes ? load_pack(row, offset, bytes) : (pack){ 0 };

		UNROLLED(i, LANES_OF(type))
			values.of[part * LANES_OF(type) + i] = value_in(type, stored, i);
	}
	return values;
}

/*
 * Loads the values of row number @row from @first on. Those past its end are zero. Both passes call
 * this one copy, which keeps the kernel small and quick to load.
 */
static __attribute__((noinline)) struct values
load_values(uint32_t type, const char *rows, uint64_t hidden, uint32_t row, uint32_t first)
{
	return WITH_CONSTANT_TYPE(type, widen_packs, rows + row * hidden * GPU_VALUE_BYTES(type),
				  hidden, first);
}

/* Compared as integers, magnitudes keep their order, and a NaN is greater than any number. */
ELEMENT_INLINE void find_maximum(const struct gpu_quantisation *job, uint32_t row, uint32_t group)
{
	uint32_t greatest = 0;

	_Pragma("GCC unroll 1") for (uint32_t at = 0; at < GPU_GROUP_VALUES; at += GPU_PACK_BYTES)
	{
		struct values values = load_values(job->type, job->rows, job->hidden, row,
						   group * GPU_GROUP_VALUES + at);

		UNROLLED(i, GPU_PACK_BYTES) {
			uint32_t magnitude = (union f32){ .value = values.of[i] }.bits & INT32_MAX;

			greatest = magnitude > greatest ? magnitude : greatest;
		}
	}
	job->maxima[(uint64_t)row * GPU_GROUPS(job->hidden) + group] = greatest;
}

/* Rounds to nearest, with ties to even. After adding 1.5 x 2^23, the lowest bit counts as 1. */
ELEMENT_INLINE uint8_t to_int8(float value)
{
	return (union f32){ .value = value + 0x1.8p23F }.bits;
}

/* Rounds to e4m3, to nearest with ties to even. The magnitude must be below 464. */
ELEMENT_INLINE uint8_t to_e4m3(float value)
{
	union f32 f = { .value = __builtin_fabsf(value) };
	uint32_t sign = (union f32){ .value = value }.bits >> 24 & 0x80;

	if (f.value >= 0x1p-6F)
		return sign | (f.bits - (120U << 23) + 0x7ffff + (f.bits >> 20 & 1)) >> 20;
	/* After adding 2^14, the lowest bit of the f32 has the value of the smallest denormal. */
	f.value += 0x1p14F;
	return sign | (f.bits & 0xf);
}

ELEMENT_INLINE pack encode_pack(const struct gpu_quantisation *job, uint32_t row, uint32_t first,
				float factor)
{
	struct values values = load_values(job->type, job->rows, job->hidden, row, first);
	pack_of_bytes codes = { 0 };

	UNROLLED(i, GPU_PACK_BYTES)
		codes[i] = job->is_fp8 ? to_e4m3(values.of[i] * factor)
				       : to_int8(values.of[i] * factor);
	return (pack)codes;
}

/* Writes a pack of quantised values from number @first on, and the scale if they are its first. */
ELEMENT_INLINE void quantise_pack(const struct gpu_quantisation *job, uint32_t row, uint32_t first)
{
	const uint32_t *maxima = job->maxima + (uint64_t)row * GPU_GROUPS(job->hidden);
	uint32_t begin = job->is_fp8 ? first / GPU_GROUP_VALUES : 0;
	uint32_t end = job->is_fp8 ? begin + 1 : GPU_GROUPS(job->hidden);
	char *output = job->output + row * job->stride;
	union f32 greatest = { .bits = 0 }, scale;
	pack codes = { 0 };
	float factor;

	for (uint32_t group = begin; group < end; group++)
		greatest.bits = maxima[group] > greatest.bits ? maxima[group] : greatest.bits;
	factor = (job->is_fp8 ? 448.0F : 127.0F) / greatest.value;
	scale.bits = factor > 0 ? 0 : QUIET_NAN_32;
	if (factor > 0 && factor < __builtin_inff()) {
		codes = encode_pack(job, row, first, factor);
		scale.value = 1 / factor;
	}
	store_pack(output, first, codes, pack_bytes(first, job->hidden));
	if (first == begin * GPU_GROUP_VALUES)
		store_pack(output, job->hidden + begin * sizeof(scale), (pack){ scale.bits, 0 },
			   sizeof(scale));
}

/* The work of one thread: a group of values in the first pass, and a pack of output in the second.
 */
ELEMENT_INLINE void quantise_in_thread(const struct gpu_quantisation *job, uint32_t block,
				       uint32_t thread)
{
	uint32_t row = block / job->blocks_per_row;
	uint32_t index = block % job->blocks_per_row * GPU_BLOCK_THREADS + thread;

	if (job->finds_maxima && index < GPU_GROUPS(job->hidden))
		find_maximum(job, row, index);
	else if (!job->finds_maxima && (uint64_t)index * GPU_PACK_BYTES < job->hidden)
		quantise_pack(job, row, index * GPU_PACK_BYTES);
}

#endif
