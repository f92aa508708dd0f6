/* SPDX-License-Identifier: MIT */
/*
 * Status records: what a process tells "berth jobs" of its ranks, channels and regions.
 *
 * A process has one status file, a memfd that is never passed to another. Each record starts on a
 * page of it. Only the process writes there, with plain stores, and a reader opens the file through
 * /proc and copies it. So the writer never waits for a reader, nor a reader for the writer.
 */
#ifndef BERTH_JOBS_INTERNAL_H
#define BERTH_JOBS_INTERNAL_H

#include <berth/jobs.h>

#include "../core/internal.h"

#define STATUS_FILE_LABEL "berth-status"
#define RECORD_MAGIC UINT64_C(0x7461747368747262)
#define RECORD_VERSION 1
/* Every page size is a multiple of this. */
#define RECORD_ALIGNMENT (4 * KIB)

/*
 * Records give times in the ticks of the CPU's counter, which is several times cheaper to read than
 * a clock. It is the same in all processes, whatever their time namespace, and the reader finds its
 * rate.
 */
static __hot_inline uint64_t read_ticks(void)
{
#if defined(__x86_64__)
	return __builtin_ia32_rdtsc();
#else
	uint64_t ticks;

	__asm__ volatile("mrs %0, cntvct_el0" : "=r"(ticks));
	return ticks;
#endif
}

/* A call that is repeated this soon after its timeout continues the same wait. */
#define REPEAT_GAP_NS (500 * BERTH_MSEC)
/* How often a rank that makes no calls notes in its record which peers are gone. */
#define PEER_CHECK_NS (200 * BERTH_MSEC)

enum operation_kind {
	OPERATION_NONE,
	OPERATION_JOIN,
	OPERATION_SEND,
	OPERATION_RECEIVE,
	OPERATION_PROBE,
	OPERATION_FLUSH,
	OPERATION_PUT,
	OPERATION_SIGNAL_WAIT,
	OPERATION_READER_WAIT,
	OPERATION_SCHEDULE_WAIT, /* in a schedule context or an exchange */
	OPERATION_POLL, /* the fd is armed, and nothing else is known */
	OPERATION_WAIT, /* any other wait */
	/* Several ranks make these calls together, but not in the order of the collectives. */
	OPERATION_GROUP_CREATION,
	OPERATION_SHRINK,
	OPERATION_GROW,
	/* The rest are collectives. */
	OPERATION_BARRIER,
	OPERATION_BROADCAST,
	OPERATION_GATHER,
	OPERATION_SCATTER,
	OPERATION_ALLGATHER,
	OPERATION_REDUCE,
	OPERATION_ALLREDUCE,
	OPERATION_REDUCE_SCATTER,
	OPERATION_ALLTOALL,
	OPERATION_WINDOW_CREATION,
	OPERATION_SPLIT,
	OPERATION_KINDS,
};

static inline bool is_collective_operation(enum operation_kind kind)
{
	return kind >= OPERATION_BARRIER;
}

/* Whether each of the ranks that take part in it lists the same operation. */
static inline bool is_joint_operation(enum operation_kind kind)
{
	return kind >= OPERATION_GROUP_CREATION;
}

/* See struct berth_operation_info. */
struct operation_record {
	uint64_t start;
	/* 0 if it was not measured. For one in progress: when a call last timed out, or 0. */
	uint64_t end;
	uint64_t bytes;
	uint32_t sequence;
	uint32_t group;
	int16_t peer;
	int16_t error;
	uint8_t kind; /* enum operation_kind */
	uint8_t flags; /* BERTH_OPERATION_* */
	int16_t first_member;
};

static inline bool is_same_joint_operation(const struct operation_record *a,
					   const struct operation_record *b)
{
	return a->kind == b->kind && a->sequence == b->sequence && a->group == b->group &&
	       a->first_member == b->first_member;
}

/* A channel has a writer and as many readers as a job has ranks. */
#define MAX_RECORD_RANKS (BERTH_RANKS_MAX + 1)

/* An operation that is in progress. */
struct wait_record {
	struct operation_record operation;
	uint64_t waiting_for[MAX_RECORD_RANKS / 64 + 1];
};

static inline void wait_record_add(struct wait_record *wait, unsigned int rank)
{
	wait->waiting_for[rank / 64] |= UINT64_C(1) << rank % 64;
}

/* The fields up to @record_bytes are the same in every release. A region's record has no more. */
struct record_header {
	uint64_t magic; /* written last, and cleared first */
	uint32_t version;
	uint32_t record_bytes;
	uint64_t operations;
	uint64_t moved_bytes;
	uint64_t bytes_with_each_peer; /* sent to each, and as many received; not in @peers */
	uint32_t tables_written;
	uint32_t kind; /* enum berth_job_kind */
	uint64_t id;
	uint64_t shared_bytes;
	int32_t pid; /* tells the writer from a child that was made without fork()'s handlers */
	int32_t rank, ranks;
	int32_t node, gpu;
	uint32_t reserved;
	char name[BERTH_NAME_MAX + 1];
	char group[BERTH_NAME_MAX + 1];
};

struct channel_record {
	struct record_header header;
	struct wait_record wait;
};

#define MAX_WAITS 12

struct wait_table {
	uint32_t count;
	uint32_t reserved;
	struct wait_record waits[MAX_WAITS];
};

struct pair_record {
	uint64_t sent_bytes, received_bytes;
	uint32_t sends, receives;
	uint64_t waited_ns;
	int32_t pid;
	uint32_t pid_namespace; /* its inode; 0 for a peer on another host */
	uint8_t gone; /* 0, or an enum berth_rank_state */
	uint8_t is_remote;
	char transport[6];
	unsigned char address[16]; /* of a remote peer; IPv4 is mapped into IPv6 */
};

#define HISTORY_LENGTH 512

struct rank_record {
	struct record_header header;
	/*
	 * The rank fills one while the other is valid, and then increments @header.tables_written,
	 * whose lowest bit selects the valid one. So it can be stopped at any instruction.
	 */
	struct wait_table tables[2];
	/* A ring. The entry at @header.operations is being written. */
	struct operation_record history[HISTORY_LENGTH];
	struct pair_record peers[];
};

static inline size_t rank_record_bytes(int ranks)
{
	return sizeof(struct rank_record) + ranks * sizeof(struct pair_record);
}

/* record.c */

/*
 * Returns a zeroed record of @bytes, which readers do not see yet. If the status file cannot hold
 * it, that is logged and the record is in private memory. Without that too, it returns NULL and
 * sets the error message. In a forked child a record is private memory, and is zeroed again.
 */
void *berth_record_create(size_t bytes);
/* Completes the header, and lets readers see the record. @name and @group may be NULL. */
void berth_record_publish(struct record_header *header, enum berth_job_kind kind, const char *name,
			  const char *group);
/* Accepts NULL. */
void berth_record_close(void *record);
/* Returns a number that is the same for all fds of one memfd, and differs between memfds. */
uint64_t berth_memfd_id(int fd);
/* Returns the inode of a process's PID namespace, or 0. Pid 0 is the caller. */
uint32_t berth_pid_namespace_of(int pid);

#endif
