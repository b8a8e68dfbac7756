"""What the engine needs from a model."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from tokenspool.worker.kernels.interface import Batch, Kernels
from tokenspool.worker.kernels.layers import Attention, Cache, Recurrence
from tokenspool.worker.models.cache_layout import CacheLayout
from tokenspool.worker.models.ranks import Ranks


class Model(Protocol):
    kernels: Kernels
    ranks: Ranks  # With several, the layers and caches below are this process's share.
    vocabulary: int  # The width of the logits.
    context: int
    attentions: list[Attention]  # One for each layer that attends,
    recurrences: list[Recurrence]  # and for each that keeps a state instead.
    layout: CacheLayout
    caches: list[Cache]  # Made by `reserve`, one for each of `layout.caches`.
    capturable: bool  # Whether a step is kernel calls alone, on buffers that never move.

    def reserve(self, pages: int, tokens: int, logit_rows: int, states: int = 1) -> None:
        """Allocate a KV cache of `pages`, recurrent `states`, and all that such a step needs."""

    def forward(self, batches: Sequence[Batch], logit_rows: Tensor) -> None:
        """Run the step, at least as far as its last K and V. Each page table has its own batch.

        A capturable model leaves `logit_rows` to `logits`. Each of the two then has one size that
        varies, so there is no need to capture every pair of sizes.
        """

    def logits(self, logit_rows: Tensor) -> Tensor:
        """Float32 [logit_rows, vocabulary] of the last `forward`, valid until the next."""
