/* SPDX-License-Identifier: MIT */
/* What the pool's tests share. Tasks cannot assert, so they fail or leave notes. */
#ifndef BERTH_TEST_POOL_SUPPORT_H
#define BERTH_TEST_POOL_SUPPORT_H

#include <sched.h>

#include "support/test.h"

#define POOL_OPTS(...) \
	(&(struct berth_pool_opts){ .size = sizeof(struct berth_pool_opts), __VA_ARGS__ })
#define WORK_OPTS(...) \
	(&(struct berth_work_opts){ .size = sizeof(struct berth_work_opts), __VA_ARGS__ })
#define STATIC WORK_OPTS(.flags = BERTH_WORK_STATIC)

#define PUT(...) CHECK(write_file(scratch_folder(), __VA_ARGS__))

/* In a task. */
#define REQUIRE(condition)                                           \
	do {                                                         \
		if (!(condition))                                    \
			return berth_task_fail(-EPROTO, #condition); \
	} while (0)

static struct berth_pool *pool __attribute__((unused));

/* The user's own would change the default pool. */
__attribute__((constructor)) static void forget_settings(void)
{
	struct berth_setting_info info = { .size = sizeof(info) };

	for (int i = 0; !berth_setting_get_info(i, &info); i++)
		unsetenv(info.name);
}

/* Replaces the pool. The last stays open, where LeakSanitizer finds it. */
static inline void open_pool(TESTER, const struct berth_pool_opts *opts)
{
	berth_pool_close(pool);
	pool = NULL;
	OK(berth_pool_create(opts, &pool));
}

#define OPEN(...) open_pool(_metadata, POOL_OPTS(__VA_ARGS__))

static inline struct berth_pool_info info_of(TESTER, struct berth_pool *of)
{
	struct berth_pool_info info = { .size = sizeof(info) };

	OK(berth_pool_get_info(of, &info));
	return info;
}

/* As EVENTUALLY(), for a task. */
static inline bool reaches(int flag, int count)
{
	for (int64_t until = now_ns() + PATIENCE; announced(flag) < count; usleep(100))
		if (now_ns() > until)
			return false;
	return true;
}

/* Where and how each task of the last launch of note() ran. */
static struct note {
	struct berth_task task;
	int runs;
	pid_t thread;
	char name[16];
	cpu_set_t cpus;
	sigset_t blocked;
} notes[BERTH_THREADS_MAX];

static inline int note(void *arg, const struct berth_task *task)
{
	struct note *own = &notes[task->index];

	own->task = *task;
	own->runs++;
	own->thread = gettid();
	REQUIRE(!pthread_getname_np(pthread_self(), own->name, sizeof(own->name)));
	REQUIRE(!sched_getaffinity(0, sizeof(own->cpus), &own->cpus));
	return -pthread_sigmask(SIG_BLOCK, NULL, &own->blocked);
}

static inline int meet_and_note(void *arg, const struct berth_task *task)
{
	int ret = berth_task_barrier(task);

	return ret ? ret : note(arg, task);
}

/* Has every thread of @of leave a note, and returns how many there are. */
static inline int survey(TESTER, struct berth_pool *of)
{
	memset(notes, 0, sizeof(notes));
	OK(berth_pool_launch(of, 0, meet_and_note, NULL, NULL));
	return notes[0].task.count;
}

static inline int nothing(void *arg, const struct berth_task *task)
{
	return 0;
}

/* The @nth CPU that this thread is allowed, or -1. */
static inline int allowed_cpu(int nth)
{
	cpu_set_t cpus;

	if (sched_getaffinity(0, sizeof(cpus), &cpus))
		return -1;
	for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
		if (CPU_ISSET(cpu, &cpus) && !nth--)
			return cpu;
	return -1;
}

static inline bool move_to(int cpu)
{
	cpu_set_t cpus;

	CPU_ZERO(&cpus);
	CPU_SET(cpu, &cpus);
	return !sched_setaffinity(0, sizeof(cpus), &cpus);
}

static inline bool is_only(const cpu_set_t *cpus, int cpu)
{
	return CPU_COUNT(cpus) == 1 && CPU_ISSET(cpu, cpus);
}

#endif
