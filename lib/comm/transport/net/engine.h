/* SPDX-License-Identifier: MIT */
/*
 * A rank's connections to ranks on other hosts. Each is made on first use.
 *
 * Two threads advance them, under one lock. The caller (the application's thread) reads connections
 * itself while it spins in a wait, which gives the lowest latency. At all other times the network
 * thread reads them, so that puts land and connections are accepted whatever the caller is doing. A
 * connection that the caller is reading is "polled". The network thread does not watch it, because
 * a wake-up for each packet would cost more than the packet.
 *
 * Messages use credit-based flow control, so the receiver can always buffer what arrives. A message
 * that nobody is receiving therefore never blocks the frames behind it.
 */
#ifndef BERTH_NET_ENGINE_H
#define BERTH_NET_ENGINE_H

#include "../socket/outage.h"
#include "../socket/poller.h"
#include "frame.h"
#include "net.h"
#include "stream.h"

/* A part of a message that has arrived and has not been received yet. */
struct queued_fragment {
	STAILQ_ENTRY(queued_fragment) next;
	size_t bytes, total;
	uint64_t envelope;
	uint32_t cost;
	bool withdrawn;
	char data[] __attribute__((aligned(16)));
};

#define BLOCK_BYTES (64 * KIB)

/* A block of a connection's backlog: the bytes that its stream has not accepted yet. */
struct block {
	STAILQ_ENTRY(block) next;
	size_t start, end;
	char data[BLOCK_BYTES];
};

struct block_pool {
	STAILQ_HEAD(, block) blocks;
	size_t count;
	size_t reserved; /* of them, set aside for berth_send_reserve() */
};

/*
 * Input that was read when there was no memory to keep it. The connection is not read again until
 * this has been processed.
 */
struct deferred_input {
	bool is_set;
	const char *data;
	size_t bytes;
	void *buffer; /* holds @data: a scratch buffer */
};

/* A frame whose payload the peer gets from the caller's buffer. A connection has one at a time. */
struct zero_copy_send {
	size_t bytes; /* 0 if there is none */
	const struct put
		*put; /* that it is a part of, or NULL for the message that is being sent */
	int result; /* a poll result */
	int64_t moved_at;
};

/* They are sent in this order, so that the other reports about a rank come before its exit. */
enum report_kind {
	/* Of these two, there is one kind for each of a rank's slots. */
	REPORT_LOST_PEER,
	REPORT_CLOSURE = REPORT_LOST_PEER + LOST_PEER_SLOTS,
	/* Of a rank, as its own host has reported it. */
	REPORT_EXIT = REPORT_CLOSURE + CLOSURE_SLOTS,
	/* Some host has lost its connections to this one. */
	REPORT_DEAD_HOST,
	REPORT_UNREACHABLE_HOST,
	REPORT_KINDS,
};

/* A set of failure reports. The last two kinds have a bit for each host, the others for each rank.
 */
struct reports {
	struct rank_bitmap of[REPORT_KINDS];
};

/* What shows whether a peer's network thread runs. */
struct stall {
	int64_t since; /* the network's @running_ns at the peer's last sign, or at the last ping */
	uint32_t heartbeat; /* as last seen, for a rank on this host */
	bool awaits_answer; /* to a ping, for a rank on another host */
};

enum connection_state {
	CONNECTION_IDLE,
	CONNECTION_CONNECTING,
	CONNECTION_SETTING_UP, /* the stream transport is setting itself up */
	CONNECTION_OPEN,
	CONNECTION_ENDED,
};

