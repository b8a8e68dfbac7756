"""Jobs that pass between workers before they are claimed. There is no I/O here.

When a worker claims a job that another would run better, the ledger offers it to that one instead
(see its routing.lua). The other claims it as soon as it has room. In case it has none, the
first worker puts the job back in its queue after a short wait, and then anybody may have it.
"""

import math
from collections import deque
from collections.abc import Iterable

from tokenspool.worker.handoff import LOW, PRIORITIES

OFFER_SECONDS = 0.25

_Timed = deque[tuple[float, str]]  # Ids, each after the end of its offer, the earliest first.


class Offers:
    """Times are those of the monotonic clock."""

    def __init__(self) -> None:
        # Started jobs that need our weights, as the ledger last named them.
        self.started: list[str] = []
        self._made: _Timed = deque()
        # By the priority that the offer names: jobs of a lower one may be preempted for it.
        self._received: list[_Timed] = [deque() for _ in PRIORITIES]

    @property
    def next_lapse(self) -> float:
        return self._made[0][0] if self._made else math.inf

    def made(self, ids: Iterable[str], now: float) -> None:
        self._made += ((now + OFFER_SECONDS, id) for id in ids)

    def lapsed(self, now: float) -> list[str]:
        """The jobs to put back. The ledger ignores those that have been claimed."""
        return _take_lapsed(self._made, now)

    def receive(self, offers: Iterable[tuple[int, str]], now: float) -> None:
        for priority, id in offers:
            self._received[priority].append((now + OFFER_SECONDS, id))
        for received in self._received:
            _take_lapsed(received, now)

    def are_open(self, priority: int) -> bool:
        return bool(self._received[priority] or (priority == LOW and self.started))

    def accept(self, priority: int, room: int) -> list[str]:
        """The ids of up to `room` jobs to claim. A started job waits for a free slot."""
        ids = self.started[:room] if priority == LOW else []
        del self.started[: len(ids)]
        received = self._received[priority]
        return ids + [received.popleft()[1] for _ in range(min(room - len(ids), len(received)))]


def _take_lapsed(offers: _Timed, now: float) -> list[str]:
    ids = []
    while offers and offers[0][0] <= now:
        ids.append(offers.popleft()[1])
    return ids
