// SPDX-License-Identifier: MIT
/*
 * The pool cases, for one library. It takes turns with the others, as turns.h
 * describes. Each turn is in new processes, so no thread spins in another's turn.
 */
#include <sched.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "pool.h"
#include "turns.h"

#define ITEMS 10000
#define TASK_US 50
#define WAKES 7
#define CROWD 4
#define CROWD_NS 100e6

static struct {
	_Alignas(128) volatile long runs;
	volatile long round;
	uint64_t sum;
} slots[THREADS];

/* What a turn's processes share. */
static struct board {
	int arrived;
	double start, results[CROWD];
} * board;

static unsigned long steps_per_us, task_steps, item_steps[ITEMS];
static int cpus[THREADS], unpinned;
static __thread int thread_index;

/* Work that takes CPU time and not wall time, so none is done while a thread is off its CPU. */
static __attribute__((noinline)) uint64_t compute(unsigned long steps)
{
	uint64_t value = 1;

	for (unsigned long i = 0; i < steps; i++) {
		value *= UINT64_C(0x9e3779b97f4a7c15);
		__asm__ volatile("" : "+r"(value));
	}
	return value;
}

/* Each waits for the other, so that even a library that steals uses both of its threads. */
static void pin_thread(void)
{
	cpu_set_t set;

	thread_index = gettid() != getpid();
	CPU_ZERO(&set);
	CPU_SET(cpus[thread_index], &set);
	if (sched_setaffinity(0, sizeof(set), &set))
		_exit(1);
	__atomic_fetch_sub(&unpinned, 1, __ATOMIC_SEQ_CST);
	while (__atomic_load_n(&unpinned, __ATOMIC_SEQ_CST))
		sched_yield();
}

void bench_task(int index)
{
	if (__atomic_load_n(&unpinned, __ATOMIC_RELAXED)) {
		pin_thread();
		return;
	}
	if (task_steps)
		compute(task_steps);
	slots[index].runs++;
}

void bench_range(size_t begin, size_t end)
{
	uint64_t sum = 0;

	for (size_t i = begin; i < end; i++)
		sum += compute(item_steps[i]) + i;
	slots[thread_index].sum += sum;
}

/* Only now and then, or the check's own cache misses would be most of the time. */
#define CHECK_EVERY 256

void bench_arrive(int index, long round)
{
	if (round % CHECK_EVERY == 0)
		slots[index].round = round;
}

void bench_leave(int index, long round)
{
	if (round % CHECK_EVERY == 0 && slots[!index].round != round)
		_exit(1);
}

static void launch(long count)
{
	long before = slots[0].runs;

	for (long i = 0; i < count; i++)
		team_launch();
	if (slots[0].runs != before + count || slots[1].runs != before + count)
		_exit(1);
}

static uint64_t sum_of_items;

static void loop(long count)
{
	slots[0].sum = slots[1].sum = 0;
	for (long i = 0; i < count; i++)
		team_loop(ITEMS);
	if (slots[0].sum + slots[1].sum != count * sum_of_items)
		_exit(1);
}

/* Cost falls with the cube of the distance to the end, so the first half has 15/16 of it. */
static void skew_items(void)
{
	for (size_t i = 0; i < ITEMS; i++) {
		double rest = 1 - (double)i / ITEMS;

		item_steps[i] = (unsigned long)(0.4 * (double)steps_per_us * rest * rest * rest);
		sum_of_items += compute(item_steps[i]) + i;
	}
}

static double time_runs(void (*run)(long count), long count)
{
	double start = turns_now_ns();

	run(count);
	return turns_now_ns() - start;
}

/* Finding how many runs fill a turn also warms the caches. */
static double fill_turn(void (*run)(long count))
{
	double elapsed;
	long count = 1;

	while ((elapsed = time_runs(run, count)) < TURN_NS / 8 || count < 4)
		count *= 2;
	count = (long)((double)count * TURN_NS / elapsed) + 1;
	return time_runs(run, count) / (double)count;
}

static double measure_launch(void)
{
	return fill_turn(launch);
}

static double measure_barrier(void)
{
	return fill_turn(team_meet);
}

static double measure_uneven(void)
{
	return fill_turn(loop);
}

