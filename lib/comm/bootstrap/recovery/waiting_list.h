/* SPDX-License-Identifier: MIT */
/*
 * Where newcomers wait for a job to grow. A job that was joined by name has one list in shared
 * memory. Otherwise each rank that listens for newcomers has a list of their connections.
 *
 * A newcomer has a random ticket while it waits. It is answered with an invitation, stays on the
 * list while it joins, and is then removed. If the grow has failed, it comes back with a new
 * ticket.
 *
 * A stopped or stuck process keeps its name or its port. So a job has several of each, and both
 * the ranks and the newcomers pass over those whose holders do not answer.
 */
#ifndef BERTH_COMM_WAITING_LIST_H
#define BERTH_COMM_WAITING_LIST_H

#include <berth/recovery.h>

#include "origin.h"

/* How often a listener shows that it is running, and after what silence it counts as stopped. */
#define HEARTBEAT_NS (250 * BERTH_MSEC)
#define SILENCE_NS BERTH_SEC

/*
 * The word in a listener's control block has the number of its newcomers plus one in the low bits,
 * and counts its heartbeats in the rest.
 */
#define LISTENER_COUNT_BITS 8

struct peer_table;

struct newcomer {
	uint64_t ticket;
	int32_t rank; /* that it asks for, or BERTH_FREE_RANK */
	uint32_t reserved;
	unsigned char route[16]; /* the address at which it has reached the job */
	struct peer_address address; /* where it listens in case it becomes rank 0 */
};

struct waiting_list {
	const struct waiting_list_ops *ops;
};

/* None of these waits. They ignore a ticket that is not on the list. */
struct waiting_list_ops {
	/* Returns how many wait for an answer, and copies them to @newcomers if it is set. */
	int (*read)(struct waiting_list *list, struct newcomer *newcomers);
	void (*answer)(struct waiting_list *list, uint64_t ticket,
		       const struct invitation *invitation);
	bool (*has)(struct waiting_list *list, uint64_t ticket);
	void (*remove)(struct waiting_list *list, uint64_t ticket);
	void (*close)(struct waiting_list *list, bool inherited);
};

static inline bool is_valid_address(const struct peer_address *address)
{
	return address->address_count <= MAX_ADDRESSES;
}

static inline bool is_valid_newcomer(const struct newcomer *newcomer)
{
	return newcomer->rank >= BERTH_FREE_RANK && newcomer->rank < BERTH_RANKS_MAX &&
	       is_valid_address(&newcomer->address);
}

/* A listener sends an empty invitation as its heartbeat. */
static inline bool is_heartbeat(const struct invitation *invitation)
{
	return !invitation->ranks;
}

/* A newcomer's call to join. */
struct arrival {
	struct berth_comm_opts opts;
	struct identity identity;
	struct origin *origin;
	int64_t deadline;
	struct sock listener;
	struct berth_comm *comm; /* the result */
};

/*
 * Each kind of list has a function that opens it for a running rank, and one that makes a
 * newcomer's attempt. That gives -EAGAIN if the newcomer should try again.
 */

/* waiting_shm.c */

/* Succeeds without a list while stopped processes hold all the names. */
int berth_waiting_shm_open(struct origin *origin, struct waiting_list **list);
/* Whether other processes would now find another list, so that this one must be opened again. */
bool berth_waiting_shm_is_outdated(struct origin *origin, const struct waiting_list *list);
/* A job without the kernel module tells the newcomers that wait in it that they wait in vain. */
void berth_waiting_shm_tell_module(const struct waiting_list *list);
int berth_waiting_shm_attempt(struct arrival *arrival);

/* waiting_tcp.c, and newcomer_tcp.c for the last */

/* As berth_peer_table_init(), for either end of a newcomer's connection. */
int berth_waiting_tcp_init_table(struct peer_table *peer_table);
/* Gives -EADDRINUSE, without an error message, if all the ports are in use. */
int berth_waiting_tcp_open(struct job *job, struct origin *origin, const struct berth_store *store,
			   struct waiting_list **list);
int berth_waiting_tcp_publish(struct waiting_list *list, const struct berth_store *store);
int berth_waiting_tcp_attempt(struct arrival *arrival);

/* listen.c. Whether this rank is left out of the communicator for which it listens. */
bool berth_listener_is_left_out(struct origin *origin);

/* newcomer.c */

/* Joins as the invitation says. @watch says whether the newcomer has been removed from the list. */
int berth_arrival_accept(struct arrival *arrival, const struct invitation *invitation,
			 const struct join_watch *watch);

#endif
