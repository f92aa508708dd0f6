/* SPDX-License-Identifier: MIT */
/*
 * Going on after ranks are lost: shrinking a communicator to its survivors, and growing it by
 * processes that were started later, which are called newcomers.
 *
 * Calls    Every rank that is not gone or left out makes the same call. It is no collective:
 *          it works whatever state the communicator's collectives and requests are in, and
 *          one thread at a time may make it. Like making a group, it gives -EBUSY while a
 *          message in place is reserved or acquired.
 * Result   A new communicator, with no messages or windows. The old one stays open until it
 *          is closed, and the two can be closed in any order. All ranks that get one get the
 *          same members. A rank that is lost at the last moment may be among them, and is
 *          then reported as any lost peer is, so shrink the new communicator in turn.
 * Timeout  After a timeout, a signal, -EBUSY or -ENOMEM, repeat the call to go on, or close
 *          the communicator. The error message lists the ranks that are awaited, and the
 *          repeated call may leave more ranks out. A shrink may follow a grow that timed out.
 * Left out A rank that any caller names is left out. Its operations on the communicator then
 *          give -ECONNABORTED, as these calls do, and it must close it. The others'
 *          operations with that rank give -ECONNRESET. If two ranks name each other, at most
 *          one of them goes on. Once a caller has left out or lost a rank, the collectives of
 *          the ranks that have not called fail too, so that they can call.
 * Quorum   A rank that cannot be reached may be going on without the caller, and so may one
 *          that is left out along with all the others of its host. If there is any such rank,
 *          the survivors must be more than half of the members, or half of them with the
 *          lowest. Otherwise these calls give -ENETUNREACH. One host always has a quorum.
 */
#ifndef BERTH_RECOVERY_H
#define BERTH_RECOVERY_H

#include <berth/comm.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * Makes a communicator of the ranks of @comm that are not gone, in the same order, without the
 * @count ranks in @leave_out. That may be NULL if @count is 0, and the callers' lists may differ.
 * The result shares the connections, threads and fd of @comm, as a group does.
 */
BERTH_API int berth_comm_shrink(struct berth_comm *comm, const int *leave_out, int count,
				int64_t timeout_ns, struct berth_comm **survivors);

/* The most newcomers that can wait at one time. More wait until there is room. */
#define BERTH_NEWCOMERS_MAX 64

struct berth_grow_opts {
	uint32_t size;
	uint32_t flags;
	const int *leave_out; /* as for a shrink */
	int32_t leave_out_count;
	int32_t newcomers; /* the fewest to grow by; default 1 */
	int64_t wait_ns; /* for that many, once all ranks have called; negative waits for ever */
	const struct berth_store *store; /* needed if the job was joined through one */
};

/*
 * Makes a communicator of the ranks of @comm that are not gone and of the newcomers that are
 * waiting. @comm may be a group, unless that has changed the order of its ranks.
 *
 * The ranks are in the order of their original ranks. So once every lost rank is replaced, all
 * have their first numbers again, whether or not they shrank in between.
 *
 * All ranks get -EAGAIN, and can go on with @comm, if too few newcomers have come by @wait_ns, if
 * a process is lost while they join, or if some rank is shrinking @comm instead. The lowest
 * rank's @newcomers and @wait_ns count.
 *
 * The result is a new join, with the options of the first: it has its own connections, threads
 * and fd. Once the ranks have agreed on the newcomers, BERTH_NET_TIMEOUT_MS bounds each remaining
 * step, and neither @timeout_ns nor a signal ends it.
 */
BERTH_API int berth_comm_grow(struct berth_comm *comm, const struct berth_grow_opts *opts,
			      int64_t timeout_ns, struct berth_comm **grown);

/*
 * Returns how many newcomers are waiting, without waiting itself. It is cheap enough to call at
 * every step of a server. @store is NULL unless the job was joined through one.
 *
 * If the job was joined by name, every rank sees every newcomer. With an address or a store, only
 * the ranks of the host that a newcomer has connected to see it. The first call has this rank
 * listen until a grow succeeds: at the address, unless a running rank of its host does, or at a
 * port that it puts in the store. So either all ranks ask and take the maximum, or always the
 * same one does. With an address, that one must be on the host that the newcomers name.
 */
BERTH_API int berth_comm_newcomers(struct berth_comm *comm, const struct berth_store *store);

/* For berth_comm_opts.rank: the lowest original rank that no member has. */
#define BERTH_FREE_RANK (-1)

/*
 * Joins a running job as a newcomer, and waits until its ranks grow. Give the job name, group,
 * key, and address or store of the first join. The address may also be that of any other host of
 * the job. @opts->ranks is not used.
 *
 * The rank in @opts, or else the launcher's, becomes the caller's original rank. Without either,
 * or if the launcher has started only this process, it is BERTH_FREE_RANK. If a member that is not
 * gone has that number when the job grows, this gives -EEXIST. After a timeout the caller is no
 * longer there, and may try again.
 *
 * It passes over a rank that is stopped or left out. If only such ranks listen at the address for
 * BERTH_NET_TIMEOUT_MS, it gives -EHOSTUNREACH.
 */
BERTH_API int berth_comm_join_running(const struct berth_comm_opts *opts, int64_t timeout_ns,
				      struct berth_comm **comm);

/*
 * Returns the number that @rank had in the communicator that was shrunk or grown to make @comm,
 * which may be closed by now, or -ENOENT for a newcomer. For any other communicator it is @rank.
 */
BERTH_API int berth_comm_previous_rank(const struct berth_comm *comm, int rank);

/*
 * Returns the number that @rank had in the first join, or that it was given as a newcomer.
 * A replacement has the number of the rank that it replaces.
 */
BERTH_API int berth_comm_original_rank(const struct berth_comm *comm, int rank);

#ifdef __cplusplus
}
#endif

#endif
