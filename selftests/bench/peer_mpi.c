// SPDX-License-Identifier: MIT
/* MPI's default error handler ends the job. */
#include <mpi.h>

#include "peer.h"

void peer_start(int *rank, int *ranks)
{
	MPI_Init(NULL, NULL);
	MPI_Comm_rank(MPI_COMM_WORLD, rank);
	MPI_Comm_size(MPI_COMM_WORLD, ranks);
}

void peer_finish(void)
{
	MPI_Finalize();
}

void peer_barrier(void)
{
	MPI_Barrier(MPI_COMM_WORLD);
}

double peer_greatest(double value)
{
	double greatest;

	MPI_Allreduce(&value, &greatest, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
	return greatest;
}

/* peer_ucx.c has its own. */
__attribute__((weak)) void peer_send(int to, const void *buffer, size_t bytes)
{
	MPI_Send(buffer, (int)bytes, MPI_BYTE, to, 0, MPI_COMM_WORLD);
}

__attribute__((weak)) void peer_recv(int from, void *buffer, size_t bytes)
{
	MPI_Recv(buffer, (int)bytes, MPI_BYTE, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

void peer_allreduce(const float *send, float *recv, size_t count)
{
	MPI_Allreduce(send, recv, (int)count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

void *peer_reserve(int to, void *spare, size_t bytes)
{
	return spare;
}

void peer_commit(int to, void *space, size_t bytes)
{
	peer_send(to, space, bytes);
}

const void *peer_acquire(int from, void *spare, size_t bytes)
{
	peer_recv(from, spare, bytes);
	return spare;
}

void peer_release(int from)
{
}

void *peer_best_memory(size_t bytes)
{
	void *memory;

	MPI_Alloc_mem((MPI_Aint)bytes, MPI_INFO_NULL, &memory);
	return memory;
}
