/* SPDX-License-Identifier: MIT */
/* Memory that streams access, and the rules for when it may be freed. */
#ifndef BERTH_COMM_MEMORY_H
#define BERTH_COMM_MEMORY_H

#include <sys/queue.h>

#include "../../../gpu/internal.h"
#include "../job.h"

struct exporter;
struct rank_device;

/* semaphore.c */

/* In @value, this allows every step. No stream writes a higher value to @reached. */
#define ALL_STEPS 0x7fffffffU

/*
 * Registered host memory through which a stream and the host wait for each other. The stream waits
 * until the host raises @value, and reports its own progress in @reached.
 */
struct semaphore {
	/* The list for a copy kernel that follows the wait. The host may fill it in until then. */
	struct gpu_copy copy;
	uint32_t value;
	/* A graph waits on this and @value as one 64-bit word, but resets only @value. */
	uint32_t high_word;
	uint32_t reached;
	uint32_t last; /* what @reached will be when the steps that are queued have run */
	uint32_t delivered; /* the stream sets it when it has copied the puts in the list */
	struct gpu *gpu;
	char *address; /* the semaphore's address on that GPU */
	struct semaphore *next; /* among the spare ones or the orphans */
	LIST_ENTRY(semaphore) in_use;
} __attribute__((aligned(CACHE_LINE)));

static inline bool semaphore_is_past(const struct semaphore *semaphore)
{
	return load_acquire(&semaphore->reached) == load_relaxed(&semaphore->last);
}

#define semaphore_address(of, field) ((of)->address + offsetof(struct semaphore, field))

/* Takes a zeroed semaphore, whose @last is ALL_STEPS. No block is released while it is in use. */
int berth_semaphore_take(struct gpu *gpu, struct semaphore **semaphore);
/* Frees a semaphore that no stream will access again. */
void berth_semaphore_give(struct semaphore *semaphore);
/* Frees a semaphore once its stream has written @last to @reached. Until then it is in use. */
void berth_semaphore_orphan(struct semaphore *semaphore);
/* Raises a semaphore permanently and never reuses it, because a graph may still be replayed. */
void berth_semaphore_abandon(struct semaphore *semaphore);
/* Keeps all blocks from being released until @stream has finished the work that it has now. */
void berth_blocks_hold_for_stream(struct gpu *gpu, struct gpu_stream *stream);
/*
 * If no semaphore is in use, runs @fn, during which none can be taken. Returns whether @fn ran.
 * *@soon says whether all those in use are orphans.
 */
bool berth_semaphores_when_idle(void (*fn)(void), bool *soon);
/*
 * The same, if no stream has work for any semaphore. Requests and graphs may have semaphores that
 * are idle. A graph may be launched at any time, so hold no lock that its release would need.
 */
bool berth_semaphores_when_quiet(void (*fn)(void));

/* block.c */

struct mapping;

/* Records in shared memory which ranks map a block, so that the block outlives their mappings. */
struct refcounts {
	uint32_t offered; /* nonzero while the block may be mapped; a freed page reads as zero */
	/* By the rank's place on the host: 0, or its number in the job plus one. */
	uint16_t open[BERTH_HOST_RANKS_MAX];
};

/* A block owns every resource whose field is set. */
struct block {
	char *data;
	char *address; /* of @data for the GPU, if the GPU can reach it */
	size_t bytes;
	struct gpu *gpu;
	void *registered;
	void *allocated;
	struct mapping *mapping;
	bool is_callers; /* it maps memory that the caller on another rank is going to free */
	struct berth_region *region;
	struct extent extent;

	struct extent refcounts;
	int place; /* this rank's index in the reference counts */
	/* The owner maps the rank slots to see who has died, even after its worker is closed. */
	struct extent rank_slots;
	size_t first_rank_slot;
	int ranks;
	struct block *next;
};

int berth_block_allocate(struct gpu *gpu, size_t bytes, bool zeroed, struct block **block);
/* Creates a registered region on the GPU's node. Its fallbacks are added to the worker's. */
int berth_block_pin(const struct rank_device *device, size_t bytes, struct block **block);
/* Makes a new mapping of a range of the arena. It is not yet registered. */
int berth_block_map(struct arena *arena, uint64_t offset, size_t bytes, struct block **block);
/* Allocates the pages of such a mapping, on the GPU's node. */
int berth_block_populate(const struct rank_device *device, const struct block *block);
/* Registers the pages that hold the block with the driver. */
int berth_block_register(struct block *block, struct gpu *gpu);
/*
 * Marks a block for release. A sweep releases it when no peer maps it and the process has no op in
 * flight, since the driver would wait for that op's stream. Accepts NULL.
 */
void berth_block_retire(struct block *block);
/*
 * Releases the retired blocks. It waits up to @timeout_ns for the streams of orphaned semaphores.
 */
