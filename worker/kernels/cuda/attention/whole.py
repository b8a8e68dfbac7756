"""An encoder's attention. Tiles start at a sequence's own first row, so its bits are its own."""

import triton.language as tl
from torch import Tensor

from tokenspool.worker.kernels.cuda.attention.kernel import add_block, scores_of
from tokenspool.worker.kernels.cuda.jit import INFINITY, blocks, jit, power_of_two
from tokenspool.worker.kernels.layers import Attention


def attend_whole(
    qkv: Tensor, attention: Attention, starts: Tensor, longest: int, out: Tensor
) -> None:
    width = max(power_of_two(attention.head_size), 16)
    tile = 64 if width * qkv.element_size() <= 256 else 32  # To fit in shared memory.
    _attend_whole[len(starts) - 1, blocks(longest, tile), attention.heads](
        *(qkv, starts, out, attention.scale, attention.heads, attention.head_size, width, tile),
        num_stages=2,
    )


@jit("starts")
def _attend_whole(
    qkv: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    scale: tl.float32,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    first = tl.load(starts + tl.program_id(0))
    length = tl.load(starts + tl.program_id(0) + 1) - first
    if tl.program_id(1) * TILE < length:
        query, column = tl.program_id(1) * TILE + tl.arange(0, TILE), tl.arange(0, WIDTH)[None, :]
        in_head = tl.program_id(2) * SIZE + column
        head = qkv + first.to(tl.int64) * (3 * HEADS * SIZE) + in_head
        live = (query < length)[:, None] & (column < SIZE)
        q = tl.load(head + query[:, None] * (3 * HEADS * SIZE), live, 0.0)
        best, total = tl.full([TILE], -INFINITY, tl.float32), tl.zeros([TILE], tl.float32)
        mixed = tl.zeros([TILE, WIDTH], tl.float32)
        for start in range(0, length, TILE):
            key = start + tl.arange(0, TILE)
            at, seen = (
                head + key[:, None] * (3 * HEADS * SIZE),
                (key < length)[:, None] & (column < SIZE),
            )
            k, v = tl.load(at + HEADS * SIZE, seen, 0.0), tl.load(at + 2 * HEADS * SIZE, seen, 0.0)
            scores = tl.where((key < length)[None, :], scores_of(q, k, scale, 0.0), -INFINITY)
            best, total, mixed = add_block(best, total, mixed, scores, v)
        rows = (first + query).to(tl.int64)[:, None]
        tl.store(out + rows * (HEADS * SIZE) + in_head, mixed / total[:, None], live)
