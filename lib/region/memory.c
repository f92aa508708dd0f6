// SPDX-License-Identifier: MIT
/* Mapping and pinning memfds, within the process's resource limits. */
#include <ctype.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "internal.h"

/* A huge page is the range that one page of page-table entries maps. */
size_t berth_huge_page_bytes(void)
{
	return berth_page_bytes() * (berth_page_bytes() / sizeof(uint64_t));
}

int berth_memory_map_aligned(int fd, struct extent *extent, size_t used_bytes, bool writable,
			     size_t page_bytes)
{
	size_t align = max_size(berth_huge_page_bytes(), page_bytes);
	size_t bytes = align_up(used_bytes, berth_page_bytes()), span = bytes + align;
	char *room, *start;
	int ret;
	room = mmap(NULL, span, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (room == MAP_FAILED)
		return fail(
			-ENOMEM,
			"cannot find %zu bytes of address space: %m; check ulimit -v, or -l under mlockall()",
			bytes);
	start = room + (-(uintptr_t)room & (align - 1));

	/*
	 * Map it with PROT_NONE first. Under mlockall(), an accessible mapping would be
	 * populated at once, including its holes.
	 */
	if (mmap(start, bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, fd, (off_t)extent->offset) ==
	    MAP_FAILED)
		goto fail;
	syscall(SYS_munlock, start, bytes);
	if (mprotect(start, bytes, writable ? PROT_READ | PROT_WRITE : PROT_READ))
		goto fail;

	if (start > room)
		munmap(room, start - room);
	munmap(start + bytes, room + span - (start + bytes));
	extent->data = start;
	extent->bytes = used_bytes;
	return 0;
fail:
	if (errno == EAGAIN)
		errno = EDQUOT; /* mlockall() hit the memlock limit */
	ret = fail_errno("cannot map %zu bytes of shared memory", bytes);
	munmap(room, span);
	return ret;
}

int berth_memory_map(int fd, struct extent *extent, size_t bytes, bool writable)
{
	struct stat status;

	return berth_memory_map_aligned(fd, extent, bytes, writable,
					fstat(fd, &status) ? 0 : status.st_blksize);
}

bool berth_memory_allocate(int fd, const struct extent *extent, size_t at, size_t bytes)
{
	if (!TEMP_FAILURE_RETRY(madvise(extent->data + at, bytes, MADV_POPULATE_WRITE)))
		return true;
	/* Linux before 5.14 and gVisor lack this advice, and a seccomp filter may deny the call. */
	if (errno != EINVAL && errno != ENOSYS && errno != EPERM)
		return false;
	return !TEMP_FAILURE_RETRY(fallocate(fd, 0, (off_t)(extent->offset + at), (off_t)bytes));
}

/* Page tables and the file's index are charged too. */
static size_t with_overhead(size_t bytes)
{
	return bytes + bytes / 128;
}

int berth_memory_check_group(const struct memory_group *group, size_t bytes)
{
	if (with_overhead(bytes) <= group->room)
		return 0;
	return fail(
		-ENOMEM,
		"cannot allocate %zu bytes: the cgroup has %llu left under its memory limit of %llu; raise that limit or ask for less",
		bytes, (unsigned long long)group->room, (unsigned long long)group->limit);
}

int berth_memory_check_host(size_t bytes, uint64_t *room)
{
	char *meminfo = berth_file_read("%s/proc/meminfo", berth_sysroot());

	*room = UINT64_MAX;
	if (berth_text_field(meminfo, "MemAvailable:"))
		*room = berth_text_number(meminfo, "MemAvailable:") * KIB;
	free(meminfo);
	if (with_overhead(bytes) <= *room)
		return 0;
	return fail(-ENOMEM, "cannot allocate %zu bytes: the host has %llu available", bytes,
		    (unsigned long long)*room);
}

int berth_memory_check_limits(size_t bytes, uint64_t *room)
{
	struct memory_group tightest;
	struct cgroup_limits limits;
	int ret;

	berth_cgroup_limits(berth_sysroot(), &limits);
	tightest = (struct memory_group){
		.limit = limits.memory_limit,
		.room = limits.memory_limit ? limits.memory_room : UINT64_MAX,
	};
	*room = 0;
	ret = berth_memory_check_group(&tightest, bytes) ?: berth_memory_check_host(bytes, room);
	*room = min_size(*room, tightest.room);
	return ret;
}

/*
 * Reading the limits takes longer than allocating a queue. So a check that finds plenty of
 * room grants a credit, which covers small allocations for a short time. The credit is a small
 * enough share of the room that every rank of a job can take one.
 */
#define CREDIT_SHARE 1024
#define CREDIT_NS (100 * BERTH_MSEC)
static int64_t credit_bytes, credit_until;

int berth_memory_check_room(size_t bytes)
{
	size_t needed = with_overhead(bytes);
	uint64_t room;
	int ret;

	if (berth_now_ns() < load_relaxed(&credit_until) &&
	    fetch_add(&credit_bytes, -(int64_t)needed) >= (int64_t)needed)
		return 0;

	ret = berth_memory_check_limits(bytes, &room);
	if (ret)
		return ret;
	store_relaxed(&credit_bytes, (int64_t)min_size((room - needed) / CREDIT_SHARE, 4 * MIB));
	store_relaxed(&credit_until, berth_now_ns() + CREDIT_NS);
	return 0;
}

int berth_memory_lock(void *data, size_t bytes, bool *pinned, struct fallbacks *fallbacks)
{
	struct rlimit limit;
	int code;

	*pinned = !syscall(SYS_mlock2, data, bytes, MLOCK_ONFAULT);
	if (*pinned)
		return 0;
	code = errno;
	if ((code == ENOMEM || code == EPERM) && !getrlimit(RLIMIT_MEMLOCK, &limit) &&
	    limit.rlim_cur != RLIM_INFINITY)
		return berth_fall_back(
			fallbacks, -EDQUOT,
			"not pinned: %zu more bytes would pass this process's memlock limit of %llu; raise it with ulimit -l or grant CAP_IPC_LOCK",
			bytes, (unsigned long long)limit.rlim_cur);
	return berth_fall_back(fallbacks, code == EAGAIN ? -ENOMEM : -code, "not pinned: mlock: %s",
			       strerror(code));
}

size_t berth_memory_huge_bytes(const void *data, size_t bytes)
{
	FILE *smaps = fopen("/proc/self/smaps", "re");
	size_t capacity = 0, huge = 0;
	bool inside = false;
	char *line = NULL;

	while (smaps && getline(&line, &capacity, smaps) > 0) {
		/* Each mapping opens with its address in lower-case hex; fields are capitalised. */
		if (!isupper((unsigned char)*line)) {
			uintptr_t start = strtoull(line, NULL, 16);

			if (start >= (uintptr_t)data + bytes)
				break;
			inside = start >= (uintptr_t)data;
		} else if (inside) {
			huge += berth_text_number(line, "ShmemPmdMapped:") * KIB;
		}
	}
	free(line);
	if (smaps)
		fclose(smaps);
	return huge;
}
