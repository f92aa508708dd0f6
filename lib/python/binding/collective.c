// SPDX-License-Identifier: MIT
/*
 * Starting collectives. The lengths come from the buffers, and are checked against each other
 * here, so that no argument can make the library reach past a buffer.
 */
#include "binding.h"

struct collective {
	struct handle *handle;
	struct berth_comm *comm;
	int rank, ranks;
	const Py_buffer *send, *recv;
	int root, type, op;
	/* Lists of a count for each rank, in elements; or None for equal parts. */
	PyObject *send_counts, *recv_counts;
	size_t element_bytes;
	size_t *send_parts, *recv_parts; /* room for a size for each rank */
	struct berth_request **request;
	struct stream stream;
	bool has_reached_library;
};

/* On a stream it takes the blocking form, which returns once the collective is queued. */
#define START(call, name, ...)                                                                \
	((call)->has_reached_library = true,                                                  \
	 (call)->stream.opts.flags                                                            \
		 ? CALL((call)->handle,                                                       \
			berth_##name((call)->comm, __VA_ARGS__, &(call)->stream.opts, SLICE)) \
		 : berth_i##name((call)->comm, __VA_ARGS__, NULL, (call)->request))

static int check_length(const char *name, const Py_buffer *buffer, size_t bytes)
{
	if ((size_t)buffer->len == bytes)
		return 0;
	PyErr_Format(PyExc_ValueError, "the %s has %zd bytes, but the collective needs %zu", name,
		     buffer->len, bytes);
	return -1;
}

static int divide_equally(const struct collective *call, const char *name, const Py_buffer *buffer,
			  size_t *bytes)
{
	size_t elements = buffer->len / call->element_bytes;

	if (elements % call->ranks) {
		PyErr_Format(PyExc_ValueError,
			     "the %s's %zu elements cannot be divided among %d ranks", name,
			     elements, call->ranks);
		return -1;
	}
	for (int rank = 0; rank < call->ranks; rank++)
		bytes[rank] = buffer->len / call->ranks;
	return 0;
}

/* Gives the bytes of each rank's part of @buffer, which they must fill exactly. */
static int divide(const struct collective *call, const char *name, const Py_buffer *buffer,
		  PyObject *counts, size_t *bytes)
{
	size_t total = 0;

	if (counts == Py_None)
		return divide_equally(call, name, buffer, bytes);
	if (!PyList_Check(counts) || PyList_Size(counts) != call->ranks) {
		PyErr_Format(PyExc_ValueError, "the %s needs a count for each of %d ranks, not %R",
			     name, call->ranks, counts);
		return -1;
	}
	for (int rank = 0; rank < call->ranks; rank++) {
		PyObject *item = PyList_GetItem(counts, rank);
		uint64_t count;

		if (!item || !to_u64(item, &count))
			return -1;
		if (__builtin_mul_overflow(count, call->element_bytes, &bytes[rank]) ||
		    __builtin_add_overflow(total, bytes[rank], &total))
			return check_length(name, buffer, SIZE_MAX);
	}
	return check_length(name, buffer, total);
}

static int start_barrier(struct collective *call)
{
	return berth_ibarrier(call->comm, NULL, call->request);
}

static int start_broadcast(struct collective *call)
{
	const Py_buffer *buffer = call->rank == call->root ? call->send : call->recv;

	return START(call, broadcast, buffer->buf, buffer->len, call->root);
}

static int start_gather(struct collective *call)
{
	if (call->rank == call->root &&
	    check_length("output", call->recv, call->send->len * call->ranks))
		return -1;
	return START(call, gather, call->send->buf, call->recv->buf, call->send->len, call->root);
}

static int start_scatter(struct collective *call)
{
	if (call->rank == call->root &&
	    check_length("input", call->send, call->recv->len * call->ranks))
		return -1;
	return START(call, scatter, call->send->buf, call->recv->buf, call->recv->len, call->root);
}

static int start_allgather(struct collective *call)
{
	size_t *bytes = call->recv_parts;

	if (call->recv_counts == Py_None)
		return check_length("output", call->recv, call->send->len * call->ranks)
			       ?: START(call, allgather, call->send->buf, call->recv->buf,
					call->send->len);
	if (divide(call, "output", call->recv, call->recv_counts, bytes) ||
	    check_length("input", call->send, bytes[call->rank]))
		return -1;
	return START(call, allgatherv, call->send->buf, call->recv->buf, bytes, NULL);
}

static int start_reduce(struct collective *call)
{
	if (call->rank == call->root && check_length("output", call->recv, call->send->len))
		return -1;
	return START(call, reduce, call->send->buf, call->recv->buf,
		     call->send->len / call->element_bytes, call->type, call->op, call->root);
}

static int start_allreduce(struct collective *call)
{
	if (check_length("output", call->recv, call->send->len))
		return -1;
	return START(call, allreduce, call->send->buf, call->recv->buf,
		     call->send->len / call->element_bytes, call->type, call->op);
}

static int start_reduce_scatter(struct collective *call)
{
	size_t *counts = call->send_parts;

	if (divide(call, "input", call->send, call->send_counts, counts) ||
	    check_length("output", call->recv, counts[call->rank]))
		return -1;
	for (int rank = 0; rank < call->ranks; rank++)
		counts[rank] /= call->element_bytes;
	if (call->send_counts == Py_None)
		return START(call, reduce_scatter, call->send->buf, call->recv->buf, counts[0],
			     call->type, call->op);
	return START(call, reduce_scatterv, call->send->buf, call->recv->buf, counts, NULL,
		     call->type, call->op);
}

static int start_alltoall(struct collective *call)
{
	size_t *send_bytes = call->send_parts, *recv_bytes = call->recv_parts;

	if (divide(call, "input", call->send, call->send_counts, send_bytes) ||
	    divide(call, "output", call->recv, call->recv_counts, recv_bytes))
		return -1;
	return START(call, alltoall, call->send->buf, send_bytes, call->recv->buf, recv_bytes);
}

/* The library takes the place of a call that it finds invalid. */
PyObject *refuse(const struct handle *comm)
{
	struct berth_request *request;

	if (comm && !comm->is_closed)
		berth_iallreduce(comm->pointer, NULL, NULL, 0, 0, 0, NULL, &request);
	return NULL;
}

static int start_with_parts(struct collective *call, int (*start_call)(struct collective *))
{
	size_t few[2 * 64], count = 2 * (size_t)call->ranks;
	size_t *parts =
		count <= sizeof(few) / sizeof(*few) ? few : PyMem_Calloc(count, sizeof(*parts));
	int ret;

	if (!parts) {
		PyErr_NoMemory();
		return -1;
	}
	call->send_parts = parts;
	call->recv_parts = parts + call->ranks;
	ret = start_call(call);
	call->send_parts = call->recv_parts = NULL;
	if (parts != few)
		PyMem_Free(parts);
	return ret;
}

/*
 * The arguments are comm, send, recv, element bytes, type, op, root, send counts, recv counts and
 * stream. On a stream there is no Request, and the caller keeps the buffers alive.
 */
static PyObject *start(PyObject *args, int (*start_call)(struct collective *))
{
	struct collective call = { .send_counts = Py_None, .recv_counts = Py_None };
	struct operation *op = operation_new();
	struct handle *comm = NULL;
	uint32_t element_bytes = 1;
	int ret = -1;

	if (!op)
		return NULL;
	if (PyArg_ParseTuple(args, "O&|O&O&IiiiOOO&", to_comm, &comm, to_input, &op->send,
			     to_output, &op->recv, &element_bytes, &call.type, &call.op, &call.root,
			     &call.send_counts, &call.recv_counts, to_stream, &call.stream) &&
	    handle_check_open(comm)) {
		if (call.stream.opts.flags)
			set_stream_deadline(comm, &call.stream);
		call.handle = comm;
		call.comm = comm->pointer;
		call.rank = berth_comm_rank(call.comm);
		call.ranks = berth_comm_ranks(call.comm);
		call.send = &op->send;
		call.recv = &op->recv;
		call.element_bytes = berth_type_size(call.type) ?: element_bytes ?: 1;
		call.request = &op->request;
		ret = start_with_parts(&call, start_call);
	}
	if (ret && PyErr_Occurred() && !call.has_reached_library)
		refuse(comm);
	return request_new(comm, op, ret);
}

#define DEFINE_COLLECTIVE(name)                                 \
	static PyObject *name(PyObject *module, PyObject *args) \
	{                                                       \
		return start(args, start_##name);               \
	}

DEFINE_COLLECTIVE(barrier)
DEFINE_COLLECTIVE(broadcast)
DEFINE_COLLECTIVE(gather)
DEFINE_COLLECTIVE(scatter)
DEFINE_COLLECTIVE(allgather)
DEFINE_COLLECTIVE(reduce)
DEFINE_COLLECTIVE(allreduce)
DEFINE_COLLECTIVE(reduce_scatter)
DEFINE_COLLECTIVE(alltoall)

static PyObject *refuse_collective(PyObject *module, PyObject *args)
{
	struct handle *comm;

	if (!PyArg_ParseTuple(args, "O&", to_comm, &comm))
		return NULL;
	refuse(comm);
	Py_RETURN_NONE;
}

PyMethodDef collective_functions[] = {
	FUNCTION(barrier),
	FUNCTION(broadcast),
	FUNCTION(gather),
	FUNCTION(scatter),
	FUNCTION(allgather),
	FUNCTION(reduce),
	FUNCTION(allreduce),
	FUNCTION(reduce_scatter),
	FUNCTION(alltoall),
	FUNCTION(refuse_collective),
	{ 0 },
};
