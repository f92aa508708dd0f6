/* SPDX-License-Identifier: MIT */
/*
 * The profile cache: how long each algorithm took on a problem, kept in a blob cache. The
 * category names the device and the operation, and the key the problem. Keys and values have
 * MegEngine's format, in any locale.
 *
 * Threads, fork() and timeouts are as in <berth/cache.h>. Reading results that the table holds
 * takes no lock and, up to 8 KiB of them, allocates nothing.
 *
 * In an array of structs, every element has the same size field.
 */
#ifndef BERTH_PROFILE_H
#define BERTH_PROFILE_H

#include <berth/cache.h>
#include <berth/gpu.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * @flags: @gpu is set, and its driver gives the fields that are left zero. Give
 * @runtime_version yourself if the program has not loaded CUDA's shared runtime.
 */
#define BERTH_PROFILE_DEVICE_GPU (1U << 0)

/*
 * The properties of a device that results depend on. A CPU's fields default to this host's
 * values. A GPU's must all be given, unless @gpu is set. Leave the fields for the other kind
 * of device zero.
 */
struct berth_profile_device {
	uint32_t size;
	uint32_t flags;
	uint32_t platform; /* enum berth_platform */
	uint32_t threads; /* CPU; default: the allowed CPUs, within the cgroup's quota */
	const char *name; /* the model */
	const char *isa; /* CPU: the instruction set that the algorithms may use */
	uint32_t capability_major; /* this and the remaining fields are for a GPU */
	uint32_t capability_minor;
	uint32_t driver_version; /* as the runtime reports them, such as 12040 */
	uint32_t runtime_version;
	int32_t gpu; /* an ordinal, as in <berth/gpu.h> */
	uint32_t reserved;
};

/*
 * Writes the category of @operation on @device, or on this host's CPU if NULL. Put the
 * versions of your own code and libraries in @operation. Gives -EMSGSIZE if @capacity is too
 * small. BERTH_CACHE_CATEGORY_MAX + 1 is always enough. It may read /proc, so keep the result.
 */
BERTH_API int berth_profile_category(const struct berth_profile_device *device,
				     const char *operation, char *category, size_t capacity);

#define BERTH_PROFILE_DIMENSIONS_MAX 7

struct berth_profile_layout {
	uint32_t size;
	uint32_t flags;
	const char *dtype; /* a letter, then letters, digits or _; MegEngine's are like "Float32" */
	const int64_t *shape;
	const int64_t *strides; /* in elements; NULL if dense */
	uint32_t dimensions;
	uint32_t row_alignment; /* low-bit types: pad dense rows to a multiple of this */
};

/*
 * Writes the key of a problem and sets *@key_bytes, even if it gives -EMSGSIZE. Every byte of
 * @params counts, so clear a struct's padding. Parameters that could be mistaken for another
 * layout give -EINVAL.
 */
BERTH_API int berth_profile_key(const struct berth_profile_layout *layouts, size_t count,
				const void *params, size_t param_bytes, void *key, size_t capacity,
				size_t *key_bytes);

/* Attributes of an algorithm. Bits 16 to 31 are the caller's to define. */
#define BERTH_ALGORITHM_REPRODUCIBLE (1U << 0)
#define BERTH_ALGORITHM_NAIVE (1U << 1)
#define BERTH_ALGORITHM_USABLE_DEPENDS_ON_SHAPE (1U << 2)
#define BERTH_ALGORITHM_ACCURACY_DEPENDS_ON_BATCH (1U << 3)

#define BERTH_ALGORITHM_NAME_MAX 255
#define BERTH_ALGORITHM_PARAMS_MAX 256

/* @flags: the algorithm has a descriptor besides its name, as in MegEngine 1.4 and later. */
#define BERTH_PROFILE_RESULT_DESCRIPTOR (1U << 0)

struct berth_profile_result {
	uint32_t size;
	uint32_t flags;
	double seconds;
	uint64_t workspace_bytes;
	uint32_t attributes;
	uint32_t handle_type; /* of a descriptor, as are the next three */
	uint32_t algorithm_type;
	uint32_t param_bytes;
	uint8_t params[BERTH_ALGORITHM_PARAMS_MAX];
	char name[BERTH_ALGORITHM_NAME_MAX + 1];
};

/*
 * Adds @results to those stored, replacing any for the same algorithms. A result is dropped if
 * another with equal attributes is at least as fast and needs no more workspace. In a file or
 * in memory the update is atomic, so concurrent puts lose nothing.
 */
BERTH_API int berth_profile_put(struct berth_cache *cache, const char *category, const void *key,
				size_t key_bytes, const struct berth_profile_result *results,
				size_t count, int64_t timeout_ns);

/*
 * Gives the stored results, fastest first, and sets *@count, even if it gives -EMSGSIZE. The caller
 * sets the size field of the first element. A value that is not a list of results is treated as a
 * damaged entry.
 */
BERTH_API int berth_profile_get(struct berth_cache *cache, const char *category, const void *key,
				size_t key_bytes, struct berth_profile_result *results,
				size_t capacity, size_t *count, int64_t timeout_ns);

/* The same for a value that the caller already has. Gives -EBADMSG if it is malformed. */
BERTH_API int berth_profile_decode(const void *value, size_t bytes,
				   struct berth_profile_result *results, size_t capacity,
				   size_t *count);

/* @flags: @workspace_bytes is set. */
#define BERTH_PROFILE_LIMITS_WORKSPACE (1U << 0)

struct berth_profile_limits {
	uint32_t size;
	uint32_t flags;
	uint32_t required; /* attributes that must all be present */
	uint32_t forbidden;
	uint64_t workspace_bytes; /* at most */
};

/* Gives the fastest stored result within @limits, or -ENOENT. */
BERTH_API int berth_profile_pick(struct berth_cache *cache, const char *category, const void *key,
				 size_t key_bytes, const struct berth_profile_limits *limits,
				 struct berth_profile_result *result, int64_t timeout_ns);

#ifdef __cplusplus
}
#endif

#endif
