// SPDX-License-Identifier: MIT
/*
 * Creating a window. On each host it is one extent of the arena, which holds the parts of that
 * host's ranks. It takes three or four rounds.
 *
 * First the ranks post their sizes. Then each posts whether its host has room for all the parts,
 * and each leader posts the extent's offset. Then each rank posts whether it could allocate its
 * part. If some parts are outside the extent, or some rank has a GPU, each finally posts whether it
 * could reach the other parts.
 */
#include <stdio.h>

#include "hosts/hosts.h"

#define DEFAULT_SIGNALS 64
#define MAX_SIGNALS 65536

enum step {
	STEP_SIZES,
	STEP_OFFSET,
	STEP_RESULTS,
	STEP_ATTACHED,
};

struct report {
	uint64_t value;
	int32_t error;
	uint32_t traits;
	union {
		uint32_t groups[MAX_MEMORY_GROUPS]; /* first round: the rank's cgroups */
		uint64_t closed_offsets[RECLAIM_BATCH]; /* second round */
		struct { /* later rounds */
			uint64_t key; /* of the rank's exposure */
			uint32_t in_use; /* the answer to the leader's closed offsets */
		};
	};
};

_Static_assert(sizeof(struct report) <= INLINE_BYTES, "a report fits in a round header");

static struct report *report_of(const struct berth_comm *comm, int rank)
{
	return (struct report *)(spans_hosts(comm) ? across_of(comm)->reports + rank * INLINE_BYTES
						   : header_of(comm, rank)->data);
}

static size_t part_span(const struct berth_window *window, const struct window_part *part)
{
	return align_up(part->metadata + berth_parts_metadata_bytes(window) - part->offset,
			berth_page_bytes());
}

/* Returns the window's size. */
static size_t lay_out(struct berth_window *window)
{
	const struct berth_comm *comm = window->comm;
	size_t end = 0;

	for (int rank = 0; rank < comm->ranks; rank++) {
		struct window_part *part = &window->parts[rank];

		if (rank != comm->rank)
			part->traits = load_relaxed(&report_of(comm, rank)->traits);
		window->traits |= part->traits;
	}
	for (int rank = 0; rank < comm->ranks; rank++) {
		struct window_part *part = &window->parts[rank];
		size_t inside;

		/*
		 * Our own size is not read back from shared memory, where a peer could change it.
		 */
		part->bytes =
			rank == comm->rank
				? comm->collective->call->detail
				: min_size(load_relaxed(&report_of(comm, rank)->value), MAX_BYTES);
		if (!is_on_this_host(comm, rank))
			continue;
		inside = part->traits & (PART_IS_OUTSIDE | PART_IS_ON_DEVICE) ? 0 : part->bytes;
		if (inside >= berth_huge_page_bytes())
			end = align_up(end, berth_huge_page_bytes());
		part->offset = end;
		part->signals = end + align_up(inside, 2 * (size_t)CACHE_LINE);
		part->metadata = part->signals + align_up((window->signals + 1UL) * CACHE_LINE,
							  2 * (size_t)CACHE_LINE);
		end += part_span(window, part);
	}
	return end;
}

static bool is_in_group(const struct berth_comm *comm, int rank, uint32_t id)
{
	for (int i = 0; id && i < MAX_MEMORY_GROUPS; i++)
		if (load_relaxed(&report_of(comm, rank)->groups[i]) == id)
			return true;
	return false;
}

/* A part is charged to the cgroups of its own rank, and ranks may be in different containers. */
static int check_groups(const struct berth_window *window)
{
	const struct berth_comm *comm = window->comm;
	const struct hosts *hosts = &comm->hosts;
	struct cgroup_limits limits;
	int ret = 0;

	berth_cgroup_limits(berth_sysroot(), &limits);
	for (int i = 0; !ret && i < limits.memory_group_count; i++) {
		size_t bytes = 0;

		host_for_each(rank, hosts, hosts->own)
			if (rank == comm->rank ||
			    is_in_group(comm, rank, limits.memory_groups[i].id))
				bytes += part_span(window, &window->parts[rank]);
		ret = berth_memory_check_group(&limits.memory_groups[i], bytes);
	}
	return ret;
}

/*
 * The ranks allocate at the same moment, so each might find room for its own part although
 * the parts do not fit together. This runs a round before any of them is allocated.
 */
static int check_room(struct berth_window *window)
{
	const struct berth_comm *comm = window->comm;
	const struct placement *placement = &endpoint_of(comm)->placement;
	const struct hosts *hosts = &comm->hosts;
	size_t on_host = 0, on_node = 0;
	uint64_t room;
	int ret;

	host_for_each(rank, hosts, hosts->own) {
		size_t bytes = part_span(window, &window->parts[rank]);

		on_host += bytes;
		if (link_to(comm, rank)->rank_slot->node == berth_placement_node(placement))
			on_node += bytes;
	}
	ret = check_groups(window) ?: berth_memory_check_host(on_host, &room);
	if (ret) {
		berth_error_append(" (the window's parts on this host count together)");
		return ret;
	}
	return berth_placement_check_node(placement, on_node, &window->node_is_full,
					  &window->fallbacks);
}

