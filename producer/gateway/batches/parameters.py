"""What callers send to the routes for files and batches."""

import re
from typing import Any, Literal

from pydantic import ConfigDict, Field, field_validator

from tokenspool.producer.openai.scheduling import Metadata
from tokenspool.schemas.faults import Body

MAX_LIFETIME = 30 * 86_400
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


class Expiry(Body):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(ge=1)


def retention(asked: Expiry | None, longest: int) -> int:
    """A caller may shorten the operator's retention, but not lengthen it."""
    return min(asked.seconds, longest) if asked else longest


class Upload(Body):
    purpose: Literal["batch"]
    filename: str = Field(max_length=1024)
    expires_after: Expiry | None = None


class NewBatch(Body):
    input_file_id: str = Field(max_length=1024)
    endpoint: Literal["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings"]
    completion_window: str = "24h"
    metadata: Metadata | None = None
    output_expires_after: Expiry | None = None

    @field_validator("completion_window")
    @classmethod
    def _is_a_duration(cls, window: str) -> str:
        if not 0 < _seconds(window) <= MAX_LIFETIME:
            raise ValueError("must be like 24h, 90m or 7d, and at most 30d")
        return window

    @property
    def lifetime(self) -> int:
        return _seconds(self.completion_window)

    def fields(self) -> dict[str, Any]:
        return self.model_dump(exclude={"output_expires_after"})


def _seconds(duration: str) -> int:
    match = re.fullmatch(r"([0-9]{1,9})([smhd])", duration)
    return int(match[1]) * _UNITS[match[2]] if match else 0


class Page(Body):
    model_config = ConfigDict(extra="ignore")  # Proxies and clients add their own to a URL.

    after: str | None = Field(default=None, max_length=1024)
    order: Literal["asc", "desc"] = "desc"
    limit: int = Field(default=20, ge=1, le=100)


class FilePage(Page):
    limit: int = Field(default=10_000, ge=1, le=10_000)
    purpose: str | None = None
