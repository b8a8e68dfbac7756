// What both ways of multiplying share: a matmul's arguments, its plan, and its last step.
#pragma once
#include "../common/amx.h"
#include "../common/pool.h"
#include "quantised.h"

// A task takes a group of panels, and the outputs are padded to whole groups.
#if DOT
// One wide panel keeps up with memory even for one row, and small tasks share out evenly.
#define GROUP 1
#else
#define GROUP 4
#endif

// A tile has up to ROWS rows, and takes DEPTH inputs at a time. A block of rows stays in the L2
// cache while the weights stream past it.
#if AMX
enum { ROWS = 2 * AMX_ROWS, DEPTH = AMX_DEPTH, BLOCK_BYTES = 1024 * 1024, MOST_TILES = 8 };
#else
enum { ROWS = TILE_ROWS, DEPTH = STRIP, BLOCK_BYTES = 192 * 1024, MOST_TILES = INT32_MAX };
#endif

typedef struct {
    const float *x;
    const void *weight;  // `stored` numbers, or codes.
    Quantisation quantisation;
    const float *bias;
    float *out;
    int64_t rows, inputs, outputs, gated;
    double slope, cubic, limit, shift;  // The gate.
    double scale;
    // What adapters add before the gate, [rows][gates and then ups], for the rows that are marked.
    const float *updates;
    const int32_t *updated;
    const int32_t *sources;  // Which row of x each row reads, if not its own.
} Linear;

// A bit for each format that a linear_codes_*.h multiplies as it is. The others are widened first.
#if AMX
#define FORMATS_BY_CODES 0
#elif DOT
#define FORMATS_BY_CODES (1 << INT4 | 1 << FP4)
#else
#define FORMATS_BY_CODES (1 << INT4)
#endif

INLINE int is_by_codes(const Linear *call) {
    return FORMATS_BY_CODES >> call->quantisation.format & 1;
}

#if DOT
typedef uint16_t input;
#else
typedef float input;
#endif

typedef struct {
    Linear call;
    input *tiles;      // The rows of x, interleaved: [tile][input / DEPTH][row][DEPTH]
    int64_t inputs;    // Padded with zeros to a multiple of DEPTH, as the weights are.
    int64_t row_size;  // A row's share of a tile: its inputs, and any sums of them.
    int64_t height;    // The most rows of a tile.
    int64_t across, block_tiles;  // A block of rows is so many tasks, and has so many tiles.
} Plan;

INLINE input *tile_at(const Plan *plan, int64_t row) { return plan->tiles + row * plan->row_size; }

INLINE int64_t panels_of(const Linear *call, int64_t multiple) {
    return CEIL_DIV(call->outputs * (call->gated ? 2 : 1), multiple * PANEL) * multiple;
}

INLINE const float *source_of(const Linear *call, int64_t row) {
    return call->x + (call->sources ? call->sources[row] : row) * call->inputs;
}

INLINE vec apply_gate(const Linear *call, vec gate, vec up) {
    float limit = call->limit, slope = call->slope, cubic = call->cubic;
    if (limit < INFINITY) {
        gate = -larger(splat(-limit), -gate);
        up = larger(splat(-limit), -larger(splat(-limit), -up));
    }
    if (call->shift) up += (float)call->shift;
    vec steepness = splat(slope);
    if (cubic) steepness += cubic * gate * gate;
    return gate / over_sigmoid(gate * steepness) * up;
}

// Not inlined: the registers that it needs would be taken from the loop before it.
__attribute__((noinline)) static void finish(const Linear *call, const vec *sums, int64_t rows,
                                             int64_t panels, int64_t row, int64_t first_panel) {
    int64_t outputs = call->outputs, gated = call->gated;
    const float *bias = call->bias, scale = call->scale;
    for (float *out = call->out + row * outputs; rows--; out += outputs, row++) {
        const float *updates = NULL;
        if (call->updated && call->updated[row]) updates = call->updates + 2 * row * outputs;
        for (int64_t panel = first_panel; panel < first_panel + panels; panel++) {
            vec left = *sums++, right = *sums++;
            if (bias) {
                left += load(bias + panel * PANEL);
                right += load(bias + panel * PANEL + LANES);
            }
            int64_t at = panel * (gated ? LANES : PANEL);
            if (updates) {
                left += load_some(updates + at, outputs - at, 0);
                right += load_some(updates + outputs + at, outputs - at, 0);
            }
            if (gated) {
                store_some(out + at, outputs - at, apply_gate(call, left, right));
            } else {
                store_some(out + at, outputs - at, left * scale);
                store_some(out + at + LANES, outputs - at - LANES, right * scale);
            }
        }
    }
}

// Room for this many widened weights, in this thread's buffer.
INLINE stored *room_to_widen(int64_t count) {
    // `load_stored` reads from just before its data. A whole panel's width keeps the alignment.
    return (stored *)scratch(TASK_SCRATCH, (PANEL + count) * sizeof(stored)) + PANEL;
}

// A group of quantised panels, from panel `from` on.
static const stored *widened_group(const Plan *plan, int64_t from) {
    const Linear *call = &plan->call;
    int64_t panel_size = plan->inputs * PANEL;
    stored *group = room_to_widen(GROUP * panel_size);
    for (int64_t i = 0, real = call->inputs * PANEL; i < GROUP; i++) {
        stored *panel = group + i * panel_size;
        widen_panel(&call->quantisation, call->weight, from + i, call->inputs, panel);
        memset(panel + real, 0, (panel_size - real) * sizeof(stored));
    }
    return group;
}
