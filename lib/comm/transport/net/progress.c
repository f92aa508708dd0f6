// SPDX-License-Identifier: MIT
/* Polling: a thread that waits reads the connections itself, which is faster than being woken. */
#include "engine.h"

/* One poll in this many also reads the connections that are not being polled. */
#define POLLS_PER_FULL_SCAN 32
/* A read holds the socket's lock, and a packet that arrives then takes a slower path. */
#define PAUSES_PER_POLL 8

void berth_connection_set_polled(struct connection *connection, bool is_polled)
{
	struct net *net = connection->net;

	if (connection->is_polled == is_polled)
		return;
	connection->is_polled = is_polled;
	store_relaxed(&net->polled_count, net->polled_count + (is_polled ? 1 : -1));
	if (is_polled && net->is_sleeping)
		berth_net_wake_thread(net);
}

bool berth_net_progress(struct job *job)
{
	struct net *net = job->net;
	struct connection **readers = net->readers;
	bool all = !(++net->polls % POLLS_PER_FULL_SCAN), moved;
	int count = 0;

	if (!all && !load_relaxed(&net->polled_count))
		return false;
	net_lock(net);
	net->was_polled = true;
	for (int i = 0; i < net->active_count; i++) {
		struct connection *connection = net->active[i];

		if (connection->state != CONNECTION_OPEN)
			continue;
		if (connection->was_active)
			berth_connection_set_polled(connection, true);
		/*
		 * A transport with its own events advances all its streams at once, and no event
		 * follows for data that it has received by then. So all of them are read.
		 */
		if (!transport_of(connection)->uses_socket ||
		    (!connection->fetched &&
		     (all || (connection->is_polled && !awaits_receive(connection)))))
			readers[count++] = connection;
		connection->fetched = false;
	}
	moved = berth_connections_read(readers, count);
	moved |= berth_connections_flush(net->active, net->active_count);
	if (all && !moved && net->polled_count)
		berth_tick_postpone(net);
	net_unlock(net);
	for (int i = 0; !moved && i < PAUSES_PER_POLL; i++)
		cpu_relax();
	return moved;
}

void berth_net_stop_polling(struct job *job)
{
	struct net *net = job->net;

	net_lock(net);
	for (int i = 0; i < net->active_count; i++) {
		struct connection *connection = net->active[i];

		if (connection->is_polled &&
		    (!connection->watched_for_input || !transport_of(connection)->uses_socket))
			berth_net_wake_thread(net);
		berth_connection_set_polled(connection, false);
		berth_connection_flush_in_background(connection);
	}
	net_unlock(net);
}

bool berth_net_take_event(struct job *job)
{
	struct net *net = job->net;
	bool has_event;

	net_lock(net);
	has_event = net->has_event;
	net->has_event = false;
	net_unlock(net);
	return has_event;
}

void berth_net_fence(struct job *job)
{
	net_lock(job->net);
	net_unlock(job->net);
}
