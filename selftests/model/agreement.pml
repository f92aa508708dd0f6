/* SPDX-License-Identifier: MIT */
/*
 * The agreement of lib/comm/bootstrap/recovery/agreement.c and quorum.c, among RANKS ranks. HOSTS has
 * a digit for each, which is its host. A set of ranks is a bit mask.
 *
 * Up to FAULTS faults come at any moment, of the kinds that are defined:
 *
 *   DEATHS  A rank dies. Any of its messages that have not been read may be lost, so it may have
 *           died between two sends.
 *   CUTS    Nothing more passes between two hosts. Their ranks notice at different times.
 *   NAMES   A rank names another, which is running.
 *   STOPS   A rank stops for good. Once all the others are waiting, one of them names it.
 *
 * With WORKING, the ranks begin in a collective that does not end. A rank makes the call only when
 * that fails, or when it names a rank. Without it, all have called at the start.
 *
 * A rank that has returned reads no more messages, and its peers may see it close, or never.
 *
 * All ranks that return a communicator and are alive must have the same members, and no rank may
 * wait for ever. With deaths alone, every survivor must get a communicator that has all survivors.
 */

#define check(holds, flag) flag = !(holds); assert(!flag)

#define OFFERED 1
#define ACCEPTED 2
#define DECIDED 3
#define RELEASED 4
#define RELAYING 5

#define RUNNING 0
#define RETURNED 1
#define FAILED 2
#define DEAD 3
#define STOPPED 4

#define ALL ((1 << RANKS) - 1)
#define bit_of(rank) (1 << (rank))
#define has(set, rank) ((set) >> (rank) & 1)
#define count(set) (has(set, 0) + has(set, 1) + has(set, 2) + has(set, 3))
#define lowest_outside(set) (!has(set, 0) -> 0 : (!has(set, 1) -> 1 : (!has(set, 2) -> 2 : 3)))
#define each(rank) for (rank : 0 .. RANKS - 1)

/* A message is the sender's state in one word. */
#define vote_of(r) (step[r] | excluded[r] << 3 | gone[r] << 7 | plan[r] << 11 | proposer[r] << 15)
#define step_in(vote) ((vote) & 7)
#define excluded_in(vote) ((vote) >> 3 & 15)
#define gone_in(vote) ((vote) >> 7 & 15)
#define plan_in(vote) ((vote) >> 11 & 15)
#define proposer_in(vote) ((vote) >> 15)

/* Two messages can be on their way. A third replaces the second, as sends are merged in the code. */
int first[RANKS * RANKS], second[RANKS * RANKS];
#define pair(from, to) ((from) * RANKS + (to))

byte life[RANKS], step[RANKS], excluded[RANKS], gone[RANKS], plan[RANKS], proposer[RANKS];
byte following[RANKS], accepting[RANKS], knowing[RANKS]; /* what the others have answered */
byte has_left[RANKS], surely_gone[RANKS]; /* the others whose receives have failed */
byte on_host[RANKS], cut_from[RANKS];
byte listed; /* the ranks that their hosts' shared memory lists as left out */
byte told; /* those that have had a notice from another host */
byte working; /* those that are still in the collective */
byte alerted; /* those of them that have had an exclusion notice */
bit closes; /* whether the ranks that have returned close the communicator */
byte faults;
bit disagreement, survivor_lost;

hidden byte i, j, doubted;
hidden int vote, before, start;

#define coordinator lowest_outside(excluded[self])
#define others (ALL & ~excluded[self] & ~bit_of(self))
#define has_proposed (step[self] >= ACCEPTED && proposer[self] == self)
#define answered (step[self] >= DECIDED -> knowing[self] : (has_proposed -> accepting[self] : following[self]))
#define awaited (coordinator == self -> (others & ~answered) : bit_of(coordinator))

inline exclude(set)
{
	if
	:: step[self] == DECIDED && has((set) & ~bit_of(self), coordinator) -> step[self] = RELAYING
	:: else
	fi;
	excluded[self] = excluded[self] | (set) & ~bit_of(self)
}

