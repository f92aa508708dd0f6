// SPDX-License-Identifier: MIT
/* Tags, probes, and waiting for several requests. */
#include "support/job.h"

#define LONG (9 * MIB + 17)

static struct berth_status status = { .size = sizeof(status) };

static void send_number(TESTER, struct berth_comm *comm, int peer, int tag, int number)
{
	OK(berth_send(comm, peer, &number, sizeof(number), WITH_TAG(tag), PATIENCE));
}

static int recv_number(TESTER, struct berth_comm *comm, int peer, int tag)
{
	int number = -1;

	OK(berth_recv(comm, peer, &number, sizeof(number), &status, WITH_TAG(tag), PATIENCE));
	return number;
}

#define SEND_NUMBER(peer, tag, number) send_number(_metadata, comm, peer, tag, number)
#define RECV_NUMBER(peer, tag) recv_number(_metadata, comm, peer, tag)

TEST_JOB(a_receive_takes_the_oldest_message_with_its_tag, 2)
{
	static const int tags[] = { 7, 0, INT32_MAX, 7, 0, 3 };

	for (int i = 0; !rank && i < (int)ARRAY_SIZE(tags); i++)
		SEND_NUMBER(1, tags[i], i);
	if (!rank)
		return;
	CHECK(RECV_NUMBER(0, 3) == 5 && status.tag == 3);
	CHECK(RECV_NUMBER(0, 0) == 1 && status.tag == 0);
	CHECK(RECV_NUMBER(BERTH_ANY_PEER, INT32_MAX) == 2 && status.peer == 0);
	CHECK(RECV_NUMBER(0, BERTH_ANY_TAG) == 0 && status.tag == 7);
	CHECK(RECV_NUMBER(BERTH_ANY_PEER, BERTH_ANY_TAG) == 3 && status.tag == 7);
	/* The sender has closed by now, or will. */
	FAILS(EPIPE, "rank 0", berth_recv(comm, 0, NULL, 0, NULL, WITH_TAG(7), PATIENCE));
	CHECK(RECV_NUMBER(0, 0) == 4);
}

TEST_JOB(a_message_goes_to_the_oldest_receive_that_matches, 2)
{
	static const int peers[] = { 0, BERTH_ANY_PEER, 0, BERTH_ANY_PEER, 0 };
	static const int tags[] = { 9, BERTH_ANY_TAG, BERTH_ANY_TAG, 5, 5 };
	struct berth_status statuses[5] = { { .size = sizeof(status) } };
	struct berth_request *requests[5];
	int numbers[5];

	for (int i = 0; rank && i < 5; i++)
		OK(berth_irecv(comm, peers[i], &numbers[i], sizeof(int), WITH_TAG(tags[i]),
			       &requests[i]));
	BARRIER();
	for (int i = 0; !rank && i < 5; i++)
		SEND_NUMBER(1, i < 4 ? 5 : 9, i);
	if (!rank)
		return;
	OK(berth_request_wait_all(requests, 5, NULL, statuses, PATIENCE));
	for (int i = 0; i < 5; i++)
		CHECK(numbers[i] == (i + 4) % 5 && statuses[i].tag == (i ? 5 : 9) && !requests[i]);
}

TEST_JOB(long_messages_can_be_received_in_any_order_and_any_way, 2)
{
	char *buffer = new_pattern(_metadata, LONG, 0);
	const void *message;
	void *space;

	if (!rank) {
		for (int tag = 1; tag <= 3; tag++) {
			fill_pattern(buffer, LONG, tag);
			OK(berth_send(comm, 1, buffer, LONG, WITH_TAG(tag), PATIENCE));
		}
		OK(berth_send_reserve(comm, 1, 5000, &space, WITH_TAG(4), PATIENCE));
		fill_pattern(space, 5000, 4);
		OK(berth_send_commit(comm, 1, 5000));
	} else {
		OK(berth_recv(comm, 0, buffer, LONG, &status, WITH_TAG(4), PATIENCE));
		CHECK(status.bytes == 5000 && has_pattern(buffer, 5000, 4));
		FAILS(EMSGSIZE, "still queued",
		      berth_recv(comm, 0, buffer, 1, &status, WITH_TAG(3), 0));
		OK(berth_recv_acquire(comm, 0, &message, &status, WITH_TAG(3), 0));
		CHECK(status.bytes == LONG && has_pattern(message, LONG, 3));
		OK(berth_recv_release(comm, 0));
		for (int tag = 2; tag; tag--) {
			OK(berth_recv(comm, 0, buffer, LONG, NULL, WITH_TAG(tag), 0));
			CHECK(has_pattern(buffer, LONG, tag));
		}
	}
	BARRIER();
	free(buffer);
}

