// LoRA: each row goes through its adapter's A and then its B.
//
// Rows are sorted by adapter, so that those which share one read it once. Each sum is one chain of
// multiply-adds, first to last, so a row has the same bits in any company.
//
// A matrix lies in panels of one vector of outputs: [panel][word of inputs][LANES][PER_WORD].
#include <stdlib.h>

#include "common/pool.h"
#include "common/vector.h"

#define HEIGHT 8    // The most rows of a tile.
#define LEAD 2048   // How many bytes ahead of their use the weights are fetched.

typedef struct {
    const stored *a, *b;
    int64_t rank;
} Factors;

typedef struct {
    const float *x;
    const int32_t *tokens;  // In place of x, for an embedding.
    const int32_t *adapters;
    const Factors *table;  // [slots][columns], from this matmul's first column on
    int64_t columns, projections;
    const int32_t *edges;
    // For experts: whose choice is at each place, and each expert's first place.
    const int32_t *owners, *starts;
    int64_t x_by_owner;
    float *out;
    int32_t *written;  // If given, the rows with an update are marked here, and are overwritten.
    int64_t rows, inputs;
    double scale;
} AddLora;

typedef struct {
    int32_t slot, expert, row;
} Row;

typedef struct {
    AddLora call;
    const Row *rows;
    const int32_t *tile_starts;  // [tiles + 1] indices into `rows`
    int64_t tiles;
} Plan;

INLINE int64_t panel_size(int64_t inputs) { return CEIL_DIV(inputs, PER_WORD) * PER_WORD * LANES; }

// The weights of one of a word's inputs.
INLINE vec weights_in(const stored *word, int input) {
#if BF16
    uvec pairs = *(const uvec *)word;
    return input ? (vec)(pairs & 0xffff0000) : (vec)(pairs << 16);
#else
    return load(word);
#endif
}

// Each row of `x` times one panel.
INLINE void multiply(int rows, const float *const *x, int64_t inputs, const stored *w, vec *sums) {
    UNROLLED for (int r = 0; r < rows; r++) sums[r] = splat(0);
    int64_t i = 0;
    for (; i + PER_WORD <= inputs; i += PER_WORD, w += PER_WORD * LANES) {
        prefetch((const char *)w + LEAD, 1);
        UNROLLED for (int j = 0; j < PER_WORD; j++) {
            vec weights = weights_in(w, j);
            UNROLLED for (int r = 0; r < rows; r++)
                sums[r] = multiply_add(splat(x[r][i + j]), weights, sums[r]);
        }
    }
    if (i < inputs)
        UNROLLED for (int r = 0; r < rows; r++)
            sums[r] = multiply_add(splat(x[r][i]), weights_in(w, 0), sums[r]);
}

// low [rows][rank] = x times A
INLINE void shrink(const AddLora *call, int rows, const Row *tile, Factors own, float *low) {
    const stored *a = own.a + tile->expert * own.rank / LANES * panel_size(call->inputs);
    const float *x[HEIGHT];
    for (int r = 0; call->x && r < rows; r++)
        x[r] = call->x + (call->x_by_owner ? call->owners[tile[r].row] : tile[r].row) * call->inputs;
    for (int64_t at = 0; at < own.rank; at += LANES, a += panel_size(call->inputs)) {
        vec sums[HEIGHT];
        if (call->x) multiply(rows, x, call->inputs, a, sums);
        UNROLLED for (int r = 0; r < rows; r++) {
            if (!call->x) {
                int64_t token = call->tokens[tile[r].row];
                sums[r] = weights_in(a + token / PER_WORD * PER_WORD * LANES, token % PER_WORD);
            }
            store(low + r * own.rank + at, sums[r]);
        }
    }
}

INLINE void update_tile(const AddLora *call, int rows, const Row *tile, int64_t projection) {
    const Factors own = call->table[tile->slot * call->columns + projection];
    const int64_t first = call->edges[projection], outputs = call->edges[projection + 1] - first;
    const int64_t width = call->edges[call->projections], overwrite = call->written != NULL;
    if (!own.rank && !overwrite) return;

    const stored *b = own.b + tile->expert * CEIL_DIV(outputs, LANES) * panel_size(own.rank);
    prefetch(own.a, LEAD), prefetch(b, LEAD);
    float *low = scratch(TASK_SCRATCH, 4 * rows * (own.rank + 1)), *outs[HEIGHT];
    shrink(call, rows, tile, own, low);
    const float *lows[HEIGHT], scale = call->scale;
    UNROLLED for (int r = 0; r < rows; r++)
        lows[r] = low + r * own.rank, outs[r] = call->out + tile[r].row * width + first;
    for (int64_t at = 0; at < outputs; at += LANES, b += panel_size(own.rank)) {
        vec sums[HEIGHT];
        multiply(rows, lows, own.rank, b, sums);
        UNROLLED for (int r = 0; r < rows; r++) {
            vec before = overwrite ? splat(0) : load_some(outs[r] + at, outputs - at, 0);
            store_some(outs[r] + at, outputs - at, before + sums[r] * scale);
        }
    }
}

// Neighbouring tasks have the same projection, and mostly the same adapter.
static void update(const void *args, int64_t task) {
    const Plan *plan = args;
    const int32_t *edges = plan->tile_starts + task % plan->tiles;
    switch (edges[1] - edges[0]) {
#define WITH(height) \
    case height: return update_tile(&plan->call, height, plan->rows + *edges, task / plan->tiles);
        WITH(1) WITH(2) WITH(3) WITH(4) WITH(5) WITH(6) WITH(7) WITH(8)
    }
}

static int in_order(const void *one, const void *other) {
    const Row *a = one, *b = other;
    return a->slot != b->slot ? a->slot - b->slot : a->row - b->row;
}

// The rows whose adapter has something for this matmul. Returns how many they are.
static int64_t list_rows(const AddLora *call, Row *rows) {
    int64_t count = 0;
    for (int32_t row = 0, expert = 0; row < call->rows; row++) {
        while (call->starts && row >= call->starts[expert + 1]) expert++;
        int32_t slot = call->adapters[call->owners ? call->owners[row] : row], adapted = 0;
        for (int64_t i = 0; i < call->projections; i++)
            adapted |= call->table[slot * call->columns + i].rank > 0;
        if (call->written) call->written[row] = adapted;
        if (adapted) rows[count++] = (Row){slot, expert, row};
    }
    return count;
}

void add_lora(const AddLora *call) {
    Row *rows = scratch(CALL_SCRATCH, (call->rows + 1) * (sizeof(Row) + sizeof(int32_t)));
    int32_t *tile_starts = (int32_t *)(rows + call->rows);
    int64_t count = list_rows(call, rows), tiles = 0;
    if (!count) return;
    qsort(rows, count, sizeof(Row), in_order);
    // The rows of one adapter and one expert are cut into tiles of equal heights.
    for (int64_t start = 0, end = 0; start < count; start = end) {
        while (end < count && rows[end].slot == rows[start].slot &&
               rows[end].expert == rows[start].expert)
            end++;
        for (int64_t nth = 0, own = CEIL_DIV(end - start, HEIGHT); nth < own; nth++)
            tile_starts[tiles++] = start + (end - start) * nth / own;
    }
    tile_starts[tiles] = count;
    parallel(update, &(Plan){*call, rows, tile_starts, tiles}, tiles * call->projections);
}
