/* SPDX-License-Identifier: MIT */
/*
 * The exchange: tokens go from attention ranks to their experts and back.
 *
 *	attention:  dispatch                      combine
 *	FFN:                  batch    return
 *
 * A round is one micro-batch of one session. Each side takes a session's rounds in order, and a
 * session may have as many in flight as the shape has micro-batches. Threads, waits and fork() are
 * as in <berth/sched.h>.
 *
 * After a timeout, repeat the call with the same arguments and the same contents in its buffers. A
 * dispatch or a return may be partly sent, and the repeated call then resumes it. Until then, a
 * call with other rows gives -EBUSY.
 *
 * The caller's rows may be in device memory, wherever the window is. The options and the rules for
 * streams are those of <berth/comm.h>. Ids, weights and tables must be in host memory. If both the
 * rows and the window are in device memory, kernels on the caller's stream quantise and sum the
 * rows, with the same bits as the CPU. The CPU does that work if either is in host memory, for a
 * dispatch with smoothing, and if the context's fallbacks say so. A dispatch or a return then first
 * waits for the stream.
 *
 * The waits for other ranks are on the host, so no call can be captured in a graph. Closing cancels
 * transfers that are still on a stream, and even a combined round may have some, so call
 * berth_comm_synchronize() first.
 *
 * If an FFN rank dies or leaves, its rows go to the next replica of each expert in the placement.
 * That includes the rounds in flight, which their combines send again. If an expert has no replica
 * left, a dispatch fails, and so does the combine of a round that needs it. The error is that
 * rank's, and its message names the experts. berth_sched_peer() shows which ranks are gone.
 *
 * With BERTH_SCHED_NEWCOMERS, a new process can take the place of any rank that is gone. It calls
 * berth_comm_join_running() with that rank's number, and then sets up its context and its exchange
 * as the others did. It must use that communicator for nothing else, and close it if it gives up.
 * The others make no call for this, and may be idle, since a thread of each context admits
 * newcomers:
 *
 * - Ranks keep their numbers, in placements too. Rounds in flight are sent again.
 * - After a call has failed because an expert has no replica left, or with -ENOTCONN, the next call
 *   that would fail so waits for a newcomer instead.
 * - A new session starts at the round that its group has reached.
 * - The job must have been joined by name or by address. The communicator's ranks must have their
 *   original numbers. Only one context of a job may have the flag. Do not grow the job yourself.
 * - Each dispatch copies its tokens, even from reserved space.
 * - The context moves to a new communicator, which berth_sched_get_info() gives. Synchronize that
 *   one. Stopping or closing the first then no longer affects the context.
 *
 * Without a communicator only batch and combine are available. They work on rows and flags that
 * others have written in the window.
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
/* A token is sent once for each slot instead of once for each rank. Smoothing needs this. */
#define BERTH_EXCHANGE_EVERY_SLOT (1U << 1)
/* FFN: a batch is the next micro-batch that any session has ready, from only those sessions. */
#define BERTH_EXCHANGE_ASYNC (1U << 2)
/*
 * FFN ranks apply the weights and sum, so that one row returns for each token and FFN rank instead
 * of one for each slot. The weights are then given to the dispatch, and not to the combine, which
 * defines the arithmetic. It needs a communicator. A window that the caller supplies to an FFN rank
 * must have the layout's window_bytes plus its info_bytes.
 */
#define BERTH_EXCHANGE_FFN_SUM (1U << 3)
/*
 * Tokens reach the experts as FP8 values (e4m3, which is torch's float8_e4m3fn), followed by an f32
 * scale for each block of 128 values. The last block may be shorter. to_ffn_bytes is at least
 * @hidden plus 4 for each block. It cannot be combined with BERTH_EXCHANGE_INT8.
 */
#define BERTH_EXCHANGE_FP8 (1U << 4)

/* As a token's expert, marks a slot as padding. */
#define BERTH_NO_EXPERT (-1)

/* All ranks give the same @hidden, @type, @shared_experts, and flags other than ASYNC. */
struct berth_exchange_opts {
	uint32_t size;
	uint32_t flags;
	/* Runs large copies and sums. NULL is the default pool. It must outlive the context. */
	struct berth_pool *pool;
	uint32_t hidden; /* values in a row; required */
	uint32_t type; /* of tokens and results: BERTH_F32, _F16 or _BF16; required */
	uint32_t shared_experts; /* how many of the shape's last slots and experts are shared */
	/* The rest are for FFN ranks. */
	uint32_t local_experts; /* in a layer; by default, as many as the default placement needs */
	uint32_t layers; /* if set, rows are grouped by layer x @local_experts + expert */
	uint32_t group_size; /* as for berth_sched_ffn(); by default all sessions go in lockstep */
};

/*
 * Sets up the exchange on an initialised context, whose scheduler only the exchange runs from then
 * on. With a communicator it is a collective.
 */
BERTH_API int berth_exchange_init(struct berth_sched *sched, const struct berth_exchange_opts *opts,
				  int64_t timeout_ns);

/*
 * Optional. Gives host memory in which to write the next dispatch's @count tokens, so that FFN
 * ranks on this host can read them in place. Do not change them until that round is combined. The
 * call never waits, and gives -EBUSY when a dispatch would. It saves no copy with int8, FP8 or a
 * device window. A supplied window needs room for one extra row per token.
 */
BERTH_API int berth_exchange_reserve(struct berth_sched *sched, uint32_t count, void **tokens);

