// A tile of attention: some queries of one sequence and one KV head, and where their pages lie.
#pragma once
#include "../common/amx.h"
#include "cache.h"
#include "../common/tile.h"

#if AMX
#define TILE_QUERIES AMX_ROWS
#else
#define TILE_QUERIES TILE_ROWS
#endif
#define MAX_SPAN (4 * LANES)  // Keys are scored up to this many at a time.
// How many pages ahead of their use keys and values are fetched.
#define LEAD 4

// The pages that some queries read, of one KV head.
typedef struct {
    const int32_t *pages;
    int64_t head, first, last;
} Context;

typedef struct {
    const Cache *cache;
    Context own, next;  // The second is the next task's, which this one starts to fetch.
    float *queries;     // Room for [TILE_QUERIES][padded_size], laid out as the matmuls need.
    float *scores;      // [TILE_QUERIES][stride], by position
    float *sums;        // [TILE_QUERIES][padded_size]
    int64_t stride, count;
    int64_t from[TILE_QUERIES], to[TILE_QUERIES];  // The positions that each query sees.
} Tile;

INLINE const stored *key_of(const Tile *tile, size_t position) {
    return key_at(tile->cache, tile->own.head, tile->own.pages[position / PAGE], position % PAGE);
}

INLINE const stored *value_of(const Tile *tile, size_t position) {
    return value_at(tile->cache, tile->own.head, tile->own.pages[position / PAGE], position % PAGE);
}

// A task reads its keys, then its values, and the next task goes on with its own keys. These two
// give the page that comes `LEAD` pages after the values, or the keys, of page `index`.
INLINE const stored *after_values(const Tile *tile, int64_t index) {
    const Context *own = &tile->own, *next = &tile->next;
    int64_t beyond = index + LEAD - (own->last + 1);
    if (beyond < 0) return value_at(tile->cache, own->head, own->pages[index + LEAD], 0);
    return key_at(tile->cache, next->head, next->pages[MIN(next->first + beyond, next->last)], 0);
}

INLINE const stored *after_keys(const Tile *tile, int64_t index) {
    const Context *own = &tile->own;
    if (index + LEAD > own->last) return after_values(tile, index - (own->last + 1 - own->first));
    return key_at(tile->cache, own->head, own->pages[index + LEAD], 0);
}
