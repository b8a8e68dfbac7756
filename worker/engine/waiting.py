"""The sequences that have no slot: new ones, and those that were preempted."""

from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import Generic, Protocol, TypeVar

from tokenspool.worker.handoff import PRIORITIES


class Prioritised(Protocol):
    priority: int


Item = TypeVar("Item", bound=Prioritised)


class Waiting(Generic[Item]):
    """A queue for each priority. Together they read as one, with the highest priority first."""

    def __init__(self) -> None:
        self._queues: dict[int, deque[Item]] = {each: deque() for each in PRIORITIES[::-1]}

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def __iter__(self) -> Iterator[Item]:
        return chain.from_iterable(self._queues.values())

    @property
    def first(self) -> Item | None:
        return next(iter(self), None)

    def append(self, sequence: Item) -> None:
        self._queues[sequence.priority].append(sequence)

    def appendleft(self, sequence: Item) -> None:
        self._queues[sequence.priority].appendleft(sequence)

    def remove(self, sequence: Item) -> None:
        self._queues[sequence.priority].remove(sequence)
