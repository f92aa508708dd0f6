/* SPDX-License-Identifier: MIT */
/* A schedule context, and its handle. */
#ifndef BERTH_SCHED_INTERNAL_H
#define BERTH_SCHED_INTERNAL_H

#include <berth/recovery.h>
#include <berth/sched.h>

#include "../comm/internal.h"
#include "../gpu/internal.h"
#include "../simd/internal.h"

/* layout.c */

#define ROW_ALIGN 512
#define MAX_SESSIONS 1024
#define MAX_MICRO_BATCHES 64 /* so that a word has a bit for each */
#define FLAG_READY 1
/*
 * Ids from FIRST_MASKED_ID up mark a slot that has no row. Empty slots hold one of the other two.
 */
#define FIRST_MASKED_ID 1000000
#define EMPTY_ID INT32_MAX
#define CONSUMED_ID 0x7f7f7f7f

/* Describes one micro-batch of one session, in an FFN window. */
struct descriptor {
	int32_t flag;
	int32_t layer;
	int32_t ids[];
};

/* With BERTH_EXCHANGE_FFN_SUM, tells an FFN rank how to sum the rows of one descriptor. */
struct weight_list {
	uint32_t first_sum; /* how many of the round's sums precede this rank's */
	uint32_t count;
	float weights[]; /* one for each slot that has a row, in the descriptor's order */
};

_Static_assert(sizeof(struct weight_list) == sizeof(struct descriptor),
	       "a full weight list is as long as a descriptor");

/* A shape that has been checked, and both sides' windows. */
struct layout {
	struct berth_sched_shape shape;
	size_t slots; /* in a micro-batch */
	size_t descriptor_bytes;
	struct berth_sched_layout sides[2]; /* by mode */
};

int berth_layout_read(struct layout *layout, enum berth_sched_mode mode,
		      const struct berth_sched_shape *shape);
/* Returns the name of the first parameter in which two shapes differ, or NULL. */
const char *berth_shapes_differ(const struct berth_sched_shape *a,
				const struct berth_sched_shape *b);

/* These four give offsets in a window. */

static inline size_t descriptor_at(const struct layout *layout, size_t session, size_t micro_batch)
{
	return (session * layout->shape.micro_batches + micro_batch) * layout->descriptor_bytes;
}

static inline size_t ffn_row_at(const struct layout *layout, size_t session, size_t micro_batch,
				size_t row)
{
	return layout->sides[BERTH_SCHED_FFN].data_offset +
	       ((session * layout->shape.micro_batches + micro_batch) * layout->slots + row) *
		       layout->shape.to_ffn_bytes;
}

static inline size_t flags_at(const struct layout *layout, size_t micro_batch)
{
	return micro_batch * layout->slots * sizeof(int32_t);
}

static inline size_t attention_row_at(const struct layout *layout, size_t micro_batch, size_t row)
{
	return layout->sides[BERTH_SCHED_ATTENTION].data_offset +
	       (micro_batch * layout->slots + row) * layout->shape.to_attention_bytes;
}

/* An attention window may have room for its own tokens, after the part with torch_npu's layout. */
static inline size_t token_space_at(const struct layout *layout, size_t micro_batch)
{
	return layout->sides[BERTH_SCHED_ATTENTION].window_bytes +
	       micro_batch * layout->shape.batch * layout->shape.to_attention_bytes;
}

/* An FFN window may have room for weight lists, after the part with torch_npu's layout. */
static inline size_t weight_list_at(const struct layout *layout, size_t session, size_t micro_batch)
{
	return layout->sides[BERTH_SCHED_FFN].window_bytes +
	       descriptor_at(layout, session, micro_batch);
}

static inline size_t weight_lists_end(const struct layout *layout)
{
	return weight_list_at(layout, layout->shape.sessions, 0);
}

/*
 * A context's own region:
 *
 *	context | the rest of struct control | the FFN scheduler's results | extra
 *
 * For a device window, the extra part is the memory for checking the kernels, and then the host's
 * copy of the descriptors or flags. It is the window itself if berth allocates that in host memory
 * and there is no communicator.
 */

