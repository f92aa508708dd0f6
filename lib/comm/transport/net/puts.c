// SPDX-License-Identifier: MIT
/* Putting to a window on another host, and knowing that it has landed. */
#include "engine.h"

void berth_net_open_window(struct net *net, struct berth_window *window)
{
	net_lock(net);
	LIST_INSERT_HEAD(&net->windows, window, in_net);
	net_unlock(net);
}

void berth_net_close_window(struct net *net, struct berth_window *window)
{
	net_lock(net);
	if (window->in_net.le_prev)
		LIST_REMOVE(window, in_net);
	window->in_net.le_prev = NULL;
	net_unlock(net);
}

struct putting {
	struct link *link;
	const struct put *put;
	uint32_t window;
	size_t sent;
};

/* Returns whether that was the last part. Only a signal is urgent. */
static bool send_part(struct connection *connection, struct putting *putting)
{
	const struct put *put = putting->put;
	struct frame frame = {
		.kind = FRAME_PUT,
		.window = putting->window,
		.bytes = next_frame_bytes(put->bytes - putting->sent),
		.offset = put->offset + putting->sent,
	};
	const char *payload = put->bytes ? put->buffer + putting->sent : NULL;

	putting->sent += frame.bytes;
	if (putting->sent == put->bytes) {
		frame.op = put->op;
		frame.index = put->index;
		frame.value = put->value;
	}
	connection->unfenced = true;
	store_relaxed(&connection->net->unfenced, true);
	berth_connection_send(connection, frame, payload, frame.op ? SEND_NOW : SEND_LATER);
	if (putting->sent == put->bytes)
		berth_connection_hand_over(connection);
	return putting->sent == put->bytes;
}

static int look_for_room(void *arg)
{
	struct putting *putting = arg;
	struct link *link = putting->link;
	struct connection *connection = &link->comm->net->connections[link->peer];
	int ret = LOOK_IDLE;

	if (link->error)
		return berth_link_explain(link);
	net_lock(connection->net);
	berth_connection_want(connection);
	while (ret && berth_connection_has_room(connection, putting->put->bytes - putting->sent))
		ret = send_part(connection, putting) ? 0 : LOOK_MOVED;
	net_unlock(connection->net);
	return ret == LOOK_IDLE ? keep_requests_moving(link->comm) : ret;
}

int berth_net_put(const struct berth_window *window, int peer, const struct put *put,
		  int64_t timeout_ns)
{
	struct berth_comm *comm = window->comm;
	struct connection *connection = &comm->net->connections[peer];
	struct putting putting = { &comm->links[peer], put, window->number, 0 };
	int ret = comm_wait(comm, EVENT_SPACE, timeout_ns, look_for_room, &putting);

	if (!wait_was_cut(ret))
		return ret;
	/* Rather than leave half of it done, or refuse one that polls, it keeps a copy. */
	net_lock(comm->net);
	if (putting.sent || connection->backlog <= comm->net->credit)
		for (ret = 0; !send_part(connection, &putting);)
			continue;
	net_unlock(comm->net);
	return berth_wait_explain(ret, "the network to take a put of %zu bytes to rank %d",
				  put->bytes, peer);
}

struct fence {
	struct net *net;
	int awaited;
};

static int look_at_fences(void *arg)
{
	struct fence *fence = arg;
	struct net *net = fence->net;

	fence->awaited = -1;
	net_lock(net);
	connection_for_each(connection, net) {
		if (connection->unfenced) {
			connection->unfenced = false;
			connection->fences++;
			berth_connection_send(connection, (struct frame){ .kind = FRAME_FENCE },
					      NULL, SEND_NOW);
			berth_connection_hand_over(connection);
		}
		if (connection->fences && connection->state != CONNECTION_ENDED)
			fence->awaited = connection->peer;
	}
	store_relaxed(&net->unfenced, fence->awaited >= 0);
	net_unlock(net);
	return fence->awaited < 0 || net->comm->gone ? 0 : keep_requests_moving(net->comm);
}

int berth_net_fence(struct net *net, int64_t *timeout_ns)
{
	struct fence fence = { .net = net };
	int ret;

	if (!load_relaxed(&net->unfenced))
		return 0;
	ret = wait_within(timeout_ns,
			  comm_wait(net->comm, EVENT_SPACE, *timeout_ns, look_at_fences, &fence));
	return berth_wait_explain(ret, "earlier puts to reach rank %d, before a collective",
				  fence.awaited);
}
