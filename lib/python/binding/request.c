// SPDX-License-Identifier: MIT
/*
 * The Request type. An operation holds its buffers until the library has ended it.
 *
 * If its Request is dropped before that, it goes on as an orphan of its communicator, which frees
 * it during a later call.
 */
#include "binding.h"

#define ORPHANS_TESTED_PER_START 2

struct request {
	PyObject ob_base;
	struct handle *comm;
	struct operation *operation; /* NULL once it has ended */
	bool has_waiter;
	struct berth_status status;
	PyObject *error; /* the exception with which it ended, or NULL */
};

static PyTypeObject *request_type;

struct operation *operation_new(void)
{
	struct operation *operation = PyMem_Calloc(1, sizeof(*operation));

	if (!operation)
		PyErr_NoMemory();
	return operation;
}

static void operation_free(struct operation *operation)
{
	PyBuffer_Release(&operation->send);
	PyBuffer_Release(&operation->recv);
	PyMem_Free(operation);
}

void orphans_free(struct handle *comm)
{
	struct operation *orphan;

	while ((orphan = STAILQ_FIRST(&comm->orphans))) {
		STAILQ_REMOVE_HEAD(&comm->orphans, in_orphans);
		operation_free(orphan);
	}
}

static void free_or_orphan(struct handle *comm, struct operation *operation)
{
	if (!comm->is_closed)
		berth_request_test(&operation->request, NULL);
	if (operation->request && comm->pointer)
		STAILQ_INSERT_TAIL(&comm->orphans, operation, in_orphans);
	else
		operation_free(operation);
}

static void test_orphans(struct handle *comm)
{
	for (int i = 0; i < ORPHANS_TESTED_PER_START && !STAILQ_EMPTY(&comm->orphans); i++) {
		struct operation *orphan = STAILQ_FIRST(&comm->orphans);

		STAILQ_REMOVE_HEAD(&comm->orphans, in_orphans);
		free_or_orphan(comm, orphan);
	}
}

PyObject *request_new(struct handle *comm, struct operation *operation, int result)
{
	struct request *request;

	if (!operation->request) {
		PyObject *none = PyErr_Occurred() ? NULL : none_or_error(result);

		operation_free(operation);
		return none;
	}
	request = (struct request *)PyType_GenericAlloc(request_type, 0);
	if (!request) {
		free_or_orphan(comm, operation);
		return NULL;
	}
	request->comm = (struct handle *)Py_NewRef((PyObject *)comm);
	request->operation = operation;
	request->status.size = sizeof(request->status);
	test_orphans(comm);
	return (PyObject *)request;
}

PyObject *status_from(const struct berth_status *status)
{
	return Py_BuildValue("iKi", status->peer, (unsigned long long)status->bytes, status->tag);
}

/*
 * Takes the current exception, if there is one, as the result of a request that has just ended. Its
 * context is dropped, since the frames there may hold the request, and no collection would see
 * that.
 */
static void record_end(struct request *request)
{
	struct operation *operation = request->operation;
	PyObject *type, *traceback;

	request->operation = NULL;
	PyErr_Fetch(&type, &request->error, &traceback);
	PyErr_NormalizeException(&type, &request->error, &traceback);
	if (request->error)
		PyException_SetContext(request->error, NULL);
	Py_XDECREF(type);
	Py_XDECREF(traceback);
	operation_free(operation);
}

/* Each wait raises a new exception, since the saved one would keep its traceback's frames alive. */
static PyObject *result_of(const struct request *request)
{
	PyObject *args;

	if (!request->error)
		return status_from(&request->status);
	args = PyObject_GetAttrString(request->error, "args");
	if (args)
		PyErr_SetObject((PyObject *)Py_TYPE(request->error), args);
	Py_XDECREF(args);
	return NULL;
}

static bool become_waiter(struct request *request)
{
	if (request->has_waiter) {
		PyErr_SetString(PyExc_RuntimeError, "the request is being waited for already");
		return false;
	}
	request->has_waiter = true;
	return true;
}

/* Returns whether the request has ended. If not, an exception is set unless it is @harmless. */
static bool advance(struct request *request, int64_t timeout_ns, int harmless)
{
	struct operation *operation = request->operation;

	if (!operation)
		return true;
	if (!become_waiter(request))
		return false;
	RUN(WAIT_ON(request->comm, timeout_ns, .max_slice_ns = SLICE_NS, .harmless = harmless),
	    berth_request_wait(&operation->request, &request->status, SLICE));
	request->has_waiter = false;
	if (!operation->request)
		record_end(request);
	return !request->operation;
}

static PyObject *wait_method(PyObject *self, PyObject *timeout)
{
	struct request *request = (struct request *)self;
	int64_t timeout_ns;

	return to_timeout(timeout, &timeout_ns) && advance(request, timeout_ns, 0)
		       ? result_of(request)
		       : NULL;
}