struct connection {
	struct net *net;
	int peer;
	enum connection_state state;
	struct stream stream;
	struct connector *connector;
	struct outage outage;
	uint32_t index_in_use;
	uint32_t sent_closures; /* a bit for each of this rank's closure slots that the peer has */
	int64_t requested_at;
	int64_t answer_due_at; /* if not 0, connecting has this deadline in place of the timeout */
	int64_t handover_due_at; /* until when closing waits for this successor to answer */
	struct reports *sent_reports; /* NULL unless it is a failure reporter's */
	int64_t give_up_at; /* if the peer is reported dead, when to stop reading */
	struct stall stall;
	uint32_t ping_bytes; /* of the last read, those that were pings and their answers */
	bool is_polled;
	bool was_active; /* it has sent or received since the last tick */
	bool received_data; /* since @give_up_at was last extended, or @stall last checked */
	bool watched_for_input; /* by the network thread */
	bool sent_bye; /* or the peer has said that it needs none */
	bool joins_reporters; /* so no third rank will report why the peer has gone */
	bool sent_standby,
		peer_is_standby; /* a FRAME_STANDBY has gone to the peer, or come from it */
	bool was_refused; /* the peer's port is closed at every address, or is about to be */
	bool failed_locally; /* it failed for this pair only, so other ranks are not told */

	STAILQ_HEAD(, block) blocks;
	struct block *last_block;
	size_t backlog;
	bool has_waiter; /* the caller waits for the backlog to drain */
	bool is_corked; /* the backlog is held back, to be sent with the next frame */
	bool watched_for_output; /* by the network thread */
	bool send_failed; /* a send has failed, and the next read will show why */
	uint64_t credit_used; /* the total cost of the messages that were sent */
	uint64_t credit_returned; /* the part of that which the peer has received */
	uint64_t credit_used_at_urge; /* when the last FRAME_URGENT was sent */
	bool unfenced_puts, unfenced_messages; /* some were sent since the last fence */
	uint32_t fences; /* that were sent and are not answered yet */
	bool fences_cover_puts;
	uint32_t owed_fences; /* the peer's fences that this rank has yet to answer */
	bool owes_pong;
	bool owes_withdrawal; /* a FRAME_WITHDRAWN must go before the next message */
	size_t withdrawn_bytes; /* the length of a blocking send that gave up, until one succeeds */
	uint64_t credit_used_at_check; /* when a send that timed out last checked */
	int64_t progressing_until; /* that send counts as making progress until then */
	struct zero_copy_send zero_copy;
	bool copies_message; /* the message that is being sent has begun again, by copies */
	char *reservation;
	size_t reservation_bytes;
	size_t reserved_blocks; /* so that committing the reservation cannot fail */

	struct frame frame; /* the header of the frame that is arriving */
	size_t header_bytes; /* of that header, received so far */
	size_t left; /* bytes of its payload that have yet to arrive */
	size_t message_left;
	struct deferred_input deferred;
	struct queued_fragment *staging; /* holds payload that has no other place to go yet */
	bool staging_is_spare; /* it is the network's spare_staging */
	bool lacks_memory; /* for the payload of the next whole frame */
	int64_t stage_at; /* until then, a payload waits at its sender for a receive */
	bool has_more_input; /* the last read filled its buffer */
	bool fetched; /* a receive has read it since the last berth_net_progress() */
	char *direct_buffer; /* that receive's buffer, during one read */
	size_t direct_bytes;
	struct message *posted_receive; /* takes the start of a message, during one read */
	STAILQ_HEAD(, queued_fragment) fragments;
	uint32_t fragment_count;
	uint32_t urgent_fragments; /* so many of them must be read to reach an urgent message */
	size_t message_fragments; /* that were queued for the message that is arriving */
	uint64_t consumed, reported; /* the credit that is due to the peer, and what it was told */

	char *end_reason; /* or NULL */
	char *fallback_reason; /* why this pair does not use the preferred transport */
	char *reasons[2]; /* for berth_comm_peer(): before it was open, and after */
};

enum phase {
	PHASE_RUNNING,
	PHASE_FLUSHING, /* closing: the backlogs are sent first */
	PHASE_DISCONNECTING,
	PHASE_DONE,
};

#define SCRATCH_BYTES (64 * KIB)
/* A polled connection goes back to the network thread at most two ticks after the last poll. */
#define TICK_NS (2 * BERTH_MSEC)

