"""Which tokens of which sequences the next step runs."""

from collections import deque

import numpy as np

from tokenspool.worker.engine.pages import PagePool
from tokenspool.worker.engine.sequence import Sequence
from tokenspool.worker.engine.step import Limits
from tokenspool.worker.engine.step_builder import Draft, Scheduled, StepBuilder
from tokenspool.worker.kernels.paging import PAGE_TOKENS, pages_for
from tokenspool.worker.kernels.ragged import Ints
from tokenspool.worker.kernels.slots import PADDING_SLOT


class Scheduler:
    """First come, first served, under one budget of tokens and one of logit rows.

    The second keeps a long scored prompt from ever having all its logits at once.

    Most running sequences are decoding: each step runs the token that the last one drew. They are
    kept in arrays, by slot, and Python looks at one only when it reaches the end of a page.
    """

    def __init__(self, pool: PagePool, limits: Limits, vocabulary: int) -> None:
        self.pool = pool
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}  # Oldest first.
        self.starved = False  # The first waiting sequence lacks pages.
        self.preemptions = 0
        self._limits, self._vocabulary = limits, vocabulary
        self._prefilling: dict[Sequence, None] = {}  # Those with tokens that the host must send.
        self._free_drawing_slots = [*reversed(limits.drawing_slots)]
        self._free_scoring_slots = [*reversed(limits.scoring_slots)]

        slots = limits.drawing_slots.stop
        self._decoding = np.full(slots, None, object)  # The sequence in each slot, if it is.
        self._positions = np.zeros(slots, np.int32)  # Of the next token to run,
        self._ends = np.zeros(slots, np.int32)  # and of the first that may not.

    @property
    def only_decoding(self) -> bool:
        """Whether the next step is likely to have no prompt in it."""
        admitting = self.waiting and not self.starved and self._free_slots(self.waiting[0])
        return not (self._prefilling or admitting)

    def room_for_drafts(self) -> dict[Sequence, int]:
        """The sequences that will decode, each with how many more tokens it could run."""
        slots = self._runnable()
        room = self._ends[slots] - self._positions[slots] - 1
        return dict(zip(self._decoding[slots].tolist(), room.tolist(), strict=True))

    def schedule(self, drafts: dict[Sequence, Draft] | None = None) -> Scheduled | None:
        """From here on the step counts as computed. If it fails, call `isolate`."""
        limits, preemptions = self._limits, self.preemptions
        step = StepBuilder(limits.step_tokens, limits.logit_rows, self._vocabulary)
        suspect = next((each for each in self._prefilling if each.alone_until), None)
        if not suspect:
            self._decode(step)
            if drafts and self.preemptions == preemptions:
                self._add_drafts(drafts, step)
        for sequence in [suspect] if suspect else [*self._prefilling]:
            if step.room and self._make_room(sequence, len(sequence.tokens), step):
                self._prefill(sequence, step)

        self.starved = self.preemptions > preemptions
        while self.waiting and step.room and not (self.starved or suspect):
            sequence = self.waiting[0]
            if not self._free_slots(sequence):
                break
            if (sequence.alone_until and step.sequences) or not self._admit(sequence, step):
                self.starved = True
            else:
                suspect = sequence if sequence.alone_until else None
                self._prefill(sequence, step)
        self.pool.end_step()
        return step.build() if step.sequences else None

    def accept_draft(self, sequence: Sequence, tokens: int) -> None:
        """This many drafted tokens were right. Later steps write over what the others left."""
        self._positions[sequence.slot] += tokens

    def decode_until(self, sequence: Sequence, position: int | None) -> None:
        """It sits out the steps once it has run the tokens before `position`, if there is one."""
        if self._decoding[sequence.slot] is sequence:
            last = sequence.request.max_length - 1
            self._ends[sequence.slot] = last if position is None else min(position, last)

    def isolate(self, sequences: list[Sequence]) -> None:
        """After a failed step, run each of its sequences alone, to find the one at fault."""
        for sequence in reversed(sequences):
            if not sequence.finished:
                sequence.alone_until = self._computed(sequence)
                self._preempt(sequence)

    def remove(self, sequence: Sequence) -> None:
        if (slot := sequence.slot) == PADDING_SLOT:
            self.waiting.remove(sequence)
            return
        sequence.computed = self._computed(sequence)
        self.pool.release(sequence)
        if sequence.request.max_tokens:
            self._decoding[slot], self._ends[slot] = None, 0
        self._free_slots(sequence).append(slot)
        self._prefilling.pop(sequence, None)
        del self.running[sequence]
        sequence.slot = PADDING_SLOT

    def _decode(self, step: StepBuilder) -> None:
        slots, preemptions = self._runnable()[: step.room], self.preemptions
        if not len(slots):
            return
        for sequence in self._decoding[slots[self._positions[slots] % PAGE_TOKENS == 0]]:
            self._make_room(sequence, int(self._positions[sequence.slot]) + 1, step)
        if self.preemptions > preemptions:
            slots = np.intersect1d(slots, self._runnable())
        step.add_decodes(self._decoding[slots].tolist(), slots, self._positions[slots])
        self._positions[slots] += 1

    def _add_drafts(self, drafts: dict[Sequence, Draft], step: StepBuilder) -> None:
        """As much of each as there are free pages for. A guess never preempts a sequence."""
        fitting = {}
        for sequence, (tokens, masks) in drafts.items():
            length, held = len(sequence.tokens), len(sequence.pages)
            self.pool.grow(sequence, length + len(tokens))
            step.add_pages(sequence, held)
            room = len(sequence.pages) * PAGE_TOKENS - length
            fitting[sequence] = Draft(tokens[:room], masks[:room])
        step.add_drafts(fitting, first_mask=self._limits.drawing_slots.stop)

    def _runnable(self) -> Ints:
        return np.flatnonzero(self._positions < self._ends).astype(np.int32)

    def _admit(self, sequence: Sequence, step: StepBuilder) -> bool:
        if not self.pool.admit(sequence):
            return False
        sequence.slot = self._free_slots(sequence).pop()
        self.running[self.waiting.popleft()] = self._prefilling[sequence] = None
        step.admit(sequence)
        if sequence.page_to_copy is not None:
            step.copy_page(sequence.page_to_copy, sequence.pages[pages_for(sequence.computed) - 1])
        return True

    def _prefill(self, sequence: Sequence, step: StepBuilder) -> None:
        request, length = sequence.request, len(sequence.tokens)
        within_rows = max(sequence.first_logit_row, sequence.computed) + step.logit_rows
        end = min(length, sequence.computed + step.tokens, within_rows)
        step.add_span(sequence, end)
        sequence.computed = end
        self.pool.offer_planned(sequence)
        if end >= sequence.alone_until:
            sequence.alone_until = 0
        if end == length:
            del self._prefilling[sequence]
            if request.max_tokens > 1:
                slot = sequence.slot
                self._decoding[slot], self._positions[slot] = sequence, end
                self._ends[slot] = request.max_length - 1

    def _make_room(self, sequence: Sequence, tokens: int, step: StepBuilder) -> bool:
        """Preempt the youngest sequences until this one has its pages, or is itself preempted."""
        held = len(sequence.pages)
        while sequence.slot != PADDING_SLOT and not self.pool.grow(sequence, tokens):
            # One that is in this step already has to stay.
            staying = set(step.sequences)
            self._preempt(next(each for each in reversed(self.running) if each not in staying))
        if sequence.slot == PADDING_SLOT:
            return False
        step.add_pages(sequence, held)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        """It keeps its tokens, and later computes again what the prefix cache has lost by then."""
        self.remove(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _computed(self, sequence: Sequence) -> int:
        decoding = sequence.request.max_tokens and self._decoding[sequence.slot] is sequence
        return int(self._positions[sequence.slot]) if decoding else sequence.computed

    def _free_slots(self, sequence: Sequence) -> list[int]:
        return self._free_drawing_slots if sequence.request.max_tokens else self._free_scoring_slots
