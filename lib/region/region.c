// SPDX-License-Identifier: MIT
/* The public calls on regions. */
#include <fcntl.h>
#include <unistd.h>

#include "region.h"

#define KNOWN_FLAGS                                                                                \
	(BERTH_REGION_STRICT | BERTH_REGION_NODE | BERTH_REGION_INTERLEAVE | BERTH_REGION_NO_PIN | \
	 BERTH_REGION_READ_ONLY | BERTH_REGION_SINGLE_WRITER | BERTH_REGION_PERSISTENT)

/* A process that has just died or forked may hold a name for a moment longer. */
#define NAME_LINGER_NS (200 * BERTH_MSEC)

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

static int check_creation(const char *name, size_t bytes, const struct berth_region_opts *opts)
{
	if (!bytes || bytes > MAX_BYTES)
		return fail(bytes ? -ENOMEM : -EINVAL, "a region cannot have %zu bytes", bytes);
	if ((opts->flags & BERTH_REGION_PERSISTENT) && (!name || !opts->key))
		return fail(
			name ? -ENOKEY : -EINVAL,
			"a persistent region needs a name and a key, by which a successor finds it");
	return 0;
}

static struct berth_region *new_region(const struct berth_region_opts *opts)
{
	struct berth_region *region = calloc(1, sizeof(*region));

	if (!region)
		return NULL;
	berth_fork_watch();
	region->fd = region->holder = region->marker = -1;
	region->node = BERTH_NO_NODE;
	region->generation = berth_fork_generation;
	region->fallbacks.strict = opts->flags & BERTH_REGION_STRICT;
	pthread_mutex_init(&region->lock, NULL);
	return region;
}

int berth_region_keep_holder(struct berth_region *region, int holder)
{
	if (holder < 0)
		return 0;
	region->holder = berth_fd_lift(fcntl(holder, F_DUPFD_CLOEXEC, 0));
	if (region->holder < 0)
		return fail_errno("cannot copy the region's fd");
	region->flags |= BERTH_REGION_IS_ADOPTED;
	return 0;
}

void berth_region_drop_memory(struct berth_region *region)
{
	berth_extent_unmap(&region->memory);
	if (region->fd >= 0 && region->fd != region->holder)
		close(region->fd);
	/* The module ignores this from a forked child. */
	berth_dev_leave(region->holder);
	if (region->holder >= 0)
		close(region->holder);
	region->fd = region->holder = -1;
}

static void release_name(struct berth_region *region)
{
	berth_server_close(region->server);
	region->server = NULL;
	if (region->generation == berth_fork_generation)
		berth_private_fd_close(region->marker);
	region->marker = -1;
}

void berth_region_leave(struct berth_region *region)
{
	if (!region)
		return;
	release_name(region);
	berth_record_close(region->record);
	region->record = NULL;
	berth_dev_leave(region->holder);
}

void berth_region_close(struct berth_region *region)
{
	if (!region)
		return;
	release_name(region);
	berth_record_close(region->record);
	berth_region_unregister(region);
	berth_region_drop_memory(region);
	free(region);
}

/* The kernel allows no long-term pin in a movable zone, so it first migrates the pages out. */
static int check_still_on_node(struct berth_region *region)
{
	size_t bytes = 0;
	int ret;

	if (region->holder < 0 || region->node == BERTH_NO_NODE ||
	    !(region->flags & BERTH_REGION_IS_NODE_ENFORCED))
		return 0;
	ret = berth_region_placement(region, region->node, &bytes);
	if (ret || bytes >= region->memory.bytes)
		return ret;
	region->flags &= ~BERTH_REGION_IS_NODE_ENFORCED;
	return berth_fall_back(
		&region->fallbacks, -ENOMEM,
		"node %d not enforced: pinning moved %zu bytes off it, since its memory is in a movable zone; use BERTH_REGION_NO_PIN",
		region->node, region->memory.bytes - bytes);
}

/* A reader of the module's region has no memfd, so all of its holders use the module's id. */
static int add_record(struct berth_region *region, const char *name)
{
	struct berth_ioc_region described;

	region->record = berth_record_create(sizeof(*region->record));
	if (!region->record)
		return -ENOMEM;
	region->record->id =
		region->holder >= 0 && !berth_dev_describe(region->holder, NULL, &described)
			? described.id | UINT64_C(1) << 63
			: berth_memfd_id(region->fd);
	region->record->shared_bytes = region->memory.bytes;
	region->record->node = region->node;
	berth_record_publish(region->record, BERTH_JOB_KIND_REGION, name, NULL);
	return 0;
}

