// SPDX-License-Identifier: MIT
/* Joining at an address, as a rank other than 0. */
#include <stdio.h>

#include "peer_table.h"

/* How long a rank that wants to leave waits for rank 0 to answer. */
#define ANSWER_NS BERTH_SEC

struct search {
	struct peer_table *peer_table;
	char tried[768];
	int refusal; /* the error if the right job refused this rank, so that retrying is useless */
	bool has_found_stuck; /* the last attempt met a process that is stopped or left out */
	struct notice absence; /* the last notice of missing ranks, if rank 0 has given up */
};

/*
 * Once rank 0's greeting has come, only the join's timeout applies: many ranks may slow it down. A
 * newcomer does not wait that long, because another rank takes over from a listener that stops.
 */
static int run_handshake(const struct peer_table *peer_table, struct handshake *handshake)
{
	struct join_deadline *deadline = peer_table->deadline;
	int64_t attempt = berth_deadline(ATTEMPT_NS);
	int64_t end =
		(int64_t)max_size(berth_join_gives_up_at(deadline), berth_deadline(ANSWER_NS));
	int ret, interruption = -EINTR;

	do {
		bool is_patient = handshake->greeted && !peer_table->identity->is_for_newcomers;

		ret = berth_await_readable(handshake->sock.fd,
					   is_patient ? end : (int64_t)min_size(attempt, end));
		/*
		 * Rank 0 may have counted this rank already, and would take a disconnection for a
		 * death.
		 */
		if (ret == -EINTR &&
		    (berth_join_keeps_waiting(deadline, &ret) || handshake->greeted)) {
			end = (int64_t)min_size(end, berth_deadline(ANSWER_NS));
			ret = 0;
		}
		ret = ret ?: berth_handshake_step(handshake, &peer_table->credentials, 0);
	} while (ret == POLL_AGAIN);
	if (ret && deadline->interrupted && !berth_join_keeps_waiting(deadline, &interruption))
		return interruption;
	return ret;
}

static int try_address(struct search *search, const struct address *address, bool *unreachable)
{
	struct peer_table *peer_table = search->peer_table;
	struct handshake handshake = { 0 };
	char text[ADDRESS_TEXT_BYTES];
	bool is_left_out;
	int ret = berth_sock_connect(&handshake.sock, address)
			  ?: run_handshake(peer_table, &handshake);

	if (!ret) {
		peer_table->socks[0] = handshake.sock;
		peer_table->server_address = *address;
		berth_sock_address(&handshake.sock, false, &peer_table->route);
		berth_sock_keep_alive(&handshake.sock, peer_table->step_ns);
		return 0;
	}
	*unreachable = ret != -ECONNREFUSED && !handshake.have && !handshake.greeted &&
		       !berth_sock_address(&handshake.sock, true, &(struct address){ 0 });
	is_left_out = ret == -ESHUTDOWN && handshake.verdict.answer == ANSWER_LEFT_OUT;
	search->has_found_stuck |= is_left_out || (ret == -ETIMEDOUT && !*unreachable);
	berth_sock_close(&handshake.sock);
	berth_address_format(address, text);
	if (ret == -EACCES)
		search->refusal =
			fail(ret, "%s at %s refused this process; all ranks must have the same key",
			     peer_table->title, text);
	if (ret == -EPROTONOSUPPORT)
		search->refusal = fail(
			ret,
			"%s at %s speaks version %u of the wire protocol and this library version %u; use compatible builds of berth",
			peer_table->title, text, handshake.theirs.version, WIRE_VERSION);
	berth_list_append(search->tried, sizeof(search->tried), "%s (%s)", text,
			  is_left_out ? "left out" : berth_handshake_error(ret));
	return ret;
}

/*
 * The name is resolved on every attempt, because a pod's name may not exist until it has started.
 */
static int try_all(struct search *search)
{
	const struct join_address *join_address = &search->peer_table->join_address;
	struct address addresses[16];
	int count;

	*search->tried = '\0';
	search->has_found_stuck = false;
	if (search->peer_table->opts->store) {
		int ret = berth_store_read(search->peer_table);

		if (ret == -ENOENT)
			snprintf(search->tried, sizeof(search->tried),
				 "the store, which has no address yet");
		if (ret)
			return ret == -ENOENT ? -EAGAIN : ret;
	}
	count = berth_join_address_resolve(join_address, addresses, ARRAY_SIZE(addresses),
					   search->tried, sizeof(search->tried));
	for (struct address *address = addresses; address < addresses + count; address++) {
		bool unreachable = false;

		for (int i = 0; !unreachable && i < join_address->port_count; i++) {
			int ret;

			address->port = join_address->ports[i];
			ret = try_address(search, address, &unreachable);
			if (!ret || ret == -EINTR)
				return ret;
		}
	}
	return search->refusal ?: -EAGAIN;
}

static int lost_server(const struct peer_table *peer_table, int error)
{
	struct notice notice = berth_notice_of_loss(0, error);

	return berth_peer_table_explain(peer_table, &notice, 0);
}

