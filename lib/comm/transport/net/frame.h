/* SPDX-License-Identifier: MIT */
/* The frames that two ranks exchange after the handshake. WIRE_VERSION covers them too. */
#ifndef BERTH_NET_FRAME_H
#define BERTH_NET_FRAME_H

#include <stdbool.h>
#include <stdint.h>

enum frame_kind {
	FRAME_MESSAGE = 1, /* the next part of a message of @value bytes, whose envelope is @key */
	FRAME_WITHDRAWN, /* discard the unfinished message */
	FRAME_CREDIT, /* carries only @consumed */
	/*
	 * Writes at @offset in the exposure @key, and then applies any @op with @value to signal
	 * @index.
	 */
	FRAME_PUT,
	FRAME_FENCE,
	FRAME_FENCED, /* answers a fence: all frames before it have arrived */
	/* Rank @offset has left, with exit reason @op. The other fields are as in FRAME_BYE. */
	FRAME_GONE,
	/*
	 * The sender closes. @index is its last sequence number, and @value is the first rank known
	 * to have died plus one, or 0. @op is 1 if it asks the receiver to forward its reports.
	 */
	FRAME_BYE,
	FRAME_URGENT, /* the sender has an urgent message, and no credit for it */
	/* Some host has lost host @offset: it was out of reach if @op is 1, and otherwise died. */
	FRAME_SUSPECT,
	FRAME_CLOSURE, /* closure slot @index of rank @offset holds @value */
	FRAME_LOST_PEER, /* rank @offset has added the word @index to its lost peers */
	FRAME_STANDBY, /* the sender reports in place of a stalled rank, and wants all reports */
	FRAME_PING,
	FRAME_PONG, /* answers a ping */
};

/* Such a frame is no reason to wake the caller. */
static inline bool is_ping_or_pong(uint16_t kind)
{
	return kind == FRAME_PING || kind == FRAME_PONG;
}

struct frame {
	uint16_t kind;
	uint16_t op;
	uint32_t index;
	uint32_t bytes; /* of the payload that follows */
	uint32_t reserved;
	uint64_t key;
	uint64_t offset;
	uint64_t value;
	uint64_t consumed; /* credit: the total cost of the messages that the sender has received */
};

/* What a frame of a message costs in credit besides its bytes. It limits empty messages too. */
#define FRAME_COST 64

#endif
