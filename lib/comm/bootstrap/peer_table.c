// SPDX-License-Identifier: MIT
/* Joining at an address, and finding out which ranks share this rank's memory. */
#include <sodium.h>
#include <stdio.h>
#include <unistd.h>

#include "../transport/net/engine.h"
#include "peer_table.h"

#define DEFAULT_TIMEOUT_MS 10000

struct notice berth_notice_of_loss(int rank, int error)
{
	if (error == -ETIMEDOUT || error == -EHOSTUNREACH || error == -ENETUNREACH)
		return (struct notice){ .kind = NOTICE_SILENT, .rank = rank };
	return (struct notice){ .kind = NOTICE_FAULT, .fault = JOIN_RANK_DIED, .rank = rank };
}

int berth_peer_table_explain(const struct peer_table *peer_table, const struct notice *notice,
			     int cut)
{
	union join_state state = { .fault = notice->fault,
				   .rank = notice->rank,
				   .value = notice->value };
	struct berth_set missing = { 0 };
	char names[256];

	if (notice->kind == NOTICE_FAULT && state.fault >= JOIN_RANK_DIED &&
	    state.fault <= JOIN_OTHER_SIZE)
		return berth_join_explain(peer_table->title, state, (int)notice->ranks);
	if (notice->kind == NOTICE_SILENT)
		return fail(-EHOSTUNREACH,
			    "rank %u fell silent while %s was forming; is it stopped, or cut off?",
			    notice->rank, peer_table->title);
	if (notice->kind == NOTICE_FAILED) {
		berth_launcher_note_loss();
		return fail(-EPIPE, "rank %u could not join %s: %s", notice->rank,
			    peer_table->title, strerror((int)notice->value));
	}
	if (notice->kind != NOTICE_ABSENT || !cut)
		return fail(-EPROTO, "rank 0 of %s sent an invalid notice", peer_table->title);
	for (int rank = 0; rank < peer_table->ranks; rank++)
		if (!(notice->present[rank / 8] >> rank % 8 & 1))
			berth_set_add(&missing, rank);
	berth_name_ranks(&missing, names, sizeof(names));
	return berth_wait_explain(cut, "%s of %d to join %s", names, peer_table->ranks,
				  peer_table->title);
}

/*
 * A region that holds a random number. Ranks that read the same number can share memory. The table
 * of addresses follows it, so that rank 0 sends that only once to each host.
 */
struct probe {
	struct rendezvous_server *server;
	struct arena arena;
};

static int offer_probe(struct probe *probe, size_t bytes)
{
	struct fallbacks unreported = { 0 };
	struct access *access = &probe->arena.access;
	int ret = berth_arena_create(&probe->arena, "berth-probe", bytes, bytes);

	if (!ret)
		ret = berth_random_bytes(probe->arena.fixed.data, sizeof(uint64_t));
	if (!ret)
		ret = berth_hold_adopt(probe->server, RENDEZVOUS_JOB, access->memfd, NULL,
				       &unreported, &access->holder);
	return ret ?: berth_server_publish(probe->server, access->memfd);
}

static int read_probe(struct probe *probe, struct peer_table *peer_table,
		      const struct berth_comm_opts *opts, uint64_t *host)
{
	int64_t deadline = berth_deadline(peer_table->step_ns);
	size_t bytes = align_up(sizeof(*host) + table_bytes(peer_table), berth_page_bytes());
	char session[2 * NAME_BYTES + 1];
	struct rendezvous rendezvous;
	int ret;

	sodium_bin2hex(session, sizeof(session), peer_table->session, NAME_BYTES);
	ret = berth_rendezvous_init(&rendezvous, RENDEZVOUS_JOB, opts->job, session, opts->key,
				    opts->socket_dir);
	if (ret)
		return ret;
	do
		ret = berth_rendezvous_join(&rendezvous, deadline, &probe->server,
					    &probe->arena.access);
	while (ret == -EINTR);
	if (!ret)
		ret = probe->server ? offer_probe(probe, bytes)
				    : berth_arena_map_fixed(&probe->arena, bytes);
	if (ret)
		return ret;
	memcpy(host, probe->arena.fixed.data, sizeof(*host));
	peer_table->shared_table = probe->arena.fixed.data + sizeof(*host);
	return 0;
}

static int open_port(struct net *net, const struct peer_table *peer_table,
		     struct peer_address *peer_address)
{
	const struct address *route = peer_table->route.port ? &peer_table->route : NULL;
	bool loopback = peer_table->join_address.loopback;
	int ret = berth_sock_listen(&net->acceptor.listener, &peer_address->port,
				    loopback ? route : NULL);

	if (ret)
		return fail(ret, "cannot listen for other hosts: %s", strerror(-ret));
	if (!loopback)
		return berth_list_own_addresses(peer_address, route);
	memcpy(peer_address->addresses[peer_address->address_count++], &peer_table->route.ip,
	       sizeof(peer_table->route.ip));
	return 0;
}

