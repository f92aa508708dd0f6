/* SPDX-License-Identifier: MIT */
/*
 * The public calls check their arguments, take the worker's lock, and dispatch once: to the host's
 * code, or to that for streams. Nothing below calls them.
 */
#ifndef BERTH_COMM_API_H
#define BERTH_COMM_API_H

#include "../stream/stream.h"

/* What a call accepts in its options, beside the flags for host memory. */
enum op_accepts {
	ACCEPTS_STREAM = 1 << 0,
	ACCEPTS_CAPTURE = 1 << 1,
	ACCEPTS_CONSUME = 1 << 2,
	ACCEPTS_TAG = 1 << 3,
	ACCEPTS_ANY_TAG = 1 << 4,
	ACCEPTS_EXACT_LENGTH = 1 << 5,
};

/* comm.c. Each checks the caller's options, and has them point to a copy of any store. */
int berth_store_opts_read(const struct berth_store **store, struct berth_store *copy);
int berth_comm_opts_read(struct berth_comm_opts *opts, const struct berth_comm_opts *user_opts,
			 struct berth_store *store);

/*
 * options.c. Call these two before taking the lock. They may call the GPU driver, which blocks
 * while another thread frees device memory, and that waits for streams that need the lock to
 * advance.
 */
int berth_options_read(const struct berth_comm *comm, const struct berth_op_opts *opts,
		       uint32_t accepts, struct op_options *options);
int berth_options_check_buffer(const struct rank_device *device, const struct op_options *options,
			       const void *buffer, size_t bytes);

static __hot_inline int read_options(const struct berth_comm *comm,
				     const struct berth_op_opts *opts, uint32_t accepts,
				     struct op_options *options)
{
	*options = (struct op_options){ 0 };
	return likely(!opts) ? 0 : berth_options_read(comm, opts, accepts, options);
}

/* Checks that a buffer is the kind of memory that the options say. */
static __hot_inline int check_buffer(const struct berth_comm *comm,
				     const struct op_options *options, const void *buffer,
				     size_t bytes)
{
	const struct rank_device *device = comm->worker->job.device;

	return likely(!device) ? 0 : berth_options_check_buffer(device, options, buffer, bytes);
}

static __hot_inline bool is_on_stream(const struct op_options *options)
{
	return unlikely(options->flags & BERTH_OP_STREAM);
}

static __hot_inline int check_rank(const struct berth_comm *comm, int rank)
{
	if (likely((unsigned int)rank < (unsigned int)comm->ranks))
		return 0;
	return fail(-EINVAL, "there is no rank %d; the ranks are 0 to %d", rank, comm->ranks - 1);
}

static __hot_inline int check_peer(const struct berth_comm *comm, int peer, bool or_any)
{
	return check_handle(comm) ?: or_any && peer == BERTH_ANY_PEER ? 0 : check_rank(comm, peer);
}

static __hot_inline int check_status(const struct berth_status *status)
{
	if (likely(!status || (status->size >= size_through(struct berth_status, bytes) &&
			       status->size <= 4 * KIB)))
		return 0;
	return fail(-EINVAL, "struct berth_status has size %u; set its size field to its sizeof",
		    status->size);
}

/* @status has been checked. */
static __hot_inline void write_status(struct berth_status *status,
				      const struct berth_request *request)
{
	const size_t first_size = size_through(struct berth_status, bytes);

	if (!status)
		return;
	status->peer = request->peer;
	status->bytes = request->message.bytes;
	if (unlikely(status->size != sizeof(*status)))
		memset((char *)status + first_size, 0, status->size - first_size);
	if (likely(status->size >= sizeof(*status))) {
		status->tag = request->tag;
		status->reserved = 0;
	}
}

#endif