static double measure_wake(void)
{
	double times[WAKES];

	task_steps = TASK_US * steps_per_us;
	launch(4);
	for (int i = 0; i < WAKES; i++) {
		usleep(20000);
		times[i] = time_runs(launch, 1);
	}
	return turns_median(times, WAKES);
}

/* All keep launching from before a common window until after it. Returns those within it. */
static double count_crowded(void)
{
	double start = 0, now;
	long count = 0;

	task_steps = TASK_US * steps_per_us;
	launch(1);
	if (__atomic_add_fetch(&board->arrived, 1, __ATOMIC_SEQ_CST) == CROWD) {
		start = turns_now_ns() + CROWD_NS / 4;
		__atomic_store(&board->start, &start, __ATOMIC_SEQ_CST);
	}
	do {
		launch(1);
		now = turns_now_ns();
		__atomic_load(&board->start, &start, __ATOMIC_SEQ_CST);
		count += start > 0 && now >= start && now < start + CROWD_NS;
	} while (start == 0 || now < start + CROWD_NS);
	return (double)count;
}

static double cpu_ns(void)
{
	struct timespec used;

	clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
	return (double)used.tv_sec * 1e9 + (double)used.tv_nsec;
}

/* The kernel adds up a running thread's time only at ticks, unless it is read by its clock. */
static double measure_idle(void)
{
	double before;

	usleep(300000);
	before = cpu_ns();
	launch(10);
	usleep(1000000);
	return cpu_ns() - before;
}

static const struct kind {
	const char *name;
	double (*measure)(void);
	int processes;
} kinds[] = {
	{ "pool.launch\n", measure_launch, 1 },	    { "pool.barrier\n", measure_barrier, 1 },
	{ "pool.uneven\n", measure_uneven, 1 },	    { "pool.wake\n", measure_wake, 1 },
	{ "pool.crowded\n", count_crowded, CROWD }, { "pool.idle\n", measure_idle, 1 },
};

static void compete(const struct kind *kind, int index, const char *variant)
{
	team_start(variant);
	if (kind->processes == 1) {
		unpinned = THREADS;
		team_launch();
	}
	board->results[index] = kind->measure();
	_exit(0);
}

static double take_turn(const struct kind *kind, const char *variant)
{
	bool wrong = false;
	double sum = 0;
	int status;

	memset(board, 0, sizeof(*board));
	for (int i = 0; i < kind->processes; i++) {
		pid_t pid = fork();

		if (!pid)
			compete(kind, i, variant);
		wrong |= pid < 0;
	}
	while (wait(&status) > 0)
		wrong |= status != 0;
	for (int i = 0; i < kind->processes; i++)
		sum += board->results[i];
	if (wrong)
		return -1;
	/* In a crowd, the time of a launch as each process sees it. */
	return kind->processes == 1 ? sum : CROWD_NS * CROWD / (sum > 0 ? sum : 1);
}

static int calibrate(void)
{
	const unsigned long steps = 1000000;
	double best = 1e18;

	for (int i = 0; i < 20; i++) {
		double start = turns_now_ns(), took;

		compute(steps);
		took = turns_now_ns() - start;
		best = took < best ? took : best;
	}
	printf("%.0f\n", 1000 * (double)steps / best);
	return 0;
}

/* usage: PROGRAM [FOLDER CPU CPU STEPS_PER_US VARIANT]; alone it prints STEPS_PER_US. */
int main(int argc, char **argv)
{
	char name[64];

	if (argc != 6)
		return argc == 1 ? calibrate() : 2;
	for (int i = 0; i < THREADS; i++)
		cpus[i] = (int)strtol(argv[2 + i], NULL, 10);
	steps_per_us = strtoul(argv[4], NULL, 10);
	skew_items();
	board = mmap(NULL, sizeof(*board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1,
		     0);
	if (board == MAP_FAILED)
		return 1;

	turns_open(argv[1], 0);
	while (turns_next(name, sizeof(name))) {
		double ns = -1;

		for (size_t i = 0; i < sizeof(kinds) / sizeof(*kinds); i++)
			if (!strcmp(name, kinds[i].name))
				ns = take_turn(&kinds[i], argv[5]);
		turns_answer(ns);
	}
	return 0;
}
