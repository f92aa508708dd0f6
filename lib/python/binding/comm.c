// SPDX-License-Identifier: MIT
/* Communicators: joining, groups, recovery and messages. */
#include "binding.h"

static void close_comm(struct handle *handle)
{
	berth_comm_close(handle->pointer);
	free(handle->watch.error_text);
}

static void stop_comm(struct handle *handle)
{
	__atomic_store_n(&handle->watch.is_stopped, true, __ATOMIC_RELEASE);
	berth_comm_stop(handle->pointer);
}

static const struct kind comm_kind = { .name = "communicator",
				       .close = close_comm,
				       .stop = stop_comm };

DEFINE_CONVERTER(comm);

struct store {
	struct berth_store callbacks;
	PyObject *set, *get; /* None if there is no store */
	struct callback_error error;
};

static int store_set(void *arg, const char *key, const char *value)
{
	PyGILState_STATE gil = PyGILState_Ensure();
	struct store *store = arg;
	PyObject *result = PyObject_CallFunction(store->set, "ss", key, value);
	int ret = result ? 0 : -EIO;

	if (!result)
		callback_error_save(&store->error);
	Py_XDECREF(result);
	PyGILState_Release(gil);
	return ret;
}

static int store_get(void *arg, const char *key, char *value)
{
	PyGILState_STATE gil = PyGILState_Ensure();
	struct store *store = arg;
	PyObject *result = PyObject_CallFunction(store->get, "s", key);
	const char *text = NULL;
	Py_ssize_t length = 0;
	int ret = -EIO;

	if (result && PyArg_Parse(result, "z#", &text, &length)) {
		length = Py_MIN(length, BERTH_STORE_VALUE_MAX);
		if (text)
			memcpy(value, text, length);
		ret = text ? (int)length : -ENOENT;
	} else {
		callback_error_save(&store->error);
	}
	Py_XDECREF(result);
	PyGILState_Release(gil);
	return ret;
}

static const struct berth_store *callbacks_of(struct store *store)
{
	store->callbacks = (struct berth_store){
		.size = sizeof(store->callbacks), .set = store_set, .get = store_get, .arg = store
	};
	return store->set == Py_None ? NULL : &store->callbacks;
}

/* @comm is NULL if the call has failed. The store's own exception replaces the library's. */
static PyObject *joined(struct berth_comm *comm, struct store *store)
{
	PyObject *handle = comm ? handle_new(&comm_kind, comm, NULL) : NULL;

	if (callback_error_raise(&store->error))
		Py_CLEAR(handle);
	return handle;
}

static PyObject *comm_join(PyObject *module, PyObject *args)
{
	struct berth_comm_opts opts = { .size = sizeof(opts) };
	struct store store = { 0 };
	struct berth_comm *comm = NULL;
	struct handle *none = NULL;
	int64_t timeout_ns;
	int is_running;

	if (!PyArg_ParseTuple(args, "pO&zzzzziiO&iOOO&|i", &is_running, to_u32, &opts.flags,
			      &opts.job, &opts.group, &opts.key, &opts.socket_dir, &opts.address,
			      &opts.rank, &opts.ranks, to_timeout, &opts.spin_ns, &opts.node,
			      &store.set, &store.get, to_timeout, &timeout_ns, &opts.gpu))
		return NULL;
	opts.store = callbacks_of(&store);
	WAIT_WHOLE(none, timeout_ns,
		   is_running ? berth_comm_join_running(&opts, SLICE, &comm)
			      : berth_comm_join(&opts, SLICE, &comm));
	return joined(comm, &store);
}

static PyObject *launch_info(PyObject *module, PyObject *args)
{
	struct berth_launch_info info = { .size = sizeof(info) };
	int ret = berth_launch_get_info(&info);

	if (ret)
		return ret == -ENOENT ? Py_NewRef(Py_None) : raise_error(ret);
	return Py_BuildValue("iii", info.rank, info.ranks, info.local_rank);
}

