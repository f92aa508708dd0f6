// SPDX-License-Identifier: MIT
/*
 * Windows. A view of a part keeps the window's memory, even after its communicator is closed.
 *
 * A forked child inherits the views, but the library frees the memory when the ranks have closed
 * the window. So such children also inherit the write end of a pipe, and a rank puts off closing
 * the window until that pipe has no writer left.
 */
#include "binding.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

struct shared_window {
	struct berth_window *window;
	int pipe[2];
	SLIST_ENTRY(shared_window) next;
};

/* The windows that Python has closed, and that a forked child was still viewing. */
static SLIST_HEAD(, shared_window) left_to_children;

static bool any_handle_is_being_freed(void)
{
	const struct handle *handle;

	LIST_FOREACH(handle, &all_handles, in_process)
		if (handle->is_being_freed && !handle->parent)
			return true;
	return false;
}

/* A window must not be closed while another thread is closing its communicator. */
static void close_windows_of_children(void)
{
	struct shared_window **at = &SLIST_FIRST(&left_to_children), *shared;

	if (!*at || any_handle_is_being_freed())
		return;
	while ((shared = *at)) {
		struct pollfd hang_up = { .fd = shared->pipe[0] };

		if (poll(&hang_up, 1, 0) != 1) {
			at = &SLIST_NEXT(shared, next);
			continue;
		}
		*at = SLIST_NEXT(shared, next);
		berth_window_close(shared->window);
		close(shared->pipe[0]);
		free(shared);
	}
}

static void close_window(struct handle *handle)
{
	struct shared_window *shared = handle->shared_window;

	if (!shared) {
		berth_window_close(handle->pointer);
		return;
	}
	close(shared->pipe[1]);
	SLIST_INSERT_HEAD(&left_to_children, shared, next);
	close_windows_of_children();
}

static const struct kind window_kind = { .name = "window", .close = close_window };

static DEFINE_CONVERTER(window);

/* It runs before a fork. If there is no pipe to be had, a view that never goes keeps the window. */
static PyObject *share_viewed_windows(PyObject *module, PyObject *args)
{
	struct handle *handle;

	close_windows_of_children();
	LIST_FOREACH(handle, &all_handles, in_process) {
		struct shared_window *shared;

		if (handle->kind != &window_kind || !handle->views || handle->shared_window)
			continue;
		shared = malloc(sizeof(*shared));
		if (shared && !pipe2(shared->pipe, O_CLOEXEC)) {
			shared->window = handle->pointer;
			handle->shared_window = shared;
		} else {
			free(shared);
			handle->views++;
		}
	}
	Py_RETURN_NONE;
}

/* The last argument may be the address of device memory, which the caller keeps alive. */
static PyObject *window_create(PyObject *module, PyObject *args)
{
	struct berth_window_opts opts = { .size = sizeof(opts) };
	struct berth_window *window;
	struct handle *comm = NULL;
	int64_t timeout_ns;
	unsigned long long memory = 0;
	uint64_t bytes;

	if (!PyArg_ParseTuple(args, "O&O&O&O&O&|K", to_comm, &comm, to_u64, &bytes, to_u32,
			      &opts.flags, to_u32, &opts.signals, to_timeout, &timeout_ns, &memory))
		return refuse(comm);
	close_windows_of_children();
	opts.flags |= BERTH_WINDOW_OUTLIVES_COMM;
	opts.memory = (void *)memory; /* NOLINT(performance-no-int-to-ptr) */
	if (WAIT(comm, timeout_ns,
		 berth_window_create(comm->pointer, bytes, &opts, SLICE, &window)))
		return NULL;
	return handle_new(&window_kind, window, comm);
}

/* Returns a view of the part, or None if there is no direct access, and the part's size. */
static PyObject *window_part(PyObject *module, PyObject *args)
{
	struct handle *window;
	size_t bytes;
	void *data;
	int peer, ret;

	if (!PyArg_ParseTuple(args, "O&i", to_window, &window, &peer))
		return NULL;
	ret = berth_window_part(window->pointer, peer, &data, &bytes);
	if (ret)
		return raise_error(ret);
	if (!bytes)
		data = window; /* any address will do */
	if (!data || berth_window_memory(window->pointer, peer) != BERTH_MEMORY_HOST)
		return Py_BuildValue("On", Py_None, bytes);
	return Py_BuildValue("Nn", view_new(window, data, bytes, false), bytes);
}

/* With an operation of 0 there is no signal. */
static PyObject *window_put(PyObject *module, PyObject *args)
{
	uint64_t offset, value;
	Py_buffer data = { 0 };
	struct handle *window;
	int64_t timeout_ns;
	int peer, op, ret;
	uint32_t index;

	if (!PyArg_ParseTuple(args, "O&O&iO&O&iO&O&", to_window, &window, to_input, &data, &peer,
			      to_u64, &offset, to_u32, &index, &op, to_u64, &value, to_timeout,
			      &timeout_ns))
		return NULL;
	ret = WAIT(window, timeout_ns,
		   op ? berth_window_put_signal(window->pointer, peer, offset, data.buf, data.len,
						index, op, value, NULL, SLICE)
		      : berth_window_put(window->pointer, peer, offset, data.buf, data.len, NULL,
					 SLICE));
	PyBuffer_Release(&data);
	return ret ? NULL : Py_NewRef(Py_None);
}

static PyObject *window_wait(PyObject *module, PyObject *args)
{
	struct handle *window;
	uint64_t value, seen;
	int64_t timeout_ns;
	uint32_t index;
	int peer;

	if (!PyArg_ParseTuple(args, "O&iO&O&O&", to_window, &window, &peer, to_u32, &index, to_u64,
			      &value, to_timeout, &timeout_ns) ||
	    WAIT(window, timeout_ns,
		 berth_window_wait(window->pointer, peer, index, value, &seen, NULL, SLICE)))
		return NULL;
	return PyLong_FromUnsignedLongLong(seen);
}

static PyObject *window_info(PyObject *module, PyObject *args)
{
	struct berth_window_info info = { .size = sizeof(info) };
	struct handle *window;

	if (!PyArg_ParseTuple(args, "O&", to_window, &window) ||
	    CALL(window, berth_window_get_info(window->pointer, &info)))
		return NULL;
	return Py_BuildValue("INiI", info.flags, text_from(info.fallbacks), info.node,
			     info.signals);
}

PyMethodDef window_functions[] = {
	FUNCTION(share_viewed_windows),
	FUNCTION(window_create),
	FUNCTION(window_part),
	FUNCTION(window_put),
	FUNCTION(window_wait),
	FUNCTION(window_info),
	{ 0 },
};
