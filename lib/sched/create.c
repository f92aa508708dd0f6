// SPDX-License-Identifier: MIT
/* Making a context and its memory. */
#include <stdio.h>
#include <unistd.h>

#include "internal.h"

#define WINDOW_ALIGN CACHE_LINE
#define MAX_NAME(ranks) (BERTH_NAME_MAX - sizeof(NAME_PREFIX ".999") + ((ranks) <= 1000))

/* Takes the window that the caller supplies, if there is one. */
static int read_window(struct berth_sched *sched, const struct berth_sched_opts *opts)
{
	size_t needed = sched->layout.sides[sched->mode].window_bytes, end;
	char *start = berth_region_data(opts->region);
	size_t room = berth_region_bytes(opts->region), offset;

	sched->bytes = needed;
	if (!opts->window && !opts->region)
		return opts->window_bytes
			       ? fail(-EINVAL, "window_bytes is given, but window is NULL")
			       : 0;
	sched->data = opts->window ? opts->window : start;
	sched->bytes = opts->window_bytes;
	offset = (uintptr_t)sched->data - (uintptr_t)start;
	if (opts->region) {
		struct berth_region_info info = { .size = sizeof(info) };

		if (!opts->window_bytes && offset <= room)
			sched->bytes = room - offset;
		if (!range_fits(offset, sched->bytes, room))
			return fail(-EINVAL, "window and window_bytes do not lie within region");
		if (sched->on_device)
			return fail(-EINVAL, "region is host memory, but BERTH_SCHED_GPU is set");
		if (!berth_region_get_info(opts->region, &info) &&
		    (info.flags & BERTH_REGION_IS_READ_ONLY))
			return fail(-EACCES, "region is read-only");
	}
	if ((uintptr_t)sched->data % WINDOW_ALIGN)
		return fail(-EINVAL, "window is at %p, and must be aligned to %d bytes",
			    sched->data, WINDOW_ALIGN);
	if (add_overflows((uintptr_t)sched->data, sched->bytes, &end))
		return fail(-EINVAL, "window_bytes is %zu, which from %p is past the last address",
			    sched->bytes, sched->data);
	if (sched->bytes < needed)
		return fail(-EINVAL, "window_bytes is %zu, but this shape needs %zu", sched->bytes,
			    needed);
	return 0;
}

int berth_sched_opts_read(struct berth_sched_opts *opts, const struct berth_sched_opts *user)
{
	int ret = opts_read(berth_sched_opts, reserved, opts, user,
			    BERTH_SCHED_STRICT | BERTH_SCHED_SPIN | BERTH_SCHED_GPU |
				    BERTH_SCHED_NEWCOMERS);

	if (!ret)
		ret = check_reserved(opts->reserved);
	if (!ret)
		ret = check_flagged(opts, spin_ns, BERTH_SCHED_SPIN);
	return ret ? ret : check_flagged(opts, gpu, BERTH_SCHED_GPU);
}

static int read_opts(struct berth_sched *sched, struct berth_sched_opts *opts,
		     const struct berth_sched_opts *user)
{
	int ret = berth_sched_opts_read(opts, user);

	if (ret)
		return ret;
	sched->comm = opts->comm;
	sched->named = opts->name;
	sched->on_device = opts->flags & BERTH_SCHED_GPU;
	sched->fallbacks.strict = opts->flags & BERTH_SCHED_STRICT;
	sched->admits_newcomers = opts->flags & BERTH_SCHED_NEWCOMERS;
	if (sched->admits_newcomers && (!opts->comm || opts->window || opts->region))
		return fail(-EINVAL,
			    "BERTH_SCHED_NEWCOMERS needs comm, and a window that berth allocates");
	if (!opts->comm)
		return 0;
	sched->rank = berth_comm_rank(opts->comm);
	sched->ranks = berth_comm_ranks(opts->comm);
	return berth_comm_check(opts->comm);
}

int berth_sched_name_region(char *text, size_t capacity, const char *name, size_t most, int rank)
{
	if (!*name || strlen(name) > most)
		return fail(-EINVAL, "name must have 1 to %zu bytes", most);
	if (rank < 0)
		snprintf(text, capacity, NAME_PREFIX "%s", name);
	else
		snprintf(text, capacity, NAME_PREFIX "%s.%u", name,
			 (unsigned int)rank % BERTH_RANKS_MAX);
	return 0;
}

static void inherit_fallbacks(struct berth_sched *sched, const char *text)
{
	char *own = sched->fallbacks.text;
	size_t length = strlen(own);

	if (*text)
		snprintf(own + length, sizeof(sched->fallbacks.text) - length, "%s%s",
			 length ? "\n" : "", text);
}