TEST_JOB(many_tags_are_each_matched, 2)
{
	enum {
		COUNT = 10000
	};
	static struct berth_request *requests[COUNT];
	static int numbers[COUNT];

	for (int i = 0; rank && i < COUNT; i += 2)
		OK(berth_irecv(comm, 0, &numbers[i], sizeof(int), WITH_TAG(i), &requests[i]));
	for (int i = COUNT; !rank && i--;)
		SEND_NUMBER(1, i, i);
	if (!rank)
		return;
	OK(berth_request_wait_all(requests, COUNT, NULL, NULL, PATIENCE));
	for (int i = 0; i < COUNT; i++)
		CHECK((i % 2 ? RECV_NUMBER(0, i) : numbers[i]) == i);
}

TEST_JOB(a_probe_describes_a_message_and_leaves_it, 3)
{
	char *buffer = new_pattern(_metadata, LONG, 1);

	FAILS(ETIMEDOUT, "any rank with tag 2",
	      berth_probe(comm, BERTH_ANY_PEER, &status, WITH_TAG(2), 0));
	BARRIER();
	if (rank == 1) {
		SEND_NUMBER(0, 1, 11);
		OK(berth_send(comm, 0, buffer, LONG, WITH_TAG(2), PATIENCE));
	} else if (!rank) {
		for (int i = 0; i < 2; i++) {
			OK(berth_probe(comm, BERTH_ANY_PEER, &status, WITH_TAG(2), PATIENCE));
			CHECK(status.peer == 1 && status.tag == 2 && status.bytes == LONG);
		}
		OK(berth_probe(comm, 1, &status, WITH_TAG(BERTH_ANY_TAG), 0));
		CHECK(status.tag == 1 && status.bytes == sizeof(int));
		memset(buffer, 0, LONG);
		OK(berth_recv(comm, 1, buffer, LONG, NULL, WITH_TAG(2), PATIENCE));
		CHECK(has_pattern(buffer, LONG, 1) && RECV_NUMBER(1, 1) == 11);
	}
	BARRIER();
	free(buffer);
}

TEST_JOB(messages_with_other_tags_do_not_put_a_timeout_off, 2)
{
	if (rank) {
		FAILS(ETIMEDOUT, "tag 1", berth_recv(comm, 0, NULL, 0, NULL, WITH_TAG(1), BRIEFLY));
		announce(0);
		OK(berth_recv(comm, 0, NULL, 0, NULL, WITH_TAG(1), PATIENCE));
		return;
	}
	for (int64_t until = now_ns() + PATIENCE / 4; !announced(0); SEND_NUMBER(1, 2, 0))
		CHECK(now_ns() < until);
	OK(berth_send(comm, 1, NULL, 0, WITH_TAG(1), PATIENCE));
}

enum {
	CONTROL_TAG = 1,
	DATA_TAG,
};

/* Sends messages of a mebibyte, and then the control message. */
static void send_data(TESTER, struct berth_comm *comm, int count, char *buffer)
{
	for (int i = 0; i < count; i++) {
		memcpy(buffer, &i, sizeof(i));
		OK(berth_send(comm, 1, buffer, MIB, WITH_TAG(DATA_TAG), PATIENCE));
		announce(0);
	}
	SEND_NUMBER(1, CONTROL_TAG, count);
}

static void recv_data(TESTER, struct berth_comm *comm, int number, char *buffer)
{
	OK(berth_recv(comm, 0, buffer, MIB, NULL, WITH_TAG(DATA_TAG), PATIENCE));
	CHECK(!memcmp(buffer, &number, sizeof(number)));
}

/* Leaves 23 messages in private memory, of 24, which throttles their sender. */
static void fall_behind(RANK, char *buffer)
{
	if (!rank) {
		send_data(_metadata, comm, 24, buffer);
		AWAIT(1);
		return;
	}
	ASSERT_EQ(24, RECV_NUMBER(0, CONTROL_TAG));
	recv_data(_metadata, comm, 0, buffer);
	announce(1);
}

