"""A quantised matmul's inner loop for a few rows, whose time all goes on decoding the weights.

Four things keep that short:

- The weights are the matrix instruction's left side, which it takes from registers.
- Shifts and masks on a 32-bit word of codes make two 16-bit floats at once. The two are half a
  word apart, so the inputs are put in that order too.
- Those floats are too small by a power of two, which is made up for in the sums.
- The scale and the zero of a group are applied to its sums, and not to each of its weights.

So its sums are rounded otherwise than those of `multiply_tile`, and `exact` does without it.
"""

import triton.language as tl

from tokenspool.worker.kernels.cuda.jit import jit
from tokenspool.worker.kernels.cuda.linear.quantised import FP8, INT4


@jit()
def multiply_few_rows(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row: tl.tensor,  # [ROWS, 1] of x
    live: tl.tensor,  # [ROWS, 1] whether there is such a row
    output: tl.tensor,  # [1, COLUMNS] rows of the matrix, all of which exist
    inputs: tl.int32,  # A multiple of DEPTH.
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """Float32 [ROWS, COLUMNS]. The programs along the grid's second axis share out the inputs."""
    dtype: tl.constexpr = x.dtype.element_ty
    BITS: tl.constexpr = 8 if FORMAT == FP8 else 4
    WORDS: tl.constexpr = RUN * BITS // 32
    # Read as `dtype`, the bits of a code give its value over this. For an integer they are the
    # last bits of a subnormal number. In bfloat16 the products would underflow, so the inputs are
    # raised, for which any under 10**19 has room.
    OWN_BIAS: tl.constexpr = 7 if FORMAT == FP8 else 1 - dtype.fp_mantissa_width * (FORMAT == INT4)
    TOO_SMALL: tl.constexpr = 2.0 ** (dtype.exponent_bias - OWN_BIAS)
    RAISE: tl.constexpr = 2.0**64 if dtype == tl.bfloat16 else 1

    steps, output = inputs // DEPTH, output.to(tl.int64).T
    left = codes.to(tl.pointer_type(tl.uint32)) + output * steps * (DEPTH * BITS // 32)
    left += tl.arange(0, WORDS)[None, :]  # [COLUMNS, WORDS]
    right = x + row.to(tl.int64) * inputs + tl.arange(0, RUN)[None, :]  # [ROWS, RUN]
    groups = tl.cdiv(inputs, GROUP)
    first_step = tl.program_id(1) * steps // tl.num_programs(1)
    next_group = output * groups + first_step * DEPTH // GROUP
    next_scale, next_zero = _scale_and_zero(scales, zeros, next_group)

    sums = tl.full((COLUMNS, ROWS), 0.0, tl.float32)
    for step in range(first_step, (tl.program_id(1) + 1) * steps // tl.num_programs(1)):
        for nth in tl.static_range(DEPTH // RUN):
            run = step * (DEPTH // RUN) + nth
            # These are too small for Triton to fetch ahead, as it does the codes and the inputs.
            scale, zero = next_scale.to(tl.float32), next_zero.to(tl.float32)
            group = (run + 1) // (GROUP // RUN)
            if nth == DEPTH // RUN - 1:
                group = tl.minimum(group, groups - 1)
            next_scale, next_zero = _scale_and_zero(scales, zeros, output * groups + group)

            a = tl.load(right + run * RUN, live, 0.0)
            paired = a.reshape(ROWS, WORDS, 2, 16 // BITS).permute(0, 3, 1, 2).reshape(ROWS, RUN)
            if RAISE != 1:
                paired *= tl.full((), RAISE, dtype)
            pairs = _as_pairs(tl.load(left + run * WORDS), FORMAT, BITS, dtype.fp_mantissa_width)
            halves = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
            weights = halves.reshape(COLUMNS, RUN).to(dtype, bitcast=True)
            products = tl.dot(weights, paired.T)
            if zeros is not None:
                products -= zero * (tl.sum(a.to(tl.float32), 1) * (RAISE / TOO_SMALL))[None, :]
            sums += products * scale
    return sums.T * (TOO_SMALL / RAISE)


@jit()
def _scale_and_zero(scales: tl.tensor, zeros: tl.tensor, group: tl.tensor) -> tl.tensor:
    zero = tl.full((), 0, tl.uint8) if zeros is None else tl.load(zeros + group)
    return tl.load(scales + group), zero


@jit()
def _as_pairs(
    words: tl.tensor, FORMAT: tl.constexpr, BITS: tl.constexpr, MANTISSA: tl.constexpr
) -> tl.tensor:
    """From [COLUMNS, WORDS] to [COLUMNS, the codes in half a word, WORDS], two floats in each."""
    BOTH: tl.constexpr = 0x10001  # Times this, a constant is in both halves of a word.
    words, place = words[:, None, :], tl.arange(0, 16 // BITS)[None, :, None].to(tl.uint32) * BITS
    if FORMAT == INT4:
        pairs = words >> place & 15 * BOTH
    else:  # The sign goes to the top, and the other bits to where the two mantissas start alike.
        OWN_MANTISSA: tl.constexpr = 3 if FORMAT == FP8 else 1
        top, unsigned = words << 16 - BITS - place, (0x7F00 if FORMAT == FP8 else 0x7000) * BOTH
        pairs = top & 0x8000 * BOTH | (top & unsigned) >> 16 - BITS + OWN_MANTISSA - MANTISSA
    return pairs
