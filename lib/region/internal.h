/* SPDX-License-Identifier: MIT */
/* Shared memory, and how processes find it. */
#ifndef BERTH_REGION_INTERNAL_H
#define BERTH_REGION_INTERNAL_H

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <berth/region.h>

#include "../dev/internal.h"
#include "../policy/internal.h"

/* memory.c: mappings of memfds */

struct extent {
	char *data;
	uint64_t offset; /* in the file */
	size_t bytes;
};

/* Returns the size of a transparent huge page. */
size_t berth_huge_page_bytes(void);

/* Maps the file from @extent->offset, at an address aligned to a huge page. No page is touched. */
int berth_memory_map(int fd, struct extent *extent, size_t bytes, bool writable);
/* The same with an explicit page size, for an fd whose page size fstat() does not report. */
int berth_memory_map_aligned(int fd, struct extent *extent, size_t bytes, bool writable,
			     size_t page_bytes);
/* Allocates a page-aligned range of a mapped extent. Returns false and sets errno on failure. */
bool berth_memory_allocate(int fd, const struct extent *extent, size_t at, size_t bytes);
/* Fails if allocating @bytes would trigger the OOM killer. */
int berth_memory_check_room(size_t bytes);
/* The same check, which always reads the limits. *@room gets the bytes left under the tightest. */
int berth_memory_check_limits(size_t bytes, uint64_t *room);
/* The same check for one cgroup, and for the host. *@room gets the host's available bytes. */
int berth_memory_check_group(const struct memory_group *group, size_t bytes);
int berth_memory_check_host(size_t bytes, uint64_t *room);
/* Locks the pages as they are touched and sets *@pinned, or else records a fallback. */
int berth_memory_lock(void *data, size_t bytes, bool *pinned, struct fallbacks *fallbacks);
/* How much of the range this process maps with huge pages. */
size_t berth_memory_huge_bytes(const void *data, size_t bytes);

/* placement.c: choosing the NUMA nodes for memory */

/* A zeroed placement leaves the choice to the calling thread's memory policy. */
struct placement {
	struct berth_topo *topo;
	struct berth_set nodes;
	bool interleave;
	bool soft; /* prefer the node, but use others when it is full */
	bool automatic; /* the caller named no node */
	bool enforced; /* set by berth_placement_apply() */
};

int berth_placement_on_node(struct placement *placement, int node, struct fallbacks *fallbacks);
/* Chooses the node of the caller's CPUs, if they are all on one node. */
int berth_placement_here(struct placement *placement);
int berth_placement_interleave(struct placement *placement, const struct berth_set *nodes,
			       struct fallbacks *fallbacks);
void berth_placement_clear(struct placement *placement);
/* The single node, or BERTH_NO_NODE. */
int berth_placement_node(const struct placement *placement);
/* If the placement's single node has no room for @bytes, sets *@full and records a fallback. */
int berth_placement_check_node(const struct placement *placement, size_t bytes, bool *full,
			       struct fallbacks *fallbacks);
/* Sets the memory policy of the mapped file range. It holds for any process that allocates it. */
int berth_placement_apply(struct placement *placement, void *data, size_t bytes,
			  struct fallbacks *fallbacks);

/* populate.c */

/* Checks for room, applies @placement and allocates every page of a mapped extent. */
int berth_populate(int fd, const struct extent *extent, enum berth_pages pages,
		   struct placement *placement, struct fallbacks *fallbacks);

/* hold.c: handing memory to the kernel module. Without the module, a holder fd is -1. */

struct rendezvous_server;

/* Each fd is a private one, or -1. The module gives no memfd to a read-only client. */
struct access {
	int memfd;
	int holder;
	/* This process's share of a region's socket, which is not serving yet; or NULL. */
	struct rendezvous_server *server;
};

#define NO_ACCESS ((struct access){ .memfd = -1, .holder = -1 })

void berth_access_close(struct access *access);
/* Opens a holder fd, if the module has adopted the memfd. */
int berth_access_find_holder(struct access *access, bool read_only);

/* The low byte of a name's tag in the module. */
enum rendezvous_kind {
	RENDEZVOUS_REGION = 0,
	RENDEZVOUS_JOB = 1,
	RENDEZVOUS_CHANNEL = 2,
};

