"""Where a step's matrices lie between kernels, and where ranks exchange their columns."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from tokenspool.worker.kernels.interface import Kernels
from tokenspool.worker.kernels.layers import Routes, Routing, Weight
from tokenspool.worker.kernels.slots import BASE_SLOT
from tokenspool.worker.models.ranks import Ranks


class Workspace:
    """The buffers between kernels, which all layers share.

    Each is made when it is first asked for, large enough for any step. It never moves after that,
    so a captured step can be replayed.
    """

    def __init__(self, kernels: Kernels, ranks: Ranks, tokens: int) -> None:
        self.kernels, self.ranks, self.tokens = kernels, ranks, tokens
        self._matrices: dict[tuple[str, int, int], Tensor] = {}
        self._routes: dict[Routing, Routes] = {}
        # Each token's slot in the table of adapters.
        self.adapters = torch.full([tokens], BASE_SLOT, dtype=torch.int32, device=kernels.device)

    def matrix(
        self, name: str, tokens: int, columns: int, each: int = 1, dtype: torch.dtype | None = None
    ) -> Tensor:
        """The buffer of this name and width, cut to `tokens` times `each` rows."""
        if (key := (name, columns, each)) not in self._matrices:
            dtype, device = dtype or self.kernels.activations, self.kernels.device
            self._matrices[key] = torch.empty(
                self.tokens * each, columns, dtype=dtype, device=device
            )
        return self._matrices[key][: tokens * each]

    def multiply(
        self, x: Tensor, weight: Weight, out: Tensor, routes: Routes | None = None
    ) -> None:
        """A matmul, or with `routes` those of the experts, with each token's adapter."""
        adapters = self.adapters if weight.lora else None
        if routes is None:
            self.kernels.linear(x, weight, out, adapters)
        else:
            self.kernels.grouped_linear(x, weight, routes, out, adapters)

    def linear(self, name: str, x: Tensor, *weights: Weight) -> Tensor:
        """The matmuls with several weights are put side by side."""
        out = self.matrix(name, len(x), sum(each.outputs for each in weights))
        if len(weights) == 1:
            self.multiply(x, weights[0], out)
        else:
            parts = [self.linear(f"{name} {at}", x, each) for at, each in enumerate(weights)]
            self.kernels.in_order(partial(torch.cat, parts, 1, out=out))
        return out

    def routes(self, routing: Routing, tokens: int) -> Routes:
        if routing not in self._routes:
            self._routes[routing] = Routes.empty(self.tokens, routing, self.kernels.device)
        return self._routes[routing].first(tokens)

    @contextmanager
    def own_columns(
        self, name: str, weight: Weight, out: Tensor, each: int = 1
    ) -> Iterator[Tensor]:
        """Where to write this rank's outputs. Afterwards `out` has every rank's."""
        if not weight.shared_outputs:
            yield out
            return
        own = self.matrix(f"own {name}", len(out) // each, weight.outputs, each, out.dtype)
        yield own
        self._gather(name, own, out, each)

    def of_all_ranks(self, name: str, own: Tensor) -> Tensor:
        if self.ranks.size == 1:
            return own
        out = self.matrix(f"all {name}", len(own), own.shape[1] * self.ranks.size)
        self._gather(name, own, out)
        return out

    def embed(self, tokens: Tensor, weight: Weight, out: Tensor) -> None:
        kernels, ranks = self.kernels, self.ranks
        if weight.shared_outputs:
            rows = self.matrix("own tokens", len(tokens), 1, dtype=tokens.dtype)[:, 0]
            kernels.in_order(partial(ranks.own_rows, tokens, weight, rows))
            kernels.embed(rows, weight, out)
            kernels.in_order(partial(ranks.gather_rows, tokens, weight, out))
        else:
            kernels.embed(tokens, weight, out)
        if weight.lora:
            kernels.add_lora(tokens, weight, self.adapters, None, out)

    def _gather(self, name: str, own: Tensor, out: Tensor, each: int = 1) -> None:
        shape = len(own) // each, own.shape[1], each * self.ranks.size
        buffer = self.matrix(f"stacked {name}", *shape, own.dtype)
        self.kernels.in_order(partial(self.ranks.gather, own, buffer, out))
