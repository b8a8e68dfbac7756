"""When a worker that was told to stop does so. There is no I/O here.

A started job can go on only with the weights that it started on. So the last worker that has them
may stay a while, to finish its own jobs and any that the others have handed back.
"""

import logging

logger = logging.getLogger(__name__)


class Drain:
    """Times are those of the monotonic clock."""

    def __init__(self, seconds: float) -> None:
        self.deadline: float | None = None  # Set once it has begun.
        self._seconds = seconds
        self._was_busy, self._finished = True, False

    def is_over(self, signals: int, serving: bool, now: float) -> bool:
        """Whether to stop now. The first signal begins the drain, and a second one ends it."""
        if not signals:
            return False
        if signals > 1 or not (serving and self._seconds):
            return True
        if self.deadline is None:
            self.deadline = now + self._seconds
            logger.info("taking no new job, and draining for up to %g s", self._seconds)
        return self._finished or now >= self.deadline

    def needs_review(self, busy: bool) -> bool:
        """Besides the one at each renewal: as soon as the worker has nothing left to do."""
        return self._was_busy and not busy

    def review(self, *, busy: bool, has_successor: bool, orphans: bool) -> None:
        """Take in whether the worker has jobs, and what the ledger says of the others.

        A successor may be told to stop at any moment. If it had not been when our jobs were already
        back in the ledger, it will find them there as orphans, and finish them itself.
        """
        self._was_busy, self._finished = busy, not busy and (has_successor or not orphans)
