"""Attention over a copy of each sequence's pages, for many sequences or many queries at a time."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from tokenspool.worker.kernels.interface import Batch
from tokenspool.worker.kernels.layers import Attention, Cache
from tokenspool.worker.kernels.paging import PAGE_TOKENS

# One call copies about this many numbers of keys, or makes about this many scores.
AT_ONCE, MOST_QUERIES = 2**25, 512

# From Q [n, kv_heads, group, queries, size], K and V [n, kv_heads, keys, size], and which keys each
# query sees [n, queries, keys], to a result of the shape of Q.
Mix = Callable[[Tensor, Tensor, Tensor, Tensor, Attention], Tensor]


class Block(NamedTuple):
    """Consecutive rows of one sequence."""

    keys: int  # How many positions they see between them.
    sequence: int
    rows: range


def mix_plainly(q: Tensor, k: Tensor, v: Tensor, seen: Tensor, attention: Attention) -> Tensor:
    scores = torch.einsum("nhgqd,nhkd->nhgqk", q.float(), k.float()) * attention.scale
    if attention.soft_cap:
        scores = torch.tanh(scores / attention.soft_cap) * attention.soft_cap
    scores.masked_fill_(~seen[:, None, None], -math.inf)
    if attention.sinks is not None:
        sinks = attention.sinks.view(attention.kv_heads, -1, 1, 1).expand(*q.shape[:-1], 1)
        scores = torch.cat([scores, sinks], dim=-1)
    weights = scores.softmax(-1)[..., : k.shape[2]]
    return torch.einsum("nhgqk,nhkd->nhgqd", weights, v.float())


def attend(
    qkv: Tensor,
    attention: Attention,
    cache: Cache,
    batch: Batch,
    out: Tensor,
    mix: Mix = mix_plainly,
) -> None:
    by_group = attention.kv_heads, attention.group, attention.head_size
    queries = qkv[:, : math.prod(by_group)].unflatten(1, by_group)
    for blocks in _blocks(attention, batch):
        rows = batch.starts.new_tensor([[*each.rows] for each in blocks])
        sequences = batch.starts.new_tensor([[each.sequence] for each in blocks])
        at, last_seen = batch.positions[rows], batch.horizons[rows]  # [n, queries]
        # The keys of all blocks end together. Those before a block's oldest repeat that one, since
        # earlier pages may have been given back.
        key = last_seen[:, -1:] + torch.arange(1 - blocks[0].keys, 1, device=at.device)  # [n, keys]
        first_seen = (at + 1 - attention.window).clamp(min=0) if attention.window else 0 * at
        seen = (first_seen[..., None] <= key[:, None]) & (key[:, None] <= last_seen[..., None])
        key = key.maximum(first_seen[:, :1])
        page = batch.pages[batch.page_starts[sequences] + key // PAGE_TOKENS]
        k, v = (half[page, :, key % PAGE_TOKENS].transpose(1, 2) for half in cache)
        mixed = mix(queries[rows].movedim(1, 3), k, v, seen, attention)
        out[rows] = mixed.movedim(3, 1).flatten(2).to(out.dtype)


def _blocks(attention: Attention, batch: Batch) -> Iterator[list[Block]]:
    """What to compute in each call: one block of a prompt, or single rows, the longest first."""
    positions, horizons, singles = batch.positions.tolist(), batch.horizons.tolist(), []

    def block(sequence: int, rows: range) -> Block:
        end = horizons[rows[-1]] + 1
        first_seen = max(positions[rows[0]] + 1 - attention.window, 0) if attention.window else 0
        return Block(end - first_seen, sequence, rows)

    for sequence, (start, end) in enumerate(pairwise(batch.starts.tolist())):
        if end - start == 1:
            singles.append(block(sequence, range(start, end)))
        elif start < end:
            fitting = AT_ONCE // (attention.heads * block(sequence, range(start, end)).keys)
            height = min(max(fitting, 1), MOST_QUERIES)
            for first in range(start, end, height):
                yield [block(sequence, range(first, min(first + height, end)))]
    singles.sort(reverse=True)
    while singles:
        count = max(AT_ONCE // (singles[0].keys * attention.kv_heads * attention.head_size), 1)
        yield singles[:count]
        del singles[:count]