#define SCHED_MAGIC UINT64_C(0x6863736874726562)
#define SCHED_VERSION 1
/* The only event of a context's own bell. */
#define SCHED_EVENT (1U << 2)

#define SCHED_STAMP ((struct arena_stamp){ .magic = SCHED_MAGIC, .version = SCHED_VERSION })

/* A peer's statistics, in shared memory. Only the creator writes them. */
struct peer_record {
	int32_t rank;
	uint32_t flags; /* BERTH_SCHED_PEER_IS_GONE and BERTH_SCHED_PEER_IS_DROPPED */
	uint64_t rounds, bad_ids;
	int64_t waited_ns, longest_ns;
	int64_t awaited_since; /* 0 unless the peer is being waited for */
};

struct control {
	struct berth_sched_context context;
	struct arena_stamp stamp;
	uint32_t initialised;
	uint32_t flags; /* BERTH_SCHED_IS_* */
	int32_t rank, pid;
	uint64_t window_offset; /* 0 if the window is elsewhere */
	uint32_t peer_count;
	struct bell bell;
	struct peer_record peers[] __cacheline_aligned;
};

/* The value of a round's signal. */
union round_info {
	uint64_t value;
	struct {
		uint32_t number; /* starts at 1, and wraps */
		uint16_t first : 15; /* the position of the first token in the micro-batch */
		uint16_t in_place : 1; /* the tokens lie in the session's own window */
		uint16_t tokens : 15;
		uint16_t lacks_rows : 1; /* in an answer: the FFN rank left out some rows */
	};
};

/* A session, or an FFN rank. */
struct peer {
	struct peer_record *record;
	int rank; /* as the caller knows it; -1 without a communicator */
	/*
	 * Its rank in the current communicator. If it is absent from that, this is the context's
	 * own rank, whose signals nobody sets.
	 */
	int comm_rank;
	bool is_absent;
	uint64_t incarnation; /* tells a newcomer from the rank that it replaces */
	uint64_t first_round; /* of the pair, in the current window; signals count from there */
	int error; /* once it is known to be gone */
	bool failed_a_call, dropped;
	bool told; /* it was told that this rank has left, or can no longer be told */
	char *direct; /* its window, if this rank maps it and both are in host memory */
	/* The pair is direct, and its attention rank's window has room for tokens. */
	bool has_token_space;
	const char *prefetch; /* the next lines to prefetch while this rank waits */
	size_t prefetch_bytes;
	uint64_t rounds; /* rounds taken from this peer */
	int64_t awaited_since, waited_ns; /* private copies, since others can write the record */
	uint32_t resend_number; /* of the last resend that was sent to it, or taken from it */
	union round_info round_info; /* the last one read; with flags, it covers the whole batch */

	/* A session's state in the FFN scheduler. */
	uint64_t ready; /* a bit for each micro-batch that was ready at the last poll */
	int picked; /* the micro-batch to take, or -1 */
	bool late;
	bool delays_group; /* another session of its group has a micro-batch ready */
	uint32_t next_micro_batch; /* in a group's first session: the micro-batch to try first */

	/* An FFN rank's state in the exchange. */
	uint32_t local_experts;
	bool lost; /* it has died or left, so its experts' replicas take its rows */
	uint64_t has_rows; /* a bit for each micro-batch */
};

/*
 * What each rank tells the others when a context, and then its exchange, is initialised; and again
 * whenever newcomers are admitted.
 */
struct rank_params {
	struct arena_stamp stamp;
	struct berth_sched_shape shape;
	uint32_t mode, on_device;
	uint32_t refused, flags, hidden, type, shared_experts, local_experts;
	uint32_t group_size; /* of an FFN rank: how many sessions go in lockstep */
	uint32_t rank; /* as the caller knows it */
	uint32_t admits_newcomers;
	uint32_t is_running; /* it has an exchange already, and is admitting newcomers */
	uint64_t incarnation;
	uint64_t first_round; /* of a session, in this communicator's window */
};

