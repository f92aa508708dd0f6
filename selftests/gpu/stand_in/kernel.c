// SPDX-License-Identifier: MIT
/*
 * A stand-in's modules and kernels. It knows only berth's kernels, and runs them from the same
 * source as a GPU does. A module is just its GPU.
 */
#include "lib/gpu/kernel/copy.h"
#include "lib/gpu/kernel/reduce.h"
#include "lib/gpu/kernel/rows.h"
#include "model.h"

struct gpu_kernel {
	struct device *device;
	enum gpu_kernel_index index;
};

static struct gpu_kernel kernels[MAX_GPUS][GPU_KERNELS];

int load_module(struct device *device, const void *image, void **module)
{
	const char *start = personality.hip ? "__CLANG_OFFLOAD_BUNDLE__" : "//";
	int code = check_unsafe() ?: knob(FAIL_MODULE);

	if (code || strncmp(image, start, strlen(start)) != 0)
		return code ?: CODE_INVALID;
	drain_with_context_lock(device);
	*module = device;
	return 0;
}

int find_kernel(void *module, const char *name, struct gpu_kernel **kernel)
{
	struct device *device = module;

	for (int i = 0; i < GPU_KERNELS; i++) {
		if (strcmp(name, GPU_KERNEL_NAME(i)) != 0)
			continue;
		*kernel = &kernels[device->ordinal][i];
		**kernel = (struct gpu_kernel){ device, i };
		return 0;
	}
	return CODE_NOT_FOUND;
}

int launch_kernel(struct gpu_kernel *kernel, const unsigned int shape[7], struct gpu_stream *stream,
		  void **arguments)
{
	unsigned int right[] = { 0, 1, 1, GPU_BLOCK_THREADS, 1, 1, 0 };
	struct work work = { 0 };

	if (kernel->index == GPU_KERNEL_COPY) {
		work.action = DO_COPY_LIST;
		work.copies = *(struct gpu_copies *)arguments[0];
		right[0] = work.copies.blocks;
	} else if (kernel->index == GPU_KERNEL_SUM) {
		work.action = DO_SUM;
		work.sums = *(struct gpu_row_sums *)arguments[0];
		right[0] = work.sums.count * work.sums.blocks_per_row;
	} else if (kernel->index == GPU_KERNEL_QUANTISE) {
		work.action = DO_QUANTISE;
		work.quantisation = *(struct gpu_quantisation *)arguments[0];
		right[0] = work.quantisation.count * work.quantisation.blocks_per_row;
	} else {
		work.action = DO_REDUCE;
		work.reduction = *(struct gpu_reduction *)arguments[0];
		right[0] = work.reduction.blocks;
	}
	if (kernel->device != stream->device)
		return CODE_BAD_HANDLE;
	if (!shape[0] || memcmp(shape, right, sizeof(right)) != 0)
		return CODE_INVALID;
	if (knob(HOLD_LAUNCH) == 1) {
		stand_in_set(KNOB_HOLD_LAUNCH, 2);
		while (knob(HOLD_LAUNCH))
			nap(100);
	}
	count(KNOB_REDUCTIONS, work.action == DO_REDUCE);
	return submit(stream, &work);
}

/* Its accesses are hidden from ThreadSanitizer anyway, and this makes them far faster. */
__attribute__((no_sanitize("thread"))) void run_copy_kernel(uint32_t blocks, void *to,
							    const void *from, size_t bytes)
{
	const struct gpu_copy copy = { to, from, bytes, NULL };
	const struct gpu_copies copies = { &copy, blocks };

	for (uint32_t block = 0; block < blocks; block++)
		for (uint32_t thread = 0; thread < GPU_BLOCK_THREADS; thread++)
			copy_in_thread(&copies, block, thread);
}

/* The host cannot touch device addresses, so a kernel works on copies with the same alignment. */
struct mirror {
	const char *address;
	size_t bytes;
	char *memory, *data;
};

#define KERNEL_READS (1U << 0)
#define KERNEL_WRITES (1U << 1)