static int allocate_part(struct berth_window *window, uint64_t offset)
{
	const struct hosts *hosts = &window->comm->hosts;
	struct endpoint *endpoint = endpoint_of(window->comm);
	const struct window_part *part = &window->parts[window->comm->rank];
	/*
	 * This copy shares the sets. A window is allocated at once, so it can be bound to its node.
	 */
	struct placement placement = endpoint->placement;
	int ret = berth_extent_map(&endpoint->arena, offset, window->memory.bytes, &window->memory);
	struct extent own;
	bool pinned;

	if (ret)
		return ret;
	host_for_each(rank, hosts, hosts->own)
		if (!(window->parts[rank].traits & (PART_IS_OUTSIDE | PART_IS_ON_DEVICE)))
			window->parts[rank].data = window->memory.data + window->parts[rank].offset;
	own = (struct extent){
		.data = window->memory.data + part->offset,
		.offset = offset + part->offset,
		.bytes = part_span(window, part),
	};
	placement.soft = window->node_is_full;
	ret = berth_populate(endpoint->arena.access.memfd, &own, BERTH_PAGES_AUTO, &placement,
			     &window->fallbacks);
	if (!ret)
		ret = berth_hold_pin(endpoint->arena.access.holder, own.data, own.bytes, &pinned,
				     &window->fallbacks);
	if (!ret && !(part->traits & PART_IS_OUTSIDE))
		window->flags = (pinned ? BERTH_WINDOW_IS_PINNED : 0) |
				(placement.enforced ? BERTH_WINDOW_IS_NODE_ENFORCED : 0);
	return ret ?: berth_parts_offer(window);
}

/* Saves the error message, because the failure is only returned after the next round. */
static void note_result(struct berth_window *window, int ret)
{
	window->error = ret;
	if (ret)
		snprintf(window->fallbacks.text, sizeof(window->fallbacks.text), "%s",
			 berth_last_error());
}

static bool is_passed_on(int error)
{
	return error == -EDQUOT || error == -EPERM || error == -EINVAL || error == -EMEDIUMTYPE ||
	       error == -ENOTCONN || error == -EPROTO || error == -EIO;
}

static int check_results(const struct berth_comm *comm)
{
	const struct berth_window *window = comm->new_window;

	if (window->error)
		return fail(window->error, "%s", window->fallbacks.text);
	for (int rank = 0; rank < comm->ranks; rank++) {
		int error = load_relaxed(&report_of(comm, rank)->error);

		if (error)
			return fail(is_passed_on(error) ? error : -ENOMEM,
				    "rank %d could not %s the window: %s", rank,
				    comm->collective->step == STEP_ATTACHED
					    ? "reach the other parts of"
					    : "allocate its part of",
				    strerror(error < 0 && error > -4096 ? -error : EPROTO));
	}
	return 0;
}

static size_t count_steps(const struct berth_comm *comm)
{
	(void)comm;
	return STEP_RESULTS + 1;
}

static void fill(struct berth_comm *comm)
{
	const struct berth_window *window = comm->new_window;
	struct report *report = report_of(comm, comm->rank);
	struct cgroup_limits limits;

	*report = (struct report){
		.value = comm->collective->step == STEP_SIZES ? comm->collective->call->detail
							      : window->memory.offset,
		.error = window->error,
		.traits = window->parts[comm->rank].traits,
	};
	if (comm->collective->step == STEP_OFFSET)
		memcpy(report->closed_offsets, window->closed_offsets,
		       sizeof(window->closed_offsets));
	if (comm->collective->step == STEP_RESULTS) {
		report->key = window->exposure.node.key;
		report->in_use = window->in_use;
	}
	if (comm->collective->step != STEP_SIZES)
		return;
	berth_cgroup_limits(berth_sysroot(), &limits);
	for (int i = 0; i < limits.memory_group_count; i++)
		report->groups[i] = limits.memory_groups[i].id;
}

static int claim_range(struct berth_window *window)
{
	int ret = berth_arena_claim(&endpoint_of(window->comm)->arena, window->memory.bytes,
				    &window->memory.offset);

	if (!ret) {
		window->claimed = window->memory.offset;
		window->claimed_bytes = window->memory.bytes;
	}
	return ret;
}

/*
 * The leader lists its closed ranges in one round, and the others answer in the next. The
 * closed ranges of any other rank are not windows, and it can tell by itself if they are free.
 */
