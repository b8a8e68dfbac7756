// What one core can do at best, with the instructions that the kernels use.
#include "common/amx.h"
#include "common/tile.h"

#if AMX
// Independent chains of products of registers. Returns the floating-point operations done.
double compute(int64_t rounds, const float *factors, float *out) {
    amx_shape(&(Shapes)WHOLE_REGISTERS);
    AMX_LOAD(4, factors, 64);
    AMX_LOAD(5, factors + 256, 64);
    for (int64_t round = 0; round < rounds; round += 4) {
        AMX_ADD_PRODUCT(0, 4, 5); AMX_ADD_PRODUCT(1, 4, 5);
        AMX_ADD_PRODUCT(2, 4, 5); AMX_ADD_PRODUCT(3, 4, 5);
    }
    return 2.0 * rounds * AMX_ROWS * AMX_DEPTH * LANES;
}
#else
// Independent chains of multiply-adds on registers. Returns the floating-point operations done.
double compute(int64_t rounds, const float *factors, float *out) {
    vec a = load(factors), b = load(factors + LANES), sums[2 * TILE_ROWS];
    UNROLLED for (int i = 0; i < 2 * TILE_ROWS; i++) sums[i] = splat(i);
    for (int64_t round = 0; round < rounds; round++)
        UNROLLED for (int i = 0; i < 2 * TILE_ROWS; i++) {
#if DOT
            sums[i] = _mm512_dpbf16_ps(sums[i], (__m512bh)a, (__m512bh)b);
#else
            accumulate(&sums[i], a, b);
#endif
        }
    UNROLLED for (int i = 0; i < 2 * TILE_ROWS; i++) store(out, load(out) + sums[i]);
#if DOT
    rounds *= 2;
#endif
    return 2.0 * rounds * 2 * TILE_ROWS * LANES;
}
#endif

// Read `count` floats as four streams, which is quicker than one. Returns the bytes read.
double stream(int64_t count, const float *from, float *out) {
    int64_t quarter = count / 4 / 16 * 16;
    uvec seen = {0};
    for (int64_t i = 0; i < quarter; i += 16)
        UNROLLED for (int part = 0; part < 4; part++) {
            __builtin_prefetch(from + part * quarter + i + 256, 0, 2);
            seen |= (uvec)load(from + part * quarter + i);
        }
    store(out, (vec)seen);
    return 16.0 * quarter;
}
