// Quantising a matrix as it loads, into the form that blocks.h describes. It needs no calibration.
// Every sum has one order, so each worker, on any processor, makes the same weights.
#include "../common/pool.h"
#include "blocks.h"

#define TASK_ROWS 8

typedef struct {
    const float *matrix;
    float *squares;
    int64_t rows, inputs;
} Columns;

// To each column's sum, add its squares, each over the mean square of its row.
void add_column_squares(const Columns *call) {
    for (int64_t row = 0; row < call->rows; row++) {
        const float *restrict from = call->matrix + row * call->inputs;
        float *restrict squares = call->squares;
        Block sums = {0};
        for (int64_t input = 0; input < call->inputs; input += BLOCK) {
            Block block = load_block(from, input, call->inputs);
            UNROLLED for (int i = 0; i < STRIPS; i++)
                sums.strips[i % 4] += block.strips[i] * block.strips[i];
        }
        Strip sum = sums.strips[0] + sums.strips[1] + (sums.strips[2] + sums.strips[3]);
        float share = call->inputs / LANE_SUM(sum);
        if (!(share > 0 && share < INFINITY)) continue;  // A bad row must spoil only itself.
        for (int64_t i = 0; i < call->inputs; i++) squares[i] += from[i] * from[i] * share;
    }
}

typedef struct {
    const float *matrix, *balance;
    uint8_t *codes;
    float *scales;
    int64_t rows, inputs, nibbles;
} Quantise;

typedef struct {
    Quantise call;
    // The nearest level and its code, for each half of a unit from -128 on.
    float level_at[512];
    uint8_t code_at[512];
} Plan;

INLINE float largest_magnitude(const Block *block) {
    Strip most = {0};
    UNROLLED for (int i = 0; i < STRIPS; i++) KEEP_LARGER(most, MAGNITUDE(block->strips[i]));
    return largest_lane(&most);
}

// These two return the block's scale.
INLINE float to_bytes(const Block *block, float largest, uint8_t *to) {
    IntegerStrip integers[STRIPS];
    UNROLLED for (int i = 0; i < STRIPS; i++)
        integers[i] = ROUNDED(block->strips[i] * (127 / largest));
    store_bytes((int8_t *)to, integers);
    return largest / 127;
}

// Try the largest weight at several places near the lowest level, and keep the closest fit.
INLINE float to_nibbles(const Plan *plan, const Block *block, float largest, uint8_t *to) {
    static const float places[] = {-110, -119, -127, -136, -146};
    const float *x = (const float *)block;
    int negative = 0;
    for (int i = 0; i < BLOCK; i++) negative |= x[i] == -largest;
    float best_fit = -1, best_scale = 0;
    int32_t at[BLOCK], best_at[BLOCK] = {0};
    for (size_t place = 0; place < sizeof places / sizeof *places; place++) {
        float factor = 2 * places[place] / (negative ? -largest : largest);
        Block levels;
        for (int i = 0; i < BLOCK; i++) at[i] = MIN(MAX((int32_t)(x[i] * factor + 256), 0), 511);
        for (int i = 0; i < BLOCK; i++) ((float *)&levels)[i] = plan->level_at[at[i]];
        Strip products = {0}, squares = {0};
        UNROLLED for (int i = 0; i < STRIPS; i++) {
            products += levels.strips[i] * block->strips[i];
            squares += levels.strips[i] * levels.strips[i];
        }
        float scale = LANE_SUM(products) / LANE_SUM(squares), fit = scale * LANE_SUM(products);
        if (fit > best_fit) best_fit = fit, best_scale = scale, memcpy(best_at, at, sizeof at);
    }
    for (int i = 0; i < BLOCK; i += 2)
        to[i / 2] = plan->code_at[best_at[i]] | plan->code_at[best_at[i + 1]] << 4;
    return best_scale;
}

static void quantise_rows(const void *args, int64_t task) {
    const Plan *plan = args;
    const Quantise call = plan->call;
    const int64_t blocks = CEIL_DIV(call.inputs, BLOCK), bytes = BLOCK >> call.nibbles;
    for (int64_t row = task * TASK_ROWS; row < MIN((task + 1) * TASK_ROWS, call.rows); row++)
        for (int64_t nth = 0, at = row * blocks; nth < blocks; nth++, at++) {
            Block block = load_block(call.matrix + row * call.inputs, nth * BLOCK, call.inputs);
            UNROLLED for (int i = 0; i < STRIPS; i++)
                block.strips[i] /= ((const Strip *)call.balance)[nth * STRIPS + i] * BLOCK;
            hadamard(&block);
            float largest = largest_magnitude(&block);
            uint8_t *to = call.codes + at * bytes;
            if (!(largest > 1e-30f && largest < INFINITY))  // The scale is 0, or NaN.
                memset(to, 0, bytes), call.scales[at] = 0 * largest;
            else if (call.nibbles) call.scales[at] = to_nibbles(plan, &block, largest, to);
            else call.scales[at] = to_bytes(&block, largest, to);
        }
}

void quantise(const Quantise *call) {
    static const float levels[] = {LEVELS};
    Plan plan = {*call};
    for (int half = 0, code = 0; half < 512; half++) {
        if (code < 15 && half - 256 >= levels[code] + levels[code + 1]) code++;
        plan.level_at[half] = levels[code], plan.code_at[half] = code;
    }
    parallel(quantise_rows, &plan, CEIL_DIV(call->rows, TASK_ROWS));
}
