// SPDX-License-Identifier: MIT
/* The rendezvous server, which owns or shares a name and hands out its fd to clients. */
#include <fcntl.h>
#include <poll.h>
#include <sodium.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "internal.h"

/* This bounds the fds in flight, which the kernel limits for each uid. */
#define MAX_CLIENTS 16
/* The same for the clients that wait for a holder that can write. It has room for about 20. */
#define FORWARD_QUEUE_BYTES 8192

struct client {
	int socket;
	bool answered;
	int64_t deadline;
	unsigned char nonce[NONCE_BYTES];
};

struct rendezvous_server {
	struct rendezvous rendezvous;
	unsigned int generation;
	int holder; /* owns the name if it is in the module */
	char refusal[256];
	int fds[RENDEZVOUS_FDS];
	bool inherited; /* then it owns FD_OFFERED too */
	bool read_only;
	/* An eventfd that stops the thread. Under gVisor, shutdown() does not wake a listener. */
	int stop;
	bool serving;
	pthread_t thread;
	int client_count;
	struct client clients[MAX_CLIENTS];
};

static void add_client(struct rendezvous_server *server, int socket, const unsigned char *nonce)
{
	struct client *client = &server->clients[server->client_count++];

	*client = (struct client){ .socket = socket, .deadline = berth_deadline(HANDSHAKE_NS) };
	memcpy(client->nonce, nonce, NONCE_BYTES);
}

static void accept_client(struct rendezvous_server *server)
{
	struct rendezvous_packet greeting = { 0 };
	int socket = private_fd(
		accept4(server->fds[FD_LISTENER], NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK));
	unsigned int uid;

	if (socket < 0) {
		/* Another holder was first; or this one is out of fds, and must not spin. */
		poll(NULL, 0, errno == EAGAIN ? 0 : 10);
		return;
	}
	if (!berth_rendezvous_trusts(&server->rendezvous, socket, &uid)) {
		berth_log(BERTH_LOG_WARNING, "%s refused user %u", server->rendezvous.title, uid);
		greeting.error = EACCES;
	}
	if (berth_random_bytes(greeting.nonce, NONCE_BYTES) ||
	    !berth_rendezvous_send(socket, &greeting, NULL) || greeting.error) {
		berth_private_fd_close(socket);
		return;
	}
	add_client(server, socket, greeting.nonce);
}

/* A forwarded client has been greeted, and its request is still unread. */
static void accept_forwarded(struct rendezvous_server *server)
{
	struct rendezvous_packet greeting;
	int fds[RENDEZVOUS_FDS];
	unsigned int uid;

	berth_rendezvous_receive(server->fds[FD_FORWARD_RECEIVE], &greeting, fds);
	if (fds[FD_OFFERED] >= 0 &&
	    berth_rendezvous_trusts(&server->rendezvous, fds[FD_OFFERED], &uid)) {
		add_client(server, fds[FD_OFFERED], greeting.nonce);
		fds[FD_OFFERED] = -1;
	}
	berth_rendezvous_close_fds(fds);
}

/*
 * Returns false if no holder can write. If the queue is full, the client only loses its
 * connection, and connects again.
 */
static bool forward(const struct rendezvous_server *server, const struct client *client)
{
	struct rendezvous_packet greeting = { 0 };
	int fds[RENDEZVOUS_FDS] = NO_FDS;

	if (server->fds[FD_FORWARD_SEND] < 0)
		return false;
	memcpy(greeting.nonce, client->nonce, NONCE_BYTES);
	fds[FD_OFFERED] = client->socket;
	return berth_rendezvous_send(server->fds[FD_FORWARD_SEND], &greeting, fds) ||
	       errno != EPIPE;
}

static bool send_reply(const struct rendezvous_server *server, const struct client *client,
		       const struct rendezvous_packet *request)
{
	struct rendezvous_packet reply = { 0 };
	int fds[RENDEZVOUS_FDS] = NO_FDS;

	fds[FD_OFFERED] = server->fds[FD_OFFERED];
	if (server->rendezvous.shares_name && (request->flags & REQUEST_SHARE_NAME))
		memcpy(fds, server->fds, sizeof(fds));
	if (request->flags & REQUEST_READ_ONLY)
		fds[FD_FORWARD_RECEIVE] = -1;
	berth_rendezvous_prove(&server->rendezvous, ROLE_SERVER, client->nonce, request->nonce,
			       reply.proof);
	return berth_rendezvous_send(client->socket, &reply, fds);
}

