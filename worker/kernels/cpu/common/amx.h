// Intel's AMX: eight registers, each a matrix of up to 16 rows by 64 bytes, and their product.
//
// A row of the result depends only on the same row of the left factor. So the rows that a small
// batch leaves over may hold anything, and a row has the same bits wherever in a register it lies.
#pragma once
#include "vector.h"

#define AMX_ROWS 16
#define AMX_DEPTH 32  // So many bf16 inputs fill a row of the left factor.

// The shapes of the registers. They belong to the thread, where PyTorch may also set them, so every
// task sets them again.
typedef struct {
    _Alignas(64) uint8_t palette;
    uint8_t reserved[15];
    uint16_t bytes[16];
    uint8_t rows[16];
} Shapes;

#define WHOLE_REGISTERS {1, .bytes = {[0 ... 7] = 64}, .rows = {[0 ... 7] = AMX_ROWS}}

// Tests bring an emulation of these, for processors without AMX.
#ifndef AMX_LOAD
// The right factor has a row for each two inputs, and in it a word of both for each of 16 outputs.
#define AMX_ADD_PRODUCT(sums, left, right) \
    __asm__ volatile("tdpbf16ps %%tmm" #right ", %%tmm" #left ", %%tmm" #sums ::)
// Signed bytes on the left, and unsigned ones on the right, four to a word.
#define AMX_ADD_BYTES(sums, left, right) \
    __asm__ volatile("tdpbsud %%tmm" #right ", %%tmm" #left ", %%tmm" #sums ::)
#define AMX_ZERO(which) __asm__ volatile("tilezero %%tmm" #which ::)
#define AMX_LOAD(which, from, stride)                                                       \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #which ::"r"(from), "r"((int64_t)(stride)) \
                     : "memory")
// For what is read once, and should not push other data out of the L1 cache.
#define AMX_STREAM(which, from, stride)                                                       \
    __asm__ volatile("tileloaddt1 (%0,%1,1), %%tmm" #which ::"r"(from), "r"((int64_t)(stride)) \
                     : "memory")
#define AMX_STORE(which, to, stride)                                                           \
    __asm__ volatile("tilestored %%tmm" #which ", (%0,%1,1)" ::"r"(to), "r"((int64_t)(stride)) \
                     : "memory")

INLINE void amx_shape(const Shapes *shapes) { __asm__ volatile("ldtilecfg %0" ::"m"(*shapes)); }
#endif

#if AMX
INLINE void store_narrowed(stored *to, vec x) {
    _mm256_storeu_si256((__m256i *)to, (__m256i)_mm512_cvtneps_pbh(x));
}
#endif
