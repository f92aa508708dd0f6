/* SPDX-License-Identifier: MIT */
/* Joining a job, making groups of its ranks, and leaving. */
#ifndef BERTH_COMM_BOOTSTRAP_H
#define BERTH_COMM_BOOTSTRAP_H

#include "../coll/coll.h"
#include "join_deadline.h"

struct peer_table;
struct sock;

/* identity.c */

/* Storage for the strings that the options point to, and what is known about the job's address. */
struct identity {
	char job[BERTH_NAME_MAX + 1];
	char group[BERTH_NAME_MAX + 1];
	char address[512];
	char key[2 * 16 + 1]; /* the key that rank 0 generated, when joining through a store */
	/* The address is the launcher's first host, which may not be rank 0's. */
	bool address_is_launchers;
	bool listens_everywhere; /* listen on all interfaces, although the address is loopback */
	bool may_span_hosts;
	bool shm_disabled;
	const char *job_address; /* as the options' address, but set for a job of one rank too */
	bool is_for_newcomers; /* the rendezvous is where they wait for the job to grow */
	/* For the join of a grow: the socket at which rank 0 listens, and when to give up early. */
	struct sock *listener;
	const struct join_watch *watch;
};

/*
 * Completes @opts from the settings and the launcher. If the ranks join by name on this host, the
 * address ends up NULL.
 */
int berth_identify(struct berth_comm_opts *opts, struct identity *identity);

/* The same for a newcomer. Its rank may end up BERTH_FREE_RANK, and it needs no number of ranks. */
int berth_identify_newcomer(struct berth_comm_opts *opts, struct identity *identity);

/* join.c */

int berth_join(struct berth_comm_opts *opts, int64_t timeout_ns, struct berth_comm **comm);
/* Joins with options that are complete. The worker takes over @origin, even if this fails. */
int berth_join_as(struct berth_comm_opts *opts, struct identity *identity, struct origin *origin,
		  int64_t timeout_ns, struct berth_comm **comm);
/* Maps the job's shared memory, or creates it. */
int berth_join_map(struct job *job, bool create);
/* Makes the communicator of a job that has formed. It starts no thread. */
int berth_join_finish(struct worker *worker, struct berth_comm **comm);
/* Sets the error message for a job of @ranks that did not form, and returns the error. */
int berth_join_explain(const char *title, union join_state state, int ranks);

/* peer_table.c */

/*
 * Exchanges addresses with all ranks through rank 0, and arranges the job's hosts. If there are
 * several hosts, it sets job->net. It changes @opts to the options with which to join the ranks of
 * this host. *@table keeps the connections to rank 0 during that step, and the caller must close
 * it, even after a failure.
 */
int berth_peer_table_exchange(struct job *job, struct berth_comm_opts *opts,
			      struct identity *identity, struct join_deadline *deadline,
			      struct peer_table **table);
/* Returns the time that each remaining step of the join may take. */
int64_t berth_peer_table_step_ns(const struct peer_table *table);
/* Reads BERTH_NET_TIMEOUT_MS, which is that time. */
int berth_read_step_ns(int64_t *step_ns);
/* Accepts NULL. */
void berth_peer_table_close(struct peer_table *table);

/* confirm.c */

/* Gives an error once any rank is known to have died or failed. It does not wait. */
int berth_peer_table_check(struct peer_table *table);
/*
 * Reports the @result of joining this host's ranks. @dead_rank is a rank that died meanwhile, or
 * -1. After a success it waits until all ranks have reported. Returns the result for the whole job.
 */
int berth_peer_table_confirm(struct peer_table *table, int result, int dead_rank);

/* requests.c. These need the worker's lock. The first two do nothing if *@request is set. */

int berth_start_send(struct berth_comm *comm, int peer, int tag, const void *data, size_t bytes,
		     struct berth_request **request);
int berth_start_receive(struct berth_comm *comm, int peer, int tag, void *data, size_t bytes,
			struct berth_request **request);
/* Withdraws and frees *@request, if it is set, and clears it. */
void berth_drop_request(struct berth_request **request);

/* group.c and split.c. These need the worker's lock. */

struct group_call {
	const int *ranks; /* in the parent; they have been checked */
	int count;
	bool is_split;
	uint32_t rounds; /* of the parent's collectives, when the split's all-gather had ended */
	bool can_repeat; /* set after a failure if repeating the call would go on with it */
};

int berth_group_create(struct berth_comm *parent, struct group_call *call, int64_t timeout_ns,
		       struct berth_comm **group);
/* Maps the shared memory of a group on this host. If @offset is 0, it claims that first. */
int berth_group_map_area(struct berth_comm *group, uint64_t offset);
void berth_group_attach_area(struct berth_comm *group);
/* Whether a call that timed out while making a group from @parent would now get further. */
bool berth_groups_can_go_on(const struct berth_comm *parent);
/* Gives up the groups that are being made from @parent. */
void berth_groups_give_up(struct berth_comm *parent);
int berth_group_split(struct berth_comm *parent, int color, int key, int64_t timeout_ns,
		      struct berth_comm **group);

/* leave.c */

/* Closes a communicator, and with the last one its worker. Hold no lock. */
void berth_comm_leave(struct berth_comm *comm);
/* Frees a communicator that the user does not have. With @announce, tells its other members. */
void berth_comm_discard(struct berth_comm *comm, bool announce);

#endif
