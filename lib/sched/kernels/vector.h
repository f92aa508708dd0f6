/* SPDX-License-Identifier: MIT */
/*
 * The kernels, written once for vectors of any width. An instruction set's file
 * defines VECTOR_BYTES and TARGET, includes this and supplies the helpers declared
 * below. A row's tail goes through a padded copy, so there is no scalar form.
 */
#ifndef BERTH_SCHED_VECTOR_H
#define BERTH_SCHED_VECTOR_H

#include <math.h>

#include "kernels.h"

#define LANES ((size_t)VECTOR_BYTES / 4)
#define VECTOR(type, lanes) \
	type __attribute__((vector_size((lanes) * sizeof(type)), aligned(1), may_alias))
#define HELPER static __hot_inline TARGET

typedef VECTOR(float, LANES) vf32;
typedef VECTOR(int32_t, LANES) vi32;
typedef VECTOR(uint32_t, LANES) vu32;
typedef VECTOR(uint16_t, LANES) vu16;
typedef VECTOR(int8_t, LANES) vi8;

HELPER vf32 load_f16(const char *at);
HELPER void store_f16(char *at, vf32 value);
HELPER vu32 load_u16(const char *at);
/* To nearest with ties to even, of values that fit. */
HELPER void store_i8(char *at, vf32 value);
/* With one rounding. */
HELPER vf32 multiply_add(vf32 value, float weight, vf32 total);

#define SELECT(mask, yes, no) (((vu32)(mask) & (yes)) | (~(vu32)(mask) & (no)))
#define MAGNITUDE 0x7fffffffU
#define QUIET_NAN 0x7fc00000U

/* Vectors in a block of a sum. */
#define UNROLL 8
#define UNROLLED(i, step) _Pragma("GCC unroll 8") for (size_t i = 0; i < UNROLL; i += step)
#define BLOCK_BYTES (UNROLL * LANES * HALF_BYTES)
#define WRITE_AHEAD_BYTES KIB

/* Two vectors' worth. A bf16 widens where it lies, so even and odd values part company. */
HELPER void load_pair(enum berth_type type, const char *at, vf32 *pair)
{
	if (type == BERTH_F16) {
		pair[0] = load_f16(at);
		pair[1] = load_f16(at + LANES * HALF_BYTES);
	} else {
		pair[0] = (vf32)(*(const vu32 *)at << 16);
		pair[1] = (vf32)(*(const vu32 *)at & 0xffff0000);
	}
}

HELPER vu32 with_one_nan(vf32 value)
{
	return SELECT(value != value, QUIET_NAN, (vu32)value);
}

/* In the upper half, to nearest with ties to even. */
HELPER vu32 round_to_bf16(vu32 bits)
{
	return bits + 0x7fff + (bits >> 16 & 1);
}

HELPER void store_pair(enum berth_type type, char *at, const vf32 *pair)
{
	vu32 first = with_one_nan(pair[0]), second = with_one_nan(pair[1]);

	if (type == BERTH_F16) {
		store_f16(at, (vf32)first);
		store_f16(at + LANES * HALF_BYTES, (vf32)second);
	} else {
		*(vu32 *)at = round_to_bf16(first) >> 16 | (round_to_bf16(second) & 0xffff0000);
	}
}

HELPER void combine_block(enum berth_type type, char *output, const char *rows, size_t stride,
			  const struct mix *mix)
{
	vf32 total[UNROLL] = { { 0 } }, pair[2];

	for (uint32_t slot = 0; slot < mix->count; slot++, rows += stride) {
		float weight = slot < mix->weighted ? mix->weights[slot] : 1;

		UNROLLED(i, 2) {
			load_pair(type, rows + i * LANES * HALF_BYTES, pair);
			total[i] = multiply_add(pair[0], weight, total[i]);
			total[i + 1] = multiply_add(pair[1], weight, total[i + 1]);
		}
	}
	UNROLLED(i, 2)
		store_pair(type, output + i * LANES * HALF_BYTES, &total[i]);
}

