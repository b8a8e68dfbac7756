// Matmuls of 4-bit integers with float32 multiply-adds, straight from the codes of quantised.h.
//
// Decoding a weight in full would take longer than reading a bf16 one. So a code is only masked
// where it lies in its word, and converted. The rest is done once for many weights:
// - The mask leaves the code times a power of 16, and `store_inputs` has divided its input by that.
// - A group's sum of input * (code - zero) * scale is taken as
//   (the sum of input * code, less zero * the sum of the inputs) * scale.
#pragma once
#include "linear_vector.h"

// Few rows take two panels at once, or their sums would wait on each other.
#define CODE_PANELS_AT(rows) ((rows) <= 2 ? 2 : 1)

// Write the sum of each group of a tile's inputs after the tile, as [group][row].
static void sum_groups(const Plan *plan, int64_t row, int64_t rows) {
    const int64_t inputs = plan->call.inputs, group = plan->call.quantisation.group;
    float *x = tile_at(plan, row), *to = x + rows * inputs;
    for (int64_t first = 0; first < inputs; first += group)
        for (int64_t r = 0; r < rows; r++) {
            Strip sums = {0};
            for (int64_t i = first; i < MIN(first + group, inputs); i += STRIP)
                sums += *(const Strip *)(x + i * rows + r * STRIP);
            float sum = 0;
            for (int i = 0; i < STRIP; i++) sum += sums[i] * PLACE_VALUES[i];
            *to++ = sum;
        }
}

// Add a strip of each row's inputs, times one word of codes for each output of each panel.
INLINE void add_codes(Sums sums, int rows, int panels, const float *x, const uvec *codes,
                      int64_t panel_size) {
    static const uint32_t masks[] = {0xf, 0xf0, 0xf00, 0xf000, 0xf0000, 0xf00000, 0xf000000};
    const uint32_t *mask = masks;
    UNROLLED for (int i = 0; i < STRIP; i++) {
        RELOAD(x);
        RELOAD(mask);
        if (rows > 2) RELOAD(codes);  // Such a tile has no registers left to keep them in.
        UNROLLED for (int p = 0; p < panels; p++) {
            vec pair[2];
            UNROLLED for (int v = 0; v < 2; v++) {
                uvec word = codes[p * panel_size + v];
                if (i < STRIP - 1) word &= mask[i];
                else word >>= 28;  // Where it lies, its top bit would be taken for a sign.
                pair[v] = __builtin_convertvector((ivec)word, vec);
            }
            add_pair(sums, rows, 2 * p, x + i, STRIP, pair);
        }
    }
}

INLINE void multiply_codes(const Plan *plan, int rows, int panels, int64_t row, int64_t panel) {
    const Quantisation *how = &plan->call.quantisation;
    const int64_t inputs = plan->call.inputs, panel_size = 2 * inputs / STRIP;
    const int64_t panel_scales = CEIL_DIV(inputs, how->group) * PANEL;
    const uvec *codes = (const uvec *)plan->call.weight + panel * panel_size;
    const float *x = tile_at(plan, row), *input_sums = x + rows * inputs;
    int64_t at = panel * panel_scales;  // In the scales and the zeros.
    vec room[2 * TILE_ROWS], *totals = room;
    RELOAD(totals);  // They wait in memory: the sums need the registers.
    EACH_SUM(r, rows, v, 2 * panels) totals[r * 2 * panels + v] = splat(0);
    for (int64_t left = inputs; left > 0; left -= how->group, at += PANEL, input_sums += rows) {
        Sums sums;
        EACH_SUM(r, rows, v, 2 * panels) sums[r][v] = splat(0);
        for (int64_t strips = MIN(left, how->group) / STRIP; strips; strips--) {
            keep_in_registers(sums, rows, 2 * panels);
            UNROLLED for (int p = 0; p < panels; p++)
                prefetch(codes + (GROUP + p) * panel_size, PANEL * 4);
            add_codes(sums, rows, panels, x, codes, panel_size);
            codes += 2, x += rows * STRIP;
        }
        UNROLLED for (int v = 0; v < 2 * panels; v++) {
            int64_t own = at + v / 2 * panel_scales + v % 2 * LANES;
            prefetch(how->scales + own + GROUP * panel_scales, LANES * 4);
            prefetch(how->zeros + own + GROUP * panel_scales, LANES);
            vec scales = load(how->scales + own), zeros = load_bytes(how->zeros + own);
            UNROLLED for (int r = 0; r < rows; r++) {
                vec sum = multiply_add(-zeros, splat(input_sums[r]), sums[r][v]);
                totals[r * 2 * panels + v] = multiply_add(sum, scales, totals[r * 2 * panels + v]);
            }
        }
    }
    finish(&plan->call, totals, rows, panels, row, panel);
}

#define DEFINE_CODES_TILE(rows)                                                         \
    static void codes_##rows(const Plan *plan, int64_t row, int64_t from) {             \
        for (int64_t panel = from; panel < from + GROUP; panel += CODE_PANELS_AT(rows)) \
            multiply_codes(plan, rows, CODE_PANELS_AT(rows), row, panel);               \
    }
#define NAME_CODES_TILE(rows) codes_##rows,
EACH_TILE_HEIGHT(DEFINE_CODES_TILE)
static typeof(codes_1) *const codes_of_height[] = {NULL, EACH_TILE_HEIGHT(NAME_CODES_TILE)};

INLINE void multiply_rows_by_codes(const Plan *plan, int64_t first, int64_t end, int64_t from) {
    for (int64_t row = first; row < end; row += ROWS)
        codes_of_height[MIN(ROWS, end - row)](plan, row, from);
}
