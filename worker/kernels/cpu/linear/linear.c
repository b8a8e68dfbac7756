// Matmuls. Each output is one chain of multiply-adds over the inputs, first to last.
//
// Weights lie in panels of two vectors of outputs: [panel][input][PANEL] words. A bf16 word holds
// two consecutive inputs, which is what the dot-product instruction takes, and costs one mask
// to widen without it. A gated panel holds a vector of gates and the matching vector of ups.
#include "linear.h"

#include "../integers/tiles.h"
#if AMX
#include "linear_amx.h"
#elif DOT
#include "linear_codes_dot.h"
#else
#include "linear_codes_fma.h"
#endif

const int64_t lanes = LANES, group_outputs = GROUP * PANEL, strip_inputs = DEPTH;
const int64_t amx = DEPTH != STRIP, formats_by_codes = FORMATS_BY_CODES;

static void interleave(const void *args, int64_t tile) {
    const Plan *plan = args;
    int64_t first = tile * plan->height, rows = MIN(plan->height, plan->call.rows - first);
    if (is_integer(plan->call.quantisation.format)) return quantise_tile(plan, first, rows);
    int64_t inputs = plan->call.inputs, whole = inputs / DEPTH * DEPTH;
    const int32_t *order = plan->call.quantisation.order;
    for (int64_t row = 0; row < rows; row++) {
        const float *from = source_of(&plan->call, first + row);
        input *to = tile_at(plan, first);
        if (order) {
            float *ordered = scratch(TASK_SCRATCH, inputs * sizeof(float));
            for (int64_t i = 0; i < inputs; i++) ordered[i] = from[order[i]];
            from = ordered;
        }
        for (int64_t i = 0; i < whole; i += DEPTH)
            store_inputs(plan, to + i * rows, rows, row, from + i);
        if (whole < inputs) {
            float last[DEPTH] = {0};
            memcpy(last, from + whole, (inputs - whole) * sizeof(float));
            store_inputs(plan, to + whole * rows, rows, row, last);
        }
    }
#if !DOT
    if (is_by_codes(&plan->call)) sum_groups(plan, first, rows);
#endif
}

// One block of rows against one group of panels, or in integers against one panel.
static void multiply_block(const void *args, int64_t index) {
    const Plan *plan = args;
    int64_t rows = plan->block_tiles * plan->height, first = index / plan->across * rows;
    int64_t end = MIN(first + rows, plan->call.rows), panel = index % plan->across * GROUP;
    if (is_integer(plan->call.quantisation.format))
        return multiply_rows_in_integers(plan, first, end, index % plan->across);
#if !AMX
    if (is_by_codes(&plan->call)) return multiply_rows_by_codes(plan, first, end, panel);
#endif
    multiply_rows(plan, first, end, panel);
}

static int64_t tiles_of(const Plan *plan) { return CEIL_DIV(plan->call.rows, plan->height); }

// Blocks of equal height, which fit in the cache unless that leaves under `least` tiles to each.
static void cut_into_blocks(Plan *plan, int64_t row_bytes, int64_t least) {
    int64_t fitting = MIN(MOST_TILES, BLOCK_BYTES / (row_bytes * plan->height));
    plan->block_tiles = CEIL_DIV(tiles_of(plan), CEIL_DIV(tiles_of(plan), MAX(least, fitting)));
}

static Plan plan_in_integers(const Linear *call) {
    int64_t blocks = CEIL_DIV(call->inputs, BLOCK), row_bytes = integer_row_bytes(blocks);
    Plan plan = {*call, .inputs = blocks * BLOCK, .row_size = row_bytes / sizeof(input),
                 .height = INTEGER_ROWS, .across = panels_of(call, 1)};
    if (call->rows <= FEW_ROWS) plan.across = CEIL_DIV(plan.across, 2);
    cut_into_blocks(&plan, row_bytes, 64 / INTEGER_ROWS);
    return plan;
}

// All of a plan but the room for its tiles. The call must have a row.
static Plan plan_for(const Linear *call) {
    if (is_integer(call->quantisation.format)) return plan_in_integers(call);
    Plan plan = {*call, .inputs = CEIL_DIV(call->inputs, DEPTH) * DEPTH, .height = ROWS,
                 .across = panels_of(call, GROUP) / GROUP};
    plan.row_size = plan.inputs;
#if !DOT
    if (is_by_codes(call))
        plan.row_size += CEIL_DIV(call->inputs, call->quantisation.group * STRIP) * STRIP;
#endif
    // Each block widens quantised weights anew, so those take taller blocks.
    int64_t least = call->quantisation.format == PLAIN || is_by_codes(call) ? 4 : 192 / ROWS;
    cut_into_blocks(&plan, plan.inputs * sizeof(input), least);
    return plan;
}

static int64_t blocks_of(const Plan *plan) {
    return CEIL_DIV(tiles_of(plan), plan->block_tiles) * plan->across;
}

// AMX reads whole registers, and so beyond the last row.
static input *room_for_tiles(const Plan *plan) {
    int64_t bytes = plan->call.rows * plan->row_size * sizeof(input);
    return scratch(CALL_SCRATCH, bytes + 2 * AMX_ROWS * 64);
}

void linear(const Linear *call) {
    if (!call->rows) return;
    Plan plan = plan_for(call);
    plan.tiles = room_for_tiles(&plan);
    parallel(interleave, &plan, tiles_of(&plan));
    parallel(multiply_block, &plan, blocks_of(&plan));
}

// The experts' matmuls: one plan for each expert that has rows, and their tasks in one list.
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
    int64_t count = 0, padded_outputs = panels_of(&all.call, GROUP) * PANEL;
    Plan plans[call->experts];
    for (int64_t expert = 0; expert < call->experts; expert++) {
        Linear own = all.call;
        int64_t first = call->starts[expert];
        if (!(own.rows = call->starts[expert + 1] - first)) continue;
        if (own.sources) own.sources += first;
        else own.x += first * own.inputs;
        if (own.bias) own.bias += expert * padded_outputs;
        if (own.quantisation.order) own.quantisation.order += expert * own.inputs;
        if (own.quantisation.balance) own.quantisation.balance += expert * all.inputs;
        int padded = own.quantisation.format == PLAIN || is_integer(own.quantisation.format);
        int64_t inputs = padded ? all.inputs : own.inputs;  // As stored.
        own.weight = skip_outputs(&own.quantisation, own.weight, expert * padded_outputs, inputs);
        own.out += first * own.outputs;
        if (own.updated) own.updated += first, own.updates += 2 * first * own.outputs;
        plans[count] = plan_for(&own);
        plans[count++].tiles = tiles + first * all.row_size;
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
