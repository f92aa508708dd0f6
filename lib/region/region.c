// SPDX-License-Identifier: MIT
/* Creating, publishing and attaching to regions. */
#include <fcntl.h>
#include <linux/magic.h>
#include <numaif.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "internal.h"

#define KNOWN_FLAGS                                                                                \
	(BERTH_REGION_STRICT | BERTH_REGION_NODE | BERTH_REGION_INTERLEAVE | BERTH_REGION_NO_PIN | \
	 BERTH_REGION_READ_ONLY | BERTH_REGION_SINGLE_WRITER)

/* A process that has just died or forked may hold a name for a moment longer. */
#define NAME_LINGER_NS (200 * BERTH_MSEC)

struct berth_region {
	int fd;
	struct extent memory;
	uint32_t flags; /* BERTH_REGION_IS_* */
	bool hugetlb;
	int node;
	unsigned int generation; /* of the process that pinned it */
	struct host *host;
	pthread_mutex_t publishing;
	struct fallbacks fallbacks;
};

static int read_opts(struct berth_region_opts *opts, const struct berth_region_opts *user)
{
	int ret = opts_read(berth_region_opts, socket_dir, opts, user, KNOWN_FLAGS);

	if (ret)
		return ret;
	if (opts->pages > BERTH_PAGES_HUGETLB)
		return fail(-EINVAL, "%u is not an enum berth_pages", opts->pages);
	if ((opts->flags & BERTH_REGION_NODE) && (opts->flags & BERTH_REGION_INTERLEAVE))
		return fail(-EINVAL, "a region is either on one node or interleaved, not both");
	ret = check_flagged(opts, node, BERTH_REGION_NODE);
	return ret ? ret : check_flagged(opts, nodes, BERTH_REGION_INTERLEAVE);
}

static int check_size(size_t bytes)
{
	if (!bytes || bytes > MAX_BYTES)
		return fail(bytes ? -ENOMEM : -EINVAL, "a region cannot have %zu bytes", bytes);
	return 0;
}

static struct berth_region *new_region(const struct berth_region_opts *opts)
{
	struct berth_region *region = calloc(1, sizeof(*region));

	if (!region)
		return NULL;
	berth_fork_watch();
	region->fd = -1;
	region->node = BERTH_NO_NODE;
	region->generation = berth_fork_generation;
	region->fallbacks.strict = opts->flags & BERTH_REGION_STRICT;
	pthread_mutex_init(&region->publishing, NULL);
	return region;
}

static void drop_memory(struct berth_region *region)
{
	berth_extent_unmap(&region->memory);
	if (region->fd >= 0)
		close(region->fd);
	region->fd = -1;
}

void berth_region_close(struct berth_region *region)
{
	if (!region)
		return;
	berth_host_close(region->host);
	drop_memory(region);
	free(region);
}

static int map(struct berth_region *region, size_t bytes, bool writable)
{
	void *data;
	int ret = berth_memory_map(region->fd, 0, bytes, writable, &data);

	if (!ret)
		region->memory = (struct extent){ .data = data, .bytes = bytes };
	return ret;
}

/* The last step of creating and attaching: pins and returns @region, or closes it. */
static int finish(struct berth_region *region, const struct berth_region_opts *opts, int ret,
		  struct berth_region **out)
{
	bool pinned = region->hugetlb;

	if (!ret && !pinned && !(opts->flags & BERTH_REGION_NO_PIN))
		ret = berth_memory_pin(region->memory.data, region->memory.bytes, &pinned,
				       &region->fallbacks);
	if (ret) {
		berth_region_close(region);
		return ret;
	}
	region->flags |= pinned ? BERTH_REGION_IS_PINNED : 0;
	*out = region;
	return 0;
}

static int allocate(struct berth_region *region, size_t bytes, enum berth_pages pages,
		    struct placement *placement)
{
	struct stat status;
	int ret;

	region->hugetlb = pages == BERTH_PAGES_HUGETLB;
	region->fd = berth_fd_lift(berth_memfd("berth-region", region->hugetlb));
	if (region->fd < 0 || fstat(region->fd, &status))
		return fail_errno("cannot create shared memory");
	if (region->hugetlb)
		bytes = align_up(bytes, status.st_blksize);
	ret = berth_memfd_extend(region->fd, bytes);
	if (!ret)
		ret = map(region, bytes, true);
	return ret ? ret
		   : berth_populate(region->fd, &region->memory, pages, placement,
				    &region->fallbacks);
}

static int allocate_pages(struct berth_region *region, size_t bytes, enum berth_pages pages,
			  struct placement *placement)
{
	size_t possible = bytes / berth_huge_page_bytes() * berth_huge_page_bytes(), huge;
	int ret = allocate(region, bytes, pages, placement);

	if (ret && pages == BERTH_PAGES_HUGETLB) {
		drop_memory(region);
		ret = berth_fall_back(
			&region->fallbacks, ret,
			"no hugetlb pages: %s; reserve some with sysctl vm.nr_hugepages",
			berth_last_error());
		return ret ? ret : allocate(region, bytes, BERTH_PAGES_AUTO, placement);
	}
	if (ret || pages != BERTH_PAGES_TRANSPARENT)
		return ret;

