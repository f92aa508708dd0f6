// SPDX-License-Identifier: MIT
/*
 * The waiting list of a rank that listens for newcomers. A thread accepts them, whatever the rank
 * is doing. After the handshake a newcomer sends its struct newcomer. It is then sent heartbeats,
 * and at last its invitation. Either end takes it off the list by closing the connection.
 *
 * If the rank is left out, it may be stuck, so the thread sends the newcomers away by itself.
 */
#include <sodium.h>
#include <sys/eventfd.h>

#include "../peer_table.h"
#include "waiting_list.h"

struct client {
	struct sock sock;
	size_t have; /* bytes of @newcomer */
	struct newcomer newcomer;
	bool is_answered;
};

struct tcp_list {
	struct waiting_list list;
	struct origin *origin;
	struct berth_comm_opts opts;
	struct identity identity;
	struct peer_table peer_table;
	uint16_t port;
	uint32_t *shared_count; /* in the rank's control block */
	struct acceptor acceptor;
	int stop; /* an eventfd */
	bool is_serving;
	pthread_t thread;
	pthread_mutex_t lock; /* for the rest. Only the thread closes the clients' sockets. */
	bool is_left_out;
	uint32_t heartbeats;
	int64_t heartbeat_due_at;
	struct client clients[BERTH_NEWCOMERS_MAX];
};

#define client_for_each(client, own)                 \
	for (struct client *client = (own)->clients; \
	     client < (own)->clients + BERTH_NEWCOMERS_MAX; client++)

static bool is_listed(const struct client *client)
{
	return client->sock.fd >= 0 && client->have == sizeof(client->newcomer);
}

static int read_clients(struct tcp_list *own, struct newcomer *newcomers)
{
	int count = 0;

	client_for_each(client, own) {
		if (!is_listed(client) || client->is_answered)
			continue;
		if (newcomers)
			newcomers[count] = client->newcomer;
		count++;
	}
	return count;
}

static struct tcp_list *lock_list(struct waiting_list *list)
{
	struct tcp_list *own = container_of(list, struct tcp_list, list);

	pthread_mutex_lock(&own->lock);
	return own;
}

static void unlock_list(struct tcp_list *own)
{
	store_relaxed(own->shared_count,
		      own->heartbeats << LISTENER_COUNT_BITS | (read_clients(own, NULL) + 1));
	pthread_mutex_unlock(&own->lock);
}

static struct client *find_client(struct tcp_list *own, uint64_t ticket)
{
	client_for_each(client, own)
		if (is_listed(client) && client->newcomer.ticket == ticket)
			return client;
	return NULL;
}

static int tcp_read(struct waiting_list *list, struct newcomer *newcomers)
{
	struct tcp_list *own = lock_list(list);
	int count = read_clients(own, newcomers);

	unlock_list(own);
	return count;
}

/* The socket is full only if the newcomer has been stopped for a long time. */
static void send_invitation(const struct client *client, const struct invitation *invitation)
{
	if (berth_sock_write(&client->sock, invitation, sizeof(*invitation), 0))
		shutdown(client->sock.fd, SHUT_RDWR);
}

static void tcp_answer(struct waiting_list *list, uint64_t ticket,
		       const struct invitation *invitation)
{
	struct tcp_list *own = lock_list(list);
	struct client *client = find_client(own, ticket);

	if (client) {
		client->is_answered = true;
		send_invitation(client, invitation);
	}
	unlock_list(own);
}

static bool tcp_has(struct waiting_list *list, uint64_t ticket)
{
	struct tcp_list *own = lock_list(list);
	bool has = find_client(own, ticket);

	unlock_list(own);
	return has;
}

static void tcp_remove(struct waiting_list *list, uint64_t ticket)
{
	struct tcp_list *own = lock_list(list);
	struct client *client = find_client(own, ticket);

	if (client) {
		client->is_answered = true;
		shutdown(client->sock.fd, SHUT_RDWR);
	}
	unlock_list(own);
}

