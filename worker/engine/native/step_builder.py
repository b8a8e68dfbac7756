"""The spans that the scheduler chooses, gathered into a `Step`."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from tokenspool.worker.engine.native.cache.states import StatePool
from tokenspool.worker.engine.native.images.layout import place_images
from tokenspool.worker.engine.native.sequence import Sequence
from tokenspool.worker.engine.native.slot_settings import admissions_of, masks_of
from tokenspool.worker.engine.native.step import Cells, Step, Targets
from tokenspool.worker.kernels.paging import PAGE_TOKENS
from tokenspool.worker.kernels.ragged import Ints, first_of_each, places_within
from tokenspool.worker.kernels.slots import LAST_SAMPLED, NO_DRAFT

NO_COLUMNS = np.empty((5, 0), np.int32)
_adapter_of = attrgetter("adapter_slot")


class Draft(NamedTuple):
    """Tokens that are proposed to follow a sequence's last, for one step to check."""

    tokens: list[int]
    masks: list[Ints]  # Under a constraint, what may be sampled after each of them.


@dataclass(frozen=True, slots=True)
class Scheduled:
    """A step, and whose its results will be. Only `step` goes to the runner."""

    step: Step
    sequences: list[Sequence]  # One for each span.
    sampling: list[Sequence]  # One for each of `step.sample_counts`.
    scoring: list[tuple[Sequence, int]]  # Each with its number of `step.targets`.
    prompt_tokens: int
    drafted_tokens: int

    def pages_written(self, tables: int) -> list[int]:
        """The pages that this step writes to, and any that its sequences hold for later steps."""
        firsts = (self.step.positions // PAGE_TOKENS * tables).tolist()
        spans = zip(self.sequences, firsts, strict=True)
        copied = [] if self.step.page_copies is None else self.step.page_copies[1].tolist()
        return [page for sequence, first in spans for page in sequence.pages[first:]] + copied


class StepBuilder:
    def __init__(self, tokens: int, logit_rows: int, vocabulary: int) -> None:
        self.tokens, self.logit_rows = tokens, logit_rows  # What is left of the two budgets.
        self.sequences: list[Sequence] = []
        self._vocabulary = vocabulary
        # The decodes' part of `_spans` and `_samples`, in columns, and of `_tokens`.
        self._decodes, self._decode_samples = NO_COLUMNS[:3], NO_COLUMNS
        self._decode_tokens: Ints = NO_COLUMNS[0]
        self._draft_masks: dict[int, Ints] = {}
        self._spans: list[tuple[int, int, int]] = []  # Slot, position and length.
        self._tokens: list[int] = []
        self._sampling: list[Sequence] = []
        self._samples: list[tuple[int, int, int, int, int]] = []
        self._scoring: list[tuple[Sequence, int]] = []
        self._scored_rows: list[int] = []
        self._targets: tuple[list[int], list[int], list[int]] = [], [], []
        self._admitted: list[Sequence] = []
        self._pages: tuple[list[int], list[int], list[int]] = [], [], []
        self._copies: list[tuple[int, int]] = []
        self._prompt_tokens = 0

    @property
    def room(self) -> int:
        """How many more rows fit in the step, if each needs logits."""
        return max(min(self.tokens, self.logit_rows), 0)

    def admit(self, sequence: Sequence) -> None:
        if sequence.request.max_tokens:
            self._admitted.append(sequence)
        self.add_pages(sequence, 0)

    def add_pages(self, sequence: Sequence, first: int) -> None:
        slots, columns, pages = self._pages
        slots += [sequence.slot] * (len(sequence.pages) - first)
        columns += range(first, len(sequence.pages))
        pages += sequence.pages[first:]

    def copy_page(self, source: int, target: int) -> None:
        self._copies.append((source, target))

    def add_decodes(self, sequences: list[Sequence], slots: Ints, positions: Ints) -> None:
        """Each runs its last sampled token, and samples the next. Call this before `add_span`."""
        count = len(slots)
        self._decodes = np.array([slots, positions, np.ones(count)], np.int32)
        samples = [np.arange(count), slots, positions + 1, np.full(count, NO_DRAFT), slots]
        self._decode_samples = np.array(samples, np.int32)
        self._decode_tokens = np.full(count, LAST_SAMPLED, np.int32)
        self.sequences += sequences
        self._sampling += sequences
        self.tokens -= count
        self.logit_rows -= count

    def add_drafts(self, drafts: dict[Sequence, Draft], first_mask: int) -> None:
        """Lengthen the decodes, before any span is added. Masks take rows from `first_mask` on."""
        lengths = self._decodes[2]
        lengths += [len(drafts[each].tokens) if each in drafts else 0 for each in self.sequences]
        self._decode_samples = np.repeat(self._decode_samples, lengths, axis=1)
        self._decode_tokens = np.repeat(self._decode_tokens, lengths)
        rows, _, positions, draft_tokens, masks = self._decode_samples
        rows[:] = np.arange(len(rows))
        positions += places_within(lengths)
        for sequence, first in zip(self.sequences, first_of_each(lengths).tolist(), strict=True):
            if draft := drafts.get(sequence):
                last = first + len(draft.tokens)
                draft_tokens[first:last] = self._decode_tokens[first + 1 : last + 1] = draft.tokens
                for row, mask in enumerate(draft.masks, first + 1):
                    masks[row] = first_mask + row
                    self._draft_masks[first_mask + row] = mask
        self.tokens -= len(rows) - len(lengths)
        self.logit_rows -= len(rows) - len(lengths)

    def add_span(self, sequence: Sequence, end: int) -> None:
        """Add a chunk of a prompt: from the first token that is not computed, up to `end`."""
        request, tokens, start = sequence.request, sequence.tokens, sequence.computed
        row_of_position_0 = len(self._decode_tokens) + len(self._tokens) - start
        self.sequences.append(sequence)
        self._spans.append((sequence.slot, start, end - start))
        self._tokens += tokens[start:end]
        self._prompt_tokens += max(min(end, len(request.prompt)) - start, 0)

        # Row i scores token i + 1. The final row samples a token, or scores `last_tokens`.
        closes, first = end == len(tokens), max(sequence.first_logit_row, start)
        scored = range(row_of_position_0 + first, row_of_position_0 + end - closes)
        scores_last = closes and not request.max_tokens
        if scored or scores_last:
            self._score(sequence, scored, tokens[first + 1 : end + 1], scores_last)
        if closes and request.max_tokens:
            self._sampling.append(sequence)
            self._samples.append((scored.stop, sequence.slot, end, NO_DRAFT, sequence.slot))
        self.tokens -= end - start
        self.logit_rows -= len(scored) + closes

    def _score(self, sequence: Sequence, rows: range, tokens: list[int], scores_last: bool) -> None:
        indices = [*range(len(self._scored_rows), len(self._scored_rows) + len(rows))]
        self._scored_rows += rows
        if scores_last:
            indices += [len(self._scored_rows)] * len(sequence.request.last_tokens)
            tokens = [*tokens, *sequence.request.last_tokens]
            self._scored_rows.append(rows.stop)
        tops = [sequence.request.prompt_top] * len(tokens)
        for column, more in zip(self._targets, (indices, tokens, tops), strict=True):
            column += more
        self._scoring.append((sequence, len(tokens)))

    def build(self, states: StatePool | None = None) -> Scheduled:
        spans = _joined(self._decodes, self._spans)
        layouts = {at: each.layout for at, each in enumerate(self.sequences) if each.layout}
        rope_positions, images = (
            place_images(layouts, spans[1], spans[2]) if layouts else (None, None)
        )
        step = Step(
            slots=spans[0],
            positions=spans[1],
            lengths=spans[2],
            tokens=_joined(self._decode_tokens, self._tokens),
            samples=_joined(self._decode_samples, self._samples),
            sample_counts=_joined(self._decodes[2], [1] * len(self._samples)),
            draft_masks=masks_of(self._draft_masks),
            scored_rows=np.array(self._scored_rows, np.int32),
            targets=Targets(*np.array(self._targets, np.int32)) if self._targets[0] else None,
            admissions=admissions_of(self._admitted, self._vocabulary) if self._admitted else None,
            new_pages=Cells(*np.array(self._pages, np.int32)) if self._pages[0] else None,
            page_copies=np.array(self._copies, np.int32).T if self._copies else None,
            states=states.plan(self.sequences, spans[1], spans[2]) if states else None,
            adapters=np.fromiter(map(_adapter_of, self.sequences), np.int32),
            rope_positions=rope_positions,
            images=images,
        )
        counts = self._prompt_tokens, len(self._decode_tokens) - self._decodes.shape[1]
        return Scheduled(step, self.sequences, self._sampling, self._scoring, *counts)


def _joined(of_decodes: Ints, of_spans: list[Any]) -> Ints:
    if not of_spans:
        return of_decodes
    return np.concatenate([of_decodes, np.array(of_spans, np.int32).T], axis=-1)
