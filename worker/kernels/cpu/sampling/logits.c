// Sampling and log-softmax, a row of logits to a task. Nothing here sorts a row.
#include "logits.h"
#include "../common/pool.h"

// Sums run in float32 within a stretch, and in float64 across stretches.
#define STRETCH 256

float maximum(const float *logits, int64_t size) {
    vec best = splat(-INFINITY);
    ivec broken = {0};
    for (int64_t i = 0; i < size; i += LANES) {
        vec some = load_some(logits + i, size - i, -INFINITY);
        best = larger(some, best);
        broken |= some != some;
    }
    float largest = max_lanes(best);
    return any(broken) || !isfinite(largest) ? NAN : largest;
}

static int32_t first_equal(const float *logits, int64_t size, float value) {
    int64_t i = 0;
    while (!any(load_some(logits + i, size - i, -INFINITY) == value)) i += LANES;
    while (logits[i] != value) i++;
    return i;
}

// The support of a sample: the tokens that it can still give, in id order. The arrays end with a
// stretch of weightless filler.
typedef struct {
    float *logits, *weights;
    int32_t *ids;
    int64_t size;
} Support;

static void pad(Support *support) {
    for (int64_t i = support->size; i < support->size + STRETCH; i++)
        support->logits[i] = -INFINITY, support->weights[i] = 0;
}

// Of one stretch, the weight (or the number) of the tokens at or above `floor`.
INLINE float stretch_mass(const Support *support, int64_t start, float floor, int counting) {
    vec sums[4] = {0};
    UNROLLED for (int i = 0; i < STRETCH / LANES; i++) {
        vec weights = counting ? splat(1) : load(support->weights + start + i * LANES);
        vec logits = load(support->logits + start + i * LANES);
        sums[i % 4] += choose(logits >= floor, weights, splat(0));
    }
    return sum_lanes(sums[0] + sums[1] + (sums[2] + sums[3]));
}

INLINE double mass(const Support *support, float floor, int counting) {
    double total = 0;
    for (int64_t i = 0; i < support->size; i += STRETCH)
        total += stretch_mass(support, i, floor, counting);
    return total;
}

static void drop_below(Support *support, float floor) {
    int64_t kept = 0;
    for (int64_t start = 0; start < support->size; start += LANES) {
        if (!any(load(support->logits + start) >= floor)) continue;
#if AVX512
        vec logits = load(support->logits + start);
        __mmask16 keep = _mm512_cmp_ps_mask(logits, splat(floor), _CMP_GE_OQ);
        keep &= (1 << MIN(LANES, support->size - start)) - 1;
        float *columns[] = {support->logits, support->weights, (float *)support->ids};
        UNROLLED for (int i = 0; i < 3; i++)
            store(columns[i] + kept, _mm512_maskz_compress_ps(keep, load(columns[i] + start)));
        kept += __builtin_popcount(keep);
#else
        for (int64_t i = start; i < MIN(start + LANES, support->size); i++) {
            float logit = support->logits[i];
            support->logits[kept] = logit, support->weights[kept] = support->weights[i];
            support->ids[kept] = support->ids[i];
            kept += logit >= floor;
        }
#endif
    }
    support->size = kept;
    pad(support);
}

// Floats and integers in the same order; the map is its own inverse.
static int32_t flip(int32_t bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }
static int64_t rank_of(float x) { return flip((Word){.value = x}.bits); }
static float float_of(int64_t rank) { return (Word){.bits = flip(rank)}.value; }

// The lowest logit at or above `floor`, or else the highest below it.
INLINE float next_to(const Support *support, float floor, int above) {
    vec nearest = splat(-INFINITY);
    for (int64_t i = 0; i < support->size; i += LANES) {
        vec some = load(support->logits + i);
        ivec on_that_side = above ? some >= floor : some < floor;
        nearest = larger(nearest, choose(on_that_side, above ? -some : some, nearest));
    }
    return above ? -max_lanes(nearest) : max_lanes(nearest);
}

// Keep the fewest best tokens that reach `wanted`, and return the lowest logit among them.
INLINE float keep_best(Support *support, float best, float temperature, double wanted,
                       int counting) {
    // Most of a vocabulary is far below the top. Shed it first, and the bisection costs nothing.
    float low = -INFINITY;
    for (float depth = 3 * temperature; depth < 50 * temperature && low == -INFINITY; depth *= 2)
        if (mass(support, best - depth, counting) >= wanted)
            drop_below(support, low = best - depth);
    int64_t enough = rank_of(low), too_high = rank_of(best) + 1;
    while (too_high - enough > 1) {
        // Every floor between two logits keeps the same tokens, so each half shrinks to a logit.
        int64_t middle = rank_of(0.5f * float_of(enough) + 0.5f * float_of(too_high - 1));
        if (middle <= enough || middle >= too_high) middle = enough + (too_high - enough) / 2;
        float floor = float_of(middle);
        int reaches = mass(support, floor, counting) >= wanted;
        int64_t nearest =
            rank_of(reaches ? next_to(support, floor, 1) : next_to(support, floor, 0));
        if (reaches) enough = MAX(middle, nearest);
        else too_high = MIN(middle, nearest + 1);
    }
    drop_below(support, float_of(enough));
    return float_of(enough);
}

