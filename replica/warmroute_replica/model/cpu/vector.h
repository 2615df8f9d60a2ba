// Vectors as wide as the processor's, and the model's element type. Arithmetic is in float32.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
enum { LANES = 16, REGISTERS = 32 };
#elif defined(__AVX2__)
enum { LANES = 8, REGISTERS = 16 };
#else
enum { LANES = 4, REGISTERS = 16 };
#endif

// A function with constant arguments is compiled once for each value, with its loops in registers.
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define VECTOR(type) type __attribute__((vector_size(LANES * sizeof(type)), aligned(2), may_alias))

typedef VECTOR(float) floats;
typedef VECTOR(int32_t) ints;
typedef VECTOR(uint32_t) words;

enum { CACHE_LINE = 64 };
static const float LOG2_E = 1.4426950408889634f;

#ifdef BFLOAT16
typedef uint16_t element;
typedef VECTOR(uint16_t) elements;

INLINE floats widen(elements x) { return (floats)(__builtin_convertvector(x, words) << 16); }

INLINE elements narrow(floats x) {
  words bits = (words)x;
  words rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector(rounded | (words)(x != x), elements);  // a NaN stays one
}
#else
typedef float element;
typedef floats elements;

INLINE floats widen(elements x) { return x; }
INLINE elements narrow(floats x) { return x; }
#endif

// These two touch no more than `count` elements. Lanes past it load as zero.
INLINE floats load(const element *from, int64_t count) {
  if (count >= LANES) return widen(*(const elements *)from);
  elements some = {0};
  if (count > 0) memcpy(&some, from, count * sizeof(element));
  return widen(some);
}

INLINE void store(element *to, int64_t count, floats x) {
  if (count >= LANES) {
    *(elements *)to = narrow(x);
  } else if (count > 0) {
    elements some = narrow(x);
    memcpy(to, &some, count * sizeof(element));
  }
}

INLINE floats splat(float x) { return x - (floats){0}; }

// sum + a * b. Left to itself, gcc moves sums from register to register, and then spills some.
INLINE floats add_product(floats sum, floats a, floats b) {
#if defined(__AVX2__) && defined(__FMA__)
  __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return sum + a * b;
#endif
}

INLINE floats where(ints condition, floats yes, floats no) {
  return (floats)((condition & (ints)yes) | (~condition & (ints)no));
}

// Two to the power of x, up to 126. Under -60 it is zero, which keeps slow denormals out of sums.
INLINE floats power_of_two(floats x) {
  floats shifted = x + (0x1.8p23f + 127);  // the sum's low bits are round(x), as an exponent
  floats f = x - (shifted - (0x1.8p23f + 127));
  floats series = 1.5403530e-4f * f + 1.3333558e-3f;  // (ln 2)^n / n!
  series = ((series * f + 9.6181291e-3f) * f + 5.5504109e-2f) * f + 2.4022651e-1f;
  series = (series * f + 6.9314718e-1f) * f + 1;
  return where(x < -60, splat(0), series * (floats)((words)shifted << 23));
}

INLINE floats sigmoid(floats x) {
  return 1 / (1 + power_of_two(where(x < -80, splat(-80), x) * -LOG2_E));
}
