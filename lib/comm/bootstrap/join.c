// SPDX-License-Identifier: MIT
/*
 * Joining. The first rank to take the job's name becomes its server, which creates the arena and
 * passes it to the others. Everything else happens in the arena, where each rank takes its slot and
 * adds itself to the count. Once all ranks have joined, the server has no special role.
 */
#include <stdio.h>

#include "../stream/stream.h"
#include "recovery/origin.h"

static const struct arena_stamp stamp = { .magic = JOB_MAGIC, .version = JOB_VERSION };

struct join {
	struct job *job;
	struct rendezvous rendezvous;
	struct join_deadline deadline;
	struct peer_table *peer_table; /* NULL unless the ranks join at an address */
	int dead_rank; /* a rank that this one has seen die, or -1 */
	int marker; /* of the job's name while this rank waits in the kernel module, or -1 */
	bool old_job_in_the_way;
	struct berth_set seen; /* the ranks that have been present at some time */
};

/* The first communicator needs no setting up, since its memory is part of the job's. */
int berth_join_map(struct job *job, bool create)
{
	struct rounds_size size = berth_rounds_measure(&job->hosts, job->ranks);

	job->reserved_bytes = size.control_bytes;
	job->reserved_area_bytes = size.stage_bytes;
	return berth_job_map(job, create);
}

static union join_state read_state(const struct job_header *header)
{
	return (union join_state){ .word = load_acquire(&header->state.word) };
}

static bool is_decided(const struct job_header *header, union join_state state)
{
	return state.fault || state.joined >= header->ranks - header->elsewhere;
}

/*
 * Adds @change's count, or sets its fault. Returns false if the job has already formed or failed.
 */
static bool change_state(struct job_header *header, union join_state change)
{
	union join_state old = read_state(header), new;

	do {
		if (is_decided(header, old))
			return false;
		new = change;
		new.joined += old.joined;
	} while (!compare_exchange(&header->state.word, &old.word, new.word));

	full_barrier();
	if (is_decided(header, new))
		bell_ring(&header->bell, EVENT_ARRIVAL);
	return true;
}

/* Marks the job as failed, so that the other ranks do not keep waiting for this one. */
static bool fail_job(struct job_header *header, enum join_fault fault, int rank, int value)
{
	return change_state(header,
			    (union join_state){ .fault = fault, .rank = rank, .value = value });
}

int berth_join_explain(const char *title, union join_state state, int ranks)
{
	switch (state.fault) {
	case JOIN_SERVER_LEFT:
		return -EAGAIN;
	case JOIN_RANK_DIED:
		berth_launcher_note_loss();
		return fail(-ECONNRESET, "rank %d died while %s was forming", state.rank, title);
	case JOIN_DUPLICATE:
		return fail(
			-EEXIST,
			"rank %d of %s was claimed twice; give each rank its own number and each job its own name",
			state.rank, title);
	case JOIN_OTHER_SIZE:
		return fail(-EINVAL, "%s has %d ranks, but rank %d says it has %d", title, ranks,
			    state.rank, state.value);
	case JOIN_NO_MODULE:
		return fail(
			-ENODEV,
			"rank %d of %s does not use the kernel module, so it cannot meet the ranks that do; give it /dev/berth, or set BERTH_SOCKET_DIR for all ranks",
			state.rank, title);
	default:
		return fail(
			-EPROTONOSUPPORT,
			"rank %d of %s has a library with layout version %d, which is not compatible with version %d; use compatible builds of berth",
			state.rank, title, state.value, JOB_VERSION);
	}
}

static int refuse(struct join *join, struct job_header *header, enum join_fault fault, int value)
{
	union join_state state = { .fault = fault, .rank = join->job->rank, .value = value };

	fail_job(header, fault, state.rank, value);
	return berth_join_explain(join->rendezvous.title, state, (int)header->ranks);
}

static int serve_job(struct join *join)
{
	struct job *job = join->job;
	int ret = berth_join_map(job, true);

	if (ret)
		return ret;
	*job->header = (struct job_header){
		.stamp = stamp,
		.ranks = job->ranks,
		.elsewhere = job->ranks - host_size(&job->hosts, job->hosts.own),
	};
	return berth_endpoint_adopt(&job->endpoint, RENDEZVOUS_JOB);
}

