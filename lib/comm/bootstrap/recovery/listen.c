// SPDX-License-Identifier: MIT
/* Which of the running ranks open a waiting list, and how many newcomers are on those. */
#include "recovery.h"

static void close_list(struct origin *origin)
{
	origin->waiting_list->ops->close(origin->waiting_list, false);
	origin->waiting_list = NULL;
}

/* The listeners among this host's members. */
struct listeners {
	int count, newcomers;
	uint32_t heartbeats;
};

static struct listeners find_listeners(const struct berth_comm *comm)
{
	const struct job *job = &comm->worker->job;
	struct listeners listeners = { 0 };

	host_for_each(rank, &comm->hosts, comm->hosts.own) {
		int peer = job_rank(comm, rank);
		uint32_t word = load_relaxed(&job->control_blocks[peer].newcomers);

		if (!word || rank_is_gone(&job->rank_slots[peer]) ||
		    load_acquire(&comm->members[rank].error))
			continue;
		listeners.count++;
		listeners.newcomers += (int)min_size((word - 1) % (1U << LISTENER_COUNT_BITS),
						     BERTH_NEWCOMERS_MAX);
		listeners.heartbeats += word >> LISTENER_COUNT_BITS;
	}
	return listeners;
}

static bool host_has_running_listener(const struct berth_comm *comm, struct origin *origin)
{
	struct listeners listeners = find_listeners(comm);

	if (!listeners.count || !origin->heartbeat_seen_at ||
	    listeners.heartbeats != origin->heartbeats)
		origin->heartbeat_seen_at = berth_now_ns();
	origin->heartbeats = listeners.heartbeats;
	return listeners.count && berth_now_ns() - origin->heartbeat_seen_at < SILENCE_NS;
}

/* It needs no lock, and does not depend on the rank's having made a call since. */
static bool is_left_out(const struct berth_comm *comm)
{
	uint32_t entry;

	for (int i = 0;
	     i < BERTH_HOST_RANKS_MAX && (entry = load_acquire(&comm->header->left_out[i])); i++)
		if ((int)(entry & UINT16_MAX) == comm->rank)
			return true;
	return load_acquire(&comm->notices[NOTICE_LEFT_OUT]);
}

bool berth_listener_is_left_out(struct origin *origin)
{
	bool result = false;

	pthread_mutex_lock(&origin->watch_lock);
	for (size_t i = 0; i < ARRAY_SIZE(origin->watched); i++)
		result |= origin->watched[i] && is_left_out(origin->watched[i]);
	pthread_mutex_unlock(&origin->watch_lock);
	return result;
}

/* Returns whether the last call was for another communicator. */
static bool watch_only(const struct berth_comm *comm, struct origin *origin)
{
	bool is_new;

	pthread_mutex_lock(&origin->watch_lock);
	is_new = origin->watched[0] != comm;
	origin->watched[0] = comm;
	origin->watched[1] = NULL;
	pthread_mutex_unlock(&origin->watch_lock);
	return is_new;
}

/* A shrink may only make a copy, so the old communicator is watched for as long as it is open. */
void berth_newcomers_note_shrink(const struct berth_comm *comm, const struct berth_comm *shrunk)
{
	struct origin *origin = comm->worker->origin;

	pthread_mutex_lock(&origin->watch_lock);
	if (origin->watched[0] == comm || origin->watched[1] == comm) {
		origin->watched[0] = comm;
		origin->watched[1] = shrunk;
	}
	pthread_mutex_unlock(&origin->watch_lock);
}

/* A group may keep this rank in the job, but it must not hold newcomers that it cannot admit. */
void berth_newcomers_note_close(const struct berth_comm *comm)
{
	struct origin *origin = comm->worker->origin;
	bool was_watched = false, watches_another = false;

	if (is_inherited(comm))
		return;
	pthread_mutex_lock(&origin->watch_lock);
	for (size_t i = 0; i < ARRAY_SIZE(origin->watched); i++) {
		if (origin->watched[i] == comm) {
			origin->watched[i] = NULL;
			was_watched = true;
		}
		watches_another |= origin->watched[i] != NULL;
	}
	pthread_mutex_unlock(&origin->watch_lock);
	if (was_watched && (!watches_another || is_left_out(comm)))
		berth_newcomers_end_grow(origin, true);
}

static int listen_by_name(struct origin *origin)
{
	if (origin->waiting_list && berth_now_ns() < origin->listen_due_at)
		return 0;
	origin->listen_due_at = berth_deadline(WATCH_TICK_NS);
	if (origin->waiting_list)
		berth_waiting_shm_tell_module(origin->waiting_list);
	if (origin->waiting_list && berth_waiting_shm_is_outdated(origin, origin->waiting_list))
		close_list(origin);
	return origin->waiting_list ? 0 : berth_waiting_shm_open(origin, &origin->waiting_list);
}