TEST_JOB(a_pending_receive_does_not_let_a_sender_outrun_a_slow_receiver, 2)
{
	char *buffer = new_pattern(_metadata, MIB, 0);
	int64_t taken_at = now_ns();
	struct berth_request *control;
	bool has_paused = false;
	int number;

	fall_behind(_metadata, comm, rank, ranks, buffer);
	if (!rank) {
		send_data(_metadata, comm, 32, buffer);
	} else {
		OK(berth_irecv(comm, 0, &number, sizeof(number), WITH_TAG(CONTROL_TAG), &control));
		for (int i = 1; i < 6; i++) {
			int64_t before;
			int sent;

			sleep_ms(50);
			before = now_ns();
			recv_data(_metadata, comm, i, buffer);
			sent = announced(0) - 24;
			/* A second's pause, as on a busy machine, rightly ends the throttling. */
			has_paused |= now_ns() - taken_at >= BERTH_SEC;
			taken_at = before;
			CHECK(has_paused || sent <= 16);
		}
		for (int i = 6; i < 24 + 32; i++)
			recv_data(_metadata, comm, i < 24 ? i : i - 24, buffer);
		OK(berth_request_wait(&control, NULL, PATIENCE));
	}
	BARRIER();
	free(buffer);
}

/* The receiver first waits for the control message, and then only for its sender. */
TEST_JOB(a_throttled_sender_goes_on_once_its_receiver_takes_no_more, 2)
{
	char *buffer = new_pattern(_metadata, MIB, 0);
	struct berth_request *control;
	int number = 0;

	fall_behind(_metadata, comm, rank, ranks, buffer);
	if (!rank) {
		send_data(_metadata, comm, 12, buffer);
		AWAIT(2);
		send_data(_metadata, comm, 12, buffer);
		announce(3);
	} else {
		ASSERT_EQ(12, RECV_NUMBER(0, CONTROL_TAG));
		recv_data(_metadata, comm, 1, buffer);
		OK(berth_irecv(comm, 0, &number, sizeof(number), WITH_TAG(CONTROL_TAG), &control));
		announce(2);
		AWAIT(3);
		OK(berth_request_wait(&control, NULL, PATIENCE));
		ASSERT_EQ(12, number);
	}
	BARRIER();
	free(buffer);
}

TEST_JOB(a_receive_fails_before_the_messages_that_it_passes_over_fill_the_host, 2)
{
	char *buffer = new_pattern(_metadata, MIB, 0);

	BARRIER();
	if (!rank) {
		send_data(_metadata, comm, 40, buffer);
	} else {
		CHECK(write_file(scratch_folder(), "proc/meminfo", "MemAvailable: 20480 kB"));
		setenv("BERTH_SYSROOT", scratch_folder(), 1);
		FAILS(ENOMEM, "are in private memory already",
		      berth_recv(comm, 0, buffer, MIB, NULL, WITH_TAG(CONTROL_TAG), PATIENCE));
		for (int i = 0; i < 40; i++)
			recv_data(_metadata, comm, i, buffer);
		ASSERT_EQ(40, RECV_NUMBER(0, CONTROL_TAG));
	}
	BARRIER();
	if (rank && test_hosts() == 1)
		remove_scratch();
	free(buffer);
}

TEST_JOB(a_release_lets_a_receive_from_any_peer_see_what_it_passed_over, 1)
{
	struct berth_request *request;
	const void *message;
	int number = 0;

	SEND_NUMBER(0, 1, 11);
	SEND_NUMBER(0, 2, 22);
	OK(berth_recv_acquire(comm, 0, &message, NULL, WITH_TAG(2), 0));
	OK(berth_irecv(comm, BERTH_ANY_PEER, &number, sizeof(number), WITH_TAG(1), &request));
	FAILS(EINPROGRESS, "not ended", berth_request_test(&request, NULL));
	OK(berth_recv_release(comm, 0));
	OK(berth_request_test(&request, NULL));
	ASSERT_EQ(11, number);
}

TEST_JOB(tags_are_checked, 1)
{
	FAILS(EINVAL, "cannot be -1", berth_send(comm, 0, NULL, 0, WITH_TAG(BERTH_ANY_TAG), 0));
	FAILS(EINVAL, "cannot be -2", berth_recv(comm, 0, NULL, 0, NULL, WITH_TAG(-2), 0));
	FAILS(EINVAL, "only messages", berth_barrier(comm, WITH_TAG(1), 0));
	BARRIER();
}