/*
 * Whether any rank has left an existing job of another size. That happens when the survivors of a
 * failure join again as a smaller job.
 */
static bool is_ending(struct arena *arena, uint32_t ranks)
{
	if (ranks > BERTH_RANKS_MAX ||
	    berth_arena_map_fixed(
		    arena, align_up((ranks + 1) * sizeof(struct rank_slot), berth_page_bytes())))
		return false;
	for (uint32_t rank = 0; rank < ranks; rank++)
		if (rank_is_gone((struct rank_slot *)arena->fixed.data + 1 + rank))
			return true;
	return false;
}

static int attach_job(struct join *join)
{
	struct job *job = join->job;
	int ret = berth_endpoint_check_stamp(&job->endpoint, &stamp, join->rendezvous.title);
	struct job_header *header = (struct job_header *)job->endpoint.arena.fixed.data;
	union join_state state;

	if (ret == -EPROTONOSUPPORT)
		fail_job(header, JOIN_OTHER_VERSION, job->rank, JOB_VERSION);
	if (ret)
		return ret;
	state = read_state(header);
	if (state.fault)
		return -EAGAIN;
	if (header->ranks == (uint32_t)job->ranks)
		return berth_join_map(job, false);
	ret = refuse(join, header, JOIN_OTHER_SIZE, job->ranks);
	join->old_job_in_the_way =
		state.joined == header->ranks && is_ending(&job->endpoint.arena, state.joined);
	return join->old_job_in_the_way ? -EAGAIN : ret;
}

static int take_rank_slot(struct join *join)
{
	struct job *job = join->job;
	struct endpoint *endpoint = &job->endpoint;
	struct rank_slot *rank_slot = &job->rank_slots[job->rank];
	char *area = job_area(job, job->rank);
	struct slot_range slot_range = { .rank_slots = job->rank_slots,
					 .count = job->ranks,
					 .first_candidate = job->rank,
					 .candidates = 1 };
	int ret = berth_endpoint_take_slot(endpoint, slot_range);

	if (ret == -EBUSY && rank_slot_is_taken(rank_slot))
		return refuse(join, job->header, JOIN_DUPLICATE, 0);
	if (ret == -EBUSY) {
		/* An earlier process had this rank, and its job has not ended yet. */
		join->old_job_in_the_way = true;
		return -EAGAIN;
	}
	if (!ret)
		ret = berth_placement_apply(&endpoint->placement, area, job->area_bytes,
					    &endpoint->fallbacks);
	if (ret)
		return ret;
	store_relaxed(&job->control_blocks[job->rank].gpu_phase, job->device ? GPU_RANK_JOINED : 0);
	/*
	 * A memory lock applies to pages as they are faulted in, but the module's pin would
	 * allocate them all.
	 */
	if (!endpoint_is_adopted(endpoint))
		return berth_endpoint_pin(endpoint, area, job->area_bytes);
	return berth_endpoint_pin_once(endpoint, job->header, job->areas - (char *)job->header);
}

/*
 * A rank without the kernel module does not find those that wait in it, and becomes the server of
 * a second job. Neither job can form, so both fail.
 */
static void watch_markers(const struct join *join)
{
	const struct job *job = join->job;
	int rank = -1;

	if (join->marker >= 0)
		rank = berth_marker_take_rank(&join->rendezvous, join->marker);
	else if (job->endpoint.server && berth_marker_find(&join->rendezvous, job->rank))
		rank = job->rank;
	if (rank >= 0 && rank < job->ranks)
		fail_job(job->header, JOIN_NO_MODULE, rank, 0);
}

static void watch_ranks(void *arg)
{
	struct join *join = arg;
	const struct job *job = join->job;

	host_for_each(rank, &job->hosts, job->hosts.own) {
		if (rank_is_gone(&job->rank_slots[rank])) {
			fail_job(job->header, JOIN_RANK_DIED, rank, 0);
		} else if (load_relaxed(&job->rank_slots[rank].pid) &&
			   !berth_set_has(&join->seen, rank)) {
			berth_set_add(&join->seen, rank);
			berth_join_deadline_extend(&join->deadline);
		}
	}
	watch_markers(join);
}

