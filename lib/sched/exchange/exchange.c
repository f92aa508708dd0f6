// SPDX-License-Identifier: MIT
/* Setting up the exchange. */
#include <sys/mman.h>

#include "exchange.h"

#define AGREED_FLAGS                                                            \
	(BERTH_EXCHANGE_INT8 | BERTH_EXCHANGE_FP8 | BERTH_EXCHANGE_EVERY_SLOT | \
	 BERTH_EXCHANGE_FFN_SUM)
#define MAX_KEYS ((size_t)1 << 20)

static int choose_format(struct exchange *exchange)
{
	const struct berth_exchange_opts *opts = &exchange->opts;
	bool int8 = opts->flags & BERTH_EXCHANGE_INT8, fp8 = opts->flags & BERTH_EXCHANGE_FP8;
	int ret;

	if (opts->type != BERTH_F32 && opts->type != BERTH_F16 && opts->type != BERTH_BF16)
		return fail(-EINVAL, "type is %u, and must be BERTH_F32, BERTH_F16 or BERTH_BF16",
			    opts->type);
	if (int8 && fp8)
		return fail(-EINVAL, "tokens are sent either as int8 or as FP8, not both");
	ret = berth_kernels_choose(&exchange->kernels);
	if (ret)
		return ret;
	exchange->row_bytes = exchange->value_bytes = opts->hidden * type_size(opts->type);
	if (int8 || fp8) {
		const struct row_kernels *rows = exchange->kernels->rows;

		exchange->quantise = fp8 ? rows->to_fp8 : rows->to_int8;
		exchange->value_bytes = opts->hidden;
		exchange->scale_bytes =
			(fp8 ? div_round_up(opts->hidden, FP8_BLOCK) : 1) * sizeof(float);
	}
	return 0;
}

static int check_rows(const struct berth_sched *sched, const struct exchange *exchange)
{
	const struct berth_sched_shape *shape = &sched->layout.shape;
	const struct berth_exchange_opts *opts = &exchange->opts;
	size_t to_ffn = exchange->value_bytes + exchange->scale_bytes;

	if (!opts->hidden)
		return fail(-EINVAL, "hidden is 0");
	if (to_ffn > shape->to_ffn_bytes)
		return fail(-EINVAL, "hidden is %u, so to_ffn_bytes must be at least %zu, not %u",
			    opts->hidden, align_up(to_ffn, ROW_ALIGN), shape->to_ffn_bytes);
	if (exchange->row_bytes > shape->to_attention_bytes)
		return fail(-EINVAL,
			    "hidden is %u, so to_attention_bytes must be at least %zu, not %u",
			    opts->hidden, align_up(exchange->row_bytes, ROW_ALIGN),
			    shape->to_attention_bytes);
	if (opts->shared_experts > shape->slots)
		return fail(-EINVAL, "shared_experts is %u, which is more than the %u slots",
			    opts->shared_experts, shape->slots);
	return 0;
}

static int check_room_for_weights(const struct berth_sched *sched, int rank)
{
	size_t needed = weight_lists_end(&sched->layout), bytes = 0;
	int ret = berth_window_part(sched->window, rank, NULL, &bytes);

	if (!ret && bytes < needed)
		return fail(-EINVAL,
			    "rank %d's window has %zu bytes, but BERTH_EXCHANGE_FFN_SUM needs %zu",
			    rank, bytes, needed);
	return ret;
}

static int check_ffn_opts(const struct berth_sched *sched, struct exchange *exchange)
{
	struct berth_exchange_opts *opts = &exchange->opts;

	if (!opts->local_experts)
		opts->local_experts =
			div_round_up(sched->layout.shape.experts, count_ffn_ranks(sched));
	exchange->sorter.keys = opts->local_experts * max_size(opts->layers, 1);
	if (opts->local_experts >= FIRST_MASKED_ID || exchange->sorter.keys > MAX_KEYS)
		return fail(-EINVAL,
			    "local_experts is %u and layers is %u, which make too many experts",
			    opts->local_experts, opts->layers);
	if (opts->group_size && (opts->flags & BERTH_EXCHANGE_ASYNC))
		return fail(-EINVAL, "group_size is given, but BERTH_EXCHANGE_ASYNC has no groups");
	return berth_group_size_check(sched, &opts->group_size)
		       ?: exchange->ffn_sum ? check_room_for_weights(sched, sched->rank)
					    : 0;
}