TEST_JOB(the_first_releases_structs_have_no_tag, 1)
{
	struct berth_op_opts opts = { .size = offsetof(struct berth_op_opts, tag), .tag = 5 };
	struct berth_status old = { .size = offsetof(struct berth_status, tag), .tag = 77 };

	OK(berth_send(comm, 0, "a", 1, &opts, 0));
	OK(berth_recv(comm, 0, (char[1]){ 0 }, 1, &old, NULL, 0));
	CHECK(old.bytes == 1 && old.tag == 77);
}

TEST_JOB_WITH_VICTIM(waiting_for_any_reports_each_request_as_it_ends, 3, 2)
{
	struct berth_request *requests[3] = { NULL };
	int numbers[3], results[3];
	size_t index;

	if (rank) {
		AWAIT(rank);
		if (rank == 2)
			raise(SIGKILL);
		SEND_NUMBER(0, 0, 11);
		return;
	}
	FAILS(ENOENT, "no request", berth_request_wait_any(requests, 3, &index, NULL, PATIENCE));
	for (int peer = 1; peer < 3; peer++)
		OK(berth_irecv(comm, peer, &numbers[peer], sizeof(int), NULL, &requests[peer]));
	FAILS(ETIMEDOUT, "any of 2", berth_request_wait_any(requests, 3, &index, NULL, BRIEFLY));
	CHECK(index == 3);
	announce(2);
	FAILS(ECONNRESET, "rank 2", berth_request_wait_any(requests, 3, &index, &status, PATIENCE));
	CHECK(index == 2 && status.peer == 2 && !requests[2]);

	OK(berth_irecv(comm, 2, &numbers[2], sizeof(int), NULL, &requests[0]));
	FAILS(ETIMEDOUT, "rank 1", berth_request_wait_all(requests, 3, results, NULL, BRIEFLY));
	CHECK(requests[0] && requests[1]);
	announce(1);
	FAILS(ECONNRESET, "rank 2", berth_request_wait_all(requests, 3, results, NULL, PATIENCE));
	CHECK(results[0] == -ECONNRESET && !results[1] && !results[2] && numbers[1] == 11);
}

TEST_JOB(waiting_for_any_takes_requests_of_separate_joins, 2)
{
	struct berth_comm_opts opts = job_opts(rank, ranks);
	struct berth_request *requests[2];
	struct berth_comm *comms[2] = { comm };
	size_t index;

	opts.group = "second";
	comms[1] = join_with(_metadata, opts);
	for (int i = 0; rank && i < 2; i++)
		OK(berth_irecv(comms[i], 0, NULL, 0, NULL, &requests[i]));
	for (int i = 2; i--;) {
		OK(rank ? berth_request_wait_any(requests, 2, &index, NULL, PATIENCE)
			: berth_send(comms[i], 1, NULL, 0, NULL, PATIENCE));
		CHECK(!rank || index == (size_t)i);
		BARRIER();
	}
	berth_comm_close(comms[1]);
}

TEST_JOB_WITH_VICTIM(what_was_flushed_outlives_its_sender, 2, 0)
{
	char *buffer = new_pattern(_metadata, LONG, rank);
	struct berth_request *request;

	if (!rank) {
		OK(berth_isend(comm, 1, buffer, LONG, NULL, &request));
		FAILS(ETIMEDOUT, "reach rank 1", berth_flush(comm, 1, BRIEFLY));
		announce(0);
		SEND_NUMBER(1, 0, 11);
		OK(berth_flush(comm, BERTH_ANY_PEER, PATIENCE));
		raise(SIGKILL);
	}
	AWAIT(0);
	RECV(0, LONG, 0);
	EVENTUALLY(peer_state(_metadata, comm, 0) == BERTH_PEER_DEAD);
	ASSERT_EQ(11, RECV_NUMBER(0, 0));
	free(buffer);
}

TEST_JOB_WITH_VICTIM(a_flush_fails_if_the_receiver_dies_first, 2, 1)
{
	char *buffer = new_pattern(_metadata, LONG, rank);
	struct berth_request *request;

	if (rank) {
		AWAIT(0);
		raise(SIGKILL);
	}
	OK(berth_isend(comm, 1, buffer, LONG, NULL, &request));
	announce(0);
	/* The send may fail in the background, before or during the flush. */
	EVENTUALLY(peer_state(_metadata, comm, 1) == BERTH_PEER_DEAD);
	FAILS(ECONNRESET, "rank 1", berth_request_wait(&request, NULL, PATIENCE));
	FAILS(ECONNRESET, "rank 1", berth_flush(comm, 1, PATIENCE));
	free(buffer);
}

TEST_HARNESS_MAIN
