// SPDX-License-Identifier: MIT
/* The entry points of the kernels, for CUDA and for HIP. It uses no toolkit's headers. */
#pragma clang force_cuda_host_device begin
#include "copy.h"
#include "reduce.h"
#include "rows.h"
#pragma clang force_cuda_host_device end

#ifdef __HIP__
#define BLOCK __builtin_amdgcn_workgroup_id_x()
#define THREAD __builtin_amdgcn_workitem_id_x()
#else
#define BLOCK __nvvm_read_ptx_sreg_ctaid_x()
#define THREAD __nvvm_read_ptx_sreg_tid_x()
#endif

extern "C" __attribute__((global)) void berth_reduce_kernel(const struct gpu_reduction reduction)
{
	reduce_in_thread(&reduction, BLOCK, THREAD);
}

extern "C" __attribute__((global)) void berth_copy_kernel(const struct gpu_copies copies)
{
	copy_in_thread(&copies, BLOCK, THREAD);
}

extern "C" __attribute__((global)) void berth_sum_kernel(const struct gpu_row_sums sums)
{
	sum_in_thread(&sums, BLOCK, THREAD);
}

extern "C" __attribute__((global)) void berth_quantise_kernel(const struct gpu_quantisation job)
{
	quantise_in_thread(&job, BLOCK, THREAD);
}
