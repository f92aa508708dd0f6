/* SPDX-License-Identifier: MIT */
/*
 * The exchange. Round R of a session uses micro-batch R modulo the number of micro-batches. In
 * every round the session signals every FFN rank, even those that get no rows, and each rank
 * answers. The session reuses a micro-batch only when it has combined it and all ranks have
 * answered. So nothing is overwritten while it is being read, and no rank misses a round.
 *
 * Token T of a round has position first + T in both windows, but its ids are at position T in the
 * descriptor. Unless BERTH_EXCHANGE_EVERY_SLOT is set, a token is sent to a rank once, into the row
 * whose number is its position. A token that was written in reserved space is not sent to the ranks
 * that can read it there.
 *
 * With BERTH_EXCHANGE_FFN_SUM, a rank that gets rows also gets a weight list. Its sums go back to
 * back, in token order, into the space that the round's results would otherwise take. Each rank's
 * sums follow those of another, so they can be sent in one piece.
 */
#ifndef BERTH_SCHED_EXCHANGE_H
#define BERTH_SCHED_EXCHANGE_H

#include <berth/exchange.h>

#include "../internal.h"

/* Bytes to put, or a signal to set. */
struct move {
	struct peer *peer;
	const char *from;
	size_t offset, bytes;
	bool from_device;
	uint32_t signal; /* 0 for none */
	uint64_t value;
	size_t sums_needed; /* how many of the reducer's sums must be computed first */
};

/* The arguments that distinguish a repeated call from a new one. */
struct call_key {
	const void *rows;
	uint32_t count;
	int32_t layer;
};

/* Everything that a dispatch or a return sends. It is planned first, so that it can be resumed. */
struct delivery {
	struct move *moves;
	size_t count, done;
	size_t direct_bytes; /* the bytes that the pool could copy */
	bool cut; /* a wait ended early, and the call must be repeated */
	struct call_key call_key;
};

#define NO_PEER UINT32_MAX

/* Where a slot goes. */
struct route {
	uint32_t peer; /* NO_PEER for padding */
	int32_t local;
};

/* One call's options, checked. */
struct operation {
	bool on_device; /* the caller's rows are in device memory */
	bool has_stream;
	struct gpu_stream *stream;
	int64_t timeout_ns; /* for its first wait */
	int64_t deadline; /* for its later waits; 0 if it can wait only once */
};

/* Where a session plans what it sends. */
struct outbox {
	struct delivery *delivery;
	struct route *routes;
	char *descriptors; /* one for each FFN rank */
	char *weight_lists; /* the same, with BERTH_EXCHANGE_FFN_SUM */
};

/* A round that is being sent. */
struct sending {
	struct berth_sched *sched;
	struct berth_dispatch args;
	struct operation operation;
	const struct outbox *outbox;
	size_t micro_batch;
	const char *rows; /* the tokens, in the form in which they are sent */
	size_t stride;
	bool padded; /* some slot has BERTH_NO_EXPERT */
	bool is_resend;
};

/* A round in flight, as it is needed to send it again. */
struct kept_round {
	bool is_kept;
	struct sending sending; /* it points to copies in @memory, and perhaps on the GPU */
	char *memory;
	size_t capacity;
};

struct failover {
	struct kept_round *rounds; /* by micro-batch */
	char *device_tokens;
	bool resent; /* the oldest round's results are to come from a resend */
	/* A resend has its own plan, because a dispatch may be half sent at the same time. */
	struct delivery delivery;
	struct outbox outbox;
};

struct sender {
	uint64_t dispatched, combined;
	uint64_t first_round; /* earlier ones belong to an earlier window, and must be resent */
	union round_info round_infos[MAX_MICRO_BATCHES];

	struct outbox outbox;
	struct route *defaults; /* by expert */
	int32_t *peer_of_rank; /* or -1 */
	char *quantised;
	char *reserved; /* reserved space for tokens, if the window has no room for them */

	uint64_t padded; /* a bit for each micro-batch whose round has padding */
	/*
	 * By micro-batch and slot: which of the round's results to add for it, or -1. With
	 * BERTH_EXCHANGE_FFN_SUM, a rank's lowest slot of a token has its sum. Without that flag,
	 * it is filled in only for a round that has padding.
	 */
	int32_t *result_of_slot;
	uint32_t sum_counts[MAX_MICRO_BATCHES]; /* with BERTH_EXCHANGE_FFN_SUM */
};

