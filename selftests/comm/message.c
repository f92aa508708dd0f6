// SPDX-License-Identifier: MIT
/* The rules of messages, one at a time. */
#include "support/job.h"

#include "support/internals.h"

enum {
	FIRST,
	SECOND,
	THIRD
};

/* Far more than a pair's queue holds. */
#define LONG (9 * MIB + 7)

static const size_t sizes[] = {
	0,     1,	 48,	       49,	  255,		 4096, 8 * KIB, 8 * KIB + 1,
	14336, 16 * KIB, 16 * KIB + 1, 256 * KIB, 256 * KIB + 1, MIB,  LONG
};

static struct berth_status status = { .size = sizeof(status) };

TEST_JOB(every_size_arrives, 2)
{
	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		if (rank)
			RECV(0, sizes[i], i);
		SEND(!rank, sizes[i], i + rank);
		if (!rank)
			RECV(1, sizes[i], i + 1);
	}
}

static void use_streaming_stores(struct berth_comm *comm, bool streams)
{
	worker_lock(comm->worker);
	link_to(comm, 1)->shm.writer.sharer = (struct sharer){ .streams = streams };
	worker_unlock(comm->worker);
}

/* The kind of store sets the size of the fragments, and may change while the queue is full. */
TEST_JOB_ON_ONE_HOST(a_message_arrives_whole_if_the_size_of_its_fragments_changes, 2)
{
	struct berth_request *sends[8];
	size_t bytes = 200 * KIB + 7;

	for (int round = 0; round < 4; round++) {
		char *buffer = new_pattern(_metadata, bytes, round);

		if (rank) {
			EVENTUALLY(announced(FIRST) == round + 1);
			for (size_t i = 0; i < ARRAY_SIZE(sends); i++)
				RECV(0, bytes, round);
		} else {
			use_streaming_stores(comm, round % 2);
			for (size_t i = 0; i < ARRAY_SIZE(sends); i++)
				OK(berth_isend(comm, 1, buffer, bytes, NULL, &sends[i]));
			FAILS(ETIMEDOUT, "rank 1", berth_flush(comm, 1, 0));
			use_streaming_stores(comm, !(round % 2));
			announce(FIRST);
			OK(berth_request_wait_all(sends, ARRAY_SIZE(sends), NULL, NULL, PATIENCE));
		}
		BARRIER();
		free(buffer);
	}
}

TEST_JOB(a_rank_sends_any_size_to_itself, 1)
{
	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		SEND(0, sizes[i], i);
		RECV(0, sizes[i], i);
	}
}

static void send_in_place(TESTER, struct berth_comm *comm, int peer, size_t bytes, uint64_t seed)
{
	void *space;

	OK(berth_send_reserve(comm, peer, bytes + 100, &space, NULL, PATIENCE));
	ASSERT_EQ(0, (uintptr_t)space & 63);
	fill_pattern(space, bytes, seed);
	OK(berth_send_commit(comm, peer, bytes));
}

static void recv_in_place(TESTER, struct berth_comm *comm, int peer, size_t bytes, uint64_t seed)
{
	const void *message;

	OK(berth_recv_acquire(comm, peer, &message, &status, NULL, PATIENCE));
	CHECK(status.bytes == bytes && !((uintptr_t)message & 15) &&
	      has_pattern(message, bytes, seed));
	OK(berth_recv_release(comm, status.peer));
}

TEST_JOB(any_send_pairs_with_any_receive, 2)
{
	for (size_t i = 0; i < 4 * ARRAY_SIZE(sizes); i++) {
		if (rank)
			(i & 1 ? recv_in_place : recv_pattern)(_metadata, comm, 0, sizes[i / 4], i);
		else
			(i & 2 ? send_in_place : send_pattern)(_metadata, comm, 1, sizes[i / 4], i);
	}
}

TEST_JOB(a_small_buffer_gets_the_size_and_the_message_stays, 2)
{
	static const size_t lengths[] = { 9, 5000, 40000, LONG };
	struct berth_request *request;
	char small[8];

	for (size_t i = 0; i < ARRAY_SIZE(lengths); i++) {
		if (!rank) {
			SEND(1, lengths[i], i);
			continue;
		}
		FAILS(EMSGSIZE, "still queued",
		      berth_recv(comm, 0, small, sizeof(small), &status, NULL, PATIENCE));
		ASSERT_EQ(lengths[i], status.bytes);
		OK(berth_irecv(comm, BERTH_ANY_PEER, NULL, 0, NULL, &request));
		FAILS(EMSGSIZE, "from rank 0", berth_request_wait(&request, &status, PATIENCE));
		CHECK(!request && status.peer == 0 && status.bytes == lengths[i]);
		RECV(0, lengths[i], i);
	}
}

