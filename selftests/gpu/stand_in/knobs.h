/* SPDX-License-Identifier: MIT */
/*
 * What a test can set and read in a stand-in driver. Each process has its own values,
 * which a forked child inherits. A program that is not a test takes them from
 * BERTH_TEST_STAND_IN, as in "gpus=2,fail_ipc_export=1". The vendor's own variable for the
 * number of hardware queues overrides QUEUES.
 */
#ifndef BERTH_STAND_IN_KNOBS_H
#define BERTH_STAND_IN_KNOBS_H

#include <stdint.h>

/* clang-format off */
#define KNOBS(X)									\
	/* Set these before the driver starts. */					\
	X(GPUS) /* 4, on buses 03, 04, 81 and 82 like those of the made-up hosts; up to 8 */ \
	X(VERSION) /* as the driver reports it; HIP's ABI follows it */			\
	X(QUEUES) /* that a GPU's streams share, so that one can hold up another: 8, or HIP's 4 */ \
	X(QUEUE_DEPTH) /* 1024: a call blocks while its stream's queue holds this much work */ \
	X(NO_VALUES) /* HIP only */							\
	X(NO_VALUES64) /* CUDA only */							\
	X(NO_FD_MEMORY)									\
	X(MIG) /* all GPUs are parts of the first */					\
	/* These may change at any time. */						\
	X(LATENCY_US) /* before each piece of a stream's work */			\
	X(NO_PEER_ACCESS)								\
	X(DROP_PEER_WRITES) /* what a GPU writes directly to another is lost, with no error */ \
	X(DROP_PEER_READS) /* and so is what it reads from another */			\
	X(HANG_PEER_COPIES) /* a direct copy between GPUs never ends, until this is cleared */ \
	X(WAITS_PASS) /* a wait on host memory does not hold its stream */		\
	X(CHUNK_BYTES) /* HIP reports allocations in chunks of this size, as it does mapped memory */ \
	X(HOLD_LAUNCH) /* if 1, the next launch makes it 2, and blocks until it is cleared */ \
	X(SPOIL_KERNEL) /* each kernel but the copy gets one bit of its result wrong */	\
	/* The driver's code with which that kind of call fails. */			\
	X(FAIL_INIT) X(FAIL_CONTEXT) X(FAIL_ALLOC) X(FAIL_FREE) X(FAIL_REGISTER) X(FAIL_COPY) \
	X(FAIL_STREAM) X(FAIL_EVENT) X(FAIL_VALUE) X(FAIL_ENABLE_PEER) X(FAIL_IPC_EXPORT) \
	X(FAIL_IPC_OPEN) X(FAIL_FD_EXPORT) X(FAIL_FD_IMPORT) X(FAIL_SET_ACCESS)		\
	X(FAIL_MODULE)									\
	X(FAIL_ALL) /* the stand-in sets it to 700 when a stream touches what it may not */ \
	/* How many there are now. */							\
	X(CONTEXTS) X(ALLOCATIONS) X(REGISTRATIONS) X(IPC_MAPPINGS) X(FD_MAPPINGS) X(HANDLES) \
	X(RESERVATIONS) X(STREAMS) X(EVENTS)						\
	/* How many there have been. */							\
	X(IPC_OPENS) X(FD_IMPORTS) X(BLOCKING_COPIES) X(DRAINS) X(REDUCTIONS)		\
	X(STREAM_OPERATIONS) X(FULL_QUEUES) /* calls that blocked on one */		\
	X(COPIED_BYTES) /* by copies of any kind */					\
	X(PEER_BYTES) /* copied directly between two GPUs */				\
	X(HOST_BYTES) /* to, from or through host memory */
/* clang-format on */

#define KNOB_ID(name) KNOB_##name,
enum knob {
	KNOBS(KNOB_ID) KNOB_COUNT
};

void stand_in_set(enum knob knob, int64_t value);
int64_t stand_in_get(enum knob knob);

#endif
