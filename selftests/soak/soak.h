/* SPDX-License-Identifier: MIT */
/*
 * The soak goes in rounds. In each, some of the workers form a job and take random
 * steps together, while the supervisor stops, interrupts and kills them. The survivors
 * are never killed, so whatever a death leaks piles up in them. In some rounds the job
 * shrinks after a death, and grows again by the worker that replaces the dead one.
 */
#ifndef BERTH_SOAK_H
#define BERTH_SOAK_H

#include <errno.h>
#include <stdatomic.h>
#include <string.h>

#include "support/support.h"

#define WORKERS 5
#define SURVIVORS 2
#define KEYS_EACH 16

#define KIB ((size_t)1024)
#define MIB (KIB * KIB)
#define COUNT_OF(array) (sizeof(array) / sizeof(*(array)))

/* usage.c */

enum resource {
	FDS,
	THREADS,
	MAPPINGS,
	SHARED_MAPPINGS,
	HEAP_KIB,
	PRIVATE_KIB,
	SHARED_KIB,
	RESOURCES
};

struct usage {
	long of[RESOURCES];
};

struct usage measure_usage(void);
/* These print what they find, and return whether all is well. */
bool check_growth(int survivor, const struct usage *samples, size_t count);
bool check_all_returned(const struct usage *before);

/* What the supervisor and the workers share. */

#define STEP_KINDS 18

struct worker {
	_Atomic uint64_t finished; /* the last round */
	_Atomic int step; /* of this round: 0 while it joins, and -1 before */
	const char *_Atomic call; /* a literal, so it is the same in the supervisor */
	_Atomic uint64_t calls; /* that have succeeded */
	_Atomic uint64_t steps[STEP_KINDS], checked_bytes, timeouts, interruptions, losses;
	_Atomic uint64_t shrinks, grows;
	atomic_bool is_in_job; /* of a round that recovers */
	_Atomic uint64_t flushed; /* names the last messages whose flush returned */
	struct usage usage;
	_Atomic uint64_t stored[KEYS_EACH]; /* the last version whose put returned */
};

#define NO_MORE_ROUNDS UINT64_MAX

struct control_block {
	_Atomic uint64_t round; /* from 1 */
	atomic_bool killing; /* set before this round's first SIGKILL */
	atomic_bool naming; /* the ranks of this round may leave each other out */
	atomic_bool kills_are_over;
	atomic_int newcomers; /* that have been started, and have neither joined nor given up */
	struct worker workers[WORKERS];
};

extern struct control_block *control;

/* round.c */

/* So often there is a round with no kill, in which every socket folder is used and so swept. */
#define CYCLE 16

struct round {
	uint64_t seed;
	int ranks, hosts, steps;
	bool recovers, names;
	int workers[WORKERS]; /* by rank */
};

struct round plan_round(uint64_t number);
uint64_t mix(uint64_t seed, uint64_t value);
int below(uint64_t *random, int limit);

/* worker.c */

struct job {
	struct berth_comm *comm;
	int rank, ranks, hosts;
	int host_of[WORKERS]; /* by rank */
	bool mortal;
	atomic_bool *stopped; /* set by a thread that has lost a peer, to stop the others */
	/* The part of each buffer that this thread may use for collectives and puts. */
	size_t buffer_offset, buffer_bytes;
	uint64_t seed; /* of this step */
	uint64_t random; /* every rank draws the same from it */
	/* A step leaves these for its caller to close. */
	struct berth_window *window;
	struct berth_channel *channel;
	struct berth_region *region;
	struct berth_sched *sched;
};

/* Returns 0, or the error that told of a peer's going. */
typedef int step_fn(struct job *job);

extern const struct step {
	const char *name;
	step_fn *run;
} steps[STEP_KINDS];

/* The limit when a step sends many messages. The longer ones have several fragments. */
#define SHORT_MESSAGE_BYTES (64 * KIB)
#define BUFFER_BYTES (8 * MIB)
extern char outgoing[BUFFER_BYTES], incoming[BUFFER_BYTES];
extern struct worker *self;
extern _Thread_local uint64_t own_random;

/* A newcomer joins the job of its first round, which is running already. */
_Noreturn void work(int index, uint64_t first_round, bool is_newcomer);
/* Runs one step, and closes the handles that it leaves. */
int take_step(struct job *job, step_fn *run, uint64_t seed);

/* recovery.c */

int join_as_newcomer(struct job *job, const struct berth_comm_opts *opts);
void play_with_recovery(const struct round *round, struct job *job);

/* verdict.c */

_Noreturn __attribute__((format(printf, 1, 2))) void die(const char *format, ...);
void expect_pattern(const char *what, const void *data, size_t bytes, uint64_t seed);
void expect_bytes(const char *what, const void *data, const void *wanted, size_t bytes);
void expect_number(const char *what, uint64_t found, uint64_t wanted);
void expect_result(int ret, int wanted);
int expect_loss(const struct job *job, int ret);
int64_t pick_timeout(void);
bool must_repeat(int ret, int64_t timeout);

/*
 * Repeats @expression while a signal or its `timeout` cuts it short. Most timeouts are
 * for ever, so a wait that should have ended and has not is a hang.
 */
#define CALL(expression)                                \
	({                                              \
		int64_t timeout;                        \
		int result;                             \
                                                        \
		self->call = #expression;               \
		do {                                    \
			timeout = pick_timeout();       \
			result = (expression);          \
		} while (must_repeat(result, timeout)); \
		result;                                 \
	})

#define MUST(expression) expect_result(CALL(expression), 0)

/* As MUST(), but ends the step if a peer is gone and may be. */
#define TRY(expression)                                 \
	do {                                            \
		int error = CALL(expression);           \
                                                        \
		if (error)                              \
			return expect_loss(job, error); \
	} while (0)

/* The steps, and what a worker keeps open for them all its life. */

step_fn step_stream, step_shift, step_fan_in, step_tags, step_flush;
step_fn step_move, step_reduce, step_in_flight, step_groups, step_threads;
step_fn step_window, step_channel, step_exchange;
step_fn step_region, step_allocator, step_pool, step_cache, step_tuner;

/* The length of the message that @seed stands for. */
size_t message_length(uint64_t seed, size_t limit);
/* Collects all of @requests in some way. The statuses may be NULL. */
int collect_somehow(struct job *job, struct berth_request **requests, int count,
		    struct berth_status *statuses);
/* Splits the job into one group of all its ranks, in another order. */
int reorder_ranks(struct job *job, struct job *group);
void stretch_pair(struct job *job);
void open_allocator(void), empty_allocator(void), close_allocator(void);
void open_pool(void), close_pool(void);
void open_cache(void), close_cache(void);
extern struct berth_pool *pool;

/* Waits on an armed fd. */
void await_input(int fd);

#endif
