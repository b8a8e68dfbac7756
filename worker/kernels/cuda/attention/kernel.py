"""Paged attention, for prefill and decode in one launch.

A program takes one KV head and some items of the step's work list (work_list.py). An item is a tile
of one sequence's queries. A query is a (token, head) pair, so a group of heads reads its keys once.

Splits share out a context like cards: a stretch of positions to each, round and round. Folding the
splits in order gives the same bits whether one item computes them all or each has its own, which is
how `exact` keeps a long context parallel.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tokenspool.worker.kernels.cuda.attention import work_list
from tokenspool.worker.kernels.cuda.jit import INFINITY, PAGE, blocks, jit, only_if, power_of_two
from tokenspool.worker.kernels.interface import Batch
from tokenspool.worker.kernels.layers import Attention, Cache
from tokenspool.worker.kernels.ragged import Ints

KEY_BLOCK_BYTES = 2**14  # Keys, values and their next blocks must fit in 99 KB of shared memory.
# Each block of keys waits for its page numbers, which halves the depth of Triton's pipeline. So 5
# stages are the fewest at which one block is fetched while another is used.
STAGES = (3, 5, 7)

FIRST_ITEM, ITEM_WORDS, MERGE_WORDS = map(
    tl.constexpr, (work_list.FIRST_ITEM, work_list.ITEM_WORDS, work_list.MERGE_WORDS)
)
LOG2_E = tl.constexpr(math.log2(math.e))  # Scores are kept in base 2.
# The best score of a query that has seen no key. It is finite, since inf - inf is NaN.
NO_SCORE = tl.constexpr(-1e30)


class QueryTile(NamedTuple):
    queries: int
    warps: int
    stages: int


def query_tiles(
    attention: Attention, itemsize: int, decoding: bool, exact: bool
) -> list[QueryTile]:
    """The tiles that are worth timing. The first is the default, and fits on every GPU."""
    tall = itemsize == 2 and _width(attention) <= 256 and (exact or not decoding)
    tiles = [QueryTile(64 if tall else 16, 4, stages) for stages in STAGES]
    # A tile's shape sets the order of a row's sums, so `exact` never varies it.
    if tall and not exact and _width(attention) <= 128:
        tiles += [QueryTile(128, 8, stages) for stages in STAGES[:2]]
    return tiles


def plan(
    shapes: Mapping[Attention, QueryTile],
    positions: Ints,
    lengths: Ints,
    exact: bool,
    processors: int,
    sees_ahead: bool = False,
) -> Ints:
    """One list serves every layer, so an item has as many tokens as fit in the smallest tile."""
    fitting = (tile.queries // each.group for each, tile in shapes.items())
    kv_heads = min((each.kv_heads for each in shapes), default=1)
    # The splits decide the bits, so they must not depend on how many ranks share the heads.
    all_kv_heads = min((each.shared_kv_heads or each.kv_heads for each in shapes), default=1)
    return work_list.work_list(
        positions,
        lengths,
        tile_tokens=max(min(fitting, default=1), 1),
        at_once=blocks(2 * processors, kv_heads),
        fixed_splits=work_list.exact_splits(all_kv_heads) if exact else None,
        sees_ahead=sees_ahead,
    )


def attend(
    qkv: Tensor,
    attention: Attention,
    cache: Cache,
    batch: Batch,
    out: Tensor,
    exact: bool,
    processors: int,
    tile: QueryTile,
) -> None:
    """Only the number of rows shapes the launch, so a graph of it serves any mix of sequences."""
    tokens, size, width = qkv.shape[0], attention.head_size, _width(attention)
    block = min(max(KEY_BLOCK_BYTES // (width * qkv.itemsize), 16), 64)
    stretch = work_list.EXACT_STRETCH // block if exact else 1
    # More than run at once, so that the device can even out items of different lengths.
    programs = blocks(min(2 * tokens, 8) * processors, attention.kv_heads)
    # For each part and head: the weighted values, the best score, the total weight.
    shape = work_list.most_parts(tokens), attention.heads, size + 4
    parts = qkv.new_empty(shape, dtype=torch.float32)
    # A multiply and an add, fused in one kernel and not in another, would give other bits.
    options = {"enable_fp_fusion": not exact}
    _attend[programs, attention.kv_heads, blocks(attention.group, tile.queries)](
        *(qkv, *cache, out, parts, batch.work, batch.positions, batch.horizons),
        *(batch.page_starts, batch.pages, attention.sinks, attention.scale, attention.soft_cap),
        *(attention.window, attention.qkv_size, cache.keys.stride(0)),
        *(attention.kv_heads, attention.group, size, width, tile.queries, block, stretch, exact),
        num_warps=tile.warps,
        num_stages=tile.stages,
        **options,
    )
    _merge[min(tokens, work_list.MOST_MERGES), attention.heads](
        *(parts, batch.work, out, attention.sinks, attention.heads, size, width),
        num_warps=1,
        **options,
    )


def _width(attention: Attention) -> int:
    return max(power_of_two(attention.head_size), 16)


@jit("work", "positions", "horizons", "page_starts", "pages")
def _attend(
    qkv: tl.tensor,
    keys: tl.tensor,  # [pages, KV_HEADS, PAGE, SIZE]
    values: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    work: tl.tensor,
    positions: tl.tensor,
    horizons: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    sinks: tl.tensor,
    scale: tl.float32,
    CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    QKV_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    BLOCK: tl.constexpr,
    STRETCH: tl.constexpr,
    EXACT: tl.constexpr,
) -> None:
    # The third axis is for a group of heads so large that one token overflows a tile.
    kv_head, query = tl.program_id(1), tl.program_id(2) * QUERIES + tl.arange(0, QUERIES)
    token, head = query // GROUP, kv_head * GROUP + query % GROUP
    column = tl.arange(0, WIDTH)[None, :]
    for index in range(tl.program_id(0), tl.load(work), tl.num_programs(0)):
        item = work + FIRST_ITEM + index * ITEM_WORDS
        start, tokens, sequence = tl.load(item), tl.load(item + 1), tl.load(item + 2)
        first_split, splits, folds = tl.load(item + 3), tl.load(item + 5), 1
        if EXACT:
            folds = tl.load(item + 4)

        row, live = (start + token).to(tl.int64), token < tokens
        inside = live[:, None] & (column < SIZE)
        q_at = row * QKV_SIZE + head * SIZE
        q = tl.load(qkv + q_at[:, None] + column, inside, 0.0)  # [QUERIES, WIDTH]

        oldest = tl.load(positions + start)
        position, newest = (oldest + token)[:, None], tl.load(horizons + start + tokens - 1)
        horizon = tl.load(horizons + row, live, 0)[:, None]
        first_key = 0  # Pages before it may have been given back, and may hold anything.
        if WINDOW > 0:
            first_key = tl.maximum(oldest - WINDOW + 1, 0)
        first_block, end_block = first_key // BLOCK, newest // BLOCK + 1
        own_pages = pages + tl.load(page_starts + sequence)

        all_best, all_total, all_mixed = _nothing(QUERIES, WIDTH)
        for turn in range(folds):
            split = first_split + turn
            best, total, mixed = _nothing(QUERIES, WIDTH)
            begin = _dealt(first_block, split, splits, STRETCH)
            for nth in range(begin, _dealt(end_block, split, splits, STRETCH)):
                block = (nth // STRETCH * splits + split) * STRETCH + nth % STRETCH
                key = block * BLOCK + tl.arange(0, BLOCK)
                held = key <= newest
                if WINDOW > 0:
                    held &= key >= first_key
                page = tl.load(own_pages + key // PAGE, held, 0).to(tl.int64)
                at = (page * PAGE_STRIDE + (kv_head * PAGE + key % PAGE) * SIZE)[:, None] + column
                written = held[:, None] & (column < SIZE)
                k, v = tl.load(keys + at, written, 0.0), tl.load(values + at, written, 0.0)
                scores = scores_of(q, k, scale, CAP)
                # Every query sees all of an inner block, so only those at the edges are masked.
                if (block + 1) * BLOCK > oldest + 1:
                    scores = tl.where(key[None, :] <= horizon, scores, -INFINITY)
                if WINDOW > 0 and block * BLOCK <= newest - WINDOW:
                    scores = tl.where(key[None, :] > position - WINDOW, scores, -INFINITY)
                best, total, mixed = add_block(best, total, mixed, scores, v)
            all_best, all_total, all_mixed = _fold(
                all_best, all_total, all_mixed, best, total, mixed
            )

        first_part = tl.load(item + 6)
        if first_part < 0:
            out_at = (row * (KV_HEADS * GROUP) + head) * SIZE
            result = _result(all_best, all_total, all_mixed, sinks, head)
            tl.store(out + out_at[:, None] + column, result, inside)
        else:
            own_part = first_part + token * tl.load(item + 7)
            part = parts + (own_part * (KV_HEADS * GROUP) + head) * (SIZE + 4)
            tl.store(part[:, None] + column, all_mixed, inside)
            tl.store(part + SIZE, all_best, live)
            tl.store(part + SIZE + 1, all_total, live)


@jit()
def scores_of(q: tl.tensor, k: tl.tensor, scale: tl.float32, CAP: tl.constexpr) -> tl.tensor:
    scores = tl.dot(q, tl.trans(k), input_precision="ieee")  # [QUERIES, BLOCK]
    if CAP > 0:  # This is tanh, which Triton's interpreter lacks.
        scores = (1 - 2 / (tl.exp(scores * (2 * scale / CAP)) + 1)) * (CAP * LOG2_E)
    else:
        scores *= scale * LOG2_E
    return scores


@jit()
def add_block(
    best: tl.tensor, total: tl.tensor, mixed: tl.tensor, scores: tl.tensor, v: tl.tensor
) -> tl.tensor:
    """One step of the online softmax. A query that sees none of the block keeps its bits."""
    new_best = tl.maximum(best, tl.max(scores, 1))
    fade, weights = tl.exp2(best - new_best), tl.exp2(scores - new_best[:, None])
    mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
    return new_best, total * fade + tl.sum(weights, 1), mixed


@jit("work")
def _merge(
    parts: tl.tensor,
    work: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    if tl.program_id(0) >= tl.load(work + 1):
        return
    merge = work + 2 + tl.program_id(0) * MERGE_WORDS
    row, first_part, count = tl.load(merge).to(tl.int64), tl.load(merge + 1), tl.load(merge + 2)
    head, column = tl.program_id(1) + tl.arange(0, 1), tl.arange(0, WIDTH)[None, :]
    best, total, mixed = _nothing(1, WIDTH)
    for eighth in range(0, count, 8):
        for offset in tl.static_range(8):  # Unrolled, so that no read waits for the one before.
            part = parts + ((first_part + eighth + offset) * HEADS + head) * (SIZE + 4)
            there = eighth + offset < count
            more = tl.load(part[:, None] + column, only_if(there, column < SIZE), 0.0)
            more_best = tl.load(part + SIZE, only_if(there, head < HEADS), NO_SCORE)
            more_total = tl.load(part + SIZE + 1, only_if(there, head < HEADS), 0.0)
            best, total, mixed = _fold(best, total, mixed, more_best, more_total, more)
    at = (row * HEADS + head)[:, None] * SIZE + column
    tl.store(out + at, _result(best, total, mixed, sinks, head), column < SIZE)


@jit()
def _result(
    best: tl.tensor, total: tl.tensor, mixed: tl.tensor, sinks: tl.tensor, head: tl.tensor
) -> tl.tensor:
    """The weighted values over the total weight, once every key has been folded in."""
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head) * LOG2_E - best)
    return mixed / total[:, None]


@jit()
def _dealt(end: tl.tensor, split: tl.tensor, splits: tl.tensor, STRETCH: tl.constexpr) -> tl.tensor:
    """How many of the blocks before `end` belong to `split`."""
    rounds, rest = end // (splits * STRETCH), end % (splits * STRETCH)
    return rounds * STRETCH + tl.minimum(tl.maximum(rest - split * STRETCH, 0), STRETCH)


@jit()
def _nothing(QUERIES: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    best, total = tl.full((QUERIES,), NO_SCORE, tl.float32), tl.full((QUERIES,), 0.0, tl.float32)
    return best, total, tl.full((QUERIES, WIDTH), 0.0, tl.float32)


@jit()
def _fold(
    best: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    more_best: tl.tensor,
    more_total: tl.tensor,
    more: tl.tensor,
) -> tl.tensor:
    """Join two softmaxes over different keys. One that has seen no key changes no bit."""
    new_best = tl.maximum(best, more_best)
    old, new = tl.exp2(best - new_best), tl.exp2(more_best - new_best)
    return new_best, total * old + more_total * new, mixed * old[:, None] + more * new[:, None]