static int listen_at_address(struct berth_comm *comm, struct origin *origin)
{
	int ret;

	if (origin->waiting_list || host_has_running_listener(comm, origin) ||
	    berth_now_ns() < origin->listen_due_at)
		return 0;
	ret = berth_waiting_tcp_open(&comm->worker->job, origin, NULL, &origin->waiting_list);
	if (ret != -EADDRINUSE)
		return ret;
	origin->listen_due_at = berth_deadline(WATCH_TICK_NS);
	return 0;
}

/* The store has one entry, which a rank that is lost since, or a grow, may have replaced. */
static int listen_for_store(struct berth_comm *comm, struct origin *origin,
			    const struct berth_store *store)
{
	uint32_t changes = load_relaxed(&comm->gone) + 1;
	int ret = origin->waiting_list ? 0
				       : berth_waiting_tcp_open(&comm->worker->job, origin, store,
								&origin->waiting_list);

	if (!ret && origin->published_at != changes)
		ret = berth_waiting_tcp_publish(origin->waiting_list, store);
	if (!ret)
		origin->published_at = changes;
	return ret;
}

static bool is_lowest_left(const struct berth_comm *comm)
{
	for (int rank = 0; rank < comm->rank; rank++)
		if (!load_acquire(&comm->members[rank].error))
			return false;
	return true;
}

int berth_newcomers_listen(struct berth_comm *comm, const struct berth_store *store, bool is_grow)
{
	struct origin *origin = comm->worker->origin;
	bool is_new;
	int ret = 0;

	if (comm->is_reordered)
		return fail(
			-EINVAL,
			"a group can grow only if its ranks are in the order of their original ranks");
	if (origin->uses_store != !!store)
		return fail(-EINVAL, "the job was %sjoined through a store, so %s here",
			    store ? "not " : "", store ? "give none" : "give that");
	/* It must not take a port, or the store's entry, from the ranks that go on. */
	if (is_left_out(comm))
		return 0;
	is_new = watch_only(comm, origin);
	pthread_mutex_lock(&origin->lock);
	if (is_new)
		origin->published_at = 0;
	if (joins_by_name(origin))
		ret = listen_by_name(origin);
	else if (origin->opts.address)
		ret = listen_at_address(comm, origin);
	else if (store && (!is_grow || is_lowest_left(comm)))
		ret = listen_for_store(comm, origin, store);
	pthread_mutex_unlock(&origin->lock);
	return ret;
}

int berth_newcomers_read(struct origin *origin, struct newcomer *newcomers)
{
	int count;

	pthread_mutex_lock(&origin->lock);
	count = origin->waiting_list
			? origin->waiting_list->ops->read(origin->waiting_list, newcomers)
			: 0;
	pthread_mutex_unlock(&origin->lock);
	return count;
}

int berth_newcomers_count(struct berth_comm *comm)
{
	struct origin *origin = comm->worker->origin;

	return joins_by_name(origin) ? berth_newcomers_read(origin, NULL)
				     : find_listeners(comm).newcomers;
}

void berth_newcomers_answer(struct origin *origin, uint64_t ticket,
			    const struct invitation *invitation)
{
	pthread_mutex_lock(&origin->lock);
	if (origin->waiting_list)
		origin->waiting_list->ops->answer(origin->waiting_list, ticket, invitation);
	pthread_mutex_unlock(&origin->lock);
}

bool berth_newcomers_have(struct origin *origin, uint64_t ticket)
{
	bool has;

	pthread_mutex_lock(&origin->lock);
	has = origin->waiting_list && origin->waiting_list->ops->has(origin->waiting_list, ticket);
	pthread_mutex_unlock(&origin->lock);
	return has;
}

void berth_newcomers_remove(struct origin *origin, uint64_t ticket)
{
	pthread_mutex_lock(&origin->lock);
	if (origin->waiting_list)
		origin->waiting_list->ops->remove(origin->waiting_list, ticket);
	pthread_mutex_unlock(&origin->lock);
}

void berth_newcomers_end_grow(struct origin *origin, bool frees_port)
{
	pthread_mutex_lock(&origin->lock);
	origin->published_at = 0;
	/* A list in shared memory serves the ranks of a new join as it is. */
	if (frees_port && origin->waiting_list && !joins_by_name(origin))
		close_list(origin);
	pthread_mutex_unlock(&origin->lock);
}
