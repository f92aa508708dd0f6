/* SPDX-License-Identifier: MIT */
/* GPUs: one table of operations, with the CUDA driver or the HIP runtime behind it. */
#ifndef BERTH_GPU_INTERNAL_H
#define BERTH_GPU_INTERNAL_H

#include <berth/gpu.h>

#include "../core/internal.h"
#include "kernel/arguments.h"

/* The driver's own handles. A NULL stream is the legacy default one. */
struct gpu_stream;
struct gpu_event;
struct gpu_kernel;

/* Handles up to this one stand for a default stream of the current GPU. */
#define LAST_DEFAULT_STREAM 2

/* Identifies a GPU across processes. It has no padding, so it can be sent and compared. */
struct gpu_id {
	uint8_t uuid[16];
	char bus_id[16]; /* as in sysfs; the parts of a partitioned GPU may share it */
};

#define GPU_HAS_VALUES32 (1U << 0) /* wait_value() and write_value() */
#define GPU_HAS_VALUES64 (1U << 1)
#define GPU_CAPTURES_VALUES (1U << 2) /* they can be captured, with fixed values */
#define GPU_HAS_FD_MEMORY (1U << 3) /* mapped memory can be shared by fd; never on HIP */
#define GPU_REGISTERS_READ_ONLY (1U << 4)

/* It lives as long as the process. Only @context and the fields after it ever change. */
struct gpu {
	const struct gpu_ops *ops;
	int ordinal;
	uint32_t features; /* GPU_* */
	struct gpu_id id;
	char name[256];
	char uuid[48];
	uint64_t memory_bytes;
	int capability_major;
	int capability_minor;
	int device; /* the driver's handle */
	void *context; /* the primary context; retained on first use and never released */
	struct gpu_kernel *kernels[GPU_KERNELS]; /* once they are loaded */
	bool waits_checked, kernels_checked; /* a rank has tested that they work */
	bool row_kernels_checked; /* a schedule context has tested those of the exchange */
	uint64_t waits_begun, waits_queued; /* by operations on streams; the first runs ahead */
};

enum gpu_memory {
	GPU_MEMORY_PAGEABLE, /* the driver does not know it, so copies block */
	GPU_MEMORY_REGISTERED, /* host memory that is registered with the driver */
	GPU_MEMORY_DEVICE,
	GPU_MEMORY_MANAGED, /* cannot be exported, or used in wait_value() */
};

enum gpu_export {
	GPU_EXPORT_NONE, /* such as memory from a stream-ordered pool */
	GPU_EXPORT_IPC,
	/* These two are for mapped memory (VMM). */
	GPU_EXPORT_FD,
	GPU_EXPORT_FABRIC,
};

/*
 * @memory is always set. @gpu is set for device and managed memory, and the other fields only
 * for device memory.
 */
struct gpu_pointer {
	enum gpu_memory memory;
	enum gpu_export export; /* the export method to try, which may still fail */
	struct gpu *gpu;
	/*
	 * The allocation that contains the address. A buffer of mapped memory (VMM) may span
	 * several.
	 */
	char *base;
	size_t bytes;
	uint64_t buffer_id; /* differs when an address is reused; 0 if the driver has none */
};

struct gpu_ipc_handle {
	char bytes[64];
};

/* Stands for one allocation of mapped memory. */
struct gpu_mapped_handle {
	int fd; /* a private fd, which keeps the allocation alive; or -1 */
	struct gpu_ipc_handle fabric; /* if there is no fd */
};

enum gpu_compare {
	/* CUDA tests the signed difference and HIP the values. They agree until a value wraps. */
	GPU_WAIT_AT_LEAST = 0,
	GPU_WAIT_EQUAL = 1,
	GPU_WAIT_ANY_BIT = 2,
};

/* A capture that has been invalidated lasts until its owner ends it. */
enum gpu_capture {
	GPU_CAPTURE_NONE = 0,
	GPU_CAPTURE_ACTIVE = 1,
	GPU_CAPTURE_INVALIDATED = 2,
};

/* The state of the thread that berth_gpu_enter() saves and berth_gpu_leave() restores. */
struct gpu_entry {
	int device;
	int capture_mode;
};

/*
 * Each operation returns 0, or a negative errno and an error message that names the driver's
 * call and its code: -EINVAL, -ENOMEM, -EEXIST, -EOPNOTSUPP, -EBUSY for what a capture
 * forbids, -ESHUTDOWN once the driver is unloading at exit, and otherwise -EIO.
 *
 * Those marked "synchronises" may wait for every stream of the GPU, so they hang while one of
 * them is blocked in wait_value().
 */
struct gpu_ops {
	enum berth_platform platform;

	/* Call these four only through the berth_gpu_*() functions below. */
	int (*enter)(struct gpu *gpu, struct gpu_entry *entry);
	void (*leave)(struct gpu *gpu, const struct gpu_entry *entry);
	int (*locate)(const void *address, struct gpu_pointer *pointer);
	int (*stream_ordinal)(struct gpu_stream *stream, int *ordinal);