/*
 * Hands a new memfd to the module, under @server's name if that name is in the module. @server
 * and @persistent may be NULL. *@persistent is cleared if the region cannot be made
 * persistent. The caller must close *@holder even if this fails.
 */
int berth_hold_adopt(const struct rendezvous_server *server, enum rendezvous_kind kind, int memfd,
		     bool *persistent, struct fallbacks *fallbacks, int *holder);
/*
 * Pins allocated pages through @holder, or locks them if there is no module, and sets
 * *@pinned. If that fails it records a fallback.
 */
int berth_hold_pin(int holder, void *data, size_t bytes, bool *pinned, struct fallbacks *fallbacks);
/* The same for a range that every process maps. The creator's pin serves all of them. */
int berth_hold_pin_once(int holder, void *data, size_t bytes, bool *pinned,
			struct fallbacks *fallbacks);

/*
 * arena.c: a sparse memfd that a group of processes allocates from. It has a fixed part at the
 * start, followed by extents that are allocated on demand. So a job needs to pass only one fd,
 * at the start, and no process has to outlive another. A forked child gets neither the fd nor
 * the mappings.
 */

/* An arena opens with this. It stays the same in every release. */
struct arena_stamp {
	uint64_t magic;
	uint32_t version;
	uint32_t features; /* that a peer must know; none yet */
};

struct arena {
	struct access access;
	struct extent fixed;
	uint64_t *end; /* shared, in the fixed part: where the next extent goes */
	struct free_range *free_ranges; /* ranges that this process may reuse, sorted by offset */
};

/* Creates and maps an arena, and allocates its first @committed bytes. */
int berth_arena_create(struct arena *arena, const char *label, size_t fixed_bytes,
		       size_t committed);
/* Maps, or maps again, the first @fixed_bytes of the memfd. */
int berth_arena_map_fixed(struct arena *arena, size_t fixed_bytes);
void berth_arena_close(struct arena *arena);
/* Allocates a range of the fixed part. */
int berth_arena_commit(struct arena *arena, void *data, size_t bytes);
size_t berth_arena_allocated(const struct arena *arena);

/* Reserves a range of offsets, which reads as zero. The caller must still allocate it. */
int berth_arena_claim(struct arena *arena, size_t bytes, uint64_t *offset);
/* Frees the memory of a range, whoever has claimed it. Returns whether the kernel could. */
bool berth_arena_discard(const struct arena *arena, uint64_t offset, size_t bytes);
/* Frees a range that this process has claimed, for reuse. No process may touch it again. */
void berth_arena_release(struct arena *arena, uint64_t offset, size_t bytes);
/* @offset and @bytes may come from a peer: they are checked. */
int berth_extent_map(struct arena *arena, uint64_t offset, size_t bytes, struct extent *extent);
void berth_extent_unmap(struct extent *extent);
/* Drops this process's pins on the extent, and unmaps it. */
void berth_extent_leave(struct arena *arena, struct extent *extent);
/* Drops this process's pin in the module, and keeps the mapping. */
void berth_extent_unpin(struct arena *arena, const struct extent *extent);
/* The same, and also frees the extent's memory for every process. */
void berth_extent_free(struct arena *arena, struct extent *extent);

/* key.c */

#define KEY_BYTES 32

struct key {
	unsigned char bytes[KEY_BYTES]; /* zero if it is not set */
	bool is_set;
};

/* Hashes @given. If that is NULL and @default_to_job_key is set, it reads the job's key. */
int berth_key_read(struct key *key, const char *given, bool default_to_job_key);
/* Writes the key in the module's format, and returns the ioctl flag to pass with it. */
uint32_t berth_key_for_module(const struct key *key, uint8_t *bytes);

/*
 * rendezvous.c, server.c, client.c: passing shared memory to the processes that know its name.
 * The name is kept in the module if possible, and otherwise as a Unix socket. Clients try
 * both.
 *
 * A region's socket is shared. Each client gets the listening socket in the same message as the
 * memory, and then serves it too. So the kernel frees the name when the last holder closes it or
 * dies, and there is no handover during which the name is free.
 */

