/* SPDX-License-Identifier: MIT */
/* A rank's use of its GPU: its own streams, its staging memory, and its FIFOs to other GPUs. */
#ifndef BERTH_COMM_DEVICE_H
#define BERTH_COMM_DEVICE_H

#include "../transport.h"
#include "put_queue.h"
#include "receive_pool.h"

/* EVENT_ARRIVAL is needed only during the join, so its bit is reused afterwards. */
#define EVENT_DEVICE EVENT_ARRIVAL

/* Up to this size, staging through host memory is faster than a handshake with the peer. */
#define MAX_STAGED_BYTES (64 * KIB)

/* The first value of gpu_phase in the control block of a rank that has a GPU. */
#define GPU_RANK_JOINED 1

#define fail_without_gpu() \
	fail(-EINVAL, "this rank joined with no GPU; device memory and streams need BERTH_COMM_GPU")

struct rank_device {
	struct job *job;
	struct gpu *gpu;
	int node;

	int fatal; /* once it is set, every operation fails with this error */
	char fatal_text[512];

	/* The rank's own streams. Only the last two may wait for a peer. */
	struct gpu_stream *stream, *send_stream, *collective_stream;
	bool has_kernels; /* they have passed their check */
	int64_t stall_ns; /* how long the puts in @puts may take before they count as stuck */
	int64_t grace_ns; /* a long message waits at least this long before it is staged */
	bool shares_queues; /* another rank of this process uses the same GPU */

	LIST_HEAD(, slab) slabs;
	size_t slab_bytes;
	struct receive_pool receive_pool;
	struct put_queue puts;

	struct block *host_area, *device_area; /* the memory of this rank's incoming FIFOs */
	size_t chunk_bytes; /* of the slots in those */
	int members; /* ranks on this host that have a GPU */
	bool reduces_on_gpu; /* the reduction kernel works on every member */
	struct fifo *fifos[]; /* indexed by rank in the job; NULL except for the other members */
};

/* Wakes the thread that serves the streams of @rank, on this host. */
static inline void wake_device(const struct job *job, int rank)
{
	full_barrier();
	bell_ring(&job->rank_slots[rank].doorbell.thread, EVENT_DEVICE);
}

static inline int check_device(const struct rank_device *device)
{
	return device->fatal ? fail(device->fatal, "%s", device->fatal_text) : 0;
}

/* device.c */

/* Loads the driver and sets job->device. Call it before joining. */
int berth_device_open(struct job *job, int ordinal);
/* Accepts NULL. */
void berth_device_destroy(struct rank_device *device, bool inherited);
/* Fails all current and future operations with @error and this thread's error message. */
void berth_device_fail(struct rank_device *device, int error);
/* Checks that a buffer is memory of this rank's GPU. It calls the driver, so hold no lock. */
int berth_device_check_buffer(const struct rank_device *device, const void *buffer, size_t bytes);

/* connect.c */

/* Chooses the paths to this host's other GPUs, once the job has formed. Hold no lock. */
int berth_device_connect(struct job *job, int64_t timeout_ns);

/* selfcheck.c */

/* Checks that a stream stops at a semaphore, and continues when the host raises it. */
int berth_selfcheck_waits(struct rank_device *device);
/* Runs a copy, and a reduction for every type and operation, and compares with the CPU. */
int berth_selfcheck_kernels(struct rank_device *device);

#endif
