// SPDX-License-Identifier: MIT
/* The parts of keeping a rank's status record that are not on the fast path. */
#include <stdio.h>

#include "comm.h"

/* A wait that spins publishes the table this often, and with many ranks less often. */
#define SAMPLE_NS 50000
#define SAMPLE_NS_PER_RANK 500
/* If a call is repeated this soon after its timeout, the time in between counts as waiting. */
#define POLLING_GAP_NS (10 * BERTH_MSEC)

/* A join that is repeated makes a new worker, so its thread remembers when the first began. */
static __thread struct {
	uint64_t start;
	int64_t given_up_at;
} last_join;

static struct wait_table *valid_table(const struct activity *activity)
{
	return &activity->record->tables[activity->record->header.tables_written & 1];
}

void berth_activity_begin_join(struct worker *worker, const struct berth_comm_opts *opts)
{
	struct wait_table *table = valid_table(&worker->activity);
	struct record_header *header = &worker->activity.record->header;

	if (!last_join.given_up_at || berth_now_ns() - last_join.given_up_at > REPEAT_GAP_NS)
		last_join.start = read_ticks();
	table->waits->operation = (struct operation_record){ .start = last_join.start,
							     .peer = BERTH_ANY_PEER,
							     .kind = OPERATION_JOIN,
							     .flags = BERTH_OPERATION_IS_AWAITED };
	table->count = 1;
	header->rank = worker->job.rank;
	header->ranks = worker->job.ranks;
	header->gpu = opts->flags & BERTH_COMM_GPU ? opts->gpu : -1;
	berth_record_publish(header, BERTH_JOB_KIND_JOB, opts->job, opts->group);
}

static void name_transport(struct pair *pair)
{
	snprintf(pair->record->transport, sizeof(pair->record->transport), "%s",
		 pair->link.transport->name);
}

void berth_activity_describe_peers(struct worker *worker)
{
	struct activity *activity = &worker->activity;
	struct record_header *header = &activity->record->header;
	struct wait_table *table = valid_table(activity);
	const struct job *job = &worker->job;

	for (int rank = 0; rank < job->ranks; rank++) {
		struct pair *pair = &worker->pairs[rank];

		pair->record->is_remote = !job_is_here(job, rank);
		pair->record->pid = berth_job_locate(job, rank, pair->record->address);
		if (!pair->record->is_remote)
			pair->record->pid_namespace = job->rank_slots[rank].pid_namespace;
		name_transport(pair);
	}
	header->node = berth_placement_node(&job->endpoint.placement);
	if (table->count) {
		*next_in_history(activity) = table->waits->operation;
		next_in_history(activity)->end = read_ticks();
		commit_to_history(activity);
	}
	table->count = 0;
	last_join.given_up_at = 0;
	store_release(&header->id, berth_job_id(job) ?: 1);
}

void berth_activity_note_departure(struct worker *worker, int peer)
{
	const struct rank_slot *rank_slot = &worker->job.rank_slots[peer];
	int error;

	if (!rank_is_gone(rank_slot))
		rank_slot = worker->pairs[peer].link.rank_slot;
	if (!rank_is_gone(rank_slot))
		return;
	error = rank_exit_error(rank_slot);
	store_relaxed(&worker->pairs[peer].record->gone, error == -EPIPE ? BERTH_RANK_CLOSED
							 : error == -EHOSTUNREACH
								 ? BERTH_RANK_UNREACHABLE
								 : BERTH_RANK_DEAD);
}

static void note_departures(void *arg)
{
	struct worker *worker = arg;

	for (int peer = 0; peer < worker->job.ranks; peer++)
		if (rank_is_gone(&worker->job.rank_slots[peer]))
			berth_activity_note_departure(worker, peer);
}

void berth_activity_end_join(struct worker *worker)
{
	host_for_each(rank, &worker->job.hosts, worker->job.hosts.own)
		name_transport(&worker->pairs[rank]);
	if (worker->job.ranks > 1)
		berth_service_watch(&worker->job.endpoint.service, note_departures, worker);
}

void berth_activity_close(struct worker *worker, bool inherited)
{
	const struct record_header *header = &worker->activity.record->header;

	if (!inherited && header->magic && !header->id)
		last_join.given_up_at = berth_now_ns();
	berth_record_close(worker->activity.record);
}

static bool is_async(const struct berth_request *request)
{
	return request->started_at;
}

