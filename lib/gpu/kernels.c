// SPDX-License-Identifier: MIT
/* Loading and launching the kernels. */
#include "backend.h"

/* Enough to fill the largest GPU. Beyond this, each thread takes several packs. */
#define MAX_REDUCE_BLOCKS 4096
/* Every block reads the list of copies from host memory, so a copy has fewer. */
#define MAX_COPY_BLOCKS 512

/* Threads that race each load a module of their own, which does no harm. */
int berth_gpu_load_kernels(struct gpu *gpu)
{
	const unsigned char *image =
		gpu->ops->platform == BERTH_PLATFORM_HIP ? berth_kernel_amd : berth_kernel_ptx;
	struct gpu_kernel *kernels[GPU_KERNELS];
	int ret;

	if (load_acquire(&gpu->kernels[GPU_KERNELS - 1]))
		return 0;
	if (!image[0])
		return fail(-EOPNOTSUPP,
			    "berth was built without a reduction kernel for %s, which takes clang",
			    gpu->name);
	ret = gpu_call(gpu, kernels_load, image, kernels);
	for (int i = 0; !ret && i < GPU_KERNELS; i++)
		store_release(&gpu->kernels[i], kernels[i]);
	return ret;
}

static uint32_t count_blocks(size_t bytes, uint32_t most)
{
	return min_size(div_round_up(bytes, GPU_BLOCK_THREADS * GPU_PACK_BYTES), most);
}

int berth_gpu_reduce(struct gpu *gpu, struct gpu_reduction *reduction, struct gpu_stream *stream)
{
	reduction->blocks = count_blocks(reduction->bytes, MAX_REDUCE_BLOCKS);
	if (!reduction->blocks)
		return 0;
	return gpu->ops->kernel_launch(load_acquire(&gpu->kernels[GPU_KERNEL_REDUCE]),
				       reduction->blocks, reduction, stream);
}

int berth_gpu_copy_list(struct gpu *gpu, const struct gpu_copy *first, size_t expected_bytes,
			struct gpu_stream *stream)
{
	struct gpu_copies copies = {
		.first = first,
		.blocks = round_down_to_power(count_blocks(expected_bytes, MAX_COPY_BLOCKS) ?: 1),
	};

	return gpu->ops->kernel_launch(load_acquire(&gpu->kernels[GPU_KERNEL_COPY]), copies.blocks,
				       &copies, stream);
}

int berth_gpu_sum_rows(struct gpu *gpu, struct gpu_row_sums *sums, struct gpu_stream *stream)
{
	sums->blocks_per_row =
		count_blocks((size_t)sums->hidden * GPU_VALUE_BYTES(sums->type), UINT32_MAX);
	if (!sums->count)
		return 0;
	return gpu->ops->kernel_launch(load_acquire(&gpu->kernels[GPU_KERNEL_SUM]),
				       sums->count * sums->blocks_per_row, sums, stream);
}

static int queue_pass(struct gpu *gpu, struct gpu_quantisation *job, bool finds_maxima,
		      struct gpu_stream *stream)
{
	job->finds_maxima = finds_maxima;
	job->blocks_per_row = finds_maxima
				      ? div_round_up(GPU_GROUPS(job->hidden), GPU_BLOCK_THREADS)
				      : count_blocks(job->hidden, UINT32_MAX);
	return gpu->ops->kernel_launch(load_acquire(&gpu->kernels[GPU_KERNEL_QUANTISE]),
				       job->count * job->blocks_per_row, job, stream);
}

int berth_gpu_quantise(struct gpu *gpu, struct gpu_quantisation *job, struct gpu_stream *stream)
{
	if (!job->count)
		return 0;
	return queue_pass(gpu, job, true, stream) ?: queue_pass(gpu, job, false, stream);
}
