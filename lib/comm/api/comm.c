// SPDX-License-Identifier: MIT
/* The public calls on a communicator as a whole. */
#include "../bootstrap/recovery/recovery.h"
#include "api.h"

#define KNOWN_FLAGS \
	(BERTH_COMM_STRICT | BERTH_COMM_RANK | BERTH_COMM_NODE | BERTH_COMM_SPIN | BERTH_COMM_GPU)

int berth_store_opts_read(const struct berth_store **store, struct berth_store *copy)
{
	int ret = *store ? opts_read(berth_store, arg, copy, *store, 0) : 0;

	if (ret || !*store)
		return ret;
	*store = copy;
	return copy->set && copy->get ? 0 : fail(-EINVAL, "a store needs both its set and its get");
}

int berth_comm_opts_read(struct berth_comm_opts *opts, const struct berth_comm_opts *user_opts,
			 struct berth_store *store)
{
	int ret = opts_read(berth_comm_opts, gpu, opts, user_opts, KNOWN_FLAGS);

	ret = ret ?: check_flagged(opts, gpu, BERTH_COMM_GPU);
	ret = ret ?: check_flagged(opts, rank, BERTH_COMM_RANK);
	ret = ret ?: check_flagged(opts, node, BERTH_COMM_NODE);
	ret = ret ?: check_flagged(opts, spin_ns, BERTH_COMM_SPIN);
	ret = ret ?: berth_store_opts_read(&opts->store, store);
	if (!ret && opts->store && opts->address)
		return fail(-EINVAL, "ranks meet at an address or through a store, not both");
	return ret;
}

int berth_comm_join(const struct berth_comm_opts *user_opts, int64_t timeout_ns,
		    struct berth_comm **comm)
{
	struct berth_comm_opts opts;
	struct berth_store store;
	int ret = comm ? berth_comm_opts_read(&opts, user_opts, &store) : fail_null();

	return ret ?: berth_join(&opts, timeout_ns, comm);
}

int berth_comm_split(struct berth_comm *comm, int color, int key, int64_t timeout_ns,
		     struct berth_comm **group)
{
	int ret = check_handle(comm);

	if (ret)
		return ret;
	if (!group)
		ret = fail_null();
	else if (color < BERTH_NO_COLOR)
		ret = fail(-EINVAL, "a colour is 0 or more, or BERTH_NO_COLOR; it cannot be %d",
			   color);
	worker_lock(comm->worker);
	ret = ret ? berth_collective_refuse(comm, ret)
		  : berth_group_split(comm, color, key, timeout_ns, group);
	return worker_leave(comm->worker, ret);
}

static int check_members(const struct berth_comm *comm, const int *ranks, int count)
{
	struct rank_bitmap listed = { 0 };

	for (int i = 0; i < count; i++) {
		int ret = check_rank(comm, ranks[i]);

		if (ret)
			return ret;
		if (rank_bitmap_has(&listed, ranks[i]))
			return fail(-EINVAL, "rank %d is listed twice for a group", ranks[i]);
		rank_bitmap_add(&listed, ranks[i]);
	}
	if (!rank_bitmap_has(&listed, comm->rank))
		return fail(-EINVAL, "only its members make a group, and rank %d is not listed",
			    comm->rank);
	return 0;
}

int berth_comm_create_group(struct berth_comm *comm, const int *ranks, int count,
			    int64_t timeout_ns, struct berth_comm **group)
{
	struct group_call call = { .ranks = ranks, .count = count };
	int ret = check_handle(comm)
			  ?: ranks && group ? check_members(comm, ranks, count)
					    : fail_null();

	if (ret)
		return ret;
	worker_lock(comm->worker);
	return worker_leave(comm->worker, berth_group_create(comm, &call, timeout_ns, group));
}

void berth_comm_close(struct berth_comm *comm)
{
	if (comm)
		berth_comm_leave(comm);
	berth_blocks_unmap_callers();
}

/* It takes no lock, since a signal handler may call it. */
void berth_comm_stop(struct berth_comm *comm)
{
	int saved = errno;

	if (!comm || is_inherited(comm))
		return;
	store_release(&comm->stopped, 1);
	full_barrier();
	doorbell_ring(endpoint_of(comm)->doorbell, BELL_EVENTS);
	errno = saved;
}

