"""What a back end provides, and the data that its kernels take."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's tokens, sequence after sequence with no padding between. All are int32."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens] where each one's K and V go: page * PAGE_TOKENS + offset
    starts: Tensor  # [sequences + 1] each sequence's first row in this batch
    page_starts: Tensor  # [sequences] each sequence's first entry in `pages`
    pages: Tensor  # every sequence's pages, in order
    logit_rows: Tensor | None  # [wanted] the rows that need logits; None for all, in order
    longest: int  # The most rows of any one sequence.


@dataclass(frozen=True, slots=True)
class Weight:
    """A linear layer, laid out as its back end likes."""

    matrix: Tensor
    bias: Tensor | None
    outputs: int


@dataclass(frozen=True, slots=True)
class Attention:
    """The shape of one layer's causal attention."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int = 0  # A token sees this many positions, its own included; 0 for all.
    soft_cap: float = 0.0  # Scores become cap * tanh(score / cap); 0 for none.

    @property
    def qkv_size(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size


@dataclass(frozen=True, slots=True)
class Rotation:
    """What is done to each Q and K head before attention: an optional RMSNorm, then RoPE."""

    table: Tensor  # [context, head_size] float32: each position's cosines, then its sines
    q_gain: Tensor | None = None  # [head_size]
    k_gain: Tensor | None = None
    eps: float = 0.0


class Cache(NamedTuple):
    """One layer's pages, in order, each as its back end likes. Unwritten slots may hold NaN."""

    keys: Tensor
    values: Tensor


class Draws(NamedTuple):
    tokens: Tensor  # [rows] int32; -1 where the logits hold NaN or have no finite maximum
    floors: Tensor  # [rows] float32; only logits at or above it could be drawn


class Scores(NamedTuple):
    logprobs: Tensor  # [targets] float32; NaN where the logits hold NaN or have no finite maximum
    ranks: Tensor  # [targets] int32
    top_ids: Tensor  # [targets, top] int32, best first, the lowest id first on a tie
    top_logprobs: Tensor  # [targets, top] float32; -inf where fewer tokens are possible

    @staticmethod
    def empty(targets: int, top: int, device: torch.device) -> "Scores":
        return Scores(
            torch.empty(targets, dtype=torch.float32, device=device),
            torch.empty(targets, dtype=torch.int32, device=device),
            torch.empty(targets, top, dtype=torch.int32, device=device),
            torch.empty(targets, top, dtype=torch.float32, device=device),
        )


class Kernels(Protocol):
    """Matrices are contiguous, with a row per token. Results go to `out`, which the caller owns."""

    name: str
    device: torch.device
    dtype: torch.dtype  # Of weights and of the KV cache.
    activations: torch.dtype  # Of every matrix between kernels, and of norm gains.

    def pack(self, matrix: Tensor, bias: Tensor | None) -> Weight:
        """Lay out `matrix` [outputs, inputs] for `linear` and `embed`."""

    def pack_gated(self, matrix: Tensor, bias: Tensor | None) -> Weight:
        """Lay out `matrix` [2 * outputs, inputs], gate above up, for `gated_linear`."""

    def new_cache(self, attention: Attention, pages: int) -> Cache: ...

    def embed(self, tokens: Tensor, weight: Weight, out: Tensor) -> None: ...

    def linear(self, x: Tensor, weight: Weight, out: Tensor) -> None:
        """`out` may be float32 whatever the activations are: logits are not rounded."""

    def gated_linear(self, x: Tensor, weight: Weight, out: Tensor) -> None:
        """SiLU(gate) * up."""

    def add_rms_norm(
        self, residual: Tensor, delta: Tensor | None, gain: Tensor, eps: float, out: Tensor
    ) -> None:
        """Add `delta` to `residual` in place, and normalise the sum into `out`."""

    def rotate_and_store(
        self,
        qkv: Tensor,
        attention: Attention,
        rotation: Rotation | None,
        cache: Cache,
        batch: Batch,
    ) -> None:
        """Rotate Q in place in `qkv` [tokens, qkv_size], and write the rotated K and V to pages."""

    def attend(
        self, qkv: Tensor, attention: Attention, cache: Cache, batch: Batch, out: Tensor
    ) -> None:
        """Attention of each Q over the cache, up to its own position.

        Nothing stored at a later position may reach a row, not even a NaN times zero: the row's
        page may be shared with another job.
        """

    def sample(self, logits: Tensor, parameters: Tensor) -> Draws:
        """Draw a token from each row of float32 `logits`.

        `parameters` [rows, 5] holds temperature, top-k, top-p, min-p and a uniform number below 1.
        Temperature 0 takes the first maximum. Otherwise the three filters each raise the floor,
        so tied logits stay or go together, and the token is the one at which the running sum of
        the remaining probabilities, in id order, passes the uniform number.
        """

    def score(self, logits: Tensor, rows: Tensor, targets: Tensor, top: int) -> Scores:
        """Log-softmax of `logits[rows[i]]`, read at `targets[i]` and at its `top` best ids."""

    def buckets(self, max_sequences: int) -> list[int]:
        """The batch sizes at which decode steps are worth capturing, in rising order."""

    def capture(self, step: Callable[[], object]) -> Callable[[], None]:
        """Return a cheaper way to repeat the kernel calls of `step` on the same buffers."""
