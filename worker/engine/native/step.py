"""What the scheduler and the runner exchange: plain arrays, with no object that either can change.

    Scheduler ── Step, Masks ──> Runner ── Outcome ──> EngineCore

The runner knows a sequence only as a slot, which is its row in each of the device's tables.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from tokenspool.worker.engine.interface import IMPOSSIBLE, Score
from tokenspool.worker.kernels.ragged import Ints
from tokenspool.worker.kernels.slots import SKIP

Floats = npt.NDArray[np.float32]

# A job has one sequence that samples, but it may have a thousand short ones that score candidates.
SCORING_SLOTS = 256
# The most drafted tokens in one step, of all its sequences together.
DRAFT_ROWS = 256


@dataclass(frozen=True, slots=True)
class Limits:
    max_jobs: int
    step_tokens: int
    logit_rows: int
    pages: int  # For each page table. With sliding windows, the tables pool them.
    states: int = 0  # For a model with recurrent layers.
    # Of `step_tokens` and of `logit_rows`, so many are kept for finishing an image whose tokens
    # have to be in one step.
    overrun: int = 0

    @property
    def sampling_slots(self) -> range:
        """For sequences that generate. Only these have table rows as wide as the vocabulary."""
        return range(1, 1 + self.max_jobs)

    @property
    def sample_rows(self) -> int:
        """The most rows that sample in one step."""
        return min(self.max_jobs + DRAFT_ROWS, self.logit_rows)

    @property
    def scoring_slots(self) -> range:
        first = self.sampling_slots.stop
        return range(first, first + max(self.max_jobs, SCORING_SLOTS))


class Cells(NamedTuple):
    """Values for some cells of a table that has a row for each slot."""

    slots: Ints
    columns: Ints
    values: npt.NDArray[Any]


class Masks(NamedTuple):
    """Which tokens may be sampled, as `tokens.Mask` describes."""

    rows: Ints  # Of the table of masks. Each slot's is its own number, and drafts' come after.
    words: Ints  # [rows, words]


class Admissions(NamedTuple):
    """The sequences that start to sample with this step. Nothing here is ever sent again."""

    slots: Ints
    settings: npt.NDArray[np.void]  # [slots] of `slots.SETTINGS`
    tops: Ints  # [slots] the alternatives to score each token with, or SKIP for no score
    # Each row that these touch is cleared first.
    biases: Cells | None
    counts: Cells | None
    masks: Masks | None


class Targets(NamedTuple):
    """Given tokens to score: those of a prompt, or the last tokens of candidates."""

    rows: Ints  # [targets] indices into `Step.scored_rows`
    tokens: Ints  # [targets]
    tops: Ints  # [targets] how many alternatives


class StateMoves(NamedTuple):
    """Which recurrent states a step reads and writes: `StateRows`, on the host."""

    sources: Ints  # [spans]
    targets: Ints  # [rows]


class StepImages(NamedTuple):
    """`ImageRows`, on the host."""

    rows: npt.NDArray[np.int64]
    embeddings: Floats
    grid: Ints | None
    last_seen: Ints  # For every row of the step, as in `Batch`.


@dataclass(frozen=True, slots=True)
class Step:
    """A span is a run of one sequence's tokens. The step's rows are its spans, end to end."""

    slots: Ints  # [spans]
    positions: Ints  # [spans] of each one's first token
    lengths: Ints  # [spans]
    tokens: Ints  # [rows], with LAST_SAMPLED for one that only the device knows yet

    # A span samples from the row of its sequence's last token. Any rows after that hold draft
    # tokens, and sample too: each such sample counts if the draft was right up to there.
    # A column has the row, then the kernels' `SampleRows`: slot, position, draft token and mask.
    samples: Ints  # [5, samples]
    sample_counts: Ints  # [spans that sample]
    draft_masks: Masks | None
    scored_rows: Ints  # The other rows whose logits are needed.
    targets: Targets | None

    admissions: Admissions | None
    new_pages: Cells | None  # A column is an index into `Sequence.pages`.
    page_copies: Ints | None  # [2, copies] from which page, and to which, before anything runs
    states: StateMoves | None
    adapters: Ints  # [spans] each one's slot in the table of adapters
    rope_positions: Ints | None  # [rows], if any sequence has images
    images: StepImages | None

    @property
    def logit_rows(self) -> int:
        return len(self.samples[0]) + len(self.scored_rows)


class Logprobs(NamedTuple):
    """`Scores`, on the host. Row i has `tops[i]` alternatives, or nothing if that is SKIP."""

    tops: Ints
    logprobs: Floats
    ranks: Ints
    top_ids: Ints
    top_logprobs: Floats

    def rows(self, which: npt.NDArray[Any]) -> "Logprobs":
        columns: tuple[npt.NDArray[Any], ...] = self
        return Logprobs(*(column[which] for column in columns))

    def as_scores(self) -> list[Score]:
        """One for each row that was scored, without alternatives that could not be sampled."""
        skipped = self.tops == SKIP
        tops, logprobs, ranks, ids, top_logprobs = self.rows(~skipped) if skipped.any() else self
        finite = np.where(logprobs == -np.inf, IMPOSSIBLE, logprobs).tolist()
        there = (np.arange(ids.shape[1]) < tops[:, None]) & (top_logprobs > -np.inf)
        pairs = [*zip(ids[there].tolist(), top_logprobs[there].tolist(), strict=True)]
        ends = there.sum(axis=1).cumsum().tolist()
        alternatives = [pairs[start:end] for start, end in zip([0, *ends], ends, strict=False)]
        return [*map(Score, finite, ranks.tolist(), alternatives)]


@dataclass(frozen=True, slots=True)
class Outcome:
    counts: Ints  # [spans that sample] how many tokens each has gained: one, or more with a draft
    tokens: Ints  # Theirs, end to end; -1 where the logits were not finite.
    token_scores: Logprobs | None  # [tokens]
    target_scores: Logprobs | None  # [targets]
