/* SPDX-License-Identifier: MIT */
/*
 * The kernels, written once for vectors of any width. An instruction set's file
 * defines VECTOR_BYTES and TARGET, includes this, supplies the helpers
 * declared below, and ends with DEFINE_KERNELS(). The results are those of
 * scalar.c, bit for bit.
 */
#ifndef BERTH_KERNELS_VECTOR_H
#define BERTH_KERNELS_VECTOR_H

#include "kernels.h"

#define VECTOR(type) type __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias))
#define HELPER static __hot_inline TARGET

typedef VECTOR(float) vf32;
typedef VECTOR(double) vf64;
typedef VECTOR(int32_t) vi32;
typedef VECTOR(int64_t) vi64;
typedef VECTOR(uint32_t) vu32;
typedef VECTOR(uint64_t) vu64;

/* Between 16 bits in memory and 32 in a lane. */
HELPER vf32 load_f16(const char *at);
HELPER void store_f16(char *at, vf32 value);
HELPER vu32 load_u16(const char *at);
HELPER void store_u16(char *at, vu32 value);

/* An aligned store that need not fetch its line, and what orders such stores. */
HELPER void store_past_cache(char *at, vu32 value);
HELPER void finish_stores(void);

/* Vectors in flight, to cover the latency of another core's cache. */
#define UNROLL 4
#define UNROLLED(i) _Pragma("GCC unroll 4") for (size_t i = 0; i < UNROLL; i++)

#define BLOCK_BYTES ((size_t)UNROLL * VECTOR_BYTES)

/* Stores take lines from other cores a few at a time; prefetches take many at once. */
#define CLAIM_AHEAD 1024

HELPER void copy_block(char *target, const char *source)
{
	vu32 block[UNROLL];

	UNROLLED(i)
		block[i] = ((const vu32 *)source)[i];
	UNROLLED(i)
		((vu32 *)target)[i] = block[i];
}

/* Between two cores' caches this is several times as fast as memcpy()'s "rep movsb". */
HELPER void copy_blocks(void *target, const void *source, size_t bytes, bool claim)
{
	size_t last = bytes - BLOCK_BYTES, at = -(uintptr_t)target % VECTOR_BYTES;

	_Static_assert(BLOCK_BYTES <= MIN_KERNEL_COPY,
		       "the first and last blocks overlap the rest");
	if (at)
		*(vu32 *)target = *(const vu32 *)source;
	for (; at < last; at += BLOCK_BYTES) {
		for (size_t line = 0; claim && line < BLOCK_BYTES; line += CACHE_LINE)
			__builtin_prefetch((char *)target + at + CLAIM_AHEAD + line, 1);
		copy_block((char *)target + at, (const char *)source + at);
	}
	copy_block((char *)target + last, (const char *)source + last);
}

static TARGET void copy(void *target, const void *source, size_t bytes)
{
	copy_blocks(target, source, bytes, false);
}

static TARGET void share(void *target, const void *source, size_t bytes)
{
	copy_blocks(target, source, bytes, true);
}

static TARGET void stream(void *target, const void *source, size_t bytes)
{
	size_t at = -(uintptr_t)target % CACHE_LINE;

	memcpy(target, source, at);
	for (; at + VECTOR_BYTES <= bytes; at += VECTOR_BYTES)
		store_past_cache((char *)target + at, *(const vu32 *)((const char *)source + at));
	memcpy((char *)target + at, (const char *)source + at, bytes - at);
	finish_stores();
}

#define SELECT(type, mask, yes, no) \
	((type)(((mask) & (__typeof__(mask))(yes)) | (~(mask) & (__typeof__(mask))(no))))

/* For each type in registers: combine two, and finish for storing. */
#define DEFINE_FLOAT(type, element, bits, nan)                                               \
	HELPER type combine_##type(enum berth_reduce_op op, type total, type next)           \
	{                                                                                    \
		bits better = op == BERTH_MIN ? (bits)(next < total) : (bits)(next > total); \
                                                                                             \
		if (op == BERTH_SUM || op == BERTH_AVG)                                      \
			return total + next;                                                 \
		return SELECT(type, better | (bits)(next != next), next, total);             \
	}                                                                                    \
	HELPER type finish_##type(enum berth_reduce_op op, type total, int count)            \
	{                                                                                    \
		if (op == BERTH_AVG)                                                         \
			total /= (element)count;                                             \
		return SELECT(type, (bits)(total != total), (bits){ 0 } + (nan), total);     \
	}

#define DEFINE_INTEGER(type, wrapping)                                                       \
	HELPER type combine_##type(enum berth_reduce_op op, type total, type next)           \
	{                                                                                    \
		type better = op == BERTH_MIN ? (type)(next < total) : (type)(next > total); \
                                                                                             \
		if (op == BERTH_SUM)                                                         \
			return (type)((wrapping)total + (wrapping)next);                     \
		return SELECT(type, better, next, total);                                    \
	}                                                                                    \
	HELPER type finish_##type(enum berth_reduce_op op, type total, int count)            \
	{                                                                                    \
		(void)op;                                                                    \
		(void)count;                                                                 \
		return total;                                                                \
	}

