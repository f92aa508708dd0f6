// SPDX-License-Identifier: MIT
/* With the vectors that every CPU has: SSE2 or NEON. */
#ifdef __aarch64__
#include <arm_neon.h>
#endif

#define VECTOR_BYTES 16
#define TARGET
#include "vector.h"

HELPER vu32 load_u16(const char *at)
{
	return __builtin_convertvector(*(const vu16 *)at, vu32);
}

HELPER void store_i8(char *at, vi32 value)
{
	*(vi8 *)at = __builtin_convertvector(value, vi8);
}

#ifdef __aarch64__
HELPER vf32 load_f16(const char *at)
{
	return (vf32)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8((const uint8_t *)at)));
}

HELPER void store_f16(char *at, vf32 value)
{
	vst1_u8((uint8_t *)at, vreinterpret_u8_f16(vcvt_f16_f32((float32x4_t)value)));
}
#else
HELPER vf32 load_f16(const char *at)
{
	vu32 half = load_u16(at), shifted = (half & 0x7fff) << 13;
	/* By the difference of the biases, which suits denormals too. */
	vu32 finite = (vu32)((vf32)shifted * 0x1p112F);

	return (vf32)(SELECT((vi32)(half & 0x7fff) >= 0x7c00, shifted | 0x7f800000, finite) |
		      (half & 0x8000) << 16);
}

HELPER void store_f16(char *at, vf32 value)
{
	vu32 bits = (vu32)value & MAGNITUDE;
	vf32 magnitude = (vf32)bits;
	vu32 normal = (bits - (112U << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
	/* Beside 0.5, a float's last bit is worth a half's smallest denormal. */
	vu32 half = SELECT(magnitude < 0x1p-14F, (vu32)(magnitude + 0.5F) & 0x7ff, normal);

	half = SELECT(magnitude >= 65520.0F, 0x7c00, half);
	half = SELECT(value != value, 0x7e00, half | ((vu32)value >> 16 & 0x8000));
	*(vu16 *)at = __builtin_convertvector(half, vu16);
}
#endif

const struct row_kernels berth_row_kernels_portable = { .combine = combine, .quantise = quantise };
