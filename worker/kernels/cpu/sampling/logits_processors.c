// What happens around sampling: a slot's bias, penalties and mask before, its records after.
#include "logits.h"
#include "../common/pool.h"

#define NO_DRAFT -2

enum Scoring { UNSCORED, SCORED_RAW, SCORED_AS_SAMPLED };

// `SETTINGS` in slots.py.
typedef struct {
    float temperature, top_k, top_p, min_p;
    uint32_t seed_low, seed_high;
    float repetition_penalty, presence_penalty, frequency_penalty;
    int32_t penalised, biased, masked_until, scoring;
} Settings;

typedef struct {
    float *logits;
    int64_t rows, size;
    const int32_t *slots, *positions, *draft_tokens, *mask_rows;
    int32_t *last_sampled;
    const Settings *settings;
    const uint32_t *masks;
    const float *biases;
    float *counts, *raw_logits;
} SlotRows;

INLINE uint64_t rotate_right(uint64_t x, int bits) { return x >> bits | x << (64 - bits); }

// BLAKE2b (RFC 7693) of the 16 bytes of seed and position, with a digest of three bytes.
static float uniform(uint64_t seed, uint64_t position) {
    static const uint64_t initial[8] = {
        0x6a09e667f3bcc908, 0xbb67ae8584caa73b, 0x3c6ef372fe94f82b, 0xa54ff53a5f1d36f1,
        0x510e527fade682d1, 0x9b05688c2b3e6c1f, 0x1f83d9abfb41bd6b, 0x5be0cd19137e2179,
    };
    // A round adds the block's 16 words in an order of its own. All but these two are zero.
    static const int seed_at[12] = {0, 10, 3, 13, 1, 4, 8, 9, 6, 15, 0, 10};
    static const int position_at[12] = {1, 8, 13, 3, 9, 14, 2, 5, 12, 6, 1, 8};
    uint64_t v[16];
    UNROLLED for (int i = 0; i < 16; i++) v[i] = initial[i % 8];
    uint64_t first = v[0] ^= 0x01010003;  // Depth 1, fan-out 1, no key, and the digest's size.
    v[12] ^= 16, v[14] = ~v[14];          // The bytes so far, and "this is the last block".

    UNROLLED for (int round = 0; round < 12; round++)
        UNROLLED for (int word = 0; word < 16; word++) {
            // As a 4 by 4 matrix: two words go into each column, then two into each diagonal.
            int column = word / 2 % 4, slant = word / 8, second = word % 2;
            uint64_t *a = v + column, *b = v + 4 + (column + slant) % 4;
            uint64_t *c = v + 8 + (column + 2 * slant) % 4, *d = v + 12 + (column + 3 * slant) % 4;
            *a += *b + (word == seed_at[round] ? seed : word == position_at[round] ? position : 0);
            *d = rotate_right(*d ^ *a, second ? 16 : 32);
            *c += *d;
            *b = rotate_right(*b ^ *c, second ? 63 : 24);
        }
    return (__builtin_bswap32(first ^ v[0] ^ v[8]) >> 8) * 0x1p-24f;
}

static int keeps_raw_logits(const Settings *own, int64_t position) {
    int changes = own->biased || own->penalised || position < own->masked_until;
    return changes && own->scoring == SCORED_RAW;
}

// Whether the row's input is a draft token, which the row before it has yet to confirm.
static int is_drafted(const SlotRows *call, int64_t row) {
    return row && call->draft_tokens[row - 1] != NO_DRAFT;
}

// The slot's counts, as they will be if the draft tokens before this row are right.
static const float *counts_at(const SlotRows *call, int64_t row) {
    const float *counts = call->counts + call->slots[row] * call->size;
    if (!is_drafted(call, row)) return counts;
    float *more = memcpy(scratch(TASK_SCRATCH, 4 * call->size), counts, 4 * call->size);
    for (; is_drafted(call, row); row--) more[call->draft_tokens[row - 1]] += 1;
    return more;
}