static int32_t pick_token(const Support *support, double uniform) {
    double left = uniform * mass(support, -INFINITY, 0);
    int64_t start = 0;
    for (float here; left >= (here = stretch_mass(support, start, -INFINITY, 0)); start += STRETCH)
        left -= here;
    // Rounding can carry the sum past the end: then it is the last possible token.
    int64_t chosen = start;
    for (int64_t i = start; i < start + STRETCH && left >= 0; i++)
        if (support->weights[i] > 0) left -= support->weights[chosen = i];
    return support->ids[chosen];
}

typedef struct {
    const float *logits;
    const Parameters *parameters;
    int32_t *tokens;
    float *floors;
    int64_t rows, size;
} Sample;

static void sample_row(const void *args, int64_t row) {
    const Sample *call = args;
    const Parameters parameters = call->parameters[row];
    if (parameters.temperature == SKIP) return;
    int64_t size = call->size, room = size + STRETCH;
    const float *logits = call->logits + row * size;
    float best = call->floors[row] = maximum(logits, size);
    if (isnan(best) || parameters.temperature == 0) {
        call->tokens[row] = isnan(best) ? -1 : first_equal(logits, size, best);
        return;
    }
    float *space = scratch(TASK_SCRATCH, 3 * 4 * room);
    float inverse_temperature = 1 / parameters.temperature;
    Support support = {space, space + room, (int32_t *)(space + 2 * room), size};
    for (int64_t i = 0; i < size; i += LANES) {
        vec some = load_some(logits + i, size - i, -INFINITY);
        store(support.logits + i, some);
        store(support.weights + i, exponential((some - best) * inverse_temperature));
    }
    for (int32_t i = 0; i < size; i++) support.ids[i] = i;
    pad(&support);

    float floor = -INFINITY;
    if (parameters.top_k)
        floor = keep_best(&support, best, parameters.temperature, parameters.top_k, 1);
    if (parameters.top_p < 1) {
        double wanted = parameters.top_p * mass(&support, -INFINITY, 0);
        floor = keep_best(&support, best, parameters.temperature, wanted, 0);
    }
    if (parameters.min_p) {
        floor = fmaxf(floor, best + parameters.temperature * logf(parameters.min_p));
        drop_below(&support, floor);
    }
    call->tokens[row] = pick_token(&support, parameters.uniform);
    call->floors[row] = floor;
}

void sample(const Sample *call) { parallel(sample_row, call, call->rows); }

typedef struct {
    const float *logits;
    const int32_t *rows, *targets, *tops;
    float *logprobs;
    int32_t *ranks, *top_ids;
    float *top_logprobs;
    int64_t count, size, top_columns;
} Score;

// An insertion sort, which few logits get as far as. On a tie the earlier id stays ahead.
static void find_top(const float *logits, int64_t size, int64_t top, int32_t *ids, float *values) {
    for (int64_t i = 0; i < top; i++) ids[i] = 0, values[i] = -INFINITY;
    for (int64_t start = 0; start < size; start += LANES) {
        if (!any(load_some(logits + start, size - start, -INFINITY) > values[top - 1])) continue;
        for (int64_t id = start; id < MIN(start + LANES, size); id++) {
            if (!(logits[id] > values[top - 1])) continue;
            int64_t at = top - 1;
            for (; at > 0 && values[at - 1] < logits[id]; at--)
                values[at] = values[at - 1], ids[at] = ids[at - 1];
            values[at] = logits[id], ids[at] = id;
        }
    }
}

static void score_row(const void *args, int64_t index) {
    const Score *call = args;
    int64_t size = call->size, top = call->tops[index];
    if (top == SKIP) return;
    const float *logits = call->logits + call->rows[index] * size;
    float best = maximum(logits, size), target = logits[MAX(call->targets[index], 0)];
    double total = 0;
    ivec likelier = {0};
    for (int64_t start = 0; start < size; start += STRETCH) {
        vec sum = splat(0);
        for (int64_t i = start; i < MIN(start + STRETCH, size); i += LANES) {
            vec some = load_some(logits + i, size - i, -INFINITY);
            sum += exponential(some - best);
            likelier -= some > target;
        }
        total += sum_lanes(sum);
    }
    double normaliser = best + log(total);
    call->logprobs[index] = target - normaliser;
    call->ranks[index] = 1;
    for (int i = 0; i < LANES; i++) call->ranks[index] += likelier[i];
    if (!top) return;
    float *values = call->top_logprobs + index * call->top_columns;
    find_top(logits, size, top, call->top_ids + index * call->top_columns, values);
    for (int64_t i = 0; i < top; i++) values[i] = values[i] - normaliser;
}

void score(const Score *call) { parallel(score_row, call, call->count); }
