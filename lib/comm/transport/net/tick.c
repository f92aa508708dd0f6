// SPDX-License-Identifier: MIT
/*
 * The periodic tick. It returns to the network thread the connections that the caller no longer
 * polls, and releases short frames that were held back.
 *
 * Waking the thread takes a CPU from some rank. So a caller that is polling does the tick itself
 * and postpones the thread's timer, as long as no connection has to be returned.
 */
#include <sys/timerfd.h>

#include "engine.h"

int berth_tick_open(struct net *net)
{
	net->timer = berth_sock_of(private_fd(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC)));
	if (net->timer.fd < 0 || timerfd_settime(net->timer.fd, 0, &(struct itimerspec){ 0 }, NULL))
		return fail_errno("cannot set up a timerfd");
	return 0;
}

/* Setting the timer also clears an earlier expiry, so it is never read. */
void berth_tick_arm(struct net *net)
{
	struct itimerspec when = { .it_value = { .tv_sec = net->tick_at / BERTH_SEC,
						 .tv_nsec = net->tick_at % BERTH_SEC } };

	if (net->timer_at != net->tick_at)
		timerfd_settime(net->timer.fd, TFD_TIMER_ABSTIME, &when, NULL);
	net->timer_at = net->tick_at;
}

void berth_tick(struct net *net, int64_t now)
{
	for (int i = 0; i < net->active_count; i++) {
		struct connection *connection = net->active[i];

		if (!net->was_polled || !connection->was_active)
			berth_connection_set_polled(connection, false);
		connection->was_active = connection->is_corked = false;
	}
	net->was_polled = false;
	net->tick_at = now + TICK_NS;
}

void berth_tick_postpone(struct net *net)
{
	int64_t now = berth_now_ns();

	if (net->tick_at - now > TICK_NS / 2)
		return;
	for (int i = 0; i < net->active_count; i++)
		if (net->active[i]->is_polled && !net->active[i]->was_active)
			return;
	berth_tick(net, now);
	berth_tick_arm(net);
}
