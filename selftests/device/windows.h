/* SPDX-License-Identifier: MIT */
/* What the tests of windows share. */
#ifndef BERTH_TEST_DEVICE_WINDOWS_H
#define BERTH_TEST_DEVICE_WINDOWS_H

#include "support.h"

#define PART_BYTES (MIB + 64)

static inline struct berth_window *create(TESTER, struct berth_comm *comm, size_t bytes,
					  struct berth_window_opts opts, char **own)
{
	struct berth_window *window = NULL;

	opts.size = sizeof(opts);
	OK(berth_window_create(comm, bytes, &opts, PATIENCE, &window));
	OK(berth_window_part(window, berth_comm_rank(comm), (void **)own, NULL));
	return window;
}

#define WINDOW(bytes, own, ...) \
	create(_metadata, comm, bytes, (struct berth_window_opts){ __VA_ARGS__ }, own)
#define DEVICE_WINDOW(bytes, own) WINDOW(bytes, own, .flags = BERTH_WINDOW_DEVICE_MEMORY)

static inline char *part_of(TESTER, struct berth_window *window, int peer)
{
	void *data;

	OK(berth_window_part(window, peer, &data, NULL));
	return data;
}

/* Each puts a pattern in the next one's part, on its stream, and waits for its own. */
static inline void pass_round(RANK, struct berth_window *window, char *own, uint64_t seed)
{
	int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
	char *source = BUFFER(PART_BYTES - 8, seed + rank), *copy = BUFFER(PART_BYTES - 8, 0);

	OK(berth_window_put_signal(window, next, 8, source, PART_BYTES - 8, 1, BERTH_SIGNAL_SET,
				   seed, &on_stream, PATIENCE));
	OK(berth_window_wait(window, previous, 1, seed, NULL, &on_stream, PATIENCE));
	OK(berth_gpu_copy(gpu, copy, own + 8, PART_BYTES - 8, stream));
	FINISH();
	HOLDS(copy, PART_BYTES - 8, seed + previous);
	BARRIER();
}

#endif