inline take_vote()
{
	if
	:: !has(excluded[self], from) || step_in(vote) >= DECIDED ->
		i = lowest_outside(excluded_in(vote));
		j = excluded_in(vote) & (i == self || step_in(vote) >= DECIDED -> ALL :
					 (gone_in(vote) | bit_of(i) - 1 | on_host[self]));
		exclude(j);
		gone[self] = gone[self] | gone_in(vote) & excluded[self];
		following[self] = following[self] | (i == self) << from;
		accepting[self] = accepting[self] |
				  (step_in(vote) >= ACCEPTED && proposer_in(vote) == self) << from;
		knowing[self] = knowing[self] | (step_in(vote) >= DECIDED) << from;
		if
		:: step_in(vote) >= DECIDED && step[self] < DECIDED ->
			plan[self] = plan_in(vote);
			proposer[self] = proposer_in(vote);
			step[self] = (from == coordinator -> DECIDED : RELAYING)
		:: step_in(vote) == ACCEPTED && step[self] <= ACCEPTED &&
		   (step[self] == OFFERED || proposer_in(vote) > proposer[self]) ->
			plan[self] = plan_in(vote);
			proposer[self] = proposer_in(vote);
			step[self] = ACCEPTED
		:: else
		fi;
		step[self] = (step_in(vote) > DECIDED -> step_in(vote) : step[self])
	:: else
	fi
}

inline note_departures()
{
	j = listed & on_host[self];
	if
#ifdef CLOSED_MEMBER_EXCLUDED
	:: true -> j = j | has_left[self]
#else
	:: step[self] < DECIDED -> j = j | has_left[self]
	:: step[self] == DECIDED && coordinator == self -> j = j | has_left[self] & ~knowing[self]
	:: step[self] == DECIDED && has(has_left[self], coordinator) -> step[self] = RELAYING
	:: else
#endif
	fi;
	j = j | (step[self] >= DECIDED -> (ALL & ~plan[self]) : 0);
	exclude(j);
	gone[self] = gone[self] | excluded[self] & surely_gone[self]
}

inline leave_out_on_host()
{
#ifndef NOT_LEFT_OUT_ON_HOST
	each(i) {
		if
		:: has(excluded[self] & on_host[self], i) && life[i] != DEAD &&
		   !has(has_left[self], i) -> listed = listed | bit_of(i)
		:: else
		fi
	}
#endif
	gone[self] = gone[self] | excluded[self] & on_host[self]
}

#define left (RANKS - count(excluded[self]))
#if defined(NO_QUORUM)
#define has_majority true
#elif defined(TIE_FOR_BOTH)
#define has_majority (2 * left >= RANKS)
#elif defined(DEAD_NOT_COUNTED)
#define has_majority (2 * left + !has(excluded[self], lowest_outside(gone[self])) > RANKS - count(gone[self]))
#else
#define has_majority (2 * left + !has(excluded[self], 0) > RANKS)
#endif
#define has_quorum (has_majority || excluded[self] == gone[self])

/* Finds the ranks in doubt that no rank of their host can leave out. */
inline find_doubted()
{
	doubted = 0;
	each(i) {
		doubted = doubted | (has(excluded[self] & ~gone[self], i) &&
				     !(on_host[i] & ~excluded[self])) << i
	}
}

inline coordinate()
{
	if
	:: step[self] == DECIDED -> step[self] = RELEASED
	:: step[self] == ACCEPTED && has_proposed ->
		excluded[self] = excluded[self] | ALL & ~plan[self] & ~bit_of(self);
		step[self] = (has(plan[self], self) -> DECIDED : RELAYING)
	:: else ->
#ifndef PLAN_NOT_ADOPTED
		plan[self] = (step[self] == ACCEPTED -> plan[self] : (ALL & ~excluded[self]));
#else
		plan[self] = ALL & ~excluded[self];
#endif
		proposer[self] = self;
		step[self] = ACCEPTED
	fi
}

#ifdef NO_RELAY
#define is_relaying false
#else
#define is_relaying (step[self] == RELAYING)
#endif

