// Matmuls of 4-bit weights with bf16 dot products, straight from the codes of quantised.h.
//
// A code's value less its zero is exact in bf16, and one instruction looks up 32 of them. So each
// group of inputs is summed unscaled, and the group's scale multiplies that sum. No weight is
// rounded or stored, and one row takes half the time that widening the weights would.
#pragma once
#include "linear_vector.h"

// The values, by index. A float's index is its code, and an integer's its code + 15 - its zero.
#define ZERO_INDEX 15
typedef struct { _Alignas(64) stored values[32]; } Table;

static Table table_of(int format) {
    Table table;
    for (int i = 0; i < 32; i++) table.values[i] = narrow(i - ZERO_INDEX);
    if (format == FP4) {
        const vec values = value_of(FP4, EACH_LANE);
        for (int i = 0; i < 16; i++) table.values[i] = narrow(values[i]);
    }
    return table;
}

// Each 16-bit half of a lane holds an index in its low five bits.
INLINE uvec look_up_pairs(const Table *table, uvec indices) {
#if AVX512
    return (uvec)_mm512_permutexvar_epi16((__m512i)indices, *(const __m512i *)table->values);
#else
    for (int i = 0; i < LANES; i++)
        indices[i] = table->values[indices[i] % 32] | table->values[indices[i] >> 16 & 31] * 65536u;
    return indices;
#endif
}

// Add a strip of each row's inputs, times one word of codes for each of a panel's outputs.
// `offsets` has in every byte what turns an output's code into an index.
INLINE void add_codes(Sums sums, int rows, const input *x, const uvec *codes, const uvec *offsets,
                      const Table *table) {
    UNROLLED for (int nibble = 0; nibble < 2; nibble++) {
        uvec indices[2], pairs[2];
        UNROLLED for (int v = 0; v < 2; v++)
            indices[v] = (codes[v] >> 4 * nibble & 0x0f0f0f0f) + offsets[v];
        UNROLLED for (int byte = 0; byte < 2; byte++, x += PER_WORD) {
            UNROLLED for (int v = 0; v < 2; v++)
                pairs[v] = look_up_pairs(table, indices[v] >> 8 * byte);
            RELOAD(x);
            add_word(sums, rows, 0, x, (const stored *)pairs);
        }
    }
}

INLINE void multiply_codes(const Plan *plan, const Table *table, int rows, int64_t row,
                           int64_t panel) {
    const Quantisation *how = &plan->call.quantisation;
    const int64_t inputs = plan->call.inputs;
    const uvec *codes = (const uvec *)plan->call.weight + 2 * panel * inputs / STRIP;
    const input *x = tile_at(plan, row);
    int64_t at = panel * CEIL_DIV(inputs, how->group) * PANEL;  // In the scales and the zeros.
    vec totals[2 * TILE_ROWS];
    EACH_SUM(r, rows, v, 2) totals[2 * r + v] = splat(0);
    for (int64_t left = inputs; left > 0; left -= how->group, at += PANEL) {
        uint32_t offsets[PANEL] = {0};
        if (how->zeros)
            for (int i = 0; i < PANEL; i++)
                offsets[i] = (ZERO_INDEX - how->zeros[at + i]) * 0x01010101;
        prefetch(how->scales + at + 8 * PANEL, PANEL * 4);
        Sums sums;
        EACH_SUM(r, rows, v, 2) sums[r][v] = splat(0);
        for (int64_t strips = MIN(left, how->group) / STRIP; strips; strips--) {
            keep_in_registers(sums, rows, 2);
            prefetch((const char *)codes + 2048, PANEL * 4);
            add_codes(sums, rows, x, codes, (const uvec *)offsets, table);
            codes += 2, x += rows * STRIP;
        }
        EACH_SUM(r, rows, v, 2) {
            vec scales = load(how->scales + at + v * LANES);
            totals[2 * r + v] = multiply_add(sums[r][v], scales, totals[2 * r + v]);
        }
        __asm__ volatile("" : "+m"(totals));  // They wait in memory: the sums need the registers.
    }
    finish(&plan->call, totals, rows, 1, row, panel);
}

#define DEFINE_CODES_TILE(rows)                                                                  \
    static void codes_##rows(const Plan *plan, const Table *table, int64_t row, int64_t panel) { \
        multiply_codes(plan, table, rows, row, panel);                                           \
    }
#define NAME_CODES_TILE(rows) codes_##rows,
EACH_TILE_HEIGHT(DEFINE_CODES_TILE)
static typeof(codes_1) *const codes_of_height[] = {NULL, EACH_TILE_HEIGHT(NAME_CODES_TILE)};

INLINE void multiply_rows_by_codes(const Plan *plan, int64_t first, int64_t end, int64_t panel) {
    const Table table = table_of(plan->call.quantisation.format);
    for (int64_t row = first; row < end; row += ROWS)
        codes_of_height[MIN(ROWS, end - row)](plan, &table, row, panel);
}
