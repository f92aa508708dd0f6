// SPDX-License-Identifier: MIT
/* Copies a region to the first GPU and back, without blocking: build/examples/gpu_upload */
#include <stdio.h>

#include <berth.h>

#define GPU 0
#define BYTES (1 << 20)

static int round_trip(struct berth_region *region, void *on_device, void *stream)
{
	char *data = berth_region_data(region);
	void *for_kernels;
	int ret;

	snprintf(data, BYTES, "these weights");
	if (berth_region_gpu_address(region, GPU, &for_kernels))
		fprintf(stderr, "copies will block: %s\n", berth_last_error());
	ret = berth_gpu_copy(GPU, on_device, data, BYTES, stream);
	if (!ret)
		ret = berth_gpu_copy(GPU, data + BYTES, on_device, BYTES, stream);
	if (!ret)
		ret = berth_gpu_stream_wait(GPU, stream, 30 * BERTH_SEC);
	if (!ret)
		printf("%s came back\n", data + BYTES);
	return ret;
}

int main(void)
{
	struct berth_region *region = NULL;
	void *on_device = NULL, *stream = NULL;
	int failed = berth_gpu_stream_create(GPU, &stream) ||
		     berth_gpu_alloc(GPU, BYTES, &on_device) ||
		     berth_region_create(NULL, 2 * BYTES, NULL, &region) ||
		     round_trip(region, on_device, stream);

	if (failed)
		fprintf(stderr, "%s\n", berth_last_error());
	berth_region_close(region);
	berth_gpu_free(GPU, on_device);
	if (stream)
		berth_gpu_stream_close(GPU, stream);
	return failed;
}