/* Returns whether to wait for more from this client. */
static bool answer(struct rendezvous_server *server, struct client *client)
{
	struct rendezvous_packet request, refusal = { 0 };
	unsigned char expected[KEY_BYTES];
	char discarded;

	if (client->answered ||
	    recv(client->socket, &request, sizeof(request), MSG_PEEK) != sizeof(request) ||
	    request.magic != RENDEZVOUS_MAGIC || request.version != RENDEZVOUS_VERSION)
		return false;

	berth_rendezvous_prove(&server->rendezvous, ROLE_CLIENT, client->nonce, request.nonce,
			       expected);
	if (crypto_verify_32(expected, request.proof)) {
		berth_log(BERTH_LOG_WARNING, "%s refused a client with another key",
			  server->rendezvous.title);
		refusal.error = EACCES;
	} else if (server->read_only && !(request.flags & REQUEST_READ_ONLY)) {
		if (forward(server, client))
			return false;
		refusal.error = EROFS;
	}
	/* This removes the whole request from the socket. */
	recv(client->socket, &discarded, 1, 0);
	if (refusal.error) {
		berth_rendezvous_send(client->socket, &refusal, NULL);
		return false;
	}
	client->answered = true;
	return send_reply(server, client, &request);
}

static void drop_client(struct rendezvous_server *server, int index)
{
	berth_private_fd_close(server->clients[index].socket);
	server->clients[index] = server->clients[--server->client_count];
}

static void *serve(void *arg)
{
	struct pollfd fds[MAX_CLIENTS + 3];
	struct rendezvous_server *server = arg;

	for (;;) {
		int count = server->client_count;
		short if_room = count < MAX_CLIENTS ? POLLIN : 0;

		for (int i = 0; i < count; i++)
			fds[i] = (struct pollfd){ .fd = server->clients[i].socket,
						  .events = POLLIN };
		fds[count] = (struct pollfd){ .fd = server->fds[FD_LISTENER], .events = if_room };
		fds[count + 1] = (struct pollfd){ .fd = server->stop, .events = POLLIN };
		fds[count + 2] =
			(struct pollfd){ .fd = server->fds[FD_FORWARD_RECEIVE], .events = if_room };
		poll(fds, count + 3, count ? 250 : -1);
		if (fds[count + 1].revents || fds[count].revents & (POLLHUP | POLLERR | POLLNVAL))
			break;

		for (int i = count - 1; i >= 0; i--)
			if (fds[i].revents ? !answer(server, &server->clients[i])
					   : berth_now_ns() > server->clients[i].deadline)
				drop_client(server, i);
		if (fds[count + 2].revents & POLLIN)
			accept_forwarded(server);
		if (fds[count].revents && server->client_count < MAX_CLIENTS)
			accept_client(server);
	}
	while (server->client_count)
		drop_client(server, 0);
	return NULL;
}

static int take_socket(struct rendezvous_server *server)
{
	const struct rendezvous *rendezvous = &server->rendezvous;

	if (rendezvous->in_folder) {
		server->fds[FD_LOCK] = berth_folder_claim(rendezvous->address.sun_path);
		if (server->fds[FD_LOCK] < 0)
			return server->fds[FD_LOCK];
	}
	server->fds[FD_LISTENER] = berth_rendezvous_socket();
	if (server->fds[FD_LISTENER] < 0)
		return server->fds[FD_LISTENER];
	if (bind(server->fds[FD_LISTENER], (const struct sockaddr *)&rendezvous->address,
		 rendezvous->address_length))
		return errno == EADDRINUSE
			       ? -EEXIST
			       : fail_errno("cannot bind the socket of %s", rendezvous->title);
	/* Access is controlled by the folder's mode and by the key. */
	if (rendezvous->in_folder)
		chmod(rendezvous->address.sun_path, 0666);
	return 0;
}

/*
 * Bind the socket first, even with the module. Another process may own the name as a socket,
 * if it took the name while the module was absent or at a limit.
 */
static int take_name(struct rendezvous_server *server)
{
	int ret = take_socket(server);

	if (ret || !server->rendezvous.in_module)
		return ret;
	ret = berth_dev_create(&server->rendezvous.name, &server->holder);
	if (ret == -EDQUOT)
		snprintf(server->refusal, sizeof(server->refusal), "%s", berth_last_error());
	if (!ret) {
		berth_private_fd_close(server->fds[FD_LISTENER]);
		server->fds[FD_LISTENER] = -1;
	}
	return ret == NO_MODULE || ret == -EDQUOT ? 0 : ret;
}

int berth_server_holder(const struct rendezvous_server *server)
{
	return server->holder;
}

const struct rendezvous *berth_server_rendezvous(const struct rendezvous_server *server)
{
	return &server->rendezvous;
}

const char *berth_server_refusal(const struct rendezvous_server *server)
{
	return server->refusal;
}

static struct rendezvous_server *new_server(const struct rendezvous *rendezvous)
{
	struct rendezvous_server *server = malloc(sizeof(*server));

