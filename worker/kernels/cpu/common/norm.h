// Sums along one row, each in an order that its length alone decides.
#pragma once
#include "vector.h"

INLINE float dot(const float *x, const float *y, int64_t size) {
    vec sums = splat(0);
    for (int64_t i = 0; i < size; i += LANES)
        sums = multiply_add(load_some(x + i, size - i, 0), load_some(y + i, size - i, 0), sums);
    return sum_lanes(sums);
}

// `out` may be `x`, and `weight` may be NULL.
INLINE void rms_norm(const float *x, const float *weight, float eps, int64_t size, float *out) {
    float scale = 1 / sqrtf(dot(x, x, size) / size + eps);
    for (int64_t i = 0; i < size; i++) out[i] = weight ? x[i] * scale * weight[i] : x[i] * scale;
}