struct berth_dispatch {
	uint32_t size;
	uint32_t flags;
	const void *tokens; /* @count rows, back to back */
	/*
	 * Top-k routed experts for each token. A slot with BERTH_NO_EXPERT is sent nowhere and left
	 * out of the sum, whatever its weight. A token with no results at all becomes zeros.
	 */
	const int32_t *experts;
	/*
	 * A row of 1 + 2 x @replicas values for each expert: its number of replicas,
	 * and then a rank and a local expert for each. Session S uses replica S modulo
	 * that number, or the next one whose rank is not gone. By default, expert E is
	 * local expert E / N on FFN rank number E modulo N, of the N there are. With
	 * replicas, the session copies tokens that are not in reserved space, so that it
	 * can send them again.
	 */
	const int32_t *placement;
	const float *smoothing; /* int8 and FP8: a row of factors for each expert, or NULL */
	uint32_t count; /* up to the shape's batch, and may be 0 */
	int32_t layer;
	uint32_t replicas;
	uint32_t reserved;
	/* Top-k values for each token with BERTH_EXCHANGE_FFN_SUM, and otherwise NULL. */
	const float *weights;
};

/*
 * Starts a round, or gives -EBUSY if all micro-batches are in flight. It waits for any FFN rank
 * that has not answered the last round in the same micro-batch, and may then wait as
 * berth_window_put() does. If a kernel has yet to sum that round, the call's stream waits for it,
 * or the call itself if it has no stream. A call with invalid arguments sends nothing.
 *
 * To quantise, a row is multiplied by 127 divided by its greatest magnitude and rounded to even,
 * and the scale is the inverse of that factor. A row of zeros has the scale 0, and a row that is
 * not finite becomes zeros with a NaN as its scale. FP8 does the same for each block, with 448 in
 * place of 127.
 */
BERTH_API int berth_exchange_dispatch(struct berth_sched *sched,
				      const struct berth_dispatch *dispatch,
				      const struct berth_op_opts *opts, int64_t timeout_ns);

struct berth_expert_group {
	int64_t expert; /* the local expert; with @layers, layer x local_experts + expert */
	int64_t rows;
};

/*
 * The batch has rounds that sessions have sent again, because another FFN rank is gone or a
 * newcomer has joined. It is an extra batch, which may come at any time and is run and returned
 * like any other. Its rounds are earlier ones, so take each row's layer from @layers, and not from
 * a count of the batches.
 */
#define BERTH_BATCH_IS_RESENT (1U << 0)

/*
 * Rows are sorted by expert, and then by session, token and slot. The arrays are valid until
 * berth_exchange_return().
 */
struct berth_batch {
	uint32_t size;
	uint32_t flags; /* BERTH_BATCH_IS_* */
	uint32_t rows; /* may be 0, and is at most sessions x batch x slots */
	uint32_t groups;
	/*
	 * The experts that have rows, in ascending order. Zeros follow, up to the number of local
	 * experts.
	 */
	const struct berth_expert_group *group_list;
	/*
	 * The rest have an entry for each row. The first two point to host or device memory, like
	 * the window.
	 */
	/* Where the row is; the rows of one token may share an address. */
	const void *const *inputs;
	/*
	 * Where to write the row's result: in the session's window if possible, but never with
	 * BERTH_EXCHANGE_FFN_SUM. NULL without a communicator.
	 */
	void *const *outputs;
	const float *scales; /* int8: one for a row; FP8: one for each of its blocks; or NULL */
	const int32_t *sessions;
	const int32_t *micro_batches;
	const int32_t *layers;
	const int32_t *tokens;
	const int32_t *slots;
};

/*
 * Waits for rounds, and sorts their rows. If @packed is not NULL, they are also copied there, back
 * to back. A row whose expert or layer this rank does not have is left out, and fails that round's
 * combine. Until the return, another batch gives -EBUSY.
 *
 * Once the last round of a session that is gone has been taken, every call fails until
 * berth_sched_drop() drops that session.
 */
BERTH_API int berth_exchange_batch(struct berth_sched *sched, void *packed,
				   struct berth_batch *batch, const struct berth_op_opts *opts,
				   int64_t timeout_ns);

/*
 * Sends the batch's results to their sessions. They are read from @packed, back to back, or from
 * the batch's outputs if that is NULL. Sessions that are gone are skipped. The inputs may be
 * overwritten afterwards, so if a stream reads them, pass that stream in @opts.
 *
 * With BERTH_EXCHANGE_FFN_SUM it sends each token's weighted sum instead.
 */
BERTH_API int berth_exchange_return(struct berth_sched *sched, const void *packed,
				    const struct berth_op_opts *opts, int64_t timeout_ns);

/*
 * Waits for the oldest round, and writes a row for each of its tokens: the routed experts' results
 * times @weights, which has top-k values per token, plus the shared experts' results. The sum is in
 * f32, by fused multiply-adds in slot order, and is rounded to the type once.
 *
 * With BERTH_EXCHANGE_FFN_SUM, @weights must be NULL, and a token is summed in two steps:
 *
 * 1. Each FFN rank that has slots of the token starts from +0 in f32, and adds their results by
 *    fused multiply-adds in slot order. A shared expert's weight is 1. It rounds the sum to the
 *    type, and returns that row.
 * 2. If only one rank returned a row, that row is the output, and has the same bits as without the
 *    flag. Otherwise the rows are added to +0 in f32, in the order of each rank's lowest slot, and
 *    the sum is rounded to the type.
 *
 * All rounding is to nearest, with ties to even. The bits therefore depend on which of a token's
 * slots share a rank, but not on timing, batching, threads or the transport. In f16, one rank's sum
 * can overflow to infinity even though the whole sum would fit. A round that is sent again is
 * summed by the ranks that it has then.
 *
 * -EBADMSG ends the round with no result: an FFN rank left out some of its rows.
 */
BERTH_API int berth_exchange_combine(struct berth_sched *sched, const float *weights, void *output,
				     const struct berth_op_opts *opts, int64_t timeout_ns);

#ifdef __cplusplus
}
#endif

#endif
