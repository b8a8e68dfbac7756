// Paged causal attention. Prefill and decode take the same path, so they give the same bits.
//
// A query is one head of one token. The queries of a sequence that share a KV head go through in
// tiles: all their scores, then a softmax each, then the sum of values in position order.
#include "cache.h"
#include "pool.h"
#include "tile.h"

// Vectors across a tile. Few queries take more, so that their chains do not wait on each other.
#define WIDTH_AT(queries) (2 * (queries) <= TILE_ROWS ? 4 : 2)
#define MAX_SPAN (4 * LANES)
// Values go this many positions at a time, so that they stay in the L1 cache across their columns.
#define RUN (2 * PAGE)
// How many pages ahead of their use keys and values are fetched.
#define LEAD 4

typedef struct {
    Cache cache;
    const float *qkv;
    float *out;
    const int32_t *positions, *starts, *page_starts, *pages;
    int64_t sequences, heads, window;
    double scale, soft_cap;
    const float *sinks;
} Attend;

typedef struct {
    Attend call;
    int64_t *first_tiles;  // [sequences + 1] how many tiles the sequences before each one have
} Plan;

// The pages that some queries read, of one KV head.
typedef struct {
    const int32_t *pages;
    int64_t head, first, last;
} Context;

typedef struct {
    const Cache *cache;
    Context own, next;  // The second is the next task's, which this one starts to fetch.
    float *queries;     // [strip][TILE_ROWS][STRIP]
    float *scores;      // [TILE_ROWS][stride], by position
    float *sums;        // [TILE_ROWS][padded_size]
    int64_t stride;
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

// The queries are copied in, scaled, and padded with zeros as the keys are.
static void lay_out(Tile *tile, const float *const heads[], int queries, float scale, int64_t end) {
    int64_t size = tile->cache->head_size, padded = tile->cache->padded_size;
    // An odd number of cache lines, so that the rows fall in different cache sets.
    tile->stride = (CEIL_DIV(end + MAX_SPAN, 16) | 1) * 16;
    tile->scores = scratch(TASK_SCRATCH, 4 * TILE_ROWS * (tile->stride + 2 * padded));
    tile->sums = tile->scores + TILE_ROWS * tile->stride;
    tile->queries = tile->sums + TILE_ROWS * padded;
    memset(tile->sums, 0, 4 * queries * padded);
    for (int q = 0; q < queries; q++)
        for (int64_t i = 0; i < padded; i += STRIP) {
            float *restrict to = tile->queries + i * TILE_ROWS + q * STRIP;
            const float *restrict from = heads[q] + i;
            if (i + STRIP <= size) *(Strip *)to = *(const Strip *)from * scale;
            else for (int j = 0; j < STRIP; j++) to[j] = i + j < size ? from[j] * scale : 0;
        }
}

// Which queries a task takes. They are counted through the batch, by token and then by head.
typedef struct {
    int64_t first, count;
    Context context;
} Queries;

// Tasks go head by head, so that pages which several sequences share stay in the processor's cache.
static Queries queries_of(const Plan *plan, int64_t task) {
    const Attend *call = &plan->call;
    int64_t tiles = plan->first_tiles[call->sequences];
    int64_t sequence = owner_of(task % tiles, plan->first_tiles, call->sequences);
    int64_t group = call->heads / call->cache.kv_heads, head = task / tiles % call->cache.kv_heads;
    int64_t nth = task % tiles - plan->first_tiles[sequence];
    int64_t first = call->starts[sequence] * group + nth * TILE_ROWS;
    int64_t count = MIN(TILE_ROWS, call->starts[sequence + 1] * group - first);
    int64_t from = call->window ? MAX(0, call->positions[first / group] + 1 - call->window) : 0;
    int64_t last = call->positions[(first + count - 1) / group];
    const int32_t *pages = call->pages + call->page_starts[sequence];
    return (Queries){first, count, {pages, head, from / PAGE, last / PAGE}};
}

static void attend_tile(const void *args, int64_t task) {
    const Plan *plan = args;
    const Attend *call = &plan->call;
    const Cache *cache = &call->cache;
    const Queries own = queries_of(plan, task);
    int64_t group = call->heads / cache->kv_heads, size = cache->head_size, queries = own.count;

    Tile tile = {cache, own.context, queries_of(plan, task + 1).context};
    int64_t from[TILE_ROWS], to[TILE_ROWS], last = queries - 1;
    const float *heads[TILE_ROWS], *sinks[TILE_ROWS];
    float *outs[TILE_ROWS], totals[TILE_ROWS];
    for (int64_t q = 0; q < queries; q++) {
        int64_t row = (own.first + q) / group;
        int64_t head = own.context.head * group + (own.first + q) % group;
        heads[q] = call->qkv + (row * (call->heads + 2 * cache->kv_heads) + head) * size;
        sinks[q] = call->sinks ? call->sinks + head : NULL;
        outs[q] = call->out + (row * call->heads + head) * size;
        for (int64_t i = 0; i < size; i += 16)  // Another core may have had these lines last.
            __builtin_prefetch(heads[q] + i), __builtin_prefetch(outs[q] + i, 1);
        to[q] = call->positions[row] + 1;
        from[q] = call->window ? MAX(0, to[q] - call->window) : 0;
    }
    lay_out(&tile, heads, queries, call->scale, to[last]);

    of_height[queries].score(&tile, from[0], to[last]);
    for (int64_t q = 0; q < queries; q++) {
        float *scores = tile.scores + q * tile.stride;
        totals[q] = softmax(scores, from[q], to[q], call->soft_cap, sinks[q]);
    }

    // No query loads a value outside its own span. The queries that see a position are always
    // neighbours, [low, high), so the spans cut the positions into a few runs.
    for (int64_t position = from[0], low = 0, high = 0; position < to[last];) {
        while (high < queries && from[high] <= position) high++;
        while (to[low] <= position) low++;
        int64_t end = high < queries ? MIN(from[high], to[low]) : to[low];
        of_height[high - low].add(&tile, low, position, end);
        position = end;
    }
    for (int64_t q = 0; q < queries; q++) {
        const float *sums = tile.sums + q * cache->padded_size, share = 1 / totals[q];
        for (int64_t i = 0; i < size; i++) outs[q][i] = sums[i] * share;
    }
}

void attend(const Attend *call) {
    Plan plan = {*call, scratch(CALL_SCRATCH, 8 * (call->sequences + 1))};
    int64_t group = call->heads / call->cache.kv_heads;
    plan.first_tiles[0] = 0;
    for (int64_t i = 0; i < call->sequences; i++) {
        int64_t queries = (call->starts[i + 1] - call->starts[i]) * group;
        plan.first_tiles[i + 1] = plan.first_tiles[i] + CEIL_DIV(queries, TILE_ROWS);
    }
    parallel(attend_tile, &plan, plan.first_tiles[call->sequences] * call->cache.kv_heads);
}
