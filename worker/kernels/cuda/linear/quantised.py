"""Widening a tile of quantised weights in registers, on its way into a matmul or a buffer."""

import math

import torch
import triton.language as tl
from torch import Tensor

from tokenspool.worker.kernels.cuda.jit import blocks, jit
from tokenspool.worker.kernels.quantised import Format, Matrix, Quantised

FP8, INT4, INT8 = (tl.constexpr(each.value) for each in (Format.FP8, Format.INT4, Format.INT8))
DECODED_TILE = 16, 256  # The outputs and the inputs that one program of `decoded` takes.


def arguments_for(matrix: Matrix, depth: int) -> tuple[tuple[Tensor | None, ...], tuple[int, ...]]:
    """The matrix or its codes, its scales and its zeros; and `FORMAT`, `GROUP` and `RUN`."""
    if isinstance(matrix, Tensor):
        return (matrix, None, None), (0, 0, 0)
    kind = matrix.format.value, matrix.group, math.gcd(matrix.group, depth)
    return (matrix.codes, matrix.scales, matrix.zeros), kind


def order_of(matrix: Matrix) -> Tensor | None:
    return None if isinstance(matrix, Tensor) else matrix.order


def decoded(matrix: Quantised, dtype: torch.dtype) -> Tensor:
    """The matrix in `dtype`, with its columns in the order of its codes."""
    (outputs, inputs), (height, depth) = matrix.shape, DECODED_TILE
    tensors, kind = arguments_for(matrix, depth)
    out = matrix.codes.new_empty(outputs, inputs, dtype=dtype)
    _decode[blocks(outputs, height), blocks(inputs, depth)](
        *tensors, out, inputs, outputs, height, depth, *kind
    )
    return out


@jit("outputs")
def _decode(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    inputs: tl.int32,
    outputs: tl.int32,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    output = tl.program_id(0).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    start = tl.program_id(1) * DEPTH
    values = widened(
        codes, scales, zeros, tl.minimum(output, outputs - 1), start, inputs,
        OUTPUTS, DEPTH, FORMAT, GROUP, RUN,
    )  # fmt: skip
    at = start + tl.arange(0, DEPTH)[None, :]
    tl.store(out + output * inputs + at, values, (output < outputs) & (at < inputs))


@jit()
def widened(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    output: tl.tensor,  # [OUTPUTS, 1] rows of the matrix
    start: tl.int32,
    inputs: tl.int32,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,  # So many inputs of a tile are always in one group.
) -> tl.tensor:
    """Float32 [OUTPUTS, DEPTH], for the inputs from `start` on. Past the last, it is 0."""
    # A small float's bits, moved into a float16, are its value over a power of two. That holds for
    # subnormal ones too, and needs no FP8 instruction, which Ampere lacks.
    if FORMAT == FP8 or FORMAT == INT8:  # noqa: SIM109 (Triton has no `in`.)
        at = start + tl.arange(0, DEPTH)[None, :]
        code = tl.load(codes + output * inputs + at, at < inputs, 0).to(tl.uint16)
        if FORMAT == INT8:
            values = code.to(tl.int8).to(tl.float32)
        else:
            values = _as_float16((code & 127) << 7 | (code & 128) << 8) * 256
    else:
        at = start // 2 + tl.arange(0, DEPTH // 2)[None, :]
        pairs = tl.load(codes + output * (inputs // 2) + at, at < inputs // 2, 0)
        code = tl.interleave(pairs & 15, pairs >> 4).to(tl.uint16)
        if FORMAT == INT4:
            values = code.to(tl.float32)
        else:
            values = _as_float16((code & 7) << 9 | (code & 8) << 12) * 16384

    first = start + RUN * tl.arange(0, DEPTH // RUN)[None, :]
    group, there = output * tl.cdiv(inputs, GROUP) + first // GROUP, first < inputs
    runs = tl.reshape(values, (OUTPUTS, DEPTH // RUN, RUN))
    if zeros is not None:
        runs -= tl.load(zeros + group, there, 0).to(tl.float32)[:, :, None]
    runs *= tl.load(scales + group, there, 0.0).to(tl.float32)[:, :, None]
    return tl.reshape(runs, (OUTPUTS, DEPTH))


@jit()
def _as_float16(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
