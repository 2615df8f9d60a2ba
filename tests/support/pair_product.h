// Stands in for the bfloat16 dot product, so that the code around it runs on any AVX-512 processor.
#include <immintrin.h>

static inline __m512 pair_product(__m512 sum, __m512i a, __m512i b) {
  __m512i high = _mm512_set1_epi32(0xffff0000);
  sum += (__m512)(a & high) * (__m512)(b & high);
  return sum + (__m512)_mm512_slli_epi32(a, 16) * (__m512)_mm512_slli_epi32(b, 16);
}

#define __AVX512BF16__ 1
#define _mm512_dpbf16_ps(sum, a, b) pair_product(sum, (__m512i)(a), (__m512i)(b))
