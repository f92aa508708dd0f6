// SPDX-License-Identifier: MIT
/* Ending connections, marking the ranks that have left, and closing. */
#include <stdio.h>

#include "engine.h"

/*
 * How long to keep reading from a rank that is reported dead, since its last messages may be on
 * their way. Its sockets close only after its memory has been freed.
 */
#define DRAIN_NS (200 * BERTH_MSEC)
/* How long closing waits for a new connection with only the FRAME_BYE to carry, or an answer. */
#define BYE_NS BERTH_SEC

static void mark_gone(struct rank_slot *rank_slot, enum exit_reason exit_reason)
{
	store_relaxed(&rank_slot->exit_reason, exit_reason);
	store_release(&rank_slot->life, FUTEX_OWNER_DIED);
}

void berth_net_count_departure(struct net *net)
{
	fetch_add(&net->job->header->remote_departures, 1);
	net->has_new_reports = true;
	berth_net_wake_thread(net);
}

void berth_net_doubt_exit(struct net *net, int rank)
{
	store_release(&net->job->control_blocks[rank].exit_is_in_doubt, 1);
}

/* Whether this process has stood still for so long that its peers may have given it up. */
static bool was_stopped(const struct net *net, int64_t now)
{
	return net->outages_checked_at &&
	       now - net->outages_checked_at > (int64_t)max_size(net->timeout_ns / 2, BERTH_SEC);
}

/*
 * A peer that has given this rank up closes its sockets, which looks like a death once the link is
 * back or this process runs again.
 */
static void check_exit(struct net *net, int rank)
{
	int64_t now = berth_now_ns();

	if (now < net->in_doubt_until || was_stopped(net, now))
		berth_net_doubt_exit(net, rank);
}

void berth_net_note_gone(struct net *net, int rank, enum exit_reason exit_reason,
			 uint32_t last_sequence)
{
	const struct job *job = net->job;

	check_exit(net, rank);
	if (exit_reason == EXIT_CLOSED)
		store_relaxed(&job->control_blocks[rank].last_sequence, last_sequence);
	if (rank_is_gone(&job->rank_slots[rank]))
		return;
	mark_gone(&job->rank_slots[rank], exit_reason);
	berth_net_count_departure(net);
}

void berth_net_note_unreachable(struct net *net, int host)
{
	host_for_each(rank, &net->job->hosts, host)
		berth_net_note_gone(net, rank, EXIT_UNREACHABLE, 0);
}

/*
 * A peer that has received our FRAME_BYE hangs up, which does not mean that it has left. A rank
 * that is closing does not wait for the report that says why a port is closed.
 */
static bool shows_that_peer_is_gone(const struct connection *connection)
{
	return !connection->sent_bye && !connection->failed_locally &&
	       !(connection->net->phase && connection->was_refused && !connection->joins_reporters);
}

void berth_connection_end(struct connection *connection, enum exit_reason exit_reason,
			  const char *reason)
{
	struct net *net = connection->net;
	struct job *job = net->job;
	const struct rank_slot *shared_slot = &job->rank_slots[connection->peer];

	if (connection->state == CONNECTION_ENDED)
		return;
	if (connection->state != CONNECTION_OPEN && rank_is_gone(shared_slot) &&
	    load_relaxed(&shared_slot->exit_reason) == EXIT_CLOSED) {
		exit_reason = EXIT_CLOSED;
		reason = NULL;
	}
	connection->end_reason = reason ? strdup(reason) : NULL;
	connection->state = CONNECTION_ENDED;
	berth_connection_set_polled(connection, false);
	berth_connection_drop_backlog(connection);
	berth_connection_drop_deferred(connection);
	berth_connector_close(connection, false);
	berth_sock_close(&connection->stream.sock);
	berth_outage_close(&connection->outage);

	if (shows_that_peer_is_gone(connection))
		berth_net_note_gone(
			net, connection->peer, exit_reason,
			load_relaxed(&job->control_blocks[connection->peer].last_sequence));
	if (exit_reason == EXIT_UNREACHABLE && !connection->failed_locally)
		berth_net_note_unreachable(net, job->hosts.of[connection->peer]);
	/* The communicators that the peer had closed must know that before they see it gone. */
	berth_closures_check(net, connection->peer);
	fetch_add(&job->remote_gone, 1);
	mark_gone(&net->rank_slots[connection->peer], exit_reason);
	wake_caller(net);
}

