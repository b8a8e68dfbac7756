"""Which tokens of which sequences the next step runs."""

from collections import Counter
from itertools import takewhile
from math import ceil
from operator import attrgetter

import numpy as np

from tokenspool.worker.engine.native.cache.pages import PagePool
from tokenspool.worker.engine.native.sequence import Sequence
from tokenspool.worker.engine.native.step import Limits
from tokenspool.worker.engine.native.step_builder import Draft, Scheduled, StepBuilder
from tokenspool.worker.engine.waiting import Waiting
from tokenspool.worker.handoff import HIGH, PRIORITIES
from tokenspool.worker.kernels.paging import PAGE_TOKENS, pages_for
from tokenspool.worker.kernels.ragged import Ints
from tokenspool.worker.kernels.slots import PADDING_SLOT

_priority = attrgetter("priority")

# A job waits for the step that is under way, and prompts are what makes a step long. So for this
# many steps after a priority has run, lower ones' prompts fill only this share of a step.
YIELDING_STEPS, YIELDING_SHARE = 64, 0.25


class Scheduler:
    """By priority and then first come, first served, under a budget of tokens and one of logits.

    The second keeps a long scored prompt from ever having all its logits at once.

    A sequence is urgent while one of a lower priority runs. It takes that one's slot and pages if
    it needs them, and its prompt goes first in a step.

    Most running sequences are decoding: each step runs the token that the last one sampled. They
    are kept in arrays, by slot, and Python looks at one only when it reaches the end of a page.
    """

    def __init__(self, pool: PagePool, limits: Limits, vocabulary: int) -> None:
        self.pool = pool
        self.waiting: Waiting[Sequence] = Waiting()
        self.running: dict[Sequence, None] = {}  # Oldest first.
        self.starved = False  # The first waiting sequence lacks pages.
        self.preemptions = self.cache_queried_tokens = self.cached_tokens = 0  # For metrics.
        self._running_at = [0 for _ in PRIORITIES]  # How many sequences run at each priority.
        self._steps_since = [YIELDING_STEPS for _ in PRIORITIES]  # Each priority last ran.
        self._limits, self._vocabulary = limits, vocabulary
        self._prefilling: dict[Sequence, None] = {}  # Those with tokens that the host must send.
        self._preempted: set[Sequence] = set()  # While this step was being scheduled.
        self._free_sampling_slots = [*reversed(limits.sampling_slots)]
        self._free_scoring_slots = [*reversed(limits.scoring_slots)]

        slots = limits.sampling_slots.stop
        self._decoding = np.full(slots, None, object)  # The sequence in each slot, if it is.
        self._positions = np.zeros(slots, np.int32)  # Of the next token to run,
        self._ends = np.zeros(slots, np.int32)  # and of the first that may not.
        self._priorities = np.zeros(slots, np.int8)

    @property
    def only_decoding(self) -> bool:
        """Whether the next step is likely to have no prompt in it."""
        if self._prefilling or not (first := self.waiting.first):
            return not self._prefilling
        return first.priority <= self._lowest_priority() and self.stalled

    @property
    def stalled(self) -> bool:
        """Whether the first waiting sequence lacks pages or a slot."""
        first = self.waiting.first
        return first is not None and (self.starved or not self._free_slots(first))

    def preemptible_tokens(self) -> list[int]:
        """For each priority: the tokens that lower ones have pages for, or are waiting with."""
        tokens = [0 for _ in PRIORITIES]
        for each in self.running:
            tokens[each.priority] += self.pool.held_by(each) * PAGE_TOKENS // self.pool.tables
        for each in self.waiting:
            tokens[each.priority] += len(each.tokens)
        return [sum(tokens[:priority]) for priority in PRIORITIES]

    def room_for_drafts(self) -> dict[Sequence, int]:
        """The sequences that will decode, each with how many more tokens it could run."""
        slots = self._runnable()
        room = self._ends[slots] - self._positions[slots] - 1
        return dict(zip(self._decoding[slots].tolist(), room.tolist(), strict=True))

    def schedule(self, drafts: dict[Sequence, Draft] | None = None) -> Scheduled | None:
        """From here on the step counts as computed. If it fails, call `isolate`."""
        step = StepBuilder(self._limits.step_tokens, self._limits.logit_rows, self._vocabulary)
        self._preempted.clear()
        self.starved = False
        if states := self.pool.states:
            states.begin_step()
        if suspect := next((each for each in self._prefilling if each.alone_until), None):
            self._prefill(suspect, step)
        else:
            self._decode(step, self._clear_the_way(step))
            if drafts and not self._preempted:
                self._add_drafts(drafts, step)
            self._add_prompts(step)
        self.pool.end_step()
        for priority, running in enumerate(self._running_at):
            self._steps_since[priority] = 0 if running else self._steps_since[priority] + 1
        return step.build(states) if step.sequences else None

    def accept_draft(self, sequence: Sequence, tokens: int) -> None:
        """This many drafted tokens were right. Later steps write over what the others left."""
        self._positions[sequence.slot] += tokens
        if self.pool.states:
            self.pool.states.accept_draft(sequence, tokens)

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
        self._running_at[sequence.priority] -= 1
        sequence.slot = PADDING_SLOT

    def _clear_the_way(self, step: StepBuilder) -> list[tuple[int, int]]:
        """Preempt what is in urgent sequences' way. Returns their priorities and tokens."""
        if (lowest := self._lowest_priority()) == HIGH:
            return []
        urgent = [
            (each.priority, len(each.tokens) - each.computed)
            for each in self._prefilling
            if each.priority > lowest
        ]
        if not (first := self.waiting.first) or first.priority <= lowest:
            return urgent

        # Decodes are scheduled first, so those at the end of a page will each take a free one.
        pages = np.count_nonzero(self._positions[self._runnable()] % PAGE_TOKENS == 0)
        pages *= self.pool.tables
        slots: Counter[bool] = Counter()  # Those spoken for, by whether they sample.
        youngest_first = reversed(self.running)
        victims = sorted(youngest_first, key=_priority)
        for sequence in [*takewhile(lambda each: each.priority > lowest, self.waiting)]:
            ahead = sum(tokens for priority, tokens in urgent if priority >= sequence.priority)
            slots[_generates(sequence)] += 1
            if ahead >= step.tokens or not self._preempt_for(
                sequence, victims, slots[_generates(sequence)], int(pages)
            ):
                break
            more_pages, tokens = self.pool.demand(sequence)
            pages += more_pages
            urgent.append((sequence.priority, tokens))
        return urgent

    def _preempt_for(
        self, sequence: Sequence, victims: list[Sequence], slots: int, pages: int
    ) -> bool:
        """Free this many slots, and the sequence's pages on top of `pages`. False if we cannot."""

        def lacking_pages() -> int:
            return pages + self.pool.demand(sequence)[0] - self.pool.free

        lower = [v for v in victims if v.priority < sequence.priority and v in self.running]
        if lacking_pages() - pages > sum(map(self.pool.held_by, lower)):
            return False  # Sequences that it may not preempt are in its way, so the others go on.
        if len(self._free_slots(sequence)) < slots:
            if not (
                alike := next((v for v in lower if _generates(v) == _generates(sequence)), None)
            ):
                return False
            lower.remove(alike)
            self._preempt(alike)
        for victim in lower:
            if lacking_pages() <= 0:
                break
            self._preempt(victim)
        return True

    def _decode(self, step: StepBuilder, urgent: list[tuple[int, int]]) -> None:
        slots, preemptions = self._runnable(), self.preemptions
        if urgent or len(slots) > step.room:
            slots = self._within_budget(slots, step, urgent)
        if not len(slots):
            return
        for sequence in self._decoding[slots[self._positions[slots] % PAGE_TOKENS == 0]]:
            position = int(self._positions[sequence.slot])
            self._make_room(sequence, position, position + 1, step)
        if self.preemptions > preemptions:
            slots = np.intersect1d(slots, self._runnable())
        step.add_decodes(self._decoding[slots].tolist(), slots, self._positions[slots])
        self._positions[slots] += 1

    def _within_budget(self, slots: Ints, step: StepBuilder, urgent: list[tuple[int, int]]) -> Ints:
        """Those that may decode: a priority has what the higher ones' decodes and prompts leave."""
        chosen, tokens, rows = [], step.tokens, step.logit_rows
        for priority in reversed(PRIORITIES):
            chosen.append(slots[self._priorities[slots] == priority][: max(min(tokens, rows), 0)])
            prompts = [length for own, length in urgent if own == priority]
            tokens -= len(chosen[-1]) + sum(prompts)
            rows -= len(chosen[-1]) + len(prompts)
        return np.sort(np.concatenate(chosen))

    def _add_drafts(self, drafts: dict[Sequence, Draft], step: StepBuilder) -> None:
        """As much of each as there are free pages for. A draft never preempts a sequence."""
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

    def _add_prompts(self, step: StepBuilder) -> None:
        begun = sorted(self._prefilling, key=_priority, reverse=True)
        withheld = step.tokens - ceil(self._limits.step_tokens * YIELDING_SHARE)
        admitting = True
        while step.room and (sequence := self._next_prompt(begun, admitting)):
            if withheld > 0 and self._must_yield(sequence.priority):
                step.tokens, withheld = step.tokens - withheld, 0
                if step.tokens <= 0:
                    return
            if not (admitting and sequence is self.waiting.first):
                self._prefill(sequence, step)
            elif admitting := self._admit(sequence, step):
                alone = sequence.alone_until
                self._prefill(sequence, step)
                if alone:
                    return

    def _next_prompt(self, begun: list[Sequence], admitting: bool) -> Sequence | None:
        """Within a priority, one that has `begun`, and is taken from there, before a new one."""
        new = self.waiting.first if admitting else None
        if begun and not (new and new.priority > begun[0].priority):
            return begun.pop(0)
        return new

    def _must_yield(self, priority: int) -> bool:
        return any(
            self._running_at[higher] or self._steps_since[higher] < YIELDING_STEPS
            for higher in PRIORITIES[priority + 1 :]
        )

    def _lowest_priority(self) -> int:
        """Of the running sequences. With none, nothing is urgent."""
        return next((each for each in PRIORITIES if self._running_at[each]), HIGH)

    def _runnable(self) -> Ints:
        return np.flatnonzero(self._positions < self._ends).astype(np.int32)

    def _admit(self, sequence: Sequence, step: StepBuilder) -> bool:
        # One that was preempted just now may have a token in flight, which it would sample again.
        if sequence in self._preempted or not self._free_slots(sequence):
            return False
        if (sequence.alone_until and step.sequences) or not self.pool.admit(sequence):
            self.starved = True
            return False
        sequence.slot = self._free_slots(sequence).pop()
        self.waiting.remove(sequence)
        self.running[sequence] = self._prefilling[sequence] = None
        self._running_at[sequence.priority] += 1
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

    def _make_room(self, sequence: Sequence, start: int, end: int, step: StepBuilder) -> bool:
        """Preempt the youngest of the lowest priority until it has its pages, or is that one."""
        held = len(sequence.pages)
        while sequence.slot != PADDING_SLOT and not self.pool.grow(sequence, start, end):
            # One that is in this step already has to stay.
            staying = set(step.sequences)
            others = (each for each in reversed(self.running) if each not in staying)
            self._preempt(min(others, key=_priority))
            self.starved = True
        if sequence.slot == PADDING_SLOT:
            return False
        step.add_pages(sequence, held)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        """It keeps its tokens, and later computes again what the prefix cache has lost by then."""
        self.remove(sequence)
        self.waiting.appendleft(sequence)
        self._preempted.add(sequence)
        self.preemptions += 1

    def _computed(self, sequence: Sequence) -> int:
        decoding = sequence.request.max_tokens and self._decoding[sequence.slot] is sequence
        return int(self._positions[sequence.slot]) if decoding else sequence.computed

    def _free_slots(self, sequence: Sequence) -> list[int]:
        return self._free_sampling_slots if _generates(sequence) else self._free_scoring_slots


def _generates(sequence: Sequence) -> bool:
    """Otherwise it only scores, and takes a slot of the other kind."""
    return sequence.request.max_tokens > 0
