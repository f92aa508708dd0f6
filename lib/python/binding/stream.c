// SPDX-License-Identifier: MIT
/*
 * Operations on GPU streams: messages, and the errors and timeouts of all of them.
 *
 * Queueing one may block in the driver, so it releases the GIL. Other code may block there with the
 * GIL held, until a stream moves on. So the watchdog needs no GIL to release the streams.
 */
#include "binding.h"

#include <unistd.h>

#define WATCH_TICK_US 25000

int to_stream(PyObject *object, void *value)
{
	struct stream *stream = value;
	unsigned long long address;

	if (!PyArg_Parse(object, "(KO&)", &address, to_timeout, &stream->timeout_ns))
		return 0;
	stream->opts = (struct berth_op_opts){
		.size = sizeof(stream->opts),
		.flags = BERTH_OP_DEVICE_MEMORY | BERTH_OP_STREAM,
		.stream = (void *)address, /* NOLINT(performance-no-int-to-ptr) */
	};
	return 1;
}

void set_stream_deadline(struct handle *comm, const struct stream *stream)
{
	int64_t deadline = stream->timeout_ns < 0 ? INT64_MAX : now_ns() + stream->timeout_ns;

	__atomic_store_n(&comm->watch.deadline, deadline, __ATOMIC_RELEASE);
}

/* A failure is returned only when nothing is pending, or once the communicator is stopped. */
static int poll_for_failure(struct berth_comm *comm)
{
	struct berth_comm_info info = { .size = sizeof(info) };
	int ret = berth_comm_synchronize(comm, 0);

	if (ret != -ETIMEDOUT || berth_comm_get_info(comm, &info) ||
	    !(info.flags & BERTH_COMM_HAS_STREAM_ERROR))
		return ret;
	berth_comm_stop(comm);
	return berth_comm_synchronize(comm, 0);
}

/* It needs no GIL. Returns whether operations are pending. The first failure stays in @comm. */
static bool poll_streams(struct handle *comm)
{
	struct stream_watch *watch = &comm->watch;
	bool is_pending, is_late;
	int ret;

	pthread_mutex_lock(&watch->lock);
	ret = poll_for_failure(comm->pointer);
	is_pending = ret == -ETIMEDOUT || ret == -EINTR;
	is_late = is_pending && now_ns() > __atomic_load_n(&watch->deadline, __ATOMIC_ACQUIRE);
	if (ret && (is_late || !is_pending) && !watch->error) {
		watch->error_text = strdup(berth_last_error());
		__atomic_store_n(&watch->error, is_late ? -ETIMEDOUT : ret, __ATOMIC_RELEASE);
		berth_comm_stop(comm->pointer);
	}
	pthread_mutex_unlock(&watch->lock);
	return is_pending;
}

static bool has_failed(const struct handle *comm)
{
	return __atomic_load_n(&comm->watch.error, __ATOMIC_ACQUIRE);
}

static int watch_streams(struct handle *comm)
{
	while (!__atomic_load_n(&comm->watch.is_stopped, __ATOMIC_ACQUIRE) && !has_failed(comm)) {
		usleep(WATCH_TICK_US);
		poll_streams(comm);
	}
	return 0;
}

static PyObject *raise_failure(const struct handle *comm)
{
	const struct stream_watch *watch = &comm->watch;

	return raise_with_text(watch->error, watch->error_text ?: strerror(-watch->error));
}

/* Returns whether operations on streams are pending, or raises the first failure of any. */
static PyObject *comm_poll_streams(PyObject *module, PyObject *args)
{
	struct handle *comm;
	int is_pending;

	if (!PyArg_ParseTuple(args, "O&", to_comm, &comm))
		return NULL;
	is_pending = CALL(comm, poll_streams(comm));
	if (is_pending < 0)
		return NULL;
	return has_failed(comm) ? raise_failure(comm) : PyBool_FromLong(is_pending);
}

/* Waits until the communicator is closed, or an operation on a stream has failed or is late. */
static PyObject *comm_watch_streams(PyObject *module, PyObject *args)
{
	struct handle *comm;

	if (!PyArg_ParseTuple(args, "O&", to_comm, &comm) || CALL(comm, watch_streams(comm)))
		return NULL;
	Py_RETURN_NONE;
}

static int queue_message(struct berth_comm *comm, bool sends, int peer, const Py_buffer *data,
			 const struct berth_op_opts *opts, struct berth_request **request)
{
	if (request)
		return sends ? berth_isend(comm, peer, data->buf, data->len, opts, request)
			     : berth_irecv(comm, peer, data->buf, data->len, opts, request);
	return sends ? berth_send(comm, peer, data->buf, data->len, opts, BERTH_FOREVER)
		     : berth_recv(comm, peer, data->buf, data->len, NULL, opts, BERTH_FOREVER);
}

/*
 * Returns a Request if one is asked for. Otherwise the message holds the stream, and the caller
 * keeps its buffer alive.
 */
static PyObject *start_message(PyObject *args, bool sends)
{
	struct operation *op = operation_new();
	int peer, tag, has_request, ret = -1;
	struct handle *comm = NULL;
	struct stream stream;

	if (!op)
		return NULL;
	if (PyArg_ParseTuple(args, "O&O&iiO&p", to_comm, &comm, sends ? to_input : to_output,
			     &op->send, &peer, &tag, to_stream, &stream, &has_request)) {
		stream.opts.tag = tag;
		if (!sends && !has_request)
			stream.opts.flags |= BERTH_OP_EXACT_LENGTH;
		set_stream_deadline(comm, &stream);
		ret = CALL(comm, queue_message(comm->pointer, sends, peer, &op->send, &stream.opts,
					       has_request ? &op->request : NULL));
	}
	return request_new(comm, op, ret);
}

static PyObject *stream_send(PyObject *module, PyObject *args)
{
	return start_message(args, true);
}

static PyObject *stream_recv(PyObject *module, PyObject *args)
{
	return start_message(args, false);
}

PyMethodDef stream_functions[] = {
	FUNCTION(comm_poll_streams),
	FUNCTION(comm_watch_streams),
	FUNCTION(stream_send),
	FUNCTION(stream_recv),
	{ 0 },
};
