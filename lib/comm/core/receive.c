// SPDX-License-Identifier: MIT
/*
 * Receiving messages.
 *
 * A pair's messages arrive one after another. One that has begun to arrive is either in the buffer
 * of a receive, which is then bound to the pair, or in private memory. It goes there if a later
 * message is wanted first, or if its receive gives up halfway, so that nothing is lost. A message
 * for a communicator that this rank has closed is skipped.
 */
#include "receive.h"

/* How many steps one pass takes for messages that no receive is waiting for. */
#define MAX_UNEXPECTED_STEPS 64

void berth_receive_abandon(struct berth_request *request)
{
	request->bound_to->bytes_to_skip = request->message.bytes - request->message.done;
	unbind(request);
	wake_waiters(request->comm->worker);
}

static int continue_receive(struct pair *pair)
{
	struct berth_request *request = pair->receiving;
	int ret = read_more(&pair->link, &request->message);

	if (ret > 0)
		return ret;
	if (ret == -ENODATA) {
		unbind(request);
		return POLL_PROGRESSED;
	}
	pair->receiving = NULL;
	request->bound_to = NULL;
	return end_receive(pair, request, ret);
}

/* @fragment is the first of a message that @request matches. */
static __hot_inline int start_receive(struct pair *pair, struct berth_request *request,
				      const struct fragment *fragment)
{
	struct link *link = &pair->link;
	bool is_whole = fragment->bytes == fragment->total;
	int ret;

	/* A message that was withdrawn must not be reported as too long, or by a probe. */
	if (unlikely(!is_whole && fragment->total > request->capacity) &&
	    link->transport->skip_withdrawn(link, fragment->total))
		return POLL_PROGRESSED;
	if (unlikely(request->kind == REQUEST_ACQUIRE && (!is_whole || is_on_network(pair))))
		return berth_unexpected_start(pair, fragment);
	set_sender(request, pair, fragment->envelope, fragment->total);
	if (request->kind == REQUEST_ACQUIRE) {
		request->message.data = (char *)fragment->data;
		pair->acquired_by = request->comm;
		pair->acquired_copy = NULL;
	}
	if (request->kind != REQUEST_RECEIVE)
		return end_receive(pair, request, 0);
	if (unlikely(fragment->total > request->capacity))
		return end_receive(pair, request, explain_too_long(request));
	if (unlikely(request->hooks) && (ret = request->hooks->claim(request)) >= 0)
		return ret ?: end_receive(pair, request, 0);
	ret = gather(link, fragment, &request->message);
	if (ret <= 0)
		return end_receive(pair, request, ret);
	request->bound_to = pair;
	pair->receiving = request;
	return ret;
}

/* The receive that will get the pair's next message if that has its tag, or NULL. */
static struct berth_request *expected_receive(const struct pair *pair)
{
	struct berth_request *request;

	/* No wildcard matches a collective's message. */
	TAILQ_FOREACH(request, &pair->receives, in_pair)
		if (request->wanted_tag == COLLECTIVE_TAG)
			return request;
	request = TAILQ_FIRST(&pair->receives);
	return request && worker_of(pair)->pending == 1 && request->kind == REQUEST_RECEIVE &&
			       request->wanted_tag != BERTH_ANY_TAG
		       ? request
		       : NULL;
}

/* A byte stream can be read straight into the buffer of the receive that is expected to match. */
static int fetch_start(struct pair *pair)
{
	struct berth_request *request = expected_receive(pair);
	struct message message;
	int ret;

	if (!request)
		return POLL_AGAIN;
	message = request->message;
	message.bytes = request->capacity;
	ret = pair->link.transport->fetch_start(&pair->link, &message);
	if (ret)
		return ret == POLL_PROGRESSED ? POLL_BUSY : ret;
	request->message = message;
	if (message.done == message.bytes)
		return end_receive(pair, request, 0);
	request->bound_to = pair;
	pair->receiving = request;
	return POLL_PROGRESSED;
}

static __cold int skip_or_fail(struct pair *pair)
{
	int ret = berth_skip_fragment(pair);

	return ret < 0 ? berth_receives_fail_oldest(pair, ret) : ret;
}

/*
 * The user's receives do not read past a message while the pair is throttled or has an acquired
 * message. A collective over the network does so only if the message is in its way.
 */
