// SPDX-License-Identifier: MIT
/* A stand-in's addresses: device memory, and registered host memory. */
#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include "model.h"

struct ranges ranges;
/* One sparse file holds all allocations, and no offset is used twice. */
int heap_fd = -1;

static off_t heap_end;
static uint64_t last_id;

size_t page_bytes(void)
{
	return sysconf(_SC_PAGESIZE);
}

/* With a page to spare, so that no two ranges touch and an overrun is seen. */
static size_t span_of(size_t bytes)
{
	return align_up(bytes, page_bytes()) + page_bytes();
}

/* If @address is NULL, it finds some. */
struct range *new_range(enum kind kind, struct device *device, void *address, size_t bytes)
{
	struct range *range;

	if (!address)
		address = mmap(NULL, span_of(bytes), PROT_NONE,
			       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (address == MAP_FAILED)
		return NULL;
	range = must_allocate(sizeof(*range));
	range->kind = kind;
	range->device = device;
	range->address = address;
	range->bytes = bytes;
	range->id = ++last_id;
	LIST_INSERT_HEAD(&ranges, range, link);
	return range;
}

bool map_backing(struct range *range, int fd, off_t offset)
{
	char *start =
		mmap(NULL, span_of(range->bytes), PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);

	if (start == MAP_FAILED)
		return false;
	range->offset = offset;
	range->label = (struct label *)start;
	range->backing = start + page_bytes();
	return true;
}

void drop_range(struct range *range)
{
	LIST_REMOVE(range, link);
	while (range->busy) {
		pthread_mutex_unlock(&lock);
		sched_yield();
		pthread_mutex_lock(&lock);
	}
	if (range->label)
		munmap(range->label, span_of(range->bytes));
	if (range->kind == KIND_ALLOCATED)
		new_range(KIND_SPARE, NULL, range->address, range->bytes);
	else if (range->kind != KIND_MAPPED && range->kind != KIND_SPARE)
		munmap(range->address, span_of(range->bytes));
	free(range);
}

static bool holds(const char *start, size_t bytes, const void *address)
{
	return (uintptr_t)address - (uintptr_t)start < bytes;
}

struct range *find_range(const void *address, bool or_host)
{
	struct range *range;

	LIST_FOREACH(range, &ranges, link) {
		if (range->kind >= KIND_RESERVED)
			continue;
		if (holds(range->address, range->bytes, address) ||
		    (or_host && range->kind == KIND_REGISTERED &&
		     holds(range->backing, range->bytes, address)))
			return range;
	}
	return NULL;
}

struct range *find_base(const void *address, enum kind kind)
{
	struct range *range;

	LIST_FOREACH(range, &ranges, link)
		if (range->kind == kind && range->address == address)
			return range;
	return NULL;
}

char *backing_of(const struct range *range, const void *address)
{
	if (!holds(range->address, range->bytes, address))
		return (char *)address;
	return range->backing + ((const char *)address - range->address);
}

static void *reuse_addresses(size_t bytes)
{
	struct range *range;

	LIST_FOREACH(range, &ranges, link) {
		if (range->kind == KIND_SPARE && span_of(range->bytes) == span_of(bytes)) {
			void *address = range->address;

			drop_range(range);
			return address;
		}
	}
	return NULL;
}

static bool grow_heap(struct range *range)
{
	off_t offset = heap_end;

	if (heap_fd < 0)
		heap_fd = memfd_create("stand-in-heap", MFD_CLOEXEC);
	heap_end += span_of(range->bytes);
	if (ftruncate(heap_fd, heap_end) || !map_backing(range, heap_fd, offset))
		return false;
	*range->label = (struct label){ .id = range->id,
					.bytes = range->bytes,
					.physical = range->device->physical };
	/* Fresh memory is not promised to be zero. Only its start is spoilt, to keep it cheap. */
	memset(range->backing, 0xdb, min_size(range->bytes, 64 * KIB));
	return true;
}

int allocate(struct device *device, size_t bytes, bool managed, void **address)
{
	int code = check_unsafe() ?: knob(FAIL_ALLOC);
	struct range *range;

	if (code || !bytes || bytes > GPU_BYTES)
		return code ?: bytes ? CODE_NO_MEMORY : CODE_INVALID;
	range = managed ? new_range(KIND_MANAGED, device, NULL, bytes)
			: new_range(KIND_ALLOCATED, device, reuse_addresses(bytes), bytes);
	if (!range)
		return CODE_NO_MEMORY;
	range->backing = range->address;
	if (managed ? mprotect(range->address, bytes, PROT_READ | PROT_WRITE) : !grow_heap(range)) {
		drop_range(range);
		return CODE_NO_MEMORY;
	}
	count(KNOB_ALLOCATIONS, 1);
	*address = range->address;
	return 0;
}

int deallocate(void *address)
{
	struct range *range =
		find_base(address, KIND_ALLOCATED) ?: find_base(address, KIND_MANAGED);
	int code = check_unsafe() ?: knob(FAIL_FREE);

	if (code || !range)
		return code ?: CODE_INVALID;
	drain(range->device);
	if (range->label) {
		store_release(&range->label->id, 0);
		fallocate(heap_fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, range->offset,
			  span_of(range->bytes));
	}
	drop_range(range);
	count(KNOB_ALLOCATIONS, -1);
	return 0;
}

int register_host(struct device *device, void *base, size_t bytes, bool read_only)
{
	size_t skew = (uintptr_t)base % page_bytes();
	int code = check_unsafe() ?: knob(FAIL_REGISTER);
	struct range *range;

	if (code || !bytes)
		return code ?: CODE_INVALID;
	LIST_FOREACH(range, &ranges, link)
		if (range->kind == KIND_REGISTERED && (holds(range->backing, range->bytes, base) ||
						       holds(base, bytes, range->backing)))
			return CODE_REGISTERED;
	/* Like a pin, it fills holes, and fails on what is unmapped or may not be written. */
	if (madvise((char *)base - skew, bytes + skew,
		    read_only ? MADV_POPULATE_READ : MADV_POPULATE_WRITE))
		return CODE_INVALID;
	range = new_range(KIND_REGISTERED, device, NULL, bytes);
	if (!range)
		return CODE_NO_MEMORY;
	range->backing = base;
	range->read_only = read_only;
	count(KNOB_REGISTRATIONS, 1);
	return 0;
}

int unregister_host(void *base)
{
	struct range *range = find_range(base, true);
	int code = check_unsafe();

	if (code || !range || range->kind != KIND_REGISTERED || range->backing != base)
		return code ?: CODE_UNREGISTERED;
	drain(NULL);
	drop_range(range);
	count(KNOB_REGISTRATIONS, -1);
	return 0;
}

int host_to_device(void *host, void **address)
{
	struct range *range = find_range(host, true);

	if (!range || range->kind != KIND_REGISTERED || !holds(range->backing, range->bytes, host))
		return CODE_INVALID;
	*address = range->address + ((char *)host - range->backing);
	return 0;
}

int allocation_of(const void *address, void **base, size_t *bytes)
{
	struct range *range = find_range(address, false);

	if (!range)
		return CODE_NOT_FOUND;
	*base = range->address;
	*bytes = range->bytes;
	return 0;
}
