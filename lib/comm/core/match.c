// SPDX-License-Identifier: MIT
/* The queues of posted receives and of unexpected messages. */
#include "comm.h"

/* The queue of one peer, or of any, and one tag other than 0. It exists while it is not empty. */
struct tagged_queue {
	struct hash_node node;
	struct match_queue queue;
};

static uint64_t key_of(int peer, int tag)
{
	return (uint64_t)(uint32_t)peer << 32 | (uint32_t)tag;
}

static __hot_inline struct member *member_of(struct berth_comm *comm, int peer)
{
	return peer == BERTH_ANY_PEER ? &comm->any_peer : &comm->members[peer];
}

static __hot_inline bool has_own_queue(int tag)
{
	return tag && tag != BERTH_ANY_TAG && tag != COLLECTIVE_TAG;
}

static __hot_inline struct match_queue *find_queue(struct berth_comm *comm, int peer, int tag)
{
	struct hash_node *node;

	if (likely(!tag))
		return &member_of(comm, peer)->untagged;
	if (!has_own_queue(tag))
		return tag == BERTH_ANY_TAG ? &member_of(comm, peer)->any_tag
					    : &member_of(comm, peer)->collective;
	node = hash_find(&comm->tags, key_of(peer, tag));
	return node ? &container_of(node, struct tagged_queue, node)->queue : NULL;
}

static struct match_queue *create_queue(struct berth_comm *comm, int peer, int tag)
{
	struct tagged_queue *tagged = malloc(sizeof(*tagged));

	if (!tagged)
		return NULL;
	tagged->node.key = key_of(peer, tag);
	match_queue_init(&tagged->queue);
	berth_hash_insert(&comm->tags, &tagged->node);
	return &tagged->queue;
}

static void drop_if_empty(struct berth_comm *comm, struct match_queue *queue)
{
	struct tagged_queue *tagged = container_of(queue, struct tagged_queue, queue);

	if (!TAILQ_EMPTY(&queue->receives) || !TAILQ_EMPTY(&queue->messages))
		return;
	berth_hash_remove(&comm->tags, &tagged->node);
	free(tagged);
}

/* Progress reads a pair only while some receive could match what comes from it. */
static void count_any_receiver(struct berth_comm *comm, int change)
{
	for (int rank = 0; rank < comm->ranks; rank++) {
		comm->members[rank].pair->any_receivers += change;
		activate_pair(comm->worker, comm->members[rank].pair);
	}
}

static __cold void flag_departures(struct berth_comm *comm)
{
	for (int rank = 0; rank < comm->ranks; rank++)
		if (comm->members[rank].error)
			comm->members[rank].pair->check_departures = true;
}

int berth_match_add_receive(struct berth_request *request)
{
	struct berth_comm *comm = request->comm;
	struct worker *worker = comm->worker;
	int peer = request->wanted_peer, tag = request->wanted_tag;

	request->queue = find_queue(comm, peer, tag) ?: create_queue(comm, peer, tag);
	if (unlikely(!request->queue))
		return fail_no_memory();
	TAILQ_INSERT_TAIL(&request->queue->receives, request, in_queue);
	if (likely(peer != BERTH_ANY_PEER)) {
		struct member *member = &comm->members[peer];

		TAILQ_INSERT_TAIL(&member->pair->receives, request, in_pair);
		activate_pair(worker, member->pair);
		if (unlikely(member->error))
			member->pair->check_departures = true;
	} else {
		TAILQ_INSERT_TAIL(&worker->any_receives, request, in_pair);
		if (!comm->any_receives++)
			count_any_receiver(comm, 1);
		if (unlikely(comm->gone)) {
			flag_departures(comm);
			worker->check_senders = true;
		}
	}
	request->message.envelope = make_envelope(comm->context, tag);
	request->order = worker->requests_posted++;
	request->queued = true;
	add_pending(worker);
	return 0;
}

