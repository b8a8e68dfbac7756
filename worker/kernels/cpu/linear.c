// Matrix products. Each output is one chain of multiply-adds over the inputs, first to last.
//
// Weights lie in panels of two vectors of outputs: [panel][input][PANEL] words. A bf16 word holds
// two consecutive inputs, which is what the dot-product instruction takes, and costs one mask
// to widen without it. A gated panel holds a vector of gates and the matching vector of ups.
#include "amx.h"
#include "pool.h"
#include "quantised.h"

// A task takes a group of panels, and the outputs are padded to whole groups.
#if DOT
// One wide panel keeps up with memory even for one row, and small tasks share out evenly.
#define GROUP 1
#else
#define GROUP 4
#endif
// Few rows leave registers free and chains waiting on each other, so they take more panels at once.
#define PANELS_AT(rows) MIN(GROUP, TILE_ROWS / (rows) >= 4 ? 4 : TILE_ROWS / (rows) >= 2 ? 2 : 1)

// A tile has up to ROWS rows, and takes DEPTH inputs at a time. A block of rows stays in the L2
// cache while the weights stream past it.
#if AMX
enum { ROWS = 2 * AMX_ROWS, DEPTH = AMX_DEPTH, BLOCK_BYTES = 1024 * 1024 };
#else
enum { ROWS = TILE_ROWS, DEPTH = STRIP, BLOCK_BYTES = 192 * 1024 };
#endif

const int64_t lanes = LANES, group_outputs = GROUP * PANEL, strip_inputs = DEPTH, amx = DEPTH != STRIP;

typedef struct {
    const float *x;
    const void *weight;  // `stored` numbers, or codes.
    Quantisation quantisation;
    const float *bias;
    float *out;
    int64_t rows, inputs, outputs, gated;
    double slope, cubic, limit, shift;  // The gate.
    double scale;
    const int32_t *sources;  // Which row of x each row reads, if not its own.
} Linear;

#if DOT
typedef uint16_t input;

// The dot product takes a subnormal number as 0, so it is no loss that this instruction does too.
INLINE void store_inputs(input *to, const float *from) {
#if AMX
    *(uvec *)to = (uvec)_mm512_cvtne2ps_pbh(load(from + LANES), load(from));
#elif AVX512
    _mm_storeu_si128((__m128i *)to, (__m128i)_mm256_cvtneps_pbh(*(const Strip *)from));
#else
    for (int i = 0; i < DEPTH; i++) to[i] = narrow(from[i]);
#endif
}

INLINE void add_dot(vec *sum, uvec inputs, uvec weights) {
#if AVX512
    __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(*sum) : "v"(inputs), "v"(weights));
#else
    *sum = multiply_add((vec)(inputs & 0xffff0000), (vec)(weights & 0xffff0000), *sum);
    *sum = multiply_add((vec)(inputs << 16), (vec)(weights << 16), *sum);
#endif
}
#else
typedef float input;
INLINE void store_inputs(input *to, const float *from) { *(Strip *)to = *(const Strip *)from; }
#endif

typedef struct {
    Linear call;
    input *tiles;    // The rows of x, interleaved: [tile][input / DEPTH][row][DEPTH]
    int64_t inputs;  // Padded with zeros to a multiple of DEPTH, as the weights are.
    int64_t groups, block_tiles;
} Plan;

static void interleave(const void *args, int64_t tile) {
    const Plan *plan = args;
    int64_t first = tile * ROWS, rows = MIN(ROWS, plan->call.rows - first);
    int64_t inputs = plan->call.inputs, whole = inputs / DEPTH * DEPTH;
    const int32_t *order = plan->call.quantisation.order;
    for (int64_t row = 0; row < rows; row++) {
        int64_t source = plan->call.sources ? plan->call.sources[first + row] : first + row;
        const float *from = plan->call.x + source * inputs;
        input *to = plan->tiles + first * plan->inputs + row * DEPTH;
        if (order) {
            float *ordered = scratch(TASK_SCRATCH, inputs * sizeof(float));
            for (int64_t i = 0; i < inputs; i++) ordered[i] = from[order[i]];
            from = ordered;
        }
        for (int64_t i = 0; i < whole; i += DEPTH) store_inputs(to + i * rows, from + i);
        if (whole < inputs) {
            float last[DEPTH] = {0};
            memcpy(last, from + whole, (inputs - whole) * sizeof(float));
            store_inputs(to + whole * rows, last);
        }
    }
}

