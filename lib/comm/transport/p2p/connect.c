// SPDX-License-Identifier: MIT
/*
 * Connecting the GPUs of a host's ranks. All of it happens during the join, because once a stream
 * waits on a semaphore, a call that maps or probes memory could hang behind it.
 *
 * Each rank has a host area in the arena, which holds its struct gpu_info and room for the FIFOs
 * from each member. Its device area, on the GPU, has the same room. The ranks go through the phases
 * together, and a pair uses P2P only if the trials of both ends succeed.
 */
#include <stdio.h>

#include "fifo.h"

#define MIN_CHUNK_BYTES MAX_STAGED_BYTES
#define MAX_CHUNK_BYTES (2 * MIB)
/* A rank's incoming FIFOs together take about this much memory. */
#define ALL_FIFOS_BYTES (16 * MIB)

#define KERNEL_FAILURE_BYTES 256

enum phase {
	PHASE_OFFERED = GPU_RANK_JOINED + 1,
	PHASE_SENT,
	PHASE_CHECKED,
	PHASE_CHOSEN,
	PHASE_READY,
};

/* Ordered from best to worst. */
enum trial_outcome {
	OUTCOME_P2P,
	OUTCOME_UNPLANNED,
	OUTCOME_FAILED,
};

struct trial_result {
	uint32_t outcome;
	char reason[sizeof(((struct fifo *)0)->reason) - 64];
};

/* A rank's end of a pair. It writes @sent in one phase and @checked in the next. */
struct end {
	struct fifo_state state;
	struct trial_result sent, checked;
};

struct gpu_info {
	struct descriptor device_area;
	uint64_t seed;
	char kernel_failure[KERNEL_FAILURE_BYTES]; /* why this rank cannot reduce on its GPU; or
						      empty */
	struct shared_slab slabs[MAX_RECEIVE_SLABS];
	struct end from[];
};

struct connection {
	struct job *job;
	struct rank_device *device;
	struct path_probe probe;
	struct gpu_info *gpu_info;
	size_t gpu_info_bytes;
	char kernel_failure[KERNEL_FAILURE_BYTES];
	int index[BERTH_HOST_RANKS_MAX]; /* among the members, by a rank's place on the host */
	struct fifo *order[BERTH_HOST_RANKS_MAX]; /* the best route first */
	uint32_t phase;
	int awaited;
};

static const struct gpu_info *gpu_info_of(const struct fifo *fifo)
{
	return (const struct gpu_info *)fifo->gpu_info->data;
}

static int index_of(const struct connection *connection, int rank)
{
	return connection->index[connection->job->hosts.place[rank]];
}

static size_t fifo_offset(const struct connection *connection, int rank)
{
	return index_of(connection, rank) * fifo_bytes(connection->device);
}

static int poll_phases(void *arg)
{
	struct connection *connection = arg;
	struct job *job = connection->job;

	for (int *rank = &connection->awaited; *rank < job->ranks; ++*rank) {
		if (!connection->device->fifos[*rank] ||
		    load_acquire(&job->control_blocks[*rank].gpu_phase) >= connection->phase)
			continue;
		return job->links[*rank]->error ? berth_link_explain(job->links[*rank], *rank)
						: POLL_AGAIN;
	}
	return 0;
}

static int end_phase(struct connection *connection, enum phase phase, int64_t deadline)
{
	struct job *job = connection->job;
	int ret;

	store_release(&job->control_blocks[job->rank].gpu_phase, phase);
	full_barrier();
	for (int rank = 0; rank < job->ranks; rank++)
		if (connection->device->fifos[rank])
			doorbell_ring(&job->rank_slots[rank].doorbell, EVENT_DEVICE);
	connection->phase = phase;
	connection->awaited = 0;
	ret = wait_for(&job->endpoint.waiter, EVENT_DEVICE, berth_time_left(deadline), poll_phases,
		       connection);
	return berth_wait_explain(ret, "rank %d to try the paths from its GPU",
				  connection->awaited);
}