static void reclaim_ranges(struct berth_window *window, int leader, bool failed)
{
	struct berth_comm *comm = window->comm;
	uint64_t offsets[RECLAIM_BATCH];
	uint32_t in_use = 0;

	if (comm->collective->step == STEP_SIZES) {
		berth_reclaim_list(comm, window->closed_offsets);
	} else if (comm->collective->step == STEP_OFFSET) {
		memcpy(offsets, report_of(comm, leader)->closed_offsets, sizeof(offsets));
		window->in_use = berth_reclaim_in_use(comm, offsets);
		/* No rank will map the new range, and there will be no further round. */
		if (failed && window->claimed) {
			berth_arena_release(&endpoint_of(comm)->arena, window->claimed,
					    window->claimed_bytes);
			window->claimed = 0;
		}
	} else if (comm->collective->step == STEP_RESULTS) {
		if (comm->rank == leader)
			host_for_each(rank, &comm->hosts, comm->hosts.own)
				in_use |= load_relaxed(&report_of(comm, rank)->in_use);
		berth_reclaim_finish(comm, window->closed_offsets,
				     in_use | berth_reclaim_in_use(comm, window->closed_offsets));
	}
}

static int drain(struct berth_comm *comm)
{
	struct berth_window *window = comm->new_window;
	int leader = host_rank(&comm->hosts, comm->hosts.own, 0);
	int ret = check_results(comm);

	reclaim_ranges(window, leader, ret);
	for (int rank = 0; comm->collective->step == STEP_RESULTS && rank < comm->ranks; rank++)
		window->parts[rank].key = load_relaxed(&report_of(comm, rank)->key);
	if (!ret && comm->collective->step == STEP_SIZES) {
		window->memory.bytes = lay_out(window);
		comm->collective->steps += !!window->traits;
		note_result(window, check_room(window));
		if (!window->error && comm->rank == leader)
			note_result(window, claim_range(window));
	} else if (!ret && comm->collective->step == STEP_OFFSET) {
		note_result(window,
			    allocate_part(window, load_relaxed(&report_of(comm, leader)->value)));
		/* A rank on another host may finish first, and put to the window at once. */
		if (!window->error)
			berth_window_expose(window);
	} else if (!ret && comm->collective->step == STEP_RESULTS && window->traits) {
		note_result(window, berth_parts_attach(window));
	} else if (!ret) {
		berth_parts_end_offer(window);
	}
	return ret;
}

const struct algorithm berth_window_creation = { .steps = count_steps,
						 .fill = fill,
						 .drain = drain };

static int prepare(struct berth_comm *comm, size_t bytes, const struct berth_window_opts *user_opts,
		   struct call *call)
{
	struct berth_window_opts opts;
	struct berth_window *window;
	int ret = opts_read(berth_window_opts, region, &opts, user_opts,
			    BERTH_WINDOW_STRICT | BERTH_WINDOW_DEVICE_MEMORY |
				    BERTH_WINDOW_OUTLIVES_COMM);

	if (!ret)
		ret = check_reserved(opts.reserved);
	if (ret)
		return ret;
	if (opts.signals > MAX_SIGNALS)
		return fail(-EINVAL, "a window has at most %d signals, not %u", MAX_SIGNALS,
			    opts.signals);
	if (bytes > MAX_BYTES)
		return fail(-ENOMEM, "a window's part cannot have %zu bytes", bytes);
	call->count = opts.signals ? opts.signals : DEFAULT_SIGNALS;
	if (comm->collective->blocking.is_suspended)
		return 0;
	/* The window may replace one that a lost rank held, and need its memory. */
	if (comm->worker->departures)
		berth_windows_free_abandoned(comm->worker);

	window = calloc(1, sizeof(*window) + comm->ranks * sizeof(*window->parts) +
				   call->count * sizeof(*window->seen));
	if (!window)
		return fail_no_memory();
	window->comm = comm;
	window->signals = call->count;
	window->outlives_comm = opts.flags & BERTH_WINDOW_OUTLIVES_COMM;
	window->seen = (uint64_t *)(window->parts + comm->ranks);
	window->fallbacks.strict =
		(opts.flags & BERTH_WINDOW_STRICT) || endpoint_of(comm)->fallbacks.strict;
	comm->new_window = window;
	note_result(window, berth_parts_prepare(window, bytes, &opts));
	return 0;
}

int berth_window_create_together(struct berth_comm *comm, size_t bytes,
				 const struct berth_window_opts *opts, int64_t timeout_ns,
				 struct berth_window **out)
{
	struct call call = { .kind = CALL_WINDOW, .detail = bytes };
	struct berth_window *window;
	int ret = berth_collective_enter(comm, &timeout_ns);

	if (ret)
		return ret;
	ret = out ? prepare(comm, bytes, opts, &call) : fail_null();
	ret = berth_collective_run_entered(comm, &call, ret, timeout_ns);
	if (comm->collective->blocking.is_suspended)
		return ret;

	window = comm->new_window;
	comm->new_window = NULL;
	if (ret || !out || !window) {
		/* The call has failed on every rank, so none is using the window. */
		berth_window_destroy(window, !comm->gone);
		return ret;
	}
	if (window->outlives_comm)
		berth_window_share_with_children(window);
	LIST_INSERT_HEAD(&comm->windows, window, in_comm);
	*out = window;
	return 0;
}