static int read_opts(const struct berth_sched *sched, struct exchange *exchange,
		     const struct berth_exchange_opts *user)
{
	struct berth_exchange_opts *opts = &exchange->opts;
	int ret = opts_read(berth_exchange_opts, group_size, opts, user,
			    AGREED_FLAGS | BERTH_EXCHANGE_ASYNC);

	if (ret)
		return ret;
	exchange->top_k = sched->layout.shape.slots - opts->shared_experts;
	exchange->every_slot = (opts->flags & BERTH_EXCHANGE_EVERY_SLOT) || !sched->comm;
	exchange->ffn_sum = opts->flags & BERTH_EXCHANGE_FFN_SUM;
	if (exchange->ffn_sum && !sched->comm)
		return fail(-EINVAL, "BERTH_EXCHANGE_FFN_SUM needs a communicator");
	ret = choose_format(exchange) ?: check_rows(sched, exchange);
	if (!ret && sched->mode == BERTH_SCHED_FFN)
		ret = check_ffn_opts(sched, exchange);
	return ret;
}

/* Divides one allocation into arrays. While @memory is NULL, it only adds up their sizes. */
struct carving {
	char *memory;
	size_t bytes;
};

static void *carve(struct carving *carving, size_t bytes)
{
	void *start = carving->memory ? carving->memory + carving->bytes : NULL;

	carving->bytes += align_up(bytes, CACHE_LINE);
	return start;
}

#define CARVE(carving, array, count) ((array) = carve(carving, (count) * sizeof(*(array))))

/* The bytes for results that cannot be written straight into their sessions' windows. */
static size_t spare_bytes(const struct berth_sched *sched)
{
	const struct berth_sched_layout *side = &sched->layout.sides[BERTH_SCHED_ATTENTION];

	if (has_shared_outputs(sched->exchange))
		return min_size(sched->peer_count * sched->layout.slots *
					sched->layout.shape.to_attention_bytes,
				MAX_BYTES);
	if (!sched->exchange->needs_puts)
		return 0;
	return min_size(sched->peer_count * (side->window_bytes - side->data_offset), MAX_BYTES);
}

static void carve_reducer(const struct berth_sched *sched, struct exchange *exchange,
			  struct carving *carving)
{
	size_t tokens = (size_t)sched->peer_count * sched->layout.shape.batch;
	struct reducer *reducer = &exchange->reducer;

	CARVE(carving, reducer->sums, tokens);
	CARVE(carving, reducer->indexes, sched->peer_count * sched->layout.slots);
	CARVE(carving, reducer->outgoing, exchange->needs_puts ? tokens * exchange->row_bytes : 0);
}

static void carve_sorter(const struct berth_sched *sched, struct exchange *exchange,
			 struct carving *carving)
{
	size_t rows = sched->peer_count * sched->layout.slots;
	struct sorter *sorter = &exchange->sorter;

	CARVE(carving, sorter->counts, sorter->keys);
	CARVE(carving, sorter->used, div_round_up(sorter->keys, 64));
	CARVE(carving, sorter->groups, sorter->keys);
	CARVE(carving, sorter->row_of_slot, rows);
	CARVE(carving, sorter->inputs, rows);
	CARVE(carving, sorter->outputs, rows);
	CARVE(carving, sorter->scales, rows * exchange->scale_bytes / sizeof(float));
	CARVE(carving, sorter->sessions, rows);
	CARVE(carving, sorter->micro_batches, rows);
	CARVE(carving, sorter->layers, rows);
	CARVE(carving, sorter->tokens, rows);
	CARVE(carving, sorter->slots, rows);
	CARVE(carving, exchange->delivery.moves, rows + sched->peer_count);
	if (!sched->on_device)
		CARVE(carving, sorter->spare, spare_bytes(sched));
	if (exchange->ffn_sum)
		carve_reducer(sched, exchange, carving);
}

static void carve_outbox(const struct berth_sched *sched, struct outbox *outbox,
			 struct delivery *delivery, struct carving *carving)
{
	const struct layout *layout = &sched->layout;

