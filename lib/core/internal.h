/* SPDX-License-Identifier: MIT */
/* What every part of the library uses. */
#ifndef BERTH_CORE_INTERNAL_H
#define BERTH_CORE_INTERNAL_H

#include <errno.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include <berth/set.h>

#include "compat.h"

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define container_of(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))
#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define CACHE_LINE 64

#define likely(x) __builtin_expect(!!(x), 1)
#define unlikely(x) __builtin_expect(!!(x), 0)
#define __cold __attribute__((cold))
#define __hot_inline inline __attribute__((always_inline))
#define __printf(text, first) __attribute__((format(printf, text, first)))
/* Aligns to two cache lines, since CPUs fetch lines in pairs. */
#define __cacheline_aligned __attribute__((aligned(2 * CACHE_LINE)))

/* Arithmetic */

static inline size_t min_size(size_t a, size_t b)
{
	return a < b ? a : b;
}

static inline size_t max_size(size_t a, size_t b)
{
	return a > b ? a : b;
}

static inline size_t div_round_up(size_t value, size_t divisor)
{
	return value / divisor + (value % divisor != 0);
}

/* @align is a power of two, and @value is known to be far from overflow. */
static inline size_t align_up(size_t value, size_t align)
{
	return (value + align - 1) & ~(align - 1);
}

/* Returns the greatest power of two that is at most @value. @value must not be 0. */
static inline size_t round_down_to_power(size_t value)
{
	return (size_t)1 << (63 - __builtin_clzll(value));
}

static inline bool add_overflows(size_t a, size_t b, size_t *sum)
{
	return __builtin_add_overflow(a, b, sum);
}

static inline bool mul_overflows(size_t a, size_t b, size_t *product)
{
	return __builtin_mul_overflow(a, b, product);
}

/* Whether [@offset, @offset + @bytes) lies within [0, @limit). */
static inline bool range_fits(size_t offset, size_t bytes, size_t limit)
{
	return offset <= limit && bytes <= limit - offset;
}

