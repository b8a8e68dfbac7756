"""What the engine needs from a model."""

from typing import Protocol

from torch import Tensor

from tokenspool.worker.kernels.interface import Attention, Batch, Cache, Kernels


class Model(Protocol):
    kernels: Kernels
    vocabulary: int  # The width of the logits.
    context: int
    attentions: list[Attention]  # One per layer of KV cache.
    caches: list[Cache]  # Made by `reserve`.
    capturable: bool  # Whether a decode step is kernel calls alone, on buffers that never move.

    def reserve(self, pages: int, tokens: int, logit_rows: int) -> None:
        """Allocate a KV cache of `pages`, and whatever a step of this size needs."""

    def forward(self, batch: Batch) -> Tensor:
        """Float32 logits [wanted, vocabulary], which are valid until the next call."""
