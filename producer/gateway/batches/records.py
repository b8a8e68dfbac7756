"""A file and a batch as store.lua keeps them, and as OpenAI's API shows them."""

import os
import time
from typing import Any, Literal

from pydantic import BaseModel, Json

from tokenspool.producer.openai.targets import Target

Ending = Literal["cancelled", "expired"]
_FINAL_STATUSES = ("completed", "failed", "expired", "cancelled")


def new_id(prefix: str) -> str:
    """Later ids sort after earlier ones, so a list can go on after one that has been deleted."""
    return f"{prefix}{time.time_ns() // 1000:014x}{os.urandom(9).hex()}"


def _seconds(milliseconds: int | None) -> int | None:
    return None if milliseconds is None else milliseconds // 1000


class File(BaseModel):
    id: str
    filename: str
    purpose: str
    bytes: int
    created_at: int
    kept_until: int

    def as_openai(self) -> dict[str, Any]:
        return self.model_dump(include={"id", "filename", "purpose", "bytes"}) | {
            "object": "file",
            "status": "processed",
            "created_at": _seconds(self.created_at),
            "expires_at": _seconds(self.kept_until),
        }


class BatchRecord(BaseModel):
    format: int
    id: str
    endpoint: str
    completion_window: str
    input_file_id: str
    input_bytes: int
    metadata: Json[dict[str, str] | None]
    # These are the settings of the gateway that created it, so that all gateways treat it alike.
    window: int
    max_lines: int
    reasoning: bool = False
    # And these are of the key that created it.
    tenant: str | None = None
    allowed_models: Json[list[str]] | None = None

    status: str
    ending: Ending | None = None  # Set once the lines that are left are not to run.
    created_at: int
    expires_at: int
    in_progress_at: int | None = None
    cancelling_at: int | None = None
    ended_at: int | None = None

    total: int | None = None  # Its lines, once it has been validated,
    models: Json[list[str]] = []  # and the models that they name and that were served then.
    errors: Json[list[dict[str, Any]]] | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None

    completed: int = 0
    failed: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def targets(self) -> dict[str, Target]:
        """`models`, by the names that the lines give them."""
        return {each.replace("\n", ":"): Target(*each.split("\n")) for each in self.models}

    @property
    def model(self) -> str | None:
        return next(iter(self.targets)) if len(self.models) == 1 else None

    def as_openai(self) -> dict[str, Any]:
        same = {"id", "endpoint", "completion_window", "metadata", "status"}
        same |= {"input_file_id", "output_file_id", "error_file_id"}
        times = {
            "created_at": self.created_at,
            "expires_at": self.expires_at,
            "in_progress_at": self.in_progress_at,
            "cancelling_at": self.cancelling_at,
            # The files are written as lines are answered, so finalizing takes no time.
            "finalizing_at": self.ended_at if self.status == "completed" else None,
        }
        for status in _FINAL_STATUSES:
            times[f"{status}_at"] = self.ended_at if status == self.status else None
        return {
            **self.model_dump(include=same),
            **{name: _seconds(value) for name, value in times.items()},
            "object": "batch",
            "model": self.model,
            "errors": self.errors and {"object": "list", "data": self.errors},
            "request_counts": {
                "total": self.total or 0,
                "completed": self.completed,
                "failed": self.failed,
            },
            "usage": {
                "input_tokens": self.input_tokens,
                "input_tokens_details": {"cached_tokens": self.cached_tokens},
                "output_tokens": self.output_tokens,
                "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
                "total_tokens": self.input_tokens + self.output_tokens,
            },
        }


def stored_form(target: Target) -> str:
    """An item of a batch's `models`. A name may hold a colon, but no newline."""
    return "\n".join(filter(None, target))
