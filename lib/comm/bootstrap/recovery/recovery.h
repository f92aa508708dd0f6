/* SPDX-License-Identifier: MIT */
/* Shrinking and growing a communicator. */
#ifndef BERTH_COMM_RECOVERY_H
#define BERTH_COMM_RECOVERY_H

#include "agreement.h"

/* What a communicator keeps from one agreement to the next. */
struct recovery {
	bool has_caller;
	bool may_be_replaced; /* a grow may have succeeded on the other ranks, without this one */
	uint32_t agreements; /* that have ended */
	uint32_t shrinks; /* those of them that made a communicator */
	struct rank_bitmap dropped; /* the ranks that the last decision did not include */
	struct consensus *consensus; /* NULL between agreements */
	struct berth_comm *shrunk; /* for the plan of a shrink that this rank has accepted */
	struct sock listener; /* for the join of a grow that this rank has proposed */
};

/* The number of the agreement that is under way or comes next. The first has 1. */
static inline uint32_t agreement_number(const struct berth_comm *comm)
{
	return (comm->recovery ? comm->recovery->agreements : 0) + 1;
}

/* Whether the error of a join is one that some other process has caused. */
static inline bool is_others_fault(int error)
{
	return means_gone(error) || error == -ENETUNREACH || error == -ECONNABORTED ||
	       wait_was_cut(error);
}

/* recovery.c. These need the worker's lock. */

/* Makes this thread the one that shrinks or grows @comm. If it succeeds, clear has_caller later. */
int berth_recovery_enter(struct berth_comm *comm);
void berth_recovery_destroy(struct berth_comm *comm);
/* Whether a call that timed out would now get further. */
bool berth_recovery_can_go_on(const struct berth_comm *comm);

/* shrink.c. It needs the worker's lock. */

int berth_shrink(struct berth_comm *comm, const int *leave_out, int count, int64_t timeout_ns,
		 struct berth_comm **survivors);

/* grow.c, and confirm.c for the last. Only the second needs the worker's lock. */

int berth_grow(struct berth_comm *comm, const struct berth_grow_opts *opts, int64_t timeout_ns,
	       struct berth_comm **grown);
/* Tells the members of the decided grow that its join cannot succeed. */
void berth_grow_cancel(struct berth_comm *comm);
/*
 * Has the ranks of a grow's join agree that all have made it, and tell each other who they were.
 * Gives -EAGAIN if they agree that some have not. After any other error, *@is_unsure says whether
 * the others may have succeeded.
 */
int berth_grow_confirm(struct berth_comm *grown, int previous_rank, int original_rank,
		       bool *is_unsure);

/* admit.c. It needs the worker's lock. */

/* The coordinator's choice of newcomers. It gives a poll result. */
int berth_growth_propose(struct consensus *consensus, const struct berth_grow_opts *opts,
			 struct plan *plan);
/* Returns the invitation for the member or the newcomer of a plan that has @original_rank. */
struct invitation berth_growth_invite(const struct berth_comm *comm, const struct plan *plan,
				      int original_rank);

/* listen.c. None needs the worker's lock, and the first must not have it. */

/* Opens this rank's waiting list, if it should have one. */
int berth_newcomers_listen(struct berth_comm *comm, const struct berth_store *store, bool is_grow);
/* These two tell the listener's thread from which communicators this rank can be left out. */
void berth_newcomers_note_shrink(const struct berth_comm *comm, const struct berth_comm *shrunk);
void berth_newcomers_note_close(const struct berth_comm *comm);
/* Returns how many wait on all the lists of this host. */
int berth_newcomers_count(struct berth_comm *comm);
/* These four run the operations of this rank's list, if it has one. */
int berth_newcomers_read(struct origin *origin, struct newcomer *newcomers);
void berth_newcomers_answer(struct origin *origin, uint64_t ticket,
			    const struct invitation *invitation);
bool berth_newcomers_have(struct origin *origin, uint64_t ticket);
void berth_newcomers_remove(struct origin *origin, uint64_t ticket);
void berth_newcomers_end_grow(struct origin *origin, bool frees_port);

/* newcomer.c */

int berth_join_running(const struct berth_comm_opts *opts, int64_t timeout_ns,
		       struct berth_comm **comm);

#endif