/*
 * Ranks that join at an address also learn of failures on other hosts, and of ranks that failed
 * before taking a rank slot.
 */
static int check_other_ranks(const struct join *join)
{
	return join->peer_table ? berth_peer_table_check(join->peer_table) : 0;
}

static int poll_state(void *arg)
{
	struct join *join = arg;
	union join_state state = read_state(join->job->header);

	if (state.fault == JOIN_RANK_DIED)
		join->dead_rank = state.rank;
	if (state.fault)
		return berth_join_explain(join->rendezvous.title, state, join->job->ranks);
	return is_decided(join->job->header, state) ? 0 : check_other_ranks(join) ?: POLL_AGAIN;
}

/* Names the ranks that never arrived or, if all did, those that have given up since. */
static int explain_absence(struct join *join, int ret)
{
	const struct job *job = join->job;
	const struct hosts *hosts = &job->hosts;
	struct berth_set missing = { 0 };
	char names[256];
	bool all_seen;

	watch_ranks(join);
	all_seen = berth_set_count(&join->seen) == host_size(hosts, hosts->own);
	host_for_each(rank, hosts, hosts->own)
		if (all_seen ? !rank_slot_is_taken(&job->rank_slots[rank])
			     : !berth_set_has(&join->seen, rank))
			berth_set_add(&missing, rank);
	berth_name_ranks(&missing, names, sizeof(names));
	berth_wait_explain(ret, "%s of %d to join %s", names, job->ranks, join->rendezvous.title);
	berth_rendezvous_explain_isolation(&join->rendezvous);
	return ret;
}

static int await_others(struct join *join)
{
	struct job *job = join->job;
	struct job_header *header = job->header;
	struct waiter waiter = { .bell = &header->bell, .watch = watch_ranks, .owner = join };
	union join_state leave = { .joined = UINT16_MAX };
	int ret;

	change_state(header, (union join_state){ .joined = 1 });
	/* Publish the arena only now, or a client could take the server's own rank slot. */
	ret = job->endpoint.server
		      ? berth_server_publish(job->endpoint.server, job->endpoint.arena.access.memfd)
		      : 0;
	if (ret)
		return ret;
	do
		ret = wait_for(&waiter, EVENT_ARRIVAL,
			       berth_time_left(berth_join_deadline(&join->deadline)), poll_state,
			       join);
	while (berth_join_keeps_waiting(&join->deadline, &ret));
	if (!wait_was_cut(ret))
		return ret;

	explain_absence(join, ret);
	if (job->endpoint.server)
		leave.fault = JOIN_SERVER_LEFT;
	if (change_state(header, leave) || read_state(header).fault == JOIN_SERVER_LEFT)
		return ret;
	/* The job formed or failed at the last moment. */
	return poll_state(join) == POLL_AGAIN ? ret : poll_state(join);
}

static int find_server(struct join *join)
{
	struct endpoint *endpoint = &join->job->endpoint;
	int ret, cut;

	do {
		ret = cut = berth_rendezvous_join(&join->rendezvous,
						  berth_join_deadline(&join->deadline),
						  &endpoint->server, &endpoint->arena.access);
	} while (berth_join_keeps_waiting(&join->deadline, &ret));
	return ret == cut ? ret
			  : berth_wait_explain(ret, "the ranks of %s", join->rendezvous.title);
}

static void leave_job(struct endpoint *endpoint)
{
	berth_server_close(endpoint->server);
	endpoint->server = NULL;
	berth_service_stop(&endpoint->service, 0);
	berth_arena_close(&endpoint->arena);
}

/* Gives -EAGAIN if the job that holds the name is ending. */
static int try_joining(struct join *join)
{
	struct endpoint *endpoint = &join->job->endpoint;
	int ret = check_other_ranks(join) ?: find_server(join);

	join->old_job_in_the_way = false;
	if (!ret)
		ret = endpoint->server ? serve_job(join) : attach_job(join);
	if (!ret)
		ret = take_rank_slot(join);
	if (!ret && join->rendezvous.in_module && endpoint_is_adopted(endpoint))
		join->marker = berth_marker_open(&join->rendezvous);
	if (!ret)
		ret = await_others(join);
	berth_private_fd_close(join->marker);
	join->marker = -1;
	if (ret)
		leave_job(endpoint);
	return ret;
}

