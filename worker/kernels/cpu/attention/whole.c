// An encoder's attention, in which each token sees all of its sequence. A task is one head of one
// sequence, so nothing else in the batch can change its bits.
#include "../common/pool.h"
#include "../common/tile.h"
#include "softmax.h"

#define PAIR (2 * LANES)

typedef struct {
    const float *qkv;
    float *out;
    const int32_t *starts;
    int64_t sequences, heads, head_size;
    double scale;
} AttendWhole;

// out [TILE_ROWS][width] = left [TILE_ROWS][depth] times right [width / PAIR][depth][PAIR]
INLINE void multiply(const float *left, int64_t stride, const float *right, int64_t depth,
                     float *out, int64_t width) {
    for (int64_t column = 0; column < width; column += PAIR) {
        Sums sums;
        EACH_SUM(row, TILE_ROWS, v, 2) sums[row][v] = splat(0);
        for (int64_t i = 0; i < depth; i++, right += PAIR) {
            keep_in_registers(sums, TILE_ROWS, 2);
            add_pair(sums, TILE_ROWS, 0, left + i, stride, (vec[]){load(right), load(right + LANES)});
        }
        EACH_SUM(row, TILE_ROWS, v, 2) store(out + row * width + column + v * LANES, sums[row][v]);
    }
}

static void attend_head(const void *args, int64_t task) {
    const AttendWhole call = *(const AttendWhole *)args;
    int64_t sequence = task / call.heads, head = task % call.heads, size = call.head_size;
    int64_t first = call.starts[sequence], length = call.starts[sequence + 1] - first;
    int64_t hidden = call.heads * size, stride = 3 * hidden;
    int64_t long_side = CEIL_DIV(length, PAIR) * PAIR, wide_side = CEIL_DIV(size, PAIR) * PAIR;
    const float *q = call.qkv + first * stride + head * size, *k = q + hidden, *v = k + hidden;

    int64_t floats = long_side * size + wide_side * length + TILE_ROWS * (long_side + 2 * wide_side);
    float *keys = scratch(TASK_SCRATCH, 4 * floats), *values = keys + long_side * size;
    float *scores = values + wide_side * length, *sums = scores + TILE_ROWS * long_side;
    float *queries = sums + TILE_ROWS * wide_side;
    memset(keys + (long_side - PAIR) * size, 0, 4 * PAIR * size);
    // A head's rows lie too far apart for the processor to fetch them ahead by itself.
    for (int64_t at = 0; at < 3 * length; at++)
        for (int64_t i = 0; i < size; i += 16) __builtin_prefetch(q + at * hidden + i);
    for (int64_t at = 0; at < length; at++) {
        float *key = keys + at / PAIR * PAIR * size + at % PAIR;
        for (int64_t i = 0; i < size; i++) key[i * PAIR] = k[at * stride + i];
        for (int64_t i = 0; i < wide_side; i += LANES)
            store(values + (i / PAIR * length + at) * PAIR + i % PAIR,
                  load_some(v + at * stride + i, size - i, 0));
    }

    for (int64_t row = 0; row < length; row += TILE_ROWS) {
        int64_t count = MIN(TILE_ROWS, length - row);
        float totals[TILE_ROWS], scale = call.scale;
        for (int64_t r = 0; r < TILE_ROWS; r++)
            for (int64_t i = 0; i < size; i++)
                queries[r * size + i] = r < count ? q[(row + r) * stride + i] * scale : 0;
        multiply(queries, size, keys, size, scores, long_side);
        for (int64_t r = 0; r < count; r++)
            totals[r] = softmax(scores + r * long_side, 0, length, 0, NULL);
        multiply(scores, long_side, values, length, sums, wide_side);
        for (int64_t r = 0; r < count; r++) {
            float *out = call.out + (first + row + r) * hidden + head * size, share = 1 / totals[r];
            for (int64_t i = 0; i < size; i++) out[i] = sums[r * wide_side + i] * share;
        }
    }
}

void attend_whole(const AttendWhole *call) {
    parallel(attend_head, call, call->sequences * call->heads);
}
