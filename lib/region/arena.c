// SPDX-License-Identifier: MIT
/* The sparse file behind a communicator or a channel. */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "internal.h"

#define ZERO_CHUNK_BYTES MIB

struct free_range {
	uint64_t offset, bytes;
	struct free_range *next;
};

static int map_range(int fd, uint64_t offset, size_t bytes, struct extent *extent)
{
	struct extent mapped = { .offset = offset };
	struct stat status;
	int ret;

	/* Touching a mapping past the end would raise SIGBUS. The file never shrinks. */
	if (fstat(fd, &status) || !bytes || bytes > MAX_BYTES || offset % berth_page_bytes() ||
	    !range_fits(offset, bytes, status.st_size))
		return fail(-EPROTO, "shared memory is damaged: %zu bytes at %llu lie outside it",
			    bytes, (unsigned long long)offset);
	ret = berth_memory_map(fd, &mapped, bytes, true);
	if (ret)
		return ret;
	madvise(mapped.data, bytes, MADV_DONTFORK);
	/* A core dump would allocate the holes. */
	madvise(mapped.data, bytes, MADV_DONTDUMP);
	*extent = mapped;
	return 0;
}

int berth_arena_map_fixed(struct arena *arena, size_t fixed_bytes)
{
	int seals = fcntl(arena->access.memfd, F_GET_SEALS);
	int ret;

	if (seals < 0 || !(seals & F_SEAL_SHRINK))
		return fail(-EPROTO, "a peer passed an fd that is not sealed shared memory");
	berth_extent_unmap(&arena->fixed);
	ret = map_range(arena->access.memfd, 0, fixed_bytes, &arena->fixed);
	if (!ret)
		madvise(arena->fixed.data, fixed_bytes, MADV_NOHUGEPAGE);
	return ret;
}

int berth_arena_create(struct arena *arena, const char *label, size_t fixed_bytes, size_t committed)
{
	int ret;

	*arena = (struct arena){ .access = NO_ACCESS };
	arena->access.memfd = private_fd(berth_memfd(label, false));
	if (arena->access.memfd < 0 ||
	    fcntl(arena->access.memfd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL))
		return fail_errno("cannot create shared memory");
	ret = berth_memfd_extend(arena->access.memfd, fixed_bytes);
	if (!ret)
		ret = berth_arena_map_fixed(arena, fixed_bytes);
	return ret ? ret : berth_arena_commit(arena, arena->fixed.data, committed);
}

static void drop_free_range(struct free_range **at)
{
	struct free_range *range = *at;

	*at = range->next;
	free(range);
}

void berth_arena_close(struct arena *arena)
{
	while (arena->free_ranges)
		drop_free_range(&arena->free_ranges);
	berth_extent_unmap(&arena->fixed);
	berth_dev_leave(arena->access.holder);
	berth_access_close(&arena->access);
}

int berth_arena_commit(struct arena *arena, void *data, size_t bytes)
{
	size_t at = (char *)data - arena->fixed.data;
	int ret = bytes ? berth_memory_check_room(bytes) : 0;

	if (ret || !bytes || berth_memory_allocate(arena->access.memfd, &arena->fixed, at, bytes))
		return ret;
	return fail(-ENOMEM, "cannot allocate %zu bytes of shared memory: %m", bytes);
}

size_t berth_arena_allocated(const struct arena *arena)
{
	struct stat status;

	return fstat(arena->access.memfd, &status) ? 0 : (size_t)status.st_blocks * 512;
}

static bool claim_free_range(struct arena *arena, size_t span, uint64_t *offset)
{
	for (struct free_range **at = &arena->free_ranges; *at; at = &(*at)->next) {
		if ((*at)->bytes < span)
			continue;
		*offset = (*at)->offset;
		(*at)->offset += span;
		(*at)->bytes -= span;
		if (!(*at)->bytes)
			drop_free_range(at);
		return true;
	}
	return false;
}

int berth_arena_claim(struct arena *arena, size_t bytes, uint64_t *offset)
{
	size_t huge = berth_huge_page_bytes();
	int ret;

	if (bytes > MAX_BYTES)
		return fail(-ENOMEM, "cannot allocate %zu bytes: no host has that much", bytes);
	if (!claim_free_range(arena, align_up(bytes, huge), offset)) {
		uint64_t used = fetch_add(arena->end, align_up(bytes, huge));

		if (used % huge || used > INT64_MAX / 2)
			return fail(-EPROTO, "shared memory is damaged: its end is at %llu",
				    (unsigned long long)used);
		*offset = align_up(arena->fixed.bytes, huge) + used;
	}
	ret = berth_memfd_extend(arena->access.memfd,
				 *offset + align_up(bytes, berth_page_bytes()));
	if (ret)
		berth_arena_release(arena, *offset, bytes);
	return ret;
}