static void tcp_close(struct waiting_list *list, bool inherited)
{
	struct tcp_list *own = container_of(list, struct tcp_list, list);

	if (!inherited) {
		if (own->is_serving) {
			eventfd_write(own->stop, 1);
			pthread_join(own->thread, NULL);
		}
		berth_acceptor_close(&own->acceptor);
		client_for_each(client, own)
			berth_sock_close(&client->sock);
		berth_private_fd_close(own->stop);
		store_relaxed(own->shared_count, 0);
	}
	free(own);
}

static const struct waiting_list_ops tcp_ops = { tcp_read, tcp_answer, tcp_has, tcp_remove,
						 tcp_close };

/* A newcomer that finds no room is turned away, and connects again. */
static void add_client(struct tcp_list *own, struct pending *pending)
{
	struct client *free = NULL;
	enum answer answer;
	struct sock sock;

	client_for_each(client, own)
		if (!free && client->sock.fd < 0)
			free = client;
	answer = own->is_left_out ? ANSWER_LEFT_OUT : free ? ANSWER_WELCOME : ANSWER_LIST_FULL;
	sock = berth_acceptor_answer(&own->acceptor, pending, answer);
	if (!free || sock.fd < 0)
		return;
	berth_sock_keep_alive(&sock, own->peer_table.step_ns);
	*free = (struct client){ .sock = sock };
}

/* Nothing follows a newcomer's description, so any later input means that it has left. */
static void read_client(struct client *client)
{
	int ret = is_listed(client) ? -ECONNRESET
				    : berth_sock_try_read(&client->sock, &client->newcomer,
							  sizeof(client->newcomer), &client->have);

	if (ret < 0 || (!ret && !is_valid_newcomer(&client->newcomer)))
		berth_sock_close(&client->sock);
}

static void send_heartbeats(struct tcp_list *own)
{
	if (berth_now_ns() < own->heartbeat_due_at)
		return;
	own->heartbeat_due_at = berth_deadline(HEARTBEAT_NS);
	own->heartbeats++;
	client_for_each(client, own)
		if (is_listed(client) && !client->is_answered)
			send_invitation(client, &(struct invitation){ 0 });
}

/* poll() refuses more entries than the fd limit, even if they are unused. */
struct polled {
	int count;
	struct pollfd fds[2 + ACCEPTOR_PENDING_CONNECTIONS + BERTH_NEWCOMERS_MAX];
};

static void watch_fd(struct polled *polled, int fd)
{
	if (fd >= 0)
		polled->fds[polled->count++] = (struct pollfd){ .fd = fd, .events = POLLIN };
}

static bool has_fired(const struct polled *polled, int fd)
{
	for (int i = 0; i < polled->count; i++)
		if (polled->fds[i].fd == fd)
			return polled->fds[i].revents;
	return false;
}

/* Returns false when the thread is to stop. */
static bool serve_once(struct tcp_list *own)
{
	struct pending *pending_connections = own->acceptor.pending_connections;
	bool is_open = berth_acceptor_expire(&own->acceptor);
	struct polled polled = { 0 };

	watch_fd(&polled, own->stop);
	watch_fd(&polled, is_open ? own->acceptor.listener.fd : -1);
	for (int i = 0; i < ACCEPTOR_PENDING_CONNECTIONS; i++)
		watch_fd(&polled, pending_connections[i].sock.fd);
	client_for_each(client, own)
		watch_fd(&polled, client->sock.fd);
	poll(polled.fds, polled.count, is_open ? HEARTBEAT_NS / BERTH_MSEC : 10);

	lock_list(&own->list);
	own->is_left_out = berth_listener_is_left_out(own->origin);
	client_for_each(client, own) {
		if (own->is_left_out)
			berth_sock_close(&client->sock);
		else if (has_fired(&polled, client->sock.fd))
			read_client(client);
	}
	send_heartbeats(own);
	for (int i = 0; i < ACCEPTOR_PENDING_CONNECTIONS; i++)
		if (has_fired(&polled, pending_connections[i].sock.fd) &&
		    berth_acceptor_read_hello(&own->acceptor, &pending_connections[i]))
			add_client(own, &pending_connections[i]);
	unlock_list(own);
	if (has_fired(&polled, own->acceptor.listener.fd))
		berth_acceptor_accept(&own->acceptor);
	return !has_fired(&polled, own->stop);
}

