// SPDX-License-Identifier: MIT
/* Creating, sharing and closing the parts that lie in device memory or in the caller's memory. */
#include "parts.h"
#include "../transport/p2p/fifo.h"

#define fail_medium(...) fail(-EMEDIUMTYPE, __VA_ARGS__)

static int take_region(struct outside *outside, size_t bytes, const struct berth_window_opts *opts)
{
	struct berth_region_info info = { .size = sizeof(info) };
	char *start = berth_region_data(opts->region);
	int ret = berth_region_get_info(opts->region, &info);

	if (ret)
		return ret;
	if (info.flags & (BERTH_REGION_IS_READ_ONLY | BERTH_REGION_IS_SEALED))
		return fail_medium(
			"peers cannot write a region that is read-only or has a single writer");
	outside->region = opts->region;
	outside->own = opts->memory ?: start;
	if (!range_fits((uintptr_t)outside->own - (uintptr_t)start, bytes,
			berth_region_bytes(opts->region)))
		return fail(-EINVAL,
			    "the %zu bytes of the part do not lie in the region, which has %zu",
			    bytes, berth_region_bytes(opts->region));
	return 0;
}

static int take_device_memory(struct berth_window *window, size_t bytes, void *memory)
{
	const struct rank_device *device = device_of(window->comm);
	struct gpu_pointer pointer = { 0 };
	int ret = device ? berth_gpu_locate(memory, &pointer) : 0;

	if (ret)
		return ret;
	if (pointer.memory != GPU_MEMORY_DEVICE || pointer.export == GPU_EXPORT_NONE)
		return fail_medium("the memory at %p is not in a region, and %s", memory,
				   device ? "not device memory that can be exported"
					  : "this rank joined with no GPU");
	window->outside->own = memory;
	return bytes ? berth_device_check_buffer(device, memory, bytes) : 0;
}

static int allocate(struct berth_window *window, size_t bytes)
{
	struct berth_comm *comm = window->comm;
	struct block **block = &window->outside->ranks[comm->rank].block;
	int ret;

	if (!device_of(comm))
		return fail_without_gpu();
	berth_blocks_sweep(0);
	berth_blocks_limit();
	ret = berth_block_allocate(device_of(comm)->gpu, max_size(bytes, 1), true, block);
	if (!ret)
		window->outside->own = (*block)->data;
	return ret;
}

static int add_outside(struct berth_window *window)
{
	if (!window->outside)
		window->outside =
			calloc(1, sizeof(*window->outside) +
					  window->comm->ranks * sizeof(window->outside->ranks[0]));
	return window->outside ? 0 : fail_no_memory();
}

int berth_parts_prepare(struct berth_window *window, size_t bytes,
			const struct berth_window_opts *opts)
{
	uint32_t *traits = &window->parts[window->comm->rank].traits;
	bool allocates = opts->flags & BERTH_WINDOW_DEVICE_MEMORY;
	int ret;

	*traits = device_of(window->comm) ? PART_OWNER_HAS_GPU : 0;
	if (!allocates && !opts->memory && !opts->region)
		return 0;
	if (allocates && (opts->memory || opts->region))
		return fail(
			-EINVAL,
			"with BERTH_WINDOW_DEVICE_MEMORY berth allocates the part, so memory and region must be NULL");
	*traits |= PART_IS_OUTSIDE | (opts->region ? 0 : PART_IS_ON_DEVICE);
	ret = add_outside(window);
	if (ret)
		return ret;
	if (opts->region)
		return take_region(window->outside, bytes, opts);
	ret = without_lock(&window->comm->worker->job.lock,
			   allocates ? allocate(window, bytes)
				     : take_device_memory(window, bytes, opts->memory));
	return ret
		       ?: without_lock(&window->comm->worker->job.lock,
				       berth_put_queue_open(device_of(window->comm)));
}

char *berth_parts_own(const struct berth_window *window)
{
	return window->outside ? window->outside->own : NULL;
}