	huge = berth_memory_huge_bytes(region->memory.data, bytes);
	if (possible && huge >= possible)
		return 0;
	return berth_fall_back(
		&region->fallbacks, -ENOMEM,
		"only %zu of %zu bytes are on transparent huge pages: %s", huge, bytes,
		possible ? "memory is fragmented, or this kernel or process has them off"
			 : "the region is smaller than one");
}

static int seal(struct berth_region *region, bool single_writer)
{
	int seals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL |
		    (single_writer ? F_SEAL_FUTURE_WRITE : 0);

	if (fcntl(region->fd, F_ADD_SEALS, seals))
		return fail_errno("cannot seal the region");
	region->flags |= single_writer ? BERTH_REGION_IS_SEALED : 0;
	return 0;
}

/* Takes @host, which may be NULL. */
static int create(struct host *host, size_t bytes, const struct berth_region_opts *opts,
		  struct berth_region **out)
{
	struct berth_region *region = new_region(opts);
	struct placement placement = { 0 };
	int ret = 0;

	if (!region) {
		berth_host_close(host);
		return fail_no_memory();
	}
	region->host = host;
	if (opts->flags & BERTH_REGION_NODE)
		ret = berth_placement_on_node(&placement, opts->node, &region->fallbacks);
	if (opts->flags & BERTH_REGION_INTERLEAVE)
		ret = berth_placement_interleave(&placement, opts->nodes, &region->fallbacks);
	if (!ret)
		ret = allocate_pages(region, bytes, opts->pages, &placement);
	if (!ret)
		ret = seal(region, opts->flags & BERTH_REGION_SINGLE_WRITER);
	region->node = berth_placement_node(&placement);
	region->flags |= placement.enforced ? BERTH_REGION_IS_NODE_ENFORCED : 0;
	berth_placement_clear(&placement);
	return finish(region, opts, ret, out);
}

static int reserve_name(const char *name, const struct berth_region_opts *opts, struct host **host)
{
	int64_t deadline = berth_deadline(NAME_LINGER_NS), pause_ns = 0;
	struct meeting meeting;
	int ret = berth_meeting_init(&meeting, "region", name, NULL, opts->key, opts->socket_dir);

	if (ret)
		return ret;
	do
		ret = berth_host_reserve(&meeting, host);
	while (ret == -EEXIST && berth_meeting_pause(deadline, &pause_ns) != -ETIMEDOUT);
	return ret;
}

int berth_region_create(const char *name, size_t bytes, const struct berth_region_opts *user_opts,
			struct berth_region **region)
{
	struct berth_region_opts opts;
	struct host *host = NULL;
	int ret = region ? read_opts(&opts, user_opts) : fail_null();

	if (!ret)
		ret = check_size(bytes);
	if (!ret && name)
		ret = reserve_name(name, &opts, &host);
	return ret ? ret : create(host, bytes, &opts, region);
}

int berth_region_publish(struct berth_region *region)
{
	int ret;

	if (!region)
		return fail_null();
	if (!region->host)
		return fail(-EINVAL, "only a region that was created with a name can be published");
	pthread_mutex_lock(&region->publishing);
	ret = berth_host_publish(region->host, region->fd);
	pthread_mutex_unlock(&region->publishing);
	return ret;
}

/* A read-only fd of its own keeps mprotect() from making the mapping writable. */
static int copy_fd(int fd, bool read_only)
{
	char path[32];
	int copy;

	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	copy = read_only ? open(path, O_RDONLY | O_CLOEXEC) : -1;
	return copy >= 0 ? copy : fcntl(fd, F_DUPFD_CLOEXEC, 0);
}

static int adopt(struct berth_region *region, int fd, bool read_only)
{
	int seals = fcntl(fd, F_GET_SEALS);
	bool sealed = seals & (F_SEAL_WRITE | F_SEAL_FUTURE_WRITE);
	struct statfs filesystem;
	struct stat status;
	int ret;

	if (fstat(fd, &status) || fstatfs(fd, &filesystem))
		return fail_errno("cannot attach to fd %d", fd);
	if (seals < 0 || !(seals & F_SEAL_SHRINK) || !status.st_size ||
	    status.st_size > (off_t)MAX_BYTES)
		return fail(-EINVAL,
			    "fd %d is not a region, which is a memfd sealed against shrinking", fd);
	if (!read_only && (sealed || (fcntl(fd, F_GETFL) & O_ACCMODE) != O_RDWR))
		return fail(
			-EACCES,
			"the region cannot be written from here; attach with BERTH_REGION_READ_ONLY");

	region->fd = berth_fd_lift(copy_fd(fd, read_only));
	if (region->fd < 0)
		return fail_errno("cannot attach to fd %d", fd);
	region->hugetlb = filesystem.f_type == HUGETLBFS_MAGIC;
	region->flags =
		(read_only ? BERTH_REGION_IS_READ_ONLY : 0) | (sealed ? BERTH_REGION_IS_SEALED : 0);
	ret = map(region, status.st_size, !read_only);
	if (!ret)
		madvise(region->memory.data, region->memory.bytes, MADV_POPULATE_READ);
	return ret;
}