INLINE vec apply_gate(const Linear *call, vec gate, vec up) {
    float limit = call->limit, slope = call->slope, cubic = call->cubic;
    if (limit < INFINITY) {
        gate = -larger(splat(-limit), -gate);
        up = larger(splat(-limit), -larger(splat(-limit), -up));
    }
    if (call->shift) up += (float)call->shift;
    vec steepness = splat(slope);
    if (cubic) steepness += cubic * gate * gate;
    return gate / over_sigmoid(gate * steepness) * up;
}

// Not inlined: the registers that it needs would be taken from the loop before it.
__attribute__((noinline)) static void finish(const Linear *call, const vec *sums, int64_t rows,
                                             int64_t panels, int64_t row, int64_t first_panel) {
    int64_t outputs = call->outputs, gated = call->gated;
    const float *bias = call->bias, scale = call->scale;
    for (float *out = call->out + row * outputs; rows--; out += outputs)
        for (int64_t panel = first_panel; panel < first_panel + panels; panel++) {
            vec left = *sums++, right = *sums++;
            if (bias) {
                left += load(bias + panel * PANEL);
                right += load(bias + panel * PANEL + LANES);
            }
            int64_t at = panel * (gated ? LANES : PANEL);
            if (gated) {
                store_some(out + at, outputs - at, apply_gate(call, left, right));
            } else {
                store_some(out + at, outputs - at, left * scale);
                store_some(out + at + LANES, outputs - at - LANES, right * scale);
            }
        }
}

// `ahead` is read into the cache meanwhile, `pace` bytes a word: weights that are needed soon.
#if AMX
// Registers 0 to 3 hold the sums, 4 and 5 the rows, and 6 and 7 the two halves of the panel.
static const Shapes whole_registers = {1, .bytes = {[0 ... 7] = 64}, .rows = {[0 ... 7] = AMX_ROWS}};

static void multiply(const Plan *plan, int64_t rows, int64_t row, int64_t panel, const stored *w,
                     const char *ahead, int64_t pace) {
    const input *x = plan->tiles + row * plan->inputs;
    AMX_ZERO(0); AMX_ZERO(1); AMX_ZERO(2); AMX_ZERO(3);
    for (const stored *end = w + plan->inputs * PANEL; w < end; w += DEPTH * PANEL) {
        AMX_LOAD(6, w, PANEL * 4);
        AMX_STREAM(4, x, 64);
        AMX_ADD_PRODUCT(0, 4, 6);
        AMX_LOAD(7, w + PANEL, PANEL * 4);
        AMX_ADD_PRODUCT(1, 4, 7);
        if (rows > AMX_ROWS) {
            AMX_STREAM(5, x + AMX_ROWS * DEPTH, 64);
            AMX_ADD_PRODUCT(2, 5, 6);
            AMX_ADD_PRODUCT(3, 5, 7);
        }
        for (int64_t line = 0; line < pace * DEPTH / PER_WORD; line += 64) prefetch(ahead + line, 1);
        x += rows * DEPTH, ahead += pace * DEPTH / PER_WORD;
    }
    _Alignas(64) vec done[ROWS][2];
    AMX_STORE(0, &done[0][0], sizeof *done);
    AMX_STORE(1, &done[0][1], sizeof *done);
    if (rows > AMX_ROWS) {
        AMX_STORE(2, &done[AMX_ROWS][0], sizeof *done);
        AMX_STORE(3, &done[AMX_ROWS][1], sizeof *done);
    }
    finish(&plan->call, *done, rows, 1, row, panel);
}
#else
// Add one word of inputs, times one panel's weights for it, to two sums of each row.
INLINE void add_word(Sums sums, int rows, int v, const input *x, const stored *w) {
    const stored *right = w + LANES * PER_WORD;
#if DOT
    uvec pair[] = {*(const uvec *)w, *(const uvec *)right};
    UNROLLED for (int row = 0; row < rows; row++) {
        uint32_t word;
        memcpy(&word, x + row * STRIP, 4);
        add_dot(&sums[row][v], word + (uvec){0}, pair[0]);
        add_dot(&sums[row][v + 1], word + (uvec){0}, pair[1]);
    }
#else
    UNROLLED for (int i = 0; i < PER_WORD; i++)
        add_products(sums, rows, v, x + i, STRIP, w + i, right + i);
#endif
}

