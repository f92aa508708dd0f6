/* SPDX-License-Identifier: MIT */
/* What a worker keeps of its join, so that newcomers can find the job and it can join them. */
#ifndef BERTH_COMM_ORIGIN_H
#define BERTH_COMM_ORIGIN_H

#include "../../transport/socket/socket.h"
#include "../bootstrap.h"

/* How many waiting lists a job that was joined by name can have. */
#define MAX_NAMED_LISTS 8

struct origin {
	struct berth_comm_opts opts; /* complete, with its own strings and without a store */
	bool uses_store, listens_everywhere, shm_disabled;
	char generated_key[sizeof(((struct identity *)NULL)->key)]; /* for a store; or "" */

	pthread_mutex_t lock; /* for the rest, and for the key while there is none */
	struct waiting_list *waiting_list; /* NULL until this rank looks for newcomers */
	int skipped_lists; /* the first named lists, whose holders are stopped */
	int probes[MAX_NAMED_LISTS]; /* for each of them an unanswered connection, or -1 */
	int64_t listen_due_at; /* when to check the list's name, or to try again for a port */
	uint32_t published_at; /* the ranks gone when it put its port in the store, plus one */
	uint32_t heartbeats; /* the sum of those of this host's listeners */
	int64_t heartbeat_seen_at; /* when that sum was seen to change */

	/* The listener's thread takes this lock, and nothing else is locked while it is held. */
	pthread_mutex_t watch_lock;
	/* The communicator for which this rank listens, and the last one shrunk from it; or NULL.
	 */
	const struct berth_comm *watched[2];
};

/* What a process needs to take part in the join of a grow. */
struct invitation {
	uint64_t session; /* names the join */
	int32_t rank; /* -1 if the newcomer is refused */
	int32_t ranks;
	int32_t original_rank;
	uint32_t reserved;
	struct peer_address server; /* where the new rank 0 listens, unless the job joins by name */
};

static inline bool joins_by_name(const struct origin *origin)
{
	return !origin->opts.address && !origin->uses_store;
}

/* Returns NULL, with the error message set, if there is no memory. */
struct origin *berth_origin_create(const struct berth_comm_opts *opts,
				   const struct identity *identity);
/* Keeps the key that was generated for a store, if there is one. */
void berth_origin_keep_key(struct origin *origin, const struct identity *identity);
/* Accepts NULL. */
void berth_origin_destroy(struct origin *origin, bool inherited);
/* Gives options and an identity with which to reach the job's newcomers. */
void berth_origin_recall(const struct origin *origin, struct berth_comm_opts *opts,
			 struct identity *identity);
/* Opens the port at which this process would be rank 0 of a grow's join. @route may be NULL. */
int berth_origin_listen(const struct origin *origin, const struct address *route,
			struct sock *listener, struct peer_address *address);
/* Makes the join of a grow. Rank 0 takes over *@listener. */
int berth_origin_join(const struct origin *origin, const struct invitation *invitation,
		      struct sock *listener, const struct join_watch *watch,
		      struct berth_comm **comm);

#endif
