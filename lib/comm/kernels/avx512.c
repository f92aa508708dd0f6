// SPDX-License-Identifier: MIT
#ifdef __x86_64__
#include <immintrin.h>

#define VECTOR_BYTES 64
#define TARGET __attribute__((target("avx512f,prfchw")))
#include "vector.h"

HELPER vf32 load_f16(const char *at)
{
	return (vf32)_mm512_cvtph_ps(_mm256_loadu_si256((const __m256i_u *)at));
}

HELPER void store_f16(char *at, vf32 value)
{
	_mm256_storeu_si256((__m256i_u *)at, _mm512_maskz_cvtps_ph(0xffff, (__m512)value,
								   _MM_FROUND_TO_NEAREST_INT));
}

HELPER vu32 load_u16(const char *at)
{
	return (vu32)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i_u *)at));
}

HELPER void store_u16(char *at, vu32 value)
{
	_mm256_storeu_si256((__m256i_u *)at, _mm512_cvtepi32_epi16((__m512i)value));
}

HELPER void store_past_cache(char *at, vu32 value)
{
	_mm512_stream_si512((__m512i *)at, (__m512i)value);
}

HELPER void finish_stores(void)
{
	_mm_sfence();
}

DEFINE_KERNELS(avx512);
#endif
