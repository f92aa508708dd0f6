// SPDX-License-Identifier: MIT
/*
 * Making a group, by its members alone.
 *
 * It takes two exchanges. In each, the members' records are gathered up a tree to the first member,
 * the root, and the table of all records comes back down. The messages go over the parent, with a
 * tag of the library's own that is a hash of the list of members.
 *
 * The member above another in the tree has the same number in base RADIX, but for the last digit
 * that is not 0, which it has as 0. So the members of a subtree are consecutive.
 *
 * In the first exchange each member gives the context by which it will know the group, and each
 * host's leader the group's shared memory there. In the second they confirm that they have the
 * first table. A member that gives up before that fails the others' calls. One that gives up later
 * knows enough to tell them that it has closed the group.
 */
#include <limits.h>

#include "bootstrap.h"

#define SPLIT_SALT UINT64_C(0x74696c7073)
#define RADIX 8
#define MOST_CHILDREN (4 * (RADIX - 1))

_Static_assert(RADIX *RADIX *RADIX *RADIX >= BERTH_RANKS_MAX, "the tree has four levels");

struct record {
	uint64_t hash; /* of the list of members */
	uint64_t area; /* the offset in the arena, from a leader */
	uint32_t context;
	int32_t error;
};

/* The stages of an exchange. */
enum stage {
	STAGE_GATHERING, /* the children's records */
	STAGE_AWAITING_TABLE,
	STAGE_FORWARDING, /* the table, to the children */
};

struct child {
	int member;
	struct berth_request *request; /* receives its records, and later sends it the table */
};

/* A group that is being made. It outlasts a call that times out. */
struct formation {
	struct berth_comm *parent, *group;
	uint64_t hash;
	int count;
	bool is_confirming; /* the second exchange has begun */
	enum stage stage;
	bool can_repeat; /* the last poll could not start a request, and has changed nothing */
	const struct group_call *call; /* while it has a caller */
	struct record own;
	char *error_text; /* of this rank's own failure */
	int *ranks; /* in the parent */
	int member; /* this rank's place in that list */
	int child_count;
	struct child children[MOST_CHILDREN];
	struct berth_request *send_up, *receive_table;
	struct record *gathered; /* the records of this rank's subtree, its own first */
	LIST_ENTRY(formation) in_parent;
	struct record table[];
};

static int tag_of(const struct formation *formation)
{
	return INT_MIN | (int)(formation->hash >> 34);
}

static bool is_root(const struct formation *formation)
{
	return !formation->member;
}

/* How many members the subtree of @member would have, if the group had no end. */
static int span_of(int member)
{
	int span = 1;

	while (span < BERTH_RANKS_MAX && member % (span * RADIX) == 0)
		span *= RADIX;
	return span;
}

static size_t subtree_bytes(int count, int member)
{
	return min_size(span_of(member), count - member) * sizeof(struct record);
}

static int member_above(const struct formation *formation)
{
	return formation->member - formation->member % (span_of(formation->member) * RADIX);
}

static void find_children(struct formation *formation)
{
	int own = formation->member, end = (int)min_size(own + span_of(own), formation->count);

	for (int member = own + 1; member < end; member += span_of(member))
		formation->children[formation->child_count++].member = member;
}

#define child_for_each(child, formation)                                      \
	for (typeof(&(formation)->children[0]) child = (formation)->children; \
	     child < (formation)->children + (formation)->child_count; child++)

static bool is_gone(const struct formation *formation, int member)
{
	return formation->parent->members[formation->ranks[member]].error;
}

static size_t control_bytes(struct rounds_size size)
{
	return align_up(size.control_bytes, berth_page_bytes());
}

