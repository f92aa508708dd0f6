/* SPDX-License-Identifier: MIT */
/*
 * The table that every transport fills in. A transport moves bytes between two ranks, and knows
 * nothing of communicators, matching or collectives. None of its functions waits for a peer.
 */
#ifndef BERTH_COMM_TRANSPORT_H
#define BERTH_COMM_TRANSPORT_H

#include <sys/queue.h>

#include <berth/gpu.h>
#include <berth/window.h>

#include "hash.h"
#include "job.h"

struct fifo;

/* This rank's connection to one peer, which may be the rank itself. */
struct link {
	const struct transport *transport;
	struct job *job;
	/* Marked as gone only after the peer's last message has arrived. */
	const struct rank_slot *rank_slot;
	int peer;
	int error; /* set once the peer is gone */
	bool connected;
	struct fifo *fifo; /* the P2P state, if both ranks have a GPU and are on one host */
	struct {
		struct ring_writer writer;
		struct ring_reader reader;
		uint64_t *consumed;
	} shm;
};

/* A message that is being sent or received. */
struct message {
	char *data;
	size_t bytes;
	size_t done; /* how many of the bytes have been transferred */
	uint64_t envelope; /* arrives with the message */
};

/* The library's own messages are urgent. They are those with a negative tag. */
static inline bool is_urgent(uint64_t envelope)
{
	return (int32_t)envelope < 0;
}

/*
 * Memory that peers on other hosts can put to, and its signals. The functions are called by
 * whichever thread reads the network, without the job's lock.
 */
struct exposure {
	struct hash_node node; /* its key is what peers know it by */
	char *data;
	size_t bytes;
	char *signals;
	size_t signal_stride;
	uint32_t signal_count;
	/* Runs after a signal has changed. */
	void (*signalled)(struct exposure *exposure, uint32_t index);
	/* If set, the CPU cannot write @data, and this copies there. */
	int (*write)(struct exposure *exposure, size_t offset, const char *data, size_t bytes);
	/* If set, says whether an earlier write() may have yet to reach @data. */
	bool (*is_writing)(const struct exposure *exposure);
	enum berth_platform platform; /* of the GPU that holds @data, or 0 for host memory */
};

/* A large communicator's interest in which of its members on other hosts have closed it. */
struct closure_watch {
	/*
	 * Runs when @rank of the job, or any if that is -1, may have closed it. It is called as the
	 * functions of an exposure are.
	 */
	void (*check)(struct closure_watch *watch, int rank);
	LIST_ENTRY(closure_watch) in_net;
};

enum put_flags {
	/* Send the rest now, from a copy if necessary, unless too much is queued already. */
	PUT_FINISH = 1 << 0,
	/* Like PUT_FINISH, however much is queued. A flush does not wait for such a put. */
	PUT_CONTROL = 1 << 1,
	/* The caller waits for the put, so the network may read its buffer between the calls. */
	PUT_ZERO_COPY = 1 << 2,
	/* Send no more of such a put, and stop reading its buffer. */
	PUT_ABANDON = 1 << 3,
	/* Set by the transport: the target has been written, so the put must be finished. */
	PUT_HAS_BEGUN = 1 << 4,
};

/* A put, a change to a signal, or a put followed by such a change. Its ranges have been checked. */
struct put {
	size_t offset, bytes;
	const char *buffer;
	uint32_t index;
	enum berth_signal_op op; /* or 0 for no signal */
	uint64_t value;

	/* The target is the peer's exposure, or else memory that this rank has mapped. */
	uint64_t key;
	char *mapped;
	uint64_t *mapped_signal;

	uint32_t flags; /* enum put_flags */
	size_t done;
};

enum flush_flags {
	FLUSH_START = 1 << 0, /* the first call: ask the peer to confirm all that has been sent */
	FLUSH_ONLY_PUTS = 1 << 1,
};

/*
 * The functions that return int give a poll result: 0 when they are done, POLL_AGAIN or
 * POLL_PROGRESSED when they must be called again, or a negative errno.
 */
struct transport {
	const char *name;
	/* Returns the slot that shows whether @peer is alive, or NULL if this cannot reach it. */
	const struct rank_slot *(*can_connect)(const struct job *job, int peer);
	/* Sets up sending. It is called before the first message. */
	int (*connect)(struct link *link);
	/* Says why the pair uses this transport. */
	const char *(*reason)(struct link *link);
	/* Appends what it knows about a peer that is gone to the error message. May be NULL. */
	void (*explain)(const struct link *link);

	/* Sends as many fragments as fit. */
	int (*send)(struct link *link, struct message *message);
	/* Sends all of the message or nothing. */
	int (*send_whole)(struct link *link, struct message *message);
	/*
	 * Called when a send that has transferred part of its message wants to fail with @reason.
	 * The transport withdraws the message and returns @reason. Unless @reason is -ECANCELED, it
	 * may instead finish the message from a copy and return 0, or ask for more time with
	 * POLL_AGAIN. Without that, a send that is repeated after each timeout might never end.
	 */
	int (*give_up)(struct link *link, struct message *message, int reason);
	/* A reservation that is not committed has no effect. */
	int (*reserve)(struct link *link, size_t bytes, void **space);
	void (*commit)(struct link *link, size_t bytes, uint64_t envelope);
	/* Whether a send that found no room should try again. */
	bool (*has_room)(struct link *link);