INLINE void multiply_tile(const Plan *plan, int rows, int panels, int64_t row, int64_t panel,
                          const stored *w, const char *ahead, int64_t pace) {
    int64_t panel_size = plan->inputs * PANEL;
    const input *x = plan->tiles + row * plan->inputs;
    const stored *end = w + panel_size;
    Sums sums;
    EACH_SUM(r, rows, v, 2 * panels) sums[r][v] = splat(0);
    do {
        keep_in_registers(sums, rows, 2 * panels);
        UNROLLED for (int i = 0; i < STRIP; i += PER_WORD, ahead += pace)
            UNROLLED for (int p = 0; p < panels; p++) {
                // The processor fetches four streams best by itself.
                if (panels < 4) prefetch(ahead + p * panel_size * sizeof(stored), PANEL * 4);
                RELOAD(x);
                add_word(sums, rows, 2 * p, x + i, w + p * panel_size + i * PANEL);
            }
        w += STRIP * PANEL, x += rows * STRIP;
    } while (w < end);
    vec done[2 * TILE_ROWS];
    EACH_SUM(r, rows, v, 2 * panels) done[r * 2 * panels + v] = sums[r][v];
    finish(&plan->call, done, rows, panels, row, panel);
}

typedef void (*Tile)(const Plan *, int64_t row, int64_t panel, const stored *w, const char *ahead,
                     int64_t pace);
#define DEFINE_TILE(rows)                                                                      \
    static void tile_##rows(const Plan *plan, int64_t row, int64_t panel, const stored *w,     \
                            const char *ahead, int64_t pace) {                                 \
        multiply_tile(plan, rows, PANELS_AT(rows), row, panel, w, ahead, pace);                \
    }
#define NAME_TILE(rows) tile_##rows,
EACH_TILE_HEIGHT(DEFINE_TILE)
static const Tile tile_of_height[] = {NULL, EACH_TILE_HEIGHT(NAME_TILE)};

INLINE void multiply(const Plan *plan, int64_t rows, int64_t row, int64_t panel, const stored *w,
                     const char *ahead, int64_t pace) {
    tile_of_height[rows](plan, row, panel, w, ahead, pace);
}
#endif

// A group of panels, from panel `from` on. Quantised ones are widened into this thread's buffer.
static const stored *group_at(const Plan *plan, int64_t from) {
    const Linear *call = &plan->call;
    int64_t panel_size = plan->inputs * PANEL;
    if (call->quantisation.format == PLAIN) return (const stored *)call->weight + from * panel_size;
    // `load_stored` reads from just before its data. A whole panel's width keeps the alignment.
    stored *group = scratch(TASK_SCRATCH, (PANEL + GROUP * panel_size) * sizeof(stored));
    group += PANEL;
    for (int64_t i = 0, real = call->inputs * PANEL; i < GROUP; i++) {
        stored *panel = group + i * panel_size;
        widen_panel(&call->quantisation, call->weight, from + i, call->inputs, panel);
        memset(panel + real, 0, (panel_size - real) * sizeof(stored));
    }
    return group;
}

// One block of rows against one group of panels.
static void multiply_block(const void *args, int64_t index) {
    const Plan *plan = args;
    int64_t first = index / plan->groups * plan->block_tiles * ROWS;
    int64_t end = MIN(first + plan->block_tiles * ROWS, plan->call.rows);
    int64_t whole = (end - first) / ROWS, rest = (end - first) % ROWS;
    int64_t words = plan->inputs / PER_WORD, panel_size = plan->inputs * PANEL;
    int64_t from = index % plan->groups * GROUP;
    const stored *w = group_at(plan, from);
    int in_memory = plan->call.quantisation.format == PLAIN;  // If not, there is nothing to fetch.
#if AMX
    amx_shape(&whole_registers);
#endif

    for (int64_t panel = from; panel < from + GROUP; panel++, w += panel_size) {
        for (int64_t tile = 0; tile < whole; tile++) {
            // The tiles of a panel share the fetching of the next, so memory is read evenly.
            int64_t pace = in_memory * CEIL_DIV(PANEL * 4, whole);
            const char *ahead = (const char *)(w + in_memory * panel_size) + tile * pace * words;
            multiply(plan, ROWS, first + tile * ROWS, panel, w, ahead, pace);
        }
        if (rest && (panel + 1) % PANELS_AT(rest) == 0) {
            int64_t back = PANELS_AT(rest) - 1;
            const stored *own = w - back * panel_size;
            // A lone stream needs a longer lead.
            const char *ahead = (const char *)own + in_memory * (back ? 1024 : 8192);
            multiply(plan, rest, end - rest, panel - back, own, ahead, in_memory * PANEL * 4);
        }
    }
}

