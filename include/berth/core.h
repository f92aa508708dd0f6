/* SPDX-License-Identifier: MIT */
/*
 * Version, errors, logging and settings, and the rules of the whole API.
 *
 * Results   A call returns 0 or a negative errno, and berth_last_error() then says what failed. The
 *           library never prints, exits, aborts or installs a signal handler.
 * Order     The last arguments of a call that waits are its options, its timeout and any new
 *           handle. Other calls take their results last.
 * Buffers   A buffer that is too small gives -EMSGSIZE. The calls whose names end in _format cannot
 *           fail, and return the full length as snprintf() does.
 * Structs   Option and result structs begin with their size, which the caller sets. In options,
 *           zero means the default, and NULL means all defaults. Where zero is a real value, a flag
 *           says that the field is set. Unknown flags give -EINVAL, and non-zero fields that this
 *           library does not know give -E2BIG. In results, such fields come back zero.
 * Timeouts  They are in nanoseconds. 0 polls, and a negative value waits for ever. A wait that
 *           times out gives -ETIMEDOUT. A handled signal that arrives while the call sleeps gives
 *           -EINTR, with or without SA_RESTART, and leaves the same state as a timeout. A signal
 *           that arrives while the call spins does not end it. Joining and attaching give the
 *           process that owns the name at least a second to answer, even with a shorter timeout.
 * Fallback  If a call cannot give what was asked, such as pinned memory, it takes the next best
 *           thing. That is called a fallback. Each one is logged, and is listed in the handle's
 *           info. The handle's strict flag makes it an error instead.
 * Handles   Closing accepts NULL. It waits for no peer, except that leaving a job waits for the
 *           network to deliver what was sent. Strings and sets in a result belong to the handle.
 *           Every fd is close-on-exec.
 */
#ifndef BERTH_CORE_H
#define BERTH_CORE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define BERTH_API __attribute__((visibility("default")))

#define BERTH_VERSION_MAJOR 0
#define BERTH_VERSION_MINOR 2
#define BERTH_VERSION_PATCH 0

#define BERTH_FOREVER INT64_C(-1)
#define BERTH_USEC INT64_C(1000)
#define BERTH_MSEC INT64_C(1000000)
#define BERTH_SEC INT64_C(1000000000)

/* A NUMA node that is unknown or not a single one. It is not node 0. */
#define BERTH_NO_NODE (-1)

/* The longest name of a region, job or group, in bytes. */
#define BERTH_NAME_MAX 127

/* The most ranks in a job, and threads in a pool. A later release may raise the first. */
#define BERTH_RANKS_MAX 4096
#define BERTH_THREADS_MAX 1024
/* The most ranks of a job that share one host. */
#define BERTH_HOST_RANKS_MAX 256

/* Returns the running library's version, as "MAJOR.MINOR.PATCH". */
BERTH_API const char *berth_version(void);

/* Says why this thread's last call failed. Like errno, it is meaningless after a success. */
BERTH_API const char *berth_last_error(void);

enum berth_log_level {
	BERTH_LOG_WARNING = 1, /* a fallback was taken, or a connection was refused */
	BERTH_LOG_INFO = 2,
};

/* It may run on any thread, including the library's own. It must not call into berth. */
typedef void (*berth_log_fn)(void *context, enum berth_log_level level, const char *message);

/* Sends messages to @fn, or nowhere if NULL. On return the old callback has finished. */
BERTH_API void berth_log_set(berth_log_fn fn, void *context);

struct berth_setting_info {
	uint32_t size;
	uint32_t flags;
	const char *name;
	const char *value; /* NULL if unset; "(hidden)" for a key */
	const char *help;
	const char *variable; /* the source of @value: @name, or NCCL's name for it */
	const char *file; /* the nccl.conf that sets @variable; NULL if none does */
};

/* @flags: the value is malformed, and berth_last_error() says how. */
#define BERTH_SETTING_IS_MALFORMED (1U << 0)
/*
 * The variable belongs to another system, such as NCCL, and is parsed by that system's rules,
 * but the result is probably not what was meant. berth_last_error() says how it is read.
 */
#define BERTH_SETTING_IS_SUSPECT (1U << 1)

/* Describes variable number @index of those that berth reads, or gives -ENOENT past the last. */
BERTH_API int berth_setting_get_info(int index, struct berth_setting_info *info);

#ifdef __cplusplus
}
#endif

#endif
