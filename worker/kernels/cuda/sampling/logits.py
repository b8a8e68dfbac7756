"""Sampling and log-softmax. Each row has one program, so its bits never depend on its batch.

A row is read in blocks, and lane i of a program takes column i of each. Nothing here sorts a row.
"""

import torch
import triton.language as tl
from torch import Tensor

from tokenspool.worker.kernels.cuda.jit import INFINITY, SKIP, blocks, jit, power_of_two
from tokenspool.worker.kernels.interface import Samples, Scores

MOST_LANES, WARPS = 8192, 16
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
WEIGHTLESS = tl.constexpr(-87.0)  # Under this, exp is not a normal float32.


def sample(logits: Tensor, parameters: Tensor, out: Samples) -> None:
    rows, size = logits.shape
    _sample[rows,](logits, parameters, *out, size, lanes_for(size), num_warps=WARPS)


def score(logits: Tensor, rows: Tensor, targets: Tensor, tops: Tensor, out: Scores) -> None:
    size = logits.shape[1]
    lanes = lanes_for(size)
    _score[rows.shape[0],](
        *(logits, rows, targets, tops, *out, out.top_ids.shape[1]),
        *(size, lanes, power_of_two(blocks(size, lanes))),
        num_warps=WARPS,
    )


def lanes_for(size: int) -> int:
    return min(power_of_two(size), MOST_LANES)


