// SPDX-License-Identifier: MIT
#ifdef __aarch64__
#include <arm_neon.h>

#define VECTOR_BYTES 16
#define TARGET
#include "vector.h"

HELPER vf32 load_f16(const char *at)
{
	return (vf32)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8((const uint8_t *)at)));
}

HELPER void store_f16(char *at, vf32 value)
{
	vst1_u8((uint8_t *)at, vreinterpret_u8_f16(vcvt_f16_f32((float32x4_t)value)));
}

HELPER vu32 load_u16(const char *at)
{
	return (vu32)vmovl_u16(vreinterpret_u16_u8(vld1_u8((const uint8_t *)at)));
}

HELPER void store_u16(char *at, vu32 value)
{
	vst1_u8((uint8_t *)at, vreinterpret_u8_u16(vmovn_u32((uint32x4_t)value)));
}

/* Arm's cores notice a stream of whole lines by themselves. */
HELPER void store_past_cache(char *at, vu32 value)
{
	*(vu32 *)at = value;
}

HELPER void finish_stores(void)
{
}

DEFINE_KERNELS(neon);
#endif
