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
    capturable: bool  # Whether a step is kernel calls alone, on buffers that never move.

    def reserve(self, pages: int, tokens: int, logit_rows: int) -> None:
        """Allocate a KV cache of `pages`, and whatever a step of this size needs."""

    def forward(self, batch: Batch, logit_rows: Tensor) -> None:
        """Run the step, at least as far as its last K and V.

        A capturable model leaves `logit_rows` to `logits`. Each of the two then has one size that
        varies, so there is no need to capture every pair of sizes.
        """

    def logits(self, logit_rows: Tensor) -> Tensor:
        """Float32 [logit_rows, vocabulary] of the last `forward`, valid until the next."""