	/* The rest act on the GPU that was entered: use gpu_call(). */
	int (*alloc)(size_t bytes, void **memory);
	int (*free)(void *memory); /* synchronises */

	/* Registers memory with all GPUs. Overlapping a registered range gives -EEXIST. */
	int (*host_register)(void *base, size_t bytes, bool read_only);
	int (*host_unregister)(void *base); /* synchronises */
	/* Gives this GPU's address for registered host memory. It may differ from @host. */
	int (*host_address)(void *host, void **address);

	/* Registered memory may be given by either address. It blocks as berth_gpu_copy() does. */
	int (*copy)(void *to, const void *from, size_t bytes, struct gpu_stream *stream);
	int (*fill)(void *to, uint8_t byte, size_t bytes, struct gpu_stream *stream);

	int (*stream_create)(struct gpu_stream **stream); /* non-blocking */
	int (*stream_destroy)(struct gpu_stream *stream);
	/* Returns POLL_AGAIN while work remains. It invalidates a capture of @stream. */
	int (*stream_query)(struct gpu_stream *stream);
	int (*stream_capture)(struct gpu_stream *stream, enum gpu_capture *capture);

	int (*event_create)(struct gpu_event **event); /* untimed */
	int (*event_destroy)(struct gpu_event *event);
	/* The event and the stream must both belong to this GPU. */
	int (*event_record)(struct gpu_event *event, struct gpu_stream *stream);
	/* Returns POLL_AGAIN until the event completes. Not for events recorded in a capture. */
	int (*event_query)(struct gpu_event *event);
	/* Holds @stream until the event's last record so far has completed. */
	int (*event_wait)(struct gpu_event *event, struct gpu_stream *stream);

	/*
	 * @address is a device address, aligned to @width, which is 4 or 8 bytes. A wait has
	 * no timeout: it ends only when a matching value is stored. Every observer sees a
	 * write after the stream's earlier writes. Without GPU_CAPTURES_VALUES a stream that
	 * is being captured gives -EBUSY, and the capture goes on.
	 */
	int (*wait_value)(struct gpu_stream *stream, void *address, uint64_t value, size_t width,
			  enum gpu_compare compare);
	int (*write_value)(struct gpu_stream *stream, void *address, uint64_t value, size_t width);

	/*
	 * @base is the start of an allocation, which must outlive every mapping of it. A
	 * handle cannot be opened in the process that exported it, nor, on HIP, in a process
	 * with the same pid in another namespace. Open a handle only once for each GPU, since
	 * only CUDA counts repeated opens.
	 */
	int (*ipc_export)(void *base, struct gpu_ipc_handle *handle);
	int (*ipc_open)(const struct gpu_ipc_handle *handle, void **base);
	int (*ipc_close)(void *base); /* synchronises */

	/* Exports the mapped allocation that @pointer describes. */
	int (*mapped_export)(const struct gpu_pointer *pointer, struct gpu_mapped_handle *handle);
	/* Reserves addresses for allocations that are to lie side by side. */
	int (*mapped_reserve)(size_t bytes, void **base);
	/* Maps all @bytes of an allocation for @gpu, which is entered. The caller keeps the fd. */
	int (*mapped_import)(struct gpu *gpu, const struct gpu_mapped_handle *handle, void *address,
			     size_t bytes);
	/*
	 * Unmaps the first @mapped_bytes of a reservation, and frees it. It does not synchronise,
	 * so no queued work may still use the memory.
	 */
	int (*mapped_release)(void *base, size_t mapped_bytes, size_t reserved_bytes);

	/* For kernels.c. A kernel is never unloaded, and has one argument. Loading synchronises. */
	int (*kernels_load)(const void *image, struct gpu_kernel *kernels[GPU_KERNELS]);
	int (*kernel_launch)(struct gpu_kernel *kernel, uint32_t blocks, void *argument,
			     struct gpu_stream *stream);

	/* For berth_gpu_reach(). */
	int (*can_reach)(const struct gpu *gpu, const struct gpu *peer, bool *can);
	int (*enable_peer)(struct gpu *peer);
};

/* driver.c. The calls that return int load the driver, and give -ENODEV if it is unusable. */

/* Whether the driver is loaded and usable. This does not load it. */
bool berth_gpu_is_loaded(void);
/* Whether BERTH_GPU forbids loading any of the vendors' libraries. It loads nothing. */
bool berth_gpu_is_off(void);
/* Returns the number of GPUs, which is never 0. */
int berth_gpu_count(void);
/* Gives -ENOENT if there is no such ordinal. */
int berth_gpu_get(int ordinal, struct gpu **gpu);
/* Returns NULL if this process does not see the GPU, or has no driver. */
struct gpu *berth_gpu_find(const struct gpu_id *id);
/* Accepts any address. No context is created for a host address. */
int berth_gpu_locate(const void *address, struct gpu_pointer *pointer);
/* Finds a stream's GPU. For a default stream that is the thread's current GPU, or else GPU 0. */
int berth_gpu_of_stream(struct gpu_stream *stream, struct gpu **gpu);