/* The mode of each rank, including those that are gone and the spare sessions. */
struct rank_modes {
	uint32_t count;
	uint8_t of[BERTH_RANKS_MAX];
};

/* A communicator, with the window and the parameters that a context has or will have there. */
struct generation {
	struct berth_comm *comm;
	struct berth_window *window;
	struct rank_params *params; /* one for each rank, followed by the one to send */
	int ranks;
};

/* The FFN scheduler's results, to which the context points. */
struct results {
	int32_t *layers, *sessions, *micro_batches, *ids;
	uint32_t count;
	bool are_resends; /* the entries are resent rounds, and not the sessions' next ones */
	uint32_t *entries; /* a copy of @sessions that no other process can write */
};

/* The resources for copying to and from a GPU's memory. They are set up when first needed. */
struct copier {
	struct gpu *gpu;
	struct gpu_stream *stream; /* a private stream, so that no other work delays the copies */
	struct gpu_event *output_read; /* follows the copy of the last combined output */
	struct berth_region *staging;
	void *allocation; /* the window, if the context allocated it and must free it */
	char kernel_failure[256]; /* for a device window: why the kernels are unusable, or "" */
};

enum stage {
	STAGE_CREATED,
	STAGE_EMPTIED,
	STAGE_GATHERED,
	STAGE_CONNECTED,
	STAGE_RUNNING,
};

/* The bits of a context's admission state. While any is set, the exchange uses no window. */
#define ADMISSION_CONFIRMING (1U << 0) /* the ranks are agreeing on a new generation */
#define ADMISSION_CONFIRMED (1U << 1) /* there is a generation to switch to */

struct berth_sched {
	struct control *control;
	struct berth_region *region;
	unsigned int generation;
	bool attached, named;
	bool lost_window; /* the communicator was closed first, and closed the window */
	uint32_t busy;
	bool closing; /* ends a wait during initialisation, when there is no run flag yet */

	enum stage stage;
	enum berth_sched_mode mode;
	struct layout layout;
	/* A trusted copy, since others can write the live one. */
	struct berth_sched_context original;
	char *data; /* the window */
	size_t bytes;
	bool on_device;
	char *info; /* where the host reads and writes the window's descriptors or flags */
	struct results results;
	struct copier copier;

	struct berth_comm *comm;
	int rank, ranks; /* in the communicator */
	const char *signals; /* this rank's, in the window */
	struct berth_window *window;
	struct rank_params *rank_params; /* one for each rank, followed by the one to send */
	struct rank_modes *modes;
	struct peer *peers;
	uint32_t peer_count, lost_peers;
	bool admits_newcomers;
	bool owns_comm; /* it is a later generation's, and not the caller's */
	bool lacks_ranks; /* a call has failed in a way that a newcomer could cure */
	uint32_t admission_state;
	uint32_t wakers; /* how many threads are using @comm to wake a wait */
	uint32_t session; /* of an attention rank */
	struct waiter waiter; /* used only without a communicator */

	struct exchange *exchange;
	struct fallbacks fallbacks;
};

static inline struct peer *peers_end(const struct berth_sched *sched)
{
	return sched->peers + sched->peer_count;
}

/*
 * Returns the number by which the caller knows a peer: its rank or, without a communicator, its
 * session.
 */
static inline int number_of(const struct berth_sched *sched, const struct peer *peer)
{
	return sched->comm ? peer->rank : (int)(peer - sched->peers);
}

/* Whether the round numbers in the signals show what is ready, rather than the flags. */
static inline bool counts_rounds(const struct berth_sched *sched)
{
	return sched->exchange && sched->comm;
}

static inline uint32_t count_ffn_ranks(const struct berth_sched *sched)
{
	return sched->comm ? sched->modes->count - sched->layout.shape.sessions : 1;
}

/* Whether a session can have a reason to send a round again. */
static inline bool can_resend(const struct berth_sched *sched)
{
	return count_ffn_ranks(sched) > 1 || sched->admits_newcomers;
}

