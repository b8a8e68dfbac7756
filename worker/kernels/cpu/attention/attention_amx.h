// Attention's two matmuls with AMX, a page at a time. Queries and weights are rounded to bf16.
//
// Every query of a tile meets every page of the tile. Where it sees no position its weight is 0,
// which adds nothing, because cache.h keeps the values finite.
#pragma once
#include "attention.h"

// Registers 0 to 3 hold sums, 4 the left factor, and the rest right factors of `depth` inputs.
INLINE void shape_for(const Tile *tile, int depth) {
    Shapes shapes = {1, .bytes = {64, 64, 64, 64, 2 * depth, 64, 64, 64}};
    for (int i = 0; i < 8; i++) shapes.rows[i] = i < 5 ? tile->count : depth / 2;
    amx_shape(&shapes);
}

// Scaled, and padded with zeros as the keys are: [TILE_QUERIES][padded_size] in bf16.
INLINE void copy_query(const Tile *tile, int64_t query, const float *head, float scale) {
    int64_t size = tile->cache->head_size, padded = tile->cache->padded_size;
    stored *to = (stored *)tile->queries + query * padded;
    for (int64_t i = 0; i < padded; i += LANES)
        store_narrowed(to + i, load_some(head + i, size - i, 0) * scale);
}

INLINE void score_all(const Tile *tile) {
    const int64_t size = tile->cache->padded_size, last = tile->own.last;
    shape_for(tile, AMX_DEPTH);
    for (int64_t page = tile->own.first; page <= last; page += 2) {
        const int64_t next = MIN(page + 1, last);
        const stored *keys[] = {key_of(tile, page * PAGE), key_of(tile, next * PAGE)};
        const stored *ahead[] = {after_keys(tile, page), after_keys(tile, next)};
        AMX_ZERO(0); AMX_ZERO(1);
        for (int64_t i = 0; i < size; i += AMX_DEPTH) {
            AMX_LOAD(4, (const stored *)tile->queries + i, size * sizeof(stored));
            AMX_STREAM(5, keys[0] + i * PAGE, 64);
            AMX_ADD_PRODUCT(0, 4, 5);
            AMX_STREAM(6, keys[1] + i * PAGE, 64);
            AMX_ADD_PRODUCT(1, 4, 6);
            for (int j = 0; tile->count < TILE_QUERIES && j < 2; j++)
                prefetch(ahead[j] + i * PAGE, AMX_DEPTH * PAGE * sizeof(stored));
        }
        AMX_STORE(0, tile->scores + page * PAGE, tile->stride * 4);
        AMX_STORE(1, tile->scores + (page + 1) * PAGE, tile->stride * 4);
    }
}

// In place: the weights of a page come to lie at half of their offset.
INLINE void narrow_weights(const Tile *tile, int64_t query) {
    float *row = tile->scores + query * tile->stride;
    for (int64_t at = tile->own.first * PAGE; at <= tile->own.last * PAGE; at += PAGE) {
        int seen = at + PAGE > tile->from[query] && at < tile->to[query];
        store_narrowed((stored *)row + at, seen ? load(row + at) : splat(0));
    }
}

// The last page may hold anything after the last position, so a copy with zeros there stands in.
INLINE void copy_last_values(const Tile *tile, stored *copy) {
    int64_t size = tile->cache->padded_size;
    int64_t held = tile->to[tile->count - 1] - tile->own.last * PAGE;
    const stored *values = value_of(tile, tile->own.last * PAGE);
    for (int64_t token = 0; token < PAGE; token += 2) {
        uint32_t kept = token + 1 < held ? 0xffffffff : token < held ? 0xffff : 0;
        for (int64_t i = token * size; i < (token + 2) * size; i += 2 * LANES)
            *(uvec *)(copy + i) = *(const uvec *)(values + i) & kept;
    }
}

INLINE void sum_values(const Tile *tile) {
    const int64_t size = tile->cache->padded_size, last = tile->own.last;
    _Alignas(64) stored last_values[PAGE * size];
    copy_last_values(tile, last_values);
    for (int64_t query = 0; query < tile->count; query++) narrow_weights(tile, query);
    shape_for(tile, PAGE);
    for (int64_t column = 0; column < size; column += 4 * LANES) {
        const int wide = size - column > 2 * LANES;
        AMX_ZERO(0); AMX_ZERO(1); AMX_ZERO(2); AMX_ZERO(3);
        for (int64_t page = tile->own.first; page <= last; page++) {
            const stored *values = page < last ? value_of(tile, page * PAGE) : last_values;
            values += 2 * column;
            AMX_LOAD(4, (const stored *)tile->scores + page * PAGE, tile->stride * 4);
            AMX_STREAM(5, values, size * 4);
            AMX_ADD_PRODUCT(0, 4, 5);
            AMX_STREAM(6, values + 2 * LANES, size * 4);
            AMX_ADD_PRODUCT(1, 4, 6);
            if (wide) {
                AMX_STREAM(7, values + 4 * LANES, size * 4);
                AMX_ADD_PRODUCT(2, 4, 7);
                AMX_STREAM(5, values + 6 * LANES, size * 4);
                AMX_ADD_PRODUCT(3, 4, 5);
            }
            // Each set of columns fetches its share of a later page.
            if (tile->count < TILE_QUERIES)
                prefetch(after_values(tile, page) + column * PAGE,
                         4 * LANES * PAGE * sizeof(stored));
        }
        AMX_STORE(0, tile->sums + column, size * 4);
        AMX_STORE(1, tile->sums + column + LANES, size * 4);
        if (wide) {
            AMX_STORE(2, tile->sums + column + 2 * LANES, size * 4);
            AMX_STORE(3, tile->sums + column + 3 * LANES, size * 4);
        }
    }
}