int berth_comm_synchronize(struct berth_comm *comm, int64_t timeout_ns)
{
	int ret = check_handle(comm);

	if (ret || !comm->worker->streams)
		return ret;
	worker_lock(comm->worker);
	return worker_leave(comm->worker, berth_streams_synchronize(comm, timeout_ns));
}

int berth_comm_rank(const struct berth_comm *comm)
{
	return comm ? comm->rank : fail_null();
}

int berth_comm_ranks(const struct berth_comm *comm)
{
	return comm ? comm->ranks : fail_null();
}

int berth_comm_fd(struct berth_comm *comm)
{
	int ret = check_handle(comm), first, last;
	struct job *job;

	if (ret)
		return ret;
	job = &comm->worker->job;
	/* The network thread rings the bell when a rank on another host is gone. */
	first = host_rank(&job->hosts, job->hosts.own, 0);
	last = host_rank(&job->hosts, job->hosts.own, host_size(&job->hosts, job->hosts.own) - 1);
	worker_lock(comm->worker);
	ret = berth_service_fd(&job->endpoint.service, &job->endpoint.doorbell->fd,
			       job->rank_slots + first, last - first + 1);
	worker_unlock(comm->worker);
	return ret;
}

static bool is_ready(struct berth_comm *comm)
{
	bool signalled = berth_windows_signalled(comm);

	return berth_collective_can_go_on(comm) || berth_groups_can_go_on(comm) ||
	       berth_recovery_can_go_on(comm) || signalled || load_acquire(&comm->stopped);
}

int berth_comm_arm(struct berth_comm *comm)
{
	int ret = check_handle(comm);

	if (ret)
		return ret;
	worker_lock(comm->worker);
	return worker_leave(comm->worker, berth_worker_arm(comm->worker, is_ready));
}

int berth_comm_get_info(const struct berth_comm *comm, struct berth_comm_info *info)
{
	struct berth_comm_info result = { 0 };
	const struct endpoint *endpoint;
	int ret = check_handle(comm);

	if (ret)
		return ret;
	endpoint = endpoint_of(comm);
	worker_lock(comm->worker);
	result.flags = (endpoint->pinned ? BERTH_COMM_IS_PINNED : 0) |
		       (endpoint->placement.enforced ? BERTH_COMM_IS_NODE_ENFORCED : 0) |
		       (load_relaxed(&endpoint->waiter.crowding) ? BERTH_COMM_IS_CROWDED : 0) |
		       (endpoint_is_adopted(endpoint) ? BERTH_COMM_IS_ADOPTED : 0) |
		       (comm->stream_error ? BERTH_COMM_HAS_STREAM_ERROR : 0);
	result.shared_bytes = berth_arena_allocated(&endpoint->arena);
	result.isa = endpoint->kernels->name;
	result.fallbacks = endpoint->fallbacks.text;
	result.node = berth_placement_node(&endpoint->placement);
	worker_unlock(comm->worker);
	return result_write(berth_comm_info, reserved, info, &result);
}

static enum berth_peer_state state_of(const struct member *member)
{
	const struct rank_slot *rank_slot = member->pair->link.rank_slot;

	if (load_acquire(member->closed))
		return BERTH_PEER_CLOSED;
	if (!rank_is_gone(rank_slot))
		return load_relaxed(&member->is_left_out) ? BERTH_PEER_LEFT_OUT : BERTH_PEER_ALIVE;
	return rank_exit_error(rank_slot) == -EPIPE	     ? BERTH_PEER_CLOSED
	       : rank_exit_error(rank_slot) == -EHOSTUNREACH ? BERTH_PEER_UNREACHABLE
							     : BERTH_PEER_DEAD;
}

int berth_comm_peer(const struct berth_comm *comm, int peer, struct berth_peer_info *info)
{
	struct berth_peer_info result = { 0 };
	int ret = check_peer(comm, peer, false);
	struct link *link;

	if (ret)
		return ret;
	link = link_to(comm, peer);
	result.state = state_of(&comm->members[peer]);
	result.host = comm->hosts.of[peer];
	result.transport = link->transport->name;
	result.reason = link->transport->reason(link);
	result.pid = link->rank_slot->pid;
	result.node = link->rank_slot->node;
	return result_write(berth_peer_info, reserved, info, &result);
}