// All of a plan but the room for its tiles. The call must have a row.
static Plan plan_for(const Linear *call) {
    Plan plan = {*call, .inputs = CEIL_DIV(call->inputs, DEPTH) * DEPTH};
    int64_t row_bytes = plan.inputs * sizeof(input), tiles = CEIL_DIV(call->rows, ROWS);
    // Each block widens quantised weights anew, so those take taller blocks.
    int64_t least = call->quantisation.format == PLAIN ? 4 : 192 / ROWS;
    int64_t blocks = CEIL_DIV(tiles, MAX(least, BLOCK_BYTES / (row_bytes * ROWS)));
    plan.block_tiles = CEIL_DIV(tiles, blocks);
    plan.groups = CEIL_DIV(call->outputs * (call->gated ? 2 : 1), GROUP * PANEL);
    return plan;
}

static int64_t tiles_of(const Plan *plan) { return CEIL_DIV(plan->call.rows, ROWS); }

static int64_t blocks_of(const Plan *plan) {
    return CEIL_DIV(tiles_of(plan), plan->block_tiles) * plan->groups;
}

// AMX reads whole registers, and so beyond the last row.
static input *room_for_tiles(const Plan *plan) {
    return scratch(CALL_SCRATCH, (plan->call.rows * plan->inputs + ROWS * DEPTH) * sizeof(input));
}

void linear(const Linear *call) {
    if (!call->rows) return;
    Plan plan = plan_for(call);
    plan.tiles = room_for_tiles(&plan);
    parallel(interleave, &plan, tiles_of(&plan));
    parallel(multiply_block, &plan, blocks_of(&plan));
}

// The experts' products: one plan for each expert that has rows, and their tasks in one list.
typedef struct {
    Linear all;
    const int32_t *starts;
    int64_t experts;
} GroupedLinear;

typedef struct {
    Task task;
    const Plan *plans;
    const int64_t *first_tasks;  // [count + 1]
    int64_t count;
} Tasks;

static void run_task(const void *args, int64_t index) {
    const Tasks *tasks = args;
    int64_t which = owner_of(index, tasks->first_tasks, tasks->count);
    tasks->task(tasks->plans + which, index - tasks->first_tasks[which]);
}

static void run_all(Task task, const Plan *plans, int64_t count, int64_t (*size)(const Plan *)) {
    int64_t first_tasks[count + 1];
    first_tasks[0] = 0;
    for (int64_t i = 0; i < count; i++) first_tasks[i + 1] = first_tasks[i] + size(plans + i);
    parallel(run_task, &(Tasks){task, plans, first_tasks, count}, first_tasks[count]);
}

void grouped_linear(const GroupedLinear *call) {
    if (!call->all.rows) return;
    const Plan all = plan_for(&call->all);
    input *tiles = room_for_tiles(&all);
    int64_t count = 0, padded_outputs = all.groups * GROUP * PANEL;
    Plan plans[call->experts];
    for (int64_t expert = 0; expert < call->experts; expert++) {
        Linear own = all.call;
        int64_t first = call->starts[expert];
        if (!(own.rows = call->starts[expert + 1] - first)) continue;
        if (own.sources) own.sources += first;
        else own.x += first * own.inputs;
        if (own.bias) own.bias += expert * padded_outputs;
        if (own.quantisation.order) own.quantisation.order += expert * own.inputs;
        int64_t inputs = own.quantisation.format == PLAIN ? all.inputs : own.inputs;  // As stored.
        own.weight = skip_outputs(&own.quantisation, own.weight, expert * padded_outputs, inputs);
        own.out += first * own.outputs;
        plans[count] = plan_for(&own);
        plans[count++].tiles = tiles + first * all.inputs;
    }
    run_all(interleave, plans, count, tiles_of);
    run_all(multiply_block, plans, count, blocks_of);
}

typedef struct {
    const int32_t *tokens;
    const stored *weight;
    float *out;
    int64_t rows, inputs;
    double scale;
} Embed;

// Reading the panels lets a tied model keep one copy of its largest matrix.
static void embed_row(const void *args, int64_t row) {
    const Embed *call = args;
    int64_t token = call->tokens[row], panel_size = CEIL_DIV(call->inputs, DEPTH) * DEPTH * PANEL;
    const stored *from = call->weight + token / PANEL * panel_size + token % PANEL * PER_WORD;
    float *to = call->out + row * call->inputs;
    for (int64_t i = 0; i < call->inputs; i++)
        to[i] = widen(from[i / PER_WORD * PER_WORD * PANEL + i % PER_WORD]) * (float)call->scale;
}

void embed(const Embed *call) { parallel(embed_row, call, call->rows); }