	/* Gives the next fragment, which stays valid until it is consumed. */
	int (*peek)(struct link *link, struct fragment *fragment);
	void (*consume)(struct link *link);
	/* After a peek at the first of several fragments: drops the message if it was withdrawn. */
	bool (*skip_withdrawn)(struct link *link, size_t total);
	/*
	 * The next two save a copy on byte streams, and are NULL otherwise. The fragments of a byte
	 * stream arrive in order, while those of shared memory arrive last one first.
	 *
	 * fetch() is for when peek() finds nothing in the middle of a message. It reads the next
	 * bytes straight into @room, and returns how many.
	 *
	 * fetch_start() is for between messages. If the next one has the envelope of @message and
	 * fits there, it reads as much of it as has arrived, and sets the length and the bytes
	 * done. POLL_PROGRESSED means that something else arrived.
	 */
	size_t (*fetch)(struct link *link, char *room, size_t bytes);
	int (*fetch_start)(struct link *link, struct message *message);

	/*
	 * These two are the network's. A receiver that wants only urgent messages leaves the others
	 * queued, so that their sender is still held back, until is_urged() says that an urgent one
	 * is behind them. A sender calls urge() whenever such a message has to wait.
	 */
	void (*urge)(struct link *link);
	bool (*is_urged)(struct link *link);

	/* Copies the put's bytes, and then changes its signal if it has one. */
	int (*put)(struct link *link, struct put *put);
	/* Only changes the signal, after all earlier puts have landed. */
	int (*signal)(struct link *link, struct put *put);
	/*
	 * Gives 0 once what was sent is in the peer's memory, and -EPIPE, without an error message,
	 * if the peer has gone before that. It clears FLUSH_START when it has asked.
	 */
	int (*flush)(struct link *link, uint32_t *flags);

	/* The peer is gone, so free what was kept for sending. */
	void (*disconnect)(struct link *link);
	/* May be NULL. */
	void (*close)(struct link *link, bool inherited);

	/*
	 * The rest are for the job's network. They are NULL for shared memory, which needs no
	 * progress.
	 */

	/* Reads and writes the connections. Returns whether anything moved. */
	bool (*progress)(struct job *job);
	/* The caller stops polling, so the transport's own thread takes over. It needs no lock. */
	void (*stop_polling)(struct job *job);
	/*
	 * Whether anything has happened since the last call that lets a waiting put or flush go on.
	 */
	bool (*take_event)(struct job *job);
	/* Orders the caller's accesses after the puts that have arrived, and before later ones. */
	void (*fence)(struct job *job);
	void (*expose)(struct job *job, struct exposure *exposure, bool exposed);

	/*
	 * Tells all hosts that this rank has closed its communicator @context after @rounds of
	 * collectives, and with it any earlier context that is the same modulo CLOSURE_SLOTS.
	 */
	void (*announce_closure)(struct job *job, uint32_t context, uint32_t rounds);
	void (*watch_closures)(struct job *job, struct closure_watch *watch, bool is_watching);
	/* For a watch's check. Returns the rounds plus one if @rank has closed its @context, or 0.
	 */
	uint64_t (*read_closure)(const struct job *job, int rank, uint32_t context);
	/* Adds @peer to this rank's lost peers in the control blocks of all hosts. */
	void (*announce_lost_peer)(struct job *job, int peer);
};

/* Opens job->net with the stream transports that BERTH_NET allows. Close it even if this fails. */
int berth_net_create(struct job *job, const struct berth_comm_opts *opts, int64_t timeout_ns);
/* Gives the link the first transport that can connect. A pair with GPUs changes to P2P later. */
void berth_link_init(struct link *link, struct job *job, int peer);
/* Starts the transports' threads, once every link has its transport. */
int berth_job_start(struct job *job);
/* Waits until what was sent is delivered. The peers are then told @last_sequence. */
void berth_job_drain(struct job *job, uint32_t last_sequence);
/* Tells the peers that this rank has left, if it had joined, and closes every transport. */
void berth_job_close(struct job *job, bool inherited);
/* Sets the error message about a peer that is gone, which the caller knows as @rank. */
__cold int berth_link_explain(const struct link *link, int rank);

/* Where the next @bytes go, in a message of @total of which @done have come. */
static inline size_t fragment_offset(const struct link *link, size_t total, size_t done,
				     size_t bytes)
{
	return unlikely(link->transport->fetch) ? done : total - done - bytes;
}

/* The length of piece @index, where @bytes are cut into pieces of @piece; 0 past the end. */
static inline size_t piece_bytes(size_t bytes, size_t piece, size_t index)
{
	return index * piece < bytes ? min_size(piece, bytes - index * piece) : 0;
}

static inline void change_signal(uint64_t *signal, enum berth_signal_op op, uint64_t value)
{
	if (op == BERTH_SIGNAL_SET)
		store_release(signal, value);
	else
		fetch_add(signal, value);
}

/* Starts or stops accepting puts. Stopping accepts an exposure that was never started. */
static inline void job_expose(struct job *job, struct exposure *exposure, bool exposed)
{
	if (job->network)
		job->network->expose(job, exposure, exposed);
}

static inline void job_stop_polling(struct job *job)
{
	if (job->network)
		job->network->stop_polling(job);
}

#endif
