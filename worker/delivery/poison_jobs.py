"""Finding the job that kills engines, by halving. There is no I/O here.

A job that was in two deaths with no progress between them is a suspect. The ledger then gives it a
`crowd`, half the number of suspects that died with it, and it is on trial until it has made a few
more tokens. Trials go on in groups of at most that size. Each death halves the culprit's crowd,
until at 0 it runs alone, and only deaths there count against it. The others are cleared within a
few steps, and run on at full speed.
"""

import math
from collections import deque
from collections.abc import Iterable

from tokenspool.worker.delivery.leases import Claim, Suspicion
from tokenspool.worker.handoff import EncodedChunk


class Suspects:
    """Says when each claimed job may start."""

    def __init__(self) -> None:
        self.waiting: deque[Claim] = deque()  # Claimed, and not started.
        self._on_trial: dict[str, Suspicion] = {}  # By key.

    def limit(self, room: int) -> int:
        """How much of a worker's room to fill. A job that waits here is out of others' reach."""
        return 0 if self.waiting else int(max(min(room, self._crowd() - len(self._on_trial)), 0))

    def due(self, running: int) -> Claim | None:
        """The first waiting job, if it may start beside this many running ones."""
        if not self.waiting:
            return None
        claim = self.waiting[0]
        if claim.suspicion is None:
            fits = not self._on_trial
        elif claim.suspicion.crowd == 0:
            fits = running == 0
        else:
            fits = len(self._on_trial) < min(claim.suspicion.crowd, self._crowd())
        return claim if fits else None

    def started(self) -> None:
        """The job that was due has gone to the engine."""
        claim = self.waiting.popleft()
        if claim.suspicion:
            self._on_trial[claim.assignment.key] = claim.suspicion

    def saw(self, chunks: Iterable[EncodedChunk]) -> None:
        for chunk in chunks if self._on_trial else ():
            if suspicion := self._on_trial.get(chunk.key):
                suspicion.tokens -= len(chunk.token_ids)
                if suspicion.tokens <= 0 or chunk.finish_reason:
                    del self._on_trial[chunk.key]

    def forget(self, key: str) -> None:
        self._on_trial.pop(key, None)
        if self.waiting:
            self.waiting = deque(each for each in self.waiting if each.assignment.key != key)

    def _crowd(self) -> float:
        return min((each.crowd for each in self._on_trial.values()), default=math.inf)
