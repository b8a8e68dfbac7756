// Choosing each token's experts, and adding up what they give. Their matmuls are in linear.c.
#include "common/pool.h"
#include "common/vector.h"

#define TASK_ROWS 8

typedef struct {
    int32_t *experts;
    float *shares;
    int32_t *places, *rows, *starts;
} Routes;

typedef struct {
    Routes routes;
    const float *scores;
    int64_t rows, experts, chosen, normalised;
} Route;

// The sum of e^(x - best).
static float total_weight(const float *x, int64_t size, float best) {
    vec total = splat(0);
    for (int64_t i = 0; i < size; i += LANES)
        total += exponential(load_some(x + i, size - i, -INFINITY) - best);
    return sum_lanes(total);
}

static void choose_experts(const Route *call, int64_t row) {
    const float *scores = call->scores + row * call->experts;
    int32_t *experts = call->routes.experts + row * call->chosen;
    float *best = call->routes.shares + row * call->chosen;  // Scores at first, highest first.
    for (int64_t expert = 0; expert < call->experts; expert++) {
        // NaN is taken first, so that it reaches the row's output.
        float score = scores[expert] == scores[expert] ? scores[expert] : INFINITY;
        int64_t rank = MIN(expert, call->chosen);
        for (; rank > 0 && score > best[rank - 1]; rank--)
            if (rank < call->chosen) best[rank] = best[rank - 1], experts[rank] = experts[rank - 1];
        if (rank < call->chosen) best[rank] = score, experts[rank] = expert;
    }
    float top = best[0], total = call->normalised ? total_weight(best, call->chosen, top)
                                                  : total_weight(scores, call->experts, top);
    for (int64_t rank = 0; rank < call->chosen; rank++)
        best[rank] = exponential(splat(best[rank] - top))[0] / total;
}

static void route_rows(const void *args, int64_t task) {
    const Route *call = args;
    for (int64_t row = task * TASK_ROWS; row < MIN((task + 1) * TASK_ROWS, call->rows); row++)
        choose_experts(call, row);
}

void route(const Route *call) {
    parallel(route_rows, call, CEIL_DIV(call->rows, TASK_ROWS));
    // A counting sort. Each entry of `starts` is first its expert's end, and is counted back.
    const Routes routes = call->routes;
    int64_t choices = call->rows * call->chosen;
    memset(routes.starts, 0, 4 * (call->experts + 1));
    for (int64_t i = 0; i < choices; i++) routes.starts[routes.experts[i]]++;
    for (int64_t i = 0; i < call->experts; i++) routes.starts[i + 1] += routes.starts[i];
    for (int64_t i = choices - 1; i >= 0; i--) {
        routes.places[i] = --routes.starts[routes.experts[i]];
        routes.rows[routes.places[i]] = i / call->chosen;
    }
}

typedef struct {
    Routes routes;
    const float *x, *shared;
    float *out;
    int64_t rows, size, chosen;
} Mix;

static void mix_rows(const void *args, int64_t task) {
    const Mix call = *(const Mix *)args;
    for (int64_t row = task * TASK_ROWS; row < MIN((task + 1) * TASK_ROWS, call.rows); row++) {
        float *restrict out = call.out + row * call.size;
        memset(out, 0, 4 * call.size);
        for (int64_t choice = row * call.chosen; choice < (row + 1) * call.chosen; choice++) {
            const float *restrict x = call.x + call.routes.places[choice] * call.size;
            float share = call.routes.shares[choice];
            for (int64_t i = 0; i < call.size; i++) out[i] += share * x[i];
        }
        if (call.shared)
            for (int64_t i = 0; i < call.size; i++) out[i] += call.shared[row * call.size + i];
    }
}

void mix_experts(const Mix *call) { parallel(mix_rows, call, CEIL_DIV(call->rows, TASK_ROWS)); }
