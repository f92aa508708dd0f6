/* SPDX-License-Identifier: MIT */
/*
 * What all transports know about a job: which ranks share a host, and that host's shared memory.
 * The fixed part of the arena has this layout:
 *
 *	header | rank slots | control blocks | reserved | an area for each rank on this host
 *	area:    reserved | a queue from each rank on this host
 *
 * The reserved ranges are for the collectives of the job's first communicator. An area lies on its
 * rank's node. It is sparse: each queue is allocated on first use.
 *
 * Ranks on other hosts have slots and control blocks too, which the network fills in.
 */
#ifndef BERTH_COMM_JOB_H
#define BERTH_COMM_JOB_H

#include "lock.h"
#include "ring.h"

#define JOB_MAGIC UINT64_C(0x626f6a6874726562)
#define JOB_VERSION 2

enum join_fault {
	JOIN_OK,
	JOIN_SERVER_LEFT, /* the rank that created the arena has left, so the others start again */
	JOIN_RANK_DIED,
	JOIN_DUPLICATE,
	JOIN_OTHER_SIZE,
	JOIN_OTHER_VERSION,
	JOIN_NO_MODULE, /* the rank cannot see those that wait in the kernel module */
};

/* The state is one word, so that all ranks agree on whether the job formed or failed. */
union join_state {
	uint64_t word;
	struct {
		uint16_t joined;
		uint16_t fault; /* enum join_fault */
		uint16_t rank; /* the rank at fault */
		uint16_t value; /* the job size or the version that this rank has */
	};
};

/*
 * The layout up to the bell is the same in every release, so that any two releases can report that
 * they are incompatible.
 */
struct job_header {
	struct arena_stamp stamp;
	union join_state state;
	uint32_t ranks;
	struct bell bell;
	uint64_t arena_end;
	uint32_t elsewhere; /* ranks on other hosts */
	uint32_t first_dead; /* the first rank that died, plus one; or 0 */
	uint32_t remote_departures; /* changes when more is known about those on other hosts */
	uint32_t closures; /* changes with the @closed words of any rank */
	uint32_t lost_peers; /* changes with the @lost_peers words of any rank */
};

#define CLOSURE_SLOTS 32
#define LOST_PEER_SLOTS 16

/* The word for a rank's lost @peer. The rank numbers them from 1, and uses its slots in turn. */
static inline uint32_t lost_peer_word(uint32_t number, int peer)
{
	return number * BERTH_RANKS_MAX + peer;
}

static inline int lost_peer_of(uint32_t word)
{
	return (int)(word % BERTH_RANKS_MAX);
}

static inline uint32_t lost_peer_slot(uint32_t word)
{
	return word / BERTH_RANKS_MAX % LOST_PEER_SLOTS;
}

struct control_block {
	uint32_t closures; /* counts the times that a peer has closed a communicator */
	/* The value that the rank passed to berth_job_drain() when it left. */
	uint32_t last_sequence;
	/* For a rank on another host: the exit reason that its own host gave, plus one; or 0. */
	uint32_t reported_exit;
	/* For a rank on another host: it may only seem gone because it has given this host up. */
	uint32_t exit_is_in_doubt;
	uint32_t newcomers; /* the state of the rank's listener for them; 0 if it has none */
	uint32_t has_route; /* whether @route is set, for the leader of another host */
	unsigned char route[16]; /* the address by which this host's leader reached it */
	/* A bit for each rank of this host, by its place, whose queue to this one exists. */
	uint64_t senders[BERTH_HOST_RANKS_MAX / 64] __cacheline_aligned;
	uint32_t gpu_phase; /* how far the rank is in connecting its GPU; 0 if it has none */
	uint64_t host_area; /* the arena offset of its GPU's description and its host FIFOs */
	uint64_t closed[CLOSURE_SLOTS]; /* the large communicators that it has closed; see
					   closures.c */
	/* The latest peers for want of which its collectives have failed, and that may be alive. */
	uint32_t lost_peers[LOST_PEER_SLOTS];
	uint32_t heartbeat; /* advances while its network thread runs */
};

/* A queue consists of its reader's count of consumed slots, followed by a ring. */
#define QUEUE_HEADER_BYTES (2 * (size_t)CACHE_LINE)

/*
 * Ranks that share memory are on one host. A host's lowest rank is its leader, and hosts are
 * numbered in the order of their leaders. This struct is too large for a thread's stack.
 */