int berth_group_map_area(struct berth_comm *group, uint64_t offset)
{
	struct rounds_size size = berth_rounds_measure(&group->hosts, group->ranks);
	size_t bytes =
		control_bytes(size) + host_size(&group->hosts, group->hosts.own) * size.stage_bytes;
	struct arena *arena = &endpoint_of(group)->arena;
	bool claims = !offset;
	int ret = claims ? berth_arena_claim(arena, bytes, &offset) : 0;

	if (ret)
		return ret;
	ret = berth_extent_map(arena, offset, bytes, &group->area);
	if (!ret && claims) {
		struct extent header = { .data = group->area.data,
					 .offset = offset,
					 .bytes = control_bytes(size) };

		/* A first touch by the network must not take a huge page. */
		madvise(group->area.data, bytes, MADV_NOHUGEPAGE);
		ret = berth_populate(arena->access.memfd, &header, BERTH_PAGES_SMALL,
				     &(struct placement){ 0 }, &endpoint_of(group)->fallbacks);
	}
	if (ret && claims) {
		berth_extent_unmap(&group->area);
		berth_arena_release(arena, offset, bytes);
	}
	if (!ret && claims)
		berth_reclaim_init_area(group);
	return ret;
}

void berth_group_attach_area(struct berth_comm *group)
{
	struct rounds_size size = berth_rounds_measure(&group->hosts, group->ranks);

	berth_collectives_attach(group, group->area.data, group->area.data + control_bytes(size),
				 size.stage_bytes);
}

static int map_area(struct berth_comm *group, uint64_t offset)
{
	int ret = berth_group_map_area(group, offset);

	if (!ret)
		berth_group_attach_area(group);
	return ret;
}

static void copy_original_ranks(const struct formation *formation, struct berth_comm *group)
{
	for (int i = 0; i < group->ranks; i++) {
		struct member *member = &group->members[i];

		member->original_rank =
			formation->parent->members[formation->ranks[i]].original_rank;
		group->is_reordered |= i && member->original_rank < member[-1].original_rank;
	}
}

/* A failure here is sent in place of the record, so that all members fail. */
static int prepare_group(struct formation *formation)
{
	struct berth_comm *parent = formation->parent, *group;
	int *peers = calloc(formation->count, sizeof(*peers)), ret;

	if (!peers)
		return fail_no_memory();
	for (int i = 0; i < formation->count; i++)
		peers[i] = job_rank(parent, formation->ranks[i]);
	berth_reclaim_areas(parent->worker);
	group = formation->group = berth_comm_create(parent->worker, peers, formation->count);
	free(peers);
	ret = group ? berth_collectives_create(group) : -ENOMEM;
	if (!ret && !group->hosts.place[group->rank])
		ret = map_area(group, 0);
	if (ret)
		return ret;
	copy_original_ranks(formation, group);
	formation->own.context = group->context;
	formation->own.area = group->area.offset;
	return 0;
}

static void set_own_result(struct formation *formation, int result)
{
	formation->own.error = result;
	if (result)
		formation->error_text = strdup(berth_last_error());
}

static int start_send(struct formation *formation, int member, const void *data, size_t bytes,
		      struct berth_request **request)
{
	return berth_start_send(formation->parent, formation->ranks[member], tag_of(formation),
				data, bytes, request);
}

static int start_receive(struct formation *formation, int member, void *data, size_t bytes,
			 struct berth_request **request)
{
	return berth_start_receive(formation->parent, formation->ranks[member], tag_of(formation),
				   data, bytes, request);
}

/* A request cannot start without memory, or while the user holds a message in place. */
static int note_start_error(struct formation *formation, int error)
{
	formation->can_repeat = error == -EBUSY || error == -ENOMEM;
	if (formation->can_repeat)
		berth_error_append("; then repeat this call to finish making the group");
	return error;
}

static void drop_requests(struct formation *formation)
{
	child_for_each(child, formation)
		berth_drop_request(&child->request);
	berth_drop_request(&formation->send_up);
	berth_drop_request(&formation->receive_table);
}

/* Tells the shared memory which members will never use it, so that it can be freed. */
static void excuse_members(const struct formation *formation)
{
	struct berth_comm *group = formation->group;

	if (!group || !group->area.data)
		return;
	host_for_each(rank, &group->hosts, group->hosts.own)
		if (rank != group->rank &&
		    (!formation->is_confirming || formation->table[rank].error))
			berth_reclaim_excuse(group, rank);
}

