// Kernels that work on one token's row at a time: look-ups, norms, gates, RoPE and the KV write.
#include "attention/cache.h"
#include "common/norm.h"
#include "common/pool.h"

#define TASK_ROWS 8
#define LAST_SAMPLED -1

typedef struct {
    const int32_t *slots, *positions;
    int32_t *tokens, *locations;
    int64_t rows;
    const int32_t *last_sampled, *pages;
    int64_t pages_per_slot;
} LookUp;

void look_up(const LookUp *call) {
    for (int64_t row = 0; row < call->rows; row++) {
        int64_t slot = call->slots[row], position = call->positions[row];
        int32_t page = call->pages[slot * call->pages_per_slot + position / PAGE];
        call->locations[row] = page * PAGE + position % PAGE;
        if (call->tokens[row] == LAST_SAMPLED) call->tokens[row] = call->last_sampled[slot];
    }
}

typedef struct {
    const float *x;
    const int32_t *rows;
    float *out;
    int64_t count, size;
} Gather;

void gather(const Gather *call) {
    for (int64_t i = 0; i < call->count; i++)
        memcpy(call->out + i * call->size, call->x + call->rows[i] * call->size, 4 * call->size);
}

typedef struct {
    float *residual;
    const float *delta, *norm_weight;
    float *out;
    int64_t rows, size;
    double eps;
} Norm;

static void norm_rows(const void *args, int64_t task) {
    const Norm call = *(const Norm *)args;
    for (int64_t row = task * TASK_ROWS; row < MIN((task + 1) * TASK_ROWS, call.rows); row++) {
        float *x = call.residual + row * call.size;
        if (call.delta)
            for (int64_t i = 0; i < call.size; i++) x[i] += call.delta[row * call.size + i];
        rms_norm(x, call.norm_weight, call.eps, call.size, call.out + row * call.size);
    }
}

void add_rms_norm(const Norm *call) { parallel(norm_rows, call, CEIL_DIV(call->rows, TASK_ROWS)); }

typedef struct {
    float *x;
    const float *gates;
    int64_t rows, size, gates_per_row;
} SigmoidGate;

static void gate_rows(const void *args, int64_t task) {
    const SigmoidGate call = *(const SigmoidGate *)args;
    for (int64_t row = task * TASK_ROWS; row < MIN((task + 1) * TASK_ROWS, call.rows); row++)
        for (int64_t i = 0; i < call.size; i += LANES) {
            float *x = call.x + row * call.size + i;
            const float *gates = call.gates + row * call.gates_per_row;
            int64_t left = call.size - i;
            vec gate = call.gates_per_row > 1 ? load_some(gates + i, left, 0) : splat(*gates);
            store_some(x, left, load_some(x, left, 0) / over_sigmoid(gate));
        }
}

void sigmoid_gate(const SigmoidGate *call) {
    parallel(gate_rows, call, CEIL_DIV(call->rows, TASK_ROWS));
}

typedef struct {
    Cache cache;
    float *qkv;
    const int32_t *positions, *locations;
    int64_t rows, heads, stores;
    const float *table, *q_norm, *k_norm, *q_scales;
    int64_t turned;  // The width of the table.
    double eps;
    int64_t v_normed;
} Store;

static void rotate(float *restrict head, const float *restrict angles, int64_t half) {
    for (int64_t i = 0; i < half; i++) {
        float low = head[i], high = head[half + i], cosine = angles[i], sine = angles[half + i];
        head[i] = low * cosine - high * sine;
        head[half + i] = high * cosine + low * sine;
    }
}

static void store_row(const Store *call, int64_t row) {
    const Cache cache = call->cache;
    int64_t size = cache.head_size, position = call->positions[row];
    int64_t kv_heads = call->stores ? cache.kv_heads : 0;
    float *q = call->qkv + row * (call->heads + 2 * kv_heads) * size;
    float *k = q + call->heads * size, *v = k + kv_heads * size;

    for (int64_t head = 0; call->table && head < call->heads + kv_heads; head++) {
        const float *norm_weight = head < call->heads ? call->q_norm : call->k_norm;
        if (norm_weight) rms_norm(q + head * size, norm_weight, call->eps, size, q + head * size);
        rotate(q + head * size, call->table + position * call->turned, call->turned / 2);
    }
    if (call->q_scales)
        for (int64_t i = 0; i < call->heads * size; i++) q[i] *= call->q_scales[position];
    for (int64_t head = 0; head < kv_heads; head++) {
        if (call->v_normed) rms_norm(v + head * size, NULL, call->eps, size, v + head * size);
        stored key[cache.padded_size], value[cache.padded_size];
        for (int64_t i = 0; i < size; i++) key[i] = narrow(k[head * size + i]);
        for (int64_t i = 0; i < size; i++) value[i] = narrow(v[head * size + i]);
        for (int64_t i = size; i < cache.padded_size; i++) key[i] = value[i] = 0;
        store_token(&cache, head, call->locations[row], key, value);
    }
}

static void store_rows(const void *args, int64_t task) {
    const Store *call = args;
    for (int64_t row = task * TASK_ROWS; row < MIN((task + 1) * TASK_ROWS, call->rows); row++)
        store_row(call, row);
}

void rotate_and_store(const Store *call) {
    parallel(store_rows, call, CEIL_DIV(call->rows, TASK_ROWS));
}