static int find_members(struct connection *connection)
{
	struct job *job = connection->job;
	struct rank_device *device = connection->device;
	size_t chunk;

	host_for_each(rank, &job->hosts, job->hosts.own) {
		if (!load_acquire(&job->control_blocks[rank].gpu_phase))
			continue;
		connection->index[job->hosts.place[rank]] = device->members++;
		if (rank == job->rank)
			continue;
		device->fifos[rank] = calloc(1, sizeof(struct fifo));
		if (!device->fifos[rank])
			return fail_no_memory();
		device->fifos[rank]->device = device;
		device->fifos[rank]->link = job->links[rank];
	}
	chunk = round_down_to_power(ALL_FIFOS_BYTES / FIFO_SLOTS / device->members);
	device->chunk_bytes = max_size(min_size(chunk, MAX_CHUNK_BYTES), MIN_CHUNK_BYTES);
	connection->gpu_info_bytes = align_up(
		sizeof(struct gpu_info) + device->members * sizeof(connection->gpu_info->from[0]),
		berth_page_bytes());
	return 0;
}

static int offer(struct connection *connection)
{
	struct job *job = connection->job;
	struct rank_device *device = connection->device;
	size_t bytes = device->members * fifo_bytes(device);
	uint64_t *host_area = &job->control_blocks[job->rank].host_area;
	struct fd_server none = { 0 };
	int ret = berth_arena_claim(&job->endpoint.arena, connection->gpu_info_bytes + bytes,
				    host_area);

	ret = ret
		      ?: berth_block_map(&job->endpoint.arena, *host_area,
					 connection->gpu_info_bytes, &device->host_area);
	ret = ret ?: berth_block_populate(device, device->host_area);
	ret = ret ?: berth_block_allocate(device->gpu, bytes, false, &device->device_area);
	if (ret)
		return ret;
	connection->gpu_info = (struct gpu_info *)device->host_area->data;
	connection->gpu_info->seed = connection->probe.seed;
	memcpy(connection->gpu_info->kernel_failure, connection->kernel_failure,
	       sizeof(connection->kernel_failure));
	device->receive_pool.shared = connection->gpu_info->slabs;
	ret = berth_share_device(job, device->device_area->data, bytes, device->device_area,
				 &connection->gpu_info->device_area, &none);
	/* The rank's FIFO from itself is unused, so it holds the trial pattern. */
	return ret
		       ?: berth_trial_prepare(device, &connection->probe,
					      device->device_area->data +
						      fifo_offset(connection, job->rank));
}

static void note_failure(const struct connection *connection, const struct fifo *fifo, int from,
			 int to, struct trial_result *result)
{
	char failure[256];

	snprintf(failure, sizeof(failure), "from rank %d to rank %d: %s", from, to,
		 berth_last_error());
	berth_path_probe_allows(&connection->probe, &connection->gpu_info->device_area,
				&gpu_info_of(fifo)->device_area, failure, result->reason,
				sizeof(result->reason));
	result->outcome = OUTCOME_FAILED;
}

/*
 * Sorts the peers by bandwidth. No more trials run after one has hung, so the fastest routes, such
 * as NVLink, are tried first.
 */
static int read_gpu_infos(struct connection *connection)
{
	struct job *job = connection->job;
	double bandwidths[BERTH_HOST_RANKS_MAX]; /* of the routes in connection->order */
	int count = 0;

	for (int peer = 0; peer < job->ranks; peer++) {
		struct fifo *fifo = connection->device->fifos[peer];
		double bandwidth;
		int at, ret;

		if (!fifo)
			continue;
		ret = berth_block_map(&job->endpoint.arena,
				      load_relaxed(&job->control_blocks[peer].host_area),
				      connection->gpu_info_bytes, &fifo->gpu_info);
		if (ret)
			return ret;
		bandwidth = berth_path_probe_bandwidth(&connection->probe,
						       &connection->gpu_info->device_area,
						       &gpu_info_of(fifo)->device_area);
		for (at = count++; at && bandwidths[at - 1] < bandwidth; at--) {
			connection->order[at] = connection->order[at - 1];
			bandwidths[at] = bandwidths[at - 1];
		}
		bandwidths[at] = bandwidth;
		connection->order[at] = fifo;
	}
	return 0;
}

/*
 * Ranks that share a process and a GPU share its hardware queues. One rank's wait then holds up
 * whatever the other has queued behind it, which may be the work that it is waiting for.
 */