static void *open_mirror(const struct work *work, struct mirror *mirror, const void *address,
			 size_t bytes, unsigned int access)
{
	size_t skew = (uintptr_t)address % GPU_PACK_BYTES;

	*mirror = (struct mirror){ address, bytes, must_allocate(skew + bytes + !bytes), NULL };
	mirror->data = mirror->memory + skew;
	if (bytes && !is_addressable(work->device, address, bytes, access & KERNEL_WRITES))
		poison("a kernel touched %zu bytes at %p", bytes, address);
	if (access & KERNEL_READS)
		move_for_kernel(work->device, mirror->data, address, bytes, false);
	return mirror->data;
}

/* The first is the one that the kernel has written. */
static void close_mirrors(const struct work *work, struct mirror *mirrors, size_t count)
{
	*mirrors->data ^= !!knob(SPOIL_KERNEL);
	move_for_kernel(work->device, mirrors->data, mirrors->address, mirrors->bytes, true);
	for (size_t i = 0; i < count; i++)
		free(mirrors[i].memory);
}

#define RUN_GRID(in_thread, argument, blocks)                                           \
	do {                                                                            \
		pthread_mutex_unlock(&lock);                                            \
		for (uint32_t block = 0; block < (blocks); block++)                     \
			for (uint32_t thread = 0; thread < GPU_BLOCK_THREADS; thread++) \
				in_thread(argument, block, thread);                     \
		pthread_mutex_lock(&lock);                                              \
	} while (0)

void run_reduction(const struct work *work)
{
	struct gpu_reduction copy = work->reduction;
	struct mirror mirrors[1 + GPU_MAX_SOURCES];

	copy.target = open_mirror(work, mirrors, copy.target, copy.bytes, KERNEL_WRITES);
	for (uint32_t i = 0; i < copy.source_count; i++)
		copy.sources[i] = open_mirror(work, &mirrors[1 + i], copy.sources[i], copy.bytes,
					      KERNEL_READS);
	RUN_GRID(reduce_in_thread, &copy, copy.blocks);
	close_mirrors(work, mirrors, 1 + copy.source_count);
}

void run_sums(const struct work *work)
{
	struct gpu_row_sums copy = work->sums;
	size_t row_bytes = (size_t)copy.hidden * GPU_VALUE_BYTES(copy.type), end = 0;
	struct mirror mirrors[2];

	for (typeof(&copy.sums[0]) sum = copy.sums; sum < copy.sums + copy.count; sum++)
		for (int term = sum->first_term; term < sum->first_term + sum->terms; term++)
			end = max_size(end, copy.terms[term].row * copy.stride + row_bytes);
	copy.output =
		open_mirror(work, mirrors, copy.output, copy.count * row_bytes, KERNEL_WRITES);
	copy.rows = open_mirror(work, &mirrors[1], copy.rows, end, KERNEL_READS);
	RUN_GRID(sum_in_thread, &copy, copy.count * copy.blocks_per_row);
	close_mirrors(work, mirrors, ARRAY_SIZE(mirrors));
}

void run_quantisation(const struct work *work)
{
	struct gpu_quantisation copy = work->quantisation;
	size_t groups = GPU_GROUPS(copy.hidden),
	       maxima_bytes = copy.count * groups * sizeof(uint32_t);
	size_t last_row_bytes = copy.hidden + (copy.is_fp8 ? groups : 1) * sizeof(float);
	struct mirror mirrors[3];

	copy.rows = open_mirror(work, &mirrors[1], copy.rows,
				(size_t)copy.count * copy.hidden * GPU_VALUE_BYTES(copy.type),
				KERNEL_READS);
	if (copy.finds_maxima) {
		copy.maxima = open_mirror(work, mirrors, copy.maxima, maxima_bytes, KERNEL_WRITES);
	} else {
		/* The bytes between the rows must keep their values. */
		copy.output = open_mirror(work, mirrors, copy.output,
					  (copy.count - 1) * copy.stride + last_row_bytes,
					  KERNEL_READS | KERNEL_WRITES);
		copy.maxima =
			open_mirror(work, &mirrors[2], copy.maxima, maxima_bytes, KERNEL_READS);
	}
	RUN_GRID(quantise_in_thread, &copy, copy.count * copy.blocks_per_row);
	close_mirrors(work, mirrors, copy.finds_maxima ? 2 : 3);
}