static void penalise(float *logits, const float *counts, const Settings *own, int64_t size) {
    float repetition = own->repetition_penalty;
    for (int64_t start = 0; start < size; start += LANES) {
        if (!any(load_some(counts + start, size - start, 0) > 0)) continue;
        for (int64_t id = start; id < MIN(start + LANES, size); id++) {
            float logit = logits[id], count = counts[id];
            if (count > 0) logit = logit < 0 ? logit * repetition : logit / repetition;
            float presence = own->presence_penalty * (count >= 1);
            logits[id] = logit - (own->frequency_penalty * floorf(count) + presence);
        }
    }
}

static void apply_mask(float *logits, const uint32_t *mask, int64_t size) {
    uvec bits;
    for (int lane = 0; lane < LANES; lane++) bits[lane] = 1u << lane;
    for (int64_t id = 0; id < size; id += LANES) {
        ivec allowed = (mask[id / 32] >> id % 32 & bits) != 0;
        vec some = load_some(logits + id, size - id, 0);
        store_some(logits + id, size - id, choose(allowed, some, splat(-INFINITY)));
    }
}

typedef struct {
    SlotRows sampling;
    Parameters *parameters;
} Process;

static void process_row(const void *args, int64_t row) {
    const SlotRows *call = args;
    int64_t size = call->size, slot = call->slots[row], position = call->positions[row];
    const Settings *own = call->settings + slot;
    uint64_t seed = (uint64_t)own->seed_high << 32 | own->seed_low;
    ((const Process *)args)->parameters[row] = (Parameters){
        own->temperature, own->top_k, own->top_p, own->min_p,
        own->temperature > 0 ? uniform(seed, position) : 0,
    };

    float *logits = call->logits + row * size;
    if (keeps_raw_logits(own, position)) memcpy(call->raw_logits + row * size, logits, 4 * size);
    if (own->biased)
        for (int64_t id = 0; id < size; id++) logits[id] += call->biases[slot * size + id];
    if (own->penalised) penalise(logits, counts_at(call, row), own, size);
    if (position < own->masked_until)
        apply_mask(logits, call->masks + call->mask_rows[row] * CEIL_DIV(size, 32), size);
}

void process_logits(const Process *call) { parallel(process_row, call, call->sampling.rows); }

// Turn a row into the logits of the distribution that `token` was sampled from.
static void temper(float *logits, int64_t size, float temperature, float floor, int64_t token) {
    if (temperature == 0) {
        for (int64_t id = 0; id < size; id++) logits[id] = id == token ? 0 : -INFINITY;
        return;
    }
    float best = maximum(logits, size);
    for (int64_t id = 0; id < size; id += LANES) {
        vec some = load_some(logits + id, size - id, 0), tempered = (some - best) / temperature;
        ivec possible = (some >= floor) & (tempered > -87);  // Below, float32 weighs a token as 0.
        store_some(logits + id, size - id, choose(possible, tempered, splat(-INFINITY)));
    }
}

typedef struct {
    SlotRows sampling;
    const int32_t *tokens;
    const float *floors;
} Record;

// Note the samples of one sequence, from its first row up to the first that differs from the draft.
static void note_samples(const Record *samples, int64_t row) {
    const SlotRows *call = &samples->sampling;
    int64_t slot = call->slots[row];
    for (;; row++) {
        // The next step may be under way before the host learns that a sample failed, so the token
        // that it finds here must be valid.
        int64_t token = call->last_sampled[slot] = MAX(samples->tokens[row], 0);
        if (call->settings[slot].penalised) call->counts[slot * call->size + token] += 1;
        if (samples->tokens[row] != call->draft_tokens[row]) return;
    }
}

static void record_row(const void *args, int64_t row) {
    const SlotRows *call = args;
    const Record *samples = args;
    int64_t size = call->size, token = MAX(samples->tokens[row], 0);
    const Settings *own = call->settings + call->slots[row];
    if (own->temperature == SKIP) return;
    if (!is_drafted(call, row)) note_samples(samples, row);

    float *logits = call->logits + row * size;
    if (keeps_raw_logits(own, call->positions[row]))
        memcpy(logits, call->raw_logits + row * size, 4 * size);
    else if (own->scoring == SCORED_AS_SAMPLED)
        temper(logits, size, own->temperature, samples->floors[row], token);
}

void record_samples(const Record *call) { parallel(record_row, call, call->sampling.rows); }
