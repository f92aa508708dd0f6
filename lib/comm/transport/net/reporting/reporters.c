// SPDX-License-Identifier: MIT
/*
 * Telling every host which ranks have left.
 *
 * Most pairs have no connection that could break. So the lowest living rank of each host, its
 * failure reporter, stays connected to the reporters of some other hosts, its neighbours. It
 * reports the ranks of its own host that have left, and forwards the reports that it receives.
 * Whichever rank learns of a departure marks the departed rank's slot in this host's shared memory,
 * where the other ranks here see it.
 *
 * The hosts form a ring, on which a host's neighbours are those at a distance of 1, 2, 4 and so on
 * in both directions. A reporter also connects to the next living host, so that the survivors stay
 * connected however many hosts are lost.
 *
 * A host that is lost as a whole reports nothing. A broken connection may be the fault of either
 * end, so its neighbours only say that they suspect it. Each host then tries that host itself.
 *
 * While a reporter is stalled, the next rank of its host does its work as a standby, and the
 * neighbours connect to that rank too.
 *
 * The reports also say which communicators a rank has closed, and which peers it has lost although
 * other hosts may still reach them.
 */
#include "../engine.h"

/* Up to this many hosts are all neighbours, and nothing is forwarded. */
#define MOST_FULLY_CONNECTED 8
/* The most hosts other than its neighbours that a reporter tries at one time. Each takes an fd. */
#define MOST_ATTEMPTS 256

/* How a host was lost, from the best to the worst. */
enum loss {
	LOSS_NONE, /* or its ranks have all closed */
	LOSS_DIED,
	LOSS_UNREACHABLE,
};

bool berth_reports_are_forwarded(const struct net *net)
{
	return net->job->hosts.count > MOST_FULLY_CONNECTED;
}

static bool has_left(const struct rank_slot *rank_slot)
{
	return load_acquire(&rank_slot->exit_reason) == EXIT_CLOSED || rank_is_gone(rank_slot);
}

/* The lowest rank of @host that has not left, or -1. This rank counts even while it closes. */
static int reporter_of(const struct net *net, int host)
{
	const struct job *job = net->job;

	host_for_each(rank, &job->hosts, host)
		if (rank == job->rank || !has_left(&job->rank_slots[rank]))
			return rank;
	return -1;
}

/* Whether no lower rank of this host both runs and has not left. */
static bool should_report(const struct net *net)
{
	const struct job *job = net->job;

	for (int place = 0; place < job->hosts.place[job->rank]; place++) {
		int rank = host_rank(&job->hosts, job->hosts.own, place);

		if (!has_left(&job->rank_slots[rank]) && !berth_local_rank_is_stalled(net, rank))
			return false;
	}
	return true;
}

/* The worst that has happened to any rank of @host, as far as this host knows. */
static enum loss loss_on(const struct job *job, int host)
{
	enum loss loss = LOSS_NONE;

	host_for_each(rank, &job->hosts, host) {
		const struct rank_slot *rank_slot = &job->rank_slots[rank];
		int error = rank_is_gone(rank_slot) ? rank_exit_error(rank_slot) : 0;

		if (error == -EHOSTUNREACH)
			return LOSS_UNREACHABLE;
		if (error == -ECONNRESET)
			loss = LOSS_DIED;
	}
	return loss;
}

void berth_reports_note_exit(struct net *net, int rank, enum exit_reason exit_reason,
			     uint32_t last_sequence)
{
	const struct job *job = net->job;
	uint32_t none = 0;

	berth_net_note_gone(net, rank, exit_reason, last_sequence);
	if (compare_exchange(&job->control_blocks[rank].reported_exit, &none, exit_reason + 1))
		berth_net_count_departure(net);
}

void berth_reports_note_suspect(struct net *net, int host, bool is_unreachable)
{
	struct rank_bitmap *suspects =
		&net->reports.of[is_unreachable ? REPORT_UNREACHABLE_HOST : REPORT_DEAD_HOST];

	if (host == net->job->hosts.own || rank_bitmap_has(suspects, host))
		return;
	rank_bitmap_add(suspects, host);
	net->has_new_reports = true;
	berth_net_wake_thread(net);
}

/* A word only ever grows, so it does not matter by which way or how often it arrives. */
void berth_reports_note_lost_peer(struct net *net, int rank, uint32_t word)
{
	const struct job *job = net->job;
	uint32_t *shared = &job->control_blocks[rank].lost_peers[lost_peer_slot(word)];
	uint32_t old = load_relaxed(shared);

	do {
		if (word <= old)
			return;
	} while (!compare_exchange(shared, &old, word));
	fetch_add(&job->header->lost_peers, 1);
	berth_net_count_departure(net);
}