HELPER void combine_as(enum berth_type type, char *output, const struct mix *given, size_t hidden)
{
	/* A copy, which stores to @output cannot alias. */
	const struct mix mix = *given;
	size_t tail = hidden * HALF_BYTES % BLOCK_BYTES, end = hidden * HALF_BYTES - tail;
	char padded[MAX_SLOTS][BLOCK_BYTES];

	for (size_t at = 0; at < end; at += BLOCK_BYTES) {
		/* The hardware reads the rows ahead, but falls behind on the output among them. */
		for (size_t line = 0; line < BLOCK_BYTES; line += CACHE_LINE)
			prefetch_for_write(output + at + WRITE_AHEAD_BYTES + line);
		combine_block(type, output + at, mix.rows + at, mix.stride, &mix);
	}
	if (!tail)
		return;
	memset(padded, 0, mix.count * BLOCK_BYTES);
	for (uint32_t slot = 0; slot < mix.count; slot++)
		memcpy(padded[slot], mix.rows + slot * mix.stride + end, tail);
	combine_block(type, padded[0], (char *)padded, BLOCK_BYTES, &mix);
	memcpy(output + end, padded[0], tail);
}

static TARGET void combine(enum berth_type type, char *output, const struct mix *mix, size_t hidden)
{
	if (type == BERTH_F16)
		combine_as(BERTH_F16, output, mix, hidden);
	else
		combine_as(BERTH_BF16, output, mix, hidden);
}

/* Values @at to @at + @count of a row, smoothed, and then zeros. */
HELPER vf32 load_smoothed(enum berth_type type, const char *row, const float *smoothing, size_t at,
			  size_t count)
{
	char halves[LANES * HALF_BYTES] = { 0 };
	vf32 value, factors = { 0 };

	memcpy(halves, row + at * HALF_BYTES, count * HALF_BYTES);
	value = type == BERTH_F16 ? load_f16(halves) : (vf32)(load_u16(halves) << 16);
	if (!smoothing)
		return value;
	memcpy(&factors, smoothing + at, count * sizeof(float));
	return value * factors;
}

/* As integers, magnitudes keep their order and a NaN is the greatest. */
HELPER vi32 greater_magnitude(vi32 greatest, vf32 value)
{
	vi32 magnitude = (vi32)((vu32)value & MAGNITUDE);

	return (vi32)SELECT(magnitude > greatest, (vu32)magnitude, (vu32)greatest);
}

HELPER void store_quantised(char *at, vf32 value, float factor, size_t count)
{
	char bytes[LANES];

	store_i8(bytes, value * factor);
	memcpy(at, bytes, count);
}

HELPER void quantise_as(enum berth_type type, char *output, const char *row, const float *smoothing,
			size_t hidden)
{
	size_t tail = hidden % LANES, end = hidden - tail;
	vf32 last = load_smoothed(type, row, smoothing, end, tail);
	vi32 greatest = greater_magnitude((vi32){ 0 }, last);
	float factor, scale;
	size_t lane = 0;

	for (size_t at = 0; at < end; at += LANES)
		greatest =
			greater_magnitude(greatest, load_smoothed(type, row, smoothing, at, LANES));
	for (size_t i = 1; i < LANES; i++)
		lane = greatest[i] > greatest[lane] ? i : lane;
	factor = 127 / ((vf32)greatest)[lane];

	if (factor > 0 && isfinite(factor)) {
		for (size_t at = 0; at < end; at += LANES)
			store_quantised(output + at, load_smoothed(type, row, smoothing, at, LANES),
					factor, LANES);
		store_quantised(output + end, last, factor, tail);
		scale = 1 / factor;
	} else {
		memset(output, 0, hidden);
		scale = factor > 0 ? 0 : NAN;
	}
	memcpy(output + hidden, &scale, sizeof(scale));
}

static TARGET void quantise(enum berth_type type, char *output, const char *row,
			    const float *smoothing, size_t hidden)
{
	if (type == BERTH_F16)
		quantise_as(BERTH_F16, output, row, smoothing, hidden);
	else
		quantise_as(BERTH_BF16, output, row, smoothing, hidden);
}

#endif
