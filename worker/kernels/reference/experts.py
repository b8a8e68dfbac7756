"""The reference for choosing experts, and for adding up what they give."""

import torch
from torch import Tensor

from tokenspool.worker.kernels.layers import Routes, Routing


def route(scores: Tensor, routing: Routing, out: Routes) -> None:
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


def mix_experts(x: Tensor, routes: Routes, shared: Tensor | None, out: Tensor) -> None:
    out.copy_((x[routes.places] * routes.shares[..., None]).sum(1))
    if shared is not None:
        out += shared