void berth_net_announce_lost_peer(struct job *job, int peer)
{
	struct net *net = job->net;

	for (int slot = 0; slot < LOST_PEER_SLOTS; slot++) {
		uint32_t word = load_relaxed(&job->control_blocks[job->rank].lost_peers[slot]);

		if (word && lost_peer_of(word) == peer)
			return;
	}
	net_lock(net);
	berth_reports_note_lost_peer(net, job->rank, lost_peer_word(++net->announced_peers, peer));
	net_unlock(net);
}

/* Collects the reports that have come about @host, and suspects it if it is lost without one. */
static void collect_forwarded(struct net *net, int host)
{
	const struct job *job = net->job;
	bool all_reported = true;

	host_for_each(rank, &job->hosts, host) {
		if (load_acquire(&job->control_blocks[rank].reported_exit))
			rank_bitmap_add(&net->reports.of[REPORT_EXIT], rank);
		else
			all_reported = false;
	}
	/* A rank that is closing does not wait for reports, so it cannot tell. */
	if (!all_reported && !net->phase && reporter_of(net, host) < 0 && loss_on(job, host))
		berth_reports_note_suspect(net, host, loss_on(job, host) == LOSS_UNREACHABLE);
}

/* The first kind of report of which there may be any. Most jobs have only exits. */
static enum report_kind first_kind(const struct job *job)
{
	if (load_acquire(&job->header->lost_peers))
		return REPORT_LOST_PEER;
	return load_acquire(&job->header->closures) ? REPORT_CLOSURE : REPORT_EXIT;
}

/* For a kind of report that comes before REPORT_EXIT. */
static uint64_t read_slot(const struct job *job, int rank, int kind)
{
	const struct control_block *control_block = &job->control_blocks[rank];

	return kind < REPORT_CLOSURE
		       ? load_acquire(&control_block->lost_peers[kind - REPORT_LOST_PEER])
		       : load_acquire(&control_block->closed[kind - REPORT_CLOSURE]);
}

/* A slot that has changed must be sent again on every connection. */
static void collect_slots(struct net *net, int rank, enum report_kind first)
{
	uint64_t *collected = net->collected_slots + (size_t)rank * REPORT_EXIT;

	for (int kind = first; kind < REPORT_EXIT; kind++) {
		uint64_t word = read_slot(net->job, rank, kind);

		if (word == collected[kind])
			continue;
		collected[kind] = word;
		rank_bitmap_add(&net->reports.of[kind], rank);
		connection_for_each(connection, net)
			if (connection->sent_reports)
				rank_bitmap_remove(&connection->sent_reports->of[kind], rank);
	}
}

static void collect_reports(struct net *net)
{
	const struct job *job = net->job;
	enum report_kind first;

	host_for_each(rank, &job->hosts, job->hosts.own)
		if (rank != job->rank && has_left(&job->rank_slots[rank]))
			rank_bitmap_add(&net->reports.of[REPORT_EXIT], rank);
	for (int host = 0; berth_reports_are_forwarded(net) && host < job->hosts.count; host++)
		if (host != job->hosts.own)
			collect_forwarded(net, host);
	/* These are read last, so that they include all that came before the exits above. */
	first = first_kind(job);
	for (int rank = 0; first < REPORT_EXIT && rank < job->ranks; rank++)
		if (job_is_here(job, rank) || berth_reports_are_forwarded(net))
			collect_slots(net, rank, first);
}

static struct frame describe_exit(const struct job *job, int rank)
{
	const struct control_block *control_block = &job->control_blocks[rank];
	struct frame frame = { .kind = FRAME_GONE, .offset = rank };

	if (job_is_here(job, rank))
		frame.op = load_acquire(&job->rank_slots[rank].exit_reason) == EXIT_CLOSED;
	else
		frame.op = load_acquire(&control_block->reported_exit) == EXIT_CLOSED + 1;
	frame.index = load_relaxed(&control_block->last_sequence);
	frame.value = load_relaxed(&job->header->first_dead);
	return frame;
}

