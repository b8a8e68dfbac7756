#pragma once
#include "../common/vector.h"

// Turn scores [from, to) into weights, and return their sum. A position's lane never changes.
static float softmax(float *scores, int64_t from, int64_t to, float soft_cap, const float *sink) {
    int64_t start = from / LANES * LANES, end = CEIL_DIV(to, LANES) * LANES;
    if (soft_cap)
        for (int64_t i = from; i < to; i++) scores[i] = soft_cap * tanhf(scores[i] / soft_cap);
    for (int64_t i = start; i < from; i++) scores[i] = -INFINITY;
    for (int64_t i = to; i < end; i++) scores[i] = -INFINITY;
    vec best = splat(sink ? *sink : -INFINITY), total = splat(0);
    for (int64_t i = start; i < end; i += LANES) best = larger(load(scores + i), best);
    best = splat(max_lanes(best));
    for (int64_t i = start; i < end; i += LANES) {
        // Weights this small change no sum, but their products would be slow subnormal numbers.
        vec score = load(scores + i) - best, weight = exponential(score);
        weight = choose(score < -60, splat(0), weight);
        store(scores + i, weight);
        total += weight;
    }
    return sum_lanes(total) + (sink ? exponential(*sink - best)[0] : 0);
}
