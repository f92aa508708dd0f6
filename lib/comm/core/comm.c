// SPDX-License-Identifier: MIT
/* Making and freeing a communicator, and knowing which of its members are gone. */
#include <stdio.h>

#include "comm.h"

/* Closing a communicator with up to this many ranks connects to each of them. */
#define MOST_TOLD_DIRECTLY 64

/* What a member's @closed points to until the communicator has its shared memory. */
static const uint64_t never_closed;

struct berth_comm *berth_comm_find(const struct worker *worker, uint32_t context)
{
	struct hash_node *node = hash_find(&worker->contexts, context);

	return node ? container_of(node, struct berth_comm, context_node) : NULL;
}

static bool is_large(const struct berth_comm *comm)
{
	return comm->ranks > MOST_TOLD_DIRECTLY && spans_hosts(comm);
}

/* Whether a large communicator that is older than @context has the same closure slot. */
static bool slot_is_taken(const struct worker *worker, uint32_t context)
{
	const struct berth_comm *comm;

	LIST_FOREACH(comm, &worker->comms, in_worker)
		if (is_large(comm) && comm->context % CLOSURE_SLOTS == context % CLOSURE_SLOTS &&
		    (int32_t)(comm->context - context) < 0)
			return true;
	return false;
}

/*
 * Context 0 is the first communicator's on every rank. The numbers may wrap. A large communicator
 * gets a closure slot of its own, if one is free.
 */
static uint32_t choose_context(struct worker *worker, bool needs_slot)
{
	int tries = needs_slot ? CLOSURE_SLOTS : 0;

	do
		worker->last_context++;
	while (!worker->last_context || berth_comm_find(worker, worker->last_context) ||
	       (tries-- > 0 && slot_is_taken(worker, worker->last_context)));
	return worker->last_context;
}

uint32_t berth_comm_choose_context(const struct berth_comm *parent)
{
	return choose_context(parent->worker, is_large(parent));
}

static void notify_closure(const struct job *job, int peer)
{
	fetch_add(&job->control_blocks[peer].closures, 1);
	full_barrier();
	doorbell_ring(&job->rank_slots[peer].doorbell, BELL_EVENTS);
}

static void closed_by_peer(struct exposure *exposure, uint32_t index)
{
	const struct job *job =
		&container_of(exposure, struct berth_comm, close_exposure)->worker->job;

	(void)index;
	notify_closure(job, job->rank);
}

static bool note_closure(struct berth_comm *comm, int rank)
{
	const struct job *job = &comm->worker->job;
	uint64_t closed;

	if (rank < 0 || is_on_this_host(comm, rank) || comm->remote_closed[rank])
		return false;
	closed = job->network->read_closure(job, job_rank(comm, rank), comm->members[rank].context);
	if (closed)
		store_release(&comm->remote_closed[rank], closed);
	return closed;
}

static void check_closures(struct closure_watch *watch, int peer)
{
	struct berth_comm *comm = container_of(watch, struct berth_comm, closure_watch);
	bool any = peer >= 0 && note_closure(comm, comm->rank_of[peer]);

	for (int rank = 0; peer < 0 && rank < comm->ranks; rank++)
		any |= note_closure(comm, rank);
	if (any)
		notify_closure(&comm->worker->job, comm->worker->job.rank);
}

void berth_comm_watch_members(struct berth_comm *comm)
{
	struct job *job = &comm->worker->job;

	if (!is_large(comm))
		return;
	comm->closure_watch.check = check_closures;
	job->network->watch_closures(job, &comm->closure_watch, true);
}

static bool add_members(struct berth_comm *comm, const int *ranks)
{
	const struct job *job = &comm->worker->job;
	uint64_t *hosts = calloc(comm->ranks, sizeof(*hosts));

	if (!hosts)
		return false;
	memset(comm->rank_of, -1, job->ranks * sizeof(*comm->rank_of));
	for (int rank = 0; rank < comm->ranks; rank++) {
		struct member *member = &comm->members[rank];
		int peer = ranks ? ranks[rank] : rank;

		member->pair = &comm->worker->pairs[peer];
		member->previous_rank = member->original_rank = (int16_t)rank;
		member->closed =
			job_is_here(job, peer) ? &never_closed : &comm->remote_closed[rank];
		match_queue_init(&member->untagged);
		match_queue_init(&member->any_tag);
		match_queue_init(&member->collective);
		comm->rank_of[peer] = (int16_t)rank;
		hosts[rank] = job->hosts.of[peer];
	}
	comm->rank = comm->rank_of[job->rank];
	berth_hosts_arrange(&comm->hosts, comm->rank, comm->ranks, hosts);
	free(hosts);
	return true;
}