/* Returns false if there is no memory. A host is told nothing about itself. */
static bool send_report(struct connection *connection, enum report_kind kind, int subject)
{
	const struct job *job = connection->net->job;
	int host = kind <= REPORT_EXIT ? job->hosts.of[subject] : subject;
	struct frame frame = { .kind = FRAME_SUSPECT,
			       .op = kind == REPORT_UNREACHABLE_HOST,
			       .offset = host };

	if (kind == REPORT_EXIT)
		frame = describe_exit(job, subject);
	else if (kind < REPORT_CLOSURE)
		frame = (struct frame){ .kind = FRAME_LOST_PEER,
					.index = (uint32_t)read_slot(job, subject, kind),
					.offset = subject };
	else if (kind < REPORT_EXIT)
		frame = berth_closure_describe(job, subject, kind - REPORT_CLOSURE);
	return host == job->hosts.of[connection->peer] ||
	       berth_connection_send(connection, frame, NULL, SEND_LATER);
}

void berth_reports_send_on(struct connection *connection)
{
	const struct net *net = connection->net;
	int first = first_kind(net->job);
	size_t words = div_round_up(net->job->ranks, 64), backlog = connection->backlog;

	if (connection->sent_bye || connection->state == CONNECTION_ENDED)
		return;
	if (!connection->sent_reports)
		connection->sent_reports = calloc(1, sizeof(*connection->sent_reports));
	for (int kind = first; connection->sent_reports && kind < REPORT_KINDS; kind++) {
		struct rank_bitmap *sent = &connection->sent_reports->of[kind];

		for (size_t i = 0; i < words; i++) {
			uint64_t due = net->reports.of[kind].words[i] & ~sent->words[i];

			for (; due; due &= due - 1) {
				int subject = (int)i * 64 + __builtin_ctzll(due);

				if (send_report(connection, kind, subject))
					rank_bitmap_add(sent, subject);
			}
		}
	}
	if (connection->backlog != backlog) {
		connection->is_corked = false;
		berth_connections_flush(&connection, 1);
	}
}

/* A standby asks for reports, since the peer may not have noticed the stall. */
static void ask_for_reports(struct connection *connection)
{
	if (connection->net->is_standby && connection->state == CONNECTION_OPEN &&
	    !connection->sent_standby && !connection->sent_bye)
		connection->sent_standby = berth_connection_send(
			connection, (struct frame){ .kind = FRAME_STANDBY }, NULL, SEND_NOW);
}

static bool has_unreported_death(const struct job *job, int host)
{
	host_for_each(rank, &job->hosts, host)
		if (rank_is_gone(&job->rank_slots[rank]) &&
		    rank_exit_error(&job->rank_slots[rank]) == -ECONNRESET &&
		    !load_acquire(&job->control_blocks[rank].reported_exit))
			return true;
	return false;
}

/*
 * If the peer has stalled, connects to the ranks after it on its host, up to one that answers. If
 * none does, that host cannot report its deaths, and the other hosts must find them by themselves.
 */
static void watch_standbys(struct connection *connection)
{
	struct net *net = connection->net;
	const struct job *job = net->job;
	int host = job->hosts.of[connection->peer];

	ask_for_reports(connection);
	host_for_each(rank, &job->hosts, host) {
		struct connection *next = &net->connections[rank];

		if (rank <= connection->peer || has_left(&job->rank_slots[rank]) ||
		    next->was_refused || next->state == CONNECTION_ENDED)
			continue;
		if (!berth_connection_is_stalled(connection))
			return;
		connection = next;
		berth_connection_request(connection);
		ask_for_reports(connection);
		if (connection->state == CONNECTION_OPEN)
			berth_reports_send_on(connection);
	}
	if (berth_reports_are_forwarded(net) && has_unreported_death(job, host) &&
	    berth_connection_is_stalled(connection))
		berth_reports_note_suspect(net, host, false);
}

static void connect_as_reporter(struct connection *connection)
{
	connection->joins_reporters = true;
	berth_connection_request(connection);
}

/*
 * A host's ranks often die together, and connecting to one reporter after another would take long
 * to show that. So after two deaths, connect to all the rest at once.
 */
static void connect_to_survivors(struct net *net, int host, int reporter)
{
	const struct job *job = net->job;
	int dead = 0;

	host_for_each(rank, &job->hosts, host) {
		const struct rank_slot *shared_slot = &job->rank_slots[rank];

		if (rank < reporter)
			dead += rank_exit_error(shared_slot) == -ECONNRESET;
		else if (dead >= 2 && !has_left(shared_slot))
			connect_as_reporter(&net->connections[rank]);
	}
}

/*
 * Connects to a host that has given no sign of a fault. If a port there refuses, its rank has
 * probably closed, and the report of that is on its way through other hosts. So that report is
 * awaited, and the next rank is tried. Returns the connection, or NULL if no rank is left to try.
 */
static struct connection *watch_healthy_host(struct net *net, int host)
{
	const struct job *job = net->job;

