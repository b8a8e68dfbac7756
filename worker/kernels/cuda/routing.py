"""A mixture of experts' routing: each row's choice, and the sum of what its experts give."""

import triton.language as tl
from torch import Tensor

from tokenspool.worker.kernels.cuda.jit import INFINITY, blocks, jit, power_of_two
from tokenspool.worker.kernels.layers import Routes, Routing

SORT_BLOCK, MIX_BLOCK = 2048, 1024


def route(scores: Tensor, routing: Routing, out: Routes) -> None:
    rows, (experts, chosen, normalised) = scores.shape[0], routing
    widths = power_of_two(experts), power_of_two(chosen)
    _choose[rows,](
        scores, out.experts, out.shares, experts, chosen, *widths, normalised, num_warps=1
    )
    _sort[experts,](
        out.experts, out.places, out.rows, out.starts, rows * chosen, chosen, SORT_BLOCK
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
