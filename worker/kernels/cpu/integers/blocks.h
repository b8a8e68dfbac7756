// Integer matmuls take their inputs in blocks of 64, and each block has a scale of its own.
//
// With `--quantize`, weights and inputs are first changed in two ways that cancel in the product:
// - Each input is multiplied by its `balance`, and its weights are divided by it. The inputs that
//   have small weights tend to be large, so those weights keep more of their digits.
// - Each block goes through a Hadamard transform, which spreads an outlier over all 64 places.
//
// This code works on strips of 8 on every processor, so all of them round alike.
#pragma once
#include "../common/tile.h"

#define BLOCK 64
#define STRIPS (BLOCK / STRIP)

typedef int32_t IntegerStrip __attribute__((vector_size(4 * STRIP), aligned(4), may_alias));
typedef struct { Strip strips[STRIPS]; } Block;

// What a 4-bit code stands for: closer together where a bell curve is high. As in quantised.py.
#define LEVELS -127, -96, -75, -58, -43, -30, -17, -5, 7, 19, 32, 45, 60, 77, 97, 123

// These are macros, since a function that takes a strip would have another ABI without AVX.
// Each lane swaps with the one whose number differs in `bit`.
#define SWAPPED(x, bit)                                      \
    ((Strip){x[0 ^ bit], x[1 ^ bit], x[2 ^ bit], x[3 ^ bit], \
             x[4 ^ bit], x[5 ^ bit], x[6 ^ bit], x[7 ^ bit]})
#define MAGNITUDE(x) ((Strip)((IntegerStrip)(x) & 0x7fffffff))
// Of magnitudes, whose bits are in the same order as their values. NaN is the largest of all.
#define KEEP_LARGER(best, x)                                                              \
    do {                                                                                  \
        IntegerStrip now = (IntegerStrip)(best), other = (IntegerStrip)(x);               \
        for (int lane = 0; lane < STRIP; lane++) now[lane] = MAX(now[lane], other[lane]); \
        best = (Strip)now;                                                                \
    } while (0)
// To nearest: adding this leaves the integer in the low bits.
#define ROUNDED(x) ((IntegerStrip)((x) + 0x1.8p23f) - 0x4b400000)
#define LANE_SUM(x) ((x[0] + x[4]) + (x[2] + x[6]) + ((x[1] + x[5]) + (x[3] + x[7])))

INLINE float largest_lane(const Strip *magnitudes) {
    Strip best = *magnitudes;
    KEEP_LARGER(best, SWAPPED(best, 4));
    KEEP_LARGER(best, SWAPPED(best, 2));
    KEEP_LARGER(best, SWAPPED(best, 1));
    return best[0];
}

// The block from `first` on, of a row of `size`. Past the row's end it is 0.
INLINE Block load_block(const float *row, int64_t first, int64_t size) {
    Block block;
    if (first + BLOCK <= size) {
        UNROLLED for (int i = 0; i < STRIPS; i++)
            block.strips[i] = ((const Strip *)(row + first))[i];
        return block;
    }
    Block padded = {0};
    memcpy(&padded, row + first, (size - first) * sizeof(float));
    return padded;
}

// Done twice, it multiplies by BLOCK.
INLINE void hadamard(Block *block) {
    Strip *x = block->strips;
    UNROLLED for (int i = 0; i < STRIPS; i++) {
        x[i] = SWAPPED(x[i], 1) + x[i] * (Strip){1, -1, 1, -1, 1, -1, 1, -1};
        x[i] = SWAPPED(x[i], 2) + x[i] * (Strip){1, 1, -1, -1, 1, 1, -1, -1};
        x[i] = SWAPPED(x[i], 4) + x[i] * (Strip){1, 1, 1, 1, -1, -1, -1, -1};
    }
    UNROLLED for (int apart = 1; apart < STRIPS; apart *= 2)
        UNROLLED for (int i = 0; i < STRIPS; i++) {
            if (i & apart) continue;
            Strip sum = x[i] + x[i + apart], difference = x[i] - x[i + apart];
            x[i] = sum, x[i + apart] = difference;
        }
}

// Each is from -128 to 127.
INLINE void store_bytes(int8_t *to, const IntegerStrip *integers) {
#if AVX2 || AVX512
    for (int i = 0; i < STRIPS; i += 4) {
        __m256i low = _mm256_packs_epi32((__m256i)integers[i], (__m256i)integers[i + 1]);
        __m256i high = _mm256_packs_epi32((__m256i)integers[i + 2], (__m256i)integers[i + 3]);
        __m256i in_order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
        __m256i bytes = _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), in_order);
        _mm256_storeu_si256((__m256i *)(to + i * STRIP), bytes);
    }
#else
    for (int i = 0; i < BLOCK; i++) to[i] = integers[i / STRIP][i % STRIP];
#endif
}
