"""The choice between the Redis that was named and a private stack."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tokenspool.producer.client.sync_client import Client
from tokenspool.producer.terminal import tell
from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.ledger.overview import WorkerOverview
from tokenspool.schemas.settings import EngineSettings, variable


def required(model: str | None) -> str:
    if not model:
        raise SetupError("name a model with --model or TOKENSPOOL_MODEL")
    return model


def workers_of(url: str, model: str) -> list[WorkerOverview]:
    with Client(url, patience=0) as client:
        served = client.overview().get(model)
    return served.workers if served else []


@contextmanager
def redis_for(redis: str | None, model: str, settings: EngineSettings) -> Iterator[str]:
    """The URL that was given, or else that of a private stack."""
    if redis is not None:
        for name in settings.model_dump(exclude_defaults=True):
            # A variable may be meant for the workers of this same shell or container.
            if variable(name) in os.environ:
                continue
            flag = f"--{name.replace('_', '-')}"
            if name in ("dtype", "quantize", "revision"):  # Others would give wrong results.
                wanted = getattr(settings, name)
                if {getattr(each, name) for each in workers_of(redis, model)} != {wanted}:
                    raise SetupError(
                        f"{flag} {wanted}: {model!r} must have live workers that all have it;"
                        " give them that flag, or leave it out here"
                    )
            else:
                tell(f"warning: {flag} is for a private worker, and has no effect with --redis")
        yield redis
        return
    from tokenspool.producer.local.stack import private_stack

    if sys.stderr.isatty():
        tell(f"Loading {model} into a private worker; the first time, it is downloaded too")
    with private_stack(model, settings) as url:
        yield url
