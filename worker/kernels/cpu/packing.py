"""Weights in the panels of linear.c, quantised.h, lookup.h and lora.c."""

import contextlib
import math
import mmap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tokenspool.worker.kernels.layers import Gate, Weight
from tokenspool.worker.kernels.lora import RANK_STEP, Factors, padded, padded_rank
from tokenspool.worker.kernels.quantised import (
    BLOCK,
    INTEGER_FORMATS,
    Format,
    Matrix,
    Quantised,
    rearranged,
)

ARENA_BYTES = 2**28
LINE_BYTES = 64
AMX_DEPTH = 32


class Arena:
    """Memory on huge pages where there are any: a step reads far more than the TLB maps."""

    def __init__(self, block_bytes: int = ARENA_BYTES) -> None:
        """A block goes back to the system once no tensor in it is left."""
        self._block_bytes, self._rest = block_bytes, torch.empty(0, dtype=torch.uint8)

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            # `load_stored` reads from just before its data. A whole line keeps the alignment.
            length = max(size, self._block_bytes) + LINE_BYTES
            memory = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(AttributeError, OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(memory, dtype=torch.uint8, offset=LINE_BYTES)
        taken, self._rest = self._rest[:size], self._rest[size + -size % LINE_BYTES :]
        return taken.view(dtype).view(*shape)


def in_one_block(factors: Mapping[int, Factors]) -> dict[int, Factors]:
    """An adapter's matrices on huge pages of their own, which are freed when it is unloaded."""
    arena = Arena(sum(each.a.nbytes + each.b.nbytes + 2 * LINE_BYTES for each in factors.values()))

    def moved(matrix: Tensor) -> Tensor:
        return arena.allocate(matrix.shape, matrix.dtype).copy_(matrix)

    return {at: Factors(moved(a), moved(b), rank) for at, (a, b, rank) in factors.items()}


class Packer:
    def __init__(
        self, arena: Arena, dtype: torch.dtype, lanes: int, group: int, strip: int
    ) -> None:
        """Outputs are padded to a multiple of `group`, and inputs to one of `strip`."""
        self._arena, self._dtype = arena, dtype
        self._lanes, self._group, self._strip = lanes, group, strip

    def pack(self, matrix: Matrix, bias: Tensor | None, gate: Gate | None) -> Weight:
        outputs = matrix.shape[-2] // (2 if gate else 1)
        if gate:
            alternate = partial(self._alternate, axis=len(matrix.shape) - 2)
            matrix, bias = rearranged(matrix, alternate), None if bias is None else alternate(bias)
        if isinstance(matrix, Tensor):
            words = _pad(matrix, -1, self._strip).to(self._dtype).contiguous().view(torch.int32)
            matrix = self._panels(words, torch.int32)
        elif matrix.format in INTEGER_FORMATS:
            matrix = self._in_blocks(matrix)
        else:
            if self._is_looked_up(matrix):
                codes = self._lookup_panels(matrix.codes)
            else:
                codes = self._panels(matrix.codes.contiguous().view(torch.int32), torch.int32)
            zeros = None if matrix.zeros is None else self._panels(matrix.zeros, torch.uint8)
            scales = self._panels(matrix.scales, torch.float32)
            matrix = replace(matrix, codes=codes, scales=scales, zeros=zeros)
        if bias is not None:
            bias = _pad(bias.float(), -1, self._group).contiguous()
        return Weight(matrix, bias, outputs, gate)

    def pack_factors(self, a: Tensor, b: Tensor) -> Factors:
        per_word = 4 // self._dtype.itemsize

        def panels(matrix: Tensor) -> Tensor:
            words = matrix.unflatten(-1, (-1, per_word)).unflatten(-3, (-1, self._lanes))
            words = words.transpose(-3, -2)
            return torch.empty(words.shape, dtype=self._dtype).copy_(words)

        both = padded(a, RANK_STEP, per_word), padded(b, self._lanes, RANK_STEP)
        return Factors(panels(both[0]), panels(both[1]), padded_rank(b.shape[-1]))

    def _in_blocks(self, matrix: Quantised) -> Quantised:
        """With a scale for each block, and bytes made unsigned."""
        codes = _pad(matrix.codes, -1, BLOCK // matrix.format.per_byte).contiguous()
        firsts = torch.arange(0, codes.shape[-1] * matrix.format.per_byte, BLOCK)
        scales = self._panels(matrix.scales[..., firsts // matrix.group], torch.float32)
        words = self._panels(codes.view(torch.int32), torch.int32)
        if matrix.format is Format.INT8:
            words.view(torch.uint8).bitwise_xor_(128)
        return replace(matrix, group=BLOCK, codes=words, scales=scales)

    def _alternate(self, both: Tensor, axis: int) -> Tensor:
        """From all gates and then all ups, to a vector of each in turn, as a gated panel has."""
        halves = [_pad(half, axis, self._lanes) for half in both.chunk(2, axis)]
        vectors = [half.unflatten(axis, (-1, self._lanes)) for half in halves]
        return torch.stack(vectors, axis + 1).flatten(axis, axis + 2)

    def _panels(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """From [output, item] to [panel, item, output in the panel]."""
        panels = _pad(rows, -2, self._group).unflatten(-2, (-1, 2 * self._lanes)).mT
        return self._arena.allocate(panels.shape, dtype).copy_(panels)

    def _is_looked_up(self, matrix: Quantised) -> bool:
        """Whether lookup.h widens this matrix. The C side applies the same rule."""
        whole_steps = math.gcd(matrix.group, matrix.shape[-1]) % AMX_DEPTH == 0
        return self._strip == AMX_DEPTH and matrix.format.per_byte == 2 and whole_steps

    def _lookup_panels(self, codes: Tensor) -> Tensor:
        """A byte that held two inputs of one output comes to hold one input of two outputs."""
        even, odd = _pad(codes, -2, self._group).unflatten(-2, (-1, 2)).unbind(-2)
        pairs = torch.stack([even & 15 | odd << 4, even >> 4 | odd & 240], -1).flatten(-2)
        # [panel, four outputs, byte, step, input] -> [panel, step, four outputs, input, byte]
        words = pairs.unflatten(-1, (-1, AMX_DEPTH)).unflatten(-3, (-1, self._lanes // 2, 2))
        panels = words.movedim(-2, -4).transpose(-2, -1)
        return self._arena.allocate(panels.shape, torch.uint8).copy_(panels)


def _pad(tensor: Tensor, axis: int, multiple: int) -> Tensor:
    """Add zeros up to a `multiple` along an axis. A tensor that needs none is not copied."""
    missing, later_axes = -tensor.shape[axis] % multiple, tensor.ndim - 1 - axis % tensor.ndim
    return functional.pad(tensor, [0, 0] * later_axes + [0, missing]) if missing else tensor