/* A bijective hash of a word: the finaliser of SplitMix64. */
static inline uint64_t mix_bits(uint64_t word)
{
	word = (word ^ word >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
	word = (word ^ word >> 27) * UINT64_C(0x94d049bb133111eb);
	return word ^ word >> 31;
}

/* No allocation is larger, so sums of a few thousand sizes cannot overflow. */
#define MAX_BYTES ((size_t)1 << 46)

/* Atomics, with the ordering in the name; the rest are sequentially consistent. */

#define load_relaxed(p) __atomic_load_n(p, __ATOMIC_RELAXED)
#define load_acquire(p) __atomic_load_n(p, __ATOMIC_ACQUIRE)
#define store_relaxed(p, value) __atomic_store_n(p, value, __ATOMIC_RELAXED)
#define store_release(p, value) __atomic_store_n(p, value, __ATOMIC_RELEASE)
#define fetch_add(p, value) __atomic_fetch_add(p, value, __ATOMIC_SEQ_CST)
#define fetch_or(p, value) __atomic_fetch_or(p, value, __ATOMIC_SEQ_CST)
#define fetch_and(p, value) __atomic_fetch_and(p, value, __ATOMIC_SEQ_CST)
#define compare_exchange(p, old, value) \
	__atomic_compare_exchange_n(p, old, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)

#if defined(__x86_64__)
static inline void full_barrier(void)
{
	/* Cheaper than the mfence that some compilers emit. */
	__asm__ volatile("lock addl $0, -4(%%rsp)" ::: "memory", "cc");
}

static inline void cpu_relax(void)
{
	__asm__ volatile("pause" ::: "memory");
}

static inline void prefetch_for_write(const void *address)
{
	/* Compilers emit prefetchw only with -march, but a CPU that lacks it ignores it. */
	__asm__ volatile("prefetchw %0" ::"m"(*(const char *)address));
}
#elif defined(__aarch64__)
static inline void full_barrier(void)
{
	__asm__ volatile("dmb ish" ::: "memory");
}

static inline void cpu_relax(void)
{
	__asm__ volatile("isb" ::: "memory");
}

static inline void prefetch_for_write(const void *address)
{
	__builtin_prefetch(address, 1);
}
#else
#error "berth runs on x86-64 and aarch64"
#endif

/* error.c */

__cold __printf(1, 2) void berth_error_set(const char *format, ...);
__cold __printf(1, 2) void berth_error_append(const char *format, ...);
/* Sets the error message, appends the text of errno, and returns -errno. */
__cold __printf(1, 2) int berth_error_from_errno(const char *format, ...);

/* Returns this thread's error buffer, so that a hot path can clear it without a call. */
char *berth_error_buffer(void);

/* Sets this thread's error message, and evaluates to @code. */
#define fail(code, ...) (berth_error_set(__VA_ARGS__), (code))
#define fail_errno(...) surely_negative(berth_error_from_errno(__VA_ARGS__))
#define fail_no_memory() fail(-ENOMEM, "out of memory")
#define fail_null() fail(-EINVAL, "%s: a required argument is NULL", __func__)

static inline int surely_negative(int code)
{
	return code < 0 ? code : -EIO;
}

/* log.c */

__printf(2, 3) void berth_log(enum berth_log_level level, const char *format, ...);

/* The fallbacks that a handle has taken: features that were requested but unavailable. */
struct fallbacks {
	bool strict;
	char text[1024];
};

/* Records and logs a fallback, and returns 0. In strict mode it fails with @code instead. */
__cold __printf(3, 4) int berth_fall_back(struct fallbacks *fallbacks, int code, const char *format,
					  ...);

/* abi.c */

/*
 * @least is the smallest size that a caller may give, which is the struct's size in its first
 * release. It must stay the same when the struct grows.
 */
int berth_opts_read(void *copy, size_t size, size_t least, const void *opts, uint32_t known_flags,
		    const char *type);
int berth_result_write(void *result, const void *value, size_t size, size_t least,
		       const char *type);

#define size_through(type, field) (offsetof(type, field) + sizeof(((type *)0)->field))

/* @last is the last field that struct @type was first released with. */
#define opts_read(type, last, copy, opts, flags)                                                 \
	berth_opts_read(copy, sizeof(struct type), size_through(struct type, last), opts, flags, \
			#type)
#define result_write(type, last, result, value)                                                 \
	berth_result_write(result, value, sizeof(struct type), size_through(struct type, last), \
			   #type)

static inline int check_reserved(uint32_t reserved)
{
	return reserved ? fail(-E2BIG, "a reserved option is %u, not 0", reserved) : 0;
}

/* Refuses an option that is set without its flag, since it would be silently ignored. */
#define check_flagged(opts, field, flag)                                                     \
	((opts)->field && !((opts)->flags & (flag))                                          \
		 ? fail(-EINVAL, "the option " #field " is given, but " #flag " is not set") \
		 : 0)

/* text.c */

static inline bool starts_with(const char *text, const char *prefix)
{
	return !strncmp(text, prefix, strlen(prefix));
}

#define BLANKS " \t\n\v\f\r"

/* Moves *@text past leading blanks. Returns the remaining length, without trailing blanks. */
size_t berth_trim(const char **text, size_t length);
/* Whether @length bytes of @text are @word, in any letter case and with any blanks around it. */
bool berth_text_is(const char *text, size_t length, const char *word);
/* Reads a decimal number and moves *@text past it. Fails if there is none, or it exceeds @max. */
bool berth_scan_number(const char **text, uint64_t max, uint64_t *value);
/*
 * Returns a file's contents without trailing white space, which the caller frees. On failure
 * it returns NULL and sets errno.
 */
__printf(1, 2) char *berth_file_read(const char *format, ...);
/* As berth_file_read(), but nothing is removed. A zero byte follows the *@length bytes. */
__printf(2, 3) char *berth_file_read_bytes(size_t *length, const char *format, ...);
/* Reads a file that holds one integer, in decimal or in hex with 0x. */
__printf(2, 3) bool berth_file_number(int64_t *value, const char *format, ...);
/* Finds @key at the start of a line or word. Returns the text after it and any blanks, or NULL. */
const char *berth_text_field(const char *text, const char *key);
/* Returns the number that follows @key, or 0. */
uint64_t berth_text_number(const char *text, const char *key);
/*
 * Returns the value on the first line of /proc/cpuinfo whose key is exactly @key, or NULL.
 * Blanks in the value are kept, because they are part of some vendors' names.
 */
const char *berth_cpuinfo_field(const char *cpuinfo, const char *key, size_t *length);

/* ip.c */

#define IP_TEXT_BYTES 46

/* Formats the 16 bytes of an IPv6 address, or of an IPv4 one that is mapped. Returns @text. */
const char *berth_ip_format(const void *address, char text[IP_TEXT_BYTES]);

/*
 * bus_id.c. A bus id is stored as one number made of its hex digits: the domain, two digits of
 * bus, two of device and one of function.
 */

#define BUS_ID_BYTES 20
#define NO_BUS_ID (-1)

/* Returns NO_BUS_ID if @text is not a bus id. */
int64_t berth_bus_id_parse(const char *text);
/* The same for the first @length bytes of @text. */
int64_t berth_bus_id_parse_part(const char *text, size_t length);
void berth_bus_id_format(int64_t id, char text[BUS_ID_BYTES]);

/* ancestors.c */

struct ancestor {
	int pid;
	char name[16];
	char *environment; /* as it was at exec(); NULL if it cannot be read */
	size_t environment_bytes;
};

/* This process, its parent and so on, as far up as /proc shows them. */
struct ancestors {
	int count;
	struct ancestor list[64];
};

void berth_ancestors_read(struct ancestors *ancestors);
void berth_ancestors_clear(struct ancestors *ancestors);
/* Returns the value that @variable had when @ancestor started, or NULL. */
const char *berth_ancestor_getenv(const struct ancestor *ancestor, const char *variable);
/* Whether @ancestor was started with the value that @variable now has in this process. */
bool berth_ancestor_shares(const struct ancestor *ancestor, const char *variable);
/* @names ends with NULL, or is NULL. */
bool berth_ancestor_is_one_of(const struct ancestor *ancestor, const char *const *names);
bool berth_ancestor_is_interactive_shell(const struct ancestor *ancestor);

/* set.c */

struct berth_set {
	size_t words;
	unsigned long *bits;
};

#define set_for_each(id, set) \
	for (int id = berth_set_next(set, -1); id >= 0; id = berth_set_next(set, id))

/* A set embedded in another struct must start zeroed. This frees its memory. */
void berth_set_clear(struct berth_set *set);
int berth_set_parse(struct berth_set *set, const char *list);
/*
 * Parses a list of ids from @known; any other id is an error. As in the kernel, "N" means the
 * last id of @known, and "all" means all of them.
 */
int berth_set_parse_among(struct berth_set *set, const char *list, const struct berth_set *known);
int berth_set_merge(struct berth_set *set, const struct berth_set *other);
void berth_set_intersect(struct berth_set *set, const struct berth_set *other);
/* Get and set the calling thread's CPU affinity. */
int berth_affinity_get(struct berth_set *cpus);
int berth_affinity_set(const struct berth_set *cpus);
/* The same for the thread with id @thread, where 0 means the caller. */
int berth_affinity_get_of(int thread, struct berth_set *cpus);
int berth_affinity_set_of(int thread, const struct berth_set *cpus);

/* numbers.c */

/* Which system's rules are used to parse a variable's value. */
enum syntax {
	SYNTAX_BERTH, /* blanks around the value are removed, and a bad value is an error */
	SYNTAX_VERBATIM, /* the value is passed on unchanged */
	SYNTAX_NCCL,
	SYNTAX_OPENMP,
	SYNTAX_TVM,
};

/* Returns false if @text is not a number under the rules of @syntax. */
bool berth_number_parse(enum syntax syntax, const char *text, int64_t *value);

/* nccl_conf.c */

/*
 * Returns the value that NCCL would see for a variable, or NULL. *@path is set to the
 * configuration file that it came from, or to NULL.
 */
const char *berth_nccl_variable(const char *name, const char **path);

/* settings.c */

enum setting {
	SETTING_JOB,
	SETTING_RANK,
	SETTING_RANKS,
	SETTING_LOCAL_RANK,
	SETTING_LOCAL_RANKS,
	SETTING_ADDRESS,
	SETTING_JOB_KEY,
	SETTING_JOB_KEY_FILE,
	SETTING_SOCKET_DIR,
	SETTING_RUN_SOCKET,
	SETTING_MODULE,
	SETTING_SPIN_US,
	SETTING_THREADS,
	SETTING_ISA,
	SETTING_GPU,
	SETTING_CUDA_VISIBLE_DEVICES,
	SETTING_CUDA_DEVICE_ORDER,
	SETTING_HIP_VISIBLE_DEVICES,
	SETTING_ROCR_VISIBLE_DEVICES,
	SETTING_P2P_TIMEOUT_MS,
	SETTING_NET,
	SETTING_SOCKET_IFNAME,
	SETTING_NET_TIMEOUT_MS,
	SETTING_UCX_NET_DEVICES,
	SETTING_UCX_TLS,
	SETTING_PCI_NODES,
	SETTING_SYSROOT,
	SETTING_NCCL_CONF_FILE,
	SETTING_TOPO_FILE,
	SETTING_P2P_LEVEL,
	SETTING_P2P_DISABLE,
	SETTING_SHM_DISABLE,
	SETTING_NET_DISABLE_INTRA,
	SETTING_NET_GDR_LEVEL,
	SETTING_NET_GDR_READ,
	SETTING_NET_GDR_C2C,
	SETTING_NET_GDR_MLOPART,
	SETTING_NET_SHARED_BUFFERS,
	SETTING_NETDEVS_POLICY,
	SETTING_CROSS_NIC,
	SETTING_NVB_DISABLE,
	SETTING_PXN_DISABLE,
	SETTING_PXN_C2C,
	SETTING_P2P_PXN_LEVEL,
	SETTING_COLLNET_ENABLE,
	SETTING_COLLNET_NODE_THRESHOLD,
	SETTING_ENABLE_INTRANET,
	SETTING_P2P_NET_DISABLE,
	SETTING_TVM_NUM_THREADS,
	SETTING_OMP_NUM_THREADS,
	SETTING_OMP_PROC_BIND,
	SETTING_OMP_PLACES,
	SETTING_GOMP_CPU_AFFINITY,
	SETTING_KMP_AFFINITY,
	SETTING_TVM_BIND_THREADS,
	SETTING_TVM_EXCLUDE_WORKER0,
	SETTING_TVM_SPIN_COUNT,
	SETTING_CACHE_FILE,
	SETTING_CACHE_READ_ONLY,
	SETTING_XDG_CACHE_HOME,
	SETTING_HOME,
	SETTING_MASTER_ADDR,
	SETTING_MASTER_PORT,
	SETTING_TORCH_RANK,
	SETTING_TORCH_RANKS,
	SETTING_TORCH_LOCAL_RANK,
	SETTING_TORCH_LOCAL_RANKS,
	SETTING_DEEPSPEED_LOCAL_RANKS,
	SETTING_TORCH_RUN,
	SETTING_OMPI_RANK,
	SETTING_OMPI_RANKS,
	SETTING_OMPI_LOCAL_RANK,
	SETTING_OMPI_LOCAL_RANKS,
	SETTING_OMPI_JOB,
	SETTING_OMPI_URI,
	SETTING_HYDRA_RANK,
	SETTING_HYDRA_RANKS,
	SETTING_HYDRA_LOCAL_RANK,
	SETTING_HYDRA_LOCAL_RANKS,
	SETTING_HYDRA_FD,
	SETTING_SLURM_RANK,
	SETTING_SLURM_RANKS,
	SETTING_SLURM_LOCAL_RANK,
	SETTING_SLURM_HOSTS,
	SETTING_SLURM_HOST_LIST,
	SETTING_SLURM_JOB,
	SETTING_SLURM_STEP,
	SETTING_SLURM_PID,
	SETTING_SLURM_TERMINAL,
	SETTING_COUNT,
};

/* Returns the name of the variable that supplies the value: berth's, or else NCCL's or RCCL's. */
const char *berth_setting_name(enum setting setting);
/* Returns NULL if the setting is unset. An empty value counts as unset for most settings. */
const char *berth_setting_text(enum setting setting);
/* Whether the value comes from the NCCL or RCCL variable instead of berth's own. */
bool berth_setting_is_nccls(enum setting setting);
/*
 * Reads a setting as a number, or as the index of a choice. *@value is unchanged if the
 * setting is unset. A variable of NCCL, OpenMP or TVM never gives an error, and its number may
 * be outside the table's range.
 */
int berth_setting_number(enum setting setting, int64_t *value);
/* Returns the prefix for paths under /sys and /proc. */
const char *berth_sysroot(void);

/* cgroup.c */

#define MAX_MEMORY_GROUPS 8

/* A cgroup that limits memory. */
struct memory_group {
	uint32_t id; /* the same for all processes of a host; 0 if it is unknown */
	uint64_t limit, room;
};

/* The tightest limits of this process's cgroup and its ancestors. Zero is no limit. */
struct cgroup_limits {
	uint32_t quota_millicpus;
	uint64_t quota_owner; /* identifies the cgroup that sets the quota */
	uint64_t memory_limit;
	/* bytes left, counting reclaimable cache; valid if there is a limit */
	uint64_t memory_room;
	int memory_group_count;
	struct memory_group memory_groups[MAX_MEMORY_GROUPS]; /* the innermost first */
};

void berth_cgroup_limits(const char *root, struct cgroup_limits *limits);

/* openmp.c */

/*
 * If OpenMP has bound the calling thread, adds the process's other CPUs to @allowed, which holds
 * the thread's. Within a parallel region it does so only if @in_regions is set.
 */
int berth_openmp_widen(struct berth_set *allowed, bool in_regions, struct fallbacks *fallbacks);
/* Records whether a policy has bound the CPUs of @thread. Returns the previous state. */
bool berth_openmp_note_policy(int thread, bool has_policy);

/* launcher.c */

/* Tells "berth run", if it started this rank, that a call failed because a peer has gone. */
__cold void berth_launcher_note_loss(void);

/* process.c */

/*
 * If @fd is 0, 1 or 2, where a stray printf() could write to it, moves it to a higher number.
 * Returns the fd to use, or -1 if @fd is -1.
 */
int berth_fd_lift(int fd);

/* Starts a named thread that blocks all asynchronous signals. */
int berth_thread_start(pthread_t *thread, const char *name, void *(*fn)(void *), void *arg);

/* Is incremented in a forked child. Call berth_fork_watch() before reading it. */
extern unsigned int berth_fork_generation;
void berth_fork_watch(void);

/* Checks that a handle is not NULL and, by its generation field, that this process created it. */
#define check_handle(handle)                                                                     \
	(unlikely(!(handle)) ? fail_null()                                                       \
	 : unlikely((handle)->generation != berth_fork_generation)                               \
		 ? fail(-EBADF, "this handle is the parent's: a forked child may only close it") \
		 : 0)

/*
 * A private fd is closed in a forked child, which would otherwise keep a name or memory alive.
 * Open the fd between these two calls, which block fork() meanwhile. The second returns the
 * fd, or -1 with errno set.
 */
void berth_private_fd_begin(void);
int berth_private_fd_end(int fd);
/* The same for a call that opens several. Each is replaced by the result. */
void berth_private_fds_end(int *fds, int count);
/* Accepts -1. A forked child must not call it on an fd of the parent. */
void berth_private_fd_close(int fd);

#define private_fd(open) (berth_private_fd_begin(), berth_private_fd_end(open))

/* memfd.c */

size_t berth_page_bytes(void);
/* Returns an empty memfd that can be sealed, or -1 with errno. */
int berth_memfd(const char *label, bool hugetlb);
/* Returns a copy of @fd, or -1 with errno. A read-only copy needs /proc, or it is a plain one. */
int berth_memfd_copy(int fd, bool read_only);
/* Opens it again through /proc, as a separate read-only file. Returns the fd, or -1 with errno. */
int berth_memfd_reopen(int fd);
/* Makes the file at least @bytes long. */
int berth_memfd_extend(int fd, uint64_t bytes);

/* wait.c */

/* How often a sleeping thread checks whether its peers are alive. */
#define WATCH_TICK_NS (25 * BERTH_MSEC)

int64_t berth_now_ns(void);
/* When a timeout that starts now ends; INT64_MAX for never. */
int64_t berth_deadline(int64_t timeout_ns);
/* What is left of the timeout that gave @deadline. */
int64_t berth_time_left(int64_t deadline);
/* Sleeps while *@word is @value. Returns 0, -ETIMEDOUT or -EINTR. */
int berth_futex_wait(uint32_t *word, uint32_t value, int64_t timeout_ns);
void berth_futex_wake(uint32_t *word);

/* These wait for things that ring no bell. Each gives -ETIMEDOUT and -EINTR without an error
 * message. */

/* Sleeps for @ns, but not past @deadline. It times out only if that had passed already. */
int berth_pause(int64_t ns, int64_t deadline);
int berth_await_readable(int fd, int64_t deadline);

/*
 * A bell is a futex, private or shared. Its low byte holds the events that
 * sleepers want, and the rest counts the times it was rung.
 */
struct bell {
	uint32_t word;
};

#define BELL_EVENTS 0xffU
/* The only event of a bell that one process keeps to itself, whose futex is then cheaper. */
#define BELL_PRIVATE 0x80U

void berth_bell_wake(struct bell *bell);

/*
 * Call it after publishing the event and a full barrier. That pairs with the
 * barrier in bell_listen(): either we see the sleeper or it sees the event.
 */
static inline void bell_ring(struct bell *bell, uint32_t events)
{
	if (unlikely(load_relaxed(&bell->word) & events))
		berth_bell_wake(bell);
}

/* Asks to be woken. Poll once more before sleeping on the value returned. */
static inline uint32_t bell_listen(struct bell *bell, uint32_t events)
{
	uint32_t word = fetch_or(&bell->word, events) | events;

	full_barrier();
	return word;
}

enum crowding {
	CROWDING_NONE,
	CROWDING_CPUS, /* the peer needs our CPU: yield rather than spin */
	CROWDING_QUOTA, /* even yielding would use up the peer's time: sleep */
};

/* How one thread at a time waits on a handle. */
struct waiter {
	struct bell *bell;
	/* Notes which peers are gone, for the poll that follows. NULL if there are none. */
	void (*watch)(void *owner);
	/* Whether to spin on, for a few milliseconds at most, when @spin_ns is up. May be NULL. */
	bool (*expects)(void *owner);
	/* Leaves the polling of sockets to another thread, before a sleep. May be NULL. */
	void (*rest)(void *owner);
	void *owner;
	uint32_t more_events; /* A poll function may add these to the events of its wait. */
	int64_t spin_ns;
	bool adaptive;
	bool ignores_signals; /* so it can sleep without a timer, and wake sooner */
	enum crowding crowding;
	int64_t no_yield_until;
	int64_t cpu_is_busy_until; /* an adaptive waiter spins only briefly before then */
	/* Sets @crowding from whether other threads, of any process, turn out to want the CPU. */
	bool senses_crowding;
	int lone_yields;
	long switches;
	int64_t sense_at;
	uint32_t stopped;
};

/* @spin_ns is NULL for the default. */
int berth_waiter_init(struct waiter *waiter, const int64_t *spin_ns);
void berth_waiter_stop(struct waiter *waiter);

/*
 * A poll function tries to finish an operation without waiting. Its result, which comments call
 * a poll result, is 0 when it is done, a negative error, or one of these.
 */
#define POLL_AGAIN 1 /* nothing happened */
#define POLL_PROGRESSED 2 /* the operation advanced, which also postpones its timeout */
#define POLL_BUSY 3 /* only other work advanced, so poll again before sleeping */
typedef int (*poll_fn)(void *arg);

/* How often a wait polls before it first reads the clock. */
#define EAGER_POLLS 64

int berth_wait_slowly(struct waiter *waiter, uint32_t events, int64_t timeout_ns, poll_fn poll_once,
		      void *arg);

/* Goes on from a poll that gave @ret with a few more, which do not read the clock. */
static __hot_inline int poll_eagerly(poll_fn poll_once, void *arg, int ret)
{
	for (int i = 0; i < EAGER_POLLS && ret > 0; i++) {
		if (ret == POLL_AGAIN)
			cpu_relax();
		ret = poll_once(arg);
	}
	return ret;
}

/*
 * The one way to wait: spins, then sleeps until one of @events is rung. Returns
 * what @poll_once does, or -ETIMEDOUT, -EINTR or -ECANCELED without an error message. It is
 * inline so that @poll_once is too.
 */
static __hot_inline int wait_for(struct waiter *waiter, uint32_t events, int64_t timeout_ns,
				 poll_fn poll_once, void *arg)
{
	int ret = poll_once(arg);

	if (likely(ret <= 0))
		return ret;
	if (timeout_ns && waiter->spin_ns && !waiter->crowding)
		ret = poll_eagerly(poll_once, arg, ret);
	return ret <= 0 ? ret : berth_wait_slowly(waiter, events, timeout_ns, poll_once, arg);
}

static inline bool wait_was_cut(int ret)
{
	return ret == -ETIMEDOUT || ret == -EINTR || ret == -ECANCELED;
}

/* Whether an error says that a peer has closed, has died or cannot be reached. */
static inline bool means_gone(int error)
{
	return error == -EPIPE || error == -ECONNRESET || error == -EHOSTUNREACH;
}

/* If the wait was cut, sets the error message from what was waited for. Returns @ret. */
__cold __printf(2, 3) int berth_wait_explain(int ret, const char *format, ...);

#endif