static inline struct generation current_generation(const struct berth_sched *sched)
{
	return (struct generation){ sched->comm, sched->window, sched->rank_params, sched->ranks };
}

/* If so, waits end with -ERESTART, and the call starts again after the switch. */
static inline bool is_switching(const struct berth_sched *sched)
{
	return load_acquire(&sched->admission_state);
}

static inline bool is_creator(const struct berth_sched *sched)
{
	return !sched->attached && sched->generation == berth_fork_generation;
}

/*
 * A wait that cannot watch for everything that should end it is split into slices. Sets the length
 * of the next slice, and returns whether it is the last.
 */
static inline bool next_slice(int64_t deadline, int64_t *slice_ns)
{
	const int64_t most = 4 * WATCH_TICK_NS;
	int64_t left = berth_time_left(deadline);
	bool last = left >= 0 && left <= most;

	*slice_ns = last ? left : most;
	return last;
}

/* context.c */

/* Fills in the context, except for its run flag. */
void berth_context_write(struct berth_sched *sched);
/* Updates the window's addresses in a context that is running. */
void berth_context_move(struct berth_sched *sched);
/* Fails if a field that must stay constant has changed. */
int berth_context_check(const struct berth_sched *sched);

/* sched.c */

/* Returns NULL if there is no memory. */
struct berth_sched *berth_sched_new(void);
void berth_sched_free(struct berth_sched *sched);
/* Begins a call that only the creator may make, and one thread at a time. */
int berth_sched_enter(struct berth_sched *sched, const char *call);
/* Like berth_sched_enter(), and checks that the context is initialised and in @mode. */
int berth_sched_enter_as(struct berth_sched *sched, enum berth_sched_mode mode, const char *call);
/* Like berth_sched_enter_as(), and checks that the context is unchanged and has no exchange. */
int berth_sched_enter_scheduler(struct berth_sched *sched, enum berth_sched_mode mode,
				const char *call);

static inline int sched_leave(struct berth_sched *sched, int ret)
{
	store_release(&sched->busy, 0);
	return ret;
}

static inline bool is_stopped(const struct berth_sched *sched)
{
	return !load_acquire(&sched->control->context.control.run_flag);
}

/* Tells the peers that the context has stopped, and returns -ECANCELED. */
__cold int berth_sched_explain_stop(struct berth_sched *sched);
/* Stops a context that cannot continue after @error, and returns @error. */
__cold int berth_sched_break(struct berth_sched *sched, int error);
/*
 * Runs when the context's window is being closed. Stops the context, and forgets the window and its
 * communicator.
 */
void berth_sched_lose_window(void *sched);
/* Sets the communicator, and waits until no other thread is using the last one. */
void berth_sched_set_comm(struct berth_sched *sched, struct berth_comm *comm);

/* create.c */

/* Keeps contexts' names apart from those of the caller's regions. */
#define NAME_PREFIX "sched:"

int berth_sched_opts_read(struct berth_sched_opts *opts, const struct berth_sched_opts *user);
/* Writes the name of a context's region. @name may have up to @most bytes, and @rank may be -1. */
int berth_sched_name_region(char *text, size_t capacity, const char *name, size_t most, int rank);

/* A collective. Makes a window on @comm, in which berth allocates this rank's part. */
int berth_sched_allocate_window(const struct berth_sched *sched, struct berth_comm *comm,
				int64_t timeout_ns, struct berth_window **window);
/* Finds this rank's part and signals in sched->window. */
int berth_sched_use_window(struct berth_sched *sched);

static inline struct berth_region_opts control_opts(const struct berth_sched_opts *opts,
						    uint32_t flags)
{
	return (struct berth_region_opts){
		.size = sizeof(struct berth_region_opts),
		.flags = flags,
		.key = opts->key,
		.socket_dir = opts->socket_dir,
	};
}