struct net {
	struct job *job;
	pthread_mutex_t lock;
	int64_t timeout_ns;
	uint64_t credit; /* the flow-control window of each pair */
	struct credentials credentials;
	struct acceptor acceptor;
	struct poller *poller;
	struct net_config config;
	struct stream_context *preferred; /* NULL if this rank does not have it */
	struct stream_context *fallback;
	char *fallback_reason; /* why the preferred transport could not be opened */

	pthread_t thread;
	bool started;
	struct sock wakeup;
	bool wakeup_is_pending;
	struct sock timer;
	int64_t tick_at, timer_at;
	bool is_sleeping; /* the network thread sleeps for longer than a tick */
	enum phase phase;
	int64_t progressed_at; /* while closing, when @undelivered last changed */
	size_t undelivered;

	uint32_t polled_count; /* connections that the caller is polling */
	uint32_t polls; /* only the caller uses it */
	bool was_polled; /* the caller has polled since the last tick */
	bool is_fetching_payload; /* a receive has just polled for a requested payload */
	bool has_event;
	struct hash_table exposures;

	struct block_pool pool;
	/* For a payload that a receive is waiting for, when no other staging can be allocated. */
	struct queued_fragment *spare_staging;
	char *scratch; /* the memory of the buffers below */
	char *scratch_buffers[MAX_TRANSFERS]; /* those that hold no deferred input */
	int scratch_count;
	struct peer_address *peer_addresses;
	struct rank_slot *rank_slots; /* each is marked only when its connection has ended */
	uint32_t departures_seen; /* changes with every departure that this host knows of */
	int64_t outages_checked_at;
	int64_t in_doubt_until; /* a peer that leaves before then may have given this rank up */
	bool has_new_reports; /* since the last check for departures */
	bool is_reporter;
	bool is_standby; /* it is the reporter only because the lower ranks here have stalled */
	int64_t running_ns; /* a clock that stands still while this process is stopped */
	int64_t stalls_checked_at;
	uint32_t announced_peers; /* how many this rank has announced as lost */
	uint32_t lost_peers_seen; /* the header's count, when the caller was last told */
	struct connection *successor; /* to the next living host on the ring, or NULL */
	struct reports reports; /* what it has to tell the other hosts, if it is the reporter */
	uint64_t *collected_slots; /* by rank and kind of report: the words in those reports */
	uint64_t *direct_closures; /* each rank's closure slots, as it has sent them itself */
	uint32_t published_closures, unpublished_closures; /* a bit for each of this rank's slots */
	uint32_t closures_seen; /* the header's count, when the watches were last checked */
	bool has_new_closures; /* some have come directly since then */
	LIST_HEAD(, closure_watch) closure_watches;
	int active_count;
	struct connection **active; /* the connections that are or have been open */
	struct connection **readers; /* room for a list of those to read, for the lock's holder */
	struct connection connections[];
};

/* Returns the connection at @index among those that have ever been requested, or NULL. */
static inline struct connection *connection_in_use(struct net *net, uint32_t index)
{
	const struct job *job = net->job;

	index += host_size(&job->hosts, job->hosts.own);
	return index < job->in_use_count ? &net->connections[job->in_use[index]] : NULL;
}

/* Goes through those connections, and any that are requested meanwhile. */
#define connection_for_each(connection, net)                                        \
	for (struct connection *connection = connection_in_use(net, 0); connection; \
	     connection = connection_in_use(net, connection->index_in_use + 1))

static inline const struct stream_transport *transport_of(const struct connection *connection)
{
	return connection->stream.context->transport;
}

static inline struct connection *connection_of(struct stream *stream)
{
	return container_of(stream, struct connection, stream);
}

/*
 * Whether a long message of the library's has begun to arrive. Its receive is about to read the
 * rest straight to its buffer, which saves two copies, so others leave it in the socket for a
 * while.
 */
static inline bool awaits_receive(const struct connection *connection)
{
	return connection->urgent_fragments && connection->message_fragments == 1 &&
	       connection->message_left >= 16 * KIB && transport_of(connection)->uses_socket;
}