static PyObject *comm_split(PyObject *module, PyObject *args)
{
	struct berth_comm *group = NULL;
	struct handle *comm = NULL;
	int64_t timeout_ns;
	int color, key;

	if (!PyArg_ParseTuple(args, "O&iiO&", to_comm, &comm, &color, &key, to_timeout,
			      &timeout_ns))
		return refuse(comm);
	if (WAIT(comm, timeout_ns, berth_comm_split(comm->pointer, color, key, SLICE, &group)))
		return NULL;
	return group ? handle_new(&comm_kind, group, NULL) : Py_NewRef(Py_None);
}

/* Calls @make with a list of ranks, which is an array of int. */
static PyObject *make_from_ranks(PyObject *args, typeof(berth_comm_create_group) *make)
{
	struct berth_comm *made = NULL;
	Py_buffer ranks = { 0 };
	struct handle *comm;
	int64_t timeout_ns;

	if (!PyArg_ParseTuple(args, "O&O&O&", to_comm, &comm, to_input, &ranks, to_timeout,
			      &timeout_ns))
		return NULL;
	WAIT(comm, timeout_ns,
	     make(comm->pointer, ranks.buf, (int)(ranks.len / sizeof(int)), SLICE, &made));
	PyBuffer_Release(&ranks);
	return made ? handle_new(&comm_kind, made, NULL) : NULL;
}

static PyObject *comm_create_group(PyObject *module, PyObject *args)
{
	return make_from_ranks(args, berth_comm_create_group);
}

static PyObject *comm_shrink(PyObject *module, PyObject *args)
{
	return make_from_ranks(args, berth_comm_shrink);
}

/* The ranks to leave out are an array of int. */
static PyObject *comm_grow(PyObject *module, PyObject *args)
{
	struct berth_grow_opts opts = { .size = sizeof(opts) };
	struct berth_comm *grown = NULL;
	struct store store = { 0 };
	Py_buffer ranks = { 0 };
	struct handle *comm;
	int64_t timeout_ns;

	if (!PyArg_ParseTuple(args, "O&O&iO&OOO&", to_comm, &comm, to_input, &ranks,
			      &opts.newcomers, to_timeout, &opts.wait_ns, &store.set, &store.get,
			      to_timeout, &timeout_ns))
		return NULL;
	opts.leave_out = ranks.buf;
	opts.leave_out_count = (int)(ranks.len / sizeof(int));
	opts.store = callbacks_of(&store);
	WAIT(comm, timeout_ns, berth_comm_grow(comm->pointer, &opts, SLICE, &grown));
	PyBuffer_Release(&ranks);
	return joined(grown, &store);
}

static PyObject *comm_newcomers(PyObject *module, PyObject *args)
{
	struct store store = { 0 };
	const struct berth_store *callbacks;
	struct handle *comm;
	int count;

	if (!PyArg_ParseTuple(args, "O&OO", to_comm, &comm, &store.set, &store.get))
		return NULL;
	callbacks = callbacks_of(&store);
	count = CALL(comm, berth_comm_newcomers(comm->pointer, callbacks));
	return callback_error_raise(&store.error) || count < 0 ? NULL : PyLong_FromLong(count);
}

/* Returns a rank's previous number, which is -1 for a newcomer, and its original one. */
static PyObject *comm_earlier_ranks(PyObject *module, PyObject *args)
{
	struct handle *comm;
	int rank, original;

	if (!PyArg_ParseTuple(args, "O&i", to_comm, &comm, &rank) || !handle_check_open(comm))
		return NULL;
	original = berth_comm_original_rank(comm->pointer, rank);
	if (original < 0)
		return raise_error(original);
	return Py_BuildValue("ii", Py_MAX(berth_comm_previous_rank(comm->pointer, rank), -1),
			     original);
}

