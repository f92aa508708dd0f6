// SPDX-License-Identifier: MIT
#include <fcntl.h>
#include <unistd.h>

#include "lib/comm/bootstrap/recovery/origin.h"
#include "lib/comm/coll/round.h"
#include "lib/comm/internal.h"
#include "lib/comm/transport/net/engine.h"

#include "rank.h"

#define MOST_BYTES (600 * KIB)

struct worker *new_worker(int rank)
{
	struct worker *worker = berth_worker_create(rank, RANKS);

	CHECK(worker);
	OK(berth_endpoint_init(&worker->job.endpoint, false, &(int64_t){ 0 }));
	return worker;
}

/* Does what a join does, without the waiting and the threads. */
void rank_start(struct rank *rank, int number, const uint64_t *hosts, const struct rank *first)
{
	struct worker *worker = new_worker(number);
	struct job *job = &worker->job;

	worker->origin =
		berth_origin_create(&(struct berth_comm_opts){ 0 }, &(struct identity){ 0 });
	CHECK(worker->origin);
	berth_hosts_arrange(&job->hosts, number, RANKS, hosts);
	if (first)
		job->endpoint.arena.access.memfd =
			private_fd(fcntl(endpoint_of(first->comm)->arena.access.memfd, F_DUPFD, 0));
	OK(berth_join_map(job, !first));
	if (hosts)
		OK(berth_net_create(job, NULL, BERTH_SEC));
	job->endpoint.service.rank_slot = &job->rank_slots[number];
	job->endpoint.service.rank_slot->life = 1;
	*rank = (struct rank){ 0 };
	OK(berth_join_finish(worker, &rank->comm));
}

void rank_close(struct rank *rank)
{
	berth_comm_close(rank->group);
	if (rank->comm)
		endpoint_of(rank->comm)->service.rank_slot->life = FUTEX_OWNER_DIED;
	berth_comm_close(rank->comm);
	free(rank->request_buffer);
	free(rank->send);
	free(rank->recv);
	*rank = (struct rank){ 0 };
}

void rank_damage_rounds(const struct berth_comm *comm, struct input *input, size_t bytes)
{
	for (int half = 0; half < 2; half++) {
		damage(input, &comm->collective->blocks[comm->collective->place].headers[half],
		       CACHE_LINE);
		damage(input, stage_in_round(comm, comm->collective->place, half), bytes);
	}
}

/* The buffer has exactly this length, so that an overrun of one byte is noticed. */
static char *new_buffer(size_t bytes)
{
	char *buffer = calloc(1, bytes ?: 1);

	CHECK(buffer);
	return buffer;
}

/* Messages go on the group if there is one and the input says so, and with one of four tags. */
static struct berth_comm *comm_for(const struct rank *rank, struct choice choice)
{
	return choice.variant & VARIANT_ON_GROUP && rank->group ? rank->group : rank->comm;
}

static struct berth_op_opts tag_for(struct choice choice, bool receiving)
{
	int tag = choice.variant >> VARIANT_TAG_SHIFT & 3;

	return (struct berth_op_opts){ .size = sizeof(struct berth_op_opts),
				       .tag = receiving && tag == 3 ? BERTH_ANY_TAG : tag };
}

static void call_send(struct rank *rank, struct choice choice)
{
	struct berth_op_opts opts = tag_for(choice, false);
	char *buffer = new_buffer(choice.bytes);
	void *space;

	if (choice.variant % 2) {
		TRY(berth_send(comm_for(rank, choice), choice.peer, buffer, choice.bytes, &opts,
			       0));
	} else if (!TRY(berth_send_reserve(comm_for(rank, choice), choice.peer, choice.bytes,
					   &space, &opts, 0))) {
		touch(space, choice.bytes);
		TRY(berth_send_commit(comm_for(rank, choice), choice.peer, choice.bytes));
	}
	free(buffer);
}

static int sender_of(struct choice choice)
{
	return choice.variant & 2 ? BERTH_ANY_PEER : choice.peer;
}