	outbox->delivery = delivery;
	CARVE(carving, outbox->routes, layout->slots);
	CARVE(carving, outbox->descriptors, sched->peer_count * layout->descriptor_bytes);
	CARVE(carving, delivery->moves, layout->slots + 3 * (size_t)sched->peer_count);
	if (sched->exchange->ffn_sum)
		CARVE(carving, outbox->weight_lists, sched->peer_count * layout->descriptor_bytes);
}

static void carve_sender(const struct berth_sched *sched, struct exchange *exchange,
			 struct carving *carving)
{
	const struct layout *layout = &sched->layout;
	size_t rows = exchange->every_slot ? layout->slots : layout->shape.batch;
	struct failover *failover = &exchange->failover;
	struct sender *sender = &exchange->sender;

	carve_outbox(sched, &sender->outbox, &exchange->delivery, carving);
	CARVE(carving, sender->defaults, layout->shape.experts);
	CARVE(carving, sender->peer_of_rank, sched->modes->count);
	CARVE(carving, sender->quantised,
	      exchange->quantise ? rows * layout->shape.to_ffn_bytes : 0);
	CARVE(carving, sender->result_of_slot, layout->shape.micro_batches * layout->slots);
	CARVE(carving, failover->rounds, layout->shape.micro_batches);
	if (can_resend(sched))
		carve_outbox(sched, &failover->outbox, &failover->delivery, carving);
}

/* Results that are summed here get huge pages if possible, as they would in a session's window. */
static void advise_huge_pages(char *memory, size_t bytes)
{
	size_t page = berth_page_bytes(), skipped = -(uintptr_t)memory % page;

	if (bytes > skipped)
		madvise(memory + skipped, (bytes - skipped) / page * page, MADV_HUGEPAGE);
}

static int allocate(struct berth_sched *sched, struct exchange *exchange)
{
	typeof(carve_sorter) *carve_all =
		sched->mode == BERTH_SCHED_FFN ? carve_sorter : carve_sender;
	struct carving carving = { 0 };

	if (sched->mode == BERTH_SCHED_ATTENTION && !sched->comm)
		return 0;
	carve_all(sched, exchange, &carving);
	/* calloc() zeroes the memory without touching the pages that are never used. */
	exchange->memory = calloc(1, carving.bytes + CACHE_LINE);
	if (!exchange->memory)
		return fail(-ENOMEM, "cannot allocate %zu bytes for the exchange", carving.bytes);
	if (exchange->ffn_sum && sched->mode == BERTH_SCHED_FFN)
		advise_huge_pages(exchange->memory, carving.bytes);
	carving =
		(struct carving){ exchange->memory + -(uintptr_t)exchange->memory % CACHE_LINE, 0 };
	carve_all(sched, exchange, &carving);
	if (sched->mode == BERTH_SCHED_FFN && sched->on_device && sched->comm)
		return berth_gpu_alloc(sched->copier.gpu->ordinal, spare_bytes(sched),
				       (void **)&exchange->sorter.spare);
	return 0;
}

static const char *find_difference(const struct rank_params *a, const struct rank_params *b)
{
	if ((a->flags ^ b->flags) == BERTH_EXCHANGE_FFN_SUM)
		return "the flag BERTH_EXCHANGE_FFN_SUM";
	return a->flags != b->flags			? "flags"
	       : a->hidden != b->hidden			? "hidden"
	       : a->type != b->type			? "type"
	       : a->shared_experts != b->shared_experts ? "shared_experts"
							: NULL;
}

int berth_exchange_check_params(const struct generation *generation)
{
	for (int rank = 0; rank < generation->ranks; rank++) {
		const struct rank_params *params = &generation->params[rank];
		const char *differs =
			find_difference(params, &generation->params[generation->ranks]);

		if (params->refused)
			return fail(-EINVAL, "rank %u could not set up its exchange", params->rank);
		if (differs)
			return fail(-EINVAL, "rank %u's exchange differs from ours in %s",
				    params->rank, differs);
	}
	return 0;
}

