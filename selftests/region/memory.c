// SPDX-License-Identifier: MIT
/* What memory a region gets, and what it says when it gets less. */
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "support.h"

#include "support/internals.h"

static struct berth_region *region;
static struct berth_region_info info;

static int create(TESTER, size_t bytes, const struct berth_region_opts *opts)
{
	int ret;

	berth_region_close(region);
	region = NULL;
	ret = berth_region_create(NULL, bytes, opts, &region);
	if (!ret)
		info = region_info(_metadata, region);
	return ret;
}

#define CREATE(bytes, ...) create(_metadata, bytes, OPTS(__VA_ARGS__))

static void check_allocated(TESTER)
{
	struct stat status;

	CHECK(!fstat(berth_region_fd(region), &status));
	ASSERT_EQ(berth_region_bytes(region), (size_t)status.st_size);
	ASSERT_GE(status.st_blocks * 512, status.st_size);
}

static int first_node(TESTER)
{
	struct berth_topo *topo;
	int node;

	OK(berth_topo_open_nodes(&topo));
	node = berth_set_next(&topo->allowed_nodes, -1);
	berth_topo_close(topo);
	return node;
}

TEST(is_zeroed_sealed_and_allocated_in_full)
{
	static const size_t sizes[] = { 1, 4097, 2 * MIB, 5 * MIB + 3, 129 * MIB };

	NEEDS(advice);
	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		OK(CREATE(sizes[i], .pages = i % 2 ? BERTH_PAGES_SMALL : BERTH_PAGES_AUTO));
		check_allocated(_metadata);
		ASSERT_EQ(sizes[i], berth_region_bytes(region));
		ASSERT_EQ(0, ((char *)berth_region_data(region))[sizes[i] - 1]);
		CHECK(ftruncate(berth_region_fd(region), 0) &&
		      ftruncate(berth_region_fd(region), 1 << 30));
		ASSERT_EQ(FD_CLOEXEC, fcntl(berth_region_fd(region), F_GETFD));
	}
}

TEST(is_allocated_on_a_kernel_that_cannot_populate)
{
	NEEDS(seccomp);
	CHECK(deny_syscall("madvise", EINVAL));
	OK(CREATE(5 * MIB + 3, .pages = BERTH_PAGES_AUTO));
	check_allocated(_metadata);
}

TEST(lies_on_the_node_asked_for)
{
	int node = first_node(_metadata);
	size_t bytes;

	NEEDS(move_pages);
	OK(CREATE(64 * MIB + 5, .flags = BERTH_REGION_NODE | BERTH_REGION_NO_PIN, .node = node));
	if (strstr(info.fallbacks, "mbind"))
		SKIP(return, "%s", info.fallbacks);
	CHECK(info.node == node && (info.flags & BERTH_REGION_IS_NODE_ENFORCED));
	OK(berth_region_placement(region, node, &bytes));
	ASSERT_EQ(64 * MIB + 5, bytes);
	OK(berth_region_placement(region, node + 1, &bytes));
	ASSERT_EQ(0, bytes);
}

TEST(interleaving_spreads_evenly)
{
	struct berth_topo *topo;
	size_t bytes, nodes;

	NEEDS(move_pages);
	OK(berth_topo_open_nodes(&topo));
	nodes = berth_set_count(&topo->allowed_nodes);
	for (int pages = BERTH_PAGES_AUTO; pages <= BERTH_PAGES_SMALL; pages++) {
		OK(CREATE(nodes * 8 * MIB, .flags = BERTH_REGION_INTERLEAVE,
			  .nodes = &topo->allowed_nodes, .pages = pages));
		ASSERT_EQ(BERTH_NO_NODE, info.node);
		if (!(info.flags & BERTH_REGION_IS_NODE_ENFORCED))
			break;
		set_for_each(node, &topo->allowed_nodes) {
			OK(berth_region_placement(region, node, &bytes));
			ASSERT_EQ(8 * MIB, bytes);
		}
	}
	berth_topo_close(topo);
	if (!(info.flags & BERTH_REGION_IS_NODE_ENFORCED))
		SKIP(return, "%s", info.fallbacks);
}

