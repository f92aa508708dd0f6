/* SPDX-License-Identifier: MIT */
/*
 * The extension module berth._core. It owns the library's handles, keeps memory alive for as long
 * as either side can reach it, and waits without the GIL. The package's Python code does the rest.
 *
 * Unless a comment says otherwise, everything here needs the GIL, and a function that fails has
 * set an exception.
 */
#ifndef BERTH_BINDING_H
#define BERTH_BINDING_H

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <errno.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include <berth.h>

/* handle.c */

struct handle;

struct kind {
	const char *name;
	void (*close)(struct handle *handle);
	/* Ends the calls that are waiting. A kind that has it is also closed when Python exits. */
	void (*stop)(struct handle *handle);
	/* Runs in place of close() while views keep the memory mapped. */
	void (*leave)(struct handle *handle);
	/* Runs when the last view has gone and the handle is still open. */
	void (*unviewed)(struct handle *handle);
	bool is_exclusive; /* the library allows one thread at a time */
	bool has_callbacks; /* so it may be closed from within one of its own calls */
};

/* An orphan is an operation that is still running after its Request was dropped. */
STAILQ_HEAD(operation_list, operation);

/* What is known of a communicator's operations on streams. It is used without the GIL. */
struct stream_watch {
	pthread_mutex_t lock; /* held from taking an error from the library until it is here */
	int64_t deadline; /* of the operation that was queued last, and so of all */
	bool is_stopped;
	int error; /* the first, which stays */
	char *error_text;
};

struct handle {
	PyObject ob_base;
	const struct kind *kind;
	void *pointer; /* the library's handle; NULL once it is freed */
	struct handle *parent; /* the communicator of a window or an exchange */
	LIST_ENTRY(handle) in_process;
	bool is_closed; /* no more calls may begin */
	bool is_being_freed; /* by a thread that has released the GIL */
	int calls; /* in progress, including those on its children */
	int calls_in_library; /* the same, but changed without the GIL */
	int waiting_threads; /* for their turn at an exclusive handle */
	int views;
	struct operation_list orphans; /* of a communicator */
	struct stream_watch watch; /* of a communicator */
	struct shared_window *shared_window; /* of a window that a forked child may view */
	/* The message that a channel's reader has acquired. */
	struct {
		const char *data;
		size_t bytes;
		bool is_acquired;
		void *copy; /* of its pages, for a forked child; or NULL */
	} message;
};

LIST_HEAD(handle_list, handle);

extern PyTypeObject *handle_type;
extern struct handle_list all_handles;

int handles_init(PyObject *module);
/* Takes ownership of @pointer, even if it fails. */
PyObject *handle_new(const struct kind *kind, void *pointer, struct handle *parent);
/* Returns the open handle that @object is, or NULL. */
struct handle *handle_get(PyObject *object, const struct kind *kind);
bool handle_check_open(const struct handle *handle);
/* Keeps the library's handle from being freed in between. */
void handle_enter(struct handle *handle);
void handle_leave(struct handle *handle);
/* Adds to @calls_in_library. It needs no GIL. */
void handle_count_running(struct handle *handle, int change);
void handle_drop_view(struct handle *handle);
/* Lets other threads run for a moment. */
void pause_without_gil(void);

