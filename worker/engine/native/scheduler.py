"""Which tokens of which sequences the next step runs."""

from math import ceil

import numpy as np

from tokenspool.worker.engine.native import priorities
from tokenspool.worker.engine.native.cache.pages import PagePool
from tokenspool.worker.engine.native.sequence import Sequence
from tokenspool.worker.engine.native.step import Limits
from tokenspool.worker.engine.native.step_builder import Draft, Scheduled, StepBuilder
from tokenspool.worker.engine.waiting import Waiting
from tokenspool.worker.kernels.paging import PAGE_TOKENS, pages_for
from tokenspool.worker.kernels.ragged import Ints
from tokenspool.worker.kernels.slots import PADDING_SLOT


class Scheduler:
    """Continuous batching: by priority, then first come, first served, within a token budget.

    A second budget, of logit rows, keeps a long scored prompt from having all its logits at once.
    A step takes the decodes first, then their drafts, and fills up with chunks of prompts.

    Most running sequences are decoding: each step runs the token that the last one sampled. They
    are kept in arrays, by slot, and Python looks at one only when it reaches the end of a page.
    """

    def __init__(self, pool: PagePool, limits: Limits, vocabulary: int) -> None:
        self.pool = pool
        self.waiting: Waiting[Sequence] = Waiting()
        self.running: dict[Sequence, None] = {}  # Oldest first.
        self.lacking_images: dict[Sequence, list[int]] = {}  # Set aside until they have these.
        self.starved = False  # The first waiting sequence lacks pages.
        self.preemptions = self.cache_queried_tokens = self.cached_tokens = 0  # For metrics.
        self._limits, self._vocabulary = limits, vocabulary
        self._prefilling: dict[Sequence, None] = {}  # Those with tokens that the host must send.
        self._preempted: set[Sequence] = set()  # While this step was being scheduled.
        # By `Sequence.generates`: a sequence that only scores needs no row of sampling settings.
        self._free_slots = {
            True: [*reversed(limits.sampling_slots)],
            False: [*reversed(limits.scoring_slots)],
        }
        self.policy = priorities.PriorityPolicy(
            pool, self.waiting, self.running, self._free_slots, self._preempt
        )

        slots = limits.sampling_slots.stop
        self._decoding = np.full(slots, None, object)  # The sequence in each slot, if it is.
        self._positions = np.zeros(slots, np.int32)  # Of the next token to run,
        self._ends = np.zeros(slots, np.int32)  # and of the first that may not.
        self._priorities = np.zeros(slots, np.int32)

    @property
    def only_decoding(self) -> bool:
        """Whether the next step is likely to have no prompt in it."""
        if self._prefilling or not (first := self.waiting.first):
            return not self._prefilling
        return first.priority <= self.policy.lowest and self.stalled

    @property
    def stalled(self) -> bool:
        """Whether the first waiting sequence lacks pages or a slot."""
        first = self.waiting.first
        return first is not None and (self.starved or not self._free_slots[first.generates])

    def room_for_drafts(self) -> dict[Sequence, int]:
        """The sequences that will decode, each with how many more tokens it could run."""
        slots = self._runnable()
        room = self._ends[slots] - self._positions[slots] - 1
        return dict(zip(self._decoding[slots].tolist(), room.tolist(), strict=True))

    def schedule(self, drafts: dict[Sequence, Draft] | None = None) -> Scheduled | None:
        """Choose the next step, which counts as computed at once. If it fails, call `isolate`."""
        limits = self._limits
        budgets = limits.step_tokens - limits.overrun, limits.logit_rows - limits.overrun
        step = StepBuilder(*budgets, self._vocabulary)
        self._preempted.clear()
        self.starved = False
        if states := self.pool.states:
            states.begin_step()
        if isolated := next((each for each in self._prefilling if each.alone_until), None):
            self._prefill(isolated, step)
        else:
            urgent = self.policy.make_way(self._prefilling, step.tokens, self._decode_pages)
            self._decode(step, urgent)
            if drafts and not self._preempted:
                self._add_drafts(drafts, step)
            self._add_prompts(step)
        self.pool.end_step()
        self.policy.end_step()
        return step.build(states) if step.sequences else None

    def accept_draft(self, sequence: Sequence, tokens: int) -> None:
        """This many drafted tokens were right. Later steps write over what the others left."""
        self._positions[sequence.slot] += tokens
        if self.pool.states:
            self.pool.states.accept_draft(sequence, tokens)

    def decode_until(self, sequence: Sequence, position: int | None) -> None:
        """Leave the sequence out of steps once it reaches `position`. None lifts the limit."""
        if self._decoding[sequence.slot] is sequence:
            last = sequence.request.max_length - 1
            self._ends[sequence.slot] = last if position is None else min(position, last)

    def isolate(self, sequences: list[Sequence]) -> None:
        """After a failed step, run each of its sequences alone, to find the one at fault."""
        for sequence in reversed(sequences):
            if not sequence.finished:
                sequence.alone_until = self._computed(sequence)
                self._preempt(sequence)

    def take_back(self, sequence: Sequence) -> None:
        """It has the images that it lacked."""
        del self.lacking_images[sequence]
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if (slot := sequence.slot) == PADDING_SLOT:
            if not self.lacking_images.pop(sequence, None):
                self.waiting.remove(sequence)
            return
        sequence.computed = self._computed(sequence)
        self.pool.release(sequence)
        if sequence.generates:
            self._decoding[slot], self._ends[slot] = None, 0
        self._free_slots[sequence.generates].append(slot)
        self._prefilling.pop(sequence, None)
        del self.running[sequence]
        self.policy.count(sequence.priority, -1)
        sequence.slot = PADDING_SLOT

    # decode

    def _runnable(self) -> Ints:
        return np.flatnonzero(self._positions < self._ends).astype(np.int32)

    def _decode_pages(self) -> int:
        """How many free pages the next decodes take: those at the end of a page each need more."""
        at_page_end = self._positions[self._runnable()] % PAGE_TOKENS == 0
        return int(at_page_end.sum()) * self.pool.tables

    def _decode(self, step: StepBuilder, urgent: priorities.Urgent) -> None:
        slots, preemptions = self._runnable(), self.preemptions
        if urgent or len(slots) > step.room:
            slots = priorities.within_budget(slots, self._priorities[slots], step, urgent)
        if not len(slots):
            return
        for sequence in self._decoding[slots[self._positions[slots] % PAGE_TOKENS == 0]]:
            position = int(self._positions[sequence.slot])
            self._make_room(sequence, position, position + 1, step)
        if self.preemptions > preemptions:
            slots = np.intersect1d(slots, self._runnable())
        step.add_decodes(self._decoding[slots].tolist(), slots, self._positions[slots])
        self._positions[slots] += 1

    def _add_drafts(self, drafts: dict[Sequence, Draft], step: StepBuilder) -> None:
        """Add as much of each draft as there are free pages for. A draft never preempts."""
        fitting = {}
        for sequence, (tokens, masks) in drafts.items():
            length, held = len(sequence.tokens), len(sequence.pages)
            self.pool.grow(sequence, length - 1, length + len(tokens))
            step.add_pages(sequence, held)
            room = min(self.pool.room_of(sequence) - length, len(tokens))
            if self.pool.states:
                room = self.pool.states.lend_for_draft(sequence, room)
            fitting[sequence] = Draft(tokens[:room], masks[:room])
        step.add_drafts(fitting, first_mask=self._limits.sampling_slots.stop)

    # prefill

    def _add_prompts(self, step: StepBuilder) -> None:
        begun = sorted(self._prefilling, key=priorities.priority_of, reverse=True)
        budget = self._limits.step_tokens - self._limits.overrun
        withheld = step.tokens - ceil(budget * priorities.YIELDING_SHARE)
        admitting = True
        while step.room and (sequence := self._next_prompt(begun, admitting)):
            if withheld > 0 and self.policy.must_yield(sequence.priority):
                step.tokens, withheld = step.tokens - withheld, 0
                if step.tokens <= 0:
                    return
            if not (admitting and sequence is self.waiting.first):
                self._prefill(sequence, step)
            elif sequence.layout and (lacking := self._images_lacked_by(sequence)):
                self.waiting.remove(sequence)
                self.lacking_images[sequence] = lacking
            elif admitting := self._admit(sequence, step):
                alone = sequence.alone_until
                self._prefill(sequence, step)
                if alone:
                    return

    def _next_prompt(self, begun: list[Sequence], admitting: bool) -> Sequence | None:
        """Pop the first of `begun`, unless the first waiting sequence has a higher priority."""
        new = self.waiting.first if admitting else None
        if begun and not (new and new.priority > begun[0].priority):
            return begun.pop(0)
        return new

    def _images_lacked_by(self, sequence: Sequence) -> list[int]:
        """None while it has no room to run anyway."""
        assert sequence.layout
        pages, tokens = self.pool.demand(sequence)
        if sequence in self._preempted or pages > self.pool.free:
            return []
        return sequence.layout.lacking_from(len(sequence.tokens) - tokens)

    def _admit(self, sequence: Sequence, step: StepBuilder) -> bool:
        # One that was preempted just now may have a token in flight, which it would sample again.
        if sequence in self._preempted or not self._free_slots[sequence.generates]:
            return False
        if (sequence.alone_until and step.sequences) or not self.pool.admit(sequence):
            self.starved = True
            return False
        sequence.slot = self._free_slots[sequence.generates].pop()
        self.waiting.remove(sequence)
        self.running[sequence] = self._prefilling[sequence] = None
        self.policy.count(sequence.priority, +1)
        if sequence.cached is None:
            sequence.cached = min(sequence.computed, len(sequence.request.prompt))
            self.cached_tokens += sequence.cached
            self.cache_queried_tokens += len(sequence.request.prompt)
        step.admit(sequence)
        if sequence.page_to_copy is not None:
            step.copy_page(sequence.page_to_copy, sequence.pages[pages_for(sequence.computed) - 1])
        return True

    def _prefill(self, sequence: Sequence, step: StepBuilder) -> None:
        request, length = sequence.request, len(sequence.tokens)
        within_rows = max(sequence.first_logit_row, sequence.computed) + step.logit_rows
        end = min(length, sequence.computed + step.tokens, within_rows)
        if sequence.layout:
            end = sequence.layout.end_of_span(end)
        fits = end <= self.pool.room_of(sequence)
        if not (fits or self._make_room(sequence, sequence.computed, end, step)):
            return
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
                self._ends[slot], self._priorities[slot] = request.max_length - 1, sequence.priority

    # preemption

    def _make_room(self, sequence: Sequence, start: int, end: int, step: StepBuilder) -> bool:
        """Preempt, lowest and youngest first, until it has pages. False if it is preempted too."""
        held = len(sequence.pages)
        while sequence.slot != PADDING_SLOT and not self.pool.grow(sequence, start, end):
            # One that is in this step already has to stay.
            staying = set(step.sequences)
            others = (each for each in reversed(self.running) if each not in staying)
            self._preempt(min(others, key=priorities.priority_of))
            self.starved = True
        if sequence.slot == PADDING_SLOT:
            return False
        step.add_pages(sequence, held)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        """The sequence keeps its tokens, and later recomputes what the prefix cache has lost."""
        self.remove(sequence)
        self.waiting.appendleft(sequence)
        self._preempted.add(sequence)
        self.preemptions += 1

    def _computed(self, sequence: Sequence) -> int:
        decoding = sequence.generates and self._decoding[sequence.slot] is sequence
        return int(self._positions[sequence.slot]) if decoding else sequence.computed
