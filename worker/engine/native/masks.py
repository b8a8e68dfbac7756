"""When and where each constrained sequence's next mask is computed.

Most masks take microseconds, and are computed between two steps. Those of an ambiguous grammar
can take longer than a hundred steps. They are computed in the background, while their sequence
sits out and the others go on. Time decides only where a mask is computed, never what it allows.
"""

import math
import time
from collections.abc import Collection
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass

from tokenspool.worker.engine.native.sequence import Sequence
from tokenspool.worker.resources import background_threads, usable_cores

ALLOWANCE = 0.002  # Seconds of a core that a sequence's masks may take from each step, on average.
MAX_DEBT = 0.02  # While they are further over their allowance than this, the sequence is slow.

Advanced = dict[Sequence, str | None]  # For each, why its output cannot go on, if it cannot.


@dataclass(slots=True)
class MaskTiming:
    """The cost of one sequence's masks, while they are timed apart from the others'."""

    masks_to_time: int
    debt: float = 0.0


class Masker:
    def __init__(self) -> None:
        self._cores = usable_cores()
        self._threads = background_threads(max(self._cores // 2, 1), "masks")
        self._timings: dict[Sequence, MaskTiming] = {}
        self.pending: dict[Sequence, Future[tuple[str | None, float]]] = {}

    def is_slow(self, sequence: Sequence) -> bool:
        return sequence in self._timings and self._timings[sequence].debt > MAX_DEBT

    def advance(self, sequences: list[Sequence]) -> Advanced:
        """Give each one's constraint its last token. Slow ones are left `pending`."""
        timed = [each for each in sequences if each in self._timings]
        others = [each for each in sequences if each not in self._timings]
        advanced = self._advance_together(others) if others else {}
        for sequence in timed:
            if self.is_slow(sequence):
                self.pending[sequence] = self._threads.submit(_advance_alone, sequence)
            else:
                advanced[sequence] = self._charge(sequence, *_advance_alone(sequence))
        return advanced

    def collect(self, needed: Collection[Sequence] = (), timeout: float = 0) -> Advanced:
        """The pending ones that are done. Waits for all of `needed`, and `timeout` for any."""
        if timeout:
            wait(self.pending.values(), timeout, FIRST_COMPLETED)
        done = [each for each, mask in self.pending.items() if mask.done() or each in needed]
        return {each: self._charge(each, *self.pending.pop(each).result()) for each in done}

    def forget(self, sequence: Sequence) -> None:
        self._timings.pop(sequence, None)
        if mask := self.pending.pop(sequence, None):
            mask.cancel()

    def _advance_together(self, sequences: list[Sequence]) -> Advanced:
        started = time.perf_counter()
        problems = _advance(sequences)
        allowances = (time.perf_counter() - started) / ALLOWANCE
        if allowances > math.ceil(len(sequences) / self._cores):
            # Any of them may be the cause. The longer the delay, the longer they are watched.
            self._timings |= {each: MaskTiming(math.ceil(allowances)) for each in sequences}
        return dict(zip(sequences, problems, strict=True))

    def _charge(self, sequence: Sequence, problem: str | None, seconds: float) -> str | None:
        timing = self._timings[sequence]
        timing.debt = max(timing.debt + seconds - ALLOWANCE, 0)
        timing.masks_to_time -= 1
        if timing.masks_to_time <= 0 and not timing.debt:
            del self._timings[sequence]
        return problem


def _advance(sequences: list[Sequence]) -> list[str | None]:
    constraints = [each.request.constraint for each in sequences if each.request.constraint]
    return constraints[0].advance_all(constraints, [each.tokens[-1] for each in sequences])


def _advance_alone(sequence: Sequence) -> tuple[str | None, float]:
    """Also returns the processor time that it took, which a busy host does not lengthen."""
    started = time.thread_time()
    [problem] = _advance([sequence])
    return problem, time.thread_time() - started