	host_for_each(rank, &job->hosts, host) {
		struct connection *connection = &net->connections[rank];

		if (has_left(&job->rank_slots[rank]) || connection->was_refused)
			continue;
		if (connection->failed_locally) {
			berth_net_note_unreachable(net, host);
			return NULL;
		}
		berth_connection_request(connection);
		berth_reports_send_on(connection);
		watch_standbys(connection);
		return connection;
	}
	return NULL;
}

/* Stays connected to the reporter of @host, and returns the connection. NULL means it has none. */
static struct connection *watch_host(struct net *net, int host)
{
	int reporter = reporter_of(net, host);
	struct connection *connection = reporter < 0 ? NULL : &net->connections[reporter];

	if (!connection || connection->sent_bye)
		return connection;
	/* The report that says why a port is closed may have gone to the stalled rank. */
	if (net->is_standby)
		return watch_healthy_host(net, host);
	/* Without that connection, no departure on that host might ever be reported. */
	if (connection->failed_locally) {
		berth_net_note_unreachable(net, host);
		return NULL;
	}
	if (!net->phase && reporter != host_rank(&net->job->hosts, host, 0))
		connect_to_survivors(net, host, reporter);
	connect_as_reporter(connection);
	berth_reports_send_on(connection);
	watch_standbys(connection);
	return connection;
}

static void watch_neighbour(struct net *net, int host)
{
	if (berth_reports_are_forwarded(net) && !loss_on(net->job, host))
		watch_healthy_host(net, host);
	else
		watch_host(net, host);
}

static void watch_neighbours(struct net *net)
{
	const struct hosts *hosts = &net->job->hosts;
	bool doubles = berth_reports_are_forwarded(net);

	for (int distance = 1; distance <= hosts->count / 2; distance += doubles ? distance : 1) {
		watch_neighbour(net, (hosts->own + distance) % hosts->count);
		watch_neighbour(net, (hosts->own + hosts->count - distance) % hosts->count);
	}
}

/* Watches a host that may have been lost, and returns whether its answer is still awaited. */
static bool try_host(struct net *net, int host, enum loss loss)
{
	struct connection *connection = watch_host(net, host);

	if (!connection || connection->state != CONNECTION_CONNECTING)
		return false;
	if (loss == LOSS_UNREACHABLE)
		berth_connection_shorten_timeout(connection);
	return true;
}

static void try_suspects(struct net *net)
{
	const struct rank_bitmap *dead = &net->reports.of[REPORT_DEAD_HOST];
	const struct rank_bitmap *unreachable = &net->reports.of[REPORT_UNREACHABLE_HOST];
	int attempts = 0;

	for (size_t i = 0; i < div_round_up(net->job->hosts.count, 64); i++) {
		uint64_t suspects = dead->words[i] | unreachable->words[i];

		for (; suspects && attempts < MOST_ATTEMPTS; suspects &= suspects - 1) {
			int host = (int)i * 64 + __builtin_ctzll(suspects);

			attempts += try_host(net, host,
					     rank_bitmap_has(unreachable, host) ? LOSS_UNREACHABLE
										: LOSS_DIED);
		}
	}
}

/*
 * Connects to the next living host on the ring. Hosts are often lost in a row, and trying them in
 * turn would take long. So after a lost host, all are tried at once, up to one that has answered.
 */
static void watch_successor(struct net *net)
{
	const struct job *job = net->job;
	enum loss worst = LOSS_NONE;
	int attempts = 0;

	for (int distance = 1; distance < job->hosts.count && attempts < MOST_ATTEMPTS;
	     distance++) {
		int host = (job->hosts.own + distance) % job->hosts.count;
		enum loss loss = net->phase ? LOSS_NONE : loss_on(job, host);

		if (reporter_of(net, host) < 0) {
			worst = loss > worst ? loss : worst;
		} else if (!worst && !loss) {
			net->successor = watch_healthy_host(net, host);
			if (net->successor)
				return;
		} else if (try_host(net, host, worst) && worst) {
			attempts++;
		} else {
			return;
		}
	}
}

void berth_reports_send(struct net *net, bool has_departures)
{
	const struct job *job = net->job;

	net->successor = NULL;
	if (!should_report(net)) {
		net->is_reporter = false;
		return;
	}
	net->is_standby = reporter_of(net, job->hosts.own) != job->rank;
	if (has_departures || !net->is_reporter)
		collect_reports(net);
	net->is_reporter = true;
	watch_neighbours(net);
	if (berth_reports_are_forwarded(net))
		watch_successor(net);
	if (!net->phase)
		try_suspects(net);
	connection_for_each(connection, net)
		if (connection->peer_is_standby)
			berth_reports_send_on(connection);
}
