// SPDX-License-Identifier: MIT
/*
 * The tick, which gives the thread those connections that the caller has left, and
 * lets short frames go that have waited for company.
 *
 * Waking the thread takes a CPU from some rank. So a caller that spins ticks for itself
 * and puts the thread's timer off, as long as no connection is due to go back.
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

/* Setting it also takes back an expiry, so it is never read. */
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

		if (!net->attended || !connection->busy)
			berth_connection_set_hot(connection, false);
		connection->busy = connection->held = false;
	}
	net->attended = false;
	net->tick_at = now + TICK_NS;
}

void berth_tick_put_off(struct net *net)
{
	int64_t now = berth_now_ns();

	if (net->tick_at - now > TICK_NS / 2)
		return;
	for (int i = 0; i < net->active_count; i++)
		if (net->active[i]->hot && !net->active[i]->busy)
			return;
	berth_tick(net, now);
	berth_tick_arm(net);
}
