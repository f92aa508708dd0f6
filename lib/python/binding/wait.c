// SPDX-License-Identifier: MIT
/*
 * Waiting without the GIL.
 *
 * A signal does not end a call that is spinning, or one on another thread. So a wait is cut into
 * slices, and Python's signal handlers run between them. They may close the handle.
 */
#include "binding.h"

#include <time.h>

int64_t now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * BERTH_SEC + now.tv_nsec;
}

/* Returns the time that is left, or BERTH_FOREVER. The first call starts the clock. */
static int64_t time_left(struct wait *wait)
{
	int64_t left;

	if (wait->timeout_ns <= 0)
		return wait->timeout_ns;
	if (!wait->deadline) {
		wait->deadline = now_ns() + wait->timeout_ns;
		return wait->timeout_ns;
	}
	left = wait->deadline - now_ns();
	return left > 0 ? left : 0;
}

/* The last view makes a call of its own, on whichever thread drops it. */
static bool check_unviewed(const struct handle *handle)
{
	if (!handle->views || !handle->kind->unviewed)
		return true;
	PyErr_Format(
		PyExc_BufferError,
		"the last message from the %s is still in use; delete every array and view of it first",
		handle->kind->name);
	return false;
}

/*
 * A thread keeps the GIL from one of its slices to the next. So it first pauses for those that are
 * waiting already, which would otherwise never find the handle free.
 */
static bool take_turn(struct wait *wait, struct handle *handle)
{
	bool lets_others_go = handle->waiting_threads && time_left(wait);

	while (handle_check_open(handle)) {
		if (!handle->kind->is_exclusive)
			return true;
		if (!handle->calls && !lets_others_go)
			return check_unviewed(handle);
		if (handle->calls && !time_left(wait)) {
			PyErr_Format(PyExc_TimeoutError,
				     "timed out while another thread was using the %s",
				     handle->kind->name);
			return false;
		}
		handle->waiting_threads++;
		pause_without_gil();
		handle->waiting_threads--;
		lets_others_go = false;
		if (PyErr_CheckSignals())
			return false;
	}
	return false;
}

bool wait_begin_slice(struct wait *wait)
{
	for (size_t i = 0; i < wait->count; i++)
		if (!take_turn(wait, wait->handles[i]))
			return false;
	wait->slice_ns = time_left(wait);
	if (wait->max_slice_ns && (uint64_t)wait->slice_ns > (uint64_t)wait->max_slice_ns)
		wait->slice_ns = wait->max_slice_ns;
	for (size_t i = 0; i < wait->count; i++) {
		handle_enter(wait->handles[i]);
		handle_count_running(wait->handles[i], 1);
	}
	wait->thread = PyEval_SaveThread();
	return true;
}

static bool all_are_open(const struct wait *wait)
{
	for (size_t i = 0; i < wait->count; i++)
		if (!handle_check_open(wait->handles[i]))
			return false;
	return true;
}

bool wait_end_slice(struct wait *wait, int result)
{
	bool repeats =
		result == -EINTR || (result == -ETIMEDOUT && wait->slice_ns && time_left(wait));

	for (size_t i = 0; i < wait->count; i++)
		handle_count_running(wait->handles[i], -1);
	PyEval_RestoreThread(wait->thread);
	if (result < 0 && result != wait->harmless && !repeats && all_are_open(wait))
		raise_error(result);
	for (size_t i = 0; i < wait->count; i++)
		handle_leave(wait->handles[i]);
	/* The pending calls are the library's log, which may say why the wait is long. */
	return repeats && !PyErr_CheckSignals() && !Py_MakePendingCalls();
}

void callback_error_save(struct callback_error *error)
{
	if (error->type)
		PyErr_Clear();
	else
		PyErr_Fetch(&error->type, &error->value, &error->traceback);
}

bool callback_error_raise(struct callback_error *error)
{
	if (error->type)
		PyErr_Restore(error->type, error->value, error->traceback);
	return error->type;
}
