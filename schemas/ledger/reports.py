"""What the ledger reports of jobs and of usage."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pydantic import ConfigDict, Field
from typing_extensions import TypedDict

from tokenspool.schemas.chunk import Failure, FinishReason
from tokenspool.schemas.faults import Body
from tokenspool.schemas.submission import Name, Priority, TenantName

State = Literal["queued", "running", "failed"]


class JobFilters(TypedDict, total=False):
    """A job must match all that are given. None counts as absent."""

    state: State | None
    group: str | None
    tenant: str | None
    model: str | None


class CheckedFilters(Body):
    """An empty or misspelt filter is refused, or a script's slip would select every job."""

    model_config = ConfigDict(extra="forbid")

    state: State | None = None
    group: Name | None = None
    tenant: TenantName | None = Field(default=None, description="For an admin.")
    model: Name | None = None


@dataclass(frozen=True, slots=True)
class JobInfo:
    id: str
    model: str
    state: State
    group: str | None
    tenant: str | None
    priority: Priority
    age: float  # Seconds since it was submitted, or retried.
    worker: str | None  # The one that holds it.
    error: Failure | None

    @classmethod
    def read(cls, fields: dict[str, Any]) -> "JobInfo":
        if "error" in fields:
            fields["error"] = Failure(**fields["error"])
        absent: dict[str, Any] = dict.fromkeys(("group", "tenant", "worker", "error"))
        return cls(**absent | fields)

    def as_json(self) -> dict[str, Any]:
        shown = {name: getattr(self, name) for name in self.__slots__}
        shown["error"] = self.error and self.error.model_dump()
        return {k: v for k, v in shown.items() if v is not None or k not in ("worker", "error")}


class Retried(NamedTuple):
    jobs: int  # Those that are queued again.
    refused: int  # Those that a limit has kept out. They stay failed.
    cause: str | None  # Why the first of them was refused.


class Notice(NamedTuple):
    """An entry of a NOTIFY stream: this job has ended."""

    id: str
    finish_reason: FinishReason | None  # None in an entry that ledger version 6 wrote.
    entry: str  # Its id in the stream.


@dataclass(frozen=True, slots=True)
class Usage:
    """The jobs that ended on one day, however they ended."""

    tenant: str | None
    model: str
    day: str  # In UTC, as 2026-12-31.
    jobs: int
    prompt_tokens: int
    completion_tokens: int