/* A row to be computed from others. */
struct row_sum {
	char *output;
	struct weighted_rows input;
	bool is_copy; /* the only row has been summed already, and must keep its bits */
};

/* An FFN rank's state for BERTH_EXCHANGE_FFN_SUM. */
struct reducer {
	struct row_sum *sums;
	size_t sum_count, computed;
	uint32_t *indexes; /* the batch's rows, by session, token and slot */
	size_t index_count;
	char *outgoing; /* the sums that cannot be written straight into their sessions' windows */
};

struct sorter {
	size_t keys; /* the number of local experts in all layers */
	uint32_t *counts; /* by key; zero between batches */
	uint64_t *used; /* a bit for each key that has a count */
	int32_t *row_of_slot; /* by entry and slot: first its key, later its row; or -1 */
	bool open; /* the batch has yet to be returned */
	char *spare; /* for results that are summed here, or cannot be written directly */
	struct berth_batch batch;

	struct berth_expert_group *groups;
	const void **inputs;
	void **outputs;
	float *scales;
	int32_t *sessions, *micro_batches, *layers, *tokens, *slots;
};

/* The exchange's work on the GPU. See gpu.c. */
struct gpu_rows {
	bool has_kernels; /* the window is on the GPU, and device rows are computed there */
	/* An FFN rank's sums, or a session's quantised tokens; without a communicator, its output.
	 */
	char *buffer;
	struct gpu_event *last_use[MAX_MICRO_BATCHES];
	uint64_t in_use; /* a bit for each micro-batch whose event may not have completed */
};

/* The state of the thread that admits newcomers. See admit.c. */
struct admission {
	pthread_t thread;
	bool has_thread;
	uint32_t stopping;
	bool has_ended; /* no newcomer will be admitted any more */

	/* These are the thread's own, once it has started. */
	struct berth_comm *control; /* the communicator that it grows */
	uint64_t grows; /* how many have ended on that */
	bool spans_hosts;
	int logged_error;
	struct rank_params own;
	bool has_gathered; /* a confirmation has reached its shrink */
	bool has_lost_rank; /* before that */

	/* Guards the next two, and changes to the context's admission state. */
	pthread_mutex_t lock;
	uint64_t claimed_rounds; /* of a session: those that it has sent, or begun to send */
	struct generation confirmed;

	bool has_reported; /* the last call failed for lack of ranks */
};

struct exchange {
	struct berth_exchange_opts opts;
	const struct kernels *kernels;
	quantise_fn quantise; /* NULL if tokens are sent as they are */
	uint32_t top_k;
	uint32_t positions; /* how many positions of a micro-batch short rounds rotate through */
	bool every_slot, ffn_sum;
	bool needs_puts; /* some peer's window cannot be written directly */
	size_t row_bytes; /* of a token or a result */
	size_t value_bytes; /* of the values in a row sent to FFN; its scales follow them */
	size_t scale_bytes; /* of a row's scales */
	struct delivery delivery;
	struct sender sender;
	struct sorter sorter;
	struct reducer reducer;
	struct failover failover;
	struct gpu_rows gpu;
	struct admission admission;
	char *memory; /* holds all the arrays */
};

/* Returns NULL unless @rank is an FFN rank. Only a session may call it. */
static inline struct peer *ffn_peer_of(const struct berth_sched *sched, int32_t rank)
{
	const int32_t *peer_of_rank = sched->exchange->sender.peer_of_rank;

	if ((uint32_t)rank >= sched->modes->count || peer_of_rank[rank] < 0)
		return NULL;
	return &sched->peers[peer_of_rank[rank]];
}

/* Where a round's tokens lie in a session's window, if they are in place. */
static inline size_t tokens_at(const struct berth_sched *sched, size_t micro_batch, size_t first)
{
	return token_space_at(&sched->layout, micro_batch) + first * sched->exchange->row_bytes;
}

/* Where a round's results, or its sums, start in a session's window. */
static inline size_t results_at(const struct berth_sched *sched, size_t micro_batch, size_t first)
{
	return attention_row_at(&sched->layout, micro_batch, first * sched->layout.shape.slots);
}

/* Whether the tokens were written in the session's reserved space, at the round's position. */
static inline bool is_in_place(const struct sending *sending)
{
	const struct berth_sched *sched = sending->sched;
	size_t first = sched->exchange->sender.round_infos[sending->micro_batch].first;

	return !sched->on_device &&
	       sending->rows == sched->data + tokens_at(sched, sending->micro_batch, first);
}

