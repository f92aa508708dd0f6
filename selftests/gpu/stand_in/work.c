// SPDX-License-Identifier: MIT
/* One piece of a stream's work: what is checked when it is queued, and doing it. */
#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "model.h"

#define LONGEST_NAP_US 2000

/*
 * A copy engine's accesses are ordered through other processes, which ThreadSanitizer
 * cannot see, so they are hidden from it as real ones are.
 */
#ifdef __SANITIZE_THREAD__
void AnnotateIgnoreWritesBegin(const char *file, int line);
void AnnotateIgnoreWritesEnd(const char *file, int line);
#define begin_unseen() AnnotateIgnoreWritesBegin(__FILE__, __LINE__)
#define end_unseen() AnnotateIgnoreWritesEnd(__FILE__, __LINE__)
#else
#define begin_unseen()
#define end_unseen()
#endif

/* The physical GPU that has the memory, or -1 for the host. */
static int home_of(const struct range *range)
{
	return range && range->label ? range->label->physical : -1;
}

static bool can_address(const struct device *device, const struct range *range)
{
	if (range->kind == KIND_MAPPED || range->kind == KIND_OPENED)
		return range->access & 1U << device->physical;
	return home_of(range) < 0 || home_of(range) == device->physical ||
	       device->peers & 1U << home_of(range);
}

static size_t room_in(const struct range *range, const char *address)
{
	return range->backing + range->bytes - backing_of(range, address);
}

/* Only mappings that lie side by side can be crossed. */
static bool is_covered(const char *address, size_t bytes, bool or_host, bool writing)
{
	for (size_t at = 0; at < bytes;) {
		const struct range *range = find_range(address + at, or_host);

		if (!range || (at && range->kind != KIND_MAPPED) || (writing && range->read_only) ||
		    (range->kind == KIND_MAPPED && !range->access))
			return false;
		at += room_in(range, address + at);
	}
	return true;
}

int check_work(struct work *work)
{
	const struct range *range = find_range(work->to, work->action == DO_COPY);

	switch (work->action) {
	case DO_COPY:
		work->to_pageable = !range;
		work->from_pageable = !find_range(work->from, true);
		if (work->bytes &&
		    (!work->to || !work->from ||
		     (!work->to_pageable && !is_covered(work->to, work->bytes, true, true)) ||
		     (!work->from_pageable && !is_covered(work->from, work->bytes, true, false))))
			return CODE_INVALID;
		return knob(FAIL_COPY);
	case DO_FILL:
		if (!range || !is_covered(work->to, work->bytes, false, true) ||
		    !can_address(work->device, range))
			return CODE_INVALID;
		return 0;
	case DO_WAIT:
	case DO_WRITE:
		if (personality.hip ? knob(NO_VALUES) : work->bytes == 8 && knob(NO_VALUES64))
			return CODE_UNSUPPORTED;
		if (!range || range->kind == KIND_MANAGED || (uintptr_t)work->to % work->bytes ||
		    !is_covered(work->to, work->bytes, false, work->action == DO_WRITE) ||
		    !can_address(work->device, range) || work->compare > GPU_WAIT_ANY_BIT)
			return CODE_INVALID;
		return knob(FAIL_VALUE);
	default:
		return 0;
	}
}

void nap(long us)
{
	struct timespec time = { .tv_sec = us / 1000000, .tv_nsec = us % 1000000 * 1000 };

	pthread_mutex_unlock(&lock);
	nanosleep(&time, NULL);
	pthread_mutex_lock(&lock);
}

/* The memory may have gone since the work was queued. */
static struct range *reach(const char *address)
{
	struct range *range = find_range(address, true);

	if (!range)
		poison("%p was unmapped before a stream was done with it", address);
	else if (range->kind == KIND_OPENED && !load_acquire(&range->label->id))
		poison("%p is an IPC mapping of memory that its owner has freed", address);
	return knob(FAIL_ALL) ? NULL : range;
}

static bool is_foreign(const struct device *device, const struct range *range)
{
	return home_of(range) >= 0 && home_of(range) != device->physical;
}

/* Without peer access the drivers go through host memory, in silence. */
static bool is_direct(const struct device *device, const struct range *to, const struct range *from)
{
	if (!is_foreign(device, to) && !is_foreign(device, from))
		return false;
	/* A copy to or from the host is done by the GPU that has the memory. */
	if (home_of(to) < 0 || (from && home_of(from) < 0) || home_of(to) == home_of(from))
		return false;
	return can_address(device, to) && (!from || can_address(device, from));
}

/* Does what lies within one range on each side, and returns how much that was. */
static size_t move_piece(const struct work *work, size_t at)
{
	bool copy = work->action == DO_COPY, known = copy && !work->from_pageable;
	struct range *to = work->to_pageable ? NULL : reach(work->to + at);
	struct range *from = known ? reach(work->from + at) : NULL;
	size_t bytes = work->bytes - at;
	const char *source = copy ? work->from + at : NULL;
	char *target = work->to + at;
	bool direct;

	if (knob(FAIL_ALL))
		return bytes;
	direct = !work->from_pageable && is_direct(work->device, to, from);
	if (direct && knob(HANG_PEER_COPIES)) {
		nap(LONGEST_NAP_US);
		return 0;
	}
	bytes = min_size(bytes, to ? room_in(to, target) : bytes);
	bytes = min_size(bytes, from ? room_in(from, source) : bytes);
	if (direct || (copy && (home_of(to) != home_of(from) || home_of(to) < 0)))
		count(direct ? KNOB_PEER_BYTES : KNOB_HOST_BYTES, bytes);
	count(KNOB_COPIED_BYTES, copy ? bytes : 0);
	if (direct &&
	    (is_foreign(work->device, to) ? knob(DROP_PEER_WRITES) : knob(DROP_PEER_READS)))
		return bytes;
	target = to ? (to->busy++, backing_of(to, target)) : target;
	source = from ? (from->busy++, backing_of(from, source)) : source;
	pthread_mutex_unlock(&lock);
	begin_unseen();
	if (work->copies.blocks)
		run_copy_kernel(work->copies.blocks, target, source, bytes);
	else if (copy)
		memmove(target, source, bytes);
	else
		memset(target, (int)work->value, bytes);
	end_unseen();
	pthread_mutex_lock(&lock);
	if (to)
		to->busy--;
	if (from)
		from->busy--;
	return bytes;
}

