// SPDX-License-Identifier: MIT
/*
 * The rendezvous at an address: handshakes, notices and peer addresses, and for a running job the
 * newcomers' descriptions and invitations. Each peer writes all that it has to send in advance.
 */
#include <poll.h>
#include <semaphore.h>
#include <sodium.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "lib/comm/bootstrap/recovery/waiting_list.h"

#include "wire.h"

#define MOST_PEERS 4
#define MOST_NOTICES 4

static struct peer {
	struct sock sock; /* until the rank takes it */
	int fd;
	bool has_key;
} peers[MOST_PEERS];

static int peer_count, peers_taken;
/* The greetings of rank 0, and of a rank that listens for newcomers. */
static struct greeting greeting, listeners_greeting;
/* While a listener's thread runs, it posts this whenever it has read all that there is. */
static sem_t *listener_is_idle;
static struct key key;

typeof(berth_sock_listen) __wrap_berth_sock_listen;
typeof(berth_sock_accept) __wrap_berth_sock_accept;
typeof(berth_sock_connect) __wrap_berth_sock_connect;
typeof(berth_rendezvous_pause) __wrap_berth_rendezvous_pause;
typeof(poll) __wrap_poll, __real_poll;

static bool take_peer(struct sock *sock)
{
	*sock = NO_SOCK;
	if (peers_taken < peer_count)
		*sock = peers[peers_taken++].sock;
	return sock->fd >= 0;
}

int __wrap_berth_sock_listen(struct sock *sock, uint16_t *port, const struct address *only)
{
	*sock = berth_sock_of(private_fd(eventfd(1, EFD_NONBLOCK)));
	return 0;
}

int __wrap_berth_sock_accept(const struct sock *listener, struct sock *sock)
{
	eventfd_read(listener->fd, &(eventfd_t){ 0 });
	return take_peer(sock) ? 0 : -EAGAIN;
}

int __wrap_berth_sock_connect(struct sock *sock, const struct address *address)
{
	return take_peer(sock) ? 0 : -ECONNREFUSED;
}

/* When no peer is left, the wait ends as if by a signal. */
int __wrap_berth_rendezvous_pause(int64_t deadline, int64_t *pause_ns)
{
	return peers_taken < peer_count ? 0 : -EINTR;
}

int __wrap_poll(struct pollfd *fds, nfds_t count, int timeout_ms)
{
	int ready = __real_poll(fds, count, 0);

	if (!ready && listener_is_idle) {
		sem_post(listener_is_idle);
		return __real_poll(fds, count, -1);
	}
	errno = EINTR;
	return ready ?: -1;
}

static struct peer *add_peer(void)
{
	struct peer *peer = &peers[peer_count++];

	peer->fd = new_sock(&peer->sock);
	return peer;
}

static void send_bytes(const struct peer *peer, const void *data, size_t bytes)
{
	CHECK(write(peer->fd, data, bytes) == (ssize_t)bytes);
}

static void prove(struct input *input, struct peer *peer, const struct greeting *called,
		  const struct greeting *caller, uint64_t answer, unsigned char *proof)
{
	struct {
		struct greeting called, caller;
		uint64_t answer;
	} text = { *called, *caller, answer };
	unsigned char right[KEY_BYTES];

	crypto_auth_hmacsha256(right, (const unsigned char *)&text, sizeof(text), key.bytes);
	memcpy(proof, right, KEY_BYTES);
	damage(input, proof, KEY_BYTES);
	peer->has_key = !memcmp(proof, right, KEY_BYTES);
}

/*
 * Sends notices, with @peer_addresses addresses after each that announces them, and then raw bytes.
 */
