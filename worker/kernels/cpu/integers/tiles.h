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

// So few rows wait for memory. They decode 4-bit codes as they go, and read two panels at once,
// from the two halves of the matrix: a processor fetches two long streams faster than one.
// More rows take one panel, which is decoded once, and their tiles share the fetching of the next.
#define FEW_ROWS 2
#define BLOCK_VECTORS (BLOCK / 4 * 2)  // Of one panel's bytes.

typedef struct {
    const uvec *weights;
    const float *scales;
    const char *ahead;  // Weights that are needed soon,
    int64_t pace;       // and how many bytes of them to fetch for each block.
} Panel;

INLINE void fetch_ahead(Panel *panel) {
    for (int64_t at = 0; at < panel->pace; at += 64) prefetch(panel->ahead + at, 1);
    panel->ahead += panel->pace;
}

INLINE vec add_block(vec total, ivec sum, vec scales, float scale) {
    return multiply_add(__builtin_convertvector(sum, vec), scales * scale, total);
}

// With two `panels`, the second is `apart` panels after the first.
INLINE void multiply_integers(const Plan *plan, int rows, int panels, int nibbles, int64_t row,
                              int64_t index, int64_t apart, Panel panel) {
    const int8_t *x = (const int8_t *)tile_at(plan, row);
    const Header *headers = headers_of(plan, row, rows);
    const int64_t blocks = plan->inputs / BLOCK, vectors = BLOCK_VECTORS >> nibbles;
    vec room[2][VECTOR_ROWS][2], (*totals)[VECTOR_ROWS][2] = room;
    RELOAD(totals);  // They wait in memory: the sums need the registers.
    EACH_SUM(r, rows, v, 2 * panels) totals[v / 2][r][v % 2] = splat(0);
    for (int64_t block = 0; block < blocks; block++) {
        if (panels == 1) fetch_ahead(&panel);
        ivec sums[VECTOR_ROWS][4];
        EACH_SUM(r, rows, v, 2 * panels) sums[r][v] = headers[r].start + (ivec){0};
        EACH_SUM(strip, STRIPS, p, panels) {
            const uvec *w = panel.weights + p * apart * blocks * vectors + strip * vectors / STRIPS;
            Weights pair[] = {load_weights(w, nibbles), load_weights(w + 1, nibbles)};
            UNROLLED for (int v = 0; v < 2; v++) KEEP(pair[v].first), KEEP(pair[v].last);
            UNROLLED for (int r = 0; r < rows; r++) {
                RELOAD(x);
                const int8_t *own = x + r * BLOCK + strip * STRIP;
                uvec first = four_inputs(own), last = four_inputs(own + 4);
                UNROLLED for (int v = 0; v < 2; v++)
                    add_strip(&sums[r][2 * p + v], pair[v], first, last);
            }
        }
        UNROLLED for (int p = 0; p < panels; p++) {
            const float *scales = panel.scales + p * apart * blocks * PANEL;
            prefetch(scales + 16 * PANEL, PANEL * 4);
            EACH_SUM(r, rows, v, 2) {
                vec *total = &totals[p][r][v], own = load(scales + v * LANES);
                *total = add_block(*total, sums[r][2 * p + v], own, headers[r].scale);
            }
        }
        x += rows * BLOCK, headers += rows, panel.weights += vectors, panel.scales += PANEL;
    }
    finish(&plan->call, *totals[0], rows, 1, row, index);
    if (panels > 1 && apart) finish(&plan->call, *totals[1], rows, 1, row, index + apart);
}

static void multiply_few_integers(const Plan *plan, int nibbles, int64_t index, Panel panel) {
    // Of an odd number of panels, the middle one has no partner.
    int64_t apart = index + plan->across < panels_of(&plan->call, 1) ? plan->across : 0;
    UNROLLED for (int rows = 1; rows <= FEW_ROWS; rows++) {
        if (rows != plan->call.rows) continue;
        if (nibbles) multiply_integers(plan, rows, 2, 1, 0, index, apart, panel);
        else multiply_integers(plan, rows, 2, 0, 0, index, apart, panel);
    }
}

#define DEFINE_INTEGER_TILE(rows)                                                            \
    static void integers_##rows(const Plan *plan, int64_t row, int64_t index, Panel panel) { \
        multiply_integers(plan, rows, 1, 0, row, index, 0, panel);                           \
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
        UNROLLED for (int v = 0; v < 2; v++) {
            Weights w = load_weights(codes + v, 1);
            to[v] = w.first, to[v + 2] = w.last;
        }
    }
    return panel;
}

// Rows [first, end) by one panel, or a few rows by two.
static void multiply_rows_in_integers(const Plan *plan, int64_t first, int64_t end, int64_t index) {
    const Quantisation *how = &plan->call.quantisation;
    const int nibbles = how->format == LEVELS4;
    const int64_t bytes = plan->inputs * PANEL >> nibbles, blocks = plan->inputs / BLOCK;
    const char *own = (const char *)plan->call.weight + index * bytes;
    Panel panel = {(const uvec *)own, how->scales + index * blocks * PANEL, own + bytes};
    if (plan->call.rows <= FEW_ROWS) return multiply_few_integers(plan, nibbles, index, panel);

    panel.pace = CEIL_DIV(bytes, blocks * CEIL_DIV(end - first, INTEGER_ROWS));
    if (nibbles) panel.weights = decoded_panel(panel.weights, plan->inputs);
#if INTEGER_AMX
    static const Shapes shapes = WHOLE_REGISTERS;
    if (end - first > VECTOR_ROWS) amx_shape(&shapes);
#endif
    for (int64_t row = first; row < end; row += INTEGER_ROWS, panel.ahead += panel.pace * blocks) {
        int64_t rows = MIN(INTEGER_ROWS, end - row);
#if INTEGER_AMX
        if (rows > VECTOR_ROWS) {
            multiply_integers_with_amx(plan, rows, row, index, panel);
            continue;
        }
#endif
        integers_of_height[rows](plan, row, index, panel);
    }
}
