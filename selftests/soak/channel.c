// SPDX-License-Identifier: MIT
/* One rank writes a channel. The others read it, and now and then leave and come back. */
#include <stdio.h>

#include "soak.h"

struct feed {
	char handle[128];
	uint64_t count;
	size_t limit;
};

static size_t length_of(const struct job *job, const struct feed *feed, uint64_t number)
{
	uint64_t seed = mix(job->seed, number);

	return random_size(&seed, feed->limit);
}

static void write_all(struct job *job, const struct feed *feed)
{
	for (uint64_t number = 0; number < feed->count; number++) {
		size_t bytes = length_of(job, feed, number);
		bool in_place = below(&own_random, 2);
		void *space = outgoing;

		if (in_place)
			MUST(berth_channel_reserve(job->channel, bytes, &space, timeout));
		fill_pattern(space, bytes, job->seed + number);
		if (in_place)
			MUST(berth_channel_commit(job->channel, bytes));
		else
			MUST(berth_channel_send(job->channel, space, bytes, timeout));
	}
}

static int attach(struct job *job, const struct feed *feed, uint64_t *position)
{
	struct berth_channel_info info = { .size = sizeof(info) };
	int ret;

	berth_channel_close(job->channel);
	job->channel = NULL;
	ret = CALL(berth_channel_attach(feed->handle, NULL, timeout, &job->channel));
	if (ret)
		return expect_loss(job, ret == -ENOENT ? -EPIPE : ret);
	MUST(berth_channel_get_info(job->channel, &info));
	if (info.position < *position || info.position > feed->count)
		expect_number("position in a channel", info.position, *position);
	*position = info.position;
	return 0;
}

static int receive_by_fd(struct berth_channel *channel, size_t *bytes)
{
	int fd = berth_channel_fd(channel), ret;

	while ((ret = berth_channel_recv(channel, incoming, BUFFER_BYTES, bytes, 0)) ==
	       -ETIMEDOUT) {
		expect_result(berth_channel_arm(channel), 0);
		await_input(fd);
	}
	return ret;
}

static int read_one(struct job *job, const struct feed *feed, uint64_t number)
{
	const void *message = incoming;
	int way = below(&own_random, 3);
	size_t bytes;

	if (way == 0)
		TRY(berth_channel_acquire(job->channel, &message, &bytes, timeout));
	else if (way == 1)
		TRY(berth_channel_recv(job->channel, incoming, BUFFER_BYTES, &bytes, timeout));
	else
		TRY(receive_by_fd(job->channel, &bytes));
	expect_number("length of a channel's message", bytes, length_of(job, feed, number));
	expect_pattern("a channel's message", message, bytes, job->seed + number);
	if (way == 0)
		MUST(berth_channel_release(job->channel));
	return 0;
}

/* A reader that has left never holds the writer up, so it may miss any number. */
static int read_all(struct job *job, const struct feed *feed)
{
	uint64_t position = 0;
	int ret = 0;

	while (!ret && position < feed->count)
		ret = below(&own_random, 64) ? read_one(job, feed, position++)
					     : attach(job, feed, &position);
	return ret;
}

int step_channel(struct job *job)
{
	struct berth_channel_opts opts = { .size = sizeof(opts), .max_readers = job->ranks - 1 };
	int writer = below(&job->random, job->ranks), ret = 0;
	bool many = below(&job->random, 2);
	struct feed feed = { .count = 1 + below(&job->random, many ? 300 : 20),
			     .limit = many ? 8 * KIB : MIB };

	opts.queue_bytes = 16 * KIB << below(&job->random, 6);
	if (job->rank == writer) {
		MUST(berth_channel_create(&opts, &job->channel));
		snprintf(feed.handle, sizeof(feed.handle), "%s",
			 berth_channel_handle(job->channel));
	}
	TRY(berth_broadcast(job->comm, feed.handle, sizeof(feed.handle), writer, NULL, timeout));
	if (job->rank != writer)
		ret = attach(job, &feed, &(uint64_t){ 0 });
	if (ret)
		return ret;
	TRY(berth_barrier(job->comm, NULL, timeout));
	if (job->rank == writer)
		write_all(job, &feed);
	else
		ret = read_all(job, &feed);
	if (ret)
		return ret;
	TRY(berth_barrier(job->comm, NULL, timeout));
	return 0;
}
