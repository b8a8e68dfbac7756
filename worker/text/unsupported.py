"""Refusing a job that asks for what its engine cannot do, so that no field is ever ignored."""

from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.job import Job
from tokenspool.worker.engine.interface import Capabilities


def refuse_unsupported(job: Job, capabilities: Capabilities) -> None:
    for name, reason in capabilities.lacks.items():
        if _asks_for(job, name):
            raise InvalidJob(capabilities.refusal(name, reason), "unsupported")
    if (most := capabilities.max_biases) and len(job.logit_bias) > most:
        reason = f"it takes at most {most:,} entries"
        raise InvalidJob(capabilities.refusal("logit_bias", reason), "unsupported")


def _asks_for(job: Job, name: str) -> bool:
    if field := Job.__pydantic_fields__.get(name):
        return bool(getattr(job, name) != field.default)
    return job.has_images if name == "images" else name in job.include
