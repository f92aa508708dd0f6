/* SPDX-License-Identifier: MIT */
/*
 * A wiring describes a host's GPUs and NICs and the links between them, as a topology file of NCCL
 * or RCCL does. It is read from the live host, from such files, or from both. Each node, switch,
 * GPU or NIC in it is called a part.
 *
 * A wiring never changes, so it is thread-safe and survives fork(). Its lists are walked by index,
 * from 0 until -ENOENT. Bandwidths are in GB/s, in each direction.
 */
#ifndef BERTH_WIRING_H
#define BERTH_WIRING_H

#include <berth/topo.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A part index that means "none". */
#define BERTH_NO_PART (-1)

struct berth_wiring;

/* Any fallback is an error. */
#define BERTH_WIRING_STRICT (1U << 0)
/*
 * On a live host with GPUs, load the driver and NVML, since only they know NVLink and the true
 * order of the GPUs. It is implied once berth has loaded the driver anyway.
 */
#define BERTH_WIRING_ASK_DRIVER (1U << 1)
/* Also keep the live GPUs that this process cannot use. GPU numbers are then not ordinals. */
#define BERTH_WIRING_ALL_GPUS (1U << 2)

/* Both lists end in NULL. Their contents are merged by bus id, and the first value wins. */
struct berth_wiring_opts {
	uint32_t size;
	uint32_t flags;
	const char *const *files; /* paths */
	const char *const *texts; /* contents, as other ranks may send them */
};

/*
 * With no file or text, this is the wiring of @topo's host, with the GPUs that
 * the process may use, corrected by BERTH_TOPO_FILE or else NCCL_TOPO_FILE.
 *
 * Files and texts describe a host by themselves, and @topo may then be NULL. A
 * skeleton, which lists no GPU, is completed from @topo if most of its devices
 * are there. A broken file gives -EINVAL, with its line and the cause.
 *
 * @topo may be closed afterwards.
 */
BERTH_API int berth_wiring_open(const struct berth_topo *topo, const struct berth_wiring_opts *opts,
				struct berth_wiring **wiring);
BERTH_API void berth_wiring_close(struct berth_wiring *wiring);

/* Whose rules apply. A file's version decides that, or the vendor of a live host's GPUs. */
enum berth_rules {
	BERTH_RULES_NCCL = 1,
	BERTH_RULES_RCCL = 2,
};

/* @flags: the devices are those of the host that was given. */
#define BERTH_WIRING_IS_LIVE (1U << 0)
/*
 * @flags: berth cannot tell how the driver numbers this process's GPUs, and @fallbacks says
 * why. The wiring has every GPU that the process may have, and their numbers are not ordinals.
 * @ordinals is then 0 if berth cannot count the driver's GPUs either.
 */
#define BERTH_WIRING_ORDER_IS_UNKNOWN (1U << 1)

struct berth_wiring_info {
	uint32_t size;
	uint32_t flags;
	uint32_t rules; /* enum berth_rules */
	int32_t parts;
	int32_t gpus; /* in use */
	int32_t nics;
	const int32_t *gpu_parts; /* ordered by rank; on a live host, by the driver's ordinals */
	const int32_t *nic_parts; /* by number */
	const char *file; /* the first that was read; or "" */
	const char *lacks; /* why no plan can be made; or "" */
	const char *fallbacks; /* what was left out or assumed, a line each; or "" */
	int32_t ordinals; /* how many GPUs the driver shows: @gpus, unless their order is unknown */
	uint32_t reserved;
};

enum berth_part_kind {
	BERTH_PART_OTHER = 0, /* a skeleton may give nothing but a bus id */
	BERTH_PART_NODE = 1, /* the CPUs and root complexes of a NUMA node */
	BERTH_PART_SWITCH = 2, /* a PCI switch with all its ports */
	BERTH_PART_GPU = 3, /* or a partition or MIG instance, which has its device's bus id */
	BERTH_PART_ADAPTER = 4, /* holds NICs */
	BERTH_PART_NIC = 5, /* one port or interface */
	BERTH_PART_FABRIC = 6, /* all of the host's NVSwitches, as one */
};

/* @flags: plans ignore the part, such as a GPU without a rank or a NIC that is listed twice. */
#define BERTH_PART_IS_UNUSED (1U << 0)
#define BERTH_PART_HAS_GDR (1U << 1) /* GPUDirect RDMA */
#define BERTH_PART_HAS_COLLNET (1U << 2) /* reduction in the network */

/* Parts are listed depth first, so a parent comes before its children. */
struct berth_part_info {
	uint32_t size;
	uint32_t flags;
	uint32_t kind; /* enum berth_part_kind */
	int32_t parent; /* or BERTH_NO_PART */
	int32_t node; /* or BERTH_NO_NODE */
	int32_t number; /* a GPU's place in @gpu_parts, a NIC's device number, or -1 */
	const char *bus_id; /* as in sysfs; a NIC has its adapter's; or "" */
	const char *name; /* a NIC's, a CPU's vendor, or a GPU's architecture; or "" */
	const struct berth_set *cpus; /* of its node; empty if unknown */
	double bandwidth; /* to its parent; 0 if that is no limit */
	uint32_t link_mts; /* of its PCI link; 0 if unknown */
	uint32_t link_width;
};

enum berth_link_kind {
	BERTH_LINK_FABRIC = 0, /* NVLink or XGMI */
	BERTH_LINK_C2C = 1, /* from a GPU to the CPU on its board */
	BERTH_LINK_SWITCHES = 2, /* between two PCI switches */
	BERTH_LINK_NODES = 3,
};

/* A link other than that from a part to its parent. Each direction is listed separately. */
struct berth_link_info {
	uint32_t size;
	uint32_t kind; /* enum berth_link_kind */
	int32_t from;
	int32_t to;
	double bandwidth; /* of all lanes; 0 if the rules put no limit on it */
	int32_t lanes;
	uint32_t reserved;
};

BERTH_API int berth_wiring_get_info(const struct berth_wiring *wiring,
				    struct berth_wiring_info *info);
BERTH_API int berth_wiring_part(const struct berth_wiring *wiring, int index,
				struct berth_part_info *info);
BERTH_API int berth_wiring_link(const struct berth_wiring *wiring, int index,
				struct berth_link_info *info);

/* Writes a topology file that NCCL or RCCL reads, and returns its length as snprintf() does. */
BERTH_API size_t berth_wiring_format(const struct berth_wiring *wiring, char *text,
				     size_t capacity);

#ifdef __cplusplus
}
#endif

#endif
