// SPDX-License-Identifier: MIT
/* Frames from two ranks on another host, between calls of rank 0. An input is a list of steps. */
#include <unistd.h>

#include "lib/comm/coll/hosts/hosts.h"

#include "wire.h"

/* Long enough to be read straight to its destination, and not a multiple of a cache line. */
#define PART_BYTES (8 * KIB + 8)

/* Flags in a step's first byte, whose low three bits are its kind. */
#define STEP_SECOND_PEER 8
#define STEP_UNREAD 16
#define STEP_LATE 32
#define STEP_ON_GROUP 64
#define STEP_RANK_0_FIRST 128

static struct rank rank;
static int fds[RANKS];

/* What a full socket does not accept is lost, which is one more way to damage the stream. */
static void send_bytes(int peer, const void *data, size_t bytes)
{
	send(fds[peer], data, bytes, MSG_NOSIGNAL);
}

static void ignore_answers(void)
{
	static char answers[64 * KIB];

	for (int peer = 1; peer < RANKS; peer++)
		while (read(fds[peer], answers, sizeof(answers)) > 0)
			continue;
}

/* Connects as a peer that has proved the key, and claims to be rank @number. */
static void connect_as(uint32_t number)
{
	int fd = connect_to(&rank, number);

	if (fd < 0)
		return;
	CHECK(number && number < RANKS && fds[number] < 0);
	fds[number] = fd;
}

/*
 * The other host sends back the summary that rank 0 has sent, apart from damage, so that
 * collectives end.
 */
static void echo_agreement(struct input *input, const struct berth_comm *comm)
{
	static struct agreement_message message;
	const struct agreement *agreement = &across_of(comm)->agreement;
	struct frame frame = { .kind = FRAME_MESSAGE,
			       .key = make_envelope(comm->context, COLLECTIVE_TAG) };
	int leader = host_rank(&comm->hosts, !comm->hosts.own, 0);

	if (agreement->phase != AGREEMENT_WITH_PARENT)
		return;
	frame.value = frame.bytes =
		min_size(sizeof(message.summary) + agreement->own->summary.bytes, 32 * KIB);
	memcpy(&message, agreement->own, frame.bytes);
	damage(input, &message, min_size(frame.bytes, 2 * sizeof(message.summary)));
	send_bytes(job_rank(comm, leader), &frame, sizeof(frame));
	send_bytes(job_rank(comm, leader), &message, frame.bytes);
}

/*
 * Answers the oldest receive that names @peer, with its envelope and at its full length. If that
 * receive is for a group's records, they start with the hash of the members, which no input would
 * guess.
 */
static void answer_receive(struct input *input, int peer, const int *members)
{
	const struct berth_request *request = TAILQ_FIRST(&rank.comm->worker->pairs[peer].receives);
	struct frame frame = { .kind = FRAME_MESSAGE };
	struct {
		uint64_t hash, area;
		uint32_t context;
		int32_t error;
	} records[RANKS];
	uint64_t hash = 0;

	if (!request)
		return;
	for (int i = 0; i < RANKS; i++)
		hash = mix_bits(hash + members[i] + 1);
	memset(records, 0, sizeof(records));
	for (int i = 0; i < RANKS; i++) {
		records[i].hash = hash;
		records[i].context = 1;
	}
	frame.key = request->message.envelope;
	frame.value = frame.bytes = min_size(request->capacity, sizeof(records));
	damage(input, records, sizeof(records));
	send_bytes(peer, &frame, sizeof(frame));
	send_bytes(peer, records, frame.bytes);
}

/* Small numbers stand for the envelopes and the exposure keys that are in use. */
static uint64_t take_key(struct input *input, enum frame_kind kind)
{
	uint32_t group = rank.group ? rank.group->context : 1;
	uint64_t key = take_number(input);

	if (key >= 8)
		return key;
	if (kind == FRAME_MESSAGE)
		return make_envelope(key / 4 ? group : 0, (int)key % 4);
	if (key < 4)
		return key / 2 ? group : 0;
	return rank.window ? rank.window->exposure.node.key : key;
}

/* A payload that arrives after its header is read straight to its destination. */
static void send_frame(struct input *input, int peer, bool late)
{
	static char payload[64 * KIB];
	struct frame frame = { .kind = take(input, 1) };
	size_t bytes;

	frame.op = take_number(input);
	frame.index = take_number(input);
	frame.key = take_key(input, frame.kind);
	frame.bytes = take_number(input);
	frame.offset = take_number(input);
	frame.value = take_number(input);
	frame.consumed = take_number(input);
	send_bytes(peer, &frame, sizeof(frame));
	bytes = min_size(frame.bytes, sizeof(payload));
	memset(payload, 0xff, bytes);
	if (late && bytes) {
		send_bytes(peer, payload, 1);
		bytes--;
		serve_network(&rank);
	}
	send_bytes(peer, payload, bytes);
}

static void step(struct input *input)
{
	uint8_t what = take(input, 1);
	int peer = what & STEP_SECOND_PEER ? 2 : 1;
	struct input raw;

	switch (what % 8) {
	case 0:
		send_frame(input, peer, what & STEP_LATE);
		break;
	case 1:
		answer_receive(input, peer, group_members(what & STEP_RANK_0_FIRST));
		break;
	case 2:
		raw = take_bytes(input, take(input, 1));
		send_bytes(peer, raw.at, raw.left);
		break;
	case 3:
		echo_agreement(input, what & STEP_ON_GROUP && rank.group ? rank.group : rank.comm);
		break;
	case 4:
		connect_as(take_number(input));
		break;
	case 5:
		shutdown(fds[peer], SHUT_WR);
		break;
	default:
		rank_call(&rank, take_choice(input));
	}
	if (!(what & STEP_UNREAD))
		serve_network(&rank);
	ignore_answers();
}

static void check_zeros(const void *start, const void *end)
{
	static const char zeros[4 * KIB];

	OK(memcmp(start, zeros, (const char *)end - (const char *)start));
}

/* Payloads are all ones, and must stay inside the window's part and its signals. */
static void check_untouched(void)
{
	const struct berth_window *window = rank.window;

	if (!window)
		return;
	check_zeros(window->parts[0].data + window->parts[0].bytes, window_line(window, 0, 0));
	for (int i = 0; i < WINDOW_SIGNALS; i++)
		check_zeros(window_line(window, 0, i) + 1, window_line(window, 0, i + 1));
	OK(memcmp(status_of(window, 0), &(struct window_status){ .stamp = window->stamp },
		  sizeof(struct window_status)));
	check_zeros(status_of(window, 0) + 1, window_line(window, 0, WINDOW_SIGNALS + 1));
}

void try_frames(struct input input)
{
	rank_start(&rank, 0, (const uint64_t[RANKS]){ 0, 1, 1 }, NULL);
	fds[1] = fds[2] = -1;
	connect_as(1);
	for (int round = 0; rank_make_window(&rank, PART_BYTES); round++) {
		CHECK(round < 3);
		echo_agreement(&(struct input){ input.at, 0 }, rank.comm);
		serve_network(&rank);
	}
	for (int i = 0; input.left && i < MOST_STEPS; i++)
		step(&input);
	serve_network(&rank);
	check_untouched();
	rank_close(&rank);
	close(fds[1]);
	close(fds[2]);
}