static void send_notices(struct input *input, const struct peer *peer, int peer_addresses)
{
	struct input tail;

	for (int count = take(input, 1) % (MOST_NOTICES + 1); count; count--) {
		struct notice notice = { .kind = take(input, 1), .ranks = RANKS };

		damage(input, &notice, sizeof(notice));
		send_bytes(peer, &notice, sizeof(notice));
		for (int i = 0; notice.kind == NOTICE_PEER_ADDRESSES && i < peer_addresses; i++) {
			struct peer_address peer_address = { .address_count = 1 };

			damage(input, &peer_address, sizeof(peer_address));
			send_bytes(peer, &peer_address, sizeof(peer_address));
		}
	}
	tail = take_bytes(input, take(input, 1));
	send_bytes(peer, tail.at, tail.left);
	shutdown(peer->fd, SHUT_WR);
}

static void check_peer_table(const struct job *job)
{
	const struct hosts *hosts = &job->hosts;

	CHECK(hosts->count >= 1 && hosts->count <= RANKS && hosts->first[hosts->count] == RANKS);
	for (int rank = 0; job->net && rank < RANKS; rank++)
		CHECK(job->net->peer_addresses[rank].address_count >= 1 &&
		      job->net->peer_addresses[rank].address_count <= MAX_ADDRESSES);
}

static const struct berth_comm_opts job_opts = {
	.size = sizeof(job_opts), .job = "fuzz", .key = JOB_KEY, .address = "127.0.0.1:1"
};

static int join_as(int rank)
{
	struct berth_comm_opts opts = job_opts;
	struct identity identity = { .shm_disabled = true };
	struct worker *worker = new_worker(rank);
	struct join_deadline deadline = { .timeout_at = INT64_MAX };
	struct peer_table *peer_table;
	int ret = TRY(
		berth_peer_table_exchange(&worker->job, &opts, &identity, &deadline, &peer_table));

	if (!ret) {
		check_peer_table(&worker->job);
		TRY(berth_peer_table_confirm(peer_table, 0, -1));
	}
	berth_peer_table_close(peer_table);
	berth_worker_destroy(worker, false);
	return ret;
}

/*
 * Closes the peers, and returns how many had the key. No other may have been sent over @most bytes.
 */
static int close_peers(size_t most)
{
	int with_key = 0;

	for (int i = 0; i < peer_count; i++) {
		char heard[1024];

		CHECK(peers[i].has_key || read(peers[i].fd, heard, sizeof(heard)) <= (ssize_t)most);
		with_key += peers[i].has_key;
		if (i >= peers_taken)
			berth_sock_close(&peers[i].sock);
		close(peers[i].fd);
	}
	peer_count = peers_taken = 0;
	return with_key;
}

/* Lists the peers as newcomers, and invites them. Returns how many there were. */
static int listen_for_newcomers(void)
{
	static struct control_block control_block;
	struct identity identity = { .job_address = job_opts.address };
	struct origin *origin = berth_origin_create(&job_opts, &identity);
	struct job job = { .control_blocks = &control_block };
	struct newcomer newcomers[BERTH_NEWCOMERS_MAX];
	struct waiting_list *list;
	sem_t idle;
	int count;

	CHECK(origin && !sem_init(&idle, 0, 0));
	listener_is_idle = &idle;
	OK(berth_waiting_tcp_open(&job, origin, NULL, &list));
	OK(TEMP_FAILURE_RETRY(sem_wait(&idle)));
	count = list->ops->read(list, newcomers);
	for (int i = 0; i < count; i++) {
		CHECK(is_valid_newcomer(&newcomers[i]));
		list->ops->answer(list, newcomers[i].ticket, &(struct invitation){ .ranks = 1 });
		list->ops->remove(list, newcomers[i].ticket);
	}
	list->ops->close(list, false);
	listener_is_idle = NULL;
	berth_origin_destroy(origin, false);
	return count;
}

