"""Riding out the loss of Redis: when to try again, and when others' leases can be judged again."""

import logging
import math

from tokenspool.schemas.ledger import failures
from tokenspool.worker.delivery.connection import RETRY_DELAY

logger = logging.getLogger(__name__)

RECONNECT_SECONDS = 5  # After an outage, every live worker and gateway is back within these.


class Outages:
    """Times are those of the monotonic clock."""

    def __init__(self, lease: float) -> None:
        self._lease = lease
        self.retry_at: float | None = None  # Set for as long as calls fail.
        self._refused: bool | None = None  # How they fail, as last logged.
        self._renewed_at = self._steady_since = -math.inf

    def failed(self, error: Exception, now: float) -> None:
        """A worker waits out a refusal too: an operator can mend an ACL without losing its jobs."""
        refused = not failures.is_outage(error)
        if refused != self._refused:
            cause = failures.describe(error)
            if refused:
                logger.error("Redis refuses this worker, which will keep trying: %s", cause)
            else:
                logger.warning("lost Redis, and will keep trying: %s", cause)
        self.retry_at, self._refused = now + RETRY_DELAY, refused

    def renewed(self, now: float) -> None:
        if self.retry_at or now - self._renewed_at > min(self._lease, RECONNECT_SECONDS) / 2:
            self._steady_since = now
        self._renewed_at = now

    def ended(self) -> None:
        if self.retry_at:
            logger.warning("Redis is back")
            self.retry_at = self._refused = None

    def leases_hold(self, now: float) -> bool:
        """If so, nobody can have taken over a job of ours."""
        return now - self._renewed_at < self._lease

    def reapable(self, now: float) -> dict[str, bool]:
        """If Redis was out of our reach it may have been out of everybody's, so the others get time
        to come back. A takeover loses nothing, so with a short lease it need not wait as long."""
        leases = now - self._steady_since >= min(self._lease, RECONNECT_SECONDS)
        return {"leases_too": leases, "only_leases": self.others_may_return(now)}

    def others_may_return(self, now: float) -> bool:
        return bool(self.retry_at) or now - self._steady_since < RECONNECT_SECONDS
