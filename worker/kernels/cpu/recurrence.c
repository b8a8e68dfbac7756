// The gated delta rule, which `Recurrence` in layers.py describes.
//
// A task goes through one sequence's rows in order, and each row takes the same steps whether its
// state came from the row before or from memory. So it does not matter where a step ends.
#include "common/norm.h"
#include "common/pool.h"

#define TAPS 4
#define TASK_COLUMNS 512  // Of the convolution.

typedef struct {
    float *x, *out, *tails, *matrices;
    const int32_t *starts, *sources, *targets;
    const float *taps, *rates, *offsets, *norm_weight;
    int64_t sequences, key_heads, heads, key_size, value_size, convolved, inputs;
    double eps;
} Recur;

// Replace some columns of one sequence's rows by the SiLU of their convolution.
static void convolve(const void *args, int64_t task) {
    const Recur *call = args;
    int64_t width = call->convolved, parts = CEIL_DIV(width, TASK_COLUMNS), sequence = task / parts;
    int64_t first = task % parts * TASK_COLUMNS, columns = MIN(TASK_COLUMNS, width - first);
    float window[TAPS][TASK_COLUMNS];  // The inputs at the last positions, the oldest first.
    const float *tail = call->tails + call->sources[sequence] * (TAPS - 1) * width + first;
    for (int i = 1; i < TAPS; i++) memcpy(window[i], tail + (i - 1) * width, 4 * columns);

    for (int64_t row = call->starts[sequence]; row < call->starts[sequence + 1]; row++) {
        float *x = call->x + row * call->inputs + first;
        for (int64_t at = 0; at < columns; at += LANES) {
            int64_t left = columns - at;
            vec sum = splat(0);
            UNROLLED for (int i = 0; i < TAPS; i++) {
                vec input = load_some(i + 1 < TAPS ? window[i + 1] + at : x + at, left, 0);
                store(window[i] + at, input);
                vec tap = load_some(call->taps + i * width + first + at, left, 0);
                sum = multiply_add(input, tap, sum);
            }
            store_some(x + at, left, sum / over_sigmoid(sum));
        }
        float *saved = call->tails + call->targets[row] * (TAPS - 1) * width + first;
        if (call->targets[row])
            for (int i = 1; i < TAPS; i++) memcpy(saved + (i - 1) * width, window[i], 4 * columns);
    }
}

// One token, as one head takes it.
typedef struct {
    const float *q, *k;
    float kept, strength, overlap;  // The last is q . k.
    int64_t key_size, value_size;
} Token;

// Advance two vectors of a matrix's columns, or the `left` that remain, and read them into `out`.
// The new matrix gives q what the faded one does, plus the correction times the overlap. So one
// pass over the old matrix reads it for both k and q.
INLINE void advance_columns(const Token *token, int64_t left, const float *v, const float *from,
                            float *to, float *out) {
    int64_t stride = token->value_size;
    vec for_k[2] = {0}, for_q[2] = {0}, corrections[2];
    for (int64_t i = 0; i < token->key_size; i++)
        UNROLLED for (int j = 0; j < 2; j++) {
            vec old = load_some(from + i * stride + j * LANES, left - j * LANES, 0);
            for_k[j] = multiply_add(old, splat(token->k[i]), for_k[j]);
            for_q[j] = multiply_add(old, splat(token->q[i]), for_q[j]);
        }
    const float kept = token->kept;
    UNROLLED for (int j = 0; j < 2; j++) {
        int64_t at = j * LANES;
        corrections[j] = (load_some(v + at, left - at, 0) - for_k[j] * kept) * token->strength;
        store_some(out + at, left - at, for_q[j] * kept + corrections[j] * token->overlap);
    }
    for (int64_t i = 0; i < token->key_size; i++)
        UNROLLED for (int j = 0; j < 2; j++) {
            int64_t at = i * stride + j * LANES, count = left - j * LANES;
            vec faded = load_some(from + at, count, 0) * kept;
            store_some(to + at, count, multiply_add(corrections[j], splat(token->k[i]), faded));
        }
}

static void scale_to_length(const float *x, int64_t size, float length, float *out) {
    float scale = length / sqrtf(dot(x, x, size) + 1e-6f);
    for (int64_t i = 0; i < size; i++) out[i] = x[i] * scale;
}

static float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// One head of one sequence.
static void run_head(const void *args, int64_t task) {
    const Recur *call = args;
    int64_t sequence = task / call->heads, head = task % call->heads;
    int64_t keys = call->key_size, values = call->value_size, size = keys * values;
    int64_t key_head = head / (call->heads / call->key_heads), outputs = call->heads * values;
    float *unsaved = scratch(TASK_SCRATCH, 4 * (size + 2 * keys));
    float *q = unsaved + size, *k = q + keys;
    const float *from = call->matrices + (call->sources[sequence] * call->heads + head) * size;

    for (int64_t row = call->starts[sequence]; row < call->starts[sequence + 1]; row++) {
        const float *x = call->x + row * call->inputs;
        const float *v = x + call->convolved - outputs + head * values, *gates = v + outputs;
        const float *strength = x + call->convolved + outputs + head;
        const float *fading = strength + call->heads;
        scale_to_length(x + key_head * keys, keys, 1 / sqrtf(keys), q);
        scale_to_length(x + (call->key_heads + key_head) * keys, keys, 1, k);
        float kept = expf(-call->rates[head] * softplus(*fading + call->offsets[head]));
        const Token token = {q, k, kept, 1 / (1 + expf(-*strength)), dot(q, k, keys), keys, values};

        int64_t target = call->targets[row], at = 0;
        float *to = target ? call->matrices + (target * call->heads + head) * size : unsaved;
        float *out = call->out + row * outputs + head * values;
        for (; at + 2 * LANES <= values; at += 2 * LANES)
            advance_columns(&token, 2 * LANES, v + at, from + at, to + at, out + at);
        if (at < values) advance_columns(&token, values - at, v + at, from + at, to + at, out + at);
        from = to;

        rms_norm(out, call->norm_weight, call->eps, values, out);
        for (at = 0; at < values; at += LANES) {
            int64_t left = values - at;
            vec gate = load_some(gates + at, left, 0);
            store_some(out + at, left, load_some(out + at, left, 0) * gate / over_sigmoid(gate));
        }
    }
}

void recur(const Recur *call) {
    // Sequences of no rows, which pad a step, come last.
    int64_t sequences = call->sequences;
    while (sequences && call->starts[sequences - 1] == call->starts[sequences]) sequences--;
    parallel(convolve, call, sequences * CEIL_DIV(call->convolved, TASK_COLUMNS));
    parallel(run_head, call, sequences * call->heads);
}