void learn_greeting(void)
{
	OK(berth_key_read(&key, JOB_KEY, false));
	shutdown(add_peer()->fd, SHUT_WR);
	CHECK(join_as(0) == -EINTR);
	CHECK(read(peers->fd, &greeting, sizeof(greeting)) == sizeof(greeting));
	close_peers(0);
	add_peer();
	CHECK(!listen_for_newcomers());
	CHECK(read(peers->fd, &listeners_greeting, sizeof(greeting)) == sizeof(greeting));
	close_peers(0);
}

void try_as_server(struct input input)
{
	int ret;

	while (input.left && peer_count < MOST_PEERS) {
		struct peer *peer = add_peer();
		struct hello hello = { .greeting = greeting };

		hello.greeting.rank = peer_count;
		damage(&input, &hello.greeting, sizeof(hello.greeting));
		prove(&input, peer, &greeting, &hello.greeting, 0, hello.proof);
		send_bytes(peer, &hello, sizeof(hello));
		send_notices(&input, peer, 1);
	}
	ret = join_as(0);
	CHECK(close_peers(sizeof(struct greeting) + sizeof(struct verdict)) >= RANKS - 1 || ret);
}

void try_as_client(struct input input)
{
	struct greeting own = greeting;
	int ret;

	own.rank = 1;
	while (input.left && peer_count < MOST_PEERS) {
		struct peer *peer = add_peer();
		struct verdict verdict = { .answer = take_number(&input) };
		struct greeting theirs = greeting;

		damage(&input, &theirs, sizeof(theirs));
		prove(&input, peer, &theirs, &own, verdict.answer, verdict.proof);
		send_bytes(peer, &theirs, sizeof(theirs));
		send_bytes(peer, &verdict, sizeof(verdict));
		send_notices(&input, peer, RANKS);
	}
	ret = join_as(1);
	CHECK(close_peers(sizeof(struct hello)) || ret);
}

void try_as_listener(struct input input)
{
	int count;

	while (input.left && peer_count < MOST_PEERS) {
		struct peer *peer = add_peer();
		struct hello hello = { .greeting = listeners_greeting };
		struct newcomer newcomer = { .ticket = peer_count };
		size_t bytes;

		damage(&input, &hello.greeting, sizeof(hello.greeting));
		prove(&input, peer, &listeners_greeting, &hello.greeting, 0, hello.proof);
		send_bytes(peer, &hello, sizeof(hello));
		damage(&input, &newcomer, sizeof(newcomer));
		bytes = take(&input, 1);
		/* A description may be cut short, or be followed by a part of another. */
		send_bytes(peer, &newcomer,
			   bytes % 2 ? bytes % sizeof(newcomer) : sizeof(newcomer));
		send_bytes(peer, &newcomer, bytes % 2 ? 0 : bytes % sizeof(newcomer));
	}
	count = listen_for_newcomers();
	CHECK(close_peers(sizeof(struct greeting) + sizeof(struct verdict)) >= count);
}

/* The listener hangs up after its invitations, which ends the join that follows. */
void try_as_newcomer(struct input input)
{
	struct peer *peer = add_peer();
	struct verdict verdict = { .answer = take_number(&input) };
	struct greeting theirs = listeners_greeting;
	struct berth_comm *comm;

	damage(&input, &theirs, sizeof(theirs));
	prove(&input, peer, &theirs, &listeners_greeting, verdict.answer, verdict.proof);
	send_bytes(peer, &theirs, sizeof(theirs));
	send_bytes(peer, &verdict, sizeof(verdict));
	for (int i = 0; input.left && i < MOST_NOTICES; i++) {
		struct invitation invitation = { .server = { .port = 1, .address_count = 1 } };

		invitation.ranks = (int32_t)take_number(&input);
		invitation.rank = (int32_t)(take_number(&input) - 1);
		damage(&input, &invitation, sizeof(invitation));
		send_bytes(peer, &invitation, sizeof(invitation));
	}
	shutdown(peer->fd, SHUT_WR);
	CHECK(TRY(berth_comm_join_running(&job_opts, 0, &comm)));
	close_peers(sizeof(struct hello));
}