/* The last step of creating and attaching: pins and returns @region, or closes it. */
static int finish(struct berth_region *region, const char *name,
		  const struct berth_region_opts *opts, int ret, struct berth_region **out)
{
	/* Hugetlb pages never swap, but only the module keeps them from migrating. */
	bool pinned = region->hugetlb && region->holder < 0;

	if (!ret && !pinned && !(opts->flags & BERTH_REGION_NO_PIN))
		ret = berth_hold_pin_once(region->holder, region->memory.data, region->memory.bytes,
					  &pinned, &region->fallbacks);
	if (!ret && pinned)
		ret = check_still_on_node(region);
	if (!ret)
		ret = add_record(region, name);
	if (ret) {
		berth_region_close(region);
		return ret;
	}
	region->flags |= pinned ? BERTH_REGION_IS_PINNED : 0;
	*out = region;
	return 0;
}

/* Takes ownership of @server, which may be NULL. */
static int create(const char *name, struct rendezvous_server *server, size_t bytes,
		  const struct berth_region_opts *opts, struct berth_region **out)
{
	struct berth_region *region = new_region(opts);
	if (!region) {
		berth_server_close(server);
		return fail_no_memory();
	}
	region->server = server;
	if (server && berth_server_holder(server) >= 0)
		region->marker = berth_marker_open(berth_server_rendezvous(server));
	return finish(region, name, opts, berth_region_allocate(region, bytes, opts), out);
}

static int find_rendezvous(struct rendezvous *rendezvous, const char *name,
			   const struct berth_region_opts *opts)
{
	return berth_rendezvous_init(rendezvous, RENDEZVOUS_REGION, name, NULL, opts->key,
				     opts->socket_dir);
}

static int reserve_name(const char *name, const struct berth_region_opts *opts,
			struct rendezvous_server **server)
{
	int64_t deadline = berth_deadline(NAME_LINGER_NS), pause_ns = 0;
	struct rendezvous rendezvous;
	int ret = find_rendezvous(&rendezvous, name, opts);

	if (ret)
		return ret;
	rendezvous.shares_name = true;
	do
		ret = berth_server_reserve(&rendezvous, server);
	while (ret == -EEXIST && berth_rendezvous_pause(deadline, &pause_ns) != -ETIMEDOUT);
	return ret;
}

int berth_region_create(const char *name, size_t bytes, const struct berth_region_opts *user_opts,
			struct berth_region **region)
{
	struct berth_region_opts opts;
	struct rendezvous_server *server = NULL;
	int ret = region ? read_opts(&opts, user_opts) : fail_null();

	if (!ret)
		ret = check_creation(name, bytes, &opts);
	if (!ret && name)
		ret = reserve_name(name, &opts, &server);
	return ret ? ret : create(name, server, bytes, &opts, region);
}

int berth_region_publish(struct berth_region *region)
{
	int ret;

	if (!region)
		return fail_null();
	if (!region->server)
		return fail(-EINVAL, "only a region that was created with a name can be published");
	pthread_mutex_lock(&region->lock);
	ret = berth_server_publish(region->server, region->fd);
	pthread_mutex_unlock(&region->lock);
	return ret;
}

/* Takes over the share of the name that came with @access, if there is one. */
static int keep_name(struct berth_region *region, struct access *access)
{
	int ret = access->server ? berth_server_resume(access->server, access->memfd) : 0;

	if (ret)
		return berth_fall_back(&region->fallbacks, ret, "name not kept by this process: %s",
				       berth_last_error());
	region->server = access->server;
	access->server = NULL;
	return 0;
}

/* @expected is the size that was asked for, or 0. */
static int attach(const char *name, struct access *access, size_t expected,
		  const struct berth_region_opts *opts, struct berth_region **out)
{
	struct berth_region *region = new_region(opts);
	bool read_only = opts->flags & BERTH_REGION_READ_ONLY;
	int ret;

	if (!region)
		return fail_no_memory();
	ret = berth_region_map_shared(region, access, expected, read_only);
	return finish(region, name, opts, ret ?: keep_name(region, access), out);
}

/* @fd is a memfd, or another process's holder. */
static int gain_access(int fd, bool read_only, struct access *access)
{
	int ret;

	if (!berth_dev_is_holder(fd)) {
		access->memfd = private_fd(fcntl(fd, F_DUPFD_CLOEXEC, 0));
		return access->memfd < 0 ? fail_errno("cannot attach to fd %d", fd)
					 : berth_access_find_holder(access, read_only);
	}
	ret = berth_dev_reopen(fd, read_only, &access->holder);
	if (ret == -EACCES)
		return fail_unwritable();
	return ret || read_only ? ret : berth_dev_memfd(access->holder, &access->memfd);
}

int berth_region_attach_fd(int fd, const struct berth_region_opts *user_opts,
			   struct berth_region **region)
{
	struct berth_region_opts opts;
	struct access access = NO_ACCESS;
	int ret = region ? read_opts(&opts, user_opts) : fail_null();

	if (!ret)
		ret = gain_access(fd, opts.flags & BERTH_REGION_READ_ONLY, &access);
	if (!ret)
		ret = attach(NULL, &access, 0, &opts, region);
	berth_access_close(&access);
	return ret;
}