static void place_results(struct berth_sched *sched, char *block, size_t array_bytes)
{
	sched->results = (struct results){
		.layers = (int32_t *)block,
		.sessions = (int32_t *)(block + array_bytes),
		.micro_batches = (int32_t *)(block + 2 * array_bytes),
		.ids = (int32_t *)(block + 3 * array_bytes),
	};
}

/* A session that is a newcomer has yet to learn how many FFN ranks are gone. */
static size_t most_peers(const struct berth_sched *sched)
{
	if (sched->mode == BERTH_SCHED_FFN)
		return sched->layout.shape.sessions;
	return sched->admits_newcomers ? BERTH_RANKS_MAX : sched->ranks;
}

static int create_control(struct berth_sched *sched, const struct berth_sched_opts *given)
{
	struct berth_region_opts opts =
		control_opts(given, sched->fallbacks.strict ? BERTH_REGION_STRICT : 0);
	const char *name = given->name;
	struct berth_region_info info = { .size = sizeof(info) };
	const struct layout *layout = &sched->layout;
	bool ffn = sched->mode == BERTH_SCHED_FFN;
	bool has_window = !sched->comm && !sched->data && !sched->on_device;
	int rank = sched->admits_newcomers ? berth_comm_original_rank(sched->comm, sched->rank)
		   : sched->comm	   ? sched->rank
					   : -1;
	size_t sessions = layout->shape.sessions;
	size_t peers = most_peers(sched);
	size_t array_bytes = align_up(sessions * sizeof(int32_t), ROW_ALIGN);
	size_t results =
		align_up(sizeof(struct control) + peers * sizeof(struct peer_record), ROW_ALIGN);
	size_t results_bytes = 3 * array_bytes + sessions * layout->slots * sizeof(int32_t);
	size_t extra = align_up(results + (ffn ? results_bytes : 0), berth_page_bytes());
	size_t extra_bytes = sched->on_device
				     ? SELFCHECK_BYTES + layout->sides[sched->mode].info_bytes
			     : has_window ? sched->bytes
					  : 0;
	char text[BERTH_NAME_MAX + 1], *base;
	int ret = name ? berth_sched_name_region(text, sizeof(text), name, MAX_NAME(sched->ranks),
						 rank)
		       : 0;

	if (!ret)
		ret = berth_region_create(name ? text : NULL, extra + extra_bytes, &opts,
					  &sched->region);
	if (!ret)
		ret = berth_region_get_info(sched->region, &info);
	if (ret)
		return ret;
	inherit_fallbacks(sched, info.fallbacks);

	base = berth_region_data(sched->region);
	sched->control = (struct control *)base;
	*sched->control = (struct control){
		.stamp = SCHED_STAMP,
		.flags = sched->on_device ? BERTH_SCHED_IS_DEVICE : 0,
		.rank = rank,
		.pid = getpid(),
		.window_offset = has_window ? extra : 0,
	};
	if (ffn)
		place_results(sched, base + results, array_bytes);
	if (has_window)
		sched->data = base + extra;
	if (sched->on_device)
		sched->info = base + extra + SELFCHECK_BYTES;
	sched->peers = calloc(peers + 1, sizeof(*sched->peers));
	sched->results.entries = calloc(sessions, sizeof(uint32_t));
	if (!sched->peers || !sched->results.entries)
		return fail_no_memory();
	if (!sched->comm)
		return 0;
	sched->modes = calloc(1, sizeof(*sched->modes));
	sched->rank_params = calloc(sched->ranks + 1, sizeof(*sched->rank_params));
	if (!sched->modes || !sched->rank_params)
		return fail_no_memory();
	sched->rank_params[sched->ranks] = (struct rank_params){
		.stamp = SCHED_STAMP,
		.shape = layout->shape,
		.mode = sched->mode,
		.on_device = sched->on_device,
		.rank = rank,
		.admits_newcomers = sched->admits_newcomers,
		.incarnation = berth_now_ns(),
	};
	return 0;
}

/*
 * A waiter with a watch function wakes periodically, and so finds flags that were set without a
 * notification.
 */
static void watch_nothing(void *owner)
{
	(void)owner;
}

/* Loading the kernels may wait for the GPU's streams, so it is not left to a round. */
static int prepare_gpu(struct berth_sched *sched, int ordinal)
{
	size_t check_offset = sched->info - SELFCHECK_BYTES - (char *)sched->control;
	struct gpu *gpu;
	void *address;
	int ret = berth_gpu_get(ordinal, &gpu);

	if (!ret)
		ret = berth_copier_use(&sched->copier, gpu);
	if (!ret)
		ret = berth_region_gpu_address(sched->region, ordinal, &address);
	if (!ret && (!sched->comm || sched->data))
		ret = berth_sched_find_window(sched);
	if (!ret)
		berth_sched_check_kernels(&sched->copier, (char *)sched->control + check_offset,
					  (char *)address + check_offset);
	return ret;
}