/*
 * Acts on a report that the peer has left. A rank that closes first connects to every peer that it
 * has sent to, and sends a FRAME_BYE there, so such a connection is left to end by itself.
 */
static void handle_reported_exit(struct connection *connection, int64_t now)
{
	enum exit_reason exit_reason =
		load_relaxed(&connection->net->job->rank_slots[connection->peer].exit_reason);
	const char *reason = exit_reason == EXIT_UNREACHABLE
				     ? "another rank on this host could not reach its host"
				     : NULL;

	if (connection->state == CONNECTION_IDLE) {
		berth_connection_end(connection, exit_reason, reason);
	} else if (exit_reason != EXIT_CLOSED) {
		if (!connection->give_up_at || connection->received_data)
			connection->give_up_at = now + DRAIN_NS;
		connection->received_data = false;
		if (now < connection->give_up_at)
			return;
		/* Read once more, since this process may not have run in all that time. */
		if (connection->state != CONNECTION_OPEN || !berth_connections_read(&connection, 1))
			berth_connection_end(connection, exit_reason, reason);
	}
}

/*
 * Returns a number that changes with every departure. A rank may die between marking a slot and
 * counting that, so those of this host count too.
 */
static uint32_t count_departures(const struct job *job)
{
	uint32_t count = load_acquire(&job->header->remote_departures);

	host_for_each(rank, &job->hosts, job->hosts.own)
		count += rank_is_gone(&job->rank_slots[rank]) +
			 (load_acquire(&job->rank_slots[rank].exit_reason) == EXIT_CLOSED);
	return count;
}

/* The communicators read the lost peers when they check for closures. */
static void check_lost_peers(struct net *net)
{
	const struct job *job = net->job;
	uint32_t lost_peers = load_acquire(&job->header->lost_peers);

	if (lost_peers == net->lost_peers_seen)
		return;
	net->lost_peers_seen = lost_peers;
	fetch_add(&job->control_blocks[job->rank].closures, 1);
	wake_caller(net);
}

void berth_net_check_departures(struct net *net)
{
	const struct job *job = net->job;
	uint32_t departures = count_departures(job);
	bool has_departures = departures != net->departures_seen;
	int64_t now = berth_now_ns();

	net->departures_seen = departures;
	net->has_new_reports = false;
	for (int peer = 0; has_departures && peer < job->ranks; peer++)
		if (!job_is_here(job, peer) && rank_is_gone(&job->rank_slots[peer]) &&
		    net->connections[peer].state == CONNECTION_IDLE)
			handle_reported_exit(&net->connections[peer], now);
	connection_for_each(connection, net)
		if (connection->state != CONNECTION_ENDED &&
		    rank_is_gone(&job->rank_slots[connection->peer]))
			handle_reported_exit(connection, now);
	berth_closures_advance(net);
	check_lost_peers(net);
	berth_stalls_advance(net, now);
	berth_reports_send(net, has_departures);
}

void berth_net_check_outages(struct net *net)
{
	char reason[160], text[ADDRESS_TEXT_BYTES];
	int64_t now = berth_now_ns();
	struct address address;

	if (was_stopped(net, now))
		net->in_doubt_until = now + 2 * net->timeout_ns;
	net->outages_checked_at = now;
	connection_for_each(connection, net) {
		const struct sock *sock = berth_connection_sock(connection);

		/* TCP's next retry may come as long after an outage as that has lasted. */
		if (outage_is_evident(&connection->outage))
			net->in_doubt_until = now + 2 * net->timeout_ns;
		if (sock->fd < 0 || !berth_outage_check(&connection->outage, sock,
							net->peer_addresses[connection->peer].port,
							net->timeout_ns))
			continue;
		berth_sock_address(sock, true, &address);
		snprintf(reason, sizeof(reason), "%s was silent for BERTH_NET_TIMEOUT_MS=%lld",
			 berth_address_format(&address, text),
			 (long long)(net->timeout_ns / BERTH_MSEC));
		berth_connection_end(connection, EXIT_UNREACHABLE, reason);
	}
}

