"""What priorities change in scheduling. While all jobs have the same one, nothing here acts.

A sequence is urgent while one of a lower priority runs. It takes that one's slot and pages if it
needs them, and its prompt goes first in a step.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import takewhile
from operator import attrgetter

import numpy as np

from tokenspool.worker.engine.native.cache.pages import PagePool
from tokenspool.worker.engine.native.sequence import Sequence
from tokenspool.worker.engine.native.step_builder import StepBuilder
from tokenspool.worker.engine.waiting import Waiting
from tokenspool.worker.handoff import HIGH, LOW, NORMAL, PRIORITIES
from tokenspool.worker.kernels.paging import PAGE_TOKENS
from tokenspool.worker.kernels.ragged import Ints

# A job waits for the step that is under way, and prompts are what makes a step long. So for this
# many steps after a priority has run, lower ones' prompts fill only this share of a step.
YIELDING_STEPS, YIELDING_SHARE = 64, 0.25

Urgent = list[tuple[int, int]]  # For each urgent prompt: its priority, and its tokens left to run.
priority_of = attrgetter("priority")


class PriorityPolicy:
    """It reads the scheduler's pool, queues and free slots, and changes them only by `preempt`."""

    def __init__(
        self,
        pool: PagePool,
        waiting: Waiting[Sequence],
        running: dict[Sequence, None],
        free_slots: Mapping[bool, list[int]],
        preempt: Callable[[Sequence], None],
    ) -> None:
        self.lowest = HIGH  # Of the running sequences. With none, nothing is urgent.
        self._pool, self._waiting, self._running = pool, waiting, running
        self._free_slots, self._preempt = free_slots, preempt
        self._running_at = [0 for _ in PRIORITIES]  # How many sequences run at each priority.
        self._steps_since = [YIELDING_STEPS for _ in PRIORITIES]  # Since each priority last ran.

    def count(self, priority: int, change: int) -> None:
        """Note that a sequence has started (+1) or stopped (-1) running."""
        self._running_at[priority] += change
        self.lowest = LOW if self._running_at[LOW] else NORMAL if self._running_at[NORMAL] else HIGH

    def end_step(self) -> None:
        for priority, running in enumerate(self._running_at):
            self._steps_since[priority] = 0 if running else self._steps_since[priority] + 1

    def must_yield(self, priority: int) -> bool:
        for higher in PRIORITIES[priority + 1 :]:
            if self._running_at[higher] or self._steps_since[higher] < YIELDING_STEPS:
                return True
        return False

    def preemptible_tokens(self) -> list[int]:
        """For each priority: the tokens that lower ones have pages for, or are waiting with."""
        tokens = [0 for _ in PRIORITIES]
        for each in self._running:
            tokens[each.priority] += self._pool.held_by(each) * PAGE_TOKENS // self._pool.tables
        for each in self._waiting:
            tokens[each.priority] += len(each.tokens)
        return [sum(tokens[:priority]) for priority in PRIORITIES]

    def make_way(
        self, prefilling: Iterable[Sequence], step_tokens: int, decode_pages: Callable[[], int]
    ) -> Urgent:
        """Preempt whatever keeps urgent prompts out of the next step, and return those prompts."""
        if (lowest := self.lowest) == HIGH:
            return []
        urgent = [
            (s.priority, len(s.tokens) - s.computed) for s in prefilling if s.priority > lowest
        ]
        if not (first := self._waiting.first) or first.priority <= lowest:
            return urgent

        # The free pages and slots that are spoken for. Decodes take their pages before any prompt.
        pages, slots = decode_pages(), Counter[bool]()
        youngest_first = reversed(self._running)
        victims = sorted(youngest_first, key=priority_of)
        for sequence in [*takewhile(lambda each: each.priority > lowest, self._waiting)]:
            ahead = sum(tokens for priority, tokens in urgent if priority >= sequence.priority)
            slots[sequence.generates] += 1
            if ahead >= step_tokens or not self._preempt_for(sequence, victims, slots, pages):
                break
            more_pages, tokens = self._pool.demand(sequence)
            pages += more_pages
            urgent.append((sequence.priority, tokens))
        return urgent

    def _preempt_for(
        self, sequence: Sequence, victims: list[Sequence], slots: Counter[bool], pages: int
    ) -> bool:
        """Free that many `slots`, and the sequence's pages on top of `pages`. False if we can't."""

        def lacking_pages() -> int:
            return pages + self._pool.demand(sequence)[0] - self._pool.free

        lower = [v for v in victims if v.priority < sequence.priority and v in self._running]
        if lacking_pages() - pages > sum(map(self._pool.held_by, lower)):
            return False  # Sequences that it may not preempt are in its way, so the others go on.
        if len(self._free_slots[sequence.generates]) < slots[sequence.generates]:
            if not (alike := next((v for v in lower if v.generates == sequence.generates), None)):
                return False
            lower.remove(alike)
            self._preempt(alike)
        for victim in lower:
            if lacking_pages() <= 0:
                break
            self._preempt(victim)
        return True


def within_budget(slots: Ints, priorities: Ints, step: StepBuilder, urgent: Urgent) -> Ints:
    """Which `slots` may decode: a priority has what higher ones' decodes and prompts leave."""
    chosen, tokens, rows = [], step.tokens, step.logit_rows
    for priority in reversed(PRIORITIES):
        chosen.append(slots[priorities == priority][: max(min(tokens, rows), 0)])
        prompts = [length for own, length in urgent if own == priority]
        tokens -= len(chosen[-1]) + sum(prompts)
        rows -= len(chosen[-1]) + len(prompts)
    return np.sort(np.concatenate(chosen))
