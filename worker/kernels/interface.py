"""What a back end provides, and a step's data as its kernels take it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.kernels.layers import (
    Activation,
    Attention,
    Cache,
    Gate,
    LayerNorm,
    Matmul,
    Recurrence,
    Reduction,
    Rotation,
    Routes,
    Routing,
    States,
    Weight,
)
from tokenspool.worker.kernels.lora import RANK_STEP, Factors, padded
from tokenspool.worker.kernels.quantised import Format, Matrix, Quantised
from tokenspool.worker.kernels.ragged import Ints
from tokenspool.worker.kernels.slots import SETTINGS, SKIP
from tokenspool.worker.tokens import mask_words


class KernelError(RuntimeError):
    """A kernel could not be compiled or launched, or its results are wrong."""


class StateRows(NamedTuple):
    """Which recurrent states a step reads and writes.

    A state that a sequence writes is read by no other sequence of the step.
    """

    sources: Tensor  # [sequences] int32: the state before each one's first row
    targets: Tensor  # [tokens] int32: where to save the state after each row, or 0 for nowhere


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's tokens, sequence after sequence with no padding between. All are int32.

    To fill a captured size, it may end with rows of no sequence, and with sequences of no rows.
    """

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    locations: Tensor  # [tokens] where each one's K and V go: page * PAGE_TOKENS + offset
    starts: Tensor  # [sequences + 1] each sequence's first row in this batch
    page_starts: Tensor  # [sequences] each sequence's first entry in `pages`
    pages: Tensor  # every sequence's pages, in order
    work: Tensor  # what `plan_attention` gave for this step
    decoding: bool  # A promise that no sequence has more than one row.
    states: StateRows | None = None  # For a model with recurrent layers.
    # [tokens] the last position that each sees, if not its own. It lies within the step, and never
    # falls from one row of a sequence to the next.
    last_seen: Tensor | None = None

    @property
    def horizons(self) -> Tensor:
        return self.positions if self.last_seen is None else self.last_seen


@dataclass(frozen=True, slots=True)
class SlotTables:
    """A row for each slot. From `settings` on, only for the slots of sequences that sample."""

    pages: Tensor  # [slots, the most pages of one sequence] int32
    last_sampled: Tensor  # [slots] int32
    settings: Tensor  # [slots, SETTING_WORDS] int32: the bytes of a `SETTINGS` record
    masks: Tensor  # [slots + samples, mask_words(vocabulary)] int32; the last rows are for drafts
    biases: Tensor  # [slots, vocabulary] float32
    # [slots, vocabulary] float32: how often each id was generated, plus 0.5 if the prompt has it
    counts: Tensor
    raw_logits: Tensor  # [samples, vocabulary] float32: a copy, while the row itself is processed

    @staticmethod
    def empty(
        slots: int,
        sampling_slots: int,
        samples: int,
        pages: int,
        vocabulary: int,
        device: torch.device,
    ) -> "SlotTables":
        """For steps of up to `samples` rows that sample. Only the padding slot is ready.

        On a CPU, a row costs no memory until it is used.
        """
        words = partial(torch.zeros, dtype=torch.int32, device=device)
        settings = np.zeros(sampling_slots, SETTINGS)
        settings["temperature"] = SKIP
        floats = partial(torch.empty, dtype=torch.float32, device=device)
        return SlotTables(
            words(slots, pages),
            words(slots),
            torch.from_numpy(settings.view(np.int32).reshape(sampling_slots, -1)).to(device),
            words(sampling_slots + samples, mask_words(vocabulary)),
            *(floats(rows, vocabulary) for rows in (sampling_slots, sampling_slots, samples)),
        )


class SampleRows(NamedTuple):
    """Which sequence each row of logits samples for. Any other row has the padding slot.

    A sequence with a draft has several rows, one after the other. Each assumes that the rows
    before it sampled their draft tokens, and counts only if they did.
    """

    slots: Tensor  # [rows] int32
    positions: Tensor  # [rows] int32: of the token to be sampled
    draft_tokens: Tensor  # [rows] int32: what the next row takes that token to be, or NO_DRAFT
    masks: Tensor  # [rows] int32: its row of `SlotTables.masks`