struct operation_record berth_activity_describe_request(const struct berth_request *request,
							bool has_ended)
{
	const struct berth_comm *comm = request->comm;
	bool is_send = request->kind == REQUEST_SEND;
	struct operation_record operation = describe_operation(
		comm, is_send ? OPERATION_SEND : OPERATION_RECEIVE,
		has_ended ? request->peer : request->wanted_peer,
		is_send || has_ended ? request->message.bytes : request->capacity);

	operation.start = request->started_at;
	operation.flags = BERTH_OPERATION_IS_ASYNC;
	return operation;
}

static void add_members(const struct berth_comm *comm, struct wait_record *wait)
{
	for (int rank = 0; rank < comm->ranks; rank++)
		if (rank != comm->rank && !comm->members[rank].error)
			wait_record_add(wait, job_rank(comm, rank));
}

/* Adds the first asynchronous request of @queue, or with @takes_any its first of any kind. */
static void add_queue(const struct request_queue *queue, bool takes_any, struct wait_record *wait)
{
	const struct berth_request *request;

	TAILQ_FOREACH(request, queue, in_pair)
		if (takes_any || is_async(request))
			break;
	if (!request)
		return;
	if (request->wanted_peer == BERTH_ANY_PEER)
		add_members(request->comm, wait);
	else
		wait_record_add(wait, job_rank(request->comm, request->wanted_peer));
	if (!takes_any && (!wait->operation.kind || request->started_at < wait->operation.start))
		wait->operation = berth_activity_describe_request(request, false);
}

static void add_pairs(const struct worker *worker, bool sends, bool takes_any,
		      struct wait_record *wait)
{
	for (int word = 0; word * 64 < worker->job.ranks; word++) {
		for (uint64_t bits = worker->active[word]; bits; bits &= bits - 1) {
			const struct pair *pair = &worker->pairs[word * 64 + __builtin_ctzll(bits)];

			add_queue(sends ? &pair->sends : &pair->receives, takes_any, wait);
		}
	}
}

/* A wait that does not say what it is for may be for any request. */
static void add_all_requests(const struct worker *worker, struct wait_record *wait)
{
	struct operation_record operation = wait->operation;
	const struct berth_comm *comm;

	add_pairs(worker, true, true, wait);
	add_pairs(worker, false, true, wait);
	add_queue(&worker->any_receives, true, wait);
	LIST_FOREACH(comm, &worker->comms, in_worker)
		if (comm->collective)
			worker->activity.describe_collective(comm, wait);
	wait->operation = operation;
}

static bool has_is_awaited(const struct tracked_call *call)
{
	enum operation_kind kind = call->operation.kind;

	return kind == OPERATION_SCHEDULE_WAIT ||
	       (is_joint_operation(kind) && !is_collective_operation(kind));
}

static bool is_last_awaited(const struct activity *activity, const struct tracked_call *call)
{
	return activity->last_awaited.kind == call->operation.kind &&
	       activity->last_awaited.context == call->context;
}

static void add_awaited(const struct berth_comm *comm, const struct tracked_call *call,
			struct wait_record *wait)
{
	const struct activity *activity = &comm->worker->activity;

	for (int rank = 0; rank < comm->ranks; rank++)
		if (call->is_awaited ? call->is_awaited(call->owner, rank)
				     : is_last_awaited(activity, call) &&
					       rank_bitmap_has(&activity->last_awaited.ranks, rank))
			wait_record_add(wait, job_rank(comm, rank));
}

/* The call cannot be asked once it has returned. A loop of polls is not asked in every turn. */
static void remember_awaited(struct worker *worker, const struct tracked_call *call, int64_t now)
{
	struct activity *activity = &worker->activity;
	const struct berth_comm *comm;

	if (!has_is_awaited(call) || (!call->has_blocked && is_last_awaited(activity, call) &&
				      now - activity->last_awaited.found_at < SAMPLE_NS))
		return;
	comm = berth_comm_find(worker, call->context);
	activity->last_awaited.kind = call->operation.kind;
	activity->last_awaited.context = call->context;
	activity->last_awaited.found_at = now;
	activity->last_awaited.ranks = (struct rank_bitmap){ 0 };
	for (int rank = 0; comm && call->is_awaited && rank < comm->ranks; rank++)
		if (call->is_awaited(call->owner, rank))
			rank_bitmap_add(&activity->last_awaited.ranks, rank);
}

static void describe_call(const struct worker *worker, const struct tracked_call *call,
			  struct wait_record *wait)
{
	const struct berth_comm *comm = berth_comm_find(worker, call->context);
	enum operation_kind kind = call->operation.kind;
	uint8_t flags = BERTH_OPERATION_IS_AWAITED;