static inline void net_lock(struct net *net)
{
	pthread_mutex_lock(&net->lock);
}

static inline void net_unlock(struct net *net)
{
	pthread_mutex_unlock(&net->lock);
}

/* For the network thread. It leaves progress to a caller that is receiving a requested payload. */
static inline void progress_context(struct stream_context *context)
{
	if (context->transport->progress &&
	    !(context->fetching && connection_of(context->fetching)->is_polled))
		context->transport->progress(context);
}

/* Takes the lock, and gives the link's connection. */
static inline struct connection *lock_link(const struct link *link)
{
	net_lock(link->job->net);
	return &link->job->net->connections[link->peer];
}

/* Wakes the caller, whatever it waits for. */
static inline void wake_caller(struct net *net)
{
	full_barrier();
	doorbell_ring(net->job->endpoint.doorbell, BELL_EVENTS);
}

/* engine.c. From here on, a function that takes a connection or changes one needs the lock. */

void berth_net_wake_thread(struct net *net);
/* Says how the pair is connected. */
const char *berth_net_reason(struct link *link);
void berth_net_explain(const struct link *link);

/* puts.c: entries of the transport's table */

int berth_net_put(struct link *link, struct put *put);
int berth_net_flush(struct link *link, uint32_t *flags);
void berth_net_expose(struct job *job, struct exposure *exposure, bool exposed);

/* progress.c. The first four are entries of the transport's table. */

bool berth_net_progress(struct job *job);
void berth_net_stop_polling(struct job *job);
bool berth_net_take_event(struct job *job);
void berth_net_fence(struct job *job);

void berth_connection_set_polled(struct connection *connection, bool is_polled);

/* tick.c */

int berth_tick_open(struct net *net);
/* Makes net->timer readable when the next tick is due. */
void berth_tick_arm(struct net *net);
void berth_tick(struct net *net, int64_t now);
/* Lets a caller that is polling do the tick itself, so that the network thread is not woken. */
void berth_tick_postpone(struct net *net);

/* thread.c */

void *berth_net_thread(void *net);
int berth_net_watch_count(int ranks);

/* connect.c */

/* Asks the network thread to connect, if there is no connection yet. */
void berth_connection_request(struct connection *connection);
/*
 * Whether data may be queued. Senders wait for a new connection for up to a second, so that less is
 * lost if the process exits right after a send.
 */
bool berth_connection_is_ready(const struct connection *connection);
/* For a host that may have been out of reach for the whole timeout already. */
void berth_connection_shorten_timeout(struct connection *connection);
void berth_connector_advance(struct connection *connection, bool readable);
const struct sock *berth_connection_sock(const struct connection *connection);
/* Whether no attempt has been accepted yet by the peer's kernel. */
bool berth_connector_is_unanswered(const struct connection *connection);
void berth_connector_close(struct connection *connection, bool inherited);
/* Accepts or refuses a connection from a rank that has proved the key. */
void berth_net_accept(struct net *net, struct pending *pending);
/* Continues setting up the stream transport, and opens the connection when that is done. */
void berth_connection_set_up(struct connection *connection);

/* blocks.c */

bool berth_block_pool_grow(struct block_pool *pool, size_t count);
/* The pool must not be empty. */
struct block *berth_block_pool_take(struct block_pool *pool);
void berth_block_pool_return(struct block_pool *pool, struct block *block);
/* Frees what was reserved for a long message and not used. */
void berth_block_pool_trim(struct block_pool *pool);
void berth_block_pool_free(struct block_pool *pool);

/* Makes sure that @count blocks can be taken. Returns false if there is no memory for them. */
static inline bool block_pool_reserve(struct block_pool *pool, size_t count)
{
	return likely(pool->count >= pool->reserved + count) || berth_block_pool_grow(pool, count);
}

/* send.c */

enum sending {
	SEND_NOW,
	SEND_LATER, /* a short frame is held back until the next frame or tick */
};