static bool has_sent_own_record(const struct formation *formation)
{
	return formation->is_confirming || formation->send_up ||
	       (is_root(formation) && formation->stage == STAGE_FORWARDING);
}

static void destroy(struct formation *formation)
{
	struct berth_comm *group = formation->group;

	if (!has_sent_own_record(formation) && !is_inherited(formation->parent))
		excuse_members(formation);
	drop_requests(formation);
	if (group)
		berth_comm_discard(group, formation->is_confirming && group->header);
	LIST_REMOVE(formation, in_parent);
	free(formation->error_text);
	free(formation);
}

static struct formation *begin(struct berth_comm *parent, const struct group_call *call,
			       uint64_t hash)
{
	int count = call->count, member = 0;
	struct formation *formation;
	size_t gathered_bytes;

	while (call->ranks[member] != parent->rank)
		member++;
	gathered_bytes = subtree_bytes(count, member);
	formation = calloc(1, sizeof(*formation) + count * (sizeof(struct record) + sizeof(int)) +
				      gathered_bytes);
	if (!formation)
		return NULL;
	formation->parent = parent;
	formation->hash = formation->own.hash = hash;
	formation->count = count;
	formation->member = member;
	formation->gathered = formation->table + count;
	formation->ranks = memcpy((char *)formation->gathered + gathered_bytes, call->ranks,
				  count * sizeof(int));
	find_children(formation);
	LIST_INSERT_HEAD(&parent->formations, formation, in_parent);
	set_own_result(formation, prepare_group(formation));
	return formation;
}

static struct record *records_of(const struct formation *formation, const struct child *child)
{
	return &formation->gathered[child->member - formation->member];
}

/* Whether the receive of @child's records has failed, or shows that one of its subtree is gone. */
static bool has_lost_member(const struct formation *formation, const struct child *child)
{
	const struct record *records = records_of(formation, child);

	if (!child->request || !child->request->ended)
		return false;
	for (size_t i = 0; i < subtree_bytes(formation->count, child->member) / sizeof(*records);
	     i++)
		if (means_gone(records[i].error))
			return true;
	return child->request->result;
}

static bool has_ended(const struct berth_request *request)
{
	return request && request->ended;
}

/*
 * Whether the requests that the exchange is waiting for have ended. The first failure ends the
 * gathering, since a member that is late may never come. So does the table that follows a failure.
 */
static bool can_go_on(const struct formation *formation)
{
	bool is_gathering = formation->stage == STAGE_GATHERING, complete = true;

	if (formation->stage == STAGE_AWAITING_TABLE)
		return has_ended(formation->receive_table) ||
		       (formation->send_up && formation->send_up->result &&
			!is_gone(formation, member_above(formation)));
	if (is_gathering && has_ended(formation->receive_table))
		return true;
	child_for_each(child, formation) {
		if (is_gathering && has_lost_member(formation, child))
			return true;
		complete &= child->request ? child->request->ended : !is_gathering;
	}
	return complete;
}

static int gather_records(struct formation *formation)
{
	size_t table_bytes = formation->count * sizeof(struct record);
	int ret = is_root(formation)
			  ? 0
			  : start_receive(formation, member_above(formation), formation->table,
					  table_bytes, &formation->receive_table);

	child_for_each(child, formation)
		ret = ret
			      ?: start_receive(formation, child->member,
					       records_of(formation, child),
					       subtree_bytes(formation->count, child->member),
					       &child->request);
	if (ret)
		return note_start_error(formation, ret);
	if (!can_go_on(formation))
		return POLL_AGAIN;
	formation->gathered[0] = formation->own;
	child_for_each(child, formation) {
		int error = child->request->result;

		berth_drop_request(&child->request);
		if (error)
			records_of(formation, child)->error = error;
	}
	if (is_root(formation))
		memcpy(formation->table, formation->gathered, table_bytes);
	formation->stage = is_root(formation) ? STAGE_FORWARDING : STAGE_AWAITING_TABLE;
	return 0;
}

