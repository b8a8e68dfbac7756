// Matmuls with vector instructions: a tile's sums stay in registers while its inputs go by.
#pragma once
#include "linear.h"

// Few rows leave registers free and chains waiting on each other, so they take more panels at once.
#define PANELS_AT(rows) MIN(GROUP, TILE_ROWS / (rows) >= 4 ? 4 : TILE_ROWS / (rows) >= 2 ? 2 : 1)

// What linear_codes_fma.h leaves each of a word's codes multiplied by.
#define PLACE_VALUES ((Strip){1, 0x1p4, 0x1p8, 0x1p12, 0x1p16, 0x1p20, 0x1p24, 1})

// DEPTH inputs of one of a tile's rows. The dot product takes a subnormal number as 0, so it is no
// loss that AVX-512's conversion does too.
INLINE void store_inputs(const Plan *plan, input *step, int64_t rows, int64_t row,
                         const float *from) {
    input *to = step + row * DEPTH;
    Strip strip = *(const Strip *)from;
#if DOT
    if (is_by_codes(&plan->call))  // In the order in which `add_codes` unpacks a word.
        strip = (Strip){from[0], from[4], from[2], from[6], from[1], from[5], from[3], from[7]};
#if AVX512
    _mm_storeu_si128((__m128i *)to, (__m128i)_mm256_cvtneps_pbh(strip));
#else
    for (int i = 0; i < DEPTH; i++) to[i] = narrow(strip[i]);
#endif
#else
    if (is_by_codes(&plan->call)) strip /= PLACE_VALUES;
    *(Strip *)to = strip;
#endif
}

#if DOT
INLINE void add_dot(vec *sum, uvec inputs, uvec weights) {
#if AVX512
    __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(*sum) : "v"(inputs), "v"(weights));
#else
    *sum = multiply_add((vec)(inputs & 0xffff0000), (vec)(weights & 0xffff0000), *sum);
    *sum = multiply_add((vec)(inputs << 16), (vec)(weights << 16), *sum);
#endif
}
#endif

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

// `ahead` is read into the cache meanwhile, `pace` bytes a word: weights that are needed soon.
INLINE void multiply_tile(const Plan *plan, int rows, int panels, int64_t row, int64_t panel,
                          const stored *w, const char *ahead, int64_t pace) {
    int64_t panel_size = plan->inputs * PANEL;
    const input *x = tile_at(plan, row);
    const stored *end = w + panel_size;
    // Its outputs lie far apart, and the next tile would wait for them to be stored.
    const float *out = plan->call.out + panel * (plan->call.gated ? LANES : PANEL);
    UNROLLED for (int r = 0; r < rows; r++)
        __builtin_prefetch(out + (row + r) * plan->call.outputs, 1);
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

INLINE void multiply_rows(const Plan *plan, int64_t first, int64_t end, int64_t from) {
    int64_t whole = (end - first) / ROWS, rest = (end - first) % ROWS;
    int64_t words = plan->inputs / PER_WORD, panel_size = plan->inputs * PANEL;
    int in_memory = plan->call.quantisation.format == PLAIN;  // If not, there is nothing to fetch.
    const stored *w = plan->call.weight;
    w = in_memory ? w + from * panel_size : widened_group(plan, from);

    for (int64_t panel = from; panel < from + GROUP; panel++, w += panel_size) {
        for (int64_t tile = 0; tile < whole; tile++) {
            // The tiles of a panel share the fetching of the next, so memory is read evenly.
            int64_t pace = in_memory * CEIL_DIV(PANEL * 4, whole);
            const char *ahead = (const char *)(w + in_memory * panel_size) + tile * pace * words;
            tile_of_height[ROWS](plan, first + tile * ROWS, panel, w, ahead, pace);
        }
        if (rest && (panel + 1) % PANELS_AT(rest) == 0) {
            int64_t back = PANELS_AT(rest) - 1;
            const stored *own = w - back * panel_size;
            // A lone stream needs a longer lead, and the more so with more rows. These were timed.
            int64_t lead = back ? 1024 : 2048 * MIN(rest, 4);
            const char *ahead = (const char *)own + in_memory * lead;
            tile_of_height[rest](plan, end - rest, panel - back, own, ahead, in_memory * PANEL * 4);
        }
    }
}