static void find_shared_queues(struct connection *connection)
{
	const struct descriptor *own = &connection->gpu_info->device_area;
	struct rank_device *device = connection->device;

	for (struct fifo **fifo = connection->order; *fifo; fifo++) {
		const struct descriptor *other = &gpu_info_of(*fifo)->device_area;

		if (other->process != own->process ||
		    memcmp(&other->gpu, &own->gpu, sizeof(own->gpu)) != 0)
			continue;
		device->shares_queues = (*fifo)->shares_queues = true;
		berth_log(
			BERTH_LOG_WARNING,
			"ranks %d and %d share a process and GPU %d, so each must queue a send or a put before the other queues the wait for it",
			connection->job->rank, (*fifo)->link->peer, device->gpu->ordinal);
	}
}

/* All ranks read the same gpu_info structs, so they all reduce on their GPUs or all fall back. */
static int choose_where_to_reduce(struct connection *connection)
{
	struct job *job = connection->job;
	struct rank_device *device = connection->device;

	if (device->members > GPU_MAX_SOURCES)
		return berth_fall_back(
			&job->endpoint.fallbacks, -EOPNOTSUPP,
			"device memory is reduced by the CPU: the kernel takes up to %d ranks",
			GPU_MAX_SOURCES);
	for (int rank = 0; rank < job->ranks; rank++) {
		const struct gpu_info *gpu_info = device->fifos[rank]
							  ? gpu_info_of(device->fifos[rank])
							  : connection->gpu_info;

		if ((device->fifos[rank] || rank == job->rank) && gpu_info->kernel_failure[0])
			return berth_fall_back(
				&job->endpoint.fallbacks, -EIO,
				"device memory is reduced by the CPU: on rank %d, %.*s", rank,
				(int)sizeof(gpu_info->kernel_failure), gpu_info->kernel_failure);
	}
	device->reduces_on_gpu = true;
	return 0;
}

static int send_trial(struct connection *connection, struct fifo *fifo)
{
	struct job *job = connection->job;
	struct rank_device *device = connection->device;
	size_t own = fifo_offset(connection, job->rank);
	int peer = fifo->link->peer;
	struct trial_result *result = &connection->gpu_info->from[index_of(connection, peer)].sent;

	if (!berth_path_probe_allows(&connection->probe, &connection->gpu_info->device_area,
				     &gpu_info_of(fifo)->device_area, NULL, result->reason,
				     sizeof(result->reason))) {
		result->outcome = OUTCOME_UNPLANNED;
		return 0;
	}
	if (berth_share_open(job, peer, &gpu_info_of(fifo)->device_area, true,
			     device->device_area->bytes, &fifo->out_block) ||
	    berth_trial_send(device, &connection->probe, device->device_area->data + own,
			     fifo->out_block->data + own))
		note_failure(connection, fifo, job->rank, peer, result);
	return 0;
}

/* Graphs and the larger slots read the peer's memory, and reads may fail where writes work. */
static int check_trial(struct connection *connection, struct fifo *fifo)
{
	struct rank_device *device = connection->device;
	int rank = connection->job->rank, peer = fifo->link->peer;
	struct end *own = &connection->gpu_info->from[index_of(connection, peer)];
	size_t offset = fifo_offset(connection, peer);
	char *in = device->device_area->data + offset;
	uint64_t seed = gpu_info_of(fifo)->seed;
	int ret;

	if (gpu_info_of(fifo)->from[index_of(connection, rank)].sent.outcome != OUTCOME_P2P)
		return 0;
	ret = berth_trial_check(device, &connection->probe, in, seed);
	if (!ret && own->sent.outcome == OUTCOME_P2P)
		ret = berth_trial_read(device, &connection->probe, fifo->out_block->data + offset,
				       in, seed);
	if (ret)
		note_failure(connection, fifo, peer, rank, &own->checked);
	return 0;
}

/* Both ends examine the four trial results in the same order, so they pick the same one. */
static struct trial_result decide(const struct connection *connection, const struct fifo *fifo)
{
	int rank = connection->job->rank, peer = fifo->link->peer;
	const struct end *own = &connection->gpu_info->from[index_of(connection, peer)];
	const struct end *other = &gpu_info_of(fifo)->from[index_of(connection, rank)];
	const struct end *low = rank < peer ? own : other, *high = rank < peer ? other : own;
	const struct trial_result *results[] = { &low->sent, &high->sent, &low->checked,
						 &high->checked };
	const struct trial_result *worst = results[0];

	for (size_t i = 1; i < ARRAY_SIZE(results); i++)
		if (results[i]->outcome > worst->outcome)
			worst = results[i];
	return *worst;
}