/* Returns how many different rows a token has: one, or with smoothing one for each slot. */
static inline size_t rows_per_token(const struct sending *sending)
{
	return sending->args.smoothing ? sending->sched->layout.shape.slots : 1;
}

/*
 * Whether all batches have their outputs in one place. That is safe only if the return has read
 * them by the time that it ends, which is so when the host sums them.
 */
static inline bool has_shared_outputs(const struct exchange *exchange)
{
	return exchange->ffn_sum && !exchange->gpu.has_kernels;
}

/* An entry is one round of an FFN rank's batch. */

static inline struct peer *session_of(const struct berth_sched *sched, size_t entry)
{
	return &sched->peers[sched->results.entries[entry]];
}

static inline size_t slots_in(const struct berth_sched *sched, size_t entry)
{
	return (size_t)session_of(sched, entry)->round_info.tokens * sched->layout.shape.slots;
}

/* exchange.c */

/* Checks that all ranks of @generation have set up their exchanges, and as this rank has. */
int berth_exchange_check_params(const struct generation *generation);

/* admit.c */

/* Confirms the first generation, and starts the thread. After a timeout, the next call resumes. */
int berth_admission_start(struct berth_sched *sched, int64_t deadline);
/* Ends the thread, if there is one. */
void berth_admission_stop(struct berth_sched *sched);
/* Before a session sends a round. Gives -ERESTART if the round belongs in the next window. */
int berth_admission_claim_round(struct berth_sched *sched);

/* switch.c */

/* Has the peers and the rounds start in the current generation's window. */
void berth_switch_restart_rounds(struct berth_sched *sched);

typedef int (*attempt_fn)(void *arg, const struct operation *operation);

/* Calls @attempt, and again after each switch that cuts it short. */
int berth_switch_and_attempt(struct berth_sched *sched, const struct operation *operation,
			     attempt_fn attempt, void *arg);

static inline int run_operation(struct berth_sched *sched, const struct operation *operation,
				attempt_fn attempt, void *arg)
{
	return likely(!sched->admits_newcomers)
		       ? attempt(arg, operation)
		       : berth_switch_and_attempt(sched, operation, attempt, arg);
}

/* operation.c */

/*
 * Like berth_sched_enter_as(), and also checks the options. @rows are the caller's, and may be
 * NULL.
 */
int berth_exchange_enter(struct berth_sched *sched, enum berth_sched_mode mode, const char *call,
			 const void *rows, const struct berth_op_opts *opts,
			 struct operation *operation);
/* Calls @fn on [0, @count), on the pool if @bytes of work are worth waking it for. */
void berth_exchange_parallel_for(const struct exchange *exchange, size_t count, size_t bytes,
				 berth_range_fn fn, void *arg);
bool berth_exchange_uses_pool(const struct exchange *exchange, size_t bytes);

/* An attention rank's staging: a micro-batch's tokens, its output, and its results. */
struct staging {
	char *tokens, *output, *results;
};

int berth_exchange_staging(struct berth_sched *sched, struct staging *staging);

/* An FFN rank's staging: a batch's scales and, if it sums, its weight lists and its results. */
struct ffn_staging {
	char *scales, *weight_lists, *results;
};

int berth_exchange_ffn_staging(struct berth_sched *sched, struct ffn_staging *staging);

/* sum.c */

/* Room for a sum's indexes and weights, if they are not stored anywhere in that form. */
struct sum_terms {
	uint32_t indexes[MAX_WEIGHTED_ROWS];
	float weights[MAX_WEIGHTED_ROWS];
};

/* Returns sum number @index, which may point into @terms. */
typedef struct row_sum (*describe_sum_fn)(const void *arg, size_t index, struct sum_terms *terms);

/* Computes @count sums that read @rows rows in all, on the pool if that is worth it. */
void berth_exchange_sum(const struct exchange *exchange, size_t count, size_t rows,
			describe_sum_fn describe, const void *arg);

/* gpu.c */

/* Decides whether the kernels are used. If they should be but cannot, that is a fallback. */
int berth_gpu_rows_open(struct berth_sched *sched);
void berth_gpu_rows_close(struct berth_sched *sched);
/* Notes that the work queued on @stream so far uses a session's micro-batch. */
int berth_gpu_rows_record(struct berth_sched *sched, size_t micro_batch, struct gpu_stream *stream);
/* Waits on the host for that work. @micro_batches has a bit for each. */
int berth_gpu_rows_await(struct berth_sched *sched, uint64_t micro_batches, int64_t deadline);
/* Makes the operation's stream wait for a micro-batch that is in use, or else waits on the host. */
int berth_gpu_rows_follow(struct berth_sched *sched, size_t micro_batch,
			  const struct operation *operation);