static PyObject *comm_rank(PyObject *module, PyObject *args)
{
	struct handle *comm;

	if (!PyArg_ParseTuple(args, "O&", to_comm, &comm))
		return NULL;
	return Py_BuildValue("ii", berth_comm_rank(comm->pointer), berth_comm_ranks(comm->pointer));
}

static PyObject *comm_info(PyObject *module, PyObject *args)
{
	struct berth_comm_info info = { .size = sizeof(info) };
	struct handle *comm;

	if (!PyArg_ParseTuple(args, "O&", to_comm, &comm) ||
	    CALL(comm, berth_comm_get_info(comm->pointer, &info)))
		return NULL;
	return Py_BuildValue("IKsNi", info.flags, (unsigned long long)info.shared_bytes, info.isa,
			     text_from(info.fallbacks), info.node);
}

static PyObject *comm_peer(PyObject *module, PyObject *args)
{
	struct berth_peer_info info = { .size = sizeof(info) };
	struct handle *comm;
	int peer;

	if (!PyArg_ParseTuple(args, "O&i", to_comm, &comm, &peer) ||
	    CALL(comm, berth_comm_peer(comm->pointer, peer, &info)))
		return NULL;
	return Py_BuildValue("IsNiii", info.state, info.transport, text_from(info.reason), info.pid,
			     info.node, info.host);
}

static PyObject *start_message(PyObject *args, bool sends)
{
	struct berth_op_opts opts = { .size = sizeof(opts) };
	struct operation *op = operation_new();
	struct handle *comm = NULL;
	Py_buffer *data;
	int peer, ret = 0;

	if (!op)
		return NULL;
	data = sends ? &op->send : &op->recv;
	if (PyArg_ParseTuple(args, "O&O&ii", to_comm, &comm, sends ? to_input : to_output, data,
			     &peer, &opts.tag) &&
	    handle_check_open(comm))
		ret = sends ? berth_isend(comm->pointer, peer, data->buf, data->len, &opts,
					  &op->request)
			    : berth_irecv(comm->pointer, peer, data->buf, data->len, &opts,
					  &op->request);
	return request_new(comm, op, ret);
}

static PyObject *comm_isend(PyObject *module, PyObject *args)
{
	return start_message(args, true);
}

static PyObject *comm_irecv(PyObject *module, PyObject *args)
{
	return start_message(args, false);
}

static PyObject *comm_probe(PyObject *module, PyObject *args)
{
	struct berth_status status = { .size = sizeof(status) };
	struct berth_op_opts opts = { .size = sizeof(opts) };
	struct handle *comm;
	int64_t timeout_ns;
	int peer;

	if (!PyArg_ParseTuple(args, "O&iiO&", to_comm, &comm, &peer, &opts.tag, to_timeout,
			      &timeout_ns) ||
	    WAIT(comm, timeout_ns, berth_probe(comm->pointer, peer, &status, &opts, SLICE)))
		return NULL;
	return status_from(&status);
}

static PyObject *comm_flush(PyObject *module, PyObject *args)
{
	struct handle *comm;
	int64_t timeout_ns;
	int peer;

	if (!PyArg_ParseTuple(args, "O&iO&", to_comm, &comm, &peer, to_timeout, &timeout_ns) ||
	    WAIT(comm, timeout_ns, berth_flush(comm->pointer, peer, SLICE)))
		return NULL;
	Py_RETURN_NONE;
}

PyMethodDef comm_functions[] = {
	FUNCTION(comm_join),	      FUNCTION(launch_info),
	FUNCTION(comm_split),	      FUNCTION(comm_create_group),
	FUNCTION(comm_rank),	      FUNCTION(comm_info),
	FUNCTION(comm_peer),	      FUNCTION(comm_isend),
	FUNCTION(comm_irecv),	      FUNCTION(comm_probe),
	FUNCTION(comm_flush),	      FUNCTION(comm_shrink),
	FUNCTION(comm_grow),	      FUNCTION(comm_newcomers),
	FUNCTION(comm_earlier_ranks), { 0 },
};
