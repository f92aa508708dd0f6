/* SPDX-License-Identifier: MIT */
/*
 * The live jobs, channels and regions on this host, and who waits for whom.
 *
 * Every process that has one keeps a status record of it, which holds no payload and no key. These
 * calls read the records through /proc. They need no key, no module and no answer from those
 * processes, which may be stopped. The kernel lets the same user read them, and root.
 *
 * A channel and a region are listed like a job. A channel's rank 0 is its writer, and its other
 * ranks are its readers. A region's ranks are the handles that are open.
 *
 * A handle is a snapshot that never changes, so it is thread-safe and survives fork(). Its lists
 * are walked by index, from 0 until -ENOENT. Its strings and sets last until it is closed. Names
 * and commands come from other processes and may hold any bytes, so escape them before printing.
 */
#ifndef BERTH_JOBS_H
#define BERTH_JOBS_H

#include <berth/set.h>

#ifdef __cplusplus
extern "C" {
#endif

struct berth_jobs;

struct berth_jobs_opts {
	uint32_t size;
	uint32_t flags;
	const char *name; /* list only what has this name; default all */
};

/* Takes a snapshot. That takes 10 ms or more, and about half a second if a rank has just ended. */
BERTH_API int berth_jobs_open(const struct berth_jobs_opts *opts, struct berth_jobs **jobs);
BERTH_API void berth_jobs_close(struct berth_jobs *jobs);

struct berth_jobs_info {
	uint32_t size;
	uint32_t flags;
	/*
	 * The caller's own processes, or for root anyone's, that have a job or a channel which
	 * could not be read. Such a process is not dumpable, or has an incompatible library.
	 */
	const struct berth_set *unreadable_pids;
};

BERTH_API int berth_jobs_get_info(const struct berth_jobs *jobs, struct berth_jobs_info *info);

enum berth_job_kind {
	BERTH_JOB_KIND_JOB = 1,
	BERTH_JOB_KIND_CHANNEL = 2,
	BERTH_JOB_KIND_REGION = 3,
};

struct berth_job_info {
	uint32_t size;
	uint32_t kind; /* enum berth_job_kind */
	uint64_t id; /* differs between two of one kind; 0 for a job that is still forming */
	const char *name; /* a channel's is its handle; "" for a region without one */
	const char *group; /* the option of that name in a job's join, or "" */
	uint64_t bytes; /* of a region, or of a channel's queue; 0 for a job */
};

/* Jobs come first, then channels and then regions, each sorted by name. */
BERTH_API int berth_jobs_job(const struct berth_jobs *jobs, int index, struct berth_job_info *info);

enum berth_rank_state {
	BERTH_RANK_RUNNING = 1, /* it is alive, and is not waiting in berth */
	BERTH_RANK_WAITING = 2,
	BERTH_RANK_STOPPED = 3, /* by a signal, a debugger or the freezer of cgroup v2 */
	BERTH_RANK_DEAD = 4, /* it has ended, and no peer has seen it close */
	BERTH_RANK_CLOSED = 5,
	BERTH_RANK_ABSENT = 6, /* the job is forming, and no process here is joining as this rank */
	BERTH_RANK_REMOTE = 7, /* it is on another host, and is not known to be gone */
	BERTH_RANK_UNREACHABLE = 8,
	BERTH_RANK_HIDDEN = 9, /* it is on this host, but the caller cannot read its record */
};

/* The rank's own record was read. Otherwise only its peers tell of it, and its lists are empty. */
#define BERTH_RANK_HAS_RECORD (1U << 0)

struct berth_rank_info {
	uint32_t size;
	uint32_t flags;
	int32_t rank;
	uint32_t state; /* enum berth_rank_state */
	int32_t pid; /* in the caller's PID namespace; 0 if it has none there */
	int32_t own_pid; /* in the rank's own PID namespace; 0 if it is not known */
	const char *host; /* the address of its host, if that is another one; or "" */
	/* Whom it waits for, in all its waits. A stopped rank keeps those that have not ended. */
	const struct berth_set *waiting_for;
	/* The rest are known only with BERTH_RANK_HAS_RECORD. */
	const char *command;
	const struct berth_set *cpus; /* on which its main thread may run */
	int32_t node; /* of its shared memory, or BERTH_NO_NODE */
	int32_t gpu; /* the driver's ordinal in that process, or -1 */
	uint32_t uid;
	uint32_t reserved;
	uint64_t operations; /* that have ended; on a channel, its messages */
	uint64_t bytes; /* the sizes of its collectives added up; on a channel, of its messages */
};

/* In a job, @index is the rank. */
BERTH_API int berth_jobs_rank(const struct berth_jobs *jobs, int job, int index,
			      struct berth_rank_info *info);

struct berth_traffic_info {
	uint32_t size;
	int32_t peer;
	const char *transport; /* as in struct berth_peer_info */
	/*
	 * Messages, puts and collectives. On one host a collective counts as the bytes of this
	 * rank's input on which the peer's result depends, and between hosts as its messages.
	 */
	uint64_t sent_bytes;
	uint64_t received_bytes; /* in messages and collectives */
	/* Short waits that do not sleep, and waits for any peer, are not counted. */
	uint64_t waited_ns;
};

/* What a rank of a job has exchanged with each of the other ranks. */
BERTH_API int berth_jobs_traffic(const struct berth_jobs *jobs, int job, int rank, int index,
				 struct berth_traffic_info *info);

#define BERTH_OPERATION_IS_COLLECTIVE (1U << 0)
/* It was started by a call that did not wait for it. */
#define BERTH_OPERATION_IS_ASYNC (1U << 1)
/* It is a wait for such an operation, or for space in place, and has its name and numbers. */
#define BERTH_OPERATION_IS_WAIT (1U << 2)
/* It is in progress, and the rank waits for it: in a call, by repeating one, or on its fd. */
#define BERTH_OPERATION_IS_AWAITED (1U << 3)
/* Any one of @waiting_for can end it. */
#define BERTH_OPERATION_NEEDS_ANY (1U << 4)
/* Not all of @waiting_for need be late: this host cannot tell which of them are. */
#define BERTH_OPERATION_NEEDS_SOME (1U << 5)

/* Ranks have the numbers that they have in the job, even in the operations of a group. */
struct berth_operation_info {
	uint32_t size;
	uint32_t flags;
	const char *name; /* such as "send", "receive" or "all-reduce" */
	/*
	 * From 1, among a communicator's collectives, or among the messages to or from @peer. It
	 * is 0 for other operations.
	 */
	uint64_t sequence;
	uint64_t bytes;
	int64_t age_ns; /* how long before the snapshot it began */
	int64_t duration_ns; /* so far; 0 if it was short, and ended almost at once */
	int32_t peer; /* -1 if it has none, or takes any */
	int32_t error; /* 0, or the negative errno with which it ended */
	uint32_t group; /* 0 for the job's first communicator; the same on all of a group's ranks */
	/* For one that is in progress: */
	int32_t first_member; /* tells apart the groups that have the same number */
	const struct berth_set *waiting_for;
};

/*
 * A rank's operations that are in progress, those that it waits for first, and among them the
 * oldest first. One appears after it has waited for 25 ms at the most. Asynchronous sends are
 * listed as one, the oldest, and so are receives, unless a listed wait is for each of their peers.
 */
BERTH_API int berth_jobs_current(const struct berth_jobs *jobs, int job, int rank, int index,
				 struct berth_operation_info *info);

/* The last few hundred operations of a job's rank that have ended, the latest first. */
BERTH_API int berth_jobs_history(const struct berth_jobs *jobs, int job, int rank, int index,
				 struct berth_operation_info *info);

#ifdef __cplusplus
}
#endif

#endif