/* A rank whose options were refused still takes part, so that the others learn of it. */
static int agree(struct berth_sched *sched, const struct berth_exchange_opts *opts, int refusal,
		 int64_t timeout_ns)
{
	struct rank_params *own = &sched->rank_params[sched->ranks];
	struct generation generation = current_generation(sched);
	int ret;

	own->refused = refusal != 0;
	own->flags = opts->flags & AGREED_FLAGS;
	own->hidden = opts->hidden;
	own->type = opts->type;
	own->shared_experts = opts->shared_experts;
	own->local_experts = opts->local_experts;
	if (sched->mode == BERTH_SCHED_FFN)
		own->group_size = opts->flags & BERTH_EXCHANGE_ASYNC ? 1 : opts->group_size;
	ret = berth_params_gather(sched, &generation, timeout_ns);
	if (ret == -ECANCELED && is_stopped(sched))
		return berth_sched_explain_stop(sched);
	return ret ?: refusal ?: berth_exchange_check_params(&generation);
}

static void learn_ffn_ranks(struct berth_sched *sched, struct sender *sender)
{
	/* The ranks' parameters now have their numbers of local experts. */
	berth_peers_connect(sched);
	for (uint32_t rank = 0; rank < sched->modes->count; rank++)
		sender->peer_of_rank[rank] = -1;
	for (struct peer *peer = sched->peers; peer < peers_end(sched); peer++)
		sender->peer_of_rank[peer->rank] = peer - sched->peers;
	for (uint32_t expert = 0; expert < sched->layout.shape.experts; expert++)
		sender->defaults[expert] = (struct route){ expert % count_ffn_ranks(sched),
							   expert / count_ffn_ranks(sched) };
}

void berth_exchange_free(struct berth_sched *sched)
{
	struct exchange *exchange = sched->exchange;

	if (!exchange)
		return;
	berth_admission_stop(sched);
	if (sched->on_device && is_creator(sched))
		berth_gpu_free(sched->copier.gpu->ordinal, exchange->sorter.spare);
	berth_failover_free(sched);
	berth_gpu_rows_close(sched);
	free(exchange->sender.reserved);
	free(exchange->memory);
	free(exchange);
	sched->exchange = NULL;
}

static int set_up(struct berth_sched *sched, const struct berth_exchange_opts *opts,
		  int64_t timeout_ns)
{
	struct exchange *exchange = calloc(1, sizeof(*exchange));
	int ret = exchange ? read_opts(sched, exchange, opts) : fail_no_memory();

	sched->exchange = exchange;
	if (exchange)
		pthread_mutex_init(&exchange->admission.lock, NULL);
	for (struct peer *peer = sched->peers; !ret && sched->comm && peer < peers_end(sched);
	     peer++) {
		/* A newcomer may be on another host. */
		exchange->needs_puts |= !peer->direct || sched->admits_newcomers;
		if (peer->rounds)
			ret = fail(-EBUSY, "the context's scheduler has been used already");
	}
	if (!ret)
		ret = berth_gpu_rows_open(sched) ?: allocate(sched, exchange);
	if (sched->comm)
		ret = agree(sched, exchange ? &exchange->opts : &(struct berth_exchange_opts){ 0 },
			    ret, timeout_ns);
	/* Each FFN rank has checked its own window, but direct writes must not rely on that. */
	if (exchange && exchange->ffn_sum && sched->mode == BERTH_SCHED_ATTENTION)
		for (struct peer *peer = sched->peers; !ret && peer < peers_end(sched); peer++)
			ret = peer->is_absent ? 0 : check_room_for_weights(sched, peer->comm_rank);
	if (ret || !exchange) {
		berth_exchange_free(sched);
		return ret;
	}
	if (sched->comm && sched->mode == BERTH_SCHED_ATTENTION)
		learn_ffn_ranks(sched, &exchange->sender);
	berth_positions_count(sched);
	return 0;
}

int berth_exchange_init(struct berth_sched *sched, const struct berth_exchange_opts *opts,
			int64_t timeout_ns)
{
	int ret = sched ? berth_sched_enter_as(sched, sched->mode, __func__) : fail_null();
	int64_t deadline = berth_deadline(timeout_ns);

	if (ret)
		return ret;
	if (!sched->exchange)
		ret = set_up(sched, opts, timeout_ns);
	else if (!sched->admits_newcomers || sched->exchange->admission.has_thread)
		ret = fail(-EEXIST, "the context has an exchange already");
	if (!ret && sched->admits_newcomers)
		ret = berth_admission_start(sched, deadline);
	return sched_leave(sched, ret);
}
