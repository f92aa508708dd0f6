// SPDX-License-Identifier: MIT
/* Opening, starting and closing the network, and describing how each peer is reached. */
#include <stdio.h>
#include <sys/eventfd.h>

#include "engine.h"

static int allocate(struct net *net, int ranks)
{
	net->scratch = malloc(MAX_TRANSFERS * SCRATCH_BYTES);
	net->peer_addresses = calloc(ranks, sizeof(*net->peer_addresses));
	net->rank_slots =
		aligned_alloc(_Alignof(struct rank_slot), ranks * sizeof(*net->rank_slots));
	net->active = calloc(ranks, sizeof(struct connection *));
	net->readers = calloc(ranks, sizeof(struct connection *));
	net->direct_closures = calloc(ranks, CLOSURE_SLOTS * sizeof(uint64_t));
	net->collected_slots = calloc(ranks, REPORT_EXIT * sizeof(uint64_t));
	/* With these blocks, a rank that runs out of memory can still send one frame at a time. */
	if (!net->scratch || !net->peer_addresses || !net->rank_slots || !net->active ||
	    !net->readers || !net->direct_closures || !net->collected_slots ||
	    !block_pool_reserve(&net->pool, blocks_for_payload(2 * FRAME_STEP_BYTES)))
		return fail_no_memory();
	for (; net->scratch_count < MAX_TRANSFERS; net->scratch_count++)
		net->scratch_buffers[net->scratch_count] =
			net->scratch + net->scratch_count * SCRATCH_BYTES;
	memset(net->rank_slots, 0, ranks * sizeof(*net->rank_slots));
	net->wakeup = berth_sock_of(private_fd(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)));
	return net->wakeup.fd < 0 ? fail_errno("cannot open an eventfd") : berth_tick_open(net);
}

static int open_transports(struct net *net, const struct berth_comm_opts *opts)
{
	struct stream_config config = {
		.job = net->job,
		.opts = opts,
		.poller_name = berth_poller_name(net->poller),
		.has_io_uring = berth_poller_has_io_uring(net->poller),
	};
	int ret = net->config.fallback->open(&config, &net->fallback);

	for (int peer = 0; peer < net->job->ranks; peer++)
		net->connections[peer].stream.context = net->fallback;
	if (ret || !net->config.preferred)
		return ret;
	config.is_required = net->config.requires_preferred;
	ret = net->config.preferred->open(&config, &net->preferred);
	if (net->preferred && net->preferred->transport->frames) {
		net->spare_staging =
			malloc(sizeof(*net->spare_staging) + max_zero_copy_message_part(net));
		return net->spare_staging ? 0 : fail_no_memory();
	}
	if (!ret || config.is_required)
		return ret;
	net->fallback_reason = strdup(berth_last_error());
	return net->fallback_reason ? 0 : fail_no_memory();
}

int berth_net_open(struct job *job, const struct berth_comm_opts *opts, int64_t timeout_ns,
		   const struct net_config *config)
{
	struct net *net = calloc(1, sizeof(*net) + job->ranks * sizeof(struct connection));
	int ret;

	if (!net)
		return fail_no_memory();
	job->net = net;
	net->job = job;
	net->config = *config;
	net->timeout_ns = timeout_ns;
	net->credit = max_size(min_size(64 * MIB / job->ranks, 4 * MIB), 256 * KIB);
	net->wakeup = net->timer = NO_SOCK;
	STAILQ_INIT(&net->pool.blocks);
	pthread_mutex_init(&net->lock, NULL);
	berth_acceptor_init(&net->acceptor, &net->credentials);
	for (int peer = 0; peer < job->ranks; peer++) {
		struct connection *connection = &net->connections[peer];

		*connection = (struct connection){
			.net = net, .peer = peer, .stream.sock = NO_SOCK, .outage = NO_OUTAGE
		};
		STAILQ_INIT(&connection->blocks);
		STAILQ_INIT(&connection->fragments);
	}

	ret = allocate(net, job->ranks);
	if (!ret)
		ret = berth_poller_create(berth_net_watch_count(job->ranks), config->tries_io_uring,
					  &net->poller);
	return ret ?: open_transports(net, opts);
}

