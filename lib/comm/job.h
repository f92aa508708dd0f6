/* SPDX-License-Identifier: MIT */
/*
 * The shared memory of a job on one host: the fixed part of its arena.
 *
 *	header | a seat for each rank | a board for each rank | an area for each rank
 *	area:    staging for collectives | a queue from each rank
 *
 * Areas lie on their rank's node. They are sparse: staging and each queue are
 * allocated on first use.
 */
#ifndef BERTH_COMM_JOB_H
#define BERTH_COMM_JOB_H

#include "ring.h"

#define JOB_MAGIC UINT64_C(0x626f6a6874726562)
#define JOB_VERSION 1

enum join_fault {
	JOIN_FINE,
	JOIN_HOST_LEFT, /* the others start again */
	JOIN_RANK_DIED,
	JOIN_DUPLICATE,
	JOIN_OTHER_SIZE,
	JOIN_OTHER_VERSION,
};

/* One word, so that a job either forms or fails, for all alike. */
union join_state {
	uint64_t word;
	struct {
		uint16_t joined;
		uint16_t fault; /* enum join_fault */
		uint16_t rank; /* at fault */
		uint16_t value; /* its size or version */
	};
};

/* Up to the bell it stays the same in every release, so any two can tell each other no. */
struct job_header {
	struct arena_stamp stamp;
	union join_state state;
	uint32_t ranks;
	struct bell bell;
	uint64_t arena_end;
	uint32_t first_dead; /* the rank plus one */
	uint32_t buffers_recalled; /* a rank has failed out of a direct collective */
};

/* A rank's word in one round of a collective. */
struct post {
	uint32_t round; /* written last, from 1 */
	uint32_t signature;
	uint64_t count;
	char data[INLINE_BYTES];
} __cacheline_aligned;

struct board {
	struct post posts[2];
	uint32_t in_peers_buffers __cacheline_aligned; /* in a direct collective */
	uint64_t senders[BERTH_MAX_RANKS / 64] __cacheline_aligned; /* whose queues exist */
};

/* A queue is its reader's count of consumed slots, and then a ring. */
#define QUEUE_HEADER_BYTES (2 * (size_t)CACHE_LINE)

/* Staging has two halves, used in turn. Each holds a chunk and half as much again. */
#define CHUNK_BYTES (256 * KIB)
#define STAGE_BYTES (CHUNK_BYTES + CHUNK_BYTES / 2)

struct job {
	struct job_header *header;
	struct seat *seats;
	struct board *boards;
	char *areas;
	size_t area_bytes;
	size_t queue_bytes;
	struct ring ring_shape;
};

static inline char *job_area(const struct job *job, int rank)
{
	return job->areas + (size_t)rank * job->area_bytes;
}

static inline char *job_queue(const struct job *job, int from, int to)
{
	return job_area(job, to) + 2 * STAGE_BYTES + (size_t)from * job->queue_bytes;
}

#endif