#define NONCE_BYTES 16
/* Another process always gets this long to answer, even if the deadline is sooner. */
#define ANSWER_NS BERTH_SEC
/* A handshake that takes longer is abandoned, and the client connects again. */
#define HANDSHAKE_NS (2 * BERTH_SEC)

struct rendezvous {
	struct sockaddr_un address;
	socklen_t address_length;
	bool in_folder; /* then only the key is checked; otherwise the uid is too */
	bool in_module;
	bool read_only; /* a client asks only for read access */
	bool shares_name; /* a client becomes a server too */
	uid_t uid; /* the user in the address, which a later setuid() does not change */
	struct key key;
	struct dev_name name;
	char title[2 * BERTH_NAME_MAX + 32]; /* for messages */
};

/* @key and @folder may be NULL. Jobs, and anything in a folder, default to the job's key. */
int berth_rendezvous_init(struct rendezvous *rendezvous, enum rendezvous_kind kind,
			  const char *name, const char *group, const char *key, const char *folder);
const char *berth_rendezvous_kind_name(uint32_t tag);
/* After a failed wait, adds a hint to the error message if peers may be using the module. */
void berth_rendezvous_explain_isolation(const struct rendezvous *rendezvous);

/*
 * A process without the kernel module cannot see a name in it. So the processes that use such a
 * name also listen on marker sockets, which tell that process that it would wait in vain.
 */

/* Returns a private fd that marks the name until it is closed, or -1 if enough others do so. */
int berth_marker_open(const struct rendezvous *rendezvous);
/*
 * Whether the name is marked, and this process cannot see it. Unless @rank is negative, the
 * markers' owners are told that the process with that rank has found them.
 */
bool berth_marker_find(const struct rendezvous *rendezvous, int rank);
/* Returns the rank of a process that has found @marker and has the same key, or -1. */
int berth_marker_take_rank(const struct rendezvous *rendezvous, int marker);

/*
 * The server sends a greeting, the client a request, and the server a reply that carries the
 * fds. The client acknowledges the reply by closing the socket. The magic and the version keep
 * their offsets in every release.
 */
#define RENDEZVOUS_MAGIC UINT64_C(0x7465656d68747262)
#define RENDEZVOUS_VERSION 1

/* The fds that a packet can carry. All but the first are for clients that share the name. */
enum rendezvous_fd {
	FD_OFFERED,
	FD_LISTENER,
	FD_LOCK, /* owns the name if it is in a socket folder */
	/*
	 * The ends of a socket pair, over which a read-only holder forwards a client that wants
	 * to write. Only holders that can write have the receiving end.
	 */
	FD_FORWARD_SEND,
	FD_FORWARD_RECEIVE,
	RENDEZVOUS_FDS
};

#define NO_FDS                     \
	{                          \
		-1, -1, -1, -1, -1 \
	}

#define REQUEST_READ_ONLY (1U << 0)
#define REQUEST_SHARE_NAME (1U << 1)

struct rendezvous_packet {
	uint64_t magic;
	uint32_t version;
	uint32_t features;
	int32_t error; /* a positive errno if the server refuses the client */
	uint16_t flags; /* REQUEST_* */
	uint16_t name_fds; /* a bit for each enum rendezvous_fd that follows FD_OFFERED */
	unsigned char nonce[NONCE_BYTES];
	unsigned char proof[KEY_BYTES];
};

enum rendezvous_role {
	ROLE_CLIENT = 'v',
	ROLE_SERVER = 'h'
};

int berth_random_bytes(void *bytes, size_t count);
void berth_rendezvous_prove(const struct rendezvous *rendezvous, enum rendezvous_role role,
			    const unsigned char *server_nonce, const unsigned char *client_nonce,
			    unsigned char *proof);
/* Whether the process at the other end of @socket may take part. *@uid gets its uid. */
bool berth_rendezvous_trusts(const struct rendezvous *rendezvous, int socket, unsigned int *uid);
/* Returns a private, non-blocking socket, or a negative errno. */
int berth_rendezvous_socket(void);
/*
 * These two pass a packet with up to RENDEZVOUS_FDS fds, and set errno on failure. The second
 * returns what recv() does, and sets each of @fds to a private fd or -1.
 */