/* If @context is 0, it chooses one for a group. */
struct berth_comm *berth_comm_create_at(struct worker *worker, const int *ranks, int count,
					uint32_t context)
{
	struct berth_comm *comm = calloc(1, sizeof(*comm) + count * sizeof(struct member) +
						    (count + COMM_NOTICES) * sizeof(uint64_t));

	if (!comm) {
		berth_error_set("out of memory");
		return NULL;
	}
	comm->generation = berth_fork_generation;
	comm->worker = worker;
	comm->kernels = worker->job.endpoint.kernels;
	comm->ranks = count;
	comm->remote_closed = (uint64_t *)(comm->members + count);
	comm->notices = comm->remote_closed + count;
	match_queue_init(&comm->any_peer.untagged);
	match_queue_init(&comm->any_peer.any_tag);
	STAILQ_INIT(&comm->closed_ranges);
	if (!add_members(comm, ranks)) {
		free(comm);
		berth_error_set("out of memory");
		return NULL;
	}
	if (ranks && !context)
		context = choose_context(worker, is_large(comm));
	comm->context_node.key = comm->context = context;
	berth_hash_insert(&worker->contexts, &comm->context_node);
	LIST_INSERT_HEAD(&worker->comms, comm, in_worker);
	comm->close_exposure = (struct exposure){
		.node.key = comm->context,
		.signals = (char *)comm->remote_closed,
		.signal_stride = sizeof(uint64_t),
		.signal_count = count + COMM_NOTICES,
		.signalled = closed_by_peer,
	};
	job_expose(&worker->job, &comm->close_exposure, true);
	return comm;
}

struct berth_comm *berth_comm_create(struct worker *worker, const int *ranks, int count)
{
	return berth_comm_create_at(worker, ranks, count, 0);
}

void berth_comm_set_header(struct berth_comm *comm, struct comm_header *header)
{
	comm->header = header;
	host_for_each(rank, &comm->hosts, comm->hosts.own)
		comm->members[rank].closed = &header->closed[rank];
	for (int rank = 0; rank < comm->ranks; rank++)
		berth_comm_note_departure(comm, rank);
}

static void send_signal(struct berth_comm *comm, int rank, uint32_t index, uint64_t value)
{
	struct link *link = link_to(comm, rank);
	struct put notice = {
		.key = comm->members[rank].context,
		.index = index,
		.op = BERTH_SIGNAL_SET,
		.value = value,
		.flags = PUT_CONTROL,
	};

	link->transport->signal(link, &notice);
}

void berth_comm_send_notice(struct berth_comm *comm, int rank, enum comm_notice notice,
			    uint64_t value)
{
	send_signal(comm, rank, comm->ranks + notice, value);
}

void berth_comm_send_exclusion(struct berth_comm *comm, int rank, union exclusion exclusion)
{
	if (!is_on_this_host(comm, rank)) {
		berth_comm_send_notice(comm, rank, NOTICE_EXCLUSION, exclusion.value);
		return;
	}
	store_release(&comm->header->exclusion, exclusion.value);
	notify_closure(&comm->worker->job, job_rank(comm, rank));
}

/*
 * The notice goes to each peer directly, so that it comes after this rank's last message. That of a
 * large communicator goes by its closure slot, unless it would seem to close an older one too.
 */
void berth_comm_announce_close(struct berth_comm *comm, uint32_t rounds)
{
	struct job *job = &comm->worker->job;
	bool uses_slot = is_large(comm) && !slot_is_taken(comm->worker, comm->context);

	if (uses_slot)
		job->network->announce_closure(job, comm->context, rounds);
	store_release(&comm->header->closed[comm->rank], rounds + UINT64_C(1));
	for (int rank = 0; rank < comm->ranks; rank++) {
		if (rank == comm->rank || comm->members[rank].error)
			continue;
		if (is_on_this_host(comm, rank))
			notify_closure(job, job_rank(comm, rank));
		else if (!uses_slot)
			send_signal(comm, rank, comm->rank, rounds + UINT64_C(1));
	}
}