/* The excluded ranks that other hosts may not see gone by themselves. */
#define unseen_exclusions (on_host[self] == ALL -> 0 : \
			   (excluded[self] & (listed & on_host[self] | ~surely_gone[self] & ~on_host[self])))

inline send_exclusion()
{
#if defined(NO_EXCLUSION_NOTICE)
	skip
#elif defined(EXCLUSION_NOT_FORWARDED)
	alerted = alerted | (unseen_exclusions && coordinator != self -> (working & bit_of(i)) : 0)
#else
	alerted = alerted | (unseen_exclusions -> (working & bit_of(i)) : 0)
#endif
}

inline send_votes()
{
	each(i) {
		if
		:: has(others, i) && life[i] == RUNNING && !has(cut_from[self], i) &&
		   (coordinator == self || is_relaying || (i == coordinator && step[self] != RELEASED)) ->
			send_exclusion();
			if
			:: first[pair(self, i)] -> second[pair(self, i)] = vote_of(self)
			:: else -> first[pair(self, i)] = vote_of(self)
			fi
		:: else
		fi
	}
}

inline stop_working()
{
	working = working & ~bit_of(self);
	alerted = alerted & ~bit_of(self)
}

/* Clears what no longer matters, so that there are fewer states. */
inline end_as(how)
{
	life[self] = how;
	stop_working();
	each(i) { first[pair(i, self)] = 0; second[pair(i, self)] = 0 }
	plan[self] = (how == RETURNED -> plan[self] : 0);
	step[self] = 0; excluded[self] = 0; gone[self] = 0; proposer[self] = 0;
	following[self] = 0; accepting[self] = 0; knowing[self] = 0;
	has_left[self] = 0; surely_gone[self] = 0
}

inline fail()
{
#if !defined(CUTS) && !defined(NAMES) && !defined(STOPS)
	check(false, survivor_lost);
#endif
	end_as(FAILED)
}

inline finish()
{
#ifndef NO_NOTICE
	told = told | excluded[self] & ~gone[self] & ~on_host[self] & ~cut_from[self];
#endif
	each(i) {
		check(life[i] != RETURNED || plan[i] == plan[self], disagreement);
#if !defined(CUTS) && !defined(NAMES) && !defined(STOPS)
		check(life[i] == DEAD || has(plan[self] & ~excluded[self], i), survivor_lost)
#endif
	}
	end_as(RETURNED)
}

#ifdef NO_RELEASE
#define is_done (step[self] >= DECIDED)
#else
#define is_done (step[self] > DECIDED)
#endif

/* The rank's state was @start when it last sent it. */
inline poll_agreement()
{
	do
	:: has(listed | told, self) -> fail(); break
	:: else ->
		before = vote_of(self);
		note_departures();
		leave_out_on_host();
		find_doubted();
		if
		:: step[self] < DECIDED && !has_quorum && doubted -> fail(); break
		:: (step[self] == DECIDED || (step[self] < DECIDED && has_quorum)) &&
		   coordinator == self && !awaited -> coordinate(); leave_out_on_host()
		:: else
		fi;
		if
		:: vote_of(self) != start -> send_votes(); start = vote_of(self)
		:: else
		fi;
		if
		:: is_done && has(plan[self], self) -> finish(); break
		:: is_done && !has(plan[self], self) -> fail(); break
		:: !is_done && vote_of(self) == before -> break
		:: else
		fi
	od;
	skip
}

#define is_running (life[self] == RUNNING)
#define at(peer) ((peer) % RANKS)
#define is_working has(working, self)
#define is_other(peer) (is_running && !is_working && peer < RANKS && peer != self)
#define is_cut(peer) has(cut_from[self], peer)
#define may_notice(peer) (is_other(peer) && !has(has_left[self], peer))

/* A close is seen after the rank's messages. A rank that has failed closes. */
#define has_closed(peer) ((life[at(peer)] == FAILED || (life[at(peer)] == RETURNED && closes)) && \
			  !first[pair(at(peer), self)])

