"""An encoder's own kernels, in plain PyTorch."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from tokenspool.worker.kernels.layers import Activation, Attention, LayerNorm, Reduction

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.GELU: functional.gelu,
    Activation.TANH: torch.tanh,
    Activation.RELU: torch.relu,
    Activation.GELU_TANH: partial(functional.gelu, approximate="tanh"),
}


def attend_whole(
    qkv: Tensor, attention: Attention, starts: Tensor, longest: int, out: Tensor
) -> None:
    for start, end in pairwise(starts.tolist()):
        q, k, v = qkv[None, start:end].unflatten(2, (3, attention.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, scale=attention.scale)
        out[start:end] = mixed[0].transpose(0, 1).flatten(1)


def add_layer_norm(x: Tensor, delta: Tensor, norm: LayerNorm) -> None:
    x.copy_(functional.layer_norm(x.float() + delta, norm.weight.shape, *norm))


def activate(x: Tensor, activation: Activation) -> None:
    x.copy_(_ACTIVATIONS[activation](x))


def pool(x: Tensor, spans: Tensor, reduction: Reduction, out: Tensor) -> None:
    for pooled, (first, count, position) in zip(out, spans.tolist(), strict=True):
        rows = x[first : first + count].float()
        if reduction is Reduction.MAX:
            pooled.copy_(rows.amax(0))
        elif reduction is Reduction.MEAN_BY_POSITION:
            weights = torch.arange(position + 1.0, position + count + 1, device=x.device)
            pooled.copy_(weights @ rows / weights.sum())
        else:
            pooled.copy_(rows.sum(0) / (count if reduction is Reduction.MEAN else count**0.5))
