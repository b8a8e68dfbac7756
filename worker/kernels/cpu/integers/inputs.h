// A tile of a matmul's rows as bytes. Each row is quantised by itself, so its batch cannot matter.
//
//     [block][row][BLOCK] bytes,  then  [block][row] headers
#pragma once
#include "../linear/linear.h"
#include "dot.h"

// AVX2 adds up four products in 16 bits, and a stored weight can be 255. So among any such four
// inputs, neither the positive nor the negative ones may add up to more than 128. Rounding can
// add 2 to this. Other processors keep to it too, and so have the same bits.
#define MOST_OF_FOUR 126

typedef struct {
    int32_t start;  // The block's sums start here, which makes up for the weights' EXCESS.
    float scale;
} Header;

INLINE int64_t integer_row_bytes(int64_t blocks) {
    return CEIL_DIV(blocks * (BLOCK + sizeof(Header)), 64) * 64;
}

INLINE Header *headers_of(const Plan *plan, int64_t row, int64_t rows) {
    return (Header *)((int8_t *)tile_at(plan, row) + rows * plan->inputs);
}

// An input that is not finite makes the scale so, and with it all of the row's outputs.
INLINE Header quantise_block(const Block *block, int8_t *to) {
    Strip most = {0};
    UNROLLED for (int i = 0; i < STRIPS; i++) {
        // The four are lanes 0, 1, 4 and 5, or the other four.
        Strip sum = block->strips[i], size = MAGNITUDE(sum);
        sum += SWAPPED(sum, 1), size += SWAPPED(size, 1);
        sum += SWAPPED(sum, 4), size += SWAPPED(size, 4);
        KEEP_LARGER(most, MAGNITUDE(size + MAGNITUDE(sum)));  // Twice the larger side.
    }
    float scale = largest_lane(&most) * (0.5f / MOST_OF_FOUR) + 1e-30f, inverse = 1 / scale;
    IntegerStrip integers[STRIPS], total = {0};
    UNROLLED for (int i = 0; i < STRIPS; i++) {
        integers[i] = ROUNDED(block->strips[i] * inverse) << 24 >> 24;
        total += integers[i];
    }
    store_bytes(to, integers);
    return (Header){-EXCESS * LANE_SUM(total), scale};
}

static void quantise_tile(const Plan *plan, int64_t first, int64_t rows) {
    const Linear *call = &plan->call;
    const Quantisation *how = &call->quantisation;
    int8_t *bytes = (int8_t *)tile_at(plan, first);
    Header *headers = headers_of(plan, first, rows);
    for (int64_t row = 0; row < rows; row++) {
        const float *from = source_of(call, first + row);
        for (int64_t input = 0, at = row; input < call->inputs; input += BLOCK, at += rows) {
            Block block = load_block(from, input, call->inputs);
            Strip *x = block.strips;
            if (how->balance) {
                UNROLLED for (int i = 0; i < STRIPS; i++)
                    x[i] *= ((const Strip *)(how->balance + input))[i];
                hadamard(&block);
            }
            if (how->format == LEVELS4)  // In the order of `load_weights`.
                UNROLLED for (int i = 0; i < STRIPS; i++) {
                    Strip s = x[i];
                    x[i] = (Strip){s[0], s[2], s[4], s[6], s[1], s[3], s[5], s[7]};
                }
            headers[at] = quantise_block(&block, bytes + at * BLOCK);
        }
    }
}