/* Jobs with different stores may have the same name, and one of a single rank has made no key. */
static int name_rendezvous(struct join *join, const struct berth_comm_opts *opts)
{
	bool is_private = opts->store && !join->peer_table;
	unsigned long long nonce = 0;
	char group[BERTH_NAME_MAX + 1];
	int ret = is_private ? berth_random_bytes(&nonce, sizeof(nonce)) : 0;

	snprintf(group, sizeof(group), "%.100s@%016llx", opts->group ?: "", nonce);
	return ret
		       ?: berth_rendezvous_init(&join->rendezvous, RENDEZVOUS_JOB, opts->job,
						is_private ? group : opts->group, opts->key,
						opts->socket_dir);
}

static int join_host(struct join *join, const struct berth_comm_opts *opts)
{
	int ret = name_rendezvous(join, opts);
	int64_t pause_ns = 0;

	while (!ret && (ret = try_joining(join)) == -EAGAIN) {
		ret = berth_rendezvous_pause(berth_join_deadline(&join->deadline), &pause_ns);
		if (berth_join_keeps_waiting(&join->deadline, &ret)) {
			ret = 0;
			continue;
		}
		if (ret && join->old_job_in_the_way)
			berth_wait_explain(ret, "the rest of an earlier %s to close it",
					   join->rendezvous.title);
		else if (ret == -ETIMEDOUT &&
			 berth_now_ns() - berth_join_deadline(&join->deadline) < BERTH_SEC)
			ret = 0; /* try once more, to name the missing ranks */
		else
			berth_wait_explain(ret, "the ranks of %s", join->rendezvous.title);
	}
	return ret;
}

/*
 * The ranks have already gathered at an address, and cannot wait for one of them to repeat its
 * join. So this step ignores signals and has its own timeout.
 */
static int join_host_and_confirm(struct join *join, const struct berth_comm_opts *opts)
{
	int own, ret;

	join->deadline = (struct join_deadline){
		.timeout_at = berth_deadline(berth_peer_table_step_ns(join->peer_table)),
		.ignores_signals = true,
	};
	own = join_host(join, opts);
	ret = berth_peer_table_confirm(join->peer_table, own, join->dead_rank);
	if (ret && !own)
		leave_job(&join->job->endpoint);
	return ret;
}

/* All ranks have the same layout, so all fail here, and none needs to tell the others. */
static int check_host_sizes(const struct hosts *hosts)
{
	for (int host = 0; host < hosts->count; host++)
		if (host_size(hosts, host) > BERTH_HOST_RANKS_MAX)
			return fail(
				-EINVAL,
				"a host can have at most %d ranks of a job, but that of rank %d has %d; spread the job over more hosts",
				BERTH_HOST_RANKS_MAX, host_rank(hosts, host, 0),
				host_size(hosts, host));
	return 0;
}

/*
 * Ranks that join at an address learn there which ranks share their host, and then join those.
 * *@timeout_ns becomes the time that is left for the rest of the join.
 */
static int join_job(struct job *job, struct berth_comm_opts *opts, struct identity *identity,
		    int64_t *timeout_ns)
{
	struct join join = { .job = job,
			     .deadline = berth_join_deadline_begin(*timeout_ns),
			     .dead_rank = -1,
			     .marker = -1 };
	int ret = 0;

	/* The ranks of a grow have agreed to join, and none of them will come a second time. */
	if (identity->watch)
		join.deadline = (struct join_deadline){ .watch = identity->watch,
							.timeout_at = berth_deadline(*timeout_ns),
							.ignores_signals = true };
	if (opts->address || (opts->store && job->ranks > 1))
		ret = berth_peer_table_exchange(job, opts, identity, &join.deadline,
						&join.peer_table);
	ret = ret ?: check_host_sizes(&job->hosts);
	if (!ret && opts->socket_dir && !(job->socket_dir = strdup(opts->socket_dir)))
		ret = fail_no_memory();
	if (!ret)
		ret = join.peer_table ? join_host_and_confirm(&join, opts) : join_host(&join, opts);
	if (join.peer_table)
		*timeout_ns = berth_peer_table_step_ns(join.peer_table);
	else
		*timeout_ns = berth_time_left(
			(int64_t)max_size(join.deadline.timeout_at, join.deadline.grace_until));
	berth_join_deadline_end(&join.deadline, ret);
	berth_peer_table_close(join.peer_table);
	berth_set_clear(&join.seen);
	return ret;
}