/* Defines to_NAME(), a converter for "O&" that gives an open handle of NAME_kind. */
#define DEFINE_CONVERTER(name)                                      \
	int to_##name(PyObject *object, void *handle)               \
	{                                                           \
		struct handle **out = handle;                       \
                                                                    \
		return !!(*out = handle_get(object, &name##_kind)); \
	}                                                           \
	struct handle /* so that a semicolon follows */

int to_comm(PyObject *object, void *handle);
int to_cache(PyObject *object, void *handle);
int to_topo(PyObject *object, void *handle);

/* view.c */

int views_init(PyObject *module);
/* Returns an object with the buffer protocol, which keeps the memory of @owner mapped. */
PyObject *view_new(struct handle *owner, const void *data, size_t bytes, bool is_read_only);

/* values.c */

/* These raise the exception for a negative errno, and return NULL. */
PyObject *raise_with_text(int error, const char *text);
PyObject *raise_error(int error); /* with the library's last error message */
PyObject *none_or_error(int result);
PyObject *text_from(const char *text);
PyObject *frozenset_from(const struct berth_set *set);
/* Returns a list of what @describe makes for each index, until it gives -ENOENT. */
PyObject *list_by_index(const void *object, int (*describe)(const void *, int, PyObject **));

/* Converters for "O&". */
int to_u32(PyObject *object, void *value);
int to_u64(PyObject *object, void *value);
/* From seconds to int64_t nanoseconds. None means for ever. */
int to_timeout(PyObject *object, void *ns);

/*
 * These fill a zeroed Py_buffer from a contiguous buffer, from None, or from a tuple of an owner,
 * an address and a length. The caller releases it, unless parsing the arguments fails.
 */
int to_input(PyObject *object, void *buffer);
int to_output(PyObject *object, void *buffer);

/* wait.c */

/* The length of one call into the library, after which Python's signal handlers may run. */
#define SLICE_NS (25 * BERTH_MSEC)
#define LONG_SLICE_NS (250 * BERTH_MSEC)

struct wait {
	struct handle *const *handles;
	size_t count;
	int64_t timeout_ns, max_slice_ns;
	int harmless; /* a result that is returned without an exception */
	/* The rest belong to the wait. */
	int64_t slice_ns, deadline;
	PyThreadState *thread;
};

int64_t now_ns(void);
bool wait_begin_slice(struct wait *wait);
/* Returns whether the call must be repeated. */
bool wait_end_slice(struct wait *wait, int result);

/*
 * Makes @call without the GIL, and repeats it for as long as it times out or is interrupted, until
 * the wait's timeout or a signal handler's exception. The call takes SLICE as its timeout, and must
 * not use Python. Gives the call's result, or -1. If that is negative, an exception is set.
 */
#define RUN(wait_, call)                                                                   \
	({                                                                                 \
		struct wait wait = (wait_);                                                \
		int outcome = -1;                                                          \
                                                                                           \
		while (wait_begin_slice(&wait) && wait_end_slice(&wait, outcome = (call))) \
			outcome = -1;                                                      \
		outcome;                                                                   \
	})
#define SLICE wait.slice_ns

/* @handle is a variable, which is NULL for a call that makes a handle. */
#define WAIT_ON(handle, timeout, ...) \
	((struct wait){               \
		.handles = &(handle), .count = !!(handle), .timeout_ns = (timeout), __VA_ARGS__ })
#define WAIT(handle, timeout, call) RUN(WAIT_ON(handle, timeout, .max_slice_ns = SLICE_NS), call)
/* For a call that is costly to repeat. A signal usually interrupts it before the slice ends. */
#define WAIT_LONG(handle, timeout, call) \
	RUN(WAIT_ON(handle, timeout, .max_slice_ns = LONG_SLICE_NS), call)
/* For a call that would lose work if it timed out. It relies on the signal to interrupt it. */
#define WAIT_WHOLE(handle, timeout, call) RUN(WAIT_ON(handle, timeout), call)
/* For a call that does not wait for a peer, but may take long. */
#define CALL(handle, call) WAIT_WHOLE(handle, BERTH_FOREVER, call)

/* The first exception of a Python function that the library has called. */
struct callback_error {
	PyObject *type, *value, *traceback;
};

/* Moves the current exception to @error, unless that has one already. */
void callback_error_save(struct callback_error *error);
/* Raises the saved exception, in place of any other. Returns whether there was one. */
bool callback_error_raise(struct callback_error *error);

/* message_copy.c */

int message_copies_init(void);
void message_copy_free(struct handle *channel);

/* stream.c */

struct stream {
	struct berth_op_opts opts; /* all zero if the operation is not on a stream */
	int64_t timeout_ns;
};

/* From a pair of the driver's stream, as a number, and the operation's timeout. */
int to_stream(PyObject *object, void *stream);
/* Call it before an operation is queued. */
void set_stream_deadline(struct handle *comm, const struct stream *stream);

/* collective.c */

/*
 * Takes this rank's place in the next collective and makes it fail, so that the other ranks neither
 * wait for ever nor pair it with a later call. @comm may be NULL or closed. It returns NULL.
 */
PyObject *refuse(const struct handle *comm);

/* request.c */

struct operation {
	struct berth_request *request;
	Py_buffer send, recv;
	STAILQ_ENTRY(operation) in_orphans;
};

int requests_init(PyObject *module);
struct operation *operation_new(void);
/*
 * Returns a Request for an operation that the library has started with @result, or frees it and
 * raises that error. If an exception is set already, it only frees it. An operation that holds a
 * stream has no request, and gives None.
 */
PyObject *request_new(struct handle *comm, struct operation *operation, int result);
/* Releases the buffers of a communicator's orphans, once it is closed. */
void orphans_free(struct handle *comm);
PyObject *status_from(const struct berth_status *status);

/* The functions of the module, a table for each file. */
extern PyMethodDef cache_functions[], channel_functions[], collective_functions[], comm_functions[],
	exchange_functions[], log_functions[], message_copy_functions[], policy_functions[],
	region_functions[], request_functions[], stream_functions[], topo_functions[],
	tuner_functions[], view_functions[], window_functions[];

#define FUNCTION(name)                                                        \
	{                                                                     \
		.ml_name = #name, .ml_meth = (name), .ml_flags = METH_VARARGS \
	}

#endif