/* Otherwise a member has lost the one above it, and the table only says that. */
static bool has_table_of_root(const struct formation *formation)
{
	return formation->table[0].hash;
}

/* A member that is gone may have sent a table first, which says why. */
static int await_table(struct formation *formation)
{
	int above = member_above(formation);
	int ret =
		start_send(formation, above, formation->gathered,
			   subtree_bytes(formation->count, formation->member), &formation->send_up);

	if (ret && !is_gone(formation, above))
		return note_start_error(formation, ret);
	if (!can_go_on(formation))
		return POLL_AGAIN;
	ret = berth_request_result(formation->receive_table->ended ? formation->receive_table
								   : formation->send_up);
	if (ret && !formation->child_count)
		return ret;
	if (ret) {
		berth_drop_request(&formation->receive_table);
		memset(formation->table, 0, formation->count * sizeof(struct record));
		formation->table[above].error = ret;
	}
	formation->stage = STAGE_FORWARDING;
	return 0;
}

/* A member that cannot be sent the table is gone, which the next exchange or collective says. */
static int forward_table(struct formation *formation)
{
	child_for_each(child, formation) {
		int ret = start_send(formation, child->member, formation->table,
				     formation->count * sizeof(struct record), &child->request);

		if (ret && !is_gone(formation, child->member))
			return note_start_error(formation, ret);
		if (child->request)
			berth_request_poll(child->request);
	}
	return can_go_on(formation) ? 0 : POLL_AGAIN;
}

static int poll_exchange(struct formation *formation)
{
	int ret = formation->stage == STAGE_GATHERING ? gather_records(formation) : 0;

	if (!ret && formation->stage == STAGE_AWAITING_TABLE)
		ret = await_table(formation);
	return ret ?: forward_table(formation);
}

/*
 * Every member learns of a death by itself, so none needs to be told. In a split any rank's death
 * counts, as does a close before the end of the all-gather: either may have failed the all-gather
 * on a member that will then never come.
 */
static int check_departures(const struct formation *formation)
{
	const struct berth_comm *parent = formation->parent;
	const struct group_call *call = formation->call;

	for (int i = 0; parent->gone && i < (call->is_split ? parent->ranks : call->count); i++) {
		int rank = call->is_split ? i : call->ranks[i];
		const struct member *member = &parent->members[rank];

		if (member->error &&
		    (member->error != -EPIPE ||
		     (call->is_split && (int32_t)(member->last_round - call->rounds) < 0)))
			return berth_comm_explain_gone(parent, rank);
	}
	return 0;
}

/* @rank is one of the parent. */
static bool is_awaited(const void *arg, int rank)
{
	const struct formation *formation = arg;

	if (formation->stage == STAGE_AWAITING_TABLE)
		return rank == formation->ranks[member_above(formation)];
	child_for_each(child, formation)
		if (rank == formation->ranks[child->member])
			return child->request && !child->request->ended;
	return false;
}

static __cold int explain_wait(const struct formation *formation, int ret)
{
	struct berth_set missing = { 0 };
	bool may_wait = false;
	char names[256];

	child_for_each(child, formation)
		if (child->request && !child->request->ended) {
			berth_set_add(&missing, formation->ranks[child->member]);
			may_wait |= formation->stage == STAGE_GATHERING &&
				    subtree_bytes(formation->count, child->member) >
					    sizeof(struct record);
		}
	if (formation->stage == STAGE_AWAITING_TABLE ||
	    (!formation->child_count && !is_root(formation))) {
		berth_set_add(&missing, formation->ranks[member_above(formation)]);
		may_wait = true;
	}
	berth_name_ranks(&missing, names, sizeof(names));
	return berth_wait_explain(ret, "%s%s to make a group of %d", names,
				  may_wait ? ", which may be waiting for other members," : "",
				  formation->count);
}

