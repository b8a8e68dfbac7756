// One layer's KV cache. A vector of keys runs across tokens and a vector of values across a head,
// so both of attention's matmuls are plain chains of multiply-adds, with no sum across lanes.
#pragma once
#include "../common/vector.h"

#define PAGE 16

// With bf16, a word holds two consecutive elements of a key, or two of a value a vector apart.
// For AMX it holds one element of two consecutive values: [PAGE / 2][padded size][2].
typedef struct {
    stored *keys;    // [page][kv head][padded size / PER_WORD][PAGE][PER_WORD]
    stored *values;  // [page][kv head][PAGE][padded size]
    int64_t kv_heads, head_size, padded_size;
    int64_t page_stride;  // From one page to the next, of the keys as of the values.
} Cache;

// From an even vector of a value to the next.
#define NEXT_VALUES (PER_WORD == 2 ? 1 : LANES)

INLINE stored *key_at(const Cache *cache, int64_t head, int64_t page, int64_t offset) {
    int64_t first = page * cache->page_stride + head * PAGE * cache->padded_size;
    return cache->keys + first + offset * PER_WORD;
}

INLINE stored *value_at(const Cache *cache, int64_t head, int64_t page, int64_t offset) {
    return cache->values + page * cache->page_stride + (head * PAGE + offset) * cache->padded_size;
}

// `key` and `value` have the padded size.
INLINE void store_token(const Cache *cache, int64_t head, int64_t location, const stored *key,
                        const stored *value) {
    int64_t size = cache->padded_size, page = location / PAGE, offset = location % PAGE;
    stored *keys = key_at(cache, head, page, offset);
    for (int64_t i = 0; i < size; i += PER_WORD) memcpy(keys + i * PAGE, key + i, 4);
#if AMX
    // A value that is not finite would reach queries that do not see it. Its key says so instead.
    stored *pairs = value_at(cache, head, page, offset & ~1);
    for (int64_t i = 0; i < size; i += LANES) {
        uvec some = (uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)(value + i)));
        uvec finite = (uvec)((some & 0x7f80) != 0x7f80);
        if (any((ivec)~finite)) keys[0] = narrow(NAN);
        __m512i twice = (__m512i)((some | some << 16) & finite);
        _mm512_mask_storeu_epi16(pairs + 2 * i, 0x55555555u << offset % 2, twice);
    }
#else
    stored *restrict values = value_at(cache, head, page, offset);
    for (int64_t i = 0; i < size; i += PER_WORD * LANES)
        for (int lane = 0; lane < LANES; lane++)
            UNROLLED for (int half = 0; half < PER_WORD; half++)
                values[i + lane * PER_WORD + half] = value[i + half * LANES + lane];
#endif
}
