// SPDX-License-Identifier: MIT
/* Steps that send messages. A message's seed gives both its length and its bytes. */
#include "soak.h"

#define LONGEST (4 * MIB)
#define MOST_SPARE 256
#define AT_ONCE 4
#define PART (BUFFER_BYTES / AT_ONCE)

size_t message_length(uint64_t seed, size_t limit)
{
	return random_size(&seed, limit);
}

static int send_in_place(struct job *job, int peer, size_t bytes, uint64_t seed)
{
	size_t spare = random_size(&own_random, MOST_SPARE);
	void *space;

	TRY(berth_send_reserve(job->comm, peer, bytes + spare, &space, NULL, timeout));
	fill_pattern(space, bytes, seed);
	TRY(berth_send_commit(job->comm, peer, bytes));
	return 0;
}

static int send_somehow(struct job *job, int peer, uint64_t seed, size_t limit)
{
	size_t bytes = message_length(seed, limit);
	struct berth_request *request;
	int way = below(&own_random, 4);
	void *space;

	if (way == 0)
		return send_in_place(job, peer, bytes, seed);
	if (way == 1) {
		TRY(berth_send_reserve(job->comm, peer, bytes, &space, NULL, timeout));
		fill_pattern(space, bytes, ~seed);
		TRY(berth_send_discard(job->comm, peer));
	}
	fill_pattern(outgoing, bytes, seed);
	if (way == 2) {
		TRY(berth_isend(job->comm, peer, outgoing, bytes, NULL, &request));
		TRY(berth_request_wait(&request, NULL, timeout));
	} else {
		TRY(berth_send(job->comm, peer, outgoing, bytes, NULL, timeout));
	}
	/* The buffer is ours again, and a transport that still reads it must show. */
	memset(outgoing, 0, bytes);
	return 0;
}

static int wait_by_fd(struct job *job, struct berth_request **request, struct berth_status *status)
{
	int fd = berth_comm_fd(job->comm), ret;

	while ((ret = berth_request_wait(request, status, 0)) == -ETIMEDOUT) {
		expect_result(berth_comm_arm(job->comm), 0);
		await_input(fd);
	}
	return ret;
}

static int receive_somehow(struct job *job, int peer, uint64_t seed, size_t limit)
{
	struct berth_status status = { .size = sizeof(status) };
	size_t bytes = message_length(seed, limit);
	const void *message = incoming;
	struct berth_request *request;
	int way = below(&own_random, 5);

	if (way == 0 && bytes) {
		int ret =
			CALL(berth_recv(job->comm, peer, incoming, bytes - 1, NULL, NULL, timeout));

		if (!ret)
			expect_result(ret, -EMSGSIZE);
		if (ret != -EMSGSIZE)
			return expect_loss(job, ret);
	}
	if (way <= 1) {
		TRY(berth_recv(job->comm, peer, incoming, bytes, &status, NULL, timeout));
	} else if (way == 2) {
		TRY(berth_recv_acquire(job->comm, peer, &message, &status, NULL, timeout));
	} else {
		TRY(berth_irecv(job->comm, peer, incoming, limit, NULL, &request));
		if (way == 3)
			TRY(berth_request_wait(&request, &status, timeout));
		else
			TRY(wait_by_fd(job, &request, &status));
	}
	expect_number("length of a message", status.bytes, bytes);
	expect_pattern("a message", message, bytes, seed);
	if (way == 2)
		MUST(berth_recv_release(job->comm, peer));
	return 0;
}

static int test_until_ended(struct berth_request **request, struct berth_status *status)
{
	int ret;

	while ((ret = berth_request_test(request, status)) == -EINPROGRESS)
		sleep_ms(1);
	return ret;
}

static int collect_in_any_order(struct job *job, struct berth_request **requests, int count,
				struct berth_status *statuses)
{
	struct berth_status status = { .size = sizeof(status) };
	size_t index;

	for (int left = count; left; left--) {
		TRY(berth_request_wait_any(requests, count, &index, &status, timeout));
		if (index >= (size_t)count || requests[index])
			die("wrong index from a wait for any of %d requests: %zu", count, index);
		if (statuses)
			statuses[index] = status;
	}
	expect_result(berth_request_wait_any(requests, count, &index, NULL, 0), -ENOENT);
	return 0;
}

int collect_somehow(struct job *job, struct berth_request **requests, int count,
		    struct berth_status *statuses)
{
	int way = below(&own_random, 4), first = below(&own_random, count);

	for (int i = 0; statuses && i < count; i++)
		statuses[i] = (struct berth_status){ .size = sizeof(*statuses) };
	/* The progress thread takes over meanwhile. */
	if (!below(&own_random, 4))
		sleep_ms(2);
	if (way == 0)
		return collect_in_any_order(job, requests, count, statuses);
	if (way == 1) {
		TRY(berth_request_wait_all(requests, count, NULL, statuses, timeout));
		return 0;
	}
	for (int turn = 0; turn < count; turn++) {
		int i = (first + turn) % count;
		struct berth_status *status = statuses ? &statuses[i] : NULL;

		if (way == 2)
			TRY(berth_request_wait(&requests[i], status, timeout));
		else
			TRY(test_until_ended(&requests[i], status));
	}
	return 0;
}

static void stretch(struct job *job, int peer, size_t bytes)
{
	int count = job->host_of[peer] == job->host_of[job->rank] ? 2 : 1;

	for (int i = 0; i < count; i++)
		send_in_place(job, peer, bytes, 0);
	MUST(berth_barrier(job->comm, NULL, timeout));
	for (int i = 0; i < count; i++)
		MUST(berth_recv(job->comm, peer, incoming, BUFFER_BYTES, NULL, NULL, timeout));
}