static void close_requests(struct berth_comm *comm, bool is_last)
{
	struct berth_request *request;

	while ((request = LIST_FIRST(&comm->requests))) {
		/* Nobody will transfer the rest, and a forked child must leave the rings alone. */
		if (is_last || is_inherited(comm)) {
			if (request->bound_to)
				request->bound_to->receiving = NULL;
			request->bound_to = NULL;
			request->message.done = 0;
		} else if (request->bound_to) {
			berth_receive_abandon(request);
		}
		berth_request_withdraw(request);
		berth_request_free(request);
	}
}

void berth_comm_close_messages(struct berth_comm *comm, bool is_last)
{
	close_requests(comm, is_last);
	for (int rank = 0; rank < comm->ranks; rank++) {
		struct pair *pair = comm->members[rank].pair;

		pair->shared_closed_comm = true;
		if (pair->reserved_by == comm)
			pair->reserved_by = NULL;
		if (pair->acquired_by == comm && !is_inherited(comm)) {
			berth_acquired_release(comm, rank);
		} else if (pair->acquired_by == comm) {
			if (pair->acquired_copy)
				berth_unexpected_free(pair->acquired_copy);
			pair->acquired_by = NULL;
		}
	}
	berth_match_close(comm);
}

void berth_comm_destroy(struct berth_comm *comm)
{
	struct worker *worker = comm->worker;

	if (!is_inherited(comm))
		job_expose(&worker->job, &comm->close_exposure, false);
	if (!is_inherited(comm) && comm->closure_watch.check)
		worker->job.network->watch_closures(&worker->job, &comm->closure_watch, false);
	berth_hash_remove(&worker->contexts, &comm->context_node);
	LIST_REMOVE(comm, in_worker);
	free(comm->stream_error_text);
	free(comm);
}

static void mark_gone(struct berth_comm *comm, struct member *member, int error)
{
	if (member->error)
		return;
	store_release(&member->error, error);
	store_relaxed(&comm->gone, comm->gone + 1);
	member->pair->check_departures = true;
	comm->worker->departures++;
	wake_waiters(comm->worker);
}

static void mark_left_out(struct berth_comm *comm, int rank)
{
	store_relaxed(&comm->members[rank].is_left_out, true);
	mark_gone(comm, &comm->members[rank], -ECONNRESET);
}

void berth_comm_note_left_out_by(struct berth_comm *comm, int rank)
{
	if (comm->left_out_by)
		return;
	comm->left_out_by = rank + 1;
	for (int other = 0; other < comm->ranks; other++)
		if (other != comm->rank)
			mark_gone(comm, &comm->members[other], -ECONNABORTED);
}

/* An entry of the header's list has the rank that is left out, and above it the one that did so. */
static uint32_t make_entry(int rank, int by)
{
	return (uint32_t)(by + 1) << 16 | rank;
}

static void note_left_out(struct berth_comm *comm)
{
	uint64_t by = load_acquire(&comm->notices[NOTICE_LEFT_OUT]);
	uint32_t entry;

	if (by && by <= (uint64_t)comm->ranks)
		berth_comm_note_left_out_by(comm, (int)by - 1);
	while (comm->header && comm->left_out_seen < BERTH_HOST_RANKS_MAX &&
	       (entry = load_acquire(&comm->header->left_out[comm->left_out_seen]))) {
		int rank = (int)(entry & UINT16_MAX);

		comm->left_out_seen++;
		by = entry >> 16;
		if (rank >= comm->ranks || !by || by > (uint64_t)comm->ranks)
			continue;
		if (rank == comm->rank)
			berth_comm_note_left_out_by(comm, (int)by - 1);
		else
			mark_left_out(comm, rank);
	}
}

static int explain_left_out(const struct berth_comm *comm)
{
	berth_launcher_note_loss();
	return fail(
		-ECONNABORTED,
		"this rank was left out by rank %d, and the others go on without it; close the communicator",
		comm->left_out_by - 1);
}

int berth_comm_check_left_out(struct berth_comm *comm)
{
	note_left_out(comm);
	return comm->left_out_by ? explain_left_out(comm) : 0;
}

/*
 * A rank appends to the list only after it has read all of it, and found itself not there. So of
 * two ranks that leave each other out, exactly one succeeds.
 */
