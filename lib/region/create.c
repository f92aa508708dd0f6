// SPDX-License-Identifier: MIT
/* Making a new region's memory. */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "region.h"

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
		ret = berth_memory_map(region->fd, &region->memory, bytes, true);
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
		berth_region_drop_memory(region);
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

/* gVisor accepts the seal against writing, and older versions of it then ignore that seal. */
static bool can_be_written(const struct berth_region *region)
{
	void *page = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_SHARED, region->fd, 0);

	if (page == MAP_FAILED)
		return false;
	munmap(page, 1);
	return true;
}

static int seal(struct berth_region *region, bool single_writer)
{
	int seals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL |
		    (single_writer ? F_SEAL_FUTURE_WRITE : 0);

	if (fcntl(region->fd, F_ADD_SEALS, seals))
		return fail_errno("cannot seal the region");
	region->flags |= single_writer ? BERTH_REGION_IS_SEALED : 0;
	if (single_writer && can_be_written(region))
		return berth_fall_back(
			&region->fallbacks, -EOPNOTSUPP,
			"other processes can still write to the region: this kernel ignores F_SEAL_FUTURE_WRITE");
	return 0;
}

static int adopt(struct berth_region *region, bool persistent)
{
	int holder = -1;
	int ret = berth_hold_adopt(region->server, RENDEZVOUS_REGION, region->fd, &persistent,
				   &region->fallbacks, &holder);

	if (!ret)
		ret = berth_region_keep_holder(region, holder);
	berth_private_fd_close(holder);
	region->flags |= persistent ? BERTH_REGION_IS_PERSISTENT : 0;
	return ret;
}

int berth_region_allocate(struct berth_region *region, size_t bytes,
			  const struct berth_region_opts *opts)
{
	struct placement placement = { 0 };
	int ret = 0;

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
	return ret ? ret : adopt(region, opts->flags & BERTH_REGION_PERSISTENT);
}