static PyObject *done_method(PyObject *self, PyObject *unused)
{
	struct request *request = (struct request *)self;

	if (!request->has_waiter && advance(request, 0, -ETIMEDOUT))
		Py_RETURN_TRUE;
	return PyErr_Occurred() ? NULL : Py_NewRef(Py_False);
}

static PyObject *cancel_method(PyObject *self, PyObject *unused)
{
	struct request *request = (struct request *)self;
	int ret;

	if (!request->operation)
		Py_RETURN_FALSE;
	if (!handle_check_open(request->comm) || !become_waiter(request))
		return NULL;
	request->has_waiter = false;
	ret = berth_request_cancel(&request->operation->request);
	if (ret)
		return ret == -EALREADY || ret == -EBUSY ? Py_NewRef(Py_False) : raise_error(ret);
	raise_with_text(-ECANCELED, "the request was cancelled");
	record_end(request);
	Py_RETURN_TRUE;
}

/* Unlike done(), it does not ask the library. */
static PyObject *has_ended(PyObject *self, void *unused)
{
	return PyBool_FromLong(!((struct request *)self)->operation);
}

static void dealloc(PyObject *self)
{
	struct request *request = (struct request *)self;

	if (request->operation)
		free_or_orphan(request->comm, request->operation);
	Py_XDECREF(request->error);
	Py_DECREF((PyObject *)request->comm);
	PyObject_Free(self);
	Py_DECREF((PyObject *)request_type);
}

/* The requests are pending, and this thread is their waiter. */
static PyObject *wait_for_first(PyObject *tuple, size_t count, int64_t timeout_ns)
{
	struct berth_request **pointers = PyMem_Calloc(count, sizeof(*pointers));
	struct handle **comms = PyMem_Calloc(count, sizeof(*comms));
	struct berth_status status = { .size = sizeof(status) };
	struct wait set = {
		.handles = comms, .count = count, .timeout_ns = timeout_ns, .max_slice_ns = SLICE_NS
	};
	struct request *request;
	size_t index = count;

	if (pointers && comms) {
		for (size_t i = 0; i < count; i++) {
			request = (struct request *)PyTuple_GetItem(tuple, i);
			pointers[i] = request->operation->request;
			comms[i] = request->comm;
		}
		RUN(set, berth_request_wait_any(pointers, count, &index, &status, SLICE));
	} else {
		PyErr_NoMemory();
	}
	PyMem_Free(pointers);
	PyMem_Free(comms);
	if (index == count)
		return NULL;
	request = (struct request *)PyTuple_GetItem(tuple, index);
	request->status = status;
	record_end(request);
	return PyLong_FromSize_t(index);
}

/* Returns the index of a request that has ended, whether or not it has failed. */
static PyObject *wait_any(PyObject *module, PyObject *args)
{
	PyObject *tuple, *index = NULL;
	int64_t timeout_ns;
	Py_ssize_t taken;

	if (!PyArg_ParseTuple(args, "O!O&", &PyTuple_Type, &tuple, to_timeout, &timeout_ns))
		return NULL;
	for (taken = 0; taken < PyTuple_Size(tuple); taken++) {
		struct request *request = (struct request *)PyTuple_GetItem(tuple, taken);

		if (!Py_IS_TYPE((PyObject *)request, request_type))
			PyErr_Format(PyExc_TypeError, "%R is not a request", request);
		else if (!request->operation)
			index = PyLong_FromSsize_t(taken);
		else if (become_waiter(request))
			continue;
		break;
	}
	if (taken == PyTuple_Size(tuple))
		index = wait_for_first(tuple, taken, timeout_ns);
	while (taken--)
		((struct request *)PyTuple_GetItem(tuple, taken))->has_waiter = false;
	return index;
}

PyMethodDef request_functions[] = { FUNCTION(wait_any), { 0 } };

static PyMethodDef methods[] = {
	{ "wait", wait_method, METH_O, NULL },
	{ "done", done_method, METH_NOARGS, NULL },
	{ "cancel", cancel_method, METH_NOARGS, NULL },
	{ 0 },
};

static PyGetSetDef properties[] = { { .name = "ended", .get = has_ended }, { 0 } };

static PyType_Slot slots[] = {
	{ Py_tp_dealloc, dealloc },
	{ Py_tp_methods, methods },
	{ Py_tp_getset, properties },
	{ 0 },
};

static PyType_Spec spec = {
	.name = "berth._core.Request",
	.basicsize = sizeof(struct request),
	.flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
	.slots = slots,
};

int requests_init(PyObject *module)
{
	request_type = (PyTypeObject *)PyType_FromSpec(&spec);
	return request_type ? PyModule_AddType(module, request_type) : -1;
}
