"""Finding a poison job, one that kills engines, by bisection. There is no I/O here.

A job that was in two deaths with no progress between them may be poison. The ledger then gives it a
bisection size: half the number of such jobs that died with it. It is on trial until it has made a
few more tokens, and at most that many trials run together. Each death halves the poison job's size,
until at 0 it runs alone, and only deaths there use up its attempts. The others are cleared within a
few steps, and run on at full speed.
"""

import math
from collections import deque
from collections.abc import Iterable

from tokenspool.worker.delivery.leases import Claim, Trial
from tokenspool.worker.handoff import EncodedChunk


class Bisection:
    """Says when each claimed job may start."""

    def __init__(self) -> None:
        self.waiting: deque[Claim] = deque()  # Claimed, and not started.
        self._on_trial: dict[str, Trial] = {}  # By lease id.

    def limit(self, room: int) -> int:
        """How much of a worker's room to fill. A job that waits here is out of others' reach."""
        return 0 if self.waiting else int(max(min(room, self._size() - len(self._on_trial)), 0))

    def due(self, running: int) -> Claim | None:
        """The first waiting job, if it may start beside this many running ones."""
        if not self.waiting:
            return None
        claim = self.waiting[0]
        if claim.trial is None:
            fits = not self._on_trial
        elif claim.trial.size == 0:
            fits = running == 0
        else:
            fits = len(self._on_trial) < min(claim.trial.size, self._size())
        return claim if fits else None

    def started(self) -> None:
        """The job that was due has gone to the engine."""
        claim = self.waiting.popleft()
        if claim.trial:
            self._on_trial[claim.assignment.lease_id] = claim.trial

    def saw(self, chunks: Iterable[EncodedChunk]) -> None:
        for chunk in chunks if self._on_trial else ():
            if trial := self._on_trial.get(chunk.lease_id):
                trial.tokens -= len(chunk.token_ids)
                if trial.tokens <= 0 or chunk.finish_reason:
                    del self._on_trial[chunk.lease_id]

    def forget(self, lease_id: str) -> None:
        self._on_trial.pop(lease_id, None)
        if self.waiting:
            self.waiting = deque(c for c in self.waiting if c.assignment.lease_id != lease_id)

    def _size(self) -> float:
        return min((each.size for each in self._on_trial.values()), default=math.inf)
