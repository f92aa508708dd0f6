/* SPDX-License-Identifier: MIT */
/*
 * A round of the exchange between rank 0, attention, and rank 1, FFN. berth and MPI
 * each implement it, under the same producer, experts, consumer and clock. Both send
 * a token once, hand the experts pointers to rows where they lie, and sum with the
 * same code. An error ends the program.
 */
#ifndef BERTH_BENCH_SCHED_H
#define BERTH_BENCH_SCHED_H

#include <stddef.h>
#include <stdint.h>

#define HIDDEN 7168
#define EXPERTS 256
#define TOP_K 8
#define ROW_BYTES (HIDDEN * sizeof(uint16_t))
#define MAX_TOKENS 128

struct round;

/* Both ranks call it. *@tokens is where rank 0 is to produce them. It lasts until the end. */
struct round *round_prepare(int rank, size_t count, uint16_t **tokens);
/* Dispatch and combine. */
void round_attend(struct round *round, const int32_t *experts, const float *weights,
		  uint16_t *output);
/* Batch, run_expert() on each row in the order of their experts, and return. */
void round_serve(struct round *round);

void run_expert(int64_t expert, const uint16_t *input, uint16_t *output);
/* Zeroed, touched, and on huge pages if they can be had, as berth's windows are. */
void *big_buffer(size_t bytes);

#endif
