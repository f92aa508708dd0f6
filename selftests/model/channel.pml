/* SPDX-License-Identifier: MIT */
/*
 * What a channel adds to the ring (lib/comm/channel): readers that attach while the writer
 * runs, that leave or die, and that take over each other's seats. Messages are inline, since
 * ring.pml has the rest, and each holds its own number.
 *
 * The test sets FIRST_READERS. Three readers come, for two seats.
 */

#define SLOTS 3
#define MESSAGES 4
#define SEATS 2

#define HEAD 1
#define TICKETS 2
#define LIFE(seat) (3 + (seat))
#define CONSUMED(seat) (3 + SEATS + (seat))
#define SEQUENCE(slot) (3 + 2 * SEATS + (slot) % SLOTS)
#define BODY(slot) (3 + 2 * SEATS + SLOTS + (slot) % SLOTS)
#define WORDS (3 + 2 * SEATS + 2 * SLOTS)
#define CPUS 3

bit torn, overwritten, wrong_start;

#include "memory.pml"

byte head, freed;

#define fits (head - freed + 2 <= SLOTS)
#define holds_back(seat) (memory[LIFE(seat)] && memory[CONSUMED(seat)] <= freed)
#define could_free (memory[TICKETS] >= FIRST_READERS && !holds_back(0) && !holds_back(1))

/* With berth_ring_refresh() */
inline berth_channel_consumed()
{
#ifndef NO_FENCES_IN_WRITER
	full_barrier();
#endif
	least = (load(TICKETS) < FIRST_READERS -> 0 : head);
	for (seat : 0 .. SEATS - 1) {
		if
		:: load(LIFE(seat)) -> least = (load(CONSUMED(seat)) < least -> load(CONSUMED(seat)) : least)
		:: else
		fi
	}
	atomic { freed = (least > freed -> least : freed); least = 0; seat = 0 }
}

/* berth_channel_send() */
active proctype writer()
{
	byte cpu = 0, seat, least;

	do
	:: head < MESSAGES && fits ->
		store_relaxed(BODY(head), head + 1); /* publish_inline() */
		atomic { store_release(SEQUENCE(head), head + 1); head++ }
#ifndef NO_FENCES_IN_WRITER
		full_barrier(); /* wake_readers() */
#endif
		store_release(HEAD, head)
	:: head < MESSAGES && !fits ->
		berth_channel_consumed();
		fits || could_free
	:: head == MESSAGES -> break
	od
}

#define ring_has_next (load(SEQUENCE(next)) == next + 1)

inline take_seat()
{
	if
	:: d_step { !memory[LIFE(0)] -> memory[LIFE(0)] = 1; seat = 0 }
	:: d_step { memory[LIFE(0)] && !memory[LIFE(1)] -> memory[LIFE(1)] = 1; seat = 1 }
	fi
}

inline berth_ring_report()
{
	store_release(CONSUMED(seat), next);
	full_barrier()
}

/* A reader must start after every message that was there before it began to attach. */
inline choose_start()
{
#ifndef POSITION_NOT_RESET
	store_relaxed(CONSUMED(seat), 0);
#endif
	d_step { drained -> late = memory[TICKETS] >= FIRST_READERS; memory[TICKETS]++ }
	if
	:: late ->
#ifndef START_BEFORE_SEAT
		next = load(HEAD);
#endif
#ifndef NO_LOOK_PAST_HEAD
		next = next + ring_has_next;
#endif
		d_step { check(before <= next && next <= head, wrong_start) }
	:: else
	fi;
	atomic { before = 0; late = 0 }
	berth_ring_report()
}

#define is_there(number) (memory[SEQUENCE(number)] > (number))

/* berth_channel_acquire() and berth_channel_release(), until it closes or dies. */
active [2] proctype reader()
{
	byte cpu = _pid - CPUS, visits = _pid - CPUS, seat, next, before;
	bit late;

	do
	:: visits ->
		d_step {
			do
			:: is_there(before) -> before++
			:: else -> break
			od;
			skip
		}
#ifdef START_BEFORE_SEAT
		d_step { next = load(HEAD); before = 0 }
#endif
		take_seat();
		choose_start();
		do
		:: is_there(next) ->
			d_step { check(ring_has_next, overwritten) }
			d_step { check(load(BODY(next)) == next + 1, torn); next++ }
			berth_ring_report() /* ring_consume() */
		:: d_step { next == MESSAGES || cpu == 2 -> memory[LIFE(seat)] = 0; visits--; next = 0; seat = 0 }
			break
		od
	:: else -> break
	od
}