/* A message must have come from the right peer with the right tag, whatever its envelope held. */
static void check_status(const struct berth_status *status, struct choice choice)
{
	int tag = tag_for(choice, true).tag;

	CHECK(status->peer >= 0 && status->peer < RANKS && status->tag >= 0);
	CHECK(sender_of(choice) == BERTH_ANY_PEER || status->peer == choice.peer);
	CHECK(tag == BERTH_ANY_TAG || status->tag == tag);
}

static void call_recv(struct rank *rank, struct choice choice)
{
	struct berth_op_opts opts = tag_for(choice, true);
	struct berth_comm *comm = comm_for(rank, choice);
	struct berth_status status = { .size = sizeof(status) };
	char *buffer = new_buffer(choice.bytes);
	const void *message;

	if (choice.variant & 4) {
		if (!TRY(berth_probe(comm, sender_of(choice), &status, &opts, 0)))
			check_status(&status, choice);
	} else if (choice.variant % 2) {
		if (!TRY(berth_recv(comm, sender_of(choice), buffer, choice.bytes, &status, &opts,
				    0))) {
			check_status(&status, choice);
			CHECK(status.bytes <= choice.bytes);
		}
	} else if (!TRY(berth_recv_acquire(comm, sender_of(choice), &message, &status, &opts, 0))) {
		check_status(&status, choice);
		touch(message, status.bytes);
		OK(berth_recv_release(comm, status.peer));
	}
	free(buffer);
}

static void call_request(struct rank *rank, struct choice choice)
{
	struct berth_op_opts opts = tag_for(choice, choice.variant % 2);

	if (rank->request) {
		TRY(choice.variant % 2 ? berth_request_wait(&rank->request, NULL, 0)
				       : berth_request_cancel(&rank->request));
		return;
	}
	rank->request_is_on_group = comm_for(rank, choice) != rank->comm;
	free(rank->request_buffer);
	rank->request_buffer = new_buffer(choice.bytes);
	if (choice.variant & 4) {
		TRY(berth_iallreduce(comm_for(rank, choice), rank->request_buffer,
				     rank->request_buffer, choice.bytes, BERTH_U8, BERTH_SUM, NULL,
				     &rank->request));
		return;
	}
	TRY(choice.variant % 2
		    ? berth_irecv(comm_for(rank, choice), sender_of(choice), rank->request_buffer,
				  choice.bytes, &opts, &rank->request)
		    : berth_isend(comm_for(rank, choice), choice.peer, rank->request_buffer,
				  choice.bytes, &opts, &rank->request));
}

static void call_window(struct rank *rank, struct choice choice)
{
	char *buffer = new_buffer(choice.bytes);
	uint32_t index = choice.variant / 4 % WINDOW_SIGNALS;

	if (rank->window && choice.variant % 2)
		TRY(berth_window_put_signal(rank->window, choice.peer, choice.variant, buffer,
					    choice.bytes, index, BERTH_SIGNAL_ADD, 1, NULL, 0));
	else if (rank->window)
		TRY(berth_window_wait(rank->window, sender_of(choice), index, choice.bytes, NULL,
				      NULL, 0));
	free(buffer);
}

int rank_make_window(struct rank *rank, size_t bytes)
{
	struct berth_window_opts opts = { .size = sizeof(opts), .signals = WINDOW_SIGNALS };
	int ret = TRY(berth_window_create(rank->comm, bytes, &opts, 0, &rank->window));
	void *data;

	for (int peer = 0; !ret && peer < RANKS; peer++) {
		size_t got;

		OK(berth_window_part(rank->window, peer, &data, &got));
		CHECK(peer != rank->comm->rank || (data && got == bytes));
		touch(data, data ? got : 0);
		rank->window_bytes = bytes;
	}
	return ret;
}

