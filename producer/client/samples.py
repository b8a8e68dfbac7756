"""Several samples of one job."""

import hashlib

from tokenspool.schemas.job import Job


def samples(job: Job, n: int) -> list[Job]:
    """`n` jobs: the first with the job's seed, and the others with seeds hashed from it."""
    if n < 1:
        raise ValueError(f"n must be at least 1, not {n}")
    if job.seed is None:
        return [job] * n
    return [job, *(job.model_copy(update={"seed": _seed(job.seed, i)}) for i in range(1, n))]


def _seed(seed: int, index: int) -> int:
    # Counting up would give seed 1's second sample to seed 2 as its first.
    digest = hashlib.sha256(f"{seed % 2**64}:{index}".encode()).digest()
    return int.from_bytes(digest[:8]) >> 11  # Below 2^53, so that JavaScript reads it exactly.