DEFINE_FLOAT(vf32, float, vi32, QUIET_NAN_32)
DEFINE_FLOAT(vf64, double, vi64, QUIET_NAN_64)
DEFINE_INTEGER(vi32, vu32)
DEFINE_INTEGER(vi64, vu64)

#define load_f32(at) (*(const vf32 *)(at))
#define load_f64(at) (*(const vf64 *)(at))
#define load_i32(at) (*(const vi32 *)(at))
#define load_i64(at) (*(const vi64 *)(at))
#define load_bf16(at) ((vf32)(load_u16(at) << 16))
#define store_f32(at, value) (*(vf32 *)(at) = (value))
#define store_f64(at, value) (*(vf64 *)(at) = (value))
#define store_i32(at, value) (*(vi32 *)(at) = (value))
#define store_i64(at, value) (*(vi64 *)(at) = (value))

/* To nearest, ties to even. */
HELPER void store_bf16(char *at, vf32 value)
{
	vu32 bits = (vu32)value;

	store_u16(at, (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

#define DEFINE_LOOP(name, type, element_bytes, lane_bytes)                                         \
	HELPER size_t loop_##name(enum berth_reduce_op op, void *const *targets, int target_count, \
				  const void *const *sources, int source_count, size_t count)      \
	{                                                                                          \
		const size_t step = (size_t)VECTOR_BYTES / (lane_bytes) * (element_bytes);         \
		const size_t end = count * (element_bytes) / (UNROLL * step) * (UNROLL * step);    \
                                                                                                   \
		for (size_t at = 0; at < end; at += UNROLL * step) {                               \
			type total[UNROLL];                                                        \
                                                                                                   \
			UNROLLED(i)                                                                \
				total[i] = load_##name((const char *)sources[0] + at + i * step);  \
			for (int s = 1; s < source_count; s++) {                                   \
				const char *source = (const char *)sources[s] + at;                \
                                                                                                   \
				UNROLLED(i)                                                        \
					total[i] = combine_##type(op, total[i],                    \
								  load_##name(source + i * step)); \
			}                                                                          \
			UNROLLED(i)                                                                \
				total[i] = finish_##type(op, total[i], source_count);              \
			for (int t = 0; t < target_count; t++) {                                   \
				char *target = (char *)targets[t] + at;                            \
                                                                                                   \
				UNROLLED(i)                                                        \
					store_##name(target + i * step, total[i]);                 \
			}                                                                          \
		}                                                                                  \
		return end / (element_bytes);                                                      \
	}

DEFINE_LOOP(f32, vf32, 4, 4)
DEFINE_LOOP(f64, vf64, 8, 8)
DEFINE_LOOP(f16, vf32, 2, 4)
DEFINE_LOOP(bf16, vf32, 2, 4)
DEFINE_LOOP(i32, vi32, 4, 4)
DEFINE_LOOP(i64, vi64, 8, 8)

/* For a pair, the pointers stay in registers. */
#define DEFINE_REDUCE(name, op)                                                                 \
	static TARGET size_t name##_##op(const struct reduction *r, size_t count)               \
	{                                                                                       \
		if (r->source_count == 2 && r->target_count == 1)                               \
			return loop_##name(BERTH_##op, (void *[]){ r->targets[0] }, 1,          \
					   (const void *[]){ r->sources[0], r->sources[1] }, 2, \
					   count);                                              \
		return loop_##name(BERTH_##op, r->targets, r->target_count, r->sources,         \
				   r->source_count, count);                                     \
	}

#define EACH_INTEGER_OP(apply, name) apply(name, SUM) apply(name, MIN) apply(name, MAX)
#define EACH_FLOAT_OP(apply, name) EACH_INTEGER_OP(apply, name) apply(name, AVG)
#define ENTRY(name, op) [BERTH_##op] = name##_##op,

#define DEFINE_KERNELS(isa)                                           \
	EACH_FLOAT_OP(DEFINE_REDUCE, f32)                             \
	EACH_FLOAT_OP(DEFINE_REDUCE, f64)                             \
	EACH_FLOAT_OP(DEFINE_REDUCE, f16)                             \
	EACH_FLOAT_OP(DEFINE_REDUCE, bf16)                            \
	EACH_INTEGER_OP(DEFINE_REDUCE, i32)                           \
	EACH_INTEGER_OP(DEFINE_REDUCE, i64)                           \
	const struct kernels berth_kernels_##isa = {                  \
		.name = #isa,                                         \
		.copy = copy,                                         \
		.share = share,                                       \
		.stream = stream,                                     \
		.reduce[BERTH_F32] = { EACH_FLOAT_OP(ENTRY, f32) },   \
		.reduce[BERTH_F64] = { EACH_FLOAT_OP(ENTRY, f64) },   \
		.reduce[BERTH_F16] = { EACH_FLOAT_OP(ENTRY, f16) },   \
		.reduce[BERTH_BF16] = { EACH_FLOAT_OP(ENTRY, bf16) }, \
		.reduce[BERTH_I32] = { EACH_INTEGER_OP(ENTRY, i32) }, \
		.reduce[BERTH_I64] = { EACH_INTEGER_OP(ENTRY, i64) }, \
	}

#endif