class Samples(NamedTuple):
    tokens: Tensor  # [rows] int32; -1 where the logits hold NaN or have no finite maximum
    floors: Tensor  # [rows] float32; only logits at or above it could be sampled

    @staticmethod
    def empty(rows: int, device: torch.device) -> "Samples":
        return Samples(
            torch.empty(rows, dtype=torch.int32, device=device),
            torch.empty(rows, dtype=torch.float32, device=device),
        )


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
    """Matrices are contiguous, with a row per token. Results go to `out`, which the caller owns.

    A method with a body is the default, for back ends that have no better way.
    """

    name: str
    device: torch.device
    dtype: torch.dtype  # Of weights and of the KV cache.
    activations: torch.dtype  # Of every matrix between kernels, and of norm weights.

    def pack(self, matrix: Matrix, bias: Tensor | None, gate: Gate | None = None) -> Weight:
        """Lay out `matrix` [outputs, inputs] for `linear`, and if it is plain, for `embed`.

        With a `gate`, the matrix is [2 * outputs, inputs]: the gate projection above the up one.
        Experts' matrices and biases have one more axis in front, and are for `grouped_linear`.
        """

    def pack_factors(self, a: Tensor, b: Tensor) -> Factors:
        """Lay out an adapter's A [rank, inputs] and B [outputs, rank]. Any thread may call this."""
        a, b = padded(a, RANK_STEP, 1), padded(b, 1, RANK_STEP)
        # Copies, so that each is aligned and none keeps a file mapped.
        a, b = (
            each.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)
            for each in (a, b)
        )
        return Factors(a, b, b.shape[-1])

    def gather_factors(self, factors: dict[int, Factors]) -> dict[int, Factors]:
        """All those of one adapter, moved to wherever they are quickest to read."""
        return factors

    def quantise(self, matrix: Tensor, format: Format) -> Quantised:
        """For `pack`, so that the matmul is in integers. Only the C kernels do this."""
        raise SetupError(f"the {self.name} back end cannot quantise")

    def new_cache(self, attention: Attention, pages: int) -> Cache: ...

    def tune(self, shape: Matmul | Attention) -> None:
        """Choose the fastest way to run this shape on this device."""
        return

    def row_steps(self, matmul: Matmul) -> Sequence[int]:
        """The numbers of rows, of the step or its average expert, past which it runs other code."""
        return ()

    def look_up(self, slots: Tensor, tables: SlotTables, batch: Batch) -> None:
        """From each row's slot, fill in `batch.locations` and any token that is `LAST_SAMPLED`."""

    def gather(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        torch.index_select(x, 0, rows, out=out)

    def embed(self, tokens: Tensor, weight: Weight, out: Tensor) -> None: ...

    def linear(
        self, x: Tensor, weight: Weight, out: Tensor, adapters: Tensor | None = None
    ) -> None:
        """The matmul, and then the weight's gate if it has one. For logits, `out` is float32.

        With `adapters`, the updates of `add_lora` come between the two.
        """

    def add_lora(
        self, x: Tensor, weight: Weight, adapters: Tensor, routes: Routes | None, out: Tensor
    ) -> None:
        """Add each row's update from its adapter, times the weight's scale, to ungated outputs.

        `adapters` [tokens] int32 has each token's slot in the table of `weight.lora`. The rows are
        those of `linear`, or with `routes` those of `grouped_linear`. For an embedding, `x` is the
        token ids. A row whose slot has nothing for this weight keeps its bits.
        """

    def route(self, scores: Tensor, routing: Routing, out: Routes) -> None:
        """Choose experts by float32 `scores` [rows, experts]. A row with NaN gets NaN shares."""

    def grouped_linear(
        self, x: Tensor, weight: Weight, routes: Routes, out: Tensor, adapters: Tensor | None = None
    ) -> None:
        """At each place of `out`, the matmul with the matrix of that place's expert.

        A gated matmul comes first, so its `x` has a row for each token. The other's has one for
        each place.
        """

    def mix_experts(self, x: Tensor, routes: Routes, shared: Tensor | None, out: Tensor) -> None:
        """Add up each row's places in `x` by their shares, best expert first, and then `shared`."""

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> None:
        """Multiply `x` in place by the sigmoid of `gates`, which has its shape or one column."""

    def recur(
        self, x: Tensor, recurrence: Recurrence, states: States, batch: Batch, out: Tensor
    ) -> None:
        """Run the recurrence token by token, so that it does not matter where a step ends.

        `x` [tokens, recurrence.inputs] is overwritten.
        """

    def add_rms_norm(
        self, residual: Tensor, delta: Tensor | None, norm_weight: Tensor, eps: float, out: Tensor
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

    def plan_attention(
        self,
        attentions: Sequence[Attention],
        positions: Ints,
        lengths: Ints,
        decoding: bool,
        sees_ahead: bool = False,
    ) -> Ints:
        """On the host, share out the attention of spans that start at `positions`.

        The plan is data, so one captured step can follow a new one each time. A back end that
        shares out its work as it runs gives an empty one. With `sees_ahead`, there is a
        `last_seen`.
        """
        return np.empty(0, np.int32)

    def plan_size(self, tokens: int) -> int:
        """The longest plan for a step of this many tokens."""
        return 0

    def attend(
        self, qkv: Tensor, attention: Attention, cache: Cache, batch: Batch, out: Tensor
    ) -> None:
        """Attention of each Q over the cache, up to its own position or its `last_seen`.

        Nothing stored at a later position may reach a row, not even a NaN times zero: the row's
        page may be shared with another job.
        """

    def attend_whole(
        self, qkv: Tensor, attention: Attention, starts: Tensor, longest: int, out: Tensor
    ) -> None:
        """An encoder's attention, in which each row sees all of its sequence. It needs no cache.

        `starts` is as in `Batch`, and `longest` is the most rows of one sequence. Each head has a
        KV head of its own.
        """

    def add_layer_norm(self, x: Tensor, delta: Tensor, norm: LayerNorm) -> None:
        """Replace `x` with the LayerNorm of `x + delta`."""

    def activate(self, x: Tensor, activation: Activation) -> None:
        """In place."""

    def pool(self, x: Tensor, spans: Tensor, reduction: Reduction, out: Tensor) -> None:
        """Reduce each span of rows to a float32 row of `out`.

        `spans` [sequences, 3] int32 has each one's first row, its count of rows, which is at least
        1, and the position of that first row in its sequence.
        """

    def process_logits(
        self, logits: Tensor, rows: SampleRows, tables: SlotTables, parameters: Tensor
    ) -> None:
        """Write each row's `parameters` for `sample`, and apply its bias, penalties and mask.

        Penalties count the draft tokens before the row too. A row that changes, and is to be scored
        raw, is first copied to `tables.raw_logits`.
        """

    def sample(self, logits: Tensor, parameters: Tensor, out: Samples) -> None:
        """Sample a token from each row of float32 `logits`, unless its temperature is `SKIP`.

        `parameters` [rows, 5] holds temperature, top-k, top-p, min-p and a uniform number below 1.
        Temperature 0 takes the first maximum. Otherwise the three filters each raise the floor,
        so tied logits stay or go together, and the token is the one at which the running sum of
        the remaining probabilities, in id order, passes the uniform number.
        """

    def record_samples(
        self, logits: Tensor, rows: SampleRows, tables: SlotTables, samples: Samples
    ) -> None:
        """Note each token that counts in its slot, and leave in `logits` what to score it against.

        That is the raw row, or the row over its temperature, with -inf for filtered-out tokens.
        """

    def score(
        self, logits: Tensor, rows: Tensor, targets: Tensor, tops: Tensor, out: Scores
    ) -> None:
        """Log-softmax of `logits[rows[i]]`, read at `targets[i]` and at its `tops[i]` best ids.

        Where `tops[i]` is `SKIP`, nothing is written. A target of -1, a failed sample, counts as 0.
        """

    def buckets(self, most: int) -> list[int]:
        """The numbers of rows, rising to at most `most`, at which steps are worth capturing."""
        return []

    def capture(self, step: Callable[[], object]) -> Callable[[], object]:
        """Return a cheaper way to repeat the kernel calls of `step` on the same buffers.

        This calls `step`, and its kernels may run: give it inputs on which they do no harm.
        """
        step()
        return step

    def in_order(self, action: Callable[[], object]) -> None:
        """Run PyTorch operations between two kernels, so that a captured step repeats them too."""
        action()
