"""What the engine needs from a model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from tokenspool.worker.kernels.interface import Batch, Kernels
from tokenspool.worker.kernels.layers import Attention, Cache, Recurrence
from tokenspool.worker.models.adapters import Adapters
from tokenspool.worker.models.cache_layout import CacheLayout
from tokenspool.worker.models.ranks import Ranks


class ImageRows(NamedTuple):
    """The rows of a step that come from images. Such a step is never captured."""

    rows: Tensor  # [count] int64
    # [1 + more, count, hidden]: these rows' embeddings, then what to add after the first layers
    embeddings: Tensor
    grid: Tensor | None  # [count, 2] with M-RoPE, each one's position down and across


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
    adapters: Adapters | None
    adapter_slots: Tensor  # [tokens] int32, made by `reserve`: each row's, if there are adapters

    def reserve(self, pages: int, tokens: int, logit_rows: int, states: int = 1) -> None:
        """Allocate a KV cache of `pages`, recurrent `states`, and all that such a step needs."""

    def forward(
        self,
        batches: Sequence[Batch],
        logit_rows: Tensor,
        rope_positions: Tensor | None = None,
        images: ImageRows | None = None,
    ) -> None:
        """Run the step, at least as far as its last K and V. Each page table has its own batch.

        A capturable model leaves `logit_rows` to `logits`. Each of the two then has one size that
        varies, so there is no need to capture every pair of sizes. `rope_positions` [tokens]
        are for a model whose RoPE counts an image as fewer positions than it has tokens.
        """

    def logits(self, logit_rows: Tensor, images: ImageRows | None = None) -> Tensor:
        """Float32 [logit_rows, vocabulary] of the last `forward`, valid until the next."""
