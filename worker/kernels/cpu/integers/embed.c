// A token's embedding out of a matrix of bytes, so that a tied model keeps one copy of it.
#include "../common/pool.h"
#include "../linear/quantised.h"
#include "blocks.h"

typedef struct {
    const int32_t *tokens;
    const uint8_t *weight;
    Quantisation quantisation;
    float *out;
    int64_t rows, inputs;
    double scale;
} Embed;

static void embed_row(const void *args, int64_t row) {
    const Embed *call = args;
    const int64_t token = call->tokens[row], blocks = CEIL_DIV(call->inputs, BLOCK);
    for (int64_t nth = 0, at = token / PANEL * blocks; nth < blocks; nth++, at++) {
        const uint8_t *from = call->weight + (at * BLOCK / 4 * PANEL + token % PANEL) * 4;
        const float *balance = call->quantisation.balance + nth * BLOCK;
        float scale = call->quantisation.scales[at * PANEL + token % PANEL] * (float)call->scale;
        Block block;
        float *x = (float *)&block, *to = call->out + row * call->inputs + nth * BLOCK;
        for (int i = 0; i < BLOCK; i++) x[i] = from[i / 4 * PANEL * 4 + i % 4] - 128;
        hadamard(&block);
        for (int i = 0; i < MIN(BLOCK, call->inputs - nth * BLOCK); i++)
            to[i] = x[i] * scale * balance[i];
    }
}

void embed_bytes(const Embed *call) { parallel(embed_row, call, call->rows); }
