// The integer step of each instruction set: 8 signed inputs times 8 weights of each output.
//
// A word has four weights of one output, each stored plus 128. Sums are exact, so all of these give
// the same result.
#pragma once
#include "blocks.h"

#if AVX512 && defined(__AVX512BW__)
#define X86(operation) _mm512_##operation
typedef __m512i native;
#elif AVX2
#define X86(operation) _mm256_##operation
typedef __m256i native;
#endif

#if AVX512 && defined(__AVX512VNNI__)
#define VNNI _mm512_dpbusd_epi32
#elif AVX2 && defined(__AVXVNNI__)
#define VNNI _mm256_dpbusd_avx_epi32
#elif defined(__ARM_FEATURE_DOTPROD) && LANES == 4
#define SDOT 1
#endif

// What each product's weight is too large by. Arm has no unsigned side, so it takes that off first.
#if SDOT
#define EXCESS 0
#else
#define EXCESS 128
#endif

// Have a vector in a register here. Otherwise GCC regroups sums and repeats loads, which is slower.
#ifdef X86
#define KEEP(vector) ({ __asm__ volatile("" : "+v"(vector)); })
#else
#define KEEP(vector) (void)0
#endif

// A vector of outputs' weights, for the first four inputs of a strip and for the last four.
typedef struct { uvec first, last; } Weights;

INLINE uvec four_inputs(const int8_t *from) {
    uint32_t word;
    memcpy(&word, from, 4);
    return word + (uvec){0};
}

// For any other processor. Inlined into every step of a tile, these take minutes to compile.
#define CALLED __attribute__((noinline, unused)) static

CALLED void look_up_plainly(uint8_t *codes, const uint8_t *table) {
    for (int i = 0; i < 4 * LANES; i++) codes[i] = table[codes[i]];
}

CALLED void add_plainly(ivec *sum, const Weights *w, uint64_t inputs) {
    for (int shift = 0; shift < 32; shift += 8)
        *sum += (ivec)(w->first >> shift & 255) * (int8_t)(inputs >> shift) +
                (ivec)(w->last >> shift & 255) * (int8_t)(inputs >> (32 + shift));
}

// Each byte is a 4-bit code.
INLINE uvec levels_of(uvec codes) {
    static const int8_t levels[64] = {LEVELS, LEVELS, LEVELS, LEVELS};
    uvec table = *(const uvec *)levels ^ 0x80808080;
#ifdef X86
    return (uvec)X86(shuffle_epi8)((native)table, (native)codes);
#elif defined(__aarch64__) && LANES == 4
    return (uvec)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes);
#else
    look_up_plainly((uint8_t *)&codes, (const uint8_t *)&table);
    return codes;
#endif
}

// A strip of 4-bit codes is one word, whose even inputs count as the first four.
INLINE Weights load_weights(const uvec *from, int nibbles) {
    if (!nibbles) return (Weights){from[0], from[2]};
    return (Weights){levels_of(*from & 0x0f0f0f0f), levels_of(*from >> 4 & 0x0f0f0f0f)};
}

INLINE void add_strip(ivec *sum, Weights w, uvec first, uvec last) {
#ifdef VNNI
    *sum = (ivec)VNNI((native)*sum, (native)w.first, (native)first);
    *sum = (ivec)VNNI((native)*sum, (native)w.last, (native)last);
#elif defined(X86)
    // Four products are added in 16 bits. `quantise_block` sees to it that they fit.
    native halves = X86(add_epi16)(X86(maddubs_epi16)((native)w.first, (native)first),
                                   X86(maddubs_epi16)((native)w.last, (native)last));
    *sum += (ivec)X86(madd_epi16)(halves, X86(set1_epi16)(1));
#elif SDOT
    *sum = vdotq_s32(*sum, (int8x16_t)(w.first ^ 0x80808080), (int8x16_t)first);
    *sum = vdotq_s32(*sum, (int8x16_t)(w.last ^ 0x80808080), (int8x16_t)last);
#else
    add_plainly(sum, &w, first[0] | (uint64_t)last[0] << 32);
#endif
    KEEP(*sum);
}
