"""LoRA in two launches: each row through its adapter's A, and then through its B.

A tile is some consecutive rows, and a program goes through the adapters that they have. Each time,
it multiplies the whole tile and keeps only that adapter's rows. In a prompt a tile has one adapter,
so nothing is wasted, and a step of decodes waits for memory anyway. So the rows need no sorting,
and one graph serves any mix of adapters.

Tiles have one shape, so a row has the same bits in any batch.
"""

import math
from itertools import pairwise

import torch
import triton.language as tl
from torch import Tensor

from tokenspool.worker.kernels.cuda.jit import blocks, jit, only_if, power_of_two
from tokenspool.worker.kernels.layers import Routes, Weight
from tokenspool.worker.kernels.lora import RANK_STEP

ROWS, RANKS = tl.constexpr(16), tl.constexpr(RANK_STEP)
DEPTH_BYTES, COLUMNS = 512, 256
# Up to this many rows, each adapter of a tile has programs of its own. With more, the tiles alone
# fill the device, and the spare programs would only have to be started and ended.
FEW_ROWS = 1024


def add_lora(
    x: Tensor, weight: Weight, adapters: Tensor, routes: Routes | None, out: Tensor
) -> None:
    lora, rows = weight.lora, len(out)
    assert lora
    experts = weight.matrix.shape[0] if routes else 1
    owners, starts = (routes.rows, routes.starts) if routes else (None, None)
    low = torch.empty(
        rows, lora.projections, lora.table.most_rank, dtype=lora.table.dtype, device=out.device
    )
    table = lora.entries, lora.entries.stride(0), lora.projections, low.shape[2]
    shared = adapters, owners, starts, rows, low, *table, experts, power_of_two(experts)
    tiles, turns = blocks(rows, ROWS.value), ROWS.value if rows <= FEW_ROWS else 1

    inputs = x.shape[1] if x.ndim == 2 else weight.all_outputs
    how = bool(routes and weight.gate), x.ndim == 1, DEPTH_BYTES // low.itemsize
    _shrink[tiles, lora.projections, turns](*shared, x, inputs, *how)
    across = blocks(max(last - first for first, last in pairwise(lora.edges)), COLUMNS)
    _expand[tiles, lora.projections * across, turns](
        *shared,
        lora.device_edges,
        out,
        out.shape[1],
        float(weight.scale),
        COLUMNS,
        math.gcd(16, *lora.edges),
    )


@jit()
def _tile(
    adapters: tl.tensor,
    owners: tl.tensor,
    starts: tl.tensor,
    rows: tl.int32,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """This program's rows, the token of each, its key, and its key's number among the tile's.

    A key names an adapter and an expert. The number is given only at a key's first row, from 1.
    """
    index = tl.arange(0, ROWS)
    row = tl.program_id(0) * ROWS + index
    live = row < rows
    owner = row if owners is None else tl.load(owners + row, live, 0)
    key = tl.load(adapters + owner, live, 0) * EXPERTS
    if starts is not None:
        every = tl.arange(0, WIDTH)
        ends = tl.load(starts + every + 1, every < EXPERTS, rows)
        key += tl.sum((ends[None, :] <= row[:, None]).to(tl.int32), 1)
    key = tl.where(live, key, -1)
    repeats = (key[:, None] == key[None, :]) & (index[None, :] < index[:, None])
    is_first = (live & (tl.sum(repeats.to(tl.int32), 1) == 0)).to(tl.int32)
    return row.to(tl.int64), owner.to(tl.int64), key, tl.cumsum(is_first, 0) * is_first


@jit()
def _matrix_at(address: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(like.dtype.element_ty)), 16)


