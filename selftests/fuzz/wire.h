/* SPDX-License-Identifier: MIT */
#ifndef BERTH_FUZZ_WIRE_H
#define BERTH_FUZZ_WIRE_H

#include "lib/comm/transport/net/engine.h"

#include "rank.h"

/* Returns the peer's end of a pair of Unix sockets, which stand in for TCP. */
int new_sock(struct sock *sock);

/* Connects to @rank as a peer that has proved the key. Returns the peer's end, or -1. */
int connect_to(const struct rank *rank, uint32_t peer);
/* Does the work of the rank's network thread. */
void serve_network(const struct rank *rank);

void learn_greeting(void);
void try_as_server(struct input input);
void try_as_client(struct input input);
void try_as_listener(struct input input);
void try_as_newcomer(struct input input);
void try_frames(struct input input);
void try_votes(struct input input);

#endif