	if (!comm)
		return;
	if (is_collective_operation(kind)) {
		worker->activity.describe_collective(comm, wait);
		flags |= wait->operation.flags & BERTH_OPERATION_NEEDS_SOME;
	} else if (call->wanted_peer != BERTH_ANY_PEER) {
		wait_record_add(wait, call->wanted_peer);
	} else if (has_is_awaited(call)) {
		add_awaited(comm, call, wait);
	} else if (kind == OPERATION_WAIT) {
		add_all_requests(worker, wait);
		flags |= BERTH_OPERATION_NEEDS_SOME;
	} else {
		add_members(comm, wait);
		flags |= kind == OPERATION_FLUSH ? BERTH_OPERATION_NEEDS_SOME
						 : BERTH_OPERATION_NEEDS_ANY;
	}
	wait->operation = call->operation;
	wait->operation.flags |= flags;
	wait->operation.first_member = (int16_t)job_rank(comm, 0);
}

/* The table that is being written. Its spare entry takes what does not fit. */
struct draft {
	struct worker *worker;
	struct wait_table *table;
	size_t words; /* of a bitmap */
	struct wait_record spare;
};

static struct wait_record *begin_entry(struct draft *draft)
{
	struct wait_table *table = draft->table;
	struct wait_record *wait =
		table->count < MAX_WAITS ? &table->waits[table->count] : &draft->spare;

	wait->operation = (struct operation_record){ 0 };
	memset(wait->waiting_for, 0, draft->words * sizeof(uint64_t));
	return wait;
}

static void end_entry(struct draft *draft, const struct wait_record *wait)
{
	uint8_t flags = wait->operation.flags;

	if (!wait->operation.kind)
		return;
	draft->table->count += wait != &draft->spare;
	if (!(flags & BERTH_OPERATION_IS_AWAITED) || flags & BERTH_OPERATION_NEEDS_ANY)
		return;
	for (size_t i = 0; i < draft->words; i++)
		draft->worker->activity.awaited.words[i] |= wait->waiting_for[i];
}

static void add_call(struct draft *draft, struct tracked_call *call)
{
	struct wait_record *wait = begin_entry(draft);

	describe_call(draft->worker, call, wait);
	if (draft->worker->activity.armed_at)
		wait->operation.end = 0;
	call->is_published = call->has_lasted = true;
	end_entry(draft, wait);
}

static bool is_listed(const struct draft *draft, const struct operation_record *operation)
{
	for (uint32_t i = 0; i < draft->table->count; i++)
		if (is_same_joint_operation(&draft->table->waits[i].operation, operation))
			return is_collective_operation(operation->kind);
	return false;
}

/* A thread that has armed the fd is waiting for every request. */
static void end_request_entry(struct draft *draft, struct wait_record *wait, uint8_t flags)
{
	if (is_listed(draft, &wait->operation))
		return;
	wait->operation.flags |=
		flags | (draft->worker->activity.armed_at ? BERTH_OPERATION_IS_AWAITED : 0);
	end_entry(draft, wait);
}

static void add_requests(struct draft *draft)
{
	const struct worker *worker = draft->worker;
	const struct berth_comm *comm;
	struct wait_record *wait;

	LIST_FOREACH(comm, &worker->comms, in_worker) {
		wait = begin_entry(draft);
		if (comm->collective && worker->activity.describe_collective(comm, wait))
			end_request_entry(draft, wait, 0);
	}
	for (int sends = 0; sends < 2; sends++) {
		wait = begin_entry(draft);
		add_pairs(worker, sends, false, wait);
		end_request_entry(draft, wait, 0);
	}
	wait = begin_entry(draft);
	add_queue(&worker->any_receives, false, wait);
	end_request_entry(draft, wait, BERTH_OPERATION_NEEDS_ANY);
}

static void add_waited_time(struct worker *worker, size_t words, int64_t ns)
{
	for (size_t i = 0; i < words; i++)
		for (uint64_t bits = worker->activity.awaited.words[i]; bits; bits &= bits - 1)
			worker->pairs[i * 64 + __builtin_ctzll(bits)].record->waited_ns += ns;
}

/*
 * The time since the last table counts for the peers in that. If there were none, the new table's
 * peers get the time since its oldest wait began.
 */
