/* SPDX-License-Identifier: MIT */
/*
 * Copying, reducing and converting, with the best instructions that the CPU has. In the
 * default floating-point mode, every instruction set gives identical results.
 */
#ifndef BERTH_SIMD_INTERNAL_H
#define BERTH_SIMD_INTERNAL_H

#include "../core/internal.h"
#include "element.h"

/* Combines the sources in order, and writes the result to every target. A target may be a source.
 */
struct reduction {
	void *const *targets;
	const void *const *sources;
	int target_count;
	int source_count;
};

/* Reduces whole blocks from the start, up to @count elements. Returns how many it has done. */
typedef size_t (*reduce_fn)(const struct reduction *reduction, size_t count);

#define HALF_BYTES ((size_t)2)
#define MAX_WEIGHTED_ROWS 64
/* How many FP8 values share a scale. */
#define FP8_BLOCK 128

/* Rows of f32, f16 or bf16 to be summed. The first @weighted of @count have a weight. */
struct weighted_rows {
	const char *rows;
	size_t stride;
	const float *weights;
	uint32_t weighted, count;
	const uint32_t *indexes; /* which of @rows to sum; NULL for the first @count */
};

/* Writes @hidden bytes and then their f32 scales. @smoothing may be NULL. */
typedef void (*quantise_fn)(enum berth_type type, char *output, const char *row,
			    const float *smoothing, size_t hidden);

struct row_kernels {
	void (*sum)(enum berth_type type, char *output, const struct weighted_rows *rows,
		    size_t hidden);
	quantise_fn to_int8; /* with one scale */
	quantise_fn to_fp8; /* with a scale for each FP8_BLOCK values */
};

struct kernels {
	const char *name;
	/* Copies at least MIN_KERNEL_COPY bytes. The buffers must not overlap. */
	void (*copy)(void *target, const void *source, size_t bytes);
	/* The same, for a target that other cores have in their caches. */
	void (*share)(void *target, const void *source, size_t bytes);
	/* The same, with non-temporal stores. */
	void (*stream)(void *target, const void *source, size_t bytes);
	reduce_fn reduce[TYPE_COUNT][OP_COUNT]; /* NULL where there is only the scalar code */
	const struct row_kernels *rows;
};

#define MIN_KERNEL_COPY 256
/* Copying more of a result than this through the cache would only evict its start. */
#define CACHED_BYTES (8 * MIB)

extern const struct kernels berth_kernels_avx2, berth_kernels_avx512, berth_kernels_neon,
	berth_kernels_generic;
/* These use only the vector instructions that every CPU of the architecture has: SSE2 or NEON. */
extern const struct row_kernels berth_row_kernels_baseline;

/* dispatch.c */

/* Chooses the best kernels that the CPU can run, or those that BERTH_ISA names. */
int berth_kernels_choose(const struct kernels **kernels);
void berth_simd_reduce(const struct kernels *kernels, enum berth_type type, enum berth_reduce_op op,
		       const struct reduction *reduction, size_t count);
/* Sets the default floating-point mode. Returns the old one, for the second call to restore. */
uint64_t berth_float_mode_enter(void);
void berth_float_mode_leave(uint64_t mode);

/* sharing.c */

/* Below this, non-temporal stores do not repay their fence. */
#define MIN_STREAMED_BYTES (4 * KIB)
/* How much a writer copies before it times the two kinds of store again. */
#define BYTES_BETWEEN_TRIALS (4 * MIB)

/* What one writer has learned of the way to its readers. It starts zeroed. */
struct sharer {
	size_t bytes_since_trial;
	unsigned int votes;
	bool streams; /* non-temporal stores are the faster ones */
};

/* Whether any of the next @bytes may be written with non-temporal stores, if only in a trial. */
static inline bool sharer_may_stream(const struct sharer *sharer, size_t bytes)
{
	return sharer->streams || sharer->bytes_since_trial + bytes >= BYTES_BETWEEN_TRIALS;
}

/* Counts one trial of the two kinds of store. */
void berth_sharer_vote(struct sharer *sharer, int64_t cached_ns, int64_t streamed_ns);
/* Copies at least MIN_STREAMED_BYTES for other cores to read, with the faster kind. */
void berth_share_long(struct sharer *sharer, const struct kernels *kernels, void *target,
		      const void *source, size_t bytes);

/* scalar.c */

/* Reduces the elements from @first up to @count, one at a time. */
void berth_reduce_scalar(enum berth_type type, enum berth_reduce_op op,
			 const struct reduction *reduction, size_t first, size_t count);

/* widen.c */

/*
 * A reduction in two levels works on widened elements, so that it rounds only once and an
 * integer average stays exact. Each element becomes @lanes values of @type, which are combined
 * with @op.
 */
struct widening {
	enum berth_type type;
	enum berth_reduce_op op;
	size_t lanes;
	bool is_plain; /* widening and narrowing would only copy */
};

struct widening berth_widening(enum berth_type type, enum berth_reduce_op op);
void berth_widen(enum berth_type type, enum berth_reduce_op op, void *target, const void *source,
		 size_t count);
/* Finishes a reduction of @ranks values. */
void berth_narrow(enum berth_type type, enum berth_reduce_op op, int ranks, void *target,
		  const void *source, size_t count);

#define TYPE_SIZE_ENTRY(constant, name, stored, wide) [constant] = sizeof(stored),

static inline size_t type_size(enum berth_type type)
{
	static const unsigned char sizes[TYPE_COUNT] = { EACH_TYPE(TYPE_SIZE_ENTRY) };

	return (unsigned int)type < TYPE_COUNT ? sizes[type] : 0;
}

/* The bitwise operations take only integers. */
static inline bool op_takes_type(enum berth_reduce_op op, enum berth_type type)
{
	return op < BERTH_AND || type > BERTH_BF16;
}

static inline void copy_bytes(const struct kernels *kernels, void *target, const void *source,
			      size_t bytes)
{
	if (bytes >= MIN_KERNEL_COPY)
		kernels->copy(target, source, bytes);
	else if (bytes)
		memcpy(target, source, bytes);
}

static inline void share_bytes(const struct kernels *kernels, void *target, const void *source,
			       size_t bytes)
{
	if (bytes >= MIN_KERNEL_COPY)
		kernels->share(target, source, bytes);
	else
		copy_bytes(kernels, target, source, bytes);
}

/* As that, but a long copy uses the kind of store that @sharer has found faster. */
static inline void share_with(struct sharer *sharer, const struct kernels *kernels, void *target,
			      const void *source, size_t bytes)
{
	if (bytes >= MIN_STREAMED_BYTES)
		berth_share_long(sharer, kernels, target, source, bytes);
	else
		share_bytes(kernels, target, source, bytes);
}

#endif
