/* SPDX-License-Identifier: MIT */
/*
 * Joining at an address, where rank 0 listens. There are three steps. First all ranks gather, and
 * during this step any of them may give up. Then each finds out which ranks share its memory and
 * sends its addresses to rank 0, which sends the whole table to each host. Last, each joins the
 * ranks of its host and confirms that it has.
 */
#ifndef BERTH_NET_PEER_TABLE_H
#define BERTH_NET_PEER_TABLE_H

#include <poll.h>

#include "../transport/socket/socket.h"
#include "bootstrap.h"

/* How a rank that listens for newcomers turns one away. */
#define ANSWER_LIST_FULL ANSWER_RANK_GAVE_UP
#define ANSWER_LEFT_OUT ANSWER_HOST_GAVE_UP

struct peer_table {
	int rank, ranks;
	struct berth_comm_opts *opts;
	struct identity *identity;
	/* The key in the caller's options, which a key from a store replaces. */
	const char *users_key;
	char title[sizeof(((struct rendezvous *)NULL)->title)];
	struct join_address join_address;
	bool may_span_hosts; /* false if all ranks are known to be on this one */
	struct credentials credentials;
	struct join_deadline *deadline; /* for gathering */
	int64_t step_ns; /* for each step after that */

	unsigned char session[NAME_BYTES];
	/* The local address of a connection between rank 0 and another rank. */
	struct address route;
	struct address server_address; /* the address at which a client reached rank 0 */
	struct peer_address *peer_addresses;
	void *shared_table; /* room for those in this host's probe region, or NULL */

	struct rank_bitmap joined; /* as reported to rank 0 */
	struct notice outcome; /* the result of the last step; its kind is 0 until that is known */

	int sock_count; /* rank 0 has an entry for each rank, and the others only that of rank 0 */
	struct sock *socks;
	struct pollfd *fds; /* as many, for poll() */
};

static inline size_t table_bytes(const struct peer_table *peer_table)
{
	return peer_table->ranks * sizeof(struct peer_address);
}

/* store.c */

/* Writes "[ADDRESS,ADDRESS]", and returns its length. There must be room for all of them. */
size_t berth_format_addresses(const struct peer_address *addresses, char *text, size_t capacity);
/* Gives the options an address and, if they have none, a key. */
int berth_store_prepare(struct peer_table *table);
int berth_store_publish(struct peer_table *table, uint16_t port);
/*
 * Reads rank 0's address and key. Gives -ENOENT, without an error message, if they are not there
 * yet.
 */
int berth_store_read(struct peer_table *table);

/* peer_table.c */

/* Takes the address and the key from the options. */
int berth_peer_table_configure(struct peer_table *table);
/* The same for the first time, with or without a store. It needs the options and the identity. */
int berth_peer_table_init(struct peer_table *table);

/* Returns the notice that reports @rank, whose socket has failed with @error. */
struct notice berth_notice_of_loss(int rank, int error);
/* Sets the error message for a notice that the job has not formed, and returns its error. */
int berth_peer_table_explain(const struct peer_table *peer_table, const struct notice *notice,
			     int cut);

/* server.c. Gives -EADDRINUSE, without an error message, if all the address's ports are in use. */
int berth_peer_table_listen(struct peer_table *peer_table, struct sock *listener, uint16_t *port);

/*
 * server.c has the first two, and client.c the others. The first of each pair gathers the ranks.
 * The second sends this rank's addresses and receives the whole table.
 */

int berth_peer_table_gather(struct peer_table *peer_table);
int berth_peer_table_publish(struct peer_table *peer_table);
int berth_peer_table_connect(struct peer_table *peer_table);
int berth_peer_table_fetch(struct peer_table *peer_table);
/*
 * For a newcomer: only connects, to whichever rank listens at the address. If @silent is not NULL,
 * it gives -EALREADY, without an error message, once that socket is readable.
 */
int berth_peer_table_find_server(struct peer_table *peer_table, const struct sock *silent);

#endif