static int map_host_fifo(const struct connection *connection, int from, int to,
			 struct block **block)
{
	struct job *job = connection->job;

	return berth_block_map(&job->endpoint.arena,
			       load_relaxed(&job->control_blocks[to].host_area) +
				       connection->gpu_info_bytes + fifo_offset(connection, from),
			       fifo_bytes(connection->device), block);
}

static int choose_path(struct connection *connection, struct fifo *fifo)
{
	struct trial_result result = decide(connection, fifo);
	struct job *job = connection->job;
	int peer = fifo->link->peer, ret = 0;

	fifo->is_p2p = result.outcome == OUTCOME_P2P;
	snprintf(fifo->reason, sizeof(fifo->reason), "%s%.*s%s",
		 fifo->is_p2p ? "" : "no P2P: ", (int)sizeof(result.reason), result.reason,
		 fifo->is_p2p ? "; a trial copy went both ways" : "");
	if (fifo->is_p2p)
		return 0;
	berth_block_retire(fifo->out_block);
	fifo->out_block = NULL;
	if (result.outcome != OUTCOME_UNPLANNED)
		ret = berth_fall_back(&job->endpoint.fallbacks, -EIO, "SHM to rank %d, with %s",
				      peer, fifo->reason);
	ret = ret ?: map_host_fifo(connection, peer, job->rank, &fifo->in_block);
	ret = ret ?: berth_block_populate(connection->device, fifo->in_block);
	return ret ?: berth_block_register(fifo->in_block, connection->device->gpu);
}

static int install(struct connection *connection, struct fifo *fifo)
{
	struct rank_device *device = connection->device;
	int rank = connection->job->rank, peer = fifo->link->peer, ret = 0;

	if (!fifo->is_p2p)
		ret = map_host_fifo(connection, rank, peer, &fifo->out_block)
			      ?: berth_block_register(fifo->out_block, device->gpu);
	if (ret)
		return ret;
	fifo->in = fifo->is_p2p ? device->device_area->data + fifo_offset(connection, peer)
				: fifo->in_block->data;
	fifo->out = fifo->out_block->data + (fifo->is_p2p ? fifo_offset(connection, rank) : 0);
	fifo->in_state = &connection->gpu_info->from[index_of(connection, peer)].state;
	fifo->out_state =
		&((struct gpu_info *)fifo->gpu_info->data)->from[index_of(connection, rank)].state;
	fifo->in_for_kernels = fifo->is_p2p ? fifo->in : fifo->in_block->address;
	fifo->peer_pool.shared = gpu_info_of(fifo)->slabs;
	berth_fifo_install(fifo);
	return 0;
}

static int connect_members(struct connection *connection, int64_t deadline)
{
	static int (*const phases[])(struct connection *, struct fifo *) = { send_trial,
									     check_trial,
									     choose_path, install };
	int ret = offer(connection) ?: end_phase(connection, PHASE_OFFERED, deadline);

	_Static_assert(PHASE_SENT + ARRAY_SIZE(phases) == PHASE_READY + 1, "one for each phase");
	ret = ret ?: read_gpu_infos(connection);
	if (!ret)
		find_shared_queues(connection);
	ret = ret ?: choose_where_to_reduce(connection);
	for (size_t i = 0; !ret && i < ARRAY_SIZE(phases); i++) {
		for (struct fifo **fifo = connection->order; !ret && *fifo; fifo++)
			ret = phases[i](connection, *fifo);
		ret = ret ?: end_phase(connection, PHASE_SENT + i, deadline);
	}
	return ret;
}

int berth_device_connect(struct job *job, int64_t timeout_ns)
{
	struct connection connection = { .job = job, .device = job->device };
	int64_t deadline = berth_deadline(timeout_ns);
	int ret;

	berth_blocks_sweep(0);
	ret = berth_path_probe_open(job->device, &connection.probe) ?: find_members(&connection);
	if (!ret && berth_selfcheck_kernels(job->device))
		snprintf(connection.kernel_failure, sizeof(connection.kernel_failure), "%s",
			 berth_last_error());
	job->device->has_kernels = !connection.kernel_failure[0];
	if (!ret && job->device->members > 1)
		ret = connect_members(&connection, deadline);
	berth_path_probe_close(&connection.probe);
	return ret;
}
