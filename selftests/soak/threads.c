// SPDX-License-Identifier: MIT
/*
 * A step in which six threads of each rank call at once. On the job's communicator, one runs
 * collectives and windows, and for each of two tags one sends and one receives. The last runs
 * collectives and windows in a group.
 */
#include <pthread.h>

#include "soak.h"

#define THREAD_COUNT 6
#define TAGS 2
#define SLICE (BUFFER_BYTES / 8)

struct thread {
	pthread_t id;
	struct job job;
	int (*run)(struct thread *thread);
	struct berth_comm *comms[2]; /* that the step uses */
	uint64_t random;
	int tag, shift, count, result;
	size_t limit;
};

static int send_all(struct thread *thread)
{
	const struct berth_op_opts opts = { .size = sizeof(opts), .tag = thread->tag };
	struct job *job = &thread->job;
	int to = (job->rank + thread->shift) % job->ranks;
	char *buffer = outgoing + job->buffer_offset;

	for (int i = 0; i < thread->count; i++) {
		uint64_t seed = mix(job->seed + job->rank, i);
		size_t bytes = message_length(seed, thread->limit);

		fill_pattern(buffer, bytes, seed);
		TRY(berth_send(job->comm, to, buffer, bytes, &opts, timeout));
	}
	return 0;
}

static int receive_all(struct thread *thread)
{
	const struct berth_op_opts opts = { .size = sizeof(opts), .tag = thread->tag };
	struct job *job = &thread->job;
	int from = (job->rank + job->ranks - thread->shift) % job->ranks;
	char *buffer = incoming + job->buffer_offset;

	for (int i = 0; i < thread->count; i++) {
		struct berth_status status = { .size = sizeof(status) };
		uint64_t seed = mix(job->seed + from, i);

		TRY(berth_recv(job->comm, from, buffer, thread->limit, &status, &opts, timeout));
		expect_number("length of a thread's message", status.bytes,
			      message_length(seed, thread->limit));
		expect_pattern("a thread's message", buffer, status.bytes, seed);
	}
	return 0;
}

static int run_collectives(struct thread *thread)
{
	static step_fn *const kinds[] = { step_move, step_reduce, step_in_flight, step_window };
	uint64_t seed = thread->job.seed;
	int ret = 0;

	for (int left = 1 + below(&seed, 3); !ret && left; left--) {
		step_fn *run = kinds[below(&seed, COUNT_OF(kinds))];

		ret = take_step(&thread->job, run, mix(seed, left));
	}
	return ret;
}

/* After a loss, the other threads may be waiting for threads of live peers that have given up. */
static void *run_thread(void *arg)
{
	struct thread *thread = arg;

	own_random = thread->random;
	thread->result = thread->run(thread);
	if (thread->result) {
		*thread->job.stopped = true;
		for (size_t i = 0; i < COUNT_OF(thread->comms); i++)
			berth_comm_stop(thread->comms[i]);
	}
	return NULL;
}

/* The sender and the receiver of a tag draw the same numbers from their seed. */
static struct thread plan_thread(const struct job *job, const struct job *group, int index)
{
	struct thread thread = {
		.job = index == THREAD_COUNT - 1 ? *group : *job,
		.run = index < TAGS	  ? send_all
		       : index < 2 * TAGS ? receive_all
					  : run_collectives,
		.comms = { job->comm, group->comm },
		.random = next_random(&own_random),
		.tag = 1 + index % TAGS,
	};
	uint64_t random = mix(job->seed, index < 2 * TAGS ? index % TAGS : index);
	bool many = below(&random, 2);

	thread.job.seed = random;
	thread.job.buffer_offset = index * SLICE;
	thread.job.buffer_bytes = SLICE;
	thread.shift = below(&random, job->ranks);
	thread.count = 1 + below(&random, many ? 200 : 12);
	thread.limit = many ? SHORT_MESSAGE_BYTES : SLICE;
	return thread;
}

int step_threads(struct job *job)
{
	struct thread threads[THREAD_COUNT];
	atomic_bool stopped = false;
	struct job group = { 0 };
	int ret = reorder_ranks(job, &group);

	if (ret)
		return ret;
	for (int i = 0; i < THREAD_COUNT; i++) {
		threads[i] = plan_thread(job, &group, i);
		threads[i].job.stopped = &stopped;
	}
	for (int i = 1; i < THREAD_COUNT; i++)
		if (pthread_create(&threads[i].id, NULL, run_thread, &threads[i]))
			die("cannot start a thread");
	/* This thread takes part because the lock may be biased to it. */
	run_thread(&threads[0]);
	for (int i = 0; i < THREAD_COUNT; i++) {
		if (i)
			pthread_join(threads[i].id, NULL);
		ret = ret ?: threads[i].result;
	}
	self->call = "closing a group";
	berth_comm_close(group.comm);
	return ret;
}
