// Widening 4-bit weights for AMX by looking them up, in about half of quantised.h's time.
//
// In a group, an output's weights take only 16 values. Those fit a register, and one instruction
// then looks up 32 of them. So a widened step lies as [PANEL outputs][AMX_DEPTH inputs], and its
// codes as [PANEL / 4][AMX_DEPTH] 16-bit words, each with one input of four outputs.
#pragma once
#include "../common/amx.h"
#include "quantised.h"

// packing.py lays the codes out by the same rule.
INLINE int is_looked_up(const Quantisation *how, int64_t inputs) {
    return (how->format == INT4 || how->format == FP4) && (how->group | inputs) % AMX_DEPTH == 0;
}

// Goes through one panel's weights, a step at a time.
typedef struct {
    // A lookup heeds five bits. Each table holds its values twice, so the fifth may be any.
    __m512i tables[PANEL];
    const Quantisation *how;
    const __m512i *codes;
    int64_t next_scale, steps_left;  // In the group whose tables these are.
} Lookup;

INLINE void start_lookup(Lookup *lookup, const Quantisation *how, const void *codes, int64_t panel,
                         int64_t inputs) {
    lookup->how = how, lookup->codes = (const __m512i *)codes + panel * inputs / 4;
    lookup->next_scale = panel * CEIL_DIV(inputs, how->group) * PANEL, lookup->steps_left = 0;
}

INLINE void start_group(Lookup *lookup) {
    const Quantisation *how = lookup->how;
    const float *scales = how->scales + lookup->next_scale;
    const vec values = value_of(how->format, EACH_LANE);
    float zeros[PANEL] = {0};
    if (how->zeros)
        for (int i = 0; i < PANEL; i++) zeros[i] = how->zeros[lookup->next_scale + i];
    prefetch(scales + 8 * PANEL, PANEL * 4);
    UNROLLED for (int i = 0; i < PANEL; i++) {
        __m256i table = (__m256i)_mm512_cvtneps_pbh((values - zeros[i]) * scales[i]);
        lookup->tables[i] = _mm512_broadcast_i64x4(table);
    }
    lookup->next_scale += PANEL, lookup->steps_left = how->group / AMX_DEPTH;
}

INLINE void look_up_step(Lookup *lookup, stored *to) {
    if (!lookup->steps_left) start_group(lookup);
    const __m512i *codes = lookup->codes;
    prefetch(codes + 128, PANEL / 4 * 64);
    UNROLLED for (int i = 0; i < PANEL; i += 4) {
        const __m512i words = codes[i / 4];
        UNROLLED for (int j = 0; j < 4; j++) {
            __m512i own = _mm512_srli_epi16(words, 4 * j);
            ((__m512i *)to)[i + j] = _mm512_permutexvar_epi16(own, lookup->tables[i + j]);
        }
    }
    lookup->codes += PANEL / 4, lookup->steps_left--;
}
