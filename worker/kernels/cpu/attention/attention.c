// Paged causal attention. Prefill and decode take the same path, so they give the same bits.
//
// A query is one head of one token. The queries of a sequence that share a KV head go through in
// tiles: all their scores, then a softmax each, then the sum of values in position order.
#include "attention.h"

#include "../common/pool.h"
#include "softmax.h"
#if AMX
#include "attention_amx.h"
#else
#include "attention_vector.h"
#endif

typedef struct {
    Cache cache;
    const float *qkv;
    float *out;
    const int32_t *positions, *horizons, *starts, *page_starts, *pages;
    int64_t sequences, heads, qkv_size, window;
    double scale, soft_cap;
    const float *sinks;
} Attend;

typedef struct {
    Attend call;
    int64_t *first_tiles;  // [sequences + 1] how many tiles the sequences before each one have
} Plan;

static void make_room(Tile *tile) {
    int64_t padded = tile->cache->padded_size;
    // An odd number of cache lines, so that the rows fall in different cache sets.
    tile->stride = (CEIL_DIV(tile->to[tile->count - 1] + MAX_SPAN, 16) | 1) * 16;
    tile->scores = scratch(TASK_SCRATCH, 4 * TILE_QUERIES * (tile->stride + 2 * padded));
    tile->sums = tile->scores + TILE_QUERIES * tile->stride;
    tile->queries = tile->sums + TILE_QUERIES * padded;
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
    int64_t first = call->starts[sequence] * group + nth * TILE_QUERIES;
    int64_t count = MIN(TILE_QUERIES, call->starts[sequence + 1] * group - first);
    int64_t from = call->window ? MAX(0, call->positions[first / group] + 1 - call->window) : 0;
    int64_t last = call->horizons[(first + count - 1) / group];
    const int32_t *pages = call->pages + call->page_starts[sequence];
    return (Queries){first, count, {pages, head, from / PAGE, last / PAGE}};
}

static void attend_tile(const void *args, int64_t task) {
    const Plan *plan = args;
    const Attend *call = &plan->call;
    const Cache *cache = &call->cache;
    const Queries own = queries_of(plan, task);
    int64_t group = call->heads / cache->kv_heads, size = cache->head_size, queries = own.count;

    Tile tile = {cache, own.context, queries_of(plan, task + 1).context, .count = queries};
    int64_t *from = tile.from, *to = tile.to;
    const float *heads[TILE_QUERIES], *sinks[TILE_QUERIES];
    float *outs[TILE_QUERIES], totals[TILE_QUERIES];
    for (int64_t q = 0; q < queries; q++) {
        int64_t row = (own.first + q) / group;
        int64_t head = own.context.head * group + (own.first + q) % group;
        heads[q] = call->qkv + row * call->qkv_size + head * size;
        sinks[q] = call->sinks ? call->sinks + head : NULL;
        outs[q] = call->out + (row * call->heads + head) * size;
        for (int64_t i = 0; i < size; i += 16)  // Another core may have had these lines last.
            __builtin_prefetch(heads[q] + i), __builtin_prefetch(outs[q] + i, 1);
        to[q] = call->horizons[row] + 1;
        from[q] = call->window ? MAX(0, call->positions[row] + 1 - call->window) : 0;
    }
    make_room(&tile);
    for (int64_t q = 0; q < queries; q++) copy_query(&tile, q, heads[q], call->scale);

    score_all(&tile);
    for (int64_t q = 0; q < queries; q++) {
        float *scores = tile.scores + q * tile.stride;
        totals[q] = softmax(scores, from[q], to[q], call->soft_cap, sinks[q]);
    }
    sum_values(&tile);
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
        plan.first_tiles[i + 1] = plan.first_tiles[i] + CEIL_DIV(queries, TILE_QUERIES);
    }
    parallel(attend_tile, &plan, plan.first_tiles[call->sequences] * call->cache.kv_heads);
}