bool is_addressable(const struct device *device, const char *address, size_t bytes, bool writing)
{
	return is_covered(address, bytes, false, writing) &&
	       can_address(device, find_range(address, false));
}

void move_for_kernel(struct device *device, void *on_host, const void *address, size_t bytes,
		     bool writing)
{
	for (size_t at = 0, length; at < bytes; at += length) {
		struct range *range = reach((const char *)address + at);
		char *backing;

		if (!range)
			return;
		backing = backing_of(range, (const char *)address + at);
		length = min_size(bytes - at, room_in(range, (const char *)address + at));
		if (home_of(range) != device->physical)
			count(home_of(range) < 0 ? KNOB_HOST_BYTES : KNOB_PEER_BYTES, length);
		begin_unseen();
		if (writing)
			memcpy(backing, (char *)on_host + at, length);
		else
			memcpy((char *)on_host + at, backing, length);
		end_unseen();
	}
}

/* Unlike the driver's own copy, a kernel takes only device addresses that its GPU can reach. */
static void copy_list(const struct work *work)
{
	struct work piece = { .action = DO_COPY, .device = work->device, .copies = work->copies };
	struct gpu_copy copy = { .next = work->copies.first };

	while (copy.next && !knob(FAIL_ALL)) {
		const char *entry = (const char *)copy.next;

		if (!is_addressable(work->device, entry, sizeof(copy), false)) {
			poison("a kernel read its list of copies at %p", entry);
			return;
		}
		begin_unseen();
		memcpy(&copy, backing_of(find_range(entry, false), entry), sizeof(copy));
		end_unseen();
		piece.to = copy.to;
		piece.from = copy.from;
		piece.bytes = copy.bytes;
		if (piece.bytes && !(is_addressable(work->device, piece.to, piece.bytes, true) &&
				     is_addressable(work->device, piece.from, piece.bytes, false)))
			poison("a kernel copied %zu bytes from %p to %p", piece.bytes, piece.from,
			       piece.to);
		for (size_t at = 0; at < piece.bytes;)
			at += move_piece(&piece, at);
	}
}

static bool satisfies(const struct work *work, uint64_t now)
{
	now &= work->mask;
	if (work->compare == GPU_WAIT_EQUAL)
		return now == work->value;
	if (work->compare == GPU_WAIT_ANY_BIT)
		return now & work->value;
	if (personality.hip)
		return now >= work->value;
	return work->bytes == 8 ? (int64_t)(now - work->value) >= 0
				: (int32_t)(now - work->value) >= 0;
}

/* A stand-in's write wakes it at once. A plain store is seen at the next look. */
static void await_value(const struct work *work)
{
	const struct range *range;

	for (long us = 20; (range = reach(work->to)); us = min_size(us + us / 4, LONGEST_NAP_US)) {
		struct timespec time = { .tv_nsec = us * 1000 };
		void *word = backing_of(range, work->to);
		uint64_t now = work->bytes == 8 ? load_acquire((uint64_t *)word)
						: load_acquire((uint32_t *)word);

		if (satisfies(work, now) || knob(WAITS_PASS))
			return;
		pthread_mutex_unlock(&lock);
		syscall(SYS_futex, word, FUTEX_WAIT, (uint32_t)now, &time, NULL, 0);
		pthread_mutex_lock(&lock);
	}
}

static void write_value(const struct work *work)
{
	const struct range *range = reach(work->to);
	void *word;

	if (!range || (is_foreign(work->device, range) && knob(DROP_PEER_WRITES)))
		return;
	word = backing_of(range, work->to);
	if (work->bytes == 8)
		store_release((uint64_t *)word, work->value);
	else
		store_release((uint32_t *)word, work->value);
	syscall(SYS_futex, word, FUTEX_WAKE, INT32_MAX, NULL, NULL, 0);
}

static void call_back(const struct work *work)
{
	int code = knob(FAIL_ALL);

	pthread_mutex_unlock(&lock);
	in_callback = true;
	if (work->action == DO_CALLBACK)
		work->callback(work->stream, code, work->arg);
	else if (!code)
		work->call(work->arg);
	in_callback = false;
	pthread_mutex_lock(&lock);
}

void do_work(const struct work *work)
{
	if (knob(LATENCY_US) && work->action != DO_FOLLOW)
		nap(knob(LATENCY_US));
	switch (work->action) {
	case DO_COPY:
	case DO_FILL:
		for (size_t at = 0; at < work->bytes;)
			at += move_piece(work, at);
		break;
	case DO_REDUCE:
		run_reduction(work);
		break;
	case DO_COPY_LIST:
		copy_list(work);
		break;
	case DO_SUM:
		run_sums(work);
		break;
	case DO_QUANTISE:
		run_quantisation(work);
		break;
	case DO_WAIT:
		await_value(work);
		break;
	case DO_WRITE:
		write_value(work);
		break;
	case DO_FOLLOW:
		await_mark(work->mark);
		break;
	default:
		call_back(work);
	}
}
