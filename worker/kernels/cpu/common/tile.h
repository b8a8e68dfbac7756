// A tile is the sums that a kernel keeps in registers: a few rows, by a few pairs of vectors.
// A linear layer's matmul and both of attention's are this one step, repeated.
//
// A tile uses every register, and GCC left to itself reorders the step and then has to spill.
// The `asm` statements are there to stop it.
#pragma once
#include "vector.h"

#if LANES == 16
#define TILE_ROWS 12
#define EACH_TILE_HEIGHT(DO) \
    DO(1) DO(2) DO(3) DO(4) DO(5) DO(6) DO(7) DO(8) DO(9) DO(10) DO(11) DO(12)
#else
#define TILE_ROWS 6
#define EACH_TILE_HEIGHT(DO) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6)
#endif

// A row's factors lie in strips of this many: the unit of copying, and of an unrolled loop.
#define STRIP 8
typedef float Strip __attribute__((vector_size(4 * STRIP), aligned(4), may_alias));

typedef vec Sums[TILE_ROWS][8];

#define EACH_SUM(row, rows, v, width) \
    UNROLLED for (int row = 0; row < (rows); row++) UNROLLED for (int v = 0; v < (width); v++)

INLINE void accumulate(vec *sum, vec a, vec b) {
#if AVX2 || AVX512
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(*sum) : "v"(a), "v"(b));
#else
    *sum = multiply_add(a, b, *sum);
#endif
}

// Call at the top of a tile's loop, or a sum may wait in memory between two turns.
INLINE void keep_in_registers(Sums sums, int rows, int width) {
#if AVX2 || AVX512
    EACH_SUM(row, rows, v, width) __asm__ volatile("" : "+v"(sums[row][v]));
#endif
}

// Hide where a pointer came from, so that what it points to is loaded again and not kept.
#define RELOAD(pointer) __asm__ volatile("" : "+r"(pointer))

// To vectors `v` and `v + 1` of each row, add that row's factor times each of a pair.
INLINE void add_pair(Sums sums, int rows, int v, const float *factors, int64_t stride,
                     const vec *pair) {
    UNROLLED for (int row = 0; row < rows; row++) {
        vec factor = splat(factors[row * stride]);
        accumulate(&sums[row][v], factor, pair[0]);
        accumulate(&sums[row][v + 1], factor, pair[1]);
    }
}

INLINE void add_products(Sums sums, int rows, int v, const float *factors, int64_t stride,
                         const stored *left, const stored *right) {
    add_pair(sums, rows, v, factors, stride, (vec[]){load_stored(left), load_stored(right)});
}