/* Returns false if there is no memory. */
static bool send_bye(struct connection *connection)
{
	const struct job *job = connection->net->job;
	struct frame bye = { .kind = FRAME_BYE,
			     .op = connection == connection->net->successor,
			     .index = load_relaxed(&job->control_blocks[job->rank].last_sequence),
			     .value = load_relaxed(&job->header->first_dead) };

	if (!connection->sent_bye)
		connection->sent_bye = berth_connection_send(connection, bye, NULL, SEND_NOW);
	return connection->sent_bye;
}

/*
 * Returns how much closing still has to wait for, and sends the FRAME_BYE when it is due. Closing a
 * socket that has unread input resets it, which loses the data that has not been delivered.
 */
static size_t undelivered(struct connection *connection)
{
	if (connection->state == CONNECTION_IDLE || connection->state == CONNECTION_ENDED ||
	    connection->send_failed)
		return 0;
	connection->is_corked = false;
	berth_connection_set_polled(connection, false);
	if (connection->state != CONNECTION_OPEN)
		return connection->backlog ? connection->backlog + 1
					   : connection->net->phase == PHASE_DISCONNECTING;
	/* On a slow link the backlog shrinks only now and then, so count the stream's bytes too. */
	if (connection->net->phase == PHASE_FLUSHING)
		return connection->backlog
			       ? connection->backlog +
					 transport_of(connection)->undelivered(&connection->stream)
			       : 0;
	if (!send_bye(connection))
		return connection->backlog + sizeof(struct frame);
	return connection->backlog + transport_of(connection)->undelivered(&connection->stream);
}

/* Whether to go on waiting: something is undelivered, and has not stalled for the timeout. */
static bool is_delivering(struct net *net)
{
	int64_t now = berth_now_ns(), limit_ns = BYE_NS;
	size_t total = 0;

	connection_for_each(connection, net) {
		size_t bytes = undelivered(connection);

		total += bytes;
		/* An outage has its own timeout, and the stream may resume long after it. */
		if (bytes && (connection->outage.is_unanswered ||
			      (connection->backlog && berth_connector_is_unanswered(connection))))
			net->progressed_at = now;
		if (bytes && (connection->backlog || connection->state == CONNECTION_OPEN))
			limit_ns = net->timeout_ns;
	}
	if (total != net->undelivered)
		net->progressed_at = now;
	net->undelivered = total;
	return total && now - net->progressed_at < limit_ns;
}

/* A backlog that has stalled for the whole timeout is not waited for a second time. */
static void drop_stalled(struct net *net)
{
	connection_for_each(connection, net) {
		connection->send_failed |= connection->backlog > 0;
		berth_connection_drop_backlog(connection);
	}
}

/*
 * A rank forwards no reports after its FRAME_BYE, so hosts that close together could lose each
 * other's. A reporter therefore sends the first FRAME_BYE to its successor alone. That either hangs
 * up and forwards the reports, or answers with its own FRAME_BYE, and then the next is tried.
 *
 * Returns whether the answer is still awaited.
 */
static bool hand_over_reports(struct net *net)
{
	struct connection *successor = net->successor;

	if (!successor || successor->state == CONNECTION_ENDED)
		return false;
	if (!successor->handover_due_at)
		successor->handover_due_at = berth_deadline(BYE_NS);
	if (successor->state == CONNECTION_OPEN)
		send_bye(successor);
	return berth_now_ns() < successor->handover_due_at;
}

void berth_connection_take_bye(struct connection *connection)
{
	bool is_handover = connection->frame.op;

	berth_reports_note_exit(connection->net, connection->peer, EXIT_CLOSED,
				connection->frame.index);
	if (is_handover && connection->net->phase == PHASE_DISCONNECTING && !connection->sent_bye) {
		berth_reports_send_on(connection);
		send_bye(connection);
	} else {
		berth_connection_end(connection, EXIT_CLOSED, NULL);
	}
}

void berth_net_continue_closing(struct net *net)
{
	const struct job *job = net->job;

	if (net->phase == PHASE_FLUSHING) {
		if (is_delivering(net))
			return;
		drop_stalled(net);
		berth_closures_publish(net);
		/* If two ranks close at once, at least one sees the other and reports both. */
		store_release(&job->rank_slots[job->rank].exit_reason, EXIT_CLOSED);
		full_barrier();
		net->phase = PHASE_DISCONNECTING;
		net->progressed_at = berth_now_ns();
	}
	berth_net_check_departures(net);
	if (!hand_over_reports(net) && !is_delivering(net))
		net->phase = PHASE_DONE;
}