@jit("adapters", "rows", "table", "x")
def _shrink(
    adapters: tl.tensor,
    owners: tl.tensor,
    starts: tl.tensor,
    rows: tl.int32,
    low: tl.tensor,  # [rows, PROJECTIONS, MOST_RANK]
    table: tl.tensor,
    SLOT_WORDS: tl.constexpr,
    PROJECTIONS: tl.constexpr,
    MOST_RANK: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    x: tl.tensor,
    INPUTS: tl.constexpr,
    BY_OWNER: tl.constexpr,
    EMBEDDING: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row, owner, keys, numbers = _tile(adapters, owners, starts, rows, EXPERTS, WIDTH)
    source, projection = (owner if BY_OWNER else row)[:, None], tl.program_id(1)
    depth, some = tl.arange(0, DEPTH), tl.arange(0, RANKS)[None, :]
    for nth in range(tl.program_id(2), tl.max(numbers), tl.num_programs(2)):
        key = tl.sum(tl.where(numbers == nth + 1, keys, 0))
        entry, own = table + key // EXPERTS * SLOT_WORDS + projection * 3, (keys == key)[:, None]
        rank = tl.load(entry + 2)
        for first in range(0, rank, RANKS):
            a = _matrix_at(entry, low) + (key % EXPERTS * rank + first + some) * INPUTS
            if EMBEDDING:
                sums = tl.load(a + tl.load(x + source, own, 0)).to(tl.float32)
            else:
                sums = tl.full((ROWS, RANKS), 0.0, tl.float32)
                aligned = tl.multiple_of(x, 16) + source * INPUTS
                for start in range(0, INPUTS, DEPTH):
                    inside = start + depth < INPUTS
                    left = tl.load(aligned + start + depth[None, :], own & inside[None, :], 0.0)
                    right = tl.load(a + start + depth[:, None], inside[:, None], 0.0)
                    sums = tl.dot(left, right, sums, input_precision="ieee")
            at = (row[:, None] * PROJECTIONS + projection) * MOST_RANK + first + some
            tl.store(low + at, sums, own)


@jit("adapters", "rows", "table")
def _expand(
    adapters: tl.tensor,
    owners: tl.tensor,
    starts: tl.tensor,
    rows: tl.int32,
    low: tl.tensor,
    table: tl.tensor,
    SLOT_WORDS: tl.constexpr,
    PROJECTIONS: tl.constexpr,
    MOST_RANK: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    edges: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    scale: tl.float32,
    COLUMNS: tl.constexpr,
    ALIGNMENT: tl.constexpr,  # Of the edges, which lets several columns be stored at once.
) -> None:
    projection, block = tl.program_id(1) % PROJECTIONS, tl.program_id(1) // PROJECTIONS
    first_output = tl.multiple_of(tl.load(edges + projection), ALIGNMENT)
    outputs = tl.multiple_of(tl.load(edges + projection + 1), ALIGNMENT) - first_output
    if block * COLUMNS >= outputs:
        return
    row, _, keys, numbers = _tile(adapters, owners, starts, rows, EXPERTS, WIDTH)
    column, some = block * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, RANKS)
    own_low = low + (row[:, None] * PROJECTIONS + projection) * MOST_RANK + some[None, :]
    for nth in range(tl.program_id(2), tl.max(numbers), tl.num_programs(2)):
        key = tl.sum(tl.where(numbers == nth + 1, keys, 0))
        entry, own = table + key // EXPERTS * SLOT_WORDS + projection * 3, (keys == key)[:, None]
        rank = tl.multiple_of(tl.load(entry + 2), RANKS)
        b = _matrix_at(entry + 1, low) + (key % EXPERTS * outputs + column) * rank + some[:, None]
        sums = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
        for first in range(0, rank, RANKS):
            left, right = (
                tl.load(own_low + first, own, 0.0),
                tl.load(b + first, column < outputs, 0.0),
            )
            sums = tl.dot(left, right, sums, input_precision="ieee")
        at = out + row[:, None] * OUTPUTS + first_output + column
        changed = only_if(rank > 0, own & (column < outputs))
        tl.store(at, tl.load(at, changed, 0.0).to(tl.float32) + sums * scale, changed)
