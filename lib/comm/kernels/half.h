/* SPDX-License-Identifier: MIT */
/* The two 16-bit floats, one at a time, in the default floating-point mode. */
#ifndef BERTH_KERNELS_HALF_H
#define BERTH_KERNELS_HALF_H

#include <math.h>

#include "kernels.h"

union f32 {
	float value;
	uint32_t bits;
};

static inline float from_f16(uint16_t half)
{
	uint32_t magnitude = half & 0x7fff;
	union f32 f = { .bits = magnitude << 13 };

	if (magnitude >= 0x7c00)
		f.bits |= 0x7f800000;
	else
		f.value *= 0x1p112F; /* the difference of the biases; denormals too */
	f.bits |= (uint32_t)(half & 0x8000) << 16;
	return f.value;
}

static inline uint16_t to_f16(float value)
{
	union f32 f = { .value = fabsf(value) };
	uint16_t sign = signbit(value) ? 0x8000 : 0;

	if (isnan(value))
		return 0x7e00;
	if (f.value >= 65520.0F)
		return sign | 0x7c00;
	if (f.value < 0x1p-14F) {
		/* Beside 0.5, a float's last bit is worth a half's smallest denormal. */
		f.value += 0.5F;
		return sign | (f.bits & 0x7ff);
	}
	return sign | (f.bits - (112U << 23) + 0xfff + (f.bits >> 13 & 1)) >> 13;
}

static inline float from_bf16(uint16_t half)
{
	return (union f32){ .bits = (uint32_t)half << 16 }.value;
}

static inline uint16_t to_bf16(float value)
{
	uint32_t bits = (union f32){ .value = value }.bits;

	return isnan(value) ? QUIET_NAN_32 >> 16 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

#endif