void berth_match_remove_receive(struct berth_request *request)
{
	struct berth_comm *comm = request->comm;

	TAILQ_REMOVE(&request->queue->receives, request, in_queue);
	if (unlikely(has_own_queue(request->wanted_tag)))
		drop_if_empty(comm, request->queue);
	if (likely(request->wanted_peer != BERTH_ANY_PEER)) {
		TAILQ_REMOVE(&comm->members[request->wanted_peer].pair->receives, request, in_pair);
	} else {
		TAILQ_REMOVE(&comm->worker->any_receives, request, in_pair);
		if (!--comm->any_receives)
			count_any_receiver(comm, -1);
	}
	request->queued = false;
	remove_pending(comm->worker);
}

/* Returns the communicator that a message is for, or NULL if its sender is in no such one. */
static struct berth_comm *comm_of(const struct pair *pair, uint64_t envelope)
{
	struct berth_comm *comm = berth_comm_find(worker_of(pair), envelope >> 32);

	return comm && comm->rank_of[pair->link.peer] >= 0 && (int)envelope != BERTH_ANY_TAG ? comm
											     : NULL;
}

bool berth_match_has_comm(const struct pair *pair, uint64_t envelope)
{
	return comm_of(pair, envelope);
}

static struct berth_request *older(struct berth_request *request, const struct match_queue *queue)
{
	struct berth_request *first = queue ? TAILQ_FIRST(&queue->receives) : NULL;

	return first && (!request || first->order < request->order) ? first : request;
}

struct berth_request *berth_match_find_receive(const struct pair *pair, uint64_t envelope)
{
	struct berth_comm *comm = comm_of(pair, envelope);
	int peer, tag = (int)envelope;
	struct berth_request *request;

	if (!comm)
		return NULL;
	peer = comm->rank_of[pair->link.peer];
	request = older(NULL, find_queue(comm, peer, tag));
	if (tag < 0)
		return request;
	if (pair->acquired_by)
		return NULL;
	request = older(request, &comm->members[peer].any_tag);
	if (!comm->any_receives)
		return request;
	return older(older(request, find_queue(comm, BERTH_ANY_PEER, tag)),
		     &comm->any_peer.any_tag);
}

int berth_match_add_message(struct pair *pair, struct unexpected *message)
{
	struct berth_comm *comm = comm_of(pair, message->message.envelope);
	int peer, tag = (int)message->message.envelope;

	if (!comm) {
		berth_unexpected_free(message);
		return 0;
	}
	peer = comm->rank_of[pair->link.peer];
	message->queue = find_queue(comm, peer, tag) ?: create_queue(comm, peer, tag);
	if (!message->queue)
		return fail_no_memory();
	message->comm = comm;
	TAILQ_INSERT_TAIL(&message->queue->messages, message, in_queue);
	if (tag >= 0)
		TAILQ_INSERT_TAIL(&comm->members[peer].any_tag.messages, message, in_any_tag);
	TAILQ_INSERT_TAIL(&pair->unexpected, message, in_pair);
	comm->unexpected++;
	return 0;
}

void berth_match_remove_message(struct unexpected *message)
{
	struct berth_comm *comm = message->comm;
	int peer = comm->rank_of[message->pair->link.peer], tag = (int)message->message.envelope;

	TAILQ_REMOVE(&message->queue->messages, message, in_queue);
	if (has_own_queue(tag))
		drop_if_empty(comm, message->queue);
	if (tag >= 0)
		TAILQ_REMOVE(&comm->members[peer].any_tag.messages, message, in_any_tag);
	TAILQ_REMOVE(&message->pair->unexpected, message, in_pair);
	comm->unexpected--;
	message->queue = NULL;
}

struct unexpected *berth_match_find_message(struct berth_comm *comm, int peer, int tag)
{
	const struct match_queue *queue = find_queue(comm, peer, tag);

	return queue ? TAILQ_FIRST(&queue->messages) : NULL;
}

void berth_match_close(struct berth_comm *comm)
{
	for (int rank = 0; comm->unexpected && rank < comm->ranks; rank++) {
		struct unexpected *message = TAILQ_FIRST(&comm->members[rank].pair->unexpected);

		for (struct unexpected *next; message; message = next) {
			next = TAILQ_NEXT(message, in_pair);
			if (message->comm != comm)
				continue;
			berth_match_remove_message(message);
			berth_unexpected_free(message);
		}
	}
	berth_hash_free(&comm->tags);
}