size_t berth_parts_metadata_bytes(const struct berth_window *window)
{
	if (!(window->traits & PART_IS_OUTSIDE))
		return 0;
	return sizeof(struct metadata) +
	       (window->traits & PART_IS_ON_DEVICE ? PUT_SLOTS * PUT_SLOT_BYTES : 0);
}

int berth_parts_offer(struct berth_window *window)
{
	struct berth_comm *comm = window->comm;
	int ret = window->traits ? add_outside(window) : 0;
	struct outside *outside = window->outside;
	struct descriptor *descriptor;

	if (ret || !outside || !outside->own)
		return ret;
	descriptor = &metadata_of(window, comm->rank)->descriptor;
	if (outside->region)
		return berth_share_region(&comm->worker->job, outside->region, outside->own,
					  descriptor, &outside->fd_server);
	return without_lock(&comm->worker->job.lock,
			    berth_share_device(&comm->worker->job, outside->own,
					       window->parts[comm->rank].bytes,
					       outside->ranks[comm->rank].block, descriptor,
					       &outside->fd_server));
}

static int register_or_stage(struct berth_window *window, struct block *block, bool *registered)
{
	int ret = berth_block_register(block, device_of(window->comm)->gpu);

	*registered = !ret;
	return ret ? berth_fall_back(&window->fallbacks, ret, "puts from the GPU are staged: %s",
				     berth_last_error())
		   : 0;
}

/* Registers a separate mapping, which can outlive the window if a stream still uses it. */
static int register_memory(struct berth_window *window)
{
	struct outside *outside = window->outside;
	bool registered;
	int ret = berth_block_map(&endpoint_of(window->comm)->arena, window->memory.offset,
				  window->memory.bytes, &outside->registered);

	if (ret)
		return ret;
	ret = register_or_stage(window, outside->registered, &registered);
	if (!registered) {
		berth_block_retire(outside->registered);
		outside->registered = NULL;
	}
	return ret;
}

/*
 * The rank also maps its own region a second time, since the caller may have registered the first.
 */
static int attach_region(struct berth_window *window, int rank)
{
	struct window_part *part = &window->parts[rank];
	typeof(&window->outside->ranks[0]) own = &window->outside->ranks[rank];
	struct berth_comm *comm = window->comm;
	bool registered = false;
	int ret = berth_share_open(&comm->worker->job, job_rank(comm, rank),
				   &metadata_of(window, rank)->descriptor, false, part->bytes,
				   &own->block);

	if (ret)
		return ret;
	part->data = rank == comm->rank ? window->outside->own : own->block->data;
	if (device_of(comm) && part->bytes)
		ret = register_or_stage(window, own->block, &registered);
	own->for_streams = registered ? own->block->data : NULL;
	return ret;
}

static int attach_device(struct berth_window *window, int rank)
{
	struct window_part *part = &window->parts[rank];
	typeof(&window->outside->ranks[0]) own = &window->outside->ranks[rank];
	struct berth_comm *comm = window->comm;
	int ret;

	if (rank == comm->rank) {
		own->for_streams = part->data = window->outside->own;
		return 0;
	}
	if (!link_to(comm, rank)->fifo || !link_to(comm, rank)->fifo->is_p2p)
		return 0;
	ret = berth_share_open(&comm->worker->job, job_rank(comm, rank),
			       &metadata_of(window, rank)->descriptor, true, part->bytes,
			       &own->block);
	ret = ret ?: berth_put_queue_open(device_of(comm));
	if (!ret)
		own->for_streams = part->data = own->block->data;
	if (!ret || ret == -EPROTO)
		return ret;
	return berth_fall_back(&window->fallbacks, -EIO,
			       "no direct access to the part of rank %d: %s", rank,
			       berth_last_error());
}

static bool all_peers_have_p2p(const struct berth_comm *comm)
{
	for (int rank = 0; rank < comm->ranks; rank++)
		if (rank != comm->rank &&
		    !(link_to(comm, rank)->fifo && link_to(comm, rank)->fifo->is_p2p))
			return false;
	return true;
}