int berth_join_finish(struct worker *worker, struct berth_comm **out)
{
	const struct job *job = &worker->job;
	struct berth_comm *comm;
	int ret;

	berth_worker_start(worker);
	comm = berth_comm_create(worker, NULL, job->ranks);
	if (!comm)
		return -ENOMEM;
	ret = berth_collectives_create(comm);
	if (ret) {
		berth_comm_destroy(comm);
		return ret;
	}
	berth_collectives_attach(comm, job->reserved, job->areas, job->area_bytes);
	berth_comm_watch_members(comm);
	worker->open_comms = 1;
	*out = comm;
	return 0;
}

/* The other hosts may take one step to finish joining, and the leaders another to connect. */
static int await_other_hosts(struct berth_comm *comm, int64_t step_ns)
{
	int64_t deadline = berth_deadline(2 * step_ns + BERTH_SEC);
	int ret;

	worker_lock(comm->worker);
	do
		ret = berth_collective_run(comm, &(struct call){ .kind = CALL_BARRIER }, 0,
					   berth_time_left(deadline));
	while (ret == -EINTR);
	worker_unlock(comm->worker);
	if (ret)
		berth_error_append("; the job was forming");
	return ret;
}

static int start_serving(struct berth_comm *comm, int64_t timeout_ns)
{
	struct worker *worker = comm->worker;
	int ret = berth_job_start(&worker->job);

	if (!ret && spans_hosts(comm))
		ret = await_other_hosts(comm, timeout_ns);
	if (!ret && worker->job.device)
		ret = berth_device_connect(&worker->job, timeout_ns) ?: berth_streams_start(worker);
	if (!ret)
		berth_activity_end_join(worker);
	return ret ?: berth_progress_thread_start(worker);
}

int berth_join_as(struct berth_comm_opts *opts, struct identity *identity, struct origin *origin,
		  int64_t timeout_ns, struct berth_comm **out)
{
	struct worker *worker = origin ? berth_worker_create(opts->rank, opts->ranks) : NULL;
	struct berth_comm *comm;
	struct job *job;
	int ret;

	if (!worker) {
		berth_origin_destroy(origin, false);
		return -ENOMEM;
	}
	job = &worker->job;
	worker->origin = origin;
	worker->pool = opts->pool;
	berth_activity_begin_join(worker, opts);
	ret = berth_endpoint_init(&job->endpoint, opts->flags & BERTH_COMM_STRICT,
				  opts->flags & BERTH_COMM_SPIN ? &opts->spin_ns : NULL);
	ret = ret
		      ?: berth_endpoint_place(&job->endpoint,
					      opts->flags & BERTH_COMM_NODE ? &opts->node : NULL);
	if (!ret && opts->flags & BERTH_COMM_GPU)
		ret = berth_device_open(job, opts->gpu);
	ret = ret ?: join_job(job, opts, identity, &timeout_ns);
	ret = ret ?: berth_join_finish(worker, &comm);
	if (ret) {
		berth_origin_destroy(origin, false);
		berth_worker_destroy(worker, false);
		return ret;
	}
	berth_origin_keep_key(origin, identity);
	ret = start_serving(comm, timeout_ns);
	if (ret)
		berth_comm_leave(comm);
	else
		*out = comm;
	return ret;
}

int berth_join(struct berth_comm_opts *opts, int64_t timeout_ns, struct berth_comm **out)
{
	struct identity identity;

	return berth_identify(opts, &identity)
		       ?: berth_join_as(opts, &identity, berth_origin_create(opts, &identity),
					timeout_ns, out);
}