TEST_JOB(long_messages_cross_in_a_ring, 3)
{
	char *buffer = new_pattern(_metadata, LONG, rank);
	struct berth_request *request;

	OK(berth_isend(comm, (rank + 1) % 3, buffer, LONG, NULL, &request));
	RECV((rank + 2) % 3, LONG, (rank + 2) % 3);
	OK(berth_request_wait(&request, NULL, PATIENCE));
	free(buffer);
}

TEST_JOB(requests_advance_inside_a_collective, 2)
{
	char *buffer = new_pattern(_metadata, LONG, 0);
	struct berth_request *request = NULL;

	if (rank)
		SEND(0, LONG, 5);
	else
		OK(berth_irecv(comm, 1, buffer, LONG, NULL, &request));
	BARRIER();
	if (!rank) {
		OK(berth_request_wait(&request, NULL, PATIENCE));
		CHECK(has_pattern(buffer, LONG, 5));
	}
	free(buffer);
}

TEST_JOB(receives_match_in_the_order_they_were_started, 2)
{
	struct berth_request *requests[6];
	int values[6];

	for (int i = 0; rank && i < 6; i++)
		OK(berth_irecv(comm, i % 3 ? 0 : BERTH_ANY_PEER, &values[i], sizeof(int), NULL,
			       &requests[i]));
	BARRIER();
	for (int i = 0; !rank && i < 6; i++)
		OK(berth_send(comm, 1, &i, sizeof(i), NULL, PATIENCE));
	for (int i = 5; rank && i >= 0; i--) {
		OK(berth_request_wait(&requests[i], NULL, PATIENCE));
		ASSERT_EQ(i, values[i]);
	}
	BARRIER();
}

TEST_JOB(senders_take_turns, 4)
{
	int from;

	for (int i = 0; rank && i < 10; i++)
		OK(berth_send(comm, 0, &rank, sizeof(rank), NULL, PATIENCE));
	BARRIER();
	for (int i = 0; !rank && i < 30; i++) {
		OK(berth_recv(comm, BERTH_ANY_PEER, &from, sizeof(from), &status, NULL, 0));
		CHECK(from == status.peer && from == 1 + i % 3);
	}
	BARRIER();
}

TEST_JOB(asking_any_peer_for_the_size_first_gets_that_message, 3)
{
	if (rank)
		SEND(0, 100 * rank, 1);
	BARRIER();
	for (int i = 0; !rank && i < 2; i++) {
		FAILS(EMSGSIZE, "queued",
		      berth_recv(comm, BERTH_ANY_PEER, NULL, 0, &status, NULL, 0));
		RECV(BERTH_ANY_PEER, status.bytes, 1);
	}
	BARRIER();
}

TEST_JOB(a_stalled_sender_does_not_hold_up_or_reorder_the_others, 3)
{
	char *buffers[] = { new_pattern(_metadata, LONG, rank), new_pattern(_metadata, LONG, 0) };
	struct berth_request *requests[2];

	if (rank == 1) {
		OK(berth_isend(comm, 0, buffers[0], LONG, NULL, requests));
		freeze();
		OK(berth_request_wait(requests, NULL, PATIENCE));
	} else if (rank == 2) {
		AWAIT(SECOND);
		SEND(0, 10, 0);
		SEND(0, 11, 0);
	} else {
		await_frozen(_metadata, 1);
		for (int i = 0; i < 2; i++)
			OK(berth_irecv(comm, BERTH_ANY_PEER, buffers[i], LONG, NULL, &requests[i]));
		FAILS(ETIMEDOUT, "any", berth_request_wait(requests, NULL, 0));
		announce(SECOND);
		for (int i = 1; i >= 0; i--) {
			OK(berth_request_wait(&requests[i], &status, PATIENCE / 2));
			CHECK(status.peer == 2 && status.bytes == 10U + i);
		}
		thaw(1);
		RECV(BERTH_ANY_PEER, LONG, 1);
	}
	BARRIER();
	free(buffers[0]);
	free(buffers[1]);
}

