// Matmuls with AMX. Registers 0 to 3 hold the sums, 4 and 5 the rows, and 6 and 7 the panel.
//
// The rows are the left factor. With weights that are looked up (lookup.h) the two change sides,
// which turns the rows and the sums on their side, and changes no bit.
#pragma once
#include "linear.h"
#include "lookup.h"

#define STREAMS 8  // A core reads memory fastest as about this many streams.
#define LAG 2      // Weights are looked up this many steps before their use,
#define RING 4     // into a ring of this many.

static const Shapes whole_registers = WHOLE_REGISTERS;

INLINE int is_swapped(const Plan *plan) {
    return is_looked_up(&plan->call.quantisation, plan->call.inputs);
}

// DEPTH inputs of one of a tile's rows. AMX takes a subnormal number as 0, as this conversion does.
INLINE void store_inputs(const Plan *plan, input *step, int64_t rows, int64_t row,
                         const float *from) {
    __m512i words = (__m512i)_mm512_cvtne2ps_pbh(load(from + LANES), load(from));
    if (is_swapped(plan))
        _mm512_i32scatter_epi32((uint32_t *)step + row, (__m512i)(EACH_LANE * (uint32_t)rows),
                                words, 4);
    else
        *(uvec *)(step + row * DEPTH) = (uvec)words;
}

INLINE void start_sums(void) { AMX_ZERO(0); AMX_ZERO(1); AMX_ZERO(2); AMX_ZERO(3); }

// Add DEPTH inputs of each row, times one panel's weights for them.
INLINE void add_inputs(int swapped, int64_t rows, const input *x, const stored *w) {
    if (swapped) {
        AMX_LOAD(6, w, 64);
        AMX_LOAD(4, x, rows * 4);
        AMX_ADD_PRODUCT(0, 6, 4);
        AMX_LOAD(7, w + LANES * DEPTH, 64);
        AMX_ADD_PRODUCT(1, 7, 4);
        if (rows <= AMX_ROWS) return;
        AMX_LOAD(5, x + AMX_ROWS * PER_WORD, rows * 4);
        AMX_ADD_PRODUCT(2, 6, 5);
        AMX_ADD_PRODUCT(3, 7, 5);
    } else {
        AMX_LOAD(6, w, PANEL * 4);
        AMX_LOAD(4, x, 64);
        AMX_ADD_PRODUCT(0, 4, 6);
        AMX_LOAD(7, w + PANEL, PANEL * 4);
        AMX_ADD_PRODUCT(1, 4, 7);
        if (rows <= AMX_ROWS) return;
        AMX_LOAD(5, x + AMX_ROWS * DEPTH, 64);
        AMX_ADD_PRODUCT(2, 5, 6);
        AMX_ADD_PRODUCT(3, 5, 7);
    }
}

// Of the square that is every second vector from `square` on. Four perfect shuffles transpose it.
static void transpose(vec *square) {
    const uvec turns = EACH_LANE / 2 + EACH_LANE % 2 * LANES;
    vec now[LANES], next[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) now[i] = square[2 * i];
    UNROLLED for (int round = 0; round < 4; round++) {
        UNROLLED for (int i = 0; i < LANES; i++) {
            __m512i taken = (__m512i)(turns + i % 2 * LANES / 2);
            next[i] = _mm512_permutex2var_ps(now[i / 2], taken, now[i / 2 + LANES / 2]);
        }
        UNROLLED for (int i = 0; i < LANES; i++) now[i] = next[i];
    }
    UNROLLED for (int i = 0; i < LANES; i++) square[2 * i] = now[i];
}

INLINE void finish_sums(const Plan *plan, int swapped, int64_t rows, int64_t row, int64_t panel) {
    _Alignas(64) vec done[ROWS][2];
    AMX_STORE(0, &done[0][0], sizeof *done);
    AMX_STORE(1, &done[0][1], sizeof *done);
    if (rows > AMX_ROWS) {
        AMX_STORE(2, &done[AMX_ROWS][0], sizeof *done);
        AMX_STORE(3, &done[AMX_ROWS][1], sizeof *done);
    }
    for (int64_t top = 0; swapped && top < rows; top += AMX_ROWS)
        transpose(&done[top][0]), transpose(&done[top][1]);
    finish(&plan->call, *done, rows, 1, row, panel);
}

