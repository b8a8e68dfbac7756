"""What a request's `model` stands for: a model that workers serve, or BASE:NAME for an adapter."""

from collections.abc import Collection, Container
from typing import NamedTuple

from tokenspool.schemas.bounds import MAX_ADAPTER_NAME
from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.job import Job
from tokenspool.schemas.pooling import AnyJob


class Target(NamedTuple):
    model: str
    adapter: str | None = None

    def __str__(self) -> str:
        return f"{self.model}:{self.adapter}" if self.adapter else self.model

    def is_among(self, allowed: Container[str] | None) -> bool:
        """A key for a model is for all its adapters too. None allows all."""
        return allowed is None or self.model in allowed or str(self) in allowed

    def applied_to(self, job: AnyJob) -> AnyJob:
        if not self.adapter:
            return job
        if not isinstance(job, Job) or job.adapter not in (None, self.adapter):
            raise InvalidJob.about("model", "names an adapter, which this job cannot take")
        return job.model_copy(update={"adapter": self.adapter})


def target_of(name: str, served: Collection[str]) -> Target | None:
    """Either name may hold colons itself, so the longest model that fits wins.

    Whether there is such an adapter is for a worker to say, since it may have been saved just now.
    """
    if name in served:
        return Target(name)
    model = max((each for each in served if name.startswith(f"{each}:")), key=len, default="")
    adapter = name[len(model) + 1 :]
    return Target(model, adapter) if model and 0 < len(adapter) <= MAX_ADAPTER_NAME else None