/*
 * Reports this rank's failure, or the others would take it for dead. The sockets are empty, so this
 * does not wait.
 */
static void report_failure(const struct peer_table *peer_table, int error)
{
	struct notice notice = { .kind = NOTICE_FAILED, .rank = peer_table->rank, .value = -error };

	for (int rank = 0; rank < peer_table->sock_count; rank++)
		if (peer_table->socks[rank].fd >= 0)
			berth_sock_write(&peer_table->socks[rank], &notice, sizeof(notice), 0);
}

static int swap_peer_addresses(struct net *net, struct peer_table *peer_table,
			       const struct berth_comm_opts *opts, bool shm_disabled)
{
	struct peer_address *peer_address = &peer_table->peer_addresses[peer_table->rank];
	struct probe probe = { .arena.access = NO_ACCESS };
	int ret = shm_disabled ? berth_random_bytes(&peer_address->host, sizeof(peer_address->host))
			       : read_probe(&probe, peer_table, opts, &peer_address->host);

	peer_address->pid = getpid();
	peer_address->node = berth_placement_node(&net->job->endpoint.placement);
	peer_address->shm_disabled = shm_disabled;
	if (!ret)
		ret = open_port(net, peer_table, peer_address);
	if (ret)
		report_failure(peer_table, ret);
	else
		ret = peer_table->rank ? berth_peer_table_fetch(peer_table)
				       : berth_peer_table_publish(peer_table);
	berth_server_close(probe.server);
	berth_arena_close(&probe.arena);
	peer_table->shared_table = NULL;
	return ret;
}

static int read_peer_addresses(struct net *net, const struct peer_table *peer_table)
{
	uint64_t *hosts;

	for (int rank = 0; rank < peer_table->ranks; rank++) {
		const struct peer_address *peer_address = &peer_table->peer_addresses[rank];

		if (!peer_address->address_count || peer_address->address_count > MAX_ADDRESSES)
			return fail(-EPROTO, "rank %d of %s gave %u addresses", rank,
				    peer_table->title, peer_address->address_count);
	}
	hosts = calloc((unsigned int)peer_table->ranks, sizeof(*hosts));
	if (!hosts)
		return fail_no_memory();
	for (int rank = 0; rank < peer_table->ranks; rank++)
		hosts[rank] = peer_table->peer_addresses[rank].host;
	berth_hosts_arrange(&net->job->hosts, peer_table->rank, peer_table->ranks, hosts);
	free(hosts);
	net->credentials = peer_table->credentials;
	memcpy(net->credentials.greeting.name, peer_table->session, NAME_BYTES);
	return 0;
}

int berth_read_step_ns(int64_t *step_ns)
{
	int64_t ms = DEFAULT_TIMEOUT_MS;
	int ret = berth_setting_number(SETTING_NET_TIMEOUT_MS, &ms);

	*step_ns = ms * BERTH_MSEC;
	return ret;
}

static int prepare(struct peer_table *peer_table, const struct rendezvous *rendezvous,
		   const char *address)
{
	const struct berth_ioc_name *name = &rendezvous->name.name;
	unsigned char hash[crypto_hash_sha256_BYTES];
	char text[sizeof(name->text) + 16];
	int ret = berth_read_step_ns(&peer_table->step_ns);

	memcpy(peer_table->title, rendezvous->title, sizeof(peer_table->title));
	peer_table->credentials = (struct credentials){
		.key = rendezvous->key,
		.greeting = { .magic = WIRE_MAGIC,
			      .version = WIRE_VERSION,
			      .rank = peer_table->rank,
			      .ranks = peer_table->ranks },
	};
	crypto_hash_sha256(hash, (const unsigned char *)text,
			   snprintf(text, sizeof(text), "%u %s", name->tag, name->text));
	/* Newcomers use the job's ports, but must not be taken for the ranks of a first join. */
	memcpy(peer_table->credentials.greeting.name,
	       hash + (peer_table->identity->is_for_newcomers ? NAME_BYTES : 0), NAME_BYTES);
	if (!ret)
		ret = berth_join_address_parse(&peer_table->join_address, address, hash);
	if (!ret && !rendezvous->key.is_set)
		return fail(
			-ENOKEY,
			"joining over the network, at %s, takes a key; give all ranks the same BERTH_JOB_KEY or BERTH_JOB_KEY_FILE (\"openssl rand -hex 16\" makes one)",
			address);
	return ret;
}

/*
 * A proxy may forward a port that the user chose, and a router may translate an address. Neither
 * applies to the launcher's address, or to berth's default ports on a host in the same subnet.
 */
