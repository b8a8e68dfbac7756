"""The kernels in plain PyTorch: slow, runs anywhere, and what the other back ends must match.

Each computes in float32, whatever its activations are. The library and the Triton back ends build
on this one, so all three lay out weights and pages alike, and a step can mix their kernels.
"""

import math
from collections.abc import Iterator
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
from tokenspool.worker.kernels.paging import PAGE_TOKENS
from tokenspool.worker.kernels.quantised import (
    Matrix,
    dequantised,
    expert_of,
    in_slices,
    rearranged,
)
from tokenspool.worker.kernels.reference import attention as reference_attention
from tokenspool.worker.kernels.reference import encoding as reference_encoding
from tokenspool.worker.kernels.reference import lora as reference_lora
from tokenspool.worker.kernels.reference import recurrence as reference_recurrence
from tokenspool.worker.kernels.reference import sampling as reference_sampling
from tokenspool.worker.kernels.slots import LAST_SAMPLED

# A matmul widens this many weights at a time, so it needs little memory beside the model's.
WIDENED_AT_ONCE = 2**23


class ReferenceKernels(Kernels):
    name = "reference"
    activations = torch.float32

    attend = staticmethod(reference_attention.attend)
    attend_whole = staticmethod(reference_encoding.attend_whole)
    add_layer_norm = staticmethod(reference_encoding.add_layer_norm)
    activate = staticmethod(reference_encoding.activate)
    pool = staticmethod(reference_encoding.pool)
    add_lora = staticmethod(reference_lora.add_lora)
    recur = staticmethod(reference_recurrence.recur)
    process_logits = staticmethod(reference_sampling.process_logits)
    sample = staticmethod(reference_sampling.sample)
    record_samples = staticmethod(reference_sampling.record_samples)
    score = staticmethod(reference_sampling.score)

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def pack(self, matrix: Matrix, bias: Tensor | None, gate: Gate | None = None) -> Weight:
        bias = None if bias is None else bias.to(self.device, self.activations).contiguous()
        if isinstance(matrix, Tensor):
            matrix = matrix.to(self.device, self.dtype)
        outputs = matrix.shape[-2] // (2 if gate else 1)
        return Weight(rearranged(matrix, Tensor.contiguous), bias, outputs, gate)

    def new_cache(self, attention: Attention, pages: int) -> Cache:
        shape = (2, pages, attention.kv_heads, PAGE_TOKENS, attention.head_size)
        return Cache(*torch.empty(shape, dtype=self.dtype, device=self.device))

    def look_up(self, slots: Tensor, tables: SlotTables, batch: Batch) -> None:
        pages = tables.pages[slots, batch.positions // PAGE_TOKENS]
        batch.locations.copy_(pages * PAGE_TOKENS + batch.positions % PAGE_TOKENS)
        sampled = tables.last_sampled[slots]
        batch.tokens.copy_(torch.where(batch.tokens == LAST_SAMPLED, sampled, batch.tokens))

    def embed(self, tokens: Tensor, weight: Weight, out: Tensor) -> None:
        rows = dequantised(rearranged(weight.matrix, lambda each: each.index_select(0, tokens)))
        out.copy_(rows if weight.scale == 1 else rows.float() * weight.scale)

    def linear(
        self, x: Tensor, weight: Weight, out: Tensor, adapters: Tensor | None = None
    ) -> None:
        both = out.new_empty(len(out), 2 * weight.outputs) if weight.gate else out
        self.multiply(x, weight, both)
        if adapters is not None:
            self.add_lora(x, weight, adapters, None, both)
        if weight.gate:
            self.apply_gate(both, weight.gate, out)

    def grouped_linear(
        self, x: Tensor, weight: Weight, routes: Routes, out: Tensor, adapters: Tensor | None = None
    ) -> None:
        both = out.new_empty(len(out), 2 * weight.outputs) if weight.gate else out
        self.grouped_multiply(x, weight, routes, both)
        if adapters is not None:
            self.add_lora(x, weight, adapters, routes, both)
        if weight.gate:
            self.apply_gate(both, weight.gate, out)

    def multiply(self, x: Tensor, weight: Weight, out: Tensor) -> None:
        """`linear` without the gate."""
        for own, part in in_slices(weight.matrix, WIDENED_AT_ONCE):
            matrix = dequantised(part).to(self.dtype).float()
            bias = None if weight.bias is None else weight.bias[own].float()
            out[:, own] = functional.linear(x.float(), matrix, bias) * weight.scale

    def grouped_multiply(self, x: Tensor, weight: Weight, routes: Routes, out: Tensor) -> None:
        """`grouped_linear` without the gate."""
        for arguments in each_expert(x, weight, routes, out):
            self.multiply(*arguments)

    def apply_gate(self, both: Tensor, how: Gate, out: Tensor) -> None:
        """Join the gates in the left half of `both` with its right half."""
        gate, up = both.float().chunk(2, dim=-1)
        gate, up = gate.clamp(max=how.limit), up.clamp(-how.limit, how.limit) + how.shift
        out.copy_(gate * torch.sigmoid(how.slope * gate + how.cubic * gate**3) * up)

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
        x *= gates.float().sigmoid()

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
        heads = qkv.to(torch.float32, copy=True).unflatten(1, (-1, attention.head_size))
        q, k, v = heads.tensor_split([attention.heads, attention.heads + attention.kv_heads], dim=1)
        if rotation is not None:
            cos, sin = rotation.table[batch.positions, None].chunk(2, dim=-1)  # [tokens, 1, half]
            for own, norm_weight in (q, rotation.q_norm), (k, rotation.k_norm):
                if norm_weight is not None:
                    own.copy_(_rms_norm(own, norm_weight, rotation.eps))
                turned = own[..., : rotation.table.shape[1]]
                low, high = turned.chunk(2, dim=-1)
                turned.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1))
            if rotation.q_scales is not None:
                q *= rotation.q_scales[batch.positions, None, None]
            if rotation.v_normed:
                v.copy_(functional.rms_norm(v, v.shape[-1:], eps=rotation.eps))
            qkv.copy_(heads.flatten(1))
        if not attention.stores:
            return
        # Attention's mask hides a bad key from earlier rows, but not a bad value: 0 * NaN is NaN.
        # So the fault moves to the key, where it still reaches every row that may see it.
        sound = v.isfinite()
        page, offset = batch.locations // PAGE_TOKENS, batch.locations % PAGE_TOKENS
        cache.keys[page, :, offset] = k.where(sound, math.nan).to(self.dtype)
        cache.values[page, :, offset] = v.where(sound, 0).to(self.dtype)


def each_expert(
    x: Tensor, weight: Weight, routes: Routes, out: Tensor
) -> Iterator[tuple[Tensor, Weight, Tensor]]:
    """A grouped matmul as a plain one for each expert that has rows."""
    by_place = x[routes.rows] if weight.gate else x
    for expert, (start, end) in enumerate(pairwise(routes.starts.tolist())):
        if start < end:
            bias = None if weight.bias is None else weight.bias[expert]
            own = replace(weight, matrix=expert_of(weight.matrix, expert), bias=bias)
            yield by_place[start:end], own, out[start:end]


def _rms_norm(x: Tensor, norm_weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x.float(), norm_weight.shape, norm_weight.float(), eps)