/* All members read the same table, so all succeed or all fail, unless the tree is broken. */
static int check_table(const struct formation *formation)
{
	struct berth_comm *parent = formation->parent;

	if (formation->own.error)
		return fail(formation->own.error, "%s", formation->error_text ?: "out of memory");
	for (int i = 0; i < formation->count; i++) {
		int error = formation->table[i].error, rank = formation->ranks[i];

		if (means_gone(error))
			return fail(error, "rank %d is gone, so its group cannot be made", rank);
		if (error)
			return fail(-ENOMEM, "rank %d could not make its part of the group", rank);
	}
	for (int i = 0; i < formation->count; i++)
		if (formation->table[i].hash != formation->hash)
			return fail(-EINVAL, "ranks %d and %d gave different lists for a group",
				    parent->rank, formation->ranks[i]);
	return 0;
}

static int adopt_table(struct formation *formation)
{
	struct berth_comm *group = formation->group;
	uint64_t offset = formation->table[host_rank(&group->hosts, group->hosts.own, 0)].area;

	for (int i = 0; i < group->ranks; i++)
		group->members[i].context = formation->table[i].context;
	berth_comm_watch_members(group);
	if (group->area.data)
		return 0;
	return offset ? map_area(group, offset)
		      : fail(-EPROTO, "a group's leader has claimed no memory");
}

static int poll_formation(void *arg)
{
	struct formation *formation = arg;
	/* Records from before a death may be those of a call that has failed since. */
	int ret = formation->is_confirming ? 0 : check_departures(formation);

	formation->can_repeat = false;
	ret = ret ?: poll_exchange(formation);
	if (ret)
		return ret < 0 ? ret : check_departures(formation) ?: ret;
	ret = check_table(formation);
	if (ret && has_table_of_root(formation))
		excuse_members(formation);
	if (ret || formation->is_confirming)
		return ret;
	drop_requests(formation);
	formation->is_confirming = true;
	formation->stage = STAGE_GATHERING;
	set_own_result(formation, adopt_table(formation));
	return POLL_PROGRESSED;
}

static struct formation *find(const struct berth_comm *parent, uint64_t hash)
{
	struct formation *formation;

	LIST_FOREACH(formation, &parent->formations, in_parent)
		if (formation->hash == hash)
			break;
	return formation;
}

int berth_group_create(struct berth_comm *parent, struct group_call *call, int64_t timeout_ns,
		       struct berth_comm **group)
{
	uint64_t hash = call->is_split ? SPLIT_SALT : 0;
	struct formation *formation;
	int ret;

	for (int i = 0; i < call->count; i++)
		hash = mix_bits(hash + call->ranks[i] + 1);
	call->can_repeat = true;
	formation = find(parent, hash) ?: begin(parent, call, hash);
	if (!formation)
		return fail_no_memory();
	if (formation->call)
		return fail(-EBUSY, "another thread is making a group of the same ranks");
	formation->call = call;
	ret = berth_comm_wait_for_ranks(parent, OPERATION_GROUP_CREATION, timeout_ns,
					poll_formation, formation, is_awaited);
	formation->call = NULL;
	if (wait_was_cut(ret) || formation->can_repeat)
		return explain_wait(formation, ret);
	call->can_repeat = false;
	if (!ret) {
		*group = formation->group;
		formation->group = NULL;
		parent->worker->open_comms++;
	}
	destroy(formation);
	return ret;
}

bool berth_groups_can_go_on(const struct berth_comm *parent)
{
	const struct formation *formation;

	LIST_FOREACH(formation, &parent->formations, in_parent)
		if (!formation->call && !formation->can_repeat && can_go_on(formation))
			return true;
	return false;
}

void berth_groups_give_up(struct berth_comm *parent)
{
	for (struct formation *formation = LIST_FIRST(&parent->formations), *next; formation;
	     formation = next) {
		next = LIST_NEXT(formation, in_parent);
		destroy(formation);
	}
}