static int check_address(const struct peer_table *peer_table, bool is_launchers)
{
	const struct join_address *join_address = &peer_table->join_address;
	enum location location;

	if (join_address->port_count == 1)
		return 0;
	location = berth_join_address_locate(join_address);
	if (location == LOCATION_HERE || (location == LOCATION_REMOTE && !is_launchers))
		return 0;
	return fail(
		-EADDRNOTAVAIL,
		"the ranks of %s look for rank 0 at %.200s, %sbut rank 0 is on another host; set BERTH_ADDRESS to rank 0's host",
		peer_table->title, join_address->hosts,
		is_launchers ? "which their launcher names, " : "");
}

static int build_table(struct net *net, struct peer_table *peer_table,
		       const struct berth_comm_opts *opts, bool shm_disabled)
{
	int ret = 0;

	/* Check that this host has an address, before the other ranks rely on this one. */
	if (!peer_table->join_address.loopback)
		ret = berth_list_own_addresses(&(struct peer_address){ 0 }, NULL);
	if (ret)
		return ret;
	peer_table->peer_addresses = net->peer_addresses;
	ret = peer_table->rank ? berth_peer_table_connect(peer_table)
			       : berth_peer_table_gather(peer_table);
	if (!ret)
		ret = swap_peer_addresses(net, peer_table, opts, shm_disabled);
	if (!ret)
		ret = read_peer_addresses(net, peer_table);
	if (!ret && peer_table->rank && !berth_setting_text(SETTING_SOCKET_IFNAME))
		berth_peer_address_prefer(&net->peer_addresses[0], &peer_table->server_address);
	return ret;
}

int berth_peer_table_configure(struct peer_table *peer_table)
{
	const struct berth_comm_opts *opts = peer_table->opts;
	struct rendezvous rendezvous;

	return berth_rendezvous_init(&rendezvous, RENDEZVOUS_JOB, opts->job, opts->group, opts->key,
				     opts->socket_dir)
		       ?: prepare(peer_table, &rendezvous, opts->address);
}

int berth_peer_table_init(struct peer_table *peer_table)
{
	int ret = (peer_table->opts->store ? berth_store_prepare(peer_table) : 0)
			  ?: berth_peer_table_configure(peer_table);

	/* The kernel picks the port. */
	if (peer_table->opts->store) {
		peer_table->join_address.ports[0] = 0;
		peer_table->join_address.port_count = 1;
	}
	if (peer_table->identity->listens_everywhere)
		peer_table->join_address.loopback = false;
	return ret;
}

static struct peer_table *create_peer_table(const struct job *job, const struct identity *identity,
					    struct join_deadline *deadline)
{
	int count = job->rank ? 1 : job->ranks;
	struct peer_table *peer_table = calloc(
		1, sizeof(*peer_table) + count * (sizeof(struct sock) + sizeof(struct pollfd)));

	if (!peer_table)
		return NULL;
	peer_table->rank = job->rank;
	peer_table->ranks = job->ranks;
	peer_table->may_span_hosts = identity->may_span_hosts;
	peer_table->deadline = deadline;
	peer_table->sock_count = count;
	peer_table->socks = (struct sock *)(peer_table + 1);
	peer_table->fds = (struct pollfd *)(peer_table->socks + count);
	for (int rank = 0; rank < count; rank++)
		peer_table->socks[rank] = NO_SOCK;
	return peer_table;
}

void berth_peer_table_close(struct peer_table *peer_table)
{
	for (int rank = 0; peer_table && rank < peer_table->sock_count; rank++)
		berth_sock_close(&peer_table->socks[rank]);
	free(peer_table);
}

int64_t berth_peer_table_step_ns(const struct peer_table *peer_table)
{
	return peer_table->step_ns;
}

int berth_peer_table_exchange(struct job *job, struct berth_comm_opts *opts,
			      struct identity *identity, struct join_deadline *deadline,
			      struct peer_table **out)
{
	struct peer_table *peer_table = create_peer_table(job, identity, deadline);
	int ret;

	*out = peer_table;
	if (!peer_table)
		return fail_no_memory();
	peer_table->opts = opts;
	peer_table->identity = identity;
	ret = berth_peer_table_init(peer_table);
	if (!ret && !peer_table->rank)
		ret = check_address(peer_table, identity->address_is_launchers);
	if (!ret)
		ret = berth_net_create(job, opts, peer_table->step_ns);
	if (!ret)
		ret = build_table(job->net, peer_table, opts, identity->shm_disabled);
	if (ret)
		return ret;

	snprintf(identity->group, sizeof(identity->group), "%.100s@%016llx",
		 opts->group ? opts->group : "",
		 (unsigned long long)job->net->peer_addresses[job->rank].host);
	opts->group = identity->group;
	if (job->hosts.count == 1) {
		berth_net_close(job->net, false);
		job->net = NULL;
	}
	return 0;
}
