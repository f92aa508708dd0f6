// SPDX-License-Identifier: MIT
/* Keeping the options of a join, and joining with them again when the job grows. */
#include <stdio.h>

#include "../peer_table.h"
#include "waiting_list.h"

static bool copy_text(const char **text)
{
	return !*text || (*text = strdup(*text));
}

struct origin *berth_origin_create(const struct berth_comm_opts *opts,
				   const struct identity *identity)
{
	struct origin *origin = malloc(sizeof(*origin));
	bool is_whole;

	if (!origin) {
		berth_error_set("out of memory");
		return NULL;
	}
	*origin = (struct origin){ .opts = *opts,
				   .uses_store = opts->store,
				   .listens_everywhere = identity->listens_everywhere,
				   .shm_disabled = identity->shm_disabled };
	pthread_mutex_init(&origin->lock, NULL);
	pthread_mutex_init(&origin->watch_lock, NULL);
	origin->opts.store = NULL;
	origin->opts.address = identity->job_address;
	is_whole = copy_text(&origin->opts.job);
	is_whole &= copy_text(&origin->opts.group);
	is_whole &= copy_text(&origin->opts.key);
	is_whole &= copy_text(&origin->opts.socket_dir);
	is_whole &= copy_text(&origin->opts.address);
	if (is_whole)
		return origin;
	berth_origin_destroy(origin, false);
	berth_error_set("out of memory");
	return NULL;
}

void berth_origin_keep_key(struct origin *origin, const struct identity *identity)
{
	if (!*origin->generated_key)
		memcpy(origin->generated_key, identity->key, sizeof(identity->key));
}

void berth_origin_destroy(struct origin *origin, bool inherited)
{
	if (!origin)
		return;
	if (origin->waiting_list)
		origin->waiting_list->ops->close(origin->waiting_list, inherited);
	for (int i = 0; !inherited && i < origin->skipped_lists; i++)
		berth_private_fd_close(origin->probes[i]);
	free((char *)origin->opts.job);
	free((char *)origin->opts.group);
	free((char *)origin->opts.key);
	free((char *)origin->opts.socket_dir);
	free((char *)origin->opts.address);
	free(origin);
}

void berth_origin_recall(const struct origin *origin, struct berth_comm_opts *opts,
			 struct identity *identity)
{
	*identity = (struct identity){ .listens_everywhere = origin->listens_everywhere,
				       .shm_disabled = origin->shm_disabled,
				       .job_address = origin->opts.address,
				       .is_for_newcomers = true };
	memcpy(identity->key, origin->generated_key, sizeof(identity->key));
	*opts = origin->opts;
	if (*identity->key)
		opts->key = identity->key;
}

int berth_origin_listen(const struct origin *origin, const struct address *route,
			struct sock *listener, struct peer_address *address)
{
	const struct address loopback = {
		.ip.s6_addr = { [10] = 0xff, [11] = 0xff, [12] = 127, [15] = 1 }
	};
	bool is_loopback = origin->opts.address && !origin->listens_everywhere &&
			   berth_net_is_loopback(origin->opts.address);
	int ret;

	*address = (struct peer_address){ 0 };
	berth_sock_close(listener);
	ret = berth_sock_listen(listener, &address->port, is_loopback ? &loopback : NULL);
	if (ret)
		return fail(ret, "cannot listen for the ranks of a grow: %s", strerror(-ret));
	if (!is_loopback)
		return berth_list_own_addresses(address, route);
	memcpy(address->addresses[address->address_count++], &loopback.ip, sizeof(loopback.ip));
	return 0;
}

static struct origin *copy_origin(const struct origin *origin, const struct identity *identity)
{
	struct origin *copy = berth_origin_create(&origin->opts, identity);

	if (copy)
		copy->uses_store = origin->uses_store;
	return copy;
}

int berth_origin_join(const struct origin *origin, const struct invitation *invitation,
		      struct sock *listener, const struct join_watch *watch,
		      struct berth_comm **comm)
{
	struct berth_comm_opts opts;
	struct identity identity;
	struct origin *copy;
	char group[100];
	int64_t step_ns;
	int ret = berth_read_step_ns(&step_ns);

	if (ret)
		return ret;
	if (!joins_by_name(origin) && !invitation->server.address_count)
		return fail(-EPROTO, "the invitation to a grow has no address for its rank 0");
	berth_origin_recall(origin, &opts, &identity);
	copy = copy_origin(origin, &identity);
	snprintf(group, sizeof(group), "%.80s+%016llx", opts.group ?: "",
		 (unsigned long long)invitation->session);
	opts.group = group;
	opts.rank = invitation->rank;
	opts.ranks = invitation->ranks;
	identity.is_for_newcomers = false;
	identity.watch = watch;
	if (!joins_by_name(origin)) {
		size_t length = berth_format_addresses(&invitation->server, identity.address,
						       sizeof(identity.address));

		snprintf(identity.address + length, sizeof(identity.address) - length, ":%u",
			 invitation->server.port);
		opts.address = identity.address;
		identity.listener = listener;
	}
	return berth_join_as(&opts, &identity, copy, step_ns, comm);
}
