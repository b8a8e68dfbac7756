"""A message-queue inference worker: generation jobs in through Redis, token streams out."""

import importlib
from typing import TYPE_CHECKING

from tokenspool.schemas.errors import (
    InvalidJob,
    JobConflict,
    JobFailed,
    JobTimeout,
    LedgerError,
    OutputChanged,
    QueueFull,
    QuotaExceeded,
    RedisFull,
    RedisUnreachable,
    SetupError,
    TokenspoolError,
    UnknownJob,
)

if TYPE_CHECKING:
    from tokenspool.producer.celery_task import celery_task
    from tokenspool.producer.client.async_client import AsyncClient, AsyncHandle
    from tokenspool.producer.client.sync_client import Client, Handle
    from tokenspool.producer.local.stack import local
    from tokenspool.producer.run.function import run
    from tokenspool.schemas.chunk import Chunk, Result
    from tokenspool.schemas.job import Job
    from tokenspool.schemas.pooling import EmbedJob, RerankJob

__all__ = [
    "AsyncClient",
    "AsyncHandle",
    "Chunk",
    "Client",
    "EmbedJob",
    "Handle",
    "InvalidJob",
    "Job",
    "JobConflict",
    "JobFailed",
    "JobTimeout",
    "LedgerError",
    "OutputChanged",
    "QueueFull",
    "QuotaExceeded",
    "RedisFull",
    "RedisUnreachable",
    "RerankJob",
    "Result",
    "SetupError",
    "TokenspoolError",
    "UnknownJob",
    "celery_task",
    "local",
    "run",
]

# Imported on first use, so that the engine runs on a host with neither pydantic nor redis.
_MODULES = {
    "AsyncClient": "producer.client.async_client",
    "AsyncHandle": "producer.client.async_client",
    "Chunk": "schemas.chunk",
    "Client": "producer.client.sync_client",
    "EmbedJob": "schemas.pooling",
    "Handle": "producer.client.sync_client",
    "Job": "schemas.job",
    "RerankJob": "schemas.pooling",
    "Result": "schemas.chunk",
    "celery_task": "producer.celery_task",
    "local": "producer.local.stack",
    "run": "producer.run.function",
}

if not TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'tokenspool' has no attribute {name!r}")
        return getattr(importlib.import_module(f"tokenspool.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
