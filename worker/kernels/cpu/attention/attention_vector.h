// Attention's two matmuls as chains of multiply-adds, in float32.
#pragma once
#include "attention.h"

// Vectors across a tile. Few queries take more, so that their chains do not wait on each other.
#define WIDTH_AT(queries) (2 * (queries) <= TILE_ROWS ? 4 : 2)
// Values go this many positions at a time, so that they stay in the L1 cache across their columns.
#define RUN (2 * PAGE)

// Score `width` vectors of keys, and fetch the pages `ahead` meanwhile.
INLINE void score_span(const Tile *tile, int queries, int width, const stored *keys[],
                       const stored *ahead[], float *scores) {
    const float *query = tile->queries;
    Sums sums;
    EACH_SUM(q, queries, v, width) sums[q][v] = splat(0);
    // Strips that are all padding would add only zeros.
    for (int64_t strip = 0; strip < tile->cache->head_size * PAGE; strip += STRIP * PAGE) {
        keep_in_registers(sums, queries, width);
        UNROLLED for (int i = 0; i < STRIP; i++)
            UNROLLED for (int v = 0; v < width; v += 2) {
                int64_t at = strip + i / PER_WORD * PER_WORD * PAGE + i % PER_WORD;
                if (i % PER_WORD == 0) prefetch(ahead[v] + at, 1);
                if (i % PER_WORD == 0 && LANES == PAGE) prefetch(ahead[v + 1] + at, 1);
                RELOAD(query);
                add_products(sums, queries, v, query + i, STRIP, keys[v] + at, keys[v + 1] + at);
            }
        query += TILE_ROWS * STRIP;
    }
    EACH_SUM(q, queries, v, width) store(scores + q * tile->stride + v * LANES, sums[q][v]);
}

INLINE void score_keys(const Tile *tile, int queries, int64_t from, int64_t to) {
    const int width = WIDTH_AT(queries), span = width * LANES;
    int64_t first = from / LANES * LANES, last = (to - 1) / LANES * LANES;
    for (int64_t position = first; position < to; position += span) {
        const stored *keys[4], *ahead[4];
        UNROLLED for (int v = 0; v < width; v++) {
            keys[v] = key_of(tile, MIN(position + v * LANES, last));
            ahead[v] = after_keys(tile, MIN(position + v * LANES, last) / PAGE);
            prefetch(ahead[v] - 1, 1);  // `load_stored` starts there.
        }
        score_span(tile, queries, width, keys, ahead, tile->scores + position);
    }
}

// Add the values of one run, [from, to), to `width` vectors of each query's sum.
INLINE void add_columns(const Tile *tile, int queries, int width, int64_t query, int64_t column,
                        int64_t from, int64_t to) {
    int64_t size = tile->cache->padded_size, stride = tile->stride;
    float *out = tile->sums + query * size + column;
    const float *weights = tile->scores + query * stride + from;
    Sums sums;
    EACH_SUM(q, queries, v, width) sums[q][v] = load(out + q * size + v * LANES);
    for (int64_t end; from < to; from = end) {
        end = MIN(to, (from / PAGE + 1) * PAGE);
        const stored *values = value_of(tile, from) + column;
        // Each set of columns fetches its share of a later page.
        const stored *ahead = after_values(tile, from / PAGE) + column * PAGE;
        prefetch(ahead - 1, 1);
        for (const float *stop = weights + (end - from); weights < stop; weights++) {
            keep_in_registers(sums, queries, width);
            prefetch(ahead, width * LANES * sizeof(stored));
            UNROLLED for (int v = 0; v < width; v += 2) {
                const stored *left = values + v * LANES;
                RELOAD(weights);
                add_products(sums, queries, v, weights, stride, left, left + NEXT_VALUES);
            }
            values += size, ahead += width * LANES;
        }
    }
    EACH_SUM(q, queries, v, width) store(out + q * size + v * LANES, sums[q][v]);
}

INLINE void add_values(const Tile *tile, int queries, int64_t query, int64_t from, int64_t to) {
    const int width = WIDTH_AT(queries);
    int64_t size = tile->cache->padded_size;
    for (int64_t end; from < to; from = end) {
        end = MIN(to, (from / RUN + 1) * RUN);
        int64_t column = 0;
        for (; column + width * LANES <= size; column += width * LANES)
            add_columns(tile, queries, width, query, column, from, end);
        if (width > 2 && column < size)
            add_columns(tile, queries, 2, query, column, from, end);
    }
}

#define DEFINE_TILE(queries)                                                                      \
    static void score_##queries(const Tile *tile, int64_t from, int64_t to) {                     \
        score_keys(tile, queries, from, to);                                                      \
    }                                                                                             \
    static void add_##queries(const Tile *tile, int64_t query, int64_t from, int64_t to) {        \
        add_values(tile, queries, query, from, to);                                               \
    }
#define NAME_TILE(queries) {score_##queries, add_##queries},
EACH_TILE_HEIGHT(DEFINE_TILE)
static const struct {
    void (*score)(const Tile *, int64_t from, int64_t to);
    void (*add)(const Tile *, int64_t query, int64_t from, int64_t to);
} of_height[] = {{0}, EACH_TILE_HEIGHT(NAME_TILE)};

// Scaled, and padded with zeros as the keys are: [strip][TILE_ROWS][STRIP].
INLINE void copy_query(const Tile *tile, int64_t query, const float *head, float scale) {
    int64_t size = tile->cache->head_size;
    for (int64_t i = 0; i < tile->cache->padded_size; i += STRIP) {
        float *restrict to = tile->queries + i * TILE_ROWS + query * STRIP;
        const float *restrict from = head + i;
        if (i + STRIP <= size) *(Strip *)to = *(const Strip *)from * scale;
        else for (int j = 0; j < STRIP; j++) to[j] = i + j < size ? from[j] * scale : 0;
    }
}

INLINE void score_all(const Tile *tile) {
    of_height[tile->count].score(tile, tile->from[0], tile->to[tile->count - 1]);
}

// No query loads a value outside its own span. The queries that see a position are always
// neighbours, [low, high), so the spans cut the positions into a few runs.
INLINE void sum_values(const Tile *tile) {
    const int64_t *from = tile->from, *to = tile->to, count = tile->count;
    memset(tile->sums, 0, 4 * count * tile->cache->padded_size);
    for (int64_t position = from[0], low = 0, high = 0; position < to[count - 1];) {
        while (high < count && from[high] <= position) high++;
        while (to[low] <= position) low++;
        int64_t end = high < count ? MIN(from[high], to[low]) : to[low];
        of_height[high - low].add(tile, low, position, end);
        position = end;
    }
}