/* Gives -EAGAIN if the rendezvous server gave up first. */
static int await_start(struct search *search)
{
	struct peer_table *peer_table = search->peer_table;
	struct notice notice = { .kind = NOTICE_LEAVE };
	const struct sock *sock = &peer_table->socks[0];
	int64_t deadline;
	int cut, ret;

	do
		cut = berth_await_readable(sock->fd, berth_join_deadline(peer_table->deadline));
	while (berth_join_keeps_waiting(peer_table->deadline, &cut));
	deadline = berth_deadline(cut ? ANSWER_NS : peer_table->step_ns);
	if (cut)
		berth_sock_write(sock, &notice, sizeof(notice), deadline);
	ret = berth_sock_read(sock, &notice, sizeof(notice), deadline);
	if (ret && cut)
		return berth_wait_explain(cut, "rank 0 of %s to answer; is it stopped?",
					  peer_table->title);
	if (ret)
		return lost_server(peer_table, ret);
	if (notice.kind == NOTICE_START) {
		memcpy(peer_table->session, notice.session, NAME_BYTES);
		return 0;
	}
	if (cut || notice.kind != NOTICE_ABSENT)
		return berth_peer_table_explain(peer_table, &notice, cut);
	search->absence = notice;
	berth_sock_close(&peer_table->socks[0]);
	return -EAGAIN;
}

int berth_peer_table_connect(struct peer_table *peer_table)
{
	struct search search = { .peer_table = peer_table };
	int64_t pause_ns = 0;
	int ret;

	do {
		ret = try_all(&search);
		if (!ret && (ret = await_start(&search)) != -EAGAIN)
			return ret;
		if (ret == -EAGAIN)
			ret = berth_rendezvous_pause(berth_join_deadline(peer_table->deadline),
						     &pause_ns);
	} while (!ret || berth_join_keeps_waiting(peer_table->deadline, &ret));
	if (wait_was_cut(ret) && search.absence.kind) {
		berth_peer_table_explain(peer_table, &search.absence, ret);
		berth_error_append("; rank 0 has given up too");
		return ret;
	}
	return berth_wait_explain(ret, "rank 0 of %s; tried %s", peer_table->title, search.tried);
}

/* The other ranks of the stuck rank's host get a step's time to listen at another port. */
static int check_stuck_listener(const struct search *search, int64_t *give_up_at)
{
	if (!search->has_found_stuck)
		*give_up_at = 0;
	else if (!*give_up_at)
		*give_up_at = berth_deadline(search->peer_table->step_ns);
	else if (berth_now_ns() >= *give_up_at)
		return fail(
			-EHOSTUNREACH,
			"the rank that listens for newcomers to %s is stopped or left out, and no other rank answers; give the address of another host of the job; tried %s",
			search->peer_table->title, search->tried);
	return 0;
}

int berth_peer_table_find_server(struct peer_table *peer_table, const struct sock *silent)
{
	struct search search = { .peer_table = peer_table };
	int64_t pause_ns = 0, give_up_at = 0;
	int ret;

	do {
		ret = try_all(&search);
		if ((!ret || ret == -EAGAIN) && silent && !berth_await_readable(silent->fd, 0)) {
			berth_sock_close(&peer_table->socks[0]);
			return -EALREADY;
		}
		if (ret != -EAGAIN && ret != -EINTR)
			return ret;
		if (ret == -EAGAIN && check_stuck_listener(&search, &give_up_at))
			return -EHOSTUNREACH;
		if (ret == -EAGAIN)
			ret = berth_rendezvous_pause(berth_join_deadline(peer_table->deadline),
						     &pause_ns);
	} while (!ret || berth_join_keeps_waiting(peer_table->deadline, &ret));
	return berth_wait_explain(ret, "a rank of %s to listen for newcomers; tried %s",
				  peer_table->title, search.tried);
}

int berth_peer_table_fetch(struct peer_table *peer_table)
{
	/*
	 * Rank 0 may wait a whole step for the slowest rank and another for the slowest host, and
	 * its notice must still be received.
	 */
	int64_t deadline = berth_deadline(3 * peer_table->step_ns);
	struct notice notice = { .kind = NOTICE_PEER_ADDRESSES };
	const struct sock *sock = &peer_table->socks[0];
	int ret;

	if (!berth_sock_write(sock, &notice, sizeof(notice), deadline))
		berth_sock_write(sock, &peer_table->peer_addresses[peer_table->rank],
				 sizeof(struct peer_address), deadline);
	ret = berth_sock_read(sock, &notice, sizeof(notice), deadline);
	if (!ret && notice.kind == NOTICE_TABLE_SHARED && peer_table->shared_table) {
		memcpy(peer_table->peer_addresses, peer_table->shared_table,
		       table_bytes(peer_table));
		return 0;
	}
	if (!ret && notice.kind != NOTICE_PEER_ADDRESSES)
		return berth_peer_table_explain(peer_table, &notice, 0);
	if (!ret)
		ret = berth_sock_read(sock, peer_table->peer_addresses, table_bytes(peer_table),
				      deadline);
	if (!ret && notice.value && peer_table->shared_table) {
		memcpy(peer_table->shared_table, peer_table->peer_addresses,
		       table_bytes(peer_table));
		notice = (struct notice){ .kind = NOTICE_TABLE_SHARED };
		berth_sock_write(sock, &notice, sizeof(notice), deadline);
	}
	return ret ? lost_server(peer_table, ret) : 0;
}