static void *serve(void *arg)
{
	while (serve_once(arg))
		continue;
	return NULL;
}

/*
 * A rank that is stuck may keep the address's own port, so there are fallback ports too. Jobs at
 * different ports may have the same name and key, so the address's port goes into the choice of
 * those, and into the name that the handshake compares.
 */
static int bind_name_to_port(struct peer_table *peer_table, uint16_t port)
{
	unsigned char *name = peer_table->credentials.greeting.name;
	unsigned char text[NAME_BYTES + 2] = { port >> 8, port & UINT8_MAX };
	unsigned char hash[crypto_hash_sha256_BYTES];
	struct join_address *own = &peer_table->join_address, fallback;
	int ret;

	memcpy(text + 2, name, NAME_BYTES);
	crypto_hash_sha256(hash, text, sizeof(text));
	memcpy(name, hash, NAME_BYTES);
	ret = berth_join_address_parse(&fallback, "localhost", name);
	own->port_count = 1;
	for (int i = 0; !ret && own->port_count < fallback.port_count; i++)
		if (fallback.ports[i] != port)
			own->ports[own->port_count++] = fallback.ports[i];
	return ret;
}

int berth_waiting_tcp_init_table(struct peer_table *peer_table)
{
	struct join_address given;
	int ret = berth_peer_table_init(peer_table);

	if (ret || peer_table->opts->store)
		return ret;
	ret = berth_join_address_parse(&given, peer_table->opts->address,
				       peer_table->credentials.greeting.name);
	return ret || given.port_count > 1 ? ret : bind_name_to_port(peer_table, given.ports[0]);
}

int berth_waiting_tcp_publish(struct waiting_list *list, const struct berth_store *store)
{
	struct tcp_list *own = container_of(list, struct tcp_list, list);

	own->opts.store = store;
	return berth_store_publish(&own->peer_table, own->port);
}

static int start_serving(struct tcp_list *own)
{
	int ret;

	own->stop = private_fd(eventfd(0, EFD_CLOEXEC));
	if (own->stop < 0)
		return fail_errno("cannot open an eventfd");
	store_relaxed(own->shared_count, 1);
	ret = berth_thread_start(&own->thread, "berth-newcomers", serve, own);
	own->is_serving = !ret;
	return ret;
}

int berth_waiting_tcp_open(struct job *job, struct origin *origin, const struct berth_store *store,
			   struct waiting_list **list)
{
	struct tcp_list *own = calloc(1, sizeof(*own));
	int ret;

	if (!own)
		return fail_no_memory();
	own->list.ops = &tcp_ops;
	own->origin = origin;
	own->shared_count = &job->control_blocks[job->rank].newcomers;
	own->stop = -1;
	pthread_mutex_init(&own->lock, NULL);
	client_for_each(client, own)
		client->sock = NO_SOCK;
	berth_acceptor_init(&own->acceptor, &own->peer_table.credentials);
	berth_origin_recall(origin, &own->opts, &own->identity);
	own->opts.store = store;
	own->peer_table = (struct peer_table){ .opts = &own->opts, .identity = &own->identity };
	ret = berth_waiting_tcp_init_table(&own->peer_table);
	berth_origin_keep_key(origin, &own->identity);
	ret = ret ?: berth_peer_table_listen(&own->peer_table, &own->acceptor.listener, &own->port);
	ret = ret ?: start_serving(own);
	if (ret)
		tcp_close(&own->list, false);
	else
		*list = &own->list;
	return ret;
}
