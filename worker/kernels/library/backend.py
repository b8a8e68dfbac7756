"""cuBLAS, SDPA and grouped matmuls where they apply, and plain PyTorch elsewhere."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tokenspool.worker.kernels.layers import Attention, Routes, Weight
from tokenspool.worker.kernels.library import sampling
from tokenspool.worker.kernels.quantised import Quantised, dequantised, in_slices
from tokenspool.worker.kernels.reference.attention import attend, mix_plainly
from tokenspool.worker.kernels.reference.backend import (
    WIDENED_AT_ONCE,
    ReferenceKernels,
    each_expert,
)


def mix_with_sdpa(q: Tensor, k: Tensor, v: Tensor, seen: Tensor, attention: Attention) -> Tensor:
    if attention.soft_cap or attention.sinks is not None:  # SDPA has neither.
        return mix_plainly(q, k, v, seen, attention)
    # SDPA adds its mask, which would not hide a bad key. So those are taken out, and counted after.
    bad = ~k.isfinite().all(-1)  # [n, kv_heads, keys]
    spoilt = (seen & bad.any(1, keepdim=True)).any(-1)  # [n, queries]
    # A group's heads go in as more queries: the kernels that take a mask do not take groups.
    mask, sound = seen.repeat(1, attention.group, 1)[:, None], k.masked_fill(bad[..., None], 0)
    mixed = functional.scaled_dot_product_attention(
        q.flatten(2, 3), sound, v, mask, scale=attention.scale
    )
    return mixed.reshape(q.shape).masked_fill(spoilt[:, None, None, :, None], math.nan)


class LibraryKernels(ReferenceKernels):
    name = "library"

    attend = staticmethod(partial(attend, mix=mix_with_sdpa))
    sample = staticmethod(sampling.sample)
    score = staticmethod(sampling.score)

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.activations = dtype

    def multiply(self, x: Tensor, weight: Weight, out: Tensor) -> None:
        multiply(x, weight, out)

    def grouped_multiply(self, x: Tensor, weight: Weight, routes: Routes, out: Tensor) -> None:
        matrices = weight.matrix
        # A grouped matmul takes only plain bfloat16, in rows of a multiple of 16 bytes.
        plain = isinstance(matrices, Tensor) and matrices.dtype == torch.bfloat16
        if not plain or math.gcd(*matrices.shape[1:]) % 8:
            for arguments in each_expert(x, weight, routes, out):
                multiply(*arguments)
            return
        assert isinstance(matrices, Tensor)
        by_place, ends = x[routes.rows] if weight.gate else x, routes.starts[1:]
        sums = functional.grouped_mm(by_place, matrices.mT, offs=ends)
        if weight.bias is not None:
            sums += weight.bias.repeat_interleave(routes.starts.diff(), 0, output_size=len(sums))
        torch.mul(sums, weight.scale, out=out)


def multiply(
    x: Tensor,
    weight: Weight,
    out: Tensor,
    decode: Callable[[Quantised], Tensor] = dequantised,
    at_once: int = WIDENED_AT_ONCE,
) -> None:
    """A quantised matrix is decoded `at_once` weights at a time. Logits stay in float32."""
    wider = out.dtype != x.dtype
    whole = isinstance(weight.matrix, Tensor) and not (wider and x.is_cpu)
    for own, part in [(slice(None), weight.matrix)] if whole else in_slices(weight.matrix, at_once):
        matrix = (part if isinstance(part, Tensor) else decode(part).to(x.dtype)).T
        bias, sums, scale = (
            None if weight.bias is None else weight.bias[own],
            out[:, own],
            weight.scale,
        )
        if wider:
            _multiply_into_float32(x, matrix, sums)
            if bias is not None:
                sums += bias
            if scale != 1:
                sums *= scale
        elif bias is None:
            sums.addmm_(x, matrix, beta=0, alpha=scale)
        else:
            torch.addmm(bias, x, matrix, beta=scale, alpha=scale, out=sums)


def _multiply_into_float32(x: Tensor, matrix: Tensor, out: Tensor) -> None:
    if x.is_cpu:  # There `mm` has no `out_dtype`.
        out.copy_(x.float() @ matrix.float())
    else:
        torch.mm(x, matrix, out_dtype=torch.float32, out=out)