/* A claimed range ends on a huge page boundary, but the hole may start anywhere in it. */
bool berth_arena_discard(const struct arena *arena, uint64_t offset, size_t bytes)
{
	uint64_t end = align_up(offset + bytes, berth_huge_page_bytes());

	return !TEMP_FAILURE_RETRY(fallocate(arena->access.memfd,
					     FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
					     (off_t)offset, (off_t)(end - offset)));
}

/* Reading a hole allocates nothing, so this writes only to pages that hold data. */
static bool zero_pages(int fd, off_t offset, char *buffer, size_t bytes)
{
	size_t page = berth_page_bytes();
	ssize_t got = TEMP_FAILURE_RETRY(pread(fd, buffer, bytes, offset));

	/* The file may end before the range does. */
	if (got < 0 || got % page)
		return false;
	for (size_t start = 0, end; start < (size_t)got; start = end + page) {
		for (end = start; end < (size_t)got; end += page)
			if (!buffer[end] && !memcmp(buffer + end, buffer + end + 1, page - 1))
				break;
		memset(buffer + start, 0, end - start);
		if (end > start &&
		    TEMP_FAILURE_RETRY(pwrite(fd, buffer + start, end - start,
					      offset + (off_t)start)) != (ssize_t)(end - start))
			return false;
	}
	return true;
}

/* gVisor cannot punch holes. The range then keeps its memory, which its next user takes over. */
static bool zero_range(const struct arena *arena, uint64_t offset, size_t bytes)
{
	char *buffer = malloc(ZERO_CHUNK_BYTES);
	/* A larger range never had memory, and reading through it would take too long. */
	bool done = buffer && bytes / berth_page_bytes() <= (size_t)sysconf(_SC_PHYS_PAGES);

	for (size_t at = 0; done && at < bytes; at += ZERO_CHUNK_BYTES)
		done = zero_pages(
			arena->access.memfd, (off_t)(offset + at), buffer,
			align_up(min_size(bytes - at, ZERO_CHUNK_BYTES), berth_page_bytes()));
	free(buffer);
	return done;
}

static void merge_with_next(struct free_range *range)
{
	if (range && range->next && range->offset + range->bytes == range->next->offset) {
		range->bytes += range->next->bytes;
		drop_free_range(&range->next);
	}
}

/* If the range cannot be zeroed or recorded, its offsets are never reused. */
void berth_arena_release(struct arena *arena, uint64_t offset, size_t bytes)
{
	struct free_range *range, *before = NULL;
	struct free_range **at = &arena->free_ranges;

	if (!berth_arena_discard(arena, offset, bytes) && !zero_range(arena, offset, bytes))
		return;
	range = malloc(sizeof(*range));
	if (!range)
		return;
	for (; *at && (*at)->offset < offset; at = &before->next)
		before = *at;
	*range = (struct free_range){ offset, align_up(bytes, berth_huge_page_bytes()), *at };
	*at = range;
	merge_with_next(range);
	merge_with_next(before);
}

int berth_extent_map(struct arena *arena, uint64_t offset, size_t bytes, struct extent *extent)
{
	if (offset < arena->fixed.bytes)
		return fail(-EPROTO,
			    "shared memory is damaged: an extent at %llu overlaps its header",
			    (unsigned long long)offset);
	return map_range(arena->access.memfd, offset, bytes, extent);
}

void berth_extent_unmap(struct extent *extent)
{
	if (extent->data)
		munmap(extent->data, extent->bytes);
	*extent = (struct extent){ 0 };
}

void berth_extent_unpin(struct arena *arena, const struct extent *extent)
{
	if (extent->data && arena->access.holder >= 0)
		berth_dev_unpin(arena->access.holder, extent->data, extent->bytes);
}

void berth_extent_leave(struct arena *arena, struct extent *extent)
{
	berth_extent_unpin(arena, extent);
	berth_extent_unmap(extent);
}

void berth_extent_free(struct arena *arena, struct extent *extent)
{
	struct extent old = *extent;

	berth_extent_leave(arena, extent);
	if (old.data)
		berth_arena_discard(arena, old.offset, old.bytes);
}
