// What an encoder needs besides matmuls and attention: LayerNorm, activations and pooling.
#include "common/norm.h"
#include "common/pool.h"

#define TASK_ROWS 8

// As in layers.py.
enum Activation { GELU, TANH, RELU, GELU_TANH };
enum Reduction { MEAN, MAXIMUM, SUM_OVER_ROOT, MEAN_BY_POSITION };

typedef struct {
    float *x;
    const float *delta, *weight, *bias;
    int64_t rows, size;
    double eps;
} LayerNorm;

static void layer_norm_rows(const void *args, int64_t task) {
    const LayerNorm call = *(const LayerNorm *)args;
    for (int64_t row = task * TASK_ROWS; row < MIN((task + 1) * TASK_ROWS, call.rows); row++) {
        float *x = call.x + row * call.size;
        for (int64_t i = 0; i < call.size; i++) x[i] += call.delta[row * call.size + i];
        vec sums = splat(0);
        for (int64_t i = 0; i < call.size; i += LANES) sums += load_some(x + i, call.size - i, 0);
        float mean = sum_lanes(sums) / call.size;
        for (int64_t i = 0; i < call.size; i++) x[i] -= mean;
        rms_norm(x, call.weight, call.eps, call.size, x);
        for (int64_t i = 0; i < call.size; i++) x[i] += call.bias[i];
    }
}

void add_layer_norm(const LayerNorm *call) {
    parallel(layer_norm_rows, call, CEIL_DIV(call->rows, TASK_ROWS));
}

// x times the normal distribution's share below x. The tail's share is by formula 7.1.26 of
// Abramowitz and Stegun, which is within 1e-7.
INLINE vec gelu(vec x) {
    vec distance = (vec)((uvec)x & 0x7fffffff);
    vec t = 1 / multiply_add(distance, splat(0.3275911f * (float)M_SQRT1_2), splat(1));
    const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    vec series = splat(1.061405429f / 2);
    UNROLLED for (int i = 0; i < 4; i++) series = multiply_add(series, t, splat(terms[i] / 2));
    // Further out, the tail would be a slow subnormal number.
    vec tail = series * t * exponential(larger(splat(-60), x * x * -0.5f));
    return x * choose(x > 0, 1 - tail, tail);
}

INLINE vec activated(vec x, int64_t activation) {
    const float slope = 2 * M_2_SQRTPI * M_SQRT1_2;  // As in `GELU` of layers.py.
    switch (activation) {
        case GELU: return gelu(x);
        case TANH: return 2 / over_sigmoid(2 * x) - 1;
        case RELU: return choose(x < 0, splat(0), x);
        default: return x / over_sigmoid(x * (slope + 0.044715f * slope * x * x));
    }
}

typedef struct {
    float *x;
    int64_t rows, size, activation;
} Activate;

static void activate_rows(const void *args, int64_t task) {
    const Activate call = *(const Activate *)args;
    float *x = call.x + task * TASK_ROWS * call.size;
    int64_t count = MIN(TASK_ROWS, call.rows - task * TASK_ROWS) * call.size;
    for (int64_t i = 0; i < count; i += LANES)
        store_some(x + i, count - i, activated(load_some(x + i, count - i, 0), call.activation));
}

void activate(const Activate *call) {
    parallel(activate_rows, call, CEIL_DIV(call->rows, TASK_ROWS));
}

typedef struct {
    const float *x;
    const int32_t *spans;
    float *out;
    int64_t sequences, size, reduction;
} Pool;

static void pool_sequence(const void *args, int64_t sequence) {
    const Pool call = *(const Pool *)args;
    const int32_t *span = call.spans + 3 * sequence, count = span[1];
    const float *x = call.x + span[0] * call.size;
    float *out = call.out + sequence * call.size, total = 0;
    for (int64_t i = 0; i < call.size; i++) out[i] = call.reduction == MAXIMUM ? -INFINITY : 0;
    for (int64_t row = 0; row < count; row++, x += call.size) {
        float weight = call.reduction == MEAN_BY_POSITION ? span[2] + row + 1 : 1;
        total += weight;
        if (call.reduction == MAXIMUM)  // This keeps a NaN.
            for (int64_t i = 0; i < call.size; i++) out[i] = x[i] > out[i] || x[i] != x[i] ? x[i] : out[i];
        else
            for (int64_t i = 0; i < call.size; i++) out[i] += weight * x[i];
    }
    float divisor = call.reduction == MAXIMUM ? 1 : call.reduction == SUM_OVER_ROOT ? sqrtf(total) : total;
    for (int64_t i = 0; i < call.size; i++) out[i] /= divisor;
}

void pool(const Pool *call) { parallel(pool_sequence, call, call->sequences); }
