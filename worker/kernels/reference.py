"""The kernels in plain PyTorch: slow, runs anywhere, and what the other back ends must match."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokenspool.worker.kernels import reference_draws
from tokenspool.worker.kernels.interface import (
    Attention,
    Batch,
    Cache,
    Product,
    Rotation,
    SlotTables,
    Weight,
)
from tokenspool.worker.kernels.paging import PAGE_TOKENS, pages_for
from tokenspool.worker.kernels.ragged import Ints
from tokenspool.worker.kernels.slots import LAST_DRAWN

# Attention takes this many queries at a time, which bounds its memory on long prompts.
QUERY_BLOCK = 64


class ReferenceKernels:
    name = "reference"
    activations = torch.float32

    process_logits = staticmethod(reference_draws.process_logits)
    sample = staticmethod(reference_draws.sample)
    record_draws = staticmethod(reference_draws.record_draws)
    score = staticmethod(reference_draws.score)

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def pack(self, matrix: Tensor, bias: Tensor | None) -> Weight:
        bias = None if bias is None else bias.to(self.device, self.activations)
        return Weight(matrix.to(self.device, self.dtype), bias, len(matrix))

    def pack_gated(self, matrix: Tensor, bias: Tensor | None) -> Weight:
        both = self.pack(matrix, bias)
        return Weight(both.matrix, both.bias, both.outputs // 2)

    def new_cache(self, attention: Attention, pages: int) -> Cache:
        shape = (2, pages * PAGE_TOKENS, attention.kv_heads, attention.head_size)
        return Cache(*torch.empty(shape, dtype=self.dtype, device=self.device))

    def tune(self, products: Iterable[Product], attentions: Iterable[Attention]) -> None:
        pass

    def look_up(self, slots: Tensor, tables: SlotTables, batch: Batch) -> None:
        pages = tables.pages[slots, batch.positions // PAGE_TOKENS]
        batch.locations.copy_(pages * PAGE_TOKENS + batch.positions % PAGE_TOKENS)
        drawn = tables.last_tokens[slots]
        batch.tokens.copy_(torch.where(batch.tokens == LAST_DRAWN, drawn, batch.tokens))

    def gather(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        torch.index_select(x, 0, rows, out=out)

    def embed(self, tokens: Tensor, weight: Weight, out: Tensor) -> None:
        out.copy_(weight.matrix.index_select(0, tokens))

    def linear(self, x: Tensor, weight: Weight, out: Tensor) -> None:
        out.copy_(functional.linear(x, weight.matrix.float(), weight.bias))

    def gated_linear(self, x: Tensor, weight: Weight, out: Tensor) -> None:
        gate, up = functional.linear(x, weight.matrix.float(), weight.bias).chunk(2, dim=-1)
        out.copy_(functional.silu(gate) * up)

    def add_rms_norm(
        self, residual: Tensor, delta: Tensor | None, gain: Tensor, eps: float, out: Tensor
    ) -> None:
        if delta is not None:
            residual += delta
        out.copy_(_rms_norm(residual, gain, eps))

    def rotate_and_store(
        self,
        qkv: Tensor,
        attention: Attention,
        rotation: Rotation | None,
        cache: Cache,
        batch: Batch,
    ) -> None:
        q, k, v = _split(qkv, attention)
        if rotation is not None:
            cos, sin = rotation.table[batch.positions, None].chunk(2, dim=-1)  # [tokens, 1, size/2]
            for heads, gain in (q, rotation.q_gain), (k, rotation.k_gain):
                normed = heads if gain is None else _rms_norm(heads, gain, rotation.eps)
                low, high = normed.chunk(2, dim=-1)
                heads.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1))
        cache.keys[batch.locations] = k.to(self.dtype)
        cache.values[batch.locations] = v.to(self.dtype)

    def plan_attention(
        self, attentions: Sequence[Attention], positions: Ints, lengths: Ints, decoding: bool
    ) -> Ints:
        return np.empty(0, np.int32)

    def plan_size(self, tokens: int) -> int:
        return 0

    def attend(
        self, qkv: Tensor, attention: Attention, cache: Cache, batch: Batch, out: Tensor
    ) -> None:
        q = _split(qkv, attention)[0].unflatten(1, (attention.kv_heads, -1))
        positions = batch.positions.tolist()
        offsets = torch.arange(PAGE_TOKENS, device=self.device)
        spans = pairwise(batch.starts.tolist())
        for (start, end), first in zip(spans, batch.page_starts.tolist(), strict=True):
            if start == end:
                continue
            length = positions[end - 1] + 1
            pages = batch.pages[first : first + pages_for(length), None]
            locations = (pages * PAGE_TOKENS + offsets).flatten()[:length]
            keys, values = cache.keys[locations].float(), cache.values[locations].float()
            if end - start > 1:
                # A mask hides a bad key, but not a bad value. So the fault moves to the key.
                keys += values * 0
                values.nan_to_num_(0, 0, 0)
            for block in range(start, end, QUERY_BLOCK):
                rows = slice(block, min(block + QUERY_BLOCK, end))
                out[rows] = _attend(q[rows], batch.positions[rows], keys, values, attention)

    def buckets(self, most: int) -> list[int]:
        return []

    def capture(self, step: Callable[[], object]) -> Callable[[], None]:
        def replay() -> None:
            step()

        replay()
        return replay


def _rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x, gain.shape, gain.float(), eps)


def _split(qkv: Tensor, attention: Attention) -> tuple[Tensor, ...]:
    heads = qkv.unflatten(1, (-1, attention.head_size))
    return torch.tensor_split(heads, [attention.heads, attention.heads + attention.kv_heads], dim=1)


def _attend(q: Tensor, at: Tensor, keys: Tensor, values: Tensor, attention: Attention) -> Tensor:
    scores = torch.einsum("qhgd,khd->hgqk", q, keys) * attention.scale
    if attention.soft_cap:
        scores = torch.tanh(scores / attention.soft_cap) * attention.soft_cap
    age = at[:, None] - torch.arange(len(keys), device=at.device)  # [queries, keys]
    scores.masked_fill_((age < 0) | (age >= (attention.window or len(keys))), -math.inf)
    return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), values).flatten(1)
