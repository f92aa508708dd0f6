// SPDX-License-Identifier: MIT
/*
 * Passing the library's log to a Python function.
 *
 * The library logs on any thread and with its locks held, where waiting for the GIL could deadlock.
 * So each message becomes a pending call, which Python runs on its main thread.
 */
#include "binding.h"

struct record {
	enum berth_log_level level;
	char message[];
};

static PyObject *receiver;

static int deliver(void *arg)
{
	struct record *record = arg;
	PyObject *result = NULL;

	if (receiver)
		result = PyObject_CallFunction(receiver, "iy", record->level, record->message);
	free(record);
	Py_XDECREF(result);
	return PyErr_Occurred() ? -1 : 0;
}

static void queue_message(void *context, enum berth_log_level level, const char *message)
{
	size_t bytes = strlen(message) + 1;
	struct record *record = malloc(sizeof(*record) + bytes);

	if (!record)
		return;
	record->level = level;
	memcpy(record->message, message, bytes);
	if (Py_AddPendingCall(deliver, record))
		free(record);
}

static PyObject *log_set(PyObject *module, PyObject *args)
{
	PyObject *function;

	if (!PyArg_ParseTuple(args, "O", &function))
		return NULL;
	Py_CLEAR(receiver);
	if (function != Py_None)
		receiver = Py_NewRef(function);
	berth_log_set(receiver ? queue_message : NULL, NULL);
	Py_RETURN_NONE;
}

PyMethodDef log_functions[] = { FUNCTION(log_set), { 0 } };