static int prepare(struct berth_sched *sched, enum berth_sched_mode mode,
		   const struct berth_sched_shape *shape, const struct berth_sched_opts *opts)
{
	int ret = berth_layout_read(&sched->layout, mode, shape);

	sched->mode = mode;
	if (!ret)
		ret = read_window(sched, opts);
	if (!ret)
		ret = berth_waiter_init(&sched->waiter,
					opts->flags & BERTH_SCHED_SPIN ? &opts->spin_ns : NULL);
	if (!ret)
		ret = create_control(sched, opts);
	if (ret)
		return ret;
	sched->waiter.bell = &sched->control->bell;
	sched->waiter.watch = watch_nothing;
	sched->waiter.senses_crowding = true;
	if (!sched->on_device) {
		if (opts->window && !opts->region)
			sched->control->flags |= BERTH_SCHED_IS_PRIVATE;
		return opts->window && !opts->region ? berth_check_on_host(opts->window, "window")
						     : 0;
	}
	return prepare_gpu(sched, opts->gpu);
}

/* Takes part in the collective only to make it fail, so that the other ranks do not wait. */
static int refuse_window(struct berth_comm *comm, int refusal, int64_t timeout_ns)
{
	char error_text[1024];
	int ret;

	snprintf(error_text, sizeof(error_text), "%s", berth_last_error());
	ret = berth_window_create(comm, 0, NULL, timeout_ns, NULL);
	return wait_was_cut(ret) ? ret : fail(refusal, "%s", error_text);
}

/* A window that berth allocates has room for whatever an exchange may add to it. */
static size_t part_bytes(const struct berth_sched *sched)
{
	if (sched->mode == BERTH_SCHED_FFN)
		return weight_lists_end(&sched->layout);
	return sched->on_device ? sched->bytes
				: token_space_at(&sched->layout, sched->layout.shape.micro_batches);
}

static struct berth_window_opts window_opts(const struct berth_sched *sched,
					    const struct berth_comm *comm)
{
	return (struct berth_window_opts){
		.size = sizeof(struct berth_window_opts),
		.flags = sched->fallbacks.strict ? BERTH_WINDOW_STRICT : 0,
		.signals = count_signals(sched, berth_comm_ranks(comm)),
	};
}

int berth_sched_allocate_window(const struct berth_sched *sched, struct berth_comm *comm,
				int64_t timeout_ns, struct berth_window **window)
{
	struct berth_window_opts opts = window_opts(sched, comm);

	opts.flags |= sched->on_device ? BERTH_WINDOW_DEVICE_MEMORY : 0;
	return berth_window_create(comm, part_bytes(sched), &opts, timeout_ns, window);
}

int berth_sched_use_window(struct berth_sched *sched)
{
	struct berth_window_info info = { .size = sizeof(info) };
	void *data = NULL;
	int ret = berth_window_part(sched->window, sched->rank, &data, NULL)
			  ?: berth_window_get_info(sched->window, &info);

	if (ret)
		return ret;
	store_relaxed(&sched->data, data);
	berth_window_set_owner(sched->window, berth_sched_lose_window, sched);
	sched->signals = berth_window_signals(sched->window);
	if (!strstr(sched->fallbacks.text, info.fallbacks))
		inherit_fallbacks(sched, info.fallbacks);
	/* The communicator chose the GPU. */
	return sched->on_device ? berth_sched_find_window(sched) : 0;
}

static int create_window(struct berth_sched *sched, struct berth_region *region, int64_t timeout_ns)
{
	struct berth_window_opts opts = window_opts(sched, sched->comm);
	int ret;

	opts.memory = sched->data;
	opts.region = region;
	if (sched->data)
		ret = berth_window_create(sched->comm, sched->bytes, &opts, timeout_ns,
					  &sched->window);
	else
		ret = berth_sched_allocate_window(sched, sched->comm, timeout_ns, &sched->window);
	if (ret == -EINVAL)
		berth_error_append("; each rank needs a valid context, with equal micro_batches");
	return ret ?: berth_sched_use_window(sched);
}

int berth_sched_create(enum berth_sched_mode mode, const struct berth_sched_shape *shape,
		       const struct berth_sched_opts *user_opts, int64_t timeout_ns,
		       struct berth_sched **out)
{
	struct berth_sched *sched = berth_sched_new();
	struct berth_sched_opts opts;
	int ret;

	if (!sched)
		return fail_no_memory();
	ret = read_opts(sched, &opts, user_opts);
	if (!ret)
		ret = out ? prepare(sched, mode, shape, &opts) : fail_null();
	if (opts.comm)
		ret = ret ? refuse_window(opts.comm, ret, timeout_ns)
			  : create_window(sched, opts.region, timeout_ns);
	if (ret || !out) {
		berth_sched_free(sched);
		return ret;
	}
	if (!sched->on_device)
		sched->info = sched->data;
	*out = sched;
	return 0;
}
