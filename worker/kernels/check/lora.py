"""The check of adapters' updates, on a matmul of a model's own shape."""

from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from tokenspool.worker.kernels.check.comparison import Comparison
from tokenspool.worker.kernels.interface import Kernels
from tokenspool.worker.kernels.layers import Matmul, Routes, Routing

SLOTS = (1, 0, 2, 1, 1, 2, 1)  # Each row's adapter. Slot 0 is empty.


class LoraCheck(Comparison):
    def updates(self, matmul: Matmul, routing: Routing | None = None, embeds: bool = False) -> None:
        """With `embeds`, the weight is an embedding, and `matmul.inputs` is the vocabulary."""
        lora, inputs = matmul.weight.lora, matmul.inputs
        assert lora
        experts, rows, width = (routing.experts,) if routing else (), len(SLOTS), lora.edges[-1]
        ranks = {1: 3, 2: min(20, lora.table.most_rank)}
        factors = {
            (slot, column): (
                self._random(*experts, rank, inputs, scale=1 if embeds else inputs**-0.5),
                self._random(*experts, last - first, rank, scale=rank**-0.5),
            )
            for slot, rank in ranks.items()
            for column, (first, last) in enumerate(pairwise(lora.edges), lora.first_column)
            if slot == 2 or column == lora.first_column
        }
        adapters = torch.tensor(SLOTS, dtype=torch.int32, device=self._device)
        x = self._random(rows, inputs)
        if embeds:
            x = torch.randint(inputs, [rows], dtype=torch.int32, device=self._device)
        scores, before = self._random(rows, *experts), self._random(rows, width)

        def run(each: Kernels, count: int) -> Tensor:
            table = lora.table.like(slots=3, dtype=each.dtype)
            for slot in ranks:
                own = {at: pair for (whose, at), pair in factors.items() if whose == slot}
                table.put(slot, {at: each.pack_factors(*pair) for at, pair in own.items()})
            weight, routes = replace(matmul.weight, lora=replace(lora, table=table)), None
            own_x = x[:count] if embeds else x[:count].to(each.activations)
            out = before[:count].to(torch.float32 if matmul.logits else each.activations, copy=True)
            if routing:
                routes = Routes.empty(count, routing, self._device)
                self._reference.route(scores[:count], routing, routes)
                own_x, out = own_x if weight.gate else own_x[routes.rows], out[routes.rows]
            each.add_lora(own_x, weight, adapters[:count], routes, out)
            return out[routes.places].flatten(1) if routes else out

        what, ours = f"an adapter of {inputs} inputs by {width} outputs", run(self._kernels, rows)
        self._close(what, ours, run(self._reference, rows))
        if self._exact:
            self._same_bits(what, run(self._kernels, 1), ours)
