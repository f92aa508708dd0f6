/* SPDX-License-Identifier: MIT */
/*
 * The GPU behind both stand-in drivers. Its calls return the drivers' codes, and are
 * made between begin_call() and end_call(), which hold its one lock.
 *
 * Device addresses are mapped with no access, so the host faults on them. The bytes lie
 * in a second mapping of a memfd, which other processes can open.
 */
#ifndef BERTH_STAND_IN_MODEL_H
#define BERTH_STAND_IN_MODEL_H

#include <sys/queue.h>
#include <sys/types.h>

#include "gpu/abi/extra.h"
#include "knobs.h"

#pragma GCC visibility push(hidden)

#define MAX_GPUS 8
#define MAX_QUEUES 32
#define GPU_BYTES ((size_t)16 << 30)
#define GRANULE (2 * MIB)

struct queue;

/* A point in a queue's work. */
struct mark {
	struct queue *queue;
	uint64_t ticket;
};

/* A visible GPU, which is also its primary context. */
struct device {
	int ordinal;
	int physical;
	bool active;
	unsigned int peers; /* a bit for each physical GPU that it may address */
	struct queue *queues[MAX_QUEUES];
	struct gpu_stream *legacy;
};

/* What the front end is. */
struct personality {
	bool hip;
	int version;
	int queues;
};

extern const struct personality personality;

/* device.c */

extern pthread_mutex_t lock;
extern struct device devices[MAX_GPUS];
extern int device_count;
extern __thread bool in_callback;

#define knob(name) stand_in_get(KNOB_##name)
void count(enum knob which, int64_t change);

int start_driver(void);
/* Takes the lock whatever it returns. */
int begin_call(void);
int end_call(int code);
/* Waits for all of the GPU's work. Meanwhile every call of another thread blocks. */
void drain_with_context_lock(struct device *device);
/* Evaluates @work unless the driver is in no state for it. */
#define CALL(work) end_call(begin_call() ?: (work))

/* NULL if there is none. */
struct device *find_device(int ordinal);
int activate(struct device *device);
int bus_of(int physical);
int print_bus_id(char *text, int capacity, const struct device *device);
int enable_peer(struct device *device, struct device *peer);
const char *name_of_code(int code);
/* As a GPU's fault does, this ends the process's use of the driver. */
__printf(1, 2) void poison(const char *format, ...);

/* memory.c */

enum kind {
	KIND_ALLOCATED,
	KIND_MANAGED,
	KIND_REGISTERED,
	KIND_OPENED, /* from an IPC handle */
	KIND_MAPPED,
	KIND_RESERVED, /* addresses that mappings may be put in */
	KIND_SPARE, /* addresses that the next allocation of the same size reuses */
};

/* The page before the bytes of device memory, which every process sees. */
struct label {
	uint64_t id; /* 0 once freed */
	uint64_t bytes;
	int physical;
};

struct range {
	LIST_ENTRY(range) link;
	enum kind kind;
	char *address;
	char *backing; /* for registered memory, the host's address */
	size_t bytes;
	uint64_t id;
	struct device *device;
	struct label *label; /* or NULL for host memory */
	off_t offset; /* in the heap */
	ino_t inode; /* of the heap, for memory that was opened */
	struct handle *handle;
	unsigned int access; /* of a mapping: a bit for each physical GPU */
	int opens;
	int busy;
	bool read_only;
};

LIST_HEAD(ranges, range);
extern struct ranges ranges;
extern int heap_fd;

size_t page_bytes(void);
struct range *new_range(enum kind kind, struct device *device, void *address, size_t bytes);
bool map_backing(struct range *range, int fd, off_t offset);
void drop_range(struct range *range);
/* By device address or, if @or_host, by the host address of registered memory too. */
struct range *find_range(const void *address, bool or_host);
struct range *find_base(const void *address, enum kind kind);
char *backing_of(const struct range *range, const void *address);

int allocate(struct device *device, size_t bytes, bool managed, void **address);
int deallocate(void *address);
int register_host(struct device *device, void *base, size_t bytes, bool read_only);
int unregister_host(void *base);
int host_to_device(void *host, void **address);
int allocation_of(const void *address, void **base, size_t *bytes);

/* sharing.c */

int export_ipc(void *address, struct gpu_ipc_handle *handle);
int open_ipc(struct device *device, const struct gpu_ipc_handle *handle, void **address);
int close_ipc(void *address);

struct handle {
	LIST_ENTRY(handle) link;
	int fd;
	struct label label;
	int handle_types; /* those that it can be exported as */
	int references; /* the program's */
	int mappings;
};

int create_handle(struct device *device, size_t bytes, int handle_types, struct handle **handle);
int retain_handle(void *address, struct handle **handle);
int release_handle(struct handle *handle);
int export_handle(struct handle *handle, int *fd);
int import_handle(int fd, struct handle **handle);
int export_to_fabric(struct handle *handle, struct gpu_ipc_handle *fabric);
int import_from_fabric(const struct gpu_ipc_handle *fabric, struct handle **handle);
int reserve_addresses(size_t bytes, void **address);
int free_addresses(void *address, size_t bytes);
int map_handle(void *address, size_t bytes, struct handle *handle);
int unmap_handles(void *address, size_t bytes);
int grant_access(void *address, size_t bytes, struct device *device);

/* work.c */

