"""Adapters' updates, one adapter and one expert at a time."""

from itertools import pairwise

import torch
from torch import Tensor

from tokenspool.worker.kernels.layers import Routes, Weight


def add_lora(
    x: Tensor, weight: Weight, adapters: Tensor, routes: Routes | None, out: Tensor
) -> None:
    lora, starts = weight.lora, [0, len(out)]
    assert lora
    if routes is not None:
        x = x[routes.rows] if weight.gate else x
        adapters, starts = adapters[routes.rows], routes.starts.tolist()
    for expert, (start, end) in enumerate(pairwise(starts)):
        for slot in adapters[start:end].unique().tolist():
            rows = start + torch.nonzero(adapters[start:end] == slot)[:, 0]
            loaded = lora.table.factors.get(slot, {})
            for column, (first, last) in enumerate(pairwise(lora.edges), lora.first_column):
                if factors := loaded.get(column):
                    a, b = factors[:2] if routes is None else (each[expert] for each in factors[:2])
                    low = x[rows].float() @ a.float().T if x.ndim == 2 else a.T[x[rows]].float()
                    update = low @ b.float().T * weight.scale
                    out[rows, first:last] = (out[rows, first:last] + update).to(out.dtype)