TEST(transparent_huge_pages_reach_those_who_attach)
{
	struct berth_region *other;

	OK(CREATE(4 * MIB, .pages = BERTH_PAGES_SMALL));
	CHECK(info.pages == BERTH_PAGES_SMALL && !info.huge_bytes);
	OK(CREATE(9 * MIB, .pages = BERTH_PAGES_TRANSPARENT, .flags = BERTH_REGION_NO_PIN));
	if (*info.fallbacks)
		SKIP(return, "%s", info.fallbacks);
	CHECK(info.pages == BERTH_PAGES_TRANSPARENT && info.huge_bytes == 8 * MIB);
	OK(berth_region_attach_fd(berth_region_fd(region), NULL, &other));
	ASSERT_EQ(8 * MIB, region_info(_metadata, other).huge_bytes);
	berth_region_close(other);
}

TEST(says_when_it_gets_no_transparent_huge_pages)
{
	NEEDS(advice);
	CHECK(!prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0));
	OK(CREATE(4 * MIB, .pages = BERTH_PAGES_TRANSPARENT));
	ASSERT_EQ(BERTH_PAGES_SMALL, info.pages);
	CHECK_TEXT(info.fallbacks, "only 0 of 4194304 bytes");
	FAILS(ENOMEM, "strict",
	      CREATE(4 * MIB, .pages = BERTH_PAGES_TRANSPARENT, .flags = BERTH_REGION_STRICT));
}

TEST(hugetlb_pages)
{
	OK(CREATE(MIB, .pages = BERTH_PAGES_HUGETLB));
	if (info.pages != BERTH_PAGES_HUGETLB)
		SKIP(return, "this host has no free hugetlb pages");
	check_allocated(_metadata);
	CHECK(berth_region_bytes(region) > MIB && (info.flags & BERTH_REGION_IS_PINNED));
}

TEST(says_when_it_gets_no_hugetlb_pages)
{
	char *meminfo = berth_file_read("/proc/meminfo");
	size_t free_pages = berth_text_number(meminfo, "HugePages_Free:");

	NEEDS(advice);
	free(meminfo);
	if (free_pages)
		SKIP(return, "this host has free hugetlb pages");
	OK(CREATE(MIB, .pages = BERTH_PAGES_HUGETLB));
	CHECK_TEXT(info.fallbacks, "vm.nr_hugepages");
	check_allocated(_metadata);
	FAILS(ENOMEM, "hugetlb",
	      CREATE(MIB, .pages = BERTH_PAGES_HUGETLB, .flags = BERTH_REGION_STRICT));
}

static size_t pinned_bytes(void)
{
	struct berth_module_info module_info = { .size = sizeof(module_info) };
	char *status = berth_file_read("/proc/self/status");
	size_t locked = berth_text_number(status, "VmLck:") * KIB;
	struct berth_module *module = NULL;

	if (!berth_module_open(NULL, &module))
		berth_module_get_info(module, &module_info);
	berth_module_close(module);
	free(status);
	return locked + module_info.pinned_bytes;
}

TEST(is_pinned_within_the_memlock_limit_and_names_it_beyond)
{
	NEEDS(mlock2);
	CHECK(limit_memlock(64 * KIB));
	OK(CREATE(64 * KIB, .flags = BERTH_REGION_STRICT));
	CHECK((info.flags & BERTH_REGION_IS_PINNED) && pinned_bytes() == 64 * KIB);
	OK(CREATE(MIB, .flags = 0));
	CHECK(!(info.flags & BERTH_REGION_IS_PINNED) && !pinned_bytes());
	CHECK_TEXT(info.fallbacks,
		   "1048576 more bytes would pass this process's memlock limit of 65536");
	FAILS(EDQUOT, "ulimit -l", CREATE(MIB, .flags = BERTH_REGION_STRICT));
	OK(CREATE(MIB, .flags = BERTH_REGION_STRICT | BERTH_REGION_NO_PIN));
}

TEST(goes_on_when_the_mempolicy_calls_are_denied)
{
	int node = first_node(_metadata);
	size_t bytes;

	NEEDS(seccomp);
	CHECK(deny_mempolicy());
	OK(CREATE(4 * MIB, .flags = BERTH_REGION_NODE, .node = node));
	check_allocated(_metadata);
	CHECK(!(info.flags & BERTH_REGION_IS_NODE_ENFORCED));
	CHECK_TEXT(info.fallbacks, "not enforced: mbind: Operation not permitted");
	if (on_module())
		OK(berth_region_placement(region, node, &bytes));
	else
		FAILS(EPERM, "move_pages", berth_region_placement(region, node, &bytes));
	FAILS(EPERM, "mbind",
	      CREATE(MIB, .flags = BERTH_REGION_NODE | BERTH_REGION_STRICT, .node = node));
	OK(CREATE(4 * KIB, .flags = BERTH_REGION_STRICT));
}