/* The driver must be ready. CUDA's runtime version is 0 unless the program has loaded cudart. */
void berth_gpu_versions(uint32_t *driver_version, uint32_t *runtime_version);

/*
 * Makes @gpu's primary context current, and relaxes the thread's capture mode, so that an
 * allocation or a query here cannot invalidate a capture on another stream. Calls may nest.
 * berth_gpu_leave() restores both, and keeps the thread's error message.
 */
int berth_gpu_enter(struct gpu *gpu, struct gpu_entry *entry);
void berth_gpu_leave(struct gpu *gpu, const struct gpu_entry *entry);

/* Enters the GPU, runs one operation and leaves. For several, enter once and use @gpu->ops. */
#define gpu_call(on, op, ...)                              \
	({                                                 \
		struct gpu *gpu_ = (on);                   \
		struct gpu_entry entry_;                   \
		int ret_ = berth_gpu_enter(gpu_, &entry_); \
		if (!ret_) {                               \
			ret_ = gpu_->ops->op(__VA_ARGS__); \
			berth_gpu_leave(gpu_, &entry_);    \
		}                                          \
		ret_;                                      \
	})

/* calls.c */

/* Logs "cannot @what" if a release failed, unless the process is exiting or was forked. */
void berth_gpu_warn(int ret, const char *what);

/*
 * As berth_gpu_enable_peer(). It is one-way, succeeds for @gpu itself, and does not
 * cover mapped memory (VMM), whose owner grants access.
 */
int berth_gpu_reach(struct gpu *gpu, struct gpu *peer);
/* Only checks that peer access is possible. It creates no context on @peer. */
int berth_gpu_check_reach(struct gpu *gpu, struct gpu *peer);
/* Whether all @bytes are memory of one GPU. @pointer describes @buffer, which is device memory. */
bool berth_gpu_is_allocated(struct gpu_pointer pointer, const char *buffer, size_t bytes);

/*
 * These poll until a deadline, since the drivers' own waits have no timeout. They return 0, or
 * -ETIMEDOUT, -EINTR or the driver's error with an error message.
 */
int berth_gpu_await_event(struct gpu *gpu, struct gpu_event *event, int64_t timeout_ns);
int berth_gpu_await_stream(struct gpu *gpu, struct gpu_stream *stream, int64_t timeout_ns);
/* As berth_gpu_await_stream(), but a signal does not interrupt it. */
int berth_gpu_finish_stream(struct gpu *gpu, struct gpu_stream *stream, int64_t timeout_ns);

/* kernels.c. To launch one, the kernels must be loaded, and the GPU entered. */

/* The first call for a GPU synchronises with all of its streams. */
int berth_gpu_load_kernels(struct gpu *gpu);
int berth_gpu_reduce(struct gpu *gpu, struct gpu_reduction *reduction, struct gpu_stream *stream);
/* Queues the copy kernel. @first is a device address. @expected_bytes only sizes the grid. */
int berth_gpu_copy_list(struct gpu *gpu, const struct gpu_copy *first, size_t expected_bytes,
			struct gpu_stream *stream);
int berth_gpu_sum_rows(struct gpu *gpu, struct gpu_row_sums *sums, struct gpu_stream *stream);
int berth_gpu_quantise(struct gpu *gpu, struct gpu_quantisation *job, struct gpu_stream *stream);

/* nvml.c */

#define GPU_MAX_LINKS 64

/* All the lanes from a GPU to one target. */
struct gpu_link {
	char target[16]; /* its bus id, or "" for a switch that has none */
	int lanes;
	bool barred; /* the driver forbids peer access over it */
};

struct gpu_links {
	const char *bus_id;
	bool known; /* false for a GPU outside the container */
	int capability; /* as 86 for 8.6, or AMD's 90010 for gfx90a; 0 if unknown */
	int count;
	struct gpu_link links[GPU_MAX_LINKS];
	int c2c_lanes;
	unsigned int c2c_mbytes; /* the bandwidth of each C2C lane, in MB/s */
};

/*
 * Fills in each entry, in which only the bus id may be set and the rest must be zero. Returns
 * -ENODEV unless NVML knows all of the GPUs.
 */
int berth_gpu_read_nvlinks(struct gpu_links *gpus, int count);

struct mig_instance {
	char uuid[48]; /* "MIG-" and the rest */
	int64_t bus_id; /* of the GPU that it is a part of */
};

/* Fills in each bus id from its UUID. It asks NVML, and does not load CUDA. */
int berth_gpu_locate_mig(struct mig_instance *instances, int count);

#endif
