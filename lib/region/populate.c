// SPDX-License-Identifier: MIT
/* Allocating every page of a mapping, in parallel and from the right node. */
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "internal.h"

#define BYTES_PER_THREAD (16 * MIB)
#define MAX_THREADS 16

/*
 * Other processes may be allocating too, so the room is checked again after this share of it has
 * been taken. The share is small enough that all the ranks of a host can take one unnoticed.
 */
#define UNCHECKED_SHARE BERTH_HOST_RANKS_MAX
#define LEAST_UNCHECKED_BYTES (4 * MIB)

struct job {
	int fd;
	const struct extent *extent;
	size_t chunk_bytes;
	size_t stripes;
	bool collapse;
	int error; /* the first errno */
	size_t begun_bytes;
	size_t check_at; /* the @begun_bytes at which the room is checked next */
	bool ran_out;
};

/* The work for one node: every Nth chunk, where N is the number of stripes. */
struct stripe {
	struct job *job;
	struct berth_set cpus;
	size_t next;
};

static bool fault_in(const struct job *job, size_t at, size_t bytes)
{
	return berth_memory_allocate(job->fd, job->extent, at, bytes);
}

/*
 * MADV_COLLAPSE works even where shmem_enabled is "never". It needs one page of the chunk to
 * be present, and puts the huge page on that page's node. The kernel interleaves by page
 * index, so fault in a page whose index puts successive chunks on successive nodes.
 */
static void make_huge(const struct job *job, size_t chunk)
{
	size_t page = berth_page_bytes(), at = chunk * job->chunk_bytes;
	size_t seed = (chunk + job->stripes - at / page % job->stripes) % job->stripes;

	if (!fault_in(job, at + seed * page % job->chunk_bytes, page))
		return;
	for (int tries = 0; tries < 3; tries++)
		if (!madvise(job->extent->data + at, job->chunk_bytes, MADV_COLLAPSE) ||
		    errno != EAGAIN)
			break;
}

/* Counts a chunk as begun. Returns false if that and the later ones no longer fit. */
static bool has_room(struct job *job, size_t bytes)
{
	size_t begun = fetch_add(&job->begun_bytes, bytes);
	uint64_t room;

	if (begun < load_relaxed(&job->check_at))
		return true;
	if (berth_memory_check_limits(job->extent->bytes - begun, &room))
		return false;
	store_relaxed(&job->check_at,
		      begun + max_size(room / UNCHECKED_SHARE, LEAST_UNCHECKED_BYTES));
	return true;
}

static void fill_stripe(struct stripe *stripe)
{
	struct job *job = stripe->job;

	while (!load_relaxed(&job->error)) {
		size_t chunk = fetch_add(&stripe->next, job->stripes);
		size_t at = chunk * job->chunk_bytes, bytes;

		if (at >= job->extent->bytes)
			return;
		bytes = min_size(job->chunk_bytes, job->extent->bytes - at);
		if (!has_room(job, bytes)) {
			store_relaxed(&job->ran_out, true);
			store_relaxed(&job->error, ENOMEM);
			return;
		}
		if (job->collapse && bytes == job->chunk_bytes)
			make_huge(job, chunk);
		if (!fault_in(job, at, bytes))
			store_relaxed(&job->error, errno);
	}
}

/* A thread on the target node zeroes pages faster, and places them there even without mbind(). */
static void *fill_from_node(void *arg)
{
	struct stripe *stripe = arg;

	if (berth_set_count(&stripe->cpus))
		berth_affinity_set(&stripe->cpus);
	fill_stripe(stripe);
	return NULL;
}

static size_t count_threads(size_t bytes)
{
	size_t threads = min_size(bytes / BYTES_PER_THREAD, MAX_THREADS);
	struct berth_set cpus = { 0 };
	struct cgroup_limits limits;

	if (threads <= 1)
		return 1;
	if (!berth_affinity_get(&cpus))
		threads = min_size(threads, berth_set_count(&cpus));
	berth_set_clear(&cpus);
	berth_cgroup_limits(berth_sysroot(), &limits);
	if (limits.quota_millicpus)
		threads = min_size(threads, div_round_up(limits.quota_millicpus, 1000));
	return threads;
}

static int fill_in_parallel(struct job *job, const struct placement *placement, size_t count)
{
	struct stripe *stripes = calloc(job->stripes, sizeof(*stripes));
	pthread_t *threads = calloc(count, sizeof(*threads));
	int ret = stripes && threads ? 0 : fail_no_memory();
	size_t started = 0;
	int node = -1;

	for (size_t i = 0; !ret && i < job->stripes; i++) {
		stripes[i] = (struct stripe){ .job = job, .next = i };
		node = berth_set_next(&placement->nodes, node);
		if (node < 0)
			continue;
		ret = berth_set_merge(&stripes[i].cpus,
				      &berth_topo_find_node(placement->topo, node)->cpus);
		berth_set_intersect(&stripes[i].cpus, &placement->topo->allowed_cpus);
	}
	while (!ret && started < count &&
	       !berth_thread_start(&threads[started], "berth-populate", fill_from_node,
				   &stripes[started % job->stripes]))
		started++;
	while (started)
		pthread_join(threads[--started], NULL);

	for (size_t i = 0; stripes && i < job->stripes; i++) {
		/* Fill what is left, in case threads could not be started. */
		if (!ret)
			fill_stripe(&stripes[i]);
		berth_set_clear(&stripes[i].cpus);
	}
	free(threads);
	free(stripes);
	return ret;
}

int berth_populate(int fd, const struct extent *extent, enum berth_pages pages,
		   struct placement *placement, struct fallbacks *fallbacks)
{
	size_t nodes = berth_set_count(&placement->nodes), threads = count_threads(extent->bytes);
	struct job job = {
		.fd = fd,
		.extent = extent,
		.chunk_bytes = berth_huge_page_bytes(),
		.stripes = max_size(nodes, 1),
		.check_at = pages == BERTH_PAGES_HUGETLB ? SIZE_MAX : LEAST_UNCHECKED_BYTES,
		/* Small sizes must not take a huge page, which is 512 MiB with 64 KiB pages. */
		.collapse = (pages == BERTH_PAGES_AUTO || pages == BERTH_PAGES_TRANSPARENT) &&
			    extent->bytes >= berth_huge_page_bytes(),
	};
	struct stat status;
	int ret = 0;

	if (pages != BERTH_PAGES_HUGETLB) {
		ret = berth_memory_check_room(extent->bytes);
		madvise(extent->data, extent->bytes,
			job.collapse ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
	} else if (!fstat(fd, &status)) {
		job.chunk_bytes = status.st_blksize;
	}
	if (!ret)
		ret = berth_placement_apply(placement, extent->data, extent->bytes, fallbacks);
	if (ret)
		return ret;

	if (threads > 1 || job.stripes > 1 || (nodes && !placement->soft && !placement->enforced))
		ret = fill_in_parallel(&job, placement,
				       div_round_up(threads, job.stripes) * job.stripes);
	else
		fill_stripe(&(struct stripe){ .job = &job });
	if (!ret && job.ran_out)
		ret = fail(
			-ENOMEM,
			"cannot allocate %zu bytes: other allocations took the room on the host or in the cgroup meanwhile; raise the memory limit or ask for less",
			extent->bytes);
	if (!ret && job.error)
		ret = fail(-ENOMEM, "cannot allocate %zu bytes of shared memory: %s", extent->bytes,
			   job.error == EFAULT ? "the kernel has no such pages"
					       : strerror(job.error));
	return ret;
}