static void publish(struct worker *worker, int64_t now)
{
	struct activity *activity = &worker->activity;
	struct record_header *header = &activity->record->header;
	int64_t gap = now - activity->published_at, unpublished_ns = 0;
	struct tracked_call *call;
	struct draft draft;

	draft.worker = worker;
	draft.table = &activity->record->tables[~header->tables_written & 1];
	draft.words = div_round_up(worker->job.ranks, 64);
	if (activity->is_blocked || gap < POLLING_GAP_NS)
		add_waited_time(worker, draft.words, gap);
	memset(&activity->awaited, 0, draft.words * sizeof(uint64_t));
	call = TAILQ_FIRST(&activity->waiting);
	if (call && !activity->call_entries && !activity->is_blocked)
		unpublished_ns = (int64_t)min_size(gap, now - call->waited_at);

	draft.table->count = 0;
	TAILQ_FOREACH(call, &activity->waiting, in_waiting)
		add_call(&draft, call);
	for (int i = 0; i < activity->timed_out_count; i++)
		add_call(&draft, &activity->timed_out[i]);
	activity->call_entries = draft.table->count;
	add_requests(&draft);
	activity->lists_requests = draft.table->count > activity->call_entries;
	if (!draft.table->count && activity->armed_at)
		draft.table->waits[draft.table->count++].operation =
			(struct operation_record){ .start = activity->armed_at,
						   .peer = BERTH_ANY_PEER,
						   .kind = OPERATION_POLL,
						   .flags = BERTH_OPERATION_IS_AWAITED };
	store_release(&header->tables_written, header->tables_written + 1);

	add_waited_time(worker, draft.words, unpublished_ns);
	activity->is_blocked = activity->armed_at || !TAILQ_EMPTY(&activity->waiting);
	activity->published_at = now;
	activity->published_ticks = read_ticks();
}

static void add_to_history(struct activity *activity, const struct operation_record *operation,
			   int result)
{
	struct operation_record *entry = next_in_history(activity);

	*entry = *operation;
	entry->error = (int16_t)result;
	commit_to_history(activity);
}

static void remove_timed_out(struct activity *activity, int index)
{
	struct tracked_call *call = &activity->timed_out[index];

	memmove(call, call + 1, (--activity->timed_out_count - index) * sizeof(*call));
}

/* A call that has only polled is left out of the history, which such calls would soon fill. */
static void give_up_timed_out(struct activity *activity, int index)
{
	const struct tracked_call *call = &activity->timed_out[index];

	if (call->has_blocked)
		add_to_history(activity, &call->operation, call->operation.error);
	remove_timed_out(activity, index);
}

/* While the fd is armed, the caller is waiting to repeat its calls. */
static void expire_timed_out(struct activity *activity, int64_t now)
{
	for (int i = activity->timed_out_count; !activity->armed_at && i--;)
		if (now - activity->timed_out[i].waited_at > REPEAT_GAP_NS)
			give_up_timed_out(activity, i);
}

/* Any call shows that the event loop has woken. Returns whether the fd was armed. */
static bool disarm(struct activity *activity, int64_t now)
{
	if (!activity->armed_at)
		return false;
	for (int i = 0; i < activity->timed_out_count; i++) {
		struct tracked_call *call = &activity->timed_out[i];

		if (!call->was_extended)
			call->waited_at = now;
		call->was_extended = true;
	}
	activity->armed_at = 0;
	return true;
}

static bool is_repeat(const struct tracked_call *call, const struct tracked_call *old)
{
	return call->operation.kind == old->operation.kind && call->context == old->context &&
	       call->wanted_peer == old->wanted_peer &&
	       (!is_collective_operation(call->operation.kind) ||
		call->operation.sequence == old->operation.sequence);
}

/* If @call repeats one that timed out, it takes that one's place. */
static void resume_timed_out(struct activity *activity, struct tracked_call *call, int64_t now)
{
	call->has_lasted = true;
	call->is_published |= disarm(activity, now);
	expire_timed_out(activity, now);
	for (int i = 0; i < activity->timed_out_count; i++) {
		const struct tracked_call *old = &activity->timed_out[i];

		if (!is_repeat(call, old))
			continue;
		call->operation.start = old->operation.start;
		call->has_blocked |= old->has_blocked;
		call->is_published |= old->is_published;
		remove_timed_out(activity, i);
		break;
	}
}

void berth_activity_enter_wait(struct worker *worker, struct tracked_call *call, bool blocks)
{
	struct activity *activity = &worker->activity;

	*call = activity->call;
	activity->call.operation.kind = OPERATION_NONE;
	call->waited_at = berth_now_ns();
	call->operation.start = call->operation.start ?: read_ticks();
	if (unlikely(activity->expects_repeat) && !call->has_waited)
		resume_timed_out(activity, call, call->waited_at);
	call->has_waited = true;
	call->has_lasted |= !worker->spins_with_lock;
	call->has_blocked |= blocks;
	TAILQ_INSERT_TAIL(&activity->waiting, call, in_waiting);
}