TEST_JOB(a_full_queue_holds_the_sender_back, 2)
{
	uint64_t sent = 0;
	int ret;

	if (!rank) {
		while (!(ret = berth_send(comm, 1, &sent, sizeof(sent), NULL, 0)))
			sent++;
		FAILS(ETIMEDOUT, "rank 1 to make room", ret);
		shared->values[0] = sent;
	}
	BARRIER();
	for (uint64_t i = 0; rank && i < shared->values[0]; i++) {
		OK(berth_recv(comm, 0, &sent, sizeof(sent), NULL, NULL, 0));
		ASSERT_EQ(i, sent);
	}
	if (rank)
		FAILS(ETIMEDOUT, "a message from rank 0",
		      berth_recv(comm, 0, NULL, 0, NULL, NULL, 0));
	BARRIER();
}

TEST_JOB(a_send_that_times_out_halfway_was_never_sent, 2)
{
	char *buffer = new_pattern(_metadata, LONG, 1);

	if (!rank)
		FAILS(ETIMEDOUT, "rank 1", berth_send(comm, 1, buffer, LONG, NULL, BRIEFLY));
	BARRIER();
	if (rank)
		FAILS(ETIMEDOUT, "rank 0", berth_recv(comm, 0, buffer, LONG, NULL, NULL, BRIEFLY));
	BARRIER();
	if (rank)
		RECV(0, 100, 2);
	else
		SEND(1, 100, 2);
	free(buffer);
}

/* Rank 1 receives nothing until the end, so only the sender can have freed the space. */
TEST_JOB_ON_ONE_HOST(a_send_that_was_given_up_frees_its_space, 2)
{
	char *buffer = new_pattern(_metadata, LONG, 1);
	struct berth_request *request;

	for (int i = 0; !rank && i < 40; i++) {
		FAILS(ETIMEDOUT, "rank 1", berth_send(comm, 1, buffer, LONG, NULL, 1));
		OK(berth_isend(comm, 1, buffer, LONG, NULL, &request));
		OK(berth_request_cancel(&request));
		fill_pattern(buffer, 10000, i);
		OK(berth_send(comm, 1, buffer, 10000, NULL, 0));
	}
	BARRIER();
	for (int i = 0; rank && i < 40; i++)
		RECV(0, 10000, i);
	free(buffer);
}

TEST_JOB_ON_ONE_HOST(so_does_one_that_the_receiver_had_looked_at, 2)
{
	char *buffer = new_pattern(_metadata, LONG, 1);
	struct berth_request *request = NULL;

	if (!rank)
		OK(berth_isend(comm, 1, buffer, LONG, NULL, &request));
	BARRIER();
	if (rank)
		FAILS(EMSGSIZE, "queued", berth_recv(comm, 0, buffer, 1, NULL, NULL, 0));
	BARRIER();
	if (!rank) {
		OK(berth_request_cancel(&request));
		OK(berth_send(comm, 1, buffer, 200 * KIB, NULL, 0));
	}
	BARRIER();
	if (rank)
		RECV(0, 200 * KIB, 1);
	free(buffer);
}

/* The receiver takes at most a queue's worth between two of the sender's timeouts. */
TEST_JOB_ON_ONE_HOST(a_send_that_is_repeated_gets_through_to_a_slow_receiver, 2)
{
	char *buffer = new_pattern(_metadata, LONG, rank);

	if (rank) {
		for (int64_t until = now_ns() + PATIENCE;
		     berth_recv(comm, 0, buffer, LONG, NULL, NULL, 0); sleep_ms(50))
			CHECK(now_ns() < until);
		CHECK(has_pattern(buffer, LONG, 0));
	} else {
		EVENTUALLY(!berth_send(comm, 1, buffer, LONG, NULL, 5 * BERTH_MSEC));
	}
	free(buffer);
}

TEST_JOB(a_receive_that_times_out_halfway_loses_nothing, 2)
{
	char *buffer = new_pattern(_metadata, LONG, rank);
	struct berth_request *request;

	if (!rank) {
		OK(berth_isend(comm, 1, buffer, LONG, NULL, &request));
		freeze();
		OK(berth_request_wait(&request, NULL, PATIENCE));
	} else {
		await_frozen(_metadata, 0);
		FAILS(ETIMEDOUT, "rank 0", berth_recv(comm, 0, buffer, LONG, NULL, NULL, BRIEFLY));
		memset(buffer, 0, LONG);
		thaw(0);
		FAILS(EMSGSIZE, "still queued",
		      berth_recv(comm, 0, buffer, 1, &status, NULL, PATIENCE));
		RECV(0, LONG, 0);
	}
	free(buffer);
}

