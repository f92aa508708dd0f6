// SPDX-License-Identifier: MIT
/*
 * The waiting list of a job that was joined by name. Whichever process needs it first creates it,
 * and its name lasts while any process holds it, so no rank is special. A newcomer holds a rank
 * slot there, by which the ranks see that it is alive.
 *
 * Without the module, only a running holder can give the list out. So the lists are numbered, and
 * every process uses the first that it can get. It goes back to an earlier one when that answers.
 */
#include <stdio.h>

#include "waiting_list.h"

#define LIST_MAGIC UINT64_C(0x77656e6874726562)
#define LIST_VERSION 1

static const struct arena_stamp stamp = { .magic = LIST_MAGIC, .version = LIST_VERSION };

/* The low bits of an entry's word. The rest is the ticket, and 0 is an entry that is not in use. */
enum entry_state {
	ENTRY_WAITING = 1,
	ENTRY_ANSWERING, /* one rank is writing the invitation */
	ENTRY_ANSWERED,
};

#define STATE_MASK UINT64_C(3)

struct entry {
	uint64_t word;
	int32_t rank;
	struct invitation invitation;
};

struct shared_list {
	struct arena_stamp stamp;
	struct bell bell;
	struct entry entries[BERTH_NEWCOMERS_MAX];
	struct rank_slot rank_slots[BERTH_NEWCOMERS_MAX];
};

struct shm_list {
	struct waiting_list list;
	struct endpoint endpoint;
	struct rendezvous rendezvous;
	struct shared_list *shared;
	int marker; /* by which processes without the kernel module find a list in it, or -1 */
	bool is_named_in_module;
	bool is_created_here;
};

static struct shared_list *shared_of(struct waiting_list *list)
{
	return container_of(list, struct shm_list, list)->shared;
}

static int shm_read(struct waiting_list *list, struct newcomer *newcomers)
{
	const struct shared_list *shared = shared_of(list);
	int count = 0;

	for (int i = 0; i < BERTH_NEWCOMERS_MAX; i++) {
		uint64_t word = load_acquire(&shared->entries[i].word);
		struct newcomer newcomer = { .ticket = word & ~STATE_MASK,
					     .rank = load_relaxed(&shared->entries[i].rank) };

		if ((word & STATE_MASK) != ENTRY_WAITING ||
		    !rank_slot_is_taken(&shared->rank_slots[i]) || !is_valid_newcomer(&newcomer))
			continue;
		if (newcomers)
			newcomers[count] = newcomer;
		count++;
	}
	return count;
}

static struct entry *find_entry(struct shared_list *shared, uint64_t ticket)
{
	for (int i = 0; i < BERTH_NEWCOMERS_MAX; i++)
		if ((load_acquire(&shared->entries[i].word) & ~STATE_MASK) == ticket &&
		    rank_slot_is_taken(&shared->rank_slots[i]))
			return &shared->entries[i];
	return NULL;
}

static bool change_state(struct entry *entry, uint64_t ticket, enum entry_state from, uint64_t to)
{
	uint64_t word = ticket | from;

	return compare_exchange(&entry->word, &word, to);
}

/* Every rank answers, and the first one counts. */
static void shm_answer(struct waiting_list *list, uint64_t ticket,
		       const struct invitation *invitation)
{
	struct entry *entry = find_entry(shared_of(list), ticket);

	if (!entry || !change_state(entry, ticket, ENTRY_WAITING, ticket | ENTRY_ANSWERING))
		return;
	entry->invitation = *invitation;
	change_state(entry, ticket, ENTRY_ANSWERING, ticket | ENTRY_ANSWERED);
	bell_ring(&shared_of(list)->bell, EVENT_ARRIVAL);
}

static bool shm_has(struct waiting_list *list, uint64_t ticket)
{
	return find_entry(shared_of(list), ticket);
}

static void shm_remove(struct waiting_list *list, uint64_t ticket)
{
	struct entry *entry = find_entry(shared_of(list), ticket);

	for (int state = ENTRY_WAITING; entry && state <= ENTRY_ANSWERED; state++)
		change_state(entry, ticket, state, 0);
	bell_ring(&shared_of(list)->bell, EVENT_ARRIVAL);
}

static void shm_close(struct waiting_list *list, bool inherited)
{
	struct shm_list *own = container_of(list, struct shm_list, list);

	if (!inherited) {
		berth_service_stop(&own->endpoint.service, 0);
		berth_private_fd_close(own->marker);
	}
	berth_endpoint_close(&own->endpoint, inherited);
	free(own);
}

static const struct waiting_list_ops shm_ops = { shm_read, shm_answer, shm_has, shm_remove,
						 shm_close };

static bool has_name_in_module(const struct shm_list *own)
{
	struct berth_ioc_region region;

	return endpoint_is_adopted(&own->endpoint) &&
	       !berth_dev_describe(own->endpoint.arena.access.holder, NULL, &region) &&
	       region.state & BERTH_STATE_NAMED;
}

