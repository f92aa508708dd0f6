// SPDX-License-Identifier: MIT
/*
 * The Handle type, which owns one of the library's handles.
 *
 * Any thread may close it at any time. The library's handle is freed once no call is using it and
 * no view of its memory is left.
 */
#include "binding.h"

#include <unistd.h>

#define PAUSE_US 100

PyTypeObject *handle_type;
struct handle_list all_handles;

void pause_without_gil(void)
{
	PyThreadState *thread = PyEval_SaveThread();

	usleep(PAUSE_US);
	PyEval_RestoreThread(thread);
}

PyObject *handle_new(const struct kind *kind, void *pointer, struct handle *parent)
{
	struct handle *handle = (struct handle *)PyType_GenericAlloc(handle_type, 0);

	if (!handle) {
		kind->close(&(struct handle){ .pointer = pointer });
		return NULL;
	}
	handle->kind = kind;
	handle->pointer = pointer;
	handle->parent = (struct handle *)Py_XNewRef((PyObject *)parent);
	STAILQ_INIT(&handle->orphans);
	pthread_mutex_init(&handle->watch.lock, NULL);
	LIST_INSERT_HEAD(&all_handles, handle, in_process);
	return (PyObject *)handle;
}

bool handle_check_open(const struct handle *handle)
{
	for (; handle; handle = handle->parent) {
		if (handle->is_closed) {
			PyErr_Format(PyExc_ValueError, "the %s is closed", handle->kind->name);
			return false;
		}
	}
	return true;
}

struct handle *handle_get(PyObject *object, const struct kind *kind)
{
	struct handle *handle = (struct handle *)object;

	if (!Py_IS_TYPE(object, handle_type) || handle->kind != kind) {
		PyErr_Format(PyExc_TypeError, "%R is not the handle of a %s", object, kind->name);
		return NULL;
	}
	return handle_check_open(handle) ? handle : NULL;
}

/*
 * Freeing a communicator may wait for the network, so it releases the GIL. A child is freed with
 * the GIL held, which keeps its parent from being freed at the same time.
 */
static void free_if_unused(struct handle *handle)
{
	PyThreadState *thread;

	while (handle->parent && handle->parent->is_being_freed)
		pause_without_gil();
	if (!handle->is_closed || handle->calls || handle->views || !handle->pointer ||
	    handle->is_being_freed)
		return;
	handle->is_being_freed = true;
	thread = handle->parent ? NULL : PyEval_SaveThread();
	handle->kind->close(handle);
	if (thread)
		PyEval_RestoreThread(thread);
	handle->pointer = NULL;
	handle->is_being_freed = false;
	orphans_free(handle);
}

void handle_enter(struct handle *handle)
{
	for (; handle; handle = handle->parent)
		handle->calls++;
}

void handle_leave(struct handle *handle)
{
	handle->calls--;
	for (struct handle *parent = handle->parent; parent; parent = parent->parent)
		parent->calls--;
	if (handle->kind->has_callbacks)
		free_if_unused(handle);
}

void handle_count_running(struct handle *handle, int change)
{
	for (; handle; handle = handle->parent)
		__atomic_add_fetch(&handle->calls_in_library, change, __ATOMIC_ACQ_REL);
}

void handle_drop_view(struct handle *handle)
{
	if (--handle->views)
		return;
	if (handle->is_closed)
		free_if_unused(handle);
	else if (handle->kind->unviewed)
		handle->kind->unviewed(handle);
}

static struct handle *find_open_child(const struct handle *parent)
{
	struct handle *handle;

	LIST_FOREACH(handle, &all_handles, in_process)
		if (handle->parent == parent && !handle->is_closed)
			break;
	return handle;
}

/* A waiting thread sees that the handle is closed when its slice ends or it is stopped. */
static void end_calls(struct handle *handle)
{
	handle->is_closed = true;
	if (handle->calls && handle->kind->stop)
		handle->kind->stop(handle);
	while (handle->calls && !handle->kind->has_callbacks)
		pause_without_gil();
}

static void finish_closing(struct handle *handle)
{
	if (handle->views && handle->kind->leave)
		handle->kind->leave(handle);
	free_if_unused(handle);
}

static void close_handle(struct handle *handle)
{
	struct handle *child;

	if (handle->is_closed)
		return;
	/* This keeps a view that goes meanwhile from freeing the handle before its children. */
	handle->views++;
	end_calls(handle);
	while ((child = find_open_child(handle))) {
		Py_INCREF((PyObject *)child);
		end_calls(child);
		finish_closing(child);
		Py_DECREF((PyObject *)child);
	}
	handle->views--;
	finish_closing(handle);
}

static PyObject *close_method(PyObject *self, PyObject *unused)
{
	close_handle((struct handle *)self);
	Py_RETURN_NONE;
}

static PyObject *is_closed(PyObject *self, void *unused)
{
	return PyBool_FromLong(((struct handle *)self)->is_closed);
}

static void dealloc(PyObject *self)
{
	struct handle *handle = (struct handle *)self;

	LIST_REMOVE(handle, in_process);
	close_handle(handle);
	Py_XDECREF((PyObject *)handle->parent);
	PyObject_Free(self);
	Py_DECREF((PyObject *)handle_type);
}

/* The threads that were making calls do not exist in the child. */
static void forget_other_threads(void)
{
	struct handle *handle;

	LIST_FOREACH(handle, &all_handles, in_process) {
		if (handle->is_being_freed)
			handle->pointer = NULL;
		handle->is_being_freed = false;
		handle->waiting_threads = 0;
		/* The thread that forks may be in a callback, and that call goes on. */
		if (!handle->kind->has_callbacks)
			handle->calls = handle->calls_in_library = 0;
	}
}

/*
 * Runs after the interpreter has gone. Closing delivers what was sent, and tells the peers that
 * this was no crash. A daemon thread may still be in a call, or be reading a view.
 */
static void close_at_exit(void)
{
	struct handle *handle;

	/* A child is newer than its parent, so it comes first. */
	LIST_FOREACH(handle, &all_handles, in_process) {
		if (!handle->kind->stop || !handle->pointer || handle->is_being_freed)
			continue;
		if (__atomic_load_n(&handle->calls_in_library, __ATOMIC_ACQUIRE))
			handle->kind->stop(handle);
		while (__atomic_load_n(&handle->calls_in_library, __ATOMIC_ACQUIRE))
			usleep(PAUSE_US);
		if (!handle->views)
			handle->kind->close(handle);
	}
	LIST_INIT(&all_handles);
}

static PyMethodDef methods[] = {
	{ "close", close_method, METH_NOARGS, NULL },
	{ 0 },
};

static PyGetSetDef properties[] = { { .name = "closed", .get = is_closed }, { 0 } };

static PyType_Slot slots[] = {
	{ Py_tp_dealloc, dealloc },
	{ Py_tp_methods, methods },
	{ Py_tp_getset, properties },
	{ 0 },
};

static PyType_Spec spec = {
	.name = "berth._core.Handle",
	.basicsize = sizeof(struct handle),
	.flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
	.slots = slots,
};

int handles_init(PyObject *module)
{
	if (pthread_atfork(NULL, NULL, forget_other_threads) || Py_AtExit(close_at_exit)) {
		PyErr_SetString(PyExc_ImportError,
				"cannot register berth's fork and exit handlers");
		return -1;
	}
	handle_type = (PyTypeObject *)PyType_FromSpec(&spec);
	return handle_type ? PyModule_AddType(module, handle_type) : -1;
}
