// SPDX-License-Identifier: MIT
/*
 * The shm and net cases, as one job of one library. It takes turns with the other
 * libraries' jobs, as turns.h describes.
 */
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "peer.h"
#include "turns.h"

#define LINE 64
#define MAX_BYTES ((size_t)16 << 20)

static int rank, ranks;
static char *send_buffer, *recv_buffer, *best_memory;
static uint32_t stamp;
static bool wrong;

/* The producer writes each cache line afresh, and the consumer reads each. */
static void produce(void *buffer, size_t bytes, float value)
{
	_Pragma("GCC unroll 4") for (size_t at = 0; at < bytes; at += LINE) *
		(volatile float *)((char *)buffer + at) = value;
}

static void consume(const void *buffer, size_t bytes, float value)
{
	uint32_t expected, difference = 0;

	memcpy(&expected, &value, sizeof(expected));
	_Pragma("GCC unroll 4") for (size_t at = 0; at < bytes; at += LINE) difference |=
		*(const volatile uint32_t *)((const char *)buffer + at) ^ expected;
	wrong |= difference != 0;
}

/* Small enough for sums to be exact. */
static float next_value(void)
{
	return (float)(++stamp & 0xffff);
}

static void send_there_and_back(size_t bytes)
{
	for (int sender = 0; sender < 2; sender++) {
		float value = next_value();

		if (rank == sender) {
			produce(send_buffer, bytes, value);
			peer_send(!rank, send_buffer, bytes);
		} else {
			peer_recv(sender, recv_buffer, bytes);
			consume(recv_buffer, bytes, value);
		}
	}
}

static void in_place_there_and_back(size_t bytes)
{
	for (int sender = 0; sender < 2; sender++) {
		float value = next_value();

		if (rank == sender) {
			void *space = peer_reserve(!rank, send_buffer, bytes);

			produce(space, bytes, value);
			peer_commit(!rank, space, bytes);
		} else {
			consume(peer_acquire(sender, recv_buffer, bytes), bytes, value);
			peer_release(sender);
		}
	}
}

static void reduce(char *send, char *recv, size_t bytes)
{
	int sum_of_ranks = ranks * (ranks - 1) / 2;
	float value = next_value();

	produce(send, bytes, value + (float)rank);
	peer_allreduce((float *)send, (float *)recv, bytes / sizeof(float));
	consume(recv, bytes, value * (float)ranks + (float)sum_of_ranks);
}

static void reduce_in_heap(size_t bytes)
{
	reduce(send_buffer, recv_buffer, bytes);
}

static void reduce_in_best_memory(size_t bytes)
{
	reduce(best_memory, best_memory + MAX_BYTES, bytes);
}

static const struct kind {
	const char *prefix;
	void (*run)(size_t bytes);
	int operations; /* in one run */
} kinds[] = {
	{ "shm.send.", send_there_and_back, 2 },
	{ "shm.inplace.", in_place_there_and_back, 2 },
	{ "shm.allreduce.", reduce_in_heap, 1 },
	{ "shm.allreduce_window.", reduce_in_best_memory, 1 },
	{ "shm.oversubscribed.", reduce_in_heap, 1 },
	{ "net.send.", send_there_and_back, 2 },
	{ "net.allreduce.", reduce_in_heap, 1 },
};

/* In nanoseconds, on the slowest rank. */
static double time_runs(const struct kind *kind, size_t bytes, long runs)
{
	double start;

	peer_barrier();
	start = turns_now_ns();
	for (long i = 0; i < runs; i++)
		kind->run(bytes);
	return peer_greatest(turns_now_ns() - start);
}

static double measure(const char *name)
{
	for (const struct kind *kind = kinds; kind < kinds + sizeof(kinds) / sizeof(*kinds);
	     kind++) {
		size_t bytes, length = strlen(kind->prefix);
		double elapsed;
		long runs = 1;

		if (strncmp(name, kind->prefix, length) != 0)
			continue;
		bytes = strtoul(name + length, NULL, 10);
		if (bytes < sizeof(float) || bytes > MAX_BYTES)
			break;
		/* Finding how many runs fill a turn also warms the caches. */
		time_runs(kind, bytes, 1);
		while ((elapsed = time_runs(kind, bytes, runs)) < TURN_NS / 8)
			runs *= 2;
		runs = (long)((double)runs * TURN_NS / elapsed) + 1;
		elapsed = time_runs(kind, bytes, runs);
		return peer_greatest(wrong) > 0 ? -1 : elapsed / (double)runs / kind->operations;
	}
	return -1;
}

/* Ranks alternate over the first two CPUs that the driver may use. */
static void pin(const char *first, const char *second)
{
	cpu_set_t cpus;

	CPU_ZERO(&cpus);
	CPU_SET(strtoul(rank % 2 ? second : first, NULL, 10), &cpus);
	if (sched_setaffinity(0, sizeof(cpus), &cpus))
		exit(1);
}

int main(int argc, char **argv)
{
	char name[64];

	if (argc != 4)
		return 2;
	peer_start(&rank, &ranks);
	pin(argv[2], argv[3]);
	send_buffer = aligned_alloc(4096, MAX_BYTES);
	recv_buffer = aligned_alloc(4096, MAX_BYTES);
	best_memory = peer_best_memory(2 * MAX_BYTES);
	if (!send_buffer || !recv_buffer)
		return 1;
	/* Untouched pages would all be the one zero page. */
	memset(send_buffer, 0x3c, MAX_BYTES);
	memset(recv_buffer, 0x3c, MAX_BYTES);
	memset(best_memory, 0x3c, 2 * MAX_BYTES);

	turns_open(argv[1], rank);
	while (turns_next(name, sizeof(name)))
		turns_answer(measure(name));
	peer_finish();
	return 0;
}
