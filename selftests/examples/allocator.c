// SPDX-License-Identifier: MIT
/* A pinned block, found again as another process would: build/examples/allocator */
#include <stdio.h>

#include <berth.h>

/* The fd could have come over a Unix socket. */
static int read_block(int fd, size_t offset)
{
	struct berth_region_opts opts = { .size = sizeof(opts), .flags = BERTH_REGION_READ_ONLY };
	struct berth_region *region = NULL;
	int ret = berth_region_attach_fd(fd, &opts, &region);

	if (!ret)
		printf("the block holds %s\n", (char *)berth_region_data(region) + offset);
	berth_region_close(region);
	return ret;
}

static int lend_block(struct berth_allocator *allocator)
{
	struct berth_region *region;
	size_t offset;
	void *block;
	int ret = berth_allocator_alloc(allocator, 4096, BERTH_LOCAL_NODE, &block);

	if (ret)
		return ret;
	snprintf(block, 4096, "a request");
	ret = berth_allocator_locate(allocator, block, &region, &offset);
	if (!ret)
		ret = read_block(berth_region_fd(region), offset);
	return ret ? ret : berth_allocator_free(allocator, block);
}

int main(void)
{
	struct berth_allocator_opts opts = { .size = sizeof(opts), .pool_bytes = 4 << 20 };
	struct berth_allocator *allocator = NULL;
	int ret = berth_allocator_create(&opts, &allocator);

	if (!ret)
		ret = lend_block(allocator);
	if (ret)
		fprintf(stderr, "%s\n", berth_last_error());
	berth_allocator_close(allocator);
	return ret ? 1 : 0;
}
