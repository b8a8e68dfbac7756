// Vectors as wide as the processor's, and the few operations that need an intrinsic.
//
// Every kernel keeps one rule: the value of an output depends on its own row alone, and its sum
// runs in one order whatever tile, thread or batch it falls in. The build turns off contraction,
// so the compiler fuses a multiply and an add only where `multiply_add` says so.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>
#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// Tests set LANES and DOT by hand, to run the AVX-512 tilings on processors without it.
#if defined(LANES)
#elif defined(__AVX512F__)
#define LANES 16
#define AVX512 1
#if defined(__AVX512BF16__) && BF16
#define DOT 1
#if defined(__AMX_BF16__) && AMX_PERMITTED
#define AMX 1
#endif
#endif
#if defined(__AMX_INT8__) && AMX_PERMITTED
#define INTEGER_AMX 1
#endif
#elif defined(__AVX2__) && defined(__FMA__)
#define LANES 8
#define AVX2 1
#else
#define LANES 4
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 64")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
#if LANES == 16
#define EACH_LANE ((uvec){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#endif
typedef union { float value; uint32_t bits; } Word;

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec load(const float *from) { return *(const vec *)from; }
INLINE void store(float *to, vec x) { *(vec *)to = x; }

INLINE vec load_bytes(const uint8_t *from) {
#if AVX2
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)from)));
#else
    float lanes[LANES];
    for (int i = 0; i < LANES; i++) lanes[i] = from[i];
    return load(lanes);
#endif
}

INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

// Into the L2 cache, which can have more lines on their way from memory than the L1 cache can.
INLINE void prefetch(const void *from, int bytes) {
    UNROLLED for (int line = 0; line < bytes; line += 64)
        __builtin_prefetch((const char *)from + line, 0, 2);
}

// These two touch only the first `count` floats, so a row may end anywhere.
INLINE vec load_some(const float *from, int64_t count, float filler) {
    if (__builtin_expect(count >= LANES, 1)) return load(from);
    float lanes[LANES];
    for (int i = 0; i < LANES; i++) lanes[i] = i < count ? from[i] : filler;
    return load(lanes);
}

INLINE void store_some(float *to, int64_t count, vec x) {
    if (__builtin_expect(count >= LANES, 1)) return store(to, x);
    float lanes[LANES];
    store(lanes, x);
    for (int i = 0; i < count; i++) to[i] = lanes[i];
}

INLINE vec multiply_add(vec a, vec b, vec sum) {
#if AVX512
    return _mm512_fmadd_ps(a, b, sum);
#elif AVX2
    return _mm256_fmadd_ps(a, b, sum);
#elif defined(__aarch64__) && LANES == 4
    return vfmaq_f32(sum, a, b);
#else
    return a * b + sum;
#endif
}

// `b` where either is NaN.
INLINE vec larger(vec a, vec b) {
#if AVX512
    return _mm512_max_ps(a, b);
#elif AVX2
    return _mm256_max_ps(a, b);
#else
    return choose(a > b, a, b);
#endif
}

INLINE int any(ivec mask) {
#if AVX512
    return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif AVX2
    return _mm256_movemask_ps((vec)mask);
#else
    int found = 0;
    for (int i = 0; i < LANES; i++) found |= mask[i];
    return found;
#endif
}

// Lane i of the result is lane i + half of x, for i below half.
INLINE vec upper_half(vec x, int half) {
#if AVX512
    return _mm512_permutexvar_ps((__m512i)(EACH_LANE ^ half), x);
#elif AVX2
    return _mm256_permutevar8x32_ps(x, (__m256i)((ivec){0, 1, 2, 3, 4, 5, 6, 7} ^ half));
#else
    vec upper = x;
    UNROLLED for (int i = 0; i < half; i++) upper[i] = x[i + half];
    return upper;
#endif
}

INLINE float sum_lanes(vec x) {
    UNROLLED for (int half = LANES / 2; half; half /= 2) x += upper_half(x, half);
    return x[0];
}

// No lane may be NaN.
INLINE float max_lanes(vec x) {
    UNROLLED for (int half = LANES / 2; half; half /= 2) x = larger(x, upper_half(x, half));
    return x[0];
}

// e^x for x up to 88, within 2 units in the last place. It is 0 below -87.5, and keeps NaN.
INLINE vec exponential(vec x) {
    const float rounder = 0x1.8p23f + 127;  // Adding it leaves round(y) + 127 in the low bits.
    x = larger(splat(-88), x);
    vec biased = multiply_add(x, splat(1.44269504f), splat(rounder)), n = biased - rounder;
    vec r = multiply_add(n, splat(-0x1.62e4p-1f), x);  // x - n ln 2, with ln 2 in two parts.
    r = multiply_add(n, splat(-0x1.7f7d1cp-20f), r);
    vec series = splat(1.f / 5040);
    const float terms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
    UNROLLED for (int i = 0; i < 7; i++) series = multiply_add(series, r, splat(terms[i]));
    return series * (vec)((uvec)biased << 23);
}

// 1 + e^-x, which is 1 / sigmoid(x).
INLINE vec over_sigmoid(vec x) { return 1 + exponential(-larger(splat(-88), x)); }

// Weights and the KV cache are `stored`. Everything else is float32.
#if BF16
typedef uint16_t stored;

INLINE stored narrow(float x) {
    uint32_t bits = (Word){x}.bits;
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // To nearest, ties to even.
}

INLINE float widen(stored x) { return (Word){.bits = (uint32_t)x << 16}.value; }

// Two to a word, so this reads from[0], from[2], from[4] and so on. A load that starts one element
// early puts each in the upper half of its lane, and a mask then costs less than a shift or a
// shuffle would. The element before `from` must be readable.
INLINE vec load_stored(const stored *from) { return (vec)(*(const uvec *)(from - 1) & 0xffff0000); }
#else
typedef float stored;
INLINE stored narrow(float x) { return x; }
INLINE float widen(stored x) { return x; }
INLINE vec load_stored(const stored *from) { return load(from); }
#endif

#define PER_WORD (4 / (int)sizeof(stored))