/*
 * Each packet costs a whole trip through the network stack. So a frame just fills four of the
 * kernel's largest packets, and the last frame of a message also takes a short remainder. Frames of
 * eight packets are slower.
 */
#define FRAME_STEP_BYTES (4 * (64 * KIB - 512))

static inline size_t next_frame_bytes(size_t left)
{
	return left <= FRAME_STEP_BYTES * 3 / 2 ? left : FRAME_STEP_BYTES;
}

/* Enough blocks for all the frames of a message or a put, and for a withdrawal before them. */
static inline size_t blocks_for_payload(size_t bytes)
{
	size_t headers = (bytes / FRAME_STEP_BYTES + 2) * sizeof(struct frame);

	return div_round_up(bytes + headers, BLOCK_BYTES) + 1;
}

/*
 * Sends a frame, and copies to the backlog what the stream does not accept. Returns false, having
 * sent nothing, if there is no memory for such a copy.
 */
bool berth_connection_send(struct connection *connection, struct frame frame, const void *payload,
			   enum sending how);
/*
 * Sends any withdrawal, answers and credit that are due. If memory is short, the network
 * thread tries again later.
 */
void berth_connection_send_owed(struct connection *connection);
/*
 * For a frame that found no memory. Returns POLL_AGAIN if the connection's own backlog will
 * free some, and otherwise fails with -ENOMEM.
 */
int berth_connection_await_memory(struct connection *connection);
/* Whether to send a frame of @bytes now: there is no backlog, or the frame is cheap to copy. */
bool berth_connection_has_room(struct connection *connection, size_t bytes);
/* Sends as much of each backlog as its stream accepts. Returns whether any shrank. */
bool berth_connections_flush(struct connection **connections, int count);
/* Makes sure that the network thread sends the backlog, in case the caller stops polling. */
void berth_connection_flush_in_background(struct connection *connection);
void berth_connection_drop_backlog(struct connection *connection);

/* zero_copy.c */

/* A shorter payload is copied, which costs less than the round trip that would save the copy. */
#define ZERO_COPY_BYTES (128 * KIB)

static inline size_t max_zero_copy_message_part(const struct net *net)
{
	return max_size(net->credit, FRAME_STEP_BYTES) + ZERO_COPY_BYTES;
}

static inline bool suits_zero_copy(const struct connection *connection, size_t bytes)
{
	return bytes >= ZERO_COPY_BYTES && connection->state == CONNECTION_OPEN &&
	       transport_of(connection)->frames && !connection->zero_copy.bytes;
}

/* Returns false, having sent nothing, if the payload has to be copied. */
bool berth_zero_copy_start(struct connection *connection, struct frame frame, const char *payload,
			   const struct put *put);
/* Checks on the send, and wakes the caller if it has ended. Returns whether it has moved. */
bool berth_zero_copy_update(struct connection *connection);
/*
 * Gives POLL_AGAIN while the buffer is in use. Then it gives 0, or an error if the peer may have
 * got wrong bytes, so that they must be sent again.
 */
int berth_zero_copy_collect(struct connection *connection);
/* Gives the buffer back. The send must still be collected. */
void berth_zero_copy_abandon(struct connection *connection);

/* receive_frames.c */

/* Takes what has come over a transport that carries whole frames. Returns whether anything has. */
bool berth_connection_receive_frames(struct connection *connection);

/* receive.c */

/* The most to take from one connection before the others get their turn. */
#define TURN_BYTES (512 * KIB)

/* Reads once from each open connection, and returns whether any had something. */
bool berth_connections_read(struct connection **connections, int count);
/* Handles the result of a read, and returns whether it brought any data. */
bool berth_connection_note_read(struct connection *connection, ssize_t result);
/* For a connection that has ended: gives back the buffers of the transfers that are under way. */
void berth_connection_drop_deferred(struct connection *connection);

/* frames.c: handling the frames that arrive. Each function may end the connection. */

