"""Matrices of 8-bit or 4-bit codes, in the one form that every checkpoint's scheme is read into.

A matmul decodes each weight just before it is used. So the result is that of the dequantised
matrix, to within the dtype's rounding, in less memory. The exception is a CPU with INT8 or LEVELS4:
it quantises the activations too, and multiplies in integers.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import reduce
from operator import itemgetter

import torch
from torch import Tensor

# Inputs and groups come in multiples of this, which is how many 4-bit codes fill a 32-bit word.
ALIGNMENT = 8
_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_LEVELS = (-127, -96, -75, -58, -43, -30, -17, -5, 7, 19, 32, 45, 60, 77, 97, 123)
BLOCK = 64  # Integer matmuls take this many inputs at a time.


class Format(IntEnum):
    """What a code stands for. The C and the Triton kernels know these by number."""

    FP8 = 1  # A sign, 4 bits of exponent and 3 of mantissa.
    INT4 = 2  # 0 to 15, less the group's zero.
    FP4 = 3  # A sign, 2 bits of exponent and 1 of mantissa, as in MXFP4.
    INT8 = 4  # -128 to 127.
    LEVELS4 = 5  # One of 16 bytes, for `--quantize int4`.

    @property
    def per_byte(self) -> int:
        return 1 if self in (Format.FP8, Format.INT8) else 2


INTEGER_FORMATS = Format.INT8, Format.LEVELS4  # A CPU multiplies by these in integers.


@dataclass(frozen=True, slots=True)
class Quantised:
    """A weight is its code's value times its group's scale. Experts have one more axis in front."""

    format: Format
    group: int  # How many consecutive inputs share a scale. The last group may be shorter.
    codes: Tensor  # [outputs, bytes] uint8. Of two codes in a byte, the first is in the low bits.
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None = None  # [outputs, groups] uint8, for INT4
    # [inputs] int32: which input each column of codes belongs to, if they are not in order.
    order: Tensor | None = None
    # [inputs] float32, from `--quantize`. With it, the codes are those of a balanced and rotated
    # matrix, whose inputs are padded to whole blocks. cpu/integers/blocks.h describes that.
    balance: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.codes.shape[:-1], self.codes.shape[-1] * self.format.per_byte])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Quantised":
        zeros = None if self.zeros is None else change(self.zeros)
        return replace(self, codes=change(self.codes), scales=change(self.scales), zeros=zeros)


Matrix = Tensor | Quantised


def rearranged(matrix: Matrix, change: Callable[[Tensor], Tensor]) -> Matrix:
    """`change` may move, drop or add outputs, and must leave the last axis alone."""
    return change(matrix) if isinstance(matrix, Tensor) else matrix.map(change)


def in_slices(matrix: Matrix, weights: int) -> Iterator[tuple[slice, Matrix]]:
    """Runs of outputs that have about so many `weights` each, with their part of the matrix."""
    outputs, inputs = matrix.shape
    each = max(weights // inputs // 128, 1) * 128  # So that every slice starts aligned.
    for own in (slice(first, first + each) for first in range(0, outputs, each)):
        yield own, rearranged(matrix, itemgetter(own))


def kind_of(matrix: Matrix) -> tuple[Format, int, torch.dtype, bool] | None:
    """Two matrices of one kind and shape run the same code."""
    if isinstance(matrix, Tensor):
        return None
    return matrix.format, matrix.group, matrix.scales.dtype, matrix.order is not None


def can_join(matrices: Sequence[Matrix]) -> bool:
    """Whether they can be one matrix, and stay as they are stored."""
    orders = [m.order for m in matrices if isinstance(m, Quantised) and m.order is not None]
    return len({*map(kind_of, matrices)}) == 1 and all(orders[0].equal(each) for each in orders)


def joined(matrices: Sequence[Matrix]) -> Matrix:
    """Concatenate matrices along their outputs. Those that are not alike are dequantised."""
    if len(matrices) == 1:
        return matrices[0]
    if isinstance(matrices[0], Tensor) or not can_join(matrices):
        return torch.cat([*map(dequantised, matrices)])
    return _combined([each for each in matrices if isinstance(each, Quantised)], torch.cat)


def stacked(matrices: Sequence[Matrix]) -> Matrix:
    """Experts' matrices along a new first axis. Those that are not alike are dequantised."""
    parts = [each for each in matrices if isinstance(each, Quantised)]
    if len(parts) < len(matrices) or len({(each.format, each.group) for each in parts}) > 1:
        return torch.stack([*map(dequantised, matrices)])
    whole = _combined(parts, torch.stack)
    if all(each.order is None for each in parts):
        return whole
    # An expert that met no token during calibration keeps its inputs in order.
    plain = torch.arange(whole.shape[-1], dtype=torch.int32, device=whole.codes.device)
    return replace(whole, order=torch.stack([plain if p.order is None else p.order for p in parts]))


def expert_of(matrix: Matrix, index: int) -> Matrix:
    if isinstance(matrix, Tensor):
        return matrix[index]
    order = None if matrix.order is None else matrix.order[index]
    return replace(matrix.map(lambda each: each[index]), order=order)


def dequantised(matrix: Matrix) -> Tensor:
    """Decode a quantised matrix to float32. A plain one is returned as it is."""
    if isinstance(matrix, Tensor):
        return matrix

    def for_each_input(by_group: Tensor) -> Tensor:
        return by_group.float().repeat_interleave(matrix.group, -1)[..., : matrix.shape[-1]]

    if matrix.format is Format.FP8:
        values = matrix.codes.view(torch.float8_e4m3fn).float()
    elif matrix.format is Format.INT8:
        values = matrix.codes.view(torch.int8).float()
    elif matrix.format is Format.LEVELS4:
        values = torch.tensor(_LEVELS, dtype=torch.float32)[nibbles_of(matrix.codes).int()]
    elif matrix.format is Format.FP4:
        table = torch.tensor(_FP4_VALUES, device=matrix.codes.device)
        values = torch.cat([table, -table])[nibbles_of(matrix.codes).int()]
    else:
        assert matrix.zeros is not None
        values = nibbles_of(matrix.codes).float() - for_each_input(matrix.zeros)
    values *= for_each_input(matrix.scales)
    if matrix.balance is not None:
        unrotated: Tensor = (values.unflatten(-1, (-1, BLOCK)) @ _hadamard()).flatten(-2)
        return unrotated * matrix.balance.unsqueeze(-2)
    if matrix.order is None:
        return values
    return values.scatter(-1, matrix.order.long().unsqueeze(-2).expand_as(values), values)


def _hadamard() -> Tensor:
    two = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    return reduce(torch.kron, [two] * (BLOCK.bit_length() - 1))


def nibbles_of(packed: Tensor) -> Tensor:
    """The 4-bit parts of integers of any size, lowest first, along the last axis."""
    pairs = packed.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def bytes_of(nibbles: Tensor) -> Tensor:
    return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).contiguous()


def _combined(parts: list[Quantised], how: Callable[[list[Tensor]], Tensor]) -> Quantised:
    zeros = [each.zeros for each in parts if each.zeros is not None]
    codes, scales = how([each.codes for each in parts]), how([each.scales for each in parts])
    return replace(parts[0], codes=codes, scales=scales, zeros=how(zeros) if zeros else None)
