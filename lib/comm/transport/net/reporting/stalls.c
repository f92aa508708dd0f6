// SPDX-License-Identifier: MIT
/*
 * Noticing that a failure reporter has stalled, as when its process is stopped.
 *
 * The ranks of its own host see that its heartbeat in shared memory stands still. The reporters of
 * other hosts see that it does not answer. A stalled rank is still alive, so a mistake only costs
 * a connection.
 */
#include "../engine.h"

/* If this rank's own checks are further apart, it was probably stopped along with the others. */
#define LONGEST_STEP_NS (100 * BERTH_MSEC)

/* How long a rank may give no sign before another takes its place. */
static int64_t stall_ns(const struct net *net)
{
	return (int64_t)max_size(net->timeout_ns / 5, 2 * BERTH_SEC);
}

void berth_stalls_advance(struct net *net, int64_t now)
{
	const struct job *job = net->job;

	net->running_ns += (int64_t)min_size(now - net->stalls_checked_at, LONGEST_STEP_NS);
	net->stalls_checked_at = now;
	fetch_add(&job->control_blocks[job->rank].heartbeat, 1);
	for (int place = 0; place < job->hosts.place[job->rank]; place++) {
		int rank = host_rank(&job->hosts, job->hosts.own, place);
		uint32_t heartbeat = load_relaxed(&job->control_blocks[rank].heartbeat);
		struct stall *stall = &net->connections[rank].stall;

		if (heartbeat != stall->heartbeat)
			*stall = (struct stall){ .heartbeat = heartbeat, .since = net->running_ns };
	}
}

/* A rank that is closing decides sooner, since it cannot wait to see its exit reported. */
bool berth_local_rank_is_stalled(const struct net *net, int rank)
{
	return net->running_ns - net->connections[rank].stall.since >
	       stall_ns(net) / (net->phase ? 4 : 1);
}

/*
 * Where a sandbox hides TCP_INFO, only keep-alives show that a link is cut. The kernel sends none
 * while data is in flight, so no ping is sent there.
 */
static void ping_if_idle(struct connection *connection)
{
	const struct net *net = connection->net;
	struct stall *stall = &connection->stall;

	if (net->running_ns - stall->since < stall_ns(net) / 2 || net->phase)
		return;
	stall->since = net->running_ns;
	stall->awaits_answer =
		berth_sock_health(&connection->stream.sock).established &&
		berth_connection_send(connection, (struct frame){ .kind = FRAME_PING }, NULL,
				      SEND_NOW);
}

bool berth_connection_is_stalled(struct connection *connection)
{
	const struct net *net = connection->net;
	struct stall *stall = &connection->stall;

	if (connection->state == CONNECTION_ENDED ||
	    rank_is_gone(&net->job->rank_slots[connection->peer]))
		return false;
	if (connection->received_data || !stall->since)
		*stall = (struct stall){ .since = net->running_ns };
	connection->received_data = false;
	if (connection->state == CONNECTION_OPEN && !stall->awaits_answer) {
		ping_if_idle(connection);
		return false;
	}
	/* A stopped rank's kernel still answers. If that does not, no other rank there would. */
	return net->running_ns - stall->since > stall_ns(net) &&
	       !outage_is_evident(&connection->outage) &&
	       !berth_connector_is_unanswered(connection);
}