/*
 * peers.c. In every part of the window, the caller's signal is followed by some signals for each
 * sender. One says that the sender has left. The others, one for each micro-batch, describe the
 * last round that is complete there. Rounds on different streams may therefore overtake each other.
 */

static inline uint32_t left_signal(const struct berth_sched *sched, int sender)
{
	return BERTH_SCHED_SIGNAL + 1 + sender * (sched->layout.shape.micro_batches + 1);
}

static inline uint32_t round_signal(const struct berth_sched *sched, int sender, size_t micro_batch)
{
	return left_signal(sched, sender) + 1 + micro_batch;
}

/*
 * After all of those, each sender has a signal for a round that is sent again, or for the answer
 * to that. Its number is a count times MAX_MICRO_BATCHES, plus the round's micro-batch. A pair has
 * at most one resend in flight.
 */
static inline uint32_t resend_signal(const struct berth_sched *sched, int sender)
{
	return left_signal(sched, sched->ranks) + sender;
}

static inline uint32_t count_signals(const struct berth_sched *sched, int ranks)
{
	return left_signal(sched, ranks) + ranks;
}

/*
 * Returns whether the peer's part of @round, counted from 0, has arrived. If so, peer->round_info
 * describes that round.
 */
bool berth_peer_has(const struct berth_sched *sched, struct peer *peer, uint64_t round);
/* The same for a session's next resend, and for an FFN rank's answer to the last one. */
bool berth_peer_has_resent(const struct berth_sched *sched, struct peer *peer);
bool berth_peer_has_answered_resend(const struct berth_sched *sched, struct peer *peer);
/*
 * Polls a peer whose part is missing. Returns POLL_AGAIN, or an error if the peer is gone. When it
 * first finds the peer gone it returns POLL_PROGRESSED, so that the caller polls once more and sees
 * everything that the peer sent before it left.
 */
int berth_peer_poll(struct berth_sched *sched, struct peer *peer);
/* Returns the error of a peer that is known to be gone, with its error message. */
__cold int berth_peer_explain_gone(const struct berth_sched *sched, struct peer *peer);
void berth_peer_time(struct peer *peer, bool awaited);

static inline void peer_set_awaited(struct peer *peer, bool awaited)
{
	if (awaited != !!peer->awaited_since)
		berth_peer_time(peer, awaited);
}

static inline void peer_count_round(struct peer *peer)
{
	store_relaxed(&peer->record->rounds, ++peer->rounds);
}

/* Finds the peers from the ranks' modes. Without a communicator, it numbers the sessions. */
void berth_peers_find(struct berth_sched *sched);
/* Brings the peers up to date with the current generation. */
void berth_peers_connect(struct berth_sched *sched);
/* Tells the peers that this rank has left. It does not wait. */
void berth_peers_leave(struct berth_sched *sched);

/* params.c. If one rank finds a fault in these checks, all do. */

/* Decides after a slice whether to repeat the call, and otherwise sets its result. */
bool berth_params_must_repeat(const struct berth_sched *sched, bool was_last, int *ret);

/* Repeats a @call whose timeout is *@slice_ns, so that a stop or a close of the context ends it. */
#define repeat_in_slices(sched, deadline, slice_ns, call)                \
	({                                                               \
		int64_t deadline_ = (deadline);                          \
		bool last_;                                              \
		int ret_;                                                \
                                                                         \
		do {                                                     \
			last_ = next_slice(deadline_, slice_ns);         \
			ret_ = (call);                                   \
		} while (berth_params_must_repeat(sched, last_, &ret_)); \
		ret_;                                                    \
	})

/* These two are collectives, which a stop or a close of the context ends. */
int berth_params_gather(const struct berth_sched *sched, const struct generation *generation,
			int64_t timeout_ns);
/* Sends @modes from a rank that is running to the newcomers. */
int berth_params_share_modes(const struct berth_sched *sched, const struct generation *generation,
			     struct rank_modes *modes, int64_t timeout_ns);