enum action {
	DO_COPY,
	DO_FILL,
	DO_REDUCE,
	DO_COPY_LIST,
	DO_SUM,
	DO_QUANTISE,
	DO_WAIT,
	DO_WRITE,
	DO_FOLLOW,
	DO_CALL,
	DO_CALLBACK
};

struct work {
	STAILQ_ENTRY(work) link;
	enum action action;
	struct device *device;
	char *to;
	const char *from;
	bool to_pageable;
	bool from_pageable;
	size_t bytes;
	uint64_t value;
	uint64_t mask;
	unsigned int compare;
	struct mark mark;
	void (*call)(void *arg);
	void (*callback)(struct gpu_stream *stream, int code, void *arg);
	struct gpu_stream *stream;
	void *arg;
	union {
		struct gpu_reduction reduction;
		struct gpu_row_sums sums;
		struct gpu_quantisation quantisation;
	};
	struct gpu_copies copies;
};

STAILQ_HEAD(works, work);

/* Checks @work as a driver does when it is queued, and notes which sides are pageable. */
int check_work(struct work *work);
/* These two drop the lock while they sleep, copy or wait. */
void nap(long us);
void do_work(const struct work *work);

/* Whether the GPU's own accesses reach all of it. Only mappings side by side can be crossed. */
bool is_addressable(const struct device *device, const char *address, size_t bytes, bool writing);
/* A kernel's loads from @address, or its stores there. */
void move_for_kernel(struct device *device, void *on_host, const void *address, size_t bytes,
		     bool writing);

/* kernel.c */

int load_module(struct device *device, const void *image, void **module);
int find_kernel(void *module, const char *name, struct gpu_kernel **kernel);
/* @shape has the three sizes of the grid, the three of a block, and the shared memory's. */
int launch_kernel(struct gpu_kernel *kernel, const unsigned int shape[7], struct gpu_stream *stream,
		  void **arguments);
void run_reduction(const struct work *work);
void run_sums(const struct work *work);
void run_quantisation(const struct work *work);
/* It takes the host's addresses, and does not need the lock. */
void run_copy_kernel(uint32_t blocks, void *to, const void *from, size_t bytes);

/* queue.c */

struct queue *take_queue(struct device *device);
void give_queue(struct queue *queue);
struct mark push_work(struct queue *queue, const struct work *work);
bool has_passed(struct mark mark);
/* These drop the lock while they wait. @device may be NULL, for all. */
void await_mark(struct mark mark);
void await_room(struct queue *queue);
void drain(struct device *device);

/* stream.c */

#define MAX_MEMBERS 32

/* How much of each captured stream's work comes before some point. */
struct seen {
	unsigned int work[MAX_MEMBERS];
};

struct gpu_stream {
	LIST_ENTRY(gpu_stream) link;
	struct device *device;
	struct queue *queue;
	struct mark last;
	bool blocking;
	struct capture *capture;
	int member;
	struct seen seen;
};

struct gpu_event {
	LIST_ENTRY(gpu_event) link;
	struct device *device;
	struct mark mark;
	uint64_t capture_id; /* in which it was last recorded, or 0 */
	struct seen seen;
};

LIST_HEAD(streams, gpu_stream);
extern struct streams streams;

/* A default stream is that of @current, which may be NULL. */
int find_stream(struct device *current, struct gpu_stream **stream);
int create_stream(struct device *device, bool blocking, struct gpu_stream **stream);
int destroy_stream(struct gpu_stream *stream);
int query_stream(struct gpu_stream *stream);
/* Queues it whether or not the stream is being captured. */
void run_on(struct gpu_stream *stream, const struct work *work);
int submit(struct gpu_stream *stream, struct work *work);
int create_event(struct device *device, struct gpu_event **event);
int destroy_event(struct gpu_event *event);
int record_event(struct gpu_event *event, struct gpu_stream *stream);
int query_event(struct gpu_event *event);
int wait_event(struct gpu_stream *stream, struct gpu_event *event);

/* graph.c */

int exchange_capture_mode(int *mode);
/* For a call that may wait for the GPU: it fails, and spoils them, where captures forbid it. */
int check_unsafe(void);
/* The same for any use of @stream, if it is a legacy one. */
int check_implicit(struct gpu_stream *stream);
int spoil(struct capture *capture, int code);
/* NULL if it has ended. */
struct capture *find_capture(uint64_t id);
int capture_status(struct gpu_stream *stream, int *status);
int capture_work(struct gpu_stream *stream, const struct work *work);
int capture_record(struct gpu_event *event, struct gpu_stream *stream);
int capture_wait(struct gpu_stream *stream, struct gpu_event *event);
int begin_capture(struct gpu_stream *stream, int mode);
int end_capture(struct gpu_stream *stream, struct graph **graph);
int copy_graph(const struct graph *graph, struct graph **copy);
int launch_graph(const struct graph *graph, struct gpu_stream *stream);
int destroy_graph(struct graph *graph);

/* A stand-in has no use for going on without memory. */
static inline void *must_allocate(size_t bytes)
{
	void *memory = calloc(1, bytes);

	if (!memory)
		abort();
	return memory;
}

#pragma GCC visibility pop

/* The front ends take their prototypes from berth's lists. */
#define ABI_PROTOTYPE(name, suffix, ...) int name##suffix(__VA_ARGS__);

#endif