int berth_net_start(struct net *net)
{
	struct job *job = net->job;
	int ret;

	for (int peer = 0; peer < job->ranks; peer++) {
		net->rank_slots[peer].pid = net->peer_addresses[peer].pid;
		net->rank_slots[peer].node = net->peer_addresses[peer].node;
	}
	if (net->preferred)
		net->credentials.greeting.features |= net->preferred->transport->feature;
	ret = net->fallback_reason
		      ? berth_fall_back(&job->endpoint.fallbacks, -ENODEV, "%s in place of %s: %s",
					net->config.fallback->medium, net->config.preferred->medium,
					net->fallback_reason)
		      : 0;
	if (ret)
		return ret;

	/* Ranks that share no memory may still share CPUs, as containers do. */
	job->endpoint.waiter.senses_crowding = !job->endpoint.waiter.crowding;
	ret = berth_thread_start(&net->thread, "berth-net", berth_net_thread, net);
	net->started = !ret;
	return ret;
}

void berth_net_leave(struct net *net)
{
	if (!net->started)
		return;
	net_lock(net);
	net->phase = PHASE_FLUSHING;
	net->progressed_at = berth_now_ns();
	berth_net_wake_thread(net);
	net_unlock(net);
	pthread_join(net->thread, NULL);
	net->started = false;
}

static void close_connection(struct connection *connection, bool inherited)
{
	berth_connector_close(connection, inherited);
	if (!inherited) {
		berth_connection_drop_deferred(connection);
		berth_outage_close(&connection->outage);
	}
	if (connection->stream.state)
		transport_of(connection)->disconnect(&connection->stream, inherited);
	if (!inherited)
		berth_sock_close(&connection->stream.sock);
	berth_connection_drop_backlog(connection);
	for (struct queued_fragment *queued = STAILQ_FIRST(&connection->fragments), *next; queued;
	     queued = next) {
		next = STAILQ_NEXT(queued, next);
		free(queued);
	}
	free(connection->sent_reports);
	free(connection->staging);
	free(connection->reservation);
	free(connection->end_reason);
	free(connection->fallback_reason);
	free(connection->reasons[0]);
	free(connection->reasons[1]);
}

static void close_context(struct stream_context *context, bool inherited)
{
	if (context)
		context->transport->close(context, inherited);
}

void berth_net_close(struct net *net, bool inherited)
{
	/* If fork() came while the network thread held the lock, the lists may be half changed. */
	if (!net || (inherited && pthread_mutex_trylock(&net->lock)))
		return;
	if (inherited)
		net_unlock(net);
	for (int peer = 0; peer < net->job->ranks; peer++)
		close_connection(&net->connections[peer], inherited);
	close_context(net->preferred, inherited);
	close_context(net->fallback, inherited);
	berth_poller_close(net->poller, inherited);
	if (!inherited) {
		berth_acceptor_close(&net->acceptor);
		berth_private_fd_close(net->wakeup.fd);
		berth_private_fd_close(net->timer.fd);
	}
	berth_block_pool_free(&net->pool);
	berth_hash_free(&net->exposures);
	free(net->spare_staging);
	free(net->fallback_reason);
	free(net->collected_slots);
	free(net->direct_closures);
	free(net->readers);
	free(net->active);
	free(net->rank_slots);
	free(net->peer_addresses);
	free(net->scratch);
	free(net);
}

void berth_net_wake_thread(struct net *net)
{
	if (!net->wakeup_is_pending)
		eventfd_write(net->wakeup.fd, 1);
	net->wakeup_is_pending = true;
}

void berth_net_explain(const struct link *link)
{
	const struct connection *connection = lock_link(link);

	if (connection->end_reason)
		berth_error_append(": %s", connection->end_reason);
	net_unlock(connection->net);
}

static char *write_reason(const struct connection *connection)
{
	const struct net *net = connection->net;
	const char *no_shm = "the two could not open the same probe region";
	const char *fallback_reason =
		connection->fallback_reason ? connection->fallback_reason : net->fallback_reason;
	char route[200] = "not connected", *reason;
	int length;

	if (net->peer_addresses[connection->peer].shm_disabled ||
	    net->peer_addresses[net->job->rank].shm_disabled)
		no_shm = "BERTH_SHM_DISABLE or NCCL_SHM_DISABLE rules out shared memory";
	if (connection->state == CONNECTION_OPEN)
		transport_of(connection)->describe(&connection->stream, route, sizeof(route));
	if (fallback_reason)
		length = asprintf(&reason, "%s; %s; no %s: %s", no_shm, route,
				  net->config.preferred->name, fallback_reason);
	else
		length = asprintf(&reason, "%s; %s", no_shm, route);
	return length < 0 ? NULL : reason;
}

const char *berth_net_reason(struct link *link)
{
	struct connection *connection = lock_link(link);
	const char *reason;
	char **slot;

	slot = &connection->reasons[connection->state == CONNECTION_OPEN || connection->reasons[1]];
	if (!*slot)
		*slot = write_reason(connection);
	reason = *slot;
	net_unlock(connection->net);
	return reason ? reason : "";
}