static bool may_stay_queued(struct pair *pair, const struct fragment *fragment)
{
	bool user_reads_on = !pair->acquired_by && !berth_pair_is_throttled(pair);
	const struct berth_request *request;

	if (is_urgent(fragment->envelope) || (user_reads_on && pair->any_receivers))
		return false;
	TAILQ_FOREACH(request, &pair->receives, in_pair) {
		if (request->wanted_tag == COLLECTIVE_TAG && is_on_network(pair))
			continue;
		if (user_reads_on || request->wanted_tag < BERTH_ANY_TAG)
			return false;
	}
	return !is_on_network(pair) || !pair->link.transport->is_urged(&pair->link);
}

static int set_aside(struct pair *pair, const struct fragment *fragment)
{
	if (berth_skip_if_stale(pair, fragment))
		return POLL_BUSY;
	return may_stay_queued(pair, fragment) ? POLL_AGAIN
					       : berth_unexpected_start(pair, fragment);
}

static __hot_inline int start_message(struct pair *pair)
{
	struct berth_request *request = TAILQ_FIRST(&pair->receives);
	struct link *link = &pair->link;
	struct fragment fragment;
	int ret = link->transport->peek(link, &fragment);

	if (ret == POLL_AGAIN && unlikely(pair->check_departures) && !pair->acquired_by)
		return berth_receives_fail_departed(pair);
	if (ret == POLL_AGAIN)
		return unlikely(link->transport->fetch_start) ? fetch_start(pair) : ret;
	if (unlikely(ret))
		return berth_receives_fail_oldest(pair, ret);
	if (unlikely(fragment.withdrawn)) {
		link->transport->consume(link);
		return POLL_BUSY;
	}
	if (unlikely(pair->any_receivers || pair->acquired_by ||
		     request->message.envelope != fragment.envelope ||
		     (int)fragment.envelope == BERTH_ANY_TAG)) {
		request = berth_match_find_receive(pair, fragment.envelope);
		if (!request)
			return set_aside(pair, &fragment);
		/* That receive may still give its other message back, so it keeps its turn. */
		if (request->bound_to)
			return POLL_AGAIN;
	}
	return start_receive(pair, request, &fragment);
}

/*
 * An acquired message holds up the pair's other receives. One from the network is always a copy, so
 * that the library's own receives, which collectives need, can go on.
 */
static bool passes_acquired(const struct pair *pair, const struct berth_request *request)
{
	return request->wanted_tag < BERTH_ANY_TAG && is_on_network(pair);
}

static __cold bool may_read_past_acquired(const struct pair *pair)
{
	const struct berth_request *request;

	TAILQ_FOREACH(request, &pair->receives, in_pair)
		if (passes_acquired(pair, request))
			return true;
	return false;
}

bool berth_receives_advance(struct pair *pair)
{
	int any_receivers = pair->any_receivers, unexpected_steps = 0;
	bool moved = false;

	while (has_receives(pair) && (likely(!pair->acquired_by) || may_read_past_acquired(pair))) {
		uint32_t pending = worker_of(pair)->pending;
		int ret = pair->receiving		  ? continue_receive(pair)
			  : unlikely(pair->partial)	  ? berth_unexpected_advance(pair)
			  : unlikely(pair->bytes_to_skip) ? skip_or_fail(pair)
							  : start_message(pair);

		if (ret == POLL_AGAIN)
			break;
		moved = true;
		if (ret == POLL_BUSY && ++unexpected_steps == MAX_UNEXPECTED_STEPS)
			break;
		/* With receives from any peer, the senders take turns after each message. */
		if (any_receivers && worker_of(pair)->pending != pending)
			break;
	}
	return moved;
}

int berth_receive_post(struct berth_request *request)
{
	struct berth_comm *comm = request->comm;
	struct unexpected *message;

	if (request->wanted_peer != BERTH_ANY_PEER &&
	    unlikely(comm->members[request->wanted_peer].pair->acquired_by) &&
	    !passes_acquired(comm->members[request->wanted_peer].pair, request))
		return fail(-EBUSY, "a message from rank %d is acquired; release it first",
			    request->wanted_peer);
	note_start(request);
	message = unlikely(comm->unexpected) ? berth_unexpected_find(request) : NULL;
	if (likely(!message))
		return berth_match_add_receive(request);
	berth_unexpected_deliver(request, message);
	return 0;
}

/* Without memory for the half of a message that it has, a receive cannot time out. */
static __cold int give_up_receive(struct berth_request *request, int reason)
{
	int ret = reason;

	while (ret && ret != -ECANCELED && request->bound_to && berth_receive_give_back(request))
		ret = berth_request_await(request, WATCH_TICK_NS);
	if (!ret)
		return berth_request_result(request);
	berth_request_withdraw(request);
	return berth_request_explain(request, ret == -ECANCELED ? ret : reason);
}

