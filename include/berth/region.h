/* SPDX-License-Identifier: MIT */
/*
 * Regions: memory that processes share.
 *
 * A region is allocated in full when it is created, so touching it never raises SIGBUS. It has
 * no file name and is freed when its last holder closes it or dies.
 *
 * A named region is reserved by its creator and others can attach to it once it is published.
 * The name is visible to the same user in the same IPC and network namespaces. A name with a key
 * is also visible to any process that has that key and can use the kernel module, or the
 * socket folder if one is given.
 *
 * A published name lasts until the last handle that was opened by that name is closed, or its
 * process dies. A persistent one lasts longer. Without the module, or in a socket folder, each such
 * handle has a thread that answers those who attach. A read-only handle then gives only read
 * access, so attaching for writing gives -EACCES once only read-only handles are left.
 *
 * All calls but closing and leaving are thread-safe. A forked child keeps the memory and the
 * handle, but not the name, which stays with the parent. To keep the name too, it attaches by name.
 */
#ifndef BERTH_REGION_H
#define BERTH_REGION_H

#include <berth/set.h>

#ifdef __cplusplus
extern "C" {
#endif

struct berth_region;

enum berth_pages {
	BERTH_PAGES_AUTO = 0, /* transparent huge pages if they are available */
	BERTH_PAGES_SMALL = 1,
	BERTH_PAGES_TRANSPARENT = 2,
	BERTH_PAGES_HUGETLB = 3, /* rounds the size up to the default huge page */
};

/* Any fallback is an error, such as unpinned memory, a node not enforced or another page size. */
#define BERTH_REGION_STRICT (1U << 0)
/* @node is set. Otherwise the calling thread's memory policy decides. */
#define BERTH_REGION_NODE (1U << 1)
/* Spread over @nodes, or over all allowed nodes that have CPUs. */
#define BERTH_REGION_INTERLEAVE (1U << 2)
/* Do not pin the memory. */
#define BERTH_REGION_NO_PIN (1U << 3)
/* When attaching: map it read-only. */
#define BERTH_REGION_READ_ONLY (1U << 4)
/*
 * When creating: the kernel lets only the creator's mapping write, and its copies in forked
 * children. Callers of berth_region_create_or_attach() that do not create the region get it
 * read-only.
 */
#define BERTH_REGION_SINGLE_WRITER (1U << 5)
/*
 * When creating: once published, the module keeps the name and the memory for a restarted
 * process, until some minutes after the last holder has gone. It needs @key.
 */
#define BERTH_REGION_PERSISTENT (1U << 6)

struct berth_region_opts {
	uint32_t size;
	uint32_t flags;
	uint32_t pages; /* enum berth_pages */
	int32_t node;
	const struct berth_set *nodes;
	const char *key; /* 16 characters or more; in a socket folder, default the job's key */
	const char *socket_dir; /* default BERTH_SOCKET_DIR */
};

/*
 * Creates @bytes of zeroed memory. @name may be NULL. Gives -EEXIST if the name is taken, and
 * -ENOMEM if the host or the cgroup does not have enough free memory.
 */
BERTH_API int berth_region_create(const char *name, size_t bytes,
				  const struct berth_region_opts *opts,
				  struct berth_region **region);

/* Lets others attach by name. Call it once the contents are ready. */
BERTH_API int berth_region_publish(struct berth_region *region);

/*
 * Waits for @name to be published. A timeout leaves nothing behind. Gives -ENODEV if it finds that
 * the name is in the kernel module, and this process does not use that.
 */
BERTH_API int berth_region_attach(const char *name, const struct berth_region_opts *opts,
				  int64_t timeout_ns, struct berth_region **region);

/*
 * Attaches to a region by an fd from berth_region_fd(), in any process. The caller keeps @fd. The
 * new handle does not keep the region's name.
 */
BERTH_API int berth_region_attach_fd(int fd, const struct berth_region_opts *opts,
				     struct berth_region **region);

/*
 * Exactly one caller creates the region and gets *@created = 1. It must fill and publish the
 * region. The others wait for that and attach. If the creator closes it or dies before
 * publishing, one of them takes over. A region of another size gives -EINVAL.
 */
BERTH_API int berth_region_create_or_attach(const char *name, size_t bytes, int *created,
					    const struct berth_region_opts *opts,
					    int64_t timeout_ns, struct berth_region **region);

BERTH_API void berth_region_close(struct berth_region *region);

/*
 * To other processes this is the same as closing, but the memory stays mapped until
 * berth_region_close(), which is the only call that may follow. It is for languages that free
 * memory by garbage collection. It is not thread-safe.
 */
BERTH_API void berth_region_leave(struct berth_region *region);

/*
 * Removes a published name from the module, for example to replace a persistent region with
 * new contents. Holders keep the memory.
 */
BERTH_API int berth_region_remove(const char *name, const struct berth_region_opts *opts);

BERTH_API void *berth_region_data(const struct berth_region *region);
BERTH_API size_t berth_region_bytes(const struct berth_region *region);

/* Returns an fd to mmap() or pass on, with no more access than this handle. Do not close it. */
BERTH_API int berth_region_fd(const struct berth_region *region);

#define BERTH_REGION_IS_PINNED (1U << 0)
#define BERTH_REGION_IS_NODE_ENFORCED (1U << 1) /* known to the creator only */
#define BERTH_REGION_IS_READ_ONLY (1U << 2)
#define BERTH_REGION_IS_SEALED (1U << 3) /* only the creator's mapping can write */
#define BERTH_REGION_IS_ADOPTED (1U << 4) /* the module pins it, so it cannot migrate */
#define BERTH_REGION_IS_PERSISTENT (1U << 5)

struct berth_region_info {
	uint32_t size;
	uint32_t flags;
	uint32_t pages; /* enum berth_pages: what this mapping got */
	int32_t node; /* where it was meant to go, or BERTH_NO_NODE */
	uint64_t huge_bytes; /* mapped by huge pages */
	const char *fallbacks; /* what it did not get and why, a line each; or "" */
};

BERTH_API int berth_region_get_info(const struct berth_region *region,
				    struct berth_region_info *info);

/* Asks the kernel how many of the region's bytes lie on @node now. */
BERTH_API int berth_region_placement(const struct berth_region *region, int node, size_t *bytes);

/*
 * Registers the region with the GPU driver, and gives the address at which kernels
 * and stream operations on @gpu reach it. Copies from and to berth_region_data() then
 * no longer block. Closing the region undoes it, and may wait for the GPU's streams.
 * A read-only mapping gives -EOPNOTSUPP unless the driver can register one.
 */
BERTH_API int berth_region_gpu_address(struct berth_region *region, int gpu, void **address);

/*
 * Events. They need the module: on a region that it has not adopted, these give -EOPNOTSUPP. A
 * forked child may call berth_region_ring(), which also wakes its parent, but must attach
 * again before it can wait.
 */

/* What the other holders have done since the last wait, or since attaching. */
struct berth_region_events {
	uint32_t size;
	uint32_t flags;
	uint64_t rings;
	uint64_t departures; /* holders that closed the region */
	uint64_t deaths; /* holders that exited or called exec without closing it */
};

/* Wakes every other holder. What was written before is visible to them. */
BERTH_API int berth_region_ring(struct berth_region *region);

/* Waits for any event, and consumes all pending events. A timeout consumes none. */
BERTH_API int berth_region_wait(struct berth_region *region, struct berth_region_events *events,
				int64_t timeout_ns);

/* Returns an fd that is readable while there are pending events. Do not close it. */
BERTH_API int berth_region_event_fd(const struct berth_region *region);

#ifdef __cplusplus
}
#endif

#endif
