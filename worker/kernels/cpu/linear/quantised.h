// Widening a panel of quantised weights into the layout of plain ones, which linear.c describes.
//
// Codes lie as [panel][word][PANEL] 32-bit words, each with 4 or 8 consecutive inputs of one
// output. Scales and zeros lie as [panel][group][PANEL]. A widened panel stays in the L2 cache
// while the rows use it, so memory is read only for the codes.
#pragma once
#include "../common/tile.h"

#define PANEL (2 * LANES)

enum Format { PLAIN, FP8, INT4, FP4, INT8, LEVELS4 };  // As in quantised.py.

typedef struct {
    int64_t format, group;
    const float *scales;
    const uint8_t *zeros;
    const int32_t *order;
    const float *balance;
} Quantisation;

INLINE int code_bits(int format) { return format == FP8 || format == INT8 ? 8 : 4; }

// These are never widened: integers/tiles.h multiplies them as they are.
INLINE int is_integer(int format) { return format == INT8 || format == LEVELS4; }

// A small float in the low bits of each lane, with the sign above its exponent and mantissa.
INLINE vec small_float(uvec code, int exponent, int mantissa) {
    int bits = exponent + mantissa, bias = (1 << (exponent - 1)) - 1;
    vec normal = (vec)((code << (32 - bits) >> (9 - exponent)) + ((127u - bias) << 23));
    // Only with an exponent of 0, which has no leading 1, is the second of these the smaller.
    vec size = -larger(-normal, multiply_add(normal, splat(-2), splat(2.f / (1 << bias))));
    return (vec)((uvec)size | (code << (31 - bits) & 0x80000000));
}

INLINE vec value_of(int format, uvec code) {
    if (format == FP8) return small_float(code, 4, 3);
#if AVX512
    const vec integers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const vec floats = {0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6};
    return _mm512_permutexvar_ps((__m512i)code, format == INT4 ? integers : floats);
#else
    if (format == FP4) return small_float(code, 2, 1);
    return __builtin_convertvector((ivec)(code & 15), vec);
#endif
}

// Two consecutive inputs' weights for a vector of outputs. Neither is NaN.
INLINE void store_pair(stored *to, vec first, vec second) {
#if AVX512 && DOT
    const uvec turns = EACH_LANE * 0x10001;
    __m512i halves = (__m512i)_mm512_cvtne2ps_pbh(second, first);
    *(uvec *)to = (uvec)_mm512_permutexvar_epi16((__m512i)(turns + (16 << 16)), halves);
#elif BF16
    uvec low = (uvec)first, high = (uvec)second;
    low += 0x7fff + (low >> 16 & 1), high += 0x7fff + (high >> 16 & 1);  // As `narrow` rounds.
    *(uvec *)to = low >> 16 | (high & 0xffff0000);
#else
    store(to, first), store(to + PANEL, second);
#endif
}

INLINE void widen_as(int format, const Quantisation *how, const uint32_t *codes, int64_t panel,
                     int64_t inputs, stored *to) {
    const int bits = code_bits(format), per_word = 32 / bits;
    const int64_t group = how->group, groups = CEIL_DIV(inputs, group);
    codes += panel * inputs / per_word * PANEL;
    for (int64_t index = 0; index < groups; index++) {
        int64_t at = (panel * groups + index) * PANEL;
        const vec scales[] = {load(how->scales + at), load(how->scales + at + LANES)};
        float zeros[PANEL];
        for (int i = 0; format == INT4 && i < PANEL; i++) zeros[i] = how->zeros[at + i];
        for (int64_t left = MIN(group, inputs - index * group); left; left -= per_word) {
            prefetch((const char *)codes + 4096, PANEL * 4);
            UNROLLED for (int v = 0; v < 2; v++) {
                uvec word = *(const uvec *)(codes + v * LANES);
                UNROLLED for (int i = 0; i < per_word; i += 2) {
                    vec pair[2];
                    UNROLLED for (int j = 0; j < 2; j++) {
                        pair[j] = value_of(format, word >> (i + j) * bits);
                        if (format == INT4) pair[j] -= load(zeros + v * LANES);
                        pair[j] *= scales[v];
                    }
                    store_pair(to + i * PANEL + v * LANES * PER_WORD, pair[0], pair[1]);
                }
            }
            codes += PANEL, to += per_word * PANEL;
        }
    }
}

static inline void widen_panel(const Quantisation *how, const void *codes, int64_t panel,
                               int64_t inputs, stored *to) {
    if (how->format == FP8) widen_as(FP8, how, codes, panel, inputs, to);
    else if (how->format == INT4) widen_as(INT4, how, codes, panel, inputs, to);
    else widen_as(FP4, how, codes, panel, inputs, to);
}

// Of the matrix that starts `outputs` further on, as the next expert's does. Returns its codes.
static inline const void *skip_outputs(Quantisation *how, const void *codes, int64_t outputs,
                                       int64_t inputs) {
    if (how->format == PLAIN) return (const stored *)codes + outputs * inputs;
    int64_t groups = CEIL_DIV(inputs, how->group);
    how->scales += outputs * groups;
    if (how->zeros) how->zeros += outputs * groups;
    return (const char *)codes + outputs * inputs * code_bits(how->format) / 8;
}