/*
 * With nothing else in progress, a receive that is to get the pair's next message in one piece need
 * not be posted. Returns whether it has got that.
 */
static __hot_inline bool receive_eagerly(struct berth_request *request)
{
	struct berth_comm *comm = request->comm;
	struct pair *pair = comm->members[request->wanted_peer].pair;
	struct operation_record *entry;
	struct link *link = &pair->link;
	struct fragment fragment;
	int ret, polls = EAGER_POLLS;

	if (comm->worker->pending || comm->unexpected || pair->partial || pair->bytes_to_skip ||
	    pair->acquired_by)
		return false;
	entry = begin_quick_call(
		comm, describe_operation(comm, OPERATION_RECEIVE, request->wanted_peer, 0));
	while ((ret = link->transport->peek(link, &fragment)) == POLL_AGAIN && polls--)
		cpu_relax();
	if (ret || fragment.withdrawn || fragment.bytes != fragment.total ||
	    fragment.total > min_size(request->capacity, CACHED_BYTES) ||
	    fragment.envelope != make_envelope(comm->context, request->wanted_tag))
		return false;
	request->message.bytes = fragment.total;
	copy_bytes(comm->kernels, request->message.data, fragment.data, fragment.bytes);
	link->transport->consume(link);
	entry->bytes = fragment.total;
	if (unlikely(fragment.total >= TIMED_BYTES))
		entry->end = read_ticks();
	count_receive(pair->record, request->wanted_tag, fragment.total);
	end_quick_call(comm);
	return true;
}

static __hot_inline void begin_receive_call(const struct berth_request *request)
{
	enum operation_kind kind =
		request->kind == REQUEST_PROBE ? OPERATION_PROBE : OPERATION_RECEIVE;

	begin_tracked_call(
		request->comm,
		describe_operation(request->comm, kind, request->wanted_peer, request->capacity))
		->operation.start = read_ticks();
}

/* The call now knows its message, which has been counted already. */
static __hot_inline int end_receive_call(const struct berth_request *request, int result)
{
	struct berth_comm *comm = request->comm;
	struct operation_record *operation = &comm->worker->activity.call.operation;

	if (likely(!result)) {
		const struct pair *pair = comm->members[request->peer].pair;

		operation->peer = (int16_t)pair->link.peer;
		operation->bytes = request->message.bytes;
		operation->sequence = request->kind == REQUEST_PROBE ? 0 : pair->record->receives;
	}
	return end_tracked_call(comm, result);
}

int berth_receive_blocking(struct berth_request *request, int64_t timeout_ns)
{
	int ret;

	if (request->kind == REQUEST_RECEIVE && request->wanted_peer != BERTH_ANY_PEER &&
	    request->wanted_tag != BERTH_ANY_TAG &&
	    may_spin_with_lock(request->comm->worker, timeout_ns) && receive_eagerly(request))
		return 0;
	begin_receive_call(request);
	ret = berth_receive_post(request);
	if (likely(!ret)) {
		ret = berth_request_await(request, timeout_ns);
		ret = likely(!ret) ? berth_request_result(request) : give_up_receive(request, ret);
	}
	return end_receive_call(request, ret);
}

int berth_acquired_release(struct berth_comm *comm, int peer)
{
	struct pair *pair = comm->members[peer].pair;

	if (unlikely(pair->acquired_by != comm))
		return fail(-EINVAL, "no message from rank %d is acquired", peer);
	pair->acquired_by = NULL;
	if (unlikely(pair->acquired_copy))
		berth_unexpected_free(pair->acquired_copy);
	else
		pair->link.transport->consume(&pair->link);
	/* Receives have passed over this pair's unexpected messages meanwhile. */
	for (struct unexpected *message = TAILQ_FIRST(&pair->unexpected), *next;
	     message && has_receives(pair) && !pair->acquired_by; message = next) {
		struct berth_request *request =
			berth_match_find_receive(pair, message->message.envelope);

		next = TAILQ_NEXT(message, in_pair);
		if (!request || (request->bound_to && berth_receive_give_back(request)))
			continue;
		/* A probe or a short buffer leaves the message for the next receive. */
		if (request->kind == REQUEST_PROBE || (request->kind == REQUEST_RECEIVE &&
						       message->message.bytes > request->capacity))
			next = message;
		berth_unexpected_deliver(request, message);
	}
	wake_waiters(comm->worker);
	return 0;
}