/* Creates only if @created is not NULL. */
static int open_named(const char *name, size_t bytes, const struct berth_region_opts *user_opts,
		      int64_t timeout_ns, struct berth_region **region, int *created,
		      bool shares_name)
{
	struct berth_region_opts opts;
	struct rendezvous_server *server = NULL;
	struct rendezvous rendezvous;
	struct access access;
	bool keeps_name_in_module;
	int ret = read_opts(&opts, user_opts);

	if (!ret && created)
		ret = check_creation(name, bytes, &opts);
	if (!ret)
		ret = find_rendezvous(&rendezvous, name, &opts);
	if (ret)
		return ret;
	if (created && (opts.flags & BERTH_REGION_SINGLE_WRITER))
		opts.flags |= BERTH_REGION_READ_ONLY;
	rendezvous.shares_name = shares_name;
	rendezvous.read_only = opts.flags & BERTH_REGION_READ_ONLY;
	ret = berth_rendezvous_join(&rendezvous, berth_deadline(timeout_ns),
				    created ? &server : NULL, &access);
	if (ret)
		return ret;
	if (created)
		*created = server != NULL;
	keeps_name_in_module = shares_name && !server && !access.server && rendezvous.in_module;
	ret = server ? create(name, server, bytes, &opts, region)
		     : attach(name, &access, bytes, &opts, region);
	if (!ret && keeps_name_in_module)
		(*region)->marker = berth_marker_open(&rendezvous);
	berth_access_close(&access);
	return ret;
}

int berth_region_attach(const char *name, const struct berth_region_opts *opts, int64_t timeout_ns,
			struct berth_region **region)
{
	return region ? open_named(name, 0, opts, timeout_ns, region, NULL, true) : fail_null();
}

int berth_region_attach_without_name(const char *name, const struct berth_region_opts *opts,
				     int64_t timeout_ns, struct berth_region **region)
{
	return open_named(name, 0, opts, timeout_ns, region, NULL, false);
}

int berth_region_create_or_attach(const char *name, size_t bytes, int *created,
				  const struct berth_region_opts *opts, int64_t timeout_ns,
				  struct berth_region **region)
{
	return region && created ? open_named(name, bytes, opts, timeout_ns, region, created, true)
				 : fail_null();
}

int berth_region_remove(const char *name, const struct berth_region_opts *user_opts)
{
	struct berth_region_opts opts;
	struct rendezvous rendezvous;
	int holder = -1, ret = read_opts(&opts, user_opts);

	if (!ret)
		ret = find_rendezvous(&rendezvous, name, &opts);
	if (ret)
		return ret;
	ret = rendezvous.in_module ? berth_dev_find(&rendezvous.name, false, &holder) : NO_MODULE;
	if (!ret)
		ret = berth_dev_remove(holder, NULL);
	berth_private_fd_close(holder);
	if (ret == NO_MODULE || ret == -ENOENT || ret == -EACCES)
		return fail(-ENOENT, "the kernel module has no published %s with this key",
			    rendezvous.title);
	return ret;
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

int berth_region_get_info(const struct berth_region *region, struct berth_region_info *info)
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
		if (region->holder < 0 && region->generation != berth_fork_generation)
			result.flags &= ~BERTH_REGION_IS_PINNED;
	}
	return result_write(berth_region_info, fallbacks, info, &result);
}

static int ask_module(const struct berth_region *region, int node, size_t *bytes)
{
	struct berth_ioc_node_usage *usage = calloc(node + 1, sizeof(*usage));
	int ret = usage ? berth_dev_placement(region->holder, NULL, usage, node + 1)
			: fail_no_memory();

	if (!ret)
		*bytes = usage[node].resident_bytes;
	free(usage);
	return ret;
}

int berth_region_placement(const struct berth_region *region, int node, size_t *bytes)
{
	size_t page = berth_page_bytes(), found = 0;
	void *pages[512];
	int nodes[ARRAY_SIZE(pages)], ret;

	if (!region || !bytes)
		return fail_null();
	if (region->holder >= 0 && node >= 0 && node <= UINT16_MAX)
		return ask_module(region, node, bytes);
	for (size_t at = 0; at < region->memory.bytes;) {
		size_t count =
			min_size(ARRAY_SIZE(pages), div_round_up(region->memory.bytes - at, page));

		/* Only pages that this process has mapped are reported. */
		madvise(region->memory.data + at, count * page, MADV_POPULATE_READ);
		for (size_t i = 0; i < count; i++)
			pages[i] = region->memory.data + at + i * page;
		ret = berth_numa_find_pages(pages, count, nodes);
		if (ret)
			return fail(ret, "cannot ask where pages lie: %s", berth_last_error());
		for (size_t i = 0; i < count; i++, at += page)
			if (node >= 0 && nodes[i] == node)
				found += min_size(page, region->memory.bytes - at);
	}
	*bytes = found;
	return 0;
}
