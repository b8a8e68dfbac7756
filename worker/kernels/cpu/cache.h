// One layer's KV cache. A vector of keys runs across tokens and a vector of values across a head,
// so both of attention's products are plain chains of multiply-adds, with no sum across lanes.
#pragma once
#include "vector.h"

#define PAGE 16

// With bf16, a word holds two consecutive elements of a key, or two of a value a vector apart.
typedef struct {
    stored *keys;    // [page][kv head][padded size / PER_WORD][PAGE][PER_WORD]
    stored *values;  // [page][kv head][PAGE][padded size]
    int64_t kv_heads, head_size, padded_size;
} Cache;

// From an even vector of a value to the next.
#define NEXT_VALUES (PER_WORD == 2 ? 1 : LANES)

INLINE stored *key_at(const Cache *cache, int64_t head, int64_t page, int64_t offset) {
    int64_t first = (page * cache->kv_heads + head) * PAGE * cache->padded_size;
    return cache->keys + first + offset * PER_WORD;
}

INLINE stored *value_at(const Cache *cache, int64_t head, int64_t page, int64_t offset) {
    return cache->values + ((page * cache->kv_heads + head) * PAGE + offset) * cache->padded_size;
}

// `key` and `value` have the padded size.
INLINE void store_token(const Cache *cache, int64_t head, int64_t location, const stored *key,
                        const stored *value) {
    stored *keys = key_at(cache, head, location / PAGE, location % PAGE);
    stored *restrict values = value_at(cache, head, location / PAGE, location % PAGE);
    int64_t size = cache->padded_size;
    for (int64_t i = 0; i < size; i += PER_WORD) memcpy(keys + i * PAGE, key + i, 4);
    for (int64_t i = 0; i < size; i += PER_WORD * LANES)
        for (int lane = 0; lane < LANES; lane++)
            UNROLLED for (int half = 0; half < PER_WORD; half++)
                values[i + lane * PER_WORD + half] = value[i + half * LANES + lane];
}