TEST_JOB(cancelling_leaves_no_trace, 1)
{
	char *buffer = new_pattern(_metadata, LONG, 1), *target = new_pattern(_metadata, LONG, 0);
	struct berth_request *sending, *receiving;

	OK(berth_irecv(comm, 0, target, LONG, NULL, &receiving));
	OK(berth_request_cancel(&receiving));
	OK(berth_isend(comm, 0, buffer, LONG, NULL, &sending));
	OK(berth_request_cancel(&sending));
	FAILS(EINVAL, "NULL", berth_request_cancel(&sending));

	OK(berth_isend(comm, 0, buffer, 10, NULL, &sending));
	FAILS(EALREADY, "collect", berth_request_cancel(&sending));
	RECV(0, 10, 1);
	FAILS(ETIMEDOUT, "any rank", berth_recv(comm, BERTH_ANY_PEER, target, LONG, NULL, NULL, 0));
	/* Closing frees this one and the last. */
	OK(berth_irecv(comm, 0, NULL, 0, NULL, &receiving));
	free(target);
	free(buffer);
}

TEST_JOB(polling_alone_moves_a_long_message, 2)
{
	char *buffer = new_pattern(_metadata, LONG, rank);

	for (int i = 0; i < 4; i++) {
		if (rank) {
			EVENTUALLY(!berth_recv(comm, 0, buffer, LONG, NULL, NULL, 0));
			CHECK(has_pattern(buffer, LONG, 0));
		} else {
			EVENTUALLY(!berth_send(comm, 1, buffer, LONG, NULL, 0));
		}
	}
	free(buffer);
}

TEST_JOB(misuse_is_an_error, 1)
{
	struct berth_op_opts opts = { .size = sizeof(opts), .flags = 1U << 9 };
	const void *message;
	void *space;

	FAILS(EINVAL, "no rank 1", berth_send(comm, 1, "", 0, NULL, 0));
	FAILS(EINVAL, "no rank -1", berth_send(comm, BERTH_ANY_PEER, "", 0, NULL, 0));
	FAILS(EINVAL, "no rank -2", berth_recv(comm, -2, NULL, 0, NULL, NULL, 0));
	FAILS(EINVAL, "NULL", berth_send(comm, 0, NULL, 1, NULL, 0));
	FAILS(EINVAL, "NULL", berth_send(NULL, 0, "", 1, NULL, 0));
	FAILS(EINVAL, "0x200", berth_send(comm, 0, "", 0, &opts, 0));
	FAILS(EINVAL, "berth_status",
	      berth_recv(comm, 0, NULL, 0, &(struct berth_status){ 0 }, NULL, 0));
	FAILS(EMSGSIZE, "cannot have", berth_send_reserve(comm, 0, SIZE_MAX, &space, NULL, 0));
	FAILS(EINVAL, "no space is reserved", berth_send_commit(comm, 0, 0));
	FAILS(EINVAL, "is acquired", berth_recv_release(comm, 0));

	OK(berth_send_reserve(comm, 0, 10, &space, NULL, 0));
	FAILS(EBUSY, "reserved", berth_send(comm, 0, "", 0, NULL, 0));
	FAILS(EMSGSIZE, "11 bytes where 10", berth_send_commit(comm, 0, 11));
	OK(berth_send_discard(comm, 0));
	SEND(0, 3, 1);
	SEND(0, 4, 2);
	OK(berth_recv_acquire(comm, 0, &message, NULL, NULL, 0));
	FAILS(EBUSY, "release", berth_recv(comm, 0, NULL, 0, NULL, NULL, 0));
	FAILS(ETIMEDOUT, "any rank", berth_recv(comm, BERTH_ANY_PEER, NULL, 0, NULL, NULL, 0));
	OK(berth_recv_release(comm, 0));
	RECV(0, 4, 2);
}

TEST_JOB(a_signal_or_a_stop_ends_a_wait, 1)
{
	interrupt_every(10);
	FAILS(EINTR, "interrupted", berth_recv(comm, 0, NULL, 0, NULL, NULL, BERTH_FOREVER));
	interrupt_every(0);
	berth_comm_stop(comm);
	FAILS(ECANCELED, "stopped", berth_recv(comm, 0, NULL, 0, NULL, NULL, BERTH_FOREVER));
}

TEST_HARNESS_MAIN