void berth_activity_leave_wait(struct worker *worker, struct tracked_call *call)
{
	TAILQ_REMOVE(&worker->activity.waiting, call, in_waiting);
	worker->activity.call = *call;
}

/* A wait that is about to sleep publishes at once, since it will not get another chance soon. */
void berth_activity_sample(struct worker *worker, struct tracked_call *call)
{
	struct activity *activity = &worker->activity;
	int64_t now = berth_now_ns(), last = activity->published_at;
	bool is_new = call && call->has_blocked && !call->is_published;

	if (call)
		call->has_lasted = true;
	if (is_new)
		last = activity->has_ticked ? 0 : call->waited_at;
	activity->has_ticked = false;
	if (now - last < (int64_t)max_size(SAMPLE_NS, worker->job.ranks * SAMPLE_NS_PER_RANK))
		return;
	expire_timed_out(activity, now);
	publish(worker, now);
}

void berth_activity_arm(struct worker *worker)
{
	struct activity *activity = &worker->activity;
	int64_t now = berth_now_ns();

	expire_timed_out(activity, now);
	activity->armed_at = activity->armed_at ?: read_ticks();
	activity->expects_repeat = true;
	publish(worker, now);
}

static void keep_timed_out(struct activity *activity, struct tracked_call *call, int result,
			   int64_t now)
{
	if (activity->timed_out_count == MAX_TIMED_OUT)
		give_up_timed_out(activity, 0);
	call->operation.error = (int16_t)result;
	call->waited_at = now;
	call->is_awaited = NULL;
	activity->timed_out[activity->timed_out_count++] = *call;
}

/* A rank that gets work done between its polls is not waiting. Returns whether any was listed. */
static bool forget_polls(struct activity *activity)
{
	bool was_published = false;

	for (int i = activity->timed_out_count; i--;) {
		if (activity->timed_out[i].has_blocked)
			continue;
		was_published |= activity->timed_out[i].is_published;
		remove_timed_out(activity, i);
	}
	return was_published;
}

void berth_activity_end_call(struct worker *worker, int result)
{
	struct activity *activity = &worker->activity;
	struct tracked_call *call = &activity->call;
	bool may_repeat = call->has_waited && (result == -ETIMEDOUT || result == -EINTR);
	int64_t now =
		may_repeat || call->is_published || activity->expects_repeat ? berth_now_ns() : 0;
	bool must_publish;

	/* Another thread has made a call while this one had let go of the lock. */
	if (!call->operation.kind)
		return;
	call->operation.end = read_ticks();
	call->operation.start = call->operation.start ?: call->operation.end;
	if (activity->expects_repeat && !call->has_waited)
		resume_timed_out(activity, call, now);
	must_publish = call->is_published;
	if (may_repeat) {
		remember_awaited(worker, call, now);
		keep_timed_out(activity, call, result, now);
		/* A loop of polls would otherwise publish the same table in every turn. */
		must_publish &= call->has_blocked || activity->is_blocked;
	} else {
		must_publish |= forget_polls(activity);
		if (!call->is_quiet || call->is_published)
			add_to_history(activity, &call->operation, result);
	}
	call->operation.kind = OPERATION_NONE;
	activity->expects_repeat = activity->timed_out_count || activity->armed_at;
	if (must_publish)
		publish(worker, now);
}

void berth_activity_end_quick_call(struct berth_comm *comm)
{
	struct activity *activity = &comm->worker->activity;
	const struct operation_record *operation = next_in_history(activity);

	activity->call = (struct tracked_call){ .operation = *operation,
						.context = comm->context,
						.wanted_peer = operation->peer };
	berth_activity_end_call(comm->worker, operation->error);
}

/* The other requests are listed again at the next tick of the progress thread, or of a wait. */
void berth_activity_forget_async(struct worker *worker, uint64_t start)
{
	struct activity *activity = &worker->activity;

	if (likely(!activity->lists_requests) || start > activity->published_ticks)
		return;
	activity->lists_requests = false;
	store_relaxed(&valid_table(activity)->count, activity->call_entries);
}

void berth_activity_end_async(struct worker *worker, const struct operation_record *operation,
			      int result)
{
	struct operation_record *entry = next_in_history(&worker->activity);

	*entry = *operation;
	entry->end = read_ticks();
	entry->error = (int16_t)result;
	commit_to_history(&worker->activity);
	berth_activity_forget_async(worker, operation->start);
}
