// Widening 4-bit weights for AMX by looking them up, which takes a third of quantised.h's work.
//
// In a group, an output's weights take only 16 values. Those fit a register, and one instruction
// then looks up 32 of them. So a widened step lies as [PANEL outputs][AMX_DEPTH inputs], and its
// codes as [PANEL / 4][AMX_DEPTH] 16-bit words, each with one input of four outputs.
#pragma once
#include "amx.h"
#include "quantised.h"

// packing.py lays the codes out by the same rule.
INLINE int is_looked_up(const Quantisation *how, int64_t inputs) {
    return (how->format == INT4 || how->format == FP4) && (how->group | inputs) % AMX_DEPTH == 0;
}

// A panel's weights for `count` inputs from `first` on.
static void look_up_panel(const Quantisation *how, const void *all_codes, int64_t panel,
                          int64_t inputs, int64_t first, int64_t count, stored *to) {
    const int64_t group = how->group, groups = CEIL_DIV(inputs, group), end = first + count;
    const __m512i *codes = (const __m512i *)all_codes + (panel * inputs + first) / 4;
    const vec values = value_of(how->format, EACH_LANE);
    for (int64_t index = first / group; first < end; index++) {
        const int64_t at = (panel * groups + index) * PANEL;
        const int64_t steps = (MIN(end, (index + 1) * group) - first) / AMX_DEPTH;
        float zeros[PANEL] = {0};
        for (int i = 0; how->zeros && i < PANEL; i++) zeros[i] = how->zeros[at + i];
        prefetch(how->scales + at + 8 * PANEL, PANEL * 4);
        for (int64_t output = 0; output < PANEL; output += 4) {
            // A lookup heeds five bits. Each table holds its values twice, so the fifth may be any.
            __m512i tables[4];
            UNROLLED for (int i = 0; i < 4; i++) {
                vec weights = (values - zeros[output + i]) * how->scales[at + output + i];
                tables[i] = _mm512_broadcast_i64x4((__m256i)_mm512_cvtneps_pbh(weights));
            }
            for (int64_t step = 0; step < steps; step++) {
                const __m512i *from = codes + (step * PANEL + output) / 4;
                __m512i *row = (__m512i *)to + step * PANEL + output, words = *from;
                prefetch(from + 128, 1);
                UNROLLED for (int i = 0; i < 4; i++)
                    row[i] = _mm512_permutexvar_epi16(_mm512_srli_epi16(words, 4 * i), tables[i]);
            }
        }
        first += steps * AMX_DEPTH, codes += steps * PANEL / 4, to += steps * AMX_DEPTH * PANEL;
    }
}
