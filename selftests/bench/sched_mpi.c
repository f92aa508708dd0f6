// SPDX-License-Identifier: MIT
/*
 * Tokens are produced in the send buffer, with their ids behind them, so dispatch is
 * one message and no packing. Experts write into the other send buffer. Results come
 * back in pieces of PIECE_TOKENS from the environment, each summed while it is in the
 * cache and the next is on its way.
 */
#include <mpi.h>

#include "lib/sched/kernels/kernels.h"
#include "sched.h"

#define RESULT_BYTES (TOP_K * ROW_BYTES)

struct round {
	size_t count, piece;
	char *message, *results;
	const struct row_kernels *kernels;
};

static const struct row_kernels *best_kernels(void)
{
#ifdef __x86_64__
	if (__builtin_cpu_supports("avx2"))
		return &berth_row_kernels_avx2;
#endif
	return &berth_row_kernels_portable;
}

static int message_bytes(const struct round *round)
{
	return round->count * (ROW_BYTES + TOP_K * sizeof(int32_t));
}

struct round *round_prepare(int rank, size_t count, uint16_t **tokens)
{
	static struct round rounds[MAX_TOKENS + 1];
	const char *piece = getenv("PIECE_TOKENS");
	struct round *round = &rounds[count];

	round->count = count;
	round->piece = piece ? max_size(strtoul(piece, NULL, 10), 1) : count;
	round->message = big_buffer(message_bytes(round));
	round->results = big_buffer(count * RESULT_BYTES);
	round->kernels = best_kernels();
	*tokens = (uint16_t *)round->message;
	return round;
}

void round_attend(struct round *round, const int32_t *experts, const float *weights,
		  uint16_t *output)
{
	struct mix mix = { .stride = ROW_BYTES, .weighted = TOP_K, .count = TOP_K };

	memcpy(round->message + round->count * ROW_BYTES, experts,
	       round->count * TOP_K * sizeof(*experts));
	MPI_Send(round->message, message_bytes(round), MPI_BYTE, 1, 0, MPI_COMM_WORLD);
	for (size_t token = 0; token < round->count; token++) {
		size_t at = token % round->piece;

		if (!at)
			MPI_Recv(round->results,
				 min_size(round->piece, round->count - token) * RESULT_BYTES,
				 MPI_BYTE, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		mix.rows = round->results + at * RESULT_BYTES;
		mix.weights = weights + token * TOP_K;
		round->kernels->combine(BERTH_BF16, (char *)(output + token * HIDDEN), &mix,
					HIDDEN);
	}
}

void round_serve(struct round *round)
{
	const int32_t *ids = (const int32_t *)(round->message + round->count * ROW_BYTES);
	uint16_t next[EXPERTS + 1] = { 0 }, order[MAX_TOKENS * TOP_K] = { 0 };
	size_t rows = round->count * TOP_K;
	MPI_Request sends[MAX_TOKENS];
	int pieces = 0;

	MPI_Recv(round->message, message_bytes(round), MPI_BYTE, 0, 0, MPI_COMM_WORLD,
		 MPI_STATUS_IGNORE);
	for (size_t row = 0; row < rows; row++)
		next[ids[row] + 1]++;
	for (size_t expert = 0, before = 0; expert < EXPERTS; expert++)
		next[expert] = before += next[expert];
	for (size_t row = 0; row < rows; row++)
		order[next[ids[row]]++] = row;

	for (size_t i = 0; i < rows; i++)
		run_expert(ids[order[i]],
			   (uint16_t *)(round->message + order[i] / TOP_K * ROW_BYTES),
			   (uint16_t *)(round->results + order[i] * ROW_BYTES));
	for (size_t token = 0; token < round->count; token += round->piece)
		MPI_Isend(round->results + token * RESULT_BYTES,
			  min_size(round->piece, round->count - token) * RESULT_BYTES, MPI_BYTE, 0,
			  0, MPI_COMM_WORLD, &sends[pieces++]);
	for (int i = 0; i < pieces; i++)
		MPI_Wait(&sends[i], MPI_STATUS_IGNORE);
}