static int run_collective(struct rank *rank, char *send, char *recv)
{
	struct choice choice = rank->collective;
	const size_t bytes = choice.bytes, parts[RANKS] = { bytes, bytes, bytes };
	struct berth_comm *comm = comm_for(rank, choice);

	if (choice.variant & 16 && choice.variant % 8 == 2)
		return berth_scatter(comm, send, recv, bytes, choice.peer, NULL, 0);
	if (choice.variant & 16 && choice.variant % 8 == 4)
		return berth_allgatherv(comm, send, recv, (size_t[RANKS]){ bytes / 2, 0, bytes },
					NULL, NULL, 0);
	if (choice.variant & 16 && choice.variant % 8 == 5)
		return berth_reduce(comm, send, recv, RANKS * bytes, BERTH_U8, BERTH_XOR,
				    choice.peer, NULL, 0);
	switch (choice.variant % 8) {
	case 0:
		return rank->window || comm != rank->comm ? berth_barrier(comm, NULL, 0)
							  : rank_make_window(rank, bytes);
	case 1:
		return berth_barrier(comm, NULL, 0);
	case 2:
		return berth_broadcast(comm, recv, RANKS * bytes, choice.peer, NULL, 0);
	case 3:
		return berth_gather(comm, send, recv, bytes, choice.peer, NULL, 0);
	case 4:
		return berth_allgather(comm, send, recv, bytes, NULL, 0);
	case 5:
		return berth_allreduce(comm, send, recv, RANKS * bytes / 4, BERTH_F32, BERTH_SUM,
				       NULL, 0);
	case 6:
		return berth_reduce_scatter(comm, send, recv, bytes / 4, BERTH_I32, BERTH_MAX, NULL,
					    0);
	default:
		return berth_alltoall(comm, send, parts, recv, parts, NULL, 0);
	}
}

static bool is_suspended(const struct berth_comm *comm)
{
	return comm && comm->collective->blocking.is_suspended;
}

/* Repeats the collective that has timed out, if there is one. */
static void call_collective(struct rank *rank, struct choice choice)
{
	size_t span;
	void *own;

	if (!is_suspended(rank->comm) && !is_suspended(rank->group)) {
		if (!rank->group)
			choice.variant &= ~VARIANT_ON_GROUP;
		rank->collective = choice;
		free(rank->send);
		free(rank->recv);
		rank->send = new_buffer(RANKS * choice.bytes);
		rank->recv = new_buffer(RANKS * choice.bytes);
	}
	span = align_up(RANKS * rank->collective.bytes, CACHE_LINE);
	if ((rank->collective.variant & (8 | VARIANT_ON_GROUP)) == 8 && rank->window &&
	    2 * span <= rank->window_bytes) {
		OK(berth_window_part(rank->window, rank->comm->rank, &own, NULL));
		TRY(run_collective(rank, own, (char *)own + span));
	} else {
		TRY(run_collective(rank, rank->send, rank->recv));
	}
}

static void call_others(struct rank *rank, struct choice choice)
{
	struct berth_peer_info info = { .size = sizeof(info) };

	berth_comm_watch(rank->comm);
	OK(berth_comm_peer(rank->comm, choice.peer, &info));
	CHECK(info.state <= BERTH_PEER_UNREACHABLE && *info.reason);
	if (choice.variant % 2 && !is_suspended(rank->comm)) {
		berth_window_close(rank->window);
		rank->window = NULL;
	}
}

static void call_flush(struct rank *rank, struct choice choice)
{
	TRY(berth_flush(comm_for(rank, choice), sender_of(choice), 0));
}

const int *group_members(bool first)
{
	static const int orders[2][RANKS] = { { 1, 0, 2 }, { 0, 2, 1 } };

	return orders[first];
}

/* Closes the group, or else takes one more step in making it. */
static void call_group(struct rank *rank, struct choice choice)
{
	if (!rank->group) {
		TRY(berth_comm_create_group(rank->comm, group_members(choice.variant % 2), RANKS, 0,
					    &rank->group));
	} else if (choice.variant & 4) {
		berth_comm_close(rank->group);
		rank->group = NULL;
		rank->request = rank->request_is_on_group ? NULL : rank->request;
	}
}

static void (*const calls[])(struct rank *, struct choice) = {
	call_send,	 call_recv,   call_request, call_window,
	call_collective, call_others, call_flush,   call_group,
};

struct choice take_choice(struct input *input)
{
	struct choice choice = { .call = take(input, 1) % ARRAY_SIZE(calls) };

	choice.peer = take(input, 1) % RANKS;
	choice.variant = take(input, 1);
	choice.bytes = take_number(input) % MOST_BYTES;
	return choice;
}

void rank_call(struct rank *rank, struct choice choice)
{
	if (rank->comm)
		calls[choice.call](rank, choice);
}
