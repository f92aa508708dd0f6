// SPDX-License-Identifier: MIT
/* A newcomer's end of a connection to a rank that listens; waiting_tcp.c has the other end. */
#include "../peer_table.h"
#include "waiting_list.h"

/* How often a newcomer that waits checks whether another rank has put its port in the store. */
#define STORE_CHECK_NS BERTH_SEC

struct attempt {
	struct arrival *arrival;
	struct berth_comm_opts opts;
	struct identity identity;
	struct peer_table peer_table;
	struct sock sock;
	char stored_address[sizeof(((struct identity *)NULL)->address)]; /* of that connection */
	int64_t store_due_at;
};

static bool is_removed(void *arg)
{
	return berth_sock_try_read(arg, &(char){ 0 }, 1, &(size_t){ 0 }) != POLL_AGAIN;
}

static int enter_list(struct attempt *attempt)
{
	struct arrival *arrival = attempt->arrival;
	const struct peer_table *peer_table = &attempt->peer_table;
	struct newcomer newcomer = { .rank = arrival->opts.rank };
	int ret = berth_random_bytes(&newcomer.ticket, sizeof(newcomer.ticket))
			  ?: berth_origin_listen(arrival->origin, &peer_table->route,
						 &arrival->listener, &newcomer.address);

	memcpy(attempt->stored_address, attempt->identity.address, sizeof(attempt->stored_address));
	attempt->store_due_at = berth_deadline(STORE_CHECK_NS);
	memcpy(newcomer.route, &peer_table->server_address.ip, sizeof(newcomer.route));
	if (!ret && berth_sock_write(&attempt->sock, &newcomer, sizeof(newcomer), 0))
		return -EAGAIN;
	return ret;
}

/* Gives -EAGAIN if the store now names another rank. */
static int check_store(struct attempt *attempt)
{
	int ret;

	if (!attempt->opts.store || berth_now_ns() < attempt->store_due_at)
		return 0;
	attempt->store_due_at = berth_deadline(STORE_CHECK_NS);
	ret = berth_store_read(&attempt->peer_table);
	if (ret)
		return ret == -ENOENT ? 0 : ret;
	return strcmp(attempt->stored_address, attempt->identity.address) ? -EAGAIN : 0;
}

/* The silent listener may only be slow, so the newcomer stays on its list until it has another. */
static int find_other_listener(struct attempt *attempt)
{
	struct sock silent = attempt->sock;
	int ret;

	attempt->sock = NO_SOCK;
	ret = berth_peer_table_find_server(&attempt->peer_table, &silent);
	if (!ret) {
		berth_sock_close(&silent);
		return enter_list(attempt);
	}
	attempt->sock = silent;
	return ret == -EALREADY ? 0 : ret;
}

static int await_invitation(struct attempt *attempt, struct invitation *invitation)
{
	int64_t deadline = attempt->arrival->deadline;
	int ret = 0;

	while (!ret) {
		ret = berth_await_readable(attempt->sock.fd,
					   (int64_t)min_size(deadline, berth_deadline(SILENCE_NS)));
		if (ret == -ETIMEDOUT && berth_time_left(deadline))
			ret = find_other_listener(attempt);
		else if (ret)
			berth_wait_explain(ret, "the ranks of %s to grow",
					   attempt->peer_table.title);
		else if (berth_sock_read(&attempt->sock, invitation, sizeof(*invitation),
					 berth_deadline(attempt->peer_table.step_ns)))
			ret = -EAGAIN;
		else if (is_heartbeat(invitation))
			ret = check_store(attempt);
		else
			break;
	}
	return ret;
}

int berth_waiting_tcp_attempt(struct arrival *arrival)
{
	struct join_deadline deadline = { .timeout_at = arrival->deadline };
	struct attempt attempt = { .arrival = arrival,
				   .opts = arrival->opts,
				   .identity = arrival->identity,
				   .peer_table = { .opts = &attempt.opts,
						   .identity = &attempt.identity,
						   .deadline = &deadline,
						   .socks = &attempt.sock },
				   .sock = NO_SOCK };
	struct join_watch watch = { is_removed, &attempt.sock };
	struct invitation invitation;
	int ret;

	attempt.identity.is_for_newcomers = true;
	ret = berth_waiting_tcp_init_table(&attempt.peer_table);
	ret = ret ?: berth_peer_table_find_server(&attempt.peer_table, NULL);
	ret = ret ?: enter_list(&attempt) ?: await_invitation(&attempt, &invitation);
	if (!ret) {
		memcpy(arrival->origin->generated_key, attempt.identity.key,
		       sizeof(attempt.identity.key));
		ret = berth_arrival_accept(arrival, &invitation, &watch);
	}
	berth_sock_close(&arrival->listener);
	berth_sock_close(&attempt.sock);
	return ret;
}