void berth_blocks_sweep(int64_t timeout_ns);
/*
 * A sweep releases nothing while a graph or a request exists. If much has been retired, this
 * releases it provided that no stream has work for those. Hold no lock.
 */
void berth_blocks_limit(void);
/*
 * The owner of a window's memory may free it once its peers have closed the window, but the driver
 * forbids that while it is mapped. This releases such mappings. It waits a limited time for the
 * process's streams, and logs a warning if that is not enough. Hold no lock.
 */
void berth_blocks_unmap_callers(void);
/* The same, without waiting. Returns whether a mapping is left for which a barrier should wait. */
bool berth_blocks_delay_barrier(void);
/* Logs a warning, and lets barriers ignore the mappings that are left. */
void berth_blocks_release_barrier(void);
/* Whether a close has left mappings behind. */
bool berth_blocks_are_overdue(void);
/* Tries to release those, without waiting for the streams. Hold no lock. */
void berth_blocks_unmap_overdue(void);
/* Whether a retired block still maps the arena at @offset or, if that is 0, anywhere. */
bool berth_device_maps(uint64_t offset);

/* staging.c: registered host memory for single ops */

struct staging {
	char *data;
	char *address; /* of @data for the GPU */
	size_t bytes;
	struct slab *slab;
};

/*
 * Needs the job's lock, and may release it meanwhile. Returns -ENOSPC, without an error message, if
 * it needs a new slab and @may_grow is false.
 */
int berth_staging_take(struct rank_device *device, size_t bytes, bool may_grow,
		       struct staging *staging);
/* Like berth_staging_take(), for a caller that does not hold the lock. */
int berth_staging_take_unlocked(struct rank_device *device, size_t bytes, struct staging *staging);
/* Accepts an empty @staging. */
void berth_staging_give(struct staging *staging);
void berth_staging_close(struct rank_device *device);

/* share.c: passing memory to another rank of the host */

enum share_kind {
	SHARE_NONE, /* the export failed, so only the same process can use it */
	SHARE_IPC,
	SHARE_MAPPED, /* VMM memory; the fd that is passed is a socket to its exporter */
	SHARE_REGION,
};

/* Tells another rank how to map some memory. It lies in shared memory. */
struct descriptor {
	uint32_t kind; /* enum share_kind */
	uint16_t platform; /* enum berth_platform */
	uint16_t is_mapped; /* VMM memory, which peer access does not cover */
	uint64_t process;
	struct gpu_id gpu;
	uint64_t base, bytes; /* of the region, the allocation, or several mapped ones in a row */
	uint64_t offset; /* where the shared range starts in it */
	uint64_t buffer_id;
	uint64_t refcounts; /* their offset in the arena; 0 if the memory is the caller's */
	union {
		struct gpu_ipc_handle handle;
		struct {
			char name[33], key[33]; /* of the rendezvous that passes the fd */
		};
		char failure[200];
	};
};

/* Passes an fd to the ranks that ask for it, until all have it. */
struct fd_server {
	struct rendezvous_server *server;
	int fd; /* owned by this struct while @server is set */
	struct exporter *exporter; /* or NULL */
};

/* Returns a value that is equal for the ranks of one process, and differs between processes. */
uint64_t berth_process_token(void);
/*
 * Describes device memory. If berth allocated it, @block is its block. It is not an error if the
 * driver refuses to export it; the descriptor then holds the reason.
 */
int berth_share_device(struct job *job, const void *data, size_t bytes, struct block *block,
		       struct descriptor *descriptor, struct fd_server *fd_server);
int berth_share_region(struct job *job, struct berth_region *region, const void *data,
		       struct descriptor *descriptor, struct fd_server *fd_server);
void berth_fd_server_close(struct fd_server *fd_server, bool inherited);
/* Checks the descriptor that @peer has written, and maps @bytes of its memory. */
int berth_share_open(struct job *job, int peer, const struct descriptor *descriptor, bool on_device,
		     size_t bytes, struct block **block);

/* exporter.c: handing out the allocations of mapped memory, which may be thousands */

/* Serves the allocations in the range. *@socket is the clients' end, which the caller owns. */
int berth_exporter_start(char *base, size_t bytes, struct exporter **exporter, int *socket);
/* Accepts NULL. */
void berth_exporter_stop(struct exporter *exporter, bool inherited);
/* Maps all @bytes that the exporter at @socket serves. */
int berth_exporter_import(struct gpu *gpu, int socket, size_t bytes, void **base);

/* mapping.c: the process's mappings of others' device memory, each opened once */

/* @fd is used only for SHARE_MAPPED. */
int berth_mapping_open(struct gpu *gpu, const struct descriptor *descriptor, int fd,
		       struct mapping **mapping, char **base);
void berth_mapping_close(struct mapping *mapping);

#endif
