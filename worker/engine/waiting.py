"""The sequences that have no slot: new ones, and those that were preempted."""

from collections import deque
from collections.abc import Iterator
from itertools import chain

from tokenspool.worker.engine.sequence import Sequence
from tokenspool.worker.handoff import PRIORITIES


class Waiting:
    """A queue for each priority. Together they read as one, with the highest priority first."""

    def __init__(self) -> None:
        self._queues: dict[int, deque[Sequence]] = {each: deque() for each in PRIORITIES[::-1]}

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def __iter__(self) -> Iterator[Sequence]:
        return chain.from_iterable(self._queues.values())

    @property
    def first(self) -> Sequence | None:
        return next(iter(self), None)

    def append(self, sequence: Sequence) -> None:
        self._queues[sequence.priority].append(sequence)

    def appendleft(self, sequence: Sequence) -> None:
        self._queues[sequence.priority].appendleft(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._queues[sequence.priority].remove(sequence)