// Into the L1 cache. An AMX register cannot be loaded while in use, so loads do not run ahead.
INLINE void prefetch_step(const uint16_t *from) {
    UNROLLED for (int line = 0; line < 32; line++) __builtin_prefetch(from + line * DEPTH, 0, 3);
}

// Meanwhile it fetches `lines` cache lines a step from `ahead`: weights that are needed soon.
static void multiply_tile(const Plan *plan, int64_t rows, int64_t row, int64_t panel,
                          const stored *w, const char *ahead, int64_t lines) {
    const input *x = tile_at(plan, row);
    const int swapped = is_swapped(plan), streams = MIN(lines, STREAMS);
    const int64_t steps = plan->inputs / DEPTH, stride = streams ? lines / streams * 64 : 0;
    start_sums();
    for (int64_t step = 0; step < steps; step++, x += rows * DEPTH, w += DEPTH * PANEL) {
        add_inputs(swapped, rows, x, w);
        if (rows == ROWS) {
            prefetch_step(x + 2 * ROWS * DEPTH);
            prefetch_step(w + 2 * PANEL * DEPTH);
        }
        for (const char *stop = ahead + stride; ahead < stop; ahead += 64)
            for (int stream = 0; stream < streams; stream++)
                prefetch(ahead + stream * steps * stride, 1);
    }
    finish_sums(plan, swapped, rows, row, panel);
}

// A lone tile uses each weight once. So they are looked up only a few steps ahead of AMX, and never
// leave the L1 cache.
static void multiply_lone_tile(const Plan *plan, Lookup *lookup, int64_t rows, int64_t row,
                               int64_t panel) {
    const input *x = tile_at(plan, row);
    const int64_t steps = plan->inputs / DEPTH;
    _Alignas(64) stored ring[RING][DEPTH * PANEL];
    start_sums();
    for (int64_t step = -LAG; step < steps; step++) {
        if (step >= 0) add_inputs(1, rows, x + step * DEPTH * rows, ring[step % RING]);
        if (step + LAG < steps) look_up_step(lookup, ring[(step + LAG) % RING]);
    }
    finish_sums(plan, 1, rows, row, panel);
}

INLINE void multiply_rows(const Plan *plan, int64_t first, int64_t end, int64_t panel) {
    const Linear *call = &plan->call;
    const int64_t panel_size = plan->inputs * PANEL, tiles = CEIL_DIV(end - first, ROWS);
    const stored *w;
    // The first tiles share the fetching of the next panel, of which a step reads 32 lines.
    int64_t fetching = 0;
    amx_shape(&whole_registers);
    if (call->quantisation.format == PLAIN) {
        w = (const stored *)call->weight + panel * panel_size;
        fetching = tiles >= 8 ? 8 : tiles >= 4 ? 4 : tiles >= 2 ? 2 : 1;
    } else if (is_swapped(plan)) {
        Lookup lookup;
        start_lookup(&lookup, &call->quantisation, call->weight, panel, call->inputs);
        if (tiles == 1) return multiply_lone_tile(plan, &lookup, end - first, first, panel);
        stored *widened = room_to_widen(panel_size);
        for (int64_t i = 0; i < panel_size; i += DEPTH * PANEL) look_up_step(&lookup, widened + i);
        w = widened;
    } else {
        w = widened_group(plan, panel);
    }
    for (int64_t tile = 0, row = first; tile < tiles; tile++, row += ROWS) {
        const stored *ahead = tile < fetching ? w + panel_size + tile * panel_size / fetching : w;
        multiply_tile(plan, MIN(ROWS, end - row), row, panel, w, (const char *)ahead,
                      tile < fetching ? 32 / fetching : 0);
    }
}
