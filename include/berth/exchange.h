/* SPDX-License-Identifier: MIT */
/*
 * The exchange: tokens go from attention ranks to their experts and back.
 *
 *	attention:  dispatch                      combine
 *	FFN:                  batch    return
 *
 * A round is one micro-batch of one session. Each side takes a session's rounds
 * in order, and a session may have as many in flight as the shape has
 * micro-batches. Threads, waits and fork() are as in <berth/sched.h>.
 *
 * After a timeout, repeat the call with the same arguments and the same contents
 * in its buffers. A dispatch or a return may be half sent, and then goes on; one with
 * other rows gives -EBUSY meanwhile.
 *
 * The caller's rows may be in device memory, with the options and the rules for
 * streams of <berth/comm.h>, whatever the window is in. Ids, weights and tables are
 * the host's. So is the waiting and the arithmetic: quantising waits for the stream,
 * and no call can be captured in a graph. Closing cancels what is still on a stream, as
 * even a combined round may be, so call berth_comm_synchronize() first.
 *
 * Without a communicator there is only batching and combining, of rows and flags
 * that others have written in the window.
 */
#ifndef BERTH_EXCHANGE_H
#define BERTH_EXCHANGE_H

#include <berth/collective.h>
#include <berth/pool.h>
#include <berth/sched.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Tokens reach the experts as int8 values with a scale: to_ffn_bytes is at least @hidden + 4. */
#define BERTH_EXCHANGE_INT8 (1U << 0)
/* A token is sent once for each slot, as smoothing needs, and not once for each rank. */
#define BERTH_EXCHANGE_EVERY_SLOT (1U << 1)
/* FFN: a batch is the next micro-batch that any session has ready, from just those that have. */
#define BERTH_EXCHANGE_ASYNC (1U << 2)

/* All ranks give the same first two flags, @hidden, @type and @shared_experts. */
struct berth_exchange_opts {
	uint32_t size;
	uint32_t flags;
	/* For large copies and sums, and NULL is the default pool. It must outlive the context. */
	struct berth_pool *pool;
	uint32_t hidden; /* values in a row; required */
	uint32_t type; /* of tokens and results: BERTH_F16 or BERTH_BF16; required */
	uint32_t shared_experts; /* the last of the shape's slots, and of its experts */
	/* The rest are for FFN ranks. */
	uint32_t local_experts; /* in a layer; default: as the default placement has it */
	uint32_t layers; /* if set, rows are grouped by layer x @local_experts + expert */
	uint32_t group_size; /* as for berth_sched_ffn(); by default all sessions go in lockstep */
};

/*
 * Gives an initialised context over to the exchange, which then runs its scheduler.
 * With a communicator it is a collective.
 */
BERTH_API int berth_exchange_init(struct berth_sched *sched, const struct berth_exchange_opts *opts,
				  int64_t timeout_ns);

/*
 * Optional: where to write the next dispatch's @count tokens, so that FFN ranks on this
 * host read them where they lie. Leave them alone until that round is combined. It never
 * waits, and gives -EBUSY as a dispatch does. It is host memory, and saves no copy with
 * int8, a device window, or a supplied one with no room for a row more than each token's.
 */
BERTH_API int berth_exchange_reserve(struct berth_sched *sched, uint32_t count, void **tokens);

struct berth_dispatch {
	uint32_t size;
	uint32_t flags;
	const void *tokens; /* @count rows, back to back */
	const int32_t *experts; /* top-k routed experts for each token */
	/*
	 * A row of 1 + 2 x @replicas values for each expert: its number of replicas,
	 * and then a rank and a local expert for each. Session S uses replica S modulo
	 * that number. By default, expert E is local expert E / N on FFN rank number
	 * E modulo N, of the N there are.
	 */
	const int32_t *placement;
	const float *smoothing; /* int8: a row of factors for each expert; may be NULL */
	uint32_t count; /* up to the shape's batch, and may be 0 */
	int32_t layer;
	uint32_t replicas;
	uint32_t reserved;
};

/*
 * Starts a round, or gives -EBUSY if all micro-batches are in flight. It waits for an FFN
 * rank that is a whole ring of them behind, and then as berth_window_put() does. A
 * refusal sends nothing.
 *
 * To quantise, a row is multiplied by 127 over its greatest magnitude and rounded to
 * even, and the scale is the inverse of that factor. A row of zeros has the scale 0,
 * and one that is not finite has zeros and a NaN.
 */
BERTH_API int berth_exchange_dispatch(struct berth_sched *sched,
				      const struct berth_dispatch *dispatch,
				      const struct berth_op_opts *opts, int64_t timeout_ns);

struct berth_expert_group {
	int64_t expert; /* the local one, and see @layers */
	int64_t rows;
};

/* Rows are sorted by expert, and then by session, token and slot. It lasts until the return. */
struct berth_batch {
	uint32_t size;
	uint32_t flags;
	uint32_t rows; /* may be 0, and is at most sessions x batch x slots */
	uint32_t groups;
	/* The experts that have rows, ascending; then zeros, up to the number of local experts. */
	const struct berth_expert_group *group_list;
	/* The rest have an entry for each row. These two point to memory of the window's kind. */
	const void *const *inputs; /* where it lies; a token's rows may share that */
	/* Where to write its result: the session's window if possible, or with no peers NULL. */
	void *const *outputs;
	const float *scales; /* NULL unless int8 */
	const int32_t *sessions;
	const int32_t *micro_batches;
	const int32_t *layers;
	const int32_t *tokens;
	const int32_t *slots;
};

/*
 * Waits for rounds, and sorts their rows. If @packed is not NULL, they are also copied
 * there, back to back. A row whose expert or layer this rank does not have is left out,
 * and fails that round's combine. Until the return, another batch gives -EBUSY.
 *
 * A session that is gone fails every call, once its last round has been taken, until
 * berth_sched_drop().
 */
BERTH_API int berth_exchange_batch(struct berth_sched *sched, void *packed,
				   struct berth_batch *batch, const struct berth_op_opts *opts,
				   int64_t timeout_ns);

/*
 * Sends the batch's results home: those in @packed, back to back, or if that is NULL,
 * those written to the batch's outputs. It passes over sessions that are gone. The
 * inputs may then be overwritten, so give it the stream that reads them, if any does.
 */
BERTH_API int berth_exchange_return(struct berth_sched *sched, const void *packed,
				    const struct berth_op_opts *opts, int64_t timeout_ns);

/*
 * Waits for the oldest round, and writes a row for each of its tokens: the routed
 * experts' results times @weights, top-k a token, plus the shared ones'. The sum is in
 * f32, by fused multiply-adds in slot order, and is rounded to the type once.
 *
 * -EBADMSG ends the round with no result: an FFN rank left out some of its rows.
 */
BERTH_API int berth_exchange_combine(struct berth_sched *sched, const float *weights, void *output,
				     const struct berth_op_opts *opts, int64_t timeout_ns);

#ifdef __cplusplus
}
#endif

#endif