#ifdef CUTS
#define may_cut(peer) (faults < FAULTS && peer < RANKS && peer > self && !has(on_host[self], peer) && !is_cut(peer))
#else
#define may_cut(peer) false
#endif
#ifdef NAMES
#define may_name(peer) (faults < FAULTS && is_running && has(others, peer))
#else
#define may_name(peer) false
#endif

/* The collective fails by itself only for a loss that this rank sees. */
#define sees_loss(peer) (is_working && peer < RANKS && \
			 (is_cut(peer) || life[at(peer)] == DEAD || life[at(peer)] == FAILED))
/* It is enough that one rank gives up on a stopped one. */
#define may_give_up (!is_working || !(running_ranks & ALL & ~working))
#define running_ranks ((life[0] == RUNNING) | (life[1] == RUNNING) << 1 | \
		       (life[at(2)] == RUNNING) << 2 | (life[at(3)] == RUNNING) << 3)

mtype = { message, departure, outage, naming, wake_up, link_cut, death, stop };

#define EVENTS_FROM(peer) \
	:: is_other(peer) && first[pair(at(peer), self)] -> event = message; from = peer \
	:: may_notice(peer) && !is_cut(peer) && (life[at(peer)] == DEAD || has_closed(peer)) -> \
		event = departure; from = peer \
	:: may_notice(peer) && is_cut(peer) -> event = outage; from = peer \
	:: sees_loss(peer) -> event = wake_up \
	:: may_cut(peer) -> faults++; event = link_cut; from = peer \
	:: may_name(peer) -> faults++; event = naming; from = peer \
	:: timeout && is_running && may_give_up && has(others, peer) && life[at(peer)] == STOPPED -> \
		event = naming; from = peer

inline take_event()
{
	start = (is_working -> 0 : vote_of(self));
	if
	:: event == message ->
		vote = first[pair(from, self)];
		first[pair(from, self)] = second[pair(from, self)];
		second[pair(from, self)] = 0;
		take_vote()
	:: event == departure || event == outage ->
		first[pair(from, self)] = 0;
		second[pair(from, self)] = 0;
		has_left[self] = has_left[self] | bit_of(from);
#ifdef CUT_LOOKS_LIKE_DEATH
		event = departure;
#endif
		surely_gone[self] = surely_gone[self] | (event == departure) << from
	:: event == naming -> exclude(bit_of(from))
	:: event == link_cut ->
		each(i) {
			cut_from[i] = cut_from[i] | (has(on_host[self], i) -> on_host[from] : 0) |
				      (has(on_host[from], i) -> on_host[self] : 0)
		}
	:: event == death || event == stop -> end_as((event == death -> DEAD : STOPPED))
	:: else
	fi;
	if
	:: is_running && event != link_cut -> stop_working(); poll_agreement()
	:: else
	fi;
	event = 0;
	from = 0
}

proctype rank(byte self)
{
	mtype event;
	byte from;

end:	atomic {
		if
		EVENTS_FROM(0)
		EVENTS_FROM(1)
		EVENTS_FROM(2)
		EVENTS_FROM(3)
		:: is_running && (has(told | alerted, self) || (listed & on_host[self] & ~excluded[self])) ->
			event = wake_up
#ifdef DEATHS
		:: faults < FAULTS && life[self] <= RETURNED -> faults++; event = death
#endif
#ifdef STOPS
		:: faults < FAULTS && is_running -> faults++; event = stop
#endif
		fi;
		d_step { take_event() }
	}
	goto end
}

#define digit(rank) (HOSTS / (rank == RANKS - 1 -> 1 : (rank == RANKS - 2 -> 10 : (rank == RANKS - 3 -> 100 : 1000))) % 10)

init
{
	byte self;

	atomic {
		if
		:: closes = 1
		:: closes = 0
		fi;
		d_step {
			each(self) {
				each(i) { on_host[self] = on_host[self] | (digit(self) == digit(i)) << i }
				step[self] = OFFERED
			}
#ifdef WORKING
			working = ALL;
#else
			each(self) { send_votes() }
#endif
			skip
		}
		each(self) { run rank(self) }
		self = 0
	}
	/* This is not a valid end state while any rank is still in its call. */
	timeout && !(running_ranks & ALL & ~working)
}
