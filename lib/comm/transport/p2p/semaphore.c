// SPDX-License-Identifier: MIT
/*
 * The process's semaphores. Their memory is never freed, so a stream or a graph that outlives its
 * communicator can still write to them safely.
 */
#include "memory.h"

#define SEMAPHORES_AT_ONCE 1024

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct semaphore *spare, *orphans;
static LIST_HEAD(, semaphore) in_use;
static bool is_held_quiet;
static pthread_cond_t no_longer_held = PTHREAD_COND_INITIALIZER;

static int add_semaphores(struct gpu *gpu)
{
	size_t bytes = SEMAPHORES_AT_ONCE * sizeof(struct semaphore);
	struct semaphore *semaphores =
		mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	int ret;

	if (semaphores == MAP_FAILED)
		return fail_no_memory();
	ret = gpu_call(gpu, host_register, semaphores, bytes, false);
	if (ret) {
		munmap(semaphores, bytes);
		return ret;
	}
	for (int i = 0; i < SEMAPHORES_AT_ONCE - 1; i++)
		semaphores[i].next = &semaphores[i + 1];
	pthread_mutex_lock(&lock);
	semaphores[SEMAPHORES_AT_ONCE - 1].next = spare;
	spare = semaphores;
	pthread_mutex_unlock(&lock);
	return 0;
}

static void give(struct semaphore *semaphore)
{
	semaphore->next = spare;
	spare = semaphore;
	LIST_REMOVE(semaphore, in_use);
}

static void collect_orphans(void)
{
	for (struct semaphore **at = &orphans, *semaphore; (semaphore = *at);) {
		if (semaphore_is_past(semaphore)) {
			*at = semaphore->next;
			give(semaphore);
		} else {
			at = &semaphore->next;
		}
	}
}

static struct semaphore *take_spare(void)
{
	struct semaphore *semaphore;

	pthread_mutex_lock(&lock);
	while (is_held_quiet)
		pthread_cond_wait(&no_longer_held, &lock);
	collect_orphans();
	semaphore = spare;
	if (semaphore) {
		spare = semaphore->next;
		store_relaxed(&semaphore->value, 0);
		store_relaxed(&semaphore->reached, 0);
		store_relaxed(&semaphore->last, ALL_STEPS);
		LIST_INSERT_HEAD(&in_use, semaphore, in_use);
	}
	pthread_mutex_unlock(&lock);
	return semaphore;
}

/* The driver is called without the lock, because the thread that raises semaphores needs it. */
int berth_semaphore_take(struct gpu *gpu, struct semaphore **out)
{
	struct semaphore *semaphore;
	int ret = 0;

	while (!(semaphore = take_spare())) {
		ret = add_semaphores(gpu);
		if (ret)
			return ret;
	}
	if (semaphore->gpu != gpu)
		ret = gpu_call(gpu, host_address, semaphore, (void **)&semaphore->address);
	semaphore->gpu = ret ? NULL : gpu;
	if (ret) {
		berth_semaphore_give(semaphore);
		return ret;
	}
	semaphore->copy = (struct gpu_copy){ 0 };
	*out = semaphore;
	return 0;
}

void berth_semaphore_give(struct semaphore *semaphore)
{
	pthread_mutex_lock(&lock);
	give(semaphore);
	pthread_mutex_unlock(&lock);
}

void berth_semaphore_orphan(struct semaphore *semaphore)
{
	pthread_mutex_lock(&lock);
	semaphore->next = orphans;
	orphans = semaphore;
	pthread_mutex_unlock(&lock);
}

void berth_semaphore_abandon(struct semaphore *semaphore)
{
	store_release(&semaphore->high_word, 1);
	pthread_mutex_lock(&lock);
	LIST_REMOVE(semaphore, in_use);
	pthread_mutex_unlock(&lock);
}

void berth_blocks_hold_for_stream(struct gpu *gpu, struct gpu_stream *stream)
{
	struct semaphore *semaphore;

	if (berth_semaphore_take(gpu, &semaphore))
		return;
	if (gpu_call(gpu, write_value, stream, semaphore_address(semaphore, reached), ALL_STEPS, 4))
		berth_semaphore_give(semaphore);
	else
		berth_semaphore_orphan(semaphore);
}

bool berth_semaphores_when_idle(void (*fn)(void), bool *soon)
{
	const struct semaphore *semaphore;
	int others = 0;
	bool idle;

	pthread_mutex_lock(&lock);
	collect_orphans();
	LIST_FOREACH(semaphore, &in_use, in_use)
		others++;
	for (semaphore = orphans; semaphore; semaphore = semaphore->next)
		others--;
	*soon = !others;
	idle = LIST_EMPTY(&in_use) && !is_held_quiet;
	if (idle)
		fn();
	pthread_mutex_unlock(&lock);
	return idle;
}

/* A request may have a step that is allowed, and so is about to be queued. */
static bool is_quiet(const struct semaphore *semaphore)
{
	uint32_t value = load_acquire(&semaphore->value);

	return semaphore_is_past(semaphore) && (!value || value < load_relaxed(&semaphore->last));
}

bool berth_semaphores_when_quiet(void (*fn)(void))
{
	const struct semaphore *semaphore;
	bool quiet;

	pthread_mutex_lock(&lock);
	collect_orphans();
	quiet = !is_held_quiet;
	LIST_FOREACH(semaphore, &in_use, in_use)
		quiet &= is_quiet(semaphore);
	is_held_quiet |= quiet;
	pthread_mutex_unlock(&lock);
	if (!quiet)
		return false;
	fn();
	pthread_mutex_lock(&lock);
	is_held_quiet = false;
	pthread_cond_broadcast(&no_longer_held);
	pthread_mutex_unlock(&lock);
	return true;
}
