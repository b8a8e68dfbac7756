"""How many lines a batch may start, so that its answers leave room in Redis for other requests."""

import math
import time

from tokenspool.producer.client.wire.link import Link

STORAGE_SHARE = 0.8  # Of `maxmemory`, for all that Redis holds.
JOB_BYTES = 2048  # What Redis spends on a job, besides its payload and its output.
STALE_SECONDS = 0.25


async def free_bytes(link: Link) -> float:
    """What is left for things that stay in Redis. The rest of its memory is for jobs."""
    [reply] = await link.send(("INFO", "memory"))
    if isinstance(reply, Exception):  # An ACL may deny it.
        return math.inf
    facts = dict(line.split(b":", 1) for line in reply.splitlines() if b":" in line)
    limit = int(facts.get(b"maxmemory", 0))
    return STORAGE_SHARE * limit - int(facts[b"used_memory"]) if limit else math.inf


class Headroom:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._free, self._asked_at = math.inf, -math.inf
        self._answers = self._largest = 0

    def answered(self, size: int) -> None:
        self._answers, self._largest = self._answers + 1, max(self._largest, size)
        self._free -= size

    async def lines(self) -> float:
        """How many may be under way. Until answers show how large they are, only a few."""
        if time.monotonic() - self._asked_at > STALE_SECONDS:
            self._free, self._asked_at = await free_bytes(self._link), time.monotonic()
        if self._free == math.inf:
            return math.inf
        # For a moment an answer is there twice: as its job's chunks, and in the batch's file.
        return min(self._free // (JOB_BYTES + 2 * self._largest), 16 + self._answers)
