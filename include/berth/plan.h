/* SPDX-License-Identifier: MIT */
/*
 * Plans: the route between any two GPUs or NICs, the transport for a pair of ranks, and rings.
 * They follow NCCL's or RCCL's rules and settings, and every choice comes with its reason.
 *
 * A plan is for one host, and stores nothing per rank or per pair. It never changes, so it is
 * thread-safe and survives fork(). GPUs, NICs and nodes are named by their index among the
 * wiring's parts.
 */
#ifndef BERTH_PLAN_H
#define BERTH_PLAN_H

#include <berth/wiring.h>

#ifdef __cplusplus
extern "C" {
#endif

#define BERTH_PLAN_CHANNELS_MAX 64

struct berth_plan;

/* Any fallback is an error. */
#define BERTH_PLAN_STRICT (1U << 0)
/* Plan without relays, proxies and COLLNET, which berth's own transports do not support. */
#define BERTH_PLAN_NATIVE (1U << 1)

struct berth_plan_opts {
	uint32_t size;
	uint32_t flags;
	int32_t hosts; /* find rings over this many identical hosts; by default, no rings */
	int32_t channels; /* how many rings; by default one for each of the best NICs */
};

/*
 * @wiring must outlive the plan. Gives -EINVAL if the wiring is incomplete, or if a setting is
 * malformed.
 */
BERTH_API int berth_plan_create(const struct berth_wiring *wiring,
				const struct berth_plan_opts *opts, struct berth_plan **plan);
BERTH_API void berth_plan_close(struct berth_plan *plan);

struct berth_plan_info {
	uint32_t size;
	uint32_t flags;
	int32_t channels; /* rings */
	int32_t collnet_channels;
	const char *collnet_reason; /* why the job qualifies, or why not */
	const char *fallbacks; /* what was ignored or not proved, a line each; or "" */
};

BERTH_API int berth_plan_get_info(const struct berth_plan *plan, struct berth_plan_info *info);

/* The classes of route. Nearer ones are lower. */
enum berth_reach {
	BERTH_REACH_LOC = 0, /* the same device */
	BERTH_REACH_FABRIC = 1, /* NVL or XGMI */
	BERTH_REACH_NVB = 2, /* NVLink, relayed by a GPU */
	BERTH_REACH_C2C = 3,
	BERTH_REACH_PIX = 4, /* one PCI switch */
	BERTH_REACH_PXB = 5, /* several PCI switches */
	BERTH_REACH_P2C = 6, /* C2C, and then PCI */
	BERTH_REACH_PXN = 7, /* NVLink to a proxy GPU, and then PCI */
	BERTH_REACH_PHB = 8, /* one node's root complex */
	BERTH_REACH_SYS = 9, /* two nodes */
	BERTH_REACH_NET = 10,
};

/* The name that the plan's rules have for @reach, or "?". */
BERTH_API const char *berth_plan_reach_name(const struct berth_plan *plan, enum berth_reach reach);

/* @flags of a route from a GPU to a NIC, and of a connection: GPUDirect RDMA is used. */
#define BERTH_GDR_SEND (1U << 0)
#define BERTH_GDR_RECEIVE (1U << 1)

struct berth_route_info {
	uint32_t size;
	uint32_t flags;
	uint32_t reach; /* enum berth_reach */
	uint32_t wired_reach; /* before the rules diverted it through a node or a proxy */
	double bandwidth; /* of its slowest link; 5000, as in NCCL, if nothing limits it */
	int32_t hops;
	int32_t via; /* the relay, proxy or node that it is diverted through; or BERTH_NO_PART */
};

/* Describes the route between two parts. Each must be a GPU, a NIC or a node that is in use. */
BERTH_API int berth_plan_route(const struct berth_plan *plan, int from, int to,
			       struct berth_route_info *info);

/* @flags: the GPU has no fine-grained memory, without which RCCL's rules refuse P2P. */
#define BERTH_END_COARSE_GRAINED (1U << 0)

/*
 * A rank, as one end of a connection. The caller chooses the ids @host, @process and @memory,
 * which are only compared. For a rank on another host, give the corresponding part of this
 * host, or BERTH_NO_PART.
 */
struct berth_plan_end {
	uint32_t size;
	uint32_t flags;
	int32_t part; /* its GPU; for host memory its node, or BERTH_NO_PART */
	uint32_t reserved;
	uint64_t host;
	uint64_t process;
	uint64_t memory; /* the same for ranks that can share memory */
};

/* The ends are neighbours in the channel's ring, instead of a point-to-point pair. */
#define BERTH_CONNECTION_RING (1U << 0)

struct berth_connection_opts {
	uint32_t size;
	uint32_t flags;
	const char *no_p2p; /* the caller's reason to rule out P2P, such as a failed trial copy */
	const char *no_shm;
	int32_t channel;
	uint32_t reserved;
};

/* In order of preference. */
enum berth_transport {
	BERTH_TRANSPORT_P2P = 0,
	BERTH_TRANSPORT_SHM = 1,
	BERTH_TRANSPORT_NET = 2,
	BERTH_TRANSPORT_COLLNET = 3,
};

/* @flags, beside BERTH_GDR_SEND and BERTH_GDR_RECEIVE. */
#define BERTH_CONNECTION_IS_DIRECT (1U << 2) /* P2P by pointer, in one process; otherwise IPC */
#define BERTH_CONNECTION_IS_FOREIGN (1U << 3) /* a BERTH_PLAN_NATIVE plan chooses otherwise */
#define BERTH_CONNECTION_SHARES_BUFFERS (1U << 4)
/* RCCL may send long messages over the NICs instead. */
#define BERTH_CONNECTION_MAY_USE_NICS (1U << 5)

/* A part that has no role is BERTH_NO_PART, and a text that does not apply is "". */
struct berth_connection_info {
	uint32_t size;
	uint32_t flags;
	uint32_t transport; /* enum berth_transport */
	uint32_t reach; /* enum berth_reach */
	double bandwidth; /* 0 if unknown */
	int32_t relay; /* the GPU that passes P2P traffic on */
	int32_t proxy; /* the GPU whose rank drives the sending NIC; as a rule the sender's own */
	int32_t send_nic;
	int32_t receive_nic; /* if the receiver's host is like this one */
	char reason[256];
	char no_p2p[256]; /* why each better choice was refused */
	char no_shm[256];
	char no_gdr_send[256];
	char no_gdr_receive[256];
	char hazards[1024]; /* ACS and IOMMU settings on a live host's path, a line each */
};

/*
 * Chooses how @from sends to @to. NET is the last resort, and is chosen even if
 * the wiring has no NIC.
 */
BERTH_API int berth_plan_connection(const struct berth_plan *plan,
				    const struct berth_plan_end *from,
				    const struct berth_plan_end *to,
				    const struct berth_connection_opts *opts,
				    struct berth_connection_info *info);

/*
 * Describes how each host reaches the network's reduction on @channel. The field @proxy is the GPU
 * that the traffic goes through.
 */
BERTH_API int berth_plan_collnet(const struct berth_plan *plan, int channel,
				 struct berth_connection_info *info);

/* @flags: no ring has more bandwidth. The search may be cut short on hosts of more than 16 GPUs. */
#define BERTH_RING_IS_WIDEST (1U << 0)

/* A ring visits each host's GPUs in the same order. */
struct berth_ring_info {
	uint32_t size;
	uint32_t flags;
	const int32_t *gpus; /* all that are in use */
	double bandwidth; /* of its slowest route, if no other ring shared it */
	int32_t receive_nic; /* where it enters a host; BERTH_NO_PART if there is one host */
	int32_t send_nic;
};

BERTH_API int berth_plan_ring(const struct berth_plan *plan, int channel,
			      struct berth_ring_info *info);

#ifdef __cplusplus
}
#endif

#endif
