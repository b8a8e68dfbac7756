// Integer matmuls. A block's sum is exact, and the blocks are scaled and added from first to last.
// So a row has the same bits in any tile.
//
// Weights lie in the panels of quantised.h, with a scale for each block.
#pragma once
#include "inputs.h"

#if LANES == 16
#define VECTOR_ROWS 12
#define EACH_INTEGER_HEIGHT EACH_TILE_HEIGHT
#else
#define VECTOR_ROWS 3
#define EACH_INTEGER_HEIGHT(DO) DO(1) DO(2) DO(3)
#endif

#if INTEGER_AMX
#define INTEGER_ROWS (2 * AMX_ROWS)
#else
#define INTEGER_ROWS VECTOR_ROWS
#endif

// So few rows decode 4-bit codes as they go. For more, a panel is decoded once, ahead of them.
#define DECODING_ROWS 2
#ifndef LEAD_BYTES
#define LEAD_BYTES 4096
#endif
#define BLOCK_VECTORS (BLOCK / 4 * 2)  // Of one panel's bytes.

typedef struct {
    const uvec *weights;
    const float *scales;
    const char *ahead;  // Weights that are needed soon. Each strip fetches a line of them,
    int64_t pace;       // and goes this many bytes further.
} Panel;

INLINE vec add_block(vec total, ivec sum, vec scales, float scale) {
    return multiply_add(__builtin_convertvector(sum, vec), scales * scale, total);
}

INLINE void multiply_integers(const Plan *plan, int rows, int nibbles, int64_t row, int64_t index,
                              Panel panel) {
    const int8_t *x = (const int8_t *)tile_at(plan, row);
    const Header *headers = headers_of(plan, row, rows);
    vec room[2 * VECTOR_ROWS], *totals = room;
    RELOAD(totals);  // They wait in memory: the sums need the registers.
    EACH_SUM(r, rows, v, 2) totals[2 * r + v] = splat(0);
    for (int64_t left = plan->inputs; left; left -= BLOCK) {
        ivec sums[VECTOR_ROWS][2];
        EACH_SUM(r, rows, v, 2) sums[r][v] = headers[r].start + (ivec){0};
        UNROLLED for (int strip = 0; strip < STRIPS; strip++, panel.ahead += panel.pace) {
            prefetch(panel.ahead, rows > DECODING_ROWS ? 1 : PANEL * (nibbles ? 4 : 8));
            const uvec *w = panel.weights + strip * (nibbles ? 2 : 4);
            Weights pair[] = {load_weights(w, nibbles), load_weights(w + 1, nibbles)};
            UNROLLED for (int v = 0; v < 2; v++) KEEP(pair[v].first), KEEP(pair[v].last);
            UNROLLED for (int r = 0; r < rows; r++) {
                RELOAD(x);
                const int8_t *own = x + r * BLOCK + strip * STRIP;
                uvec first = four_inputs(own), last = four_inputs(own + 4);
                UNROLLED for (int v = 0; v < 2; v++) add_strip(&sums[r][v], pair[v], first, last);
            }
        }
        prefetch(panel.scales + 16 * PANEL, PANEL * 4);
        EACH_SUM(r, rows, v, 2) {
            vec scales = load(panel.scales + v * LANES);
            totals[2 * r + v] = add_block(totals[2 * r + v], sums[r][v], scales, headers[r].scale);
        }
        x += rows * BLOCK, headers += rows;
        panel.weights += BLOCK_VECTORS >> nibbles, panel.scales += PANEL;
    }
    finish(&plan->call, totals, rows, 1, row, index);
}

#define DEFINE_INTEGER_TILE(rows)                                                                \
    static void integers_##rows(const Plan *plan, int nibbles, int64_t row, int64_t index,       \
                                const Panel *panel) {                                            \
        if (rows <= DECODING_ROWS && nibbles) multiply_integers(plan, rows, 1, row, index, *panel); \
        else multiply_integers(plan, rows, 0, row, index, *panel);                               \
    }
#define NAME_INTEGER_TILE(rows) integers_##rows,
EACH_INTEGER_HEIGHT(DEFINE_INTEGER_TILE)
static typeof(integers_1) *const integers_of_height[] = {
    NULL, EACH_INTEGER_HEIGHT(NAME_INTEGER_TILE)};

#if INTEGER_AMX
#include "tiles_amx.h"
#endif

static const uvec *decoded_panel(const uvec *codes, int64_t inputs) {
    uvec *panel = scratch(TASK_SCRATCH, inputs * PANEL), *to = panel;
    for (int64_t strips = inputs / STRIP; strips; strips--, codes += 2, to += 4) {
        prefetch((const char *)codes + 4096, PANEL * 4);
        UNROLLED for (int v = 0; v < 2; v++) {
            Weights w = load_weights(codes + v, 1);
            to[v] = w.first, to[v + 2] = w.last;
        }
    }
    return panel;
}

// Rows [first, end) by one panel.
static void multiply_rows_in_integers(const Plan *plan, int64_t first, int64_t end, int64_t index) {
    const Quantisation *how = &plan->call.quantisation;
    int nibbles = how->format == LEVELS4;
    const int64_t bytes = plan->inputs * PANEL >> nibbles, strips = plan->inputs / STRIP;
    const char *own = (const char *)plan->call.weight + index * bytes;
    Panel panel = {(const uvec *)own, how->scales + index * plan->inputs / BLOCK * PANEL};
    if (nibbles && end - first > DECODING_ROWS)
        panel.weights = decoded_panel(panel.weights, plan->inputs), nibbles = 0;

    const int64_t tiles = CEIL_DIV(end - first, INTEGER_ROWS);
    // A lone tile fetches what it will soon use itself. Several share the next panel between them.
    panel.ahead = own + (tiles == 1 ? LEAD_BYTES : bytes);
    panel.pace = CEIL_DIV(bytes, strips * tiles);
#if INTEGER_AMX
    static const Shapes shapes = WHOLE_REGISTERS;
    if (end - first > VECTOR_ROWS) amx_shape(&shapes);
#endif
    for (int64_t row = first; row < end; row += INTEGER_ROWS, panel.ahead += panel.pace * strips) {
        int64_t rows = MIN(INTEGER_ROWS, end - row);
#if INTEGER_AMX
        if (rows > VECTOR_ROWS) {
            multiply_integers_with_amx(plan, rows, row, index, panel);
            continue;
        }
#endif
        integers_of_height[rows](plan, nibbles, row, index, &panel);
    }
}
