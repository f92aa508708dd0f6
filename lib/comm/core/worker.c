// SPDX-License-Identifier: MIT
/* A worker's life, its watch over the peers, and its fd. */
#include "comm.h"

#define ALL_EVENTS (EVENT_MESSAGE | EVENT_SPACE | EVENT_SIGNAL | EVENT_LOCAL)

struct worker *berth_worker_create(int rank, int ranks)
{
	struct worker *worker = calloc(1, sizeof(*worker) + ranks * sizeof(struct pair));

	if (!worker) {
		berth_error_set("out of memory");
		return NULL;
	}
	worker->activity.record = berth_record_create(rank_record_bytes(ranks));
	if (!worker->activity.record) {
		free(worker);
		return NULL;
	}
	TAILQ_INIT(&worker->activity.waiting);
	worker->job.rank = rank;
	worker->job.ranks = ranks;
	berth_lock_init(&worker->job.lock);
	berth_hosts_arrange(&worker->job.hosts, rank, ranks, NULL);
	TAILQ_INIT(&worker->any_receives);
	return worker;
}

static void watch_with_lock(void *arg)
{
	struct worker *worker = arg;

	worker_lock(worker);
	berth_worker_watch(worker);
	worker->activity.has_ticked = true;
	worker_unlock(worker);
}

static void rest(void *arg)
{
	struct worker *worker = arg;

	job_stop_polling(&worker->job);
}

void berth_worker_start(struct worker *worker)
{
	struct job *job = &worker->job;
	struct endpoint *endpoint = &job->endpoint;
	struct waiter *waiter = &endpoint->waiter;

	for (int peer = 0; peer < job->ranks; peer++) {
		struct pair *pair = &worker->pairs[peer];

		berth_link_init(&pair->link, job, peer);
		pair->record = &worker->activity.record->peers[peer];
		TAILQ_INIT(&pair->sends);
		TAILQ_INIT(&pair->receives);
		TAILQ_INIT(&pair->unexpected);
	}
	berth_activity_describe_peers(worker);
	endpoint->doorbell = &job->rank_slots[job->rank].doorbell;
	waiter->bell = &endpoint->doorbell->thread;
	waiter->watch = watch_with_lock;
	waiter->rest = job->network ? rest : NULL;
	waiter->owner = worker;
	berth_endpoint_judge_crowding(endpoint, job->rank_slots, job->ranks);
	worker->spare_waiter = *waiter;
	worker->spare_waiter.adaptive = false;
	worker->spins_with_lock =
		waiter->spin_ns && !waiter->crowding && !job->network && !job->device;
	berth_log(BERTH_LOG_INFO, "rank %d of %d joined, with %s kernels", job->rank, job->ranks,
		  endpoint->kernels->name);
}

void berth_worker_destroy(struct worker *worker, bool inherited)
{
	for (struct berth_request *request = LIST_FIRST(&worker->spare_requests), *next; request;
	     request = next) {
		next = LIST_NEXT(request, in_comm);
		free(request);
	}
	for (int peer = 0; peer < worker->job.ranks; peer++)
		free(worker->pairs[peer].partial);
	berth_hash_free(&worker->contexts);
	berth_job_close(&worker->job, inherited);
	berth_activity_close(worker, inherited);
	free(worker);
}

static __cold void note_gone(struct worker *worker, struct pair *pair)
{
	struct link *link = &pair->link;
	struct berth_comm *comm;
	uint32_t none = 0;

	link->error = rank_exit_error(link->rank_slot);
	berth_activity_note_departure(worker, link->peer);
	worker->remote_gone += !job_is_here(&worker->job, link->peer);
	if (!pair->reserved_by)
		link->transport->disconnect(link);
	if (link->error == -ECONNRESET)
		compare_exchange(&worker->job.header->first_dead, &none, link->peer + 1);
	LIST_FOREACH(comm, &worker->comms, in_worker)
		if (comm->rank_of[link->peer] >= 0)
			berth_comm_note_departure(comm, comm->rank_of[link->peer]);
}

static void check_pair(struct worker *worker, struct pair *pair)
{
	if (unlikely(rank_is_gone(pair->link.rank_slot)) && !pair->link.error)
		note_gone(worker, pair);
}

void berth_worker_note_departures(struct worker *worker)
{
	const struct job *job = &worker->job;
	uint32_t closures = load_acquire(&job->control_blocks[job->rank].closures);
	struct berth_comm *comm;

	if (unlikely(load_acquire(&job->remote_gone) != worker->remote_gone))
		for (int peer = 0; peer < job->ranks; peer++)
			check_pair(worker, &worker->pairs[peer]);
	host_for_each(peer, &job->hosts, job->hosts.own)
		check_pair(worker, &worker->pairs[peer]);
	if (likely(closures == worker->closures_seen))
		return;
	worker->closures_seen = closures;
	LIST_FOREACH(comm, &worker->comms, in_worker)
		for (int rank = 0; rank < comm->ranks; rank++)
			berth_comm_note_departure(comm, rank);
}

void berth_worker_watch(struct worker *worker)
{
	berth_worker_note_departures(worker);
	berth_skip_stale_messages(worker);
	if (!TAILQ_EMPTY(&worker->any_receives))
		berth_receives_unstick(worker);
	if (worker->check_held_windows)
		worker->check_held_windows(worker);
}

static bool pair_is_ready(struct pair *pair)
{
	if (pair->stalled && pair->link.transport->has_room(&pair->link)) {
		pair->stalled = false;
		return true;
	}
	return !pair->acquired_by && berth_pair_has_user_message(pair);
}

/* Without a limit, a peer that never stops sending would keep the caller here. */
#define PASSES_PER_ARM 64

int berth_worker_arm(struct worker *worker, bool (*is_ready)(struct berth_comm *comm))
{
	struct job *job = &worker->job;
	int ret = berth_endpoint_arm(&job->endpoint, ALL_EVENTS), passes = 0;
	struct berth_comm *comm;
	bool ready;

	if (ret)
		return ret;
	berth_worker_watch(worker);
	while (worker->pending && passes < PASSES_PER_ARM && berth_progress_as_caller(worker))
		passes++;
	ready = passes == PASSES_PER_ARM || worker->departures != worker->departures_when_armed;
	worker->departures_when_armed = worker->departures;
	LIST_FOREACH(comm, &worker->comms, in_worker)
		ready |= is_ready(comm);
	if (job->network) {
		ready |= job->network->take_event(job);
		job_stop_polling(job);
	}
	peer_for_each_in_use(peer, job)
		ready = ready || pair_is_ready(&worker->pairs[peer]);
	if (ready || worker->uncollected)
		berth_service_raise_fd(&job->endpoint.service);
	else
		berth_activity_arm(worker);
	return 0;
}