static size_t list_bytes(void)
{
	return align_up(sizeof(struct shared_list), berth_page_bytes());
}

static int create_list(struct endpoint *endpoint)
{
	int ret =
		berth_arena_create(&endpoint->arena, "berth-newcomers", list_bytes(), list_bytes());

	if (ret)
		return ret;
	memcpy(endpoint->arena.fixed.data, &stamp, sizeof(stamp));
	return berth_endpoint_adopt(endpoint, RENDEZVOUS_JOB)
		       ?: berth_server_publish(endpoint->server, endpoint->arena.access.memfd);
}

static int attach_list(struct endpoint *endpoint, const char *title)
{
	struct access *access = &endpoint->arena.access;
	int ret = berth_endpoint_check_stamp(endpoint, &stamp, title)
			  ?: berth_arena_map_fixed(&endpoint->arena, list_bytes());

	endpoint->server = access->server;
	access->server = NULL;
	return ret ?: endpoint->server ? berth_server_resume(endpoint->server, access->memfd) : 0;
}

static int name_list(struct rendezvous *rendezvous, const struct berth_comm_opts *opts, int number)
{
	char group[BERTH_NAME_MAX + 1];
	int ret;

	snprintf(group, sizeof(group), "%.*s+newcomers%.0d", BERTH_NAME_MAX - 11, opts->group ?: "",
		 number % 10);
	ret = berth_rendezvous_init(rendezvous, RENDEZVOUS_JOB, opts->job, group, opts->key,
				    opts->socket_dir);
	rendezvous->shares_name = true;
	return ret;
}

static int open_list(const struct berth_comm_opts *opts, int number, struct shm_list **out)
{
	struct shm_list *own = calloc(1, sizeof(*own));
	struct endpoint *endpoint;
	int ret;

	if (!own)
		return fail_no_memory();
	own->list.ops = &shm_ops;
	own->marker = -1;
	endpoint = &own->endpoint;
	ret = berth_endpoint_init(endpoint, false, &(int64_t){ 0 })
		      ?: name_list(&own->rendezvous, opts, number);
	ret = ret
		      ?: berth_rendezvous_join(&own->rendezvous, berth_deadline(ANSWER_NS),
					       &endpoint->server, &endpoint->arena.access);
	own->is_created_here = endpoint->server;
	if (!ret)
		ret = own->is_created_here ? create_list(endpoint)
					   : attach_list(endpoint, own->rendezvous.title);
	if (ret) {
		shm_close(&own->list, false);
		return ret;
	}
	own->shared = (struct shared_list *)endpoint->arena.fixed.data;
	own->is_named_in_module = endpoint_is_adopted(endpoint) &&
				  (!endpoint->server || berth_server_holder(endpoint->server) >= 0);
	if (own->is_named_in_module)
		own->marker = berth_marker_open(&own->rendezvous);
	*out = own;
	return 0;
}

static int skip_list(struct origin *origin)
{
	struct rendezvous rendezvous;
	int ret = name_list(&rendezvous, &origin->opts, origin->skipped_lists);

	if (!ret)
		origin->probes[origin->skipped_lists++] = berth_rendezvous_probe(&rendezvous);
	return ret;
}

/* There is no probe if the list's creator was stopped before it had published the list. */
static bool is_still_silent(const struct origin *origin, int number)
{
	struct rendezvous rendezvous;
	struct access access;
	int ret;

	if (origin->probes[number] >= 0)
		return berth_await_readable(origin->probes[number], 0);
	if (name_list(&rendezvous, &origin->opts, number))
		return true;
	ret = berth_rendezvous_connect(&rendezvous, 0, &access);
	berth_access_close(&access);
	return ret == -ENOENT || ret == -EAGAIN;
}

/* Stops skipping the lists from the first that has answered. Returns whether there is one. */
static bool unskip_lists(struct origin *origin)
{
	int silent = 0;

	while (silent < origin->skipped_lists && is_still_silent(origin, silent))
		silent++;
	if (silent == origin->skipped_lists)
		return false;
	while (origin->skipped_lists > silent)
		berth_private_fd_close(origin->probes[--origin->skipped_lists]);
	return true;
}

/* In an older module a name ends with its creator, and the admin may remove one from any. */
bool berth_waiting_shm_is_outdated(struct origin *origin, const struct waiting_list *list)
{
	const struct shm_list *own = container_of(list, struct shm_list, list);

	return unskip_lists(origin) || (own->is_named_in_module && !has_name_in_module(own));
}

void berth_waiting_shm_tell_module(const struct waiting_list *list)
{
	berth_marker_find(&container_of(list, struct shm_list, list)->rendezvous, 0);
}

/* It waits only once for each list whose holders are stopped. *@own stays NULL if all are. */
static int open_first_list(struct origin *origin, int64_t deadline, struct shm_list **own)
{
	*own = NULL;
	unskip_lists(origin);
	while (origin->skipped_lists < MAX_NAMED_LISTS) {
		int ret = open_list(&origin->opts, origin->skipped_lists, own);

		if (ret != -ETIMEDOUT || !berth_time_left(deadline))
			return ret;
		ret = skip_list(origin);
		if (ret)
			return ret;
	}
	return 0;
}