int berth_comm_leave_out(struct berth_comm *comm, int rank)
{
	const struct member *member = &comm->members[rank];
	uint32_t none;
	int ret;

	do {
		if (!member->error)
			berth_worker_note_departures(comm->worker);
		ret = berth_comm_check_left_out(comm);
		if (ret || member->error)
			return ret;
		if (!is_on_this_host(comm, rank)) {
			mark_left_out(comm, rank);
			return 0;
		}
		if (comm->left_out_seen == BERTH_HOST_RANKS_MAX)
			return fail(
				-EPROTO,
				"shared memory is damaged: it lists too many ranks as left out");
		none = 0;
	} while (!compare_exchange(&comm->header->left_out[comm->left_out_seen], &none,
				   make_entry(rank, comm->rank)));
	note_left_out(comm);
	host_for_each(other, &comm->hosts, comm->hosts.own)
		notify_closure(&comm->worker->job, job_rank(comm, other));
	return 0;
}

static void note_exclusion(struct berth_comm *comm)
{
	if (comm->exclusion.value || !comm->header)
		return;
	comm->exclusion.value = load_acquire(&comm->notices[NOTICE_EXCLUSION])
					?: load_acquire(&comm->header->exclusion);
	if (comm->exclusion.value)
		wake_waiters(comm->worker);
}

static void note_cut(struct berth_comm *comm, int rank)
{
	const struct job *job = &comm->worker->job;
	const uint32_t *words = job->control_blocks[job_rank(comm, rank)].lost_peers;

	if (!spans_hosts(comm) || !load_acquire(&job->header->lost_peers))
		return;
	for (int slot = 0; !comm->cut.is_known && slot < LOST_PEER_SLOTS; slot++) {
		uint32_t word = load_acquire(&words[slot]);
		int peer = lost_peer_of(word);

		if (!word || peer >= job->ranks || comm->rank_of[peer] < 0)
			continue;
		comm->cut = (struct cut){ true, (int16_t)rank, comm->rank_of[peer] };
		wake_waiters(comm->worker);
	}
}

void berth_comm_note_departure(struct berth_comm *comm, int rank)
{
	struct member *member = &comm->members[rank];
	const struct link *link = &member->pair->link;
	uint64_t closed = load_acquire(member->closed);

	/* A rank that leaves this one out says so before it closes, so read that second. */
	note_left_out(comm);
	note_exclusion(comm);
	note_cut(comm, rank);
	if (member->error || (!closed && !link->error))
		return;
	/* A rank that closes its only communicator sends no notice, and just leaves the job. */
	if (closed)
		member->last_round = (uint32_t)(closed - 1);
	else if (!comm->context)
		member->last_round =
			load_relaxed(&link->job->control_blocks[link->peer].last_sequence);
	mark_gone(comm, member, closed ? -EPIPE : link->error);
}

/* The close of a large communicator may overtake the notice that this rank is left out. */
bool berth_comm_is_surely_gone(const struct berth_comm *comm, int rank)
{
	const struct member *member = &comm->members[rank];
	const struct link *link = &member->pair->link;

	if (is_on_this_host(comm, rank))
		return member->error;
	if (load_acquire(member->closed))
		return !is_large(comm);
	return link->error && link->error != -EHOSTUNREACH &&
	       !load_acquire(&link->job->control_blocks[link->peer].exit_is_in_doubt);
}

int berth_comm_explain_gone(const struct berth_comm *comm, int rank)
{
	const struct member *member = &comm->members[rank];
	const struct link *link = &member->pair->link;

	if (comm->left_out_by)
		return explain_left_out(comm);
	if (member->error == link->error)
		return berth_link_explain(link, rank);
	berth_launcher_note_loss();
	if (member->error == -ECONNRESET)
		return fail(-ECONNRESET, "rank %d (pid %d) was left out", rank,
			    link->rank_slot->pid);
	return fail(-EPIPE, "rank %d (pid %d) has closed its communicator", rank,
		    link->rank_slot->pid);
}

void berth_name_ranks(struct berth_set *ranks, char *text, size_t capacity)
{
	int count = berth_set_count(ranks);
	size_t length = snprintf(text, capacity, "%s",
				 !count	      ? "the last rank"
				 : count == 1 ? "rank "
					      : "ranks ");

	berth_set_format(ranks, text + length, capacity - length);
	berth_set_clear(ranks);
}