struct hosts {
	int count;
	int own;
	int most; /* the largest number of ranks on one host */
	uint16_t of[BERTH_RANKS_MAX]; /* each rank's host */
	uint16_t place[BERTH_RANKS_MAX]; /* each rank's index among those of its host */
	uint16_t ranks[BERTH_RANKS_MAX]; /* all ranks, sorted by host and then by place */
	uint16_t first[BERTH_RANKS_MAX + 1]; /* the index in @ranks of each host's first rank */
};

static inline int host_size(const struct hosts *hosts, int host)
{
	return hosts->first[host + 1] - hosts->first[host];
}

static inline int host_rank(const struct hosts *hosts, int host, int place)
{
	return hosts->ranks[hosts->first[host] + place];
}

#define host_for_each(rank, hosts, host)                                                        \
	for (int at_##rank = (hosts)->first[host], rank;                                        \
	     at_##rank < (hosts)->first[(host) + 1] && ((rank) = (hosts)->ranks[at_##rank], 1); \
	     at_##rank++)

struct link;
struct net;
struct rank_device;
struct transport;

/* A rank's view of its job. */
struct job {
	/* Held for every call of a transport, unless the call's comment says otherwise. */
	struct biased_lock lock;
	int rank, ranks;
	const struct transport *network; /* NULL if all ranks are on this host */
	struct net *net;
	struct rank_device *device; /* NULL if this rank has no GPU */
	struct job_header *header;
	struct rank_slot *rank_slots;
	struct control_block *control_blocks;
	char *reserved;
	size_t reserved_bytes, reserved_area_bytes; /* set these before mapping the job */
	char *areas;
	size_t area_bytes;
	size_t queue_bytes;
	struct ring ring_shape;
	/* The peers on other hosts whose links' slots are marked as gone, or are about to be. */
	uint32_t remote_gone;
	uint32_t in_use_count;
	struct hosts hosts;
	/*
	 * The peers that anything can have been exchanged with: the ranks of this host, and then
	 * those that the network has begun to connect to. The list only grows, and is read without
	 * a lock.
	 */
	uint16_t in_use[BERTH_RANKS_MAX];
	struct link *links[BERTH_RANKS_MAX];
	char *socket_dir; /* the folder of this host's rendezvous, if one was given */
	struct endpoint endpoint;
};

static inline bool job_is_here(const struct job *job, int rank)
{
	return job->hosts.of[rank] == job->hosts.own;
}

static inline void job_add_peer_in_use(struct job *job, int peer)
{
	job->in_use[job->in_use_count] = peer;
	store_release(&job->in_use_count, job->in_use_count + 1);
}

#define peer_for_each_in_use(peer, job)                                                      \
	for (uint32_t at_##peer = 0, peer; at_##peer < load_acquire(&(job)->in_use_count) && \
					   ((peer) = (job)->in_use[at_##peer], 1);           \
	     at_##peer++)

static inline char *job_area(const struct job *job, int rank)
{
	return job->areas + job->hosts.place[rank] * job->area_bytes;
}

static inline char *job_queue(const struct job *job, int from, int to)
{
	return job_area(job, to) + job->reserved_area_bytes +
	       job->hosts.place[from] * job->queue_bytes;
}

/* A bitmap of ranks that only one thread uses at a time. */
struct rank_bitmap {
	uint64_t words[BERTH_RANKS_MAX / 64];
};

static inline bool rank_bitmap_has(const struct rank_bitmap *bitmap, unsigned int rank)
{
	return bitmap->words[rank / 64] >> rank % 64 & 1;
}

static inline void rank_bitmap_add(struct rank_bitmap *bitmap, unsigned int rank)
{
	bitmap->words[rank / 64] |= UINT64_C(1) << rank % 64;
}

static inline void rank_bitmap_remove(struct rank_bitmap *bitmap, unsigned int rank)
{
	bitmap->words[rank / 64] &= ~(UINT64_C(1) << rank % 64);
}

/* locate.c */

/* Returns a number that all ranks of a job that has formed agree on. */
uint64_t berth_job_id(const struct job *job);
/* Returns the pid of @rank in its own namespace. If it is on another host, sets its @address. */
int berth_job_locate(const struct job *job, int rank, unsigned char address[16]);

/* layout.c */

/*
 * Groups the ranks by host. @names has a number for each rank, which is equal for ranks on the same
 * host. It is NULL if all ranks are on one host.
 */
void berth_hosts_arrange(struct hosts *hosts, int rank, int ranks, const uint64_t *names);
/* Maps or creates the fixed part of the arena. The job's hosts must have been arranged. */
int berth_job_map(struct job *job, bool create);

#endif