void berth_frame_begin(struct connection *connection);
/* Where the rest of the payload can be read to directly, or NULL if it must be copied. */
char *berth_frame_destination(struct connection *connection);
/*
 * Takes the next @bytes of the payload, which may already lie at that destination. Returns false,
 * having changed nothing, if there is no memory to keep them.
 */
bool berth_frame_take(struct connection *connection, const char *data, size_t bytes);
/* Queues the rest of a message's payload, which is in @queued, and takes that over. */
void berth_frame_take_fragment(struct connection *connection, struct queued_fragment *queued);
/* Goes past a payload that could not be read. The sender sends it again. */
void berth_frame_skip(struct connection *connection);
/* The memory that a put goes to, or NULL if the put is dropped. */
struct exposure *berth_frame_target(const struct connection *connection);
void berth_frame_end(struct connection *connection);
/* The application has received messages of this cost. */
void berth_connection_credit(struct connection *connection, size_t cost);

/* closures.c. The first three are entries of the transport's table. */

void berth_net_announce_closure(struct job *job, uint32_t context, uint32_t rounds);
void berth_net_watch_closures(struct job *job, struct closure_watch *watch, bool is_watching);
uint64_t berth_net_read_closure(const struct job *job, int rank, uint32_t context);

/* Lets the other ranks see this rank's closures, unless they could overtake its messages. */
void berth_closures_publish(struct net *net);
struct frame berth_closure_describe(const struct job *job, int rank, uint32_t slot);
/* Handles the FRAME_CLOSURE that has arrived. */
void berth_closure_receive(struct connection *connection);
/* Has the watches check @rank, or all ranks if that is -1. */
void berth_closures_check(struct net *net, int rank);
/* Sends this rank's closures, and tells the watches of those that have come. */
void berth_closures_advance(struct net *net);

/* reporting/stalls.c */

/* Shows that this rank runs, and reads the heartbeats of the lower ranks of this host. */
void berth_stalls_advance(struct net *net, int64_t now);
/* For a lower rank of this host. */
bool berth_local_rank_is_stalled(const struct net *net, int rank);
/* It also pings the peer, so call it regularly. The connection must have been requested. */
bool berth_connection_is_stalled(struct connection *connection);

/* reporting/reporters.c. The first is an entry of the transport's table. */

void berth_net_announce_lost_peer(struct job *job, int peer);

void berth_reports_note_lost_peer(struct net *net, int rank, uint32_t word);
/* Whether the job has too many hosts for each reporter to connect to all the others. */
bool berth_reports_are_forwarded(const struct net *net);
/* As berth_net_note_gone(), for an exit that the rank or its own host has reported. */
void berth_reports_note_exit(struct net *net, int rank, enum exit_reason exit_reason,
			     uint32_t last_sequence);
void berth_reports_note_suspect(struct net *net, int host, bool is_unreachable);
/* Does the reporter's work, if this rank is that. @has_departures says that there may be new ones.
 */
void berth_reports_send(struct net *net, bool has_departures);
/* Sends the reports that this connection has not carried yet, in as few packets as possible. */
void berth_reports_send_on(struct connection *connection);

/* disconnect.c */

/* @reason may be NULL. */
__cold void berth_connection_end(struct connection *connection, enum exit_reason exit_reason,
				 const char *reason);
/* Marks a rank on another host as gone, for all the ranks of this host. */
void berth_net_note_gone(struct net *net, int rank, enum exit_reason exit_reason,
			 uint32_t last_sequence);
/* Notes that a rank that is about to be marked as gone may be going on without this host. */
void berth_net_doubt_exit(struct net *net, int rank);
void berth_net_note_unreachable(struct net *net, int host);
/* Has all the ranks of this host check the slots of the other hosts' ranks. */
void berth_net_count_departure(struct net *net);
/* Ends the connections to ranks that are gone, and reports them to other hosts. */
void berth_net_check_departures(struct net *net);
void berth_net_check_outages(struct net *net);
/* Continues closing. It sets PHASE_DONE when all is delivered or has timed out. */
void berth_net_continue_closing(struct net *net);
void berth_connection_take_bye(struct connection *connection);

#endif