/*
 * Has each rank of a pair make what it then keeps: its fd, and room for its longest messages in
 * one piece, to the peer and to itself. In shared memory that room is two extents.
 */
void stretch_pair(struct job *job)
{
	if (berth_comm_fd(job->comm) < 0)
		die("%s", berth_last_error());
	stretch(job, !job->rank, LONGEST + MOST_SPARE);
	stretch(job, job->rank, MIB);
}

/* The ranks pair off, and one of each pair sends a few long messages or many short ones. */
int step_stream(struct job *job)
{
	int place = (job->rank + below(&job->random, job->ranks)) % job->ranks;
	int peer = (job->rank + (place % 2 ? job->ranks - 1 : 1)) % job->ranks;
	bool many = below(&job->random, 2);
	int count = 1 + below(&job->random, many ? 600 : 12), ret = 0;
	size_t limit = many ? SHORT_MESSAGE_BYTES : LONGEST;

	if ((place ^ 1) >= job->ranks)
		return 0;
	for (int i = 0; !ret && i < count; i++)
		ret = place % 2 ? receive_somehow(job, peer, mix(job->seed + peer, i), limit)
				: send_somehow(job, peer, mix(job->seed + job->rank, i), limit);
	return ret;
}

/* Every rank sends to another, or to itself, with all requests pending at once. */
int step_shift(struct job *job)
{
	int shift = below(&job->random, job->ranks), ret;
	int to = (job->rank + shift) % job->ranks;
	int from = (job->rank + job->ranks - shift) % job->ranks;
	struct berth_request *requests[2 * AT_ONCE];
	struct berth_status statuses[2 * AT_ONCE];

	for (int i = 0; i < AT_ONCE; i++) {
		uint64_t seed = mix(job->seed + job->rank, i);
		size_t bytes = message_length(seed, PART);

		fill_pattern(outgoing + i * PART, bytes, seed);
		TRY(berth_irecv(job->comm, from, incoming + i * PART, PART, NULL, &requests[i]));
		TRY(berth_isend(job->comm, to, outgoing + i * PART, bytes, NULL,
				&requests[AT_ONCE + i]));
	}
	ret = collect_somehow(job, requests, 2 * AT_ONCE, statuses);
	for (int i = 0; !ret && i < AT_ONCE; i++) {
		uint64_t seed = mix(job->seed + from, i);

		expect_number("length of a message", statuses[i].bytes, message_length(seed, PART));
		expect_pattern("a message", incoming + i * PART, statuses[i].bytes, seed);
	}
	return ret;
}

/* One rank receives from any. The barrier keeps the next step's messages out of it. */
int step_fan_in(struct job *job)
{
	int root = below(&job->random, job->ranks), count = 1 + below(&job->random, 8);
	int taken[WORKERS] = { 0 };

	for (int i = 0; job->rank != root && i < count; i++) {
		int ret = send_somehow(job, root, mix(job->seed + job->rank, i), PART);

		if (ret)
			return ret;
	}
	for (int i = 0; job->rank == root && i < count * (job->ranks - 1); i++) {
		struct berth_status status = { .size = sizeof(status) };
		uint64_t seed;

		TRY(berth_recv(job->comm, BERTH_ANY_PEER, incoming, PART, &status, NULL, timeout));
		seed = mix(job->seed + status.peer, taken[status.peer]++);
		expect_number("length of a message", status.bytes, message_length(seed, PART));
		expect_pattern("a message", incoming, status.bytes, seed);
	}
	TRY(berth_barrier(job->comm, NULL, timeout));
	return 0;
}

static bool has_been_flushed(uint64_t seed)
{
	for (int i = 0; i < WORKERS; i++)
		if (control->workers[i].flushed == seed)
			return true;
	return false;
}

/*
 * Each rank sends to the next and flushes. The receiver hears of that outside the library, and
 * must then find the messages without waiting, even if their sender has been killed.
 */
int step_flush(struct job *job)
{
	int to = (job->rank + 1) % job->ranks, from = (job->rank + job->ranks - 1) % job->ranks;
	int flushed_peer = below(&own_random, 2) ? to : BERTH_ANY_PEER;
	const size_t limit = 4 * KIB;
	struct berth_request *requests[AT_ONCE];

	for (int i = 0; i < AT_ONCE; i++) {
		uint64_t seed = mix(job->seed + job->rank, i);
		size_t bytes = message_length(seed, limit);

		fill_pattern(outgoing + i * limit, bytes, seed);
		TRY(berth_isend(job->comm, to, outgoing + i * limit, bytes, NULL, &requests[i]));
	}
	TRY(berth_flush(job->comm, flushed_peer, timeout));
	self->flushed = job->seed + job->rank;
	if (berth_request_wait_all(requests, AT_ONCE, NULL, NULL, 0))
		die("a flushed send has not succeeded: %s", berth_last_error());

	self->call = "waiting for a peer's flush";
	while (!has_been_flushed(job->seed + from) && !(job->mortal && control->killing))
		sleep_ms(1);
	for (int i = 0; i < AT_ONCE; i++) {
		struct berth_status status = { .size = sizeof(status) };
		uint64_t seed = mix(job->seed + from, i);

		if (!has_been_flushed(job->seed + from))
			TRY(berth_recv(job->comm, from, incoming, limit, &status, NULL, timeout));
		else if (berth_recv(job->comm, from, incoming, limit, &status, NULL, 0))
			die("a flushed message has not arrived: %s", berth_last_error());
		expect_number("length of a message", status.bytes, message_length(seed, limit));
		expect_pattern("a message", incoming, status.bytes, seed);
	}
	TRY(berth_barrier(job->comm, NULL, timeout));
	return 0;
}