/* Checks the versions and the shapes. */
int berth_params_check(const struct berth_sched *sched, const struct generation *generation);
/* Returns the first rank that is running, or -1. */
int berth_params_find_running(const struct generation *generation);
/* Fills in sched->modes, if no rank is running yet. */
int berth_params_list_modes(struct berth_sched *sched);
/* Checks each rank's number, mode and window against sched->modes. */
int berth_params_check_modes(const struct berth_sched *sched, const struct generation *generation);
/* Returns how many of the ranks below @rank are attention ranks. */
uint32_t berth_sessions_below(const struct rank_modes *modes, uint32_t rank);

/* wait.c */

/*
 * A stop ends the wait, whatever @poll_once would return. If the wait ends early, the error message
 * names @what and the peers that are late.
 */
int berth_sched_wait(struct berth_sched *sched, poll_fn poll_once, void *arg, int64_t timeout_ns,
		     const char *what);
/* The same, for a poll that reads those bytes of sched->info unless rounds are counted. */
int berth_sched_wait_for_flags(struct berth_sched *sched, size_t offset, size_t bytes,
			       poll_fn poll_once, void *arg, int64_t timeout_ns, const char *what);

/* ffn.c */

/* Checks *@group_size, and replaces 0 with the number of sessions. */
int berth_group_size_check(const struct berth_sched *sched, uint32_t *group_size);
/*
 * Waits for descriptors and consumes them into the results. With @any, it takes the sessions that
 * are ready and does not wait for the others.
 */
int berth_schedule_sessions(struct berth_sched *sched, uint32_t group_size, bool any,
			    int64_t timeout_ns);

/* attention.c: the scheduler in two steps, between which the rows can be read */

int berth_await_flags(struct berth_sched *sched, uint32_t *micro_batch, int64_t timeout_ns);
int berth_clear_flags(struct berth_sched *sched, uint32_t micro_batch);

/* exchange/positions.c: prefetches a few of the cache lines that the exchange expects to write next
 */

void berth_prefetch_step(struct berth_sched *sched);

/* exchange/exchange.c */

void berth_exchange_free(struct berth_sched *sched);

/* selfcheck.c */

#define SELFCHECK_BYTES (16 * KIB)

/*
 * Loads and checks the exchange's kernels, or sets @copier->kernel_failure. It uses SELFCHECK_BYTES
 * of registered host memory, which the GPU reaches at @address.
 */
void berth_sched_check_kernels(struct copier *copier, void *memory, void *address);

/* device.c */

/* Takes @gpu as the context's, or fails if it has another. */
int berth_copier_use(struct copier *copier, struct gpu *gpu);
/* Checks that the window is on that GPU, or allocates one if there is none. */
int berth_sched_find_window(struct berth_sched *sched);
/* Gives registered host memory, on which copies do not block. @bytes must be the same each time. */
int berth_copier_staging(struct copier *copier, size_t bytes, char **staging);
/* The first queues a copy on the private stream, and the second waits for all queued copies. */
int berth_copier_copy(struct copier *copier, void *to, const void *from, size_t bytes);
int berth_copier_finish(struct copier *copier);
void berth_copier_close(struct copier *copier);
/* Fails if a GPU driver is loaded and knows @data as device memory. */
int berth_check_on_host(const void *data, const char *name);
/* Waits for @event, or for the caller's @stream if @event is NULL. A stop ends the wait. */
int berth_sched_await_gpu(struct berth_sched *sched, struct gpu_event *event,
			  struct gpu_stream *stream, int64_t deadline);
int berth_info_move(struct berth_sched *sched, size_t offset, size_t bytes, bool to_device);

/* For a device window, these copy part of sched->info from the window and back to it. */

static inline int info_fetch(struct berth_sched *sched, size_t offset, size_t bytes)
{
	return likely(!sched->on_device) ? 0 : berth_info_move(sched, offset, bytes, false);
}

static inline int info_flush(struct berth_sched *sched, size_t offset, size_t bytes)
{
	return likely(!sched->on_device) ? 0 : berth_info_move(sched, offset, bytes, true);
}

#endif
