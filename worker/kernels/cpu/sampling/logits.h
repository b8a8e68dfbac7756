// What logits.c and logits_processors.c share.
#pragma once
#include "../common/vector.h"

#define SKIP -1

typedef struct { float temperature, top_k, top_p, min_p, uniform; } Parameters;

// The largest logit, or NaN if the row holds NaN or has no finite maximum.
float maximum(const float *logits, int64_t size);