int berth_waiting_shm_open(struct origin *origin, struct waiting_list **list)
{
	struct shm_list *own;
	int ret;

	do
		ret = open_first_list(origin, berth_deadline(BERTH_FOREVER), &own);
	while (ret == -EINTR);
	if (own)
		*list = &own->list;
	return ret;
}

/* A newcomer's place on the list. */
struct place {
	struct origin *origin;
	const struct shm_list *own;
	struct entry *entry;
	uint64_t ticket;
	const char *lacks_module; /* who does not use the kernel module, if the other side does */
};

static bool is_removed(void *arg)
{
	const struct place *place = arg;

	return (load_acquire(&place->entry->word) & ~STATE_MASK) != place->ticket;
}

static int poll_answer(void *arg)
{
	const struct place *place = arg;

	if (load_acquire(&place->entry->word) == (place->ticket | ENTRY_ANSWERED))
		return 0;
	if (place->lacks_module)
		return fail(
			-ENODEV,
			"%s does not use the kernel module, so the newcomer and the job cannot meet; give it /dev/berth, or set BERTH_SOCKET_DIR for both",
			place->lacks_module);
	return is_removed(arg) ? -EAGAIN : POLL_AGAIN;
}

static void check_name(void *arg)
{
	struct place *place = arg;
	const struct shm_list *own = place->own;

	if (own->marker >= 0 && berth_marker_take_rank(&own->rendezvous, own->marker) >= 0)
		place->lacks_module = "the running job";
	else if (own->is_created_here && berth_marker_find(&own->rendezvous, -1))
		place->lacks_module = "this process";
	if (berth_waiting_shm_is_outdated(place->origin, &own->list))
		change_state(place->entry, place->ticket, ENTRY_WAITING, 0);
}

static int take_place(struct shm_list *own, const struct arrival *arrival, struct place *place)
{
	struct shared_list *shared = own->shared;
	struct slot_range slot_range = { .rank_slots = shared->rank_slots,
					 .count = BERTH_NEWCOMERS_MAX,
					 .candidates = BERTH_NEWCOMERS_MAX,
					 .reuse_dead = true };
	int ret = berth_random_bytes(&place->ticket, sizeof(place->ticket));

	while (!ret && (ret = berth_endpoint_take_slot(&own->endpoint, slot_range)) == -EBUSY)
		ret = berth_wait_explain(berth_pause(WATCH_TICK_NS, arrival->deadline),
					 "room among the %d newcomers that wait already",
					 BERTH_NEWCOMERS_MAX);
	if (ret)
		return ret;
	place->origin = arrival->origin;
	place->own = own;
	place->ticket &= ~STATE_MASK;
	place->entry = &shared->entries[own->endpoint.service.rank_slot - shared->rank_slots];
	store_relaxed(&place->entry->word, 0);
	store_relaxed(&place->entry->rank, arrival->opts.rank);
	store_release(&place->entry->word, place->ticket | ENTRY_WAITING);
	return 0;
}

static int await_answer(struct shm_list *own, const struct arrival *arrival, struct place *place)
{
	struct waiter waiter = { .bell = &own->shared->bell, .watch = check_name, .owner = place };
	int ret = wait_for(&waiter, EVENT_ARRIVAL, berth_time_left(arrival->deadline), poll_answer,
			   place);

	if (!wait_was_cut(ret))
		return ret;
	/* If a rank has begun to answer, the others count on this process. */
	waiter.ignores_signals = true;
	if (!change_state(place->entry, place->ticket, ENTRY_WAITING, 0) &&
	    !wait_for(&waiter, EVENT_ARRIVAL, ANSWER_NS, poll_answer, place))
		return 0;
	berth_wait_explain(ret, "the ranks of job \"%s\" to grow", arrival->opts.job);
	berth_error_append("; if they joined at an address, set BERTH_ADDRESS to it");
	berth_rendezvous_explain_isolation(&own->rendezvous);
	return ret;
}

int berth_waiting_shm_attempt(struct arrival *arrival)
{
	struct place place = { 0 };
	struct join_watch watch = { is_removed, &place };
	struct shm_list *own;
	int ret = open_first_list(arrival->origin, arrival->deadline, &own);

	if (ret)
		return ret;
	if (!own)
		return fail(-EHOSTUNREACH,
			    "stopped processes hold all %d waiting lists of job \"%s\"; kill them",
			    MAX_NAMED_LISTS, arrival->opts.job);
	ret = take_place(own, arrival, &place) ?: await_answer(own, arrival, &place);
	if (!ret) {
		struct invitation invitation = place.entry->invitation;

		ret = berth_arrival_accept(arrival, &invitation, &watch);
	}
	shm_close(&own->list, false);
	return ret;
}