	if (server)
		*server = (struct rendezvous_server){
			.rendezvous = *rendezvous,
			.generation = berth_fork_generation,
			.holder = -1,
			.fds = NO_FDS,
			.stop = -1,
		};
	return server;
}

int berth_server_reserve(const struct rendezvous *rendezvous, struct rendezvous_server **out)
{
	struct rendezvous_server *server = new_server(rendezvous);
	int ret;

	if (!server)
		return fail_no_memory();
	ret = take_name(server);
	if (ret) {
		berth_server_close(server);
		return ret == -EEXIST ? fail(ret, "%s exists already", rendezvous->title) : ret;
	}
	*out = server;
	return 0;
}

int berth_server_inherit(const struct rendezvous *rendezvous, int *fds,
			 struct rendezvous_server **out)
{
	struct rendezvous_server *server = new_server(rendezvous);

	if (!server)
		return fail_no_memory();
	server->inherited = true;
	server->read_only = rendezvous->read_only;
	for (int i = FD_LISTENER; i < RENDEZVOUS_FDS; i++) {
		server->fds[i] = fds[i];
		fds[i] = -1;
	}
	*out = server;
	return 0;
}

static int start_serving(struct rendezvous_server *server)
{
	int ret;

	if (server->stop < 0)
		server->stop = private_fd(eventfd(0, EFD_CLOEXEC));
	/* A second listen() would replace the credentials that clients check. */
	if (server->stop < 0 || (!server->inherited && listen(server->fds[FD_LISTENER], SOMAXCONN)))
		return fail_errno("cannot publish %s", server->rendezvous.title);
	ret = berth_thread_start(&server->thread, "berth-host", serve, server);
	server->serving = !ret;
	return ret;
}

/* A region with a single writer needs no queue, because no client can write to it. */
static int open_forward_queue(struct rendezvous_server *server, int memfd)
{
	int ends[2] = { -1, -1 }, bytes = FORWARD_QUEUE_BYTES, ret;

	if (!server->rendezvous.shares_name || server->fds[FD_FORWARD_SEND] >= 0 ||
	    (fcntl(memfd, F_GET_SEALS) & F_SEAL_FUTURE_WRITE))
		return 0;
	berth_private_fd_begin();
	socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends);
	berth_private_fds_end(ends, 2);
	if (ends[0] < 0 || ends[1] < 0) {
		ret = fail_errno("cannot publish %s", server->rendezvous.title);
		berth_private_fd_close(ends[0]);
		berth_private_fd_close(ends[1]);
		return ret;
	}
	setsockopt(ends[0], SOL_SOCKET, SO_SNDBUF, &bytes, sizeof(bytes));
	server->fds[FD_FORWARD_SEND] = ends[0];
	server->fds[FD_FORWARD_RECEIVE] = ends[1];
	return 0;
}

int berth_server_publish(struct rendezvous_server *server, int fd)
{
	if (server->inherited)
		return fail(-EINVAL, "only a region that was created with a name can be published");
	if (server->generation != berth_fork_generation)
		return fail(-EBADF, "the name of %s stays with the process that created it",
			    server->rendezvous.title);
	if (server->holder >= 0)
		return berth_dev_publish(server->holder);
	if (server->serving)
		return 0;
	server->fds[FD_OFFERED] = fd;
	return open_forward_queue(server, fd) ?: start_serving(server);
}

int berth_server_resume(struct rendezvous_server *server, int memfd)
{
	server->fds[FD_OFFERED] = private_fd(berth_memfd_copy(memfd, server->read_only));
	if (server->fds[FD_OFFERED] < 0)
		return fail_errno("cannot copy the region's fd");
	return start_serving(server);
}

static void release_lock(const struct rendezvous_server *server, int lock)
{
	const char *socket = server->rendezvous.address.sun_path;

	if (server->inherited || (server->serving && server->rendezvous.shares_name))
		berth_folder_leave(socket, lock);
	else
		berth_folder_release(socket, lock);
}

void berth_server_close(struct rendezvous_server *server)
{
	if (server && server->generation == berth_fork_generation) {
		if (server->serving) {
			eventfd_write(server->stop, 1);
			pthread_join(server->thread, NULL);
		}
		if (server->rendezvous.in_folder && server->fds[FD_LOCK] >= 0) {
			release_lock(server, server->fds[FD_LOCK]);
			server->fds[FD_LOCK] = -1;
		}
		if (!server->inherited)
			server->fds[FD_OFFERED] = -1;
		berth_dev_leave(server->holder);
		berth_private_fd_close(server->holder);
		berth_rendezvous_close_fds(server->fds);
		berth_private_fd_close(server->stop);
	}
	free(server);
}