static int attach_all(struct berth_window *window)
{
	struct berth_comm *comm = window->comm;
	struct outside *outside = window->outside;
	int ret = device_of(comm) ? register_memory(window) : 0;

	/* An old mapping of an address that its owner has reused can prevent the new mapping. */
	if (device_of(comm) && window->traits & PART_IS_ON_DEVICE)
		berth_blocks_sweep(0);
	if (device_of(comm))
		berth_blocks_limit();
	if (!ret && window_is_on_device(window) && !all_peers_have_p2p(comm)) {
		outside->queued_part_bytes = window->parts[comm->rank].bytes;
		berth_put_queue_add_part(device_of(comm), outside->queued_part_bytes);
	}
	for (int rank = 0; !ret && rank < comm->ranks; rank++) {
		const struct window_part *part = &window->parts[rank];

		if (!is_on_this_host(comm, rank))
			continue;
		if (part->traits & PART_IS_ON_DEVICE)
			ret = attach_device(window, rank);
		else if (part->traits & PART_IS_OUTSIDE)
			ret = attach_region(window, rank);
		else if (outside->registered)
			outside->ranks[rank].for_streams = outside->registered->data + part->offset;
	}
	return ret;
}

int berth_parts_attach(struct berth_window *window)
{
	int ret = without_lock(&window->comm->worker->job.lock, attach_all(window));

	window->outside->is_attached = !ret;
	return ret;
}

void berth_parts_end_offer(struct berth_window *window)
{
	if (window->outside)
		berth_fd_server_close(&window->outside->fd_server, false);
}

void berth_parts_close(struct berth_window *window, bool inherited)
{
	struct rank_device *device = device_of(window->comm);
	struct outside *outside = window->outside;
	const struct block *own;

	if (!outside)
		return;
	berth_fd_server_close(&outside->fd_server, inherited);
	for (int rank = 0; device && !inherited && rank < window->comm->ranks; rank++) {
		char *data = rank == window->comm->rank ? outside->own : window->parts[rank].data;

		if (data)
			berth_put_queue_drop(&device->puts, data, window->parts[rank].bytes);
	}
	own = outside->ranks[window->comm->rank].block;
	if (own && own->refcounts.data && !inherited)
		berth_reclaim_later(window->comm, own->refcounts.offset, own->refcounts.bytes);
	for (int rank = 0; !inherited && rank < window->comm->ranks; rank++)
		berth_block_retire(outside->ranks[rank].block);
	if (device && !inherited) {
		berth_put_queue_remove_part(&device->puts, outside->queued_part_bytes);
		berth_block_retire(outside->registered);
		berth_blocks_sweep(0);
	}
	free(outside);
	window->outside = NULL;
}

/* The streams may be waiting for a call that follows the barrier, so the wait has a limit. */
static __cold int await_unmapping(const struct berth_comm *comm, int64_t timeout_ns)
{
	const int64_t longest_ns = 10 * BERTH_SEC;
	int64_t deadline = berth_deadline(
		timeout_ns < 0 || timeout_ns / 2 > longest_ns ? longest_ns : timeout_ns / 2);
	int64_t pause_ns = 0;
	int ret = 0;

	while (!ret && berth_blocks_delay_barrier())
		ret = load_relaxed(&comm->stopped) ? -ECANCELED
						   : berth_rendezvous_pause(deadline, &pause_ns);
	if (ret == -ETIMEDOUT) {
		berth_blocks_release_barrier();
		return 0;
	}
	return berth_wait_explain(
		ret,
		"the operations on streams to end, in order to unmap a closed window's memory");
}

int berth_parts_await_unmapping(const struct berth_comm *comm, int64_t *timeout_ns)
{
	if (likely(!berth_blocks_delay_barrier()))
		return 0;
	return wait_within(timeout_ns, await_unmapping(comm, *timeout_ns));
}