/* Checks that the caller's buffer has @count rows, since a kernel's fault ends all use of the GPU.
 */
int berth_gpu_rows_check(const struct berth_sched *sched, const void *rows, size_t count);
/* Returns where an FFN rank writes its sums for that round. */
char *berth_gpu_rows_outgoing(const struct berth_sched *sched, size_t session, size_t micro_batch);
/* Queues @count sums. Their inputs have one stride, and start in ascending order in one buffer. */
int berth_gpu_rows_sum(const struct berth_sched *sched, size_t count, describe_sum_fn describe,
		       const void *arg, struct gpu_stream *stream);
/* Queues the quantisation of the round's tokens, and makes the result its rows. */
int berth_gpu_rows_quantise(struct sending *sending);

/* Whether rows in that kind of memory are summed and quantised on the GPU. */
static inline bool uses_kernels(const struct exchange *exchange, bool rows_on_device)
{
	return rows_on_device && exchange->gpu.has_kernels;
}

/* reduce.c */

/* Copies the weight lists of a new batch from a device window to the host. */
int berth_reduce_fetch_weights(struct berth_sched *sched);
/* Lists the sums of the open batch, and plans their delivery. It queues those for the GPU. */
int berth_reduce_plan(struct berth_sched *sched, const char *packed, bool from_device,
		      const struct operation *operation);
/*
 * Computes at least the first @count sums. The delivery asks for them move by move, so the network
 * carries one piece while the next is computed.
 */
void berth_reduce_compute(struct exchange *exchange, size_t count);

/* combine.c */

enum awaited {
	AWAIT_ALL, /* every FFN rank's answer to the round */
	AWAIT_ROWS, /* the answers of the ranks that have rows of it */
	AWAIT_RESEND, /* their answers to its resend */
};

/*
 * Waits for answers to @round, but not for those of lost ranks. *@missing says whether a lost rank
 * has left an awaited answer missing. @missing may be NULL.
 */
int berth_await_answers(struct berth_sched *sched, uint64_t round, enum awaited awaited,
			bool *missing, int64_t timeout_ns);

/* dispatch.c */

/* Checks the experts and the placement, and gives each slot a rank that is not lost. */
int berth_dispatch_route(struct sending *sending);
/* Plans the delivery of a round that has been routed. */
void berth_dispatch_plan(const struct sending *sending);

/* failover.c */

/* Fails if any expert of the placement in @args has no replica left, and names those experts. */
__cold int berth_failover_check(struct berth_sched *sched, const struct berth_dispatch *args);
/* Copies what a resend of the round would need. */
int berth_failover_keep(const struct sending *sending);
/* Gets the oldest round's results from replicas. After a timeout, the next call resumes. */
__cold int berth_failover_finish_round(struct berth_sched *sched, int64_t deadline);
void berth_failover_free(struct berth_sched *sched);

/* positions.c. @previous describes the round before @round. */

void berth_positions_count(struct berth_sched *sched);
/* Returns the position of the first token, in a round that has @tokens tokens. */
uint32_t berth_first_position(const struct berth_sched *sched, uint64_t round,
			      union round_info previous, uint32_t tokens);
/* Predicts which cache lines this rank will write for @peer in @round, for waits to prefetch. */
void berth_prefetch_plan(struct berth_sched *sched, struct peer *peer, uint64_t round,
			 union round_info previous);

/* deliver.c */

/* These two add to the delivery. A peer's signal must be added after its rows. */
void berth_deliver_rows(struct delivery *delivery, struct peer *peer, size_t offset,
			const char *from, size_t bytes, bool from_device);
void berth_deliver_signal(struct delivery *delivery, struct peer *peer, uint32_t signal,
			  union round_info round_info);
/* Adds an FFN rank's signal for the round that it took from @peer. */
void berth_deliver_answer(struct berth_sched *sched, struct peer *peer);
/* Sends what is left. If a wait ends early, the rest is kept for a call with the same @call_key. */
int berth_deliver(struct berth_sched *sched, struct delivery *delivery, struct call_key call_key,
		  const struct operation *operation);

#endif
