"""Mixtures of experts: the choice, one matmul for all experts, and the sum of what they give.

Only the number of rows shapes a launch. Which expert has how many is data on the device, so the
host never waits for it, and one graph serves any routing.
"""

import torch
import triton.language as tl
from torch import Tensor

from tokenspool.worker.kernels.cuda.jit import INFINITY, blocks, jit, power_of_two
from tokenspool.worker.kernels.cuda.matmul import DEPTH_BYTES, NARROW, WIDE, Tile, multiply_tile
from tokenspool.worker.kernels.cuda.quantised import arguments_for, order_of
from tokenspool.worker.kernels.layers import Routes, Routing, Weight

SORT_BLOCK, MIX_BLOCK = 2048, 1024
# For a few rows an expert. It may round differently from taller tiles, so `exact` does without.
SHORT = Tile(16, 64, warps=4, stages=6)


def route(scores: Tensor, routing: Routing, out: Routes) -> None:
    rows, (experts, chosen, normalised) = scores.shape[0], routing
    widths = power_of_two(experts), power_of_two(chosen)
    _choose[rows,](
        scores, out.experts, out.shares, experts, chosen, *widths, normalised, num_warps=1
    )
    _sort[experts,](
        out.experts, out.places, out.rows, out.starts, rows * chosen, chosen, SORT_BLOCK
    )


def grouped_matmul(
    x: Tensor, sources: Tensor | None, weight: Weight, starts: Tensor, out: Tensor, exact: bool
) -> None:
    """Place i of `out` reads row `sources[i]` of `x`, or else row i."""
    places, (experts, outputs, inputs) = out.shape[0], weight.matrix.shape
    tile = NARROW
    if x.itemsize == 2 and places > NARROW.rows * experts:
        tile = WIDE
    elif x.itemsize == 2 and places <= SHORT.rows * experts and not exact:
        tile = SHORT
    if (order := order_of(weight.matrix)) is not None:
        every = torch.arange(places, dtype=starts.dtype, device=starts.device)
        own_order = order[torch.searchsorted(starts, every, right=True) - 1].long()
        x, sources = (x if sources is None else x[sources]).gather(1, own_order), None
    tensors, kind = arguments_for(weight.matrix, depth := DEPTH_BYTES // x.itemsize)
    most_tiles = places // tile.rows + min(experts, places)  # Each expert's last may be partial.
    _grouped_matmul[most_tiles * blocks(outputs, tile.columns),](
        *(x, sources, *tensors, weight.bias, out, starts, weight.scale, inputs, outputs),
        *(experts, power_of_two(experts), tile.rows, tile.columns, depth, *kind),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def mix_experts(x: Tensor, routes: Routes, shared: Tensor | None, out: Tensor) -> None:
    (rows, size), chosen = out.shape, routes.places.shape[1]
    _mix[rows, blocks(size, MIX_BLOCK)](
        x, routes.places, routes.shares, shared, out, size, chosen, MIX_BLOCK
    )


@jit()
def _choose(
    scores: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    RANKS: tl.constexpr,
    NORMALISED: tl.constexpr,
) -> None:
    row, expert, rank = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH), tl.arange(0, RANKS)
    own = tl.load(scores + row * EXPERTS + expert, expert < EXPERTS, -INFINITY)
    left = tl.where(own == own, own, INFINITY)  # NaN is taken first, so that it reaches the output.
    top = tl.max(left)
    picks, picked = tl.full((RANKS,), 0, tl.int32), tl.full((RANKS,), -INFINITY, tl.float32)
    for turn in tl.static_range(CHOSEN):
        best = tl.max(left)
        pick = tl.min(tl.where(left == best, expert, EXPERTS - 1))
        picks, picked = tl.where(rank == turn, pick, picks), tl.where(rank == turn, best, picked)
        left = tl.where(expert == pick, -INFINITY, left)
    weights = tl.exp(picked - top)
    total = tl.sum(weights) if NORMALISED else tl.sum(tl.exp(own - top))
    tl.store(experts + row * CHOSEN + rank, picks, rank < CHOSEN)
    tl.store(shares + row * CHOSEN + rank, weights / total, rank < CHOSEN)


@jit("choices")
def _sort(
    experts: tl.tensor,
    places: tl.tensor,
    rows: tl.tensor,
    starts: tl.tensor,
    choices: tl.int32,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program counts the choices of lower experts than its own, and puts its own after them."""
    own, lower = tl.program_id(0), tl.full((BLOCK,), 0, tl.int32)
    for first in range(0, choices, BLOCK):
        choice = first + tl.arange(0, BLOCK)
        lower += (tl.load(experts + choice, choice < choices, own) < own).to(tl.int32)
    end = tl.sum(lower)
    for first in range(0, choices, BLOCK):
        choice = first + tl.arange(0, BLOCK)
        mine = tl.load(experts + choice, choice < choices, -1) == own
        place = end + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(places + choice, place, mine)
        tl.store(rows + place, choice // CHOSEN, mine)
        end += tl.sum(mine.to(tl.int32))
    tl.store(starts + own + 1, end)  # The first entry is always 0.


@jit()
def _grouped_matmul(
    x: tl.tensor,
    sources: tl.tensor,
    matrices: tl.tensor,  # [experts, outputs, inputs], or their codes
    scales: tl.tensor,
    zeros: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    scale: tl.float32,
    inputs: tl.int32,
    outputs: tl.int32,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    # Each expert's places are cut into tiles. Find the expert that has this program's tile.
    across, every = tl.cdiv(outputs, COLUMNS), tl.arange(0, WIDTH)
    tile, real = tl.program_id(0) // across, every < EXPERTS
    tiles = tl.cdiv(tl.load(starts + every + 1, real, 0) - tl.load(starts + every, real, 0), ROWS)
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32))
    if expert >= EXPERTS:
        return
    first = tl.load(starts + expert) + (tile - tl.sum(tl.where(before, tiles, 0))) * ROWS
    place = first + tl.arange(0, ROWS)[:, None]
    live = place < tl.load(starts + expert + 1)
    row = place if sources is None else tl.load(sources + place, live, 0)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]

    output = expert * outputs + column
    sums = multiply_tile(
        x, matrices, scales, zeros, row, live, output, column < outputs, inputs,
        ROWS, COLUMNS, DEPTH, FORMAT, GROUP, RUN,
    )  # fmt: skip
    if biases is not None:
        sums += tl.load(biases + output, column < outputs, 0.0).to(tl.float32)
    tl.store(out + place.to(tl.int64) * outputs + column, sums * scale, live & (column < outputs))


@jit()
def _mix(
    x: tl.tensor,
    places: tl.tensor,
    shares: tl.tensor,
    shared: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, sums = column < SIZE, tl.full((BLOCK,), 0.0, tl.float32)
    for rank in tl.static_range(CHOSEN):
        place = tl.load(places + row * CHOSEN + rank).to(tl.int64)
        part = tl.load(x + place * SIZE + column, inside, 0.0).to(tl.float32)
        sums += tl.load(shares + row * CHOSEN + rank) * part
    if shared is not None:
        sums += tl.load(shared + row * SIZE + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * SIZE + column, sums, inside)