/* @expected is the size that was asked for, or 0. */
static int attach(int fd, size_t expected, const struct berth_region_opts *opts,
		  struct berth_region **out)
{
	struct berth_region *region = new_region(opts);
	struct stat status;
	int ret;

	if (!region)
		return fail_no_memory();
	ret = adopt(region, fd, opts->flags & BERTH_REGION_READ_ONLY);
	if (!ret && region->hugetlb && !fstat(fd, &status))
		expected = align_up(expected, status.st_blksize);
	if (!ret && expected && expected != region->memory.bytes)
		ret = fail(-EINVAL, "the region exists with %zu bytes, not %zu",
			   region->memory.bytes, expected);
	return finish(region, opts, ret, out);
}

int berth_region_attach_fd(int fd, const struct berth_region_opts *user_opts,
			   struct berth_region **region)
{
	struct berth_region_opts opts;
	int ret = region ? read_opts(&opts, user_opts) : fail_null();

	return ret ? ret : attach(fd, 0, &opts, region);
}

/* Creates only if @created is not NULL. */
static int open_named(const char *name, size_t bytes, const struct berth_region_opts *user_opts,
		      int64_t timeout_ns, struct berth_region **region, int *created)
{
	struct berth_region_opts opts;
	struct host *host = NULL;
	struct meeting meeting;
	int fd, ret = read_opts(&opts, user_opts);

	if (!ret)
		ret = berth_meeting_init(&meeting, "region", name, NULL, opts.key, opts.socket_dir);
	if (!ret)
		ret = berth_meet(&meeting, berth_deadline(timeout_ns), created ? &host : NULL, &fd);
	if (ret)
		return ret;
	if (created)
		*created = host != NULL;
	if (host)
		return create(host, bytes, &opts, region);
	if (created && (opts.flags & BERTH_REGION_SINGLE_WRITER))
		opts.flags |= BERTH_REGION_READ_ONLY;
	ret = attach(fd, bytes, &opts, region);
	berth_private_fd_close(fd);
	return ret;
}

int berth_region_attach(const char *name, const struct berth_region_opts *opts, int64_t timeout_ns,
			struct berth_region **region)
{
	return region ? open_named(name, 0, opts, timeout_ns, region, NULL) : fail_null();
}

int berth_region_create_or_attach(const char *name, size_t bytes,
				  const struct berth_region_opts *opts, int64_t timeout_ns,
				  struct berth_region **region, int *created)
{
	int ret = region && created ? check_size(bytes) : fail_null();

	return ret ? ret : open_named(name, bytes, opts, timeout_ns, region, created);
}

void *berth_region_data(const struct berth_region *region)
{
	return region ? region->memory.data : NULL;
}

size_t berth_region_bytes(const struct berth_region *region)
{
	return region ? region->memory.bytes : 0;
}

int berth_region_fd(const struct berth_region *region)
{
	return region ? region->fd : fail_null();
}

int berth_region_info(const struct berth_region *region, struct berth_region_info *info)
{
	struct berth_region_info result = { .pages = BERTH_PAGES_HUGETLB };

	if (!region)
		return fail_null();
	result.flags = region->flags;
	result.node = region->node;
	result.fallbacks = region->fallbacks.text;
	result.huge_bytes = region->memory.bytes;
	if (!region->hugetlb) {
		result.huge_bytes =
			berth_memory_huge_bytes(region->memory.data, region->memory.bytes);
		result.pages = result.huge_bytes ? BERTH_PAGES_TRANSPARENT : BERTH_PAGES_SMALL;
		/* A child does not inherit memory locks. */
		if (region->generation != berth_fork_generation)
			result.flags &= ~BERTH_REGION_IS_PINNED;
	}
	return result_write(berth_region_info, fallbacks, info, &result);
}

int berth_region_placement(const struct berth_region *region, int node, size_t *bytes)
{
	size_t page = berth_page_bytes(), found = 0;
	void *pages[512];
	int nodes[ARRAY_SIZE(pages)];

	if (!region || !bytes)
		return fail_null();
	for (size_t at = 0; at < region->memory.bytes;) {
		size_t count =
			min_size(ARRAY_SIZE(pages), div_round_up(region->memory.bytes - at, page));

		/* Only pages that this process has mapped are reported. */
		madvise(region->memory.data + at, count * page, MADV_POPULATE_READ);
		for (size_t i = 0; i < count; i++)
			pages[i] = region->memory.data + at + i * page;
		if (move_pages(0, count, pages, NULL, nodes, 0) < 0)
			return fail_errno("cannot ask where pages lie: move_pages");
		for (size_t i = 0; i < count; i++, at += page)
			if (node >= 0 && nodes[i] == node)
				found += min_size(page, region->memory.bytes - at);
	}
	*bytes = found;
	return 0;
}