TEST(nodes_that_cannot_take_it)
{
	setenv("BERTH_SYSROOT", HOSTS "/lopsided", 1);
	FAILS(EINVAL, "no node 64; memory can go on nodes 0,3",
	      CREATE(MIB, .flags = BERTH_REGION_NODE, .node = 64));
	FAILS(EINVAL, "no node -1", CREATE(MIB, .flags = BERTH_REGION_NODE, .node = BERTH_NO_NODE));
	OK(CREATE(MIB, .flags = BERTH_REGION_NODE, .node = 1));
	ASSERT_EQ(0, info.node);
	CHECK_TEXT(info.fallbacks, "not on node 1: it has no memory");
	FAILS(EINVAL, "cpuset",
	      CREATE(MIB, .flags = BERTH_REGION_NODE | BERTH_REGION_STRICT, .node = 2));
	OK(CREATE(32 * MIB, .flags = BERTH_REGION_NODE, .node = 0));
	CHECK(!(info.flags & BERTH_REGION_IS_NODE_ENFORCED));
	CHECK_TEXT(info.fallbacks, "16777216 bytes free");
}

TEST(too_much_is_refused_with_the_bytes_and_the_limit)
{
	int fds = count_fds();

	setenv("BERTH_SYSROOT", HOSTS "/container", 1);
	FAILS(ENOMEM,
	      "80000000 bytes: the cgroup has 50331648 left under its memory limit of 67108864",
	      CREATE(80000000, .flags = 0));
	setenv("BERTH_SYSROOT", HOSTS "/bare", 1);
	FAILS(ENOMEM, "the host has 8388608", CREATE(10000000, .flags = 0));
	FAILS(ENOMEM, "cannot have", CREATE(SIZE_MAX, .flags = 0));
	FAILS(EINVAL, "0 bytes", CREATE(0, .flags = 0));
	CHECK(count_fds() == fds && !count_mappings());
}

static size_t allocated_bytes, bytes_before_rival = SIZE_MAX;

bool real_allocate(int fd, const struct extent *extent, size_t at,
		   size_t bytes) __asm__("__real_berth_memory_allocate");
bool wrapped_allocate(int fd, const struct extent *extent, size_t at,
		      size_t bytes) __asm__("__wrap_berth_memory_allocate");

/* Stands in for another process that takes most of the host's memory at the same time. */
bool wrapped_allocate(int fd, const struct extent *extent, size_t at, size_t bytes)
{
	if (bytes_before_rival != SIZE_MAX && (allocated_bytes += bytes) > bytes_before_rival)
		write_file(scratch_folder(), "proc/meminfo", "MemAvailable: 1024 kB");
	return real_allocate(fd, extent, at, bytes);
}

TEST(creation_stops_if_another_process_takes_the_room_meanwhile)
{
	if (berth_huge_page_bytes() > 2 * MIB)
		SKIP(return, "the region would be allocated in one piece");
	CHECK(write_file(scratch_folder(), "proc/meminfo", "MemAvailable: 65536 kB"));
	setenv("BERTH_SYSROOT", scratch_folder(), 1);
	bytes_before_rival = 8 * MIB;
	FAILS(ENOMEM, "other allocations took the room", CREATE(30 * MIB, .flags = 0));
	CHECK(allocated_bytes < 16 * MIB && !count_mappings());
}

TEST(a_file_size_limit_is_an_error_and_not_a_signal)
{
	struct rlimit old;
	int ret;

	CHECK(!getrlimit(RLIMIT_FSIZE, &old) &&
	      !setrlimit(RLIMIT_FSIZE, &(struct rlimit){ MIB, old.rlim_max }));
	ret = CREATE(2 * MIB, .flags = 0);
	CHECK(!setrlimit(RLIMIT_FSIZE, &old));
	FAILS(EFBIG, "ulimit -f", ret);
}

TEST_HARNESS_MAIN