@jit("parameters")
def _sample(
    logits: tl.tensor,
    parameters: tl.tensor,
    tokens: tl.tensor,
    floors: tl.tensor,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, own = logits + index * SIZE, parameters + index * 5
    temperature, top_k, top_p = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    min_p, uniform = tl.load(own + 3), tl.load(own + 4)
    if temperature == SKIP:
        return

    leaders, leader_ids, sound = _lane_leaders(row, SIZE, LANES)
    best, token = _first_best(leaders, leader_ids, SIZE)
    floor = best
    if sound & (temperature > 0):
        floor = tl.full((), LOWEST, tl.float32)
        if top_k > 0:
            _, floor, _ = _weigh(row, floor, best, temperature, True, SIZE, LANES)
            floor = _floor_for(top_k, row, floor, best, temperature, True, SIZE, LANES)
        if top_p < 1:
            mass, floor, _ = _weigh(row, floor, best, temperature, False, SIZE, LANES)
            floor = _floor_for(top_p * mass, row, floor, best, temperature, False, SIZE, LANES)
        if min_p > 0:
            floor = tl.minimum(tl.maximum(floor, best + temperature * tl.log(min_p)), best)
        total, _, _ = _weigh(row, floor, best, temperature, False, SIZE, LANES)
        token = _pick_token(uniform * total, row, floor, best, temperature, SIZE, LANES)
    tl.store(tokens + index, tl.where(sound, token, -1))
    tl.store(floors + index, floor)


@jit("rows", "targets", "tops", "top_ids", "top_logprobs", "top_columns")
def _score(
    logits: tl.tensor,
    rows: tl.tensor,
    targets: tl.tensor,
    tops: tl.tensor,
    logprobs: tl.tensor,
    ranks: tl.tensor,
    top_ids: tl.tensor,
    top_logprobs: tl.tensor,
    top_columns: tl.int32,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    index, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    top = tl.load(tops + index)
    if top == SKIP:
        return
    row = logits + tl.load(rows + index).to(tl.int64) * SIZE
    target = tl.load(row + tl.maximum(tl.load(targets + index), 0))
    leaders, leader_ids, sound = _lane_leaders(row, SIZE, LANES)
    best = tl.max(leaders)

    mass, likelier = tl.full((LANES,), 0.0, tl.float32), tl.full((LANES,), 0, tl.int32)
    for start in range(0, SIZE, LANES):
        some = _read(row, start + lane, SIZE)
        mass += tl.exp(some - best)
        likelier += (some > target).to(tl.int32)
    log_total = tl.log(tl.sum(mass))
    tl.store(logprobs + index, tl.where(sound, target - best - log_total, float("nan")))
    tl.store(ranks + index, 1 + tl.sum(likelier))

    # A tournament: the best leader leaves, and only its lane is read again for a successor.
    for place in range(top):
        logit, token = _first_best(leaders, leader_ids, SIZE)
        tl.store(top_ids + index * top_columns + place, tl.where(logit > -INFINITY, token, 0))
        tl.store(top_logprobs + index * top_columns + place, logit - best - log_total)
        ids = token % LANES + tl.arange(0, DEPTH) * LANES
        rivals = _read(row, ids, SIZE)
        behind = (rivals < logit) | ((rivals == logit) & (ids > token))
        successor, successor_id = _first_best(tl.where(behind, rivals, -INFINITY), ids, SIZE)
        leaders = tl.where(lane == token % LANES, successor, leaders)
        leader_ids = tl.where(lane == token % LANES, successor_id, leader_ids)


@jit()
def _read(row: tl.tensor, ids: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(row + ids, ids < SIZE, -INFINITY)


@jit()
def _lane_leaders(row: tl.tensor, SIZE: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """Each lane's first maximum and its id, and whether the row can be sampled from."""
    lane = tl.arange(0, LANES)
    leaders, ids = tl.full((LANES,), -INFINITY, tl.float32), lane
    for start in range(0, SIZE, LANES):
        some = _read(row, start + lane, SIZE)
        some = tl.where(some < INFINITY, some, INFINITY)  # A maximum would skip NaN.
        ids = tl.where(some > leaders, start + lane, ids)
        leaders = tl.maximum(leaders, some)
    return leaders, ids, tl.abs(tl.max(leaders)) < INFINITY


@jit()
def _first_best(logits: tl.tensor, ids: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    best = tl.max(logits)
    return best, tl.min(tl.where(logits == best, ids, SIZE))


@jit()
def _weights(
    logits: tl.tensor, floor: tl.tensor, best: tl.tensor, temperature: tl.tensor
) -> tl.tensor:
    tempered = (logits - best) * (1 / temperature)
    return tl.where((logits >= floor) & (tempered > WEIGHTLESS), tl.exp(tempered), 0.0)


@jit()
def _weigh(
    row: tl.tensor,
    floor: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """The weight (or the number) of the tokens from `floor` up, and the logits next to it."""
    mass = tl.full((LANES,), 0.0, tl.float32)
    above, below = mass + INFINITY, mass - INFINITY
    for start in range(0, SIZE, LANES):
        some = _read(row, start + tl.arange(0, LANES), SIZE)
        kept = some >= floor
        mass += kept.to(tl.float32) if COUNT else _weights(some, floor, best, temperature)
        above = tl.minimum(above, tl.where(kept, some, INFINITY))
        below = tl.maximum(below, tl.where(kept, -INFINITY, some))
    return tl.sum(mass), tl.min(above), tl.max(below)


@jit()
def _floor_for(
    wanted: tl.tensor,
    row: tl.tensor,
    low: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """The highest logit that, as a floor, keeps the `wanted` weight or number; at least `low`.

    Each half of the bisection shrinks to the logits that are in it, so it ends as soon as one
    value is left rather than after a pass for each bit of a float.
    """
    high = best
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where((low < middle) & (middle < high), middle, high)  # Despite rounding.
        mass, above, below = _weigh(row, middle, best, temperature, COUNT, SIZE, LANES)
        low, high = tl.where(mass >= wanted, above, low), tl.where(mass >= wanted, high, below)
    return low


@jit()
def _pick_token(
    point: tl.tensor,
    row: tl.tensor,
    floor: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """The last possible token with at most `point` of weight before it: first its block, then it.

    Put that way, no rounding can sample an impossible token or run off the end of the row.
    """
    lane, chosen = tl.arange(0, LANES), tl.full((), 0, tl.int32)
    passed, left = tl.full((), 0.0, tl.float32), point
    for start in range(0, SIZE, LANES):
        here = tl.sum(_weights(_read(row, start + lane, SIZE), floor, best, temperature))
        reached = (here > 0) & (passed <= point)
        chosen, left = tl.where(reached, start, chosen), tl.where(reached, point - passed, left)
        passed += here
    weights = _weights(_read(row, chosen + lane, SIZE), floor, best, temperature)
    before = tl.cumsum(weights, 0) - weights
    first = tl.min(tl.where(weights > 0, lane, LANES))
    return chosen + tl.max(tl.where((weights > 0) & (before <= left), lane, first))
