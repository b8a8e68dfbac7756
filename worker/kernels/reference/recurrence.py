"""The reference for the gated delta rule, which `layers.Recurrence` describes."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from tokenspool.worker.kernels.interface import Batch
from tokenspool.worker.kernels.layers import TAPS, Recurrence, States


def recur(x: Tensor, recurrence: Recurrence, states: States, batch: Batch, out: Tensor) -> None:
    assert batch.states
    sources, targets = (each.tolist() for each in batch.states)
    for source, span in zip(sources, pairwise(batch.starts.tolist()), strict=True):
        tail, matrix = states.tails[source], states.matrices[source]
        for row in range(*span):
            tail, matrix, out[row] = _advance(x[row], recurrence, tail, matrix)
            if target := targets[row]:
                states.tails[target], states.matrices[target] = tail, matrix


def _advance(
    row: Tensor, layer: Recurrence, tail: Tensor, matrix: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """By one token. Returns the new tail and matrix, and the token's output."""
    sizes = layer.convolved, layer.outputs, layer.heads, layer.heads
    qkv, gates, strength, fading = row.float().split_with_sizes(sizes)
    window = torch.cat([tail, qkv[None]])  # [TAPS, convolved]
    qkv = functional.silu((window * layer.taps).sum(0)).to(row.dtype).float()
    qk = qkv[: -layer.outputs].view(2, layer.key_heads, -1)
    qk = qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    q, k = qk.repeat_interleave(layer.heads // layer.key_heads, dim=1)[..., None]
    v = qkv[-layer.outputs :].view(layer.heads, -1)

    kept = torch.exp(-layer.rates * functional.softplus(fading + layer.offsets))
    matrix = matrix * kept[:, None, None]  # [heads, key_size, value_size]
    correction = (v - (matrix * k).sum(1)) * strength.sigmoid()[:, None]
    matrix = matrix + k * correction[:, None]
    read = (matrix * q).sum(1) * layer.key_size**-0.5
    normed = functional.rms_norm(read, layer.norm_weight.shape, layer.norm_weight, layer.eps)
    return window[1 - TAPS :], matrix, normed.flatten() * functional.silu(gates)
