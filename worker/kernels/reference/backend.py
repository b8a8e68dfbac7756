"""The kernels in plain PyTorch: slow, runs anywhere, and what the other back ends must match."""

import math
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from tokenspool.worker.kernels.interface import Batch, Kernels, SlotTables
from tokenspool.worker.kernels.layers import (
    Attention,
    Cache,
    Gate,
    Rotation,
    Routes,
    Routing,
    Weight,
)
from tokenspool.worker.kernels.paging import PAGE_TOKENS, pages_for
from tokenspool.worker.kernels.quantised import Matrix, dequantised, expert_of
from tokenspool.worker.kernels.reference import recurrence as reference_recurrence
from tokenspool.worker.kernels.reference import sampling as reference_sampling
from tokenspool.worker.kernels.slots import LAST_SAMPLED

# Attention takes this many queries at a time, which bounds its memory on long prompts.
QUERY_BLOCK = 64


class ReferenceKernels(Kernels):
    name = "reference"
    activations = torch.float32

    recur = staticmethod(reference_recurrence.recur)
    process_logits = staticmethod(reference_sampling.process_logits)
    sample = staticmethod(reference_sampling.sample)
    record_samples = staticmethod(reference_sampling.record_samples)
    score = staticmethod(reference_sampling.score)

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def pack(self, matrix: Matrix, bias: Tensor | None, gate: Gate | None = None) -> Weight:
        bias = None if bias is None else bias.to(self.device, self.activations)
        if isinstance(matrix, Tensor):
            matrix = matrix.to(self.device, self.dtype)
        return Weight(matrix, bias, matrix.shape[-2] // (2 if gate else 1), gate)

    def new_cache(self, attention: Attention, pages: int) -> Cache:
        shape = (2, pages * PAGE_TOKENS, attention.kv_heads, attention.head_size)
        return Cache(*torch.empty(shape, dtype=self.dtype, device=self.device))

    def look_up(self, slots: Tensor, tables: SlotTables, batch: Batch) -> None:
        pages = tables.pages[slots, batch.positions // PAGE_TOKENS]
        batch.locations.copy_(pages * PAGE_TOKENS + batch.positions % PAGE_TOKENS)
        sampled = tables.last_sampled[slots]
        batch.tokens.copy_(torch.where(batch.tokens == LAST_SAMPLED, sampled, batch.tokens))

    def embed(self, tokens: Tensor, weight: Weight, out: Tensor) -> None:
        out.copy_(dequantised(weight.matrix).index_select(0, tokens).float() * weight.scale)

    def linear(self, x: Tensor, weight: Weight, out: Tensor) -> None:
        y = functional.linear(x, dequantised(weight.matrix).to(self.dtype).float(), weight.bias)
        out.copy_(_gated(y, weight.gate) if weight.gate else y * weight.scale)

    def grouped_linear(self, x: Tensor, weight: Weight, routes: Routes, out: Tensor) -> None:
        by_place = x[routes.rows] if weight.gate else x
        for expert, (start, end) in enumerate(pairwise(routes.starts.tolist())):
            if start < end:
                bias = None if weight.bias is None else weight.bias[expert]
                own = replace(weight, matrix=expert_of(weight.matrix, expert), bias=bias)
                self.linear(by_place[start:end], own, out[start:end])

    def route(self, scores: Tensor, routing: Routing, out: Routes) -> None:
        experts = scores.argsort(dim=1, descending=True, stable=True)[:, : routing.chosen]
        out.experts.copy_(experts)
        if routing.normalised:
            out.shares.copy_(scores.gather(1, experts).softmax(1))
        else:
            out.shares.copy_(scores.softmax(1).gather(1, experts))
        in_order, choices = experts.flatten().sort(stable=True)
        out.rows.copy_(choices // routing.chosen)
        out.places.copy_(choices.argsort().view_as(experts))
        every = torch.arange(routing.experts + 1, device=scores.device)
        out.starts.copy_(torch.searchsorted(in_order, every))

    def mix_experts(self, x: Tensor, routes: Routes, shared: Tensor | None, out: Tensor) -> None:
        out.copy_((x[routes.places] * routes.shares[..., None]).sum(1))
        if shared is not None:
            out += shared

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> None:
        x *= gates.sigmoid()

    def add_rms_norm(
        self, residual: Tensor, delta: Tensor | None, norm_weight: Tensor, eps: float, out: Tensor
    ) -> None:
        if delta is not None:
            residual += delta
        out.copy_(_rms_norm(residual, norm_weight, eps))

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
            cos, sin = rotation.table[batch.positions, None].chunk(2, dim=-1)  # [tokens, 1, half]
            for heads, norm_weight in (q, rotation.q_norm), (k, rotation.k_norm):
                if norm_weight is not None:
                    heads.copy_(_rms_norm(heads, norm_weight, rotation.eps))
                turned = heads[..., : rotation.table.shape[1]]
                low, high = turned.chunk(2, dim=-1)
                turned.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1))
            if rotation.q_scales is not None:
                q *= rotation.q_scales[batch.positions, None, None]
        cache.keys[batch.locations] = k.to(self.dtype)
        cache.values[batch.locations] = v.to(self.dtype)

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
            # Pages before the window may have been given back.
            oldest = max(positions[start] + 1 - (attention.window or length), 0)
            locations = (pages * PAGE_TOKENS + offsets).flatten()[oldest:length]
            keys, values = cache.keys[locations].float(), cache.values[locations].float()
            if end - start > 1:
                # A mask hides a bad key, but not a bad value. So the fault moves to the key.
                keys += values * 0
                values.nan_to_num_(0, 0, 0)
            for block in range(start, end, QUERY_BLOCK):
                rows = slice(block, min(block + QUERY_BLOCK, end))
                at = batch.positions[rows] - oldest
                out[rows] = _attend(q[rows], at, keys, values, attention)


def _gated(both: Tensor, how: Gate) -> Tensor:
    gate, up = both.chunk(2, dim=-1)
    gate, up = gate.clamp(max=how.limit), up.clamp(-how.limit, how.limit) + how.shift
    return gate * torch.sigmoid(how.slope * gate + how.cubic * gate**3) * up


def _rms_norm(x: Tensor, norm_weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x, norm_weight.shape, norm_weight.float(), eps)


def _split(qkv: Tensor, attention: Attention) -> tuple[Tensor, ...]:
    heads = qkv.unflatten(1, (-1, attention.head_size))
    return torch.tensor_split(heads, [attention.heads, attention.heads + attention.kv_heads], dim=1)


def _attend(q: Tensor, at: Tensor, keys: Tensor, values: Tensor, attention: Attention) -> Tensor:
    scores = torch.einsum("qhgd,khd->hgqk", q, keys) * attention.scale
    if attention.soft_cap:
        scores = torch.tanh(scores / attention.soft_cap) * attention.soft_cap
    age = at[:, None] - torch.arange(len(keys), device=at.device)  # [queries, keys]
    scores.masked_fill_((age < 0) | (age >= (attention.window or len(keys))), -math.inf)
    if attention.sinks is not None:
        sinks = attention.sinks.view(attention.kv_heads, -1, 1, 1).expand(-1, -1, len(q), 1)
        scores = torch.cat([scores, sinks], dim=-1)
    weights = scores.softmax(-1)[..., : len(keys)]
    return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1)
