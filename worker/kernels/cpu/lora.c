// LoRA: each row goes through its adapter's A and then its B.
//
// Rows are sorted by adapter, so that those which share one read it once. The order of each sum
// depends on the matrix alone, so a row has the same bits in any company.
//
// A matrix lies in panels of one vector of outputs: [panel][word of inputs][LANES][PER_WORD].
#include <stdlib.h>

#include "common/pool.h"
#include "common/vector.h"

#define HEIGHT (LANES == 16 ? 8 : 6)  // The most rows of a tile. Each takes two registers.
#define LEAD 1024  // How many bytes ahead of their use the weights are fetched.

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

// Two products at once, since one would wait for each multiply-add, and for memory. The second has
// its weights at `other`, and its inputs `apart` further along each row of `x`.
INLINE void multiply(int rows, const float *const *x, int64_t apart, int64_t inputs,
                     const stored *one, const stored *other, vec sums[][2]) {
    UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = splat(0);
    for (int64_t i = 0; i < inputs; i += PER_WORD) {
        const stored *words[] = {one + i * LANES, other + i * LANES};
        UNROLLED for (int k = 0; k < 2; k++) prefetch((const char *)words[k] + LEAD, 1);
        UNROLLED for (int j = 0; j < PER_WORD; j++)
            UNROLLED for (int r = 0; r < rows; r++)
                UNROLLED for (int k = 0; k < 2; k++) {
                    vec input = splat(x[r][i + j + k * apart]);
                    sums[r][k] = multiply_add(input, weights_in(words[k], j), sums[r][k]);
                }
    }
}

INLINE vec weights_of(const stored *panel, int64_t input) {
    return weights_in(panel + input / PER_WORD * PER_WORD * LANES, input % PER_WORD);
}

// low [rows][rank] = x times A. Each sum is that of the inputs' two halves, and any left over.
INLINE void shrink(const AddLora *call, int rows, const Row *tile, Factors own, float *low) {
    const int64_t inputs = call->inputs, half = inputs / (2 * PER_WORD) * PER_WORD;
    const stored *a = own.a + tile->expert * own.rank / LANES * panel_size(inputs);
    const float *x[HEIGHT];
    for (int r = 0; call->x && r < rows; r++)
        x[r] = call->x + (call->x_by_owner ? call->owners[tile[r].row] : tile[r].row) * inputs;
    for (int64_t at = 0; at < own.rank; at += LANES, a += panel_size(inputs)) {
        if (!call->x) {
            for (int r = 0; r < rows; r++)
                store(low + r * own.rank + at, weights_of(a, call->tokens[tile[r].row]));
            continue;
        }
        vec sums[HEIGHT][2];
        multiply(rows, x, half, half, a, a + half * LANES, sums);
        UNROLLED for (int r = 0; r < rows; r++) {
            vec sum = sums[r][0] + sums[r][1];
            for (int64_t i = 2 * half; i < inputs; i++)
                sum = multiply_add(splat(x[r][i]), weights_of(a, i), sum);
            store(low + r * own.rank + at, sum);
        }
    }
}

INLINE void update_tile(const AddLora *call, int rows, const Row *tile, int64_t projection) {
    const Factors own = call->table[tile->slot * call->columns + projection];
    const int64_t first = call->edges[projection], outputs = call->edges[projection + 1] - first;
    const int64_t width = call->edges[call->projections], overwrite = call->written != NULL;
    if (!own.rank && !overwrite) return;

    const int64_t panels = CEIL_DIV(outputs, LANES), pairs = CEIL_DIV(panels, 2);
    const int64_t size = panel_size(own.rank);
    const stored *b = own.b + tile->expert * panels * size;
    prefetch(own.a, LEAD), prefetch(own.a + call->inputs / 2 * LANES, LEAD);
    prefetch(b, LEAD), prefetch(b + pairs * size, LEAD);
    float *low = scratch(TASK_SCRATCH, 4 * rows * (own.rank + 1)), *outs[HEIGHT];
    shrink(call, rows, tile, own, low);
    const float *lows[HEIGHT], scale = call->scale;
    UNROLLED for (int r = 0; r < rows; r++)
        lows[r] = low + r * own.rank, outs[r] = call->out + tile[r].row * width + first;
    for (int64_t pair = 0; pair < pairs; pair++) {
        const int64_t both[] = {pair, pair + pairs < panels ? pair + pairs : pair};
        vec sums[HEIGHT][2];
        multiply(rows, lows, 0, own.rank, b + both[0] * size, b + both[1] * size, sums);
        UNROLLED for (int k = 0; k < 2; k++) {
            const int64_t at = both[k] * LANES;
            if (k && both[1] == pair) break;
            UNROLLED for (int r = 0; r < rows; r++) {
                vec before = overwrite ? splat(0) : load_some(outs[r] + at, outputs - at, 0);
                store_some(outs[r] + at, outputs - at, multiply_add(sums[r][k], splat(scale), before));
            }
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
        WITH(1) WITH(2) WITH(3) WITH(4) WITH(5) WITH(6)
#if HEIGHT == 8
        WITH(7) WITH(8)
#endif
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