bool berth_send_with_fds(int socket, void *data, size_t bytes, const int *fds, int count);
ssize_t berth_receive_with_fds(int socket, void *data, size_t bytes, int *fds, int count);
/* Sends the packet with those of @fds that are not -1. @fds may be NULL. Sets errno on failure. */
bool berth_rendezvous_send(int socket, struct rendezvous_packet *packet, const int *fds);
/*
 * Returns the packet's length, as recv() does. @fds gets private fds, or -1 for all of them
 * unless every one that the packet lists has arrived.
 */
ssize_t berth_rendezvous_receive(int socket, struct rendezvous_packet *packet, int *fds);
void berth_rendezvous_close_fds(int *fds);
/* Sleeps between tries, a little longer each time. *@pause_ns starts at 0. */
int berth_rendezvous_pause(int64_t deadline, int64_t *pause_ns);

/* Reserves the name, or returns -EEXIST. Clients cannot connect until it is published. */
int berth_server_reserve(const struct rendezvous *rendezvous, struct rendezvous_server **server);
/* Takes over the fds of a shared name from @fds, which a server has sent. */
int berth_server_inherit(const struct rendezvous *rendezvous, int *fds,
			 struct rendezvous_server **server);
/* The creator's holder if the name is in the module, or -1. */
int berth_server_holder(const struct rendezvous_server *server);
const struct rendezvous *berth_server_rendezvous(const struct rendezvous_server *server);
/* Returns the reason why the module refused the name, or "". */
const char *berth_server_refusal(const struct rendezvous_server *server);
/*
 * Starts handing out @fd to clients. The caller still owns @fd, must have called
 * berth_hold_adopt() on it, and must keep it open until the server is closed.
 */
int berth_server_publish(struct rendezvous_server *server, int fd);
/* The same for an inherited name. It keeps a copy of @memfd, read-only for a reader. */
int berth_server_resume(struct rendezvous_server *server, int memfd);
void berth_server_close(struct rendezvous_server *server);

/*
 * Gets the memory from the server. Returns -ENOENT if there is no server, or -EAGAIN if the
 * server is busy or hung up, both without an error message. A server gets at least a second to
 * answer, even if the deadline is sooner.
 */
int berth_rendezvous_connect(const struct rendezvous *rendezvous, int64_t deadline,
			     struct access *access);

/* Returns a socket that becomes readable once a server answers or all have gone; or -1. */
int berth_rendezvous_probe(const struct rendezvous *rendezvous);

/* Waits until it gets @access from a server or, if @server is not NULL, reserves the name. */
int berth_rendezvous_join(const struct rendezvous *rendezvous, int64_t deadline,
			  struct rendezvous_server **server, struct access *access);

/* Gets @access from a server that must already exist. Returns -ENOENT if there is none. */
int berth_rendezvous_join_existing(const struct rendezvous *rendezvous, int64_t deadline,
				   struct access *access);

/* folder.c: ownership of socket names in a socket folder */

#define FOLDER_PREFIX "berth-"
#define FOLDER_DIGITS 32

/* Returns an fd that holds the name, -EEXIST without an error message, or another error. */
int berth_folder_claim(const char *socket);
/* Removes the name's files, and closes @lock. */
void berth_folder_release(const char *socket, int lock);
/* Closes a @lock that other processes may share, and removes the files if none of them does. */
void berth_folder_leave(const char *socket, int lock);

/* region.c */

/* Like berth_region_attach(), but the caller does not keep the name after the creator has gone. */
int berth_region_attach_without_name(const char *name, const struct berth_region_opts *opts,
				     int64_t timeout_ns, struct berth_region **region);

/* heap.c: tracks which parts of a pool are in use. The caller does the locking. */

struct heap;

struct heap *berth_heap_create(size_t bytes);
void berth_heap_close(struct heap *heap);
/* Gives -ENOSPC, without an error message, if no free block is large enough. */
int berth_heap_take(struct heap *heap, size_t bytes, size_t *offset);
/* False if no block in use starts at @offset. */
bool berth_heap_give(struct heap *heap, size_t offset);
void berth_heap_usage(const struct heap *heap, uint64_t *used, uint64_t *largest_free);

#endif
